"""The four ways to score (source s, relation r, target t). kernels/cpu/links.py trains them.

    complex   Re <s r, conj(t)>   (Trouillon et al., 2016)
    distmult  <s r, t>            (Yang et al., 2015)
    transe    -|s + r - t|^2 / 2  (Bordes et al., 2013)
    rotate    -|s r - t|^2 / 2    with |r| = 1 in every place (Sun et al., 2019)

Either end turns into a query, whose dot product with the other end gives that score.
"""

from dataclasses import dataclass

import numpy as np

from graphmill.base.arrays import Array
from graphmill.base.rng import rng_key
from graphmill.kernels import cpu

# Adagrad's first step is as long as the learning rate, so the start need only break the symmetry.
_START_REACH = 2e-3


@dataclass(frozen=True)
class ScoreFunction:
    name: str

    @property
    def is_distance(self) -> bool:
        """If so, minus half the squared norms of the query and of the answer join the score."""
        return self.name in ("transe", "rotate")

    def queries(self, anchors: Array, relations: Array, numbers: Array) -> Array:
        """For the anchors' vectors, and relation numbers as in scoring/adjacency.py."""
        own, is_backwards = relations[numbers // 2], numbers % 2 == 1
        if self.name == "distmult":
            return anchors * own
        if self.name == "transe":
            return anchors + np.where(is_backwards[:, None], -own, own)
        own[is_backwards, 1::2] *= -1
        product = np.ascontiguousarray(anchors).view(np.complex64) * own.view(np.complex64)
        return product.view(np.float32)

    def start_relations(self, seed: int, count: int, dim: int) -> Array:
        values = start_vectors(rng_key(seed, "relations"), np.arange(count), dim, dim)
        if self.name == "rotate":
            turns = np.exp(1j * np.pi / _START_REACH * values[:, ::2]).astype(np.complex64)
            return turns.view(np.float32)
        return values


def start_vectors(key: np.uint64, nodes: Array, dim: int, floats: int) -> Array:
    """Rows of `floats`, of which the first `dim` are drawn."""
    rows = np.zeros((len(nodes), floats), np.float32)
    cpu.random.fill_uniform_rows(key, nodes, rows, (0, 0, dim), _START_REACH)
    return rows
