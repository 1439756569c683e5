"""What ALS minimises, and how a pair's count and age become its strength s.

The loss is the squared score of every pair of a user and an item, plus the penalty times every
vector's squared norm, plus for each event s ((1 + confidence) (1 - score)^2 - score^2). Where s is
1, that is the loss of Hu, Koren and Volinsky (2008).
"""

import dataclasses
import functools
import math
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import numpy as np

from graphmill.base.arrays import Array, read_only
from graphmill.factorization.baselines import latest_time, recent_popularity
from graphmill.factorization.dataset import Dataset, quantile
from graphmill.factorization.read import DAY

TUNED = ("regularization", "confidence", "count_power", "half_life", "trend")
# A count weighs as at most this many times the typical one, and at least that much less.
_COUNT_RANGE = 100
# What the oldest event weighs, beside 1 more for the newest: it still shows a user's taste.
_OLDEST = 0.1
# Events that are added to an item's recent and overall number, so that a few make no trend.
_TREND_PRIOR = 5
_ALL_ONES = read_only(np.empty(0, np.float32))


class EventStatistics:
    """What objectives need to know of some events. Each figure is collective, and found once."""

    def __init__(self, data: Dataset) -> None:
        self.group, self.events, self.pairs = data.group, data.ratings, data.count(data.ratings)
        self.item_counts = data.item_counts()

    @functools.cached_property
    def typical_count(self) -> float:
        values = self.events.values
        return 1.0 if values is None else quantile(self.group, values, 0.5)

    @functools.cached_property
    def now(self) -> float:
        times = self.events.times
        now = math.nan if times is None else latest_time(self.group, times)
        return 0.0 if math.isnan(now) else now

    @functools.cached_property
    def recent(self) -> Array | None:
        return recent_popularity(self.group, self.events)


@dataclass(frozen=True)
class AlsObjective:
    clicks: ClassVar[bool] = True
    # A slight preference for popular items, which ranks them for a stranger.
    biases: ClassVar[bool] = True

    regularization: float
    confidence: float
    count_power: float
    half_life: float
    trend: float
    typical_count: float
    now: float
    # Strengths are divided by this, so that their mean is 1 whatever the settings.
    mean_strength: float = 1.0

    @classmethod
    def of(cls, settings: dict[str, Any], facts: EventStatistics) -> Self:
        given = [float(settings[name]) for name in TUNED]
        raw = cls(*given, facts.typical_count, facts.now)  # type: ignore[call-arg]
        strengths = raw.strengths(facts.events.values, facts.events.times)
        total = strengths.sum(dtype=np.float64) if len(strengths) else float(len(facts.events))
        return dataclasses.replace(
            raw, mean_strength=float(facts.group.all_reduce(total)) / facts.pairs
        )

    def strengths(self, counts: Array | None, times: Array | None) -> Array:
        """Of pairs with counts above 0. It is empty if all are 1."""
        strengths = None
        if counts is not None and self.count_power:
            with np.errstate(over="ignore"):
                ratios = (counts / np.float32(self.typical_count)).clip(
                    1 / _COUNT_RANGE, _COUNT_RANGE
                )
            strengths = ratios ** np.float32(self.count_power)
        if times is not None and self.half_life:
            with np.errstate(over="ignore"):
                halvings = ((self.now - times) / DAY / self.half_life).clip(0, 100)
            decay = np.float32(_OLDEST) + np.exp2(-halvings.astype(np.float32))
            strengths = decay if strengths is None else strengths * decay
        if strengths is None:
            return _ALL_ONES
        return read_only(strengths / np.float32(self.mean_strength))

    def item_boosts(self, facts: EventStatistics) -> Array | None:
        """What scores are multiplied by, so that they follow what is popular now, rather than what
        was in training (Steck, 2019)."""
        if not self.trend or facts.recent is None:
            return None
        events = facts.events
        strengths = self.strengths(events.values, events.times)
        trained = np.bincount(
            events.indices, strengths if len(strengths) else None, events.num_items
        )
        trained = facts.group.all_reduce(trained.astype(np.float64))
        rise = (facts.recent + _TREND_PRIOR) / (trained + _TREND_PRIOR)
        return (rise**self.trend).astype(np.float32)

    def meta(self) -> dict[str, Any]:
        return {"als": dataclasses.asdict(self)}

    @classmethod
    def read(cls, meta: dict[str, Any]) -> Self:
        read = cls(**{name: float(value) for name, value in meta["als"].items()})
        divisors = read.regularization, read.confidence, read.typical_count, read.mean_strength
        if not all(0 < each < math.inf for each in divisors):
            raise ValueError
        return read
