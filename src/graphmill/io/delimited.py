"""Reads a text file's rows, a block to a task.

Blocks are cut at line ends and parsed side by side, on the guess that no cut falls within quotes.
Where one does, the block before reports its unfinished row, and the next is parsed again with it.
"""

import functools
import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from graphmill.base.arrays import Array
from graphmill.base.errors import InputError, option, quote
from graphmill.base.messages import counted
from graphmill.base.threads import ScratchPool
from graphmill.io import layout, sources
from graphmill.io.cells import Cells, Fault, convert
from graphmill.io.headers import is_integer
from graphmill.io.options import MAX_LINE_BYTES, ReadStats, RowChunk
from graphmill.io.rows import Scratch, SplitRows, cell_numbers
from graphmill.io.shares import RankShare, blocks_by_seeking
from graphmill.io.sheet import Task, Wanted, without_faults


@dataclass
class _ParsedBlock:
    """One block's rows. Lines count from the block's start."""

    columns: dict[str, Any]
    line_of_row: Array
    lines: int
    comments: int
    unfinished: bytes
    bad_lines: Array
    # The first bad row's line, fault and remedy.
    fault: tuple[int, str, str] | None


class TextSheet:
    def __init__(
        self,
        name: str,
        blocks: Iterator[bytes],
        hints: layout.Hints,
        scratch: ScratchPool[Scratch],
        unit: str = "line",
        path: Path | None = None,
    ) -> None:
        """`path` is given where the blocks are that file's own bytes."""
        self.name, self._blocks, self._scratch, self._unit = name, blocks, scratch, unit
        self._hints, self._path, self._head_bytes = hints, path, 0
        head, self._western = self._head()
        self.layout = found = layout.detect(name, head, hints)
        self.names, self.width = found.names, found.width
        self.sample, self.facts = found.sample, found.facts
        self.facts.is_text = True
        self._first, self._line = head[found.start :], 1 + head.count(b"\n", 0, found.start)
        self._unfinished, self._rows_met = b"", 0
        self.has_rows = found.declared_rows is not None or (
            found.width > 0 and layout.PREAMBLE.match(self._first).end() < len(self._first)  # type: ignore[union-attr]
        )

    def _head(self) -> tuple[bytes, bool]:
        """Enough of the file to reach past its comments and show some rows."""
        head, western = b"", False
        for raw in self._blocks:
            data, odd = sources.cleaned(raw)
            head, western = head + data, western or odd
            self._head_bytes += len(raw)
            self._path = self._path if raw.endswith(b"\n") else None
            start = layout.PREAMBLE.match(head).end()  # type: ignore[union-attr]
            if head.count(b"\n", start, start + (1 << 20)) >= layout.SAMPLE_ROWS:
                break
            if len(head) - start >= 1 << 20:
                break
            if start > MAX_LINE_BYTES:
                raise layout.no_rows(f"The start of {self.name}", header=False)
        return head or b"\n", western

    def line_blocks(self, share: RankShare) -> Iterator[sources.TextBlock]:
        blocks = itertools.chain([self._first] if self._first else [], self._blocks)
        return sources.numbered(self.name, blocks, self._line, share)

    def tasks(self, wanted: dict[str, Wanted], share: RankShare) -> Iterator[tuple[int, Task]]:
        if share.cuts_files and self._can_be_cut():
            for piece, raw, line in self._blocks_of(share):
                yield piece, functools.partial(self._task_apart, raw, line, wanted)
            return
        group, piece = b"", 0
        for piece, raw in enumerate(
            itertools.chain([self._first] if self._first else [], self._blocks)
        ):
            if self.layout.arrangement == "groups":  # a block needs the last `item:` line before it
                raw = (group or b"\n") + sources.cleaned(raw)[0]
                if (end := raw.rfind(b":\n")) >= 0:
                    group = raw[raw.rfind(b"\n", 0, end) + 1 : end + 2]
            yield piece, functools.partial(self._task, raw, wanted, share.has(piece))
        yield piece + 1, lambda: functools.partial(self._end, wanted, share.has(piece + 1))

    def _can_be_cut(self) -> bool:
        """Else every process parses all the blocks, and keeps its own."""
        breaks = any("\n" in cell for row in self.sample for cell in row)
        return not (breaks or self.layout.arrangement == "groups" or self.layout.declared_rows)

    def _blocks_of(self, share: RankShare) -> Iterator[tuple[int, bytes, Callable[[], int]]]:
        if self._path is None:
            for block in self.line_blocks(share):
                yield block.order - share.order(0), block.data, functools.partial(int, block.line)
            return
        if self._first and share.has(0):
            yield 0, self._first, functools.partial(int, self._line)
        yield from blocks_by_seeking(self._path, self._head_bytes, sources.BLOCK_BYTES, share)

    def _prepared(self, raw: bytes) -> bytes:
        data, western = sources.cleaned(raw)
        self._western |= western
        return self.layout.rewrite(data) if self.layout.rewrite else data

    def _task(
        self, raw: bytes, wanted: dict[str, Wanted], keep: bool
    ) -> Callable[[ReadStats], RowChunk | None]:
        data = self._prepared(raw)
        piece = self._parse(data, wanted, final=self.layout.arrangement == "groups")

        def finish(tally: ReadStats) -> RowChunk | None:
            if not self._unfinished:
                return self._next(piece, keep, tally)
            joined = self._unfinished + data
            return self._next(
                self._parse(joined, wanted, len(joined) > MAX_LINE_BYTES), keep, tally
            )

        return finish

    def _task_apart(
        self, raw: bytes, line: Callable[[], int], wanted: dict[str, Wanted]
    ) -> Callable[[ReadStats], RowChunk]:
        """A block whose neighbours belong to other processes."""
        piece = self._parse(self._prepared(raw), wanted, final=False)
        if piece.unfinished:
            raise InputError(
                f"{self.name}, line {line() + piece.lines}: a quote stays open past the line's "
                "end, so processes cannot share the file. Fix that row, or save it as Parquet."
            )
        return functools.partial(self._batch, piece, line)

    def _end(self, wanted: dict[str, Wanted], keep: bool, tally: ReadStats) -> RowChunk | None:
        batch = None
        if self._unfinished:
            batch = self._next(self._parse(self._unfinished, wanted, final=True), keep, tally)
        declared = self.layout.declared_rows
        if declared is not None and declared != self._rows_met:
            cause = "is cut short" if self._rows_met < declared else "has a wrong size line"
            raise InputError(
                f"{self.name} {cause}: it declares {declared:,} entries, but holds "
                f"{self._rows_met:,}. Fetch it again, or fix its size line."
            )
        return batch

    def _next(self, piece: _ParsedBlock, keep: bool, tally: ReadStats) -> RowChunk | None:
        start = self._line - (self.layout.arrangement == "groups")
        self._line, self._unfinished = start + piece.lines, piece.unfinished
        self._rows_met += len(piece.line_of_row) + len(piece.bad_lines)
        return self._batch(piece, lambda: start, tally) if keep else None

    def _batch(self, piece: _ParsedBlock, start: Callable[[], int], tally: ReadStats) -> RowChunk:
        prefix, lines = f"{self.name}, {self._unit}", piece.line_of_row
        tally.comments += piece.comments
        if self._western and sources.western_remark() not in tally.remarks:
            tally.remarks.append(sources.western_remark())
        if piece.fault:
            line, fault, remedy = piece.fault
            where = "" if tally.skipped else f"{prefix} {start() + line}"
            tally.bad_rows(len(piece.bad_lines), where, fault, remedy)
            tally.gaps.append(tally.rows + np.searchsorted(lines, np.sort(piece.bad_lines)))
        return RowChunk(
            piece.columns, len(lines), lambda row: f"{prefix} {start() + int(lines[row])}"
        )

    def _parse(self, data: bytes, wanted: dict[str, Wanted], final: bool) -> _ParsedBlock:
        with self._scratch.borrow() as scratch:
            rows = SplitRows(data, self.layout.dialect, final, scratch)
            misshapen, lines, cells_at = getattr(self, f"_{self.layout.arrangement}")(rows)
            columns, faults = {}, []
            for name, each in wanted.items():
                cells = cells_at(each.field.position)
                columns[name], fault = convert(cells, each.field, each.label, each.style)
                if self.facts.shape and each.field.position < 2 and each.field.kind == "id":
                    columns[name], fault = self._indices(cells, columns[name], each.field.position)
                faults += [fault] if fault else []
            if b"\0" in data and (zeros := _lines_with_zeros(rows, lines)).any():
                faults.insert(0, Fault(zeros, "it holds zero bytes, so the file may be damaged"))
            columns, kept, first = without_faults(columns, faults, len(lines))
            found, bad_lines, left = [], rows.line[misshapen], lines.copy()
            if len(misshapen):
                found.append(self._shape_fault(rows, int(misshapen[0])))
            if first is not None:
                found.append((int(lines[first[0]]), first[1].text, first[1].remedy))
                bad_lines, left = np.append(bad_lines, np.delete(lines, kept)), lines[kept]
            earliest, rest = min(found, default=None), data[rows.done :]
            return _ParsedBlock(columns, left, rows.lines, rows.comments, rest, bad_lines, earliest)

    # Each arrangement gives the rows of a wrong shape, the others' lines, and a column's cells.

    def _table(self, rows: SplitRows) -> tuple[Array, Array, Callable[[int], Cells]]:
        good = rows.count == self.layout.dialect.width
        whole = slice(None) if good.all() else good
        cells = rows.cells(rows.first[whole])
        return np.flatnonzero(~good), rows.line[whole], lambda at: replace(cells, column=at)

    def _lists(self, rows: SplitRows) -> tuple[Array, Array, Callable[[int], Cells]]:
        good = rows.count > 0
        first, count = rows.first[good], rows.count[good]
        _drop_colons(rows, first)
        values = cell_numbers(first + 1, count - 1)
        filled = rows.spans[values, 1] > rows.spans[values, 0]
        owner = np.repeat(np.arange(len(first)), count - 1)[filled]
        alone = np.bincount(owner, minlength=len(first)) == 0
        if alone.any():  # nodes without edges; the order in which tasks add them does not matter
            keys = rows.cells(first[alone])
            self.facts.lone_keys.append(keys.take(keys.lengths() > 0).text())
        pair = rows.cells(first[owner]), rows.cells(values[filled])
        return np.flatnonzero(~good), rows.line[good][owner], pair.__getitem__

    def _groups(self, rows: SplitRows) -> tuple[Array, Array, Callable[[int], Cells]]:
        heads = np.zeros(len(rows.count), bool)
        heads[rows.count == 1] = _drop_colons(rows, rows.first[rows.count == 1])
        head = np.maximum.accumulate(np.where(heads, np.arange(len(heads)), -1))
        good = ~heads & (head >= 0) & (rows.count == self.layout.dialect.width)
        items, rest = rows.cells(rows.first[head[good]]), rows.cells(rows.first[good])

        def cells_at(at: int) -> Cells:
            return items if at == 1 else replace(rest, column=max(0, at - 1))

        return np.flatnonzero(~good & ~heads), rows.line[good], cells_at

    def _shape_fault(self, rows: SplitRows, row: int) -> tuple[int, str, str]:
        line, count = int(rows.line[row]), int(rows.count[row])
        if not count:
            return line, "a quote opens here and never closes", ""
        shown = rows.cells(rows.first[row] + np.arange(min(count, 20)))
        text = self.layout.dialect.separator.replace("\t", " ").join(
            shown.string(at) for at in range(len(shown.first))
        )
        width, remedy = self.layout.dialect.width, ""
        if count > width and self.layout.dialect.separator != "\t":
            remedy = "Put quotes around a value that holds the separator"
        if self._hints.lists_option and not self.names and (count > width or len(self.sample) < 10):
            remedy = (
                f"Fix that row, pass {option(self._hints.lists_option, True)} if rows are lists"
            )
        return (
            line,
            f"{quote(text)} has {counted(count, 'column')}, but the others have {width}",
            remedy,
        )

    def _indices(self, cells: Cells, column: Any, axis: int) -> tuple[Array, Fault | None]:
        """A matrix's row or column numbers, which must lie within its declared shape."""
        assert self.facts.shape
        size = self.facts.shape[axis]
        if not isinstance(column, np.ndarray):
            written = column.to_pylist()
            column = np.array(
                [int(x) if is_integer(x) and len(x) < 19 else 0 for x in written], np.int64
            )
        if not len(column) or (column.min() >= 1 and column.max() <= size):
            return column, None
        bad = (column < 1) | (column > size)
        index = quote(cells.string(int(bad.argmax())))
        return column, Fault(
            bad, f"the {('row', 'column')[axis]} {index} is not from 1 to {size:,}"
        )


def _drop_colons(rows: SplitRows, cells: Array) -> Array:
    """Shortens those of the cells that end in a colon, and says which they were."""
    start, stop = rows.spans[cells].T
    marked = (stop - start > 1) & (rows.data[stop - 1] == ord(":"))
    rows.spans[cells[marked], 1] -= 1
    return marked


def _lines_with_zeros(rows: SplitRows, lines: Array) -> Array:
    ends = np.flatnonzero(rows.data == ord("\n"))
    return np.isin(lines, np.searchsorted(ends, np.flatnonzero(rows.data == 0)))
