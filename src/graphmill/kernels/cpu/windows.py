"""Finds the arcs that each node of a hop may draw from.

Rows are sorted by (type, time, neighbour), so the arcs of one type, up to one time, are a window
`start..stop-1` of the row. Each window has its own random stream, hashed from the hop, the node,
its position in the batch and the type.
"""

from typing import Any

from graphmill.base.arrays import Array
from graphmill.kernels.cpu.compiler import inline, kernel
from graphmill.kernels.cpu.primitives import prefetch, select, unsigned
from graphmill.kernels.cpu.random import draw

_AHEAD = 16


@inline
def first_above(values: Array, start: Any, stop: Any, limit: Any) -> Any:
    """The first position in start..stop of sorted values that holds more than `limit`."""
    count = stop - start
    while count > 0:
        half = count >> 1
        passed = values[unsigned(start + half)] <= limit
        start = select(passed, start + half + 1, start)
        count = select(passed, count - half - 1, half)
    return start


@kernel
def whole_rows(
    indptr: Array, nodes: Array, first: int, stream: Any, start: Array, stop: Array, streams: Array
) -> None:
    """One window for each of `nodes`, which begin at position `first` of the batch."""
    for i in range(len(nodes)):
        prefetch(indptr, nodes[min(i + _AHEAD, len(nodes) - 1)])
        node = unsigned(nodes[i])
        start[i], stop[i] = indptr[node], indptr[node + unsigned(1)]
        streams[i] = draw(draw(stream, node), first + i)


@kernel
def split_by_type(
    edge_type: Array, start: Array, stop: Array, fanouts: Array, out: Array, streams: Array
) -> int:
    """Cuts each window into one per type that has a fanout, and returns how many there are.

    `out` has four rows: start, stop, type and the window cut. `streams` has the old, then the new.
    """
    count = 0
    for i in range(len(start)):
        prefetch(edge_type, start[min(i + _AHEAD, len(start) - 1)])
        begin = start[i]
        while begin < stop[i]:
            kind = edge_type[begin]
            end = first_above(edge_type, begin + 1, stop[i], kind)
            if fanouts[kind] != 0:
                out[0, count], out[1, count], out[2, count], out[3, count] = begin, end, kind, i
                streams[len(start) + count] = draw(streams[i], kind)
                count += 1
            begin = end
    return count


@kernel
def cut_at_time(time: Array, limit: Array, start: Array, stop: Array) -> None:
    """Ends each window at its last arc that is no later than its limit."""
    for i in range(len(start)):
        ahead = min(i + _AHEAD, len(start) - 1)
        for eighth in range(1, 8):  # the first three steps of the search
            prefetch(time, start[ahead] + ((stop[ahead] - start[ahead]) * eighth >> 3))
        stop[i] = first_above(time, start[i], stop[i], limit[i])


@kernel
def find_arcs(
    indices: Array, is_sorted: bool, start: Array, stop: Array, neighbor: Array, out: Array
) -> int:
    """Finds the arcs of each window that come from its `neighbor`, and returns how many.

    As many as fit go to `out`, whose two rows are the arc and its window.
    """
    count = 0
    for i in range(len(start)):
        begin, end = start[i], stop[i]
        if is_sorted:
            begin = first_above(indices, begin, end, neighbor[i] - 1)
            end = first_above(indices, begin, end, neighbor[i])
        for arc in range(begin, end):
            if indices[unsigned(arc)] == neighbor[i]:
                if count < out.shape[1]:
                    out[0, count], out[1, count] = arc, i
                count += 1
    return count
