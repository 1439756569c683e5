"""What a feature store needs of a device. Arrays typed `Any` lie on that device."""

from contextlib import AbstractContextManager
from typing import Any, Protocol

from graphmill.base.arrays import Array
from graphmill.features.cpu import CpuFeatures
from graphmill.features.cuda import CudaFeatures
from graphmill.features.rows import HostRows


class FeatureBackend(Protocol):
    device: str
    # Which rows are cached, as `index_of_cache` gives it.
    index: Array

    @property
    def dtype(self) -> Any: ...

    @property
    def xp(self) -> Any:
        """NumPy or torch, for the functions that they share."""

    def checked_indices(self, indices: Any, count: int) -> Any:
        """Indices below `count`, as int64."""

    def gather_bytes(self, indices: Any, threads: int | None) -> Any:
        """A row of bytes for each index."""

    def typed(self, raw: Any) -> Any:
        """Rows of bytes, viewed in the features' type and shape."""

    def empty_bytes(self, count: int) -> Any: ...

    def upload(self, array: Array) -> Any: ...

    def memory_for_batch(self) -> AbstractContextManager[None]:
        """Within it, a lack of device memory is a clear error."""


def feature_backend(
    rows: HostRows, cached: Array, device: str, threads: int | None
) -> FeatureBackend:
    """`cached` lists, in order, the rows to keep a copy of."""
    return (
        CpuFeatures(rows, cached, threads)
        if device == "cpu"
        else CudaFeatures(rows, cached, device)
    )
