"""The one reader: any source to columns by role, whole or in batches.

An id column comes as int32 or int64 while its ids are integers as written, and as Arrow text
otherwise. Those integers turn back into the same text, so `IdMap` can decide the type once, later.
"""

import contextlib
import functools
import itertools
import re
from collections.abc import Generator, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from graphmill.base import arrow
from graphmill.base.arrays import check_fits
from graphmill.base.errors import InputError, option, printable, quote
from graphmill.base.messages import counted, log, warn
from graphmill.base.threads import ordered_map
from graphmill.io import dates, headers, layout, matrices, networks, parts, roles, sources, tables
from graphmill.io.cells import WHOLE_FLOAT, Wanted, decimal_mark
from graphmill.io.folders import Picker
from graphmill.io.gathering import ColumnBuilder
from graphmill.io.options import Field, ReadOptions, ReadStats, Role, RowChunk
from graphmill.io.shares import RankShare
from graphmill.io.sheet import Sheet, Task
from graphmill.io.text import TextSheet


class Source:
    """An opened source. Its first rows are known, and the rest can be read once."""

    def __init__(
        self,
        name: str,
        sheets: Iterator[tuple[Sheet, RankShare]],
        reading: ReadOptions,
        threads: int | None,
    ) -> None:
        self._reading, self._threads = reading, threads
        self.tally = ReadStats(reading.skip_bad_rows)
        self._first, self._share = next(sheets)
        if not (self._first.has_rows or self._first.facts.shape or self._first.facts.nodes):
            header = self._first.facts.is_text and bool(self._first.names)
            if (found := next((each for each in sheets if each[0].has_rows), None)) is None:
                raise layout.no_rows(name, header)
            self._first, self._share = found
        self._later, self._parts, self._source = sheets, 1, name
        self.name, self.names, self.width = self._first.name, self._first.names, self._first.width
        self.sample, self.facts = self._first.sample, self._first.facts
        self._fields: dict[str, Field] = {}
        self._met_odd_id = False

    @functools.cached_property
    def kinds(self) -> list[str]:
        """What most of each column's first values are: see `headers.kind_of`."""
        columns = zip(*self.sample, strict=True) if self.sample else [()] * self.width
        return [headers.kind_of(column) for column in columns]

    def position(self, column: Any) -> int:
        return roles.position(self, column)

    def choose(
        self, wanted: Sequence[Role], found: dict[str, int] | None = None
    ) -> dict[str, Field]:
        """A field for each role that has a column. `found` are those the caller has worked out."""
        if self.facts.shape_of_rows == "features":
            raise InputError(
                f"{self.name} holds labels and features ({self.facts.format}), but these are "
                f"needed: {', '.join(role.name for role in wanted if role.required)}. "
                "Name another file."
            )
        if self._reading.columns is None:
            if self.facts.question:
                raise InputError(self.facts.question)
            found = roles.detect(self, wanted, found or {})
        else:
            found = roles.as_given(self, wanted, self._reading.columns)
        return {
            role.name: Field(found[role.name], role.kind) for role in wanted if role.name in found
        }

    def batches(self, fields: dict[str, Field], mirror: bool = True) -> Iterator[RowChunk]:
        """Converts on threads and yields in order, in bounded memory. No batch is empty.

        With `mirror`, the triangle that a symmetric matrix leaves out is added.
        """
        if not fields or not all(0 <= field.position < self.width for field in fields.values()):
            raise ValueError(f"The fields must be some of the {self.width} columns.")
        if self._fields:
            raise RuntimeError("A table can be read once. Open it again.")
        self._fields = fields
        with contextlib.closing(ordered_map(_run, self._tasks(fields), self._threads)) as finishers:
            for order, finish in finishers:
                if batch := finish(self.tally):
                    batch.order = 2 * order
                    self.tally.rows += len(batch)
                    self._watch_ids(batch)
                    yield batch
                    if mirror and self.facts.symmetric and (other := _mirrored(batch, fields)):
                        other.order = 2 * order + 1
                        yield other
        if self._share.size > 1:  # the rows may all be in other shares
            return
        if not self.tally.rows and self.tally.skipped:
            raise InputError(f"No row of {self._source} can be read. {self.tally.first_skipped}.")
        if not (self.tally.rows or self.facts.shape or self.facts.nodes or self.facts.lone_keys):
            raise layout.no_rows(self._source, header=False)

    def _watch_ids(self, batch: RowChunk) -> None:
        """One odd id among integers makes them all text, and may be a footer or a slip."""
        ids = {name: each for name, each in self._fields.items() if each.kind == "id"}
        kinds = [self.kinds[each.position] for each in ids.values()][:2]
        if not {*kinds} <= {"integer", "number", "time"}:
            return
        for name in list(ids)[:2]:
            if not self._met_odd_id and not isinstance(batch[name], np.ndarray):
                import pyarrow.compute as pc

                plain = arrow.to_numbers(
                    pc.match_substring_regex(batch[name], "^(0|-?[1-9][0-9]*)$")
                )
                if not plain[row := int(plain.argmin())]:
                    odd, self._met_odd_id = batch[name][row].as_py(), True
                    notes = self.facts.remarks if odd.isdigit() else self.facts.doubts
                    notes.append(
                        f"ids are kept as text, because of {quote(odd)} ({batch.where(row)})"
                    )

    def read(self, fields: dict[str, Field]) -> "WholeColumns":
        return gather(self, fields, self.batches(fields))

    def line_blocks(self) -> Iterator[sources.TextBlock]:
        """The rows as lines, for a format that is not a table."""
        for sheet, share in itertools.chain([(self._first, self._share)], self._later):
            if not isinstance(sheet, TextSheet):
                raise InputError(f"{sheet.name} is not text, like {self.name}. Read them apart.")
            self._parts += sheet is not self._first
            yield from sheet.line_blocks(share)

    def _tasks(self, fields: dict[str, Field]) -> Iterator[tuple[int, Task]]:
        first = {name: self._wanted(name, each) for name, each in fields.items()}
        for sheet, share in itertools.chain([(self._first, self._share)], self._later):
            wanted = dict(first)
            if sheet is not self._first:
                self._parts += 1
                self.facts.doubts += [f"{sheet.name}: {each}" for each in sheet.facts.remarks]
                if not sheet.has_rows:
                    continue
                places, sheet.facts.lone_keys = self._places_in(sheet), self.facts.lone_keys
                for name, each in first.items():
                    moved = replace(each.field, position=places[each.field.position])
                    wanted[name] = replace(each, field=moved)
            if not share.is_empty:
                yield from (
                    (share.order(piece), task) for piece, task in sheet.tasks(wanted, share)
                )

    def called(self, at: int) -> str:
        """A column's quoted name, or else its number."""
        named = self.names and self.names[at]
        return quote(named, 30) if named else str(at + self.facts.first_column)

    def _wanted(self, name: str, field: Field) -> Wanted:
        # A caller may only number its fields.
        is_role = re.fullmatch("[a-z ]+", name)
        label = name if is_role else f"value in column {self.called(field.position)}"
        values = [row[field.position] for row in self.sample]
        if field.kind == "id" and (like := next(filter(re.compile(WHOLE_FLOAT).match, values), "")):
            self.facts.remarks.append(f"the {label} {quote(like)} is read as {like[:-2]}")
        if field.kind in ("id", "text", "any"):
            return Wanted(field, label)
        if field.kind == "time" and self.kinds[field.position] == "date":
            said = self._reading.dates
            day_first = said == "day-first" if said else dates.day_first(values)
            return Wanted(field, label, dated=True, day_first=day_first)
        return Wanted(field, label, self._reading.decimal or decimal_mark(values))

    def _places_in(self, sheet: Sheet) -> list[int]:
        """Where a later part keeps each of the first part's columns."""
        ours, theirs = ([headers.key(name) for name in each.names or ()] for each in (self, sheet))
        said = [(each.shape, each.id_counts, each.symmetric) for each in (self.facts, sheet.facts)]
        directions = {self.facts.directed, sheet.facts.directed} - {None}
        if said[0] == said[1] and len(directions) < 2:
            if sheet.width == self.width and (ours == theirs or not theirs):
                return list(range(self.width))
            needed = [ours[field.position] for field in self._fields.values()] if ours else [None]
            if all(theirs.count(name) == 1 for name in needed):  # type: ignore[arg-type]
                return [theirs.index(name) if name in theirs else -1 for name in ours]
        described = [
            f"{each.name} ({each.facts.format}) has {roles.shown(each)}"  # type: ignore[arg-type]
            for each in (self, sheet)
        ]
        raise InputError(
            f"{described[0]}, but {described[1]}. They are not parts of one table. "
            "Name one file, or the parts with a pattern such as part-*."
        )

    def say(self, summary: str, remarks: Sequence[str] = ()) -> None:
        """Says in one line what was understood. `summary` is the caller's counts."""
        tally, used = self.tally, {field.position: name for name, field in self._fields.items()}

        def role(at: int) -> str:
            same = used[at] in (self.called(at), self.names and self.names[at])
            if same or not used[at][-1].isdigit():
                return used[at] if same else f"{used[at]}={self.called(at)}"
            return self.called(at)  # the caller has only numbered its fields

        facts = [self.facts.format + (f", {self._parts:,} parts" if self._parts > 1 else "")]
        if self.facts.is_text and self.facts.shape_of_rows == "table":
            facts[0] += ", no header" if self.names is None else ""
        if len(used) > 8:
            facts.append(counted(len(used), "column"))
        elif used:
            facts.append("columns " + ", ".join(map(role, used)))
        # A named column may be empty at first, and fill later.
        names = self.names or [""] * self.width
        others = [at for at in range(self.width) if at not in used]
        unused = [at for at in others if names[at] or self.kinds[at] != "empty"]
        if used and unused and not self.facts.pattern:
            more = f" and {len(unused) - 4:,} more" if len(unused) > 4 else ""
            facts.append(f"not used: {', '.join(map(self.called, unused[:4]))}{more}")
        notes = [*self.facts.doubts, *self.facts.remarks, *tally.remarks, *remarks]
        if tally.comments:
            notes.append(f"{counted(tally.comments, 'comment')} among the rows")
        if tally.skipped:
            notes.append(
                f"{counted(tally.skipped, 'bad row')} skipped (first: {tally.first_skipped})"
            )
        name = self._source if self._parts > 1 else self.name
        line = f"Read {name} ({'; '.join(facts)}): {'; '.join([summary, *notes])}."
        # Rows left out, and doubts, matter even to those who ask for no notes.
        (warn if tally.skipped or self.facts.doubts else log.info)(printable(line))


