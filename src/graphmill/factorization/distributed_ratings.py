"""Shards ratings by user: each rank gets a range of the users, their ratings, and all item ids.

Each rank parses a part of the files, and an all-to-all takes every row to its user's rank. Data in
memory must be the same on all ranks, and each takes its own range of it.
"""

from dataclasses import replace
from typing import Any

import numpy as np

from graphmill.base.arrays import Array, index_type, release_freed_memory
from graphmill.base.errors import InputError
from graphmill.base.threads import spans
from graphmill.distributed.group import Group
from graphmill.distributed.id_map import DistributedIdMap, number_ids
from graphmill.distributed.reading import add_up_tallies, part_of
from graphmill.distributed.route import Route, send_text
from graphmill.factorization.dataset import Dataset, ReadPlan, as_ratings, digest, opened, sizes_of
from graphmill.factorization.factors import MatchedRatings
from graphmill.factorization.ratings import Ratings, from_indices
from graphmill.factorization.read import SAMPLE, feedback_of, no_ratings, read_rows, say_read
from graphmill.graph.csr import EdgeList
from graphmill.ids.id_map import IdMap
from graphmill.io.options import ReadOptions
from graphmill.io.parts import names_files
from graphmill.training.trainer import FitRequest

# Users are counted in this many ranges a rank, to find cuts that balance the ranks.
_RANGES_PER_RANK = 1 << 10
# A user's row costs time and memory too: about as much as so many ratings.
_RATINGS_PER_ROW = 8


def read_shard(request: FitRequest[Any], plan: ReadPlan) -> Dataset:
    """`read_dataset` for one rank of a group."""
    group, source, test, options = request.group, request.data, request.test, request.read_options
    kinds = [None if each is None else names_files(each) for each in (source, test)]
    group.check_same({"the kind of data": kinds, "the reading": options})

    def read(source: Any, name: str, plan: ReadPlan) -> _ParsedRatings | _ReplicatedRatings:
        if names_files(source):
            return _ParsedRatings(request, source, plan)
        threads = plan.threads
        with group.raise_on_all():
            rows = opened(source, options, threads, plan.timed, plan.as_format_1)
            every = as_ratings(rows, name, plan.expected, threads)
        group.check_same({f"the {name}": f"{digest(every, 0, threads):016x}"})
        numbered = every.with_ids_of(plan.older, plan.as_format_1, threads)
        return _ReplicatedRatings(group, numbered, sizes_of(every))

    starts, ratings, sizes = read(source, "training data", plan).shard()
    if test is not None:
        like_training = replace(plan, expected=ratings.kind, timed=False, older=None)
        test = read(test, "test data", like_training).matched(starts, ratings)
    return Dataset(ratings, ratings, test, sizes, group, int(starts[group.rank]), int(starts[-1]))


def _balanced_starts(size: int, users: Array, ratings: Array) -> Array:
    """Each rank's first user, then the number of users. `ratings` is how many come before each
    of `users`, which rise from 0 to that number."""
    if users[-1] < size:
        raise InputError(f"{users[-1]} users are too few for {size} ranks. Use fewer ranks.")
    ranks, cost = np.arange(size + 1), ratings + _RATINGS_PER_ROW * users
    starts = np.interp(cost[-1] * ranks / size, cost, users).round().astype(np.int64)
    spare = np.clip(np.maximum.accumulate(starts - ranks), 0, users[-1] - size)
    return spare + ranks  # at least one user each


