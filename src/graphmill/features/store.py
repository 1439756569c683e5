"""`FeatureStore`: a row of features per node, gathered by batch from memory or a mapped file."""

import math
import mmap
import os
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np

from graphmill.base import shared_memory
from graphmill.base.arrays import Array, as_array, as_indices, check_fits, memory_limit, read_only
from graphmill.base.buffer_pool import BufferPool
from graphmill.base.errors import InputError, printable, quote, require
from graphmill.base.messages import in_bytes, warn
from graphmill.base.paths import as_path
from graphmill.base.settings import DeviceSetting, parse_size
from graphmill.base.threads import checked_threads, parallel_map, spans
from graphmill.features.cache import MAX_CACHED_ROWS, expected_uses, index_of_cache, most_used
from graphmill.features.cuda import CudaFeatures
from graphmill.graph import pyg
from graphmill.kernels import cpu
from graphmill.kernels.cuda.device import get_device

_BYTES_PER_TASK = 1 << 22
# A smaller result is likely to be still in the processor's cache when the model reads it.
_STREAM_FROM = 1 << 23
_ROWS_PER_REQUEST = 1 << 12
_NO_BYTES, _NO_INDEX = read_only(np.empty(0, np.uint8)), read_only(np.empty(0, np.uint64))


@dataclass(frozen=True)
class _Element:
    """The type of the rows as NumPy holds them, and torch's name for it if they are tensors."""

    dtype: np.dtype[Any]
    torch_name: str | None = None


