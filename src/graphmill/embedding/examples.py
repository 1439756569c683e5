"""Training examples, and the interface of whatever makes them: walks, edges or text."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

import numpy as np

from graphmill.base.arrays import Array, padded_width
from graphmill.base.errors import InputError, option
from graphmill.base.rng import rng_key
from graphmill.graph.csr import CSR
from graphmill.ids.id_map import IdMap
from graphmill.kernels import cpu
from graphmill.kernels.cuda.device import CudaDevice

_BUCKET = 2**31
# Negatives are most of the rows that training fetches, so a draw serves several examples while its
# rows are still in cache. As (period, uses): the examples lie far enough apart to be unrelated.
# Overlapping windows must not share a draw: that costs over a point of F1.
_PAIR_REUSE = (1, 8)
_WINDOW_PERIOD, _WINDOW_USES = 32, 4


@dataclass(frozen=True)
class Examples:
    """Example i teaches `tokens[first:stop]`, without the centre, to tell `targets[i, 0]` from the
    negatives in the rest of that row; `spans[i]` is (first, centre, stop)."""

    tokens: Array
    spans: Array
    targets: Array
    negatives: int
    # How far each way an input can lie from its centre; None for pairs, which have one input each.
    window: int | None
    # How many of an example's outputs to expect to be the most frequent row.
    repeats: float

    @property
    def lead(self) -> int:
        """How far past a centre lies the token that is about to be needed."""
        return (self.window or 1) + 2


class ExampleSource(ABC):
    """Data as numbered chunks of examples. A chunk is a pure function of its stream and number."""

    id_map: IdMap
    fingerprint: str
    chunks: int
    # Rows in the order that exports should list them, if not by id.
    order: Array | None = None
    # A sample of the edges that examples come from, as pair keys.
    edges: Array | None = None
    graph: CSR | None = None
    # How much data there is, in "edges" or "words", and which rows occur in it.
    unit: str
    size: int
    occurs: Array

    @abstractmethod
    def examples(self, key: np.uint64, chunk: int, count: int = 1) -> Examples:
        """The examples of `count` chunks from this one on."""

    def close(self) -> None:  # noqa: B027
        """Frees what is held outside memory."""


class AliasTable:
    """Draws rows in proportion to their weights raised to a power. A weight of 0 is never drawn."""

    def __init__(self, weights: Array, power: float, gpu: CudaDevice | None) -> None:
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
        self._gpu = gpu
        if gpu:
            with gpu.memory_for("a table of nodes", f"Use {option('device', 'cpu')}."):
                self._table = gpu.upload(self._table.view(np.int32))

    def fill(
        self, key: np.uint64, out: Array, first: int, stop: int, reuse: tuple[int, int] = (1, 1)
    ) -> None:
        """Draws columns first..stop-1 of `out`. `reuse` is (period, uses) for each draw."""
        if self._gpu:
            given = (self._table, len(self._table), key, out, *out.shape, first, stop, *reuse)
            self._gpu.kernels("alias", NODE=out.dtype).fill_columns(*given, threads=len(out))
        else:
            cpu.alias.fill_columns(self._table, key, out, first, stop, *reuse)


class Negatives:
    """Makes examples with `count` negatives each, on the GPU if there is one."""

    def __init__(
        self, frequencies: Array, power: float, count: int, gpu: CudaDevice | None
    ) -> None:
        self._table, self._count, self._gpu = AliasTable(frequencies, power, gpu), count, gpu
        self._slots = slots_for(count)

    def _room_for(self, count: int, like: Array) -> tuple[Any, Any]:
        empty = (self._gpu or np).empty
        return empty((count, 3), np.int32), empty((count, self._slots), like.dtype)

    def for_windows(self, key: np.uint64, tokens: Array, window: int) -> Examples:
        """An example for each token of sentences that end in -1, with the tokens around it."""
        found, reach = len(tokens), rng_key(int(key), "reach")
        spans, targets = self._room_for(found, tokens)
        if self._gpu:
            given = (tokens, found, window, reach, spans, targets, self._slots)
            self._gpu.kernels("examples", NODE=tokens.dtype).find_windows(*given, threads=found)
        else:
            found = cpu.examples.find_windows(tokens, window, reach, spans, targets)
        return self._with(key, tokens, spans[:found], targets[:found], window)

    def for_pairs(self, key: np.uint64, pairs: Array) -> Examples:
        """An example for each (input, output) row."""
        spans, targets = self._room_for(len(pairs), pairs)
        if self._gpu:
            given = (pairs, len(pairs), spans, targets, self._slots)
            self._gpu.kernels("examples", NODE=pairs.dtype).find_pairs(*given, threads=len(pairs))
        else:
            cpu.examples.find_pairs(pairs, spans, targets)
        return self._with(key, pairs.reshape(-1), spans, targets, None)

    def _with(
        self, key: np.uint64, tokens: Array, spans: Array, targets: Array, window: int | None
    ) -> Examples:
        reuse = (max(_WINDOW_PERIOD, 2 * window + 1), _WINDOW_USES) if window else _PAIR_REUSE
        self._table.fill(rng_key(int(key), "negatives"), targets, 1, 1 + self._count, reuse)
        repeats = self._count * self._table.top_share
        return Examples(tokens, spans, targets, self._count, window, repeats)


def slots_for(negatives: int) -> int:
    """The outputs of one example, padded to whole groups."""
    group = cpu.negative_sampling.GROUP
    return -(-(1 + negatives) // group) * group


def chunk_size(total: int, dim: int, negatives: int, inputs: int) -> int:
    """How many of `total` examples, with about `inputs` inputs each, make up a chunk.

    That is some tens of milliseconds of work, or less if small data would be left with few chunks.
    """
    products = padded_width(dim) * slots_for(negatives) * (inputs + 3)
    return max(1, min(350_000_000 // products, 1 << 16, max(total // 128, 2048)))
