"""Factorisation as the training loop sees it. A chunk is one row band, with all its blocks."""

import math
from abc import abstractmethod
from collections.abc import Iterable
from time import perf_counter
from typing import TYPE_CHECKING, Any

import numpy as np

from graphmill.base.arrays import Array, aligned_zeros, padded_width
from graphmill.base.streams import stream
from graphmill.base.threads import ScratchPool, parallel_map, spans, thread_count
from graphmill.factorization.factors import Factors, Matched
from graphmill.factorization.grid import Columns, Grid, column_bands
from graphmill.factorization.ratings import Ratings
from graphmill.factorization.rule import Rule
from graphmill.factorization.schedule import StepTimer, Turn, run_step, shuffled
from graphmill.kernels import cpu
from graphmill.training.job import Job, Tally

if TYPE_CHECKING:
    from graphmill.factorization.trainer import MatrixFactorization

_ROWS_PER_TASK = 1 << 14
# Ranking every user after every epoch could cost far more than the epoch.
_USERS_RANKED = 2000
# Columns of a row's state, as in kernels/cpu/factorize.py.
_BIAS, _SUM, _PENALTY = 0, 1, 2


class FactorJob(Job):
    """`held_out` is the validation and test ratings by name; `seen` is left out of rankings."""

    # Set only when there are checkpoints, as it takes a pass over the data.
    fingerprint = ""

    def __init__(
        self,
        trainer: "MatrixFactorization",
        rule: Rule,
        ratings: Ratings,
        seen: Ratings,
        held_out: dict[str, Matched],
    ) -> None:
        self.trainer, self.rule, self.seen, self.held_out = trainer, rule, seen, held_out
        self.trained_on, threads = ratings, trainer.threads
        bands = column_bands(len(ratings), None if trainer.deterministic else thread_count(threads))
        self.columns = Columns.of(ratings._item_counts, bands, clicks=rule.clicks)
        units = None if rule.clicks else (rule.offset, rule.scale)
        self.grid = Grid(ratings, self.columns, units, threads)
        self.chunks_per_epoch, self.patience = self.grid.bands, trainer.patience
        self.timer = StepTimer(trainer.train_ratio)
        self.counts = np.diff(ratings._indptr), ratings._item_counts[self.columns.item_at]
        self.users = self._start("users", self.counts[0])
        self.items = self._start("items", self.counts[1])
        # How much of the ratings' spread is noise, as far as the last epoch could tell.
        self.noise = np.ones(1)

    def _start(self, side: str, counts: Array) -> tuple[Array, Array]:
        """Factors and state for the users or the items."""
        rank = self.trainer.rank
        factors, state = (
            aligned_zeros((len(counts), padded_width(rank))),
            aligned_zeros((len(counts), 4)),
        )
        drawn, bounds = stream(self.trainer.seed, side), self.rule.start_bounds(rank)
        parallel_map(
            lambda span: cpu.random.fill_uniform(drawn, factors, *span, rank, *bounds),
            spans(len(counts), _ROWS_PER_TASK),
            self.trainer.threads,
        )
        factors[counts == 0] = 0  # nothing would train the noise away
        state[:, _SUM], state[:, _PENALTY] = (
            self.rule.first_sum,
            self.rule.shares(counts, counts.mean()),
        )
        return factors, state

    def start_from(self, old: Factors, rows: Array, items: Array, noise: float) -> None:
        """Takes over a model whose users and items are at these indices of ours."""
        columns, scale, rank = self.columns.column_of[items], self.rule.scale, old.rank
        for start, stop in spans(len(rows), _ROWS_PER_TASK):
            self.users[0][rows[start:stop], :rank] = old.users[start:stop, :rank]
        self.items[0][columns, :rank] = old.items[:, :rank] / scale
        sides = zip((self.users, self.items), (rows, columns), self.counts, strict=True)
        for ((_, state), at, counts), biases in zip(
            sides, (old.user_biases, old.item_biases), strict=True
        ):
            state[at, _BIAS] = biases / scale
            # Trained rows go on with the smaller steps that a few epochs would have left them.
            state[at, _SUM] += 4 * counts[at] * (0.1 if self.rule.clicks else noise**2)
        self.noise[0] = noise

    def arrays(self) -> dict[str, Array]:
        names = ("users", "user_state", "items", "item_state", "noise")
        return dict(zip(names, (*self.users, *self.items, self.noise), strict=True))

    def factors(self) -> Factors:
        """The model as it stands, in the ratings' own units. The users' factors are not copied."""
        rule, scale = self.rule, np.float32(self.rule.scale)
        items = self.items[0][self.columns.column_of]
        items *= scale
        biases = (
            self.users[1][:, _BIAS] * scale,
            self.items[1][self.columns.column_of, _BIAS] * scale,
        )
        return Factors(self.users[0], items, *biases, self.trainer.rank, rule.mean, rule.offset)

    def train(self, epoch: int, chunks: range) -> Iterable[Tally]:
        trainer, grid = self.trainer, self.grid
        bands = shuffled(stream(trainer.seed, "rows", epoch), grid.bands)[chunks].tolist()
        sizes = np.diff(grid.offsets)[bands]
        tallies = {band: np.zeros(2) for band in bands}
        steps = self.rule.steps(float(self.noise[0]))

        def train_band(band: int, turn: Turn) -> int:
            users = self.users[0][grid.rows(band)], self.users[1][grid.rows(band)].ravel()
            work = turn, grid.blocks(band), users, (self.items[0], self.items[1].ravel()), steps
            return self._train_band(work, epoch, band, tallies[band])

        started = perf_counter()
        trained = run_step(
            train_band,
            bands,
            shuffled(stream(trainer.seed, "columns", epoch), self.columns.bands),
            ordered=trainer.deterministic,
            threads=min(thread_count(trainer.threads), self.columns.bands),
            seconds=self.timer.allow(int(sizes.sum())),
        )
        samples = (sizes * trained).tolist()
        self.timer.record(sum(samples), perf_counter() - started)
        return [
            Tally(count, loss * self.rule.scale**2, int(scored))
            for count, (loss, scored) in zip(samples, tallies.values(), strict=True)
        ]

    def score(self, epoch: int, loss: float) -> dict[str, float]:
        if not self.held_out:
            return {}
        scores = self._held_out_scores(self.factors(), final=False)
        return {name: x for name, x in scores.items() if name.endswith(("rmse", "recall", "ndcg"))}

    def final_scores(self, factors: Factors) -> dict[str, float]:
        return self._held_out_scores(factors, final=True)

    def _held_out_scores(self, factors: Factors, final: bool) -> dict[str, float]:
        return {
            f"{name}_{score}": value
            for name in self.held_out
            for score, value in self._scores(factors, name, final).items()
        }

    @abstractmethod
    def _scores(self, factors: Factors, name: str, final: bool) -> dict[str, float]: ...

    @abstractmethod
    def _train_band(self, work: tuple[Any, ...], epoch: int, band: int, tally: Array) -> int: ...


