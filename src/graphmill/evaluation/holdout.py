"""Holds edges out of a graph, so that vectors can be scored on links that they never saw."""

from dataclasses import dataclass

import numpy as np

from graphmill.base.arrays import Array
from graphmill.base.errors import InputError, option
from graphmill.base.messages import warn
from graphmill.base.settings import Settings, setting, threads_setting
from graphmill.evaluation.draws import random_order
from graphmill.graph.csr import EdgeList
from graphmill.graph.graph import Graph
from graphmill.graph.pair_keys import pair_keys
from graphmill.store import verify_mapped


@dataclass(frozen=True, kw_only=True)
class Holdout(Settings):
    test_share: float = setting(0.1, "Share of linked pairs to hold out.", above=0, at_most=1)
    seed: int = setting(0, "Seed of the choice.", at_least=0, at_most=2**64 - 1)
    threads: int | None = threads_setting()


def split_edges(
    graph: Graph, test_share: float = 0.1, *, seed: int = 0, threads: int | None = None
) -> tuple[Graph, Graph]:
    """A graph to train on and a graph of held-out edges, both with all of the nodes.

    All edges between two nodes go the same way, whatever their direction, time or type: else
    training would see the answer. Every node keeps an edge to learn from, and self-loops stay.

    >>> graph = gm.Graph.from_edges(*np.triu_indices(10, 1), directed=False)
    >>> train, test = gm.split_edges(graph, test_share=0.2)
    >>> train.num_edges, test.num_edges
    (36, 9)
    """
    settings = Holdout(test_share=test_share, seed=seed, threads=threads)
    if not isinstance(graph, Graph):
        raise InputError("split_edges takes a Graph. Make one with read_graph.")
    edges = _each_edge_once(graph)
    keys = pair_keys(edges.source, edges.target, graph.num_nodes)
    pairs, pair_of_edge = np.unique(keys, return_inverse=True)
    is_held = _chosen(pairs, graph.num_nodes, settings)[pair_of_edge]
    return _part(graph, edges, ~is_held, threads), _part(graph, edges, is_held, threads)


def _each_edge_once(graph: Graph) -> EdgeList:
    rows = graph.outgoing()
    verify_mapped(*vars(rows).values())
    arcs = EdgeList(rows.rows(), rows.indices, rows.weight, rows.time, rows.edge_type)
    return arcs if graph.directed else arcs.take(arcs.source <= arcs.target)


def _chosen(pairs: Array, nodes: int, settings: Holdout) -> Array:
    """Goes through the pairs in random order, and spares each node's last one."""
    order = random_order(len(pairs), settings.seed, "holdout")
    low, high = np.divmod(pairs[order], np.uint64(max(nodes, 1)))
    links = np.flatnonzero(low != high)
    last = np.full(nodes, -1)
    for ends in (low, high):
        np.maximum.at(last, ends[links], links)
    free = links[(last[low[links]] != links) & (last[high[links]] != links)]
    wanted = max(1, round(settings.test_share * len(links)))
    if not len(free):
        raise InputError("No edge can be held out: each is some node's last. Use a denser graph.")
    if len(free) < wanted:
        warn(
            f"{option('test_share', settings.test_share)} asks for {wanted:,} pairs, but only "
            f"{len(free):,} were held out, so that every node keeps an edge."
        )
    is_held = np.zeros(len(pairs), bool)
    is_held[order[free[:wanted]]] = True
    return is_held


def _part(graph: Graph, edges: EdgeList, kept: Array, threads: int | None) -> Graph:
    return Graph.from_edge_list(
        edges.take(kept),
        graph.id_map,
        graph.edge_types,
        graph.directed,
        keep_repeats=True,
        edge_ids=None,
        threads=threads,
        node_columns=graph.node_columns,
    )
