"""Copies chosen rows of a table, of any type, into consecutive rows.

The reads are random, so each line copied prefetches a line of a later row. Taking turns like that
keeps reads and writes both under way; prefetching a whole row at once was a quarter slower. A large
result would only push everything else out of the cache, so it is written with streaming stores,
which also spare reading each line before overwriting it.

A cache of rows is indexed by one word per 32 rows: in the low half, a bit for each row that it
holds; in the high half, how many it holds before these. That is small enough to stay in cache.
"""

from typing import Any

import numpy as np

from graphmill.base.arrays import Array
from graphmill.kernels.cpu.compiler import inline, kernel
from graphmill.kernels.cpu.moves import (
    ask_for_pages,
    count_ones,
    drain,
    move_1,
    move_4,
    move_8,
    move_32,
    stream_4,
    stream_16,
)
from graphmill.kernels.cpu.primitives import prefetch, prefetch_once, unsigned

_BYTES_AHEAD, TAKE_AHEAD = 5120, 128


@inline
def take_span(
    values: Array | None, places: Array, start: int, stop: int, known: int, out: Array
) -> None:
    """out[start:stop] = values[places[start:stop]], looking ahead within the `known` places.

    A prefetch holds its place in the processor until its page is looked up, which in a large array
    takes longer than the read. Lookups overlap only in a loop that does nothing else.
    """
    if values is not None:
        for i in range(start, stop):
            prefetch(values, places[unsigned(min(i + TAKE_AHEAD, known - 1))])
            out[unsigned(i)] = values[unsigned(places[unsigned(i)])]


@kernel
def take(values: Array, places: Array, out: Array) -> None:
    """out = values[places], for rows of one number; `out` may be `places` itself."""
    take_span(values, places, 0, len(places), len(places), out)


@inline
def _slot(index: Array, row: Any) -> Any:
    """A row's place in the cache, or -1."""
    if len(index) == 0:
        return -1
    word, bit = index[unsigned(row >> 5)], np.uint64(1) << unsigned(row & 31)
    before = np.int64(word >> np.uint64(32)) + count_ones(word & (bit - np.uint64(1)))
    return before if word & bit else -1


@inline
def _stream_row(
    source: Array, start: Any, out: Array, place: Any, width: int, later: Array, later_start: Any
) -> None:
    done = line = 0
    while (place + done) & 15 and done < width:
        stream_4(source, start + done, out, place + done)
        done += 4
    while done + 64 <= width:
        prefetch_once(later, later_start + line)
        line += 64
        for _ in range(4):
            stream_16(source, start + done, out, place + done)
            done += 16
    while line < width + 63:
        prefetch_once(later, later_start + min(line, width - 1))
        line += 64
    while done + 16 <= width:
        stream_16(source, start + done, out, place + done)
        done += 16
    while done < width:
        stream_4(source, start + done, out, place + done)
        done += 4


@inline
def _copy_row(
    source: Array, start: Any, out: Array, place: Any, width: int, later: Array, later_start: Any
) -> None:
    """The last move overlaps the one before it, so no width needs a loop over bytes."""
    prefetch(later, later_start)
    prefetch(later, later_start + width - 1)
    if width >= 32:
        done = 0
        while done < width - 32:
            prefetch(later, later_start + done + 32)
            move_32(source, start + done, out, place + done)
            done += 32
        move_32(source, start + width - 32, out, place + width - 32)
    elif width >= 8:
        for done in (0, min(8, width - 8), min(16, width - 8), width - 8):
            move_8(source, start + done, out, place + done)
    elif width >= 4:
        for done in (0, width - 4):
            move_4(source, start + done, out, place + done)
    else:
        for done in (0, width >> 1, width - 1):
            move_1(source, start + done, out, place + done)


@kernel
def gather(
    rows: Array, cache: Array, index: Array, width: int, wanted: Array, out: Array, streaming: bool
) -> None:
    """`rows`, `cache` and `out` are bytes, `width` a row. `index` is empty without a cache.

    Streaming needs a width that divides by 4, and `out` aligned to 16 bytes.
    """
    ahead = max(1, min(48, _BYTES_AHEAD // width))
    for i in range(len(wanted)):
        row = np.int64(wanted[unsigned(min(i + ahead, len(wanted) - 1))])
        slot = _slot(index, row)
        later, later_start = (rows, row * width) if slot < 0 else (cache, slot * width)
        row = np.int64(wanted[i])
        slot = _slot(index, row)
        source, start = (rows, row * width) if slot < 0 else (cache, slot * width)
        if streaming:
            _stream_row(source, start, out, i * width, width, later, later_start)
        else:
            _copy_row(source, start, out, i * width, width, later, later_start)
    drain()


@kernel
def request(address: int, page: int, index: Array, width: int, wanted: Array) -> None:
    """Has the system start reading every uncached row of a mapped file, all at once. Faults
    would read them one after another."""
    for row in wanted:
        if _slot(index, np.int64(row)) < 0:
            start = address + np.int64(row) * width
            ask_for_pages(start - start % page, start % page + width)
