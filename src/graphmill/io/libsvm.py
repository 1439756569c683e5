"""Reads libSVM and libFM lines, `label index:value ...`, into compressed rows."""

import re
from dataclasses import dataclass

import numpy as np

from graphmill.base.arrays import Array
from graphmill.base.errors import quote
from graphmill.io.options import ReadStats
from graphmill.io.sources import TextBlock
from graphmill.kernels import cpu


@dataclass(frozen=True)
class SparseRows:
    """Row i has keys and values [offsets[i]:offsets[i + 1]]; its label is NaN if it has none."""

    labels: Array
    offsets: Array
    keys: Array
    values: Array
    _block: TextBlock
    _lines: Array
    _faults: Array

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
        line, start = map(int, self._faults[0])
        word = re.split(rb"[ \t\n]", self._block.data[start : start + 100])[0]
        tally.bad_rows(
            len(self._faults),
            f"{self._block.name}, line {self._block.line + line}",
            f"{quote(word.decode(errors='replace'))} is not a label or a feature such as 7:0.5, "
            "with a 64-bit index and a finite value",
        )


def parse(block: TextBlock) -> SparseRows:
    """Lines that cannot be read are left out. Zero values, comments and `qid:` are dropped."""
    if not block.data.endswith(b"\n"):
        block = TextBlock(block.data + b"\n", block.name, block.line)
    most_rows, most_features = block.data.count(b"\n"), block.data.count(b":")
    labels, lines = np.empty(most_rows, np.float64), np.empty(most_rows, np.int64)
    keys, values = np.empty(most_features, np.uint64), np.empty(most_features, np.float32)
    offsets, faults = np.zeros(most_rows + 1, np.int64), np.empty((most_rows, 2), np.int64)
    text = np.frombuffer(block.data, np.uint8)
    rows, faulty = cpu.libsvm.parse(text, labels, lines, offsets[1:], keys, values, faults)
    end = offsets[rows]
    return SparseRows(
        labels[:rows], offsets[: rows + 1], keys[:end], values[:end], block, lines, faults[:faulty]
    )
