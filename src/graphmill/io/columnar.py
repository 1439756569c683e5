"""Reads typed columns: Parquet, Arrow, DataFrames and arrays. Text in them follows text's rules."""

import contextlib
import errno
import functools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from graphmill.base.arrow import BLANKS
from graphmill.base.errors import InputError, printable
from graphmill.io.cells import Wanted, plain, written
from graphmill.io.layout import SAMPLE_ROWS
from graphmill.io.options import SourceInfo
from graphmill.io.shares import RankShare
from graphmill.io.sheet import Finish, ParsedRows, Task, converted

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
        self.has_rows = bool(self.sample)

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

    def _task(self, given: dict[int, Any], start: int, wanted: dict[str, Wanted]) -> Finish:
        rows = np.arange(len(next(iter(given.values()))))
        with library_faults(self.name, self.facts.format):
            for column in given.values():
                column.validate(full=True)  # kernels will trust its offsets
            return converted(
                ParsedRows(given, rows), wanted, lambda row: f"{self.name}, row {1 + start + row}"
            )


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


def _shown(column: Any) -> list[str]:
    import pyarrow as pa

    column = plain(column)
    if pa.types.is_timestamp(column.type):  # without its zone, which would need a database
        column = column.cast(pa.timestamp(column.type.unit)).cast(pa.string())
    elif pa.types.is_temporal(column.type) or pa.types.is_nested(column.type):
        column = column if pa.types.is_date(column.type) else pa.nulls(len(column))
    return [written(value).strip(BLANKS) for value in column.to_pylist()]
