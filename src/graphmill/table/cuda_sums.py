"""Repeatable segmented sums on a GPU, by levels of fixed pieces: see kernels/cuda/dedup.cu."""

import numpy as np

from graphmill.kernels.cuda.device import CudaDevice, Tensor

_PIECE = 32


class SegmentedSum:
    """Sums items into `runs` rows. All memory is taken at the start, so a call cannot run out."""

    def __init__(self, gpu: CudaDevice, run_of: Tensor, runs: int, dim: int, dtype: type) -> None:
        """`run_of` has each item's run, in rising order. A run without items sums to zero."""
        self._kernel = gpu.kernels("dedup", VALUE=dtype, PIECE=_PIECE).sum_pieces
        self._run_of, self._sums, count = run_of, gpu.zeros((runs, dim), dtype), len(run_of)
        self._levels: list[tuple[Tensor, Tensor]] = []
        while count > _PIECE:
            count = 2 * -(-count // _PIECE)
            self._levels.append((gpu.empty((count, dim), dtype), gpu.empty(count, np.int64)))

    def of(
        self, rows: Tensor, order: Tensor = None, sources: Tensor = None, scales: Tensor = None
    ) -> Tensor:
        """With p = order[i], item i is scales[p] * rows[sources[p]]."""
        run_of, dim = self._run_of, self._sums.shape[1]
        for ends, end_runs in [*self._levels, (None, None)]:
            given = (rows, dim, order, sources, scales, run_of, len(run_of))
            threads = -(-len(run_of) // _PIECE) * dim
            self._kernel(*given, self._sums, ends, end_runs, threads=threads)
            rows, run_of, order, sources, scales = ends, end_runs, None, None, None
        return self._sums
