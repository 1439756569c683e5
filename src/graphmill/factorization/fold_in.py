"""Finds a user's vector and bias from a few ratings, with the items held still."""

import numpy as np

from graphmill.base.arrays import Array
from graphmill.base.rng import rng_key
from graphmill.factorization.factors import Factors
from graphmill.factorization.rule import Rule
from graphmill.factorization.schedule import shuffled

_RIVALS = 512
_MOST_NEWTON_STEPS = 12
# Keeps the equations solvable when the model was trained without a penalty.
_LEAST_PENALTY = 1e-4


class UserSolver:
    """Minimises, for one user at a time, the loss and penalty that training did."""

    def __init__(self, factors: Factors, rule: Rule, noise: float, usual_count: float) -> None:
        self._factors, self._rule, self._noise = factors, rule, noise
        self._usual_count = usual_count
        self._rivals = (
            shuffled(rng_key(0, "rivals"), len(factors.items))[:_RIVALS] if rule.clicks else None
        )

    def solve(self, columns: Array, values: Array | None) -> tuple[Array, float]:
        if not len(columns):
            return np.zeros(self._factors.rank), 0.0
        share = self._rule.shares(np.array([len(columns)]), self._usual_count)[0]
        penalty = len(columns) * max(self._rule.penalty(self._noise) * share, _LEAST_PENALTY)
        if self._rivals is not None:
            return self._from_clicks(columns, np.setdiff1d(self._rivals, columns), penalty), 0.0
        assert values is not None
        return self._from_ratings(columns, values, penalty)

    def _rows(self, columns: Array) -> tuple[Array, Array]:
        factors = self._factors
        vectors = factors.items[columns, : factors.rank].astype(np.float64)
        return vectors, factors.item_biases[columns].astype(np.float64)

    def _from_ratings(self, columns: Array, values: Array, penalty: float) -> tuple[Array, float]:
        """Ridge regression, in training's units."""
        rule, (vectors, biases) = self._rule, self._rows(columns)
        inputs = np.column_stack([vectors / rule.scale, np.full(len(columns), float(rule.biases))])
        targets = (values - biases - rule.offset) / rule.scale
        if len(inputs) < inputs.shape[1]:  # the same answer from the smaller system
            gram = inputs @ inputs.T + penalty * np.eye(len(inputs))
            solved = inputs.T @ np.linalg.solve(gram, targets)
        else:
            gram = inputs.T @ inputs + penalty * np.eye(inputs.shape[1])
            solved = np.linalg.solve(gram, inputs.T @ targets)
        return solved[:-1], float(solved[-1] * rule.scale)

    def _from_clicks(self, columns: Array, rivals: Array, penalty: float) -> Array:
        """Newton's method over every pair of a click and a rival, a fixed sample of the items."""
        vector = np.zeros(self._factors.rank)
        if not len(rivals):
            return vector
        (liked, liked_biases), (other, other_biases) = self._rows(columns), self._rows(rivals)

        def leads(vector: Array) -> Array:
            return (liked @ vector + liked_biases)[:, None] - (other @ vector + other_biases)

        def loss(vector: Array) -> float:
            pairs = np.logaddexp(0, -leads(vector)).sum() / len(rivals)
            return pairs + penalty / 2 * (vector @ vector)

        for _ in range(_MOST_NEWTON_STEPS):
            wrong = (1 - np.tanh(leads(vector) / 2)) / 2
            pull = (liked.T @ wrong.sum(1) - other.T @ wrong.sum(0)) / len(rivals)
            bend = wrong * (1 - wrong) / len(rivals)
            cross = liked.T @ bend @ other
            hessian = (liked.T * bend.sum(1)) @ liked + (other.T * bend.sum(0)) @ other
            hessian += penalty * np.eye(len(vector)) - cross - cross.T
            step, before = np.linalg.solve(hessian, pull - penalty * vector), loss(vector)
            if np.abs(step).max() < 1e-4:
                break
            vector += next(
                (step / 2**i for i in range(20) if loss(vector + step / 2**i) < before), 0
            )
        return vector