class RatingJob(FactorJob):
    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.watched = "validation_rmse" if "validation" in self.held_out else None
        self.loss_limit = self.rule.loss_limit
        self._kernel = cpu.factorize.rating_trainer(self.users[0].shape[1], self.rule.adaptive)

    def _train_band(self, work: tuple[Any, ...], epoch: int, band: int, tally: Array) -> int:
        return self._kernel(*work, tally)

    def score(self, epoch: int, loss: float) -> dict[str, float]:
        if self.rule.regularization is None:
            self.noise[0] = self._estimated_noise(loss)
        return {"train_rmse": math.sqrt(loss), **super().score(epoch, loss)}

    def _estimated_noise(self, loss: float) -> float:
        """The root of error plus penalty, as in a Bayesian ridge regression.

        The error alone would fall as the model memorises, and take the penalty down with it.
        """
        (factors, state), rule = self.items, self.rule
        lengths = np.einsum("ij,ij->i", factors, factors) * state[:, _PENALTY]
        penalty = rule.penalty(self.noise.item()) * np.average(lengths, weights=self.counts[1])
        return min(math.sqrt(loss + penalty * rule.scale**2) / rule.spread, 1)

    def final_scores(self, factors: Factors) -> dict[str, float]:
        own = Matched.of(self.trained_on, self.trained_on._users, self.trained_on._items)
        rmse = factors.rating_scores(own, self.trainer.threads)["rmse"]
        return {"train_rmse": rmse, **super().final_scores(factors)}

    def _scores(self, factors: Factors, name: str, final: bool) -> dict[str, float]:
        return factors.rating_scores(self.held_out[name], self.trainer.threads)


class ClickJob(FactorJob):
    watched_rises = True
    loss_limit = 1e4

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.watched = "validation_ndcg" if "validation" in self.held_out else None
        self._kernel = cpu.factorize.click_trainer(self.users[0].shape[1], self.rule.adaptive)
        widest = int(np.diff(self.columns.cuts).max())
        self._scratch = ScratchPool(lambda: np.empty(widest, np.int32))

    def _train_band(self, work: tuple[Any, ...], epoch: int, band: int, tally: Array) -> int:
        rivals = stream(self.trainer.seed, "rivals", epoch, band)
        with self._scratch.borrow() as clicked:
            return self._kernel(*work, rivals, clicked, tally)

    def _scores(self, factors: Factors, name: str, final: bool) -> dict[str, float]:
        seen, trainer = self.trained_on if name == "validation" else self.seen, self.trainer
        most = None if final else _USERS_RANKED
        return factors.ranking_scores(self.held_out[name], seen, trainer.k, trainer.threads, most)
