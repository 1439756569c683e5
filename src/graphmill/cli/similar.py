from typing import Annotated

import typer

from graphmill.base.errors import InputError, option
from graphmill.cli.models import WITH_VECTORS, Model, open_model
from graphmill.cli.options import Threads
from graphmill.cli.result import Result, scored_lines
from graphmill.embedding.model import Embedding


def run(
    model: Model,
    id: Annotated[str, typer.Argument(help="As the input wrote it; put -- before one like -5.")],
    k: Annotated[int, typer.Option("--k", "-k", metavar="N", help="How many to show.")] = 10,
    node_type: Annotated[
        str | None, typer.Option(metavar="TYPE", help="The id's type, if several have it.")
    ] = None,
    among: Annotated[
        str | None, typer.Option(metavar="TYPE", help="Answer with nodes of this type.")
    ] = None,
    threads: Threads = None,
) -> Result:
    """Example: graphmill similar vectors asyncio.tasks"""
    opened = open_model(model, *WITH_VECTORS)
    if isinstance(opened, Embedding):
        pairs = opened.most_similar(id, k, node_type=node_type, among=among, threads=threads)
    elif node_type or among:
        unwanted = option("node_type" if node_type else "among")
        raise InputError(f"{unwanted} applies only to node vectors. Leave it out.")
    else:
        pairs = opened.most_similar(id, k, threads=threads)
    similar = [{"id": other, "score": score} for other, score in pairs]
    return Result({"id": id, "similar": similar}, scored_lines(pairs))
