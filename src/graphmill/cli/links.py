from time import perf_counter
from typing import Annotated

from graphmill import store
from graphmill.base.errors import printable
from graphmill.base.messages import counted
from graphmill.cli.options import From, Given, GraphSource, Init, Output, Resume, file_option
from graphmill.cli.result import Result, partition_fields, training_fields
from graphmill.cli.score_lines import link_score_lines
from graphmill.graph.stream import GraphReadOptions
from graphmill.links.trainer import LinkPredictor


def run(
    graph: GraphSource,
    output: Output,
    settings: Annotated[Given, From(LinkPredictor)],
    reading: Annotated[Given, From(GraphReadOptions)],
    test: Annotated[str | None, file_option("Held-out edges, which are only scored.")] = None,
    known: Annotated[
        str | None, file_option("More true edges, to filter out when test edges are ranked.")
    ] = None,
    resume: Resume = False,
    init: Init = None,
) -> Result:
    """The graph may be plain, or a knowledge graph with typed edges. recommend, predict and
    evaluate use the saved model.

    Example: graphmill links edges.csv -o model
    """
    started, trainer, options = (
        perf_counter(),
        LinkPredictor(**settings),
        reading | {"known": known},
    )
    with trainer.fitted(
        graph, test, output / store.CHECKPOINTS, resume, init, output, options
    ) as shard:
        model = shard.model
    fields = {
        "method": model.parts.function.name,
        "nodes": len(model),
        "edges": model.parts.graph.num_edges,
        "edge_types": len(model.edge_types),
        "dim": model.dim,
        "regularization": model.settings["regularization"],
        **training_fields(model.history, perf_counter() - started),
        **partition_fields(model.settings),
        **dict.fromkeys(("test_mrr", "test_hits_at_10", "test_auc")),
        **model.scores,
    }
    saved = f"Saved a link model of {counted(len(model), 'node')} to {printable(output)}"
    lines = [f"{saved}: {counted(len(model.history), 'epoch')}, {fields['seconds']:.1f} s."]
    # The two are filtered differently, and side by side they would invite a comparison.
    part = "validation" if test is None else "test"
    scores = {
        name.removeprefix(f"{part}_"): score
        for name, score in model.scores.items()
        if name.startswith(part)
    }
    lines += link_score_lines(part.title(), scores)
    return Result(fields, lines)
