"""Arrays that are trained on a device, and copied back to the host only when they are asked for."""

import contextlib
import mmap
from typing import Any, Protocol

from graphmill.base.arrays import Array, aligned_zeros
from graphmill.base.threads import spans

# Some matrices with the same number of rows: NumPy arrays, or tensors on a GPU.
Rows = tuple[Any, ...]
_ROWS_AT_ONCE = 1 << 16


class DeviceMemory(Protocol):
    """A `CudaDevice`, or `HostMemory`."""

    def empty(self, shape: int, dtype: Any) -> Any: ...

    def upload(self, values: Any) -> Any: ...

    def download(self, tensor: Any, /) -> Array: ...

    def memory_for(self, what: str, remedy: str) -> contextlib.AbstractContextManager[None]: ...


class HostMemory:
    """The CPU as a device: nothing is copied."""

    def empty(self, shape: int, dtype: Any) -> Array:
        return aligned_zeros(shape, dtype, mmap.PAGESIZE)

    def upload(self, values: Array) -> Array:
        return values

    download = upload

    def memory_for(self, what: str, remedy: str) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()


class DeviceRows:
    def __init__(self, rows: Rows, device: DeviceMemory) -> None:
        self._host, self._device = rows, device
        self._uploaded: Rows = ()
        self.on_device()

    def on_device(self) -> Rows:
        self._uploaded = self._uploaded or tuple(map(self._device.upload, self._host))
        return self._uploaded

    def snapshot(self) -> Rows:
        """The rows in host memory, only to be read. They stay on the device."""
        return tuple(map(self._device.download, self.on_device()))

    def on_host(self) -> Rows:
        """The rows in host memory, to read or to change. `on_device` then uploads them again."""
        for host, uploaded in zip(self._host, self._uploaded, strict=False):
            if uploaded is not host:
                download_into(host, uploaded, self._device)
        self._uploaded = ()
        return self._host


def download_into(out: Array, rows: Any, device: DeviceMemory) -> None:
    """In blocks, so that the host never holds a second copy."""
    for start, stop in spans(len(rows), _ROWS_AT_ONCE):
        out[start:stop] = device.download(rows[start:stop])
