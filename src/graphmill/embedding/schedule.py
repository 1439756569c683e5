"""What each chunk of an epoch trains on: its examples, and a learning rate that decays linearly."""

from dataclasses import dataclass
from time import perf_counter
from typing import NamedTuple

from graphmill.base.rng import rng_key
from graphmill.embedding.examples import Examples, ExampleSource
from graphmill.embedding.settings import EmbeddingSettings
from graphmill.embedding.weights import KernelWeights

# The last learning rate, as a share of the first.
_LAST_RATE = 1e-4
# The pairs trained, a sum of losses, and the pairs in that sum.
LossSums = tuple[int, float, int]


class PreparedChunk(NamedTuple):
    # Each subvector's weights, with the examples for them.
    work: list[tuple[KernelWeights, Examples]]
    # The learning rates at its start and at its end.
    rates: tuple[float, float]
    seconds: float


@dataclass(frozen=True)
class EpochSchedule:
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
        left = 1 - (self.epoch + chunk / self.source.chunks) / self.settings.epochs
        return min(max(self.settings.learning_rate * max(left, _LAST_RATE), 1e-30), 1e30)
