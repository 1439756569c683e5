"""Reads lines of features into CSR rows: libSVM and libFM, libffm, and Vowpal Wabbit text."""

import functools
import itertools
import re
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from graphmill.base.arrays import Array
from graphmill.base.errors import InputError, quote
from graphmill.base.threads import ordered_map
from graphmill.io.options import ReadStats, SourceInfo
from graphmill.io.sources import TextBlock
from graphmill.kernels import cpu

_SVM, _FFM, _VW = "libSVM", "libffm", "Vowpal Wabbit"
_FEATURES = {
    _SVM: "7:0.5, with a 64-bit index and a finite value",
    _FFM: "2:7:0.5, with a field, a 64-bit index and a finite value",
    _VW: "price:0.5, after a bar and with a finite value",
}
_WITH_BASE = re.compile(rb"[ \t]*+([-+.\deE]++[ \t]++){3}[^|\n]*+\|")


@dataclass(frozen=True)
class SparseRows:
    """Row i has keys and values [offsets[i]:offsets[i + 1]]; its label is NaN if it has none."""

    labels: Array
    offsets: Array
    keys: Array
    values: Array
    weights: Array
    _block: TextBlock
    _lines: Array
    _faults: Array
    _dialect: str

    def where(self, row: int) -> str:
        return f"{self._block.name}, line {self._block.line + int(self._lines[row])}"

    @property
    def gaps(self) -> Array:
        """For each line that could not be read, the number of rows before it."""
        return np.searchsorted(self._lines[: len(self.labels)], self._faults[:, 0])

    def report_faults(self, tally: ReadStats) -> None:
        """Stops at the first line that could not be read, or counts them all."""
        if not len(self._faults):
            return
        data, name, first = self._block.data, self._block.name, self._block.line
        # Skipping these would leave out just the rows that have one.
        for line, start in self._faults.tolist() if self._dialect == _VW else ():
            if _WITH_BASE.match(data, begin := data.rfind(b"\n", 0, start) + 1) and (
                b"|" not in data[begin:start]
            ):
                raise InputError(
                    f"{name}, line {first + line} has a base after its label and importance, "
                    "which graphmill does not add to a prediction. Remove the bases."
                )
        line, start = map(int, self._faults[0])
        word = re.split(rb"[ \t\n]", data[start : start + 100])[0].decode(errors="replace")
        fault = f"{quote(word)} is not a label or a feature such as {_FEATURES[self._dialect]}"
        tally.bad_rows(len(self._faults), f"{name}, line {first + line}", fault)


def dialect_of(data: bytes) -> str:
    """That of most of the first lines."""
    lines = [line.partition(b"#")[0] for line in data.split(b"\n", 100)[:100]]
    lines = [line for line in lines if b":" in line or b"|" in line]
    for dialect, mark in ((_VW, rb"\|"), (_FFM, rb"\d:\d++:")):
        if 2 * sum(bool(re.search(mark, line)) for line in lines) > len(lines):
            return dialect
    return _SVM


def parse_all(
    blocks: Iterator[TextBlock], facts: SourceInfo, threads: int | None
) -> Iterator[SparseRows]:
    """The first block decides the dialect, which `facts` then names."""
    if (first := next(blocks, None)) is not None:
        facts.format = dialect = dialect_of(first.data)
        each = functools.partial(parse, dialect=dialect)
        yield from ordered_map(each, itertools.chain([first], blocks), threads)


def parse(block: TextBlock, dialect: str = _SVM) -> SparseRows:
    """Unreadable lines are left out. Zero values, comments, `qid:` and tags are dropped."""
    if not block.data.endswith(b"\n"):
        block = TextBlock(block.data + b"\n", block.name, block.line)
    most_rows = block.data.count(b"\n")
    most_features = sum(map(block.data.count, b" \t" if dialect == _VW else b":"))
    labels, lines = np.empty(most_rows, np.float64), np.empty(most_rows, np.int64)
    keys, values = np.empty(most_features, np.uint64), np.empty(most_features, np.float32)
    offsets, faults = np.zeros(most_rows + 1, np.int64), np.empty((most_rows, 2), np.int64)
    arrays = np.frombuffer(block.data, np.uint8), labels, lines, offsets[1:], keys, values, faults
    weights = np.ones(most_rows, np.float32)
    if dialect == _VW:
        rows, faulty = cpu.libsvm.parse_vw(*arrays, weights)
    else:
        rows, faulty = cpu.libsvm.parse(*arrays, dialect == _FFM)
    found = labels[:rows], offsets[: rows + 1], keys[: offsets[rows]], values[: offsets[rows]]
    return SparseRows(*found, weights[:rows], block, lines, faults[:faulty], dialect)
