"""Streams and events, as bookkeeping. Work runs at once here, but must be ordered as on a GPU.

A stream has a vector clock: how much of each stream's work is sure to precede its next. Using a
tensor that another stream may still be writing is an error, and so is using one whose allocator
was not told. The GPU is taken to be far behind: an event has happened only if the host has waited.
"""

import contextlib
import threading
import weakref

import torch

# Each call that would have blocked the host, and the name of the stream that it waited for.
waits = []
_all = weakref.WeakSet()
# The work that the host has seen completed.
_seen = {}
_thread = threading.local()


class Stream:
    def __init__(self, name):
        self.name, self.clock = name, {self: 0}
        _all.add(self)


_DEFAULT = Stream("default")


def current():
    return getattr(_thread, "stream", _DEFAULT)


@contextlib.contextmanager
def on(stream):
    before, _thread.stream = current(), stream
    try:
        yield
    finally:
        _thread.stream = before


def _learn(clock, other):
    for stream, tick in other.copy().items():
        clock[stream] = max(clock.get(stream, 0), tick)


def wait(call):
    waits.append((call, current().name))
    _learn(_seen, current().clock)


def wait_for_all():
    waits.append(("synchronize", "all"))
    for stream in list(_all):
        _learn(_seen, stream.clock)


class Event:
    def __init__(self):
        self._stream, self._clock = current(), current().clock.copy()

    def query(self):
        return _seen.get(self._stream, 0) >= self._clock[self._stream]

    def synchronize(self):
        waits.append(("event", self._stream.name))
        _learn(_seen, self._clock)

    def hold_up_current_stream(self):
        _learn(current().clock, self._clock)


def _notes(tensor):
    """Kept on the storage, which all views share. Empty for memory that is new."""
    with torch._C.DisableTorchFunctionSubclass():
        return vars(tensor.untyped_storage())


def made(tensor):
    if not (notes := _notes(tensor)):
        notes["streams"] = {current()}
        use(tensor, writes=True)


def record_stream(tensor):
    if notes := _notes(tensor):
        notes["streams"].add(current())


def use(tensor, writes):
    if not (notes := _notes(tensor)):
        return
    stream = current()
    writer, tick = notes.get("written", (stream, 0))
    if max(stream.clock.get(writer, 0), _seen.get(writer, 0)) < tick:
        raise RuntimeError(f"the {writer.name} stream may still be writing this tensor.")
    if stream not in notes["streams"]:
        raise RuntimeError(f"this tensor may be freed under the {stream.name} stream.")
    if writes:
        stream.clock[stream] += 1
        notes["written"] = stream, stream.clock[stream]
