from pathlib import Path
from typing import Annotated

import typer

from graphmill.cli.command import Result
from graphmill.cli.models import Model, open_model
from graphmill.cli.options import From, Given
from graphmill.evaluation.evaluate import Evaluating, evaluate

File = Path | None


def run(
    model: Model,
    *,
    labels: Annotated[File, typer.Option(help="Nodes' labels, to score classification.")] = None,
    edges: Annotated[File, typer.Option(help="Held-out edges, to score link prediction.")] = None,
    graph: Annotated[
        File, typer.Option(help="The training graph, to keep its edges out of the negatives.")
    ] = None,
    negatives: Annotated[File, typer.Option(help="Unlinked pairs, instead of random ones.")] = None,
    word_pairs: Annotated[File, typer.Option(help="Two words and a similarity a line.")] = None,
    settings: Annotated[Given, From(Evaluating)],
) -> Result:
    """Example: graphmill evaluate vectors --labels labels.csv"""
    opened = open_model(model, "_map_points", "no vectors to score")
    files = {"labels": labels, "edges": edges, "graph": graph, "negatives": negatives}
    return Result(evaluate(opened, **files, word_pairs=word_pairs, **settings))
