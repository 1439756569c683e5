"""The CUDA sampling backend: many batches per launch, identical to the CPU's.

A hop is a fixed, small number of launches, however many the batches. Their sizes stay on the GPU:
a hop gets room for the most that its fanouts allow, and the host reads the sizes once, at the end.
Only a hop with no such bound, or a huge one, has them read first.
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
        self.graph = CudaGraph(gpu, plan, uva)
        self.overflows: tuple[type[Exception], ...] = (_TooManyError, gpu.torch.OutOfMemoryError)

    @property
    def gpu(self) -> CudaDevice:
        return get_device(self.graph.gpu.name)  # which refuses a forked child

    def start(self, requests: list[BatchRequest]) -> "CudaBulk":
        return CudaBulk(self.graph, requests)

    def serve(
        self, queries: Tensor, senders: Array, hop: int
    ) -> tuple[Tensor, Array, dict[str, Tensor]]:
        gpu, ranges = self.gpu, self.graph.find_ranges(queries, hop, HiddenArcs())
        starts = ranges.first_edges(gpu.arange(len(queries) + 1))
        first_queries = gpu.upload(starts_of(senders))
        by_sender = gpu.download(starts[first_queries])
        edges, kept_before = self.graph.draw(ranges, int(by_sender[-1]))
        if kept_before is not None:
            starts = kept_before[starts]
            by_sender = gpu.download(starts[first_queries])
        columns = {"keys": edges.keys, "targets": edges.targets, **edges.columns}
        sent = {name: column[: by_sender[-1]] for name, column in columns.items()}
        return starts.diff(), np.diff(by_sender), sent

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
        counts, hops = [len(each.seeds) for each in requests], len(self._plan.fanouts)
        self._hops: list[tuple[Tensor, HopEdges]] = []
        self._bits = self._plan.graph_nodes.bit_length()
        seeds = np.concatenate([each.seeds for each in requests], dtype=np.int64)
        tags = np.arange(len(seeds) if self._plan.disjoint else len(requests))
        if len(tags) << self._bits > 2**63:
            raise _TooManyError
        tags = tags if self._plan.disjoint else tags.repeat(counts)
        self._nodes, self._most_new = upload(seeds | tags << self._bits), len(seeds)
        # For each hop: where each batch's nodes begin before it, where its edges do, and each
        # batch's random stream.
        table = np.zeros((3, hops + 1, len(requests) + 1), np.uint64)
        table[0, 0] = starts_of(counts)
        for hop in range(hops):
            table[2, hop, :-1] = [each.hop_key(hop) for each in requests]
        self._table = upload(table.view(np.int64))
        self._node_starts, self._edge_starts, self._streams = (t.unbind() for t in self._table)
        times = [each.time for each in requests if each.time is not None]
        self._times = upload(np.concatenate(times).view(np.int64)) if times else None
        self._hidden, hidden = HiddenArcs(), [each.hidden for each in requests]
        if any(map(len, hidden)):
            starts = starts_of([len(arcs) for arcs in hidden])
            self._hidden = HiddenArcs(upload(np.concatenate(hidden)), upload(starts))

    def draw(self, hop: int) -> None:
        queries, query_starts = self._frontier(hop)
        ranges = self._graph.find_ranges(queries, hop, self._hidden)
        starts = self._edge_starts[hop].copy_(ranges.first_edges(query_starts))
        room = self._graph.most_edges(len(queries), hop)
        if len(self._nodes) + room > min(self._graph.most_unread, MOST_ITEMS):
            room = self._read_sizes()[1][hop, -1]
        edges, kept_before = self._graph.draw(ranges, int(room))
        if kept_before is not None:
            starts.copy_(kept_before[starts])
        del queries, ranges, kept_before
        self._add(edges)

    def queries(self, hop: int, ranks: int) -> tuple[Tensor, Tensor]:
        """Node n is row n // ranks of rank n % ranks."""
        if hop:
            self._read_sizes()  # so that no padding is sent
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
        self._edge_starts[len(self._hops)].copy_(starts[self._query_starts])
        if len(self._nodes) + total > min(self._graph.most_unread, MOST_ITEMS):
            self._read_sizes()
        moves = (arrived_at - starts[:-1]).repeat_interleave(lengths, output_size=total)
        source = moves + gpu.arange(total)
        for name, column in columns.items():  # in place, to free each as it is replaced
            columns[name] = column[source]
        keys, targets = columns.pop("keys"), columns.pop("targets")
        self._add(HopEdges(keys, targets, columns))

    def _frontier(self, hop: int) -> tuple[Tensor, Tensor]:
        """A query for each node that draws in a hop, and where each batch's begin. -1 takes all."""
        starts = node_starts = self._node_starts[hop]
        room = len(self._nodes)
        if hop > 0 and self._plan.expand == "new":
            starts, room = node_starts - self._node_starts[hop - 1], self._most_new
        queries = self.gpu.empty((room, QUERY_WORDS), np.int64)
        given = (self._nodes, self._bits, node_starts, starts, self._streams[hop])
        self._relabel.requests(
            *given, len(self._requests), self._times, queries, room, threads=room
        )
        return queries, starts

    def _read_sizes(self) -> tuple[Array, Array]:
        """Waits for the starts of the nodes and edges so far, by hop; checks them, and cuts off the
        nodes' padding. The edges may be those of a hop that is yet to be added."""
        done, (nodes, edges, _) = len(self._hops), self.gpu.download(self._table)
        check_batch_size(int(np.diff(nodes[done] + edges.sum(axis=0)).max()))
        if nodes[done, -1] + edges[done, -1] > MOST_ITEMS:
            raise _TooManyError
        self._nodes = self._nodes[: nodes[done, -1]]
        self._most_new = int(nodes[done, -1] - (nodes[done - 1, -1] if done else 0))
        return nodes, edges

    def _add(self, edges: HopEdges) -> None:
        """Relabels a hop's neighbours, and appends the new ones to their batches."""
        gpu, hop, known, count = self.gpu, len(self._hops), len(self._nodes), len(edges.keys)
        starts = (self._node_starts[hop], self._edge_starts[hop], len(self._requests))
        items = (self._nodes, edges.keys, *starts)
        slots, sources = gpu.full(2 * (known + count), -1, np.int32), gpu.empty(count, np.int32)
        self._relabel.enter(*items, slots, sources, threads=known + count)
        new_before = gpu.empty(count + 1, np.int32)
        self._relabel.mark(slots, *starts, sources, new_before, threads=count + 1)
        del slots
        every_node = len(self._requests) * self._plan.graph_nodes
        self._most_new = count if self._plan.disjoint else min(count, every_node)
        self._nodes = gpu.empty(known + self._most_new, np.int64)
        out = (sources, self._nodes, self._node_starts[hop + 1])
        self._relabel.number(*items, new_before.cumsum_(0), *out, threads=known + count)
        self._hops.append((sources, dataclasses.replace(edges, keys=None)))

    def _induced(self, node_starts: Array) -> tuple[Tensor, HopEdges, Array]:
        """Every edge between each batch's nodes, and where each batch's begin. Rows are read some
        at a time, to bound memory."""
        gpu, torch, batches = self.gpu, self.gpu.torch, len(self._requests)
        queries, query_starts = self._frontier(-1)
        ranges = self._graph.find_ranges(queries, -1, self._hidden)
        ranges = self._with_hubs_searched(ranges, node_starts)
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
        return sources, HopEdges(None, targets, columns), gpu.download(kept_starts)

    def _with_hubs_searched(self, ranges: CudaRowRanges, node_starts: Array) -> CudaRowRanges:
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
        by_batch = np.split(found, owner[found[1]].searchsorted(node_starts[1:-1]), axis=1)
        shown = [
            part[:, ~np.isin(part[0], each.hidden)]
            for part, each in zip(by_batch, self._requests, strict=True)
        ]
        return ranges.narrowed(gpu, long, *np.concatenate(shown, axis=1))

    def finish(self) -> list[Batch]:
        """The batches, whose tensors are views of a few that they share."""
        gpu, plan, batches = self.gpu, self._plan, len(self._requests)
        nodes_by_hop, edges_by_hop = self._read_sizes()
        node_starts, edges_by_hop = nodes_by_hop[-1], edges_by_hop[:-1]
        if plan.induced:
            sources, edges, starts = self._induced(node_starts)
            self._hops, edges_by_hop = [(sources, edges)], starts[None]
        by_hop = np.diff(edges_by_hop)
        # For each hop, how many edges each batch has from the hops before.
        earlier = np.zeros_like(edges_by_hop)
        earlier[:, :-1] = by_hop.cumsum(axis=0) - by_hop
        edge_starts = edges_by_hop.sum(axis=0)
        edge_at, *of_hops = gpu.upload(np.vstack([edge_starts, earlier, edges_by_hop]))
        earlier_on_gpu, hop_starts = of_hops[: len(by_hop)], of_hops[len(by_hop) :]
        edge_index = gpu.empty(2 * edge_starts[-1], np.int64)
        columns = {name: gpu.empty(edge_starts[-1], np.int64) for name in plan.columns()}
        for hop, (sources, edges) in enumerate(self._hops):
            where = (hop_starts[hop], edge_at, earlier_on_gpu[hop], batches)
            count = edges_by_hop[hop, -1]
            self._relabel.place_edges(sources, edges.targets, *where, edge_index, threads=count)
            for name, column in columns.items():
                self._relabel.place_column(edges.columns[name], *where, column, threads=count)
        nodes = gpu.empty(len(self._nodes), np.int64)
        seed_of = gpu.empty(len(nodes), np.int64) if plan.disjoint else None
        keys = (self._nodes, self._bits, self._node_starts[-1], batches)
        self._relabel.unpack(*keys, nodes, seed_of, threads=len(nodes))
        nodes_per_hop = np.diff(np.diff(nodes_by_hop), axis=0, prepend=0)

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
