"""Makes the arrays that kernels work on, and checks a caller's arrays before they reach one."""

import contextlib
import ctypes
import math
import os
import zlib
from typing import Any

import numpy as np
import numpy.typing as npt

from graphmill.base import cgroups
from graphmill.base.errors import InputError, quote
from graphmill.base.mapped import in_blocks
from graphmill.base.messages import in_bytes

Array = npt.NDArray[Any]

LANES = 16
CACHE_LINE = 64


def padded_width(dim: int) -> int:
    """`dim` rounded up to whole vectors of 16 floats, each one cache line."""
    return -(-dim // LANES) * LANES


def index_type(count: int) -> np.dtype[Any]:
    """32 bits where indices below `count` fit them, else 64."""
    return np.dtype(np.int32 if count < 2**31 else np.int64)


def aligned_zeros(
    shape: int | tuple[int, ...], dtype: npt.DTypeLike = np.float32, alignment: int = CACHE_LINE
) -> Array:
    """Zeros that start on a cache line, or on another multiple of bytes."""
    size = math.prod(shape if isinstance(shape, tuple) else (shape,)) * np.dtype(dtype).itemsize
    raw = np.zeros(size + alignment, np.uint8)
    start = -raw.ctypes.data % alignment
    return raw[start : start + size].view(dtype).reshape(shape)


def aligned_empty(rows: int, width: int) -> Array:
    """float32 that starts on a cache line, so that no vector straddles two."""
    raw = np.empty(rows * width + LANES, np.float32)
    start = -raw.__array_interface__["data"][0] % CACHE_LINE // 4
    return raw[start : start + rows * width].reshape(rows, width)


def read_only(array: Array) -> Array:
    """A view that cannot be written. Mapped and owned arrays then share one compiled kernel."""
    view = np.asarray(array).view()
    view.flags.writeable = False
    return view


def as_array(values: Any, name: str) -> Array:
    """A list, array, Series or CPU tensor as an array, without a copy where possible."""
    if hasattr(values, "detach"):
        values = values.detach().cpu()
        values = (values.float() if str(values.dtype) == "torch.bfloat16" else values).numpy()
    try:
        return np.asarray(values)
    except (ValueError, TypeError) as error:
        raise InputError(f"{name} is not an array of numbers: {error}") from None


def type_name(dtype: np.dtype[Any]) -> str:
    """For messages: "text" in place of NumPy's "str320". The types of numbers keep their names."""
    words = {"UST": "text", "M": "date", "m": "duration", "V": "record"}
    return next((word for kinds, word in words.items() if dtype.kind in kinds), dtype.name)


def as_integers(values: Any, name: str) -> Array:
    """A contiguous one-dimensional int32 or int64 array; those two types are not copied."""
    array = as_array(values, name)
    if array.ndim != 1:
        raise InputError(f"{name} has shape {array.shape}, but must have one dimension.")
    if not len(array):
        return np.empty(0, np.int64)
    if array.dtype.kind not in "iu":
        raise InputError(
            f"{name} holds {type_name(array.dtype)} values such as {quote(array[0])}, "
            "but must hold integers."
        )
    if array.dtype == np.uint64 and array.max() >= 2**63:
        raise InputError(f"{name} holds {array.max()}, which is beyond a signed 64-bit integer.")
    return np.ascontiguousarray(array, np.int32 if array.dtype == np.int32 else np.int64)


def as_indices(values: Any, count: int, name: str, things: str = "nodes") -> Array:
    """`as_integers`, with every value in 0..count-1."""
    array = as_integers(values, name)
    # Read as unsigned, a negative value is a huge one, so one pass finds both faults.
    bound = min(count, np.iinfo(array.dtype).max + 1)
    if len(array) and int(array.view(f"u{array.itemsize}").max()) >= bound:
        position = int(np.argmax((array < 0) | (array >= count)))
        remedy = f"Use indices from 0 to {count - 1}." if count else "No index is valid."
        raise InputError(
            f"{name}[{position}] is {array[position]}, but there are {count:,} {things}. {remedy}"
        )
    return array


def fingerprint(*arrays: Array | None) -> str:
    """A short digest of the arrays' shapes and contents, to tell one data set from another."""
    crc = 0
    for array in arrays:
        if array is not None:
            crc = zlib.crc32(f"{array.dtype.str}{array.shape}".encode(), crc)
            for block in in_blocks(np.atleast_1d(array)):
                crc = zlib.crc32(np.ascontiguousarray(block).reshape(-1).view(np.uint8).data, crc)
    return f"{crc:08x}"


def memory_limit() -> int | None:
    """The bytes of memory that this machine has, or that a cgroup allows; None if unknown."""
    if not hasattr(os, "sysconf"):
        return None
    installed = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return min(installed, cgroups.memory() or installed)


def release_freed_memory() -> None:
    """Hands freed arrays back to the system. glibc keeps those under 32 MB, which adds up."""
    with contextlib.suppress(OSError, AttributeError, TypeError):
        ctypes.CDLL(None).malloc_trim(0)


def check_fits(size: float, what: str, remedy: str) -> None:
    """Refuses at once what would otherwise be killed for memory much later."""
    limit = memory_limit()
    if limit is not None and size > limit:
        has = "this container or job may use" if limit == cgroups.memory() else "this machine has"
        raise InputError(
            f"{what} would take {in_bytes(size)}, but {has} {in_bytes(limit)} of memory. {remedy}"
        )


def aranges(start: Array, count: Array) -> Array:
    """start[i]..start[i] + count[i] - 1, for each i in turn."""
    return np.repeat(start - (np.cumsum(count) - count), count) + np.arange(count.sum())


def stable_order(keys: Array) -> Array:
    """A stable argsort of non-negative integers.

    Packing each position below its key lets NumPy's vectorised sort do it, several times faster.
    """
    position_bits = np.uint64(len(keys).bit_length())
    if not len(keys) or int(keys.max()).bit_length() + position_bits > 64:
        return np.argsort(keys, kind="stable")
    packed = keys.astype(np.uint64) << position_bits
    packed |= np.arange(len(keys), dtype=np.uint64)
    packed.sort()
    packed &= (np.uint64(1) << position_bits) - np.uint64(1)
    return packed.view(np.int64)
