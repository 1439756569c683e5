"""Reads the exports that are tables or matrices: Parquet, CSV, npy and the projector's files."""

import contextlib
import re
from collections.abc import Iterator
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np

from graphmill.base import arrow
from graphmill.base.arrays import Array, type_name
from graphmill.base.errors import InputError, printable
from graphmill.io import output, parts, sources
from graphmill.io.vector_files import as_text, row_blocks

CSV_HEADER = re.compile(rb'(?:\xef\xbb\xbf)?"?id"?(,"?v\d+"?)+\r?\n')
# More than the longest line of the widest vectors.
_BLOCK_BYTES = 1 << 22
_ROWS_PER_BATCH = 1 << 13

# Arrow text, and a row of float32 for each.
VectorBlock = tuple[Any, Array]


@contextlib.contextmanager
def _faults_named(name: str) -> Iterator[None]:
    import pyarrow as pa

    try:
        yield
    except InputError:
        raise
    except (pa.ArrowException, OSError, ValueError) as error:
        raise InputError(
            f"{name} cannot be read as vectors ({printable(error)[:150]}). Fix it, or export again."
        ) from None


def _without_gaps(column: Any, name: str) -> Any:
    if column.null_count:
        raise InputError(f"{name} has missing values. Fill them in, or drop those rows.")
    return column


def open_parquet(
    opened: parts.Opened, limit: int | None
) -> tuple[Iterator[VectorBlock], Any, Array | None]:
    """The blocks, and what only Parquet may say of a row: its node type and if it was trained."""
    import pyarrow as pa
    from pyarrow import parquet

    name = opened.name
    with _faults_named(name):
        file = parquet.ParquetFile(opened.seekable())
        if not {"id", "vector"} <= set(names := file.schema_arrow.names):
            raise InputError(
                f'{name} has the columns {parts.listed(names)}. Name a file with "id" and "vector".'
            )

        def column(title: str, kind: Any) -> Any:
            values = file.read([title])[0][:limit].cast(kind)
            return arrow.whole(_without_gaps(values, name))

        types = column("node_type", pa.large_string()) if "node_type" in names else None
        trained = arrow.to_numbers(column("trained", pa.bool_())) if "trained" in names else None
    return _parquet_blocks(file, name), types, trained


def _parquet_blocks(file: Any, name: str) -> Iterator[VectorBlock]:
    import pyarrow as pa
    import pyarrow.compute as pc

    dim = 0
    with _faults_named(name):
        for batch in file.iter_batches(_ROWS_PER_BATCH, columns=["id", "vector"]):
            ids, lists = _without_gaps(batch["id"], name), _without_gaps(batch["vector"], name)
            lengths = arrow.to_numbers(pc.list_value_length(lists))
            dim = dim or int(lengths.max(initial=0))
            if (lengths != dim).any():
                raise InputError(f"{name} holds vectors of several lengths. Keep those of one.")
            values = arrow.to_numbers(_without_gaps(lists.flatten(), name).cast(pa.float32()))
            yield as_text(ids), values.reshape(len(ids), dim)


def _text_table(
    stream: parts.Stream, types: dict[str, Any], encoding: str | None, **how: Any
) -> Any:
    from pyarrow import csv

    blocks = sources.raw_blocks(stream, encoding)
    with _faults_named(stream.name):
        return csv.read_csv(
            parts.Stream(SimpleNamespace(read=lambda size: next(blocks, b"")), stream.name),
            csv.ReadOptions(
                column_names=list(types),
                skip_rows=int("id" in types),
                block_size=_BLOCK_BYTES,
            ),
            csv.ParseOptions(**how),
            csv.ConvertOptions(column_types=types, null_values=[]),
        )


def _floats(dim: int) -> dict[str, Any]:
    import pyarrow as pa

    return {f"v{column}": pa.float32() for column in range(dim)}


def _matrix(columns: list[Any]) -> Array:
    return np.column_stack([arrow.to_numbers(column) for column in columns])


def csv_blocks(stream: parts.Stream, encoding: str | None) -> Iterator[VectorBlock]:
    import pyarrow as pa

    dim = stream.peek(_BLOCK_BYTES).partition(b"\n")[0].count(b",")
    types = {"id": pa.large_string(), **_floats(dim)}
    for batch in _text_table(stream, types, encoding, newlines_in_values=True).to_batches():
        yield output.unescaped(batch["id"]), _matrix(batch.columns[1:])


def projector_blocks(
    path: Path, stream: parts.Stream, encoding: str | None
) -> Iterator[VectorBlock]:
    dim = 1 + stream.peek(_BLOCK_BYTES).partition(b"\n")[0].count(b"\t")
    vectors = _matrix(_text_table(stream, _floats(dim), None, delimiter="\t").columns)
    return _with_ids(vectors, path.with_name("metadata.tsv"), stream.name, encoding)


def npy_blocks(path: Path | None, name: str, encoding: str | None) -> Iterator[VectorBlock]:
    if path is None or not path.is_file() or not path.with_suffix(".ids.txt").is_file():
        beside = "NAME.ids.txt" if path is None else printable(path.with_suffix(".ids.txt").name)
        raise InputError(
            f"{name} holds no ids. Name a file that has {beside} beside it, with an id a line. "
            "In Python, Embedding(ids, vectors) takes any arrays."
        )
    try:
        vectors = np.lib.format.open_memmap(path, mode="r")
    except Exception:  # NumPy parses the header as Python, which can fail in many ways
        raise InputError(f"{name} is cut short, damaged or compressed. Export it again.") from None
    if vectors.ndim != 2 or vectors.dtype.kind not in "fiu" or not vectors.size:
        raise InputError(
            f"{name} holds {type_name(vectors.dtype)} values in the shape {vectors.shape}. "
            "Name a matrix of numbers, with a vector a row."
        )
    return _with_ids(vectors, path.with_suffix(".ids.txt"), name, encoding)


def _with_ids(vectors: Array, path: Path, name: str, encoding: str | None) -> Iterator[VectorBlock]:
    """Pairs the rows with the lines of the file at `path`."""
    text = b"".join(sources.recoded(printable(path), [path.read_bytes()], encoding))
    ids = arrow.from_strings(text.decode().splitlines())
    if len(ids) != len(vectors):
        raise InputError(
            f"{name} holds {len(vectors):,} vectors, but {printable(path)} has {len(ids):,} lines. "
            "Give it an id a line, or export both again."
        )
    for start, stop in row_blocks(*vectors.shape):
        with np.errstate(over="ignore"):
            block = np.asarray(vectors[start:stop], np.float32)
        yield ids[start:stop], block
