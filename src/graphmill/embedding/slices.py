"""Trains matrices that a group has split by dimension, as Angel does.

Every rank makes the same examples from the shared seed, so only dot products cross the network.
Those of one batch are summed while the batch before is applied. The batches depend on neither
ranks nor threads, so any group gives the same vectors, to rounding.
"""

from collections import Counter
from collections.abc import Callable
from time import perf_counter
from typing import Any

import numpy as np

from graphmill.base.arrays import LANES, Array, aligned_zeros
from graphmill.base.threads import parallel_map, thread_count
from graphmill.distributed.group import Group
from graphmill.embedding.examples import Examples
from graphmill.embedding.matrices import Operands
from graphmill.embedding.steps import Sums
from graphmill.kernels import cpu
from graphmill.kernels.cuda.device import CudaDevice

_BINS = 1 << 16
# About the most that a batch may move a dot product. That is a row's summed stiffness times the
# squared length of the rows that it meets, which a sample of the batch tells.
_LARGEST_MOVE = 1.0
_LARGEST_LOAD = 0.5
_SAMPLED_EXAMPLES = 32
# Beyond this rate the limits grow with it: a rate far too high should diverge, not train noise.
_HIGH_RATE = 0.1
_FEWEST_PAIRS, _MOST_PAIRS = 1 << 12, 1 << 15
# Less than this is not worth waking another thread for.
_PRODUCTS_PER_TASK = 1 << 22


def step_in_slices(
    group: Group,
    passes: "HostPasses | CudaPasses",
    rows: int,
    rates: tuple[float, float],
    phases: Counter[str],
) -> Sums:
    """Trains the examples of `passes`, and adds the seconds of each pass to `phases`."""

    def timed(phase: str, work: Callable[..., Any], *arguments: Any) -> Any:
        started = perf_counter()
        result = work(*arguments)
        phases[phase] += perf_counter() - started  # type: ignore[assignment]
        return result

    def finish(batch: slice, summed: Callable[[], Any]) -> None:
        rate = rates[0] + (rates[1] - rates[0]) * batch.start / (len(offsets) - 1)
        dots = timed("wait", summed)
        limit = _LARGEST_MOVE / max(_LARGEST_MOVE / _LARGEST_LOAD, float(dots[-1]))
        timed("gradient", passes.find_gains, batch, dots, rate)
        timed("adjust", passes.adjust, batch, limit * max(1, rate / _HIGH_RATE))

    # About a pair for each row, so that few rows are met twice before their first step is taken.
    offsets, size = passes.offsets, min(max(rows, _FEWEST_PAIRS), _MOST_PAIRS)
    cuts = np.unique(np.searchsorted(offsets, [*range(0, offsets[-1], size), offsets[-1]])).tolist()
    pending = []
    for batch in map(slice, cuts, cuts[1:]):
        dots = timed("dot", passes.find_dots, batch)
        dots[-1] = passes.squared_length(batch)
        pending.append((batch, timed("wait", group.start_all_reduce, dots)))
        if len(pending) > 1:
            finish(*pending.pop(0))
    for each in pending:
        finish(*each)
    return passes.sums()


class _Passes:
    """`find_dots` leaves 16 floats to spare at the end, the last of them for `squared_length`."""

    _matrices: Operands
    _examples: Examples
    _columns: Array

    def squared_length(self, batch: slice) -> Any:
        """This slice's share of the mean over some of the batch's rows."""
        sampled = slice(
            batch.start, batch.stop, (batch.stop - batch.start) // _SAMPLED_EXAMPLES + 1
        )
        rows, matrices = self._examples.targets[sampled, :1].clip(0), self._matrices
        squares: Any = 0
        for matrix, stride in zip(
            (matrices.inputs, matrices.outputs), matrices.strides, strict=True
        ):
            # Adding to the columns first widens the rows to 64 bits.
            squares += (matrix[(rows + 0 * self._columns) * stride + self._columns] ** 2).sum()
        return squares / (2 * len(rows))


