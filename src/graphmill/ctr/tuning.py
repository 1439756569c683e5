"""Chooses a factorisation machine's penalty, by short runs that are scored on held-out rows."""

import contextlib
import dataclasses
import math

from graphmill.base.threads import parallel_map
from graphmill.ctr.fm import FactorizationMachine
from graphmill.ctr.job import ClickData, ClickJob
from graphmill.ctr.settings import ClickSettings

USUAL_PENALTY = 0.03
_PENALTIES = (0.001, 0.003, 0.01, 0.03, 0.1, 0.3)
_MOST_EPOCHS = 30


def best_penalty(
    settings: ClickSettings,
    data: ClickData,
    machine: FactorizationMachine,
    bias: float,
    share: float,
) -> float:
    """`data` is in memory, and is that `share` of the log.

    The penalty must outweigh the noise in a pair's mean gradient, which falls with the root of the
    rows. So what is best for a sample is scaled down for the whole.
    """

    def trial(penalty: float) -> float:
        alone = dataclasses.replace(
            settings, regularization=penalty, threads=1, group=None, min_count=1, max_memory=None
        )
        job, losses = ClickJob(alone, data, machine, alone.new_table(None), bias), [math.inf]
        with contextlib.closing(job):
            for epoch in range(min(settings.epochs or _MOST_EPOCHS, _MOST_EPOCHS)):
                results = job.train(epoch, range(job.chunks_per_epoch or 0))
                if not math.isfinite(loss := sum(result.loss for result in results)):
                    break
                losses.append(job.score(epoch, loss)["validation_logloss"])
                if min(losses[-job.patience :]) > min(losses):
                    break
        return min(losses)

    losses = parallel_map(trial, _PENALTIES, settings.threads)
    return float(f"{_PENALTIES[losses.index(min(losses))] * math.sqrt(share):.2g}")
