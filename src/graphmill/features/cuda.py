"""Gathers feature rows on a GPU: cached ones from its memory, the rest from pinned host memory."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import numpy as np

from graphmill.base.arrays import Array, as_indices
from graphmill.base.errors import InputError, option, require
from graphmill.base.shared_memory import Shareable
from graphmill.base.threads import spans
from graphmill.features.cache import cached_rows, index_of_cache
from graphmill.features.rows import HostRows
from graphmill.kernels.cuda.device import CudaDevice, Tensor, get_device
from graphmill.kernels.cuda.pinning import HostWord

_BYTES_PER_UPLOAD = 1 << 26
_WORDS = {16: "uint4", 8: "u64", 4: "u32", 2: "u16", 1: "u8"}


class _Placed(NamedTuple):
    """What the kernel reads and writes. A full cache serves as the rows."""

    gpu: CudaDevice
    rows: Any
    cache: Tensor
    index: Tensor
    bad_index: HostWord


class CudaFeatures(Shareable):
    def __init__(self, rows: HostRows, cached: Array, device: str) -> None:
        self._rows, self.index, self.device = rows, index_of_cache(cached, len(rows)), device
        self.dtype = getattr(require("torch", "cuda"), rows.torch_name or rows.dtype.name, None)
        if self.dtype is None or not rows.dtype.isnative:
            raise InputError(f"A GPU cannot hold {rows.dtype} values. Convert the rows to float32.")
        self._placed: _Placed | None = self._place()

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_placed": None}

    def _place(self) -> _Placed:
        gpu, rows, width = get_device(self.device), self._rows.by_row(), self._rows.width
        cached, pinned = cached_rows(self.index), None
        if width and len(cached) < len(rows):
            remedy = f"Or make cache_size hold all rows, or use {option('device', 'cpu')}."
            pinned = gpu.pin(rows, "the features", remedy)
        with gpu.memory_for("the cache", "Lower cache_size.", len(cached) * width):
            cache = gpu.empty((len(cached), width), np.uint8)
            for start, stop in spans(len(cached), 1 + _BYTES_PER_UPLOAD // max(width, 1)):
                cache[start:stop].copy_(gpu.torch.from_numpy(rows[cached[start:stop]]))
            if pinned is None or not len(cached):
                held = cache if pinned is None else pinned, None, None
            else:
                held = pinned, cache, gpu.upload(self.index.view(np.int64))
        gpu.synchronize()  # so that any stream may read them
        return _Placed(gpu, *held, gpu.host_word())

    def _on_gpu(self) -> _Placed:
        """A copy of the store places the rows again, at first use."""
        self._placed = self._placed or self._place()
        return self._placed

    @property
    def gpu(self) -> CudaDevice:
        return get_device(self._on_gpu().gpu.name)  # which refuses a forked child

    def checked_indices(self, indices: Any, count: int) -> Tensor:
        """Checking indices that lie on a GPU costs one wait."""
        gpu = self.gpu
        if _are_indices_on_gpu(indices) and len(indices):
            lowest, highest = gpu.torch.stack([indices.min(), indices.max()]).tolist()
            if lowest >= 0 and highest < count:
                return gpu.upload(indices, np.int64)
        return gpu.upload(as_indices(indices, count, "indices", "rows of features"), np.int64)

    def gather_bytes(self, indices: Any, threads: int | None) -> Tensor:
        """Does not wait. The kernel checks indices that lie on a GPU; a later call reports."""
        gpu, (_, rows, cache, index, bad_index) = self.gpu, self._on_gpu()
        count, width = len(self._rows), self._rows.width
        if bad := bad_index.take():
            raise InputError(
                f"An earlier gather on the GPU had the index {bad}, but there are {count:,} rows "
                f"of features, so it gave NaN or -1 there. Use indices from 0 to {count - 1}."
            )
        with memory_for_batch(gpu):
            if count and width and _are_indices_on_gpu(indices):
                wanted = gpu.upload(indices, np.int64)
            else:
                wanted = self.checked_indices(indices, count)
            out = gpu.empty((len(wanted), width), np.uint8)
        word = next(size for size in _WORDS if (width | rows.data_ptr()) % size == 0)
        words, gather = width // word, gpu.kernels("gather", WORD=_WORDS[word]).gather
        given = (rows, count, cache, index, words, wanted, len(wanted))
        gather(*given, out, bad_index, threads=len(wanted) * words)
        return out

    def typed(self, raw: Tensor) -> Tensor:
        return raw.view(-1).view(self.dtype).view(len(raw), *self._rows.shape[1:])


def _are_indices_on_gpu(indices: Any) -> bool:
    if not getattr(indices, "is_cuda", False):
        return False
    is_integer = str(indices.dtype) in ("torch.int32", "torch.int64")
    return is_integer and indices.dim() == 1


def memory_for_batch(gpu: CudaDevice | None) -> AbstractContextManager[None]:
    remedy = "Lower cache_size or the batch size."
    return gpu.memory_for("the rows of a batch", remedy) if gpu else nullcontext()
