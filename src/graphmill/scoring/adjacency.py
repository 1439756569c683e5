"""`Adjacency`: a graph as link prediction reads it, with the classic heuristics.

Edges are rows of (source, relation, target). Queries are rows of (anchor, number, answer), where
the number is 2 r to follow relation r from source to target, and 2 r + 1 to follow it backwards.
"""

import functools

import numpy as np

from graphmill.base.arrays import Array, aranges, read_only
from graphmill.base.mapped import take_rows
from graphmill.base.threads import parallel_map, spans
from graphmill.graph.csr import CSR, EdgeList, row_spans
from graphmill.graph.graph import Graph
from graphmill.ids.id_map import IdMap
from graphmill.kernels import cpu

_PAIRS_PER_TASK = 1 << 10
# So many cycles are all even by chance once in a million graphs.
_TELLING_CYCLES = 20


def graph_of(
    edges: Array,
    id_map: IdMap,
    edge_types: tuple[object, ...],
    directed: bool,
    weights: Array | None = None,
) -> Graph:
    types = edges[:, 1].astype(np.int32) if edge_types else None
    columns = EdgeList(edges[:, 0].copy(), edges[:, 2].copy(), weights, None, types)
    return Graph.from_edge_list(columns, id_map, edge_types, directed, True, False, None)


def forward_queries(edges: Array) -> Array:
    return edges * np.array([1, 2, 1])


def both_queries(edges: Array, directed: bool) -> Array:
    """Every edge from its source, and then every edge from its target."""
    forward = forward_queries(edges)
    return np.concatenate([forward, forward[:, ::-1] + [0, directed, 0]])


