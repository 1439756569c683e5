"""Factorisation as the training loop sees it. A chunk is one row band, with all its blocks."""

import contextlib
import math
from collections.abc import Iterable, Iterator
from time import perf_counter

import numpy as np

from graphmill.base.arrays import Array, aligned_zeros, padded_width
from graphmill.base.errors import option
from graphmill.base.rng import rng_key
from graphmill.base.threads import parallel_map, spans, thread_count
from graphmill.distributed.group import Group
from graphmill.factorization.factors import Factors, Matched
from graphmill.factorization.grid import Columns, column_bands
from graphmill.factorization.on_gpu import OnGpu
from graphmill.factorization.on_host import OnHost
from graphmill.factorization.ratings import Ratings, skipping
from graphmill.factorization.rule import Rule
from graphmill.factorization.schedule import Step, StepTimer, shuffled
from graphmill.factorization.scoring import Errors, Piece, Rankings, scored
from graphmill.factorization.settings import FactorizationSettings
from graphmill.factorization.slices import Rows, Slices
from graphmill.factorization.split import UserSplit
from graphmill.kernels import cpu
from graphmill.kernels.cuda.device import get_device
from graphmill.store import Stored
from graphmill.training.job import ChunkResult, Job

_ROWS_PER_TASK = 1 << 14
# Ranking every user after every epoch could cost far more than the epoch.
_USERS_RANKED = 2000
# Columns of a row's state, as in kernels/cpu/factorize.py.
_BIAS, _SUM, _PENALTY = 0, 1, 2


