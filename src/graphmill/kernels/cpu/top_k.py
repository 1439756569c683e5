"""Keeps each query's k best candidates by dot product, without ever storing all the scores.

Sixteen queries lie side by side in a vector's lanes and meet six candidates at a time, as in a
matrix product's inner kernel (Goto and van de Geijn, 2008). Only a score above the query's k-th
best leaves the registers. A score depends on its own pair alone, not on how the work was cut.
"""

from typing import Any

import numpy as np

from graphmill.base.arrays import Array
from graphmill.kernels.cpu.compiler import inline, kernel
from graphmill.kernels.cpu.primitives import LANES, load, maximum, splat, store, total, unsigned
from graphmill.kernels.cpu.row_ranges import first_above

AT_ONCE = 6
# Candidates that stay in the cache while every panel of queries passes over them.
_TILE = 32 * AT_ONCE


@inline
def _holds(ordered: Array, start: int, stop: int, wanted: int) -> bool:
    at = first_above(ordered, start, stop, wanted - 1)
    return at < stop and ordered[at] == wanted


@inline
def _is_worse(score: Any, index: Any, other_score: Any, other_index: Any) -> Any:
    return (score < other_score) | ((score == other_score) & (index > other_index))


@inline
def _replace_worst(scores: Array, found: Array, query: int, score: Any, index: int) -> None:
    """A query's row is a heap with its worst entry first."""
    k, at = scores.shape[1], 0
    while 2 * at + 1 < k:
        child = 2 * at + 1
        if child + 1 < k:
            left, right = (query, child), (query, child + 1)
            child += _is_worse(scores[right], found[right], scores[left], found[left])
        if not _is_worse(scores[query, child], found[query, child], score, index):
            break
        scores[query, at], found[query, at] = scores[query, child], found[query, child]
        at = child
    scores[query, at], found[query, at] = score, index


@inline
def _adjusted(dots: Any, scale: Array, bias: Array, candidate: int) -> Any:
    one, zero = np.float32(1), np.float32(0)
    return dots * (scale[unsigned(candidate)] if len(scale) else one) + (
        bias[unsigned(candidate)] if len(bias) else zero
    )


@kernel
def search(
    panels: Array,
    rows: Array,
    stride: int,
    start: int,
    stop: int,
    scale: Array,
    bias: Array,
    excluded_indptr: Array,
    excluded: Array,
    scores: Array,
    found: Array,
    scratch: Array,
) -> None:
    """Offers candidates start..stop-1 to the heaps `scores` and `found`, one row per query.

    `panels` is (queries / 16, dim, 16); candidate c starts at `rows[c * stride]`. `scale`, `bias`
    and `excluded` may be empty. `scratch` is (7, 16): six rows of scores, then the bars to beat.
    """
    dim, last = panels.shape[1], stop - 1
    for tile in range(start, stop, _TILE):
        for panel in range(len(panels)):
            lanes = min(LANES, len(scores) - panel * LANES)
            for lane in range(LANES):
                bar = scores[panel * LANES + lane, 0] if lane < lanes else np.float32(np.inf)
                scratch[AT_ONCE, lane] = bar
            for c0 in range(tile, min(tile + _TILE, stop), AT_ONCE):
                c1, c2, c3 = min(c0 + 1, last), min(c0 + 2, last), min(c0 + 3, last)
                c4, c5 = min(c0 + 4, last), min(c0 + 5, last)
                s0 = s1 = s2 = s3 = s4 = s5 = splat(0)
                for column in range(dim):
                    queries = load(panels, (panel * dim + column) * LANES)
                    s0 += queries * rows[unsigned(c0 * stride + column)]
                    s1 += queries * rows[unsigned(c1 * stride + column)]
                    s2 += queries * rows[unsigned(c2 * stride + column)]
                    s3 += queries * rows[unsigned(c3 * stride + column)]
                    s4 += queries * rows[unsigned(c4 * stride + column)]
                    s5 += queries * rows[unsigned(c5 * stride + column)]
                sums, best = (s0, s1, s2, s3, s4, s5), splat(-np.inf)
                count = min(AT_ONCE, stop - c0)
                for i in range(count):
                    score = _adjusted(sums[i], scale, bias, c0 + i)
                    store(scratch, i * LANES, score)
                    best = maximum(best, score)
                if total(maximum(best - load(scratch, AT_ONCE * LANES), 0)) <= 0:
                    continue
                for lane in range(lanes):
                    query = panel * LANES + lane
                    for i in range(count):
                        if scratch[i, lane] > scratch[AT_ONCE, lane] and not _holds(
                            excluded, excluded_indptr[query], excluded_indptr[query + 1], c0 + i
                        ):
                            _replace_worst(scores, found, query, scratch[i, lane], c0 + i)
                            scratch[AT_ONCE, lane] = scores[query, 0]


@kernel
def offer(tile: Array, candidates: Array, scores: Array, found: Array) -> None:
    """Offers scores that were made elsewhere to the same heaps. The candidates ascend."""
    for query in range(len(tile)):
        for i in range(len(candidates)):
            if tile[query, i] > scores[query, 0]:
                _replace_worst(scores, found, query, tile[query, i], candidates[i])
