"""Cuts lines into cells, and turns cells into integers, decimals or packed text.

A cell is a (start, stop) span of the block. The block ends in a newline, which stops every scan.
These loops take only what is plain; whatever is odd they flag, and Python decides. Decimals use
Clinger's exact case (1990): digits below 2^53, times or over a power of ten that a double holds.
"""

from typing import Any

import numpy as np

from graphmill.base.arrays import Array
from graphmill.kernels.cpu.bytewise import (
    bytes_at_most,
    bytes_equal,
    digits_at,
    lowest_bit,
    non_digits,
    value_of,
)
from graphmill.kernels.cpu.compiler import inline, kernel
from graphmill.kernels.cpu.primitives import unsigned

_TAB, _NEWLINE, _SPACE, _QUOTE, _HASH, _PERCENT = 9, 10, 32, 34, 35, 37
_PLUS, _MINUS, _ZERO, _COLON, _E = 43, 45, 48, 58, 101
_POWERS = np.array([float(10**power) for power in range(23)])


@inline
def _is_blank(byte: Any) -> Any:
    return (byte == _SPACE) | (byte == _TAB)


@inline
def _is_mark(byte: Any) -> Any:
    return (byte == _HASH) | (byte == _PERCENT)


@inline
def _line_end(data: Array, at: Any) -> Any:
    while data[unsigned(at)] != _NEWLINE:
        at += 1
    return at


@inline
def _is_digit(byte: Any) -> Any:
    return (byte >= _ZERO) & (byte <= _ZERO + 9)


@inline
def _repeats(data: Array, at: Any, header: Array) -> Any:
    """Whether the line at `at` is the header, which has a newline at its end and nowhere else."""
    same = 0
    while same < len(header) and data[unsigned(at + same)] == header[unsigned(same)]:
        same += 1
    return same > 0 and same == len(header)


@inline
def _closing_quote(data: Array, at: Any, one_line: Any) -> Any:
    """Where the quote at `at` closes, and how many newlines lie between; -1 if it stays open."""
    newlines, at = 0, at + 1
    while at < len(data):
        byte = data[unsigned(at)]
        if byte == _QUOTE:
            if data[unsigned(at + 1)] != _QUOTE:
                return at, newlines
            at += 1
        elif byte == _NEWLINE:
            if one_line:
                break
            newlines += 1
        at += 1
    return -1, 0