def _run(task: tuple[int, Task]) -> tuple[int, Any]:
    return task[0], task[1]()


def _mirrored(batch: RowChunk, fields: dict[str, Field]) -> RowChunk | None:
    ends = {field.position: name for name, field in fields.items() if field.position < 2}
    if len(ends) < 2 or not all(isinstance(column, np.ndarray) for column in batch.values()):
        return None
    rows = np.flatnonzero(batch[ends[0]] != batch[ends[1]])
    swap = {ends[0]: ends[1], ends[1]: ends[0]}
    columns = {name: batch[swap.get(name, name)][rows] for name in batch}
    return RowChunk(columns, len(rows), lambda row: batch.where(rows[row]))


@contextlib.contextmanager
def open_source(
    source: Any,
    reading: ReadOptions | None = None,
    roles: Sequence[Role] = (),
    threads: int | None = None,
    lists: bool | None = False,
    *,
    lists_option: str | None = None,
    prefer: Sequence[str] | None = None,
    part: tuple[int, int] | None = None,
    features: bool = False,
    every_row: bool = False,
) -> Iterator[Source]:
    """`roles` help to tell a header. With `lists`, rows of `key value value ...` are read as two
    columns; None detects them. `prefer` are the usual names of the file, array or sheet to read.
    With `part`, a process's (rank, size), batches hold only its share, which may be empty.
    With `features`, text that could be lines of features is read so. With `every_row`, any line of
    the table's width is a row, even if it is all empty cells or starts as a comment does."""
    share = RankShare.of(part, source)
    reading = reading or ReadOptions()
    hints = layout.Hints(
        reading, roles, lists, lists_option, features=features, every_row=every_row
    )
    if not parts.names_files(source):
        sheet = tables.of_object(source) or matrices.of_object(source, roles)
        if sheet is None:
            raise InputError(
                f"A {printable(type(source).__name__)} cannot be read. Give a path, a DataFrame, "
                "an Arrow table, arrays, a SciPy matrix, a NetworkX graph, or a list or iterator "
                "of rows."
            )
        yield Source(sheet.name, iter([(sheet, share)]), reading, threads)
        return
    values = [role.name for role in roles if role.kind.startswith("float")]
    picker = Picker([name + s for name in values for s in ("s", "")] if prefer is None else prefer)
    with contextlib.closing(_sheets(source, hints, picker, share)) as sheets:
        table = Source(parts.name_of(source), sheets, reading, threads)
        picker.add_to(table.facts)
        yield table


