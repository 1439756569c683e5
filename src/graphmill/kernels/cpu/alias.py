"""Draws from a fixed distribution with one memory read each (Walker, 1977).

Every item owns a bucket of equal probability, which it may share with one other item, its alias.
The table is built by one sweep with two cursors (Hübschle-Schneider and Sanders, 2019), in
integers, so that no rounding is left over and an item of weight zero is never drawn.
"""

from typing import Any

import numpy as np

from graphmill.base.arrays import Array
from graphmill.kernels.cpu.compiler import inline, kernel
from graphmill.kernels.cpu.primitives import prefetch, select, unsigned
from graphmill.kernels.cpu.random import below, draw

_AHEAD = 32


@kernel
def fill_table(masses: Array, capacity: int, table: Array) -> None:
    """`masses` are int64 that average exactly `capacity`, which is at most 2^31; they are used up.
    A row of `table` becomes (the owner's share of 2^31, its alias)."""
    heavy = 0
    for item in range(len(masses)):
        table[item, 0], table[item, 1] = 0, item
    for item in range(len(masses)):
        light = item
        # An item that gives so much that it turns light is filled at once if the sweep is past it.
        while light <= item and masses[light] < capacity:
            while masses[heavy] <= capacity:
                heavy += 1
            table[light, 0], table[light, 1] = (masses[light] << 31) // capacity, heavy
            masses[heavy] -= capacity - masses[light]
            masses[light] = capacity
            light = heavy


@inline
def pick(table: Array, bits: Any) -> Any:
    bucket = below(bits, len(table))
    stays = np.int64(bits & np.uint64(2**31 - 1)) < table[unsigned(bucket), 0]
    return select(stays, bucket, np.int64(table[unsigned(bucket), 1]))


@kernel
def fill_columns(
    table: Array, stream: Any, out: Array, first: int, stop: int, period: int, uses: int
) -> None:
    """Draws columns first..stop-1 of `out`. A draw fills `uses` rows, which lie `period` apart."""
    number = 0
    for start in range(0, len(out), period * uses):
        end = min(start + period * uses, len(out))
        for row in range(start, min(start + period, end)):
            for column in range(first, stop):
                prefetch(table, 2 * below(draw(stream, number + _AHEAD), len(table)))
                out[unsigned(row), unsigned(column)] = pick(table, draw(stream, number))
                number += 1
        for row in range(start + period, end):
            for column in range(first, stop):
                out[unsigned(row), unsigned(column)] = out[unsigned(row - period), unsigned(column)]
