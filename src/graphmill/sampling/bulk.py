"""Samples many batches per exchange from a partitioned graph.

For each hop, a rank sends every drawing node, with its random stream, to the rank that owns its
row. The owner draws as one process would and answers with the neighbours; the asker relabels.
"""

import itertools
from dataclasses import dataclass

import numpy as np

from graphmill.base.arrays import Array, index_type
from graphmill.base.buffer_pool import BufferPool
from graphmill.base.rng import rng_key
from graphmill.base.threads import ScratchPool, parallel_map, spans
from graphmill.distributed.route import Route
from graphmill.graph.partitioned import PartitionedGraph
from graphmill.kernels import cpu
from graphmill.sampling.batch import Batch, Order
from graphmill.sampling.drawing import NO_ARCS, Plan, check_batch_size
from graphmill.sampling.hops import Growing
from graphmill.sampling.numbering import Slots

_ROWS_PER_TASK = 1 << 15


@dataclass(frozen=True, eq=False)
class Bulk:
    graph: PartitionedGraph
    plan: Plan
    slots: ScratchPool[Slots]
    buffers: BufferPool
    threads: int

    def sample(self, orders: list[Order]) -> list[Batch]:
        """A collective call: every rank brings at least one batch, which may have no seeds."""
        batches = [Growing(self.plan, self.buffers, order.seeds, order.time) for order in orders]
        for hop, fanouts in enumerate(self.plan.fanouts):
            self._hop(batches, [rng_key(int(order.stream), hop) for order in orders], fanouts)
        return [batch.finish() for batch in batches]

    def _hop(self, batches: list[Growing], streams: list[np.uint64], fanouts: Array) -> None:
        group, frontiers = self.graph.group, [batch.frontier() for batch in batches]
        starts = np.cumsum([0, *(part.stop - part.start for part in frontiers)])
        parts = [slice(*span) for span in itertools.pairwise(starts)]
        timed = batches[0].limits(slice(0)) is not None
        # A request is the node's row at its owner, its stream and its time limit.
        owners = self.buffers.integers(starts[-1])
        requests = self.buffers.integers(starts[-1], 2 + timed)

        def ask(b: int) -> None:
            part, nodes = parts[b], batches[b].numbering.nodes[frontiers[b]]
            out = (owners[part], requests[part])
            cpu.windows.requests(nodes, frontiers[b].start, streams[b], group.size, *out)
            if (limits := batches[b].limits(frontiers[b])) is not None:
                requests[part, 2] = limits.view(np.int64)

        parallel_map(ask, range(len(batches)), self.threads)
        route = Route(group, owners)
        drawn, columns = self._serve(route.send(requests), fanouts)
        lengths = route.answer(drawn)
        sending = np.diff(np.append(0, np.cumsum(drawn))[np.append(0, np.cumsum(route.received))])
        # The edges that each batch gets from each owner.
        by_batch = np.array(
            [np.bincount(owners[p], lengths[p], group.size) for p in parts], np.int64
        )
        arriving = by_batch.sum(axis=0)
        columns = {
            name: group.all_to_all(each, sending, arriving) for name, each in columns.items()
        }
        # Where those begin: the edges arrive by owner, and within that by batch.
        cursors = np.cumsum(by_batch, axis=0) - by_batch + (np.cumsum(arriving) - arriving)

        def grow(b: int) -> None:
            batch, part, count = batches[b], parts[b], int(by_batch[b].sum())
            check_batch_size(len(batch) + count)
            found, targets = batch.room(count)
            cpu.routes.repeat_positions(frontiers[b].start, lengths[part], targets)
            for name, values in columns.items():
                if name != "neighbors":
                    batch.columns[name].append(batch.empty(count))
                out = found if name == "neighbors" else batch.columns[name][-1]
                cpu.routes.interleave(values, owners[part], lengths[part], cursors[b].copy(), out)
            with self.slots.borrow() as slots:
                batch.add(count, slots)

        with group.raise_on_all():
            parallel_map(grow, range(len(batches)), self.threads)

    def _serve(self, requests: Array, fanouts: Array) -> tuple[Array, dict[str, Array]]:
        """How many edges each request drew, and those edges' columns."""
        plan, graph, empty = self.plan, self.graph, self.buffers.integers
        drawn = np.empty(len(requests), np.int32)
        # On a grid of several columns, other ranks hold the neighbours and the edge ids.
        at_hand = graph.grid[1] == 1
        own = {name: each for name, each in plan.columns().items() if at_hand or name != "edge_ids"}
        kind, time = index_type(plan.graph_nodes) if at_hand else np.int64, plan.rows.time

        def draw(span: tuple[int, int]) -> dict[str, Array]:
            rows, streams, *limits = np.ascontiguousarray(requests[slice(*span)].T)
            limit = limits[0].view(time.dtype) if limits and time is not None else None
            windows = plan.windows(rows, 0, fanouts, streams, limit, NO_ARCS, empty)
            arcs, found, targets = empty(3, plan.most_arcs(windows))
            count = plan.draw(windows, NO_ARCS, arcs, found if at_hand else None, targets)
            drawn[slice(*span)] = np.bincount(targets[:count], minlength=len(rows))
            columns = {name: column[arcs[:count]] for name, column in own.items()}
            return columns | {"neighbors": (found if at_hand else arcs)[:count].astype(kind)}

        with graph.group.raise_on_all():
            parts = parallel_map(
                draw, spans(len(requests), _ROWS_PER_TASK) or [(0, 0)], self.threads
            )
        columns = {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
        if not at_hand:
            columns |= graph._fetch(columns["neighbors"], plan.edge_ids)
        return drawn, columns
