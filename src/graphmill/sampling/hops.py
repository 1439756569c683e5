"""Samples one batch, hop by hop, in three passes: find windows, draw from them, relabel.

Each pass is a tight loop that knows its next addresses, so that its cache misses overlap.
"""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from graphmill.base.arrays import Array
from graphmill.base.errors import InputError, option
from graphmill.base.sharing import Shareable
from graphmill.base.streams import stream
from graphmill.graph.adjacency import Adjacency, row_spans
from graphmill.kernels import cpu
from graphmill.sampling.batch import Batch
from graphmill.sampling.buffers import BufferPool
from graphmill.sampling.numbering import MAX_BATCH_NODES, Numbering, Slots
from graphmill.sampling.windows import Windows

NO_ARCS = np.empty(0, np.int64)


@dataclass(frozen=True, eq=False)
class Plan(Shareable):
    """A sampler's checked settings, in the form that the passes use."""

    rows: Adjacency
    # A row per hop and a column per edge type; one column if there are no types.
    fanouts: Array
    # Running sums of the weights, if draws are by weight.
    sums: Array | None
    expand: Literal["new", "all"]
    replace: bool
    latest: bool
    disjoint: bool
    induced: bool
    edge_ids: bool


class Hops:
    """One batch in the making. `hidden` is a sorted array of arcs to treat as absent."""

    def __init__(
        self,
        plan: Plan,
        slots: Slots,
        buffers: BufferPool,
        seeds: Array,
        time: Array | None,
        hidden: Array,
    ) -> None:
        self._plan, self._time, self._hidden = plan, time, hidden
        graph_nodes = len(plan.rows.indptr) - 1
        self._empty = empty = buffers.integers
        self._numbering = Numbering(seeds, graph_nodes, plan.disjoint, slots, empty)
        wanted = {"edge_ids": plan.rows.edge_id if plan.edge_ids else None}
        wanted["edge_types"] = plan.rows.edge_type
        self._columns = {name: column for name, column in wanted.items() if column is not None}

    def run(self, batch_stream: np.uint64) -> Batch:
        plan, numbering = self._plan, self._numbering
        nodes_per_hop, edges_per_hop = [len(numbering.nodes)], []
        edge_index = np.empty((2, 0), np.int64)
        by_edge: dict[str, list[Array]] = {name: [] for name in self._columns}
        for hop, fanouts in enumerate(plan.fanouts):
            known, drawn = len(numbering.nodes), edge_index.shape[1]
            first = 0 if plan.expand == "all" else known - nodes_per_hop[-1]
            windows = self._windows(first, known, fanouts, stream(int(batch_stream), hop))
            edge_index = self._draw(windows, edge_index, by_edge, by_weight=True)
            found, targets = edge_index[:, drawn:]
            numbering.add(found, targets)
            nodes_per_hop.append(len(numbering.nodes) - known)
            edges_per_hop.append(len(found))
        if plan.induced:
            edge_index, by_edge = self._induce()
            edges_per_hop = [edge_index.shape[1]]
        columns = {name: self._joined(parts) for name, parts in by_edge.items()}
        return Batch(
            nodes=numbering.nodes,
            edge_index=np.ascontiguousarray(edge_index),
            nodes_per_hop=nodes_per_hop,
            edges_per_hop=edges_per_hop,
            edge_ids=columns.get("edge_ids"),
            edge_types=columns.get("edge_types"),
            seed_of=numbering.trees,
            _edges_are="induced" if plan.induced else plan.expand,
        )

    def _windows(self, first: int, last: int, fanouts: Array, hop_stream: np.uint64) -> Windows:
        rows, numbering = self._plan.rows, self._numbering
        windows = Windows.of(
            rows, numbering.nodes[first:last], first, fanouts, hop_stream, self._empty
        )
        if self._time is not None and rows.time is not None and numbering.trees is not None:
            windows.keep_until(rows.time, self._time[numbering.trees[windows.owner]])
        return windows

    def _draw(
        self, windows: Windows, earlier: Array, by_edge: dict[str, list[Array]], by_weight: bool
    ) -> Array:
        """The `earlier` edges followed by this hop's, whose neighbours are still graph indices.
        The new edges' other columns are appended to `by_edge`."""
        plan, drawn = self._plan, earlier.shape[1]
        most = cpu.neighbors.most_arcs(windows.start, windows.stop, windows.fanout, plan.replace)
        if len(self._numbering.nodes) + drawn + most > MAX_BATCH_NODES:
            raise InputError(
                f"A batch would hold {drawn + most:,} edges; the limit is {MAX_BATCH_NODES:,}. "
                f"Lower {option('fanout')} or {option('batch_size')}."
            )
        edges = self._empty(2, drawn + most)
        edges[:, :drawn] = earlier
        found, targets = edges[:, drawn:]
        arcs = self._empty(most) if self._columns else found
        given = (windows.start, windows.stop, windows.fanout, windows.streams, windows.owner)
        if by_weight and plan.sums is not None:
            taken = min(int(plan.fanouts.max()), int((windows.stop - windows.start).max(initial=0)))
            gaps = np.empty((len(self._hidden) + max(taken, 0), 2), np.int64)
            rest = (plan.replace, self._hidden, gaps, arcs, targets)
            count = cpu.weighted.choose(plan.sums, windows.row_start, *given, *rest)
            cpu.neighbors.gather(plan.rows.indices, arcs[:count], found)
        else:
            rules = cpu.neighbors
            rule = (
                rules.LATEST if plan.latest else rules.REPLACE if plan.replace else rules.DISTINCT
            )
            out = (plan.rows.indices, arcs, found, targets)
            count = cpu.neighbors.choose(*given, rule, self._hidden, *out)
        for name, column in self._columns.items():
            by_edge[name].append(self._empty(count))
            cpu.neighbors.gather(column, arcs[:count], by_edge[name][-1])
        return edges[:, : drawn + count]

    def _joined(self, parts: list[Array]) -> Array:
        return np.concatenate([NO_ARCS, *parts], out=self._empty(sum(map(len, parts))))

    def _induce(self) -> tuple[Array, dict[str, list[Array]]]:
        """Every edge between the batch's nodes. Rows are read some at a time, to bound memory."""
        indptr, numbering = self._plan.rows.indptr, self._numbering
        degrees = indptr[numbering.nodes + 1] - indptr[numbering.nodes]
        table = numbering.hashed(len(numbering.nodes))
        everything, none = np.full(self._plan.fanouts.shape[1], -1), np.empty((2, 0), np.int64)
        kept = [none]
        by_edge: dict[str, list[Array]] = {name: [] for name in self._columns}
        for first, last in row_spans(np.concatenate([[0], np.cumsum(degrees)]), 1 << 18):
            windows = self._windows(first, last, everything, np.uint64(0))
            edges = self._draw(windows, none, by_edge, by_weight=False)
            numbering.look_up(table, *edges)
            inside = np.flatnonzero(edges[0] >= 0)
            kept.append(edges[:, inside])
            for parts in by_edge.values():
                parts[-1] = parts[-1][inside]
        return np.concatenate(kept, axis=1), by_edge
