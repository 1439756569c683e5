"""Chooses a short log's learning rate and then its penalty, by trials on its validation rows."""

import contextlib
import math
from collections.abc import Sequence
from dataclasses import replace

from graphmill.base.errors import DivergedError
from graphmill.base.threads import parallel_map
from graphmill.ctr.fm import FactorizationMachine
from graphmill.ctr.job import ClickData, ClickJob
from graphmill.ctr.settings import MOST_EPOCHS, USUAL_RATE, ClickSettings
from graphmill.training.loop import run_trial

# A learning rate and a penalty. Logistic regression has no penalty.
Choice = tuple[float, float | None]

_RATES = {"fm": (USUAL_RATE, 0.15, 0.07), "lr": (USUAL_RATE, 1.0)}
_PENALTIES = (0.03, 0.3, 0.1, 0.01, 0.003)
# A long log's features recur more often, so their vectors need less.
_LONG_LOG_PENALTY = 0.01


def _scaled(penalty: float, click_rate: float) -> float:
    """Gradients shrink with the label's variance, so rare clicks need a smaller penalty."""
    return float(f"{penalty * min(max(10 * click_rate * (1 - click_rate), 1e-3), 1):.2g}")


def candidates(
    settings: ClickSettings, click_rate: float, is_long: bool
) -> tuple[list[float], Sequence[float | None]]:
    """Learning rates and penalties, the usual one first. One that is given stands alone."""
    rates = [settings.learning_rate] if settings.learning_rate else [*_RATES[settings.method]]
    if settings.regularization is not None or settings.method == "lr":
        return rates, [settings.regularization]
    usual = [_LONG_LOG_PENALTY] if is_long else _PENALTIES
    return rates, [_scaled(penalty, click_rate) for penalty in usual]


def best_choice(
    rates: Sequence[float],
    penalties: Sequence[float | None],
    settings: ClickSettings,
    data: ClickData,
    machine: FactorizationMachine,
    bias: float,
) -> Choice:
    """Trials run side by side, each on one thread. `data` is in memory."""
    epochs = min(settings.epochs or MOST_EPOCHS, MOST_EPOCHS)
    alone = replace(settings, epochs=epochs, threads=1, group=None, min_count=1, max_memory=None)
    losses: dict[Choice, float] = {}

    def trial(choice: Choice) -> float:
        tried = replace(alone, learning_rate=choice[0], regularization=choice[1])
        job = ClickJob(tried, data, machine, tried.new_table(None), bias)
        with contextlib.closing(job), contextlib.suppress(DivergedError):
            return min(epoch["validation_logloss"] for epoch in run_trial(tried, job))
        return math.inf

    def best_of(choices: list[Choice]) -> Choice:
        if len(choices) == 1:
            return choices[0]
        new = [choice for choice in choices if choice not in losses]
        losses.update(zip(new, parallel_map(trial, new, settings.threads), strict=True))
        return min(choices, key=losses.__getitem__)

    rate = best_of([(rate, penalties[0]) for rate in rates])[0]
    return best_of([(rate, penalty) for penalty in penalties])