@kernel
def split(
    data: Array,
    separator: int,
    width: int,
    padded: bool,
    numeric: bool,
    final: bool,
    header: Array,
    spans: Array,
    rows: Array,
) -> tuple[int, int, int, int]:
    """Fills `spans` with each cell's start and stop, and `rows` with each row's first cell, count
    of cells and line. The count is 0 for a quote that never closes.

    A space as `separator` means runs of blanks, and a colon means two. Empty cells beyond `width`
    are dropped; if `padded`, a row may lack its last. Blank rows, comments and repeats of `header`
    give no row. Unless `final`, it stops at a row whose quote is still open.
    Returns the rows, lines and bytes done, and the comments among them.
    """
    at = line = count = cell = comments = 0
    between = separator
    while at < len(data):
        begin, first, newlines, filled, unclosed = at, cell, 0, False, False
        byte = data[unsigned(at)]
        if _repeats(data, at, header):
            at, line = at + len(header), line + 1
            continue
        marked = False
        if byte <= _PERCENT:
            lead = at
            while data[unsigned(lead)] == _SPACE:
                lead += 1
            marked = _is_mark(data[unsigned(lead)])
            if marked:  # "#python" and "#N/A" may be ids, which the rest of the line will show
                after = data[unsigned(lead + 1)]
                surely = numeric & ((between == _SPACE) | _is_digit(after))
                if surely or _is_blank(after) or _is_mark(after) or after == _NEWLINE:
                    at, line, comments = _line_end(data, lead) + 1, line + 1, comments + 1
                    continue
        while True:
            byte = data[unsigned(at)]
            start = stop = -1
            if byte <= _HASH:
                while byte == _SPACE or (byte == _TAB and between != _TAB):
                    at += 1
                    byte = data[unsigned(at)]
                if between == _SPACE:
                    if byte == _HASH and cell > first and _is_blank(data[unsigned(at + 1)]):
                        at, byte = _line_end(data, at), np.uint8(_NEWLINE)
                    if byte == _NEWLINE:
                        break
                if byte == _QUOTE:
                    close, inside = _closing_quote(data, at, between == _SPACE)
                    if close >= 0:
                        end = close + 1
                        while between != _SPACE and data[unsigned(end)] == _SPACE:
                            end += 1
                        after = data[unsigned(end)]
                        ends = (after == between) | (after == _NEWLINE)
                        if ends or (after == _TAB and between == _SPACE):
                            start, stop, at, newlines = at + 1, close, end, newlines + inside
                    elif between != _SPACE:
                        if not final:
                            return count, line, begin, comments
                        at, unclosed = _line_end(data, at), True
                        break
            if start < 0:
                start = at
                if between == _SPACE:
                    while byte > _SPACE or not (_is_blank(byte) or byte == _NEWLINE):
                        at += 1
                        byte = data[unsigned(at)]
                elif between == _COLON:
                    while byte != _NEWLINE and (byte != _COLON or data[unsigned(at + 1)] != _COLON):
                        at += 1
                        byte = data[unsigned(at)]
                else:
                    while byte != between and byte != _NEWLINE:
                        at += 1
                        byte = data[unsigned(at)]
                stop = at
                while stop > start and _is_blank(data[unsigned(stop - 1)]):
                    stop -= 1
            spans[unsigned(cell), 0], spans[unsigned(cell), 1] = start, stop
            cell, filled = cell + 1, filled | (stop > start)
            if data[unsigned(at)] == _NEWLINE:
                break
            at += 1
            if between == _COLON and data[unsigned(at)] == _COLON:
                at += 1
        if cell - first != width and width > 0:
            while cell - first > width and spans[cell - 1, 0] == spans[cell - 1, 1]:
                cell -= 1
            if padded and filled and cell - first == width - 1:
                spans[cell, 0], spans[cell, 1] = at, at
                cell += 1
            # Among numbers, spaces typed for a tab can mean nothing else.
            typed = numeric and between == _TAB and _is_digit(data[unsigned(begin)])
            if typed and cell - first < width and not unclosed:
                at, cell, between = begin, first, _SPACE
                continue
        if marked and width > 0:
            second = data[unsigned(spans[min(first + 1, cell - 1), 0])]
            if cell - first != width or (numeric and not _is_digit(second)):
                filled, unclosed, comments = False, False, comments + 1
        if filled or unclosed:
            row = unsigned(count)
            rows[row, 0], rows[row, 1], rows[row, 2] = first, 0 if unclosed else cell - first, line
            count += 1
        else:
            cell = first
        at, line, between = at + 1, line + 1 + newlines, separator
    return count, line, at, comments


@kernel
def split_plain(data: Array, separator: int, width: int, header: Array, spans: Array) -> int:
    """`split` for a block whose every line has `width` cells and which has no quote, comment,
    header or stray blank. Returns the rows, or -1 if the block is not so plain."""
    cell = start = lines = 0
    for at in range(0, len(data), 64):
        # The last stretch overlaps the one before, whose bits are shifted out.
        base = min(at, len(data) - 64)
        seen = unsigned(at - base)
        breaks = bytes_equal(data, base, _NEWLINE) >> seen
        ends = breaks | bytes_equal(data, base, separator) >> seen
        if (bytes_at_most(data, base, _PERCENT) >> seen) & ~ends:
            return -1
        while breaks:
            breaks, lines = breaks & (breaks - np.uint64(1)), lines + 1
        while ends:
            stop = at + lowest_bit(ends)
            spans[unsigned(cell), 0], spans[unsigned(cell), 1] = start, stop
            ends, cell, start = ends & (ends - np.uint64(1)), cell + 1, stop + 1
    if cell != lines * width:
        return -1
    for first in range(0, cell, width):
        start, stop = spans[unsigned(first), 0], spans[unsigned(first + width - 1), 1]
        if (
            data[unsigned(stop)] != _NEWLINE
            or stop - start < width
            or _repeats(data, start, header)
        ):
            return -1
    if separator == _SPACE:  # where two in a row are one separator, not an empty cell
        for each in range(cell):
            if spans[unsigned(each), 0] == spans[unsigned(each), 1]:
                return -1
    return lines


