"""What every format offers the reader: its first rows, then tasks that convert them all."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from graphmill.base import arrow
from graphmill.io.cells import Fault, Style
from graphmill.io.options import Field, ReadStats, RowChunk, SourceInfo
from graphmill.io.shares import RankShare


@dataclass(frozen=True)
class Wanted:
    field: Field
    # What messages call it.
    label: str
    style: Style


# A task runs on any thread. What it returns then runs on the reader's, in the order of the rows.
Task = Callable[[], Callable[[ReadStats], RowChunk | None]]


class Sheet(Protocol):
    name: str
    names: list[str] | None
    width: int
    sample: list[list[str]]
    facts: SourceInfo

    def tasks(self, wanted: dict[str, Wanted], share: RankShare) -> Iterator[tuple[int, Task]]:
        """The share's tasks, each with the number of its piece of the file."""
        ...


def without_faults(
    columns: dict[str, Any], faults: list[Fault], rows: int
) -> tuple[dict[str, Any], Any, tuple[int, Fault] | None]:
    """The columns less their bad rows; which rows are left (None for all); and the first fault."""
    if not faults:
        return columns, None, None
    good = np.ones(rows, bool)
    for fault in faults:
        good &= ~fault.rows
    first = min(faults, key=lambda fault: int(fault.rows.argmax()))
    kept = {
        name: column[good]
        if isinstance(column, np.ndarray)
        else column.filter(arrow.from_numbers(good))
        for name, column in columns.items()
    }
    return kept, np.flatnonzero(good), (int(first.rows.argmax()), first)
