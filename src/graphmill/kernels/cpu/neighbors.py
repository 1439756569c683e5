"""Draws arcs from windows: uniformly by Floyd's algorithm (Bentley and Floyd, 1987), or the latest.

Choosing k of d costs k draws whatever d is, so a hub is as cheap as a leaf. A draw depends only on
its window's stream and its number, which makes a batch the same on any thread or device.
`hidden` is a sorted list of arcs to treat as absent.
"""

from typing import Any

import numpy as np

from graphmill.base.arrays import Array
from graphmill.kernels.cpu.compiler import inline, kernel
from graphmill.kernels.cpu.primitives import prefetch, select, unsigned
from graphmill.kernels.cpu.random import below, draw
from graphmill.kernels.cpu.windows import first_above

DISTINCT, REPLACE, LATEST = range(3)
_ONE = np.uint64(1)
_AHEAD = 64


@inline
def hidden_between(hidden: Array, start: Any, stop: Any) -> tuple[Any, Any]:
    first = first_above(hidden, 0, len(hidden), start - 1)
    return first, first_above(hidden, first, len(hidden), stop - 1)


@inline
def _floyd(stream: Any, degree: Any, count: Any, start: Any, marks: Array, out: Array) -> None:
    """`marks` is a bitmap of zeros, at least `degree` long; a short row's fits in a register."""
    if degree <= 64:
        taken = np.uint64(0)
        for j in range(count):
            top = degree - count + j
            pick = below(draw(stream, j), top + 1)
            pick = select(taken >> unsigned(pick) & _ONE != 0, top, pick)
            taken |= _ONE << unsigned(pick)
            out[unsigned(j)] = start + pick
        return
    for j in range(count):
        top = degree - count + j
        pick = below(draw(stream, j), top + 1)
        pick = select(marks[unsigned(pick >> 6)] >> unsigned(pick & 63) & _ONE != 0, top, pick)
        marks[unsigned(pick >> 6)] |= _ONE << unsigned(pick & 63)
        out[unsigned(j)] = start + pick
    for j in range(count):
        marks[unsigned(out[unsigned(j)] - start >> 6)] = 0


@kernel
def most_arcs(start: Array, stop: Array, fanout: Array, replace: bool) -> int:
    """How many arcs these windows give, if none is hidden or weightless."""
    total = 0
    for i in range(len(start)):
        degree = stop[i] - start[i]
        if fanout[i] < 0 or degree == 0:
            total += degree
        else:
            total += fanout[i] if replace else min(fanout[i], degree)
    return total


@kernel
def choose(
    start: Array,
    stop: Array,
    fanout: Array,
    streams: Array,
    owner: Array,
    rule: int,
    hidden: Array,
    marks: Array,
    arcs: Array,
    targets: Array,
) -> int:
    """Writes each window's arcs, each beside its window's owner, and returns how many."""
    written = 0
    for i in range(len(start)):
        first, last = hidden_between(hidden, start[i], stop[i])
        degree, count, out = stop[i] - start[i] - (last - first), fanout[i], arcs[written:]
        if rule == REPLACE and count > 0 and degree > 0:
            for j in range(count):
                out[unsigned(j)] = start[i] + below(draw(streams[i], j), degree)
        elif rule == DISTINCT and 0 <= count < degree:
            _floyd(streams[i], degree, count, start[i], marks, out)
        else:
            count = degree if count < 0 else min(count, degree)
            for j in range(count):
                out[unsigned(j)] = start[i] + degree - count + j
        for skipped in range(first, last):
            for j in range(count):
                out[j] += out[j] >= hidden[skipped]
        for j in range(count):
            targets[unsigned(written + j)] = owner[i]
        written += count
    return written


@kernel
def gather(values: Array, arcs: Array, out: Array) -> None:
    """out = values[arcs]; `out` may be `arcs` itself."""
    for i in range(len(arcs)):
        prefetch(values, arcs[unsigned(min(i + _AHEAD, len(arcs) - 1))])
        out[i] = values[unsigned(arcs[i])]
