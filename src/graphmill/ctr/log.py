"""Reads a click log once: takes its coded chunks in order, and leaves out the bad rows."""

import contextlib
from collections.abc import Generator, Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from graphmill.base import arrow
from graphmill.base.arrays import Array
from graphmill.base.errors import InputError, quote
from graphmill.base.messages import counted
from graphmill.ctr import cells
from graphmill.ctr.columns import LABEL, LogColumns
from graphmill.ctr.encoder import ChunkEncoder, ParsedChunk, code_of
from graphmill.ctr.features import ColumnKind, ColumnRule
from graphmill.ctr.labels import (
    MOST_NAMED,
    all_unknown,
    allowed_labels,
    checked_labels,
    unknown_labels,
    with_negative,
)
from graphmill.ctr.rows import CodedChunk
from graphmill.distributed.group import Group
from graphmill.distributed.reading import add_up_tallies, part_of
from graphmill.io.cells import as_arrow
from graphmill.io.options import ReadOptions, Role
from graphmill.io.parts import listed
from graphmill.io.reader import Source, open_source

_KINDS_SAID: dict[ColumnKind, str] = {"time": "date", "tags": "tag", "words": "text"}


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
        self._needs_labels, self._carried = needs_labels, carried or {}
        self._places = columns.places_in(source)
        if columns.names and needs_labels and columns.label not in self._places:
            raise InputError(
                f"{source.name} has no column {quote(columns.label)}, the label. "
                "Name a file that has it."
            )
        encoder = ChunkEncoder(source, reading, columns, needs_labels, self._carried)
        self._encoder, self.columns = encoder, encoder.columns
        self.has_words, self.has_plain_lists = encoder.has_words, encoder.has_plain_lists
        # The undecided columns that have had only one code so far, and that code once it is met.
        self._constant: dict[int, set[int]] = {
            at: set()
            for at, rule in enumerate(columns.rules)
            if rule.kind == "open" or (rule.kind == "number" and not rule.bins)
        }
        self._day_first: dict[int, bool] = {}
        # Without `needs_labels`, the first labels that are neither a click nor a miss.
        self._unknown_labels: list[str] = []
        self._carried_pieces: list[list[Any]] = [[] for _ in self._carried]
        # For each row that a check here left out, how many before it were kept.
        self._gaps: list[Array] = []
        # How many rows the reader has given, and which of them were comments after all.
        self._given, self._comments = 0, list[int]()
        self.chunks: Generator[CodedChunk, None, None] = self._chunks()

    def _chunks(self) -> Generator[CodedChunk, None, None]:
        for parsed in self._encoder.chunks(self.threads):
            if len(chunk := self._checked(parsed)):
                yield chunk

    def check_first_labels(self) -> None:
        """Refuses, before it is read, a log whose first rows have none of the model's labels."""
        at, source = self._places.get(self.columns.label), self.source
        if at is None or not source.sample or source.tally.skip_bad_rows:
            return
        if unknown := all_unknown([row[at] for row in source.sample], self.columns):
            raise InputError(f"{self._mismatch(unknown)}. Write them as in the training data.")

    @property
    def is_by_position(self) -> bool:
        """Whether the columns of a table are matched to the model's without names."""
        return bool(self.columns.names) and not (self.source.names and self.columns.named)

    @property
    def label_mismatch(self) -> str:
        """Names the labels so far that are not the model's, if there are any."""
        return self._mismatch(self._unknown_labels) if self._unknown_labels else ""

    def _mismatch(self, unknown: list[str]) -> str:
        allowed = allowed_labels(self.columns)
        return f"{self.name} has labels that are not {allowed}, such as {listed(unknown)}"

    def say(self, group: Group, columns: LogColumns) -> None:
        """Says what was read, once every rank has read its part."""
        summary = counted(group.total(self.rows), "row")
        if columns.names:
            counts = [f"{len(columns.numeric)} numeric", f"{len(columns.categorical)} categorical"]
            for kind, said in _KINDS_SAID.items():
                counts += [f"{len(found)} {said}"] if (found := columns.of_kind(kind)) else []
            summary += f", {', '.join(counts[:-1])} and {counts[-1]} features"
        if columns.label in self._places:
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
        if len({code_of(each) for each in others}) > 1:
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

    def _checked(self, parsed: ParsedChunk) -> CodedChunk:
        """Runs in the order of the rows. Labels become 0, 1 or NaN, and bad rows are left out."""
        self.columns = with_negative(self.columns, parsed)
        skips = self.source.tally.skip_bad_rows
        labels, faults = checked_labels(parsed, self.columns, self._needs_labels, skips, self.rows)
        chunk, faults = parsed.chunk, faults + parsed.faults
        if not (self._needs_labels or skips) and len(self._unknown_labels) < MOST_NAMED:
            more = unknown_labels(chunk.labels, labels, parsed.label_at)
            self._unknown_labels = [*dict.fromkeys(self._unknown_labels + more)][:MOST_NAMED]
            if self.is_by_position and len(self._unknown_labels) == MOST_NAMED:
                raise InputError(
                    f"{self.label_mismatch}. So many look like another column: give the columns "
                    "in the order of training, and no others."
                )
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


def _with_gaps(values: Array, gaps: list[Array], filler: float) -> Array:
    return np.insert(values, np.concatenate(gaps), filler) if gaps else values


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
