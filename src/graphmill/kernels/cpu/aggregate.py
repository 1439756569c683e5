"""Adds up the rows of each node's neighbours: a sparse matrix times a dense one.

The reads are random, and are all of the cost. A row is prefetched several arcs before it is added,
across the ends of nodes too, so that its misses overlap those of others.
"""

import numpy as np

from graphmill.base.arrays import LANES, Array
from graphmill.kernels.cpu.compiler import kernel
from graphmill.kernels.cpu.primitives import load, prefetch, store, unsigned

_FLOATS_AHEAD = 1024


@kernel
def sum_neighbors(
    indptr: Array,
    indices: Array,
    weight: Array | None,
    without_loops: bool,
    is_mean: bool,
    values: Array,
    first: int,
    out: Array,
) -> None:
    """Row i of `out` is for node `first + i`. `values` is flat, with rows as wide as those."""
    width, last = out.shape[1], len(indices) - 1
    whole, ahead = width - width % LANES, max(2, min(32, _FLOATS_AHEAD // max(1, width)))
    for i in range(len(out)):
        node, sums = first + i, out[i]
        for at in range(width):
            sums[at] = 0
        for arc in range(indptr[node], indptr[node + 1]):
            neighbor = np.int64(indices[unsigned(arc)])
            later = np.int64(indices[unsigned(min(arc + ahead, last))]) * width
            if without_loops and neighbor == node:
                continue
            share, start = np.float32(1) if weight is None else weight[arc], neighbor * width
            for at in range(0, whole, LANES):
                prefetch(values, later + at)
                store(sums, at, load(sums, at) + share * load(values, start + at))
            prefetch(values, later + whole)
            prefetch(values, later + width - 1)
            for at in range(whole, width):
                sums[unsigned(at)] += share * values[unsigned(start + at)]
        if is_mean:
            share = np.float32(1 / max(1, indptr[node + 1] - indptr[node]))
            for at in range(width):
                sums[at] *= share


@kernel
def loop_weights(indptr: Array, indices: Array, weight: Array, out: Array) -> None:
    """Writes the weight of each node's last self-loop to its row of one column, if it has any."""
    for node in range(len(out)):
        for arc in range(indptr[node], indptr[node + 1]):
            if indices[arc] == node:
                out[node, 0] = weight[arc]
