"""Ratings read by a group: each rank parses a part of the files, and deals it out by user."""

from typing import Any

import numpy as np

from graphmill.base.arrays import Array, index_type, release_freed_memory
from graphmill.base.threads import spans
from graphmill.distributed.group import Group
from graphmill.distributed.id_map import DistributedIdMap, number_ids
from graphmill.distributed.reading import add_up_tallies, part_of
from graphmill.distributed.route import send_text
from graphmill.factorization.factors import Matched
from graphmill.factorization.ratings import ROLES, Ratings, from_indices, no_ratings, say_read
from graphmill.factorization.split import UserSplit
from graphmill.ids.id_map import IdMap
from graphmill.io import reader
from graphmill.io.options import ReadOptions

# Users are counted in this many ranges a rank, to find cuts that balance the ranks.
_RANGES_PER_RANK = 1 << 10


class Part:
    """The rows that this rank has read, under the numbering of all ranks. Methods are collective.

    `known` is users and items to number as well, which every rank has.
    """

    def __init__(
        self,
        group: Group,
        source: Any,
        reading: ReadOptions,
        threads: int | None,
        known: tuple[IdMap, IdMap] | None = None,
    ) -> None:
        self._group, self._threads = group, threads
        with group.raise_on_all():
            rows = reader.read(source, ROLES, reading, threads, part=part_of(group))
            local = [
                IdMap.of(rows.pop(name), threads=threads, in_place=True)
                for name in ("user", "item")
            ]
        self._table, self._runs = rows.table, np.array(rows.runs, np.int64).reshape(-1, 2)
        add_up_tallies(group, self._table)
        if not self._table.tally.rows:
            raise no_ratings(self._table)
        spaces = [[ids.to_arrow()] for ids, _ in local]
        for space, ids in zip(spaces, known or (), strict=False):
            start, stop = (len(ids) * rank // group.size for rank in (group.rank, group.rank + 1))
            space.append(ids.to_arrow()[start:stop])
        (self._users, users), (items, columns) = number_ids(group, *spaces)
        self._items = items.gathered()
        self._columns = dict(rows)
        for name, index, (_, (column,)) in zip(
            ("user", "item"), (users[0], columns[0]), local, strict=True
        ):
            self._columns[name] = column = np.require(column, index.dtype, "W")
            for span in spans(len(column), 1 << 18):
                column[slice(*span)] = index[column[slice(*span)]]
        self.has_values = "rating" in self._columns

    def deal(self) -> tuple[UserSplit, Ratings]:
        """Splits the users between the ranks, and gives each the ratings of its own."""
        group, count = self._group, len(self._users)
        width = -(-count // (_RANGES_PER_RANK * group.size))
        edges = np.append(np.arange(0, count, width), count)
        counts = np.zeros(len(edges), np.int64)
        for span in spans(len(self._columns["user"]), 1 << 18):
            ranges = self._columns["user"][slice(*span)] // width
            counts[1:] += np.bincount(ranges, minlength=len(edges) - 1)
        split = UserSplit.balanced(group, edges, np.cumsum(group.all_reduce(counts)))
        self._send("user", split.starts)
        self._columns["user"] -= split.first
        return split, self._built(IdMap(_moved(self._users, split.starts).own))

    def matched(self, split: UserSplit, ratings: Ratings) -> Matched:
        """Deals test ratings to the ranks that train their users. Cold users go to any."""
        group, ours = self._group, ratings._users.values
        found = DistributedIdMap(group, ours, split.starts).find(self._users.own)
        found = np.where(found < 0, split.starts[np.arange(len(found)) % group.size], -1 - found)
        # Now a known user is -1 less its index, and a cold one is some rank's first.
        rows = _looked_up(self._users, found, self._columns["user"])
        self._columns |= {"row": np.where(rows < 0, -1 - rows, rows), "cold": rows >= 0}
        self._send("row", split.starts)
        columns = self._columns
        _, first, columns["user"] = np.unique(columns["user"], True, True)
        rows = np.where(columns["cold"][first], -1, columns["row"][first] - split.first)
        test = self._built(IdMap(len(first)))
        return Matched(test, rows, ratings._items.find(self._items.to_arrow()))

    def _send(self, key: str, starts: Array) -> None:
        """Sends each row to the rank whose range holds its `key`. They arrive in the order of the
        input, which decides between repeats. One column at a time is in memory twice."""
        group, columns, runs = self._group, self._columns, self._runs
        counts = np.zeros((len(runs), group.size), np.int64)
        for run, stop in enumerate(np.cumsum(runs[:, 1])):
            rows = slice(stop - runs[run, 1], stop)
            owners = np.searchsorted(starts[1:], columns[key][rows], "right").astype(np.uint16)
            counts[run] = np.bincount(owners, minlength=group.size)
            order = np.argsort(owners, kind="stable")
            for column in columns.values():
                column[rows] = column[rows][order]
        listed = np.column_stack([np.tile(runs[:, 0], group.size), counts.T.ravel()])
        each = [len(runs)] * group.size
        coming = group.all_to_all(listed, each, group.exchange_counts(each))
        received = group.exchange_counts(counts.sum(axis=0))
        by_owner = np.arange(counts.size).reshape(counts.shape).T.ravel()
        for name in list(columns):
            moving = _reordered(columns.pop(name), counts.ravel(), by_owner)
            moving = group.all_to_all(moving, counts.sum(axis=0), received)
            columns[name] = _reordered(moving, coming[:, 1], np.argsort(coming[:, 0]))

    def _built(self, users: IdMap) -> Ratings:
        columns, self._columns = self._columns, {}
        release_freed_memory()
        with self._group.raise_on_all():
            rows = columns.pop("user").astype(index_type(len(users)), copy=False)
            ratings = from_indices(
                users, self._items, rows, columns["item"], columns.get("rating"), self._threads
            )
        count, repeats = self._group.all_reduce([len(ratings), ratings.repeats]).tolist()
        say_read(self._table, len(self._users), len(self._items), count, repeats, self.has_values)
        return ratings


def _reordered(values: Array, lengths: Array, order: Array) -> Array:
    """`values` is pieces of these lengths; the result has them in this order."""
    ends = np.cumsum(lengths)
    return np.concatenate([values[:0], *(values[ends[i] - lengths[i] : ends[i]] for i in order)])


def _moved(ids: DistributedIdMap, starts: Array) -> DistributedIdMap:
    """The same ids, cut at other places."""
    group, rank = ids.group, ids.group.rank
    counts = np.diff(np.clip(starts, *ids.starts[rank : rank + 2]))
    received = np.diff(np.clip(ids.starts, *starts[rank : rank + 2]))
    if ids.is_text:
        return DistributedIdMap(group, send_text(group, ids.own, counts, received), starts)
    return DistributedIdMap(group, group.all_to_all(ids.own, counts, received), starts)


def _looked_up(ids: DistributedIdMap, values: Array, indices: Array) -> Array:
    """The value at each index, where each rank has the `values` of its own ids."""
    group, (asked, places) = ids.group, np.unique(indices, return_inverse=True)
    counts = np.diff(np.searchsorted(asked, ids.starts))
    received = group.exchange_counts(counts)
    answers = values[group.all_to_all(asked, counts, received) - ids.starts[group.rank]]
    return group.all_to_all(answers, received, counts)[places]
