"""What scores links: a model's vectors, and the baselines that it is compared with."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from graphmill.base.arrays import Array
from graphmill.base.mapped import release_if_streamed, take_rows
from graphmill.base.threads import parallel_map, spans
from graphmill.links.methods import ScoreFunction
from graphmill.scoring.adjacency import Adjacency

# Gives some queries' scores, a row each, for a run of consecutive candidates.
Against = Callable[[Array], Array]
_FLOATS_PER_TASK = 1 << 19
# Below any log odds and any baseline's score.
_RULED_OUT = np.float32(-100)


class Scorer(Protocol):
    """Queries are as in scoring/adjacency.py. Scores are float32, and higher is likelier."""

    def of(self, queries: Array) -> Array:
        """The score of each query's own answer."""

    def against(self, queries: Array) -> Against: ...


def _halved_squares(rows: Array) -> Array:
    return np.einsum("ij,ij->i", rows, rows) / 2


@dataclass(frozen=True, eq=False)
class VectorScorer:
    function: ScoreFunction
    vectors: Array
    relations: Array
    # The nodes that `vectors` has, ascending, if not all. Candidates are then consecutive in it.
    nodes: Array | None = None
    threads: int | None = None

    def _rows(self, nodes: Array) -> Array:
        return nodes if self.nodes is None else np.searchsorted(self.nodes, nodes)

    def _queries(self, queries: Array) -> Array:
        anchors = take_rows(self.vectors, self._rows(queries[:, 0]))
        return self.function.queries(anchors, self.relations, queries[:, 1])

    def of(self, queries: Array) -> Array:
        out = np.empty(len(queries), np.float32)

        def fill(span: tuple[int, int]) -> None:
            own = queries[slice(*span)]
            asked, answers = self._queries(own), take_rows(self.vectors, self._rows(own[:, 2]))
            if self.function.is_distance:
                out[slice(*span)] = -_halved_squares(asked - answers)
            else:
                out[slice(*span)] = np.einsum("ij,ij->i", asked, answers)

        size = _FLOATS_PER_TASK // self.vectors.shape[1] + 1
        parallel_map(fill, spans(len(queries), size), self.threads)
        return out

    def against(self, queries: Array) -> Against:
        asked = self._queries(queries)

        def scores(candidates: Array) -> Array:
            vectors = self.vectors[self._rows(candidates[:1])[0] :][: len(candidates)]
            out = asked @ vectors.T
            if self.function.is_distance:
                out -= _halved_squares(vectors)
                out -= _halved_squares(asked)[:, None]
            release_if_streamed(vectors)
            return out

        return scores


@dataclass(frozen=True, eq=False)
class DegreeProduct:
    """The source's edges out, times the target's edges in."""

    adjacency: Adjacency

    def _degrees(self, nodes: Array, arriving: Array) -> Array:
        both = (self.adjacency.degrees(nodes, backwards) for backwards in (True, False))
        return np.where(arriving, *both).astype(np.float32)

    def of(self, queries: Array) -> Array:
        backwards = queries[:, 1] % 2 == 1
        return self._degrees(queries[:, 0], backwards) * self._degrees(queries[:, 2], ~backwards)

    def against(self, queries: Array) -> Against:
        backwards = queries[:, 1] % 2
        own = self._degrees(queries[:, 0], backwards == 1)[:, None]
        return lambda nodes: self._degrees(nodes, np.array([[True], [False]]))[backwards] * own


@dataclass(frozen=True, eq=False)
class AdamicAdar:
    adjacency: Adjacency

    def of(self, queries: Array) -> Array:
        return self.adjacency.overlap(queries[:, 0], queries[:, 2])[:, 1].copy()

    def against(self, queries: Array) -> Against:
        overlap = self.adjacency.overlap_with
        return lambda nodes: overlap(queries[:, 0], int(nodes[0]), len(nodes))[:, :, 1].copy()


@dataclass(frozen=True, eq=False)
class CommonestAnswers:
    """How many edges of the relation have the candidate at that end, whatever the anchor."""

    adjacency: Adjacency

    def of(self, queries: Array) -> Array:
        out = np.empty(len(queries), np.float32)
        for backwards in (False, True):
            own = np.flatnonzero(queries[:, 1] % 2 == backwards)
            asked = np.column_stack([queries[own, 2], queries[own, 1] // 2, -np.ones_like(own)])
            out[own] = np.diff(self.adjacency.find_arcs(asked, not backwards))[:, 0]
        return out

    def against(self, queries: Array) -> Against:
        numbers, which = np.unique(queries[:, 1], return_inverse=True)
        return lambda nodes: self.adjacency.answer_counts(numbers, nodes)[which]


@dataclass(frozen=True, eq=False)
class _AcrossSides:
    scorer: Scorer
    adjacency: Adjacency

    def of(self, queries: Array) -> Array:
        is_within = self.adjacency.are_on_one_side(queries[:, 0], queries[:, 2])
        return np.where(is_within, _RULED_OUT, self.scorer.of(queries))

    def against(self, queries: Array) -> Against:
        scores, are_within = self.scorer.against(queries), self.adjacency.are_on_one_side
        return lambda nodes: np.where(are_within(queries[:, :1], nodes), -np.inf, scores(nodes))


def across_sides(scorer: Scorer, adjacency: Adjacency) -> Scorer:
    """Where a graph is bipartite without saying so, pairs within a side score lowest, and are no
    candidates."""
    return scorer if adjacency.colours is None else _AcrossSides(scorer, adjacency)


def baselines(adjacency: Adjacency) -> dict[str, Scorer]:
    if adjacency.is_typed:
        return {"commonest": CommonestAnswers(adjacency)}
    return {"degree_product": DegreeProduct(adjacency), "adamic_adar": AdamicAdar(adjacency)}
