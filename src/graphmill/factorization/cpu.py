"""SGD on threads, over blocks of ratings that share no user or item, so no update is lost."""

import numpy as np

from graphmill.base.arrays import Array, padded_width
from graphmill.base.rng import rng_key
from graphmill.base.threads import ScratchPool, thread_count
from graphmill.factorization.blocks import (
    BlockGrid,
    ItemLayout,
    Step,
    Turn,
    run_blocks,
)
from graphmill.factorization.objective import SgdRule
from graphmill.factorization.ratings import Ratings
from graphmill.factorization.settings import FactorizationSettings
from graphmill.kernels import cpu
from graphmill.training.device_rows import HostMemory
from graphmill.training.shuffle import permutation


class CpuFactorization:
    device = HostMemory()

    def __init__(
        self, settings: FactorizationSettings, rule: SgdRule, ratings: Ratings, layout: ItemLayout
    ) -> None:
        self._settings, self._rule, self._layout = settings, rule, layout
        units = None if rule.objective.clicks else (rule.objective.offset, rule.objective.scale)
        self.grid = BlockGrid(ratings, layout, units, settings.threads)
        widest = int(np.diff(layout.cuts).max())
        self._scratch = ScratchPool(lambda: np.empty(widest, np.int32))

    def train(self, step: Step) -> Array:
        settings, starts, sums = self._settings, self.grid.starts, np.zeros((len(step.bands), 3))
        first, last = self._layout.partition_bands[step.partition : step.partition + 2].tolist()
        if first == last:
            return sums
        cuts = self._layout.cuts - self._layout.cuts[first]
        trained = run_blocks(
            lambda band, turn: self._train_band(step, band, cuts, turn, sums[turn[3], 1:]),
            step.bands,
            first + permutation(rng_key(settings.seed, "columns", *step.key), last - first),
            ordered=settings.deterministic,
            threads=min(thread_count(settings.threads), last - first),
            seconds=step.seconds,
        )
        sums[:, 0] = (starts[step.bands, last] - starts[step.bands, first]) * trained
        return sums

    def _train_band(self, step: Step, band: int, cuts: Array, turn: Turn, tally: Array) -> int:
        """Calls the loss's kernel. Returns how many of the band's blocks are left."""
        grid, width, adaptive = self.grid, padded_width(self._settings.rank), self._rule.adaptive
        starts, _, places, values = grid.blocks(band)
        blocks = starts, cuts, places, values
        users = step.users[0][grid.rows(band)], step.users[1][grid.rows(band)].ravel()
        items = step.items[0], step.items[1].ravel()
        if self._rule.objective.loss == "squared":
            squared = cpu.factorize.squared_trainer(width, adaptive)
            return squared(turn, blocks, users, items, step.constants, grid.decoding, tally)
        bpr = cpu.factorize.bpr_trainer(width, adaptive)
        key = rng_key(self._settings.seed, "rivals", *step.key, band)
        with self._scratch.borrow() as clicked:
            return bpr(turn, blocks, users, items, step.constants, key, clicked, tally)
