"""Cuts the rating matrix into a grid of blocks, and schedules them on threads without conflicts.

Bands of rows (users) and of columns (items) are balanced by their ratings. Blocks in flight never
share a band (FPSGD; Zhuang et al., 2013); the locks are in kernels/cpu/blocks.py. Row bands and the
order of columns follow from the data alone, so a checkpoint fits any number of threads.
"""

import itertools
import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from graphmill.base.arrays import CACHE_LINE, Array, aligned_zeros, read_only
from graphmill.base.threads import parallel_map, spans
from graphmill.factorization.ratings import Ratings
from graphmill.kernels import cpu
from graphmill.training.device_rows import Rows

# A row or column within its band takes 16 bits.
_WIDEST = 1 << 16
# Enough row bands to feed many threads, each from a tenth of a millisecond to tens of them long.
_ROW_BANDS, _FEWEST_PER_BAND, _MOST_PER_BAND = 128, 1 << 12, 1 << 20
_COLUMN_BANDS = 8
# Negatives come from the clicked item's own band, which must be a fair sample of all items.
_FEWEST_NEGATIVES = 200
_INTERLEAVED = 4

# What a kernel needs to take blocks: locks, pending column bands, their count, ticket, ordered.
Turn = tuple[Array, Array, int, int, bool]


