"""A feature store's rows for one GPU: the most used on it, and the rest in pinned host memory."""

from typing import Any

import numpy as np

from graphmill.base.arrays import Array, as_indices
from graphmill.base.errors import option
from graphmill.base.threads import spans
from graphmill.features.cache import index_of_cache
from graphmill.kernels.cuda.device import CudaDevice, Tensor, get_device

_BYTES_PER_UPLOAD = 1 << 26
_WORDS = {16: "uint4", 8: "u64", 4: "u32", 2: "u16", 1: "u8"}


def checked_indices(gpu: CudaDevice, indices: Any, rows: int) -> Tensor:
    """Indices from anywhere, on the GPU. Checking those that lie there costs one wait."""
    torch = gpu.torch
    if (
        getattr(indices, "is_cuda", False)
        and indices.dtype in (torch.int32, torch.int64)
        and indices.dim() == 1
        and len(indices)
    ):
        lowest, highest = torch.stack([indices.min(), indices.max()]).tolist()
        if lowest >= 0 and highest < rows:
            return gpu.upload(indices, np.int64)
    return gpu.upload(as_indices(indices, rows, "indices", "rows of features"), np.int64)


class CudaFeatures:
    """`rows` holds the bytes of each row, and `hot` lists, in order, those to keep on the GPU."""

    def __init__(self, gpu: CudaDevice, rows: Array, hot: Array) -> None:
        self.gpu, (self._count, self._width) = gpu, rows.shape
        self._rows: Any = None
        self._cache = self._index = None
        if self._width and len(hot) < len(rows):
            remedy = f"Or make cache_size hold all rows, or use {option('device', 'cpu')}."
            self._rows = gpu.pin(rows, "the features", remedy)
        with gpu.memory_for("the cache", "Lower cache_size.", len(hot) * self._width):
            cache = gpu.empty((len(hot), self._width), np.uint8)
            for start, stop in spans(len(hot), 1 + _BYTES_PER_UPLOAD // max(self._width, 1)):
                cache[start:stop].copy_(gpu.torch.from_numpy(rows[hot[start:stop]]))
            if self._rows is None:
                self._rows = cache
            elif len(hot):
                index = index_of_cache(hot, len(rows))
                self._cache, self._index = cache, gpu.upload(index.view(np.int64))
        aligned = self._width | self._rows.data_ptr()
        self._word = next(size for size in _WORDS if aligned % size == 0)

    def gather(self, indices: Any, dtype: Any, shape: tuple[int, ...]) -> Tensor:
        """The rows at `indices`, each of this type and shape."""
        gpu = get_device(self.gpu.name)  # which refuses a forked child
        with gpu.memory_for("the rows of a batch", "Lower cache_size or the batch size."):
            wanted = checked_indices(gpu, indices, self._count)
            out = gpu.empty((len(wanted), *shape), dtype)
        words, gather = self._width // self._word, gpu.kernels("gather", WORD=_WORDS[self._word])
        given = (self._rows, self._cache, self._index, words, wanted, len(wanted))
        gather.gather(*given, out, threads=len(wanted) * words)
        return out
