"""`LinkPredictor`: the steps from a graph to a `LinkModel`."""

import contextlib
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from graphmill.base.arrays import padded_width
from graphmill.base.errors import InputError, option
from graphmill.base.messages import log
from graphmill.base.settings import setting, settings_of
from graphmill.graph.graph import Graph
from graphmill.graph.join import JoinOptions
from graphmill.io.options import ReadOptions
from graphmill.links.blend_fitting import fit_blends
from graphmill.links.edges import LinkData, only_edges
from graphmill.links.index import LinkIndex
from graphmill.links.job import LinkJob, LinkRun, Validation
from graphmill.links.methods import ScoreFunction
from graphmill.links.model import LinkModel, LinkParts, read_held_out
from graphmill.links.scorers import CommonestAnswers
from graphmill.links.settings import LinkSettings
from graphmill.links.timeline import Timeline
from graphmill.links.training_file import options_for_links
from graphmill.links.tuning import choose_penalty
from graphmill.links.warm_start import LinkStart
from graphmill.scoring.adjacency import Adjacency
from graphmill.training.loop import run_job
from graphmill.training.model import Record
from graphmill.training.partitions.plan import plan_partitions, room_for_rows
from graphmill.training.partitions.scratch import resident_bytes
from graphmill.training.trainer import FitRequest, Trainer
from graphmill.vectors.finished import FinishedModel
from graphmill.vectors.storage import EmbeddingExtras

_TYPED_DIM, _PLAIN_DIM = 256, 128
# What validation holds beside the partitions, and what is kept for each node.
_VALIDATION_BYTES, _BYTES_PER_NODE = 40 << 20, 5


@dataclass(frozen=True, kw_only=True, eq=False)
class LinkReadOptions(JoinOptions):
    known: Any = setting(
        None,
        "Further true edges, such as a validation set, to filter out when test edges are ranked.",
        stored=False,
        on_command_line=False,
    )


