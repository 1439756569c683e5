"""Chooses ALS's settings: a first guess from the data's shape, then a search from there."""

import dataclasses
import functools
import math
from typing import Any

import numpy as np

from graphmill.base.messages import log
from graphmill.factorization.als.job import AlsJob
from graphmill.factorization.als.objective import TUNED, AlsObjective, EventStatistics
from graphmill.factorization.als.pairs import BothSides
from graphmill.factorization.als.settings import AlsSettings
from graphmill.factorization.dataset import Dataset, quantile
from graphmill.factorization.read import DAY
from graphmill.factorization.scoring import Evaluation, matched_to_itself
from graphmill.factorization.tuning import Choice, Tuning, climb, trial_data
from graphmill.training.loop import run_trial

_MOST_PAIRS, _TRIAL_EPOCHS, _MOST_TRIALS = 1 << 20, 4, 30
_HIGHEST_RANK, _TRIAL_RANK = 384, 128
# Lists of at least this length are ranked for so many users. A smaller gain is mostly noise.
_SHORTEST_LIST, _RANKED_USERS, _MARGIN = 20, 4000, 0.004
# The penalty, the confidence and the half-life go in steps from their first guess.
_LADDERS: dict[str, list[Any]] = {
    "trend": [0.0, 0.25, 0.5, 0.75, 1.0, 1.25, 1.5],
    "regularization": [1.6**step for step in range(-8, 7)],
    "confidence": [3.0**step for step in range(-3, 4)],
    "half_life": [0.0, 1 / 4, 1 / 16, 1 / 64],
    "count_power": [0.0, 0.25, 0.5],
}
_FIRST: Choice = {
    "trend": 0.0,
    "regularization": 1.0,
    "confidence": 1.0,
    "half_life": 0.0,
    "count_power": 0.25,
}


def usual_rank(pairs: int, users: int, items: int) -> int:
    """Grows as the root of the pairs, within about 8 GB of vectors."""
    wanted = min(math.sqrt(pairs) / 2, min(users, items) / 8, 2**31 / (users + items))
    return int(np.clip(32 * round(wanted / 32), 32, _HIGHEST_RANK))


class _Scale:
    """Turns a place on the ladders into settings for some data, so that a sample's serves all."""

    def __init__(self, data: Dataset, facts: EventStatistics) -> None:
        events, group = data.ratings, data.group
        degrees = np.diff(events.indptr).astype(np.float64)
        squares, users = group.all_reduce([np.square(degrees).sum(), np.count_nonzero(degrees)])
        cells = users * np.count_nonzero(facts.item_counts)
        # The events together start with a fortieth of the weight of all pairs.
        self._confidence = float(np.clip(cells / facts.pairs / 40, 1, 50))
        # The largest singular value, were users and items paired at random. The penalty takes
        # directions below a share of it for noise.
        item_squares = np.square(facts.item_counts.astype(np.float64)).sum()
        self._penalty = 0.15 * math.sqrt(squares * item_squares) / facts.pairs
        self._days = 0.0
        if facts.recent is not None and events.times is not None:
            first = quantile(group, events.times[events.times > -np.inf], 0.01)
            self._days = (facts.now - first) / DAY

    def settings(self, place: Choice, given: Choice) -> Choice:
        confidence = given.get("confidence", self._confidence * place["confidence"])
        # The best penalty grows with the confidence, so the two can be searched one at a time.
        penalty = self._penalty * place["regularization"] * (1 + confidence) ** 0.6
        found = {"regularization": penalty, "confidence": confidence}
        found["half_life"] = self._days * place["half_life"]
        return place | {name: float(f"{x:.3g}") for name, x in found.items()} | given


def tuned(settings: AlsSettings, data: Dataset, facts: EventStatistics) -> Tuning:
    """Chooses the settings that are None, unless the data lacks the counts or times they need."""
    given = {name: getattr(settings, name) for name in TUNED if getattr(settings, name) is not None}
    place = _FIRST | ({"count_power": 0.0} if data.ratings.values is None else {})
    moot = ["count_power"] if data.ratings.values is None else []
    moot += ["half_life", "trend"] if facts.recent is None else []
    by_time, scores = facts.recent is not None, dict[str, float]()
    if (open_names := set(TUNED) - {*given, *moot}) and (
        trial := trial_data(data, _MOST_PAIRS, settings.seed, by_time)
    ):
        open_names -= {"half_life", "trend"} if trial.ratings.times is None else set()
        place, scores = _search(settings, trial, place, open_names, given, facts.pairs)
    found = _Scale(data, facts).settings(place, given)
    chosen = {name: found[name] for name in TUNED if name not in (*given, *moot)}
    return Tuning(chosen, facts.pairs, scores)


def _search(
    settings: AlsSettings, data: Dataset, start: Choice, names: set[str], given: Choice, pairs: int
) -> tuple[Choice, dict[str, float]]:
    """The best place on the ladders of these `names`, and its scores. All the data has `pairs`."""
    rank = settings.rank
    assert data.validation is not None and rank is not None
    facts, sides = EventStatistics(data), BothSides.of(data, settings.threads)
    scale, held_out = _Scale(data, facts), matched_to_itself(data.validation)
    if "regularization" in given:  # singular values grow as the root of the users
        given = given | {"regularization": given["regularization"] * (facts.pairs / pairs) ** 0.5}
    short = dataclasses.replace(settings, epochs=min(settings.epochs, _TRIAL_EPOCHS))
    unscored = dataclasses.replace(data, validation=None)

    def evaluation(k: int) -> Evaluation:
        return Evaluation(held_out, data.ratings, data.group, k, settings.threads)

    @functools.lru_cache(maxsize=3)
    def trained(rank: int, *values: tuple[str, float]) -> AlsJob:
        objective, sized = (
            AlsObjective.of(dict(values), facts),
            dataclasses.replace(short, rank=rank),
        )
        job = AlsJob(sized, objective, unscored, facts, sides, Tuning())
        run_trial(short, job)
        return job

    def model(place: Choice) -> AlsJob:
        values = scale.settings(place, given)
        return trained(values.pop("rank"), *(values | {"trend": 0.0}).items()).with_trend(
            values["trend"]
        )

    def score(place: Choice) -> float:
        ndcg = judge.ranking(model(place).subsets(), _RANKED_USERS)["ndcg"]
        tried = Tuning({name: scale.settings(place, given)[name] for name in ("rank", *ladders)})
        log.info(f"Trial of {tried.summary()}: NDCG at {judge.k} {ndcg:.4f}")
        return ndcg

    judge = evaluation(max(settings.k, _SHORTEST_LIST))
    ladders = {name: ladder for name, ladder in _LADDERS.items() if name in names}
    best = climb(ladders, start | {"rank": min(rank, _TRIAL_RANK)}, score, _MARGIN, _MOST_TRIALS)
    if rank > _TRIAL_RANK and "regularization" in ladders:
        # Longer vectors like the same settings, except that they may need a higher penalty.
        higher = [step for step in ladders["regularization"] if step >= best["regularization"]]
        best = climb(
            {"regularization": higher}, best | {"rank": rank}, score, _MARGIN, _MOST_TRIALS
        )
    scores = evaluation(settings.k).with_baselines(model(best).subsets(), None, _RANKED_USERS)
    kept = [name for name in scores if name.endswith(("recall", "ndcg"))]
    return best, {f"validation_{name}": scores[name] for name in kept}
