"""The stretches of rows that a hop draws from, narrowed step by step: by node, type and time."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from graphmill.base.arrays import Array
from graphmill.graph.adjacency import Adjacency
from graphmill.kernels import cpu


@dataclass(eq=False)
class Windows:
    """Window i is the arcs start[i]..stop[i]-1, in the row of the node at position owner[i]."""

    row_start: Array
    start: Array
    stop: Array
    owner: Array
    fanout: Array
    streams: Array

    @classmethod
    def of(
        cls, rows: Adjacency, nodes: Array, first: int, fanouts: Array, stream: np.uint64
    ) -> Self:
        """A window per node, or per node and edge type. `fanouts` has an entry for each type, and
        `nodes` begin at position `first`."""
        count = len(nodes)
        start, stop, streams = (np.empty(count, kind) for kind in (np.int64, np.int64, np.uint64))
        cpu.windows.whole_rows(rows.indptr, nodes, first, stream, start, stop, streams)
        if rows.edge_type is None:
            owner = np.arange(first, first + count)
            return cls(start, start, stop, owner, np.full(count, fanouts[0]), streams)
        most = int(np.minimum(stop - start, len(fanouts)).sum())
        out = np.empty((4, most), np.int64)
        streams = np.concatenate([streams, np.empty(most, np.uint64)])
        cut = cpu.windows.split_by_type(rows.edge_type, start, stop, fanouts, out, streams)
        begin, end, kind, source = out[:, :cut]
        return cls(start[source], begin, end, first + source, fanouts[kind], streams[count:][:cut])

    def keep_until(self, time: Array, limit: Array) -> None:
        """Leaves each window the arcs no later than its limit."""
        cpu.windows.cut_at_time(time, limit, self.start, self.stop)

    def keep_at(self, time: Array, moment: Array) -> None:
        """Leaves each window the arcs at its moment exactly."""
        earlier, self.start = self.start, self.stop.copy()
        just_before = moment - 1 if moment.dtype.kind == "i" else np.nextafter(moment, -np.inf)
        cpu.windows.cut_at_time(time, just_before, earlier, self.start)
        self.keep_until(time, moment)

    def arcs_from(self, indices: Array, neighbor: Array, is_sorted: bool) -> Array:
        """Two rows: the arcs that come from their window's `neighbor`, and those windows."""
        room = len(self.start)
        while True:
            out = np.empty((2, room), np.int64)
            count = cpu.windows.find_arcs(indices, is_sorted, self.start, self.stop, neighbor, out)
            if count <= room:
                return out[:, :count]
            room = count