class FactorJob(Job):
    """`held_out` is the validation and test ratings by name; `seen` is left out of rankings.

    In a group these and `ratings` are of this rank's users.
    """

    # Set only for checkpoints and groups, as it takes a pass over the data.
    fingerprint = ""
    chunks_depend_on_ranks = True

    def __init__(
        self,
        trainer: FactorizationSettings,
        rule: Rule,
        ratings: Ratings,
        seen: Ratings,
        held_out: dict[str, Matched],
        split: UserSplit,
        is_negative: Array | None,
    ) -> None:
        self.is_negative = is_negative
        self.trainer, self.rule, self.seen, self.held_out = trainer, rule, seen, held_out
        self.trained_on, self.split, self.group = ratings, split, split.group
        self.timer, self.patience = StepTimer(trainer.train_ratio), trainer.patience
        self.watched_rises, self.loss_limit = rule.clicks, 1e4 if rule.clicks else rule.loss_limit
        if "validation" in held_out:
            self.watched = "validation_ndcg" if rule.clicks else "validation_rmse"
        # How much of the ratings' spread is noise, as far as the last epoch could tell.
        self.noise = np.ones(1)
        item_counts = self.group.all_reduce(ratings._item_counts)
        self.total = int(item_counts.sum())
        threads = None if trainer.deterministic else thread_count(trainer.threads)
        self.columns, firsts = self._arranged(item_counts, threads)
        self.counts = np.diff(ratings._indptr), item_counts[self.columns.item_at]
        with self.group.raise_on_all():
            self._prepare(firsts)

    def _arranged(self, item_counts: Array, threads: int | None) -> tuple[Columns, Array]:
        """The columns, and the first band of each slice."""
        bands = column_bands(self.total, threads)
        columns = Columns.of(item_counts, bands, self.is_negative)
        return columns, np.array([0, columns.bands])

    def _prepare(self, firsts: Array) -> None:
        trainer, group, cuts = self.trainer, self.group, self.columns.cuts[firsts]
        self._gpu = gpu = None if trainer.device == "cpu" else get_device(trainer.device)
        # The first column of each rank's own items, and those of this rank.
        homes = cuts[:: (len(cuts) - 1) // group.size]
        self.home = slice(*homes[group.rank : group.rank + 2].tolist())
        data = trainer, self.rule, self.trained_on, self.columns, firsts
        with self.on_device():
            self.kernels: OnHost | OnGpu = OnGpu(*data, gpu) if gpu else OnHost(*data)
        self.row_bands = self.chunks_per_epoch = len(self.kernels.row_cuts) - 1
        users = self._start("users", self.counts[0], self.split.first, self.split.users)
        items = self._start("items", self.counts[1][self.home], self.home.start, int(cuts[-1]))
        self.user_rows = Slices(Group.of(None), np.array([0, len(users[0])]), users, gpu)
        self.item_rows = Slices(group, cuts, items, gpu)
        if gpu:
            with self.on_device():  # a lack of memory should show before training begins
                self.user_rows.leave_home()
                self.item_rows.leave_home()

    def on_device(self) -> contextlib.AbstractContextManager[None]:
        if self._gpu is None:
            return contextlib.nullcontext()
        remedy = f"Lower {option('rank')}, or use more GPUs, or {option('device', 'cpu')}."
        return self._gpu.memory_for("the ratings and their factors", remedy)

    def _start(self, side: str, counts: Array, first: int, of: int) -> Rows:
        """Factors and state for the users or the items from `first` on, `of` so many in all."""
        rank, rule = self.trainer.rank, self.rule
        factors = aligned_zeros((len(counts), padded_width(rank)))
        state = aligned_zeros((len(counts), 4))
        drawn, bounds = skipping(rng_key(self.trainer.seed, side), first), rule.start_bounds(rank)
        parallel_map(
            lambda span: cpu.random.fill_uniform(drawn, factors, *span, rank, *bounds),
            spans(len(counts), _ROWS_PER_TASK),
            self.trainer.threads,
        )
        factors[counts == 0] = 0  # nothing would train the noise away
        state[:, _SUM], state[:, _PENALTY] = rule.first_sum, rule.shares(counts, self.total / of)
        return factors, state

    @property
    def users(self) -> Rows:
        return self.user_rows.at_home()

    @property
    def items(self) -> Rows:
        return self.item_rows.at_home()

    def start_from(self, old: Factors, rows: Array, items: Array, noise: float) -> None:
        """Takes over a model whose users and items are at these indices of ours, or else -1."""
        scale, columns = self.rule.scale, self.columns.column_of[items] - self.home.start
        sides = (
            (self.users, rows, self.counts[0], old.users, old.user_biases, 1),
            (self.items, columns, self.counts[1][self.home], old.items, old.item_biases, scale),
        )
        for (factors, state), places, counts, vectors, biases, unit in sides:
            ours = np.flatnonzero((places >= 0) & (places < len(factors)))
            for span in spans(len(ours), _ROWS_PER_TASK):
                at = places[theirs := ours[slice(*span)]]
                factors[at, : old.rank] = vectors[theirs, : old.rank] / unit
                state[at, _BIAS] = biases[theirs] / scale
                # Trained rows go on with the smaller steps that a few epochs would have left them.
                state[at, _SUM] += 4 * counts[at] * (0.1 if self.rule.clicks else noise**2)
        self.noise[0] = noise

    def arrays(self) -> dict[str, Array]:
        names = ("users", "user_state", "items", "item_state", "noise")
        return dict(zip(names, (*self.users, *self.items, self.noise), strict=True))

    def saved_bytes(self) -> tuple[int, int]:
        seen, rows = self.seen, len(self.users[0]) + len(self.items[0])
        ids = seen._users.nbytes + (0 if self.group.rank else seen._items.nbytes)
        model = 4 * rows * (self.trainer.rank + 1) + seen._indptr.nbytes + seen._columns.nbytes
        return super().saved_bytes()[0], model + ids

    def read_arrays(self, stored: Stored, arrays: dict[str, Array], prefix: str) -> None:
        users, items = (self.split.first, self.split.users), (self.home.start, len(self.counts[1]))
        with self.group.raise_on_all():
            for name, array in arrays.items():
                first, count = {"user": users, "item": items}.get(name[:4], (0, 1))
                _read_rows(stored, prefix + name, array, first, count)

    def _factors(self, users: Rows, items: Rows, order: Array) -> Factors:
        """These rows in the ratings' own units. The users' factors are not copied."""
        rule, scale = self.rule, np.float32(self.rule.scale)
        vectors = items[0][order]
        vectors *= scale
        biases = users[1][:, _BIAS] * scale, items[1][order, _BIAS] * scale
        return Factors(users[0], vectors, *biases, self.trainer.rank, rule.mean, rule.offset)

    def factors(self) -> Factors:
        """The model as it stands."""
        return self._factors(self.users, self.items, self.columns.column_of)

    def train(self, epoch: int, chunks: range) -> Iterable[ChunkResult]:
        bands = shuffled(rng_key(self.trainer.seed, "rows", epoch), self.row_bands)[chunks]
        size = np.diff(self.trained_on._indptr[self.kernels.row_cuts])[bands].sum()
        started = perf_counter()
        with self.on_device():
            sums = self._train_slice(0, bands, (epoch,), self.timer.allow(int(size)))
        self.timer.record(int(sums[:, 0].sum()), perf_counter() - started)
        return [
            ChunkResult(int(samples), loss, int(count)) for samples, loss, count in sums.tolist()
        ]

    def _train_slice(self, ring: int, bands: Array, key: tuple[int, ...], seconds: float) -> Array:
        (_, users), (number, items) = self.user_rows.take(0), self.item_rows.take(ring)
        rule = self.rule.steps(float(self.noise[0]))
        sums = self.kernels.train(Step(number, bands.tolist(), users, items, rule, key, seconds))
        sums[:, 1] *= self.rule.scale**2
        return sums

    def score(self, epoch: int, loss: float) -> dict[str, float]:
        scores = {} if self.rule.clicks else {"train_rmse": math.sqrt(loss)}
        with self.on_device():
            if not self.rule.clicks and self.rule.regularization is None:
                self.noise[0] = self._estimated_noise(loss)
            scores |= self._scores(self.held_out, -(-_USERS_RANKED // self.group.size))
        return {name: x for name, x in scores.items() if name.endswith(("rmse", "recall", "ndcg"))}

    def _estimated_noise(self, loss: float) -> float:
        """The root of error plus penalty, as in a Bayesian ridge regression.

        The error alone would fall as the model memorises, and take the penalty down with it.
        """
        rule, slices, weighted = self.rule, self.item_rows, 0.0
        for number, (factors, state) in map(slices.read, range(slices.rings)):
            lengths = np.einsum("ij,ij->i", factors, factors) * state[:, _PENALTY]
            weighted += np.sum(lengths * self.counts[1][slice(*slices.cuts[number : number + 2])])
        penalty = rule.penalty(self.noise.item()) * self.group.all_reduce(weighted) / self.total
        return min(math.sqrt(loss + penalty * rule.scale**2) / rule.spread, 1)

    def final_scores(self) -> dict[str, float]:
        ratings = self.trained_on
        own = {"train": Matched.of(ratings, ratings._users, ratings._items)}
        with self.on_device():
            scores = self._scores(self.held_out if self.rule.clicks else own | self.held_out, None)
        return {k: x for k, x in scores.items() if k == "train_rmse" or not k.startswith("train")}

    def _scores(self, data: dict[str, Matched], most: int | None) -> dict[str, float]:
        if not data:
            return {}
        k, threads, seen = self.trainer.k, self.trainer.threads, {"validation": self.trained_on}
        scorers = [
            Rankings(matched, seen.get(name, self.seen), k, threads, most)
            if self.rule.clicks
            else Errors(matched, self.seen.num_items, threads)
            for name, matched in data.items()
        ]
        found = zip(data, scored(scorers, self._pieces(), self.group), strict=True)
        return {f"{name}_{score}": x for name, scores in found for score, x in scores.items()}

    def _pieces(self) -> Iterator[Piece]:
        (_, users), cuts = self.user_rows.read(0), self.item_rows.cuts
        left = np.count_nonzero(np.diff(cuts))
        for number, rows in self.item_rows.tour():
            items = self.columns.item_at[cuts[number] : cuts[number + 1]]
            if len(items) == cuts[-1]:
                yield Piece(self._factors(users, rows, self.columns.column_of))
            elif len(items):
                order, left = np.argsort(items), left - 1
                yield Piece(self._factors(users, rows, order), items[order], is_last=not left)


def _read_rows(stored: Stored, name: str, out: Array, first: int, count: int) -> None:
    """Fills `out` from row `first` on, of `count` rows that were saved in any number of parts."""
    parts, kind = stored.parts(name), (out.dtype, out.ndim, out.shape[1:])
    if not all(isinstance(p, np.ndarray) and (p.dtype, p.ndim, p.shape[1:]) == kind for p in parts):
        raise stored.damaged(f"{name} has another type or shape")
    if sum(map(len, parts)) != count:
        raise stored.damaged(f"{name} does not have {count:,} rows")
    at = -first
    for part in parts:
        start, stop = np.clip([at, at + len(part)], 0, len(out))
        if start < stop:
            out[start:stop] = part[start - at : stop - at]
        at += len(part)
