"""Writes rows of float32 as text that reads back to the same values.

Nine significant digits always identify a float32, and float64 arithmetic is exact enough to find
them. The fewest digits that still round to the same float32 are kept.
"""

from typing import Any

import numpy as np

from graphmill.base.arrays import Array
from graphmill.kernels.cpu.compiler import inline, kernel
from graphmill.kernels.cpu.primitives import select, unsigned

# The longest number is like -0.000123456789, and a delimiter follows it.
MOST_BYTES = 16
_BIAS = 60
_POWERS = np.array([float(f"1e{power}") for power in range(-_BIAS, _BIAS + 1)])
_WORDS = np.frombuffer(b"naninf", np.uint8)
_ZERO, _MINUS, _PLUS, _POINT, _E, _NEWLINE = b"0-+.e\n"


@inline
def _rounds_to(near: float, value: Any) -> Any:
    """With a margin, so that a parser's own rounding cannot tip the result."""
    return (np.float32(near * (1 - 1e-13)) == value) & (np.float32(near * (1 + 1e-13)) == value)


@inline
def _shortest(value: Any) -> tuple[Any, int]:
    """Nine digits, with as many zeros at the end as can be, and the first one's power of ten."""
    wide = np.float64(value)
    power = (((np.float64(wide).view(np.int64) >> 52) - 1023) * 1233) >> 12
    power += wide >= _POWERS[unsigned(_BIAS + power + 1)]
    scaled = wide * _POWERS[unsigned(_BIAS + 8 - power)]
    digits, back = np.rint(scaled), _POWERS[unsigned(_BIAS - 8 + power)]
    for unit in (10.0, 100.0, 1000.0):
        shorter = np.rint(scaled / unit) * unit
        digits = select(_rounds_to(shorter * back, value), shorter, digits)
    if digits >= 1e9:
        digits, power = 1e8, power + 1
    return unsigned(np.int64(digits)), power


@inline
def _write_digits(digits: Any, before_point: int, out: Array, at: int) -> int:
    """Writes nine digits, with a point after the first `before_point` if that is above 0."""
    ten, end = np.uint64(10), at + 9 + (before_point > 0)
    for place in range(8, -1, -1):
        rest = digits // ten
        out[unsigned(at + place + (0 < before_point <= place))] = _ZERO + (digits - rest * ten)
        digits = rest
    if before_point > 0:
        out[unsigned(at + before_point)] = _POINT
    while out[unsigned(end - 1)] == _ZERO:
        end -= 1
    return end - (out[unsigned(end - 1)] == _POINT)


@inline
def _write_number(value: Any, out: Array, at: int) -> int:
    out[unsigned(at)] = _MINUS
    at += value < 0
    size = abs(value)
    if size == 0:
        out[at] = _ZERO
        return at + 1
    if not size < np.inf:
        for i in range(3):
            out[at + i] = _WORDS[i + 3 * (size == np.inf)]
        return at + 3
    digits, power = _shortest(size)
    is_plain = -4 <= power < 9
    before_point = power + 1 if is_plain else 1
    if before_point <= 0:
        for i in range(5):
            out[unsigned(at + i)] = _POINT if i == 1 else _ZERO
        at += 2 - before_point
    at = _write_digits(digits, before_point, out, at)
    if not is_plain:
        out[at], out[at + 1] = _E, _MINUS if power < 0 else _PLUS
        out[at + 2], out[at + 3] = _ZERO + abs(power) // 10, _ZERO + abs(power) % 10
        at += 4
    return at


@kernel
def write_lines(heads: Array, head_offsets: Array, rows: Array, delimiter: int, out: Array) -> int:
    """Writes each row's head, its numbers and a newline, and returns the bytes written."""
    at = 0
    for row in range(len(rows)):
        for i in range(head_offsets[row], head_offsets[row + 1]):
            out[at] = heads[i]
            at += 1
        for column in range(rows.shape[1]):
            at = _write_number(rows[row, column], out, at)
            out[unsigned(at)] = delimiter
            at += 1
        out[at - 1] = _NEWLINE
    return at
