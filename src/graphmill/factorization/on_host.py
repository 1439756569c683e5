"""Trains some bands of users against one slice of the items, on threads."""

from typing import Any

import numpy as np

from graphmill.base.arrays import Array, padded_width
from graphmill.base.rng import rng_key
from graphmill.base.threads import ScratchPool, thread_count
from graphmill.factorization.grid import Columns, Grid
from graphmill.factorization.ratings import Ratings
from graphmill.factorization.rule import Rule
from graphmill.factorization.schedule import Step, Turn, run_step, shuffled
from graphmill.factorization.settings import FactorizationSettings
from graphmill.kernels import cpu


class OnHost:
    """Slice s is the column bands firsts[s]..firsts[s + 1]-1."""

    def __init__(
        self,
        trainer: FactorizationSettings,
        rule: Rule,
        ratings: Ratings,
        columns: Columns,
        firsts: Array,
    ) -> None:
        self._trainer, self._clicks, self._firsts = trainer, rule.clicks, firsts
        units = None if rule.clicks else (rule.offset, rule.scale)
        self.grid = Grid(ratings, columns, units, trainer.threads)
        self.row_cuts = self.grid.row_cuts
        make = cpu.factorize.click_trainer if rule.clicks else cpu.factorize.rating_trainer
        self._kernel = make(padded_width(trainer.rank), rule.adaptive)
        starts = np.searchsorted(columns.negatives, columns.cuts)
        within_band = columns.negatives - np.repeat(columns.cuts[:-1], np.diff(starts))
        self._negatives = starts, within_band.astype(np.uint16)
        widest = int(np.diff(columns.cuts).max())
        self._scratch = ScratchPool(lambda: np.empty(widest, np.int32))

    def train(self, step: Step) -> Array:
        """For each of the step's bands: its samples, a sum of losses, and how many those are."""
        trainer, grid, sums = self._trainer, self.grid, np.zeros((len(step.bands), 3))
        first, last = self._firsts[step.slice : step.slice + 2]
        if first == last:
            return sums
        cuts = grid.columns.cuts - grid.columns.cuts[first]
        items = step.items[0], step.items[1].ravel()

        def train_band(band: int, turn: Turn) -> int:
            starts, _, places, values = grid.blocks(band)
            users = step.users[0][grid.rows(band)], step.users[1][grid.rows(band)].ravel()
            work: tuple[Any, ...] = turn, (starts, cuts, places, values), users, items, step.rule
            tally = sums[turn[3], 1:]
            if not self._clicks:
                return self._kernel(*work, grid.decoding, tally)
            with self._scratch.borrow() as clicked:
                rivals = rng_key(trainer.seed, "rivals", *step.key, band)
                return self._kernel(*work, self._negatives, rivals, clicked, tally)

        trained = run_step(
            train_band,
            step.bands,
            first + shuffled(rng_key(trainer.seed, "columns", *step.key), last - first),
            ordered=trainer.deterministic,
            threads=min(thread_count(trainer.threads), int(last - first)),
            seconds=step.seconds,
        )
        sums[:, 0] = (grid.starts[step.bands, last] - grid.starts[step.bands, first]) * trained
        return sums
