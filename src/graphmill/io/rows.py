"""A block of lines cut into rows of cells."""

import itertools
from dataclasses import dataclass

import numpy as np

from graphmill.base.arrays import Array
from graphmill.io.cells import Cells
from graphmill.kernels import cpu

# A smaller file is spared compiling the faster kernel, which needs 64 bytes in any case.
_PLAIN_FROM = 1 << 18


@dataclass(frozen=True)
class Dialect:
    """The arguments of the kernel `split`, which explains them. A width of 0 is any."""

    separator: str
    width: int = 0
    padded: bool = False
    numeric: bool = False
    header: bytes = b""


class Scratch:
    """Room for the most cells that a block could hold. Only the pages that get used cost memory."""

    def __init__(self) -> None:
        self.spans, self.rows = np.empty((0, 2), np.int32), np.empty((0, 3), np.int32)

    def reserve(self, size: int) -> None:
        if len(self.spans) < size + 2:
            size += size // 8 + 2
            self.spans = np.empty((size, 2), np.int32)
            self.rows = np.empty((size // 2 + 1, 3), np.int32)


class SplitRows:
    """Each row's `first` cell, `count` of cells and `line` from 0. They live in the scratch."""

    def __init__(
        self, data: bytes, dialect: Dialect, final: bool = True, scratch: Scratch | None = None
    ) -> None:
        if not data.endswith(b"\n") or len(data) >= 2**31:
            raise ValueError("A block must end in a newline, and be under 2 GB.")
        if dialect.header.find(b"\n") != len(dialect.header) - 1:
            raise ValueError("A header must be one line.")
        scratch = scratch or Scratch()
        scratch.reserve(len(data))
        self.data, self.spans = np.frombuffer(data, np.uint8), scratch.spans
        header = np.frombuffer(dialect.header, np.uint8)
        if len(data) >= _PLAIN_FROM and self._split_plain(dialect, header):
            return
        rows, self.lines, self.done, self.comments = cpu.text.split(
            self.data,
            ord(dialect.separator[0]),
            dialect.width,
            dialect.padded,
            dialect.numeric,
            final,
            header,
            scratch.spans,
            scratch.rows,
        )
        self.first, self.count, self.line = scratch.rows[:rows].T

    def _split_plain(self, dialect: Dialect, header: Array) -> bool:
        separator, width = dialect.separator, dialect.width
        if not width or len(separator) > 1:
            return False
        rows = cpu.text.split_plain(self.data, ord(separator), width, header, self.spans)
        if rows < 0:
            return False
        self.lines, self.done, self.comments = rows, len(self.data), 0
        self.first = np.arange(0, rows * width, width, dtype=np.int32)
        self.count, self.line = np.full(rows, width, np.int32), np.arange(rows, dtype=np.int32)
        return True

    def cells(self, first: Array, column: int = 0) -> Cells:
        return Cells(self.data, self.spans, np.ascontiguousarray(first, np.int32), column)

    def strings(self, start: int = 0, stop: int | None = None) -> list[list[str]]:
        first, count = self.first[start:stop], self.count[start:stop]
        flat = iter(self.cells(cell_numbers(first, count)).strings())
        return [list(itertools.islice(flat, each)) for each in count.tolist()]


def cell_numbers(first: Array, count: Array) -> Array:
    """first[0], first[0] + 1, ... for count[0] cells, then the same for each later row."""
    return np.arange(count.sum()) + np.repeat(first - (np.cumsum(count) - count), count)
