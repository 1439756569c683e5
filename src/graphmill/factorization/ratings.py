"""Ratings or clicks, held as compressed rows by user, and how they are read."""

import functools
import math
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
from graphmill.io import reader
from graphmill.io.options import ReadOptions, Role
from graphmill.kernels import cpu

ROLES = (
    Role("user", "id", names="userid uid customer customerid reviewer reviewerid member visitorid"),
    Role(
        "item",
        "id",
        names="itemid iid movie movieid product productid asin book bookid isbn song songid",
    ),
    Role(
        "rating", "float32", names="ratings score stars value overall", required=False, guess=True
    ),
)
_BLOCK = 1 << 18


@dataclass(frozen=True, eq=False, repr=False)
class Ratings:
    """What users gave to items, each pair once. `read_ratings` makes one."""

    _users: IdMap
    _items: IdMap
    # User u rated `_columns[_indptr[u]:_indptr[u + 1]]`, in ascending order.
    _indptr: Array
    _columns: Array
    # None for clicks.
    _values: Array | None
    # Rows of the input that a later row for the same pair replaced.
    repeats: int = 0

    def __post_init__(self) -> None:
        for name in ("_indptr", "_columns", "_values"):
            if (array := getattr(self, name)) is not None:
                object.__setattr__(self, name, read_only(array))

    def __len__(self) -> int:
        return len(self._columns)

    def __repr__(self) -> str:
        return f"<Ratings: {self._summary()}>"

    def _summary(self) -> str:
        return _summary(self.num_users, self.num_items, len(self), self._values is not None)

    @property
    def num_users(self) -> int:
        """The number of distinct users."""
        return len(self._users)

    @property
    def num_items(self) -> int:
        """The number of distinct items."""
        return len(self._items)

    @property
    def user_ids(self) -> Array:
        """The users, sorted, as the rows of `to_scipy` are."""
        return self._users.array

    @property
    def item_ids(self) -> Array:
        """The items, sorted, as the columns of `to_scipy` are."""
        return self._items.array

    def to_scipy(self) -> Any:
        """A CSR array with a row per user and a column per item. A click is a 1."""
        from scipy.sparse import csr_array

        values = np.ones(len(self), np.float32) if self._values is None else self._values
        shape = (self.num_users, self.num_items)
        return csr_array((values, self._columns, self._indptr), shape, copy=True)

    def split(self, test_share: float = 0.1, *, seed: int = 0) -> tuple["Ratings", "Ratings"]:
        """Holds out about `test_share` of the ratings at random. Returns the rest, then those.

        No user or item loses all its ratings.
        """
        if not (isinstance(test_share, float | np.floating) and 0 < test_share < 1):
            raise InputError(f"test_share is {quote(test_share)}, but must lie between 0 and 1.")
        kept, held = self._split(float(test_share), JobSettings(seed=seed).seed)
        if not len(held):
            raise InputError(
                f"test_share={test_share} holds out none of these {len(self):,} ratings, as each "
                "user and item must keep one. Raise it, or give more ratings."
            )
        return kept, held._without_unused_ids()

    def _split(
        self, share: float, seed: int, before: int = 0, left: Array | None = None
    ) -> tuple["Ratings", "Ratings"]:
        """For a part of some ratings: how many lie `before` it, and how many each item has `left`,
        which is counted down."""
        held = np.empty(len(self), np.bool_)
        cpu.blocks.hold_out(
            skipping(rng_key(seed, "held out"), before),
            share,
            self._indptr,
            self._columns,
            self._item_counts.copy() if left is None else left,
            held,
        )
        return self._only(~held), self._only(held)

    def _only(self, wanted: Array) -> "Ratings":
        """The wanted ratings, under the same ids."""
        dropped = np.flatnonzero(~wanted) if 2 * wanted.sum() > len(self) else None
        if dropped is None:
            indptr = np.searchsorted(np.flatnonzero(wanted), self._indptr)
        else:
            indptr = self._indptr - np.searchsorted(dropped, self._indptr)
        values = None if self._values is None else self._values[wanted]
        return Ratings(self._users, self._items, indptr, self._columns[wanted], values)

    def _without_values(self) -> "Ratings":
        return Ratings(self._users, self._items, self._indptr, self._columns, None)

    def _positive(self) -> "Ratings":
        """What counts as a click: every pair, except those valued 0 or less."""
        if self._values is None or self._values.min(initial=1) > 0:
            return self
        return self._only(self._values > 0)

    def _without_unused_ids(self) -> "Ratings":
        users, items = np.flatnonzero(np.diff(self._indptr)), np.flatnonzero(self._item_counts)
        maps = IdMap.of_each(self._users.to_arrow().take(users), self._items.to_arrow().take(items))
        (user_map, new_rows), (item_map, new_columns) = maps
        rows = np.repeat(new_rows, np.diff(self._indptr)[users])
        columns = new_columns[np.cumsum(self._item_counts > 0) - 1][self._columns]
        return from_indices(user_map, item_map, rows, columns, self._values, None)

    def _pairs_in(self, users: IdMap, items: IdMap) -> tuple[Array, Array]:
        """Each rating's row and column under maps that hold our items. Users that they lack
        are left out."""
        rows = users.find(self._users.to_arrow()).astype(index_type(len(users)))
        columns = items.find(self._items.to_arrow()).astype(index_type(len(items)))
        counts = np.diff(self._indptr)
        kept = self._columns[np.repeat(rows >= 0, counts)] if (rows < 0).any() else self._columns
        return np.repeat(rows, counts * (rows >= 0)), columns[kept]

    def _under(self, users: IdMap, items: IdMap, threads: int | None) -> "Ratings":
        """The same ratings under maps that hold all of our ids, and perhaps more."""
        return from_indices(users, items, *self._pairs_in(users, items), self._values, threads)

    @functools.cached_property
    def _item_counts(self) -> Array:
        counts = np.zeros(self.num_items, np.int64)
        cpu.blocks.count_columns(self._columns, counts)
        return read_only(counts)

    def _mean_and_deviation(self, threads: int | None) -> tuple[float, float]:
        assert self._values is not None
        values, origin = self._values, np.float64(self._values[0])

        def sums(span: tuple[int, int]) -> tuple[float, float]:
            part = values[slice(*span)] - origin
            return part.sum(), np.einsum("i,i", part, part)

        first, second = np.sum(parallel_map(sums, spans(len(self), _BLOCK), threads), 0) / len(self)
        return float(origin + first), math.sqrt(max(second - first**2, 0))


