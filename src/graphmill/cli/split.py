from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal

import typer

from graphmill.base.errors import InputError, option, printable
from graphmill.base.messages import counted, log
from graphmill.base.paths import as_path
from graphmill.base.settings import Settings, setting, settings_of
from graphmill.cli.options import From, Given, Output, check_not_input
from graphmill.cli.result import Result
from graphmill.evaluation.holdout import Holdout, split_edges
from graphmill.factorization.read import read_ratings
from graphmill.graph import storage
from graphmill.graph.edge_files import options_to_read, write_edges
from graphmill.graph.marks import refuse_marked_rows
from graphmill.graph.read import can_be_read_twice, read_graph
from graphmill.graph.stream import GraphReadOptions, open_edges
from graphmill.io.options import ReadOptions
from graphmill.io.output import check_file, write_table, writing_folder
from graphmill.store import check_destination, is_store, remove

_PARTS, _FORMATS = ("train", "validation", "test"), ("csv", "tsv", "parquet")
# Marks a folder whose edge files this command wrote.
_MARK = ".graphmill.split"


@dataclass(frozen=True, kw_only=True)
class _SplitKind(Settings):
    ratings: bool = setting(False, "The rows are users' ratings or events, not edges.")
    by: Literal["random", "time", "triple", "last"] = setting(
        "random",
        "What to hold out: random pairs (random), the latest rows (time), random triples of a "
        "typed graph (triple), or each user's latest ratings (last).",
    )
    format: Literal["csv", "tsv", "parquet"] | None = setting(
        None, "Format of the edge files. By default, csv."
    )


def run(
    graph: Annotated[
        str, typer.Argument(help="Edges or ratings: a file, a folder or glob, or a saved graph.")
    ],
    output: Output,
    of_kind: Annotated[Given, From(_SplitKind)],
    settings: Annotated[Given, From(Holdout, without=("by",))],
    reading: Annotated[Given, From(GraphReadOptions)],
) -> Result:
    """Writes FOLDER/train.csv, FOLDER/test.csv and, if asked, FOLDER/validation.csv, each with a
    saved graph beside it: FOLDER/train and so on. With --ratings, it writes FOLDER/train.parquet
    and FOLDER/test.parquet.

    Example: graphmill split edges.csv -o split
    """
    kind = _SplitKind(**of_kind)
    if kind.ratings:
        return _split_ratings(graph, output, kind, settings, reading)
    if kind.by == "last":
        raise InputError(
            f"{option('by', 'last')} is for ratings and events. Add {option('ratings', True)}."
        )
    holdout = Holdout(by=kind.by, **settings)
    names = [name for name in _PARTS if name != "validation" or holdout.validation_share]
    files = {name: output / f"{name}.{kind.format or 'csv'}" for name in names}
    _check_output(output, files, graph)
    if "columns" not in reading and can_be_read_twice(graph):  # the parts would lose the marks
        with open_edges(graph, GraphReadOptions(**reading), holdout.threads) as stream:
            refuse_marked_rows(stream, by_name=True, by_weight=False)
    whole = read_graph(graph, threads=holdout.threads, **reading)
    split = split_edges(whole, **holdout.stored_values(), threads=holdout.threads)
    if whole.edge_types and "by" not in of_kind:
        log.info(
            "All edges between two nodes went the same way, whatever their type. Benchmarks of "
            f"knowledge graphs split with {option('by', 'triple')}."
        )
    _clear(output, files)
    fields, lines, flags = {"nodes": whole.num_nodes}, [], set()
    for (name, file), part in zip(files.items(), split, strict=True):
        part.save(output / name)
        write_edges(file, part)
        fields[f"{name}_edges"] = part.num_edges
        flags.update(options_to_read(part, holdout.threads))
        lines.append(f"Wrote {part.num_edges:,} edges to {printable(file)}.")
    lines += [f"Read these files with {flag}." for flag in sorted(flags)]
    lines.append(
        f"Each part is also a saved graph of all {whole.num_nodes:,} nodes, such as "
        f"{printable(output / 'train')}."
    )
    return Result(fields | {"files": list(files.values()), "read_with": sorted(flags)}, lines)


def _check_output(output: Path, files: dict[str, Path], source: str) -> None:
    """An earlier split is replaced only whole, since parts of two would overlap. An edge file that
    no split wrote is never replaced."""
    for name, file in files.items():
        for path in (output / name, file):
            check_not_input(path, source)
        check_destination(output / name, storage.KIND)
        check_file(file)
    is_marked = as_path(output / _MARK).exists()
    for name in _PARTS:
        saved = [output / name] if is_store(output / name) else []
        tables = [output / f"{name}.{ending}" for ending in _FORMATS] if saved and is_marked else []
        if name in files and not tables and as_path(files[name]).is_file():
            raise InputError(f"{printable(files[name])} exists already. Name another folder.")
        written = (output / name, files[name]) if name in files else ()
        for path in (*saved, *tables):
            if path not in written and as_path(path).exists():
                raise InputError(
                    f"{printable(path)} is left from another split, and would overlap this one. "
                    "Delete it, or name another folder."
                )


def _clear(output: Path, files: dict[str, Path]) -> None:
    """Removes an earlier split, so that a run that stops midway leaves no mix of the two."""
    for name, file in files.items():
        if as_path(file).is_file():
            as_path(file).unlink()
        if is_store(output / name):
            remove(as_path(output / name))
    as_path(output).mkdir(parents=True, exist_ok=True)
    as_path(output / _MARK).touch()


def _split_ratings(
    source: str, output: Path, kind: _SplitKind, settings: Given, reading: Given
) -> Result:
    holdout = Holdout(**settings)
    for name in reading.keys() - settings_of(ReadOptions) | settings.keys() & {"validation_share"}:
        raise InputError(f"{option(name)} is for graphs, not for ratings. Leave it out.")
    if kind.by == "triple" or kind.format:
        unwanted = option("format") if kind.format else option("by", "triple")
        raise InputError(f"{unwanted} is for graphs, not for ratings. Leave it out.")
    with writing_folder(output) as folder:
        whole = read_ratings(source, threads=holdout.threads, **reading)
        train, test = whole.split(holdout.test_share, by=kind.by, seed=holdout.seed)
        write_table(folder / "train.parquet", train.to_arrow())
        write_table(folder / "test.parquet", test.to_arrow())
    lines = [
        f"Wrote {counted(len(part), 'pair')} to {printable(output / f'{name}.parquet')}."
        for name, part in {"train": train, "test": test}.items()
    ]
    return Result({"train_pairs": len(train), "test_pairs": len(test)}, lines)