class HostPasses(_Passes):
    """Threads share the dot products by example and the steps by column, so none ever collide."""

    def __init__(
        self, matrices: Operands, examples: Examples, averaged: bool, threads: int | None
    ) -> None:
        self._matrices, self._examples, self._averaged = matrices, examples, averaged
        self._threads, self._slots = thread_count(threads), examples.targets.shape[1]
        members = examples.spans[:, 2] - examples.spans[:, 0] - 1
        self._widest = int(members.max(initial=1))
        # The pairs before each example.
        self.offsets = np.append(0, np.cumsum(np.minimum(members, 1) if averaged else members))
        self._columns = np.arange(matrices.width)
        self._loads, self._sums = np.empty(_BINS, np.float32), np.zeros(3)

    def _shares(self, batch: slice, total: int) -> list[slice]:
        pairs = int(self.offsets[batch.stop] - self.offsets[batch.start])
        worth = pairs * self._slots * self._matrices.width // _PRODUCTS_PER_TASK
        tasks = max(1, min(self._threads, worth, total))
        return [slice(total * i // tasks, total * (i + 1) // tasks) for i in range(tasks)]

    def _of(self, batch: slice) -> tuple[Any, ...]:
        examples = self._examples
        return examples.tokens, examples.spans[batch], examples.targets[batch], self._averaged

    def find_dots(self, batch: slice) -> Array:
        matrices, first = self._matrices, self.offsets[batch.start]
        dots = np.empty((self.offsets[batch.stop] - first) * self._slots + LANES, np.float32)
        dots[-LANES:] = 0

        def find(share: slice) -> None:
            own = slice(batch.start + share.start, batch.start + share.stop)
            cpu.slices.find_dots(
                matrices.inputs,
                matrices.outputs,
                matrices.strides,
                matrices.width,
                *self._of(own),
                self._examples.lead,
                aligned_zeros(2 * matrices.width),
                dots[(self.offsets[own.start] - first) * self._slots :],
            )

        parallel_map(find, self._shares(batch, batch.stop - batch.start), self._threads)
        return dots

    def find_gains(self, batch: slice, dots: Array, rate: float) -> None:
        self._gains = np.empty_like(dots)
        given = (self._examples.negatives, self._matrices.apart, rate, self._loads, self._gains)
        self._sums += cpu.slices.find_gains(dots, *self._of(batch), *given)

    def adjust(self, batch: slice, limit: float) -> None:
        matrices = self._matrices

        def adjust(share: slice) -> None:
            start, width = LANES * share.start, LANES * (share.stop - share.start)
            cpu.slices.adjust(
                matrices.inputs[start:],
                matrices.outputs[start:],
                matrices.strides,
                width,
                *self._of(batch),
                self._examples.lead,
                matrices.apart,
                self._gains,
                self._loads,
                limit,
                np.empty(self._widest, np.int64),
                aligned_zeros((self._slots + 2) * width + self._widest),
            )

        parallel_map(adjust, self._shares(batch, matrices.width // LANES), self._threads)

    def sums(self) -> Sums:
        pairs, loss, scored = self._sums.tolist()
        return int(pairs), loss, int(scored)


class CudaPasses(_Passes):
    """The same passes on a GPU. The dot products stay there, for NCCL to sum."""

    def __init__(
        self, matrices: Operands, examples: Examples, averaged: bool, gpu: CudaDevice
    ) -> None:
        self._matrices, self._examples, self._averaged = matrices, examples, averaged
        self._gpu, self._kernels = gpu, gpu.kernels("slices", NODE=examples.tokens.dtype)
        members = (examples.spans[:, 2] - examples.spans[:, 0] - 1).long()
        self._offsets = gpu.zeros(len(members) + 1, np.int64)
        self._offsets[1:] = (members.clamp(max=1) if averaged else members).cumsum(0)
        self.offsets = gpu.download(self._offsets)
        self._columns = gpu.arange(matrices.width)
        self._loads, self._sums = gpu.empty(_BINS, np.float32), gpu.zeros(3, np.float64)

    def _operands(self) -> tuple[Any, ...]:
        matrices = self._matrices
        return matrices.inputs, matrices.outputs, *matrices.strides, matrices.width

    def _of(self, batch: slice) -> tuple[Any, ...]:
        examples, count = self._examples, batch.stop - batch.start
        arrays = examples.tokens, examples.spans[batch], examples.targets[batch]
        base, slots = int(self.offsets[batch.start]), examples.targets.shape[1]
        return *arrays, self._offsets[batch.start :], base, count, slots

    def find_dots(self, batch: slice) -> Any:
        pairs = self.offsets[batch.stop] - self.offsets[batch.start]
        dots = self._gpu.zeros(int(pairs) * self._examples.targets.shape[1] + LANES, np.float32)
        given = (*self._operands(), *self._of(batch), self._averaged, dots)
        self._kernels.find_dots(*given, threads=32 * (batch.stop - batch.start))
        return dots

    def find_gains(self, batch: slice, dots: Any, rate: float) -> None:
        self._gains = dots
        given = (self._examples.negatives, self._matrices.apart, rate, self._loads.zero_(), _BINS)
        self._kernels.find_gains(
            dots, *self._of(batch), *given, self._sums, threads=batch.stop - batch.start
        )

    def adjust(self, batch: slice, limit: float) -> None:
        given = (self._averaged, self._matrices.apart, self._gains, self._loads, _BINS, limit)
        self._kernels.adjust(
            *self._operands(), *self._of(batch), *given, threads=32 * (batch.stop - batch.start)
        )

    def sums(self) -> Sums:
        pairs, loss, scored = self._gpu.download(self._sums).tolist()
        return int(pairs), loss, int(scored)
