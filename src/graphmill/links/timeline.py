"""`Timeline`: a timed graph's distinct edges, the order that they came in, and who is active."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from graphmill.base.arrays import Array
from graphmill.base.draws import random_bits, random_order
from graphmill.graph.graph import Graph
from graphmill.links.edges import all_edges, distinct_edges
from graphmill.scoring.adjacency import graph_of

# A node's recent events are those among about these last shares of all events.
_RECENT = (0.03, 0.2)


@dataclass(frozen=True, eq=False)
class Timeline:
    # Every edge of the timed graph, the oldest first.
    events: Array
    # The distinct edges, the newest first, and where each first is among the events.
    newest: Array
    began: Array
    # The graph of those. An edge's weight is the sum over its events, or else their number.
    graph: Graph

    @classmethod
    def of(cls, graph: Graph) -> Self:
        (events, arcs), rows = all_edges(graph), graph.outgoing()
        assert rows.time is not None
        # Edges of one time are shuffled, or the last of them would all be of the last few nodes.
        order = np.lexsort((random_bits(len(arcs), 0, "ties"), rows.time[arcs]))
        first, which = distinct_edges(events := events[order])
        weights = np.bincount(which, None if rows.weight is None else rows.weight[arcs[order]])
        began, like = np.sort(first)[::-1], (graph.id_map, graph.edge_types, graph.directed)
        merged = graph_of(events[first], *like, weights.astype(np.float32))
        return cls(events, events[began], began, merged)

    def to_hold_out(self, seed: int) -> Array:
        """The newest edges and random ones in turn: a link may be missing because it is yet to
        come, or because it went unrecorded."""
        places = np.arange(len(self.newest)), random_order(len(self.newest), seed, "validation")
        return self.newest[np.column_stack(places).ravel()]

    def split(self, held_out: Array) -> tuple[Array, Graph, int]:
        """Which of the held-out edges are their newer half, the graph just before those, and how
        many events it had."""
        first, which = distinct_edges(np.concatenate([self.newest, held_out]))
        places, graph = first[which[len(self.newest) :]], self.graph
        oldest = int(np.sort(places)[len(places) // 2])
        earlier = graph_of(
            self.newest[oldest + 1 :], graph.id_map, graph.edge_types, graph.directed
        )
        return places <= oldest, earlier, int(self.began[oldest])

    def activity(self, until: int) -> Array:
        """Each node's recent events among the first so many, as the logs of decayed counts."""
        ends, age = self.events[:until, ::2].ravel(), np.arange(until)[::-1].repeat(2)
        nodes = self.graph.num_nodes
        decayed = [np.bincount(ends, np.exp(-age / (share * until)), nodes) for share in _RECENT]
        return np.log(0.1 + np.column_stack(decayed)).astype(np.float32)
