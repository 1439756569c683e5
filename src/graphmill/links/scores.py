"""Scores held-out edges: filtered MRR and hits against all nodes, and AUC, beside the baselines."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from graphmill.base.arrays import Array
from graphmill.base.errors import InputError, option, quote
from graphmill.base.messages import counted, log
from graphmill.distributed.group import Group
from graphmill.links.edges import distinct_edges
from graphmill.links.ranking import FilteredRanking
from graphmill.links.read import LinkRows
from graphmill.links.scorers import Scorer, across_sides, baselines
from graphmill.scoring.adjacency import Adjacency, both_queries, forward_queries, graph_of
from graphmill.scoring.metrics import auc
from graphmill.scoring.unlinked import draw_unlinked, type_bounds

_HITS = (1, 3, 10)
_DRAWING_ROUNDS = 50
# A share of the test edges.
_STRAY_REPLIES = 0.01


def _distinct(edges: Array, adjacency: Adjacency) -> Array:
    """Each edge once. In a plain graph, a self-loop is no link."""
    if not adjacency.graph.directed:
        edges = np.where((edges[:, 0] > edges[:, 2])[:, None], edges[:, ::-1], edges)
    edges = edges[distinct_edges(edges)[0]]
    return edges if adjacency.is_typed else edges[edges[:, 0] != edges[:, 2]]


def unlinked_like(edges: Array, known: Sequence[Adjacency], seed: int) -> Array:
    """A pair that no known edge joins for each edge, unless there is hardly any. In a plain graph
    both ends are drawn, each from its own side if it has one; with edge types, each end in turn."""
    ends, bounds, nodes = edges[:, ::2].T, type_bounds(known[0].graph.id_map), None
    if (colours := known[0].colours) is not None:
        # Ordered by colour, the nodes are drawn as if the colours were types.
        nodes = np.argsort(colours, kind="stable")
        bounds = np.searchsorted(colours[nodes], np.arange(-1, 3, dtype=colours.dtype))
        ends = bounds[colours[ends] + 1]

    def as_edges(pairs: Array, columns: Array) -> Array:
        sources, targets = pairs if nodes is None else nodes[pairs]
        return np.column_stack([sources, edges[columns, 1], targets])

    def is_linked(pairs: Array, columns: Array) -> Array:
        return np.any([graph.has(as_edges(pairs, columns)) for graph in known], axis=0)

    kept = np.arange(len(edges)) % 2 == np.c_[:2] if known[0].is_typed else None
    pairs = draw_unlinked(ends, is_linked, bounds, seed, None, kept, _DRAWING_ROUNDS)
    found = np.flatnonzero(pairs[0] >= 0)
    return as_edges(pairs[:, found], found)


def _lacks_replies(edges: Array, training: Adjacency) -> bool:
    """Whether hardly any of these edges is the reverse of a training edge. A split by pairs holds
    none out, and a model that rightly finds them likely would then be marked down."""
    is_plain = training.graph.directed and not training.is_typed
    return is_plain and bool(training.has(edges[:, ::-1]).mean() <= _STRAY_REPLIES)


def auc_of(scorer: Scorer, edges: Array, unlinked: Array) -> float:
    scores = scorer.of(forward_queries(np.concatenate([edges, unlinked])))
    return auc(np.arange(len(scores)) < len(edges), scores)


@dataclass(frozen=True, eq=False)
class HeldOutLinks:
    # The distinct edges that can be scored; and pairs that the file marks as no edges.
    edges: Array
    negatives: Array
    # The training graph, and then the held-out and the other known edges.
    known: list[Adjacency]
    # Edges that name something the model lacks, and edges that training had.
    unknown: int
    seen: int
    # As `LinkRows.usual_time` gives it.
    time: float | None

    @classmethod
    def of(cls, test: LinkRows, others: Sequence[LinkRows], training: Adjacency) -> Self:
        is_known, graph = test.is_known, training.graph
        if not (test.is_edge & is_known).any():
            ours = ", ".join(map(quote, graph.id_map.take(range(min(3, graph.num_nodes)))))
            raise InputError(
                f"{test.name} holds no edges. Name another file."
                if is_known.all()
                else f"{test.name}: no edge can be scored, because the model lacks "
                f"{test.first_unknown()} and others. Its nodes are like {ours}. Check the file, "
                f"and {option('columns')}."
            )
        if unknown := test.count_distinct(test.is_edge & ~is_known):
            log.info(
                f"{test.name}: training never saw a part of {counted(unknown, 'edge')}, such as "
                f"{test.first_unknown()}. Such edges count as misses."
            )
        edges = _distinct(test.edges[test.is_edge & is_known], training)
        if (is_seen := training.has(edges)).all():
            raise InputError(
                f"{test.name} has no edge that the training graph lacks, so nothing is held out. "
                "Split the edges first, as graphmill split does."
            )
        if seen := int(is_seen.sum()):
            log.info(f"{test.name}: leaving out {counted(seen, 'edge')} of the training graph.")
        more = np.concatenate([edges, *(x.edges[x.is_edge & x.is_known] for x in others)])
        beyond = Adjacency(graph_of(more, graph.id_map, graph.edge_types, graph.directed))
        negatives = _distinct(test.edges[~test.is_edge & is_known], training)
        time = test.usual_time(training)
        return cls(edges[~is_seen], negatives, [training, beyond], unknown, seen, time)

    def scores(
        self, model: Scorer, seed: int, threads: int | None, group: Group
    ) -> dict[str, float]:
        """The ranks share the ranking."""
        training, own = self.known[0], self.edges[group.rank :: group.size]
        queries = both_queries(own, training.graph.directed)
        either_way = _lacks_replies(self.edges, training)
        ranking = FilteredRanking(queries, self.known, either_way=either_way)
        unlinked = (
            self.negatives if len(self.negatives) else unlinked_like(self.edges, self.known, seed)
        )
        count, found = len(self.edges) + self.unknown, dict[str, float]()
        rivals = {name: across_sides(x, training) for name, x in baselines(training).items()}
        is_missed = training.are_on_one_side(queries[:, 0], queries[:, 2])
        for name, scorer in ({"": model} | rivals).items():
            ranks = group.all_gather(np.where(is_missed, np.inf, ranking.ranks(scorer, threads)))[0]
            figures = {"mrr": (1 / ranks).sum() / (2 * count)}
            for k in _HITS[-1:] if name else _HITS:
                figures[f"hits_at_{k}"] = (ranks <= k).sum() / (2 * count)
            figures["auc"] = auc_of(scorer, self.edges, unlinked)
            found |= {f"{name}_{key}".lstrip("_"): float(x) for key, x in figures.items()}
        found["mrr_known"] = found["mrr"] * count / len(self.edges)
        return found | {"edges": count, "unknown_edges": self.unknown, "seen_edges": self.seen}
