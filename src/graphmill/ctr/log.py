"""Reads a click log once, in chunks of coded rows, and checks their labels, weights and amounts."""

import contextlib
import functools
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from graphmill.base import arrow
from graphmill.base.arrays import Array, read_only
from graphmill.base.errors import InputError, option, printable, quote
from graphmill.base.messages import counted
from graphmill.base.threads import ordered_map
from graphmill.ctr import cells
from graphmill.ctr.columns import LABEL, LABEL_WORDS, LogColumns
from graphmill.ctr.features import ColumnKind, ColumnRule
from graphmill.ctr.rows import NO_WORDS, CodedChunk
from graphmill.distributed.group import Group
from graphmill.distributed.reading import add_up_tallies, part_of
from graphmill.io import dates, libsvm
from graphmill.io.cells import Fault, faults_where, written
from graphmill.io.options import Field, ReadOptions, Role, RowChunk
from graphmill.io.parts import listed
from graphmill.io.reader import Source, open_source
from graphmill.kernels import cpu

_KINDS_SAID: dict[ColumnKind, str] = {"time": "date", "tags": "tag"}


@dataclass(frozen=True)
class _Parsed:
    """A chunk whose labels are still codes, with the rest that its check needs."""

    chunk: CodedChunk
    faults: list[Fault]
    where: Callable[[int], str]
    label_at: Callable[[int], str]
    batch: RowChunk | None = None


