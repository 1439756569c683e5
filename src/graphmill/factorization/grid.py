"""The grid of blocks: bands of rows by bands of columns, balanced by their number of ratings.

Row bands and the order of columns follow from the data alone, so a checkpoint fits any number of
threads. Any run of column bands is one slice of the item factors, and can be trained by itself.
"""

import itertools
from dataclasses import dataclass
from typing import Self

import numpy as np

from graphmill.base.arrays import Array, read_only
from graphmill.base.threads import parallel_map, spans
from graphmill.factorization.ratings import Ratings
from graphmill.kernels import cpu

# A place within a band takes 16 bits.
_WIDEST = 1 << 16
# Enough row bands to feed many threads, each from a tenth of a millisecond to tens of them long.
_ROW_BANDS, _FEWEST_PER_BAND, _MOST_PER_BAND = 128, 1 << 12, 1 << 20
_COLUMN_BANDS = 8
# A click is ranked against the items of its own band, which must therefore stand for them all.
_FEWEST_RIVALS = 200
_INTERLEAVED = 4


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


@dataclass(frozen=True, eq=False)
class Columns:
    """Items in the order that training keeps them in, cut into bands."""

    item_at: Array
    column_of: Array
    cuts: Array
    # For clicks, the columns that may be drawn as negatives, ascending.
    negatives: Array

    @classmethod
    def of(cls, counts: Array, bands: int, is_negative: Array | None = None) -> Self:
        # Steps of the golden ratio through the items by popularity: any run is a fair sample.
        spread = np.arange(len(counts), dtype=np.uint64) * np.uint64(0x9E3779B97F4A7C15)
        item_at = np.argsort(-counts, kind="stable")[np.argsort(spread)]
        column_of = np.empty_like(item_at)
        column_of[item_at] = np.arange(len(counts))
        weights, negatives = counts[item_at], np.empty(0, np.int64)
        if is_negative is not None:
            weights = is_negative[item_at]
            negatives = np.flatnonzero(weights)
            bands = max(1, min(bands, len(negatives) // _FEWEST_RIVALS))
        cuts = balanced_cuts(np.cumsum(np.append(0, weights)), bands)
        return cls(item_at, column_of, cuts, negatives)

    @property
    def bands(self) -> int:
        return len(self.cuts) - 1

    def addresses(self) -> Array:
        """Each item's band, then 16 bits of its column within that band."""
        band = np.searchsorted(self.cuts, self.column_of, "right") - 1
        return band << 16 | self.column_of - self.cuts[band]


def _are_small_halves(values: Array, threads: int | None) -> bool:
    """Whether twice each value fits a byte exactly."""

    def fit(span: tuple[int, int]) -> bool:
        part = values[slice(*span)]
        return bool(np.abs(part).max() < 64 and np.array_equal(np.rint(2 * part), 2 * part))

    blocks = spans(len(values), 1 << 16)
    return all(map(fit, blocks[:1])) and all(parallel_map(fit, blocks[1:], threads))


class Grid:
    """The ratings, block by block, in 8 bytes each; 5 for stars and half stars, and 4 for clicks.

    `units` is the (offset, scale) to standardise values by; None leaves the values out.
    A standardised value is its entry of `values` x `decoding[0]` + `decoding[1]`.
    """

    def __init__(
        self,
        ratings: Ratings,
        columns: Columns,
        units: tuple[float, float] | None,
        threads: int | None,
    ) -> None:
        indptr, self.columns = ratings._indptr, columns
        self.row_cuts = balanced_cuts(indptr, row_bands(len(ratings)))
        self.offsets = indptr[self.row_cuts]
        self.starts = np.empty((self.bands, columns.bands + 1), np.int64)
        self.places = np.empty(len(ratings), np.uint32)
        given = ratings._values if units else None
        given = read_only(np.empty(0, np.float32)) if given is None else given
        small = units is not None and _are_small_halves(given, threads)
        self.values = np.empty(len(given), np.int8 if small else np.float32)
        self.decoding = (0.5 / units[1], -units[0] / units[1]) if units and small else (1.0, 0.0)
        address = columns.addresses()

        def fill(band: int) -> None:
            starts, _, places, values = self.blocks(band)
            rows = indptr[self.row_cuts[band] : self.row_cuts[band + 1] + 1]
            if units is None:
                cpu.blocks.deal(rows, ratings._columns, given, address, starts, places, values)
                return
            by_row, mixed = (
                (np.empty_like(places), np.empty(len(places), "f4")),
                np.empty(len(places), "f4"),
            )
            cpu.blocks.deal(rows, ratings._columns, given, address, starts, *by_row)
            for source, out in zip(by_row, (places, mixed), strict=True):
                cpu.blocks.interleave(starts, _INTERLEAVED, source.view("u4"), out.view("u4"))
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
        return self.starts[band], self.columns.cuts, self.places[part], self.values[part]
