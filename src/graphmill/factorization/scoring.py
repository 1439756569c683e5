"""RMSE, recall and NDCG of held-out data, against all items at once or one partition at a time."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from graphmill.base.arrays import Array
from graphmill.base.threads import parallel_map, spans
from graphmill.factorization.dataset import Dataset
from graphmill.factorization.factors import USERS_AT_ONCE, Factors, MatchedRatings, items_of
from graphmill.factorization.ratings import Ratings
from graphmill.graph.csr import row_spans
from graphmill.kernels import cpu
from graphmill.scoring.metrics import ndcg_at_k, recall_at_k
from graphmill.scoring.top_k import checked_count

# As in kernels/cpu/factorize.py.
_COLD, _ELSEWHERE = -1, -2
# Ranking for every user after every epoch could cost far more than the epoch.
_USERS_PER_EPOCH = 2000


@dataclass(frozen=True, eq=False)
class ItemSubset:
    """The factors of some `items`, ascending, or of all. Cold items are scored with the last."""

    factors: Factors
    items: Array | None = None
    is_last: bool = True

    def places(self, count: int) -> Array:
        """Where each of the model's items lies in this subset."""
        if self.items is None:
            return np.arange(count)
        places = np.full(count, _ELSEWHERE)
        places[self.items] = np.arange(len(self.items))
        return places


def rmse_scores(warm: float, cold: float, cold_pairs: float, pairs: float) -> dict[str, float]:
    return {
        "rmse": math.sqrt((warm + cold) / (pairs or math.nan)),
        "rmse_warm": math.sqrt(warm / (pairs - cold_pairs or math.nan)),
        "pairs": int(pairs),
        "cold_pairs": int(cold_pairs),
    }


class RmseScorer:
    """Sums the squared errors of ratings, for a model of `items` items."""

    def __init__(self, matched: MatchedRatings, items: int, threads: int | None) -> None:
        self._matched, self._items, self._threads = matched, items, threads
        # Over warm pairs and over cold ones; the cold pairs, and all pairs.
        self.sums = np.array([0, 0, 0, len(matched.ratings)], np.float64)

    def add(self, subset: ItemSubset) -> None:
        matched, ratings, f = self._matched, self._matched.ratings, subset.factors
        dim = f.dim if f.users.shape[1] != f.items.shape[1] else f.users.shape[1]
        model = f.users, f.items, f.user_biases, f.item_biases, dim, f.mean, f.offset
        columns = subset.places(self._items)[matched.columns]
        columns[matched.columns < 0] = _COLD if subset.is_last else _ELSEWHERE

        def sums(span: tuple[int, int]) -> tuple[float, float, int]:
            csr = ratings.indptr[span[0] : span[1] + 1], ratings.indices, ratings.values
            return cpu.factorize.squared_errors(model, matched.rows[slice(*span)], columns, csr)

        if len(ratings):
            found = parallel_map(sums, row_spans(ratings.indptr, 1 << 17), self._threads)
            self.sums[:3] += np.sum(found, axis=0)

    scores = staticmethod(rmse_scores)


