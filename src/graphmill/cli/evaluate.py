from typing import Annotated

from graphmill.cli.models import WITH_VECTORS, Model, open_model
from graphmill.cli.options import From, Given, file_option
from graphmill.cli.result import Result
from graphmill.evaluation.evaluate import EvaluateOptions, evaluate

File = str | None


def run(
    model: Model,
    *,
    labels: Annotated[File, file_option("Nodes' labels, to score classification.")] = None,
    edges: Annotated[File, file_option("Held-out edges, to score link prediction.")] = None,
    graph: Annotated[
        File, file_option("The training graph, to keep its edges out of the negatives.")
    ] = None,
    negatives: Annotated[File, file_option("Unlinked pairs, instead of random ones.")] = None,
    word_pairs: Annotated[File, file_option("Two words and a similarity a line.")] = None,
    settings: Annotated[Given, From(EvaluateOptions)],
) -> Result:
    """Example: graphmill evaluate vectors --labels labels.csv"""
    opened = open_model(model, *WITH_VECTORS)
    files = {"labels": labels, "edges": edges, "graph": graph, "negatives": negatives}
    return Result(evaluate(opened, **files, word_pairs=word_pairs, **settings))
