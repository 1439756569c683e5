"""Compiles CUDA source with NVRTC, which needs no GPU, and keeps the machine code on disk."""

import functools
import hashlib
import importlib
import io
from typing import Any

from graphmill.base.errors import MissingExtraError, require
from graphmill.base.messages import announce_wait
from graphmill.kernels.cache import cache_folder, read_code, write_code
from graphmill.kernels.cuda.source import CudaSource

INSTALL = 'In graphmill\'s folder, run: pip install ".[cuda]"'


@functools.cache
def nvrtc() -> tuple[tuple[int, int], list[int]]:
    """NVRTC's version, and the architectures that it knows, such as 90."""
    core()
    try:
        bindings = importlib.import_module("cuda.bindings.nvrtc")
        _, major, minor = bindings.nvrtcVersion()
        return (major, minor), sorted(bindings.nvrtcGetSupportedArchs()[1])
    except (ImportError, RuntimeError) as error:
        reason = str(error).partition("\n")[0]
        raise MissingExtraError(f"NVRTC cannot be loaded: {reason}. {INSTALL}") from error


def core() -> Any:
    try:
        return require("cuda.core", "cuda")
    except MissingExtraError:
        raise
    except ImportError as error:  # it checks its bindings' version on import
        raise MissingExtraError(f"cuda.core cannot be loaded: {error} {INSTALL}") from error


def target_for(architecture: int) -> str | None:
    """Machine code for a GPU that NVRTC knows, PTX for a newer one, and None for an older one."""
    known = [each for each in nvrtc()[1] if 70 <= each <= architecture]
    if not known:
        return None
    return f"sm_{architecture}" if architecture in known else f"compute_{known[-1]}"


def compile_source(source: CudaSource, target: str) -> tuple[bytes, str]:
    """The code for a target such as "sm_90", and the compiler's warnings, of spills too."""
    nvrtc()
    options = core().ProgramOptions(
        name=source.name, arch=target, std="c++17", lineinfo=True, ptxas_options="--warn-on-spills"
    )
    warnings = io.StringIO()
    program = core().Program(source.text, "c++", options)
    compiled = program.compile("cubin" if target.startswith("sm_") else "ptx", logs=warnings)
    return bytes(compiled.code), warnings.getvalue().strip("\0 \n")


def cached_code(source: CudaSource, target: str) -> bytes:
    digest = hashlib.sha256(f"{nvrtc()[0]} {target} {source.text}".encode()).hexdigest()
    path = cache_folder() / "cuda" / digest[:32]
    if (code := read_code(path)) is None:
        announce_wait("Compiling CUDA kernels. This takes some seconds, the first time only.")
        write_code(path, code := compile_source(source, target)[0])
    return code
