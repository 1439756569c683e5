"""Model-parallel training on column shards of the matrices, as Angel does.

Every rank makes the same examples from the shared seed, so only partial dot products cross the
network. One batch's all-reduce overlaps with the steps of the batch before. So gradients are stale,
and the steps of a row that occurs often in a batch are clipped, lest they add up and overshoot.
Batches depend on neither ranks nor threads, so any group gives the same vectors, to rounding.
"""

import contextlib
from collections import defaultdict
from collections.abc import Callable, Iterator
from time import perf_counter
from typing import Any

import numpy as np

from graphmill.base.arrays import Array
from graphmill.distributed.group import Group
from graphmill.embedding.backend import EmbeddingBackend
from graphmill.embedding.examples import Examples, PreparedChunk
from graphmill.embedding.weights import KernelWeights
from graphmill.training.job import ChunkResult

# A batch moves a row's dot products by about its summed curvature (learning rate times the loss's
# second derivative) times the squared norm of the other rows. Clipping bounds both of these.
_LARGEST_MOVE, _LARGEST_CURVATURE = 1.0, 0.5
_SAMPLED_EXAMPLES = 32
# Beyond this learning rate the bounds grow with it: one far too high should visibly diverge.
_HIGH_RATE = 0.1
_FEWEST_PAIRS, _MOST_PAIRS = 1 << 12, 1 << 15


def train_sharded(
    group: Group, backend: EmbeddingBackend, chunk: PreparedChunk, rows: int
) -> ChunkResult:
    phases = defaultdict(float, sample=chunk.seconds)
    # About a pair for each row, so that few rows occur twice before their first step is taken.
    batch_pairs = min(max(rows, _FEWEST_PAIRS), _MOST_PAIRS)

    def timed(phase: str, work: Callable[..., Any], *arguments: Any) -> Any:
        started = perf_counter()
        result = work(*arguments)
        phases[phase] += perf_counter() - started
        return result

    def train(weights: KernelWeights, examples: Examples) -> Array:
        passes, (first_rate, last_rate) = backend.shard_passes(weights, examples), chunk.rates
        offsets, pairs = passes.offsets, passes.offsets[-1]

        def finish(batch: slice, all_reduced: Callable[[], Array]) -> None:
            rate = first_rate + (last_rate - first_rate) * batch.start / (len(offsets) - 1)
            dots = timed("wait", all_reduced)
            limit = _LARGEST_MOVE / max(_LARGEST_MOVE / _LARGEST_CURVATURE, float(dots[-1]))
            timed("gradient", passes.find_coefficients, batch, dots, rate)
            with _holding_still(weights, examples, batch, passes.columns):
                timed("adjust", passes.apply, batch, limit * max(1, rate / _HIGH_RATE))

        cuts = np.unique(np.searchsorted(offsets, [*range(0, pairs, batch_pairs), pairs])).tolist()
        pending = []
        for batch in map(slice, cuts, cuts[1:]):
            dots = timed("dot", passes.find_dots, batch)
            # A spare float carries the norm through the same all-reduce.
            dots[-1] = _mean_squared_norm(weights, examples.targets[batch], passes.columns)
            pending.append((batch, timed("wait", group.start_all_reduce, dots)))
            if len(pending) > 1:
                finish(*pending.pop(0))
        for each in pending:
            finish(*each)
        return passes.sums

    sums = np.sum([train(*each).tolist() for each in chunk.work], axis=0)
    # Every rank has the sums of all, and the training loop adds up the ranks.
    return ChunkResult.of((0, 0, 0) if group.rank else sums, phases)


@contextlib.contextmanager
def _holding_still(
    weights: KernelWeights, examples: Examples, batch: slice, columns: Array
) -> Iterator[None]:
    """Undoes a batch's steps on frozen rows, so that no dot product ever sees them moved."""
    held = []
    if (frozen := weights.frozen) is not None:
        spans = examples.spans[batch]
        met = [(weights.inputs, examples.tokens[int(spans[:, 0].min()) : int(spans[:, 2].max())])]
        met += [(weights.outputs, examples.targets[batch].reshape(-1))] * weights.outputs_frozen
        for (matrix, rows), stride in zip(met, weights.strides, strict=False):
            rows = rows[(rows >= 0) & frozen[rows]]
            rows = np.unique(rows) if isinstance(rows, np.ndarray) else rows.unique()
            places = (rows[:, None] + 0 * columns) * stride + columns
            held.append((matrix, places, matrix[places]))
    yield
    for matrix, places, values in held:
        matrix[places] = values


def _mean_squared_norm(weights: KernelWeights, targets: Array, columns: Array) -> Any:
    """This shard's share of it, over a sample of the positive rows."""
    rows = targets[:: len(targets) // _SAMPLED_EXAMPLES + 1, :1].clip(0)
    rows = rows + 0 * columns  # widens the row numbers to 64 bits, on either device
    both = zip((weights.inputs, weights.outputs), weights.strides, strict=True)
    squares = sum((matrix[rows * stride + columns] ** 2).sum() for matrix, stride in both)
    return squares / (2 * len(rows))
