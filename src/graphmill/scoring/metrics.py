"""Scores of predictions and rankings. One that the data leaves undefined is NaN."""

import math
from typing import Any

import numpy as np

from graphmill.base.arrays import Array


def auc(labels: Any, scores: Any) -> float:
    """The chance that a positive (label above 0) outscores a negative; a tie counts half."""
    is_positive, scores = np.asarray(labels) > 0, np.asarray(scores)
    positive, negative = np.sort(scores[is_positive]), np.sort(scores[~is_positive])
    if not len(positive) or not len(negative) or np.isnan(scores).any():
        return math.nan
    below = (np.searchsorted(negative, positive, side).mean() for side in ("left", "right"))
    return float(sum(below) / (2 * len(negative)))


def log_loss(labels: Any, probabilities: Any, weights: Array | None = None) -> float:
    """The mean negative log likelihood. Probabilities are kept 1e-7 away from 0 and 1."""
    chance = np.clip(np.asarray(probabilities, np.float64), 1e-7, 1 - 1e-7)
    losses = -np.log(np.where(np.asarray(labels) > 0, chance, 1 - chance))
    return _mean(losses) if weights is None else float(np.average(losses, weights=weights))


def hits_at_k(positive: Array, negative: Array, k: int) -> float:
    """The share of positive scores above the k-th best negative one, as OGB defines it."""
    bar = np.partition(negative, -k)[-k] if len(negative) >= k else -np.inf
    return _mean(positive > bar)


def recall_at_k(ranked: Array, indptr: Array, relevant: Array) -> float:
    """The mean share of a query's relevant items that are in its row of `ranked`.

    `ranked` is (queries, k), best first, with -1 for no answer. Query i's distinct relevant items
    are `relevant[indptr[i]:indptr[i + 1]]`; a query with none is left out.
    """
    hits, wanted = _hits(ranked, indptr, relevant)
    return _mean(hits.sum(axis=1) / wanted)


def ndcg_at_k(ranked: Array, indptr: Array, relevant: Array) -> float:
    """Normalised discounted cumulative gain, with gains of 1. Arguments as for `recall_at_k`."""
    hits, wanted = _hits(ranked, indptr, relevant)
    if not (k := hits.shape[1]):
        return math.nan
    discounts = 1 / np.log2(np.arange(2, k + 2))
    return _mean(hits @ discounts / discounts.cumsum()[np.minimum(wanted, k) - 1])


def f1_scores(truth: Array, predicted: Array, correct: Array) -> tuple[float, float]:
    """Micro- and Macro-F1 from each class's counts of true, predicted and correct labels.

    A class that is neither true nor predicted anywhere has no F1, and is left out of the mean.
    """
    either = truth + predicted
    present = either > 0
    return float(2 * correct.sum() / either.sum()), _mean(2 * correct[present] / either[present])


def spearman(first: Array, second: Array) -> float:
    """The correlation of ranks, where tied values share their mean rank."""
    from scipy.stats import spearmanr

    if len(first) < 2 or not np.ptp(first) or not np.ptp(second):
        return math.nan  # as SciPy gives, but without its warning
    return float(spearmanr(first, second).statistic)


def _hits(ranked: Array, indptr: Array, relevant: Array) -> tuple[Array, Array]:
    """Which answers are relevant, and how many could be, for the queries that have any."""
    wanted, relevant = np.diff(indptr), relevant[indptr[0] : indptr[-1]]
    width = int(max(ranked.max(initial=0), relevant.max(initial=0))) + 1
    starts = np.arange(len(ranked), dtype=np.int64) * width
    hits = np.isin(starts[:, None] + ranked, np.repeat(starts, wanted) + relevant) & (ranked >= 0)
    return hits[wanted > 0], wanted[wanted > 0]


def _mean(values: Array) -> float:
    return float(values.mean()) if len(values) else math.nan
