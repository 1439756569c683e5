"""Runs a step: some row bands against some column bands, on threads that never share either.

The gates that keep columns apart are in kernels/cpu/blocks.py.
"""

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from graphmill.base.arrays import CACHE_LINE, Array, aligned_zeros
from graphmill.base.threads import parallel_map
from graphmill.kernels import cpu

# What a kernel needs to take its turns: gates, pending column bands, their count, ticket, ordered.
Turn = tuple[Array, Array, int, int, bool]


@dataclass(frozen=True, eq=False)
class Step:
    """Some bands of users against one slice of the items, for at most `seconds`."""

    slice: int
    bands: list[int]
    # Factors and state: of all users, and of the slice's items.
    users: tuple[Any, Any]
    items: tuple[Any, Any]
    rule: tuple[np.float32, ...]
    # Names its random streams.
    key: tuple[int, ...]
    seconds: float


def shuffled(stream: Any, count: int) -> Array:
    order = np.empty(count, np.int64)
    cpu.random.fill_permutation(stream, order)
    return order


def run_step(
    train: Callable[[int, Turn], int],
    row_bands: Sequence[int],
    column_bands: Array,
    *,
    ordered: bool,
    threads: int | None,
    seconds: float = math.inf,
) -> list[bool]:
    """Has `train(row band, turn)` work through every block. Says which row bands were trained.

    `train` returns how many of the band's blocks are left. After `seconds` no further row band
    starts, except the first. With `ordered`, the result is that of one thread, and has no timer.
    """
    gates = aligned_zeros((int(column_bands.max()) + 1, CACHE_LINE // 8), np.int64)
    deadline, failed = math.inf if ordered else time.perf_counter() + seconds, False

    def train_band(ticket: int) -> bool:
        nonlocal failed
        if ticket and time.perf_counter() > deadline:
            return False
        pending, left = column_bands.copy(), len(column_bands)
        try:
            while left := train(row_bands[ticket], (gates, pending, left, ticket, ordered)):
                if failed:  # the gate that we wait for may never open
                    return False
                time.sleep(1e-5)
        except BaseException:
            failed = True
            raise
        return True

    return parallel_map(train_band, range(len(row_bands)), threads)


class StepTimer:
    """Gives each step the time in which it should train `ratio` of its ratings (as Harp does).

    What one step misses, or trains too many, the next makes up for.
    """

    def __init__(self, ratio: float) -> None:
        self._ratio, self._owed, self._seconds_each = ratio, 0.0, 0.0

    def allow(self, ratings: int) -> float:
        if self._ratio == 1:
            return math.inf
        self._owed += self._ratio * ratings
        return max(self._owed, 0) * self._seconds_each

    def record(self, ratings: int, seconds: float) -> None:
        self._owed -= ratings
        if ratings:
            # The quickest recent step: one that waited for a core or a compiler says little.
            latest = seconds / ratings
            self._seconds_each = min(latest, 1.25 * self._seconds_each or latest)
