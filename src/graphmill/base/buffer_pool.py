"""Memory for large results, used again once the caller has dropped every view of it.

The system zeroes each fresh page at its first touch, which costs more than gathering into it.
"""

import math
from collections import deque
from typing import Any

import numpy as np

from graphmill.base.arrays import CACHE_LINE, Array
from graphmill.base.threads import thread_count

# The allocator itself recycles what is smaller.
_LARGE = 1 << 20


class BufferPool:
    """Takes no lock, since the garbage collector may return a buffer at any moment."""

    def __init__(self, keep: int | None = None) -> None:
        self._free: deque[Array] = deque(maxlen=keep or thread_count(None) + 2)

    def empty(self, size: int) -> Array:
        """`size` bytes that nobody else can see. Large ones start on a cache line."""
        if size < _LARGE:
            return np.empty(size, np.uint8)
        buffer = self._take(size + CACHE_LINE)
        return np.asarray(_Lease(buffer, size, self._free))

    def integers(self, *shape: int) -> Array:
        return self.empty(8 * math.prod(shape)).view(np.int64).reshape(shape)

    def _take(self, size: int) -> Array:
        for _ in range(len(self._free)):
            try:
                buffer = self._free.pop()
            except IndexError:
                break
            if size <= len(buffer) <= 2 * size:
                return buffer
            self._free.appendleft(buffer)
        # The margin lets the next, slightly larger batch fit. It costs nothing until touched.
        return np.empty(size + size // 4, np.uint8)

    def __reduce__(self) -> tuple[Any, ...]:
        return BufferPool, ()


class _Lease:
    """The base of every array and tensor over a lent buffer, so it outlives them all."""

    def __init__(self, buffer: Array, size: int, home: deque[Array]) -> None:
        self._buffer, self._home = buffer, home
        start = -buffer.ctypes.data % CACHE_LINE
        self.__array_interface__ = buffer[start : start + size].__array_interface__

    def __del__(self) -> None:
        self._home.append(self._buffer)
