"""Looks at many bytes of text at once: 64 for separators, and 8 for digits.

Separators become a bit mask, as in simdjson (Langdale and Lemire, 2019). Eight digits become a
number in three multiplications. Words are little-endian, as on every machine that Numba runs on.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types

from graphmill.base.arrays import Array
from graphmill.kernels.cpu.compiler import inline
from graphmill.kernels.cpu.primitives import _address, _primitive, unsigned

_BYTES = ir.VectorType(ir.IntType(8), 64)
_ONES = 0x0101010101010101


def _masker(comparison: str) -> Any:
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        address = _address(context, builder, signature, values, checked_span=64)
        text = builder.load(builder.bitcast(address, _BYTES.as_pointer()), align=1)
        byte = builder.insert_element(_BYTES(None), values[2], ir.IntType(32)(0))
        every = builder.shuffle_vector(byte, byte, ir.VectorType(ir.IntType(32), 64)(None))
        return builder.bitcast(builder.icmp_unsigned(comparison, text, every), ir.IntType(64))

    def mask(typing: Any, data: Any, offset: Any, byte: Any) -> Any:
        return types.uint64(data, offset, types.uint8), emit

    return _primitive(mask)


# (data, offset, byte): a bit for each of 64 bytes, set where it equals, or is at most, `byte`.
bytes_equal = _masker("==")
bytes_at_most = _masker("<=")


@_primitive
def lowest_bit(typing: Any, bits: Any) -> Any:
    """The place of the lowest bit that is set, or 64."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.cttz(values[0], ir.IntType(1)(0))

    return types.int64(types.uint64), emit


@_primitive
def _word(typing: Any, data: Any, offset: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        address = _address(context, builder, signature, values, checked_span=8)
        return builder.load(builder.bitcast(address, ir.IntType(64).as_pointer()), align=1)

    return types.uint64(data, offset), emit


@inline
def digits_at(data: Array, start: Any, count: Any) -> Any:
    """1 to 8 bytes, each less "0", behind leading zeros. Eight bytes from `start` must exist."""
    return (_word(data, start) ^ np.uint64(48 * _ONES)) << unsigned(64 - 8 * count)


@inline
def non_digits(digits: Any) -> Any:
    """The top bit of every byte that is above 9."""
    return (((digits & np.uint64(127 * _ONES)) + np.uint64(118 * _ONES)) | digits) & np.uint64(
        128 * _ONES
    )


@inline
def value_of(digits: Any) -> Any:
    """Joins neighbouring digits, then pairs, then fours."""
    digits = (digits * np.uint64(10 << 8 | 1)) >> np.uint64(8) & np.uint64(0x00FF00FF00FF00FF)
    digits = (digits * np.uint64(100 << 16 | 1)) >> np.uint64(16) & np.uint64(0x0000FFFF0000FFFF)
    return (digits * np.uint64(10_000 << 32 | 1)) >> np.uint64(32)
