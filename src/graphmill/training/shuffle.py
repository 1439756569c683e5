"""Random orders that are the same in every release."""

import numpy as np

from graphmill.base.arrays import Array
from graphmill.kernels import cpu


def permutation(key: np.uint64, count: int) -> Array:
    order = np.empty(count, np.int64)
    cpu.random.fill_permutation(key, order)
    return order
