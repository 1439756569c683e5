"""Which users each rank holds, and what must be worked out over the ratings of all of them."""

import math
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from graphmill.base import arrow
from graphmill.base.arrays import Array, read_only
from graphmill.base.errors import InputError
from graphmill.base.rng import rng_key
from graphmill.base.threads import parallel_map
from graphmill.distributed.group import Group
from graphmill.factorization.factors import Matched
from graphmill.factorization.ratings import Ratings
from graphmill.graph.csr import row_spans
from graphmill.ids.id_map import IdMap
from graphmill.kernels import cpu

# A user's row costs time and memory too: about as much as so many ratings.
_RATINGS_PER_ROW = 8


@dataclass(frozen=True, eq=False)
class UserSplit:
    """Rank r holds the users starts[r]..starts[r + 1]-1 and all their ratings, and knows the ids
    of all items. Methods are collective, and take this rank's ratings."""

    group: Group
    starts: Array

    @classmethod
    def alone(cls, ratings: Ratings) -> Self:
        return cls(Group.of(None), np.array([0, ratings.num_users]))

    @classmethod
    def balanced(cls, group: Group, users: Array, ratings: Array) -> Self:
        """`ratings` is how many come before each of `users`, which rise from 0 to their count."""
        size, cost = group.size, ratings + _RATINGS_PER_ROW * users
        if users[-1] < size:
            raise InputError(f"{users[-1]} users are too few for {size} ranks. Use fewer ranks.")
        ranks = np.arange(size + 1)
        starts = np.interp(cost[-1] * ranks / size, cost, users).round().astype(np.int64)
        spare = np.clip(np.maximum.accumulate(starts - ranks), 0, users[-1] - size)
        return cls(group, spare + ranks)  # at least one user each

    @property
    def first(self) -> int:
        return int(self.starts[self.group.rank])

    @property
    def users(self) -> int:
        return int(self.starts[-1])

    def count(self, ratings: Ratings) -> int:
        return int(self.group.all_reduce(len(ratings)))

    def before(self, ratings: Ratings) -> int:
        """How many ratings the lower ranks hold."""
        counts = self.group.exchange_counts([len(ratings)] * self.group.size)
        return int(counts[: self.group.rank].sum())

    def own(self, whole: Ratings) -> Ratings:
        """This rank's part of ratings that every rank has."""
        if self.group.size == 1:
            return whole
        start, stop = self.starts[self.group.rank : self.group.rank + 2].tolist()
        indptr, users = whole._indptr[start : stop + 1], whole._users.values[start:stop]
        part = slice(indptr[0], indptr[-1])
        values = None if whole._values is None else whole._values[part]
        return Ratings(IdMap(users), whole._items, indptr - indptr[0], whole._columns[part], values)

    def matched(self, whole: Ratings, ratings: Ratings) -> Matched:
        """This rank's part of test ratings that every rank has. Rank 0 takes the cold users."""
        found = Matched.of(whole, ratings._users, ratings._items)
        if self.group.size == 1:
            return found
        known = self.group.all_reduce(found.rows >= 0, "max") > 0
        ours = (found.rows >= 0) | (~known & (self.group.rank == 0))
        kept = whole._only(np.repeat(ours, np.diff(whole._indptr)))
        return Matched(kept, found.rows, found.columns)

    def mean_and_deviation(self, ratings: Ratings, threads: int | None) -> tuple[float, float]:
        own = ratings._mean_and_deviation(threads) if len(ratings) else (0.0, 0.0)
        if self.group.size == 1:
            return own
        counts, means, deviations = self.group.all_gather(np.array([[len(ratings), *own]]))[0].T
        origin = means[counts.argmax()]  # so that equal ratings have no spread at all
        mean = origin + np.average(means - origin, weights=counts)
        return float(mean), math.sqrt(
            np.average(deviations**2 + (means - mean) ** 2, weights=counts)
        )

    def hold_out(self, ratings: Ratings, share: float, seed: int) -> tuple[Ratings, Ratings]:
        """The ratings to keep and to hold out, as one process would choose them.

        The ranks take turns, since an item's last rating must stay.
        """
        left, before = self.group.all_reduce(ratings._item_counts), self.before(ratings)
        for rank in range(self.group.size):
            if rank == self.group.rank:
                parts = ratings._split(share, seed, before, left)
            left = self.group.all_reduce(left, "min")
        return parts

    def fingerprint(self, ratings: Ratings, threads: int | None) -> str:
        """A sum over users and items, and so the same for any number of ranks."""
        tables = {
            "users": (self.first, *_packed(ratings._users)),
            "columns": (self.first, ratings._indptr, ratings._columns),
        }
        if ratings._values is not None:
            tables["values"] = self.first, ratings._indptr, ratings._values.view(np.int32)
        if self.group.rank == 0:
            tables["items"] = 0, *_packed(ratings._items)

        def digest(task: tuple[str, int, int]) -> int:
            name, start, stop = task
            first, indptr, words = tables[name]
            rows = read_only(indptr[start : stop + 1]), read_only(words)
            return int(cpu.blocks.digest(rng_key(0, name), first + start, *rows))

        tasks = [(name, *span) for name in tables for span in row_spans(tables[name][1], 1 << 20)]
        total = sum(self.group.all_gather_json(sum(parallel_map(digest, tasks, threads))))
        return f"{total % 2**64:016x}"


def _packed(ids: IdMap) -> tuple[Any, Array]:
    """Where each id's words begin, and the words."""
    if ids.is_text:
        return arrow.to_packed(ids.to_arrow())
    return np.arange(0, 2 * len(ids) + 1, 2), np.ascontiguousarray(ids.array, "i8").view(np.int32)
