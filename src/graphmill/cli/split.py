from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import typer

from graphmill.base.errors import InputError, option
from graphmill.base.settings import Settings, setting, settings_of
from graphmill.cli.options import From, Given, Output, check_not_input
from graphmill.cli.result import Result
from graphmill.evaluation.holdout import Holdout, split_edges
from graphmill.factorization.ratings import SplitBy
from graphmill.factorization.read import read_ratings
from graphmill.graph import storage
from graphmill.graph.read import read_graph
from graphmill.graph.stream import GraphReadOptions
from graphmill.io.options import ReadOptions
from graphmill.io.output import write_table, writing_folder
from graphmill.store import check_destination


@dataclass(frozen=True, kw_only=True)
class _OfRatings(Settings):
    ratings: bool = setting(False, "The rows are users' ratings or events, not edges.")
    by: SplitBy | None = setting(
        None, "For ratings: hold out at random, the latest of all, or each user's last."
    )


def run(
    graph: Annotated[
        str, typer.Argument(help="Edges or ratings: a file, a folder or glob, or a saved graph.")
    ],
    output: Output,
    of_ratings: Annotated[Given, From(_OfRatings)],
    settings: Annotated[Given, From(Holdout)],
    reading: Annotated[Given, From(GraphReadOptions)],
) -> Result:
    """Saves two graphs, FOLDER/train and FOLDER/test. With --ratings, it writes
    FOLDER/train.parquet and FOLDER/test.parquet.

    Example: graphmill split edges.csv -o split
    """
    holdout, kind = Holdout(**settings), _OfRatings(**of_ratings)
    if kind.ratings:
        return _split_ratings(graph, output, holdout, kind.by or "random", reading)
    if kind.by is not None:
        raise InputError(
            f"{option('by')} is for ratings and events. Add {option('ratings', True)}."
        )
    folders = output / "train", output / "test"
    for folder in folders:
        check_not_input(folder, graph)
        check_destination(folder, storage.KIND)
    whole = read_graph(graph, threads=holdout.threads, **reading)
    train, test = split_edges(whole, holdout.test_share, seed=holdout.seed, threads=holdout.threads)
    train.save(folders[0])
    test.save(folders[1])
    return Result(
        {"nodes": whole.num_nodes, "train_edges": train.num_edges, "test_edges": test.num_edges}
    )


def _split_ratings(
    source: str, output: Path, holdout: Holdout, by: SplitBy, reading: Given
) -> Result:
    for name in reading.keys() - settings_of(ReadOptions):
        raise InputError(f"{option(name)} is for graphs, not for ratings. Leave it out.")
    with writing_folder(output) as folder:
        whole = read_ratings(source, threads=holdout.threads, **reading)
        train, test = whole.split(holdout.test_share, by=by, seed=holdout.seed)
        write_table(folder / "train.parquet", train.to_arrow())
        write_table(folder / "test.parquet", test.to_arrow())
    return Result({"train_pairs": len(train), "test_pairs": len(test)})
