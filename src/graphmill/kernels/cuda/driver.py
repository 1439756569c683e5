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
    multiprocessors: int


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
            found.multi_processor_count,
        )
        if (target := compiler.target_for(self.description.architecture)) is None:
            raise InputError(
                f"{found.name} has compute capability {found.major}.{found.minor}, which is too "
                f"old for these kernels. Use a newer GPU, or {option('device', 'cpu')}."
            )
        self._target = target
        self._context: int | None = None
        self._streams: dict[int, Any] = {}
        # Work on it is short and awaited, so it goes ahead of a long training step's blocks.
        self._side_stream = self._torch.cuda.Stream(self.device, priority=-1)
        self._libraries: list[Any] = []  # a kernel lasts only as long as its library

    @contextlib.contextmanager
    def _in_context(self) -> Iterator[None]:
        # torch binds a thread to the GPU's primary context only when it next needs it.
        # cuda.core binds that same context now, and torch restores the caller's GPU afterwards.
        with self._torch.cuda.device(self.device.index):
            self._core.Device(self.device.index).set_current()
            self._context = int(self._api.cuCtxGetCurrent()[1])
            yield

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

    def start_upload(self, values: Any, out: Any) -> None:
        """A copy from pageable memory would wait for the stream, so this goes by a pinned buffer.
        torch reuses that buffer only once the copy is done."""
        out.copy_(self._pinned_like(out).copy_(values), non_blocking=True)

    def start_download(self, tensor: Any) -> Any:
        """A host tensor, which holds the values once a later event has happened."""
        return self._pinned_like(tensor).copy_(tensor, non_blocking=True)

    def _pinned_like(self, tensor: Any) -> Any:
        return self._torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu", pin_memory=True)

    @contextlib.contextmanager
    def on_side_stream(self) -> Iterator[None]:
        # Without the outer block, a new thread would open a context on GPU 0 as it leaves.
        with self._torch.cuda.device(self.device.index), self._torch.cuda.stream(self._side_stream):
            yield

    def record_event(self) -> Any:
        """The end of what is queued so far. It has `query()`, and `synchronize()`, which waits."""
        return self._torch.cuda.current_stream(self.device).record_event()

    def take_over(self, event: Any, tensors: list[Any]) -> None:
        """Lets the current stream use tensors that another completes by `event`."""
        stream = self._torch.cuda.current_stream(self.device)
        stream.wait_event(event)
        for tensor in tensors:
            tensor.record_stream(stream)

    def load(self, source: CudaSource) -> dict[str, Any]:
        code, kind = compiler.cached_code(source, self._target), self._core.ObjectCode
        with self._in_context():
            library = (kind.from_cubin if self._target.startswith("sm_") else kind.from_ptx)(code)
            self._libraries.append(library)
            return {name: library.get_kernel(name) for name in source.kernels}

    def blocks_per_multiprocessor(self, kernel: Any, block: int) -> int:
        with self._in_context():
            return kernel.occupancy.max_active_blocks_per_multiprocessor(block, 0)

    def launch(
        self, kernel: Any, blocks: int, block: int, arguments: list[Any], tensors: list[Any]
    ) -> None:
        """`arguments` are NumPy scalars, which cuda.core passes at exactly their width."""
        # Binding the context costs more than a launch, and a thread usually has it already.
        if int(self._api.cuCtxGetCurrent()[1]) == self._context:
            return self._launch(kernel, blocks, block, arguments, tensors)
        with self._in_context():
            return self._launch(kernel, blocks, block, arguments, tensors)

    def _launch(
        self, kernel: Any, blocks: int, block: int, arguments: list[Any], tensors: list[Any]
    ) -> None:
        core, stream = self._core, self._torch.cuda.current_stream(self.device)
        if (handle := stream.cuda_stream) not in self._streams:
            # cuda.core refuses this on a thread whose context only torch has bound.
            with self._in_context():
                self._streams[handle] = core.Device(self.device.index).create_stream(stream)
        config = core.LaunchConfig(grid=blocks, block=block)
        core.launch(self._streams[handle], config, kernel, *arguments)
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
