"""Gathers feature rows on CPU threads, from a cache in memory or from where the rows lie."""

import mmap
from typing import Any

import numpy as np

from graphmill.base.arrays import Array, as_indices, memory_limit, read_only
from graphmill.base.buffer_pool import BufferPool
from graphmill.base.errors import require
from graphmill.base.shared_memory import Shareable
from graphmill.base.threads import parallel_map, spans
from graphmill.features.cache import index_of_cache
from graphmill.features.rows import NO_BYTES, HostRows
from graphmill.kernels import cpu

_BYTES_PER_TASK = 1 << 22
# A smaller result is likely to be still in the processor's cache when the model reads it.
_STREAM_FROM = 1 << 23
_ROWS_PER_REQUEST = 1 << 12


class CpuFeatures(Shareable):
    device, gpu = "cpu", None

    def __init__(self, rows: HostRows, cached: Array, threads: int | None) -> None:
        self._rows, self._buffers, self._from_disk = rows, BufferPool(), _outgrows_memory(rows)
        self._cache, self.index = NO_BYTES, index_of_cache(cached[:0], 0)
        if len(cached) and rows.width:
            cache = np.empty(len(cached) * rows.width, np.uint8)
            self._fill(cache, cached, threads)
            self._cache, self.index = read_only(cache), index_of_cache(cached, len(rows))

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._cache, self.index = read_only(self._cache), read_only(self.index)
        self._from_disk = _outgrows_memory(self._rows)

    @property
    def dtype(self) -> Any:
        name = self._rows.torch_name
        return self._rows.dtype if name is None else getattr(require("torch", "torch"), name)

    def checked_indices(self, indices: Any, count: int) -> Array:
        return as_indices(indices, count, "indices", "rows of features")

    def gather_bytes(self, indices: Any, threads: int | None) -> Array:
        wanted, width = self.checked_indices(indices, len(self._rows)), self._rows.width
        out = self._buffers.empty(len(wanted) * width)
        if len(out):
            self._fill(out, wanted, threads)
        return out.reshape(len(wanted), width)

    def _fill(self, out: Array, wanted: Array, threads: int | None) -> None:
        rows, cache, index, width = self._rows.bytes(), self._cache, self.index, self._rows.width
        wanted = read_only(wanted)
        streaming = len(out) >= _STREAM_FROM and width % 4 == 0 and out.ctypes.data % 16 == 0
        # One number a row, such as a label, takes a shorter loop that keeps more reads under way.
        are_numbers = width in (4, 8) and not len(index) and rows.ctypes.data % width == 0

        def fill(span: tuple[int, int]) -> None:
            part, target = wanted[slice(*span)], out[span[0] * width : span[1] * width]
            if self._from_disk:
                cpu.gather.request(rows.ctypes.data, mmap.PAGESIZE, index, width, part)
            if are_numbers:
                cpu.gather.take(rows.view(f"u{width}"), part, target.view(f"u{width}"))
            else:
                cpu.gather.gather(rows, cache, index, width, part, target, streaming)

        # Whole multiples of 16 rows keep every task's part of `out` aligned.
        size = _ROWS_PER_REQUEST if self._from_disk else 16 * (1 + _BYTES_PER_TASK // (16 * width))
        parallel_map(fill, spans(len(wanted), size), threads)

    def typed(self, raw: Array) -> Any:
        out = raw.reshape(-1).view(self._rows.dtype).reshape(len(raw), *self._rows.shape[1:])
        if self._rows.torch_name is None:
            return out
        return require("torch", "torch").from_numpy(out).view(self.dtype)


def _outgrows_memory(rows: HostRows) -> bool:
    """Whether most reads will wait for the disk. A smaller file is soon all in the system's cache,
    and asking for its pages would only cost time."""
    limit = memory_limit()
    return limit is not None and len(rows) * rows.width > limit // 2 and rows.is_mapped()
