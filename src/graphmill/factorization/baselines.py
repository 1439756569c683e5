"""What a recommender has to beat: popularity, recent popularity, and the biases alone.

Each function is collective, and takes this rank's users' pairs.
"""

import math
from dataclasses import replace

import numpy as np

from graphmill.base.arrays import Array
from graphmill.base.threads import parallel_map
from graphmill.distributed.group import Group
from graphmill.factorization.dataset import quantile
from graphmill.factorization.factors import Factors
from graphmill.factorization.ratings import Ratings
from graphmill.graph.csr import row_spans
from graphmill.kernels import cpu

# A user's and an item's bias are shrunk as if each had so many more ratings, all at the mean.
USUAL_PRIORS = 5.0, 5.0
_BIAS_PASSES, _BIAS_TASKS = 6, 16
# An event's weight in recent popularity halves over the time that this share of them took.
_RECENT_SHARE = 1 / 32


def latest_time(group: Group, times: Array) -> float:
    """Not quite the latest, which may be a slip or a placeholder far in the future."""
    times = times[times > -np.inf]
    early, late = quantile(group, times, 0.01), quantile(group, times, 0.95)
    return quantile(group, times[times <= 2 * late - early] if late > early else times, 0.999)


def recent_popularity(group: Group, events: Ratings) -> Array | None:
    """Each item's pairs, the latest weighing most, scaled to add up to the number of pairs.
    None unless there are several times."""
    if events.times is None or math.isnan(now := latest_time(group, events.times)):
        return None
    ages = (now - events.times).clip(0)
    half_life = quantile(group, ages[(ages > 0) & (ages < np.inf)], _RECENT_SHARE)
    if math.isnan(half_life):
        return None
    weights = np.bincount(events.indices, np.exp2(-ages / half_life), events.num_items)
    weights = group.all_reduce(weights.astype(np.float64))
    return weights * (group.total(len(events)) / weights.sum())


def ranking_by(scores: Array, users: int) -> Factors:
    """A model that gives every user these scores."""
    return _without_vectors(np.zeros(users), scores, 0.0)


def biases_alone(
    group: Group, ratings: Ratings, mean: float, priors: tuple[float, float], threads: int | None
) -> Factors:
    """The mean plus a bias for each user and item, by alternating ridge regression."""
    users, items = np.zeros(ratings.num_users), np.zeros(ratings.num_items)
    counts = group.all_reduce(ratings.item_counts)
    tasks = row_spans(ratings.indptr, max(1 << 18, len(ratings) // _BIAS_TASKS))

    def fit_users(span: tuple[int, int]) -> Array:
        left = np.zeros_like(items)
        csr = ratings.indptr[span[0] : span[1] + 1], ratings.indices, ratings.values
        cpu.factorize.fit_user_biases(csr, mean, priors[0], users[slice(*span)], items, left)
        return left

    for _ in range(_BIAS_PASSES):
        left = sum(parallel_map(fit_users, tasks, threads), np.zeros_like(items))
        items[:] = group.all_reduce(left) / (counts + priors[1])
    return _without_vectors(users, items, mean)


def _without_vectors(user_biases: Array, item_biases: Array, mean: float) -> Factors:
    users, items = (np.zeros((len(each), 1), np.float32) for each in (user_biases, item_biases))
    biases = user_biases.astype(np.float32), item_biases.astype(np.float32)
    return Factors(users, items, *biases, dim=1, mean=mean, offset=mean)


def blended(
    model: Factors, biases: Factors, share: float, items: Array | slice, still: tuple[Array, Array]
) -> Factors:
    """Predicts `share` of what `model` does, and the rest of what `biases` do. `model` has only
    these `items` of theirs. The users and items marked in `still` have blended biases already."""

    def mixed(ours: Array, theirs: Array, is_still: Array) -> Array:
        return np.where(is_still, ours, ours * np.float32(share) + theirs * np.float32(1 - share))

    return replace(
        model,
        items=model.items * np.float32(share),
        user_biases=mixed(model.user_biases, biases.user_biases, still[0]),
        item_biases=mixed(model.item_biases, biases.item_biases[items], still[1][items]),
    )
