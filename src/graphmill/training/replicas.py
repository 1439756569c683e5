"""`Replica`: rows that every rank holds and trains, whose changes are merged now and then.

Adding the ranks' changes overshoots on a frequent row, which each has already moved as far as it
should go. Their mean would slow a rare row, which only one has met. So a row moves by their sum,
times the sum of their squared norms over the squared norm of their sum, if that is below 1: changes
that are orthogonal add up, and equal ones count once (as in Adasum; Maleki et al., 2021).
"""

from collections.abc import Sequence
from typing import Any

from graphmill.base.threads import spans
from graphmill.distributed.collectives import empty_rows
from graphmill.distributed.group import Group

_FLOATS_AT_ONCE = 1 << 19


class Replica:
    """Of matrices that are now equal on all ranks: NumPy arrays, or tensors on a GPU. The changes
    of `totals` are simply added. It keeps a copy of each, as of the last merge."""

    def __init__(self, group: Group, matrices: Sequence[Any], totals: Sequence[Any] = ()) -> None:
        self._group, self._blocks = group, []
        for number, matrix in enumerate([*matrices, *totals] if group.size > 1 else []):
            merged, width = empty_rows(matrix, len(matrix)), matrix.shape[1]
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
            change[...] = values
            change -= merged
            wire[:rows] = _squared_norms(change)
            pending.append((self._group.start_all_reduce(wire), *block))
            if len(pending) > 2:
                _finish(*pending.pop(0))
        for each in pending:
            _finish(*each)


def _squared_norms(rows: Any) -> Any:
    return (rows[:, None, :] @ rows[:, :, None]).reshape(-1)


def _finish(summed: Any, values: Any, merged: Any, is_damped: bool) -> None:
    wire, rows = summed(), len(values)
    change = wire[rows:].reshape(values.shape)
    if is_damped:
        change *= (wire[:rows] / (_squared_norms(change) + 1e-30)).clip(max=1)[:, None]
    merged += change
    values[...] = merged
