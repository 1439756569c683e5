"""Streams a click log as samples: a label, and the keys and values of its features."""

import contextlib
import functools
from collections.abc import Callable, Generator, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from graphmill.base import arrow
from graphmill.base.arrays import Array, read_only
from graphmill.base.errors import InputError, option, quote
from graphmill.base.messages import counted
from graphmill.base.rng import rng_key
from graphmill.base.threads import ordered_map
from graphmill.ctr.columns import LABEL, ClickReadOptions, LogColumns, holds_text
from graphmill.distributed.group import Group
from graphmill.distributed.reading import add_up_tallies, part_of
from graphmill.io import libsvm
from graphmill.io.options import Field, ReadOptions, Role, RowChunk
from graphmill.io.reader import Source, open_source
from graphmill.kernels import cpu

# An amount keeps its sign, its exponent and one bit more: two buckets for each doubling.
_DROPPED_BITS = 22
_WORDS = {"true": 1, "t": 1, "yes": 1, "y": 1, "false": 0, "f": 0, "no": 0, "n": 0}
_WORDS |= {"1": 1, "0": 0, "-1": 0}
_NO_VALUES = np.empty(0, np.float32)

# Training and scoring need labels; predicting uses those that there are.
Labels = Literal["needed", "optional"]


@dataclass(frozen=True)
class Samples:
    """Sample i has keys[offsets[i]:offsets[i + 1]]. Empty `values` are ones; NaN is no label."""

    labels: Array
    offsets: Array
    keys: Array
    values: Array

    def __len__(self) -> int:
        return len(self.labels)

    def take(self, chosen: Array) -> "Samples":
        offsets = np.concatenate([[0], np.cumsum(self.offsets[chosen + 1] - self.offsets[chosen])])
        keys = np.empty(offsets[-1], np.uint64)
        values = np.empty(len(keys) if len(self.values) else 0, np.float32)
        cpu.clicks.take_samples(self.offsets, self.keys, self.values, chosen, keys, values)
        return Samples(self.labels[chosen], offsets, keys, values)

    def cut(self, start: int, stop: int) -> "Samples":
        offsets = self.offsets[start : stop + 1]
        span = slice(offsets[0], offsets[-1])
        return Samples(
            self.labels[start:stop], offsets - offsets[0], self.keys[span], self.values[span]
        )

    def checksum(self) -> int:
        """A sum of a hash of each row, so it is the same however rows are ordered or shared out."""
        features = self.keys + 1
        if len(self.values):
            features *= self.values.view(np.uint32).astype(np.uint64) * 2 + 1
        rows = self.labels.astype(np.uint64)
        filled = np.diff(self.offsets) > 0
        rows[filled] += np.add.reduceat(features, self.offsets[:-1][filled])
        rows *= np.uint64(0x9E3779B97F4A7C15)
        return int(((rows ^ (rows >> 32)) * (rows | 1)).sum())

    @classmethod
    def joined(cls, pieces: Sequence["Samples"]) -> "Samples":
        pieces = pieces or [NO_SAMPLES]
        sizes = np.concatenate([[0], *(np.diff(piece.offsets) for piece in pieces)])
        labels, keys, values = (
            np.concatenate([getattr(piece, name) for piece in pieces])
            for name in ("labels", "keys", "values")
        )
        return cls(labels, np.cumsum(sizes), keys, values)


NO_SAMPLES = Samples(_NO_VALUES, np.zeros(1, np.int64), np.empty(0, np.uint64), _NO_VALUES)


