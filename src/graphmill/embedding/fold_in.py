"""Readies a graph of new edges for folding its new nodes into an older model.

Negatives drawn from that graph alone would mostly be the new nodes' own neighbours, and push them
away from where they belong. So the older model's other nodes join it, without edges, as negatives.
"""

import numpy as np

from graphmill.base.arrays import Array, index_type
from graphmill.graph.build import build_rows
from graphmill.graph.csr import EdgeList
from graphmill.graph.graph import Graph
from graphmill.graph.pair_keys import pairs_of
from graphmill.graph.storage import GraphData
from graphmill.ids.matching import rows_in, union
from graphmill.vectors.model import Embedding


def with_older_nodes(
    graph: Graph, older: Embedding, threads: int | None
) -> tuple[Graph, Array | None]:
    """The graph with the older model's nodes too, and an estimate of each node's degree in the
    older data; or the graph as it is, and None, if it has all of those nodes or none."""
    is_matched = np.zeros(len(older), bool)
    if len(older):
        found = rows_in(older.id_map, graph.id_map)
        is_matched[found[found >= 0]] = True
    if is_matched.all() or not is_matched.any():
        return graph, None
    id_map = union(older.id_map, graph.id_map)
    places, nodes = rows_in(id_map, graph.id_map).astype(index_type(len(id_map))), len(id_map)
    rows = graph.outgoing()
    arcs = EdgeList(places[rows.rows()], places[rows.indices], rows.weight, None, rows.edge_type)
    rows = build_rows(arcs, nodes, threads=threads).rows
    wider = Graph(GraphData(id_map, graph.directed, graph.num_edges, rows, None, graph.edge_types))

    degrees = np.zeros(nodes)
    degrees[rows_in(id_map, older.id_map)] = _sampled_degrees(older)
    # A type that this graph meets only in new nodes would be pushed away from its older ones. So
    # each type gets the share that its older nodes have of this graph's edges.
    met = (rows.degrees() + np.bincount(rows.indices, minlength=nodes)) * (degrees > 0)
    arcs_before = 2 * older.extras.data_size.get("edges", len(older))
    for kind in wider.node_types.values() or [range(nodes)]:
        own = slice(kind.start, kind.stop)
        degrees[own] *= float(arcs_before) * met[own].sum() / max(met.sum() * degrees[own].sum(), 1)
    return wider, degrees


def _sampled_degrees(older: Embedding) -> Array:
    """Each trained node's edges in the model's sample, plus one."""
    counts = older.trained.astype(np.float64)
    if (sample := older.extras.edges) is not None:
        counts += np.bincount(pairs_of(sample, len(older)).reshape(-1), minlength=len(older))
    return counts
