"""bulk.py on GPUs: requests and their edges go from GPU to GPU, many batches per exchange."""

import contextlib
from collections.abc import Iterator, Sequence

import numpy as np

from graphmill.base.arrays import Array
from graphmill.distributed.group import Group
from graphmill.kernels.cuda.device import Tensor
from graphmill.sampling.batch import Batch, Order
from graphmill.sampling.gpu_drawing import CudaRows, Edges, Hidden, running_starts
from graphmill.sampling.gpu_hops import CudaBatches, smaller_batches, starts_of


class CudaBulk:
    """`rows` is this rank's part of the graph: node n is row n // size of rank n % size."""

    def __init__(self, rows: CudaRows, group: Group) -> None:
        self._rows, self._gpu, self._group = rows, rows.gpu, group

    @contextlib.contextmanager
    def _locally(self) -> Iterator[None]:
        remedy = f"Lower bulk. {smaller_batches()}"
        with self._group.raise_on_all(), self._gpu.memory_for("these batches", remedy):
            yield

    def sample(self, orders: Sequence[Order]) -> list[Batch]:
        """A collective call: every rank brings at least one batch, which may have no seeds."""
        with self._locally():
            batches = CudaBatches(self._rows, orders)
        for hop in range(len(self._rows.plan.fanouts)):
            self._hop(batches, hop)
        with self._locally():
            return batches.finish()

    def _hop(self, batches: CudaBatches, hop: int) -> None:
        gpu, torch, group = self._gpu, self._gpu.torch, self._group
        with self._locally():
            requests, request_starts = batches.requests(hop)
            owners, order = torch.sort(requests[:, 0] % group.size, stable=True)
            by_owner = torch.searchsorted(owners, gpu.arange(group.size + 1))
            asked, requests = np.diff(gpu.download(by_owner)), requests[order]
            requests[:, 0].floor_divide_(group.size)
        received = group.exchange_counts(asked)
        requests = group.all_to_all(requests, asked, received)
        with self._locally():
            lengths, served = self._serve(requests, starts_of(received), hop)
        arrived_starts = running_starts(gpu, group.all_to_all(lengths, received, asked))
        counts = np.diff(served.starts), np.diff(gpu.download(arrived_starts[by_owner]))
        columns = {"keys": served.keys, "targets": served.targets, **served.columns}
        columns = {name: group.all_to_all(each, *counts) for name, each in columns.items()}
        with self._locally():
            # The edges arrive by owner. Put them in the order of their requests.
            place = torch.empty_like(order).scatter_(0, order, gpu.arange(len(order)))
            lengths, total = arrived_starts.diff()[place], int(counts[1].sum())
            starts = running_starts(gpu, lengths)
            batches.check_room(batch_starts := gpu.download(starts[request_starts]))
            moves = arrived_starts[place] - starts[:-1]
            source = moves.repeat_interleave(lengths, output_size=total) + gpu.arange(total)
            columns = {name: each[source] for name, each in columns.items()}
            batches.add(Edges(columns.pop("keys"), columns.pop("targets"), columns, batch_starts))

    def _serve(self, requests: Tensor, by_sender: Array, hop: int) -> tuple[Tensor, Edges]:
        """How many edges each request drew, and those edges, with where each sender's begin."""
        gpu, windows = self._gpu, self._rows.windows(requests, hop, Hidden())
        starts = windows.first_edges(gpu.arange(len(requests) + 1))
        edges, kept = self._rows.draw(windows, gpu.download(starts[gpu.upload(by_sender)]))
        return (starts if kept is None else gpu.torch.searchsorted(kept, starts)).diff(), edges
