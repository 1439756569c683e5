from typing import Annotated

from graphmill.cli.options import From, Given, GraphSource, Output, check_not_input
from graphmill.cli.result import Result
from graphmill.evaluation.holdout import Holdout, split_edges
from graphmill.graph import storage
from graphmill.graph.read import read_graph
from graphmill.graph.stream import GraphReadOptions
from graphmill.store import check_destination


def run(
    graph: GraphSource,
    output: Output,
    settings: Annotated[Given, From(Holdout)],
    reading: Annotated[Given, From(GraphReadOptions)],
) -> Result:
    """Saves two graphs, FOLDER/train and FOLDER/test.

    Example: graphmill split edges.csv -o split
    """
    holdout, folders = Holdout(**settings), (output / "train", output / "test")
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
