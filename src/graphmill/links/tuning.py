"""Chooses the penalty by short trials, which are scored on the validation edges.

The best penalty differs thirtyfold between data sets, and it matters more than any other setting.
"""

import contextlib
import dataclasses
from collections.abc import Callable

import numpy as np

from graphmill.base.messages import log
from graphmill.links.job import NEGATIVES, LinkJob, LinkRun
from graphmill.links.settings import LinkSettings
from graphmill.training.loop import run_trial

# Where the search begins, and what serves without one.
_USUAL = {"complex": 0.05, "distmult": 0.05, "transe": 0.0125, "rotate": 0.0125}
# A trial trains about so many edges, in at most so many epochs. Larger graphs are not tuned.
_TRIAL_EDGES, _TRIAL_EPOCHS, _MOST_TO_TUNE = 1_000_000, 20, 3_000_000
_MOST_STEPS, _FEW_EDGES = 5, 20_000
# A few epochs favour a weaker penalty than the whole run wants, so that must win by this share.
_SHORT_TRIAL_MARGIN = 0.05


def choose_penalty(settings: LinkSettings, run: LinkRun) -> float:
    graph, best = run.data.graph, _USUAL[run.function.name]
    if run.validation is None or max(graph.num_edges, 3 * graph.num_nodes) > _MOST_TO_TUNE:
        return best
    epochs = min(max(round(_TRIAL_EDGES / graph.num_edges), 1), _TRIAL_EPOCHS, settings.epochs)
    short = dataclasses.replace(settings, epochs=epochs, negative=settings.negative or NEGATIVES)
    is_typed, scores = run.data.adjacency.is_typed, {}

    def tried(penalty: float) -> float:
        if penalty not in scores:
            with contextlib.closing(LinkJob(short, run, penalty, trial=True)) as job:
                run_trial(short, job)
                ranks = job.validation_ranks()
            # A plain graph's blend can use a middling rank too, which MRR hardly sees.
            scores[penalty] = np.log(np.mean(1 / ranks)) if is_typed else -np.mean(np.log(ranks))
        return float(scores[penalty])

    log.info(f"Choosing the penalty on {len(run.data.validation):,} validation edges.")
    if graph.num_edges <= _FEW_EDGES:
        best = _best_of_ladder(tried, best)
    else:
        best = _climbed(tried, best, _SHORT_TRIAL_MARGIN * (epochs < _TRIAL_EPOCHS // 2))
    log.info(f"Chose the penalty {best:g} in {len(scores)} trials.")
    return best


def _climbed(tried: Callable[[float], float], best: float, margin: float) -> float:
    """Doubles it or halves it, for as long as that helps."""
    for factor, needed in ((2, 0), (0.5, margin)):
        for _ in range(_MOST_STEPS):
            if tried(best * factor) <= tried(best) + needed:
                break
            best *= factor
    return best


def _best_of_ladder(tried: Callable[[float], float], usual: float) -> float:
    """Few validation edges give noisy scores, so each is averaged with its neighbours'."""
    ladder = [usual * 2**step for step in range(-_MOST_STEPS, 4)]
    scores = np.pad([*map(tried, ladder)], 1, "edge")
    return ladder[int(np.convolve(scores, [1, 2, 1], "valid").argmax())]