def _sheets(
    source: Any, hints: layout.Hints, picker: Picker, dealt: RankShare
) -> Generator[tuple[Sheet, RankShare], None, None]:
    """Every process opens the first file with rows, so that all understand the same."""
    understood = False
    with contextlib.closing(parts.open_all(source, picker.choose)) as files:
        for file, opened in enumerate(files):
            if (share := dealt.of_file(file, opened.files)).is_empty and understood:
                continue
            sheet = _sheet(opened, hints, picker.prefer)
            keys = (each.partition("=")[0] for each in opened.folders if "=" in each)
            lost = [key for key in keys if key not in (sheet.names or ())]
            if lost and sheet.facts.is_text:
                sheet.facts.doubts.append(f"not read from the folders' names: {parts.listed(lost)}")
            if not understood and (understood := sheet.has_rows) and isinstance(sheet, TextSheet):
                hints = replace(hints, like=sheet.layout)
            yield sheet, share


def _sheet(opened: parts.Opened, hints: layout.Hints, prefer: Sequence[str]) -> Sheet:
    if opened.kind == "text" and (graph := networks.of_file(opened, hints.reading.encoding)):
        return graph
    if opened.kind == "text":
        blocks = sources.raw_blocks(opened.stream, hints.reading.encoding)
        seekable = sources.seekable_text(opened.stream, hints.reading.encoding)
        return TextSheet(opened.name, blocks, hints, seekable=seekable)
    if opened.kind == "xlsx":
        from graphmill.io.workbooks import sheet_blocks

        hints = replace(hints, reading=replace(hints.reading, separator=","))
        sheet = TextSheet(*sheet_blocks(opened, prefer), hints, unit="row")
        sheet.facts.format = "workbook"
        return sheet
    if opened.kind == "parquet":
        return tables.of_parquet(opened)
    if opened.kind == "npy":
        return matrices.of_npy(opened, hints.roles)
    if opened.kind in ("npz", "mat"):
        of_kind = matrices.of_npz if opened.kind == "npz" else matrices.of_mat
        return of_kind(opened, hints.roles, prefer)
    return tables.of_arrow_file(opened)


