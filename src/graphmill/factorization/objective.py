"""What training minimises, whatever the optimiser: the loss, the L2 penalty, and their units."""

import math
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from graphmill.base.arrays import Array

# Whether each loss learns from implicit feedback, and so is scored by ranking instead of by RMSE.
_ON_CLICKS = {"squared": False, "bpr": True}


@dataclass(frozen=True)
class Objective:
    """Training sees (rating - offset) / scale, which makes the settings fit any rating scale."""

    loss: str
    clicks: bool
    biases: bool
    regularization: float | None
    # As in Harp (squared loss, plain SGD, no biases), where ratings are not rescaled.
    is_harps: bool
    mean: float
    std: float

    @classmethod
    def of(cls, settings: dict[str, Any], mean: float = 0.0, std: float = 1.0) -> Self:
        loss, biases = settings["loss"], settings["biases"]
        is_harps = loss == "squared" and not biases and settings.get("optimizer") == "sgd"
        # Keep std above float32's resolution at the mean, and use 1 if it is still 0.
        std = max(std, 1e-6 * abs(mean)) or 1.0
        return cls(
            loss, takes_clicks(loss), biases, settings["regularization"], is_harps, mean, std
        )

    @property
    def offset(self) -> float:
        return self.mean if self.biases else 0.0

    @property
    def scale(self) -> float:
        if self.is_harps:
            return 1.0
        # Without biases the factors must reach the mean as well.
        return max(self.std, abs(self.mean - self.offset) / 3)

    def penalty(self, noise: float) -> float:
        """The L2 penalty per rating. `noise` is the share of `std` that no model could fit."""
        if self.regularization is not None:
            return self.regularization
        if self.clicks:
            return 0.15
        return (1.0 if self.biases else 0.7) * noise * self.std / self.scale

    def penalty_weights(self, counts: Array, mean_count: float) -> Array:
        """What multiplies `penalty` for users or items with these numbers of ratings.

        The noise that a row could fit grows as the root of its count. So, by default, does the sum
        of its penalties. Without biases that would pull rare rows to zero, not to the mean, so
        there every row counts as an average one.
        """
        if self.regularization is not None:
            return np.ones(len(counts))
        if self.clicks:
            return 1 / np.sqrt(np.maximum(counts, 1))
        if not self.biases:
            return np.full(len(counts), max(mean_count, 1) ** -0.5)
        # Rows with many ratings converge sooner, so get less implicit regularisation.
        return np.clip((mean_count / 50) ** 0.2, 1, 1.6) / np.sqrt(np.maximum(counts, 1))

    @property
    def follows_noise(self) -> bool:
        return self.regularization is None and not self.clicks

    def next_noise(self, noise: float, mse: float, norms: float, ratings: int) -> float:
        """Estimates `noise` anew as the root of error plus penalty, as Bayesian ridge regression
        does. The error alone would fall as the model memorises, and take the penalty down with it.

        `norms` sums the item's weighted squared norm over all the `ratings`.
        """
        penalty = self.penalty(noise) * norms / ratings
        return min(math.sqrt(mse + penalty * self.scale**2) / self.std, 1)


def takes_clicks(loss: str | None) -> bool:
    return _ON_CLICKS[str(loss)]
