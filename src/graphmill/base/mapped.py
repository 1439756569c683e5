"""Keeps mapped files from filling a process's resident memory as they are read through."""

import mmap
import weakref
from collections.abc import Iterator
from typing import Any

import numpy as np

_BLOCK_BYTES = 1 << 24
_streamed: weakref.WeakSet[mmap.mmap] = weakref.WeakSet()


def map_of(array: Any) -> mmap.mmap | None:
    """The mapping that an array is a view of, if any."""
    while isinstance(array, np.ndarray):
        array = array.base
    return array if isinstance(array, mmap.mmap) else None


def is_mapped(array: Any) -> bool:
    """Whether it is a view of a read-only mapping, whose pages the system can always read again."""
    mapping = map_of(array)
    return mapping is not None and memoryview(mapping).readonly


def release_pages(*arrays: Any) -> None:
    """Unmaps what has been read of the files behind these arrays. They stay valid."""
    for array in arrays:
        if is_mapped(array) and hasattr(mmap, "MADV_DONTNEED"):
            map_of(array).madvise(mmap.MADV_DONTNEED)  # type: ignore[union-attr]


def in_blocks(array: Any) -> Iterator[Any]:
    """Runs of rows, for one pass. Each is released once the next is asked for."""
    rows = max(1, _BLOCK_BYTES * len(array) // max(1, array.nbytes))
    for start in range(0, len(array), rows):
        yield array[start : start + rows]
        if rows < len(array):
            release_pages(array)


def mark_streamed(*arrays: Any) -> None:
    """Says that these are too large to stay resident, even between searches."""
    _streamed.update(filter(None, map(map_of, arrays)))


def release_if_streamed(array: Any) -> None:
    """Whatever reads a model's rows block by block calls this after each block."""
    if (mapping := map_of(array)) is not None and mapping in _streamed:
        release_pages(array)
