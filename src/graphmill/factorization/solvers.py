"""Solves for new users' or items' vectors and biases, with the other side held still.

Each minimises what training did: ALS by its own kernel, ratings by ridge regression, and BPR by
L-BFGS against a fixed sample of negatives.
"""

import functools
import itertools
from collections.abc import Callable
from typing import NamedTuple, Protocol

import numpy as np

from graphmill.base.arrays import Array, padded_width
from graphmill.base.rng import rng_key
from graphmill.base.threads import one_blas_thread, parallel_map
from graphmill.factorization.als.objective import AlsObjective
from graphmill.factorization.als.solver import gramian, solve_rows
from graphmill.factorization.factors import Factors
from graphmill.factorization.objective import Objective
from graphmill.factorization.ratings import Ratings
from graphmill.graph.csr import row_spans
from graphmill.training.shuffle import permutation

_NEGATIVES = 512
# Keeps the equations solvable when the model was trained without a penalty.
_LEAST_PENALTY = 1e-4
_PAIRS_PER_TASK = 1 << 13
_ROUNDING = 1e-5

# Vectors and biases.
Solved = tuple[Array, Array]


class NewRows(NamedTuple):
    """CSR of checked indices into the other side. For events, every value is above 0."""

    indptr: Array
    indices: Array
    values: Array | None
    times: Array | None = None


class RowSolver(Protocol):
    def users(self, rows: NewRows) -> Solved: ...

    def items(self, rows: NewRows) -> Solved: ...


def make_solver(factors: Factors, seen: Ratings, objective: Objective | AlsObjective) -> RowSolver:
    if isinstance(objective, AlsObjective):
        return _AlsSolver(factors, objective)
    return (_BprSolver if objective.clicks else _RidgeSolver)(factors, seen, objective)


class _AlsSolver:
    def __init__(self, factors: Factors, objective: AlsObjective) -> None:
        self._factors, self._objective = factors, objective

    @functools.cached_property
    def _item_basis(self) -> tuple[Array, Array | None]:
        """Training ends where the items' Gramian is diagonal, unless more items were folded in."""
        items, boosts = self._factors.items[:, : self._factors.dim], self._factors.item_boosts
        whole = gramian(items if boosts is None else items / boosts[:, None], None)
        if np.abs(np.triu(whole, 1)).max() <= _ROUNDING * whole.max():
            return self._padded(whole.diagonal()), None
        return self._eigenbasis(whole)

    def _eigenbasis(self, whole: Array) -> tuple[Array, Array]:
        with one_blas_thread():
            eigenvalues, basis = np.linalg.eigh(whole)
        return self._padded(eigenvalues.clip(0)), basis.astype(np.float32)

    def users(self, rows: NewRows) -> Solved:
        return self._solve(rows, self._factors.unboosted_items, *self._item_basis)

    def items(self, rows: NewRows) -> Solved:
        users = self._factors.users[:, : self._factors.dim]
        return self._solve(rows, lambda some: users[some], *self._eigenbasis(gramian(users, None)))

    def _padded(self, values: Array) -> Array:
        dim = self._factors.dim
        if dim == padded_width(dim):
            return np.ascontiguousarray(values, np.float32)
        padded = np.zeros((*values.shape[:-1], padded_width(dim)), np.float32)
        padded[..., :dim] = values
        return padded

    def _solve(
        self,
        rows: NewRows,
        others: Callable[[Array], Array],
        eigenvalues: Array,
        basis: Array | None,
    ) -> Solved:
        objective, count = self._objective, len(rows.indptr) - 1
        times = rows.times
        if times is None and objective.half_life:
            times = np.full(len(rows.indices), objective.now)
        values = np.ones(len(rows.indices), np.float32) if rows.values is None else rows.values
        strengths = objective.strengths(values, times)
        vectors = np.zeros((count, len(eigenvalues)), np.float32)

        def solve(span: tuple[int, int]) -> None:
            ends = rows.indptr[span[0] : span[1] + 1]
            part = slice(ends[0], ends[-1])
            gathered = others(rows.indices[part])
            gathered = self._padded(gathered if basis is None else gathered @ basis)
            pairs = ends - ends[0], np.arange(len(gathered), dtype=np.int32), strengths[part]
            solve_rows(vectors[slice(*span)], pairs, gathered, eigenvalues, objective)

        if count == 1:
            solve((0, 1))
        else:
            with one_blas_thread():
                parallel_map(solve, row_spans(rows.indptr, _PAIRS_PER_TASK), None)
        vectors = vectors[:, : self._factors.dim]
        return vectors if basis is None else vectors @ basis.T, np.zeros(count, np.float32)


class _SgdSolver:
    """One row at a time."""

    def __init__(self, factors: Factors, seen: Ratings, objective: Objective) -> None:
        self._factors, self._seen, self._objective = factors, seen, objective

    def _each(
        self, rows: NewRows, everyone: int, solve: Callable[[Array, Array, float], Array]
    ) -> Solved:
        """`solve` takes a row's indices, values and penalty, and gives its vector and bias."""
        objective, counts = self._objective, np.diff(rows.indptr)
        weights = objective.penalty_weights(counts, len(self._seen) / everyone)
        penalties = counts * np.maximum(
            objective.penalty(objective.noise) * weights, _LEAST_PENALTY
        )
        values = np.ones(len(rows.indices)) if rows.values is None else rows.values
        solved = np.zeros((len(counts), self._factors.dim + 1))
        for row, (start, stop) in enumerate(itertools.pairwise(rows.indptr)):
            if start < stop:
                solved[row] = solve(rows.indices[start:stop], values[start:stop], penalties[row])
        return solved[:, :-1], solved[:, -1]

    def _users(self, rows: Array) -> Array:
        return self._factors.users[rows, : self._factors.dim].astype(np.float64)

    def _items(self, columns: Array) -> Array:
        return self._factors.items[columns, : self._factors.dim].astype(np.float64)


