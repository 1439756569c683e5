"""The rows that SGD trains: their random or warm start, and their way into a model.

A user or an item has a row of factors, padded to whole cache lines, and a row of state. Both are in
training's units, and items are in the order of an `ItemLayout`.
"""

from dataclasses import dataclass

import numpy as np

from graphmill.base.arrays import Array, aligned_zeros, padded_width
from graphmill.base.rng import rng_key
from graphmill.base.threads import parallel_map, spans
from graphmill.factorization.blocks import ItemLayout
from graphmill.factorization.dataset import Dataset
from graphmill.factorization.factors import Factors
from graphmill.factorization.model import Recommender
from graphmill.factorization.objective import Objective, SgdRule
from graphmill.factorization.ratings import skip_draws
from graphmill.factorization.settings import FactorizationSettings
from graphmill.kernels import cpu
from graphmill.training.device_rows import Rows

_ROWS_PER_TASK = 1 << 14
_TRAINED_EPOCHS = 4
# The columns of the state, as in kernels/cpu/factorize.py.
_BIAS, _SUM, _PENALTY, _HELD, _STATE = range(5)


@dataclass(frozen=True)
class OlderModel:
    """A model to start from. Only the users and items that have new pairs move.

    Training those on and on would overfit them, night after night. So if `is_update`, a row's step
    shrinks to the share of its pairs that are new, and the penalty stays as it was.
    """

    model: Recommender
    # How many new pairs each of this rank's users has, and each of all items.
    new_of_users: Array
    new_of_items: Array
    is_update: bool

    @property
    def objective(self) -> Objective:
        assert isinstance(self.model.objective, Objective)
        return self.model.objective


def initial_rows(
    settings: FactorizationSettings,
    rule: SgdRule,
    data: Dataset,
    layout: ItemLayout,
    start: OlderModel | None,
) -> tuple[Rows, Rows]:
    """This process's users and items. A row's random start depends only on its number."""
    dim, total = settings.rank, int(layout.counts.sum())

    def random_rows(side: str, counts: Array, first: int, everyone: int) -> Rows:
        factors = aligned_zeros((len(counts), padded_width(dim)))
        key, (low, high) = skip_draws(rng_key(settings.seed, side), first), rule.initial_bounds(dim)
        parallel_map(
            lambda span: cpu.random.fill_uniform(key, factors, span, (0, 0, dim), low, high),
            spans(len(counts), _ROWS_PER_TASK),
            settings.threads,
        )
        factors[counts == 0] = 0  # nothing would train the noise away
        state = aligned_zeros((len(counts), _STATE))
        state[:, _SUM] = rule.initial_sum
        state[:, _PENALTY] = rule.objective.penalty_weights(counts, total / everyone)
        return factors, state

    user_counts, item_counts = np.diff(data.ratings.indptr), layout.counts[layout.owned]
    users = random_rows("users", user_counts, data.first_user, data.num_users)
    items = random_rows("items", item_counts, layout.owned.start, len(layout.counts))
    if start is not None:
        init, old, scale = start.model, start.model.factors, rule.objective.scale
        rows = data.ratings.user_map.find(init.user_map.to_arrow())
        known = data.ratings.item_map.find(init.item_map.to_arrow())
        columns = layout.column_of[known] - layout.owned.start
        # Trained rows go on with the smaller steps that their training would have left them.
        error = _TRAINED_EPOCHS * (0.1 if rule.objective.clicks else start.objective.noise**2)
        user_sums, item_sums = np.diff(init.seen.indptr) * error, init.support * error
        stretch = scale * max(start.objective.blend, rule.objective.blend)
        _warm_start(users, rows, init.user_factors, 1, old.user_biases / scale, user_sums)
        _warm_start(items, columns, init.item_factors, stretch, old.item_biases / scale, item_sums)
        for (_, state), new, counts in (
            (users, start.new_of_users, user_counts),
            (items, start.new_of_items[layout.item_at[layout.owned]], item_counts),
        ):
            share = new / np.maximum(counts, 1) if start.is_update else new
            state[:, _HELD] = 1 - share.clip(0, 1)
    return users, items


def _warm_start(
    rows: Rows, places: Array, vectors: Array, scale: float, biases: Array, sums: Array
) -> None:
    """Copies each old row to its place, if that is among `rows`, and adds to its Adagrad sum."""
    factors, state = rows
    ours = np.flatnonzero((places >= 0) & (places < len(factors)))
    for start, stop in spans(len(ours), _ROWS_PER_TASK):
        at = places[old := ours[start:stop]]
        factors[at, : vectors.shape[1]] = vectors[old] / scale
        state[at, _BIAS] = biases[old]
        state[at, _SUM] += sums[old]


def weighted_norms(rows: Rows, counts: Array) -> float:
    """The sum of each row's squared norm x its penalty weight x its number of ratings."""
    factors, state = rows
    return np.sum(np.einsum("ij,ij->i", factors, factors) * state[:, _PENALTY] * counts)


def as_factors(users: Rows, items: Rows, order: Array, objective: Objective, dim: int) -> Factors:
    """The rows in the ratings' own units, with the items in `order`. The users' are not copied."""
    scale, vectors = np.float32(objective.scale), items[0][order]
    vectors *= scale
    user_biases, item_biases = users[1][:, _BIAS] * scale, items[1][order, _BIAS] * scale
    return Factors(
        users[0], vectors, user_biases, item_biases, dim, objective.mean, objective.offset
    )
