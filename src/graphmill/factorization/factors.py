"""A recommender's factors and biases, by index: predictions, and each user's top k items."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from graphmill.base.arrays import Array, read_only
from graphmill.base.threads import parallel_map, spans
from graphmill.factorization.ratings import Ratings
from graphmill.ids.id_map import IdMap
from graphmill.scoring.top_k import top_k
from graphmill.store import verify_mapped

_PAIRS_PER_TASK = 1 << 11
USERS_AT_ONCE = 1 << 14
# Users' factors are trained in standard units, and lie near 1.
_IMPLAUSIBLE = 1e6


@dataclass(frozen=True, eq=False)
class MatchedRatings:
    """Ratings, with each of their users and items found in a model; -1 where it is cold."""

    ratings: Ratings
    rows: Array
    columns: Array

    @classmethod
    def of(cls, ratings: Ratings, users: IdMap, items: IdMap) -> Self:
        def found(ours: IdMap, theirs: IdMap) -> Array:
            return np.arange(len(ours)) if ours is theirs else theirs.find(ours.to_arrow())

        return cls(ratings, found(ratings.user_map, users), found(ratings.item_map, items))


@dataclass(frozen=True, eq=False)
class Factors:
    """A prediction is offset + both biases + the product of the factors. Where a user or item is
    cold, it is mean + whichever bias is known. Index -1 stands for a cold one."""

    # Contiguous float32. Beyond `dim`, rows may be padded with zeros.
    users: Array
    items: Array
    user_biases: Array
    item_biases: Array
    dim: int
    mean: float
    offset: float

    def __post_init__(self) -> None:
        for name in ("users", "items", "user_biases", "item_biases"):
            object.__setattr__(self, name, read_only(getattr(self, name)))

    def verify(self) -> None:
        verify_mapped(self.users, self.items, self.user_biases, self.item_biases)

    def verify_items(self) -> None:
        """Checks the items' files, once: cheap for a caller that reads every item anyway."""
        verify_mapped(self.items, self.item_biases)

    def predict(self, rows: Array, columns: Array, threads: int | None) -> Array:
        out = np.empty(len(rows), np.float32)

        def fill(span: tuple[int, int]) -> None:
            row, column = rows[slice(*span)], columns[slice(*span)]
            users, items = self.users[row, : self.dim], self.items[column, : self.dim]
            products = np.einsum("ij,ij->i", users, items)
            out[slice(*span)] = (
                np.where((row < 0) | (column < 0), self.mean, products + np.float64(self.offset))
                + np.where(row < 0, 0, self.user_biases[row])
                + np.where(column < 0, 0, self.item_biases[column])
            )

        parallel_map(fill, spans(len(rows), _PAIRS_PER_TASK), threads)
        if not np.isfinite(out).all():
            self.verify()
        return out

    def best_items(
        self,
        rows: Array,
        k: int,
        seen: Ratings | None,
        threads: int | None,
        places: Array | None = None,
    ) -> tuple[Array, Array]:
        """Each user's best items and their predictions, ending in -1 where items run out.

        If we hold only some of `seen`'s items, `places` gives each one's row, or is negative.
        """
        self.verify_items()
        cold, excluded = rows < 0, None if seen is None else items_of(seen, rows)
        vectors = np.where(cold[:, None], 0, self.users[rows, : self.dim])
        base = np.where(cold, self.mean, self.user_biases[rows] + np.float64(self.offset))
        # One user should not cost a pass over all of them, unless its row looks damaged.
        sizes = np.abs(vectors).max(axis=1) + cold
        if not np.all((sizes > 0) & (sizes < _IMPLAUSIBLE) & (np.abs(base) < np.inf)):
            self.verify()
        if excluded is not None and places is not None:
            here = places[excluded[1]]
            excluded = np.append(0, np.cumsum(here >= 0))[excluded[0]], here[here >= 0]
        found, scores = top_k(
            vectors,
            self.items[:, : self.dim],
            k,
            bias=self.item_biases,
            excluded=excluded,
            threads=threads,
        )
        return found, (scores + base[:, None]).astype(np.float32)


def items_of(ratings: Ratings, rows: Array) -> tuple[Array, Array]:
    """The items of some users, as CSR. Row -1 has none."""
    starts = ratings.indptr[rows]
    lengths = np.where(rows < 0, 0, ratings.indptr[rows + 1] - starts)
    indptr = np.append(0, np.cumsum(lengths))
    places = np.repeat(starts - indptr[:-1], lengths) + np.arange(indptr[-1])
    return indptr, ratings.indices[places]