class FeatureStore(shared_memory.Shareable):
    """Rows by node index: `store[batch.nodes]` equals `rows[batch.nodes]`.

    `rows` is an array or a CPU tensor, which is not copied, or the path of a .npy file, which is
    mapped and may be larger than memory. A store made from a tensor gives tensors.

    `cache_size` (bytes, or text such as "2G") keeps the most used rows in memory. `cache_by` tells
    which those are: a `Graph` (by degree), the batches of a trial epoch, or a number for each row.
    Without it they are the first rows. On the CPU, only rows that are read-only are cached.

    `bfloat16=True` reads 16-bit integers as the bits of that type, which .npy cannot name, and
    gives tensors.

    With `device="cuda"` the cache lies on the GPU and the other rows in pinned host memory, and
    the store gives tensors on the GPU.

    >>> store = gm.FeatureStore(np.arange(8).reshape(4, 2))
    >>> store[[3, 0, 3]].tolist()
    [[6, 7], [0, 1], [6, 7]]
    """

    def __init__(
        self,
        rows: Any,
        *,
        cache_size: int | str = 0,
        cache_by: Any = None,
        bfloat16: bool = False,
        threads: int | None = None,
        device: str = "cpu",
    ) -> None:
        self._threads, self._device = checked_threads(threads), DeviceSetting(device=device).device
        self._on_gpu: CudaFeatures | None = None
        budget = parse_size(cache_size, "cache_size")
        array, self._element = _as_rows(rows, bfloat16)
        self._shape = array.shape
        self._width = math.prod(array.shape[1:]) * array.itemsize
        # A tensor is viewed anew for each gather, since torch may move it (see `may_move`).
        is_view = hasattr(rows, "is_shared") and array.ctypes.data == rows.data_ptr()
        self._tensor = rows.detach() if is_view else None
        self._rows = _NO_BYTES if is_view else _as_bytes(array)
        self._cache, self._index, self._buffers = _NO_BYTES, _NO_INDEX, BufferPool()
        self._from_disk = _outgrows_memory(self._rows)
        count = min(budget // max(self._width, 1), len(self), MAX_CACHED_ROWS)
        if count and self._device == "cpu" and self.may_change():
            count = 0  # a cache would miss later writes
            if shared_memory.is_mapped_file(self._rows):
                warn(
                    "The features are mapped for writing, so cache_size has no effect. "
                    'To cache them, pass the path, or map them with mode "r".'
                )
        check_fits(count * self._width, "The cache", "Lower cache_size.")
        scores = None if cache_by is None else expected_uses(cache_by, len(self))
        if self._device != "cpu":
            self._element = _for_torch(self._element)
            cached = most_used(scores, count)
            self._index = read_only(index_of_cache(cached, len(self)))
            self._gpu_rows()
        elif count and self._width:
            cached = most_used(scores, count)
            cache = np.empty(count * self._width, np.uint8)
            self._fill(cache, cached, self._threads)
            self._cache = read_only(cache)
            self._index = read_only(index_of_cache(cached, len(self)))

    def _gpu_rows(self) -> CudaFeatures:
        """The rows as the GPU reads them. A copy of the store places them again."""
        if self._on_gpu is None:
            self._on_gpu = CudaFeatures(get_device(self._device), self._byte_rows(), self.cached)
        return self._on_gpu

    @property
    def device(self) -> str:
        """Where `gather` puts the rows: "cpu", "cuda" or "cuda:N"."""
        return self._device

    @property
    def shape(self) -> tuple[int, ...]:
        """The number of rows, and then the shape of one."""
        return self._shape

    @property
    def dtype(self) -> Any:
        """The type of what `gather` gives: NumPy's, or torch's."""
        name = self._element.torch_name
        return self._element.dtype if name is None else getattr(require("torch", "torch"), name)

    @property
    def cached(self) -> Array:
        """The indices of the rows in the cache."""
        bits = np.unpackbits(self._index.astype("<u4").view(np.uint8), bitorder="little")
        return np.flatnonzero(bits)

    def __len__(self) -> int:
        return self._shape[0]

    def __getitem__(self, indices: Any) -> Any:
        """The rows at an index, a slice, a mask, or indices of any shape."""
        if isinstance(indices, slice):
            return self.gather(np.arange(*indices.indices(len(self))))
        if isinstance(indices, tuple):
            raise InputError("A feature store is indexed by row alone. Write store[rows][:, ...].")
        if getattr(indices, "is_cuda", False) and indices.dtype.itemsize > 1:  # not a mask
            return self.gather(indices.reshape(-1)).reshape(indices.shape + self._shape[1:])
        wanted = as_array(indices, "indices")
        if wanted.dtype == bool and wanted.shape == (len(self),):
            wanted = np.flatnonzero(wanted)
        return self.gather(wanted.reshape(-1)).reshape(wanted.shape + self._shape[1:])

    def __iter__(self) -> Any:
        for start, stop in spans(len(self), 1024):
            yield from self[start:stop]

    def gather(self, indices: Any, *, threads: int | None = None) -> Any:
        """The rows at `indices`, in new memory that is the caller's to keep or change."""
        threads = checked_threads(threads)
        if self._device != "cpu":
            return self._gpu_rows().gather(indices, self.dtype, self._shape[1:])
        return self._typed(self._gather_bytes(indices, threads))

    def _gather_bytes(self, indices: Any, threads: int | None) -> Array:
        """On the CPU: a row of bytes for each index."""
        wanted = as_indices(indices, len(self), "indices", "rows of features")
        out = self._buffers.empty(len(wanted) * self._width)
        if len(out):
            self._fill(out, wanted, threads or self._threads)
        return out.reshape(len(wanted), self._width)

    def _typed(self, raw: Array) -> Any:
        """Rows of bytes in the type and shape that `gather` gives."""
        rows = raw.reshape(-1).view(self._element.dtype).reshape(len(raw), *self._shape[1:])
        if self._element.torch_name is None:
            return rows
        return require("torch", "torch").from_numpy(rows).view(self.dtype)

    def share_memory(self) -> Self:
        """Moves the rows to shared memory now, not when they first go to a spawned process."""
        self.prepare_to_share()
        shared_memory.move(self)
        return self

    def prepare_to_share(self) -> None:
        """Torch can itself send a tensor that is in its own shared memory."""
        tensor = self._tensor
        if tensor is not None and (
            shared_memory.may_move(tensor) or tensor.untyped_storage().filename
        ):
            view = self._bytes()
            moved = shared_memory.shared(view)
            self._rows, self._tensor = read_only(view.copy()) if moved is view else moved, None

    def may_change(self) -> bool:
        """Whether the caller can write to the rows, or to an array that they are a view of."""
        array: Any = self._rows
        while isinstance(array, np.ndarray) and not array.flags.writeable:
            array = array.base
        return self._tensor is not None or isinstance(array, np.ndarray)

    def _bytes(self) -> Array:
        tensor = self._tensor
        return self._rows if tensor is None else _as_bytes(_tensor_as_array(tensor))

    def _byte_rows(self) -> Array:
        return self._bytes().reshape(len(self), self._width)

    def _fill(self, out: Array, wanted: Array, threads: int | None) -> None:
        rows, cache, index, width = self._bytes(), self._cache, self._index, self._width
        wanted = read_only(wanted)
        streaming = len(out) >= _STREAM_FROM and width % 4 == 0 and out.ctypes.data % 16 == 0

        def fill(span: tuple[int, int]) -> None:
            part, target = wanted[slice(*span)], out[span[0] * width : span[1] * width]
            if self._from_disk:
                cpu.gather.request(rows.ctypes.data, mmap.PAGESIZE, index, width, part)
            cpu.gather.gather(rows, cache, index, width, part, target, streaming)

        # Whole multiples of 16 rows keep every task's part of `out` aligned.
        size = _ROWS_PER_REQUEST if self._from_disk else 16 * (1 + _BYTES_PER_TASK // (16 * width))
        parallel_map(fill, spans(len(wanted), size), threads)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_on_gpu": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._rows, self._cache, self._index = map(
            read_only, (self._rows, self._cache, self._index)
        )
        self._from_disk = _outgrows_memory(self._rows)

    def __repr__(self) -> str:
        name = self._element.torch_name or self._element.dtype.name
        where = "mapped" if shared_memory.is_mapped_file(self._rows) else "in memory"
        cached = f", {in_bytes(len(self._cache))} cached" if len(self._cache) else ""
        if self._device != "cpu":
            cached = f", {in_bytes(len(self.cached) * self._width)} on {self._device}"
        return f"<FeatureStore: {' x '.join(f'{n:,}' for n in self.shape)} {name}, {where}{cached}>"


def _for_torch(element: _Element) -> _Element:
    name = element.torch_name or element.dtype.name
    if not (element.dtype.isnative and hasattr(require("torch", "cuda"), name)):
        raise InputError(f"A GPU cannot hold {element.dtype} values. Convert the rows to float32.")
    return _Element(element.dtype, name)


def _as_bytes(array: Array) -> Array:
    return read_only(array.reshape(-1).view(np.uint8))


def _outgrows_memory(rows: Array) -> bool:
    """Whether most reads will wait for the disk. A smaller file is soon all in the system's cache,
    and asking for its pages would only cost time."""
    limit = memory_limit()
    return limit is not None and len(rows) > limit // 2 and shared_memory.is_mapped_file(rows)


def _as_rows(rows: Any, bfloat16: bool) -> tuple[Array, _Element]:
    torch, torch_name = sys.modules.get("torch"), None
    if torch is not None and isinstance(rows, torch.Tensor):
        array, torch_name = _tensor_as_array(rows), str(rows.dtype).removeprefix("torch.")
    elif isinstance(rows, str | os.PathLike):
        array = _map_file(as_path(rows))
    elif hasattr(rows, "toarray"):
        raise InputError("The features are a sparse matrix. Pass features.toarray().")
    elif pyg.is_data(rows) or isinstance(rows, Mapping):
        raise InputError(
            f"The features are a {type(rows).__name__}. Pass one array, such as data.x, or those "
            "of all node types concatenated in the order of graph.node_types."
        )
    else:
        array = as_array(rows, "The feature array")
    where = printable(rows) if isinstance(rows, str | os.PathLike) else "The feature array"
    if array.ndim == 0:
        raise InputError(f"{where} is one value, {quote(array)}, but must have a row per node.")
    if array.dtype.kind not in "biufc" and array.dtype.name != "bfloat16":
        raise InputError(f"{where} holds {array.dtype.name} values, but must hold numbers.")
    if not array.flags.c_contiguous:
        if shared_memory.is_mapped_file(array):
            raise InputError(
                f"{where} is not stored row by row, so it cannot be read in place. "
                "Save numpy.ascontiguousarray(features) instead."
            )
        array = np.ascontiguousarray(array)
    if not bfloat16 or torch_name == "bfloat16":
        return array, _Element(array.dtype, torch_name)
    if array.dtype not in (np.int16, np.uint16):
        raise InputError(
            f"{where} holds {array.dtype.name}, but bfloat16=True reads 16-bit integers as bits. "
            "To convert, pass torch.as_tensor(features).bfloat16()."
        )
    require("torch", "torch")
    return array, _Element(np.dtype(np.int16), "bfloat16")


def _tensor_as_array(tensor: Any) -> Array:
    torch = sys.modules["torch"]
    if tensor.device.type != "cpu" or tensor.layout != torch.strided or tensor.is_quantized:
        raise InputError(
            "The features must be a dense tensor on the CPU. Pass features.to_dense().cpu()."
        )
    tensor = tensor.detach().resolve_conj().resolve_neg()
    try:
        return tensor.numpy()
    except TypeError:  # bfloat16 and the 8-bit floats travel as their bits
        return tensor.view(getattr(torch, f"int{8 * tensor.element_size()}")).numpy()


def _map_file(path: Path) -> Array:
    where = printable(path)
    if not path.is_file():
        fault = "is not a file" if path.exists() else "does not exist"
        raise InputError(f"{where} {fault}. Name a .npy file, as numpy.save writes.")
    try:
        return np.asarray(np.lib.format.open_memmap(path, mode="r"))
    except OSError as error:
        raise InputError(f"{where} cannot be mapped: {error.strerror}.") from None
    except Exception:  # NumPy parses the header as Python, which can fail in many ways
        raise InputError(
            f"{where} is not a whole, uncompressed .npy file of numbers. Write it with numpy.save."
        ) from None
