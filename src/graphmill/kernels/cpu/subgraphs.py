"""Finds the arcs among a set of nodes: the subgraph that they induce.

The set is marked in the index of gather.py, a word per 32 nodes, which stays in cache and gives a
member's rank. Each member's row is read once, without a branch on membership. A row far longer than
the set is searched for the members instead, if rows ascend, so that a hub costs little.
"""

from typing import Any

import numpy as np

from graphmill.base.arrays import Array
from graphmill.kernels.cpu.compiler import inline, kernel
from graphmill.kernels.cpu.moves import count_ones
from graphmill.kernels.cpu.primitives import prefetch, unsigned
from graphmill.kernels.cpu.row_ranges import first_above

_ONE = np.uint64(1)
_ROWS_AHEAD = 8
# A search for one node costs as much as reading so many arcs.
_ARCS_PER_SEARCH = 48


@inline
def _mark(marks: Array, members: Array, first: int, stop: int) -> None:
    for rank in range(stop - 1, first - 1, -1):  # so that a word ends with its lowest rank
        node = members[rank]
        bits = marks[unsigned(node >> 5)] & np.uint64(0xFFFFFFFF) | _ONE << unsigned(node & 31)
        marks[unsigned(node >> 5)] = unsigned(rank) << np.uint64(32) | bits


@inline
def _rank(marks: Array, node: Any) -> Any:
    word = marks[unsigned(node >> 5)]
    below = word & ((_ONE << unsigned(node & 31)) - _ONE)
    return np.int64(word >> np.uint64(32)) + count_ones(below)


@inline
def _prefetch_rows(indptr: Array, indices: Array, nodes: Array, position: int) -> None:
    prefetch(indptr, nodes[unsigned(min(position + 2 * _ROWS_AHEAD, len(nodes) - 1))])
    node = nodes[unsigned(min(position + _ROWS_AHEAD, len(nodes) - 1))]
    start = indptr[unsigned(node)]
    for arc in range(start, min(indptr[unsigned(node + 1)], start + 64) + 15, 16):
        prefetch(indices, arc)


@inline
def _scan(indices: Array, start: int, stop: int, marks: Array, arcs: Array, count: int) -> int:
    for arc in range(start, stop):
        node = indices[unsigned(arc)]
        arcs[unsigned(count)] = arc
        count += np.int64(marks[unsigned(node >> 5)] >> unsigned(node & 31) & _ONE)  # type: ignore[assignment]
    return count


@inline
def _search(indices: Array, start: int, stop: int, members: Array, arcs: Array, count: int) -> int:
    for node in members:
        arc = start = first_above(indices, start, stop, node - 1)
        while arc < stop and indices[unsigned(arc)] == node:
            arcs[unsigned(count)] = arc
            arc, count = arc + 1, count + 1
    return count


@kernel
def induce(
    indptr: Array,
    indices: Array,
    rows_ascend: bool,
    nodes: Array,
    members: Array,
    ends: Array,
    marks: Array,
    arcs: Array,
    ranks: Array,
    row_ends: Array,
) -> int:
    """Set s is nodes[ends[s]:ends[s + 1]], and the same part of `members` is that set, sorted.

    Lists each arc within a set, and its neighbour's position in `members`. Those of nodes[i] stop
    at row_ends[i]. Returns how many, or -1 if they may not fit. `marks` is zero before and after.
    """
    count = 0
    for number in range(len(ends) - 1):
        first, last = ends[number], ends[number + 1]
        _mark(marks, members, first, last)
        for position in range(first, last):
            _prefetch_rows(indptr, indices, nodes, position)
            start, stop = indptr[unsigned(nodes[position])], indptr[unsigned(nodes[position] + 1)]
            if count + stop - start > len(arcs):
                count = -1
                break
            before = count
            if rows_ascend and stop - start > _ARCS_PER_SEARCH * (last - first):
                count = _search(indices, start, stop, members[first:last], arcs, count)
            else:
                count = _scan(indices, start, stop, marks, arcs, count)
            for i in range(before, count):
                ranks[unsigned(i)] = _rank(marks, indices[unsigned(arcs[unsigned(i)])])
            row_ends[unsigned(position)] = count
        for position in range(first, last):
            marks[unsigned(members[position] >> 5)] = 0
        if count < 0:
            break
    return count


@kernel
def number_rows(row_ends: Array, out: Array) -> None:
    """Each arc's row. Eight are written whatever the row's length, so a short one takes no loop."""
    start = 0
    for row in range(len(row_ends)):
        stop = row_ends[row]
        if start + 8 <= len(out):
            for i in range(8):
                out[unsigned(start + i)] = row
            start += 8
        for i in range(start, stop):
            out[unsigned(i)] = row
        start = stop
