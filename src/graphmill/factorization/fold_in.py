"""Fold-in: solves for new users' vectors and biases with the items' factors held fixed.

Ratings take ridge regression. BPR takes Newton's method, against a fixed sample of negatives.
"""

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np

from graphmill.base.arrays import Array
from graphmill.base.errors import InputError, option, quote
from graphmill.base.messages import warn
from graphmill.base.rng import rng_key
from graphmill.factorization.factors import Factors
from graphmill.factorization.objective import Objective
from graphmill.factorization.ratings import ROLES, Ratings, merged_pairs
from graphmill.ids.id_map import IdMap, is_one_id
from graphmill.io import headers
from graphmill.training.shuffle import permutation

_NEGATIVES = 512
_MOST_NEWTON_STEPS = 12
# Keeps the equations solvable when the model was trained without a penalty.
_LEAST_PENALTY = 1e-4


def with_new_users(
    old: Factors, seen: Ratings, objective: Objective, noise: float, new: Ratings, keep_others: bool
) -> tuple[Factors, Ratings]:
    """The factors and the seen pairs of a model that knows the users of `new`."""
    solver = _UserSolver(old, objective, noise, len(seen) / seen.num_users)
    new = _on_known_items(new, seen.item_map)
    users, now_seen = new.user_map, new
    if keep_others:
        users, _ = IdMap.of(seen.user_map.to_arrow(), new.user_map.to_arrow())
    vectors = np.zeros((len(users), old.users.shape[1]), np.float32)
    biases, rows = np.zeros(len(users), np.float32), users.find(new.user_map.to_arrow())
    if keep_others:
        at = users.find(seen.user_map.to_arrow())
        vectors[at], biases[at] = old.users, old.user_biases
        stays = np.repeat(~np.isin(at, rows), np.diff(seen.indptr))
        now_seen = merged_pairs(users, seen.item_map, seen.select(stays), new)
    given = new.clicks() if objective.clicks else new
    for user, row in enumerate(rows):
        part = slice(*given.indptr[user : user + 2])
        values = None if given.values is None else given.values[part]
        vectors[row, : old.dim], biases[row] = solver.solve(given.indices[part], values)
    return dataclasses.replace(old, users=vectors, user_biases=biases), now_seen.without_values()


def _on_known_items(ratings: Ratings, items: IdMap) -> Ratings:
    columns = items.find(ratings.item_map.to_arrow())
    known = ratings.select(columns[ratings.indices] >= 0)
    if not len(known):
        items.index_of(ratings.item_map.to_arrow(), thing="item")
    if len(known) < len(ratings):
        example = quote(ratings.item_map.take([columns.argmin()])[0])
        warn(
            f"{len(ratings) - len(known):,} of the rows are left out: the model has not seen "
            f"their items, such as {example}. Training with {option('init')} adds items."
        )
    known = known.without_unused_ids()
    return known.reindexed(known.user_map, items, None)


class _UserSolver:
    """Minimises the training objective for one user at a time."""

    def __init__(
        self, factors: Factors, objective: Objective, noise: float, mean_count: float
    ) -> None:
        self._factors, self._objective, self._mean_count = factors, objective, mean_count
        self._penalty = objective.penalty(noise)
        if objective.clicks:
            self._negatives = permutation(rng_key(0, "rivals"), len(factors.items))[:_NEGATIVES]

    def solve(self, columns: Array, values: Array | None) -> tuple[Array, float]:
        if not len(columns):
            return np.zeros(self._factors.dim), 0.0
        weight = self._objective.penalty_weights(np.array([len(columns)]), self._mean_count)[0]
        penalty = len(columns) * max(self._penalty * weight, _LEAST_PENALTY)
        if self._objective.loss == "bpr":
            return self._bpr(columns, np.setdiff1d(self._negatives, columns), penalty), 0.0
        assert values is not None
        return self._ridge(columns, values, penalty)

    def _rows(self, columns: Array) -> tuple[Array, Array]:
        factors = self._factors
        vectors = factors.items[columns, : factors.dim].astype(np.float64)
        return vectors, factors.item_biases[columns].astype(np.float64)

    def _ridge(self, columns: Array, values: Array, penalty: float) -> tuple[Array, float]:
        """Solves in training's units."""
        units, (vectors, biases) = self._objective, self._rows(columns)
        inputs = np.column_stack([vectors / units.scale, np.full(len(columns), units.biases)])
        targets = (values - biases - units.offset) / units.scale
        if len(inputs) < inputs.shape[1]:  # the same answer from the smaller system
            gram = inputs @ inputs.T + penalty * np.eye(len(inputs))
            solved = inputs.T @ np.linalg.solve(gram, targets)
        else:
            gram = inputs.T @ inputs + penalty * np.eye(inputs.shape[1])
            solved = np.linalg.solve(gram, inputs.T @ targets)
        return solved[:-1], float(solved[-1] * units.scale)

    def _bpr(self, columns: Array, negatives: Array, penalty: float) -> Array:
        """Minimises the loss over every pair of a click and a negative."""
        vector = np.zeros(self._factors.dim)
        if not len(negatives):
            return vector
        (liked, liked_biases), (other, other_biases) = self._rows(columns), self._rows(negatives)

        def margins(vector: Array) -> Array:
            return (liked @ vector + liked_biases)[:, None] - (other @ vector + other_biases)

        def loss(vector: Array) -> float:
            pairs = np.logaddexp(0, -margins(vector)).sum() / len(negatives)
            return pairs + penalty / 2 * (vector @ vector)

        for _ in range(_MOST_NEWTON_STEPS):
            wrong = (1 - np.tanh(margins(vector) / 2)) / 2
            descent = (liked.T @ wrong.sum(1) - other.T @ wrong.sum(0)) / len(negatives)
            curvature = wrong * (1 - wrong) / len(negatives)
            cross = liked.T @ curvature @ other
            hessian = (liked.T * curvature.sum(1)) @ liked + (other.T * curvature.sum(0)) @ other
            hessian += penalty * np.eye(len(vector)) - cross - cross.T
            step, before = np.linalg.solve(hessian, descent - penalty * vector), loss(vector)
            if np.abs(step).max() < 1e-4:
                break
            vector += next(
                (step / 2**i for i in range(20) if loss(vector + step / 2**i) < before), 0
            )
        return vector


def as_columns(source: Any) -> Any:
    """{user: {item: rating}} and {user: [item, ...]} as columns; any other source as it is."""
    if not isinstance(source, Mapping):
        return source
    if any(map(is_one_id, source.values())):
        raise InputError("Give each user's items, as in {user: {item: rating}} or {user: [item]}.")
    if headers.role_names([str(key) for key in source], ROLES[:2]) == 2:
        return source
    if any(items is None or hasattr(items, "iloc") for items in source.values()):
        raise InputError(
            "Give each user a dict or a list. For a Series, use to_dict() or tolist()."
        )
    columns = {
        "user": [user for user, items in source.items() for _ in items],
        "item": [item for items in source.values() for item in items],
    }
    if all(isinstance(items, Mapping) for items in source.values()):
        columns["rating"] = [value for items in source.values() for value in items.values()]
    return columns