class ClickLog:
    """One pass over a log, or a rank's part. Without `columns`, its own layout decides them."""

    def __init__(
        self,
        source: Source,
        reading: ReadOptions,
        columns: LogColumns | None,
        labels: Labels,
        threads: int | None,
    ) -> None:
        if columns is None:
            assert isinstance(reading, ClickReadOptions)
            columns = LogColumns.of(source, reading)
        self.name, self.columns, self.rows, self.ended = source.name, columns, 0, False
        self.first_rows = source.sample
        self.source, self._labels, self.threads = source, labels, threads
        # How many rows had a good label so far; and for each other row, how many before it had.
        self._kept = 0
        self._gaps: list[Array] = []
        self._places = columns.places_in(source)
        if columns.names and labels == "needed" and columns.label not in self._places:
            raise InputError(
                f"{source.name} has no column {quote(columns.label)}, the label. "
                "Name a file that has it."
            )
        self.samples: Generator[Samples, None, None] = self._counted()

    def _counted(self) -> Generator[Samples, None, None]:
        for samples in self._from_columns() if self.columns.names else self._from_lines():
            self.rows += len(samples)
            if len(samples):
                yield samples
        self.ended = True

    def say(self, group: Group) -> None:
        """Says what was read, once every rank has read its part."""
        if group.total(not self.ended):
            return
        add_up_tallies(group, self.source)
        if not (rows := group.total(self.rows)):
            skipped = self.source.tally.first_skipped
            raise InputError(f"No row of {self.name} can be read. {skipped}.")
        columns, summary = self.columns, counted(rows, "row")
        if columns.names:
            summary += f", {len(columns.numeric)} numeric and {len(columns.categorical)} "
            summary += f"categorical features, label {quote(columns.label)}"
        self.source.say(summary)

    def with_skipped_rows(self, values: Array) -> Array:
        """A value for each sample becomes one for each row of the log: NaN where it was skipped."""
        for gaps in (self._gaps, self.source.tally.gaps):
            if gaps:
                values = np.insert(values, np.concatenate(gaps), np.nan)
        return values

    def _from_lines(self) -> Iterator[Samples]:
        tally, parsed = self.source.tally, 0
        for rows in libsvm.parse_all(self.source.line_blocks(), self.source.facts, self.threads):
            rows.report_faults(tally)
            if len(gaps := rows.gaps):
                tally.gaps.append(parsed + gaps)
            parsed += len(rows.labels)
            labels, kept = self._checked(rows.labels, rows.where, rows.labels.__getitem__)
            samples = Samples(labels, rows.offsets, rows.keys, rows.values)
            yield samples if kept is None else samples.take(kept)

    def _from_columns(self) -> Iterator[Samples]:
        columns, places = self.columns, self._places
        fields = {
            f"numeric{i}": Field(places[name], "float32", missing=True)
            for i, name in enumerate(columns.numeric, 1)
        } | {
            f"categorical{i}": Field(places[name], "text", missing=True)
            for i, name in enumerate(columns.categorical, 1)
        }
        if (at := places.get(columns.label)) is not None:
            worded = holds_text(self.source, at)
            fields["label"] = Field(at, "text" if worded else "float32", missing=True)
        labelled = map(self._with_labels, self.source.batches(fields))
        yield from ordered_map(self._hashed, labelled, self.threads)

    def _with_labels(self, batch: RowChunk) -> tuple[RowChunk, Array, Array | None]:
        written = batch["label"] if "label" in batch else np.full(len(batch), np.nan)
        if not isinstance(written, np.ndarray):
            coded = written.dictionary_encode()
            words = [word.lower() for word in coded.dictionary.to_pylist()]
            meanings = np.array([_WORDS.get(word, np.inf if word else np.nan) for word in words])
            labels = meanings[arrow.to_numbers(coded.indices)]
            return batch, *self._checked(labels, batch.where, lambda row: written[row].as_py())
        return batch, *self._checked(written, batch.where, written.__getitem__)

    def _checked(
        self, labels: Array, where: Callable[[int], str], written: Callable[[int], Any]
    ) -> tuple[Array, Array | None]:
        """Labels as 0, 1 or NaN, and the rows to keep if not all."""
        absent = np.isnan(labels)
        good = (labels == 0) | (abs(labels) == 1) | (absent & (self._labels == "optional"))
        if not good.all():
            row = int(good.argmin())
            shown = f"{written(row):g}" if np.isfinite(labels[row]) else written(row)
            fault = "is missing" if absent[row] else f"{quote(shown)} is not 1, 0 or -1"
            first = self.columns.names and not (self.rows or self.columns.named)
            remedy = (
                f"Fix that row, give {option('label')} or {option('header', True)}" if first else ""
            )
            count = int(np.count_nonzero(~good))
            self.source.tally.bad_rows(count, where(row), f"the label {fault}", remedy)
            self._gaps.append(self._kept + np.cumsum(good)[~good])
        self._kept += int(np.count_nonzero(good))
        kept = None if good.all() else np.flatnonzero(good)
        return np.maximum(labels, 0).astype(np.float32), kept

    def _hashed(self, labelled: tuple[RowChunk, Array, Array | None]) -> Samples:
        (batch, labels, kept), columns = labelled, self.columns
        salts = _salts(columns.numeric + columns.categorical)
        grid = np.empty((len(batch), len(salts)), np.uint64)
        features = (values for name, values in batch.items() if name != "label")
        for values, salt, keys in zip(features, salts, grid.T, strict=True):
            if isinstance(values, np.ndarray):
                bits = read_only(np.ascontiguousarray(values).view(np.uint32))
                cpu.clicks.hash_buckets(salt, bits, _DROPPED_BITS, keys)
            else:
                offsets, text = map(read_only, arrow.to_packed(values))
                cpu.clicks.hash_text(salt, text, offsets, keys)
        offsets = np.arange(len(batch) + 1) * len(salts)
        samples = Samples(labels, offsets, grid.reshape(-1), _NO_VALUES)
        return samples if kept is None else samples.take(kept)


@functools.lru_cache(maxsize=16)
def _salts(names: tuple[str, ...]) -> list[np.uint64]:
    return [rng_key(0, *name.encode(errors="backslashreplace")) for name in names]


@contextlib.contextmanager
def open_log(
    source: Any,
    reading: ReadOptions,
    columns: LogColumns | None,
    labels: Labels,
    threads: int | None,
    group: Group,
) -> Iterator[ClickLog]:
    known = [Role(name, "text", required=False) for name in (columns.names if columns else ())[:64]]
    hints = [LABEL, *known] if columns and columns.named else [LABEL]
    part = part_of(group) if group.size > 1 else None
    with open_source(source, reading, hints, threads, prefer=(), part=part) as opened:
        log = ClickLog(opened, reading, columns, labels, threads)
        with contextlib.closing(log.samples):
            yield log
