"""Stands in for `kernels/cuda/driver.py`: two GPUs, whose kernels g++ compiles for the host."""

import contextlib
import ctypes
import functools
import hashlib
import math
import mmap
import os
import platform
import subprocess
import tempfile
import threading
from dataclasses import dataclass, field
from pathlib import Path

import torch

from graphmill.kernels.cache import cache_folder
from graphmill.kernels.cuda import device, driver, pinning
from tests.shim import streams
from tests.shim.tensors import OnGpu0, OnGpu1

HERE = Path(__file__).parent
# Not a multiple of the page size, so that the stacks' tops fall in different cache sets.
STACK = 64 * 1024 + 320

_FLAGS = "-std=c++17 -shared -fPIC -fno-gnu-unique -fno-strict-aliasing -ffp-contract=off"
_FLAGS += " -fno-exceptions -fno-math-errno -fvisibility=hidden -Wl,-Bsymbolic -Werror=return-type"
_CHECKED = "-O1 -g -fsanitize=address,undefined -fno-sanitize-recover=all"
_running = threading.Lock()


@dataclass
class Faults:
    """What a test can make go wrong, and what it can count."""

    # Any one allocation above this many bytes fails.
    memory: int = 8 << 30
    # This many more allocations succeed, and then all fail.
    allocations_left: float = math.inf
    # Pinning more than a page fails.
    pinning_fails: bool = False
    launches: int = 0
    # If not None, each kernel's name gets the most basic blocks that one of its threads ran.
    longest_thread: dict[str, int] | None = None
    pinned: dict[int, int] = field(default_factory=dict)


class HostDriver:
    faults = Faults()

    count = staticmethod(lambda: 2)
    current = staticmethod(lambda: 0)

    def __init__(self, index):
        self._type = (OnGpu0, OnGpu1)[index]
        self.description = driver.Description("host shim", 0, Faults.memory, multiprocessors=2)
        self._side_stream = streams.Stream("side")

    def empty(self, shape, dtype):
        size = math.prod(shape) * dtype.itemsize
        self.faults.allocations_left -= 1
        if size > self.faults.memory or self.faults.allocations_left < 0:
            raise torch.OutOfMemoryError("CUDA out of memory.")
        tensor = torch.empty(shape, dtype=dtype)
        ctypes.memset(tensor.data_ptr(), 0x7B, size)  # a huge index, or a huge float
        streams.made(tensor)
        return tensor.as_subclass(self._type)

    def holds(self, tensor):
        return type(tensor) is self._type

    def free_memory(self):
        return self.faults.memory

    def synchronize(self):
        streams.wait_for_all()

    def start_upload(self, values, out):
        streams.use(out, writes=True)
        with torch._C.DisableTorchFunctionSubclass():
            out.copy_(values)

    def start_download(self, tensor):
        streams.use(tensor, writes=False)
        with torch._C.DisableTorchFunctionSubclass():
            return tensor.clone()

    def on_side_stream(self):
        return streams.on(self._side_stream)

    def record_event(self):
        return streams.Event()

    def take_over(self, event, tensors):
        event.hold_up_current_stream()
        for tensor in tensors:
            streams.record_stream(tensor)

    def load(self, source):
        text = source.text + "".join(map(_entry, source.kernels.items()))
        return {name: (text, name, source.kernels[name]) for name in source.kernels}

    def blocks_per_multiprocessor(self, kernel, block):
        return max(1, 256 // block)

    def launch(self, kernel, blocks, block, arguments, tensors):
        (text, name, parameters), longest = kernel, self.faults.longest_thread
        pairs = zip(parameters, arguments, strict=True)
        written = {int(value) for p, value in pairs if p.is_pointer and not p.is_const}
        with torch._C.DisableTorchFunctionSubclass():
            for tensor in tensors:
                streams.record_stream(tensor)
                streams.use(tensor, tensor.data_ptr() in written)
        run = getattr(_library(text, longest is not None), f"launch_{name}")
        words = b"".join(argument.tobytes().ljust(8, b"\0") for argument in arguments)
        fault = ctypes.create_string_buffer(512)
        with _running:
            self.faults.launches += 1
            steps = run(words, blocks, block, _stacks(), ctypes.c_ulong(STACK), fault)
        if fault.value:
            raise RuntimeError(fault.value.decode())
        if longest is not None:
            longest[name] = max(longest.get(name, 0), steps)

    def pin(self, address, size, read_only):
        pinned = self.faults.pinned
        if self.faults.pinning_fails and size > mmap.PAGESIZE:
            raise driver.PinningError("CUDA_ERROR_OUT_OF_MEMORY")
        if any(at < address + size and address < at + n for at, n in list(pinned.items())):
            raise driver.PinningError("CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED")
        pinned[address] = size
        return address

    def unpin(self, address):
        del self.faults.pinned[address]


@functools.cache
def _stacks():
    memory = mmap.mmap(-1, 1024 * STACK, flags=mmap.MAP_PRIVATE)
    return (ctypes.c_char * len(memory)).from_buffer(memory)


def _entry(kernel):
    name, parameters = kernel
    types = [f"{'const ' * p.is_const}{p.type}{'*' * p.is_pointer}" for p in parameters]
    types = [kind if kind.endswith("*") else kind.removeprefix("const ") for kind in types]
    values = ", ".join(f"shim::value_of<{kind}>(a[{i}])" for i, kind in enumerate(types))
    return f"""
        static void (*const as_parsed_{name})({", ".join(types)}) = {name};
        extern "C" __attribute__((visibility("default"))) int launch_{name}(
            const shim::Bits* given, unsigned blocks, unsigned block,
            char* stacks, unsigned long size, char* fault) {{
            auto body = [](const shim::Bits* a) {{ {name}({values}); }};
            shim::run_grid(body, given, blocks, block, stacks, size, fault);
            return shim::most_steps;
        }}
    """


def is_sanitized():
    return hasattr(ctypes.CDLL(None), "__asan_init")


@functools.cache
def _library(kernels, counts_steps):
    text = "".join((HERE / name).read_text() for name in ("runtime.h", "builtins.h")) + kernels
    flags = f"{_FLAGS} {_CHECKED if is_sanitized() else '-O2'}".split()
    flags += ["-fsanitize-coverage=trace-pc", "-DCOUNT_STEPS"] * counts_steps
    digest = hashlib.sha256(f"{platform.machine()} {flags} {text}".encode()).hexdigest()
    path = cache_folder() / "shim" / f"{digest[:32]}.so"
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as folder:
            draft = Path(folder, path.name)
            compiler = subprocess.run(
                ["g++", *flags, "-x", "c++", "-", "-o", draft],
                input=text,
                text=True,
                capture_output=True,
                env=os.environ | {"LD_PRELOAD": ""},
            )
            if compiler.returncode:
                raise RuntimeError(compiler.stderr)
            draft.replace(path)
    return ctypes.CDLL(str(path))


_shim_gpus = {}


@contextlib.contextmanager
def installed():
    """Within this block `device="cuda"` means the shim. It yields fresh `Faults`."""
    before = driver.Driver, device._gpus, device._opened_by, pinning._regions
    driver.Driver, device._gpus, device._opened_by = HostDriver, _shim_gpus, os.getpid()
    pinning._regions = type(pinning._regions)()
    HostDriver.faults = Faults(pinned=HostDriver.faults.pinned)
    try:
        yield HostDriver.faults
    finally:
        driver.Driver, device._gpus, device._opened_by, pinning._regions = before
