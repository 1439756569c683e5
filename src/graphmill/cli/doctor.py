import importlib.metadata
import os
import platform
import tempfile
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from typing import Literal

import numpy as np

from graphmill.base.arrays import memory_limit
from graphmill.base.errors import InputError, MissingExtraError, printable
from graphmill.base.messages import in_bytes
from graphmill.base.rng import rng_key
from graphmill.base.threads import parallel_map, thread_count
from graphmill.base.version import VERSION
from graphmill.cli.result import Result
from graphmill.kernels import cpu
from graphmill.kernels.cache import cache_folder
from graphmill.kernels.cuda import compiler, driver, source
from graphmill.kernels.cuda.device import CudaDevice, get_device

# Each extra, the package that shows it to be there, and what it is for.
_EXTRAS = {
    "torch": ("torch", "torch modules and several processes"),
    "pyg": ("torch-geometric", "PyG's loaders"),
    "cuda": ("cuda-core", "GPUs"),
    "eval": ("scikit-learn", "the report's t-SNE map"),
    "excel": ("openpyxl", "Excel files"),
    "metis": ("pymetis", "ClusterData's partitions"),
    "networkx": ("networkx", "GML, GraphML and Pajek files"),
}
_VECTOR_UNITS = ("avx512f", "avx2", "fma", "f16c", "sve", "neon")


@dataclass(frozen=True)
class Check:
    name: str
    # "missing" is something optional; "failed" is something there that does not work.
    status: Literal["ok", "missing", "failed"]
    detail: str
    remedy: str | None = None


def run() -> Result:
    """Names the remedy for whatever is missing or has failed.

    Example: graphmill doctor
    """
    checks = [*_machine(), _cpu_kernels(), _cache(), *_extras(), *_gpus()]
    width, lines = max(len(check.name) for check in checks), []
    for check in checks:
        lines.append(f"{check.status:<9}{check.name:<{width}}  {printable(check.detail)}")
        if check.remedy:
            lines.append(f"{'':<{width + 11}}{printable(check.remedy)}")
    healthy = all(check.status != "failed" for check in checks)
    fields = {"ok": healthy, "checks": [asdict(check) for check in checks]}
    return Result(fields, lines, exit_status=0 if healthy else 1)


def _failed(name: str, error: Exception, remedy: str) -> Check:
    return Check(
        name, "failed", f"{type(error).__name__}: {' '.join(str(error).split())[:300]}", remedy
    )


def _missing(name: str, error: Exception) -> Check:
    """graphmill's own errors give the fault in one sentence, and then the remedy."""
    fault, _, remedy = str(error).partition(". ")
    return Check(name, "missing", fault, remedy)


def _version(package: str) -> str | None:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return None


def _machine() -> Iterator[Check]:
    versions = ", ".join(f"{name} {_version(name)}" for name in ("numpy", "numba", "pyarrow"))
    yield Check("graphmill", "ok", f"{VERSION}, Python {platform.python_version()}, {versions}")
    try:
        llvm = importlib.import_module("llvmlite.binding")
        features = llvm.get_host_cpu_features()
        units = " ".join(unit for unit in _VECTOR_UNITS if features.get(unit)) or "no wide vectors"
        yield Check("processor", "ok", f"{platform.machine()} {llvm.get_host_cpu_name()}: {units}")
    except Exception as error:
        yield _failed("processor", error, "Run: pip install --force-reinstall numba llvmlite")
    usable, cores, memory = thread_count(None), os.cpu_count() or 1, memory_limit()
    remedy = "This process is limited by its affinity, container or job. Lift that to use them all."
    yield Check("threads", "ok", f"{usable} of {cores} cores", remedy if usable < cores else None)
    yield Check("memory", "ok", "unknown" if memory is None else in_bytes(memory))


def _cpu_kernels() -> Check:
    try:
        order = np.empty(100, np.int64)
        cpu.random.fill_permutation(rng_key(0), order)
        if sorted(order) != list(range(100)):
            raise RuntimeError("a kernel gave a wrong result")
    except Exception as error:
        return _failed("CPU kernels", error, "Run: pip install --upgrade numba")
    return Check("CPU kernels", "ok", "compile and run")


def _cache() -> Check:
    try:
        folder = cache_folder()
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except (OSError, ImportError) as error:
        remedy = "Every run will compile again. Set GRAPHMILL_CACHE_DIR to a writable folder."
        return _failed("kernel cache", error, remedy)
    return Check("kernel cache", "ok", str(folder))


def _extras() -> Iterator[Check]:
    for extra, (package, purpose) in _EXTRAS.items():
        if version := _version(package):
            yield Check(f"extra {extra}", "ok", f"{package} {version}")
        else:
            remedy = f'In graphmill\'s folder, run: pip install ".[{extra}]"'
            yield Check(f"extra {extra}", "missing", f"needed for {purpose}", remedy)


def _gpus() -> Iterator[Check]:
    count, architectures = 0, set()
    try:
        count = driver.Driver.count()
    except (InputError, MissingExtraError) as error:
        yield _missing("GPU", error)
    except Exception as error:
        yield _failed("GPU", error, "torch does not load. Install it again.")
    for name in (f"cuda:{index}" for index in range(count)):
        try:
            gpu = get_device(name)
            architectures.add(gpu.description.architecture)
            yield _tried(gpu)
        except (InputError, MissingExtraError) as error:
            fault, _, remedy = str(error).partition(". ")
            yield Check(name, "failed", fault, remedy)
        except Exception as error:
            yield _failed(name, error, "Check that the driver is as new as torch's CUDA version.")
    try:
        yield _cuda_kernels(architectures)
    except MissingExtraError as error:
        yield _missing("CUDA kernels", error)
    except Exception as error:
        yield _failed("CUDA kernels", error, compiler.INSTALL)


def _tried(gpu: CudaDevice) -> Check:
    """Runs a kernel that reads and writes both pinned host memory and the GPU's."""
    rows, out = np.arange(64, dtype=np.int32), gpu.empty(64, np.int32)
    pinned = gpu.pin(rows, "a trial", "Without it, graphs and features must fit the GPU.")
    gather = gpu.kernels("gather", WORD="u32").gather
    wanted, bad_index = gpu.upload([*rows[:0:-1], 64], np.int64), gpu.host_word()
    gather(pinned, 64, None, None, 1, wanted, 64, out, bad_index, threads=64)
    if gpu.download(out).tolist() != [*rows[:0:-1], -1] or bad_index.take() != 64:
        raise RuntimeError("a kernel gave a wrong result")
    found = gpu.description
    memory = f"{in_bytes(gpu.free_memory())} of {in_bytes(found.memory)} free"
    return Check(gpu.name, "ok", f"{found.name}, sm_{found.architecture}, {memory}, runs kernels")


def _cuda_kernels(architectures: set[int]) -> Check:
    targets = sorted(filter(None, map(compiler.target_for, architectures))) or ["sm_90"]
    texts = [source.read(path, source.examples(path)[0]) for path in source.files()]
    pairs = [(text, target) for text in texts for target in targets]
    parallel_map(lambda pair: compiler.cached_code(*pair), pairs, None)
    version = ".".join(map(str, compiler.nvrtc()[0]))
    return Check("CUDA kernels", "ok", f"NVRTC {version} compiles all for {', '.join(targets)}")
