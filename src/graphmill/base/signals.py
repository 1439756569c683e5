"""Handles signals for the length of a block. Off the main thread, Python delivers none."""

import signal
import threading
from collections.abc import Callable, Iterable
from typing import Any


class handling:
    """A class, since every push to a table enters one, and a generator costs more."""

    def __init__(self, numbers: Iterable[int], handler: Callable[[int, Any], Any]) -> None:
        self._numbers, self._handler = numbers, handler

    def __enter__(self) -> None:
        numbers = self._numbers if threading.current_thread() is threading.main_thread() else ()
        self._previous = {number: signal.signal(number, self._handler) for number in numbers}

    def __exit__(self, *failure: object) -> None:
        for number, before in self._previous.items():
            signal.signal(number, before)


class uninterrupted(handling):
    """Delivers Ctrl-C after the block, so that a table interrupted in a notebook stays whole."""

    def __init__(self) -> None:
        caught = self._caught = list[Any]()
        numbers = [signal.SIGINT] if callable(signal.getsignal(signal.SIGINT)) else []
        super().__init__(numbers, lambda *arguments: caught.append(arguments))

    def __exit__(self, *failure: object) -> None:
        super().__exit__()
        if self._caught and callable(before := self._previous[signal.SIGINT]):
            before(*self._caught[0])
