"""The settings of implicit ALS. Those left at None are chosen from the data."""

from dataclasses import dataclass

from graphmill.base.settings import setting
from graphmill.training.settings import TrainingSettings

# Each epoch takes two eigendecompositions of rank x rank.
_WIDEST = 4096


@dataclass(frozen=True, kw_only=True)
class AlsSettings(TrainingSettings):
    rank: int | None = setting(
        None,
        "Length of each user's and item's vector; for ALS, by default 32 to 384, by the data.",
        at_least=1,
        at_most=_WIDEST,
    )
    epochs: int = setting(6, "Passes over the data; for ratings, by default tuned.", at_least=1)
    regularization: float | None = setting(
        None,
        "L2 penalty, for each vector with ALS and for each rating with SGD; by default, tuned.",
        at_least=1e-6,
        at_most=1e12,
    )
    confidence: float | None = setting(
        None,
        "How much more a typical event weighs than a pair without one; by default, tuned.",
        at_least=1e-3,
        at_most=1e6,
    )
    count_power: float | None = setting(
        None,
        "A pair weighs as its count to this power, so 0 ignores counts; by default, tuned.",
        at_least=0,
        at_most=1,
    )
    half_life: float | None = setting(
        None,
        "Days in which an event's weight halves, or 0 for never; by default, tuned.",
        at_least=0,
    )
    trend: float | None = setting(
        None,
        "How far to favour items whose share of the events is rising; by default, tuned.",
        at_least=0,
        at_most=2,
    )
    inner_steps: int = setting(2, "Conjugate-gradient steps for a vector, each epoch.", at_least=1)
    k: int = setting(10, "Length of the lists that recall and NDCG score.", at_least=1)
