"""`PartitionedFeatures`: each rank holds a block of the rows, and a copy of the most used ones."""

from typing import Any

import numpy as np

from graphmill.base.arrays import Array, as_indices
from graphmill.base.errors import InputError
from graphmill.base.settings import parse_size
from graphmill.base.threads import checked_threads
from graphmill.distributed.group import Group
from graphmill.distributed.route import Route
from graphmill.features.cache import expected_uses
from graphmill.features.cuda import checked_indices
from graphmill.features.store import FeatureStore
from graphmill.graph.columns import check_row_per_node
from graphmill.graph.graph import Graph
from graphmill.graph.partitioned import PartitionedGraph


class PartitionedFeatures:
    """Rows by node index, spread over the ranks of a group.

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
        self._own, self._width = own, own._width
        self._starts = np.append(0, np.cumsum(group.all_gather(np.array([len(own)]))[0]))
        self._first = int(self._starts[group.rank])
        count = min(budget // max(self._width, 1), len(self))
        ours = self._most_used(self._uses(cache_by), count)
        self._hot = group.all_gather(ours + self._first)[0]
        copied = group.all_gather(own._byte_rows()[ours])[0]
        on_gpu = 0 if own.device == "cpu" else copied.nbytes
        with group.raise_on_all():
            self._cache = FeatureStore(
                copied, cache_size=on_gpu, threads=threads, device=own.device
            )
        self._hot_on_gpu: Any = None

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

        The bar is found by bisection, so no rank holds every row's number.
        """
        if not count:
            return np.arange(0)
        group, bits = self._group, uses.astype(np.float64).view(np.int64)
        scores = np.where(bits < 0, -(bits & (2**63 - 1)), bits)  # integers in the floats' order
        ordered, bar, highest = np.sort(scores), -(2**63), 2**63 - 1
        while bar < highest:
            middle = (bar + highest + 1) // 2
            reaching = group.all_reduce(len(ordered) - np.searchsorted(ordered, middle))
            bar, highest = (middle, highest) if reaching >= count else (bar, middle - 1)
        chosen, tied = np.flatnonzero(scores > bar), np.flatnonzero(scores == bar)
        sizes = group.all_gather(np.array([[len(chosen), len(tied)]]))[0]
        spare = max(0, count - sizes[:, 0].sum() - sizes[: group.rank, 1].sum())
        return np.sort(np.append(chosen, tied[:spare]))

    def gather(self, indices: Any) -> Any:
        """The rows at `indices`. Every rank must call it, if only with no indices."""
        if self._own.device != "cpu":
            return self._gather_on_gpu(indices)
        with self._group.raise_on_all():
            wanted = as_indices(indices, len(self), "indices", "rows of features")
        place = np.searchsorted(self._hot, wanted).clip(max=len(self._hot) - 1)
        if len(self._hot):
            cold, out = np.flatnonzero(self._hot[place] != wanted), self._cache.gather(place)
        else:
            cold, out = np.arange(len(wanted)), np.empty((len(wanted), self._width), np.uint8)
        route = Route(self._group, np.searchsorted(self._starts, wanted[cold], "right") - 1)
        asked = route.send(wanted[cold].astype(np.int64)) - self._first
        found = self._own._gather_bytes(asked, self._threads)
        out[cold[route.order]] = self._group.all_to_all(found, route.received, route.counts)
        return self._own._typed(out)

    __getitem__ = gather

    def _gather_on_gpu(self, indices: Any) -> Any:
        group, own, gpu = self._group, self._own, self._own._gpu_rows().gpu
        torch, remedy = gpu.torch, "Lower cache_size or the batch size."
        with group.raise_on_all(), gpu.memory_for("the rows of a batch", remedy):
            wanted = checked_indices(gpu, indices, len(self))
            if self._hot_on_gpu is None:  # it ends with a number above every index
                self._hot_on_gpu = gpu.upload(np.append(self._hot, len(self)), np.int64)
            place = torch.searchsorted(self._hot_on_gpu, wanted)
            cold = (self._hot_on_gpu[place] != wanted).nonzero().view(-1)
            if len(self._hot):
                out = self._cache.gather(place.clamp_(max=len(self._hot) - 1))
            else:
                out = gpu.empty((len(wanted), self._width), np.uint8)
            remote, order = torch.sort(wanted[cold])  # and so by owner
            asked = np.diff(gpu.download(torch.searchsorted(remote, gpu.upload(self._starts))))
        received = group.exchange_counts(asked)
        ours = group.all_to_all(remote, asked, received) - self._first
        with group.raise_on_all():
            found = own._gpu_rows().gather(ours, torch.uint8, (self._width,))
        out[cold[order]] = group.all_to_all(found, received, asked)
        return out.view(-1).view(own.dtype).view(len(wanted), *self.shape[1:])

    def __repr__(self) -> str:
        shape = " x ".join(f"{size:,}" for size in self.shape)
        return (
            f"<PartitionedFeatures: {shape} on {self._group.size} ranks, {len(self._hot):,} copied>"
        )
