"""Draws arcs from ranges, uniformly, by Floyd's algorithm (Bentley and Floyd, 1987).

Choosing k of d costs k draws whatever d is, so a hub is as cheap as a leaf. A draw depends only on
its range's stream and its number, which makes a batch the same on any thread or device.
`hidden` is a sorted list of arcs to treat as absent.
"""

from typing import Any

from graphmill.base.arrays import Array
from graphmill.kernels.cpu.compiler import inline, kernel
from graphmill.kernels.cpu.gather import TAKE_AHEAD, take_span
from graphmill.kernels.cpu.primitives import select, unsigned
from graphmill.kernels.cpu.random import below, draw
from graphmill.kernels.cpu.row_ranges import first_above

# The scratch table of `choose` has a column for each range of a block. Picks take the last rows.
_FIRST_HIDDEN, _LAST_HIDDEN, _STREAM, _SPARE, _PICKS = range(5)
# Ranges that draw together all pay for the largest count, so one that draws more goes alone.
_MOST_TOGETHER = 32
SCRATCH_SHAPE = (_PICKS + _MOST_TOGETHER, 64)
# So many arcs are still in the cache when their neighbours are read.
_ARCS_PER_READ = 4096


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
def _floyd_together(streams: Array, spare: Array, count: int, picks: Array) -> None:
    """Column i of `picks` becomes distinct numbers, of which the j-th is at most spare[i] + j.

    The inner loops run across ranges and never branch, so they compile to vector instructions.
    """
    for j in range(count):
        new = picks[j]
        for i in range(len(streams)):
            new[i] = below(draw(streams[i], j), spare[i] + j + 1)
        for earlier in range(j):
            old = picks[earlier]
            for i in range(len(streams)):
                new[i] = select(new[i] == old[i], spare[i] + j, new[i])


@inline
def _floyd_alone(stream: Any, begin: Any, spare: Any, arcs: Array) -> None:
    """The same draws for one range, as arcs that count from `begin`."""
    for j in range(len(arcs)):
        arc, is_taken = begin + below(draw(stream, j), spare + j + 1), False
        for earlier in range(j):
            is_taken |= arcs[earlier] == arc
        arcs[j] = begin + spare + j if is_taken else arc


@kernel
def choose(
    start: Array,
    stop: Array,
    fanout: Array,
    streams: Array,
    owner: Array,
    replace: bool,
    hidden: Array,
    scratch: Array,
    indices: Array | None,
    arcs: Array,
    found: Array,
    targets: Array,
) -> int:
    """Writes each chosen arc, its neighbour and its range's owner, and returns how many.

    `found` may be `arcs` itself. Without `indices`, it is left alone.
    `scratch` has the shape `SCRATCH_SHAPE`.
    """
    written, read, picks = 0, 0, scratch[_PICKS:]
    for block in range(0, len(start), scratch.shape[1]):
        size, drawing, most = min(scratch.shape[1], len(start) - block), 0, 0
        for at in range(size):
            i = unsigned(block + at)
            first, last = hidden_between(hidden, start[i], stop[i])
            scratch[_FIRST_HIDDEN, at], scratch[_LAST_HIDDEN, at] = first, last
            count, degree = fanout[i], stop[i] - start[i] - (last - first)
            joins = (not replace) & (count >= 0) & (count < degree) & (count <= _MOST_TOGETHER)
            scratch[_STREAM, unsigned(drawing)] = streams[i]
            scratch[_SPARE, unsigned(drawing)] = degree - count
            drawing, most = drawing + joins, max(most, count * joins)
        _floyd_together(scratch[_STREAM][:drawing], scratch[_SPARE], most, picks)
        column = 0
        for at in range(size):
            i = unsigned(block + at)
            first, last = scratch[_FIRST_HIDDEN, at], scratch[_LAST_HIDDEN, at]
            begin, count, target = start[i], fanout[i], owner[i]
            degree = stop[i] - begin - (last - first)
            is_subset = not replace and 0 <= count < degree
            if is_subset and count <= _MOST_TOGETHER:
                for j in range(count):
                    arc = begin + picks[j, unsigned(column)]
                    arcs[unsigned(written + j)], targets[unsigned(written + j)] = arc, target
                column += 1
            elif is_subset:
                _floyd_alone(streams[i], begin, degree - count, arcs[written : written + count])
                for j in range(count):
                    targets[unsigned(written + j)] = target
            else:
                at_random = replace and count > 0 and degree > 0
                count = count if at_random else degree if count < 0 else min(count, degree)
                for j in range(count):
                    arc = begin + (below(draw(streams[i], j), degree) if at_random else j)
                    arcs[unsigned(written + j)], targets[unsigned(written + j)] = arc, target
            if first < last:
                _step_over(hidden, first, last, arcs, written, written + count)
            written += count
        if written - read >= _ARCS_PER_READ:
            take_span(indices, arcs, read, written - TAKE_AHEAD, written, found)
            read = written - TAKE_AHEAD
    take_span(indices, arcs, read, written, written, found)
    return written
