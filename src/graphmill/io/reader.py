"""The one reader: any source to columns by role, whole or in batches.

An id column comes as int32 or int64 while its ids are integers as written, and as Arrow text
otherwise. Those integers turn back into the same text, so `IdMap` can decide the type once, later.
"""

import contextlib
import functools
import itertools
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from graphmill.base.arrays import Array, check_fits
from graphmill.base.errors import InputError, option, printable, quote
from graphmill.base.messages import log
from graphmill.base.threads import ScratchPool, ordered_map
from graphmill.io import arrow, columnar, dates, headers, layout, matrices, parts, roles, sources
from graphmill.io.cells import Style, decimal_mark
from graphmill.io.delimited import TextSheet
from graphmill.io.folders import Picker
from graphmill.io.reading import Batch, Field, Reading, Role, Tally, counted
from graphmill.io.rows import Scratch
from graphmill.io.sheet import Sheet, Task, Wanted


class Table:
    """An opened source. Its first rows are known, and the rest can be read once."""

    def __init__(
        self, name: str, sheets: Iterator[Sheet], reading: Reading, threads: int | None
    ) -> None:
        self._reading, self._threads = reading, threads
        self.tally = Tally(reading.skip_bad_rows)
        first = empty = next(sheets, None)
        while first is not None and not _has_rows(first):
            first = next(sheets, None)
        if first is None and not (empty and (empty.facts.shape or empty.facts.nodes)):
            raise layout.no_rows(name, header=isinstance(empty, TextSheet) and bool(empty.names))
        self._first: Sheet = first or empty  # type: ignore[assignment]
        self._later, self._parts, self._source = sheets, 1, name
        self.name, self.names, self.width = self._first.name, self._first.names, self._first.width
        self.sample, self.facts = self._first.sample, self._first.facts
        self._fields: dict[str, Field] = {}
        self._odd_id = ""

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
        if self.facts.format == "libSVM":
            raise InputError(
                f"{self.name} is in libSVM's format, of labels and features, but these are needed: "
                f"{', '.join(role.name for role in wanted if role.required)}. Name another file."
            )
        if self._reading.columns is None:
            found = roles.detect(self, wanted, found or {})
        else:
            found = roles.as_given(self, wanted, self._reading.columns)
        return {
            role.name: Field(found[role.name], role.kind) for role in wanted if role.name in found
        }

    def batches(self, fields: dict[str, Field], mirror: bool = True) -> Iterator[Batch]:
        """Converts on threads and yields in order, in bounded memory. No batch is empty.

        With `mirror`, the triangle that a symmetric matrix leaves out is added.
        """
        if not fields or not all(0 <= field.position < self.width for field in fields.values()):
            raise ValueError(f"The fields must be some of the {self.width} columns.")
        self._fields = fields
        with contextlib.closing(ordered_map(_run, self._tasks(fields), self._threads)) as finishers:
            for finish in finishers:
                if batch := finish(self.tally):
                    self.tally.rows += len(batch)
                    self._watch_ids(batch)
                    yield batch
                    if mirror and self.facts.symmetric and (other := _mirrored(batch, fields)):
                        yield other
        if not self.tally.rows and self.tally.skipped:
            raise InputError(f"No row of {self._source} can be read. {self.tally.first_skipped}.")
        if not (self.tally.rows or self.facts.shape or self.facts.nodes or self.facts.lone_keys):
            raise layout.no_rows(self._source, header=False)

    def _watch_ids(self, batch: Batch) -> None:
        """One odd id among integers makes them all text, and may be a footer or a slip."""
        for name, field in self._fields.items():
            numeric = field.kind == "id" and self.kinds[field.position] not in ("text", "date")
            if numeric and not self._odd_id and not isinstance(batch[name], np.ndarray):
                import pyarrow.compute as pc

                plain = arrow.to_numbers(
                    pc.match_substring_regex(batch[name], "^(0|-?[1-9][0-9]*)$")
                )
                if not plain[row := int(plain.argmin())]:
                    odd = quote(batch[name][row].as_py())
                    self._odd_id = f"ids are kept as text, because of {odd} ({batch.where(row)})"

    def read(self, fields: dict[str, Field]) -> "Rows":
        return gather(self, fields, self.batches(fields))

    def line_blocks(self) -> Iterator[sources.Block]:
        """The rows as lines, for a format that is not a table."""
        for sheet in itertools.chain([self._first], self._later):
            if not isinstance(sheet, TextSheet):
                raise InputError(f"{sheet.name} is not text, like {self.name}. Read them apart.")
            self._parts += sheet is not self._first
            yield from sheet.line_blocks()

    def _tasks(self, fields: dict[str, Field]) -> Iterator[Task]:
        wanted = {
            name: Wanted(each, self._label(name, each), self._style(each))
            for name, each in fields.items()
        }
        yield from self._first.tasks(wanted)
        for sheet in self._later:
            self._parts += 1
            if _has_rows(sheet):
                places = self._places_in(sheet)
                sheet.facts.lone_keys = self.facts.lone_keys
                yield from sheet.tasks(
                    {
                        name: replace(
                            each, field=replace(each.field, position=places[each.field.position])
                        )
                        for name, each in wanted.items()
                    }
                )

    def _label(self, name: str, field: Field) -> str:
        """A role's name; or, for a caller that only numbers its fields, the column's."""
        if re.fullmatch("[a-z ]+", name):
            return name
        return f"column {quote(self.names[field.position]) if self.names else field.position + 1}:"

    def _style(self, field: Field) -> Style:
        if field.kind in ("id", "text"):
            return Style()
        values = [row[field.position] for row in self.sample]
        if field.kind == "time" and self.kinds[field.position] == "date":
            return Style(dated=True, day_first=dates.day_first(values))
        return Style(self._reading.decimal or decimal_mark(values))

    def _places_in(self, sheet: Sheet) -> list[int]:
        """Where a later part keeps each of the first part's columns."""
        ours, theirs = ([headers.key(name) for name in each.names or ()] for each in (self, sheet))
        said = [(each.shape, each.symmetric) for each in (self.facts, sheet.facts)]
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

        def called(at: int) -> str:
            return quote(self.names[at], 30) if self.names and self.names[at] else str(at + 1)

        facts = [self.facts.format + (f", {self._parts:,} parts" if self._parts > 1 else "")]
        if isinstance(self._first, TextSheet) and self._first.layout.arrangement == "table":
            facts[0] += ", no header" if self.names is None else ""
        if len(used) > 8:
            facts.append(counted(len(used), "column"))
        elif used:
            facts.append(
                "columns " + ", ".join(f"{name}={called(at)}" for at, name in used.items())
            )
        unused = [at for at in range(self.width) if at not in used and self.kinds[at] != "empty"]
        if used and unused and not self.facts.pattern:
            more = f" and {len(unused) - 4:,} more" if len(unused) > 4 else ""
            facts.append(f"not used: {', '.join(map(called, unused[:4]))}{more}")
        notes = [*self.facts.remarks, *dict.fromkeys(tally.remarks), *remarks]
        notes += [self._odd_id] if self._odd_id else []
        if tally.comments:
            notes.append(f"{counted(tally.comments, 'comment')} among the rows")
        if tally.skipped:
            notes.append(
                f"{counted(tally.skipped, 'bad row')} skipped (first: {tally.first_skipped})"
            )
        name = self._source if self._parts > 1 else self.name
        line = f"Read {name} ({'; '.join(facts)}): {'; '.join([summary, *notes])}."
        # Rows left out matter even to a caller who has not asked for notes.
        (log.warning if tally.skipped else log.info)(printable(line))


