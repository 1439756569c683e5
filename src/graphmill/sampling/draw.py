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
    rows = plan.rows
    if plan.sums is None:
        indices, out = (None, arcs) if found is None else (rows.indices, found)
        return draw_uniformly(ranges, plan.replace, hidden, indices, arcs, out, targets)
    scales, running = plan.sums
    assert rows.weight is not None and scales is not None
    own_sums = np.empty(cpu.weighted.SHORT + 1, np.int64)
    gaps = np.empty((len(hidden) + _most_distinct(plan, ranges), 2), np.int64)
    given = (rows.indptr, rows.weight, scales, running, ranges.row, *_columns(ranges))
    count = cpu.weighted.choose(*given, plan.replace, hidden, own_sums, gaps, arcs, targets)
    if found is not None:
        cpu.gather.take(rows.indices, arcs[:count], found)
    return count


def draw_uniformly(
    ranges: RowRanges,
    replace: bool,
    hidden: Array,
    indices: Array | None,
    arcs: Array,
    found: Array,
    targets: Array,
) -> int:
    """`neighbors.choose`, with its scratch."""
    scratch = np.empty(cpu.neighbors.SCRATCH_SHAPE, np.int64)
    given = (*_columns(ranges), replace, hidden, scratch)
    return cpu.neighbors.choose(*given, indices, arcs, found, targets)


def _columns(ranges: RowRanges) -> tuple[Array, Array, Array, Array, Array]:
    return ranges.start, ranges.stop, ranges.fanout, ranges.streams, ranges.owner


def _most_distinct(plan: Plan, ranges: RowRanges) -> int:
    """A bound on one range's draws without replacement. A small fanout is close enough."""
    if (fanout := int(plan.fanouts.max(initial=0))) > 256:
        return min(fanout, int((ranges.stop - ranges.start).max(initial=0)))
    return fanout
