"""The constants of SGD and Adagrad for an objective: learning rate, initial values and limits."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from graphmill.factorization.objective import Objective


class _Tuning(NamedTuple):
    adagrad_rate: float
    sgd_rate: float
    # Adagrad's accumulator at the start. A row's step has halved when it reaches 4 times this.
    initial_sum: float
    # The norm of a row's random start.
    initial_norm: float


_TUNING = {"squared": _Tuning(0.2, 0.03, 5.0, 0.2), "bpr": _Tuning(0.4, 0.05, 2.0, 0.7)}


@dataclass(frozen=True)
class SgdRule:
    objective: Objective
    adaptive: bool
    learning_rate: float | None

    @property
    def _target_size(self) -> float:
        """The root mean square of the values that training sees; at least 1."""
        units = self.objective
        return max(math.hypot(units.mean - units.offset, units.std) / units.scale, 1.0)

    @property
    def loss_limit(self) -> float:
        """A mean loss beyond this has diverged."""
        return (100 * self._target_size * self.objective.scale) ** 2

    @property
    def initial_sum(self) -> float:
        return _TUNING[self.objective.loss].initial_sum

    def initial_bounds(self, dim: int) -> tuple[float, float]:
        """Factors start uniform between these."""
        objective = self.objective
        if objective.is_harps:
            return 0.0, 1 / math.sqrt(dim)
        middle = math.sqrt(max(objective.mean - objective.offset, 0) / objective.scale / dim)
        reach = _TUNING[objective.loss].initial_norm * math.sqrt(3 / dim)
        return middle - reach, middle + reach

    def kernel_constants(self, noise: float) -> tuple[np.float32, ...]:
        """The learning rate, the penalty, and 1 if biases are trained."""
        objective, tuning = self.objective, _TUNING[self.objective.loss]
        if self.adaptive:
            rate = (self.learning_rate or tuning.adagrad_rate) * math.sqrt(tuning.initial_sum)
        else:
            rate = self.learning_rate or tuning.sgd_rate / self._target_size
        with np.errstate(over="ignore"):
            return tuple(np.array([rate, objective.penalty(noise), objective.biases], np.float32))