class ClickLog:
    """One pass over a log, or a rank's part of it.

    Without `needs_labels`, as for predictions, every row is kept, and those of empty cells too.
    `carried` are the places of columns to collect as they are, for `carried_columns`.
    """

    def __init__(
        self,
        source: Source,
        reading: ReadOptions,
        columns: LogColumns,
        needs_labels: bool,
        threads: int | None,
        carried: Mapping[str, int] | None = None,
    ) -> None:
        self.source, self.name, self.threads, self.rows = source, source.name, threads, 0
        self._reading, self._needs_labels, self._carried = reading, needs_labels, carried or {}
        self._places = columns.places_in(source)
        if columns.names and needs_labels and columns.label not in self._places:
            raise InputError(
                f"{source.name} has no column {quote(columns.label)}, the label. "
                "Name a file that has it."
            )
        self.columns = replace(columns, rules=self._as_spelled(columns.rules))
        # By column, in any row so far.
        self.has_words, self.has_plain_lists = np.zeros((2, len(columns.rules)), bool)
        self._carried_pieces: list[list[Any]] = [[] for _ in self._carried]
        # For each row that a check here left out, how many before it were kept.
        self._gaps: list[Array] = []
        self.chunks: Generator[CodedChunk, None, None] = self._chunks()

    def _as_spelled(self, rules: Sequence[ColumnRule]) -> tuple[ColumnRule, ...]:
        """By an option; else by a column's first cells, by the other columns', or by the model."""
        reading, places = self._reading, self._places
        firsts = [
            [row[places[rule.name]] for row in self.source.sample] if rule.name in places else []
            for rule in rules
        ]
        commas = [cells.shown_decimal_comma(each) for each in firsts]
        shown = {*commas} - {None}
        spelled = []
        for rule, values, comma in zip(rules, firsts, commas, strict=True):
            if reading.decimal:
                comma = reading.decimal == "comma"
            elif comma is None:
                comma = shown == {True} if shown else rule.spelling.decimal_comma
            day_first = reading.dates == "day-first" if reading.dates else dates.day_first(values)
            day_first = rule.spelling.day_first if day_first is None else day_first
            spelled.append(replace(rule, spelling=cells.Spelling(comma, day_first)))
        return tuple(spelled)

    def _chunks(self) -> Generator[CodedChunk, None, None]:
        for parsed in self._from_columns() if self.columns.names else self._from_lines():
            if len(chunk := self._checked(parsed)):
                yield chunk

    def say(self, group: Group, columns: LogColumns) -> None:
        """Says what was read, once every rank has read its part."""
        summary = counted(group.total(self.rows), "row")
        if columns.names:
            counts = [f"{len(columns.numeric)} numeric", f"{len(columns.categorical)} categorical"]
            for kind, said in _KINDS_SAID.items():
                counts += [f"{len(found)} {said}"] if (found := columns.of_kind(kind)) else []
            summary += f", {', '.join(counts[:-1])} and {counts[-1]} features"
            summary += f", label {quote(columns.label)}"
        if columns.weight in self._places:
            summary += f", weight {quote(columns.weight)}"
        unique = columns.of_kind("unique")
        self.source.say(
            summary, [f"left out, as no value repeats: {listed(unique)}"] * bool(unique)
        )

    def finish(self, group: Group) -> None:
        """Joins what the ranks have found in their parts."""
        add_up_tallies(group, self.source)
        if not group.total(self.rows):
            skipped = self.source.tally.first_skipped or "Its cells are all empty"
            raise InputError(f"No row of {self.name} can be read. {skipped}.")
        for found in (self.has_words, self.has_plain_lists) if self.columns.rules else ():
            found[:] = group.all_reduce(found, "max")
        others = [each for each in group.all_gather_json(self.columns.negative) if each is not None]
        if len({_code_of(each) for each in others}) > 1:
            raise InputError(
                f"The label of {self.name} has {listed(sorted({*others}))} beside "
                f"{quote(self.columns.positive)}. Give it two values."
            )
        self.columns = replace(self.columns, negative=others[0] if others else None)

    def with_skipped_rows(self, values: Array) -> Array:
        """A value for each kept row becomes one for each row of the log: NaN if it was skipped."""
        return _with_gaps(_with_gaps(values, self._gaps, np.nan), self.source.tally.gaps, np.nan)

    def carried_columns(self) -> dict[str, Any]:
        """With a null for each line that could not be cut into cells."""
        import pyarrow as pa
        import pyarrow.compute as pc

        if not self._carried:
            return {}
        places = _with_gaps(np.arange(self.source.tally.rows), self.source.tally.gaps, -1)
        nulls = pa.nulls(len(places), pa.int64())
        rows = pc.if_else(arrow.from_numbers(places < 0), nulls, arrow.from_numbers(places))
        columns = {}
        for name, pieces in zip(self._carried, self._carried_pieces, strict=True):
            # The parts of a log may differ in type, and CSV cannot hold a list.
            if len({piece.type for piece in pieces}) > 1 or pa.types.is_nested(pieces[0].type):
                pieces = [cells.as_text(piece, "|") for piece in pieces]
            columns[name] = pa.chunked_array(pieces).take(rows)
        return columns

    def _from_lines(self) -> Iterator[_Parsed]:
        tally, parsed = self.source.tally, 0
        for rows in libsvm.parse_all(self.source.line_blocks(), self.source.facts, self.threads):
            rows.report_faults(tally)
            if len(gaps := rows.gaps):
                tally.gaps.append(parsed + gaps)
            parsed += (count := len(rows.labels))
            cpu.click_cells.encode_floats(rows.labels, labels := np.empty(count, np.uint64))
            pairs = np.stack([rows.keys, rows.values.astype(np.float64).view(np.uint64)], 1)
            no_columns = np.empty((0, count), np.uint64)
            chunk = CodedChunk(
                labels, rows.weights, no_columns, rows.offsets, pairs, np.arange(count)
            )
            yield _Parsed(chunk, [], rows.where, functools.partial(_number_at, rows.labels))

    def _from_columns(self) -> Iterator[_Parsed]:
        columns, places, fields = self.columns, self._places, {}
        for at, rule in enumerate(columns.rules):
            if rule.kind == "buckets":
                fields[f"feature{at}"] = Field(places[rule.name], "float32", missing=True)
            elif rule.kind != "unique":
                fields[f"feature{at}"] = Field(
                    places[rule.name], "text", True, as_stored=rule.kind != "text"
                )
        for role, name in (("label", columns.label), ("weight", columns.weight)):
            if name in places:
                fields[role] = Field(places[name], "text", missing=True, as_stored=True)
        for at, place in enumerate(self._carried.values()):
            fields[f"carried{at}"] = Field(place, "text", missing=True, as_stored=True)
        if not any(field.as_stored for field in fields.values()):  # which keeps every row
            fields["carried"] = Field(places[columns.rules[0].name], "text", True, as_stored=True)
        return ordered_map(self._encoded, self.source.batches(fields), self.threads)

    def _encoded(self, batch: RowChunk) -> _Parsed:
        rules, count, missing = self.columns.rules, len(batch), cpu.click_cells.MISSING
        codes, faults, tags = np.empty((len(rules), count), np.uint64), [], []
        columns = [batch.get(f"feature{at}") for at in range(len(rules))]
        marks = cells.encode_in_place(columns, [rule.spelling for rule in rules], codes)
        for at, (rule, mark) in enumerate(zip(rules, marks.tolist(), strict=True)):
            if mark == 0 or (mark > 0 and not rule.refuses_words):
                if mark:
                    self.has_words[at] = True
                continue
            coded = _encode(column := cells.as_arrow(columns[at]), rule, codes[at])
            if coded.marks & cpu.click_cells.IS_TEXT:
                self.has_words[at] = True
            if coded.has_plain_lists:
                self.has_plain_lists[at] = True
            faults += _faults_in(column, rule, coded)
            if coded.tags is not None:
                tags.append((coded.tag_rows, np.full(len(coded.tags), at, np.uint64), coded.tags))
        offsets, pairs = np.zeros(count + 1, np.int64), NO_WORDS.reshape(0, 2)
        if tags:
            rows, *halves = map(np.concatenate, zip(*tags, strict=True))
            pairs = np.stack(halves, 1)[np.argsort(rows, kind="stable")]
            offsets[1:] = np.bincount(rows, minlength=count).cumsum()
        labels, weights = np.full(count, missing), np.ones(count, np.float32)
        if "label" in batch:
            batch["label"] = cells.as_arrow(batch["label"])
            cells.encode(batch["label"], labels, cells.Spelling())
        kept = np.arange(count)
        if self._needs_labels and len(unlabelled := np.flatnonzero(labels == missing)):
            is_blank = np.ones(len(unlabelled), bool)
            for at, rule in enumerate(rules):
                is_blank &= codes[at, unlabelled] == _empty_code(rule)
            kept = np.delete(kept, unlabelled[is_blank])
        if "weight" in batch:
            faults += self._read_weights(batch["weight"], labels != missing, weights)
        chunk = CodedChunk(labels, weights, codes, offsets, pairs, kept)
        label_at = functools.partial(_text_at, batch.get("label"))
        return _Parsed(chunk, faults, batch.where, label_at, batch if self._carried else None)

    def _read_weights(self, column: Any, is_needed: Array, weights: Array) -> list[Fault]:
        spelling = self._weight_spelling
        codes = cells.encode(column, np.empty(len(weights), np.uint64), spelling, is_amount=True)
        numbers = codes.codes.view(np.float64)
        is_sound = (numbers >= 0) & (numbers < 1e30)
        weights[is_sound] = numbers[is_sound]
        return faults_where(
            ~is_sound & is_needed,
            lambda row: f"the weight {quote(_text_at(column, row))} is not a number from 0 up",
        )

    @functools.cached_property
    def _weight_spelling(self) -> cells.Spelling:
        rules = (*self.columns.rules, ColumnRule(self.columns.weight or ""))
        return self._as_spelled(rules)[-1].spelling

    def _checked(self, parsed: _Parsed) -> CodedChunk:
        """Runs in the order of the rows. Labels become 0, 1 or NaN, and bad rows are left out."""
        labels, faults = self._labels(parsed)
        chunk, faults = parsed.chunk, faults + parsed.faults
        if faults:
            first = min(faults, key=lambda fault: fault.rows.argmax())
            is_bad = np.logical_or.reduce([fault.rows for fault in faults])
            where = parsed.where(int(first.rows.argmax()))
            self.source.tally.bad_rows(int(is_bad.sum()), where, first.text, first.remedy)
            self._gaps.append(self.rows + np.cumsum(~is_bad)[is_bad])
            chunk = replace(chunk, kept=chunk.kept[~is_bad[chunk.kept]])
        for at, pieces in enumerate(self._carried_pieces):
            assert parsed.batch is not None
            pieces.append(cells.as_arrow(parsed.batch[f"carried{at}"]))
        self.rows += len(chunk)
        return replace(chunk, labels=labels)

    def _labels(self, parsed: _Parsed) -> tuple[Array, list[Fault]]:
        codes, columns = parsed.chunk.labels, self.columns
        labels = np.full(len(codes), np.nan, np.float32)
        is_absent = codes == cpu.click_cells.MISSING
        if columns.positive is not None:
            labels[codes == _code_of(columns.positive)] = 1
            if columns.negative is None and (others := np.isnan(labels) & ~is_absent).any():
                other = parsed.label_at(int(others.argmax()))
                self.columns = columns = replace(columns, negative=other)
            if columns.negative is not None:
                labels[codes == _code_of(columns.negative)] = 0
            allowed = f"{quote(columns.positive)} or {quote(columns.negative)}"
        else:
            numbers, allowed = codes.view(np.float64), "1, 0 or -1"
            labels[numbers == 1], labels[(numbers == 0) | (numbers == -1)] = 1, 0
            worded = np.flatnonzero(codes >= cpu.click_cells.TEXT)
            for first in worded[np.unique(codes[worded], return_index=True)[1][:64]]:
                word = parsed.label_at(int(first)).lower()
                labels[codes == codes[first]] = LABEL_WORDS.get(word, np.nan)
        is_bad = np.zeros(len(codes), bool)
        is_bad[parsed.chunk.kept] = True
        is_bad &= np.isnan(labels) & (~is_absent | self._needs_labels)
        if not is_bad.any():
            return labels, []
        row = int(is_bad.argmax())
        fault = (
            "is missing" if is_absent[row] else f"{quote(parsed.label_at(row))} is not {allowed}"
        )
        is_learning = any(rule.kind == "open" for rule in columns.rules) or not columns.names
        if is_learning and self._needs_labels and columns.positive is None and not is_absent[row]:
            self._ask_for_positive(parsed, labels, row)
        is_guess = columns.names and not (self.rows or columns.named)
        remedy = f"Fix that row, give {option('label')} or {option('header', True)}"
        return labels, [Fault(is_bad, f"the label {fault}", remedy if is_guess else "")]

    def _ask_for_positive(self, parsed: _Parsed, labels: Array, row: int) -> None:
        """If the label has two values, skipping the rows of one is no remedy."""
        codes = parsed.chunk.labels
        values, firsts = np.unique(codes, return_index=True)
        firsts = firsts[values != cpu.click_cells.MISSING]
        if len(firsts) > 2 or (self.rows and not np.isnan(labels).all()):
            return
        choices = (option("positive", parsed.label_at(int(first))) for first in sorted(firsts))
        raise InputError(
            f"{parsed.where(row)}: the label {quote(parsed.label_at(row))} is not 1, 0 or -1. "
            f"Name the value that counts as a click, as in {printable(' or '.join(choices))}."
        )


