"""Embedding training on the CPU, by Hogwild (Recht et al., 2011): threads update the shared
matrices without locks. With `deterministic`, they train the pieces of disjoint.py.
"""

import contextlib
from collections.abc import Callable, Iterable
from time import perf_counter

import numpy as np

from graphmill.base.arrays import LANES, Array, aligned_zeros
from graphmill.base.threads import ordered_map, parallel_map, spans, thread_count
from graphmill.embedding.disjoint import DisjointBatch, disjoint_batches
from graphmill.embedding.examples import EpochSchedule, Examples, PreparedChunk
from graphmill.embedding.weights import CURVATURE_BINS, KernelWeights
from graphmill.graph.walks import Walker
from graphmill.kernels import cpu
from graphmill.training.device_rows import HostMemory
from graphmill.training.job import ChunkResult

# With fewer rows each, threads spend their time taking rows from one another's caches.
_ROWS_PER_THREAD = 64
_TOKENS_PER_TASK = 1 << 19
# Less than this is not worth waking another thread for.
_PRODUCTS_PER_TASK = 1 << 22
# A window's inputs all update its outputs from the same dot products. Steps that could add up to
# more than this would overshoot, as on tiny graphs, so the window is trained in pieces.
_LARGEST_STEP = 0.7
_LONGEST_PIECE = 20
# Chunks that wait for their turn, at some megabytes each.
_MOST_PREPARED = 8


