from pathlib import Path
from typing import Annotated

import typer

from graphmill.cli.command import Result
from graphmill.cli.options import From, Given, Output, build
from graphmill.evaluation.holdout import Holdout, split_edges
from graphmill.graph import storage
from graphmill.graph.read import GraphReading, read_graph
from graphmill.io.store import check_destination


def run(
    graph: Annotated[
        Path, typer.Argument(help="An edge file or a saved graph.", show_default=False)
    ],
    output: Output,
    settings: Annotated[Given, From(Holdout, without=("device",))],
    reading: Annotated[Given, From(GraphReading)],
) -> Result:
    """Saves two graphs, OUTPUT/train and OUTPUT/test.

    Example: graphmill split edges.csv -o split
    """
    holdout, folders = build(Holdout, settings), (output / "train", output / "test")
    for folder in folders:
        check_destination(folder, storage.KIND)
    whole = read_graph(graph, threads=holdout.threads, **reading)
    train, test = split_edges(whole, holdout.test_share, seed=holdout.seed, threads=holdout.threads)
    train.save(folders[0])
    test.save(folders[1])
    return Result(
        {"nodes": whole.num_nodes, "train_edges": train.num_edges, "test_edges": test.num_edges}
    )
