"""The score of a link in a plain graph: a logistic regression on the vectors' score, the two nodes'
degrees and recent activity, their common neighbours, and whether the reverse edge exists.
blend_fitting.py finds its weights.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np

from graphmill.base.arrays import Array
from graphmill.links.scorers import Against, VectorScorer
from graphmill.scoring.adjacency import Adjacency, forward_queries

# The columns of the features. A node has four: its degrees out and in, and two of activity.
_CONSTANT, _VECTORS, REVERSE = range(3)
_OVERLAP, _SOURCE, _TARGET = slice(3, 7), slice(7, 11), slice(11, 15)
# Where there are too few edges to fit on; and what a fit on few is drawn towards.
PRIOR_WEIGHTS = np.array([0, 1, 0, 0, 0, 1, 0, 0.25, 0, 0, 0, 0, 0.25, 0, 0], np.float32)


def _overlap_features(overlap: Array) -> Array:
    """All are 0 for a pair without a common neighbour."""
    count, adamic_adar, allocation = overlap.T
    return np.column_stack([count > 0, np.log1p(count), np.log1p(adamic_adar), np.sqrt(allocation)])


@dataclass(frozen=True, eq=False)
class Blend:
    vectors: VectorScorer
    adjacency: Adjacency
    # Two columns for each node, if edges had times.
    activity: Array | None
    weights: Array

    def _node_features(self, nodes: Array, fewer: tuple[Any, Any] = (0, 0)) -> Array:
        out = np.zeros((len(nodes), 4), np.float32)
        for side in (0, 1):
            out[:, side] = np.log1p(self.adjacency.degrees(nodes, bool(side)) - fewer[side])
        if self.activity is not None:
            out[:, 2:] = self.activity[nodes]
        return out

    def features(self, edges: Array, left_out: Array | int = 0) -> Array:
        """Those that are `left_out` are in the graph, and are seen as if they were not."""
        adjacency, (sources, _, targets) = self.adjacency, edges.T
        out = np.zeros((len(edges), len(PRIOR_WEIGHTS)), np.float32)
        out[:, _CONSTANT], out[:, _VECTORS] = 1, self.vectors.of(forward_queries(edges))
        out[:, _OVERLAP] = _overlap_features(adjacency.overlap(sources, targets))
        own, other = left_out, left_out * (not adjacency.graph.directed)
        out[:, _SOURCE] = self._node_features(sources, (own, other))
        out[:, _TARGET] = self._node_features(targets, (other, own))
        if adjacency.graph.directed:
            out[:, REVERSE] = adjacency.has(edges[:, ::-1])
        else:
            out[:, _SOURCE] = out[:, _TARGET] = (out[:, _SOURCE] + out[:, _TARGET]) / 2
        return out

    def of(self, queries: Array) -> Array:
        edges = np.where(queries[:, 1:2] % 2 == 1, queries[:, ::-1], queries) * [1, 0, 1]
        return self.features(edges) @ self.weights

    def against(self, queries: Array) -> Against:
        weights, anchors, backwards = self.weights, queries[:, 0], queries[:, 1] % 2
        by_end, reverse = np.stack([weights[_SOURCE], weights[_TARGET]]), np.empty((2, 0), np.int64)
        if self.adjacency.graph.directed:
            reverse = np.array(self.adjacency.answers(queries ^ [0, 1, 0]))
        else:
            by_end[:] = by_end.mean(axis=0)
        own = (self._node_features(anchors) * by_end[backwards]).sum(axis=1) + weights[_CONSTANT]
        of_vectors = self.vectors.against(queries)

        def scores(nodes: Array) -> Array:
            out = of_vectors(nodes)
            out *= weights[_VECTORS]
            out += (by_end @ self._node_features(nodes).T)[1 - backwards]
            out += own[:, None]
            overlap = self.adjacency.overlap_with(anchors, int(nodes[0]), len(nodes)).reshape(-1, 3)
            near = np.flatnonzero(overlap[:, 0])
            out.reshape(-1)[near] += _overlap_features(overlap[near]) @ weights[_OVERLAP]
            rows, others = reverse[:, (reverse[1] >= nodes[0]) & (reverse[1] <= nodes[-1])]
            out[rows, others - nodes[0]] += weights[REVERSE]
            return out

        return scores
