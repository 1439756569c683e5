"""Reads a click log once, in chunks of coded rows, and checks their labels, weights and amounts."""

import contextlib
import functools
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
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
from graphmill.io.cells import (
    Fault,
    as_arrow,
    as_trimmed_text,
    as_untrimmed_text,
    faults_where,
    written,
)
from graphmill.io.options import Field, Kind, ReadOptions, Role, RowChunk
from graphmill.io.parts import listed
from graphmill.io.reader import Source, open_source
from graphmill.kernels import cpu

_KINDS_SAID: dict[ColumnKind, str] = {"time": "date", "tags": "tag", "words": "text"}
# The first cells of a log have no say in how a column of these kinds is spelled.
_AS_SAVED = ("category", "tags", "words")


@dataclass(frozen=True)
class _Parsed:
    """A chunk whose labels are still codes, with the rest that its check needs."""

    chunk: CodedChunk
    faults: list[Fault]
    where: Callable[[int], str]
    label_at: Callable[[int], str]
    batch: RowChunk | None = None
    # Which of the reader's rows were comments, and are not in the chunk.
    comments: Sequence[int] = ()
    # By column, what its dates here show that its spelling leaves open.
    day_first: Mapping[int, bool] = field(default_factory=dict)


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
        self._splits_words = [
            rule.kind == "words" or (rule.kind == "open" and cells.may_be_prose(self._firsts(rule)))
            for rule in columns.rules
        ]
        # The undecided columns that have had only one code so far, and that code once it is met.
        self._constant: dict[int, set[int]] = {
            at: set()
            for at, rule in enumerate(columns.rules)
            if rule.kind == "open" or (rule.kind == "number" and not rule.bins)
        }
        self._day_first: dict[int, bool] = {}
        self._carried_pieces: list[list[Any]] = [[] for _ in self._carried]
        # For each row that a check here left out, how many before it were kept.
        self._gaps: list[Array] = []
        # How many rows the reader has given, and which of them were comments after all.
        self._given, self._comments = 0, list[int]()
        self.chunks: Generator[CodedChunk, None, None] = self._chunks()

    def _firsts(self, rule: ColumnRule) -> list[str]:
        at = self._places.get(rule.name)
        return [] if at is None else [row[at] for row in self.source.sample]

    def _as_spelled(self, rules: Sequence[ColumnRule]) -> tuple[ColumnRule, ...]:
        """The decimal mark is an option's; else that of a column's first cells, of the other
        columns', or of the model. The order in dates is an option's, the model's, or the cells'."""
        reading = self._reading
        firsts = [[] if rule.kind in _AS_SAVED else self._firsts(rule) for rule in rules]
        commas = [
            cells.shown_decimal_comma(values, not rule.bins or max((0, *sum(rule.bins, ()))) > 999)
            for rule, values in zip(rules, firsts, strict=True)
        ]
        shown = {*commas} - {None}
        spelled = []
        for rule, values, comma in zip(rules, firsts, commas, strict=True):
            saved = rule.spelling
            if reading.decimal and rule.kind != "tags":
                comma = reading.decimal == "comma"
            elif comma is None:
                is_shown = shown and rule.kind not in _AS_SAVED
                comma = shown == {True} if is_shown else saved.decimal_comma
            day_first = reading.dates == "day-first" if reading.dates else saved.day_first
            day_first = dates.day_first(values) if day_first is None else day_first
            spelling = saved if saved.verbatim else cells.Spelling(comma, day_first)
            spelled.append(replace(rule, spelling=spelling))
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
        unused = columns.of_kind("unused")
        self.source.say(
            summary,
            [f"left out, as no value repeats or there is only one: {listed(unused)}"]
            * bool(unused),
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
        negative = others[0] if others else None
        self.columns = replace(self.columns, rules=self._as_found(group), negative=negative)

    def _as_found(self, group: Group) -> tuple[ColumnRule, ...]:
        """The rules, with the order that dates further down showed, and without the columns that
        never change. Those teach nothing, and a warm start is to judge them afresh."""
        rules = list(self.columns.rules)
        for at, day_first in (
            x for own in group.all_gather_json([*self._day_first.items()]) for x in own
        ):
            rules[at] = replace(
                rules[at], spelling=replace(rules[at].spelling, day_first=day_first)
            )
        own = [(at, [*codes]) for at, codes in self._constant.items()]
        ranks = [dict(each) for each in group.all_gather_json(own)]
        for at in self._constant:
            if (
                all(at in each for each in ranks)
                and len({x for each in ranks for x in each[at]}) == 1
            ):
                rules[at] = ColumnRule(rules[at].name, "unused")
        return tuple(rules)

    def with_skipped_rows(self, values: Array) -> Array:
        """A value for each kept row becomes one for each row of the log: NaN if it was skipped."""
        return _with_gaps(_with_gaps(values, self._gaps, np.nan), self._unread_gaps(), np.nan)

    def _unread_gaps(self) -> list[Array]:
        """The reader's gaps, which count as rows the comments that were found here."""
        comments = np.array(self._comments, np.int64)
        return [gaps - np.searchsorted(comments, gaps) for gaps in self.source.tally.gaps]

    def carried_columns(self) -> dict[str, Any]:
        """With a null for each line that could not be cut into cells."""
        import pyarrow as pa
        import pyarrow.compute as pc

        if not self._carried:
            return {}
        rows = np.arange(sum(map(len, self._carried_pieces[0])))
        places = _with_gaps(rows, self._unread_gaps(), -1)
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
            if rule.kind != "unused":
                kind: Kind = "float32" if rule.kind == "buckets" else "any"
                fields[f"feature{at}"] = Field(places[rule.name], kind, missing=True)
        for at, place in enumerate(self._carried.values()):
            fields[f"carried{at}"] = Field(place, "any")
        for role, name in (("label", columns.label), ("weight", columns.weight)):
            if name in places:
                fields[role] = Field(places[name], "any")
        labels = [*LABEL_WORDS, columns.positive, columns.negative]
        labels += self._firsts(ColumnRule(columns.label))
        encoded = functools.partial(self._encoded, fields, {*filter(None, labels)})
        return ordered_map(encoded, self.source.batches(fields), self.threads)

    def _comments_in(self, batch: RowChunk, labels: set[str]) -> list[int]:
        """A line that starts as a comment does is one, if it has no label where that belongs."""
        if not batch.like_comments or "label" not in batch:
            return []
        column = arrow.take(as_arrow(batch["label"]), np.array(batch.like_comments))
        texts, known = as_trimmed_text(column).to_pylist(), {_code_of(x.lower()) for x in labels}
        known |= set() if self._needs_labels else {_code_of("")}
        others = {text for text in {*texts} if _code_of(text.lower()) not in known}
        return [row for row, text in zip(batch.like_comments, texts, strict=True) if text in others]

    def _encoded(self, fields: dict[str, Field], known: set[str], read: RowChunk) -> _Parsed:
        for name, column in read.items():
            _refuse_nested(column, self.source, fields[name].position)
        batch = _without(read, comments) if (comments := self._comments_in(read, known)) else read
        rules, count, missing = self.columns.rules, len(batch), cpu.click_cells.MISSING
        codes, faults, tags, words = np.empty((len(rules), count), np.uint64), [], [], []
        columns, day_first = [batch.get(f"feature{at}") for at in range(len(rules))], {}
        for at in (at for at, rule in enumerate(rules) if rule.kind == "text"):
            # Format 1 trimmed the cells of text files only.
            as_text = as_trimmed_text if self.source.facts.is_text else as_untrimmed_text
            columns[at] = as_text(as_arrow(columns[at]))
        marks = cells.encode_in_place(columns, [rule.spelling for rule in rules], codes)
        for at, (rule, mark) in enumerate(zip(rules, marks.tolist(), strict=True)):
            if mark == 0 or (mark > 0 and not (rule.refuses_words or self._splits_words[at])):
                if mark:
                    self.has_words[at] = True
                continue
            coded = _encode(column := as_arrow(columns[at]), rule, codes[at])
            if coded.marks & cpu.click_cells.IS_TEXT:
                self.has_words[at] = True
            if coded.has_plain_lists:
                self.has_plain_lists[at] = True
            if coded.day_first is not None:
                day_first[at] = coded.day_first
            faults += _faults_in(column, rule, coded)
            if coded.tags is not None and rule.kind in ("open", "tags"):
                tags.append((coded.tag_rows, np.full(len(coded.tags), at, np.uint64), coded.tags))
            if self._splits_words[at]:
                rows, found = cells.words_in(column, codes[at])
                words.append(
                    (rows, np.full(len(found), cpu.click_cells.WORDS + np.uint64(at)), found)
                )
        offsets, pairs = np.zeros(count + 1, np.int64), NO_WORDS.reshape(0, 2)
        if tags or words:
            rows, *halves = map(np.concatenate, zip(*tags, *words, strict=True))
            pairs = np.stack(halves, 1)[np.argsort(rows, kind="stable")]
            offsets[1:] = np.bincount(rows, minlength=count).cumsum()
        labels, weights = np.full(count, missing), np.ones(count, np.float32)
        if "label" in batch:
            batch["label"] = as_arrow(batch["label"])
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
        carried = batch if self._carried else None
        return _Parsed(chunk, faults, batch.where, label_at, carried, comments, day_first)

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
            pieces.append(as_arrow(parsed.batch[f"carried{at}"]))
        self.rows += len(chunk)
        self._comments += [self._given + row for row in parsed.comments]
        self._given += len(labels) + len(parsed.comments)
        self.source.tally.comments += len(parsed.comments)
        self._day_first = {**parsed.day_first, **self._day_first}
        for at, seen in list(self._constant.items()) if len(chunk) else ():
            codes = chunk.codes[at, chunk.kept]
            seen |= {int(codes.min()), int(codes.max())}
            if len(seen) > 1:
                del self._constant[at]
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


def _without(batch: RowChunk, unwanted: list[int]) -> RowChunk:
    rows = np.delete(np.arange(len(batch)), unwanted)
    columns = {
        name: each[rows] if isinstance(each, np.ndarray) else arrow.take(as_arrow(each), rows)
        for name, each in batch.items()
    }
    return RowChunk(columns, len(rows), lambda row: batch.where(rows[row]))


def _text_at(column: Any, row: int) -> str:
    return str(cells.as_text(as_arrow(column)[row : row + 1], "|")[0].as_py())


def _number_at(numbers: Array, row: int) -> str:
    return written(numbers[row])


def _code_of(text: str) -> int:
    coded = cells.encode(arrow.from_strings([text]), np.empty(1, np.uint64), cells.Spelling())
    return int(coded.codes[0])


def _encode(column: Any, rule: ColumnRule, codes: Array) -> cells.CodedColumn:
    if rule.kind == "unused":
        codes[:] = cpu.click_cells.MISSING
    elif rule.kind == "buckets":
        bits = read_only(np.ascontiguousarray(column).view(np.uint32))
        cpu.click_cells.hash_buckets(rule.salt(), bits, codes)
    elif rule.kind == "text":
        offsets, text = map(read_only, arrow.to_packed(column))
        cpu.click_cells.hash_text(rule.salt(), text, offsets, codes)
    else:
        guesses = rule.kind not in _AS_SAVED
        return cells.encode(column, codes, rule.spelling, rule.refuses_words, guesses)
    return cells.CodedColumn(codes)


def _refuse_nested(column: Any, source: Source, at: int) -> None:
    """A flat list is tags."""
    if (kind := getattr(column, "type", None)) is not None:
        import pyarrow as pa

        if pa.types.is_nested(getattr(kind, "value_type", kind)) or pa.types.is_map(kind):
            raise InputError(
                f"The column {quote(source.names[at] if source.names else at + 1)} holds {kind}, "
                f"not single values or flat lists. Flatten it, or {option('ignore')} it."
            )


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
        wanted, remedy = "date" if rule.kind == "time" else "number", ""
        if rule.kind == "time" and (day_first := rule.spelling.day_first) is not None:
            wanted += f" with the {'day' if day_first else 'month'} first"
            remedy = f"Fix that row, give {option('dates')}"
        faults += fault(coded.codes >= cpu.click_cells.TEXT, f"is not a {wanted}", remedy)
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
        source, reading, hints, threads, prefer=(), part=part, features=features, every_row=True
    ) as opened:
        yield opened
