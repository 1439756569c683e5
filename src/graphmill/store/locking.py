"""Locks between processes. The system frees one when its holder ends, however that ends."""

import contextlib
import errno
from collections.abc import Iterator
from pathlib import Path

from graphmill.base.errors import InputError


@contextlib.contextmanager
def locked(path: Path, seconds: float, refusal: str, *, keep: bool = True) -> Iterator[None]:
    """Holds the lock file `path`, or raises `refusal` after `seconds`. Without `keep`, the file is
    deleted afterwards, and a file system without locks does without."""
    import filelock

    held: contextlib.AbstractContextManager[object]
    while True:
        try:
            held = filelock.FileLock(path).acquire(timeout=seconds)
        except filelock.Timeout:
            raise InputError(refusal) from None
        except OSError as error:
            if keep or error.errno not in (errno.ENOLCK, errno.EOPNOTSUPP):
                raise
            held = contextlib.nullcontext()
        with held:
            if not path.exists() and not isinstance(held, contextlib.nullcontext):
                # Its last holder deleted it as we opened it.
                continue
            try:
                yield
            finally:
                if not keep:
                    with contextlib.suppress(OSError):  # Windows keeps an open file
                        path.unlink()
            return
