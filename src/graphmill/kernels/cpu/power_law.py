"""Draws the ends of a power-law graph's edges (Chung and Lu, 2002).

The node of rank r has an expected degree proportional to (r + offset)^-slope. That density's
integral has a closed-form inverse, so an end costs one power and needs no table.
"""

from typing import Any

import numpy as np

from graphmill.base.arrays import Array
from graphmill.kernels.cpu.compiler import kernel
from graphmill.kernels.cpu.random import draw


@kernel
def draw_ends(
    stream: Any, first_edge: int, slope: float, offset: float, node_of_rank: Array, out: Array
) -> None:
    nodes, power = len(node_of_rank), 1.0 - slope
    low, high = offset**power, (nodes + offset) ** power
    for i in range(len(out)):
        share = np.int64(draw(stream, first_edge + i) >> np.uint64(11)) * 2.0**-53
        rank = np.int64((low + share * (high - low)) ** (1.0 / power) - offset)
        out[i] = min(max(rank, 0), nodes - 1)
    for i in range(len(out)):
        out[i] = node_of_rank[out[i]]
