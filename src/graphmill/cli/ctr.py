from time import perf_counter
from typing import Annotated

import typer

from graphmill.base.errors import InputError, option, printable
from graphmill.cli.command import Result
from graphmill.cli.options import From, Given, Init, Output, Resume, build
from graphmill.io import store
from graphmill.table.click import ClickTrainer
from graphmill.table.click_columns import ClickReading
from graphmill.table.click_model import KIND


def run(
    log: Annotated[
        str,
        typer.Argument(help="Criteo text, libSVM, CSV or Parquet: a file, folder or glob, or -."),
    ],
    output: Output,
    settings: Annotated[Given, From(ClickTrainer)],
    reading: Annotated[Given, From(ClickReading, without=("columns",))],
    test: Annotated[
        str | None, typer.Option(metavar="FILE", help="Rows to score, and never to learn from.")
    ] = None,
    resume: Resume = False,
    init: Init = None,
) -> Result:
    """Example: graphmill ctr clicks.csv --label clicked --ignore id --test later.csv -o model"""
    started, trainer = perf_counter(), build(ClickTrainer, settings)
    for name in ("rank", "regularization"):
        if name in settings and trainer.method == "lr":
            raise InputError(f"{option(name)} does not apply to --method lr. Leave it out.")
    store.check_destination(output, KIND)
    model = trainer._fit(
        log, test, output / store.CHECKPOINTS, resume, init, build(ClickReading, reading)
    )
    model.save(output)
    seconds, scores = perf_counter() - started, model.scores
    training = sum(epoch["seconds"] for epoch in model.history)
    fields = {
        "rows": model._rows,
        "features": len(model.table),
        "epochs": len(model.history),
        "loss": scores["train_logloss"],
        "test_auc": None,
        "test_logloss": None,
        **scores,
        "rows_per_second": sum(epoch["samples"] for epoch in model.history) / training,
        "seconds": seconds,
        "output": output,
    }
    lines = [
        f"Saved a {repr(model).removeprefix('<ClickModel: ')[:-1]}, to {printable(output)}: "
        f"{len(model.history)} epoch{'s' * (len(model.history) > 1)}, {seconds:.1f} s."
    ]
    lines += [
        f"{name.title()} AUC {scores[f'{name}_auc']:.4f}, log loss {scores[f'{name}_logloss']:.4f}"
        for name in ("train", "validation", "test")
        if f"{name}_auc" in scores
    ]
    return Result(fields, lines)
