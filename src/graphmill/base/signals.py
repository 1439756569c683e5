"""Handles signals for the length of a block. Off the main thread, Python delivers none."""

import contextlib
import signal
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Any


@contextlib.contextmanager
def handling(numbers: Iterable[int], handler: Callable[[int, Any], Any]) -> Iterator[None]:
    on_main_thread = threading.current_thread() is threading.main_thread()
    previous = {number: signal.signal(number, handler) for number in numbers if on_main_thread}
    try:
        yield
    finally:
        for number, before in previous.items():
            signal.signal(number, before)


@contextlib.contextmanager
def uninterrupted() -> Iterator[None]:
    """Delivers Ctrl-C after the block, so that a table interrupted in a notebook stays whole."""
    handler, caught = signal.getsignal(signal.SIGINT), list[Any]()
    numbers = [signal.SIGINT] if callable(handler) else []
    try:
        with handling(numbers, lambda *arguments: caught.append(arguments)):
            yield
    finally:
        if caught and callable(handler):
            handler(*caught[0])
