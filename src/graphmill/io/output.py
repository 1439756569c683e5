"""Writes files for other programs: whole or not at all, and with a user's text kept as text."""

import contextlib
import gzip
import os
import secrets
import shutil
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO, Any, cast

from graphmill.base.errors import InputError, printable
from graphmill.base.paths import as_path
from graphmill.io import arrow, store

File = str | os.PathLike[str]

# What a spreadsheet would run as a formula. A signed number is harmless.
_FORMULA = r"^(\s*[=+\-@]|[\t\r])"
_SIGNED_NUMBER = r"^[+-]\d+(\.\d+)?$"
_ROWS_PER_BATCH = 1 << 16
_NOT_WRITTEN = ".xlsx .xls .json .jsonl .npy .npz .feather .arrow .zip .bz2 .xz .zst".split()  # noqa: SIM905


def check_file(path: File) -> None:
    """Refuses a path that `writing` must not go to. Call it before long work, too."""
    target = as_path(path)
    if target.is_dir():
        raise InputError(f"{printable(path)} is a folder. Name a file to write.")
    if store.is_store(target.parent) and (target.name == store.MANIFEST or ".gm-" in target.name):
        raise InputError(f"{printable(path)} is part of a saved model. Name another file.")
    if target.exists() and not target.is_file():
        return
    nearest = next(each for each in target.absolute().parents if each.exists())
    if not nearest.is_dir():
        raise InputError(f"{printable(nearest)} is a file, not a folder. Name another path.")
    if not os.access(nearest, os.W_OK | os.X_OK):
        raise InputError(f"{printable(path)} cannot be written. Name a place you may write to.")


@contextlib.contextmanager
def writing(path: File) -> Iterator[IO[bytes]]:
    """Yields a file that takes the place of `path` if the block ends well.

    "-" is stdout, and a name that ends in .gz is compressed.
    """
    with _replacing(path) as file:
        if Path(path).suffix.lower() != ".gz":
            yield file
            return
        # Digits of trained values are close to random, so higher levels gain little.
        with gzip.GzipFile("", "wb", compresslevel=1, fileobj=file, mtime=0) as packed:
            yield cast(IO[bytes], packed)


@contextlib.contextmanager
def _replacing(path: File) -> Iterator[IO[bytes]]:
    if os.fspath(path) == "-":
        sys.stdout.flush()
        yield sys.stdout.buffer
        sys.stdout.buffer.flush()
        return
    check_file(path)
    target = as_path(path)
    if target.exists() and not target.is_file():  # a pipe or a device must not be replaced
        with target.open("wb") as stream:
            yield stream
        return
    target = target.resolve()
    target.parent.mkdir(parents=True, exist_ok=True)
    draft = _draft_of(target)
    try:
        with draft.open("xb") as file:
            if target.exists():
                draft.chmod(target.stat().st_mode & 0o777)
            yield file
            file.flush()
            os.fsync(file.fileno())
        draft.replace(target)
    except OSError as error:
        if error.errno and error.filename in (None, str(draft)):
            error.filename = os.fspath(path)
        raise
    finally:
        draft.unlink(missing_ok=True)


def check_new_folder(path: File) -> None:
    target = as_path(path)
    if target.exists() and (not target.is_dir() or any(target.iterdir())):
        raise InputError(f"{printable(path)} exists already. Name a new or empty folder.")
    check_file(target / "file")


@contextlib.contextmanager
def writing_folder(path: File) -> Iterator[Path]:
    """Yields a folder that becomes `path`, which must be new or empty, if the block ends well."""
    check_new_folder(path)
    target = as_path(path).resolve()
    # A folder that is there may be a mount or someone's working folder, so it is filled in place.
    in_place = target.exists()
    draft = _draft_of(target / "files" if in_place else target)
    draft.mkdir(parents=True)
    try:
        yield draft
        if in_place:
            for entry in list(draft.iterdir()):
                entry.rename(target / entry.name)
        else:
            draft.rename(target)
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def _draft_of(target: Path) -> Path:
    return target.with_name(f".{target.name[:50]}.{secrets.token_hex(4)}.tmp")


def inert(text: Any) -> Any:
    """Arrow text, with an apostrophe before each value that a spreadsheet would run."""
    import pyarrow.compute as pc

    marked = pc.replace_substring_regex(text, _FORMULA, r"'\1", max_replacements=1)
    return pc.if_else(pc.match_substring_regex(text, _SIGNED_NUMBER), text, marked)


def write_csv(file: IO[bytes], tables: Iterable[Any], delimiter: str = ",") -> None:
    """Writes Arrow tables of one schema under one header, safe to open in a spreadsheet."""
    import pyarrow as pa
    from pyarrow import csv

    for number, table in enumerate(tables):
        columns = []
        for column in table.columns:
            if pa.types.is_dictionary(column.type):
                column = column.cast(column.type.value_type)
            is_text = pa.types.is_string(column.type) or pa.types.is_large_string(column.type)
            columns.append(inert(column) if is_text else column)
        names = inert(arrow.from_strings(table.column_names)).to_pylist()
        options = csv.WriteOptions(include_header=number == 0, delimiter=delimiter)
        csv.write_csv(pa.table(columns, names=names), file, options)


def check_table_file(path: File) -> str:
    """Refuses a path that `write_table` would, and gives the ending that decides the format."""
    check_file(path)
    name = Path(path).name.lower()
    suffix = Path(name.removesuffix(".gz")).suffix
    if suffix in _NOT_WRITTEN or name.endswith(".parquet.gz"):
        raise InputError(
            f"{printable(path)} names a format that graphmill does not write. "
            "End it in .csv, .tsv, .csv.gz or .parquet."
        )
    return suffix


def write_table(path: File, table: Any) -> None:
    """Writes an Arrow table as Parquet, TSV or (by default) CSV, by the path's ending."""
    suffix = check_table_file(path)
    with writing(path) as file:
        if suffix == ".parquet":
            from pyarrow import parquet

            parquet.write_table(table, file)
        else:
            starts = range(0, max(1, len(table)), _ROWS_PER_BATCH)
            batches = (table.slice(start, _ROWS_PER_BATCH) for start in starts)
            write_csv(file, batches, "\t" if suffix == ".tsv" else ",")
