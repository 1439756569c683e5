"""Moves arrays between NumPy and Arrow by their buffers.

PyArrow's own conversions import pandas wherever it is installed, which takes longer than reading a
small file.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from graphmill.base.arrays import Array

# Trimmed from around a value that is read. The last three are no-break spaces.
BLANKS = " \t\u00a0\u2007\u202f"


def from_numbers(numbers: Array) -> Any:
    import pyarrow as pa

    numbers = np.ascontiguousarray(numbers, numbers.dtype.newbyteorder("="))
    if numbers.dtype == bool:
        bits = np.packbits(numbers, bitorder="little")
        return pa.Array.from_buffers(pa.bool_(), len(numbers), [None, pa.py_buffer(bits)])
    kind = pa.from_numpy_dtype(numbers.dtype)
    return pa.Array.from_buffers(kind, len(numbers), [None, pa.py_buffer(numbers)])


def to_numbers(values: Any) -> Array:
    """Integers, floats or booleans as a read-only array. A null's place holds any value."""
    import pyarrow as pa

    values = whole(values)
    if pa.types.is_boolean(values.type):
        return to_numbers(values.cast(pa.uint8())).view(bool)
    signed = pa.types.is_signed_integer(values.type)
    letter = "f" if pa.types.is_floating(values.type) else "i" if signed else "u"
    dtype = np.dtype(f"{letter}{values.type.byte_width}")
    buffer = values.buffers()[1] if len(values) else b""
    array = np.frombuffer(buffer, dtype, len(values), values.offset * dtype.itemsize * bool(buffer))
    array.flags.writeable = False
    return array


def from_packed(offsets: Array, data: Any) -> Any:
    """Text from UTF-8 bytes and the int64 offsets between its values."""
    import pyarrow as pa

    buffers = [None, pa.py_buffer(offsets), pa.py_buffer(data)]
    return pa.Array.from_buffers(pa.large_string(), len(offsets) - 1, buffers)


def to_packed(text: Any) -> tuple[Array, Array]:
    """The reverse of `from_packed`."""
    if not len(text):
        return np.zeros(1, np.int64), np.empty(0, np.uint8)
    _, offsets, data = text.buffers()
    ends = np.frombuffer(offsets, np.int64, len(text) + 1, 8 * text.offset)
    return ends, np.frombuffer(data or b"", np.uint8)


def from_strings(strings: Sequence[str]) -> Any:
    encoded = [string.encode(errors="backslashreplace") for string in strings]
    return from_packed(np.cumsum([0, *map(len, encoded)], dtype=np.int64), b"".join(encoded))


def whole(values: Any) -> Any:
    """One array, from a chunked one."""
    import pyarrow as pa

    if not isinstance(values, pa.ChunkedArray):
        return values
    if values.num_chunks <= 1:
        return values.chunk(0) if values.num_chunks else pa.nulls(0, values.type)
    return pa.concat_arrays(values.chunks)


def as_text(values: Any) -> Any:
    """Integers or Arrow values as large strings, chunked if they were."""
    import pyarrow as pa

    values = from_numbers(values) if isinstance(values, np.ndarray) else values
    return values if values.type == pa.large_string() else values.cast(pa.large_string())


def take(values: Any, rows: Array) -> Any:
    return values.take(from_numbers(rows))


def table(columns: dict[str, Any]) -> Any:
    """From columns that are Arrow's already, or NumPy numbers."""
    import pyarrow as pa

    arrays = [from_numbers(c) if isinstance(c, np.ndarray) else c for c in columns.values()]
    return pa.Table.from_arrays(arrays, list(columns))


def joined(*parts: Any) -> Any:
    """Columns and plain strings, end to end in each row."""
    import pyarrow.compute as pc

    texts = [from_strings([p])[0] if isinstance(p, str) else as_text(p) for p in (*parts, "")]
    return whole(pc.binary_join_element_wise(*texts))