def _with_gaps(values: Array, gaps: list[Array], filler: float) -> Array:
    return np.insert(values, np.concatenate(gaps), filler) if gaps else values


def _text_at(column: Any, row: int) -> str:
    return str(cells.as_text(cells.as_arrow(column)[row : row + 1], "|")[0].as_py())


def _number_at(numbers: Array, row: int) -> str:
    return written(numbers[row])


def _code_of(text: str) -> int:
    coded = cells.encode(arrow.from_strings([text]), np.empty(1, np.uint64), cells.Spelling())
    return int(coded.codes[0])


def _encode(column: Any, rule: ColumnRule, codes: Array) -> cells.CodedColumn:
    if rule.kind == "unique":
        codes[:] = cpu.click_cells.MISSING
    elif rule.kind == "buckets":
        bits = read_only(np.ascontiguousarray(column).view(np.uint32))
        cpu.click_cells.hash_buckets(rule.salt(), bits, codes)
    elif rule.kind == "text":
        offsets, text = map(read_only, arrow.to_packed(column))
        cpu.click_cells.hash_text(rule.salt(), text, offsets, codes)
    else:
        lists = rule.kind in ("open", "tags")
        return cells.encode(column, codes, rule.spelling, lists, rule.refuses_words)
    return cells.CodedColumn(codes)


