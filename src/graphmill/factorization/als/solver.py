"""The two halves of an ALS step: a Gramian, and the rows that follow from it."""

import numpy as np

from graphmill.base.arrays import Array, padded_width, read_only
from graphmill.base.threads import one_blas_thread, parallel_map, spans
from graphmill.factorization.als.objective import AlsObjective
from graphmill.kernels import cpu

_ROWS_AT_ONCE, _MOST_TASKS = 1 << 11, 128
# Far more than a vector needs: the kernel stops when it has converged.
_STEPS_TO_CONVERGE = 64


def gramian(rows: Array, threads: int | None) -> Array:
    """The sum of each row's outer product with itself, added up in a fixed order."""
    zeros = np.zeros((rows.shape[1], rows.shape[1]))

    def of_part(span: tuple[int, int]) -> Array:
        part = rows[slice(*span)]
        blocks = (part[start:stop] for start, stop in spans(len(part), _ROWS_AT_ONCE))
        return sum((block.T @ block for block in blocks), zeros)

    parts = spans(len(rows), max(_ROWS_AT_ONCE, -(-len(rows) // _MOST_TASKS)))
    with one_blas_thread():
        return sum(parallel_map(of_part, parts, threads), zeros)


def solve_rows(
    rows: Array,
    pairs: tuple[Array, Array, Array],
    others: Array,
    eigenvalues: Array,
    objective: AlsObjective,
    steps: int = _STEPS_TO_CONVERGE,
) -> float:
    """Moves the padded `rows` towards their solution, and returns their loss. `pairs` is indptr,
    indices into `others`, and strengths. `eigenvalues` are those of the others' Gramian."""
    indptr, indices, strengths = pairs
    width = rows.shape[1]
    if not width == others.shape[1] == len(eigenvalues) == padded_width(width):
        raise ValueError("Rows must be padded to one width.")
    return cpu.als.row_solver(width)(
        rows,
        read_only(indptr),
        (read_only(indices), strengths),
        read_only(others),
        eigenvalues,
        np.float32(objective.regularization),
        np.float32(objective.confidence),
        steps,
        np.empty((cpu.als.SCRATCH_ROWS, width), np.float32),
    )
