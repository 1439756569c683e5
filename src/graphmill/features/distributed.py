"""`PartitionedFeatures`: rows sharded over ranks in blocks, with the hot rows replicated on all.

A gather takes hot rows from the local copy, and asks their owners for the rest by all-to-all.
"""

import contextlib
from typing import Any

import numpy as np

from graphmill.base.arrays import Array
from graphmill.base.errors import InputError
from graphmill.base.settings import parse_size
from graphmill.base.threads import checked_threads
from graphmill.distributed.group import Group
from graphmill.distributed.route import Route
from graphmill.features.cache import expected_uses
from graphmill.features.cuda import memory_for_batch
from graphmill.features.store import FeatureStore
from graphmill.graph.columns import check_row_per_node
from graphmill.graph.graph import Graph
from graphmill.graph.partitioned import PartitionedGraph


class PartitionedFeatures:
    """Rows by node index, sharded over the ranks of a group.

    Rank 0 gives the first rows, rank 1 the next, and so on; a block may be empty. `rows` is
    whatever a `FeatureStore` takes, or one itself. If that is on a GPU, so are the copied rows and
    the results.

    Every rank copies the `cache_size` bytes of rows that are used most according to `cache_by`: a
    graph (by degree), or a number for each of this rank's own rows. Without it, the first rows.
    Making one, and `gather`, are collective calls.
    """

    def __init__(
        self,
        rows: Any,
        group: Any,
        *,
        cache_size: int | str = 0,
        cache_by: Any = None,
        threads: int | None = None,
    ) -> None:
        self._group = group = Group.of(group)
        with group.raise_on_all():
            self._threads = checked_threads(threads)
            own = rows if isinstance(rows, FeatureStore) else FeatureStore(rows, threads=threads)
            budget = parse_size(cache_size, "cache_size")
        group.check_same(
            {
                "the shape of a row": own.shape[1:],
                "the type of the rows": str(own.dtype),
                "cache_size": budget,
                "device": own.device.partition(":")[0],
                "cache_by": type(cache_by).__name__,
            }
        )
        self._own = own
        # Only a GPU is likely to run out of memory while serving, and agreeing costs an all-reduce.
        self._serving = contextlib.nullcontext if own.device == "cpu" else group.raise_on_all
        self._starts = np.append(0, np.cumsum(group.all_gather(np.array([len(own)]))[0]))
        self._first = int(self._starts[group.rank])
        count = min(budget // max(own.rows.width, 1), len(self))
        ours = self._most_used(self._uses(cache_by), count)
        self._hot = group.all_gather(ours + self._first)[0]
        copied = group.all_gather(own.rows.by_row()[ours])[0]
        on_gpu = 0 if own.device == "cpu" else copied.nbytes
        with group.raise_on_all():
            self._cache = FeatureStore(
                copied, cache_size=on_gpu, threads=threads, device=own.device
            )
            upload = own.backend.gpu.upload if own.backend.gpu else np.asarray
            # It ends with a number above every index, so that any search lands within it.
            self._hot_lookup = upload(np.append(self._hot, len(self)))
            self._block_starts = upload(self._starts)

    @property
    def shape(self) -> tuple[int, ...]:
        """The number of rows on all ranks, and then the shape of one."""
        return (len(self), *self._own.shape[1:])

    def __len__(self) -> int:
        return int(self._starts[-1])

    def _uses(self, cache_by: Any) -> Array:
        """How much each of this rank's rows is used."""
        own = np.arange(self._first, self._first + len(self._own))
        if isinstance(cache_by, PartitionedGraph):
            check_row_per_node(cache_by, len(self), "features")
            if cache_by.num_nodes != len(self):
                raise InputError(
                    f"The ranks have {len(self):,} rows for {cache_by.num_nodes:,} nodes."
                )
            route, indptr = Route(self._group, own % self._group.size), cache_by.own_rows.indptr
            row = route.send(own // self._group.size)
            return route.answer(indptr[row + 1] - indptr[row])
        with self._group.raise_on_all():
            if cache_by is None:
                return -own
            if isinstance(cache_by, Graph):
                return expected_uses(cache_by, len(self))[own]
            return expected_uses(cache_by, len(own))

    def _most_used(self, uses: Array, count: int) -> Array:
        """Which of this rank's rows are among the `count` best of all. Ties go to the earlier row.

        No rank ever holds every row's score.
        """
        if not count:
            return np.arange(0)
        group, bits = self._group, uses.astype(np.float64).view(np.int64)
        # Unsigned integers that fall as the floats rise.
        costs = (2**63 - 1) - np.where(bits < 0, -(bits & (2**63 - 1)), bits).view(np.uint64)
        threshold = group.kth_smallest(costs, count)
        chosen, tied = np.flatnonzero(costs < threshold), np.flatnonzero(costs == threshold)
        sizes = group.all_gather(np.array([[len(chosen), len(tied)]]))[0]
        spare = max(0, count - sizes[:, 0].sum() - sizes[: group.rank, 1].sum())
        return np.sort(np.append(chosen, tied[:spare]))

    def gather(self, indices: Any) -> Any:
        """The rows at `indices`. Every rank must call it, if only with no indices."""
        group, backend, hot = self._group, self._own.backend, len(self._hot)
        with group.raise_on_all(), memory_for_batch(gpu := backend.gpu):
            xp = gpu.torch if gpu else np
            wanted = backend.checked_indices(indices, len(self))
            wanted = wanted if gpu else wanted.astype(np.int64, copy=False)  # alike on all ranks
            place = xp.searchsorted(self._hot_lookup, wanted)
            (cold,) = xp.where(self._hot_lookup[place] != wanted)
            if hot:
                out = self._cache.gather(place.clip(max=hot - 1))
            else:
                out = (gpu or np).empty((len(wanted), self._own.rows.width), np.uint8)
            remote = wanted[cold]
            owners = xp.searchsorted(self._block_starts, remote, side="right") - 1
        route = Route(group, owners)
        asked = route.send(remote) - self._first
        with self._serving():
            found = backend.gather_bytes(asked, self._threads)
        out[cold[route.order]] = route.send_back(found)
        return backend.typed(out)

    __getitem__ = gather

    def __repr__(self) -> str:
        shape = " x ".join(f"{size:,}" for size in self.shape)
        return (
            f"<PartitionedFeatures: {shape} on {self._group.size} ranks, {len(self._hot):,} copied>"
        )
