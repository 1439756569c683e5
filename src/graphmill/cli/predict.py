import io
from pathlib import Path
from typing import Annotated

import typer

from graphmill.base.errors import InputError, printable
from graphmill.base.messages import log
from graphmill.cli.command import Result
from graphmill.cli.options import From, Given, build
from graphmill.io import store
from graphmill.io.output import check_file, write_csv, write_table
from graphmill.io.reading import Reading
from graphmill.loading import load


def run(
    model: Annotated[Path, typer.Argument(help="A folder that factorize or ctr saved.")],
    file: Annotated[str, typer.Argument(help="Rows like those it learned from; - is stdin.")],
    reading: Annotated[Given, From(Reading)],
    output: Annotated[
        Path | None,
        typer.Option(
            "--output", "-o", help="A CSV, TSV or Parquet file; by default, CSV is shown."
        ),
    ] = None,
) -> Result:
    """Rows that hold their ratings or labels are scored too.

    Example: graphmill predict model pairs.csv -o predictions.csv
    """
    settings = build(Reading, reading)
    if output is not None:
        check_file(output)
    loaded = load(model)
    if not hasattr(loaded, "_predict_file"):
        raise InputError(
            f"{printable(model)} holds a saved {store.open_store(model).kind}, which does not "
            "predict. Name a folder that factorize or ctr saved."
        )
    table, scores = loaded._predict_file(file, settings)
    fields = {"rows": len(table), **scores}
    said = ", ".join(
        f"{name} {value:,}" if isinstance(value, int) else f"{name} {value:.4f}"
        for name, value in scores.items()
    )
    if output is not None and str(output) != "-":
        write_table(output, table)
        wrote = f"Wrote {len(table):,} predictions to {printable(output)}."
        return Result(fields | {"output": output}, [wrote, said] if said else [wrote])
    if said:
        log.info(said)
    write_csv(text := io.BytesIO(), [table])
    lines = text.getvalue().decode().split("\n")[:-1]
    return Result(
        fields | {"predictions": table["prediction"].to_numpy()},
        [line if line.isprintable() else printable(line) for line in lines],
    )
