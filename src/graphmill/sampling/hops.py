"""Samples one batch, hop by hop, in three passes: find windows, draw from them, relabel.

Each pass is a tight loop that knows its next addresses, so that its cache misses overlap.
"""

import dataclasses

import numpy as np

from graphmill.base.arrays import Array
from graphmill.base.buffer_pool import BufferPool
from graphmill.base.rng import rng_key
from graphmill.graph.csr import row_spans
from graphmill.kernels import cpu
from graphmill.sampling import hubs
from graphmill.sampling.batch import Batch
from graphmill.sampling.drawing import NO_ARCS, Plan
from graphmill.sampling.numbering import Numbering, Slots
from graphmill.sampling.windows import Windows

# A search for one node costs as much as reading so many arcs.
_ARCS_PER_SEARCH = 32


class Growing:
    """One batch in the making. Each hop asks for `room`, fills it, and calls `add`."""

    def __init__(self, plan: Plan, buffers: BufferPool, seeds: Array, time: Array | None) -> None:
        self._plan, self._time, self.empty = plan, time, buffers.integers
        self.numbering = Numbering(seeds, plan.graph_nodes, plan.disjoint, self.empty)
        self.columns: dict[str, list[Array]] = {name: [] for name in plan.columns()}
        self._edge_index, self._edges = np.empty((2, 0), np.int64), 0
        self._nodes_per_hop: list[int] = [len(seeds)]
        self._edges_per_hop: list[int] = []

    def __len__(self) -> int:
        return len(self.numbering.nodes) + self._edges

    def frontier(self) -> slice:
        """The positions of the nodes that draw in the next hop."""
        known = len(self.numbering.nodes)
        return slice(0 if self._plan.expand == "all" else known - self._nodes_per_hop[-1], known)

    def limits(self, positions: slice) -> Array | None:
        trees = self.numbering.trees
        return None if self._time is None or trees is None else self._time[trees[positions]]

    def room(self, most: int) -> Array:
        """Two rows to fill: neighbours, as graph indices, and the positions that drew them."""
        edge_index = self.empty(2, self._edges + most)
        edge_index[:, : self._edges] = self._edge_index[:, : self._edges]
        self._edge_index = edge_index
        return edge_index[:, self._edges :]

    def add(self, count: int, slots: Slots) -> None:
        known = len(self.numbering.nodes)
        self.numbering.add(slots, *self._edge_index[:, self._edges : self._edges + count])
        self._nodes_per_hop.append(len(self.numbering.nodes) - known)
        self._edges_per_hop.append(count)
        self._edges += count

    def finish(self) -> Batch:
        columns = {
            name: np.concatenate([NO_ARCS, *parts], out=self.empty(self._edges))
            for name, parts in self.columns.items()
        }
        return Batch(
            nodes=self.numbering.nodes,
            edge_index=np.ascontiguousarray(self._edge_index[:, : self._edges]),
            nodes_per_hop=self._nodes_per_hop,
            edges_per_hop=self._edges_per_hop,
            edge_ids=columns.get("edge_ids"),
            edge_types=columns.get("edge_types"),
            seed_of=self.numbering.trees,
            _edges_are=self._plan.expand,
        )


def sample_here(
    plan: Plan, batch: Growing, slots: Slots, batch_stream: np.uint64, hidden: Array
) -> Batch:
    """Grows a batch from a graph that this process holds whole."""
    for hop, fanouts in enumerate(plan.fanouts):
        part, hop_stream = batch.frontier(), rng_key(int(batch_stream), hop)
        nodes, limits = batch.numbering.nodes[part], batch.limits(part)
        windows = plan.windows(nodes, part.start, fanouts, hop_stream, limits, hidden, batch.empty)
        found, targets = batch.room(plan.most_arcs(windows, besides=len(batch)))
        arcs = batch.empty(len(found)) if batch.columns else found
        count = plan.draw(windows, hidden, arcs, found, targets)
        for name, column in plan.columns().items():
            batch.columns[name].append(batch.empty(count))
            cpu.neighbors.gather(column, arcs[:count], batch.columns[name][-1])
        batch.add(count, slots)
    return _induced(plan, batch, slots, hidden) if plan.induced else batch.finish()


def _induced(plan: Plan, batch: Growing, slots: Slots, hidden: Array) -> Batch:
    """With every edge between the batch's nodes. Rows are read some at a time, to bound memory."""
    plan, numbering = dataclasses.replace(plan, sums=None), batch.numbering
    table = numbering.hashed(slots, len(numbering.nodes))
    every, kept = _induced_windows(plan, batch), [np.empty((3, 0), np.int64)]
    for span in row_spans(np.append(0, np.cumsum(every.stop - every.start)), 1 << 18):
        windows = every.take(slice(*span))
        edges = batch.empty(3, plan.most_arcs(windows))
        edges = edges[:, : plan.draw(windows, hidden, edges[2], edges[0], edges[1])]
        numbering.look_up(table, edges[0], edges[1])
        kept.append(edges[:, edges[0] >= 0])
    edges = np.concatenate(kept, axis=1)
    columns = {name: column[edges[2]].astype(np.int64) for name, column in plan.columns().items()}
    return dataclasses.replace(
        batch.finish(),
        edge_index=np.ascontiguousarray(edges[:2]),
        edges_per_hop=[edges.shape[1]],
        edge_ids=columns.get("edge_ids"),
        edge_types=columns.get("edge_types"),
        _edges_are="induced",
    )


def _induced_windows(plan: Plan, batch: Growing) -> Windows:
    """All the nodes' arcs, but of a row that is far longer than its subgraph, just those within."""
    nodes, trees = batch.numbering.nodes, batch.numbering.trees
    everything, limits = np.full(plan.fanouts.shape[1], -1), batch.limits(slice(None))
    windows = plan.windows(nodes, 0, everything, np.uint64(0), limits, NO_ARCS, batch.empty)
    if plan.hubs is None or not plan.hubs.count:
        return windows
    trees, lengths = np.zeros_like(nodes) if trees is None else trees, windows.stop - windows.start
    long = np.flatnonzero(lengths > hubs.LONG_WINDOW)
    long = long[lengths[long] > _ARCS_PER_SEARCH * np.bincount(trees)[trees[windows.owner[long]]]]
    if not len(long):
        return windows
    some = windows.take(long)
    found = plan.hubs.arcs_among(some.start, some.stop, trees[some.owner], nodes, trees)
    return windows.narrowed(long, *found)
