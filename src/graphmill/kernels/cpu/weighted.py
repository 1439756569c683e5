"""Draws arcs in proportion to their weights, by searching running sums of whole numbers.

Each row's weights are scaled by a power of two to fill 62 bits, so sums are exact and any device
draws the same arc. Without replacement, a draw is made from what is left and then stepped over the
arcs already taken: exact successive sampling, with no rejections however skewed the weights.
"""

import math
from typing import Any

import numpy as np

from graphmill.base.arrays import Array
from graphmill.kernels.cpu.compiler import inline, kernel
from graphmill.kernels.cpu.neighbors import hidden_between, look_up_pages
from graphmill.kernels.cpu.primitives import prefetch, unsigned
from graphmill.kernels.cpu.random import below, draw
from graphmill.kernels.cpu.row_ranges import first_above

_AHEAD = 6


@kernel
def running_sums(indptr: Array, weight: Array, first: int, last: int, sums: Array) -> None:
    """For rows first..last-1: sums[arc] covers its row up to and including that arc."""
    for row in range(first, last):
        start, stop, largest = indptr[row], indptr[row + 1], 0.0
        for arc in range(start, stop):
            largest = max(largest, weight[unsigned(arc)])
        scale = math.ldexp(1.0, 62 - math.frexp(largest)[1] - math.frexp(float(stop - start))[1])
        total = 0
        for arc in range(start, stop):
            value = weight[unsigned(arc)]
            total += max(np.int64(value * scale), np.int64(value > 0))  # tiny is not zero  # type: ignore[assignment]
            sums[unsigned(arc)] = total


@inline
def _sum_before(sums: Array, arc: Any, row_start: Any) -> Any:
    return sums[unsigned(arc - 1)] if arc > row_start else 0


@inline
def _search(sums: Array, start: Any, stop: Any, guess: Any, point: Any) -> Any:
    """The arc whose share holds `point`, found by galloping away from a guess."""
    low, high, step = guess, guess, 4
    if sums[unsigned(guess)] > point:
        while low > start and sums[unsigned(low)] > point:
            high, low, step = low, max(start, low - step), step * 4
    else:
        while high < stop - 1 and sums[unsigned(high)] <= point:
            low, high, step = high, min(stop - 1, high + step), step * 4
    return first_above(sums, low, high, point)


@kernel
def choose(
    sums: Array,
    row_start: Array,
    start: Array,
    stop: Array,
    fanout: Array,
    streams: Array,
    owner: Array,
    replace: bool,
    hidden: Array,
    gaps: Array,
    arcs: Array,
    targets: Array,
) -> int:
    """Like `neighbors.choose`. `gaps` is scratch for the shares that draws step over, in order:
    a row (begin, size) for each hidden or taken arc of one range."""
    written = 0
    for i in range(len(start)):
        look_up_pages(sums, start[_AHEAD:], stop[_AHEAD:], i)
        # Were the weights equal, a draw's own bits would give its arc: that is where it will look.
        ahead = min(i + _AHEAD, len(start) - 1)
        length = stop[ahead] - start[ahead]
        prefetch(sums, stop[ahead] - 1)
        for j in range(min(fanout[ahead], length, 16)):
            prefetch(sums, start[ahead] + below(draw(streams[ahead], j), length))

        begin, end, before = start[i], stop[i], written
        if begin == end:
            continue
        first, last = hidden_between(hidden, begin, end)
        if fanout[i] < 0 or (not replace and fanout[i] >= end - begin - (last - first)):
            for arc in range(begin, end):
                if first < last and hidden[first] == arc:
                    first += 1
                elif sums[arc] > _sum_before(sums, arc, row_start[i]):
                    arcs[written] = arc
                    written += 1
        else:
            base = _sum_before(sums, begin, row_start[i])
            left, skipped = sums[end - 1] - base, last - first
            for g in range(skipped):
                gaps[g, 0] = _sum_before(sums, hidden[first + g], row_start[i])
                gaps[g, 1] = sums[hidden[first + g]] - gaps[g, 0]
                left -= gaps[g, 1]
            for j in range(fanout[i]):
                if left == 0:
                    break
                bits, g = draw(streams[i], j), 0
                point = base + below(bits, left)
                while g < skipped and gaps[g, 0] <= point:
                    point += gaps[g, 1]
                    g += 1
                arc = _search(sums, begin, end, begin + below(bits, end - begin), point)
                arcs[written] = arc
                written += 1
                if not replace:
                    for later in range(skipped, g, -1):
                        gaps[later, 0], gaps[later, 1] = gaps[later - 1, 0], gaps[later - 1, 1]
                    gaps[g, 0] = _sum_before(sums, arc, row_start[i])
                    gaps[g, 1] = sums[arc] - gaps[g, 0]
                    left -= gaps[g, 1]
                    skipped += 1
        for j in range(before, written):
            targets[j] = owner[i]
    return written
