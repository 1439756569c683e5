"""Compiled code on disk, for CPU and CUDA kernels alike: one file each, with its own checksum."""

import contextlib
import functools
import hashlib
import os
import secrets
from pathlib import Path

from graphmill.base.messages import warn


def cache_folder() -> Path:
    if given := os.environ.get("GRAPHMILL_CACHE_DIR"):
        return Path(given)
    import platformdirs

    return Path(platformdirs.user_cache_dir("graphmill"))


def read_code(path: Path) -> bytes | None:
    """None if the file is missing or damaged; compiling again mends either."""
    with contextlib.suppress(OSError):
        stored = path.read_bytes()
        if hashlib.sha256(stored[32:]).digest() == stored[:32]:
            return stored[32:]
    return None


def write_code(path: Path, code: bytes) -> None:
    draft = path.with_suffix("." + secrets.token_hex(4))
    try:
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        draft.write_bytes(hashlib.sha256(code).digest() + code)
        draft.replace(path)
    except OSError:
        _warn_of_unwritable(path.parent)
        with contextlib.suppress(OSError):
            draft.unlink()


@functools.cache
def _warn_of_unwritable(folder: Path) -> None:
    warn(
        f"Cannot write to {folder}, so every run will compile again. "
        "Set GRAPHMILL_CACHE_DIR to a writable folder."
    )
