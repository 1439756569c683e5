"""Opens typed columns: Parquet and Arrow files, DataFrames, and columns in memory."""

import functools
import itertools
import urllib.parse
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from graphmill.base import arrow
from graphmill.base.arrays import as_array
from graphmill.base.errors import InputError
from graphmill.base.threads import spans
from graphmill.io.cells import written
from graphmill.io.columnar import ColumnSheet, library_faults
from graphmill.io.options import SourceInfo
from graphmill.io.parts import Opened

_FOR_ONE_ROW = "For one row, pass df.iloc[[0]] or {name: [value]}."


def of_parquet(opened: Opened) -> ColumnSheet:
    import pyarrow.parquet as pq

    with library_faults(opened.name, "Parquet"):
        file = pq.ParquetFile(opened.seekable(), buffer_size=1 << 20, pre_buffer=False)
        keys = _partition_keys(opened, stored := file.schema_arrow.names)
        sizes = [file.metadata.row_group(at).num_rows for at in range(file.num_row_groups)]
    names = [*stored, *keys]

    def slices(positions: list[int], rows: int, groups: Any = None) -> Iterator[dict[int, Any]]:
        wanted = [names[at] for at in positions if at < len(stored)]
        for batch in file.iter_batches(rows, groups, wanted or stored[:1]):
            batch = _with_keys(batch, keys)
            yield {at: batch.column(names[at]) for at in positions}

    sheet = ColumnSheet(opened.name, _named(names), len(names), slices, SourceInfo("Parquet"))
    starts = enumerate(itertools.accumulate(sizes[:-1], initial=0))
    sheet.groups = [(start, functools.partial(slices, groups=[at])) for at, start in starts]
    return sheet


def of_arrow_file(opened: Opened) -> ColumnSheet:
    import pyarrow as pa

    source, is_stream = opened.seekable(), opened.kind == "arrow stream"
    open_file = pa.ipc.open_stream if is_stream else pa.ipc.open_file
    with library_faults(opened.name, "Arrow"):
        keys = _partition_keys(opened, stored := open_file(source).schema.names)
    names = [*stored, *keys]

    def slices(positions: list[int], rows: int) -> Iterator[dict[int, Any]]:
        source.seek(0)
        file = open_file(source)
        for batch in file if is_stream else map(file.get_batch, range(file.num_record_batches)):
            batch.validate(full=True)
            for start, stop in spans(batch.num_rows, rows):
                piece = _with_keys(batch[start:stop], keys)
                yield {at: piece.column(at) for at in positions}

    return ColumnSheet(opened.name, _named(names), len(names), slices, SourceInfo("Arrow"))


def _partition_keys(opened: Opened, stored: list[str]) -> dict[str, Any]:
    """The columns that only Hive's folders hold, such as rating=5. They stay text: 007 is not 7."""
    named = (urllib.parse.unquote(each.split("=")[0]) for each in opened.folders if "=" in each)
    if not (keys := [key for key in named if key not in stored]):
        return {}
    import pyarrow as pa
    import pyarrow.dataset as ds

    hive = ds.HivePartitioning(pa.schema(dict.fromkeys(keys, pa.string())))
    values = ds.get_partition_keys(hive.parse("/".join(opened.folders) + "/"))
    return {key: functools.partial(pa.repeat, values.get(key) or "") for key in keys}


def _with_keys(batch: Any, keys: dict[str, Any]) -> Any:
    for key, repeated in keys.items():
        batch = batch.append_column(key, repeated(len(batch)))
    return batch


def of_columns(
    name: str, names: Sequence[Any] | None, columns: Sequence[Any], facts: SourceInfo
) -> ColumnSheet:
    """Columns in memory: arrays, lists, Series or Arrow arrays."""
    import pyarrow as pa

    def sliceable(column: Any) -> Any:
        if isinstance(column, pa.Array | pa.ChunkedArray | list | tuple):
            return column
        if hasattr(column, "iloc"):
            return column.to_numpy() if isinstance(column.dtype, np.dtype) else column.array
        if (array := as_array(column, name)).ndim == 0:
            raise InputError(f"{name} has a single value in place of a column. {_FOR_ONE_ROW}")
        if array.ndim != 1:
            raise InputError(f"{name} has a column of shape {array.shape}. Give flat columns.")
        return array

    columns = [sliceable(column) for column in columns]
    if len(lengths := sorted({len(column) for column in columns})) > 1:
        raise InputError(f"{name} has columns of {lengths} rows. Make them equal.")

    def slices(positions: list[int], rows: int) -> Iterator[dict[int, Any]]:
        for start, stop in spans(lengths[0], rows):
            yield {at: _as_arrow(columns[at][start:stop]) for at in positions}

    return ColumnSheet(name, names and _named(names), len(columns), slices, facts)  # type: ignore[arg-type]


def _as_arrow(column: Any) -> Any:
    import pyarrow as pa

    if isinstance(column, pa.Array | pa.ChunkedArray):
        return column
    if isinstance(column, np.ndarray) and column.dtype.kind in "biuf":
        return arrow.from_numbers(column if column.itemsize <= 8 else column.astype(np.float64))
    if isinstance(column, np.ndarray) and column.dtype.kind in "UST":
        return arrow.from_strings([written(value) for value in column.tolist()])
    try:
        values = pa.array(column, from_pandas=True)
        if not pa.types.is_nested(values.type):
            return values
    except (pa.ArrowException, OverflowError, UnicodeError):
        pass
    # Mixed types, integers beyond 64 bits, or tuples.
    absent = ("NAType", "NaTType")
    return arrow.from_strings([written(None if type(x).__name__ in absent else x) for x in column])


def _named(names: Sequence[Any]) -> list[str] | None:
    """pandas numbers the columns that have no names."""
    text = [str(name) for name in names]
    return None if text == [str(at) for at in range(len(text))] else text


def of_object(source: Any) -> ColumnSheet | None:
    """A DataFrame, an Arrow table or anything that gives one, or a mapping of columns."""
    import pyarrow as pa

    if hasattr(source, "iloc") and hasattr(source, "columns"):
        named = any(name is not None and name not in source.columns for name in source.index.names)
        # Rows labelled like the columns make a matrix, which is then told as it is in a file.
        if named or (source.index.equals(source.columns) and _named(source.columns)):
            source = source.reset_index(allow_duplicates=True)
        columns = [source.iloc[:, at] for at in range(source.shape[1])]
        sheet = of_columns("the DataFrame", list(source.columns), columns, SourceInfo("columns"))
        sheet.facts.first_column = 1 if sheet.names else 0
        return sheet
    if hasattr(source, "iloc"):
        raise InputError(
            "This is a Series, but a table is needed. For one column, pass series.to_frame(). "
            + _FOR_ONE_ROW
        )
    if isinstance(source, Mapping):
        if not all(isinstance(name, str) for name in source):  # most likely lists of neighbours
            raise InputError(
                "The keys of a dict must be the names of columns. Give one pair to a row instead, "
                "as in [(key, each) for key in lists for each in lists[key]]."
            )
        return of_columns("the mapping", list(source), list(source.values()), SourceInfo("columns"))
    if hasattr(source, "collect_schema"):  # Polars, eager or lazy
        source = source.lazy().collect().to_arrow()
    if isinstance(source, pa.RecordBatch) or hasattr(source, "__arrow_c_stream__"):
        with library_faults("the table", "columns"):
            table = source if isinstance(source, pa.Table | pa.RecordBatch) else pa.table(source)
        return of_columns("the table", table.schema.names, table.columns, SourceInfo("columns"))
    return None
