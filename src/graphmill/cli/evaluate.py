from collections.abc import Iterable
from pathlib import Path
from typing import Annotated

import typer

from graphmill.base.errors import InputError, option
from graphmill.base.settings import settings_of
from graphmill.cli.models import WITH_VECTORS, Model, open_model, refuse_columns
from graphmill.cli.options import From, Given, file_option
from graphmill.cli.result import Result
from graphmill.cli.score_lines import score_lines
from graphmill.evaluation.evaluate import EvaluateOptions, evaluate
from graphmill.factorization.model import Recommender
from graphmill.io.options import ReadOptions

File = str | None


def run(
    model: Model,
    test: Annotated[
        File, typer.Argument(help="For a recommender or a click model: held-out rows to score.")
    ] = None,
    *,
    k: Annotated[
        int | None, typer.Option("--k", "-k", metavar="N", help="Length of lists; by default 10.")
    ] = None,
    include_seen: Annotated[
        bool, typer.Option("--include-seen", help="Count repeats of what a user had in training.")
    ] = False,
    labels: Annotated[File, file_option("Nodes' labels, to score classification.")] = None,
    edges: Annotated[File, file_option("Held-out edges, to score link prediction.")] = None,
    graph: Annotated[
        File, file_option("The training graph, to keep its edges out of the negatives.")
    ] = None,
    negatives: Annotated[File, file_option("Unlinked pairs, instead of random ones.")] = None,
    word_pairs: Annotated[File, file_option("Two words and a similarity a line.")] = None,
    settings: Annotated[Given, From(EvaluateOptions)],
) -> Result:
    """Scores vectors on the files that options name, and other models on TEST.

    Example: graphmill evaluate vectors --labels labels.csv
    """
    files = {"labels": labels, "edges": edges, "graph": graph, "negatives": negatives}
    files["word_pairs"] = word_pairs
    lists = ({} if k is None else {"k": k}) | ({"include_seen": True} if include_seen else {})
    if test is None:
        _refuse(lists, "applies only with a file of held-out rows")
        return Result(evaluate(open_model(model, *WITH_VECTORS), **files, **settings))
    for_vectors = settings.keys() - {"threads", *settings_of(ReadOptions)}
    _refuse([*filter(files.get, files), *for_vectors], "is for vectors, not for held-out rows")
    return _on_rows(model, test, lists, settings)


def _on_rows(path: Path, test: str, lists: Given, reading: Given) -> Result:
    model = open_model(path, "recommender", "click model")
    if not isinstance(model, Recommender):
        _refuse(lists, "applies only to a recommender")
        refuse_columns(model, reading)
        return Result(model.evaluate(test, **reading))
    scores = model.evaluate(test, **lists, **reading)
    return Result(scores, score_lines("Test", scores, lists.get("k", 10), "include_seen" in lists))


def _refuse(names: Iterable[str], reason: str) -> None:
    for name in names:
        raise InputError(f"{option(name)} {reason}. Leave it out.")
