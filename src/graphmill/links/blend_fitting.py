"""Fits a plain graph's `Blend` on the validation edges, which the vectors have never seen, against
pairs that are not linked."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from graphmill.base.arrays import Array
from graphmill.base.threads import one_blas_thread
from graphmill.links.blend import PRIOR_WEIGHTS, Blend
from graphmill.links.edges import LinkData
from graphmill.links.scorers import VectorScorer
from graphmill.links.scores import unlinked_like
from graphmill.links.settings import LinkSettings
from graphmill.links.timeline import Timeline
from graphmill.links.warm_start import LinkStart
from graphmill.scoring.adjacency import Adjacency
from graphmill.scoring.metrics import auc

_UNLINKED_PER_EDGE = 10
_RIDGE, _NEWTON_STEPS = 3.0, 50


class FittedBlend(NamedTuple):
    weights: Array
    activity: Array | None
    scores: dict[str, float]


def fit_blend(
    scorer_of: Callable[[Array], VectorScorer],
    data: LinkData,
    start: LinkStart | None,
    timeline: Timeline | None,
    settings: LinkSettings,
) -> FittedBlend:
    """`scorer_of` gives the vectors of some ascending nodes."""
    edges, now = data.validation, data.adjacency
    unlinked = unlinked_like(edges.repeat(_UNLINKED_PER_EDGE, axis=0), [now], settings.seed)
    if not len(unlinked):
        older = start.older.parts if start else None
        inherited = older.blend if older and older.activity is None else None
        return FittedBlend(PRIOR_WEIGHTS if inherited is None else inherited, None, {})
    pairs = np.vstack([edges, unlinked])
    vectors, is_edge = scorer_of(np.unique(pairs[:, ::2])), np.arange(len(pairs)) < len(edges)
    # An edge is judged by all the others; but one of a timed graph, by what came before it. A warm
    # start has the times of only the new edges.
    blend, left_out, activity = Blend(vectors, now, None, PRIOR_WEIGHTS), is_edge, None
    if timeline and not start:
        earlier, until = timeline.before(edges[-1])
        past, left_out = Adjacency(earlier, settings.threads), np.zeros_like(is_edge)
        blend = Blend(vectors, past, timeline.activity(until), PRIOR_WEIGHTS)
        activity = timeline.activity(len(timeline.events))
    features, seen, (sources, _, targets) = (
        blend.features(pairs, left_out),
        blend.adjacency,
        pairs.T,
    )
    weights = _logistic_regression(features.astype(np.float64), is_edge).astype(np.float32)
    degrees = seen.degrees(sources) - left_out, seen.degrees(targets, backwards=True) - left_out
    scores = {
        "": features @ weights,
        "degree_product_": degrees[0] * degrees[1],
        "adamic_adar_": seen.overlap(sources, targets)[:, 1],
    }
    aucs = {f"validation_{name}auc": auc(is_edge, each) for name, each in scores.items()}
    return FittedBlend(weights, activity, aucs)


def _logistic_regression(x: Array, is_edge: Array) -> Array:
    """By Newton's method, with a ridge towards the prior."""
    signs, ridge = np.where(is_edge, -1.0, 1.0), _RIDGE * x.var(axis=0) + 1e-6
    weights, prior = np.zeros(x.shape[1]), PRIOR_WEIGHTS

    def loss(at: Array) -> float:
        return np.logaddexp(0, signs * (x @ at)).sum() + ridge @ (at - prior) ** 2 / 2

    with one_blas_thread():
        for _ in range(_NEWTON_STEPS):
            wrong, before = np.exp(-np.logaddexp(0, -signs * (x @ weights))), loss(weights)
            curvature = (x.T * (wrong * (1 - wrong))) @ x + np.diag(ridge)
            gradient = x.T @ (signs * wrong) + ridge * (weights - prior)
            step = np.linalg.solve(curvature, gradient)
            if not gradient @ step > 1e-6:
                break
            while loss(weights - step) > before:
                step /= 2
            weights -= step
    return weights
