"""Sorts ratings into a grid of blocks, and locks blocks so that no two threads conflict.

A thread owns a band of rows until it has trained that band's blocks, so rows are never shared.
Each band of columns has a lock, which one thread holds at a time (after Zhuang et al., 2013).
A thread takes any block whose lock is free. In `ordered` mode it takes its blocks in sequence, and
a lock is free only for the next ticket, so any number of threads compute just what one would.

A rating's place is its row within the row band, then its column within the column band, in 16 bits
each.
"""

from typing import Any

import numpy as np

from graphmill.base.arrays import Array
from graphmill.kernels.cpu.compiler import inline, kernel
from graphmill.kernels.cpu.primitives import compare_and_swap, unsigned
from graphmill.kernels.cpu.random import draw, uniform
from graphmill.kernels.cpu.row_ranges import first_above

_HELD = -1
# About 0.1 ms of trying. After that the holder has probably lost its core, so we give up ours.
_TRIES = 1 << 14


@kernel
def count_columns(columns: Array, counts: Array) -> None:
    for i in range(len(columns)):
        counts[unsigned(columns[i])] += 1


@kernel
def find_pairs(indptr: Array, indices: Array, rows: Array, columns: Array, places: Array) -> None:
    """Where each pair lies in a CSR with sorted rows, or -1. A row below 0 has none."""
    for i in range(len(rows)):
        places[i] = -1
        if rows[i] >= 0:
            stop = indptr[rows[i] + 1]
            at = first_above(indices, indptr[rows[i]], stop, columns[i] - 1)
            if at < stop and indices[at] == columns[i]:
                places[i] = at


@kernel
def fill_blocks(
    indptr: Array,
    items: Array,
    values: Array,
    address: Array,
    starts: Array,
    places: Array,
    block_values: Array,
) -> None:
    """Sorts one row band of a CSR into blocks, each ordered by row, and fills in `starts`.

    An item's `address` is its column band, then 16 bits of column. `values` may be empty.
    """
    starts[:] = 0
    for i in range(indptr[0], indptr[-1]):
        starts[unsigned((address[unsigned(items[i])] >> 16) + 1)] += 1
    total = 0
    for band in range(1, len(starts)):
        starts[band], total = total, total + starts[band]
    for row in range(len(indptr) - 1):
        for i in range(indptr[row], indptr[row + 1]):
            where = address[unsigned(items[unsigned(i)])]
            cursor = unsigned((where >> 16) + 1)
            at = unsigned(starts[cursor])
            starts[cursor] += 1
            places[at] = row << 16 | where & 0xFFFF
            if len(values):
                block_values[at] = values[unsigned(i)]


@kernel
def interleave(starts: Array, ways: int, source: Array, out: Array) -> None:
    """Takes from `ways` runs of each block in turn, so that successive ratings differ in row."""
    for band in range(len(starts) - 1):
        start, stop = starts[band], starts[band + 1]
        run = (stop - start) // ways
        for way in range(ways):
            for i in range(run):
                out[unsigned(start + i * ways + way)] = source[unsigned(start + way * run + i)]
        for i in range(start + run * ways, stop):
            out[i] = source[i]


@inline
def row_of(place: Any) -> Any:
    return np.int64(place >> np.uint32(16))


@inline
def column_of(place: Any) -> Any:
    return np.int64(place & np.uint32(0xFFFF))


@inline
def take_block(locks: Array, pending: Array, left: int, ticket: int, ordered: bool) -> int:
    """Locks one of the last `left` pending column bands, and returns that band.

    It is moved in front of the others. Returns -1 if none comes free soon. Each lock has a row of
    `locks`, a cache line, to itself.
    """
    first, free = len(pending) - left, ticket if ordered else 0
    for attempt in range(_TRIES):
        at = first if ordered else first + attempt % left
        band = pending[at]
        if compare_and_swap(locks, band * locks.shape[1], free, _HELD) == free:
            pending[at], pending[first] = pending[first], band
            return band
    return -1


@inline
def release_block(locks: Array, band: int, ticket: int, ordered: bool) -> None:
    compare_and_swap(locks, band * locks.shape[1], _HELD, ticket + 1 if ordered else 0)


@kernel
def digest(stream: Any, first: int, indptr: Array, words: Array) -> Any:
    """The sum of a hash of each row's number, from `first` on, and its words in order."""
    total = np.uint64(0)
    for row in range(len(indptr) - 1):
        own = draw(stream, first + row)
        for i in range(indptr[row], indptr[row + 1]):
            total += draw(draw(own, i - indptr[row]), np.int64(words[unsigned(i)]))
    return total


@kernel
def hold_out(
    stream: Any, share: float, indptr: Array, columns: Array, column_counts: Array, held: Array
) -> None:
    """Marks `share` of the ratings at random, but never the last that a row or column has left."""
    for row in range(len(indptr) - 1):
        left = indptr[row + 1] - indptr[row]
        for i in range(indptr[row], indptr[row + 1]):
            column = unsigned(columns[i])
            held[i] = uniform(draw(stream, i)) < share and left > 1 and column_counts[column] > 1
            if held[i]:
                left -= 1
                column_counts[column] -= 1
