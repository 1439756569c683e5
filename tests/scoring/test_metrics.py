import math

import numpy as np
import pytest
from scipy.stats import rankdata
from sklearn import metrics as reference

from graphmill.scoring import metrics


@pytest.mark.parametrize("seed", range(3))
def test_auc_log_loss_and_spearman_equal_the_usual_ones_with_ties(seed):
    random = np.random.default_rng(seed)
    labels = random.choice([-1, 1], 300)
    chances = (random.integers(2, 9, 300) + labels) / 10
    others = chances.round(0) + random.integers(0, 3, 300)
    assert metrics.auc(labels, chances) == pytest.approx(reference.roc_auc_score(labels, chances))
    assert metrics.log_loss(labels, chances) == pytest.approx(reference.log_loss(labels, chances))
    assert metrics.spearman(chances, others) == pytest.approx(
        np.corrcoef(rankdata(chances), rankdata(others))[0, 1]
    )


def test_undefined_scores_are_nan_and_certain_mistakes_are_finite():
    assert math.isnan(metrics.auc([1, 1], [0.2, 0.3]))
    assert math.isnan(metrics.auc([0, 1], [0.2, np.nan]))
    assert math.isnan(metrics.spearman(np.ones(3), np.arange(3)))
    assert metrics.log_loss([1], [0.0]) == pytest.approx(-math.log(1e-7))


def test_a_hit_must_beat_the_kth_negative_not_tie_it():
    positive, negative = np.array([9, 5, 4, 0]), np.array([1, 8, 5])
    assert [metrics.hits_at_k(positive, negative, k) for k in (1, 2, 3, 4)] == [0.25, 0.25, 0.75, 1]


def test_ranking_scores_equal_scikit_learns():
    random = np.random.default_rng(0)
    scores, relevant = random.random((40, 25)), random.random((40, 25)) < 0.1
    ranked, asked = np.argsort(-scores)[:, :5], relevant.any(axis=1)
    rows = np.append(0, relevant.sum(axis=1).cumsum()), relevant.nonzero()[1]
    assert not asked.all()
    expected = reference.ndcg_score(relevant[asked], scores[asked], k=5)
    assert metrics.ndcg_at_k(ranked, *rows) == pytest.approx(expected)
    found = np.take_along_axis(relevant, ranked, 1).sum(axis=1)[asked] / relevant[asked].sum(axis=1)
    assert metrics.recall_at_k(ranked, *rows) == pytest.approx(found.mean())


def test_padding_is_never_a_hit():
    ranked = np.array([[0, 1], [-1, -1]])
    assert metrics.recall_at_k(ranked, np.array([0, 1, 2]), np.array([1, 0])) == 0.5