def balanced_cuts(ends: Array, bands: int) -> Array:
    """Cuts rows into at most `bands` bands of equal counts, and more only to limit their width.

    `ends` is the running count, from 0.
    """
    rows, targets = len(ends) - 1, np.arange(1, bands) * (ends[-1] / bands)
    above = np.searchsorted(ends, np.ceil(targets).astype(ends.dtype))
    nearest = above - (targets - ends[above - 1] < ends[above] - targets)
    cuts = np.unique([0, *nearest, rows]).tolist()
    pieces = [
        np.linspace(start, stop, -(-(stop - start) // _WIDEST), endpoint=False, dtype=np.int64)
        for start, stop in itertools.pairwise(cuts)
    ]
    return np.concatenate([*pieces, [rows]])


def column_bands(ratings: int, threads: int | None) -> int:
    """How many bands to cut the columns into; without `threads`, from the data alone.

    With twice as many bands as threads, a thread seldom finds all of its blocks taken. Far more
    would fetch each user's factors more often than needed.
    """
    if threads is None:
        return int(np.clip(np.sqrt(ratings) // 256, _COLUMN_BANDS, 128))
    return max(_COLUMN_BANDS, 2 * min(threads, row_bands(ratings)))


def row_bands(ratings: int) -> int:
    return max(1, min(_ROW_BANDS, ratings // _FEWEST_PER_BAND), ratings // _MOST_PER_BAND)


def row_cuts(ratings: Ratings) -> Array:
    """The first user of each row band, then the number of users."""
    return balanced_cuts(ratings.indptr, row_bands(len(ratings)))


@dataclass(frozen=True, eq=False)
class ItemLayout:
    """The items as training orders them, in columns, cut into bands and those into partitions."""

    item_at: Array
    column_of: Array
    # Each column's number of ratings, over all processes.
    counts: Array
    # The first column of each band.
    cuts: Array
    # The first band of each partition, which can be trained by itself. Only a group has several.
    partition_bands: Array
    # The columns that this process initialises and saves.
    owned: slice

    @classmethod
    def of(cls, counts: Array, bands: int, clicks: bool = False) -> Self:
        """Bands have equal numbers of ratings, or for `clicks` equal numbers of items."""
        # Fibonacci hashing of the order by popularity makes any run of columns a fair sample.
        hashes = np.arange(len(counts), dtype=np.uint64) * np.uint64(0x9E3779B97F4A7C15)
        item_at = np.argsort(-counts, kind="stable")[np.argsort(hashes)]
        column_of = np.empty_like(item_at)
        column_of[item_at] = np.arange(len(counts))
        weights = np.ones(len(counts), bool) if clicks else counts[item_at]
        if clicks:
            bands = max(1, min(bands, len(counts) // _FEWEST_NEGATIVES))
        cuts = balanced_cuts(np.cumsum(np.append(0, weights)), bands)
        all_bands, all_columns = np.array([0, len(cuts) - 1]), slice(0, len(counts))
        return cls(item_at, column_of, counts[item_at], cuts, all_bands, all_columns)

    @property
    def partition_cuts(self) -> Array:
        return self.cuts[self.partition_bands]

    @property
    def bands(self) -> int:
        return len(self.cuts) - 1

    def addresses(self) -> Array:
        """Each item's band, then 16 bits of its column within that band."""
        band = np.searchsorted(self.cuts, self.column_of, "right") - 1
        return band << 16 | self.column_of - self.cuts[band]


def _are_half_stars(values: Array, threads: int | None) -> bool:
    """Whether twice each value fits a byte exactly."""

    def fit(span: tuple[int, int]) -> bool:
        part = values[slice(*span)]
        return bool(np.abs(part).max() < 64 and np.array_equal(np.rint(2 * part), 2 * part))

    blocks = spans(len(values), 1 << 16)
    return all(map(fit, blocks[:1])) and all(parallel_map(fit, blocks[1:], threads))


class BlockGrid:
    """The ratings, block by block, in 8 bytes each; 5 for stars and half stars, and 4 for clicks.

    `units` is the (offset, scale) to standardise values by; None leaves the values out.
    A standardised value is its entry of `values` x `decoding[0]` + `decoding[1]`.
    """

    def __init__(
        self,
        ratings: Ratings,
        layout: ItemLayout,
        units: tuple[float, float] | None,
        threads: int | None,
    ) -> None:
        indptr, self.layout = ratings.indptr, layout
        self.row_cuts = row_cuts(ratings)
        self.offsets = indptr[self.row_cuts]
        self.starts = np.empty((self.bands, layout.bands + 1), np.int64)
        self.places = np.empty(len(ratings), np.uint32)
        given = ratings.values if units else None
        given = read_only(np.empty(0, np.float32)) if given is None else given
        small = units is not None and _are_half_stars(given, threads)
        self.values = np.empty(len(given), np.int8 if small else np.float32)
        self.decoding = (0.5 / units[1], -units[0] / units[1]) if units and small else (1.0, 0.0)
        address = layout.addresses()

        def fill(band: int) -> None:
            starts, _, places, values = self.blocks(band)
            rows = indptr[self.row_cuts[band] : self.row_cuts[band + 1] + 1]
            if units is None:
                cpu.blocks.fill_blocks(
                    rows, ratings.indices, given, address, starts, places, values
                )
                return
            by_row, floats = np.empty_like(places), np.empty(len(places), np.float32)
            mixed = np.empty_like(floats)
            cpu.blocks.fill_blocks(rows, ratings.indices, given, address, starts, by_row, floats)
            cpu.blocks.interleave(starts, _INTERLEAVED, by_row, places)
            cpu.blocks.interleave(starts, _INTERLEAVED, floats.view("u4"), mixed.view("u4"))
            values[:] = 2 * mixed if small else (mixed - np.float64(units[0])) / units[1]

        parallel_map(fill, range(self.bands), threads)

    @property
    def bands(self) -> int:
        return len(self.row_cuts) - 1

    def rows(self, band: int) -> slice:
        return slice(self.row_cuts[band], self.row_cuts[band + 1])

    def blocks(self, band: int) -> tuple[Array, Array, Array, Array]:
        """A row band as kernels take it: block starts, column cuts, places, values."""
        part = slice(self.offsets[band], self.offsets[band + 1])
        return self.starts[band], self.layout.cuts, self.places[part], self.values[part]


@dataclass(frozen=True, eq=False)
class Step:
    """What a backend trains in one call: some row bands against one partition of the items."""

    bands: list[int]
    partition: int
    # Factors and state on the device: of all users, and of the partition's items.
    users: Rows
    items: Rows
    constants: tuple[np.float32, ...]
    # Names its random draws.
    key: tuple[int, ...]
    # No further band starts after so long.
    seconds: float


def run_blocks(
    train: Callable[[int, Turn], int],
    row_bands: Sequence[int],
    column_bands: Array,
    *,
    ordered: bool,
    threads: int | None,
    seconds: float = math.inf,
) -> list[bool]:
    """Has `train(row band, turn)` work through every block. Says which row bands were trained.

    `train` returns how many of the band's blocks are left. After `seconds` no further row band
    starts, except the first. With `ordered`, the result is that of one thread, and has no timer.
    """
    locks = aligned_zeros((int(column_bands.max()) + 1, CACHE_LINE // 8), np.int64)
    deadline, failed = math.inf if ordered else time.perf_counter() + seconds, False

    def train_band(ticket: int) -> bool:
        nonlocal failed
        if ticket and time.perf_counter() > deadline:
            return False
        pending, left = column_bands.copy(), len(column_bands)
        try:
            while left := train(row_bands[ticket], (locks, pending, left, ticket, ordered)):
                if failed:  # the lock that we wait for may never be released
                    return False
                time.sleep(1e-5)
        except BaseException:
            failed = True
            raise
        return True

    return parallel_map(train_band, range(len(row_bands)), threads)


class StepTimer:
    """Gives each step the time in which it should train `ratio` of its ratings (as Harp does).

    What one step misses, or trains too many, the next makes up for.
    """

    def __init__(self, ratio: float) -> None:
        self._ratio, self._owed, self._seconds_each = ratio, 0.0, 0.0

    def allow(self, ratings: int) -> float:
        if self._ratio == 1:
            return math.inf
        self._owed += self._ratio * ratings
        return max(self._owed, 0) * self._seconds_each

    def record(self, ratings: int, seconds: float) -> None:
        self._owed -= ratings
        if ratings:
            # The quickest recent step: one that waited for a core or a compiler says little.
            latest = seconds / ratings
            self._seconds_each = min(latest, 1.25 * self._seconds_each or latest)
