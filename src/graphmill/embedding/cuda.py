"""Embedding training on a GPU, by Hogwild: a warp trains an example at a time, without locks."""

from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from typing import Any

import numpy as np

from graphmill.base.arrays import LANES, Array
from graphmill.base.errors import option
from graphmill.base.threads import spans
from graphmill.embedding.examples import EpochSchedule, Examples, PreparedChunk
from graphmill.embedding.weights import CURVATURE_BINS, KernelWeights
from graphmill.graph.walks import Walker
from graphmill.kernels.cuda.device import CudaDevice, Tensor
from graphmill.kernels.cuda.launcher import WARP
from graphmill.training.job import ChunkResult

# A warp holds about seven rows. With fewer to go round, most steps would start from stale values.
_ROWS_PER_WARP = 32
# A warp keeps its output rows twice. Of more floats than this, they would spill from its registers.
_HELD_FLOATS = 1536
# Far more than the rows that are held at once, so that two seldom share a count.
_COUNT_BINS = 1 << 18
_BLOCK = 64
# Fewer if the learning rate would then decay in too few steps.
_CHUNKS_PER_LAUNCH = 64
_TOKENS_PER_LAUNCH = 1 << 25
_FLOATS_PER_COPY = 1 << 20


def rows_held(width: int, targets: int) -> int:
    """How many of an example's targets a warp trains at a time."""
    return max(1, min(targets, 6, _HELD_FLOATS // (-(-width // 128) * 128)))


class CudaEmbedding:
    def __init__(self, gpu: CudaDevice) -> None:
        self._gpu = self.device = gpu

    def memory_for(self, what: str, size: int | None = None) -> AbstractContextManager[None]:
        remedy = "Use" if size is None else f"Lower {option('dim')}, or use more GPUs, or"
        return self._gpu.memory_for(what, f"{remedy} {option('device', 'cpu')}.", size)

    def upload(self, array: Array) -> Tensor:
        return self._gpu.upload(array.view(np.int32) if array.dtype == np.uint32 else array)

    def copy(self, source: Tensor, target: Tensor) -> None:
        move = self._gpu.download if isinstance(target, np.ndarray) else self._gpu.upload
        for start, stop in spans(len(source), _FLOATS_PER_COPY // max(source.shape[1], 1) + 1):
            target[start:stop] = move(source[start:stop])

    def count_visits(self, walker: Walker, key: np.uint64, walks: int, length: int) -> Array:
        with self.memory_for("the walks"):
            visits = self._gpu.zeros(len(walker.rows.indptr) - 1, np.int64)
            for span in spans(walks, max(1, _TOKENS_PER_LAUNCH // length)):
                made: Tensor = walker.numbered(key, span, length)
                walker.kernels.count_visits(made, *made.shape, visits, threads=made.numel())
        return self._gpu.download(visits)

    def _empty_examples(self, items: Tensor, slots: int) -> tuple[Tensor, Tensor]:
        count = len(items)
        return self._gpu.empty((count, 3), np.int32), self._gpu.empty((count, slots), items.dtype)

    def find_windows(
        self, tokens: Tensor, window: int, key: np.uint64, slots: int
    ) -> tuple[Tensor, Tensor]:
        out, count = self._empty_examples(tokens, slots), len(tokens)
        kernels = self._gpu.kernels("examples", NODE=tokens.dtype)
        kernels.find_windows(tokens, count, window, key, *out, slots, threads=count)
        return out

    def find_pairs(self, pairs: Tensor, slots: int) -> tuple[Tensor, Tensor]:
        out, count = self._empty_examples(pairs, slots), len(pairs)
        kernels = self._gpu.kernels("examples", NODE=pairs.dtype)
        kernels.find_pairs(pairs, count, *out, slots, threads=count)
        return out

    def draw(
        self, table: Tensor, key: np.uint64, out: Tensor, columns: range, reuse: tuple[int, int]
    ) -> None:
        given = (table, len(table), key, out, *out.shape, columns.start, columns.stop, *reuse)
        self._gpu.kernels("alias", NODE=out.dtype).fill_columns(*given, threads=len(out))

    def prepared(self, schedule: EpochSchedule, chunks: range) -> Iterable[PreparedChunk]:
        return map(schedule.prepare, chunks)

    def train(self, schedule: EpochSchedule, chunks: range) -> Iterable[ChunkResult]:
        at_once = max(1, min(_CHUNKS_PER_LAUNCH, schedule.source.chunks // 64))
        return self._launch(
            lambda at, count: schedule.prepare(chunks[at], count), len(chunks), at_once
        )

    def train_prepared(
        self, prepare: Callable[[int, int], PreparedChunk], chunks: int, rows: int, in_order: bool
    ) -> Iterable[ChunkResult]:
        return self._launch(prepare, chunks, _CHUNKS_PER_LAUNCH)

    def _launch(
        self, prepare: Callable[[int, int], PreparedChunk], chunks: int, at_once: int
    ) -> list[ChunkResult]:
        """Launches all the chunks before it waits. A launch's sums go to its first chunk."""
        sums = self._gpu.zeros((chunks, 3), np.float64)
        for start, stop in spans(chunks, at_once):
            prepared = prepare(start, stop - start)
            for weights, examples in prepared.work:
                self.step(weights, examples, sum(prepared.rates) / 2, sums[start])
        return [ChunkResult.of(each) for each in self._gpu.download(sums)]

    def step(self, weights: KernelWeights, examples: Examples, rate: float, sums: Tensor) -> None:
        """SGD on whole rows. Adds to `sums`, three float64 on the GPU, and does not wait."""
        (count, slots), used = examples.targets.shape, 1 + examples.negatives
        rows = len(weights.outputs) // weights.strides[1]
        group = rows_held(weights.width, used)
        train = self._gpu.kernels(
            "skip_gram", NODE=examples.tokens.dtype, WIDTH=weights.width, GROUP=group
        ).train
        warps = max(1, min(count, rows // _ROWS_PER_WARP, train.resident_warps(_BLOCK)))
        matrices = (weights.inputs, weights.outputs, *weights.strides)
        data = (examples.tokens, examples.spans, examples.targets, count, slots, used)
        how = (examples.cbow, rate, warps, self._gpu.zeros(_COUNT_BINS, np.int32), _COUNT_BINS)
        train(*matrices, *data, *how, sums, threads=WARP * warps, block=_BLOCK)

    def shard_passes(self, weights: KernelWeights, examples: Examples) -> "CudaShardPasses":
        return CudaShardPasses(weights, examples, self._gpu)


class CudaShardPasses:
    """The dot products stay on the GPU, for NCCL to sum. The coefficients then overwrite them."""

    def __init__(self, weights: KernelWeights, examples: Examples, gpu: CudaDevice) -> None:
        self._matrices = (weights.inputs, weights.outputs, *weights.strides, weights.width)
        self._examples, self._has_context = examples, weights.has_context
        self._gpu, self._kernels = gpu, gpu.kernels("column_shards", NODE=examples.tokens.dtype)
        inputs = (examples.spans[:, 2] - examples.spans[:, 0] - 1).long()
        self._offsets = gpu.zeros(len(inputs) + 1, np.int64)
        self._offsets[1:] = (inputs.clamp(max=1) if examples.cbow else inputs).cumsum(0)
        self.offsets, self.columns = gpu.download(self._offsets), gpu.arange(weights.width)
        self._curvatures = gpu.empty(CURVATURE_BINS, np.float32)
        self.sums = gpu.zeros(3, np.float64)

    def _batch(self, batch: slice) -> tuple[Any, ...]:
        examples, count = self._examples, batch.stop - batch.start
        arrays = examples.tokens, examples.spans[batch], examples.targets[batch]
        base, slots = int(self.offsets[batch.start]), examples.targets.shape[1]
        return *arrays, self._offsets[batch.start :], base, count, slots

    def find_dots(self, batch: slice) -> Tensor:
        pairs = self.offsets[batch.stop] - self.offsets[batch.start]
        dots = self._gpu.zeros(int(pairs) * self._examples.targets.shape[1] + LANES, np.float32)
        given = (*self._matrices, *self._batch(batch), self._examples.cbow, dots)
        self._kernels.find_dots(*given, threads=WARP * (batch.stop - batch.start))
        return dots

    def find_coefficients(self, batch: slice, dots: Tensor, rate: float) -> None:
        self._coefficients = dots
        given = (dots, *self._batch(batch), self._examples.negatives, self._has_context, rate)
        out = (self._curvatures.zero_(), CURVATURE_BINS, self.sums)
        self._kernels.find_coefs(*given, *out, threads=batch.stop - batch.start)

    def apply(self, batch: slice, limit: float) -> None:
        given = (*self._matrices, *self._batch(batch), self._examples.cbow, self._has_context)
        steps = (self._coefficients, self._curvatures, CURVATURE_BINS, limit)
        self._kernels.adjust(*given, *steps, threads=WARP * (batch.stop - batch.start))
