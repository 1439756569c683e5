"""Examples for negative sampling, their sources' interface, and each chunk's learning rate."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from time import perf_counter
from typing import NamedTuple, Self

import numpy as np

from graphmill.base.arrays import Array, padded_width
from graphmill.base.rng import rng_key
from graphmill.embedding.settings import EmbeddingSettings
from graphmill.embedding.weights import KernelWeights
from graphmill.graph.csr import CSR
from graphmill.ids.id_map import IdMap
from graphmill.kernels import cpu

# The last learning rate, as a share of the first.
_LAST_RATE = 1e-4
# Negatives are most of the rows that training fetches, so a draw serves several examples while its
# rows are still in cache.
PAIR_USES, WINDOW_USES = 8, 4


@dataclass(frozen=True)
class Examples:
    """Example i has the inputs `tokens[first:stop]`, without the centre, where `spans[i]` is
    (first, centre, stop). Its positive output is `targets[i, 0]`, and the negatives follow."""

    tokens: Array
    spans: Array
    targets: Array
    negatives: int
    # How far each way an input can lie from its centre; None for pairs, which have one input each.
    window: int | None
    # How many of an example's outputs to expect to be the most frequent row.
    repeats: float
    # CBOW trains the mean of the inputs, and skip-gram each of them.
    cbow: bool = False

    def part(self, batch: slice) -> Self:
        return replace(self, spans=self.spans[batch], targets=self.targets[batch])

    def windows(self) -> tuple[Array, Array, Array, int]:
        """As CPU kernels take them, with the prefetch distance."""
        return self.tokens, self.spans, self.targets, (self.window or 1) + 2


class EmbeddingData(ABC):
    """What a model records of the data that it learned from."""

    id_map: IdMap
    fingerprint: str
    # Rows in the order that exports should list them, if not by id.
    order: Array | None = None
    # A sample of the edges that examples come from, as pair keys.
    edges: Array | None = None
    # The graph that is walked; None for text.
    graph: CSR | None = None
    # How much data there is, in "edges" or "words", and which rows occur in it.
    unit: str
    size: int
    occurs: Array

    def close(self) -> None:  # noqa: B027
        """Frees what is held outside memory."""


class ExampleSource(EmbeddingData):
    """Data as numbered chunks of examples. A chunk is a pure function of its RNG key and number."""

    chunks: int
    # How far replicas may raise the learning rate. A window takes many steps on its rows at once.
    largest_boost = 1.5

    @abstractmethod
    def examples(self, key: np.uint64, chunk: int, count: int = 1) -> Examples:
        """The examples of `count` chunks from this one on."""


def learning_rate(settings: EmbeddingSettings, epochs_done: float) -> float:
    """It decays linearly."""
    left = 1 - epochs_done / settings.epochs
    return min(max(settings.learning_rate * max(left, _LAST_RATE), 1e-30), 1e30)


def loss_limit(settings: EmbeddingSettings) -> float:
    """Vectors of zeros score log 2 on every output."""
    return 10 * math.log(2) * (1 + settings.negative)


def slots_for(negatives: int) -> int:
    """The outputs of one example, padded to the groups that kernels train at once."""
    group = cpu.negative_sampling.GROUP
    return -(-(1 + negatives) // group) * group


def chunk_size(total: int, dim: int, negatives: int, inputs: int) -> int:
    """How many of `total` examples, with about `inputs` inputs each, make up a chunk.

    That is some tens of milliseconds of work, or less if small data would be left with few chunks.
    """
    products = padded_width(dim) * slots_for(negatives) * (inputs + 3)
    return max(1, min(350_000_000 // products, 1 << 16, max(total // 128, 2048)))


class PreparedChunk(NamedTuple):
    # Each subvector's weights, with the examples for them.
    work: list[tuple[KernelWeights, Examples]]
    # The learning rates at its start and at its end.
    rates: tuple[float, float]
    seconds: float


@dataclass(frozen=True)
class EpochSchedule:
    """What each chunk of an epoch trains on."""

    settings: EmbeddingSettings
    source: ExampleSource
    weights: list[KernelWeights]
    epoch: int

    def prepare(self, chunk: int, count: int = 1) -> PreparedChunk:
        """The examples of `count` chunks from this one on."""
        started, seed = perf_counter(), self.settings.seed
        work = [
            (weights, self.source.examples(rng_key(seed, name, self.epoch), chunk, count))
            for weights, name in zip(self.weights, ("walks", "second part"), strict=False)
        ]
        rates = self.rate(chunk), self.rate(chunk + count)
        return PreparedChunk(work, rates, perf_counter() - started)

    def rate(self, chunk: float) -> float:
        return learning_rate(self.settings, self.epoch + chunk / self.source.chunks)
