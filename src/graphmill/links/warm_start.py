"""Starts training from an older link model, whose nodes and edge types are matched by name.

A model holds its training edges, so the new ones join them, and nothing is forgotten. Nodes that
the new edges do not touch are held still.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np

from graphmill.base.arrays import Array, fingerprint
from graphmill.base.draws import random_order
from graphmill.base.errors import InputError, option, quote
from graphmill.base.mapped import take_rows
from graphmill.base.messages import log
from graphmill.graph.graph import Graph
from graphmill.ids.matching import rows_in, union
from graphmill.links.edges import all_edges, distinct_edges
from graphmill.links.index import written
from graphmill.links.model import LinkModel
from graphmill.scoring.adjacency import graph_of

# Adagrad's sums of squared gradients are not saved. From 0, a first step would undo the vector.
_OF_A_NODE, _OF_A_RELATION, _HELD_STILL = 0.3, 30.0, 1e30
_FEWEST_EPOCHS, _MORE_IF_ALL_NEW = 4, 20


@dataclass(frozen=True, eq=False)
class LinkStart:
    older: LinkModel
    # The old and the new edges together, and the new ones that are not old too, shuffled.
    graph: Graph
    unseen: Array
    # For each node, its row in the older model or -1, and whether the new data has it.
    old_rows: Array
    is_current: Array

    @classmethod
    def of(cls, older: LinkModel, newer: Graph, seed: int) -> Self:
        """`newer` has no times."""
        old = older.parts.graph
        _check_alike(old, newer)
        id_map, names = union(old.id_map, newer.id_map), list(map(written, old.edge_types))
        types = (*old.edge_types, *(x for x in newer.edge_types if written(x) not in names))
        numbers = {written(kind): at for at, kind in enumerate(types)}
        found, weights, places = [], [], []
        for graph in (newer, old):
            edges, arcs = all_edges(graph)
            places.append(rows_in(id_map, graph.id_map))
            edges[:, ::2] = places[-1][edges[:, ::2]]
            edges[:, 1] = np.array([numbers[written(x)] for x in graph.edge_types] or [0])[
                edges[:, 1]
            ]
            if not old.directed:
                edges[:, ::2] = np.sort(edges[:, ::2], axis=1)
            found.append(edges)
            weights.append(None if (own := graph.outgoing().weight) is None else own[arcs])
        if len(id_map) == len(old.id_map) + len(newer.id_map):
            ours, theirs = (quote(*ids.take([0])) for ids in (old.id_map, newer.id_map))
            raise InputError(
                f"The model given as {option('init')} has none of these ids: its own are like "
                f"{ours}, and these like {theirs}. Check that both are written in the same form."
            )
        edges = np.concatenate(found)
        first, which = distinct_edges(edges)  # an edge that both have takes its new weight
        weight = _joined_weights(weights, list(map(len, found)))
        graph = graph_of(
            edges[first], id_map, types, old.directed, None if weight is None else weight[first]
        )
        unseen = edges[np.delete(first, which[len(found[0]) :])]
        old_rows, is_current = np.full(len(id_map), -1), np.zeros(len(id_map), bool)
        old_rows[places[1]], is_current[places[0]] = np.arange(len(older)), True
        log.info(
            f"{len(unseen):,} new edges and {len(id_map) - len(older):,} new nodes join the older "
            f"model's {old.num_edges:,} edges."
        )
        return cls(
            older, graph, unseen[random_order(len(unseen), seed, "unseen")], old_rows, is_current
        )

    @property
    def epochs(self) -> int:
        """Enough for this share of new edges, where validation cannot tell."""
        return _FEWEST_EPOCHS + round(_MORE_IF_ALL_NEW * len(self.unseen) / self.graph.num_edges)

    def fingerprint(self) -> str:
        return fingerprint(self.older.vectors, self.is_current)

    def set_relations(self, relations: Array) -> None:
        known, width = self.older.relation_vectors, relations.shape[1] // 2
        relations[: len(known), : known.shape[1]] = known
        relations[: len(known), width:] = _OF_A_RELATION

    def set_nodes(self, nodes: Array, rows: Array) -> None:
        older, found = self.older, self.old_rows[nodes]
        known = np.flatnonzero((found >= 0) & (older.trained[found] | ~self.is_current[nodes]))
        rows[known, : older.dim] = take_rows(older.vectors, found[known])
        sums = np.where(self.is_current[nodes[known]], _OF_A_NODE, _HELD_STILL)
        rows[known, rows.shape[1] // 2 :] = sums[:, None]


def _check_alike(old: Graph, newer: Graph) -> None:
    if old.directed != newer.directed:
        kind = "a directed" if old.directed else "an undirected"
        raise InputError(
            f"The model given as {option('init')} is of {kind} graph, and this one is not. "
            f"Read it with {option('directed', old.directed)}."
        )
    if old.node_types.keys() != newer.node_types.keys():
        theirs, ours = (", ".join(map(quote, x.node_types)) or "none" for x in (old, newer))
        raise InputError(
            f"The model given as {option('init')} has the node types {theirs}, and these edges "
            f"have {ours}. Read them as the model's were read."
        )
    types = {*map(written, (*old.edge_types, *newer.edge_types))}
    if len(old.edge_types) == 1 < len(types):
        raise InputError(
            f"The model given as {option('init')} has one edge type, and cannot take more. "
            "Train a new one on all the edges."
        )
    if bool(old.edge_types) != bool(newer.edge_types):
        raise InputError(
            f"The model given as {option('init')} and these edges differ: only one of them has "
            f"edge types. Check the file, and {option('columns')}."
        )


def _joined_weights(weights: list[Array | None], counts: list[int]) -> Array | None:
    """Edges without weights take the others' median."""
    if not (given := [each for each in weights if each is not None]):
        return None
    usual = np.float32(np.median(given[0]))
    pairs = zip(weights, counts, strict=True)
    return np.concatenate([np.full(count, usual) if own is None else own for own, count in pairs])
