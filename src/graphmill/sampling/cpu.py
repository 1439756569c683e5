"""The CPU's sampling backend. A hop is three passes: find row ranges, draw from them, relabel.

Each pass is a tight loop that knows its next addresses, so that its cache misses overlap.
"""

import itertools

import numpy as np

from graphmill.base.arrays import Array, index_type
from graphmill.base.buffer_pool import BufferPool
from graphmill.base.threads import ScratchPool, parallel_map, spans
from graphmill.distributed.route import Route
from graphmill.kernels import cpu
from graphmill.sampling.batch import NO_ARCS, Batch, BatchRequest, check_batch_size
from graphmill.sampling.builder import BatchBuilder, induced_batch
from graphmill.sampling.draw import draw_arcs, find_ranges, most_arcs
from graphmill.sampling.relabel import Slots
from graphmill.sampling.settings import Plan

_QUERIES_PER_TASK = 1 << 15


class CpuSampling:
    gpu = None
    overflows: tuple[type[Exception], ...] = ()

    def __init__(self, plan: Plan, threads: int) -> None:
        self.plan, self.threads = plan, threads
        self.slots, self.buffers = ScratchPool(Slots), BufferPool(keep=8 * threads + 4)

    def start(self, requests: list[BatchRequest]) -> "CpuBulk":
        return CpuBulk(self, requests)

    def serve(
        self, queries: Array, senders: Array, hop: int
    ) -> tuple[Array, Array, dict[str, Array]]:
        """Answers other ranks. On a 2-D partition it gives CSR positions, not neighbours."""
        plan, time, empty = self.plan, self.plan.rows.time, self.buffers.integers
        lengths, held = np.empty(len(queries), np.int32), plan.columns()
        dtype = np.int64 if plan.striped else index_type(plan.graph_nodes)
        if plan.striped:
            held.pop("edge_ids", None)

        def draw(span: tuple[int, int]) -> dict[str, Array]:
            rows, streams, *limits = np.ascontiguousarray(queries[slice(*span)].T)
            limit = limits[0].view(time.dtype) if limits and time is not None else None
            ranges = find_ranges(plan, rows, 0, plan.fanouts[hop], streams, limit, NO_ARCS, empty)
            arcs, found, targets = empty(3, most_arcs(plan, ranges))
            count = draw_arcs(plan, ranges, NO_ARCS, arcs, None if plan.striped else found, targets)
            lengths[slice(*span)] = np.bincount(targets[:count], minlength=len(rows))
            columns = {name: column[arcs[:count]] for name, column in held.items()}
            return columns | {"neighbors": (arcs if plan.striped else found)[:count].astype(dtype)}

        parts = parallel_map(draw, spans(len(queries), _QUERIES_PER_TASK) or [(0, 0)], self.threads)
        columns = {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
        return lengths, self.segment_sums(lengths, senders), columns

    def segment_sums(self, values: Array, sizes: Array) -> Array:
        return np.array([part.sum() for part in np.split(values, sizes.cumsum()[:-1])], np.int64)


class CpuBulk:
    def __init__(self, backend: CpuSampling, requests: list[BatchRequest]) -> None:
        self._backend, self._plan = backend, backend.plan
        self._batches = [BatchBuilder(backend.plan, backend.buffers, each) for each in requests]

    def draw(self, hop: int) -> None:
        with self._backend.slots.borrow() as slots:
            for batch in self._batches:
                batch.add(self._draw_for(batch, hop), slots)

    def _draw_for(self, batch: BatchBuilder, hop: int) -> int:
        plan, part, hidden = self._plan, batch.frontier(), batch.request.hidden
        nodes, limits = batch.labels.nodes[part], batch.limits(part)
        fanouts, key = plan.fanouts[hop], batch.request.hop_key(hop)
        ranges = find_ranges(plan, nodes, part.start, fanouts, key, limits, hidden, batch.empty)
        found, targets = batch.room(most_arcs(plan, ranges, besides=len(batch)))
        if not batch.columns:
            return draw_arcs(plan, ranges, hidden, found, found, targets)
        columns = plan.columns()
        if plan.ids_are_arcs:
            arcs = batch.room_in("edge_ids", len(found))
            del columns["edge_ids"]
        else:
            arcs = batch.empty(len(found))
        count = draw_arcs(plan, ranges, hidden, arcs, found, targets)
        for name, column in columns.items():
            cpu.gather.take(column, arcs[:count], batch.room_in(name, count))
        return count

    def queries(self, hop: int, ranks: int) -> tuple[Array, Array]:
        """A query is the node's row at its owner, its random stream and any time limit."""
        frontiers, empty = [b.frontier() for b in self._batches], self._backend.buffers.integers
        starts = np.cumsum([0, *(each.stop - each.start for each in frontiers)])
        self._parts = [slice(*span) for span in itertools.pairwise(starts)]
        self._owners = owners = empty(starts[-1])
        queries = empty(starts[-1], 3 if self._plan.temporal else 2)

        def ask(b: int) -> None:
            batch, frontier, part = self._batches[b], frontiers[b], self._parts[b]
            nodes, key = batch.labels.nodes[frontier], batch.request.hop_key(hop)
            cpu.row_ranges.requests(nodes, frontier.start, key, ranks, owners[part], queries[part])
            if (limits := batch.limits(frontier)) is not None:
                queries[part, 2] = limits.view(np.int64)

        parallel_map(ask, range(len(frontiers)), self._backend.threads)
        return owners, queries

    def add_answers(self, route: Route, lengths: Array, columns: dict[str, Array]) -> None:
        owners, drawn, ranks = self._owners, np.empty_like(lengths), route.group.size
        drawn[route.order] = lengths
        # The edges that each batch gets from each owner.
        counts = np.array([np.bincount(owners[p], drawn[p], ranks) for p in self._parts], np.int64)
        # Where those begin: the edges arrive by owner, and within that by batch.
        by_owner = counts.sum(axis=0)
        cursors = np.cumsum(counts, axis=0) - counts + (np.cumsum(by_owner) - by_owner)

        def grow(b: int) -> None:
            batch, part, count = self._batches[b], self._parts[b], int(counts[b].sum())
            check_batch_size(len(batch) + count)
            found, targets = batch.room(count)
            cpu.routes.repeat_positions(batch.frontier().start, drawn[part], targets)
            for name, values in columns.items():
                out = found if name == "neighbors" else batch.room_in(name, count)
                cpu.routes.interleave(values, owners[part], drawn[part], cursors[b].copy(), out)
            with self._backend.slots.borrow() as slots:
                batch.add(count, slots)

        parallel_map(grow, range(len(self._batches)), self._backend.threads)

    def finish(self) -> list[Batch]:
        if not self._plan.induced:
            return [batch.finish() for batch in self._batches]
        with self._backend.slots.borrow() as slots:
            return [induced_batch(self._plan, batch, slots) for batch in self._batches]
