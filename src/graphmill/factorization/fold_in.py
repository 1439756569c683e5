"""Fold-in: adds users and items to a model, and leaves its other vectors as they are."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np

from graphmill.base import arrow
from graphmill.base.arrays import Array, as_array, index_type
from graphmill.base.errors import InputError, option, quote
from graphmill.base.messages import counted, warn
from graphmill.factorization.factors import Factors
from graphmill.factorization.ratings import Ratings, from_indices, joined
from graphmill.factorization.read import ITEM, USER
from graphmill.factorization.solvers import NewRows, RowSolver
from graphmill.graph.csr import EdgeList
from graphmill.ids.id_map import IdMap, is_one_id
from graphmill.io import headers


def on_known_items(new: Ratings, items: IdMap) -> Ratings:
    known = new.reindexed(new.user_map, items, None)
    if len(known) < len(new):
        example = quote(new.item_map.take([items.find(new.item_map.to_arrow()).argmin()])[0])
        warn(
            f"{len(new) - len(known):,} of the rows are left out: the model has not seen their "
            f"items, such as {example}. Its items look like {quote(items.take([0])[0])}."
        )
    return known


def of_one_user(source: Any, items: IdMap, clicks: bool, typical: float) -> Ratings | None:
    """{user: history} without the reader, which takes milliseconds. None unless it is plain:
    every item is known, and no value is at fault."""
    if type(source) is not dict or len(source) != 1:
        return None
    ((user, history),) = source.items()
    if not (type(history) is dict or (clicks and type(history) in (list, np.ndarray))):
        return None
    columns = items.find(list(history) if type(history) is dict else history)
    values = list(history.values()) if type(history) is dict else [typical]
    columns = columns[order := columns.argsort()]
    if not (len(columns) and columns[0] >= 0 and (columns[1:] > columns[:-1]).all()):
        return None
    if not all(type(value) in (int, float) and abs(value) < 1e38 for value in values):
        return None
    if type(user) is int and abs(user) < 2**63:
        users = IdMap(np.array([user]))
    elif type(user) is str and user.isidentifier():
        users = IdMap(arrow.from_strings([user]))
    else:
        return None
    given = np.array(values, np.float32).take(order, mode="clip")
    ends, indices = np.array([0, len(columns)]), columns.astype(index_type(len(items)))
    return Ratings(users, items, ends, indices, given)


def only_users(old: Factors, solver: RowSolver, known: Ratings, clicks: bool) -> Factors:
    """The factors of a model whose users are those of `known`, which has the model's items."""
    vectors, biases = solver.users(_rows_of(known, clicks))
    return old.with_users(np.ascontiguousarray(vectors, np.float32), biases.astype(np.float32))


def with_users(
    old: Factors, seen: Ratings, solver: RowSolver, new: Ratings, clicks: bool
) -> tuple[Factors, Ratings]:
    """Adds the rows of `new` on known items, and solves their users from all that these have."""
    users, (kept, _) = IdMap.of(seen.user_map.to_arrow(), new.user_map.to_arrow())
    before, added = (each.reindexed(users, seen.item_map, None) for each in (seen, new))
    both = _joined(users, seen.item_map, before.select(before.places_in(added) < 0), added)
    rows = np.flatnonzero(np.diff(added.indptr))
    vectors, biases = solver.users(_rows_of(both.of_users(rows, IdMap(len(rows))), clicks))
    factors = dataclasses.replace(
        old,
        users=_placed(len(users), kept, old.users, rows, vectors),
        user_biases=_placed(len(users), kept, old.user_biases, rows, biases),
    )
    return factors, both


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
    items, (kept, columns) = IdMap.of(seen.item_map.to_arrow(), new.item_map.to_arrow().take(added))
    if items.is_text and not seen.item_map.is_text:  # every item would come back as text
        example = min(new.item_map.take(added), key=str.isdigit)
        warn(
            f"{counted(len(added), 'new item')} left out: the model's items are integers, and "
            f"some of these are text, such as {quote(example)}."
        )
        return old, seen
    pairs = EdgeList(np.searchsorted(added, told.indices), rows[is_told], told.values, told.times)
    by_item = from_indices(IdMap(len(added)), seen.user_map, pairs, told.kind, None)
    vectors, biases = solver.items(_rows_of(by_item, clicks))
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
    """New rows without times are as late as any; a model without times gains none."""
    times = None
    if seen.times is not None:
        latest = np.full(len(new), seen.times.max(initial=0))
        times = latest if new.times is None else new.times
    new = dataclasses.replace(new, times=times, log=None)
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
    if len(forms := {isinstance(items, Mapping) for items in source.values() if len(items)}) > 1:
        raise InputError("Some users have {item: value}, and others a list. Give all in one form.")
    if True in forms:
        columns["value"] = [value for items in source.values() for value in dict(items).values()]
    return columns


def one_history(history: Any, items: IdMap, clicks: bool, typical: float) -> tuple[NewRows, Array]:
    """Of [item, ...] or {item: value}: the row to solve, and every known item in it. An item
    without a value has the `typical` count."""
    is_valued = isinstance(history, Mapping)
    if hasattr(history, "iloc"):  # its items may be its values, or its index
        raise InputError(f"{option('history')} is from pandas. Give its tolist() or to_dict().")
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
    if values is None:
        values = np.full(len(columns), typical, np.float32)
        if len(set(columns.tolist())) < len(columns):
            used, counts = np.unique(columns, return_counts=True)
            values = (counts * typical).astype(np.float32)
    elif clicks:
        used, values = columns[values > 0], values[values > 0]
    return NewRows(np.array([0, len(used)]), used, values), columns
