"""A log's rows in two forms: packed as they were read, and as samples with features."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from graphmill.base.arrays import Array, aranges
from graphmill.distributed.group import Group
from graphmill.kernels import cpu

NO_VALUES = np.empty(0, np.float32)
NO_WORDS = np.empty(0, np.uint64)


@dataclass(frozen=True)
class PackedRows:
    """Row i begins at words[starts[i]], as kernels/cpu/click_cells.py lays it out."""

    words: Array
    starts: Array

    def __len__(self) -> int:
        return len(self.starts)

    @classmethod
    def of_words(cls, words: Array, rows: int) -> "PackedRows":
        cpu.click_cells.find_rows(words, starts := np.empty(rows, np.int64))
        return cls(words, starts)

    @classmethod
    def joined(cls, pieces: Sequence["PackedRows"]) -> "PackedRows":
        firsts = np.cumsum([0, *(len(piece.words) for piece in pieces)])
        starts = [piece.starts + first for piece, first in zip(pieces, firsts, strict=False)]
        words = np.concatenate([NO_WORDS, *(piece.words for piece in pieces)])
        return cls(words, np.concatenate([firsts[:0], *starts]))

    def take(self, chosen: Array | slice) -> "PackedRows":
        return PackedRows(self.words, np.ascontiguousarray(self.starts[chosen]))

    def gathered(self, group: Group) -> "PackedRows":
        """The rows of all ranks."""
        if group.size == 1:
            return self
        words = group.all_gather(self.words[aranges(self.starts, self.lengths())])[0]
        return PackedRows.of_words(words, group.total(len(self)))

    def labels_and_weights(self) -> tuple[Array, Array]:
        labels, weights = self.words[self.starts + 1].view(np.float32).reshape(-1, 2).T.copy()
        return labels, weights

    def lengths(self) -> Array:
        return self.words[self.starts].astype(np.int64)

    def column(self, at: int) -> Array:
        return self.words[self.starts + (cpu.click_cells.HEADER + at)]

    def with_rolled(self, at: int) -> "PackedRows":
        """A copy in which each row has that column's cell of the row before."""
        words = self.words.copy()
        words[self.starts + (cpu.click_cells.HEADER + at)] = np.roll(self.column(at), 1)
        return PackedRows(words, self.starts)

    def tags(self, width: int) -> tuple[Array, Array, Array]:
        """The row, the column and the code of every tag, in rows of `width` columns."""
        counts = (self.lengths() - cpu.click_cells.HEADER - width) // 2
        firsts = self.starts + cpu.click_cells.HEADER + width - 2 * (np.cumsum(counts) - counts)
        places = np.repeat(firsts, counts) + 2 * np.arange(counts.sum())
        return np.repeat(np.arange(len(self)), counts), self.words[places], self.words[places + 1]

    def hashes(self) -> Array:
        cpu.click_cells.hash_rows(self.words, self.starts, hashes := np.empty(len(self), np.uint64))
        return hashes


@dataclass(frozen=True)
class CodedChunk:
    """Rows as they are parsed. `codes` has a line for each column, and row i has the pairs
    pairs[pair_offsets[i]:pair_offsets[i + 1]]. Only the rows in `kept` are sound."""

    labels: Array
    weights: Array
    codes: Array
    pair_offsets: Array
    pairs: Array
    kept: Array

    def __len__(self) -> int:
        return len(self.kept)

    def cells(self) -> int:
        """Labels included."""
        return len(self) * (1 + len(self.codes)) + len(self.pairs)

    def packed(self, order: Array | None = None) -> PackedRows:
        """The kept rows, or those in that order among them."""
        chosen = self.kept if order is None else self.kept[order]
        lengths = cpu.click_cells.HEADER + len(self.codes) + 2 * np.diff(self.pair_offsets)[chosen]
        rows = PackedRows(np.empty(lengths.sum(), np.uint64), np.cumsum(lengths) - lengths)
        headers = np.stack([self.labels, self.weights], 1).view(np.uint64).reshape(-1)
        pairs = self.pair_offsets, self.pairs.reshape(-1)
        cpu.click_cells.pack_rows(headers, self.codes, *pairs, chosen, rows.starts, rows.words)
        return rows


@dataclass(frozen=True)
class Samples:
    """Sample i has keys[offsets[i]:offsets[i + 1]]. Empty `values` are ones; NaN is no label.

    Keys that are uint32 have been looked up: they are the numbers of a table's rows.
    """

    labels: Array
    weights: Array
    offsets: Array
    keys: Array
    values: Array

    def __len__(self) -> int:
        return len(self.labels)

    @property
    def is_numbered(self) -> bool:
        return bool(self.keys.dtype == np.uint32)

    def take(self, chosen: Array) -> "Samples":
        offsets = np.concatenate([[0], np.cumsum(self.offsets[chosen + 1] - self.offsets[chosen])])
        keys = np.empty(offsets[-1], self.keys.dtype)
        values = np.empty(len(keys) if len(self.values) else 0, np.float32)
        cpu.clicks.take_samples(self.offsets, self.keys, self.values, chosen, keys, values)
        return Samples(self.labels[chosen], self.weights[chosen], offsets, keys, values)

    def cut(self, start: int, stop: int) -> "Samples":
        offsets = self.offsets[start : stop + 1]
        rows, span = slice(start, stop), slice(offsets[0], offsets[-1])
        features = offsets - offsets[0], self.keys[span], self.values[span]
        return Samples(self.labels[rows], self.weights[rows], *features)

    def with_keys(self, keys: Array) -> "Samples":
        return replace(self, keys=keys)


NO_SAMPLES = Samples(NO_VALUES, NO_VALUES, np.zeros(1, np.int64), NO_WORDS, NO_VALUES)
