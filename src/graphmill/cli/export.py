import inspect
from pathlib import Path
from typing import Annotated

import typer

from graphmill.base.errors import InputError, option, printable
from graphmill.cli.command import Result
from graphmill.cli.models import Model, open_model
from graphmill.cli.options import From, Given
from graphmill.io.vector_files import FORMATS, Exporting

_FORMAT = typer.Option(
    help=f"By default the output's ending decides. Vectors: {', '.join(FORMATS)}."
)


def run(
    model: Model,
    output: Annotated[Path, typer.Option("--output", "-o", help="File or folder; - for stdout.")],
    settings: Annotated[Given, From(Exporting)],
    format: Annotated[str | None, _FORMAT] = None,
) -> Result:
    """Example: graphmill export vectors -o vectors.parquet"""
    if model.is_file() and output.exists() and output.samefile(model):
        raise InputError(f"{printable(output)} is the input too. Name another file to write.")
    opened = open_model(model, "export", "no form in another tool's format")
    for name, value in settings.items():
        try:
            inspect.signature(opened.export).bind_partial(**{name: value})
        except TypeError:
            raise InputError(
                f"{option(name)} does not apply to this model. Leave it out."
            ) from None
    files = opened.export(output, format=format, **settings) or [output]
    lines = [f"Wrote {printable(file)}" for file in files if str(file) != "-"]
    return Result({"files": files}, lines)