@kernel
def integers(data: Array, spans: Array, first: Array, column: int, out: Array) -> int:
    """Reads cells `first + column` as integers that read back as written.

    Returns the bits of all magnitudes, or-ed together; or -1 at a cell that is anything else.
    """
    bits = np.uint64(0)
    for i in range(len(first)):
        cell = unsigned(first[i] + column)
        start, stop = np.int64(spans[cell, 0]), np.int64(spans[cell, 1])
        if start == stop:
            return -1
        negative = data[unsigned(start)] == _MINUS
        start += negative
        if not 0 < stop - start <= 19:
            return -1
        if data[unsigned(start)] == _ZERO and (negative or stop - start > 1):
            return -1
        value = odd = np.uint64(0)
        if stop + 8 <= len(data):
            count = ((stop - start - 1) & 7) + 1
            while start < stop:
                digits = digits_at(data, start, count)
                value, odd = value * np.uint64(10**8) + value_of(digits), odd | non_digits(digits)
                start, count = start + count, np.int64(8)
        while start < stop:
            digit = np.uint64(data[unsigned(start)]) - np.uint64(_ZERO)
            value, odd, start = value * np.uint64(10) + digit, odd | np.uint64(digit > 9), start + 1
        if odd or np.int64(value) < 0:
            return -1
        bits |= value
        out[i] = -np.int64(value) if negative else np.int64(value)
    return np.int64(bits)  # type: ignore[return-value]


@kernel
def decimals(
    data: Array, spans: Array, first: Array, column: int, point: int, out: Array
) -> tuple[int, int]:
    """Reads cells as doubles, exactly. An empty cell gives NaN, and one left to Python infinity.

    Returns how many there are of each.
    """
    empty = left = 0
    for i in range(len(first)):
        cell = unsigned(first[i] + column)
        at, stop = np.int64(spans[cell, 0]), np.int64(spans[cell, 1])
        if at == stop:
            out[i], empty = np.nan, empty + 1
            continue
        negative = data[unsigned(at)] == _MINUS
        at += negative
        if 0 < stop - at <= 8 and at + 8 <= len(data):
            word = digits_at(data, at, stop - at)
            odd = non_digits(word)
            # The digits before the one odd byte, if there is one, move up into its place.
            place = lowest_bit(odd) >> 3
            before = ((odd >> np.uint64(7)) - np.uint64(1)) * np.uint64(odd != 0)
            mark = (odd >> np.uint64(7)) * np.uint64(255)
            is_point = word & mark == (odd >> np.uint64(7)) * np.uint64(point ^ _ZERO)
            if is_point & (odd & (odd - np.uint64(1)) == 0) & (stop - at > (odd != 0)):
                word = (word & ~(before | mark)) | (word & before) << np.uint64(8)
                size = np.int64(value_of(word)) / _POWERS[unsigned(max(0, 7 - place))]
                out[i] = -size if negative else size
                continue
        value: Any = 0
        digits = power = 0
        fraction = False
        while at < stop:
            digit = np.int64(data[unsigned(at)]) - _ZERO
            if 0 <= digit <= 9:
                value, digits, power = value * 10 + digit, digits + 1, power - fraction
            elif digit + _ZERO == point and not fraction:
                fraction = True
            else:
                break
            at += 1
        if stop - at == 4 and data[unsigned(at)] | 32 == _E:
            sign = data[unsigned(at + 1)]
            tens, ones = data[at + 2] - _ZERO, data[at + 3] - _ZERO
            if ((sign == _PLUS) | (sign == _MINUS)) and 0 <= tens <= 9 and 0 <= ones <= 9:
                power, at = power + (1 if sign == _PLUS else -1) * (10 * tens + ones), stop
        if at < stop or not 0 < digits <= 18 or value >= 2**53 or abs(power) > 22:
            out[i], left = np.inf, left + 1
        else:
            size = value * _POWERS[power] if power >= 0 else value / _POWERS[-power]
            out[i] = -size if negative else size
    return empty, left


@kernel
def pack(
    data: Array, spans: Array, first: Array, column: int, quoted: bool, offsets: Array, out: Array
) -> None:
    """Copies cells end to end, as Arrow keeps text. If `quoted`, "" within quotes becomes "."""
    end = offsets[0] = 0
    for i in range(len(first)):
        cell = unsigned(first[i] + column)
        at, stop = np.int64(spans[cell, 0]), np.int64(spans[cell, 1])
        escaped = quoted and at > 0 and data[unsigned(at - 1)] == _QUOTE
        if not escaped:  # below, each byte's address has to wait for the byte before
            for j in range(stop - at):
                out[unsigned(end + j)] = data[unsigned(at + j)]
            at, end = stop, end + stop - at  # type: ignore[assignment]
        while at < stop:
            byte = out[unsigned(end)] = data[unsigned(at)]
            at, end = at + 1 + (byte == _QUOTE), end + 1
        offsets[i + 1] = end
