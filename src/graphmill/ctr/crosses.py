"""Finds the pairs of columns whose combinations deserve features of their own.

A factorisation machine learns what pairs have in common. A day of one month, or a price in one
shop, may be unlike all others. A score test finds such pairs in what a linear model leaves
unexplained; the best is added to that model, and the others are tested again.
"""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from graphmill.base.arrays import Array
from graphmill.base.threads import parallel_map
from graphmill.ctr.features import ColumnRule, FeatureMaker
from graphmill.ctr.fm import probabilities
from graphmill.ctr.rows import PackedRows

_MOST_ROWS, _MOST_VALUES, _MOST_FEATURES = 50_000, 64, 40
_MOST_CROSSES, _RETESTED, _SWEEPS = 8, 32, 4
# Each value's weight is shrunk as if by so much more curvature.
_RIDGE = 5.0
# A cross must gain so many standard errors, and this share of the log loss.
_SURE, _LEAST_GAIN = 6.0, 0.002


@dataclass(frozen=True, eq=False)
class _NumberedFeature:
    """One of a column's `recipes`, and each row's value of it, numbered from 0."""

    column: int
    recipe: int
    values: Array
    count: int


class _LinearModel:
    def __init__(self, labels: Array, weights: Array) -> None:
        self._labels, self._weights = labels, weights / weights.mean()
        rate = np.average(labels, weights=weights)
        self.base_loss = -len(labels) * (rate * math.log(rate) + (1 - rate) * math.log(1 - rate))
        self._logits = np.full(len(labels), math.log(rate / (1 - rate)))
        self._take_derivatives()

    def _take_derivatives(self) -> None:
        chances = probabilities(self._logits)
        self._errors = self._weights * (self._labels - chances)
        self._curvatures = self._weights * chances * (1 - chances)

    def step(self, values: Array, learned: Array | float = 0.0) -> Array:
        """A Newton step for each value's weight, from what it has `learned`."""
        slopes = np.bincount(values, self._errors) - _RIDGE * learned
        steps = (slopes / (np.bincount(values, self._curvatures) + _RIDGE)).clip(-1, 1)
        self._logits += steps[values]
        self._take_derivatives()
        return learned + steps

    def gain(self, values: Array) -> float:
        """How far a step would lower the loss beyond chance; 0 unless that is sure."""
        shrinks = 1 / (np.bincount(values, self._curvatures) + _RIDGE)
        by_chance = np.bincount(values, self._errors**2) * shrinks
        excess = np.bincount(values, self._errors) ** 2 @ shrinks - by_chance.sum()
        return excess / 2 if excess > _SURE * math.sqrt(2 * by_chance @ by_chance) else 0.0


def with_crosses(
    rules: Sequence[ColumnRule], rows: PackedRows, threads: int | None
) -> tuple[ColumnRule, ...]:
    """`rows` are a fair sample, in random order."""
    rows, crossed = rows.take(slice(_MOST_ROWS)), list(rules)
    labels, weights = (each.astype(np.float64) for each in rows.labels_and_weights())
    if len(rules) < 2 or not 0 < weights @ labels < weights.sum():
        return tuple(rules)
    by_column = parallel_map(lambda at: _features(rules, at, rows), range(len(rules)), threads)
    model = _LinearModel(labels, weights)
    learned = dict.fromkeys(itertools.chain(*by_column), np.zeros(1))
    for feature in [*learned] * _SWEEPS:
        learned[feature] = model.step(feature.values, learned[feature])
    few = [
        each
        for each in sorted(learned, key=lambda each: -learned[each][each.values].var())
        if 1 < each.count <= _MOST_VALUES and each.recipe in rules[each.column].crossable()
    ]
    pairs = [
        (a, b) for a, b in itertools.combinations(few[:_MOST_FEATURES], 2) if a.column != b.column
    ]
    for _ in range(_MOST_CROSSES):
        gains = parallel_map(lambda pair: model.gain(_combined(*pair)), pairs, threads)
        best = np.argsort(np.negative(gains), kind="stable")[:_RETESTED]
        if not (pairs := [pairs[at] for at in best if gains[at] > _LEAST_GAIN * model.base_loss]):
            break
        one, other = pairs.pop(0)
        values = _combined(one, other)
        model.step(values, model.step(values))
        rule, cross = crossed[one.column], (one.recipe, rules[other.column].name, other.recipe)
        crossed[one.column] = replace(rule, crosses=(*rule.crosses, cross))
    return tuple(crossed)


def _features(rules: Sequence[ColumnRule], column: int, rows: PackedRows) -> list[_NumberedFeature]:
    """Tags and words give none."""
    maker, found = FeatureMaker(rules, only=column), []
    for recipe, keys in enumerate(
        maker(rows).keys.reshape(len(rows), -1).T if maker.columns else ()
    ):
        distinct, values = np.unique(keys, return_inverse=True)
        found.append(_NumberedFeature(column, recipe, values, len(distinct)))
    return found


def _combined(one: _NumberedFeature, other: _NumberedFeature) -> Array:
    return one.values * other.count + other.values
