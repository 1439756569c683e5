"""Draws arcs from ranges, uniformly, by Floyd's algorithm (Bentley and Floyd, 1987).

Choosing k of d costs k draws whatever d is, so a hub is as cheap as a leaf. A draw depends only on
its range's stream and its number, which makes a batch the same on any thread or device.
`hidden` is a sorted list of arcs to treat as absent.
"""

from typing import Any

import numpy as np

from graphmill.base.arrays import Array
from graphmill.kernels.cpu.compiler import inline, kernel
from graphmill.kernels.cpu.primitives import prefetch, select, unsigned
from graphmill.kernels.cpu.random import below, draw
from graphmill.kernels.cpu.row_ranges import first_above

_ONE = np.uint64(1)
_AHEAD = 64


@inline
def hidden_between(hidden: Array, start: Any, stop: Any) -> tuple[Any, Any]:
    first = last = first_above(hidden, 0, len(hidden), start - 1)
    while last < len(hidden) and hidden[unsigned(last)] < stop:  # most ranges have none
        last += 1
    return first, last


@inline
def _step_over(hidden: Array, first: Any, last: Any, arcs: Array, start: Any, stop: Any) -> None:
    """Moves arcs[start:stop], which were drawn as if hidden[first:last] were absent, past those."""
    passed = first
    for j in range(start, stop):
        if passed > first and arcs[j] + passed - first <= hidden[passed - 1]:
            passed = first  # only for arcs out of order; sorted ones take one pass
        while passed < last and hidden[passed] <= arcs[j] + passed - first:
            passed += 1
        arcs[j] += passed - first


@kernel
def most_arcs(start: Array, stop: Array, fanout: Array, replace: bool) -> int:
    """How many arcs these ranges give, if none is hidden or weightless."""
    total = 0
    for i in range(len(start)):
        degree = stop[i] - start[i]
        if fanout[i] < 0 or degree == 0:
            total += degree
        else:
            total += fanout[i] if replace else min(fanout[i], degree)
    return total


@inline
def _prefetch(indices: Array | None, arc: Any) -> None:
    if indices is not None:
        prefetch(indices, arc)


@inline
def look_up_pages(values: Array | None, start: Array, stop: Array, i: int) -> None:
    """For a loop that is at range i: touches the coming ranges, in a burst.

    A prefetch holds its place in the processor until its page is looked up, which on a large graph
    takes longer than the read. Lookups overlap only if nothing lies between them.
    """
    if i % _AHEAD == 0:
        for j in range(i, min(i + _AHEAD, len(start))):
            _prefetch(values, (start[unsigned(j)] + stop[unsigned(j)]) >> 1)


@inline
def _read(indices: Array | None, arcs: Array, start: int, stop: int, found: Array) -> None:
    if indices is not None:
        for j in range(start, stop):
            found[unsigned(j)] = indices[unsigned(arcs[unsigned(j)])]


@kernel
def choose(
    start: Array,
    stop: Array,
    fanout: Array,
    streams: Array,
    owner: Array,
    replace: bool,
    hidden: Array,
    indices: Array | None,
    arcs: Array,
    found: Array,
    targets: Array,
) -> int:
    """Writes each chosen arc, its neighbour and its range's owner, and returns how many.

    `found` may be `arcs` itself. An arc is prefetched when chosen and read some ranges later, so
    hashing hides the wait for memory. Without `indices`, `found` is left alone.
    """
    written = gathered = 0
    for i in range(len(start)):
        look_up_pages(indices, start, stop, i)
        first, last = hidden_between(hidden, start[i], stop[i])
        begin, count, stream, target = start[i], fanout[i], streams[i], owner[i]
        degree = stop[i] - begin - (last - first)
        if not replace and 0 <= count < degree:
            maybe_taken = np.uint64(0)  # by position modulo 64, which spares most picks a search
            for j in range(count):
                top = begin + degree - count + j
                arc = begin + below(draw(stream, j), top - begin + 1)
                if maybe_taken >> unsigned(arc & 63) & _ONE:
                    for earlier in range(written, written + j):
                        arc = select(arcs[unsigned(earlier)] == arc, top, arc)
                maybe_taken |= _ONE << unsigned(arc & 63)
                _prefetch(indices, arc)
                arcs[unsigned(written + j)], targets[unsigned(written + j)] = arc, target
        else:
            at_random = replace and count > 0 and degree > 0
            count = count if at_random else degree if count < 0 else min(count, degree)
            for j in range(count):
                pick = below(draw(stream, j), degree) if at_random else j
                _prefetch(indices, begin + pick)
                arcs[unsigned(written + j)], targets[unsigned(written + j)] = begin + pick, target
        if first < last:
            _step_over(hidden, first, last, arcs, written, written + count)
        written += count
        if written - gathered >= 3 * _AHEAD:
            _read(indices, arcs, gathered, written - _AHEAD, found)
            gathered = written - _AHEAD
    _read(indices, arcs, gathered, written, found)
    return written


@kernel
def gather(values: Array, arcs: Array, out: Array) -> None:
    """out = values[arcs]; `out` may be `arcs` itself."""
    for i in range(len(arcs)):
        prefetch(values, arcs[unsigned(min(i + _AHEAD, len(arcs) - 1))])
        out[i] = values[unsigned(arcs[i])]
