"""ALS as the training loop sees it, in one process or in a group.

An epoch solves for the items and then for the users. Each half begins with a chunk that rotates
all vectors into the eigenbasis of the other side's Gramian, which changes no score. Its further
chunks are runs of rows, each solved by itself, so the result is the same on any threads.
"""

import dataclasses
import itertools
from collections.abc import Iterable, Iterator
from time import perf_counter

import numpy as np

from graphmill.base.arrays import Array, aligned_zeros, padded_width, read_only
from graphmill.base.rng import rng_key
from graphmill.base.threads import one_blas_thread, parallel_map, spans
from graphmill.factorization import storage
from graphmill.factorization.als.objective import AlsObjective, EventStatistics
from graphmill.factorization.als.pairs import BothSides, SidePairs
from graphmill.factorization.als.settings import AlsSettings
from graphmill.factorization.als.solver import gramian, solve_rows
from graphmill.factorization.dataset import Dataset
from graphmill.factorization.factors import Factors
from graphmill.factorization.model import Recommender
from graphmill.factorization.ratings import skip_draws
from graphmill.factorization.scoring import ItemSubset, TrainingScorer
from graphmill.factorization.tuning import Tuning
from graphmill.graph.csr import row_spans
from graphmill.kernels import cpu
from graphmill.store import Stored, Writer
from graphmill.training.job import ChunkResult, Job

_PAIRS_PER_CHUNK, _PAIRS_PER_TASK, _ROWS_PER_TASK = 1 << 23, 1 << 16, 1 << 10
# The random users' Gramian, in penalties. Much less, and the first epochs only grow the vectors.
_INITIAL_GRAMIAN = 10
# The most popular item's bias. Scores that say anything are far larger.
_LARGEST_BIAS = 1e-3


class _Side:
    def __init__(self, pairs: SidePairs, objective: AlsObjective, dim: int, chunks: int) -> None:
        self.pairs, events = pairs, pairs.events
        self.rows = aligned_zeros((events.num_users, padded_width(dim)))
        self.strengths = objective.strengths(events.values, events.times)
        tasks = row_spans(events.indptr, _PAIRS_PER_TASK)
        cuts = np.linspace(0, len(tasks), chunks + 1).astype(int).tolist()
        self.chunks = [tasks[start:stop] for start, stop in itertools.pairwise(cuts)]


