"""Reads a log through, and splits it for training and validation.

A short log stays in memory, sorted by content, so that its order leaves no trace. A long one goes
to a spool, and only a few of its windows are held.
"""

import contextlib
import itertools
import math
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

import numpy as np

from graphmill.base.arrays import Array
from graphmill.base.errors import InputError, option, quote
from graphmill.base.messages import counted, warn
from graphmill.base.rng import rng_key
from graphmill.base.threads import ordered_map
from graphmill.ctr.kinds import LogSample
from graphmill.ctr.log import ClickLog
from graphmill.ctr.rows import CodedChunk, PackedRows
from graphmill.ctr.settings import ClickSettings
from graphmill.ctr.spool import ScratchFile, Spool, write_slabs
from graphmill.distributed.group import Group
from graphmill.training.shuffle import permutation

# A log of up to this many cells, in all, is kept in memory, and can afford many passes.
_IN_MEMORY = 1 << 22
# One of up to this many can still afford coarser bins too, and a second training.
_AFFORDABLE = 1 << 25
# Trials run on this much of a long log. A far smaller sample would mislead: its features are rare.
_TRIAL_CELLS = 1 << 23
_LEAST_HELD_OUT, _MOST_HELD_OUT = 20, 20_000
_SAMPLE_WINDOWS = 2
# Chance would hardly ever make runs of one label this many times their usual length.
_LONG_RUN = 20


@dataclass
class LogTotals:
    rows: int = 0
    cells: int = 0
    clicks: int = 0
    weight: float = 0.0
    click_weight: float = 0.0
    # A sum of a hash of each row, so it is the same however rows are ordered or shared out.
    checksum: int = 0
    # Tells this rank's order and chunks from any other.
    order: int = 0
    # Stretches of rows with one label: their number, the first's and the last's label, and the
    # last's length.
    runs: int = 0
    first_label: int = 0
    last_label: int = 0
    last_run: int = 0

    @classmethod
    def of(cls, chunk: CodedChunk, rows: PackedRows) -> "LogTotals":
        labels, weights = (
            each[chunk.kept].astype(np.float64) for each in (chunk.labels, chunk.weights)
        )
        hashes = rows.hashes()
        sums = float(weights.sum()), float(weights[labels > 0].sum()), int(hashes.sum())
        counts = len(chunk), chunk.cells(), int(labels.sum())
        starts = np.flatnonzero(np.diff(labels, prepend=-1))
        runs = len(starts), int(labels[0]), int(labels[-1]), len(labels) - int(starts[-1])
        return cls(*counts, *sums, zlib.crc32(hashes.data), *runs)

    def add(self, other: "LogTotals") -> None:
        if other.rows:
            goes_on = bool(self.rows) and self.last_label == other.first_label
            self.first_label = self.first_label if self.rows else other.first_label
            self.last_run = other.last_run + self.last_run * (goes_on and other.runs == 1)
            self.runs, self.last_label = self.runs + other.runs - goes_on, other.last_label
        for name in ("rows", "cells", "clicks", "weight", "click_weight", "checksum"):
            setattr(self, name, getattr(self, name) + getattr(other, name))
        self.checksum %= 2**64
        self.order = zlib.crc32(other.order.to_bytes(4, "little"), self.order)

    @property
    def mean_weight(self) -> float:
        return self.weight / self.rows

    @property
    def rate(self) -> float:
        return self.click_weight / self.weight


@dataclass(frozen=True)
class LogSplit:
    """A rank's part of a log. `window` reads one of the `windows` that are not in memory."""

    head: PackedRows
    validation: PackedRows
    windows: range = range(0)
    window_rows: int = 0
    window: Callable[[int], PackedRows] | None = field(default=None, repr=False)


