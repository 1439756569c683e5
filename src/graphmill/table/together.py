"""What the ranks of a group decide together. In a group of one, each is a plain local call."""

from collections.abc import Iterable, Iterator
from typing import TypeVar

import numpy as np

from graphmill.base.arrays import Array
from graphmill.distributed.group import Group

Item = TypeVar("Item")


def total(group: Group, count: int) -> int:
    return int(group.all_reduce(count)) if group.size > 1 else int(count)


def kth_smallest(group: Group, values: Array, k: int) -> int:
    """Among all ranks' unsigned integers, counting from 1. It is found a byte at a time, from
    histograms, so that no values travel."""
    if group.size == 1:
        return int(np.partition(values, k - 1)[k - 1])
    found = 0
    for shift in range(8 * values.itemsize - 8, -8, -8):
        digits = (values >> shift).astype(np.uint8)
        below = np.cumsum(group.all_reduce(np.bincount(digits, minlength=256)))
        digit = int(np.searchsorted(below, k))
        k -= int(below[digit - 1]) if digit else 0
        found, values = found << 8 | digit, values[digits == digit]
    return found


def in_step(group: Group, items: Iterable[Item], filler: Item) -> Iterator[Item]:
    """This rank's items, then `filler` for as long as any rank has more."""
    remaining = iter(items)
    while True:
        with group.raise_on_all():
            item = next(remaining, None)
        if not total(group, item is not None):
            return
        yield filler if item is None else item
