"""`LinkModel`: scores pairs of nodes, lists the best new links, and holds the nodes' vectors."""

import functools
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from graphmill import store
from graphmill.base import arrow
from graphmill.base.arrays import Array, check_fits, read_only
from graphmill.base.errors import InputError, option, printable, quote
from graphmill.base.mapped import is_streamed
from graphmill.base.messages import log
from graphmill.base.settings import takes
from graphmill.base.threads import checked_threads
from graphmill.distributed.group import Group
from graphmill.graph import storage as graph_storage
from graphmill.graph.graph import Graph
from graphmill.ids.id_map import is_one_id
from graphmill.io.options import ReadOptions
from graphmill.links.blend import PRIOR_WEIGHTS, Blend
from graphmill.links.index import SOURCE, TARGET, LinkIndex, written
from graphmill.links.methods import ScoreFunction
from graphmill.links.ranking import best_links
from graphmill.links.read import read_links
from graphmill.links.scorers import Scorer, VectorScorer, across_sides
from graphmill.links.scores import HeldOutLinks
from graphmill.links.settings import COMPLEX_METHODS, METHODS
from graphmill.scoring.adjacency import Adjacency, forward_queries
from graphmill.scoring.metrics import auc
from graphmill.scoring.top_k import checked_count
from graphmill.scoring.unlinked import type_bounds
from graphmill.training.model import Record, ranked_lists
from graphmill.vectors.model import Embedding
from graphmill.vectors.storage import EmbeddingExtras, WriteArray
from graphmill.vectors.storage import read as read_embedding

KIND = "link model"


@dataclass(frozen=True, eq=False)
class LinkParts:
    """What a link model has beside its nodes' vectors."""

    # The training edges, without times.
    graph: Graph
    # As in `LinkIndex`.
    meets: Array
    function: ScoreFunction
    relations: Array
    # For a plain graph, as in `Blend`.
    blend: Array | None = None
    activity: Array | None = None
    # For a timed one, `blend` is for the next links, and this for those within its period.
    past_blend: Array | None = None
    period: Array | None = None
    # As in `Adjacency`. False if the user has said that the graph is not bipartite.
    finds_sides: bool = True

    def arrays(self) -> dict[str, Array]:
        return {name: each for name, each in vars(self).items() if isinstance(each, np.ndarray)}

    def write(self, writer: store.Writer) -> None:
        graph, writer.meta["function"] = self.graph, self.function.name
        writer.meta["finds_sides"] = self.finds_sides
        incoming = graph.incoming() if graph.directed else None
        contents = graph.id_map, graph.directed, graph.num_edges, graph.outgoing(), incoming
        graph_storage.write_edges(writer, graph_storage.GraphData(*contents, graph.edge_types))
        for name, array in self.arrays().items():
            writer.array(name, array)

    @classmethod
    def read(cls, stored: store.Stored, dim: int) -> Self:
        graph, name = Graph.from_store(stored), str(stored.meta.get("function"))
        count, types = max(len(graph.edge_types), 1), max(len(graph.node_types), 1)
        has_types = all(rows.edge_type is not None for rows in graph.built_rows())
        if (
            name not in METHODS
            or (count > 1 and not has_types)
            or (dim % 2 and name in COMPLEX_METHODS)
        ):
            raise stored.damaged(f"its manifest does not describe a {KIND}")
        of_time = {
            "activity": (np.float32, (graph.num_nodes, 2)),
            "past_blend": (np.float32, PRIOR_WEIGHTS.shape),
            "period": (np.float64, (2,)),
        }
        parts = cls(
            graph,
            stored.array("meets", np.bool_, (count, types, types)),
            ScoreFunction(name),
            stored.array("relations", np.float32, (count, dim)),
            None if count > 1 else stored.array("blend", np.float32, PRIOR_WEIGHTS.shape),
            **{each: stored.array(each, *kind) for each, kind in of_time.items() if each in stored},
            finds_sides=stored.meta.get("finds_sides") is not False,
        )
        store.verify_mapped(
            parts.meets, parts.relations, parts.blend, parts.past_blend, parts.period
        )
        return parts