class WholeColumns(dict[str, Any]):
    """Whole columns by role, which the caller now owns. `len` is the number of rows."""

    def __init__(self, table: Source, columns: dict[str, Any], runs: list[tuple[int, int]]) -> None:
        super().__init__(columns)
        # Each batch's order and rows, from which processes can number the rows of all their parts.
        self.table, self.runs = table, runs
        self._rows = sum(rows for _, rows in runs)

    def __len__(self) -> int:
        return self._rows


def gather(table: Source, fields: dict[str, Field], batches: Iterator[RowChunk]) -> WholeColumns:
    columns = {name: ColumnBuilder(field.kind) for name, field in fields.items()}
    runs, checked = [], 0
    for batch in batches:
        runs.append((batch.order, len(batch)))
        for name, column in columns.items():
            column.add(batch[name])
        if (size := sum(column.bytes for column in columns.values())) > checked + (1 << 28):
            remedy = f"For a graph, run graphmill convert with {option('memory')}."
            check_fits(
                checked := size, f"The first {table.tally.rows:,} rows of {table.name}", remedy
            )
    return WholeColumns(table, {name: column.finish() for name, column in columns.items()}, runs)


def read(
    source: Any,
    roles: Sequence[Role],
    reading: ReadOptions | None = None,
    threads: int | None = None,
    lists: bool | None = False,
    part: tuple[int, int] | None = None,
) -> WholeColumns:
    with open_source(source, reading, roles, threads, lists, part=part) as table:
        return table.read(table.choose(roles))
