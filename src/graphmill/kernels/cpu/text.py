"""Reads a block of lines that holds only plain numbers, in one pass. Arrow reads any other block.

A plain number has a minus or no sign, no leading zero, and fits 64 bits. With a decimal point it
has at most 15 digits, so that one division gives the nearest double (Clinger, 1990).
"""

import numpy as np

from graphmill.base.arrays import Array
from graphmill.kernels.cpu.compiler import kernel
from graphmill.kernels.cpu.primitives import unsigned

_TAB, _NEWLINE, _SPACE, _MINUS, _POINT, _ZERO = 9, 10, 32, 45, 46, 48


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
