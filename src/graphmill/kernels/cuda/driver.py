"""Every call that needs a GPU: torch for memory and streams, cuda.core to load and launch.

Only addresses cross between the two, so neither is tied to the other's version.
"""

import contextlib
import importlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from graphmill.base.errors import InputError, option, require
from graphmill.kernels.cuda import compiler
from graphmill.kernels.cuda.source import CudaSource


@dataclass(frozen=True)
class Description:
    name: str
    # 90 for compute capability 9.0.
    architecture: int
    memory: int
    # How many threads the GPU holds at once.
    resident_threads: int


class PinningError(Exception):
    """The driver's reason for not pinning some memory."""


class Driver:
    """One GPU. Work is queued on torch's current stream for it."""

    @staticmethod
    def count() -> int:
        """How many GPUs torch can use; an error with the remedy if none."""
        torch: Any = require("torch", "cuda")
        on_cpu = f"or use {option('device', 'cpu')}"
        if torch.version.cuda is None:
            raise InputError(
                f"No GPU can be used: torch {torch.__version__} was built without CUDA. "
                f"Install a CUDA build of torch (see pytorch.org), {on_cpu}."
            )
        if not torch.cuda.is_available():
            raise InputError(
                "No GPU was found. Check that nvidia-smi lists one, that its driver supports CUDA "
                f"{torch.version.cuda} and that CUDA_VISIBLE_DEVICES does not hide it, {on_cpu}."
            )
        return torch.cuda.device_count()

    @staticmethod
    def current() -> int:
        return require("torch", "cuda").cuda.current_device()

    def __init__(self, index: int) -> None:
        self._torch: Any = require("torch", "cuda")
        self._core, self._api = compiler.core(), importlib.import_module("cuda.bindings.driver")
        self.device = self._torch.device("cuda", index)
        found = self._torch.cuda.get_device_properties(index)
        self.description = Description(
            found.name,
            10 * found.major + found.minor,
            found.total_memory,
            found.multi_processor_count * found.max_threads_per_multi_processor,
        )
        if (target := compiler.target_for(self.description.architecture)) is None:
            raise InputError(
                f"{found.name} has compute capability {found.major}.{found.minor}, which is too "
                f"old for these kernels. Use a newer GPU, or {option('device', 'cpu')}."
            )
        self._target = target
        self._streams: dict[int, Any] = {}
        self._libraries: list[Any] = []  # a kernel lasts only as long as its library

    @contextlib.contextmanager
    def _in_context(self) -> Iterator[Any]:
        # torch binds a thread to the GPU's primary context only when it next needs it.
        # cuda.core binds that same context now, and torch restores the caller's GPU afterwards.
        with self._torch.cuda.device(self.device.index):
            device = self._core.Device(self.device.index)
            device.set_current()
            yield device

    def empty(self, shape: Sequence[int], dtype: Any) -> Any:
        return self._torch.empty(shape, dtype=dtype, device=self.device)

    def holds(self, tensor: Any) -> bool:
        return tensor.device == self.device

    def free_memory(self) -> int:
        cuda = self._torch.cuda
        kept_by_torch = cuda.memory_reserved(self.device) - cuda.memory_allocated(self.device)
        return cuda.mem_get_info(self.device)[0] + kept_by_torch

    def synchronize(self) -> None:
        self._torch.cuda.synchronize(self.device)

    def load(self, source: CudaSource) -> dict[str, Any]:
        code, kind = compiler.cached_code(source, self._target), self._core.ObjectCode
        with self._in_context():
            library = (kind.from_cubin if self._target.startswith("sm_") else kind.from_ptx)(code)
            self._libraries.append(library)
            return {name: library.get_kernel(name) for name in source.kernels}

    def launch(
        self, kernel: Any, blocks: int, block: int, arguments: list[Any], tensors: list[Any]
    ) -> None:
        """`arguments` are NumPy scalars, which cuda.core passes at exactly their width."""
        with self._in_context() as device:
            stream = self._torch.cuda.current_stream(self.device)
            if stream.cuda_stream not in self._streams:
                self._streams[stream.cuda_stream] = device.create_stream(stream)
            config = self._core.LaunchConfig(grid=blocks, block=block)
            self._core.launch(self._streams[stream.cuda_stream], config, kernel, *arguments)
            # A tensor made on another stream must not be reused before this kernel ends.
            for tensor in tensors:
                tensor.record_stream(stream)

    def pin(self, address: int, size: int, read_only: bool) -> int:
        """Locks host memory for all GPUs, and returns the address at which they read it."""
        api = self._api
        flags = api.CU_MEMHOSTREGISTER_PORTABLE | api.CU_MEMHOSTREGISTER_DEVICEMAP
        flags |= api.CU_MEMHOSTREGISTER_READ_ONLY if read_only else 0
        with self._in_context():
            (status,) = api.cuMemHostRegister(address, size, flags)
            if status == api.CUresult.CUDA_SUCCESS:
                status, mapped = api.cuMemHostGetDevicePointer(address, 0)
                if status == api.CUresult.CUDA_SUCCESS:
                    return int(mapped)
                api.cuMemHostUnregister(address)
        raise PinningError(status.name)

    def unpin(self, address: int) -> None:
        with self._in_context():
            self._api.cuMemHostUnregister(address)
