"""Runs any source of examples through the kernels, under the one training loop."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator
from time import perf_counter
from typing import Any

import numpy as np

from graphmill.base.arrays import Array
from graphmill.base.errors import InputError, option, printable
from graphmill.base.rng import rng_key
from graphmill.base.threads import ordered_map, parallel_map, thread_count
from graphmill.distributed.group import Group
from graphmill.embedding.examples import Examples, ExampleSource
from graphmill.embedding.matrices import Matrices
from graphmill.embedding.settings import EmbeddingSettings
from graphmill.embedding.slices import CudaPasses, HostPasses, step_in_slices
from graphmill.embedding.steps import Sums, step, step_on_gpu
from graphmill.kernels.cuda.device import gpu_of
from graphmill.store import Stored, Writer
from graphmill.training.job import ChunkResult, Job

_LAST_RATE = 1e-4
# With fewer rows each, threads spend their time taking rows from one another's caches.
_ROWS_PER_THREAD = 64
# A GPU takes this many chunks in one launch, unless the rate would then fall in too few steps.
_CHUNKS_PER_LAUNCH = 64

# A chunk's number, its examples for each part, and the seconds that making them took.
Prepared = tuple[int, list[Examples], float]


class EmbeddingJob(Job):
    """Threads update the shared matrices without locks (Recht et al., 2011).

    With `deterministic`, they only prepare chunks, and one of them trains on those in order.
    """

    interpolates = False

    def __init__(
        self,
        trainer: EmbeddingSettings,
        source: ExampleSource,
        matrices: Matrices,
        averaged: bool,
        kept: int,
    ) -> None:
        """`kept` counts the vectors of an older model that will join the result untouched."""
        self._kept = kept
        self._trainer, self._source, self._matrices = trainer, source, matrices
        self._averaged, self._gpu, self._rows = averaged, gpu_of(trainer.device), len(source.id_map)
        self._group = None if trainer.group is None else Group.of(trainer.group)
        self.chunks_per_epoch, self.fingerprint = source.chunks, source.fingerprint
        # Vectors of zeros score log 2 on every output.
        self.loss_limit = 10 * math.log(2) * (1 + trainer.negative)
        self._threads = min(thread_count(trainer.threads), 1 + self._rows // _ROWS_PER_THREAD)
        self._on_host = [matrices.vectors.values, matrices.context.values]
        self._working: list[Any] = self._on_host
        if self._gpu:
            size = sum(matrix.nbytes for matrix in self._on_host)
            remedy = f"Lower {option('dim')}, or use more GPUs, or {option('device', 'cpu')}."
            with self._gpu.memory_for("the vectors", remedy, size):
                self._working = [self._gpu.upload(matrix) for matrix in self._on_host]
        parts = range(len(matrices.parts))
        self._parts = [matrices.for_kernel(part, *self._working) for part in parts]

    def arrays(self) -> dict[str, Array]:
        """The matrices in host memory, brought up to date."""
        if self._gpu:
            for host, working in zip(self._on_host, self._working, strict=True):
                for block in self._matrices.vectors.blocks:
                    host[block] = self._gpu.download(working[block])
        return {name: matrix.values for name, matrix in self._matrices.by_name().items()}

    def saved_bytes(self) -> tuple[int, int]:
        ranks = self._group.size if self._group else 1
        size = sum(4 * self._rows * each.dim for each in self._matrices.by_name().values()) // ranks
        return size, size + self._source.id_map.nbytes // ranks

    def save(self, writer: Writer) -> None:
        self.arrays()
        writer.meta.update(kept=self._kept, interpolates=self.interpolates)
        for name, matrix in self._matrices.by_name().items():
            matrix.write(writer, name)

    def restore(self, stored: Stored) -> None:
        # A checkpoint does not hold those vectors, so without the older model they would be lost.
        kept, interpolates = stored.meta.get("kept"), stored.meta.get("interpolates")
        if (kept and kept != self._kept) or (interpolates and not self.interpolates):
            raise InputError(
                f"{printable(stored.folder)} is of a run that keeps vectors of an older model. "
                f"Resume with the same {option('init')}."
            )
        for name, matrix in self._matrices.by_name().items():
            matrix.read(stored, name)
        if self._gpu:
            for host, working in zip(self._on_host, self._working, strict=True):
                for block in self._matrices.vectors.blocks:
                    working[block] = self._gpu.upload(host[block])

    def train(self, epoch: int, chunks: range) -> Iterable[ChunkResult]:
        if self._gpu:
            with self._gpu.memory_for("the examples", f"Use {option('device', 'cpu')}."):
                if self._group:
                    return [self._learn(epoch, self._prepare(epoch, chunk)) for chunk in chunks]
                return self._train_on_gpu(epoch, chunks)
        if self._group or self._trainer.deterministic:
            return [self._learn(epoch, each) for each in self._prepared_ahead(epoch, chunks)]
        return parallel_map(
            lambda chunk: self._learn(epoch, self._prepare(epoch, chunk)), chunks, self._threads
        )

    def _prepare(self, epoch: int, chunk: int, count: int = 1) -> Prepared:
        started, seed = perf_counter(), self._trainer.seed
        keys = [rng_key(seed, name, epoch) for name in ("walks", "second part")[: len(self._parts)]]
        examples = [self._source.examples(key, chunk, count) for key in keys]
        return chunk, examples, perf_counter() - started

    def _prepared_ahead(self, epoch: int, chunks: range) -> Iterator[Prepared]:
        if self._threads == 1:
            return (self._prepare(epoch, chunk) for chunk in chunks)
        return ordered_map(
            lambda chunk: self._prepare(epoch, chunk), chunks, min(self._threads - 1, 4)
        )

    def _rate(self, epoch: int, chunk: float) -> float:
        left = 1 - (epoch + chunk / self._source.chunks) / self._trainer.epochs
        return min(max(self._trainer.learning_rate * max(left, _LAST_RATE), 1e-30), 1e30)

    def _learn(self, epoch: int, prepared: Prepared) -> ChunkResult:
        chunk, examples, sampling = prepared
        rates, started = (self._rate(epoch, chunk), self._rate(epoch, chunk + 1)), perf_counter()
        phases: Counter[str] = Counter()
        results: list[Sums] = []
        for part, own in zip(self._parts, examples, strict=True):
            if self._group is None:
                results.append(step(part, own, rates, self._averaged))
                continue
            passes = (
                CudaPasses(part, own, self._averaged, self._gpu)
                if self._gpu
                else HostPasses(part, own, self._averaged, self._trainer.threads)
            )
            results.append(step_in_slices(self._group, passes, self._rows, rates, phases))
        spent = {"sample": sampling, **(phases or {"train": perf_counter() - started})}
        if self._group and self._group.rank:  # every rank has the sums of all
            return ChunkResult(0, 0.0, 0, spent)
        pairs, loss, scored = map(sum, zip(*results, strict=True))
        return ChunkResult(pairs, loss, scored, spent)

    def _train_on_gpu(self, epoch: int, chunks: range) -> list[ChunkResult]:
        """Launches the whole round before it waits. A launch's sums go to its first chunk."""
        gpu: Any = self._gpu
        sums = gpu.zeros((len(chunks), 3), np.float64)
        at_once = max(1, min(_CHUNKS_PER_LAUNCH, self._source.chunks // 64))
        for at in range(0, len(chunks), at_once):
            count = min(at_once, len(chunks) - at)
            _, examples, _ = self._prepare(epoch, chunks[at], count)
            rate = self._rate(epoch, chunks[at] + count / 2)
            for part, own in zip(self._parts, examples, strict=True):
                step_on_gpu(gpu, part, own, rate, self._averaged, sums[at])
        return [
            ChunkResult(int(pairs), loss, int(scored))
            for pairs, loss, scored in gpu.download(sums).tolist()
        ]
