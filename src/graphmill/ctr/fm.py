"""A factorisation machine whose rows live in a table: logits, and a minibatch's step on threads."""

import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from graphmill.base.arrays import Array, aligned_empty, aligned_zeros, padded_width, read_only
from graphmill.base.threads import ScratchPool, parallel_map, spans, thread_count
from graphmill.ctr.rows import NO_VALUES, Samples
from graphmill.kernels import cpu
from graphmill.table.dedup import unique_keys
from graphmill.table.table import EmbeddingTable
from graphmill.table.tasks import fixed_width

_USUAL_FEATURES = 10
# Fewer features than this are not worth waking a thread for; more than this outgrow its cache.
_LEAST_TASK, _MOST_TASK = 1 << 13, 3 << 13
_FEATURES_AT_ONCE = 1 << 16


def numbered(samples: Samples) -> tuple[Array, Samples]:
    """The distinct keys, and the samples with each key's place among them."""
    unique = unique_keys(samples.keys, np.arange(len(samples.keys)))
    return unique.keys, samples.with_keys(unique.inverse)


@dataclass(frozen=True)
class FactorizationMachine:
    """logit = bias + linear * (sum of x w) + pairs * (sum over pairs of x x' <v, v'>)."""

    rank: int
    linear: float
    pairs: float

    @classmethod
    def sized_for(cls, samples: Samples, rank: int) -> "FactorizationMachine":
        """Scales the two terms, so that one learning rate suits any number and size of features.

        Every row of a sample steps at once, so without this the logit would move further the more
        features, and pairs of them, there are.
        """
        values = samples.values.astype(np.float64)
        squares = values @ values if len(values) else len(samples.keys)
        rows, features = len(samples), len(samples.keys)
        crowding = max(features / rows, 2) / _USUAL_FEATURES
        size = min(max(math.sqrt(squares / features), 1e-9), 1e9) if features else 1.0
        return cls(rank, 0.3 / math.sqrt(crowding) / size, 1 / (max(crowding, 1) * size) ** 2)

    @property
    def width(self) -> int:
        """That of a padded row."""
        return padded_width(self.rank + 1) if self.rank else 1

    @property
    def fixed(self) -> int:
        return fixed_width(self.rank + 1) if self.rank else 1

    @cached_property
    def scales(self) -> Array:
        """By column: the factor in the linear term, that in the pair term, and 1 for the vector."""
        scales, vector = aligned_zeros((3, padded_width(self.rank + 1))), slice(1, self.rank + 1)
        scales[0, 0], scales[1, vector], scales[2, vector] = self.linear, self.pairs, 1
        return scales

    def forward(self, table: EmbeddingTable, samples: Samples, bias: float) -> tuple[Array, Array]:
        """Each sample's logit, and the sum of its vectors. A key without a row adds nothing."""
        logits, sums = np.empty(len(samples), np.float32), aligned_empty(len(samples), self.width)
        size = max(1, _FEATURES_AT_ONCE * len(samples) // max(len(samples.keys), 1))
        for start, stop in table.group.pad_to_longest(spans(len(samples), size), (0, 0)):
            keys, some = numbered(samples.cut(start, stop))
            rows = read_only(table.pull(keys, create=False))
            cpu.clicks.forward_of(self.fixed)(
                rows,
                some.keys,
                some.values,
                some.offsets,
                bias,
                self.scales,
                logits[start:stop],
                sums[start:stop],
            )
        return logits, sums[:, 1 : self.rank + 1]


class _OwnerScratch:
    def __init__(self) -> None:
        self.room = -1

    def reserve(self, uses: int, width: int) -> None:
        if uses > self.room:
            self.room = room = 2 * uses
            self.slots, self.places = np.empty(4 * room + 2, np.uint64), np.empty(room, np.uint32)
            self.distinct, self.shrinks = np.zeros(room + 1, np.uint32), np.zeros(room + 1, "f4")
            self.gradients = aligned_zeros((room + 1, width))


class Stepper:
    """Works out minibatches' gradients, as kernels/cpu/clicks.py describes.

    `columns` is the number of features in every sample, if each comes from its own column; else 0.
    """

    def __init__(
        self, machine: FactorizationMachine, penalty: float, columns: int, threads: int | None
    ) -> None:
        self._columns = columns
        self._machine, self.penalty, self._threads = machine, penalty, thread_count(threads)
        self._scratch = ScratchPool(_OwnerScratch)
        self._uses, self._use_values = np.empty(0, np.uint64), NO_VALUES
        self._sums = aligned_empty(0, machine.width)

    def _task_count(self, uses: int) -> int:
        rounds = -(-uses // (self._threads * _MOST_TASK))
        return max(min(rounds * self._threads, uses // _LEAST_TASK), 1)

    def step(
        self,
        rows: Array,
        samples: Samples,
        span: tuple[int, int],
        bias: float,
        apply: Callable[[Array, Array], None],
    ) -> tuple[Array, float, float]:
        """For a span of numbered samples: their logits, summed loss, and the bias's gradient.

        Threads call `apply` with some rows' numbers and gradients, each row once, unless the loss
        is not finite. It may change those of `rows`.
        """
        machine, (start, stop), values = self._machine, span, samples.values
        count, offsets = stop - start, samples.offsets[start : stop + 1]
        labels, weights = samples.labels[start:stop], samples.weights[start:stop]
        tasks = self._task_count(uses := int(offsets[-1] - offsets[0]))
        if uses > len(self._uses):
            self._uses, self._use_values = np.empty(2 * uses, np.uint64), np.empty(2 * uses, "f4")
        if count > len(self._sums):
            self._sums = aligned_empty(count, machine.width)
        use_values, sums = self._use_values if len(values) else NO_VALUES, self._sums
        logits, errors, losses = np.empty((3, count), np.float32)
        cuts = list(itertools.pairwise(count * task // tasks for task in range(tasks + 1)))
        by_column = self._columns >= tasks and uses == count * self._columns
        bounds = np.empty((tasks, tasks + 1), np.int64)
        kernels, scales = cpu.clicks, machine.scales
        forward, backward = kernels.forward_of(machine.fixed), kernels.backward_of(machine.fixed)

        def score(task: int) -> None:
            first, last = cuts[task]
            own = slice(first, last)
            features: tuple[Array, Array, Array] = samples.keys, values, offsets[first : last + 1]
            forward(rows, *features, bias, scales, logits[own], sums[own])
            kernels.log_losses(logits[own], labels[own], weights[own], errors[own], losses[own])
            begin, out = offsets[first] - offsets[0], (bounds[task], self._uses)
            if by_column:
                keys = samples.keys[offsets[first] : offsets[last]]
                kernels.route_by_column(keys, self._columns, first, begin, *out)
            else:
                kernels.route(samples.keys, values, features[2], first, begin, *out, use_values)

        def descend(owner: int) -> None:
            with self._scratch.borrow() as scratch:
                scratch.reserve(sizes[owner], machine.width)
                slots = scratch.slots[: 1 << (5 * sizes[owner] // 4).bit_length()]
                distinct = kernels.number_uses(self._uses, bounds, owner, slots, scratch.places)
                terms = errors, weights, sums, scales, self.penalty
                out = scratch.places, scratch.distinct, scratch.shrinks, scratch.gradients
                backward(rows, self._uses, use_values, bounds, owner, *terms, *out)
                apply(scratch.distinct[1 : distinct + 1], scratch.gradients[1 : distinct + 1])

        parallel_map(score, range(tasks), self._threads)
        loss = float(losses.sum(dtype=np.float64))
        if math.isfinite(loss):
            sizes = (bounds[:, 1:] - bounds[:, :-1]).sum(axis=0).tolist()
            parallel_map(descend, range(tasks), self._threads)
        return logits, loss, float(errors.sum(dtype=np.float64))


def probabilities(logits: Array) -> Array:
    return np.exp(-np.logaddexp(0, -logits))
