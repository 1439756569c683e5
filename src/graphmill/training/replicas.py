"""`Replica`: rows that every rank holds and trains, whose changes are merged now and then.

Adding the ranks' changes overshoots on a frequent row, which each has already moved as far as it
should go. Their mean would slow a rare row, which only one has met. So a row moves by their sum,
times the sum of their squared norms over the squared norm of their sum, if that is below 1: changes
that are orthogonal add up, and equal ones count once (as in Adasum; Maleki et al., 2021).

Equal changes may also mean that the row has far to go. So the ranks may train at `boost` times the
learning rate, and the factor is then at most 1 / `boost` (as in local SGD; Stich, 2019).
"""

import math
from collections.abc import Callable, Sequence
from time import perf_counter
from typing import Any

import numpy as np

from graphmill.base.threads import spans
from graphmill.distributed.collectives import empty_rows
from graphmill.distributed.group import Group

_FLOATS_AT_ONCE = 1 << 18
# The share of the time for merging; and how many merges a run needs for its quality, by its ranks.
_TIME_SHARE, _MERGES_PER_RANK = 0.04, 3


class Replica:
    """Of matrices that are now equal on all ranks: NumPy arrays, or tensors on a GPU. The changes
    of `totals` are simply added. It keeps a copy of each, as of the last merge."""

    def __init__(
        self, group: Group, matrices: Sequence[Any], totals: Sequence[Any] = (), boost: float = 1
    ) -> None:
        self._group, self._boost, self._blocks = group, boost, []
        for number, matrix in enumerate([*matrices, *totals] if group.size > 1 else []):
            merged, width = empty_rows(matrix, len(matrix)), int(matrix.shape[1])
            for start, stop in spans(len(matrix), _FLOATS_AT_ONCE // width + 1) if width else ():
                self._blocks.append(
                    (matrix[start:stop], merged[start:stop], number < len(matrices))
                )
        self.reset()

    def reset(self) -> None:
        """After the matrices were set to the same values on all ranks."""
        for values, merged, _ in self._blocks:
            merged[...] = values

    def merge(self) -> None:
        """Leaves the same values on all ranks. A block is summed while the next is prepared."""
        pending = []
        for block in self._blocks:
            values, merged, _ = block
            rows, width = values.shape
            wire = empty_rows(merged.reshape(-1), rows * (width + 1))
            change = wire[rows:].reshape(rows, width)
            if isinstance(change, np.ndarray):  # in one pass
                np.subtract(values, merged, out=change)
            else:
                change[...] = values - merged
            wire[:rows] = _squared_norms(change)
            pending.append((self._group.start_all_reduce(wire), *block))
            if len(pending) > 2:
                _finish(self._boost, *pending.pop(0))
        for each in pending:
            _finish(self._boost, *each)


def _squared_norms(rows: Any) -> Any:
    return np.vecdot(rows, rows) if isinstance(rows, np.ndarray) else (rows * rows).sum(1)


def _finish(boost: float, summed: Any, values: Any, merged: Any, is_damped: bool) -> None:
    wire, rows = summed(), len(values)
    change = wire[rows:].reshape(values.shape)
    if is_damped:
        change *= (wire[:rows] / (_squared_norms(change) + 1e-30)).clip(max=1 / boost)[:, None]
    merged += change
    values[...] = merged


class MergeTimer:
    """Merges as often as the network allows within a share of the time, and so many times a run at
    least. All ranks decide alike."""

    def __init__(self, group: Group, chunks: int) -> None:
        self._group = group
        self._longest = max(chunks // (_MERGES_PER_RANK * group.size**2), 1) * group.size
        # Replicas that are still near their random start drift apart fastest.
        self._interval = self.chunks_left = max(self._longest // (4 * group.size), 1) * group.size
        self._seconds = 0.0

    def count(self, chunks: int, seconds: float, merge: Callable[[], None]) -> None:
        """After the group has trained at most `chunks_left`."""
        self.chunks_left, self._seconds = self.chunks_left - chunks, self._seconds + seconds
        if self.chunks_left:
            return
        started, size = perf_counter(), self._group.size
        merge()
        # The rank that came last has not waited for the others.
        share = float(self._group.all_reduce((perf_counter() - started) / self._seconds, "min"))
        wanted = self._interval * min(max(share / _TIME_SHARE, 0.5), 2)
        self._interval = self.chunks_left = min(math.ceil(wanted / size) * size, self._longest)
        self._seconds = 0.0

    def merge_now(self, merge: Callable[[], None]) -> None:
        """Unless nothing has been trained since the last."""
        if self.chunks_left < self._interval:
            merge()
            self.chunks_left, self._seconds = self._interval, 0.0
