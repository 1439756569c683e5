"""Scores of a click model: beside the base rate's, by how likely a click seemed, and by column."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from graphmill.base.arrays import Array
from graphmill.base.threads import parallel_map
from graphmill.ctr.features import ColumnRule, FeatureMaker
from graphmill.ctr.fm import FactorizationMachine, probabilities
from graphmill.ctr.rows import PackedRows
from graphmill.scoring.metrics import auc, log_loss
from graphmill.table.table import EmbeddingTable

_GROUPS = 10
# A column gives the label away if, alone, it reaches this AUC on rows that it has not seen.
_TELLING_AUC = 0.99
_LEAST_ROWS, _LEAST_OF_A_LABEL = 200, 10


@dataclass(frozen=True)
class Diagnosis:
    """What the report shows, measured on the rows that `rows` names."""

    rows: str = ""
    scores: dict[str, float] = field(default_factory=dict)
    # For each tenth of the rows, from the least likely: the mean prediction and the click rate.
    calibration: list[list[float]] = field(default_factory=list)
    # How far the log loss rises when a column is shuffled among the rows, the highest first.
    importance: dict[str, float] = field(default_factory=dict)

    def stored(self) -> dict[str, Any]:
        scores = {name: value for name, value in self.scores.items() if not math.isnan(value)}
        return vars(self) | {"scores": scores, "importance": list(self.importance.items())}

    @classmethod
    def from_stored(cls, stored: Mapping[str, Any]) -> "Diagnosis":
        scores, importance = (
            {str(name): float(value) for name, value in dict(stored[part]).items()}
            for part in ("scores", "importance")
        )
        calibration = [[float(mean), float(rate)] for mean, rate in stored["calibration"]]
        return cls(str(stored["rows"]), scores, calibration, importance)


def _weighted_auc(labels: Array, chances: Array, weights: Array) -> float:
    if not np.ptp(weights):
        return auc(labels, chances)
    places = np.unique(chances, return_inverse=True)[1]
    return binned_auc(*(np.bincount(places, weights * (labels == label)) for label in (0, 1)))


def binned_auc(misses: Array, clicks: Array) -> float:
    """From the weight of each label at each score, the lowest first."""
    pairs = misses.sum() * clicks.sum()
    return float(clicks @ (misses.cumsum() - misses / 2) / pairs) if pairs else math.nan


def scores_of(labels: Array, chances: Array, weights: Array) -> dict[str, float]:
    """Over the rows that have labels. The base rate predicts their click rate for every row."""
    known = ~np.isnan(labels) & (weights > 0)
    if not known.any():
        return {}
    labels, chances, weights = labels[known], chances[known], weights[known].astype(np.float64)
    rate = float(np.average(labels, weights=weights))
    return {
        "auc": _weighted_auc(labels, chances, weights),
        "logloss": log_loss(labels, chances, weights),
        "base_rate_auc": 0.5,
        "base_rate_logloss": log_loss(labels, np.full(len(labels), rate), weights),
        "base_rate": rate,
        "mean_prediction": float(np.average(chances, weights=weights)),
    }


def base_rate_loss(labels: Array, weights: Array) -> float:
    return scores_of(labels, labels, weights).get("base_rate_logloss", math.nan)


def shift_to_rate(logits: Array, weights: Array, rate: float, shift: float) -> float:
    """What to add to every logit, so that the mean prediction is `rate`. By Newton's method,
    from `shift`."""
    for _ in range(20):
        chances = probabilities(logits.astype(np.float64) + shift)
        error = np.average(chances, weights=weights) - rate
        if not abs(error) > 1e-4 * min(rate, 1 - rate):
            break
        slope = np.average(chances * (1 - chances), weights=weights)
        shift -= float(np.clip(error / max(slope, 1e-12), -1, 1))
    return shift


def calibration_of(labels: Array, chances: Array, weights: Array) -> list[list[float]]:
    order = np.argsort(chances, kind="stable")
    groups = np.array_split(order[weights[order] > 0], _GROUPS)
    return [
        [float(np.average(each[group], weights=weights[group])) for each in (chances, labels)]
        for group in groups
        if len(group)
    ]


def importance_of(
    table: EmbeddingTable,
    machine: FactorizationMachine,
    bias: float,
    rules: Sequence[ColumnRule],
    rows: PackedRows,
    weights: Array,
) -> dict[str, float]:
    """Permutation importance, of shuffled `rows`: each takes the next one's cell.

    A column enters the logit through its own terms and the sum of its vectors, so exchanging those
    spares scoring every row again for every column.
    """
    samples = FeatureMaker(rules)(rows)
    logits, sums = machine.forward(table, samples, bias)
    loss = log_loss(samples.labels, probabilities(logits), weights)
    rises = {}
    for at, rule in enumerate(rules):
        if rule.kind != "unused":
            features = FeatureMaker(rules, only=at, crossed=True)
            own, vectors = machine.forward(table, features(rows), 0.0)
            if features.columns > len(rule.recipes()):  # a cross keeps the row's other cell
                other, theirs = machine.forward(table, features(rows.with_rolled(at)), 0.0)
            else:
                other, theirs = np.roll(own, 1), np.roll(vectors, 1, axis=0)
            paired = np.einsum("ij,ij->i", theirs - vectors, sums - vectors)
            chances = probabilities(logits + other - own + machine.pairs * paired)
            rises[rule.name] = log_loss(samples.labels, chances, weights) - loss
    return dict(sorted(rises.items(), key=lambda item: -item[1]))


def telling_columns(
    rules: Sequence[ColumnRule], rows: PackedRows, threads: int | None
) -> dict[str, float]:
    """The columns that alone all but decide the label of shuffled `rows`, with their AUC.

    Click rates by feature are counted in one half of the rows, and tried on the other.
    """
    labels, half = rows.labels_and_weights()[0], len(rows) // 2
    clicks = np.count_nonzero(labels[half:])
    rarer = min(clicks, len(rows) - half - clicks)
    if len(rules) < 2 or len(rows) < _LEAST_ROWS or rarer < _LEAST_OF_A_LABEL:
        return {}

    def score(at: int) -> float:
        samples = FeatureMaker(rules, only=at)(rows)
        keys, places = np.unique(samples.keys, return_inverse=True)
        owners = np.repeat(np.arange(len(rows)), np.diff(samples.offsets))
        seen, rate = slice(samples.offsets[half]), labels.mean()
        counts = np.bincount(places[seen], minlength=len(keys))
        rates = (np.bincount(places[seen], labels[owners[seen]], len(keys)) + rate) / (counts + 1)
        lifts = np.log(rates / (1 - rates)) - math.log(rate / (1 - rate))
        return auc(labels[half:], np.bincount(owners, lifts[places], len(rows))[half:])

    scores = zip(rules, parallel_map(score, range(len(rules)), threads), strict=True)
    return {rule.name: found for rule, found in scores if found >= _TELLING_AUC}
