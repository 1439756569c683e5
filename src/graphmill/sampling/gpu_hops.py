"""Samples many batches at once on a GPU, identical to those that hops.py makes one by one.

Each hop is a fixed, small number of launches and of waits for the GPU, however many the batches.
kernels/cuda/relabel.cu describes keys and the table that numbers them.
"""

import dataclasses
from collections.abc import Sequence

import numpy as np

from graphmill.base.arrays import Array
from graphmill.base.errors import InputError, option
from graphmill.base.rng import rng_key
from graphmill.kernels.cuda.device import Tensor, get_device
from graphmill.sampling import hubs
from graphmill.sampling.batch import Batch, Order
from graphmill.sampling.drawing import check_batch_size
from graphmill.sampling.gpu_drawing import (
    REQUEST,
    REQUEST_WORDS,
    START,
    STOP,
    CudaRows,
    Edges,
    Hidden,
    Windows,
    running_starts,
)

# Items and slots are numbered in 32 bits.
MOST_ITEMS = 2**31 - 1
_INDUCED_AT_ONCE = 1 << 25
# The GPU reads about so many arcs while the host searches for one node.
_ARCS_PER_SEARCH = 1 << 11


class TooManyError(InputError):
    """These batches cannot be numbered together."""

    def __init__(self) -> None:
        super().__init__(f"A batch is too large for a GPU. {smaller_batches()}")


def smaller_batches() -> str:
    return f"Lower {option('fanout')} or {option('batch_size')}."


def sample_on_gpu(rows: CudaRows, orders: Sequence[Order]) -> list[Batch]:
    """Batches that do not fit the GPU together are made half at a time."""
    gpu = get_device(rows.gpu.name)  # which refuses a forked child
    if len(orders) == 1:
        with gpu.memory_for("a batch", smaller_batches()):
            return CudaBatches(rows, orders).sample()
    try:
        return CudaBatches(rows, orders).sample()
    except (TooManyError, gpu.torch.OutOfMemoryError):
        pass  # leaving the handler frees what the attempt held
    half = len(orders) // 2
    return sample_on_gpu(rows, orders[:half]) + sample_on_gpu(rows, orders[half:])


def starts_of(counts: Array | Sequence[int]) -> Array:
    return np.concatenate([[0], np.cumsum(counts, dtype=np.int64)])


