"""RMSE, recall and NDCG of held-out data, against all items at once or one partition at a time."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass

import numpy as np

from graphmill.base.arrays import Array
from graphmill.base.threads import parallel_map, spans
from graphmill.distributed.group import Group
from graphmill.factorization.baselines import ranking_by, recent_popularity
from graphmill.factorization.dataset import Dataset
from graphmill.factorization.factors import USERS_AT_ONCE, Factors, MatchedRatings, items_of
from graphmill.factorization.ratings import Ratings, places_of
from graphmill.factorization.serving import well_supported
from graphmill.graph.csr import row_spans
from graphmill.kernels import cpu
from graphmill.scoring.metrics import ndcg_at_k, recall_at_k

Scores = dict[str, float]

# As in kernels/cpu/factorize.py.
_COLD, _ELSEWHERE = -1, -2
# Ranking for every user could cost far more than an epoch, or than all of training on ratings.
_USERS_PER_EPOCH, _USERS_AFTER_RATINGS = 2000, 10_000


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


# Gives a model's items, anew at each call.
Subsets = Callable[[], Iterable[ItemSubset]]


def rmse_scores(warm: float, cold: float, cold_pairs: float, pairs: float) -> Scores:
    return {
        "rmse": math.sqrt((warm + cold) / (pairs or math.nan)),
        "rmse_warm": math.sqrt(warm / (pairs - cold_pairs or math.nan)),
        "pairs": int(pairs),
        "cold_pairs": int(cold_pairs),
    }


class Evaluation:
    """Scores models on one set of held-out pairs. Its methods are collective.

    `seen` is the training data. With `liked_from` it is ratings, and a list should hold the items
    that were rated so much or more. With `include_seen`, it may hold training pairs too.
    """

    def __init__(
        self,
        held_out: MatchedRatings,
        seen: Ratings,
        group: Group,
        k: int,
        threads: int | None,
        liked_from: float | None = None,
        include_seen: bool = False,
    ) -> None:
        self.held_out, self.seen, self.group = held_out, seen, group
        self.k, self.threads, self.liked_from = k, threads, liked_from
        self.include_seen = include_seen
        self._support: Array | None = None

    def support(self) -> Array:
        if self._support is None:
            self._support = self.group.all_reduce(self.seen.support(self.liked_from is None))
        return self._support

    def rmse(self, subsets: Iterable[ItemSubset]) -> Scores:
        return self._scores([_RmseScorer(self)], subsets)

    def ranking(self, subsets: Iterable[ItemSubset], most_users: int = 0) -> Scores:
        return self._scores([_RankingScorer(self, most_users)], subsets)

    def with_baselines(
        self, subsets: Iterable[ItemSubset], biases: Factors | None, most_users: int = 0
    ) -> Scores:
        """Every score. `biases` is the baseline for ratings, where they are known."""
        scorers: list[_RankingScorer | _RmseScorer] = [_RankingScorer(self, most_users)]
        scorers += [] if self.liked_from is None else [_RmseScorer(self)]
        scores = self._scores(scorers, subsets)
        if biases is not None:
            scores["biases_rmse"] = self.rmse([ItemSubset(biases)])["rmse"]
        recent = recent_popularity(self.group, self.seen.events())
        for name, counts in (("popularity", self.support()), ("recent_popularity", recent)):
            if counts is not None:
                baseline = ItemSubset(ranking_by(counts, self.seen.num_users))
                found = self.ranking([baseline], most_users)
                scores |= {f"{name}_{score}": found[score] for score in ("recall", "ndcg")}
        if self.include_seen:
            scorer = _RankingScorer(self, most_users)
            scorer.add_own_items()
            found = self._scores([scorer], [])
            scores |= {f"own_items_{score}": found[score] for score in ("recall", "ndcg")}
        return scores

    def _scores(
        self, scorers: "list[_RankingScorer | _RmseScorer]", subsets: Iterable[ItemSubset]
    ) -> Scores:
        for subset in subsets:
            for scorer in scorers:
                scorer.add(subset)
        totals = [scorer.scores(*self.group.all_reduce(scorer.sums).tolist()) for scorer in scorers]
        return {name: value for scores in totals for name, value in scores.items()}


class _RmseScorer:
    def __init__(self, evaluation: Evaluation) -> None:
        self._of = evaluation
        # Squared errors of warm pairs and of cold ones; the cold pairs, and all pairs.
        self.sums = np.array([0, 0, 0, len(evaluation.held_out.ratings)], np.float64)

    def add(self, subset: ItemSubset) -> None:
        matched, ratings, f = self._of.held_out, self._of.held_out.ratings, subset.factors
        dim = f.dim if f.users.shape[1] != f.items.shape[1] else f.users.shape[1]
        model = f.users, f.items, f.user_biases, f.item_biases, dim, f.mean, f.offset
        columns = subset.places(self._of.seen.num_items)[matched.columns]
        columns[matched.columns < 0] = _COLD if subset.is_last else _ELSEWHERE

        def sums(span: tuple[int, int]) -> tuple[float, float, int]:
            csr = ratings.indptr[span[0] : span[1] + 1], ratings.indices, ratings.values
            return cpu.factorize.squared_errors(model, matched.rows[slice(*span)], columns, csr)

        if len(ratings):
            found = parallel_map(sums, row_spans(ratings.indptr, 1 << 17), self._of.threads)
            self.sums[:3] += np.sum(found, axis=0)

    scores = staticmethod(rmse_scores)


class _RankingScorer:
    """Sums recall and NDCG over the users with a wanted item, or a sample of `most`, unless 0."""

    def __init__(self, evaluation: Evaluation, most: int) -> None:
        self._of, matched, liked_from = evaluation, evaluation.held_out, evaluation.liked_from
        self._allowed = well_supported(evaluation.support(), clicks=liked_from is None)
        pairs = matched.ratings
        rows, columns = matched.rows[pairs.user_of_pairs()], matched.columns[pairs.indices]
        is_seen, is_wanted = evaluation.seen.find(rows, columns) >= 0, np.ones(len(pairs), bool)
        if pairs.values is not None:
            is_wanted = pairs.values > 0 if liked_from is None else pairs.values >= liked_from
        counts = is_wanted, is_wanted & ((rows < 0) | (columns < 0)), is_seen
        self.sums = np.array([0.0] * 6 + [np.count_nonzero(each) for each in counts])
        self._wanted = pairs.select(is_wanted if evaluation.include_seen else is_wanted & ~is_seen)
        users, most = (
            np.flatnonzero(np.diff(self._wanted.indptr)),
            -(-most // evaluation.group.size),
        )
        if 0 < most < len(users):
            users = users[np.linspace(0, len(users) - 1, most, dtype=np.int64)]
        self._batches = [users[slice(*span)] for span in spans(len(users), USERS_AT_ONCE)]
        # Each batch's best items so far, and their predictions.
        self._best: dict[int, tuple[Array, Array]] = {}

    def add(self, subset: ItemSubset) -> None:
        of, allowed = self._of, self._allowed
        places = None if subset.items is None else subset.places(of.seen.num_items)
        if allowed is not None and subset.items is not None:
            allowed = allowed[subset.items]
        for number, batch in enumerate(self._batches):
            rows = of.held_out.rows[batch]
            seen = None if of.include_seen else items_of(of.seen, rows)
            if seen is not None and places is not None:
                here = places[seen[1]]
                seen = np.append(0, np.cumsum(here >= 0))[seen[0]], here[here >= 0]
            best = subset.factors.best_items(rows, of.k, seen, allowed, of.threads)
            if subset.items is not None:
                best = np.where(best[0] < 0, -1, subset.items[best[0]]), best[1]
            if number in self._best:
                found, scores = map(np.hstack, zip(self._best.pop(number), best, strict=True))
                top = np.lexsort((found, -scores))[:, : of.k]
                best = np.take_along_axis(found, top, 1), np.take_along_axis(scores, top, 1)
            if subset.is_last:
                self._count(batch, best[0])
            else:
                self._best[number] = best

    def add_own_items(self) -> None:
        """Gives each user what they have had, the most first, and then the most popular of it."""
        of = self._of
        for batch in self._batches:
            indptr, places = places_of(of.seen.indptr, of.held_out.rows[batch])
            users, items = (
                np.repeat(np.arange(len(batch)), np.diff(indptr)),
                of.seen.indices[places],
            )
            counts = np.ones(len(items)) if of.seen.values is None else of.seen.values[places]
            order = np.lexsort((-of.support()[items], -counts, users))
            ranks = np.arange(len(order)) - indptr[users]
            ranked, top = np.full((len(batch), min(of.k, of.seen.num_items)), -1), ranks < of.k
            ranked[users[top], ranks[top]] = items[order[top]]
            self._count(batch, ranked)

    def _count(self, batch: Array, ranked: Array) -> None:
        indptr, items = items_of(self._wanted, batch)
        columns = self._of.held_out.columns[items]
        warm = np.repeat(self._of.held_out.rows[batch] >= 0, np.diff(indptr)) & (columns >= 0)
        # A cold item is a miss, under a number that no answer has.
        every = indptr, np.where(columns < 0, np.int64(self._of.seen.num_items) + items, columns)
        only_warm = np.append(0, np.cumsum(warm))[indptr], columns[warm]
        for at, wanted in ((0, every), (3, only_warm)):
            if users := np.count_nonzero(np.diff(wanted[0])):
                means = recall_at_k(ranked, *wanted), ndcg_at_k(ranked, *wanted), 1
                self.sums[at : at + 3] += np.multiply(means, users)

    @staticmethod
    def scores(*sums: float) -> Scores:
        recall, ndcg, users, warm_recall, warm_ndcg, warm_users, pairs, cold, seen = sums
        return {
            "recall": recall / (users or math.nan),
            "ndcg": ndcg / (users or math.nan),
            "recall_warm": warm_recall / (warm_users or math.nan),
            "ndcg_warm": warm_ndcg / (warm_users or math.nan),
            "pairs": int(pairs),
            "cold_pairs": int(cold),
            "seen_pairs": int(seen),
        }


class TrainingScorer:
    """A dataset's scores for the history and the final model, named like `test_rmse`.

    `mean` is that of the ratings, and None for events.
    """

    def __init__(self, data: Dataset, mean: float | None, k: int, threads: int | None) -> None:
        def evaluation(held_out: MatchedRatings, seen: Ratings) -> Evaluation:
            return Evaluation(held_out, seen, data.group, k, threads, mean)

        self._clicks = mean is None
        self._train = evaluation(matched_to_itself(data.ratings), data.ratings)
        self._held_out: dict[str, Evaluation] = {}
        # The score that early stopping reads.
        self.watched: str | None = None
        if data.validation is not None:
            # `data.seen` has the validation pairs too, and would keep them out of their ranking.
            matched = matched_to_itself(data.validation)
            self._held_out["validation"] = evaluation(matched, data.ratings)
            self.watched = "validation_ndcg" if self._clicks else "validation_rmse"
        if data.test is not None:
            self._held_out["test"] = evaluation(data.test, data.seen)

    def epoch_scores(self, subsets: Subsets) -> Scores:
        scores: Scores = {}
        for name, each in self._held_out.items():
            model = subsets()
            found = each.ranking(model, _USERS_PER_EPOCH) if self._clicks else each.rmse(model)
            scores |= {f"{name}_{x}": found[x] for x in ("rmse", "recall", "ndcg") if x in found}
        return scores

    def final_scores(self, subsets: Subsets, biases: Callable[[], Factors] | None = None) -> Scores:
        scores = {} if self._clicks else {"train_rmse": self._train.rmse(subsets())["rmse"]}
        for name, each in self._held_out.items():
            most = 0 if self._clicks else _USERS_AFTER_RATINGS
            baseline = None if self._clicks or biases is None else biases()
            found = each.with_baselines(subsets(), baseline, most)
            scores |= {f"{name}_{score}": value for score, value in found.items()}
        return scores


def matched_to_itself(ratings: Ratings) -> MatchedRatings:
    return MatchedRatings.of(ratings, ratings.user_map, ratings.item_map)
