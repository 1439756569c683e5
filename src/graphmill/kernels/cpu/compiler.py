"""The `kernel` decorator: compiles on first call, releases the GIL, and caches the machine code.

Kernels cannot allocate. That leaves memory to Python, and spares arrays their reference counts,
which are atomic and would make threads contend.

Numba's own cache misses edits to a callee in another file, fails where nothing is writable, and
lets two processes overwrite each other's index. Ours keeps one file per compiled function, named
by a digest of everything that went into it.
"""

import contextlib
import functools
import hashlib
import mmap
import os
import pickle
import re
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import numba
from numba.core.caching import NullCache
from numba.core.compiler import CompileResult
from numba.core.compiler_lock import global_compiler_lock
from numba.core.serialize import dumps

from graphmill.base.messages import announce_wait
from graphmill.kernels.cache import cache_folder, read_code, write_code

Kernel = Callable[..., Any]
Typed = TypeVar("Typed", bound=Kernel)

# Sums may be reordered and fused, but NaN and infinity keep their meaning.
_FAST_MATH = {"contract", "reassoc", "arcp", "nsz"}
_TURN_SECONDS = 30
_OPTIONS = {"nogil": True, "error_model": "numpy", "_nrt": False, "no_cfunc_wrapper": True}

if hasattr(os, "register_at_fork"):
    # A fork in the middle of another thread's compile would leave the child's lock held for good.
    os.register_at_fork(
        before=global_compiler_lock.acquire,
        after_in_parent=global_compiler_lock.release,
        after_in_child=global_compiler_lock.release,
    )


def kernel(function: Typed) -> Typed:
    """Compiles a function that Python, or another kernel, calls.

    To compile per constant (a row width, say), define the kernel inside a `functools.cache`d
    function of those constants. Never close over data.
    """
    compiled = numba.njit(fastmath=_FAST_MATH, **_OPTIONS)(_named_by_constants(function))
    compiled._cache = cache = _CodeCache(function)
    compile_for = compiled.compile

    def compile_in_turn(signature: Any) -> Any:
        with global_compiler_lock, cache.turn:
            return compile_for(signature)

    compiled.compile = compile_in_turn
    return compiled


def inline(function: Kernel) -> Kernel:
    """Compiles a helper that only kernels call, into each caller."""
    helper = numba.njit(fastmath=_FAST_MATH, forceinline=True, no_cpython_wrapper=True, **_OPTIONS)
    return helper(_named_by_constants(function))


def _named_by_constants(function: Kernel) -> Kernel:
    """Gives each specialisation its own symbol and cache file."""
    for cell in function.__closure__ or ():
        value = cell.cell_contents
        described = value.py_func.__qualname__ if hasattr(value, "py_func") else repr(value)
        function.__qualname__ += "_" + hashlib.sha256(described.encode()).hexdigest()[:8]
    return function


@functools.cache
def _sources(path: Path) -> frozenset[bytes]:
    """The text of a kernel file and of every kernel file that it imports, however indirectly."""
    text = path.read_bytes()
    imported = re.findall(rb"^from graphmill\.kernels\.cpu\.(\w+) import", text, re.MULTILINE)
    files = [Path(__file__).with_name(f"{name.decode()}.py") for name in imported]
    return frozenset({text}).union(*map(_sources, files))


class _CodeCache(NullCache):
    def __init__(self, function: Kernel) -> None:
        self._name, self.turn = function.__qualname__, contextlib.ExitStack()
        # Read now, not at the first call: by then the file may have been upgraded under us.
        try:
            self._sources = sorted(_sources(Path(function.__code__.co_filename)))
        except OSError:
            self._sources = []

    def _path(self, signature: Any, codegen: Any) -> Path:
        target = (numba.__version__, codegen.magic_tuple(), numba.config.BOUNDSCHECK)
        digest = hashlib.sha256(repr((self._name, signature, target, sys.version)).encode())
        for text in self._sources:
            digest.update(text)
        return cache_folder() / "cpu" / digest.hexdigest()[:32]

    def load_overload(self, signature: Any, context: Any) -> Any:
        # Numba's own cache first imports every implementation it has, which takes half a second.
        # Kernels that do not allocate need none of them.
        path = self._path(signature, context.codegen())
        _check_room(megabytes=8)
        if loaded := _load(path, context):
            return loaded
        # The first compile loads SciPy's BLAS, which can hang where its buffers do not fit.
        _check_room(megabytes=16 if "scipy.linalg" in sys.modules else 64)
        announce_wait("Compiling kernels. This takes some seconds, the first time only.")
        import filelock

        # Ranks start together. One compiles each kernel, and the others load it.
        with contextlib.suppress(OSError, NotImplementedError):
            path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            self.turn.enter_context(filelock.FileLock(path.with_suffix(".lock"), _TURN_SECONDS))
        return _load(path, context)

    def save_overload(self, signature: Any, result: Any) -> None:
        if not self._sources or result.library.has_dynamic_globals:
            return
        write_code(self._path(signature, result.codegen), dumps(result._reduce()))


def _check_room(megabytes: int) -> None:
    """Under a cap on memory, LLVM would abort the process where Python raises."""
    try:
        mmap.mmap(-1, megabytes << 20, access=mmap.ACCESS_COPY).close()
    except OSError:
        raise MemoryError("A kernel cannot be loaded. Raise the limit on memory.") from None


def _load(path: Path, context: Any) -> Any:
    if code := read_code(path):
        with contextlib.suppress(Exception):  # whatever is wrong with it, compiling again mends it
            return CompileResult._rebuild(context, *pickle.loads(code))
    return None
