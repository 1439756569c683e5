"""Arrays that grow without being copied, in memory or in a file, and a free list of their rows."""

import contextlib
import math
import mmap
import os
import tempfile
import weakref
from collections.abc import Iterator
from typing import Any

import numpy as np

from graphmill.base.arrays import Array
from graphmill.base.errors import InputError
from graphmill.base.paths import as_path

_HUGE_PAGE = 1 << 21
MAX_ROWS = 2**32 - 2
_PRIVATE: dict[str, Any] = {"flags": mmap.MAP_PRIVATE} if os.name == "posix" else {}


def advise(pages: mmap.mmap, advice: str, *stretch: int) -> None:
    """Advice that a system does not know is left out."""
    with contextlib.suppress(AttributeError, OSError):
        pages.madvise(getattr(mmap, advice), *stretch)


def _whole_pages(size: int) -> int:
    page = _HUGE_PAGE if size >= _HUGE_PAGE else mmap.PAGESIZE
    return -(-max(size, 1) // page) * page


def zero_pages(size: int) -> mmap.mmap:
    """Private memory. A page costs nothing until it is written."""
    try:
        pages = mmap.mmap(-1, _whole_pages(size), **_PRIVATE)
    except OSError as error:
        raise MemoryError(f"The table cannot grow by {size:,} bytes.") from error
    advise(pages, "MADV_HUGEPAGE")
    return pages


class GrowableArray:
    """`array` has at least the rows reserved; new ones are zero.

    Linux moves page tables to grow it, not data. That needs every view of `array` to be gone, so
    keep none. With a `folder`, the rows are in a nameless file there, which vanishes with them.
    """

    def __init__(self, dtype: Any, shape: tuple[int, ...] = (), folder: str | None = None) -> None:
        self._dtype, self._shape = np.dtype(dtype), shape
        self.row_bytes: int = self._dtype.itemsize * math.prod(shape)
        self._file = None
        if folder is not None:
            self._file = tempfile.TemporaryFile(dir=as_path(folder), prefix="graphmill-")  # noqa: SIM115
            weakref.finalize(self, self._file.close)
        size = _whole_pages(self.row_bytes)
        self._pages = zero_pages(size) if folder is None else self._map_file(0, size)
        self.array = self._view()

    def _view(self) -> Array:
        rows = len(self._pages) // self.row_bytes if self.row_bytes else MAX_ROWS + 1
        flat = np.frombuffer(self._pages, np.uint8, rows * self.row_bytes)
        return np.ndarray((rows, *self._shape), self._dtype, flat)

    def _map_file(self, had: int, size: int) -> mmap.mmap:
        assert self._file is not None
        # Claimed now, a full disk is an error. Claimed on first touch, it would be a crash.
        if hasattr(os, "posix_fallocate"):
            os.posix_fallocate(self._file.fileno(), had, size - had)
        elif os.name == "posix":
            self._file.truncate(size)
        pages = mmap.mmap(self._file.fileno(), size)
        advise(pages, "MADV_RANDOM")
        return pages

    @contextlib.contextmanager
    def reading_ahead(self) -> Iterator[None]:
        """For a pass over a file's rows in order, which would else be fetched a page at a time."""
        advise(self._pages, "MADV_NORMAL")
        try:
            yield
        finally:
            advise(self._pages, "MADV_RANDOM")

    def reserve(self, rows: int) -> None:
        if rows <= len(self.array):
            return
        had = len(self._pages)
        size = _whole_pages(max(rows * self.row_bytes, had + had // 4))
        del self.array
        try:
            if self._file is not None:
                self._pages = self._map_file(had, size)
            else:
                self._grow_in_memory(had, size)
        finally:
            self.array = self._view()

    def _grow_in_memory(self, had: int, size: int) -> None:
        try:
            self._pages.resize(size)
        except (BufferError, OSError, SystemError, AttributeError):  # a view lives, or no mremap
            pages = zero_pages(size)
            memoryview(pages)[:had] = memoryview(self._pages)
            self._pages = pages


class RowAllocator:
    """Hands out row numbers from 1, reusing those given back. Row 0 stands for an absent key."""

    def __init__(self) -> None:
        self.end = 1
        self._free: list[Array] = []
        self._free_count = 0

    def __len__(self) -> int:
        return self.end - 1 - self._free_count

    def end_after(self, count: int) -> int:
        """The rows that arrays need before `count` more are taken."""
        if len(self) + count > MAX_ROWS:
            raise InputError(f"One process holds at most {MAX_ROWS:,} rows. Set max_rows.")
        return self.end + max(count - self._free_count, 0)

    def take(self, count: int) -> Array:
        end = self.end_after(count)
        pieces = [np.arange(self.end, end, dtype=np.uint32)]
        wanted = count - (end - self.end)
        self.end, self._free_count = end, self._free_count - wanted
        while wanted:
            free = self._free.pop()
            if len(free) > wanted:
                self._free.append(free[wanted:])
            pieces.append(free[:wanted])
            wanted -= len(pieces[-1])
        return np.concatenate(pieces)

    def give_back(self, rows: Array) -> None:
        if len(rows):
            self._free.append(np.sort(rows))
            self._free_count += len(rows)