def skipping(draws: np.uint64, count: int) -> np.uint64:
    """The stream whose draw number 0 is this one's number `count`."""
    return np.uint64((int(draws) + count * 0x9E3779B97F4A7C15) % 2**64)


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
    rows = reader.read(source, ROLES, ReadOptions(columns=columns, **reading), threads=threads)
    table, values = rows.table, rows.get("rating")
    if not len(rows):
        raise no_ratings(table)
    (users, user_of_row), (items, item_of_row) = IdMap.of_each(
        rows["user"], rows["item"], threads=threads, in_place=True
    )
    del rows
    ratings = from_indices(users, items, user_of_row, item_of_row, values, threads)
    say_read(table, len(users), len(items), len(ratings), ratings.repeats, values is not None)
    return ratings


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


def as_ratings(source: Any, threads: int | None) -> Ratings:
    return source if isinstance(source, Ratings) else read_ratings(source, threads=threads)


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
    last = ratings._only(is_last)
    return Ratings(users, items, last._indptr, last._columns, last._values, len(rows) - len(last))


def _is_ascending(rows: Array, columns: Array, threads: int | None) -> bool:
    def ascends(span: tuple[int, int]) -> bool:
        row, column = rows[span[0] : span[1] + 1], columns[span[0] : span[1] + 1]
        along = (row[1:] == row[:-1]) & (column[1:] > column[:-1])
        return bool(np.all((row[1:] > row[:-1]) | along))

    blocks = spans(len(rows), _BLOCK)
    return all(map(ascends, blocks[:1])) and all(parallel_map(ascends, blocks[1:], threads))


def joined_ids(*maps: tuple[IdMap, IdMap]) -> tuple[IdMap, IdMap]:
    """The users of all the maps, and their items."""
    users, items = (IdMap.of(*(pair[side].to_arrow() for pair in maps))[0] for side in (0, 1))
    (users, _), (items, _) = IdMap.of_each(users.to_arrow(), items.to_arrow())
    return users, items


def merged_clicks(users: IdMap, items: IdMap, *parts: Ratings) -> Ratings:
    """Every pair of the parts, without values, under maps that hold all their ids."""
    pairs = [part._pairs_in(users, items) for part in parts]
    rows, columns = (np.concatenate(side) for side in zip(*pairs, strict=True))
    return from_indices(users, items, rows, columns, None, None)
