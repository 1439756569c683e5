"""`FeatureStore`: a row of features per node, gathered by batch from memory or a mapped file."""

from typing import Any, Self

import numpy as np

from graphmill.base import shared_memory
from graphmill.base.arrays import Array, as_array, check_fits
from graphmill.base.errors import InputError
from graphmill.base.messages import in_bytes, warn
from graphmill.base.settings import DeviceSetting, parse_size
from graphmill.base.threads import checked_threads, spans
from graphmill.features.backend import feature_backend
from graphmill.features.cache import MAX_CACHED_ROWS, cached_rows, expected_uses, most_used
from graphmill.features.rows import HostRows


class FeatureStore:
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
        self._threads, device = checked_threads(threads), DeviceSetting(device=device).device
        budget, self.rows = parse_size(cache_size, "cache_size"), HostRows(rows, bfloat16)
        count = min(budget // max(self.rows.width, 1), len(self), MAX_CACHED_ROWS)
        if count and device == "cpu" and self.rows.may_change():
            count = 0  # a cache would miss later writes
            if self.rows.is_mapped():
                warn(
                    "The features are mapped for writing, so cache_size has no effect. "
                    'To cache them, pass the path, or map them with mode "r".'
                )
        check_fits(count * self.rows.width, "The cache", "Lower cache_size.")
        scores = None if cache_by is None else expected_uses(cache_by, len(self))
        self.backend = feature_backend(self.rows, most_used(scores, count), device, self._threads)

    @property
    def device(self) -> str:
        """Where `gather` puts the rows: "cpu", "cuda" or "cuda:N"."""
        return self.backend.device

    @property
    def shape(self) -> tuple[int, ...]:
        """The number of rows, and then the shape of one."""
        return self.rows.shape

    @property
    def dtype(self) -> Any:
        """The type of what `gather` gives: NumPy's, or torch's."""
        return self.backend.dtype

    @property
    def cached(self) -> Array:
        """The indices of the rows in the cache."""
        return cached_rows(self.backend.index)

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, indices: Any) -> Any:
        """The rows at an index, a slice, a mask, or indices of any shape."""
        if isinstance(indices, slice):
            return self.gather(np.arange(*indices.indices(len(self))))
        if isinstance(indices, tuple):
            raise InputError("A feature store is indexed by row alone. Write store[rows][:, ...].")
        if getattr(indices, "is_cuda", False) and indices.dtype.itemsize > 1:  # not a mask
            return self.gather(indices.reshape(-1)).reshape(indices.shape + self.shape[1:])
        wanted = as_array(indices, "indices")
        if wanted.dtype == bool and wanted.shape == (len(self),):
            wanted = np.flatnonzero(wanted)
        return self.gather(wanted.reshape(-1)).reshape(wanted.shape + self.shape[1:])

    def __iter__(self) -> Any:
        for start, stop in spans(len(self), 1024):
            yield from self[start:stop]

    def gather(self, indices: Any, *, threads: int | None = None) -> Any:
        """The rows at `indices`, in new memory that is the caller's to keep or change."""
        threads = checked_threads(threads) or self._threads
        return self.backend.typed(self.backend.gather_bytes(indices, threads))

    def share_memory(self) -> Self:
        """Moves the rows to shared memory now, not when they first go to a spawned process."""
        self.rows.prepare_to_share()
        shared_memory.move(self.rows)
        shared_memory.move(self.backend)
        return self

    def follow_current_gpu(self) -> None:
        """Makes a copy that has not been used yet take the GPU that is current at its first use."""
        self.backend.device = self.device.partition(":")[0]

    def __repr__(self) -> str:
        rows, size = self.rows, len(self.cached) * self.rows.width
        name = rows.torch_name or rows.dtype.name
        where = "mapped" if rows.is_mapped() else "in memory"
        cached = f", {in_bytes(size)} cached" if size else ""
        if self.device != "cpu":
            cached = f", {in_bytes(size)} on {self.device}"
        return f"<FeatureStore: {' x '.join(f'{n:,}' for n in self.shape)} {name}, {where}{cached}>"
