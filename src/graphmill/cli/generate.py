from dataclasses import asdict
from typing import Annotated

from graphmill.cli.options import From, Given, Output
from graphmill.cli.result import Result
from graphmill.graph import storage
from graphmill.graph.generate import PowerLaw, generate_graph
from graphmill.store import check_destination


def run(output: Output, settings: Annotated[Given, From(PowerLaw)]) -> Result:
    """Example: graphmill generate --nodes 1000000 --edges 10000000 -o graph"""
    recipe = PowerLaw(**settings)
    check_destination(output, storage.KIND)
    graph = generate_graph(**asdict(recipe))
    graph.save(output)
    return Result(graph.describe())
