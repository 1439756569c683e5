"""Training examples, and the interface of whatever makes them: walks, edges or text."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace

import numpy as np

from graphmill.base.arrays import Array, index_type, padded_width
from graphmill.base.errors import InputError
from graphmill.base.streams import stream
from graphmill.io.ids import IdMap
from graphmill.kernels import cpu

_BUCKET = 2**31


@dataclass(frozen=True)
class Examples:
    """Example i teaches `tokens[first:stop]`, without the centre, to tell `targets[i, 0]` from the
    negatives in the rest of that row; `spans[i]` is (first, centre, stop)."""

    tokens: Array
    spans: Array
    targets: Array
    # How far past a centre lies the token that is about to be needed.
    lead: int
    # How many of an example's outputs to expect to be the most frequent row.
    repeats: float = 0.0


class Source(ABC):
    """Data as numbered chunks of examples. A chunk is a pure function of its stream and number."""

    id_map: IdMap
    fingerprint: str
    chunks: int
    # Rows in the order that exports should list them, if not by id.
    order: Array | None = None

    @abstractmethod
    def examples(self, key: np.uint64, chunk: int) -> Examples: ...


class AliasTable:
    """Draws rows in proportion to their weights raised to a power. A weight of 0 is never drawn."""

    def __init__(self, weights: Array, power: float = 1.0) -> None:
        count = len(weights)
        if count >= 2**32:
            raise InputError(f"There are {count:,} ids, but a model holds fewer than 2^32.")
        shares = weights / weights.max()
        np.power(shares, power, out=shares, where=shares > 0)
        shares *= count * _BUCKET / shares.sum()
        self.top_share = float(shares.max()) / (count * _BUCKET)
        masses = shares.astype(np.int64)
        masses[masses.argmax()] += count * _BUCKET - int(masses.sum())
        self._table = np.empty((count, 2), np.uint32)
        cpu.alias.fill_table(masses, _BUCKET, self._table)

    def fill(self, key: np.uint64, out: Array, first: int, stop: int) -> None:
        """Draws columns first..stop-1 of `out`."""
        cpu.alias.fill_columns(self._table, key, out, first, stop)


class Negatives:
    """Completes examples with `count` negatives each."""

    def __init__(self, frequencies: Array, power: float, count: int) -> None:
        self._table, self._count = AliasTable(frequencies, power), count
        self._slots, self._dtype = slots_for(count), index_type(len(frequencies))

    def for_windows(self, key: np.uint64, tokens: Array, window: int) -> Examples:
        """An example for each token of sentences that end in -1, with the tokens around it."""
        spans = np.empty((len(tokens), 3), np.int32)
        targets = np.empty((len(tokens), self._slots), self._dtype)
        found = cpu.skip_gram.find_windows(tokens, window, stream(key, "reach"), spans, targets)
        return self._completed(key, Examples(tokens, spans[:found], targets[:found], window + 2))

    def for_pairs(self, key: np.uint64, pairs: Array) -> Examples:
        """An example for each (input, output) row."""
        spans = np.empty((len(pairs), 3), np.int32)
        targets = np.empty((len(pairs), self._slots), self._dtype)
        cpu.skip_gram.find_pairs(pairs, spans, targets)
        return self._completed(key, Examples(pairs.reshape(-1), spans, targets, 3))

    def _completed(self, key: np.uint64, examples: Examples) -> Examples:
        self._table.fill(stream(key, "negatives"), examples.targets, 1, 1 + self._count)
        return replace(examples, repeats=self._count * self._table.top_share)


def slots_for(negatives: int) -> int:
    """The outputs of one example, padded to whole groups."""
    return -(-(1 + negatives) // cpu.skip_gram.GROUP) * cpu.skip_gram.GROUP


def chunk_size(total: int, dim: int, negatives: int, inputs: int) -> int:
    """How many of `total` examples, with about `inputs` inputs each, make up a chunk.

    That is some tens of milliseconds of work, or less if small data would be left with few chunks.
    """
    products = padded_width(dim) * slots_for(negatives) * (inputs + 3)
    return max(1, min(350_000_000 // products, 1 << 16, max(total // 128, 2048)))
