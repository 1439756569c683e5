"""Ratings or clicks, held as CSR by user, and how they are read."""

import functools
import math
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from graphmill.base.arrays import Array, index_type, read_only
from graphmill.base.errors import InputError, option, quote
from graphmill.base.messages import warn
from graphmill.base.rng import rng_key
from graphmill.base.settings import JobSettings, takes
from graphmill.base.threads import checked_threads, parallel_map, spans
from graphmill.graph.build import build_rows
from graphmill.graph.csr import EdgeList
from graphmill.ids.id_map import IdMap
from graphmill.io import reader, roles
from graphmill.io.options import Field, ReadOptions, Role, RowChunk
from graphmill.kernels import cpu

ROLES = (
    Role("user", "id", "uid customer reviewer member visitor"),
    Role("item", "id", "iid movie product asin book isbn song sku stock_code"),
    Role("rating", "float32", "ratings score stars value overall", required=False, guess=True),
)
_TOTAL = re.compile(r"(?i)((grand )?totals?|sum|average):?")
_BLOCK = 1 << 18


@dataclass(frozen=True, eq=False, repr=False)
class Ratings:
    """What users gave to items, each pair once. `read_ratings` makes one."""

    user_map: IdMap
    item_map: IdMap
    # User u rated `indices[indptr[u]:indptr[u + 1]]`, in ascending order.
    indptr: Array
    indices: Array
    # None for clicks.
    values: Array | None
    # Rows of the input that a later row for the same pair replaced.
    repeats: int = 0

    def __post_init__(self) -> None:
        for name in ("indptr", "indices", "values"):
            if (array := getattr(self, name)) is not None:
                object.__setattr__(self, name, read_only(array))

    def __len__(self) -> int:
        return len(self.indices)

    def __repr__(self) -> str:
        return f"<Ratings: {self.summary()}>"

    def summary(self) -> str:
        return _summary(self.num_users, self.num_items, len(self), self.values is not None)

    @property
    def num_users(self) -> int:
        """The number of distinct users."""
        return len(self.user_map)

    @property
    def num_items(self) -> int:
        """The number of distinct items."""
        return len(self.item_map)

    @property
    def user_ids(self) -> Array:
        """The users, sorted, as the rows of `to_scipy` are."""
        return self.user_map.array

    @property
    def item_ids(self) -> Array:
        """The items, sorted, as the columns of `to_scipy` are."""
        return self.item_map.array

    def to_scipy(self) -> Any:
        """A CSR array with a row per user and a column per item. A click is a 1."""
        from scipy.sparse import csr_array

        values = np.ones(len(self), np.float32) if self.values is None else self.values
        shape = (self.num_users, self.num_items)
        return csr_array((values, self.indices, self.indptr), shape, copy=True)

    def split(self, test_share: float = 0.1, *, seed: int = 0) -> tuple["Ratings", "Ratings"]:
        """Holds out about `test_share` of the ratings at random. Returns the rest, then those.

        No user or item loses all its ratings.
        """
        if not (isinstance(test_share, float | np.floating) and 0 < test_share < 1):
            raise InputError(f"test_share is {quote(test_share)}, but must lie between 0 and 1.")
        kept, held = self.hold_out(float(test_share), JobSettings(seed=seed).seed)
        if not len(held):
            raise InputError(
                f"test_share={test_share} holds out none of these {len(self):,} ratings, as each "
                "user and item must keep one. Raise it, or give more ratings."
            )
        return kept, held.without_unused_ids()

    def hold_out(
        self, share: float, seed: int, before: int = 0, left: Array | None = None
    ) -> tuple["Ratings", "Ratings"]:
        """The ratings to keep and to hold out. A shard gives how many ratings lie `before` it,
        and how many each item has `left`, which is counted down."""
        held = np.empty(len(self), np.bool_)
        cpu.blocks.hold_out(
            skip_draws(rng_key(seed, "held out"), before),
            share,
            self.indptr,
            self.indices,
            self.item_counts.copy() if left is None else left,
            held,
        )
        return self.select(~held), self.select(held)

    def select(self, wanted: Array) -> "Ratings":
        """The wanted ratings, under the same ids."""
        dropped = np.flatnonzero(~wanted) if 2 * wanted.sum() > len(self) else None
        if dropped is None:
            indptr = np.searchsorted(np.flatnonzero(wanted), self.indptr)
        else:
            indptr = self.indptr - np.searchsorted(dropped, self.indptr)
        values = None if self.values is None else self.values[wanted]
        return Ratings(self.user_map, self.item_map, indptr, self.indices[wanted], values)

    def without_values(self) -> "Ratings":
        return Ratings(self.user_map, self.item_map, self.indptr, self.indices, None)

    def clicks(self) -> "Ratings":
        """What counts as a click: every pair, except those valued 0 or less."""
        if self.values is None or self.values.min(initial=1) > 0:
            return self
        return self.select(self.values > 0)

    def without_unused_ids(self) -> "Ratings":
        users, items = np.flatnonzero(np.diff(self.indptr)), np.flatnonzero(self.item_counts)
        user_map, (new_rows,) = IdMap.of(self.user_map.to_arrow().take(users))
        item_map, (new_columns,) = IdMap.of(self.item_map.to_arrow().take(items))
        rows = np.repeat(new_rows, np.diff(self.indptr)[users])
        columns = new_columns[np.cumsum(self.item_counts > 0) - 1][self.indices]
        return from_indices(user_map, item_map, rows, columns, self.values, None)

    def _pairs_in(self, users: IdMap, items: IdMap) -> tuple[Array, Array]:
        """Each rating's row and column under maps that hold our items. Users that they lack
        are left out."""
        rows = users.find(self.user_map.to_arrow()).astype(index_type(len(users)))
        columns = items.find(self.item_map.to_arrow()).astype(index_type(len(items)))
        counts = np.diff(self.indptr)
        kept = self.indices[np.repeat(rows >= 0, counts)] if (rows < 0).any() else self.indices
        return np.repeat(rows, counts * (rows >= 0)), columns[kept]

    def reindexed(self, users: IdMap, items: IdMap, threads: int | None) -> "Ratings":
        """The same ratings under maps that hold all of our ids, and perhaps more."""
        return from_indices(users, items, *self._pairs_in(users, items), self.values, threads)

    def with_ids_of(
        self, other: "Ratings | None", one_type: bool, threads: int | None
    ) -> "Ratings":
        """The same ratings under maps that hold the other's users and items too. With `one_type`,
        ids are text on both sides if they are on either."""
        users, items = self.user_map, self.item_map
        if other is not None:
            users, _ = IdMap.of(users.to_arrow(), other.user_map.to_arrow())
            items, _ = IdMap.of(items.to_arrow(), other.item_map.to_arrow())
        if one_type:
            (users, _), (items, _) = IdMap.of_one_type([users, items])
        unchanged = users is self.user_map and items is self.item_map
        return self if unchanged else self.reindexed(users, items, threads)

    @functools.cached_property
    def item_counts(self) -> Array:
        counts = np.zeros(self.num_items, np.int64)
        cpu.blocks.count_columns(self.indices, counts)
        return read_only(counts)

    def mean_and_std(self, threads: int | None) -> tuple[float, float]:
        assert self.values is not None
        values, origin = self.values, np.float64(self.values[0])

        def sums(span: tuple[int, int]) -> tuple[float, float]:
            part = values[slice(*span)] - origin
            return part.sum(), np.einsum("i,i", part, part)

        first, second = np.sum(parallel_map(sums, spans(len(self), _BLOCK), threads), 0) / len(self)
        return float(origin + first), math.sqrt(max(second - first**2, 0))


