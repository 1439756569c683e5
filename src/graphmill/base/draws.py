"""Random choices that a seed fixes, so that two models are scored on the same splits.

NumPy keeps a bit generator's output the same across versions, but not its shuffles.
"""

import numpy as np

from graphmill.base.arrays import Array
from graphmill.base.rng import rng_key


def random_bits(count: int, seed: int, *path: int | str) -> Array:
    return np.asarray(np.random.PCG64(int(rng_key(seed, *path))).random_raw(count))


def random_order(count: int, seed: int, *path: int | str) -> Array:
    return np.argsort(random_bits(count, seed, *path), kind="stable")