@dataclass(frozen=True, kw_only=True)
class LinkPredictor(LinkSettings, Trainer[LinkModel]):
    """Learns which edges are missing from a plain graph or a knowledge graph.

    `fit` takes a `Graph`, or any source that `read_graph` takes, and returns a `LinkModel`.

    >>> graph = gm.generate_graph(nodes=200, edges=2000)
    >>> train, test = gm.split_edges(graph)
    >>> model = gm.LinkPredictor(dim=16).fit(train)
    >>> len(model.recommend(0, k=3)), model.evaluate(test)["auc"] > 0.5
    (3, True)
    """

    model_type = LinkModel
    read_options = LinkReadOptions

    def score(self, test: Any, y: None = None) -> float:
        """The filtered MRR of `model_` on the edges of `test`. `y` must be None."""
        return self.evaluated(test, y)["mrr"]

    def train(self, request: FitRequest[LinkModel]) -> FinishedModel[LinkModel]:
        options, group, older = dict(request.read_options), request.group, request.init
        known = options.pop("known", None)
        if known is not None and request.test is None:
            raise InputError(
                f"{option('known')} goes with held-out edges. Pass {option('test')} too."
            )
        reading = ReadOptions(
            **{name: options[name] for name in options.keys() & settings_of(ReadOptions)}
        )
        if isinstance(request.data, Graph):  # the options are for the test file
            options = {name: options[name] for name in options.keys() - settings_of(ReadOptions)}
        with group.raise_on_all():
            options |= options_for_links(request.data, options, older, self.threads)
        given = request.scratch.read_graph(request.data, self.memory, self.threads, **options)
        with group.raise_on_all():
            timeline = None if given.outgoing().time is None else Timeline.of(given)
            graph = timeline.graph if timeline else only_edges(given)
            start = None if older is None else LinkStart.of(older, graph, self.seed)
            graph = start.graph if start else graph
            function, dim = self._function(graph, older), self._dim(graph, older)
            graph.incoming()
        del given
        held = resident_bytes(graph) + _BYTES_PER_NODE * graph.num_nodes + _VALIDATION_BYTES
        room = room_for_rows(self.memory, held, group, has_gpu=False)
        room.say_if_exceeded()
        plan = plan_partitions(graph.num_nodes, 2 * padded_width(dim), room.bytes, group.size)
        for rows in graph.built_rows() if self.memory is not None or plan.home else ():
            rows.mark_streamed()
        with group.raise_on_all():
            data = self._data(graph, timeline, start)
            if options.get("bipartite") is False or (older and not older.parts.finds_sides):
                data = replace(data, adjacency=Adjacency(graph, self.threads, finds_sides=False))
            if data.adjacency.colours is not None:
                log.info(
                    "The edges only join two sides, so pairs within a side are ruled out. "
                    f"{option('bipartite', False)} allows them."
                )
            index = LinkIndex(graph.id_map, graph.edge_types, graph.directed, data.meets)
            test = None
            if request.test is not None:
                test = read_held_out(
                    request.test, known, index, data.adjacency, reading, self.threads
                )
            validation = None
            if len(data.validation):
                validation = Validation(data, dim, self.seed, group.rank, group.size)
        group.check_same({"the data": data.fingerprint})  # before any trial
        run = LinkRun(data, function, dim, plan, request.scratch, validation, start)
        model = self._trained(run, request, timeline)
        if test is not None:
            found = test.scores(
                model.scorer(self.threads, test.time), self.seed, self.threads, group
            )
            model.scores |= {f"test_{name}": score for name, score in found.items()}
        return FinishedModel(model, group, request.scratch)

    def _data(self, graph: Graph, timeline: Timeline | None, start: LinkStart | None) -> LinkData:
        is_typed = len(graph.edge_types) > 1
        if start:  # a plain graph keeps its older blend, and so needs no validation edges
            return LinkData.of(graph, self, start.unseen[: None if is_typed else 0], share=0)
        if timeline:  # a plain graph also has a blend for the links that are missing from its past
            return LinkData.of(graph, self, timeline.newest, share=0 if is_typed else 0.5)
        return LinkData.of(graph, self)

    def _function(self, graph: Graph, older: LinkModel | None) -> ScoreFunction:
        """Without direction, ComplEx's relations are real, which is DistMult."""
        if not graph.directed and self.method in ("transe", "rotate"):
            raise InputError(
                f"{option('method', self.method)} needs edges with a direction. Leave it out, or "
                f"read the graph with {option('directed', True)}."
            )
        name = self.method if graph.directed else "distmult"
        if older is not None and older.parts.function.name != name:
            theirs = older.parts.function.name
            raise InputError(
                f"The model given as {option('init')} is by {theirs}. "
                f"Pass {option('method', theirs)}."
            )
        return ScoreFunction(name)

    def _dim(self, graph: Graph, older: LinkModel | None) -> int:
        if older is None:
            return self.dim or (_TYPED_DIM if len(graph.edge_types) > 1 else _PLAIN_DIM)
        if self.dim not in (None, older.dim):
            raise InputError(
                f"The model given as {option('init')} has vectors of length {older.dim}, not "
                f"{self.dim}. Leave out {option('dim')}."
            )
        return older.dim

    def _penalty(self, run: LinkRun, request: FitRequest[LinkModel]) -> float:
        """A resume and a warm start go on with the one that was chosen."""
        with request.group.raise_on_all():
            saved = request.checkpoint_to_resume()
        earlier = saved.meta if saved else request.init.settings if request.init else {}
        if self.regularization is not None:
            return self.regularization
        if isinstance(penalty := earlier.get("regularization"), int | float) or saved:
            return float(penalty or 0)  # another trainer's checkpoint is about to be refused
        return choose_penalty(self, run)

    def _trained(
        self, run: LinkRun, request: FitRequest[LinkModel], timeline: Timeline | None
    ) -> LinkModel:
        data, graph, penalty = run.data, run.data.graph, self._penalty(run, request)
        with contextlib.closing(LinkJob(self, run, penalty)) as job:
            settings = self.stored_values() | {"dim": run.dim, "regularization": penalty}
            settings |= job.announce()
            history = run_job(self, job, request.checkpoint, request.resume)
            job.end_training()
            parts = LinkParts(graph, data.meets, run.function, job.relations)
            if data.adjacency.is_typed:
                scores = self._validated(job, run)
            else:
                blends, scores = fit_blends(job.scorer_of, run.dim, data, run.start, timeline, self)
                parts = replace(parts, **blends._asdict(), finds_sides=data.adjacency.finds_sides)
            shape, blocks = (graph.num_nodes, run.dim), job.rows.blocks(slice(run.dim))
            on_disk = not job.leaves_room_for(4 * shape[0] * shape[1])
            vectors = request.scratch.finish(
                "vectors", shape, (rows for _, rows in blocks), on_disk
            )
        extras = EmbeddingExtras(trained=None if data.linked.all() else data.linked)
        return LinkModel.of(vectors, extras, parts, Record(history, settings, scores))

    def _validated(self, job: LinkJob, run: LinkRun) -> dict[str, float]:
        """The last scores before the validation edges joined the training."""
        if not job.schedule.scores or run.validation is None:
            return {}
        ranking, baseline = run.validation.ranking, CommonestAnswers(run.data.adjacency)
        # The counts include the edge itself.
        ranks = job.group.all_gather(
            ranking.ranks(baseline, self.threads, baseline.of(ranking.queries) - 1)
        )[0]
        return {
            "validation_mrr": job.schedule.scores[-1],
            "validation_commonest_mrr": float(np.mean(1 / ranks)),
        }
