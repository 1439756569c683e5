"""Settles the update rule from the settings and the data: its units, step, penalty and start."""

import math
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from graphmill.base.arrays import Array


@dataclass(frozen=True)
class Rule:
    """Training sees (rating - offset) / scale, which makes the settings fit any rating scale."""

    clicks: bool
    adaptive: bool
    biases: bool
    learning_rate: float | None
    regularization: float | None
    # The ratings' mean and standard deviation.
    mean: float = 0.0
    spread: float = 1.0

    @classmethod
    def of(cls, settings: dict[str, Any], mean: float = 0.0, spread: float = 1.0) -> Self:
        return cls(
            settings["loss"] == "bpr",
            settings["optimizer"] == "adagrad",
            settings["biases"],
            settings["learning_rate"],
            settings["regularization"],
            mean,
            # Float32 tells nothing finer apart, and equal ratings have no spread at all.
            max(spread, 1e-6 * abs(mean)) or 1.0,
        )

    @property
    def is_harps(self) -> bool:
        return not (self.clicks or self.adaptive or self.biases)

    @property
    def offset(self) -> float:
        return self.mean if self.biases else 0.0

    @property
    def scale(self) -> float:
        if self.is_harps:
            return 1.0
        # Without biases the factors must reach the mean as well.
        return max(self.spread, abs(self.mean - self.offset) / 3)

    @property
    def _size(self) -> float:
        """How large the values that training sees are; at least 1."""
        return max(math.hypot(self.mean - self.offset, self.spread) / self.scale, 1.0)

    @property
    def loss_limit(self) -> float:
        return (100 * self._size * self.scale) ** 2

    @property
    def first_sum(self) -> float:
        """Adagrad's sum at the start. A row's step has halved once it has added thrice this."""
        return 2.0 if self.clicks else 5.0

    def start_bounds(self, rank: int) -> tuple[float, float]:
        if self.is_harps:
            return 0.0, 1 / math.sqrt(rank)
        length = 0.7 if self.clicks else 0.2
        middle = math.sqrt(max(self.mean - self.offset, 0) / self.scale / rank)
        return middle - length * math.sqrt(3 / rank), middle + length * math.sqrt(3 / rank)

    def shares(self, counts: Array, usual_count: float) -> Array:
        """Each row's penalty per rating, relative to `penalty`.

        The noise that a row could fit grows as the root of its count. So, by default, does the sum
        of its penalties. Without biases that would pull rare rows to zero, not to the mean, so
        there every row counts as a usual one.
        """
        if self.regularization is not None:
            return np.ones(len(counts))
        if self.clicks:
            return 1 / np.sqrt(np.maximum(counts, 1))
        if not self.biases:
            return np.full(len(counts), max(usual_count, 1) ** -0.5)
        # Where rows are long, the same epochs come nearer the optimum, so stopping restrains less.
        return np.clip((usual_count / 50) ** 0.2, 1, 1.6) / np.sqrt(np.maximum(counts, 1))

    def penalty(self, noise: float) -> float:
        """`noise` is the share of the spread that cannot be fitted. Clean data needs less."""
        if self.regularization is not None:
            return self.regularization
        if self.clicks:
            return 0.15
        return (1.0 if self.biases else 0.7) * noise * self.spread / self.scale

    def steps(self, noise: float) -> tuple[np.float32, ...]:
        """What kernels take: the rate, the penalty, and 1 if biases are trained."""
        if self.adaptive:
            rate = (self.learning_rate or (0.4 if self.clicks else 0.2)) * math.sqrt(self.first_sum)
        else:
            rate = self.learning_rate or (0.05 if self.clicks else 0.03 / self._size)
        with np.errstate(over="ignore"):
            return tuple(np.array([rate, self.penalty(noise), self.biases], np.float32))