def _run(task: Task) -> Any:
    return task()


def _has_rows(sheet: Sheet) -> bool:
    return sheet.has_rows if isinstance(sheet, TextSheet) else bool(sheet.sample)


def _mirrored(batch: Batch, fields: dict[str, Field]) -> Batch | None:
    ends = {field.position: name for name, field in fields.items() if field.position < 2}
    if len(ends) < 2 or not all(isinstance(column, np.ndarray) for column in batch.values()):
        return None
    rows = np.flatnonzero(batch[ends[0]] != batch[ends[1]])
    swap = {ends[0]: ends[1], ends[1]: ends[0]}
    columns = {name: batch[swap.get(name, name)][rows] for name in batch}
    return Batch(columns, len(rows), lambda row: batch.where(rows[row]))


class Rows(dict[str, Any]):
    """Whole columns by role, which the caller now owns. `len` is the number of rows."""

    def __init__(self, table: Table, columns: dict[str, Any], rows: int) -> None:
        super().__init__(columns)
        self.table, self._rows = table, rows

    def __len__(self) -> int:
        return self._rows


class _Column:
    """Grows in place, so that a column is never in memory twice."""

    def __init__(self, kind: str) -> None:
        start = {"id": np.int32, "text": np.int32, "time": np.int64}.get(kind, kind)
        self._numbers: Array = np.empty(0, start)
        self._text: list[Any] | None = [] if kind == "text" else None
        self._rows = self.bytes = 0

    def add(self, values: Any) -> None:
        self.bytes += values.nbytes
        if self._text is None and not isinstance(values, np.ndarray):
            self._text = [arrow.as_text(self.finish())]
            self._numbers = self._numbers[:0].copy()
        if self._text is not None:
            self._text.append(arrow.as_text(values))
            return
        self._numbers = self._numbers.astype(np.result_type(self._numbers, values), copy=False)
        end = self._rows + len(values)
        if end > len(self._numbers):
            self._numbers.resize(end + end // 16, refcheck=False)
        self._numbers[self._rows : end], self._rows = values, end

    def finish(self) -> Any:
        if self._text is None:
            self._numbers.resize(self._rows, refcheck=False)
            return self._numbers
        import pyarrow as pa

        return pa.chunked_array(self._text, pa.large_string())


def gather(table: Table, fields: dict[str, Field], batches: Iterator[Batch]) -> Rows:
    columns, rows, checked = {name: _Column(field.kind) for name, field in fields.items()}, 0, 0
    for batch in batches:
        rows += len(batch)
        for name, column in columns.items():
            column.add(batch[name])
        if (size := sum(column.bytes for column in columns.values())) > checked + (1 << 28):
            remedy = f"For a graph, run graphmill convert with {option('memory')}."
            check_fits(checked := size, f"The first {rows:,} rows of {table.name}", remedy)
    return Rows(table, {name: column.finish() for name, column in columns.items()}, rows)


@contextlib.contextmanager
def open_table(
    source: Any,
    reading: Reading | None = None,
    roles: Sequence[Role] = (),
    threads: int | None = None,
    lists: bool | None = False,
    *,
    lists_option: str | None = None,
    prefer: Sequence[str] | None = None,
) -> Iterator[Table]:
    """`roles` help to tell a header. With `lists`, rows of `key value value ...` are read as two
    columns; None detects them. `prefer` are the usual names of the file, array or sheet to read."""
    reading = reading or Reading()
    hints = layout.Hints(reading, roles, lists, lists_option)
    if not parts.names_files(source):
        sheet = columnar.of_object(source) or matrices.of_object(source, roles)
        if sheet is None:
            raise InputError(
                f"A {printable(type(source).__name__)} cannot be read. Give a path, a DataFrame, "
                "an Arrow table, arrays, a SciPy matrix or a NetworkX graph."
            )
        yield Table(sheet.name, iter([sheet]), reading, threads)
        return
    picker = Picker(
        [f"{role.name}{s}" for role in roles for s in ("s", "")] if prefer is None else prefer
    )
    with contextlib.closing(_sheets(source, hints, picker)) as sheets:
        table = Table(parts.name_of(source), sheets, reading, threads)
        picker.add_to(table.facts)
        yield table


def _sheets(source: Any, hints: layout.Hints, picker: Picker) -> Any:
    scratch = ScratchPool(Scratch)
    with contextlib.closing(parts.open_all(source, picker.choose)) as files:  # type: ignore[type-var]
        for opened in files:
            sheet = _sheet(opened, hints, picker.prefer, scratch)
            if hints.like is None and isinstance(sheet, TextSheet) and sheet.has_rows:
                hints = replace(hints, like=sheet.layout)
            yield sheet


def _sheet(
    opened: parts.Opened, hints: layout.Hints, prefer: Sequence[str], scratch: ScratchPool[Scratch]
) -> Sheet:
    if opened.kind == "text":
        blocks = sources.raw_blocks(opened.stream, hints.reading.encoding)
        return TextSheet(opened.name, blocks, hints, scratch)
    if opened.kind == "xlsx":
        from graphmill.io.workbooks import sheet_blocks

        hints = replace(hints, reading=replace(hints.reading, separator=","))
        sheet = TextSheet(*sheet_blocks(opened, prefer), hints, scratch, unit="row")
        sheet.facts.format = "workbook"
        return sheet
    if opened.kind == "parquet":
        return columnar.of_parquet(opened)
    if opened.kind == "npy":
        return matrices.of_npy(opened, hints.roles)
    if opened.kind in ("npz", "mat"):
        of_kind = matrices.of_npz if opened.kind == "npz" else matrices.of_mat
        return of_kind(opened, hints.roles, prefer)
    return columnar.of_arrow_file(opened)


def read(
    source: Any,
    roles: Sequence[Role],
    reading: Reading | None = None,
    threads: int | None = None,
    lists: bool | None = False,
) -> Rows:
    with open_table(source, reading, roles, threads, lists) as table:
        return table.read(table.choose(roles))
