"""Runs any source of examples through the skip-gram kernel, under the one training loop."""

import math
from collections.abc import Iterable
from time import perf_counter

import numpy as np

from graphmill.base.arrays import Array, aligned_zeros
from graphmill.base.streams import stream
from graphmill.base.threads import ordered_map, parallel_map, thread_count
from graphmill.embedding.embedding import Embedding
from graphmill.embedding.examples import Examples, Source
from graphmill.embedding.matrices import Matrices, Part
from graphmill.embedding.settings import EmbeddingTrainer
from graphmill.io.store import Folder
from graphmill.kernels import cpu
from graphmill.training.job import Job, Tally
from graphmill.training.loop import train

_LAST_RATE = 1e-4
# The inputs of a window all push on its outputs at once. Where those steps could add up to more
# than this they overshoot, as on tiny graphs or at high rates, so the window is trained in pieces.
_LARGEST_STEP = 0.7
_LONGEST_PIECE = 20
# With fewer rows each, threads spend their time taking rows from one another's caches.
_ROWS_PER_THREAD = 64


class EmbeddingJob(Job):
    """Threads update the shared matrices without locks (Recht et al., 2011).

    With `deterministic`, they only prepare chunks, and one of them trains on those in order.
    """

    def __init__(
        self, trainer: EmbeddingTrainer, source: Source, parts: list[Part], averaged: bool = False
    ) -> None:
        self._trainer, self._source, self._averaged = trainer, source, averaged
        self._matrices = Matrices(len(source.id_map), parts, trainer.seed, trainer.threads)
        self.chunks_per_epoch, self.fingerprint = source.chunks, source.fingerprint
        # Vectors of zeros score log 2 on every output.
        self.loss_limit = 10 * math.log(2) * (1 + trainer.negative)
        self._threads = min(
            thread_count(trainer.threads), 1 + len(source.id_map) // _ROWS_PER_THREAD
        )

    def fit(self, checkpoint: Folder | None, resume: bool, older: Embedding | None) -> Embedding:
        if older is not None:
            self._matrices.start_from(older, self._source.id_map)
        history = train(self._trainer, self, checkpoint, resume)
        vectors, context = self._matrices.finish()
        return Embedding(
            self._source.id_map,
            vectors,
            context=context,
            order=self._source.order,
            history=history,
            settings={"method": type(self._trainer).__name__.lower(), **self._trainer._stored()},
        )

    def arrays(self) -> dict[str, Array]:
        both = {"inputs": self._matrices.inputs, "contexts": self._matrices.contexts}
        return {name: matrix for name, matrix in both.items() if matrix.size}

    def train(self, epoch: int, chunks: range) -> Iterable[Tally]:
        parts = range(len(self._matrices.parts))
        keys = [
            stream(self._trainer.seed, "walks", epoch),
            stream(self._trainer.seed, "second", epoch),
        ]

        def prepare(chunk: int) -> tuple[int, list[Examples], float]:
            started = perf_counter()
            examples = [self._source.examples(keys[part], chunk) for part in parts]
            return chunk, examples, perf_counter() - started

        def learn(chunk: int, examples: list[Examples], sampling: float) -> Tally:
            started, done = perf_counter(), epoch * self._source.chunks + chunk
            rates = (self._rate(done), self._rate(done + 1))
            results = [self._step(part, examples[part], rates) for part in parts]
            pairs, loss, scored = map(sum, zip(*results, strict=True))
            return Tally(
                pairs, loss, scored, {"sample": sampling, "train": perf_counter() - started}
            )

        if self._trainer.deterministic and self._threads > 1:
            return [
                learn(*each) for each in ordered_map(prepare, chunks, min(self._threads - 1, 4))
            ]
        return parallel_map(lambda chunk: learn(*prepare(chunk)), chunks, self._threads)

    def _rate(self, chunks_done: int) -> float:
        left = 1 - chunks_done / (self._trainer.epochs * self._source.chunks)
        return max(self._trainer.learning_rate * max(left, _LAST_RATE), 1e-30)

    def _step(
        self, part: int, examples: Examples, rates: tuple[float, float]
    ) -> tuple[int, float, int]:
        return train_examples(self._matrices.for_kernel(part), examples, rates, self._averaged)


def train_examples(
    matrices: tuple[Array, Array, tuple[int, int], int],
    examples: Examples,
    rates: tuple[float, float],
    averaged: bool,
) -> tuple[int, float, int]:
    """Gives the kernel its scratch. Returns the pairs trained, a sum of losses, and its pairs."""
    width, slots = matrices[3], examples.targets.shape[1]
    at_once = int(max(1, min(_LONGEST_PIECE, _LARGEST_STEP / rates[0] / (1 + examples.repeats))))
    return cpu.skip_gram.train(
        *matrices,
        examples.tokens,
        examples.spans,
        examples.targets,
        averaged,
        examples.lead,
        rates,
        np.empty(at_once, np.int64),
        aligned_zeros((slots + 2) * width + at_once * slots + 16),
    )
