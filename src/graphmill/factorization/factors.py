"""A model's numbers, without its ids: how they predict, rank and score."""

import math
from dataclasses import dataclass
from typing import Self

import numpy as np

from graphmill.base.arrays import Array, read_only
from graphmill.base.threads import parallel_map, spans
from graphmill.evaluation.metrics import ndcg_at_k, recall_at_k
from graphmill.evaluation.nearest import top_k
from graphmill.factorization.ratings import Ratings
from graphmill.graph.adjacency import row_spans
from graphmill.io.ids import IdMap
from graphmill.kernels import cpu

_PAIRS_PER_TASK = 1 << 11
USERS_AT_ONCE = 1 << 14


@dataclass(frozen=True, eq=False)
class Matched:
    """Ratings, with each of their users and items found in a model; -1 where it is cold."""

    ratings: Ratings
    rows: Array
    columns: Array

    @classmethod
    def of(cls, ratings: Ratings, users: IdMap, items: IdMap) -> Self:
        def found(ours: IdMap, theirs: IdMap) -> Array:
            return np.arange(len(ours)) if ours is theirs else theirs.find(ours.to_arrow())

        return cls(ratings, found(ratings._users, users), found(ratings._items, items))


@dataclass(frozen=True, eq=False)
class Factors:
    """A prediction is offset + both biases + the product of the factors. Where a user or item is
    cold, it is mean + whichever bias is known. Index -1 stands for a cold one."""

    # Contiguous float32. Beyond `rank`, rows may be padded with zeros.
    users: Array
    items: Array
    user_biases: Array
    item_biases: Array
    rank: int
    mean: float
    offset: float

    def __post_init__(self) -> None:
        for name in ("users", "items", "user_biases", "item_biases"):
            object.__setattr__(self, name, read_only(getattr(self, name)))

    def predict(self, rows: Array, columns: Array, threads: int | None) -> Array:
        out = np.empty(len(rows), np.float32)

        def fill(span: tuple[int, int]) -> None:
            row, column = rows[slice(*span)], columns[slice(*span)]
            products = np.einsum("ij,ij->i", self.users[row, : self.rank], self._item_rows(column))
            out[slice(*span)] = (
                np.where((row < 0) | (column < 0), self.mean, products + np.float64(self.offset))
                + np.where(row < 0, 0, self.user_biases[row])
                + np.where(column < 0, 0, self.item_biases[column])
            )

        parallel_map(fill, spans(len(rows), _PAIRS_PER_TASK), threads)
        return out

    def _item_rows(self, columns: Array | slice = slice(None)) -> Array:
        return self.items[columns, : self.rank]

    def best_items(
        self, rows: Array, k: int, seen: Ratings | None, threads: int | None
    ) -> tuple[Array, Array]:
        """Each user's best items and their predictions, ending in -1 where items run out."""
        cold = rows < 0
        found, scores = top_k(
            np.where(cold[:, None], 0, self.users[rows, : self.rank]),
            self._item_rows(),
            k,
            bias=self.item_biases,
            excluded=None if seen is None else rows_of(seen, rows),
            threads=threads,
        )
        base = np.where(cold, self.mean, self.user_biases[rows] + np.float64(self.offset))
        return found, (scores + base[:, None]).astype(np.float32)

    def rating_scores(self, matched: Matched, threads: int | None) -> dict[str, float]:
        ratings = matched.ratings
        rank = self.rank if self.users.shape[1] != self.items.shape[1] else self.users.shape[1]
        model = self.users, self.items, self.user_biases, self.item_biases

        def sums(span: tuple[int, int]) -> tuple[float, float, int]:
            rows = ratings._indptr[span[0] : span[1] + 1], ratings._columns, ratings._values
            return cpu.factorize.squared_errors(
                (*model, rank, self.mean, self.offset),
                matched.rows[slice(*span)],
                matched.columns,
                rows,
            )

        found = parallel_map(sums, row_spans(ratings._indptr, 1 << 17), threads)
        warm, cold, cold_pairs = np.sum(found, axis=0)
        return rmse_scores(warm, cold, len(ratings), int(cold_pairs))

    def ranking_scores(
        self, matched: Matched, seen: Ratings, k: int, threads: int | None, most: int | None = None
    ) -> dict[str, float]:
        """Recall and NDCG over the users with a click; with `most`, over so many, evenly spread."""
        clicks = matched.ratings._positive()
        users = np.flatnonzero(np.diff(clicks._indptr))
        if most is not None and len(users) > most:
            users = users[np.linspace(0, len(users) - 1, most, dtype=np.int64)]
        # A cold item is a miss, under a number that no answer has.
        unknown = len(self.items) + np.arange(len(matched.columns))
        columns = np.where(matched.columns < 0, unknown, matched.columns)
        recall = ndcg = pairs = cold = 0.0
        for span in spans(len(users), USERS_AT_ONCE):
            batch = users[slice(*span)]
            ranked, _ = self.best_items(matched.rows[batch], k, seen, threads)
            indptr, items = rows_of(clicks, batch)
            recall += recall_at_k(ranked, indptr, columns[items]) * len(batch)
            ndcg += ndcg_at_k(ranked, indptr, columns[items]) * len(batch)
            cold_user = np.repeat(matched.rows[batch] < 0, np.diff(indptr))
            pairs, cold = (
                pairs + len(items),
                cold + np.sum(cold_user | (matched.columns[items] < 0)),
            )
        count = len(users) or math.nan
        return {
            "recall": recall / count,
            "ndcg": ndcg / count,
            "pairs": int(pairs),
            "cold_pairs": int(cold),
        }


def rmse_scores(warm: float, cold: float, pairs: int, cold_pairs: int) -> dict[str, float]:
    """From the sums of squared errors over warm and over cold pairs."""
    return {
        "rmse": math.sqrt((warm + cold) / (pairs or math.nan)),
        "rmse_warm": math.sqrt(warm / (pairs - cold_pairs or math.nan)),
        "pairs": pairs,
        "cold_pairs": cold_pairs,
    }


def rows_of(ratings: Ratings, rows: Array) -> tuple[Array, Array]:
    """The items of some users, as compressed rows. Row -1 has none."""
    starts = ratings._indptr[rows]
    lengths = np.where(rows < 0, 0, ratings._indptr[rows + 1] - starts)
    indptr = np.append(0, np.cumsum(lengths))
    return indptr, ratings._columns[
        np.repeat(starts - indptr[:-1], lengths) + np.arange(indptr[-1])
    ]
