"""What a feature store needs of a device. Arrays typed `Any` lie on that device."""

from typing import Any, Protocol

from graphmill.base.arrays import Array
from graphmill.features.cpu import CpuFeatures
from graphmill.features.cuda import CudaFeatures
from graphmill.features.rows import HostRows
from graphmill.kernels.cuda.device import CudaDevice


class FeatureBackend(Protocol):
    device: str
    # Which rows are cached, as `index_of_cache` gives it.
    index: Array

    @property
    def dtype(self) -> Any: ...

    @property
    def gpu(self) -> CudaDevice | None: ...

    def checked_indices(self, indices: Any, count: int) -> Any:
        """Indices below `count`."""

    def gather_bytes(self, indices: Any, threads: int | None) -> Any:
        """A row of bytes for each index."""

    def typed(self, raw: Any) -> Any:
        """Rows of bytes, viewed in the features' type and shape."""


def feature_backend(
    rows: HostRows, cached: Array, device: str, threads: int | None
) -> FeatureBackend:
    """`cached` lists, in order, the rows to keep a copy of."""
    if device == "cpu":
        return CpuFeatures(rows, cached, threads)
    return CudaFeatures(rows, cached, device)
