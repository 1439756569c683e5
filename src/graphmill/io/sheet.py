"""What every format offers the reader: its first rows, then tasks that convert them all."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np

from graphmill.base import arrow
from graphmill.base.arrays import Array
from graphmill.io.cells import Fault, Wanted, convert
from graphmill.io.options import ReadStats, RowChunk, SourceInfo
from graphmill.io.shares import RankShare

# A task runs on any thread. What it returns then runs on the reader's, in the order of the rows.
Finish = Callable[[ReadStats], RowChunk | None]
Task = Callable[[], Finish]


class Sheet(Protocol):
    name: str
    names: list[str] | None
    width: int
    sample: list[list[str]]
    facts: SourceInfo
    has_rows: bool

    def tasks(self, wanted: dict[str, Wanted], share: RankShare) -> Iterator[tuple[int, Task]]:
        """The share's tasks, each with the number of its piece of the file."""
        ...


@dataclass
class ParsedRows:
    """Columns by position, not yet converted, and each row's line from the first of its block."""

    columns: dict[int, Any]
    lines: Array
    # The lines that gave no row, and what is wrong with each.
    unreadable: dict[int, str] = field(default_factory=dict)
    # Whether the first of those has too many cells.
    first_is_long: bool = False
    comments: int = 0
    # The lines that start as a comment does, but gave a row.
    like_comments: list[int] = field(default_factory=list)
    # Arrow text of the keys of lists that hold nothing else.
    lone_keys: Any = None


def converted(
    rows: ParsedRows,
    wanted: dict[str, Wanted],
    where: Callable[[int], str],
    faults: Sequence[Fault] = (),
    remedy: str = "",
) -> Finish:
    """Converts the rows and drops the bad ones. `remedy` is for a line that gave no row."""
    columns, faults, lines = {}, list(faults), rows.lines
    for name, each in wanted.items():
        columns[name], more = convert(rows.columns[each.field.position], each)
        faults += more
    firsts = [(int(lines[each.rows.argmax()]), each.text, each.remedy) for each in faults]
    firsts += [(line, text, remedy) for line, text in rows.unreadable.items()]
    bad_lines, comments = np.array(list(rows.unreadable), np.int64), rows.comments
    like_comments = rows.like_comments
    if faults:
        good = ~np.logical_or.reduce([each.rows for each in faults])
        bad_lines, lines = np.sort(np.append(bad_lines, lines[~good])), lines[good]
        for name, column in columns.items():
            is_text = not isinstance(column, np.ndarray)
            columns[name] = column.filter(arrow.from_numbers(good)) if is_text else column[good]

    def finish(tally: ReadStats) -> RowChunk:
        tally.comments += comments
        if firsts:
            line, text, advice = min(firsts, key=lambda first: first[0])
            tally.bad_rows(len(bad_lines), "" if tally.skipped else where(line), text, advice)
            tally.gaps.append(tally.rows + np.searchsorted(lines, bad_lines))
        chunk = RowChunk(columns, len(lines), lambda row: where(int(lines[row])))
        if like_comments:
            chunk.like_comments = np.flatnonzero(np.isin(lines, like_comments)).tolist()
        return chunk

    return finish
