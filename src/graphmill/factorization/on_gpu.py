"""Trains some bands of users against one slice of the items, on a GPU."""

import itertools
import math
from dataclasses import dataclass
from time import perf_counter

import numpy as np

from graphmill.base.arrays import Array, padded_width
from graphmill.base.rng import rng_key
from graphmill.base.threads import spans
from graphmill.factorization.grid import Columns, balanced_cuts, row_bands
from graphmill.factorization.ratings import Ratings
from graphmill.factorization.rule import Rule
from graphmill.factorization.schedule import Step
from graphmill.factorization.settings import FactorizationSettings
from graphmill.kernels.cuda.device import CudaDevice, Tensor

# Warps that meet on an item lose all but one of their steps, so few items get few warps.
_ITEMS_PER_WARP = 8
# A timer can end a step only between launches.
_TIMED_LAUNCHES = 16


@dataclass(frozen=True, eq=False)
class _Runs:
    """The ratings of one slice's items. A run is all those of one user."""

    # On the GPU: each run's user, where each starts, and the ratings' items and values.
    tensors: tuple[Tensor, ...]
    # The first run of each band of users, and the first rating.
    band_runs: Array
    band_ratings: Array


class OnGpu:
    """Slice s is the column bands firsts[s]..firsts[s + 1]-1."""

    def __init__(
        self,
        trainer: FactorizationSettings,
        rule: Rule,
        ratings: Ratings,
        columns: Columns,
        firsts: Array,
        gpu: CudaDevice,
    ) -> None:
        self._seed, self._rule, self._gpu = trainer.seed, rule, gpu
        self.row_cuts = balanced_cuts(ratings._indptr, row_bands(len(ratings)))
        self._cuts, column_of = columns.cuts[firsts].tolist(), columns.column_of
        self._slices = [
            self._runs(ratings._only(((start <= column_of) & (column_of < stop))[ratings._columns]))
            if stop - start < len(column_of)
            else self._runs(ratings)
            for start, stop in itertools.pairwise(self._cuts)
        ]
        self._maps = gpu.upload(column_of, np.int64), gpu.upload(columns.item_at, np.int64)
        self._negatives = gpu.upload(columns.negatives)
        self._negative_cuts = np.searchsorted(columns.negatives, self._cuts).tolist()
        self._numbers = gpu.arange(ratings.num_users)
        self._kernels = gpu.kernels(
            "factorize",
            ITEM=ratings._columns.dtype,
            WIDTH=padded_width(trainer.rank),
            ADAPTIVE=rule.adaptive,
        )

    def _runs(self, ratings: Ratings) -> _Runs:
        gpu, rule, values = self._gpu, self._rule, None
        users = np.flatnonzero(np.diff(ratings._indptr))
        if not rule.clicks:
            assert ratings._values is not None
            values = gpu.empty(len(ratings), np.float32)
            for start, stop in spans(len(ratings), 1 << 22):
                block = (ratings._values[start:stop] - np.float64(rule.offset)) / rule.scale
                values[start:stop] = gpu.upload(block.astype(np.float32))
        starts = np.append(ratings._indptr[users], len(ratings))
        return _Runs(
            (*map(gpu.upload, (users, starts, ratings._columns)), values),
            np.searchsorted(users, self.row_cuts),
            ratings._indptr[self.row_cuts],
        )

    def train(self, step: Step) -> Array:
        """As `OnHost.train`, but the losses of a launch all go to its first band."""
        runs, count = self._slices[step.slice], len(step.bands)
        sums, deadline = np.zeros((count, 3)), perf_counter() + step.seconds
        at_once = count if math.isinf(deadline) else -(-count // _TIMED_LAUNCHES)
        for start, stop in spans(count, max(at_once, 1)):
            sums[start:stop, 0] = np.diff(runs.band_ratings)[step.bands[start:stop]]
            if sums[start:stop, 0].any():
                sums[start, 1:] = self._launch(step, runs, step.bands[start:stop])
            if perf_counter() > deadline:
                break
        return sums

    def _launch(self, step: Step, runs: _Runs, bands: list[int]) -> Array:
        gpu, cuts = self._gpu, runs.band_runs.tolist()
        order = gpu.torch.cat([self._numbers[cuts[band] : cuts[band + 1]] for band in bands])
        first, last = self._cuts[step.slice : step.slice + 2]
        negatives = self._negatives[slice(*self._negative_cuts[step.slice : step.slice + 2])]
        items = len(negatives) or last - first
        most = min(len(order), gpu.description.resident_threads // 32)
        tally = gpu.zeros(2, np.float64)
        self._kernels.train(
            *step.users,
            *step.items,
            first,
            negatives,
            len(negatives),
            *self._maps,
            *runs.tensors,
            order,
            len(order),
            gpu.zeros(1, np.int64),
            *map(float, step.rule),
            rng_key(self._seed, "rivals", *step.key),
            tally,
            threads=32 * max(1, min(most, items // _ITEMS_PER_WARP)),
            block=64,
        )
        return gpu.download(tally)
