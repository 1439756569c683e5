"""Random streams, named by hashing (seed, purpose, epoch, ...) with SplitMix64's finaliser.

No state is carried from draw to draw, so a result cannot depend on which thread made it. Kernels
continue from here with the same arithmetic, in `kernels/cpu/random.py`.
"""

import zlib

import numpy as np

_MASK = 2**64 - 1


def rng_key(seed: int, *path: int | str) -> np.uint64:
    """The stream at `path` below `seed`, such as `rng_key(seed, "walks", epoch)`."""
    state = _child(0, int(seed))
    for step in path:
        state = _child(state, zlib.crc32(step.encode()) if isinstance(step, str) else int(step))
    return np.uint64(state)


def _child(state: int, number: int) -> int:
    bits = (state + (number + 1) * 0x9E3779B97F4A7C15) & _MASK
    bits = ((bits ^ bits >> 30) * 0xBF58476D1CE4E5B9) & _MASK
    bits = ((bits ^ bits >> 27) * 0x94D049BB133111EB) & _MASK
    return bits ^ bits >> 31
