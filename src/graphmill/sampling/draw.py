"""Draws one hop's arcs on the CPU: chooses the kernel for the plan's way of drawing.

cuda_draw.py does the same on a GPU. `hidden` is a sorted array of arcs to treat as absent.
"""

from collections.abc import Callable

import numpy as np

from graphmill.base.arrays import Array
from graphmill.kernels import cpu
from graphmill.sampling.batch import check_batch_size
from graphmill.sampling.row_ranges import RowRanges
from graphmill.sampling.settings import Plan


def find_ranges(
    plan: Plan,
    nodes: Array,
    first: int,
    fanouts: Array,
    stream: np.uint64 | Array,
    limits: Array | None,
    hidden: Array,
    empty: Callable[..., Array],
) -> RowRanges:
    """`RowRanges.of`, narrowed by a time limit for each node."""
    ranges, time = RowRanges.of(plan.rows, nodes, first, fanouts, stream, empty), plan.rows.time
    if limits is not None and time is not None:
        ranges.keep_until(time, limits[ranges.owner - first])
        if plan.temporal == "latest":
            ranges.keep_latest(time, hidden)
    return ranges


def most_arcs(plan: Plan, ranges: RowRanges, besides: int = 0) -> int:
    """Room enough for `draw_arcs`, in a batch that holds `besides` entries already."""
    most = cpu.neighbors.most_arcs(ranges.start, ranges.stop, ranges.fanout, plan.replace)
    check_batch_size(besides + most)
    return most


def draw_arcs(
    plan: Plan, ranges: RowRanges, hidden: Array, arcs: Array, found: Array | None, targets: Array
) -> int:
    """Fills in the arcs drawn, their neighbours and their ranges' owners; gives how many.
    `found` may be `arcs` itself."""
    given = (ranges.start, ranges.stop, ranges.fanout, ranges.streams, ranges.owner)
    if plan.sums is None:
        indices, out = (None, arcs) if found is None else (plan.rows.indices, found)
        return cpu.neighbors.choose(*given, plan.replace, hidden, indices, arcs, out, targets)
    taken = min(int(plan.fanouts.max()), int((ranges.stop - ranges.start).max(initial=0)))
    gaps = np.empty((len(hidden) + max(taken, 0), 2), np.int64)
    count = cpu.weighted.choose(
        plan.sums, ranges.row_start, *given, plan.replace, hidden, gaps, arcs, targets
    )
    if found is not None:
        cpu.neighbors.gather(plan.rows.indices, arcs[:count], found)
    return count