@dataclass(frozen=True)
class KeptLog:
    """A log that has been read: all of a rank's `rows` if it is short, or else their `spool`."""

    totals: LogTotals
    own_rows: int
    rows: PackedRows | None
    spool: Spool | None
    settings: ClickSettings

    @property
    def is_affordable(self) -> bool:
        return self.spool is None or self.totals.cells <= _AFFORDABLE

    @property
    def trial_share(self) -> float:
        return 1.0 if self.spool is None else min(_TRIAL_CELLS / self.totals.cells, 1)

    def sample(self, log: ClickLog, group: Group) -> LogSample:
        """The same on every rank."""
        if self.spool is None:
            assert self.rows is not None
            rows = _in_random_order(self.rows.gathered(group), self.settings.seed)
        else:
            most = int(group.all_reduce(self.spool.windows, "max"))
            rows = self._fair_share(min(_SAMPLE_WINDOWS / most, 1) / group.size, group)
        return LogSample(rows, self.totals.rows, log.has_words, log.has_plain_lists)

    def _fair_share(self, share: float, group: Group) -> PackedRows:
        """Each rank gives that share of its rows, for ranks may hold different kinds of them."""
        assert self.spool is not None
        wanted = share * self.spool.windows
        windows = range(min(math.ceil(wanted - 1e-6), self.spool.windows))
        own = PackedRows.joined([self.spool.dealt(window) for window in windows])
        if group.size == 1:
            return own
        rows = own.take(slice(math.ceil(share * self.own_rows))).gathered(group)
        return _in_random_order(rows, self.settings.seed)

    def trial_rows(self, group: Group) -> PackedRows:
        """The same on every rank: all of a short log, else a fair sample or the latest."""
        spool, in_time = self.spool, self.settings.order == "time"
        if spool is None:
            assert self.rows is not None
            rows = self.rows.gathered(group)
            return rows if in_time else _in_random_order(rows, self.settings.seed)
        share = self.trial_share
        if not in_time:
            return self._fair_share(share, group)
        latest = range(spool.windows)[-math.ceil(share * spool.windows) :]
        return PackedRows.joined([spool.in_order(window, False) for window in latest])

    def rows_to_hold_out(self, is_wanted: bool, rows: int | None = None) -> int:
        """Of the log, or of so many of its `rows`."""
        rows, share = rows or self.totals.rows, self.settings.validation
        if share is None:
            held = min(rows // 10, _MOST_HELD_OUT) if is_wanted else 0
            held *= held >= _LEAST_HELD_OUT
        elif share and not (held := int(rows * share)):
            raise InputError(
                f"{option('validation', share)} holds out none of these {rows:,} rows. "
                "Raise it, or leave it out."
            )
        return min(held, _IN_MEMORY * self.totals.rows // self.totals.cells) if share != 0 else 0

    def split(self, held_in_all: int, as_format_1: bool = False) -> LogSplit:
        held, seed = held_in_all * self.own_rows // self.totals.rows, self.settings.seed
        spool, in_time = self.spool, self.settings.order == "time"
        if spool is None:
            assert self.rows is not None
            if as_format_1:
                rows = self.rows.take(permutation(rng_key(seed, "validation"), len(self.rows)))
                return LogSplit(rows.take(slice(held, None)), rows.take(slice(held)))
            rows = self.rows if in_time else _in_random_order(self.rows, seed)
            return LogSplit(*split_rows(rows, held, in_time))
        count = min(held * spool.windows // max(self.own_rows, 1) + 2, spool.windows)
        rest, kept = range(spool.windows - count), range(spool.windows - count, spool.windows)
        pieces = [spool.in_order(each, False) if in_time else spool.dealt(each) for each in kept]
        head, validation = split_rows(PackedRows.joined(pieces), held, in_time)
        others = self.own_rows - len(head) - len(validation)
        return LogSplit(head, validation, rest, others, spool.in_order if in_time else spool.dealt)


def held_out_mask(labels: Array, held: int, in_time: bool) -> Array:
    """The last rows; or of shuffled rows, some that have the labels in their true shares."""
    count, is_held = len(labels), np.zeros(len(labels), bool)
    if in_time:
        is_held[max(count - held, 0) :] = True
    elif held := min(held, count):
        is_held[
            np.argsort(labels, kind="stable")[(2 * np.arange(held) + 1) * count // (2 * held)]
        ] = True
    return is_held


def split_rows(rows: PackedRows, held: int, in_time: bool) -> tuple[PackedRows, PackedRows]:
    is_held = held_out_mask(rows.labels_and_weights()[0], held, in_time)
    return rows.take(~is_held), rows.take(is_held)


def _in_random_order(rows: PackedRows, seed: int) -> PackedRows:
    by_content = np.argsort(rows.hashes())
    return rows.take(by_content[permutation(rng_key(seed, "rows"), len(rows))])


@contextlib.contextmanager
def kept_log(log: ClickLog, settings: ClickSettings, group: Group) -> Iterator[KeptLog]:
    if settings.order == "time" and group.size > 1:
        raise InputError(
            f"{option('order', 'time')} needs one process: several read their parts of the log "
            f"side by side, and would learn from later rows than they hold out. Leave it out, or "
            f"use {option('threads')} in place of workers."
        )
    own, held, cells = LogTotals(), [], 0
    with group.raise_on_all():
        for chunk in log.chunks:
            held.append(chunk)
            if (cells := cells + chunk.cells()) > _IN_MEMORY:
                break
    with contextlib.ExitStack() as stack:
        rows, spool = None, None
        if group.total(cells) > _IN_MEMORY:
            with group.raise_on_all():
                file = stack.enter_context(contextlib.closing(ScratchFile()))
                chunks = itertools.chain((held.pop(0) for _ in range(len(held))), log.chunks)
                spool = _spooled(chunks, file, settings, own)
        else:
            pieces = [chunk.packed() for chunk in held]
            for piece in pieces:
                own.add(LogTotals.of(held.pop(0), piece))
            rows = PackedRows.joined(pieces)
            del pieces
        log.finish(group)
        totals = LogTotals()
        for each in group.all_gather_json(vars(own)):
            totals.add(LogTotals(**each))
        _check_labels(log, totals)
        if settings.order == "time":
            _check_runs(log, totals)
        yield KeptLog(totals, own.rows, rows, spool, settings)


def _spooled(
    chunks: Iterator[CodedChunk], file: ScratchFile, settings: ClickSettings, totals: LogTotals
) -> Spool:
    def write(numbered: tuple[int, CodedChunk]) -> tuple[Array, LogTotals]:
        number, chunk = numbered
        key = None if settings.order == "time" else rng_key(settings.seed, "chunk", number)
        slabs, rows = write_slabs(file, chunk, key)
        return slabs, LogTotals.of(chunk, rows)

    all_slabs = []
    for slabs, counted in ordered_map(write, enumerate(chunks), settings.threads):
        all_slabs.append(slabs)
        totals.add(counted)
    return Spool(file, all_slabs, settings.seed)


def _check_runs(log: ClickLog, totals: LogTotals) -> None:
    """A model follows the end of a log in order of time, so one label must not fill that end."""
    rows, clicks, last = totals.rows, totals.clicks, totals.last_run
    without = f"{option('order', 'time')} out"
    if _LONG_RUN * (totals.runs - 1) < 2 * clicks * (rows - clicks) / rows >= _LONG_RUN:
        raise InputError(
            f"The label of {log.name} changes only {counted(totals.runs - 1, 'time')} in {rows:,} "
            f"rows, so it is sorted by label and not by time. Leave {without}."
        )
    earlier = (clicks if totals.last_label else rows - clicks) - last
    if totals.runs > 2 and last > _LONG_RUN * earlier / ((totals.runs - 1) // 2):
        rate = (clicks - last * totals.last_label) / (rows - last)
        raise InputError(
            f"{'All' if totals.last_label else 'None'} of the last {last:,} rows of {log.name} are "
            f"clicks, against {100 * rate:.3g}% before them, and the model would follow those rows. "
            f"If their labels are not final yet, drop them. Otherwise leave {without}."
        )


def _check_labels(log: ClickLog, totals: LogTotals) -> None:
    if not totals.weight:
        raise InputError(f"Every weight in {log.name} is 0. Check {option('weight')}.")
    if not totals.clicks and log.source.tally.skipped and log.columns.positive is not None:
        raise InputError(
            f"No label in {log.name} is {quote(log.columns.positive)}. Check {option('positive')}."
        )
    if totals.clicks in (0, totals.rows):
        warn(f"Every label in {log.name} is {int(totals.clicks > 0)}, so there is little to learn.")
