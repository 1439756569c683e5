"""Finds integer ids in a sorted array, through a directory of their leading bits.

Hashed or evenly spread ids take a probe or two, and clustered ones a short binary search. Ids are
compared by their unsigned distance from the smallest, so int64 and uint64 share one kernel.
"""

import numpy as np

from graphmill.base.arrays import Array
from graphmill.kernels.cpu.compiler import kernel
from graphmill.kernels.cpu.primitives import prefetch, unsigned

_AHEAD = 16


@kernel
def locate(known: Array, directory: Array, shift: int, ids: Array, out: Array) -> None:
    """Each id's position in `known`, or -1. Bucket b starts at `directory[b]`."""
    base, last = unsigned(known[0]), unsigned(len(directory) - 2)
    for i in range(len(ids)):
        if i + 2 * _AHEAD < len(ids):
            prefetch(directory, (unsigned(ids[i + 2 * _AHEAD]) - base) >> unsigned(shift))
            near = min((unsigned(ids[i + _AHEAD]) - base) >> unsigned(shift), last)
            prefetch(known, directory[near])
        distance = unsigned(ids[i]) - base
        bucket = min(distance >> unsigned(shift), last)
        low, high = directory[bucket], directory[bucket + np.uint64(1)]
        while high - low > 1:
            middle = (low + high) >> 1
            if unsigned(known[unsigned(middle)]) - base <= distance:
                low = middle
            else:
                high = middle
        out[i] = low if low < high and known[unsigned(low)] == ids[i] else -1
