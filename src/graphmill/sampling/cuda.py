"""The CUDA sampling backend: many batches per launch, identical to the CPU's.

Each hop is a fixed, small number of launches and of waits for the GPU, however many the batches.
kernels/cuda/relabel.cu describes keys and the hash table that relabels them.
"""

import dataclasses
from collections.abc import Sequence

import numpy as np

from graphmill.base.arrays import Array
from graphmill.base.errors import InputError
from graphmill.distributed.route import Route
from graphmill.kernels.cuda.device import CudaDevice, Tensor, get_device
from graphmill.sampling import hubs
from graphmill.sampling.batch import (
    Batch,
    BatchRequest,
    check_batch_size,
    smaller_batches,
)
from graphmill.sampling.cuda_draw import (
    QUERY,
    QUERY_WORDS,
    START,
    STOP,
    CudaGraph,
    CudaRowRanges,
    HiddenArcs,
    HopEdges,
    prefix_sums,
)
from graphmill.sampling.settings import Plan

# Items and slots are numbered in 32 bits.
MOST_ITEMS = 2**31 - 1
_INDUCED_AT_ONCE = 1 << 25
# The GPU reads about so many arcs while the host searches for one node.
_ARCS_PER_SEARCH = 1 << 11


class _TooManyError(InputError):
    def __init__(self) -> None:
        super().__init__(f"A batch is too large for a GPU. {smaller_batches()}")


class CudaSampling:
    def __init__(self, gpu: CudaDevice, plan: Plan, uva: bool) -> None:
        self.graph, self.gpu = CudaGraph(gpu, plan, uva), gpu
        self.overflows: tuple[type[Exception], ...] = (_TooManyError, gpu.torch.OutOfMemoryError)

    def start(self, requests: list[BatchRequest]) -> "CudaBulk":
        get_device(self.gpu.name)  # which refuses a forked child
        return CudaBulk(self.graph, requests)

    def serve(
        self, queries: Tensor, senders: Array, hop: int
    ) -> tuple[Tensor, Array, dict[str, Tensor]]:
        gpu, ranges = self.gpu, self.graph.find_ranges(queries, hop, HiddenArcs())
        starts = ranges.first_edges(gpu.arange(len(queries) + 1))
        edges, kept = self.graph.draw(ranges, gpu.download(starts[gpu.upload(starts_of(senders))]))
        lengths = (starts if kept is None else gpu.torch.searchsorted(kept, starts)).diff()
        return (
            lengths,
            np.diff(edges.starts),
            {"keys": edges.keys, "targets": edges.targets, **edges.columns},
        )

    def segment_sums(self, values: Tensor, sizes: Array) -> Array:
        gpu = self.gpu
        return np.diff(gpu.download(prefix_sums(gpu, values)[gpu.upload(starts_of(sizes))]))


def starts_of(counts: Array | Sequence[int]) -> Array:
    return np.concatenate([[0], np.cumsum(counts, dtype=np.int64)])


