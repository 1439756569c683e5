"""A recommender's factors and biases, by index: predictions, and each user's top k items."""

import functools
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from graphmill.base.arrays import Array, read_only
from graphmill.base.threads import parallel_map, spans
from graphmill.distributed.group import Group
from graphmill.factorization.ratings import Ratings, places_of
from graphmill.ids.id_map import IdMap
from graphmill.scoring.shortlist import Shortlist
from graphmill.scoring.top_k import top_k, top_k_of_one
from graphmill.store import verify_mapped

_PAIRS_PER_TASK = 1 << 11
USERS_AT_ONCE = 1 << 14
# Fewer users would not repay the making of a shortlist.
_USERS_FOR_SHORTLIST = 1000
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
    # What ALS's trend has multiplied each item's vector by, since training.
    item_boosts: Array | None = None

    def __post_init__(self) -> None:
        for name in ("users", "items", "user_biases", "item_biases"):
            object.__setattr__(self, name, read_only(getattr(self, name)))

    def verify(self) -> None:
        verify_mapped(self.users, self.user_biases)
        self.verify_items()

    def verify_items(self) -> None:
        """Checks the items' files, once: cheap for a caller that reads every item anyway."""
        verify_mapped(self.items, self.item_biases, self.item_boosts)

    def unboosted_items(self, columns: Array) -> Array:
        vectors = self.items.take(columns, axis=0)[:, : self.dim]
        return vectors if self.item_boosts is None else vectors / self.item_boosts[columns, None]

    def with_all_items(self, group: Group) -> "Factors":
        """Where each rank has a share of the items, in order. Collective."""
        names = "items", "item_biases", "item_boosts"
        shares = {name: x for name in names if (x := getattr(self, name)) is not None}
        return replace(self, **{name: group.all_gather(x)[0] for name, x in shares.items()})

    def with_users(self, users: Array, biases: Array) -> "Factors":
        """For other users, with no new pass over the items."""
        changed = replace(self, users=users, user_biases=biases)
        vars(changed)["_shortlist"] = self._shortlist
        return changed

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
        excluded: tuple[Array, Array] | None,
        allowed: Array | None,
        threads: int | None,
    ) -> tuple[Array, Array]:
        """Each user's best items and their predictions, ending in -1 where items run out.

        `excluded` is CSR, with a row for each of `rows`. `allowed` marks items; None is all.
        """
        self.verify_items()
        cold = rows < 0
        vectors = np.where(cold[:, None], 0, self.users[rows, : self.dim])
        base = np.where(cold, self.mean, self.user_biases[rows] + np.float64(self.offset))
        sizes = np.abs(vectors).max(axis=1) + cold
        if not np.all((sizes > 0) & (sizes < _IMPLAUSIBLE) & (np.abs(base) < np.inf)):
            self.verify()
        items, bias = self.items[:, : self.dim], self.biases_of(allowed)
        if len(rows) >= _USERS_FOR_SHORTLIST and self._shortlist is not None:
            found, scores = self._shortlist.top_k(vectors, k, bias, excluded, threads)
        else:
            found, scores = top_k(vectors, items, k, bias=bias, excluded=excluded, threads=threads)
        return found, (scores + base[:, None]).astype(np.float32)

    def best_for_one(
        self, vector: Array, k: int, excluded: Array, biases: Array, threads: int | None
    ) -> tuple[Array, Array]:
        """The best items for any vector, and their scores. `biases` are from `biases_of`."""
        if self._shortlist is not None:
            return self._shortlist.top_k_of_one(vector, k, biases, excluded, threads)
        return top_k_of_one(vector, self.items[:, : self.dim], k, None, biases, excluded, threads)

    @functools.cached_property
    def _shortlist(self) -> Shortlist | None:
        return Shortlist.of(self.items[:, : self.dim], self.item_biases, self.users[:, : self.dim])

    def biases_of(self, allowed: Array | None) -> Array:
        """The items' biases, which keep all but the `allowed` out of a ranking."""
        return self.item_biases if allowed is None else np.where(allowed, self.item_biases, -np.inf)

    def of_user(self, row: int) -> tuple[Array, float]:
        """The vector and the bias. One user should not cost a pass over all of them, so they are
        verified only if this one looks damaged."""
        vector, bias = self.users[row, : self.dim], float(self.user_biases[row])
        if not (0 < np.abs(vector).max() < _IMPLAUSIBLE and abs(bias) < np.inf):
            self.verify()
        return vector, bias


def items_of(ratings: Ratings, rows: Array) -> tuple[Array, Array]:
    """The items of some users, as CSR. Row -1 has none."""
    indptr, places = places_of(ratings.indptr, rows)
    return indptr, ratings.indices[places]
