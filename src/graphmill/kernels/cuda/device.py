"""`CudaDevice`: one GPU's memory and kernels, with a clear error for each way they can fail."""

import contextlib
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np

from graphmill.base.arrays import Array
from graphmill.base.errors import InputError, option, require
from graphmill.base.messages import in_bytes
from graphmill.base.shared_memory import Lock
from graphmill.kernels.cuda import driver, pinning, source
from graphmill.kernels.cuda.launcher import Kernels

# A torch tensor; torch is imported late, and only here.
Tensor = Any
Shape = int | Sequence[int]

_gpus: dict[int, "CudaDevice"] = {}
_opening = Lock()
_opened_by: int | None = None


def get_device(device: Any = "cuda") -> "CudaDevice":
    """The GPU of "cuda:N", or for "cuda" torch's current one. There is one object per GPU."""
    global _opened_by
    if _gpus and _opened_by != os.getpid():
        raise InputError(
            "A GPU cannot be used in a process that was forked after its parent used one. "
            'Start workers with the "spawn" method, or use none.'
        )
    number = str(device).partition(":")[2]
    if number and int(number) in _gpus:
        return _gpus[int(number)]
    with _opening:
        count = driver.Driver.count()
        index = int(number) if number else driver.Driver.current()
        if index >= count:
            raise InputError(
                f"{option('device')} is cuda:{index}, but the last GPU is cuda:{count - 1}."
            )
        if index not in _gpus:
            _gpus[index], _opened_by = CudaDevice(index), os.getpid()
        return _gpus[index]


def gpu_of(device: str) -> "CudaDevice | None":
    """The GPU that a `device` setting names, or None for "cpu"."""
    return None if device == "cpu" else get_device(device)


def has_gpu() -> bool:
    try:
        return driver.Driver.count() > 0
    except InputError:
        return False


class CudaDevice:
    """Types may be NumPy's or torch's. A copy in another process opens the same GPU there."""

    def __init__(self, index: int) -> None:
        self.torch: Any = require("torch", "cuda")
        self.index, self.name = index, f"cuda:{index}"
        self._driver = driver.Driver(index)
        self.description = self._driver.description
        self._kernels: dict[Any, Kernels] = {}
        self._loading = Lock()

    def __reduce__(self) -> tuple[Any, ...]:
        return get_device, (self.name,)

    def __repr__(self) -> str:
        return f"<CudaDevice {self.name}: {self.description.name}>"

    def kernels(self, file: str | Path, **constants: Any) -> Kernels:
        """The kernels of `file`.cu, compiled for these constants at first use."""
        written = {name: source.spelled(value) for name, value in constants.items()}
        key = (file, *sorted(written.items()))
        if key not in self._kernels:
            path = file if isinstance(file, Path) else source.FOLDER / f"{file}.cu"
            with self._loading:
                if key not in self._kernels:
                    self._kernels[key] = Kernels(self._driver, source.read(path, written))
        return self._kernels[key]

    def empty(self, shape: Shape, dtype: Any) -> Tensor:
        sizes = [int(size) for size in (shape if isinstance(shape, Sequence) else [shape])]
        # A tensor made in inference mode could never be changed outside it.
        with self.torch.inference_mode(False):
            return self._driver.empty(sizes, self._torch_type(dtype))

    def zeros(self, shape: Shape, dtype: Any) -> Tensor:
        tensor = self.empty(shape, dtype)
        tensor.view(-1).view(self.torch.uint8).zero_()  # as bytes, for torch's unsigned types
        return tensor

    def full(self, shape: Shape, value: float, dtype: Any) -> Tensor:
        return self.empty(shape, dtype).fill_(value)

    def arange(self, count: int, dtype: Any = np.int64) -> Tensor:
        return self.torch.arange(count, out=self.empty(count, dtype))

    def upload(self, values: Any, dtype: Any = None) -> Tensor:
        """An array, or a tensor from anywhere, as a contiguous tensor here, without gradient.
        A tensor that is one already is not copied."""
        if not isinstance(values, self.torch.Tensor):
            values = self.torch.from_numpy(_seen_as_writable(np.asarray(values, order="C")))
        values = values.detach()
        dtype = values.dtype if dtype is None else self._torch_type(dtype)
        if self.holds(values) and values.dtype == dtype and values.is_contiguous():
            return values
        return self.empty(values.shape, dtype).copy_(values)

    def download(self, tensor: Tensor) -> Array:
        """A copy on the host. It waits for the work that is queued on the current stream."""
        return tensor.detach().cpu().numpy()

    def pin(self, array: Array, what: str, remedy: str) -> pinning.Pinned:
        """`array` in host memory that kernels can read. It must not change afterwards."""
        return pinning.pin(self._driver, array, what, remedy)

    def holds(self, tensor: Any) -> bool:
        return isinstance(tensor, self.torch.Tensor) and self._driver.holds(tensor)

    def free_memory(self) -> int:
        return self._driver.free_memory()

    def synchronize(self) -> None:
        """Waits for all work on the GPU."""
        self._driver.synchronize()

    @contextlib.contextmanager
    def memory_for(self, what: str, remedy: str, size: int | None = None) -> Iterator[None]:
        """Turns a lack of memory within the block, in any torch call, into a clear error."""
        try:
            yield
        except self.torch.OutOfMemoryError:
            needed = "" if size is None else f" ({in_bytes(size)})"
            raise InputError(
                f"{self.name} has too little memory for {what}{needed}: "
                f"{in_bytes(self.free_memory())} of its {in_bytes(self.description.memory)} "
                f"are free. {remedy}"
            ) from None

    def _torch_type(self, dtype: Any) -> Any:
        is_torch = isinstance(dtype, self.torch.dtype)
        return dtype if is_torch else getattr(self.torch, np.dtype(dtype).name)


def _seen_as_writable(array: Array) -> Array:
    """The same memory. torch warns of a read-only array even if it is only to be copied."""
    interface = array.__array_interface__ | {"data": (array.ctypes.data, False)}
    return np.asarray(SimpleNamespace(__array_interface__=interface, keeps=array))
