"""Exact top-k search that passes over the short candidates, wherever they cannot win.

A dot product is at most the product of two lengths (as in LEMP: Teflioudi et al., 2015). Where
lengths differ as much as popularity does, a query's k-th best among the longest candidates is
usually beyond the reach of all the others. Only the queries for which it is not meet those too.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np

from graphmill.base.arrays import Array, index_type
from graphmill.scoring.top_k import inverse_norms, top_k, top_k_of_one

# Fewer candidates are all searched in less time than it takes to choose among them.
_FEWEST_CANDIDATES = 4096
# The list is as long as so many sample queries need, for this many answers each.
_SAMPLE, _ANSWERS = 16, 100
# Covers the rounding of a float32 product.
_SLACK = 1.001


@dataclass(frozen=True, eq=False)
class Shortlist:
    """Its methods give what the functions of their names do for `candidates`. A `bias` is the one
    that it was made with, or lower."""

    candidates: Array
    # The longest candidates: their indices, ascending, and a copy of them.
    indices: Array
    vectors: Array
    # Each candidate's place among those, or -1.
    places: Array
    # The greatest length and bias of the others.
    length: float
    bias: float

    @classmethod
    def of(cls, candidates: Array, bias: Array, queries: Array) -> Self | None:
        """For queries like these. None if it would hold over half of the candidates."""
        if len(candidates) < _FEWEST_CANDIDATES or not len(queries):
            return None
        inverse = inverse_norms(candidates)
        lengths, needs = np.divide(1, inverse, np.zeros_like(inverse), where=inverse > 0), []
        for query in queries[np.linspace(0, len(queries) - 1, _SAMPLE, dtype=np.int64)]:
            scores = top_k_of_one(query, candidates, _ANSWERS, None, bias, np.arange(0), None)[1]
            reach = np.linalg.norm(query) * lengths + bias.max()
            needs.append(int(np.count_nonzero(reach >= scores.min(initial=np.inf))))
        count = max(sorted(needs)[-3], _ANSWERS)
        if 2 * count > len(candidates):
            return None
        order = np.argpartition(-lengths, count)
        indices, others = np.sort(order[:count]), order[count:]
        places = np.full(len(candidates), -1, index_type(len(candidates)))
        places[indices] = np.arange(count)
        bounds = float(lengths[others].max()) * _SLACK, float(bias[others].max())
        return cls(candidates, indices, candidates[indices], places, *bounds)

    def top_k(
        self,
        queries: Array,
        k: int,
        bias: Array,
        excluded: tuple[Array, Array] | None,
        threads: int | None,
    ) -> tuple[Array, Array]:
        if k > len(self.indices):
            return top_k(queries, self.candidates, k, bias=bias, excluded=excluded, threads=threads)
        indptr, unwanted = excluded or (np.zeros(len(queries) + 1, np.int64), np.arange(0))
        listed = np.flatnonzero((places := self.places[unwanted]) >= 0)
        own = np.searchsorted(listed, indptr), places[listed]
        found, scores = top_k(
            queries, self.vectors, k, bias=bias[self.indices], excluded=own, threads=threads
        )
        found = self.indices[found]
        is_open = ~(scores[:, -1] > np.linalg.norm(queries, axis=1) * self.length + self.bias)
        counts = np.diff(indptr)
        theirs = np.append(0, np.cumsum(counts[is_open])), unwanted[np.repeat(is_open, counts)]
        found[is_open], scores[is_open] = top_k(
            queries[is_open], self.candidates, k, bias=bias, excluded=theirs, threads=threads
        )
        return found, scores

    def top_k_of_one(
        self, query: Array, k: int, bias: Array, excluded: Array, threads: int | None
    ) -> tuple[Array, Array]:
        places = self.places[excluded]
        found, scores = top_k_of_one(
            query, self.vectors, k, None, bias[self.indices], places[places >= 0], threads
        )
        if len(found) == k and scores[-1] > float(query @ query) ** 0.5 * self.length + self.bias:
            return self.indices[found], scores
        return top_k_of_one(query, self.candidates, k, None, bias, excluded, threads)