class Adjacency:
    """Of a graph without times. Without `finds_sides`, it never has `colours`."""

    def __init__(self, graph: Graph, threads: int | None = None, finds_sides: bool = True) -> None:
        self.graph, self._threads, self.finds_sides = graph, threads, finds_sides
        # With one relation, a graph is plain.
        self.is_typed = len(graph.edge_types) > 1

    def rows(self, backwards: bool) -> CSR:
        return self.graph.incoming() if backwards else self.graph.outgoing()

    def _release(self) -> None:
        for rows in self.graph.built_rows():
            rows.release()

    def find_arcs(self, edges: Array, backwards: bool = False) -> Array:
        """Where each edge's arcs start and stop. With a target of -1, those to any target."""
        rows, found = self.rows(backwards), np.empty((len(edges), 2), np.int64)
        order = np.argsort(edges[:, 0])
        ordered = np.ascontiguousarray(edges[order], np.int64)
        for start, stop in spans(len(edges), _PAIRS_PER_TASK // 4):
            given = ordered[start:stop], found[start:stop]
            cpu.adjacency.find_arcs(rows.indptr, rows.indices, rows.edge_type, *given)
            self._release()
        found[order] = found.copy()
        return found

    def has(self, edges: Array) -> Array:
        return np.diff(self.find_arcs(edges))[:, 0] > 0

    def answers(self, queries: Array) -> tuple[Array, Array]:
        """Every known answer to some (anchor, number), as the query's position and the node."""
        places, nodes = [np.empty(0, np.int64)], [np.empty(0, np.int64)]
        for backwards in (False, True):
            if len(own := np.flatnonzero(queries[:, 1] % 2 == backwards)):
                asked = np.column_stack([queries[own, 0], queries[own, 1] // 2, -np.ones_like(own)])
                starts, stops = self.find_arcs(asked, backwards).T
                places.append(np.repeat(own, stops - starts))
                nodes.append(
                    take_rows(self.rows(backwards).indices, aranges(starts, stops - starts))
                )
        return np.concatenate(places), np.concatenate(nodes)

    def degrees(self, nodes: Array, backwards: bool = False) -> Array:
        """The arcs that leave each node, or with `backwards`, that arrive."""
        indptr = self.rows(backwards).indptr
        return take_rows(indptr, nodes + 1) - take_rows(indptr, nodes)

    def answer_counts(self, numbers: Array, nodes: Array) -> Array:
        """How often each node is the answer to each of some distinct numbers."""
        out = np.zeros((len(numbers), len(nodes)), np.float32)
        for backwards in (False, True):
            if len(own := np.flatnonzero(numbers % 2 == backwards)):
                rows, row_of = self.rows(not backwards), np.full(len(self.graph.edge_types), -1)
                row_of[numbers[own] // 2] = own
                assert rows.edge_type is not None
                cpu.adjacency.count_types(rows.indptr, rows.edge_type, nodes, row_of, out)
        self._release()
        return out

    @functools.cached_property
    def _neighbourhoods(self) -> tuple[tuple[Array, Array, Array, Array], Array, Array]:
        """Both sides' rows, each node's number of neighbours, and 1 / log of such a number."""
        out, into = self.rows(False), self.rows(True)
        sides = out.indptr, out.indices, into.indptr, into.indices
        counts = np.empty(self.graph.num_nodes, sides[1].dtype)

        def count(span: tuple[int, int]) -> None:
            cpu.adjacency.count_neighbours(sides, *span, counts)
            self._release()

        parallel_map(count, row_spans(sides[0]), self._threads)
        shares = 1 / np.log(np.arange(counts.max(initial=0) + 1).clip(2))
        return sides, read_only(counts), read_only(shares.astype(np.float32))

    @functools.cached_property
    def colours(self) -> Array | None:
        """If the graph is bipartite but has no node types to say so: 1 or -1 for each node's side.
        Only the component of the largest hub is judged, and the other nodes have 0."""
        if self.is_typed or len(self.graph.node_types) > 1 or not self.finds_sides:
            return None
        sides, counts, _ = self._neighbourhoods
        colours, queue = np.zeros(len(counts), np.int8), np.empty_like(counts)
        queue[0] = counts.argmax()
        colours[queue[0]], done, reached = 1, 0, 1
        firsts = np.array(row_spans(sides[0]), queue.dtype)[1:, 0]
        # Breadth first. Each level reads its rows in order, so that their pages can be freed.
        while len(level := queue[done:reached]):
            level.sort()
            done = reached
            for nodes in np.split(level, np.unique(level.searchsorted(firsts))):
                found = cpu.adjacency.colour_neighbours(sides, nodes, colours, queue[reached:])
                self._release()
                if found < 0:
                    return None
                reached += found
        cycles = counts.sum(where=colours != 0, dtype=np.int64) // 2 - reached + 1
        return read_only(colours) if cycles >= _TELLING_CYCLES else None

    def are_on_one_side(self, first: Array, second: Array) -> Array:
        """By `colours`. The two arrays of nodes are broadcast."""
        if self.colours is None:
            return np.zeros(np.broadcast_shapes(first.shape, second.shape), bool)
        return self.colours[first] * self.colours[second] > 0

    def overlap(self, first: Array, second: Array) -> Array:
        """A row for each pair: its common neighbours, Adamic-Adar and resource allocation. They
        ignore direction. For a plain graph."""
        pairs, known = np.column_stack([first, second]).astype(np.int64), self._neighbourhoods
        out = np.empty((len(pairs), 3), np.float32)

        def fill(span: tuple[int, int]) -> None:
            cpu.adjacency.overlap_of_pairs(*known, pairs[slice(*span)], out[slice(*span)])
            self._release()

        parallel_map(fill, spans(len(pairs), _PAIRS_PER_TASK), self._threads)
        return out

    def overlap_with(self, anchors: Array, first: int, count: int) -> Array:
        """The same for every anchor with each of `count` nodes from `first` on."""
        out, anchors = np.zeros((len(anchors), count, 3), np.float32), anchors.astype(np.int64)
        cpu.adjacency.overlap_with_range(*self._neighbourhoods, anchors, first, out)
        self._release()
        return out
