"""Scores held-out data against the items: all at once, or slice by slice as they come round."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from graphmill.base.arrays import Array
from graphmill.base.threads import parallel_map, spans
from graphmill.distributed.group import Group
from graphmill.factorization.factors import USERS_AT_ONCE, Factors, Matched, rows_of
from graphmill.factorization.ratings import Ratings
from graphmill.graph.csr import row_spans
from graphmill.kernels import cpu
from graphmill.scoring.metrics import ndcg_at_k, recall_at_k

# As in kernels/cpu/factorize.py.
_COLD, _ELSEWHERE = -1, -2


@dataclass(frozen=True, eq=False)
class Piece:
    """Factors of some items, in ascending order; None is all. One of the pieces comes last."""

    factors: Factors
    items: Array | None = None
    is_last: bool = True

    def places(self, count: int) -> Array:
        """Where each of the model's items lies in this piece."""
        if self.items is None:
            return np.arange(count)
        places = np.full(count, _ELSEWHERE)
        places[self.items] = np.arange(len(self.items))
        return places


class Errors:
    """Sums the squared errors of ratings, for a model of `items` items."""

    def __init__(self, matched: Matched, items: int, threads: int | None) -> None:
        self._matched, self._items, self._threads = matched, items, threads
        # Over warm pairs and over cold ones; the cold pairs, and all pairs.
        self.sums = np.array([0, 0, 0, len(matched.ratings)], np.float64)

    def add(self, piece: Piece) -> None:
        matched, ratings, f = self._matched, self._matched.ratings, piece.factors
        rank = f.rank if f.users.shape[1] != f.items.shape[1] else f.users.shape[1]
        model = f.users, f.items, f.user_biases, f.item_biases, rank, f.mean, f.offset
        columns = piece.places(self._items)[matched.columns]
        columns[matched.columns < 0] = _COLD if piece.is_last else _ELSEWHERE

        def sums(span: tuple[int, int]) -> tuple[float, float, int]:
            rows = ratings._indptr[span[0] : span[1] + 1], ratings._columns, ratings._values
            return cpu.factorize.squared_errors(model, matched.rows[slice(*span)], columns, rows)

        if len(ratings):
            found = parallel_map(sums, row_spans(ratings._indptr, 1 << 17), self._threads)
            self.sums[:3] += np.sum(found, axis=0)

    @staticmethod
    def scores(warm: float, cold: float, cold_pairs: float, pairs: float) -> dict[str, float]:
        return {
            "rmse": math.sqrt((warm + cold) / (pairs or math.nan)),
            "rmse_warm": math.sqrt(warm / (pairs - cold_pairs or math.nan)),
            "pairs": int(pairs),
            "cold_pairs": int(cold_pairs),
        }


class Rankings:
    """Sums recall and NDCG over the users with a click; with `most`, so many, evenly spread."""

    def __init__(
        self, matched: Matched, seen: Ratings, k: int, threads: int | None, most: int | None = None
    ) -> None:
        self._matched, self._seen, self._k, self._threads = matched, seen, k, threads
        self._clicks = matched.ratings._positive()
        users = np.flatnonzero(np.diff(self._clicks._indptr))
        if most is not None and len(users) > most:
            users = users[np.linspace(0, len(users) - 1, most, dtype=np.int64)]
        self._batches = [users[slice(*span)] for span in spans(len(users), USERS_AT_ONCE)]
        # Each batch's best items so far, and their predictions.
        self._best: dict[int, tuple[Array, Array]] = {}
        self.sums = np.zeros(5)

    def add(self, piece: Piece) -> None:
        places = None if piece.items is None else piece.places(self._seen.num_items)
        for number, batch in enumerate(self._batches):
            rows = self._matched.rows[batch]
            best = piece.factors.best_items(rows, self._k, self._seen, self._threads, places)
            if piece.items is not None:
                best = np.where(best[0] < 0, -1, piece.items[best[0]]), best[1]
            if number in self._best:
                found, scores = map(np.hstack, zip(self._best.pop(number), best, strict=True))
                top = np.lexsort((found, -scores))[:, : self._k]
                best = np.take_along_axis(found, top, 1), np.take_along_axis(scores, top, 1)
            if piece.is_last:
                self._count(batch, best[0])
            else:
                self._best[number] = best

    def _count(self, batch: Array, ranked: Array) -> None:
        indptr, items = rows_of(self._clicks, batch)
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


def scored(
    scorers: list[Errors | Rankings], pieces: Iterable[Piece], group: Group | None = None
) -> list[dict[str, float]]:
    """Each scorer's scores, over the users of all ranks. The scorers are of one kind."""
    for piece in pieces:
        for scorer in scorers:
            scorer.add(piece)
    totals = Group.of(group).all_reduce([scorer.sums for scorer in scorers]).tolist()
    return [scorer.scores(*sums) for scorer, sums in zip(scorers, totals, strict=True)]
