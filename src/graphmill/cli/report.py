from pathlib import Path
from typing import Annotated

import typer

from graphmill.base.errors import InputError, printable
from graphmill.cli.command import Result
from graphmill.cli.models import Model, open_model
from graphmill.cli.options import From, Given
from graphmill.evaluation.report import Reporting, write_report


def run(
    model: Model,
    output: Annotated[Path, typer.Option("--output", "-o", help="The HTML file to write.")],
    settings: Annotated[Given, From(Reporting)],
    labels: Annotated[Path | None, typer.Option(help="Labels that colour the map.")] = None,
) -> Result:
    """Example: graphmill report vectors --labels labels.csv -o report.html"""
    if any(
        path and path.is_file() and output.exists() and output.samefile(path)
        for path in (model, labels)
    ):
        raise InputError(f"{printable(output)} is an input too. Name another file to write.")
    opened = open_model(model, "history", "no training to report")
    write_report(opened, output, labels=labels, **{"title": model.absolute().name} | settings)
    return Result({"file": output}, [] if str(output) == "-" else [f"Wrote {printable(output)}"])
