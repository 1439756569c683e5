from typing import Annotated

import typer

from graphmill.base.errors import InputError, option, printable
from graphmill.cli.command import Result
from graphmill.cli.models import Model, open_model
from graphmill.embedding.embedding import Embedding


def run(
    model: Model,
    id: Annotated[str, typer.Argument(help="The id as the input wrote it.", show_default=False)],
    k: Annotated[int, typer.Option("--k", "-k", help="How many to show.")] = 10,
    node_type: Annotated[
        str | None, typer.Option(help="The id's type, if several have it.")
    ] = None,
    among: Annotated[str | None, typer.Option(help="Answer with nodes of this type.")] = None,
    threads: Annotated[int | None, typer.Option(help="Threads to use.")] = None,
) -> Result:
    """Example: graphmill similar vectors asyncio.tasks"""
    opened = open_model(model, "most_similar", "no vectors to compare")
    if isinstance(opened, Embedding):
        pairs = opened.most_similar(id, k, node_type=node_type, among=among, threads=threads)
    elif node_type or among:
        unwanted = option("node_type" if node_type else "among")
        raise InputError(f"{unwanted} applies only to node vectors. Leave it out.")
    else:
        pairs = opened.most_similar(id, k)
    return Result(
        {"id": id, "similar": [{"id": other, "score": score} for other, score in pairs]},
        [f"{score:6.3f}  {printable(other)}" for other, score in pairs],
    )