class CpuEmbedding:
    device = HostMemory()

    def __init__(self, threads: int | None) -> None:
        self._threads = thread_count(threads)

    def memory_for(self, what: str, size: int | None = None) -> contextlib.nullcontext[None]:
        return contextlib.nullcontext()

    def upload(self, array: Array) -> Array:
        return array

    def copy(self, source: Array, target: Array) -> None:
        """They are one array."""

    def count_visits(self, walker: Walker, key: np.uint64, walks: int, length: int) -> Array:
        visits = np.zeros(len(walker.rows.indptr) - 1, np.int64)
        parallel_map(
            lambda span: cpu.walks.count_visits(walker.numbered(key, span, length), visits),
            spans(walks, max(1, _TOKENS_PER_TASK // length)),
            self._threads,
        )
        return visits

    def find_windows(
        self, tokens: Array, window: int, key: np.uint64, slots: int
    ) -> tuple[Array, Array]:
        windows, targets = _empty_examples(tokens, slots)
        found = cpu.examples.find_windows(tokens, window, key, windows, targets)
        return windows[:found], targets[:found]

    def find_pairs(self, pairs: Array, slots: int) -> tuple[Array, Array]:
        windows, targets = _empty_examples(pairs, slots)
        cpu.examples.find_pairs(pairs, windows, targets)
        return windows, targets

    def draw(
        self, table: Array, key: np.uint64, out: Array, columns: range, reuse: tuple[int, int]
    ) -> None:
        cpu.alias.fill_columns(table, key, out, columns.start, columns.stop, *reuse)

    def _useful_threads(self, rows: int) -> int:
        return min(self._threads, 1 + rows // _ROWS_PER_THREAD)

    def prepared(self, schedule: EpochSchedule, chunks: range) -> Iterable[PreparedChunk]:
        if spare := min(self._useful_threads(len(schedule.source.id_map)) - 1, 4):
            return ordered_map(schedule.prepare, chunks, spare)
        return map(schedule.prepare, chunks)

    def train(self, schedule: EpochSchedule, chunks: range) -> Iterable[ChunkResult]:
        rows, in_order = len(schedule.source.id_map), schedule.settings.deterministic
        return self.train_prepared(
            lambda at, count: schedule.prepare(chunks[at], count), len(chunks), rows, in_order
        )

    def train_prepared(
        self, prepare: Callable[[int, int], PreparedChunk], chunks: int, rows: int, in_order: bool
    ) -> Iterable[ChunkResult]:
        threads = self._useful_threads(rows)
        if not in_order:
            return parallel_map(lambda at: _train_chunk(prepare(at, 1)), range(chunks), threads)

        def batches_of(at: int) -> list[DisjointBatch]:
            work, rates, _ = prepare(at, 1)
            return [batch for each in work for batch in disjoint_batches(*each, rates, rows)]

        results = []
        for span in spans(chunks, min(2 * threads, _MOST_PREPARED)):
            started = perf_counter()
            made = parallel_map(batches_of, range(*span), threads)
            sampling = (perf_counter() - started) / len(made)
            while made:
                started = perf_counter()
                sums = sum(map(self._train_batch, made.pop(0)), np.zeros(3))
                phases = {"sample": sampling, "train": perf_counter() - started}
                results.append(ChunkResult.of(sums, phases))
        return results

    def _train_batch(self, batch: DisjointBatch) -> Array:
        def train(piece: int) -> tuple[int, float, int]:
            for copies in batch.copies:
                copies.fill(piece)
            return step(batch.weights, batch.pieces[piece], batch.rates)

        def merge(share: int) -> None:
            for copies in batch.copies:
                copies.merge(share, threads)

        threads = min(self._threads, len(batch.pieces))
        sums = parallel_map(train, range(len(batch.pieces)), threads)
        if batch.copies:
            parallel_map(merge, range(threads), threads)
        return np.sum(sums, axis=0)

    def shard_passes(self, weights: KernelWeights, examples: Examples) -> "CpuShardPasses":
        return CpuShardPasses(weights, examples, self._threads)


def _empty_examples(items: Array, slots: int) -> tuple[Array, Array]:
    return np.empty((len(items), 3), np.int32), np.empty((len(items), slots), items.dtype)


def _train_chunk(chunk: PreparedChunk) -> ChunkResult:
    started = perf_counter()
    sums = [step(weights, examples, chunk.rates) for weights, examples in chunk.work]
    phases = {"sample": chunk.seconds, "train": perf_counter() - started}
    return ChunkResult.of(np.sum([(0, 0, 0), *sums], axis=0), phases)


def step(
    weights: KernelWeights, examples: Examples, rates: tuple[float, float]
) -> tuple[int, float, int]:
    """SGD on whole rows, example by example. Returns the sums of a `ChunkResult`."""
    matrices, windows, slots = weights.arguments, examples.windows(), examples.targets.shape[1]
    if weights.frozen is not None:
        still, scratch = (weights.frozen, weights.outputs_frozen), aligned_zeros(2 * weights.width)
        return cpu.fold_in.train(matrices, windows, rates, examples.cbow, *still, scratch)
    if examples.cbow or examples.window is None:
        scratch = aligned_zeros(2 * weights.width + slots + 16)
        return cpu.one_input.train(matrices, windows, rates, examples.cbow, scratch)
    piece = int(max(1, min(_LONGEST_PIECE, _LARGEST_STEP / rates[0] / (1 + examples.repeats))))
    rows, groups = np.empty(piece + 1, np.int64), slots // cpu.negative_sampling.GROUP
    coefficients = aligned_zeros((groups, (piece + 1) * cpu.skip_gram.HALF))
    return cpu.skip_gram.train(matrices, windows, rates, rows, coefficients)


class CpuShardPasses:
    """Threads share the dot products by example and the steps by column, so none ever collide."""

    def __init__(self, weights: KernelWeights, examples: Examples, threads: int) -> None:
        self._weights, self._examples = weights, examples
        self._threads, self._slots = threads, examples.targets.shape[1]
        inputs = examples.spans[:, 2] - examples.spans[:, 0] - 1
        self._widest = int(inputs.max(initial=1))
        self.offsets = np.append(0, np.cumsum(np.minimum(inputs, 1) if examples.cbow else inputs))
        self.columns: Array = np.arange(weights.width)
        self._curvatures, self.sums = np.empty(CURVATURE_BINS, np.float32), np.zeros(3)

    def _shares(self, batch: slice, total: int) -> list[slice]:
        pairs = int(self.offsets[batch.stop] - self.offsets[batch.start])
        worth = pairs * self._slots * self._weights.width // _PRODUCTS_PER_TASK
        tasks = max(1, min(self._threads, worth, total))
        return [slice(total * i // tasks, total * (i + 1) // tasks) for i in range(tasks)]

    def find_dots(self, batch: slice) -> Array:
        weights, examples, first = self._weights, self._examples, self.offsets[batch.start]
        dots = np.empty((self.offsets[batch.stop] - first) * self._slots + LANES, np.float32)
        dots[-LANES:] = 0

        def find(share: slice) -> None:
            own = slice(batch.start + share.start, batch.start + share.stop)
            windows, scratch = examples.part(own).windows(), aligned_zeros(2 * weights.width)
            out = dots[(self.offsets[own.start] - first) * self._slots :]
            cpu.column_shards.find_dots(weights.arguments, windows, examples.cbow, scratch, out)

        parallel_map(find, self._shares(batch, batch.stop - batch.start), self._threads)
        return dots

    def find_coefficients(self, batch: slice, dots: Array, rate: float) -> None:
        self._coefficients = out = np.empty_like(dots)
        examples, apart = self._examples, self._weights.has_context
        windows, cbow = examples.part(batch).windows(), examples.cbow
        self.sums += cpu.column_shards.find_coefs(
            dots, windows, cbow, examples.negatives, apart, rate, self._curvatures, out
        )

    def apply(self, batch: slice, limit: float) -> None:
        weights = self._weights

        def apply_to_columns(share: slice) -> None:
            start, width = LANES * share.start, LANES * (share.stop - share.start)
            cpu.column_shards.adjust(
                (weights.inputs[start:], weights.outputs[start:], weights.strides, width),
                self._examples.part(batch).windows(),
                self._examples.cbow,
                weights.has_context,
                self._coefficients,
                self._curvatures,
                limit,
                np.empty(self._widest, np.int64),
                aligned_zeros((self._slots + 2) * width + self._widest),
            )

        parallel_map(apply_to_columns, self._shares(batch, weights.width // LANES), self._threads)
