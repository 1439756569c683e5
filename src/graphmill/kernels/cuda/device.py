"""`CudaDevice`: one GPU's memory and kernels, with a clear error for each way they can fail."""

import contextlib
import dataclasses
import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import Any, TypeVar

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
Result = TypeVar("Result")

# torch keeps the pinned buffers that uploads go by, so larger ones do without, and wait.
_STAGED_BYTES = 1 << 25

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
        self._types: dict[Any, Any] = {}
        self._loading = Lock()

    def __reduce__(self) -> tuple[Any, ...]:
        return get_device, (self.name,)

    def __repr__(self) -> str:
        return f"<CudaDevice {self.name}: {self.description.name}>"

    def kernels(self, file: str | Path, **constants: Any) -> Kernels:
        """The kernels of `file`.cu, compiled for these constants at first use."""
        # With their types, since True, 1 and 1.0 are equal keys but different C++.
        key = (file, *constants.items(), *map(type, constants.values()))
        if key not in self._kernels:
            path = file if isinstance(file, Path) else source.FOLDER / f"{file}.cu"
            written = {name: source.spelled(value) for name, value in constants.items()}
            with self._loading:
                if key not in self._kernels:
                    self._kernels[key] = Kernels(self._driver, source.read(path, written))
        return self._kernels[key]

    def empty(self, shape: Shape, dtype: Any) -> Tensor:
        sizes = tuple(map(int, shape)) if isinstance(shape, tuple | list) else (int(shape),)  # type: ignore[arg-type]
        if not self.torch.is_inference_mode_enabled():
            return self._driver.empty(sizes, self._torch_type(dtype))
        # A tensor made in inference mode could never be changed outside it.
        with self.torch.inference_mode(False):
            return self._driver.empty(sizes, self._torch_type(dtype))

    def zeros(self, shape: Shape, dtype: Any) -> Tensor:
        tensor = self.empty(shape, dtype)
        if tensor.dtype.is_signed:
            return tensor.zero_()
        tensor.view(-1).view(self.torch.uint8).zero_()  # as bytes, for torch's unsigned types
        return tensor

    def full(self, shape: Shape, value: float, dtype: Any) -> Tensor:
        return self.empty(shape, dtype).fill_(value)

    def arange(self, count: int, dtype: Any = np.int64) -> Tensor:
        return self.torch.arange(count, out=self.empty(count, dtype))

    def upload(self, values: Any, dtype: Any = None) -> Tensor:
        """An array, or a tensor from anywhere, as a contiguous tensor here, without gradient.
        A tensor that is one already is not copied. The source is free to change afterwards,
        though up to 32 MB are only queued on the current stream."""
        if not isinstance(values, self.torch.Tensor):
            values = self.torch.from_numpy(_seen_as_writable(np.asarray(values, order="C")))
        values = values.detach()
        dtype = values.dtype if dtype is None else self._torch_type(dtype)
        if self.holds(values) and values.dtype == dtype and values.is_contiguous():
            return values
        out = self.empty(values.shape, dtype)
        if values.is_cuda or out.nbytes > _STAGED_BYTES:
            return out.copy_(values)
        self._driver.start_upload(values, out)
        return out

    def download(self, tensor: Tensor) -> Array:
        """A copy on the host. It waits for the work that is queued on the current stream."""
        return tensor.detach().cpu().numpy()

    def start_download(self, tensor: Tensor) -> "Download":
        """`download`, without waiting yet."""
        return Download(self._driver.start_download(tensor), self._driver.record_event())

    def on_side_stream(self, work: Callable[[], Result]) -> Callable[[], Result]:
        """Runs `work` on a stream that does not wait for the caller's, so it may use only what the
        host has seen completed, or what was made there. Any thread calls the function returned to
        get the result, whose tensors its own stream may then use. Neither call waits."""
        with self._driver.on_side_stream():
            result, done = work(), self._driver.record_event()

        def take() -> Result:
            self._driver.take_over(done, list(self._tensors_in(result)))
            return result

        return take

    def _tensors_in(self, value: Any) -> Iterator[Tensor]:
        if isinstance(value, self.torch.Tensor):
            yield from [value] if self._driver.holds(value) else []
            return
        value = vars(value) if dataclasses.is_dataclass(value) else value
        parts = value.values() if isinstance(value, dict) else value
        for part in parts if isinstance(value, dict | list | tuple) else ():
            if not (part is None or isinstance(part, int)):
                yield from self._tensors_in(part)

    def host_word(self) -> pinning.HostWord:
        return pinning.HostWord(self._driver)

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
        if dtype not in self._types:
            self._types[dtype] = getattr(self.torch, source.dtype_name(dtype))
        return self._types[dtype]


@dataclasses.dataclass(frozen=True)
class Download:
    _values: Tensor
    _arrival: Any

    def has_arrived(self) -> bool:
        return self._arrival.query()

    def result(self) -> Array:
        if not self.has_arrived():
            self._arrival.synchronize()
        return self._values.numpy()


def _seen_as_writable(array: Array) -> Array:
    """The same memory. torch warns of a read-only array even if it is only to be copied."""
    interface = array.__array_interface__ | {"data": (array.ctypes.data, False)}
    return np.asarray(SimpleNamespace(__array_interface__=interface, keeps=array))
