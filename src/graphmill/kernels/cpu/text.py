"""Reads a block of plain numbers in one pass, or cuts one of plain cells. Arrow reads any other.

A plain number has a minus or no sign, no leading zero, and fits 64 bits. With a decimal point it
has at most 15 digits, so that one division gives the nearest double (Clinger, 1990).
"""

import numpy as np
from numba.cpython.unsafe.numbers import trailing_zeros

from graphmill.base.arrays import Array
from graphmill.kernels.cpu.compiler import inline, kernel
from graphmill.kernels.cpu.lanes import bytes_equal
from graphmill.kernels.cpu.moves import count_ones
from graphmill.kernels.cpu.primitives import unsigned

_TAB, _NEWLINE, _SPACE, _MINUS, _POINT, _ZERO = 9, 10, 32, 45, 46, 48
_QUOTE, _HASH, _PERCENT = 34, 35, 37
_SHORT = 8


@kernel
def plain_numbers(data: Array, separator: int, digits: Array, places: Array) -> bool:
    """Fills digits[column, line], and `places` (zeros at first) with how many follow the point.

    `data` ends in a newline and has as many lines as `digits`. Returns whether all of it is plain.
    """
    at, (width, lines) = 0, digits.shape
    for line in range(lines):
        for column in range(width):
            negative = data[unsigned(at)] == _MINUS
            at += negative
            start, point, value = at, 0, np.uint64(0)
            while True:
                byte = data[unsigned(at)]
                digit = np.uint64(byte) - np.uint64(_ZERO)
                if digit <= np.uint64(9):
                    value = value * np.uint64(10) + digit
                elif byte == _POINT and not point:
                    point = at + 1
                else:
                    break
                at += 1
            whole = (point - 1 if point else at) - start
            if not 0 < whole <= 19 or np.int64(value) < 0 or (negative and not value):
                return False
            if data[unsigned(start)] == _ZERO and whole > 1:
                return False
            if point:
                if point == at or at - start > 16:
                    return False
                places[column, line] = at - point
            digits[column, line] = -np.int64(value) if negative else np.int64(value)
            if column == width - 1:
                if byte != _NEWLINE:
                    return False
            elif byte != separator and (separator != _SPACE or byte != _TAB):
                return False
            at += 1
    return True


@inline
def _marks(data: Array, at: int, byte: int) -> np.uint64:
    """A bit for each of up to 64 bytes from `at` on, set where it is `byte`."""
    if at + 64 <= len(data):
        return bytes_equal(data, at, byte)
    bits = np.uint64(0)
    for i in range(len(data) - at):
        bits |= np.uint64(data[at + i] == byte) << np.uint64(i)
    return bits


@kernel
def count_newlines(data: Array) -> int:
    lines = 0
    for at in range(0, len(data), 64):
        lines += count_ones(_marks(data, at, _NEWLINE))
    return lines


@kernel
def plain_cells(data: Array, separator: int, width: int, edges: Array) -> int:
    """Cell i lies between edges[i] and edges[i + 1]. Returns the number of rows, or 0 if not plain.

    Plain rows are one line of `width` cells, and are neither blank nor comments. Quotes may only
    stand around a whole cell. `data` ends in a newline, and `edges` is 8 longer.
    """
    edges[0], cells, lines, quotes = -1, 0, 0, 0
    for at in range(0, len(data), 64):
        newlines = _marks(data, at, _NEWLINE)
        bits = newlines | _marks(data, at, separator)
        lines, quotes = lines + count_ones(newlines), quotes + count_ones(_marks(data, at, _QUOTE))
        first, cells = cells, cells + count_ones(bits)
        for eight in range(first, cells, 8):  # which spares a mispredicted branch in most words
            for cell in range(8):
                edges[unsigned(eight + cell + 1)] = at + np.int64(trailing_zeros(bits))
                bits &= bits - np.uint64(1)
    if cells != lines * width:
        return 0
    for line in range(lines):
        at = edges[unsigned(line * width)] + 1
        while _may_be_blank(data[unsigned(at)], separator):
            at += 1
        first, last = data[unsigned(at)], data[unsigned(edges[unsigned((line + 1) * width)])]
        if first in (_NEWLINE, _HASH, _PERCENT) or last != _NEWLINE:
            return 0
    for cell in range(cells if quotes else 0):
        start, stop = edges[cell] + 1, edges[cell + 1] - 1
        if start < stop and data[unsigned(start)] == data[unsigned(stop)] == _QUOTE:
            quotes -= 2
    return 0 if quotes else int(lines)


@inline
def _may_be_blank(byte: int, separator: int) -> bool:
    if byte in (_HASH, _PERCENT):
        return False
    # These are the bytes of the no-break spaces in UTF-8.
    return byte in (separator, _SPACE, _TAB, _QUOTE, 0xC2, 0xA0, 0xE2, 0x80, 0x87, 0xAF)


@inline
def _within_quotes(data: Array, edges: Array, cell: int) -> tuple[int, int]:
    start, stop = edges[unsigned(cell)] + 1, edges[unsigned(cell + 1)]
    quoted = data[unsigned(start)] == _QUOTE
    return start + quoted, stop - quoted


@kernel
def column_text(data: Array, edges: Array, width: int, offsets: Array, packed: Array) -> None:
    """Packs every `width`th cell. `packed` is as long as `data`."""
    offsets[0] = filled = 0
    for row in range(len(offsets) - 1):
        start, stop = _within_quotes(data, edges, row * width)
        if stop - start <= _SHORT and start + _SHORT <= len(data):
            for at in range(_SHORT):  # a fixed count is quicker, and the next cell covers the rest
                packed[unsigned(filled + at)] = data[unsigned(start + at)]
        else:
            for at in range(stop - start):
                packed[unsigned(filled + at)] = data[unsigned(start + at)]
        filled += stop - start
        offsets[row + 1] = filled


@kernel
def column_integers(data: Array, edges: Array, width: int, gaps: bool, values: Array) -> bool:
    """Whether every `width`th cell is a plain integer or, with `gaps`, empty. That gives NaN."""
    for row in range(len(values)):
        start, stop = _within_quotes(data, edges, row * width)
        if gaps and start == stop:
            values[row] = np.nan
            continue
        negative, value = data[unsigned(start)] == _MINUS, 0
        first = start + negative
        if not 0 < stop - first <= 18 or (stop - start > 1 and data[unsigned(first)] == _ZERO):
            return False
        for at in range(first, stop):
            if not _ZERO <= data[unsigned(at)] <= _ZERO + 9:
                return False
            value = value * 10 + data[unsigned(at)] - _ZERO
        values[row] = -value if negative else value
    return True