def skip_draws(key: np.uint64, count: int) -> np.uint64:
    """The random key whose draw number 0 is this one's number `count`."""
    return np.uint64((int(key) + count * 0x9E3779B97F4A7C15) % 2**64)


def _summary(users: int, items: int, count: int, has_values: bool) -> str:
    return f"{users:,} users, {items:,} items, {count:,} {'ratings' if has_values else 'clicks'}"


@takes(ReadOptions)
def read_ratings(
    source: Any, columns: Any = None, *, threads: int | None = None, **reading: Any
) -> Ratings:
    """Reads rows of user, item and rating; without the rating they are clicks.

    `source` is a file, a folder of parts, a glob, a DataFrame, a SciPy matrix or a tuple of
    columns. A repeated pair keeps its last value.

    >>> gm.read_ratings((["ann", "ann", "bo"], [1, 2, 1], [5, 1, 4]))
    <Ratings: 2 users, 2 items, 3 ratings>
    """
    threads = checked_threads(threads)
    rows = read_rows(source, ReadOptions(columns=columns, **reading), threads)
    table, values = rows.table, rows.get("rating")
    if not len(rows):
        raise no_ratings(table)
    users, (user_of_row,) = IdMap.of(rows["user"], threads=threads, in_place=True)
    items, (item_of_row,) = IdMap.of(rows["item"], threads=threads, in_place=True)
    del rows
    ratings = from_indices(users, items, user_of_row, item_of_row, values, threads)
    say_read(table, len(users), len(items), len(ratings), ratings.repeats, values is not None)
    return ratings


