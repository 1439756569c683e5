"""Finds a hub's arcs from given neighbours by binary search, so that its row is never read whole.

Rows without times are sorted by neighbour within each type, and are searched in place. Rows with
times are not, so the long ones get an index.
"""

import numpy as np

from graphmill.base.arrays import Array, aranges
from graphmill.base.shared_memory import Shareable
from graphmill.graph.build import build_rows
from graphmill.graph.csr import CSR, EdgeList, row_spans
from graphmill.sampling.row_ranges import find_arcs

# Up to this many arcs are simply read.
HUB_DEGREE = 1 << 10
_SEARCHES_AT_ONCE = 1 << 18


class Hubs(Shareable):
    """Row ranges are given as their `start` and `stop`, and lie within one edge type of a row."""

    def __init__(self, rows: CSR, threads: int | None) -> None:
        self._rows, self._index = rows, None
        hubs = np.flatnonzero(rows.degrees() > HUB_DEGREE)
        self.count = len(hubs)
        if rows.time is None or not len(hubs):
            return
        self._first_arcs = rows.indptr[hubs]
        degrees = rows.indptr[hubs + 1] - self._first_arcs
        hub_of_arc = np.arange(len(hubs), dtype=rows.indices.dtype).repeat(degrees)
        # A row for each hub, sorted by neighbour. Its edge ids count the hubs' arcs.
        edges = EdgeList(hub_of_arc, rows.indices[aranges(self._first_arcs, degrees)])
        band = (len(rows.indptr) - 1, None)
        self._index = build_rows(edges, len(hubs), edge_ids=True, threads=threads, band=band).rows

    def arcs_from(self, start: Array, stop: Array, neighbor: Array) -> Array:
        """Two rows: the arcs that come from their range's `neighbor`, and those ranges."""
        indices, index = self._rows.indices, self._index
        if index is None or index.edge_id is None:
            return find_arcs(indices, self._rows.time is None, start, stop, neighbor)
        is_long = stop - start > HUB_DEGREE
        read = find_arcs(indices, False, start, np.where(is_long, start, stop), neighbor)
        long = np.flatnonzero(is_long)
        hub = np.searchsorted(self._first_arcs, start[long], "right") - 1
        row = (index.indptr[hub], index.indptr[hub + 1])
        entry, which = find_arcs(index.indices, True, *row, neighbor[long])
        arcs = index.edge_id[entry] + (self._first_arcs[hub] - row[0])[which]
        row_range = long[which]
        within = (start[row_range] <= arcs) & (arcs < stop[row_range])
        return np.concatenate([read, np.stack([arcs, row_range])[:, within]], axis=1)

    def arcs_among(
        self, start: Array, stop: Array, subgraph: Array, nodes: Array, subgraphs: Array
    ) -> Array:
        """As `arcs_from`, from any node of each range's `subgraph`, and sorted by range and arc.
        `subgraphs` has the subgraph of each of `nodes`."""
        subgraphs, nodes = _distinct_pairs(subgraphs, nodes)
        first = np.searchsorted(subgraphs, subgraph)
        sizes, found = np.searchsorted(subgraphs, subgraph, "right") - first, []
        for low, high in row_spans(np.append(0, np.cumsum(sizes)), _SEARCHES_AT_ONCE):
            row_range = np.arange(low, high).repeat(sizes[low:high])
            members = nodes[aranges(first[low:high], sizes[low:high])]
            arcs, which = self.arcs_from(start[row_range], stop[row_range], members)
            found.append(np.stack([row_range[which], arcs]))
        return _distinct_pairs(*np.concatenate(found, axis=1))[::-1]


def _distinct_pairs(major: Array, minor: Array) -> Array:
    """Two rows, in order."""
    pairs = np.stack([major, minor])[:, np.lexsort([minor, major])]
    return pairs[:, np.diff(pairs, prepend=-1).any(axis=0)]
