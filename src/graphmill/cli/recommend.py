from pathlib import Path
from typing import Annotated

import typer

from graphmill.base.errors import InputError, printable
from graphmill.cli.command import Result
from graphmill.cli.options import From, Given
from graphmill.factorization.model import KIND, Recommender
from graphmill.factorization.ratings import read_ratings
from graphmill.io import store
from graphmill.io.output import check_file, write_table
from graphmill.io.reading import Reading


def run(
    model: Annotated[Path, typer.Argument(help="A folder that factorize saved.")],
    reading: Annotated[Given, From(Reading)],
    users: Annotated[
        list[str] | None, typer.Argument(help="Users, as the input wrote them.")
    ] = None,
    k: Annotated[int, typer.Option("--k", "-k", help="Items for each user.")] = 10,
    everyone: Annotated[bool, typer.Option("--all", help="Recommend for every user.")] = False,
    fold_in: Annotated[
        str | None,
        typer.Option(metavar="FILE", help="New users' ratings or clicks; recommend for them."),
    ] = None,
    include_seen: Annotated[
        bool, typer.Option("--include-seen", help="Keep the items that a user has rated.")
    ] = False,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="A CSV, TSV or Parquet file to write.")
    ] = None,
    threads: Annotated[int | None, typer.Option(help="Threads to use.")] = None,
) -> Result:
    """Example: graphmill recommend model 42 -k 5"""
    if bool(users) == everyone and (everyone or fold_in is None):
        raise InputError("Name the users to recommend for, or pass --all, but not both.")
    if reading and fold_in is None:
        raise InputError("The options for reading a file apply only with --fold-in.")
    if output is not None:
        check_file(output)
    recommender = Recommender._load(store.open_store(model, KIND))
    if fold_in is not None:
        new = read_ratings(fold_in, threads=threads, **reading)
        recommender = recommender.fold_in(new, keep_others=bool(users) or everyone)
    table = recommender._recommendation_table(users or None, k, include_seen, threads)
    if output is not None:
        write_table(output, table)
        wrote = f"Wrote {len(table):,} recommendations to {printable(output)}."
        return Result({"rows": len(table), "output": output}, [] if str(output) == "-" else [wrote])
    rows = table.to_pylist()
    names = ["item"] if users and len(users) == 1 else ["user", "item"]
    cells = [[printable(row[name]) for name in names] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    lines = [
        "  ".join([*map(str.ljust, line, widths), f"{row['score']:.4f}"])
        for line, row in zip(cells, rows, strict=True)
    ]
    return Result({"recommendations": rows}, lines or ["No unseen item is left to recommend."])