def read_rows(
    source: Any, reading: ReadOptions, threads: int | None, part: tuple[int, int] | None = None
) -> reader.WholeColumns:
    """The columns "user", "item" and, if there is one, "rating"."""
    with reader.open_source(source, reading, ROLES, threads, lists=None, part=part) as table:
        fields = table.choose(ROLES)
        batches = table.batches(fields)
        if reading.columns is None:
            batches = _refusing_a_total(table, fields, batches)
        return reader.gather(table, fields, batches)


def _refusing_a_total(
    table: reader.Source, fields: dict[str, Field], batches: Iterator[RowChunk]
) -> Iterator[RowChunk]:
    """A spreadsheet's last row may sum up the others."""
    fault = None
    for batch in batches:
        fault = None
        for role in ("user", "item"):
            ids = batch[role]
            last = "" if isinstance(ids, np.ndarray) else ids[len(ids) - 1].as_py()
            if _TOTAL.fullmatch(last) and ids.to_pylist().count(last) == 1:
                fault = f"{batch.where(len(ids) - 1)}: {quote(last)} looks like a total, not an id"
        yield batch
    if fault:
        given = roles.as_option(table, {name: field.position for name, field in fields.items()})
        raise InputError(f"{fault}. Remove that row; or, if it is an id, pass {given}.")


def no_ratings(table: reader.Source) -> InputError:
    if table.tally.skipped:
        return InputError(f"No row of {table.name} can be read. {table.tally.first_skipped}.")
    return InputError(f"{table.name} holds no ratings. Give rows of user, item and rating.")


def say_read(
    table: reader.Source, users: int, items: int, count: int, repeats: int, has_values: bool
) -> None:
    table.say(_summary(users, items, count, has_values))
    if repeats and has_values:
        warn(
            f"{table.name}: {repeats:,} of its rows repeat a user and item. Each pair "
            f"keeps its last rating. If that is not meant, check {option('columns')}."
        )


def from_indices(
    users: IdMap,
    items: IdMap,
    rows: Array,
    columns: Array,
    values: Array | None,
    threads: int | None,
) -> Ratings:
    """Ratings from checked indices in any order. It may keep the arrays that it is given."""
    if _is_ascending(rows, columns, threads):
        indptr = np.searchsorted(rows, np.arange(len(users) + 1, dtype=rows.dtype))
        return Ratings(users, items, indptr, columns, values)
    # Equal pairs stay in input order.
    built = build_rows(
        EdgeList(rows, columns, values),
        max(len(users), len(items)),
        mirror=False,
        merge=False,
        edge_ids=False,
        threads=threads,
    ).rows
    indptr, columns, values = built.indptr[: len(users) + 1], built.indices, built.weight
    is_last = np.ones(len(columns), np.bool_)
    np.not_equal(columns[:-1], columns[1:], out=is_last[:-1])
    is_last[indptr[1:] - 1] = True
    ratings = Ratings(users, items, indptr, columns, values)
    if is_last.all():
        return ratings
    last = ratings.select(is_last)
    return Ratings(users, items, last.indptr, last.indices, last.values, len(rows) - len(last))


def _is_ascending(rows: Array, columns: Array, threads: int | None) -> bool:
    def ascends(span: tuple[int, int]) -> bool:
        row, column = rows[span[0] : span[1] + 1], columns[span[0] : span[1] + 1]
        along = (row[1:] == row[:-1]) & (column[1:] > column[:-1])
        return bool(np.all((row[1:] > row[:-1]) | along))

    blocks = spans(len(rows), _BLOCK)
    return all(map(ascends, blocks[:1])) and all(parallel_map(ascends, blocks[1:], threads))


def merged_pairs(users: IdMap, items: IdMap, *parts: Ratings) -> Ratings:
    """Every pair of the parts, without values, under maps that hold all their items."""
    pairs = [part._pairs_in(users, items) for part in parts]
    rows, columns = (np.concatenate(side) for side in zip(*pairs, strict=True))
    return from_indices(users, items, rows, columns, None, None)