class AlsJob(Job):
    # Set only for checkpoints and groups, as it takes a pass over the data.
    fingerprint = ""
    chunks_depend_on_ranks = True

    def __init__(
        self,
        settings: AlsSettings,
        objective: AlsObjective,
        data: Dataset,
        facts: EventStatistics,
        pairs: BothSides,
        tuning: Tuning,
    ) -> None:
        assert settings.rank is not None
        self.settings, self.objective, self.data, self.facts = settings, objective, data, facts
        self.dim, self.group, self.tuning = settings.rank, data.group, tuning
        chunks = -(-facts.pairs // (self.group.size * _PAIRS_PER_CHUNK))
        self._half, self.chunks_per_epoch = 1 + chunks, 2 * (1 + chunks)
        with self.group.raise_on_all():
            self.users = _Side(pairs.users, objective, self.dim, chunks)
            self.items = _Side(pairs.items, objective, self.dim, chunks)
        # Of the side that is held still. It is an array of the job's, so that checkpoints hold it.
        self.eigenvalues = aligned_zeros(padded_width(self.dim))
        self._held_still: Array | None = None
        self.boosts = objective.item_boosts(facts)
        self.scorer = TrainingScorer(data, None, settings.k, settings.threads)
        self._draw_users()

    def _draw_users(self) -> None:
        variance = _INITIAL_GRAMIAN * max(self.objective.regularization, 1) / self.data.num_users
        reach, rows = (3 * variance) ** 0.5, self.users.rows
        key = skip_draws(rng_key(self.settings.seed, "users"), self.data.first_user)
        parallel_map(
            lambda span: cpu.random.fill_uniform(key, rows, span, (0, 0, self.dim), -reach, reach),
            spans(len(rows), 16 * _ROWS_PER_TASK),
            self.settings.threads,
        )

    def start_from(self, model: Recommender) -> None:
        ratings, old = self.data.ratings, model.factors
        users = ratings.user_map.find(model.user_map.to_arrow())
        items = ratings.item_map.find(model.item_map.to_arrow()) - self.items.pairs.first
        for side, places, vectors in (
            (self.users, users, lambda rows: old.users[rows, : self.dim]),
            (self.items, items, old.unboosted_items),
        ):
            ours = np.flatnonzero((places >= 0) & (places < len(side.rows)))
            for start, stop in spans(len(ours), 16 * _ROWS_PER_TASK):
                side.rows[places[ours[start:stop]], : self.dim] = vectors(ours[start:stop])

    def train(self, epoch: int, chunks: range) -> Iterable[ChunkResult]:
        results: list[ChunkResult] = []
        for half, numbers in itertools.groupby(chunks, lambda chunk: chunk // self._half):
            side, other = (self.users, self.items) if half else (self.items, self.users)
            runs = [number % self._half - 1 for number in numbers]
            if runs[0] < 0:
                results.append(self._rotate(other))
            results += self._solve(side, other, [run for run in runs if run >= 0])
        return results

    def _rotate(self, still: _Side) -> ChunkResult:
        group, dim, threads, began = self.group, self.dim, self.settings.threads, perf_counter()
        self._held_still, found = None, np.zeros((dim + 1, dim))
        with one_blas_thread():
            own = gramian(still.rows[:, :dim], threads)
            waiting = perf_counter()
            whole = group.all_reduce(own)
            if group.rank == 0:  # another processor might choose other eigenvectors
                found[0], found[1:] = np.linalg.eigh(whole)
            found = group.all_reduce(found)
            waited = perf_counter() - waiting if group.size > 1 else 0.0
            self.eigenvalues[:dim], basis = found[0].clip(0), found[1:].astype(np.float32)

            def rotate(block: Array) -> None:
                block[:] = block @ basis

            sides = self.users.rows, self.items.rows
            blocks = [x[a:b, :dim] for x in sides for a, b in spans(len(x), _ROWS_PER_TASK)]
            parallel_map(rotate, blocks, threads)
        # The epoch's loss is taken in its second half, where the kernel sees only the users.
        counts = still is self.items and group.rank == 0
        penalty = self.objective.regularization * found[0].sum() if counts else 0.0
        return ChunkResult(0, penalty, 0, self._phases(perf_counter() - began - waited, waited))

    def _solve(self, side: _Side, other: _Side, runs: list[int]) -> list[ChunkResult]:
        if not runs:
            return []
        began, indptr = perf_counter(), side.pairs.events.indptr
        if self._held_still is None:
            self._held_still = read_only(side.pairs.others(other.rows))
        fetched, still = perf_counter(), self._held_still
        # The longest first, so that no thread is left alone with a very popular item.
        tasks = [(run, *span) for run in runs for span in side.chunks[run]]
        tasks.sort(key=lambda task: indptr[task[1]] - indptr[task[2]])

        def solve(task: tuple[int, int, int]) -> float:
            _, start, stop = task
            csr = indptr[start : stop + 1], side.pairs.indices, side.strengths
            rows, steps = side.rows[start:stop], self.settings.inner_steps
            return solve_rows(rows, csr, still, self.eigenvalues, self.objective, steps)

        sums = {run: np.zeros(3) for run in runs}
        losses = parallel_map(solve, tasks, self.settings.threads)
        for (run, start, stop), loss in zip(tasks, losses, strict=True):
            if side is self.users:
                sums[run] += indptr[stop] - indptr[start], loss, indptr[stop] - indptr[start]
        phases = self._phases((perf_counter() - fetched) / len(runs), (fetched - began) / len(runs))
        return [ChunkResult.of(each, phases) for each in sums.values()]

    def _phases(self, train: float, wait: float) -> dict[str, float]:
        return {"train": train, "wait": wait} if self.group.size > 1 else {"train": train}

    def score(self, epoch: int, loss: float) -> dict[str, float]:
        return self.scorer.epoch_scores(self.subsets)

    def factors(self) -> Factors:
        """This rank's users and items."""
        ours = slice(self.items.pairs.first, self.items.pairs.first + len(self.items.rows))
        recent = self.facts.recent if self.objective.half_life or self.objective.trend else None
        popularity = self.facts.item_counts if recent is None else recent
        biases = (popularity[ours] * (_LARGEST_BIAS / popularity.max())).astype(np.float32)
        boosts = None if self.boosts is None else self.boosts[ours]
        items = self.items.rows if boosts is None else self.items.rows * boosts[:, None]
        zeros = np.zeros(len(self.users.rows), np.float32)
        return Factors(self.users.rows, items, zeros, biases, self.dim, 0.0, 0.0, boosts)

    def subsets(self) -> Iterator[ItemSubset]:
        yield ItemSubset(self.factors().with_all_items(self.group))

    def with_trend(self, trend: float) -> "AlsJob":
        """The trend does not change what is trained."""
        self.objective = dataclasses.replace(self.objective, trend=trend)
        self.boosts = self.objective.item_boosts(self.facts)
        return self

    def arrays(self) -> dict[str, Array]:
        return {"users": self.users.rows, "items": self.items.rows, "gramian": self.eigenvalues}

    def saved_bytes(self) -> tuple[int, int]:
        model = storage.size(self.data.seen, len(self.items.rows), self.dim, self.group.rank == 0)
        return super().saved_bytes()[0], model

    def write_arrays(self, writer: Writer, arrays: dict[str, Array], prefix: str) -> None:
        own = {name: a for name, a in arrays.items() if name != "gramian" or self.group.rank == 0}
        super().write_arrays(writer, own, prefix)
        writer.meta["tuning"] = dataclasses.asdict(self.tuning)

    def read_arrays(self, stored: Stored, arrays: dict[str, Array], prefix: str) -> None:
        sides = {"users": self.users.pairs, "items": self.items.pairs}
        with self.group.raise_on_all():
            for name, array in arrays.items():
                side = sides.get(name)
                first, count = (side.first, side.total) if side else (0, len(array))
                storage.read_rows(stored, prefix + name, array, first, count)