class LinkModel(Embedding):
    """What `LinkPredictor.fit` returns. It is an `Embedding` of the nodes too.

    >>> facts = [(f"p{i}", "city", f"city{i % 3}") for i in range(60)]
    >>> facts += [(f"p{i}", "job", f"job{i % 2}") for i in range(60)]
    >>> model = gm.LinkPredictor(dim=16, regularization=0.01).fit(facts)
    >>> model.edge_types
    ('city', 'job')
    >>> model.predict("p0", ["city0", "city1"], "city").argmax().item()
    0
    """

    kind = KIND
    parts: LinkParts

    @classmethod
    def of(cls, vectors: Array, extras: EmbeddingExtras, parts: LinkParts, record: Record) -> Self:
        model = cls.from_sorted(parts.graph.id_map, vectors, extras, record)
        model.parts = parts
        for rows in parts.graph.built_rows() if is_streamed(vectors) else ():
            rows.mark_streamed()
        return model

    @property
    def edge_types(self) -> tuple[Any, ...]:
        """The relations, by number; empty if edges had no types."""
        return self.parts.graph.edge_types

    @property
    def relation_vectors(self) -> Array:
        """A row for each of `edge_types`, or one if there are none."""
        return read_only(self.parts.relations)

    @functools.cached_property
    def index(self) -> LinkIndex:
        return LinkIndex(self.id_map, self.edge_types, self.parts.graph.directed, self.parts.meets)

    @functools.cached_property
    def _adjacency(self) -> Adjacency:
        return Adjacency(self.parts.graph, finds_sides=self.parts.finds_sides)

    def scorer(self, threads: int | None, time: float | None = None) -> Scorer:
        """For edges of about this time; by default, for the next ones."""
        parts = self.parts
        vectors = VectorScorer(parts.function, self.vectors, parts.relations, None, threads)
        if parts.blend is None:
            return vectors
        period, activity, weights = parts.period, parts.activity, parts.blend
        is_past = time is not None and period is not None and period[0] <= time < period[1]
        if is_past and parts.past_blend is not None:
            log.info(
                "These edges are from the training edges' own period, so they are scored as "
                "links that are missing from the past, not as the next ones."
            )
            activity, weights = None, parts.past_blend
        return across_sides(Blend(vectors, self._adjacency, activity, weights), self._adjacency)

    def predict(
        self,
        sources: Any,
        targets: Any,
        edge_type: Any = None,
        *,
        node_type: tuple[str, str] | None = None,
        threads: int | None = None,
    ) -> Any:
        """A score for each pair; higher is likelier. Each argument is one value or many.

        `node_type` names the sources' type and the targets', where the edge type does not tell.
        """
        if node_type is not None and (isinstance(node_type, str) or len(node_type) != 2):
            raise InputError("node_type must be two names: the sources' type and the targets'.")
        index, types = self.index, node_type or (None, None)
        relations = index.relations_of(edge_type)
        counts = [1 if is_one_id(ids) else len(ids) for ids in (sources, targets)]
        if len({*counts, len(relations)} - {1}) > 1:
            raise InputError(
                f"There are {counts[0]:,} sources, {counts[1]:,} targets and {len(relations):,} "
                "edge types. Give as many of each, or one for all."
            )
        ends = [
            index.nodes_of(x, relations, end, types[end])
            for end, x in enumerate((sources, targets))
        ]
        edges = np.column_stack(np.broadcast_arrays(ends[SOURCE], relations, ends[TARGET]))
        scores = self.scorer(checked_threads(threads)).of(forward_queries(edges))
        is_one = is_one_id(sources) and is_one_id(targets) and len(scores) == 1
        return float(scores[0]) if is_one else scores

    def recommend(
        self,
        node: Any,
        k: int = 10,
        edge_type: Any = None,
        *,
        direction: str = "out",
        node_type: str | None = None,
        threads: int | None = None,
    ) -> list[Any]:
        """The k likeliest new links of a node, as (id, score) pairs; for many nodes, a list each.

        They are its targets, or with `direction="in"` its sources. Edges of the training graph
        and the node itself are left out.
        """
        _, found, scores = self._best(node, k, edge_type, direction, node_type, threads)
        lists = ranked_lists(self.id_map, found, scores)
        return lists[0] if is_one_id(node) else lists

    def recommendation_table(
        self,
        nodes: Any = None,
        k: int = 10,
        edge_type: Any = None,
        *,
        direction: str = "out",
        node_type: str | None = None,
        threads: int | None = None,
    ) -> Any:
        """`recommend`'s edges and scores as an Arrow table, for `nodes` or else for every node."""
        import pyarrow as pa

        anchors, found, scores = self._best(nodes, k, edge_type, direction, node_type, threads)
        ends = [anchors.repeat((found >= 0).sum(axis=1)), found[found >= 0]]
        columns, ids = {}, self.id_map.to_arrow()
        for name, own in zip(
            ("source", "target"), ends[:: 1 if direction == "out" else -1], strict=True
        ):
            columns[name] = arrow.take(ids, own)
            if len(self.node_types) > 1:
                names = arrow.from_strings(list(self.node_types))
                columns[f"{name}_type"] = arrow.take(names, self.index.types_of(own))
        if self.index.is_typed:
            name = arrow.from_strings(
                [written(self.edge_types[self.index.relations_of(edge_type)[0]])]
            )
            columns["type"] = arrow.take(name, np.zeros(len(ends[0]), np.int64))
        return pa.table(columns | {"score": arrow.from_numbers(scores[found >= 0])})

    def _best(
        self,
        ids: Any,
        k: int,
        edge_type: Any,
        direction: str,
        node_type: str | None,
        threads: int | None,
    ) -> tuple[Array, Array, Array]:
        index, k, threads = self.index, checked_count(k, "k"), checked_threads(threads)
        if direction not in ("out", "in"):
            raise InputError(f"{option('direction')} is {quote(direction)}, but must be out or in.")
        if len(relation := index.relations_of(edge_type)) != 1:
            raise InputError(f"{option('edge_type')} must be one edge type. Ask for each in turn.")
        backwards, bounds = direction == "in", type_bounds(self.id_map).tolist()
        joins = index.joins(int(relation[0]), backwards)
        if ids is None:
            anchors = np.arange(
                *((0, len(self)) if node_type is None else self.id_map.bounds(node_type))
            )
            anchors = anchors[self.trained[anchors] & joins.max(axis=1)[index.types_of(anchors)]]
        else:
            anchors = index.nodes_of(ids, relation, int(backwards), node_type)
            self._check_anchors(anchors, joins, direction)
        k, types = min(k, len(self)), index.types_of(anchors)
        check_fits(40 * len(anchors) * k, f"{k:,} links for each node", f"Lower {option('k')}.")
        found, scores = (
            np.full((len(anchors), k), -1),
            np.full((len(anchors), k), -np.inf, np.float32),
        )
        for kind in np.unique(types):
            own = np.flatnonzero(types == kind)
            queries = np.zeros((len(own), 3), np.int64)
            queries[:, 0], queries[:, 1] = (
                anchors[own],
                2 * relation + (backwards and index.directed),
            )
            runs = [range(*bounds[each : each + 2]) for each in np.flatnonzero(joins[kind])]
            best = best_links(self.scorer(threads), queries, runs, [self._adjacency], k, threads)
            found[own, : best[0].shape[1]], scores[own, : best[0].shape[1]] = best
        return anchors, found, scores

    def _check_anchors(self, anchors: Array, joins: Array, direction: str) -> None:
        if len(unfit := anchors[~joins.max(axis=1)[self.index.types_of(anchors)]]):
            kind, other = (
                list(self.node_types)[self.index.types_of(unfit)[0]],
                {"out": "in", "in": "out"},
            )
            raise InputError(
                f"{quote(*self.id_map.take(unfit[:1]))} is of the type {printable(kind)}, which "
                f"has no such edges {direction}. Pass {option('direction', other[direction])}, or "
                f"another {option('edge_type')}."
            )
        if self.index.is_typed and len(lone := anchors[~self.trained[anchors]]):
            raise InputError(
                f"{quote(*self.id_map.take(lone[:1]))} has no edges, so nothing is known of it. "
                "Train on data that links it to others."
            )

    @takes(ReadOptions)
    def evaluate(
        self, test: Any, known: Any = None, *, threads: int | None = None, **reading: Any
    ) -> dict[str, float]:
        """Filtered `mrr`, `hits_at_K` and `auc` on held-out edges, and the baselines' scores.

        `known` has further true edges, such as a validation file, to filter out of the ranking.
        """
        threads, options = checked_threads(threads), ReadOptions(**reading)
        held_out = read_held_out(test, known, self.index, self._adjacency, options, threads)
        scorer = self.scorer(threads, held_out.time)
        return held_out.scores(scorer, self.settings.get("seed", 0), threads, Group.of(None))

    def predict_file(self, source: Any, reading: ReadOptions) -> tuple[Any, dict[str, float]]:
        """A row of prediction for each row of the file. It is empty where the model lacks a node
        or the edge type."""
        import pyarrow as pa

        rows = read_links(source, self.index, reading, None, "pairs")
        if not (is_known := rows.is_known).any() and len(is_known):
            raise InputError(
                f"{rows.name}: no pair can be scored, because the model lacks "
                f"{rows.first_unknown()} and others. Check the file, and {option('columns')}."
            )
        found = np.zeros(len(is_known), np.float32)
        scorer = self.scorer(None, rows.usual_time(self._adjacency))
        found[is_known] = scorer.of(forward_queries(rows.edges[is_known]))
        scores: dict[str, float] = {"pairs": len(found), "unknown_pairs": int((~is_known).sum())}
        if not rows.is_edge.all():
            scores["auc"] = auc(rows.is_edge[is_known], found[is_known])
        return pa.table(rows.columns | {"prediction": pa.array(found, mask=~is_known)}), scores

    def write(self, writer: store.Writer, write_array: WriteArray) -> None:
        super().write(writer, write_array)
        self.parts.write(writer)

    @classmethod
    def from_store(cls, stored: store.Stored) -> Self:
        _, vectors, extras = read_embedding(stored)
        return cls.of(
            vectors, extras, LinkParts.read(stored, vectors.shape[1]), Record.read(stored)
        )

    def verify(self) -> None:
        super().verify()
        rows = self.parts.graph.outgoing()
        store.verify_mapped(*self.parts.arrays().values(), *vars(rows).values())

    def describe(self) -> dict[str, Any]:
        graph = self.parts.graph
        sizes = {"edges": graph.num_edges, "directed": graph.directed}
        return super().describe() | sizes | {"edge_types": len(self.edge_types)}

    def __repr__(self) -> str:
        types = f" of {len(self.edge_types):,} types" * self.index.is_typed
        edges = f"{self.parts.graph.num_edges:,} edges{types}"
        return f"<LinkModel: {len(self):,} nodes, {edges}, by {self.parts.function.name}>"


def read_held_out(
    test: Any,
    known: Any,
    index: LinkIndex,
    training: Adjacency,
    reading: ReadOptions,
    threads: int | None,
) -> HeldOutLinks:
    rows = read_links(test, index, reading, threads, "held-out edges")
    others = [] if known is None else [read_links(known, index, reading, threads, "known edges")]
    return HeldOutLinks.of(rows, others, training)
