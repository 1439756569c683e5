"""Trains some bands of users against one slice of the items, on a GPU."""

import itertools
import math
from dataclasses import dataclass
from time import perf_counter
from typing import TYPE_CHECKING

import numpy as np

from graphmill.base.arrays import Array, padded_width
from graphmill.base.streams import stream
from graphmill.base.threads import spans
from graphmill.factorization.grid import Columns, balanced_cuts, row_bands
from graphmill.factorization.ratings import Ratings
from graphmill.factorization.rule import Rule
from graphmill.factorization.schedule import Step
from graphmill.kernels.cuda.card import Card, Tensor

if TYPE_CHECKING:
    from graphmill.factorization.trainer import MatrixFactorization

# Warps that meet on an item lose all but one of their steps, so few items get few warps.
_ITEMS_PER_WARP = 8
# A timer can end a step only between launches.
_TIMED_LAUNCHES = 16


@dataclass(frozen=True, eq=False)
class _Runs:
    """The ratings of one slice's items. A run is all those of one user."""

    # On the card: each run's user, where each starts, and the ratings' items and values.
    tensors: tuple[Tensor, ...]
    # The first run of each band of users, and the first rating.
    band_runs: Array
    band_ratings: Array


class OnCard:
    """Slice s is the column bands firsts[s]..firsts[s + 1]-1."""

    def __init__(
        self,
        trainer: "MatrixFactorization",
        rule: Rule,
        ratings: Ratings,
        columns: Columns,
        firsts: Array,
        card: Card,
    ) -> None:
        self._seed, self._rule, self._card = trainer.seed, rule, card
        self.row_cuts = balanced_cuts(ratings._indptr, row_bands(len(ratings)))
        self._cuts, column_of = columns.cuts[firsts].tolist(), columns.column_of
        self._slices = [
            self._runs(ratings._only(((start <= column_of) & (column_of < stop))[ratings._columns]))
            if stop - start < len(column_of)
            else self._runs(ratings)
            for start, stop in itertools.pairwise(self._cuts)
        ]
        self._maps = card.upload(column_of, np.int64), card.upload(columns.item_at, np.int64)
        self._numbers = card.arange(ratings.num_users)
        self._kernels = card.kernels(
            "factorize",
            ITEM=ratings._columns.dtype,
            WIDTH=padded_width(trainer.rank),
            ADAPTIVE=rule.adaptive,
        )

    def _runs(self, ratings: Ratings) -> _Runs:
        card, rule, values = self._card, self._rule, None
        users = np.flatnonzero(np.diff(ratings._indptr))
        if not rule.clicks:
            assert ratings._values is not None
            values = card.empty(len(ratings), np.float32)
            for start, stop in spans(len(ratings), 1 << 22):
                block = (ratings._values[start:stop] - np.float64(rule.offset)) / rule.scale
                values[start:stop] = card.upload(block.astype(np.float32))
        starts = np.append(ratings._indptr[users], len(ratings))
        return _Runs(
            (*map(card.upload, (users, starts, ratings._columns)), values),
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
        card, cuts = self._card, runs.band_runs.tolist()
        order = card.torch.cat([self._numbers[cuts[band] : cuts[band + 1]] for band in bands])
        first, last = self._cuts[step.slice : step.slice + 2]
        most = min(len(order), card.description.resident_threads // 32)
        tally = card.zeros(2, np.float64)
        self._kernels.train(
            *step.users,
            *step.items,
            first,
            last - first,
            *self._maps,
            *runs.tensors,
            order,
            len(order),
            card.zeros(1, np.int64),
            *map(float, step.rule),
            stream(self._seed, "rivals", *step.key),
            tally,
            threads=32 * max(1, min(most, (last - first) // _ITEMS_PER_WARP)),
            block=64,
        )
        return card.download(tally)
