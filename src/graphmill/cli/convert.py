from typing import Annotated

import typer

from graphmill.cli.options import From, Given, GraphSource, Output, Threads
from graphmill.cli.result import Result
from graphmill.graph.out_of_core import convert_graph
from graphmill.graph.stream import GraphReadOptions


def run(
    graph: GraphSource,
    output: Output,
    reading: Annotated[Given, From(GraphReadOptions)],
    memory: Annotated[
        str | None,
        typer.Option(
            metavar="SIZE", help="Stay within this much memory, such as 4G, by using disk."
        ),
    ] = None,
    edge_ids: Annotated[
        bool,
        typer.Option(help="Keep each edge's row in the input.  [default: on]", show_default=False),
    ] = True,
    threads: Threads = None,
) -> Result:
    """Example: graphmill convert edges.csv.gz -o graph --memory 4G"""
    return Result(
        convert_graph(graph, output, memory=memory, edge_ids=edge_ids, threads=threads, **reading)
    )
