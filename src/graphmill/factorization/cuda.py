"""SGD on a GPU: a warp to each user, and Hogwild on the items."""

import itertools
import math
from dataclasses import dataclass
from time import perf_counter

import numpy as np

from graphmill.base.arrays import Array, padded_width
from graphmill.base.rng import rng_key
from graphmill.base.threads import spans
from graphmill.factorization.blocks import ItemLayout, Step, row_cuts
from graphmill.factorization.objective import SgdRule
from graphmill.factorization.ratings import Ratings
from graphmill.factorization.settings import FactorizationSettings
from graphmill.kernels.cuda.device import CudaDevice, Tensor
from graphmill.kernels.cuda.launcher import WARP

# Warps that meet on an item step from stale values, so few items get few warps.
_ITEMS_PER_WARP = 8
# A timer can end a step only between launches.
_TIMED_LAUNCHES = 16
_BLOCK = 64


@dataclass(frozen=True, eq=False)
class _CudaRatings:
    """The ratings of one partition's items, as CSR over the users that have any."""

    columns: range
    users: Tensor
    indptr: Tensor
    indices: Tensor
    values: Tensor | None
    # The first row of each band of users, and its first rating.
    band_rows: Array
    band_ratings: Array


class CudaFactorization:
    def __init__(
        self,
        settings: FactorizationSettings,
        rule: SgdRule,
        ratings: Ratings,
        layout: ItemLayout,
        gpu: CudaDevice,
    ) -> None:
        self._seed, self._objective, self.device = settings.seed, rule.objective, gpu
        self._partitions = [
            self._upload(ratings, layout, range(start, stop))
            for start, stop in itertools.pairwise(layout.partition_cuts)
        ]
        self._column_of = gpu.upload(layout.column_of, np.int64)
        self._item_at = gpu.upload(layout.item_at, np.int64)
        self._numbers = gpu.arange(ratings.num_users)
        self._kernels = gpu.kernels(
            "factorize",
            ITEM=ratings.indices.dtype,
            WIDTH=padded_width(settings.rank),
            ADAPTIVE=rule.adaptive,
        )

    def _upload(self, ratings: Ratings, layout: ItemLayout, columns: range) -> _CudaRatings:
        gpu, objective, bands, values = self.device, self._objective, row_cuts(ratings), None
        if len(columns) < ratings.num_items:
            inside = (columns.start <= layout.column_of) & (layout.column_of < columns.stop)
            ratings = ratings.select(inside[ratings.indices])
        if not objective.clicks:
            assert ratings.values is not None
            values = gpu.empty(len(ratings), np.float32)
            for start, stop in spans(len(ratings), 1 << 22):
                block = (
                    ratings.values[start:stop] - np.float64(objective.offset)
                ) / objective.scale
                values[start:stop] = gpu.upload(block.astype(np.float32))
        users = np.flatnonzero(np.diff(ratings.indptr))
        return _CudaRatings(
            columns,
            gpu.upload(users),
            gpu.upload(np.append(ratings.indptr[users], len(ratings))),
            gpu.upload(ratings.indices),
            values,
            np.searchsorted(users, bands),
            ratings.indptr[bands],
        )

    def train(self, step: Step) -> Array:
        """The losses of a launch all go to its first band."""
        ratings, count = self._partitions[step.partition], len(step.bands)
        sums, deadline = np.zeros((count, 3)), perf_counter() + step.seconds
        at_once = count if math.isinf(deadline) else -(-count // _TIMED_LAUNCHES)
        for start, stop in spans(count, max(at_once, 1)):
            sums[start:stop, 0] = np.diff(ratings.band_ratings)[step.bands[start:stop]]
            if sums[start:stop, 0].any():
                sums[start, 1:] = self._launch(step, ratings, step.bands[start:stop])
            if perf_counter() > deadline:
                break
        return sums

    def _launch(self, step: Step, ratings: _CudaRatings, bands: list[int]) -> Array:
        gpu, cuts = self.device, ratings.band_rows.tolist()
        order = gpu.torch.cat([self._numbers[cuts[band] : cuts[band + 1]] for band in bands])
        items = len(ratings.columns)
        warps = min(
            len(order), self._kernels.train.resident_warps(_BLOCK), items // _ITEMS_PER_WARP
        )
        tally = gpu.zeros(2, np.float64)
        self._kernels.train(
            *step.users,
            *step.items,
            ratings.columns.start,
            items,
            self._column_of,
            self._item_at,
            ratings.users,
            ratings.indptr,
            ratings.indices,
            ratings.values,
            order,
            len(order),
            gpu.zeros(1, np.int64),
            *map(float, step.constants),
            rng_key(self._seed, "rivals", *step.key),
            gpu.zeros(items, np.int32),
            tally,
            threads=WARP * max(1, warps),
            block=_BLOCK,
        )
        return gpu.download(tally)