class CudaBulk:
    """The batches' nodes lie end to end, as keys that pack a batch or seed with a node."""

    def __init__(self, graph: CudaGraph, requests: list[BatchRequest]) -> None:
        self._graph, self.gpu, self._plan, self._requests = graph, graph.gpu, graph.plan, requests
        self._relabel, upload = self.gpu.kernels("relabel"), self.gpu.upload
        self._nodes_per_hop = [np.array([len(each.seeds) for each in requests], np.int64)]
        self._counts = self._nodes_per_hop[0]
        self._hops: list[tuple[Tensor, HopEdges]] = []
        self._bits = self._plan.graph_nodes.bit_length()
        seeds = np.concatenate([each.seeds for each in requests], dtype=np.int64)
        tags = np.arange(len(seeds) if self._plan.disjoint else len(requests))
        if len(tags) << self._bits > 2**63:
            raise _TooManyError
        tags = tags if self._plan.disjoint else tags.repeat(self._counts)
        self._nodes = upload(seeds | tags << self._bits)
        times = [each.time for each in requests if each.time is not None]
        self._times = upload(np.concatenate(times).view(np.int64)) if times else None
        self._hidden, hidden = HiddenArcs(), [each.hidden for each in requests]
        if any(map(len, hidden)):
            starts = starts_of([len(arcs) for arcs in hidden])
            self._hidden = HiddenArcs(upload(np.concatenate(hidden)), upload(starts))

    def draw(self, hop: int) -> None:
        queries, query_starts = self._frontier(hop)
        ranges = self._graph.find_ranges(queries, hop, self._hidden)
        starts = self.gpu.download(ranges.first_edges(query_starts))
        self._check_room(starts)
        edges, _ = self._graph.draw(ranges, starts)
        del queries, ranges
        self._add(edges)

    def queries(self, hop: int, ranks: int) -> tuple[Tensor, Tensor]:
        """Node n is row n // ranks of rank n % ranks."""
        queries, self._query_starts = self._frontier(hop)
        owners = queries[:, 0] % ranks
        queries[:, 0].floor_divide_(ranks)
        return owners, queries

    def add_answers(self, route: Route, lengths: Tensor, columns: dict[str, Tensor]) -> None:
        # The edges arrive by owner. Put them in the order of their queries.
        gpu, order, total = self.gpu, route.order, len(columns["keys"])
        place = gpu.torch.empty_like(order).scatter_(0, order, gpu.arange(len(order)))
        arrived_at, lengths = prefix_sums(gpu, lengths)[place], lengths[place]
        starts = prefix_sums(gpu, lengths)
        self._check_room(batch_starts := gpu.download(starts[self._query_starts]))
        moves = (arrived_at - starts[:-1]).repeat_interleave(lengths, output_size=total)
        source = moves + gpu.arange(total)
        for name, column in columns.items():  # in place, to free each as it is replaced
            columns[name] = column[source]
        keys, targets = columns.pop("keys"), columns.pop("targets")
        self._add(HopEdges(keys, targets, columns, batch_starts))

    def _frontier(self, hop: int) -> tuple[Tensor, Tensor]:
        """A query for each node that draws in a hop, and where each batch's begin. -1 takes all."""
        all_draw = hop < 0 or self._plan.expand == "all"
        starts = starts_of(self._counts if all_draw else self._nodes_per_hop[-1])
        streams = [*(each.hop_key(max(hop, 0)) for each in self._requests), 0]
        bits = np.array(streams, np.uint64).view(np.int64)
        table = self.gpu.upload(np.stack([starts_of(self._counts), starts, bits]))
        queries = self.gpu.empty((starts[-1], QUERY_WORDS), np.int64)
        given = (self._nodes, self._bits, *table, len(self._requests), self._times)
        self._relabel.requests(*given, queries, threads=len(queries))
        return queries, table[1]

    def _check_room(self, edge_starts: Array) -> None:
        earlier = sum(np.diff(edges.starts) for _, edges in self._hops)
        check_batch_size(int((self._counts + earlier + np.diff(edge_starts)).max()))
        if len(self._nodes) + edge_starts[-1] > MOST_ITEMS:
            raise _TooManyError

    def _add(self, edges: HopEdges) -> None:
        """Relabels a hop's neighbours, and appends the new ones to their batches."""
        gpu, known, count = self.gpu, len(self._nodes), len(edges.keys)
        table = gpu.upload(np.stack([starts_of(self._counts), edges.starts]))
        items = (self._nodes, edges.keys, *table, len(self._requests))
        slots, sources = gpu.full(2 * (known + count), -1, np.int32), gpu.empty(count, np.int32)
        self._relabel.enter(*items, slots, sources, threads=known + count)
        is_new = gpu.empty(count, np.int32)
        self._relabel.mark(slots, known, count, sources, is_new, threads=count)
        new_before = prefix_sums(gpu, is_new)
        del slots, is_new
        added = np.diff(gpu.download(new_before[table[1]])).astype(np.int64)
        self._nodes = gpu.empty(known + added.sum(), np.int64)
        self._relabel.number(*items, new_before, sources, self._nodes, threads=known + count)
        self._nodes_per_hop.append(added)
        self._counts = self._counts + added
        self._hops.append((sources, dataclasses.replace(edges, keys=None)))

    def _induced(self) -> tuple[Tensor, HopEdges]:
        """Every edge between each batch's nodes. Rows are read some at a time, to bound memory."""
        gpu, torch, batches = self.gpu, self.gpu.torch, len(self._requests)
        queries, query_starts = self._frontier(-1)
        ranges = self._with_hubs_searched(self._graph.find_ranges(queries, -1, self._hidden))
        starts, zeros = ranges.first_edges(query_starts), gpu.zeros(batches + 1, np.int64)
        slots = gpu.full(2 * len(self._nodes), -1, np.int32)
        known = (query_starts, zeros, batches, slots)
        self._relabel.enter(self._nodes, None, *known, None, threads=len(self._nodes))
        total, parts, kept_starts = int(starts[-1]), [], zeros
        for first in range(0, max(total, 1), _INDUCED_AT_ONCE):
            count = min(_INDUCED_AT_ONCE, total - first)
            keys, targets, arcs = self._graph.choose(ranges, first, count, by_weight=False)
            sources = gpu.empty(count, np.int32)
            found = (starts, first, keys, count, sources)
            self._relabel.look_up(self._nodes, *known, *found, threads=count)
            kept = (sources >= 0).nonzero().view(-1)
            kept_starts = kept_starts + torch.searchsorted(kept, starts - first)
            parts.append([each[kept] for each in (sources, targets, arcs) if each is not None])
        sources, targets, *rest = map(torch.cat, zip(*parts, strict=True))
        columns = self._graph.columns(*rest) if rest else {}
        return sources, HopEdges(None, targets, columns, gpu.download(kept_starts))

    def _with_hubs_searched(self, ranges: CudaRowRanges) -> CudaRowRanges:
        """Narrows each hub's row to the arcs from its own subgraph, which the host finds."""
        if self._plan.hubs is None or not self._plan.hubs.count:
            return ranges
        gpu, rows, tags = self.gpu, ranges.rows, self._nodes >> self._bits
        lengths, sizes = rows[:, STOP] - rows[:, START], tags.bincount()[tags[rows[:, QUERY]]]
        long = (lengths > (_ARCS_PER_SEARCH * sizes).clamp(min=hubs.HUB_DEGREE)).nonzero().view(-1)
        if not len(long):
            return ranges
        start, stop, owner = gpu.download(rows[long]).T[[START, STOP, QUERY]]
        tags, nodes = np.divmod(gpu.download(self._nodes), 1 << self._bits)
        found = self._plan.hubs.arcs_among(start, stop, tags[owner], nodes, tags)
        by_batch = np.split(found, owner[found[1]].searchsorted(self._counts.cumsum()[:-1]), axis=1)
        shown = [
            part[:, ~np.isin(part[0], each.hidden)]
            for part, each in zip(by_batch, self._requests, strict=True)
        ]
        return ranges.narrowed(gpu, long, *np.concatenate(shown, axis=1))

    def finish(self) -> list[Batch]:
        """The batches, whose tensors are views of a few that they share."""
        gpu, plan, batches = self.gpu, self._plan, len(self._requests)
        if plan.induced:
            self._hops = [self._induced()]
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
