"""A read-write lock: many lookups at once, or one change."""

import contextlib
import os
import threading
import weakref
from collections.abc import Iterator


class ReadWriteLock:
    """A waiting writer goes before later readers, so that lookups cannot starve training."""

    def __init__(self) -> None:
        self._reset()
        _locks.add(self)

    def _reset(self) -> None:
        self._turn = threading.RLock()
        self._no_readers = threading.Condition(threading.Lock())
        self._readers: set[object] = set()

    @contextlib.contextmanager
    def shared(self) -> Iterator[None]:
        reader = object()
        try:
            with self._turn:
                self._readers.add(reader)
            yield
        finally:
            with self._no_readers:
                self._readers.discard(reader)
                self._no_readers.notify()

    @contextlib.contextmanager
    def exclusive(self) -> Iterator[None]:
        with self._turn:
            if self._readers:
                with self._no_readers:
                    self._no_readers.wait_for(lambda: not self._readers)
            yield


_locks: weakref.WeakSet[ReadWriteLock] = weakref.WeakSet()


def _reset_locks() -> None:
    """The threads that held them do not exist in a forked child."""
    for lock in _locks:
        lock._reset()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_reset_locks)
