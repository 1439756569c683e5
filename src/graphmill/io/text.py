"""Reads a text file's rows, a block to a task."""

import functools
import itertools
import re
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np

from graphmill.base import arrow
from graphmill.base.errors import InputError, option, quote
from graphmill.io import delimited, formats, layout, sources
from graphmill.io.cells import Fault, Wanted, convert, faults_where
from graphmill.io.options import MAX_LINE_BYTES, Field, ReadStats, RowChunk
from graphmill.io.shares import RankShare
from graphmill.io.sheet import Finish, ParsedRows, Task, converted
from graphmill.io.sources import TextBlock


class TextSheet:
    def __init__(
        self,
        name: str,
        blocks: Iterator[bytes],
        hints: layout.Hints,
        unit: str = "line",
        seekable: tuple[Path, int] | None = None,
    ) -> None:
        """`seekable` is the file whose own bytes the blocks are, and where in it they start."""
        self.name, self._blocks, self._hints, self._unit = name, blocks, hints, unit
        self._seekable, self._rows_met, head = seekable, 0, b""
        for raw in blocks:  # enough to reach past the comments and show some rows
            head += sources.cleaned(raw)
            if self._seekable:
                path, offset = self._seekable
                self._seekable = (path, offset + len(raw)) if raw.endswith(b"\n") else None
            start = layout.after_comments(head)
            if len(head) - start >= 1 << 20 or head.count(b"\n", start) >= layout.SAMPLE_ROWS:
                break
            if start > MAX_LINE_BYTES:
                raise layout.no_rows(f"The start of {name}", header=False)
        self.layout = found = formats.detect(name, head, hints)
        self.names, self.width = found.names, found.width
        self.sample, self.facts = found.sample, found.facts
        self.facts.is_text = True
        self._first, self._line = head[found.start :], 1 + head.count(b"\n", 0, found.start)
        has_lines = layout.after_comments(self._first) < len(self._first)
        if found.dialect.every_row and not has_lines:
            lines = self._first.splitlines(keepends=True)
            has_lines = any(delimited.could_be_row(line, 0, found.dialect) for line in lines)
        self.has_rows = (found.width > 0 and has_lines) or self.facts.shape is not None
        self._has_breaks = any("\n" in "".join(row) for row in self.sample)

    def line_blocks(self, share: RankShare) -> Iterator[TextBlock]:
        blocks = itertools.chain([self._first] if self._first else [], self._blocks)
        return sources.numbered(self.name, blocks, self._line, share)

    def tasks(self, wanted: dict[str, Wanted], share: RankShare) -> Iterator[tuple[int, Task]]:
        found = self.layout
        in_sequence = self._has_breaks or found.carry or found.declared_rows is not None
        if share.cuts_files and self._seekable and not in_sequence:
            for piece, data, line in self._seek(share):
                yield piece, functools.partial(self._task, data, line, wanted, True)
            return
        blocks, piece = self._whole_rows(self.line_blocks(RankShare())), 0
        for piece, block in enumerate(found.carry(blocks) if found.carry else blocks):
            # To check a declared count, every process parses all the blocks and keeps its own.
            if share.has(piece) or found.declared_rows is not None:
                line = functools.partial(int, block.line)
                task = functools.partial(self._task, block.data, line, wanted, share.has(piece))
                yield piece, task
        yield piece + 1, lambda: self._check_count

    def _seek(self, share: RankShare) -> Iterator[tuple[int, bytes, Callable[[], int]]]:
        assert self._seekable
        blocks = sources.blocks_by_seeking(*self._seekable, share)
        if self._first and share.has(0):
            blocks = itertools.chain([(0, self._first, functools.partial(int, self._line))], blocks)
        for piece, data, line in blocks:
            if (end := self._open_row(data)) < len(data):
                raise InputError(
                    f"{self.name}, line {line() + sources.count_lines(data[:end])}: a quote stays "
                    "open past the line's end, so processes cannot share the file. Fix that row, "
                    "or save it as Parquet."
                )
            yield piece, data, line

    def _open_row(self, data: bytes) -> int:
        separator = self.layout.dialect.separator
        if separator == " " or b'"' not in data:
            return len(data)
        text = np.frombuffer(data, np.uint8)
        quotes = np.flatnonzero(text == ord('"'))
        if (
            not len(quotes) % 2
            and np.isin(text[quotes[::2] - 1], [*b'\n"', ord(separator[0])]).all()
        ):
            return len(data)
        return delimited.open_row(data, separator)

    def _whole_rows(self, blocks: Iterator[TextBlock]) -> Iterator[TextBlock]:
        """Moves a row that is cut within its quotes to the block where they close."""
        held: list[TextBlock] = []
        separator = self.layout.dialect.separator
        rest_of_cell = re.compile(
            rb'(?:[^"]++|"")*+(" *+(?:%b|\n))?' % re.escape(separator).encode()
        )
        for block in blocks:
            if held and (cell := rest_of_cell.match(block.data)):
                fits = sum(len(each.data) for each in held) + cell.end() <= MAX_LINE_BYTES
                if fits and not cell[1] and cell.end() == len(block.data):
                    held.append(block)
                    continue
                if not (fits and cell[1]):
                    yield from held  # parsed apart, they give the quote's line in little memory
                    held = []
            if held:
                block = replace(held[0], data=b"".join(each.data for each in [*held, block]))
            end = delimited.open_row(block.data, separator) if held else self._open_row(block.data)
            done, rest, held = block.data[:end], block.data[end:], []
            if rest:
                held = [replace(block, data=rest, line=block.line + sources.count_lines(done))]
            yield replace(block, data=done or b"\n")
        yield from held

    def _task(
        self, data: bytes, line: Callable[[], int], wanted: dict[str, Wanted], keep: bool
    ) -> Finish:
        found, fields = self.layout, [each.field for each in wanted.values()]
        fields += [Field(2, "float64")] if found.has_removals else []
        # With a decimal comma, 1.234 is no plain number.
        fields += [
            Field(each.field.position, "text")
            for each in wanted.values()
            if each.decimal == "comma" or each.dated
        ]
        rows = found.parse(found.rewrite(data) if found.rewrite else data, found.dialect, fields)
        faults = self._undeclared_ids(rows, wanted)
        if b'"' in data and found.parse is delimited.parse_table:
            faults += _ids_with_breaks(rows, wanted)
        if found.has_removals:
            signs, _ = convert(rows.columns[2], Wanted(Field(2, "float64", missing=True), ""))
            faults += faults_where(
                signs < 0,
                lambda row: "the weight -1 removes an edge, which graphmill does not do",
                "Apply the removals first; to keep every edge that was ever added, drop those rows",
            )
        remedy, setting = "", self._hints.lists_option
        if (
            rows.unreadable
            and setting
            and not self.names
            and (rows.first_is_long or len(self.sample) < 10)
        ):
            remedy = f"Fix that row, pass {option(setting, True)} if rows are lists"
        elif rows.first_is_long and found.dialect.separator != "\t":
            remedy = "Put quotes around a value that holds the separator"
        prefix, lone_keys = f"{self.name}, {self._unit}", rows.lone_keys
        batch = converted(rows, wanted, lambda at: f"{prefix} {line() + at}", faults, remedy)
        met = len(rows.lines) + len(rows.unreadable)

        def finish(tally: ReadStats) -> RowChunk | None:
            self._rows_met += met
            if keep and lone_keys is not None:
                self.facts.lone_keys.append(lone_keys)
            return batch(tally) if keep else None

        return finish

    def _undeclared_ids(self, rows: ParsedRows, wanted: dict[str, Wanted]) -> list[Fault]:
        """Where the file declares how many there are, ids must be the numbers from 1 to that."""
        faults, sizes = [], self.facts.shape or self.facts.id_counts
        for each in wanted.values():
            if sizes and (axis := each.field.position) < 2 and each.field.kind == "id":
                ids = given = convert(rows.columns[axis], each)[0]
                if not isinstance(ids, np.ndarray):
                    whole = (re.fullmatch("[0-9]{1,18}", text) for text in given.to_pylist())
                    ids = np.array([int(match[0]) if match else 0 for match in whole], np.int64)
                rows.columns[axis] = ids
                if (bad := (ids < 1) | (ids > sizes[axis])).any():
                    name, shown = (self.names or [])[axis], quote(str(given[int(bad.argmax())]))
                    faults.append(
                        Fault(bad, f"the {name} {shown} is not from 1 to {sizes[axis]:,}")
                    )
        return faults

    def _check_count(self, tally: ReadStats) -> None:
        declared = self.layout.declared_rows
        if declared is not None and declared != self._rows_met:
            cause = "is cut short" if self._rows_met < declared else "has a wrong size line"
            raise InputError(
                f"{self.name} {cause}: it declares {declared:,} entries, but holds "
                f"{self._rows_met:,}. Fetch it again, or fix its size line."
            )


def _ids_with_breaks(rows: ParsedRows, wanted: dict[str, Wanted]) -> list[Fault]:
    """An id with a line break is most likely two stray quotes, and the rows between them."""
    faults = []
    for each in (each for each in wanted.values() if each.field.kind == "id"):
        if not isinstance(text := rows.columns[each.field.position], np.ndarray):
            offsets, data = arrow.to_packed(text)
            if len(breaks := np.flatnonzero(data[: offsets[-1]] == ord("\n"))):
                bad = np.isin(np.arange(len(text)), np.searchsorted(offsets, breaks, "right") - 1)
                faults.append(Fault(bad, f"the {each.label} has a line break within its quotes"))
    return faults
