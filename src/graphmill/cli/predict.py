from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

import typer

from graphmill.base.errors import InputError, printable
from graphmill.base.messages import counted, log
from graphmill.cli.models import open_model, refuse_columns
from graphmill.cli.options import From, Given, check_not_input, output_file
from graphmill.cli.result import Result
from graphmill.cli.score_lines import prediction_lines
from graphmill.io.options import ReadOptions
from graphmill.io.output import check_table_file, csv_blocks, write_table


def run(
    model: Annotated[Path, typer.Argument(help="A folder that factorize, links or ctr saved.")],
    file: Annotated[str, typer.Argument(help="Rows like those it learned from; - is stdin.")],
    reading: Annotated[Given, From(ReadOptions)],
    output: Annotated[Path | None, output_file("A CSV, TSV or Parquet file to write")] = None,
    keep: Annotated[
        str | None,
        typer.Option(metavar="COLUMNS", help="Columns of a click log to copy, such as id,user."),
    ] = None,
) -> Result:
    """Rows that hold their ratings or labels are scored too. Without -o, CSV is shown.

    Example: graphmill predict model pairs.csv -o predictions.csv
    """
    settings = ReadOptions(**reading)
    if output is not None:
        check_table_file(output)
    check_not_input(output, file)
    opened = open_model(model, "recommender", "link model", "click model")
    refuse_columns(opened, reading)
    if keep is not None and opened.kind != "click model":
        raise InputError(f"A {opened.kind}'s predictions come with their ids. Leave --keep out.")
    table, scores = opened.predict_file(file, settings, *filter(None, [keep]))
    fields, said = {"rows": len(table), **scores}, prediction_lines(scores)
    if output is not None:
        write_table(output, table)
        if str(output) != "-":
            wrote = f"Wrote {counted(len(table), 'prediction')} to {printable(output)}."
            return Result(fields, [wrote, *said])
    for line in said:
        log.info(line)
    lines = _csv_lines(table) if output is None else ()
    return Result(fields | {"predictions": table["prediction"]}, lines)


def _csv_lines(table: Any) -> Iterator[str]:
    """Made only if they are printed, and safe for a terminal."""
    for block in csv_blocks(table):
        text = block.decode().removesuffix("\n")
        if text.replace("\n", "").isprintable():
            yield text
        else:
            yield "\n".join(x if x.isprintable() else printable(x) for x in text.split("\n"))