class CudaBatches:
    """Some batches in the making. Their nodes lie end to end, as keys."""

    def __init__(self, rows: CudaRows, orders: Sequence[Order]) -> None:
        self.rows, self.gpu, self._plan, self._orders = rows, rows.gpu, rows.plan, orders
        self._relabel, upload = self.gpu.kernels("relabel"), self.gpu.upload
        self._nodes_per_hop = [np.array([len(order.seeds) for order in orders], np.int64)]
        self._counts = self._nodes_per_hop[0]
        self._hops: list[tuple[Tensor, Edges]] = []
        self._bits = self._plan.graph_nodes.bit_length()
        seeds = np.concatenate([order.seeds for order in orders], dtype=np.int64)
        tags = np.arange(len(seeds) if self._plan.disjoint else len(orders))
        if len(tags) << self._bits > 2**63:
            raise TooManyError
        tags = tags if self._plan.disjoint else tags.repeat(self._counts)
        self._nodes = upload(seeds | tags << self._bits)
        times = [order.time for order in orders if order.time is not None]
        self._times = upload(np.concatenate(times).view(np.int64)) if times else None
        self._hidden, hidden = Hidden(), [order.hidden for order in orders]
        if any(map(len, hidden)):
            starts = starts_of([len(arcs) for arcs in hidden])
            self._hidden = Hidden(upload(np.concatenate(hidden)), upload(starts))

    def sample(self) -> list[Batch]:
        for hop in range(len(self._plan.fanouts)):
            requests, request_starts = self.requests(hop)
            windows = self.rows.windows(requests, hop, self._hidden)
            starts = self.gpu.download(windows.first_edges(request_starts))
            self.check_room(starts)
            edges, _ = self.rows.draw(windows, starts)
            del requests, windows
            self.add(edges)
        if self._plan.induced:
            self._hops = [self._induced()]
        return self.finish()

    def requests(self, hop: int) -> tuple[Tensor, Tensor]:
        """The nodes that draw in a hop, and where each batch's begin. In hop -1, all do."""
        all_draw = hop < 0 or self._plan.expand == "all"
        starts = starts_of(self._counts if all_draw else self._nodes_per_hop[-1])
        streams = [*(rng_key(int(order.stream), max(hop, 0)) for order in self._orders), 0]
        bits = np.array(streams, np.uint64).view(np.int64)
        table = self.gpu.upload(np.stack([starts_of(self._counts), starts, bits]))
        requests = self.gpu.empty((starts[-1], REQUEST_WORDS), np.int64)
        given = (self._nodes, self._bits, *table, len(self._orders), self._times)
        self._relabel.requests(*given, requests, threads=len(requests))
        return requests, table[1]

    def check_room(self, edge_starts: Array) -> None:
        earlier = sum(np.diff(edges.starts) for _, edges in self._hops)
        check_batch_size(int((self._counts + earlier + np.diff(edge_starts)).max()))
        if len(self._nodes) + edge_starts[-1] > MOST_ITEMS:
            raise TooManyError

    def add(self, edges: Edges) -> None:
        """Numbers a hop's neighbours, and appends the new ones to their batches."""
        gpu, known, count = self.gpu, len(self._nodes), len(edges.keys)
        table = gpu.upload(np.stack([starts_of(self._counts), edges.starts]))
        items = (self._nodes, edges.keys, *table, len(self._orders))
        slots, sources = gpu.full(2 * (known + count), -1, np.int32), gpu.empty(count, np.int32)
        self._relabel.enter(*items, slots, sources, threads=known + count)
        is_new = gpu.empty(count, np.int32)
        self._relabel.mark(slots, known, count, sources, is_new, threads=count)
        new_before = running_starts(gpu, is_new)
        del slots, is_new
        added = np.diff(gpu.download(new_before[table[1]])).astype(np.int64)
        self._nodes = gpu.empty(known + added.sum(), np.int64)
        self._relabel.number(*items, new_before, sources, self._nodes, threads=known + count)
        self._nodes_per_hop.append(added)
        self._counts = self._counts + added
        self._hops.append((sources, dataclasses.replace(edges, keys=None)))

    def _induced(self) -> tuple[Tensor, Edges]:
        """Every edge between each batch's nodes. Rows are read some at a time, to bound memory."""
        gpu, torch, batches = self.gpu, self.gpu.torch, len(self._orders)
        requests, request_starts = self.requests(-1)
        windows = self._with_hubs_searched(self.rows.windows(requests, -1, self._hidden))
        starts, zeros = windows.first_edges(request_starts), gpu.zeros(batches + 1, np.int64)
        slots = gpu.full(2 * len(self._nodes), -1, np.int32)
        known = (request_starts, zeros, batches, slots)
        self._relabel.enter(self._nodes, None, *known, None, threads=len(self._nodes))
        total, parts, kept_starts = int(starts[-1]), [], zeros
        for first in range(0, max(total, 1), _INDUCED_AT_ONCE):
            count = min(_INDUCED_AT_ONCE, total - first)
            keys, targets, arcs = self.rows.choose(windows, first, count, by_weight=False)
            sources = gpu.empty(count, np.int32)
            found = (starts, first, keys, count, sources)
            self._relabel.look_up(self._nodes, *known, *found, threads=count)
            kept = (sources >= 0).nonzero().view(-1)
            kept_starts = kept_starts + torch.searchsorted(kept, starts - first)
            parts.append([each[kept] for each in (sources, targets, arcs) if each is not None])
        sources, targets, *rest = map(torch.cat, zip(*parts, strict=True))
        columns = self.rows.columns(*rest) if rest else {}
        return sources, Edges(None, targets, columns, gpu.download(kept_starts))

    def _with_hubs_searched(self, windows: Windows) -> Windows:
        """Of a row that is far longer than its subgraph, keeps the arcs that the host finds."""
        if self._plan.hubs is None or not self._plan.hubs.count:
            return windows
        gpu, rows, tags = self.gpu, windows.rows, self._nodes >> self._bits
        lengths, sizes = rows[:, STOP] - rows[:, START], tags.bincount()[tags[rows[:, REQUEST]]]
        long = (lengths > (_ARCS_PER_SEARCH * sizes).clamp(min=hubs.LONG_WINDOW)).nonzero().view(-1)
        if not len(long):
            return windows
        start, stop, owner = gpu.download(rows[long]).T[[START, STOP, REQUEST]]
        tags, nodes = np.divmod(gpu.download(self._nodes), 1 << self._bits)
        found = self._plan.hubs.arcs_among(start, stop, tags[owner], nodes, tags)
        by_batch = np.split(found, owner[found[1]].searchsorted(self._counts.cumsum()[:-1]), axis=1)
        shown = [
            part[:, ~np.isin(part[0], order.hidden)]
            for part, order in zip(by_batch, self._orders, strict=True)
        ]
        return windows.narrowed(gpu, long, *np.concatenate(shown, axis=1))

    def finish(self) -> list[Batch]:
        """The batches, whose tensors are views of a few that they share."""
        gpu, plan, batches = self.gpu, self._plan, len(self._orders)
        by_hop = np.array([np.diff(edges.starts) for _, edges in self._hops], np.int64)
        by_hop = by_hop.reshape(-1, batches)
        # For each hop, how many edges each batch has from the hops before.
        earlier = np.pad(by_hop.cumsum(axis=0) - by_hop, ((0, 0), (0, 1)))
        node_starts, edge_starts = starts_of(self._counts), starts_of(by_hop.sum(axis=0))
        # One upload for all of these, since each would wait for the GPU.
        table = [node_starts, edge_starts, *earlier, *(edges.starts for _, edges in self._hops)]
        node_at, edge_at, *of_hops = gpu.upload(np.stack(table))
        earlier_on_gpu, hop_starts = of_hops[: len(by_hop)], of_hops[len(by_hop) :]
        edge_index = gpu.empty(2 * edge_starts[-1], np.int64)
        columns = {name: gpu.empty(edge_starts[-1], np.int64) for name in plan.columns()}
        for hop, (sources, edges) in enumerate(self._hops):
            where, count = (hop_starts[hop], edge_at, earlier_on_gpu[hop], batches), len(sources)
            self._relabel.place_edges(sources, edges.targets, *where, edge_index, threads=count)
            for name, column in columns.items():
                self._relabel.place_column(edges.columns[name], *where, column, threads=count)
        nodes = gpu.empty(len(self._nodes), np.int64)
        seed_of = gpu.empty(len(nodes), np.int64) if plan.disjoint else None
        out = (nodes, seed_of)
        self._relabel.unpack(self._nodes, self._bits, node_at, batches, *out, threads=len(nodes))
        nodes_per_hop = np.stack(self._nodes_per_hop)

        def batch(b: int) -> Batch:
            own = slice(*node_starts[b : b + 2].tolist())
            first, last = edge_starts[b : b + 2].tolist()
            return Batch(
                nodes=nodes[own],
                edge_index=edge_index[2 * first : 2 * last].view(2, last - first),
                nodes_per_hop=nodes_per_hop[:, b].tolist(),
                edges_per_hop=by_hop[:, b].tolist(),
                seed_of=None if seed_of is None else seed_of[own],
                _edges_are="induced" if plan.induced else plan.expand,
                **{name: column[first:last] for name, column in columns.items()},
            )

        return [batch(b) for b in range(batches)]
