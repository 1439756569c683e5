"""Fold-in: adds users and items to a model, and leaves its other vectors as they are."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np

from graphmill.base.arrays import Array, as_array
from graphmill.base.errors import InputError, option, quote
from graphmill.base.messages import counted, warn
from graphmill.factorization.factors import Factors
from graphmill.factorization.ratings import Ratings, from_indices, joined
from graphmill.factorization.read import ITEM, USER
from graphmill.factorization.solvers import NewRows, RowSolver
from graphmill.graph.csr import EdgeList
from graphmill.ids.id_map import IdMap, is_one_id
from graphmill.io import headers


def only_users(
    old: Factors, items: IdMap, solver: RowSolver, new: Ratings, clicks: bool
) -> tuple[Factors, Ratings]:
    """The factors and the pairs of a model whose users are those of `new`."""
    known = new.reindexed(new.user_map, items, None)
    if len(known) < len(new):
        example = quote(new.item_map.take([items.find(new.item_map.to_arrow()).argmin()])[0])
        warn(
            f"{len(new) - len(known):,} of the rows are left out: the model has not seen their "
            f"items, such as {example}. Its items look like {quote(items.take([0])[0])}."
        )
    vectors, biases = solver.users(_rows_of(known, clicks))
    users = np.zeros((len(vectors), old.users.shape[1]), np.float32)
    users[:, : old.dim] = vectors
    return dataclasses.replace(old, users=users, user_biases=biases.astype(np.float32)), known


def with_users(
    old: Factors, seen: Ratings, solver: RowSolver, new: Ratings, clicks: bool
) -> tuple[Factors, Ratings]:
    """Adds the users of `new`. One who has rows on known items is solved anew, from those alone."""
    users, _ = IdMap.of(seen.user_map.to_arrow(), new.user_map.to_arrow())
    known = new.reindexed(new.user_map, seen.item_map, None)
    solved = np.flatnonzero(np.diff(known.indptr))
    kept, rows = users.find(seen.user_map.to_arrow()), users.find(new.user_map.to_arrow())[solved]
    vectors, biases = solver.users(_rows_of(known, clicks))
    factors = dataclasses.replace(
        old,
        users=_placed(len(users), kept, old.users, rows, vectors[solved]),
        user_biases=_placed(len(users), kept, old.user_biases, rows, biases[solved]),
    )
    stays = np.repeat(~np.isin(kept, rows), np.diff(seen.indptr))
    return factors, _joined(users, seen.item_map, seen.select(stays), known)


def with_items(
    old: Factors, seen: Ratings, solver: RowSolver, new: Ratings, clicks: bool
) -> tuple[Factors, Ratings]:
    """Adds the items of `new` that the model lacks. It must know every user of `new`."""
    unknown = seen.item_map.find(new.item_map.to_arrow()) < 0
    rows = seen.user_map.find(new.user_map.to_arrow())[new.user_of_pairs()]
    # A user with no known item says nothing about a new one.
    is_told = (np.diff(seen.indptr)[rows] > 0) & unknown[new.indices]
    if left_out := np.count_nonzero(unknown[new.indices] & ~is_told):
        example = quote(new.item_map.take([new.indices[unknown[new.indices] & ~is_told][0]])[0])
        warn(
            f"{counted(int(left_out), 'row')} left out, of users for whom the model knows no item, "
            f"such as {example}. They get what suits a stranger. The model's items look like "
            f"{quote(seen.item_map.take([0])[0])}."
        )
    if not is_told.any():
        return old, seen
    told = new.select(is_told)
    added = np.flatnonzero(told.item_counts)
    pairs = EdgeList(np.searchsorted(added, told.indices), rows[is_told], told.values, told.times)
    by_item = from_indices(IdMap(len(added)), seen.user_map, pairs, told.kind, None)
    vectors, biases = solver.items(_rows_of(by_item, clicks))
    ids = new.item_map.to_arrow().take(added)
    items, (kept, columns) = IdMap.of(seen.item_map.to_arrow(), ids)
    boosts = old.item_boosts
    factors = dataclasses.replace(
        old,
        items=_placed(len(items), kept, old.items, columns, vectors),
        item_biases=_placed(len(items), kept, old.item_biases, columns, biases),
        item_boosts=boosts if boosts is None else _placed(len(items), kept, boosts, columns, 1),
    )
    return factors, _joined(seen.user_map, items, seen, told)


def _rows_of(ratings: Ratings, clicks: bool) -> NewRows:
    given = ratings.events() if clicks else ratings
    return NewRows(given.indptr, given.indices, given.values, given.times)


def _placed(count: int, kept: Array, old: Array, added: Array, new: Any) -> Array:
    """`old` may be padded beyond the width of `new`."""
    placed = np.zeros((count, *old.shape[1:]), np.float32)
    placed[kept] = old
    placed[added if old.ndim == 1 else (added, slice(new.shape[1]))] = new
    return placed


def _joined(users: IdMap, items: IdMap, seen: Ratings, new: Ratings) -> Ratings:
    """New rows without times are as late as any; a model without values or times gains none."""
    times = None
    if seen.times is not None:
        latest = np.full(len(new), seen.times.max(initial=0))
        times = latest if new.times is None else new.times
    values = None if seen.kind == "ratings" and seen.values is None else new.values
    new = dataclasses.replace(new, values=values, times=times, log=None)
    return joined(users, items, [seen, new], seen.kind, None)


def as_columns(source: Any) -> Any:
    """{user: {item: rating}} and {user: [item, ...]} as columns; any other source as it is."""
    if not isinstance(source, Mapping):
        return source
    if any(map(is_one_id, source.values())):
        raise InputError("Give each user's items, as in {user: {item: rating}} or {user: [item]}.")
    if headers.role_names([str(key) for key in source], (USER, ITEM)) == 2:
        return source
    if any(items is None or hasattr(items, "iloc") for items in source.values()):
        raise InputError(
            "Give each user a dict or a list. For a Series, use to_dict() or tolist()."
        )
    columns = {
        "user": [user for user, items in source.items() for _ in items],
        "item": [item for items in source.values() for item in items],
    }
    if all(isinstance(items, Mapping) for items in source.values()):
        columns["value"] = [value for items in source.values() for value in items.values()]
    return columns


def one_history(history: Any, items: IdMap, clicks: bool) -> tuple[NewRows, Array]:
    """Of [item, ...] or {item: value}: the row to solve, and every known item in it."""
    is_valued = isinstance(history, Mapping)
    if is_one_id(history) or not (is_valued or clicks):
        form = "[item, ...] or {item: count}" if clicks else "{item: rating}"
        raise InputError(f"{option('history')} is {quote(history)}, but must be {form}.")
    columns, values = items.find(list(history) if is_valued else history), None
    if is_valued:
        given = as_array(list(history.values()), "history")
        if given.ndim != 1 or given.dtype.kind not in "biuf" or not (np.abs(given) < 1e38).all():
            raise InputError(f"A value in {option('history')} is not a finite number. Remove it.")
        values = given.astype(np.float32)
    if len(columns) and columns.min() < 0:
        if columns.max() < 0:
            warn(
                f"The model has none of the items in {option('history')}, so it gives what suits "
                f"a stranger. Its items look like {quote(items.take([0])[0])}."
            )
        columns, values = columns[columns >= 0], None if values is None else values[columns >= 0]
    used = columns
    if values is None and len(set(columns.tolist())) < len(columns):
        used, counts = np.unique(columns, return_counts=True)
        values = counts.astype(np.float32)
    elif values is not None and clicks:
        used, values = columns[values > 0], values[values > 0]
    return NewRows(np.array([0, len(used)]), used, values), columns