class _RidgeSolver(_SgdSolver):
    """Solves in training's units, in which an item's vector is `_stretch` times shorter."""

    @property
    def _stretch(self) -> float:
        return self._objective.scale * self._objective.blend

    def users(self, rows: NewRows) -> Solved:
        def solve(columns: Array, values: Array, penalty: float) -> Array:
            left = values - self._factors.item_biases[columns].astype(np.float64)
            inputs, prior = self._items(columns) / self._stretch, self._objective.priors[0]
            return self._ridge(inputs, left, penalty, prior)

        return self._each(rows, self._seen.num_users, solve)

    def items(self, rows: NewRows) -> Solved:
        def solve(users: Array, values: Array, penalty: float) -> Array:
            left = values - self._factors.user_biases[users].astype(np.float64)
            return self._ridge(self._users(users), left, penalty, self._objective.priors[1])

        vectors, biases = self._each(rows, self._seen.num_items, solve)
        return vectors * self._stretch, biases

    def _ridge(self, vectors: Array, left: Array, penalty: float, prior: float) -> Array:
        units = self._objective
        inputs = np.column_stack([vectors, np.full(len(left), units.biases)])
        targets = (left - units.offset) / units.scale
        if len(inputs) < inputs.shape[1]:  # the same answer from the smaller system
            gram = inputs @ inputs.T + penalty * np.eye(len(inputs))
            solved = inputs.T @ np.linalg.solve(gram, targets)
        else:
            gram = inputs.T @ inputs + penalty * np.eye(inputs.shape[1])
            solved = np.linalg.solve(gram, inputs.T @ targets)
        alone = targets.sum() / (len(targets) + prior)
        solved[-1] = (units.blend * solved[-1] + (1 - units.blend) * alone) * units.scale
        return solved


class _BprSolver(_SgdSolver):
    @functools.cached_property
    def _negatives(self) -> Array:
        return permutation(rng_key(0, "rivals"), len(self._factors.items))[:_NEGATIVES]

    def users(self, rows: NewRows) -> Solved:
        return self._each(rows, self._seen.num_users, self._user)

    def items(self, rows: NewRows) -> Solved:
        return self._each(rows, self._seen.num_items, self._item)

    def _user(self, columns: Array, values: Array, penalty: float) -> Array:
        """Each click is ranked against each negative."""
        negatives, biases = np.setdiff1d(self._negatives, columns), self._factors.item_biases
        liked, other = self._items(columns), self._items(negatives)

        def loss(vector: Array) -> tuple[float, Array]:
            margins = (liked @ vector + biases[columns])[:, None] - other @ vector
            total, wrong = _logistic(margins - biases[negatives], 1 / max(len(negatives), 1))
            return total, other.T @ wrong.sum(0) - liked.T @ wrong.sum(1)

        return np.append(_minimum(loss, self._factors.dim, penalty), 0)

    def _item(self, users: Array, values: Array, penalty: float) -> Array:
        """It is ranked above the negatives for its own users, and as a negative itself below a
        sample of all the clicks."""
        factors, seen = self._factors, self._seen
        clicks = np.linspace(0, len(seen) - 1, 4 * _NEGATIVES, dtype=np.int64)
        others = np.searchsorted(seen.indptr, clicks, "right") - 1
        clicked = factors.predict(others, seen.indices[clicks], 1)
        beaten = self._users(users) @ self._items(self._negatives).T
        beaten += factors.item_biases[self._negatives]
        ours, theirs = (
            np.column_stack([self._users(each), np.full(len(each), self._objective.biases)])
            for each in (users, others)
        )

        def loss(row: Array) -> tuple[float, Array]:
            above, too_low = _logistic((ours @ row)[:, None] - beaten, 1 / beaten.shape[1])
            draws = len(seen) / seen.num_items / len(clicks)
            below, too_high = _logistic(clicked - theirs @ row, draws)
            return above + below, theirs.T @ too_high - ours.T @ too_low.sum(1)

        return _minimum(
            loss, factors.dim + 1, penalty * (1 + len(seen) / seen.num_items / len(users))
        )


def _logistic(margins: Array, weight: float) -> tuple[float, Array]:
    """The weighted loss, and how fast it falls with each margin."""
    return weight * np.logaddexp(0, -margins).sum(), weight * (1 - np.tanh(margins / 2)) / 2


def _minimum(loss: Callable[[Array], tuple[float, Array]], size: int, penalty: float) -> Array:
    from scipy.optimize import minimize

    def penalised(x: Array) -> tuple[float, Array]:
        value, gradient = loss(x)
        return value + penalty / 2 * (x @ x), gradient + penalty * x

    return minimize(penalised, np.zeros(size), jac=True, method="L-BFGS-B").x
