"""Keeps a long log's rows in a temporary file, and deals them back in shuffled windows.

Rows are written once, in slabs of about a hundred that have one label. A window takes a slab from
each stretch of the log's clicks and of its other rows, so every window is a fair sample of the
whole, however that is sorted. Memory holds a few windows, and 16 bytes for each slab.
"""

import contextlib
import os
import tempfile
import threading
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from graphmill.base.arrays import Array, aranges
from graphmill.base.errors import InputError, printable
from graphmill.base.rng import rng_key
from graphmill.ctr.rows import CodedChunk, PackedRows, Samples
from graphmill.kernels import cpu
from graphmill.training.shuffle import permutation

_SLAB_WORDS, _MOST_SLAB_ROWS = 1 << 12, 256
_WINDOW_SLABS = 256
# The slabs of a rare label are split among windows, until each window has this many pieces.
_LEAST_PIECES = 32
_SLAB = np.dtype([("start", "i8"), ("words", "u4"), ("rows", "u2"), ("label", "u2")])


class ScratchFile:
    """A nameless file that any thread may append arrays to, and read them from."""

    def __init__(self) -> None:
        with _explained():
            self._file = tempfile.TemporaryFile(prefix="graphmill-", buffering=0)  # noqa: SIM115
        self._lock, self._end = threading.Lock(), 0

    def close(self) -> None:
        self._file.close()

    def append(self, array: Array) -> int:
        """Gives where it starts."""
        with self._lock:
            start, self._end = self._end, self._end + array.nbytes
        with _explained():
            self._move(array, start, writing=True)
        return start

    def read_into(self, array: Array, start: int) -> None:
        self._move(array, start, writing=False)

    def _move(self, array: Array, start: int, writing: bool) -> None:
        left = array.data.cast("B")
        while left:
            if hasattr(os, "preadv"):
                done = (os.pwritev if writing else os.preadv)(self._file.fileno(), [left], start)
            else:
                with self._lock:
                    self._file.seek(start)
                    done = self._file.write(left) if writing else self._file.readinto(left)
            if not done:
                raise OSError("The temporary file of the log's rows is cut short.")
            left, start = left[done:], start + done


@contextlib.contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(
            f"The log is too long for memory, and its rows cannot be kept in "
            f"{printable(tempfile.gettempdir())}: {error.strerror or error}. "
            "Set TMPDIR to a folder on a disk with more room."
        ) from error


def write_slabs(
    file: ScratchFile, chunk: CodedChunk, key: np.uint64 | None
) -> tuple[Array, PackedRows]:
    """Writes a chunk, and gives its slabs. With a `key`, rows are shuffled and sorted by label."""
    labels, order = np.zeros(len(chunk), np.uint16), None
    if key is not None:
        labels = chunk.labels[chunk.kept].astype(np.uint16)
        order = permutation(key, len(chunk))
        order = order[np.argsort(labels[order], kind="stable")]
        labels = labels[order]
    rows = chunk.packed(order)
    size = int(np.clip(_SLAB_WORDS * len(rows) // len(rows.words), 1, _MOST_SLAB_ROWS))
    misses = len(labels) - int(np.count_nonzero(labels))
    firsts = np.append(np.arange(0, misses, size), np.arange(misses, len(rows), size))
    slabs = np.empty(len(firsts), _SLAB)
    slabs["start"] = file.append(rows.words) + 8 * rows.starts[firsts]
    slabs["words"] = np.diff(rows.starts[firsts], append=len(rows.words))
    slabs["rows"], slabs["label"] = np.diff(firsts, append=len(rows)), labels[firsts]
    return slabs, rows


class Spool:
    """The rows in `file`, whose slabs are given in the order of the log."""

    def __init__(self, file: ScratchFile, slabs: Sequence[Array], seed: int) -> None:
        self.file, self._seed = file, seed
        self._slabs = np.concatenate([np.empty(0, _SLAB), *slabs])
        self.windows = -(-len(self._slabs) // _WINDOW_SLABS)
        self._by_label = [np.flatnonzero(self._slabs["label"] == label) for label in (0, 1)]

    def dealt(self, window: int) -> PackedRows:
        """A fair sample, shuffled. Every row is in one window."""
        chosen, parts, strides = [], [], []
        for label, slabs in enumerate(self._by_label):
            stride = -(-_LEAST_PIECES * self.windows // max(len(slabs), 1))
            stride, windows = min(stride, _MOST_SLAB_ROWS), self.windows
            # Each stretch of pieces goes round the windows, from a random one.
            stretches = np.arange(-(-stride * len(slabs) // windows))
            turns = np.empty(len(stretches), np.int64)
            key = rng_key(self._seed, "stretches", label)
            cpu.random.fill_below(key, np.full(len(stretches), windows), turns)
            pieces = stretches * windows + (window + turns) % windows
            pieces = pieces[pieces < stride * len(slabs)]
            chosen.append(slabs[pieces // stride])
            parts.append(pieces % stride)
            strides.append(np.full(len(pieces), stride))
        dealt = self._slabs[np.concatenate(chosen)]
        rows, counts = self._read(dealt), dealt["rows"].astype(np.int64)
        part, step = (np.repeat(np.concatenate(each), counts) for each in (parts, strides))
        within = aranges(np.zeros_like(counts), counts)
        return self._shuffled(rows.take(within % step == part), window)

    def in_order(self, window: int, shuffled: bool = True) -> PackedRows:
        """One stretch of the log. The first is the one that may be short."""
        stop = len(self._slabs) - (self.windows - 1 - window) * _WINDOW_SLABS
        rows = self._read(self._slabs[max(stop - _WINDOW_SLABS, 0) : stop])
        return self._shuffled(rows, window) if shuffled else rows

    def _shuffled(self, rows: PackedRows, window: int) -> PackedRows:
        return rows.take(permutation(rng_key(self._seed, "window", window), len(rows)))

    def _read(self, slabs: Array) -> PackedRows:
        words, at = np.empty(slabs["words"].sum(dtype=np.int64), np.uint64), 0
        for start, count in zip(slabs["start"].tolist(), slabs["words"].tolist(), strict=True):
            self.file.read_into(words[at : at + count], start)
            at += count
        return PackedRows.of_words(words, int(slabs["rows"].sum(dtype=np.int64)))


class WindowCache:
    """Keeps windows whose keys have been looked up, so that later epochs only read them."""

    def __init__(self) -> None:
        self._file: ScratchFile | None = None
        self._places: dict[int, list[tuple[int, int, Any]]] = {}

    def put(self, window: int, samples: Samples) -> None:
        self._file = file = self._file or ScratchFile()
        arrays = vars(samples).values()
        self._places[window] = [(file.append(each), len(each), each.dtype) for each in arrays]

    def get(self, window: int) -> Samples | None:
        if self._file is None or window not in self._places:
            return None
        arrays = []
        for start, count, dtype in self._places[window]:
            arrays.append(np.empty(count, dtype))
            self._file.read_into(arrays[-1], start)
        return Samples(*arrays)

    def close(self) -> None:
        if self._file is not None:
            self._file.close()