def _empty_code(rule: ColumnRule) -> Any:
    empty = np.array([np.nan], np.float32) if rule.kind == "buckets" else arrow.from_strings([""])
    return _encode(empty, rule, np.empty(1, np.uint64)).codes[0]


def _faults_in(column: Any, rule: ColumnRule, coded: cells.CodedColumn) -> list[Fault]:
    def fault(is_bad: Array, cause: str, remedy: str = "") -> list[Fault]:
        said = f"the value in column {quote(rule.name, 30)}"
        return faults_where(
            is_bad, lambda row: f"{said}, {quote(_text_at(column, row))}, {cause}", remedy
        )

    faults = []
    if coded.unclear_dates is not None and rule.kind in ("open", "number", "time"):
        is_unclear = np.isin(np.arange(len(coded.codes)), coded.unclear_dates)
        either = f"Pass {option('dates', 'day-first')} or {option('dates', 'month-first')}"
        faults += fault(is_unclear, "may start with the day or with the month", either)
    if rule.refuses_words and coded.marks & cpu.click_cells.IS_TEXT:
        wanted = "date" if rule.kind == "time" else "number"
        faults += fault(coded.codes >= cpu.click_cells.TEXT, f"is not a {wanted}")
    return faults


@contextlib.contextmanager
def open_click_source(
    source: Any, reading: ReadOptions, known: LogColumns | None, threads: int | None, group: Group
) -> Iterator[Source]:
    """A model's `known` columns help to tell the format and the header."""
    names = known.names[:64] if known and known.named else ()
    hints = [LABEL, *(Role(name, "text", required=False) for name in names)]
    part = part_of(group) if group.size > 1 else None
    features = known is not None and not known.names
    with open_source(
        source, reading, hints, threads, prefer=(), part=part, features=features
    ) as opened:
        yield opened