class RankingScorer:
    """Sums recall and NDCG over the users with a click, or a sample of `most`, unless 0."""

    def __init__(
        self, matched: MatchedRatings, seen: Ratings, k: int, threads: int | None, most: int
    ) -> None:
        self._matched, self._seen, self._k, self._threads = matched, seen, k, threads
        self._clicks = matched.ratings.clicks()
        users = np.flatnonzero(np.diff(self._clicks.indptr))
        if 0 < most < len(users):
            users = users[np.linspace(0, len(users) - 1, most, dtype=np.int64)]
        self._batches = [users[slice(*span)] for span in spans(len(users), USERS_AT_ONCE)]
        # Each batch's best items so far, and their predictions.
        self._best: dict[int, tuple[Array, Array]] = {}
        self.sums = np.zeros(5)

    def add(self, subset: ItemSubset) -> None:
        places = None if subset.items is None else subset.places(self._seen.num_items)
        for number, batch in enumerate(self._batches):
            rows = self._matched.rows[batch]
            best = subset.factors.best_items(rows, self._k, self._seen, self._threads, places)
            if subset.items is not None:
                best = np.where(best[0] < 0, -1, subset.items[best[0]]), best[1]
            if number in self._best:
                found, scores = map(np.hstack, zip(self._best.pop(number), best, strict=True))
                top = np.lexsort((found, -scores))[:, : self._k]
                best = np.take_along_axis(found, top, 1), np.take_along_axis(scores, top, 1)
            if subset.is_last:
                self._count(batch, best[0])
            else:
                self._best[number] = best

    def _count(self, batch: Array, ranked: Array) -> None:
        indptr, items = items_of(self._clicks, batch)
        columns = self._matched.columns[items]
        cold = np.repeat(self._matched.rows[batch] < 0, np.diff(indptr)) | (columns < 0)
        # A cold item is a miss, under a number that no answer has.
        wanted = np.where(columns < 0, np.int64(self._seen.num_items) + items, columns)
        means = recall_at_k(ranked, indptr, wanted), ndcg_at_k(ranked, indptr, wanted), 1
        self.sums += [*np.multiply(means, len(batch)), len(items), cold.sum()]

    @staticmethod
    def scores(
        recall: float, ndcg: float, users: float, pairs: float, cold_pairs: float
    ) -> dict[str, float]:
        return {
            "recall": recall / (users or math.nan),
            "ndcg": ndcg / (users or math.nan),
            "pairs": int(pairs),
            "cold_pairs": int(cold_pairs),
        }


def make_scorer(
    clicks: bool, matched: MatchedRatings, seen: Ratings, k: int, threads: int | None, most: int = 0
) -> RmseScorer | RankingScorer:
    if clicks:
        return RankingScorer(matched, seen, checked_count(k, "k"), threads, most)
    return RmseScorer(matched, seen.num_items, threads)


class TrainingScorer:
    """A dataset's scores for the history and the final model, named like `test_rmse`."""

    def __init__(self, data: Dataset, clicks: bool, k: int, threads: int | None) -> None:
        self._data, self._clicks, self._k, self._threads = data, clicks, k, threads
        self._held_out: dict[str, MatchedRatings] = {}
        # The score that early stopping reads.
        self.watched: str | None = None
        if data.validation is not None:
            self._held_out["validation"] = _matched_to_itself(data.validation)
            self.watched = "validation_ndcg" if clicks else "validation_rmse"
        if data.test is not None:
            self._held_out["test"] = data.test

    def epoch_scores(self, subsets: Iterable[ItemSubset]) -> dict[str, float]:
        most = -(-_USERS_PER_EPOCH // self._data.group.size)
        scores = self._scores(self._held_out, subsets, most)
        return {name: x for name, x in scores.items() if name.endswith(("rmse", "recall", "ndcg"))}

    def final_scores(self, subsets: Iterable[ItemSubset]) -> dict[str, float]:
        train = {} if self._clicks else {"train": _matched_to_itself(self._data.ratings)}
        scores = self._scores(train | self._held_out, subsets, 0)
        return {k: x for k, x in scores.items() if k == "train_rmse" or not k.startswith("train")}

    def _scores(
        self, named: dict[str, MatchedRatings], subsets: Iterable[ItemSubset], most: int
    ) -> dict[str, float]:
        if not named:
            return {}
        data, k, threads = self._data, self._k, self._threads
        # `data.seen` has the validation pairs too, which would leave them out of their own ranking.
        seen = {"validation": data.ratings}
        scorers = {
            name: make_scorer(self._clicks, matched, seen.get(name, data.seen), k, threads, most)
            for name, matched in named.items()
        }
        for subset in subsets:
            for scorer in scorers.values():
                scorer.add(subset)
        totals = data.group.all_reduce([scorer.sums for scorer in scorers.values()]).tolist()
        return {
            f"{name}_{score}": value
            for (name, scorer), sums in zip(scorers.items(), totals, strict=True)
            for score, value in scorer.scores(*sums).items()
        }


def _matched_to_itself(ratings: Ratings) -> MatchedRatings:
    return MatchedRatings.of(ratings, ratings.user_map, ratings.item_map)
