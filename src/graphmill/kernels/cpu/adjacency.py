"""What link prediction asks of a graph's rows: arcs, common neighbours, and counts of edge types.

Rows are sorted by type and then neighbour. `Sides` is (indptr, indices) by source and then by
target, for a graph without types; an undirected graph gives its rows twice. A node's neighbours
are the two rows merged, without repeats.
"""

from typing import Any

import numpy as np

from graphmill.base.arrays import Array
from graphmill.kernels.cpu.compiler import inline, kernel
from graphmill.kernels.cpu.primitives import unsigned
from graphmill.kernels.cpu.row_ranges import first_above

Sides = tuple[Array, Array, Array, Array]
_NONE = 2**62


@kernel
def find_arcs(
    indptr: Array, indices: Array, types: Array | None, edges: Array, found: Array
) -> None:
    """For each (source, type, target), where its arcs start and stop. With a negative target,
    all of the source's arcs of that type."""
    for i in range(len(edges)):
        start, stop = indptr[edges[i, 0]], indptr[edges[i, 0] + 1]
        if types is not None:
            start = first_above(types, start, stop, edges[i, 1] - 1)
            stop = first_above(types, start, stop, edges[i, 1])
        if edges[i, 2] >= 0:
            start = first_above(indices, start, stop, edges[i, 2] - 1)
            stop = first_above(indices, start, stop, edges[i, 2])
        found[i, 0], found[i, 1] = start, stop


@inline
def _cursor(sides: Sides, node: int, first: int) -> Any:
    """The rest of a node's two rows, from its first neighbour that is at least `first`."""
    a, a_stop, b, b_stop = sides[0][node], sides[0][node + 1], sides[2][node], sides[2][node + 1]
    if sides[0].ctypes.data == sides[2].ctypes.data:
        b = b_stop
    if first:
        a, b = (
            first_above(sides[1], a, a_stop, first - 1),
            first_above(sides[3], b, b_stop, first - 1),
        )
    return a, a_stop, b, b_stop


@inline
def _next(sides: Sides, cursor: Any) -> Any:
    """The next neighbour, or `_NONE`, and the cursor after it."""
    a, a_stop, b, b_stop = cursor
    node = min(
        np.int64(sides[1][unsigned(a)]) if a < a_stop else _NONE,
        np.int64(sides[3][unsigned(b)]) if b < b_stop else _NONE,
    )
    while a < a_stop and sides[1][unsigned(a)] == node:
        a += 1
    while b < b_stop and sides[3][unsigned(b)] == node:
        b += 1
    return node, (a, a_stop, b, b_stop)


@kernel
def count_neighbours(sides: Sides, first: int, stop: int, counts: Array) -> None:
    """Of nodes first..stop-1, without themselves."""
    for node in range(first, stop):
        other, cursor = _next(sides, _cursor(sides, node, 0))
        count = 0
        while other != _NONE:
            count += other != node
            other, cursor = _next(sides, cursor)
        counts[node] = count


@kernel
def colour_neighbours(sides: Sides, nodes: Array, colours: Array, reached: Array) -> int:
    """Gives the nodes' neighbours of colour 0 the opposite colour, 1 or -1, and lists them in
    `reached`. Returns how many they are, or -1 as soon as an edge joins two of one colour."""
    count = 0
    for node in nodes:
        other, cursor = _next(sides, _cursor(sides, np.int64(node), 0))
        while other != _NONE:
            if not colours[other]:
                colours[other], reached[count] = -colours[node], other
                count += 1
            elif colours[other] == colours[node] and other != node:
                return -1
            other, cursor = _next(sides, cursor)
    return count


@kernel
def overlap_of_pairs(sides: Sides, counts: Array, shares: Array, pairs: Array, out: Array) -> None:
    """For each pair: its common neighbours, and the sums over them of 1 / log(degree) (Adamic and
    Adar, 2003) and of 1 / degree (Zhou, Lü and Zhang, 2009). `shares` has the former by degree."""
    for i in range(len(pairs)):
        one, other = pairs[i, 0], pairs[i, 1]
        a, left = _next(sides, _cursor(sides, one, 0))
        b, right = _next(sides, _cursor(sides, other, 0))
        out[i, 0] = out[i, 1] = out[i, 2] = 0
        while max(a, b) != _NONE:
            if a == b and a != one and a != other:
                out[i, 0] += 1
                out[i, 1] += shares[counts[a]]
                out[i, 2] += np.float32(1) / np.float32(counts[a])
            lower = min(a, b)
            if a == lower:
                a, left = _next(sides, left)
            if b == lower:
                b, right = _next(sides, right)


@kernel
def overlap_with_range(
    sides: Sides, counts: Array, shares: Array, anchors: Array, first: int, out: Array
) -> None:
    """Adds the same to out[i, j], for anchor i and node first + j."""
    stop = first + out.shape[1]
    for i in range(len(anchors)):
        middle, cursor = _next(sides, _cursor(sides, anchors[i], 0))
        while middle != _NONE:
            if middle != anchors[i]:
                share, inverse = shares[counts[middle]], np.float32(1) / np.float32(counts[middle])
                node, beyond = _next(sides, _cursor(sides, middle, first))
                while node < stop:
                    if node != middle and node >= first:  # a damaged row may be out of order
                        at = unsigned(node - first)
                        out[i, at, 0] += 1
                        out[i, at, 1] += share
                        out[i, at, 2] += inverse
                    node, beyond = _next(sides, beyond)
            middle, cursor = _next(sides, cursor)


@kernel
def count_types(indptr: Array, types: Array, nodes: Array, row_of: Array, out: Array) -> None:
    """Adds 1 to out[row_of[t], j] for each arc of nodes[j] whose type t has a row."""
    for j in range(len(nodes)):
        for arc in range(indptr[nodes[j]], indptr[nodes[j] + 1]):
            if row_of[types[arc]] >= 0:
                out[row_of[types[arc]], j] += 1


@kernel
def count_rivals(scores: Array, rows: Array, bars: Array, doubled: Array) -> None:
    """Adds to doubled[i] 2 for each score of row rows[i] above bars[i], and 1 for each tie."""
    for i in range(len(rows)):
        row, bar, count = scores[rows[i]], bars[i], np.int32(0)
        for j in range(len(row)):
            count += np.int32(row[j] > bar) + np.int32(row[j] >= bar)
        doubled[i] += count
