"""Reads typed columns: Parquet, Arrow, DataFrames and arrays. Text in them follows text's rules."""

import contextlib
import errno
import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from graphmill.base import arrow
from graphmill.base.arrays import Array
from graphmill.base.errors import InputError, printable, quote
from graphmill.io import cells
from graphmill.io.cells import Cells, Fault
from graphmill.io.layout import SAMPLE_ROWS
from graphmill.io.options import ReadStats, RowChunk, SourceInfo
from graphmill.io.shares import RankShare
from graphmill.io.sheet import Task, Wanted, without_faults

_CELLS_PER_BATCH = 1 << 19
_SAMPLE_CELLS = 1 << 16

# (positions, rows) to batches of at most that many rows, as Arrow arrays by position.
Slices = Callable[[list[int], int], Iterator[dict[int, Any]]]


class ColumnSheet:
    def __init__(
        self, name: str, names: list[str] | None, width: int, slices: Slices, facts: SourceInfo
    ) -> None:
        self.name, self.names, self.width, self.facts = name, names, width, facts
        # Each stretch that can be read alone, after how many rows it starts.
        self.groups: list[tuple[int, Slices]] = [(0, slices)]
        self._slices = slices
        rows = min(SAMPLE_ROWS, max(8, _SAMPLE_CELLS // max(1, width)))
        with library_faults(name, facts.format):
            first = next(slices(list(range(width)), rows), {}) if width else {}
            columns = [_shown(column) for column in first.values()]
        self.sample = [list(row) for row in zip(*columns, strict=True)]

    def tasks(self, wanted: dict[str, Wanted], share: RankShare) -> Iterator[tuple[int, Task]]:
        positions = sorted({each.field.position for each in wanted.values()})
        rows = max(64, _CELLS_PER_BATCH // len(positions))
        by_group = share.cuts_files and len(self.groups) >= share.size
        for group, (start, slices) in enumerate(self.groups if by_group else [(0, self._slices)]):
            if by_group and not share.has(group):
                continue
            with library_faults(self.name, self.facts.format):
                for piece, columns in enumerate(slices(positions, rows)):
                    if by_group or share.has(piece):
                        task = functools.partial(self._task, columns, start, wanted)
                        yield (group << 20) + piece, task
                    start += len(columns[positions[0]])

    def _task(
        self, given: dict[int, Any], start: int, wanted: dict[str, Wanted]
    ) -> Callable[[ReadStats], RowChunk]:
        columns, faults, rows = {}, [], len(next(iter(given.values())))
        with library_faults(self.name, self.facts.format):
            for name, each in wanted.items():
                columns[name], fault = _converted(self.name, given[each.field.position], each)
                faults += [fault] if fault else []
        columns, kept, first = without_faults(columns, faults, rows)
        left = rows if kept is None else len(kept)

        def where(row: int) -> str:
            return f"{self.name}, row {1 + start + int(row if kept is None else kept[row])}"

        def finish(tally: ReadStats) -> RowChunk:
            if first:
                place = f"{self.name}, row {1 + start + first[0]}"
                tally.bad_rows(rows - left, place, first[1].text, first[1].remedy)
                bad = np.delete(np.arange(rows), kept)
                tally.gaps.append(tally.rows + np.searchsorted(kept, bad))
            return RowChunk(columns, left, where)

        return finish


@contextlib.contextmanager
def library_faults(name: str, format: str) -> Iterator[None]:
    """Another library's parser may fail on a damaged file in any way."""
    try:
        yield
    except (InputError, ImportError, MemoryError):
        raise
    except Exception as error:
        if getattr(error, "errno", None) == errno.ENOMEM:
            raise MemoryError from error
        raise InputError(
            f"{name} cannot be read as {format}: {printable(error)[:200] or type(error).__name__}. "
            "If it is cut short or damaged, fetch or make it again."
        ) from None


def _plain(column: Any) -> Any:
    import pyarrow as pa

    column = arrow.whole(column)
    column = column.storage if isinstance(column, pa.ExtensionArray) else column
    return column.dictionary_decode() if pa.types.is_dictionary(column.type) else column


def _shown(column: Any) -> list[str]:
    import pyarrow as pa

    column = _plain(column)
    if pa.types.is_timestamp(column.type):  # without its zone, which would need a database
        column = column.cast(pa.timestamp(column.type.unit)).cast(pa.string())
    elif pa.types.is_temporal(column.type) or pa.types.is_nested(column.type):
        column = column if pa.types.is_date(column.type) else pa.nulls(len(column))
    return [written(value) for value in column.to_pylist()]


def written(value: Any) -> str:
    """A Python value as a text file would hold it."""
    if isinstance(value, float | np.floating):
        return "" if math.isnan(value) else str(int(value)) if value.is_integer() else str(value)
    if isinstance(value, bytes):
        return value.decode(errors="backslashreplace")
    return "" if value is None else str(value)


def _converted(name: str, column: Any, wanted: Wanted) -> tuple[Any, Fault | None]:
    import pyarrow as pa

    column, field, label = _plain(column), wanted.field, wanted.label
    kind, labels = column.type, wanted.field.kind in ("id", "text")
    if pa.types.is_nested(kind):
        raise InputError(f"{name}: the {label} holds {kind}, not single values. Explode it first.")
    moment = pa.types.is_timestamp(kind) or pa.types.is_date(kind)
    plain = pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_boolean(kind)
    if moment and field.kind == "time":
        zone = getattr(kind, "tz", None)
        column = column.cast(pa.timestamp("ns", zone)).cast(pa.int64())
    elif not plain or (
        labels and (pa.types.is_boolean(kind) or field.missing or field.kind == "text")
    ):
        return _from_text(column, wanted)
    values = arrow.to_numbers(column)
    absent = (
        arrow.to_numbers(column.is_null()) if column.null_count else np.zeros(len(values), bool)
    )
    odd = np.zeros(len(values), bool)
    if values.dtype.kind == "f":
        absent, odd = absent | np.isnan(values), np.isinf(values) & ~absent
        if labels:  # pandas makes floats of a column with a gap
            exact = 2.0 ** (np.finfo(values.dtype).nmant + 1)
            odd = ((values != np.rint(values)) | (np.abs(values) >= exact)) & ~absent
    bad, fault = odd if field.missing else odd | absent, None
    if bad.any():
        row = int(bad.argmax())
        cause = "is a float that may have been rounded" if labels else "is not finite"
        text = (
            f"the {label} {quote(values[row])} {cause}" if odd[row] else f"the {label} is missing"
        )
        fault = Fault(bad, text, "Keep ids as integers or text" if labels and odd[row] else "")
    if labels or (field.kind == "time" and values.dtype.kind != "f"):
        return _integers(np.where(bad, 0, values) if fault else values, labels), fault
    numbers = values.astype(np.float64)
    numbers[absent] = np.nan
    return cells.narrowed(numbers, field, label, fault, values.__getitem__)


def _integers(values: Array, ids: bool) -> Any:
    low, high = int(values.min(initial=0)), int(values.max(initial=0))
    if high >= 2**63:
        return arrow.as_text(values) if ids else values.astype(np.float64)
    return values.astype(np.int32 if ids and max(-low, high) < 2**31 else np.int64)


def _from_text(column: Any, wanted: Wanted) -> tuple[Any, Fault | None]:
    import pyarrow as pa
    import pyarrow.compute as pc

    if pa.types.is_fixed_size_binary(column.type):
        column = arrow.from_strings([value.hex() if value else "" for value in column.to_pylist()])
    elif pa.types.is_timestamp(column.type) and wanted.field.kind == "text":
        # As a CSV file would have it: without a fraction of zeros.
        column = pc.replace_substring_regex(arrow.as_text(column), r"\.0+$", "")
    elif pa.types.is_floating(column.type):
        column = arrow.from_strings([written(value) for value in column.to_pylist()])
    text = arrow.as_text(column)
    text.validate(full=True)  # a kernel is about to trust its offsets
    if text.null_count:
        text = pc.coalesce(text, arrow.from_strings([""])[0])
    offsets, _ = arrow.to_packed(text)
    if offsets[-1] - offsets[0] >= 2**31:
        raise ValueError(f"the {wanted.label} holds over 2 GB in {len(text):,} rows")
    return cells.convert(Cells.of_text(text), wanted.field, wanted.label, wanted.style)