class _ReplicatedRatings:
    """Ratings that every rank has in full."""

    def __init__(self, group: Group, whole: Ratings, sizes: dict[str, int]) -> None:
        self._group, self._whole, self._sizes = group, whole, sizes

    def shard(self) -> tuple[Array, Ratings, dict[str, int]]:
        """Each rank's first user, this rank's ratings, and the sizes of the input."""
        group, whole = self._group, self._whole
        starts = _balanced_starts(group.size, np.arange(whole.num_users + 1), whole.indptr)
        ours = slice(*starts[group.rank : group.rank + 2].tolist())
        own = whole.of_users(ours, IdMap(whole.user_map.values[ours]))
        return starts, own, self._sizes

    def matched(self, starts: Array, train: Ratings) -> MatchedRatings:
        """As test ratings: those of this rank's users. Rank 0 takes the cold users."""
        group, whole = self._group, self._whole
        found = MatchedRatings.of(whole, train.user_map, train.item_map)
        known = group.all_reduce(found.rows >= 0, "max") > 0
        ours = (found.rows >= 0) | (~known & (group.rank == 0))
        kept = whole.select(np.repeat(ours, np.diff(whole.indptr)))
        return MatchedRatings(kept, found.rows, found.columns)


class _ParsedRatings:
    """This rank's part of the files' rows. Ids are numbered over all ranks, with `older`'s."""

    def __init__(self, request: FitRequest[Any], source: Any, plan: ReadPlan) -> None:
        group, options = request.group, ReadOptions(**request.read_options)
        older, threads = plan.older, plan.threads
        self._group, self._threads = group, threads
        with group.raise_on_all():
            read = read_rows(source, options, threads, part_of(group), plan.timed)
            self._rows = read.as_rated() if plan.as_format_1 else read
            rows = self._rows.columns
            local = [
                IdMap.of(rows.pop(name), threads=threads, in_place=True)
                for name in ("user", "item")
            ]
        self._runs = rows.runs
        add_up_tallies(group, rows.table)
        if not rows.table.tally.rows:
            raise no_ratings(rows.table)
        values = rows.get("value", np.empty(0, np.float32))
        sample = group.all_gather(values[:: 1 + group.total(len(values)) // SAMPLE])[0]
        self._kind = feedback_of(self._rows, sample, plan.expected)
        del values
        spaces = [[ids.to_arrow()] for ids, _ in local]
        known = () if older is None else (older.user_map, older.item_map)
        for space, ids in zip(spaces, known, strict=False):
            start, stop = (len(ids) * rank // group.size for rank in (group.rank, group.rank + 1))
            space.append(ids.to_arrow()[start:stop])
        if plan.as_format_1:
            (self._users, users), (items, columns) = number_ids(group, *spaces)
        else:
            (self._users, users), (items, columns) = (number_ids(group, each)[0] for each in spaces)
        self._items = items.gathered()
        self._columns = {name: rows.pop(name) for name in list(rows.keys())}
        for name, index, (_, (column,)) in zip(
            ("user", "item"), (users[0], columns[0]), local, strict=True
        ):
            self._columns[name] = column = np.require(column, index.dtype, "W")
            for start, stop in spans(len(column), 1 << 18):
                column[start:stop] = index[column[start:stop]]

    def shard(self) -> tuple[Array, Ratings, dict[str, int]]:
        group, count = self._group, len(self._users)
        width = -(-count // (_RANGES_PER_RANK * group.size))
        edges = np.append(np.arange(0, count, width), count)
        counts = np.zeros(len(edges), np.int64)
        for start, stop in spans(len(self._columns["user"]), 1 << 18):
            ranges = self._columns["user"][start:stop] // width
            counts[1:] += np.bincount(ranges, minlength=len(edges) - 1)
        starts = _balanced_starts(group.size, edges, np.cumsum(group.all_reduce(counts)))
        self._send("user", starts)
        self._columns["user"] -= int(starts[group.rank])
        own = self._build(_repartitioned(self._users, starts))
        # The id maps also hold an older model's ids, which the input's sizes leave out.
        sizes = sizes_of(own) | {"users": int(np.count_nonzero(np.diff(own.indptr)))}
        sizes = dict(zip(sizes, group.all_reduce([*sizes.values()]).tolist(), strict=True))
        sizes["items"] = int(np.count_nonzero(group.all_reduce(own.item_counts)))
        return starts, own, sizes

    def matched(self, starts: Array, train: Ratings) -> MatchedRatings:
        """As test ratings: sends each to the rank that trains its user. Cold users go to any."""
        group, columns = self._group, self._columns
        found = DistributedIdMap(group, train.user_map.values, starts).find(self._users.own)
        # A known user becomes -1 - its index, and a cold one the first index of some rank.
        found = np.where(found < 0, starts[np.arange(len(found)) % group.size], -1 - found)
        rows = _look_up(self._users, found, columns["user"])
        columns |= {"row": np.where(rows < 0, -1 - rows, rows), "cold": rows >= 0}
        self._send("row", starts)
        _, first, columns["user"] = np.unique(columns["user"], True, True)
        rows = np.where(columns["cold"][first], -1, columns["row"][first] - starts[group.rank])
        test = self._build(IdMap(len(first)))
        return MatchedRatings(test, rows, train.item_map.find(self._items.to_arrow()))

    def _send(self, key: str, starts: Array) -> None:
        """Sends each row to the rank whose range holds its `key`. Rows arrive in the order of the
        input, which decides between repeats. Only one column at a time is in memory twice."""
        group, columns = self._group, self._columns
        # The reader's runs of rows, as (position in the input, length), by rank.
        runs = group.all_gather_json(self._runs)
        padding = [0] * (max(map(len, runs)) - len(self._runs))
        ends = np.cumsum([length for _, length in self._runs] + padding)[:-1]
        owners = [
            np.searchsorted(starts[1:], run, "right").astype(np.uint16)
            for run in np.split(columns[key], ends)
        ]

        def exchange(column: Array) -> list[Array]:
            arrived = {}
            for number, run in enumerate(np.split(column, ends)):
                route = Route(group, owners[number])
                by_sender = np.split(route.send(run), np.cumsum(route.received)[:-1])
                for sender, rows in enumerate(by_sender):
                    if number < len(runs[sender]):
                        arrived[runs[sender][number][0], sender, number] = rows
            return [arrived[position] for position in sorted(arrived)]

        for name in list(columns):
            columns[name] = np.concatenate(exchange(columns.pop(name)))
            release_freed_memory()

    def _build(self, users: IdMap) -> Ratings:
        columns, self._columns = self._columns, {}
        with self._group.raise_on_all():
            rows = columns.pop("user").astype(index_type(len(users)), copy=False)
            pairs = EdgeList(rows, columns["item"], columns.get("value"), columns.get("time"))
            ratings = from_indices(users, self._items, pairs, self._kind, self._threads)
        count, repeats = self._group.all_reduce([len(ratings), ratings.repeats]).tolist()
        say_read(self._rows, len(self._users), len(self._items), count, repeats, self._kind)
        # If any rank's clicks repeat, all have counts.
        return replace(ratings, values=ratings.values_or_ones()) if repeats else ratings


def _repartitioned(ids: DistributedIdMap, starts: Array) -> IdMap:
    """This rank's ids, once the ranks' ranges begin at `starts` instead."""
    group, rank = ids.group, ids.group.rank
    counts = np.diff(np.clip(starts, *ids.starts[rank : rank + 2]))
    received = np.diff(np.clip(ids.starts, *starts[rank : rank + 2]))
    if ids.is_text:
        return IdMap(send_text(group, ids.own, counts, received))
    return IdMap(group.all_to_all(ids.own, counts, received))


def _look_up(ids: DistributedIdMap, values: Array, indices: Array) -> Array:
    """The value at each index, where each rank has the `values` of its own ids."""
    asked, places = np.unique(indices, return_inverse=True)
    route = Route(ids.group, np.searchsorted(ids.starts[1:], asked, "right"))
    return route.answer(values[route.send(asked) - ids.starts[ids.group.rank]])[places]
