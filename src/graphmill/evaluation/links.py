"""Link prediction: do held-out edges score higher than pairs of nodes that are not linked?"""

import numpy as np

from graphmill.base.arrays import Array
from graphmill.base.errors import InputError, option
from graphmill.base.threads import parallel_map, spans
from graphmill.evaluation.draws import random_bits
from graphmill.graph.pair_keys import is_among, pair_keys
from graphmill.scoring.top_k import inverse_norms

_DRAWING_ROUNDS = 2_000


def draw_unlinked(
    positive: Array, linked: Array, type_ends: Array, seed: int, trained: Array | None = None
) -> Array:
    """For each positive pair, a uniform pair of the same node types that is not linked.

    `linked` holds sorted pair keys, and `type_ends` the row after each node type's last.
    With the mask `trained`, only those rows are drawn.
    """
    rows = np.arange(type_ends[-1]) if trained is None else np.flatnonzero(trained)
    bounds = np.searchsorted(rows, np.append(0, type_ends))
    types = np.searchsorted(type_ends, positive, side="right")
    starts, sizes = bounds[types], np.diff(bounds)[types].astype(np.uint64)
    pairs, pending = np.empty_like(positive), np.arange(positive.shape[1])
    for turn in range(_DRAWING_ROUNDS):
        bits = random_bits(2 * len(pending), seed, "unlinked", turn).reshape(2, -1)
        drawn = rows[starts[:, pending] + (bits % sizes[:, pending]).astype(np.int64)]
        pairs[:, pending] = drawn
        keys = pair_keys(drawn[0], drawn[1], type_ends[-1])
        remaining = pending[(drawn[0] == drawn[1]) | is_among(keys, linked)]
        if not len(remaining):
            return pairs
        if len(remaining) == len(pending) > 100_000:
            break
        pending = remaining
    raise InputError(
        "Nearly every pair of nodes is linked, so there are no unlinked pairs to compare with. "
        f"Give some with {option('negatives')}."
    )


def pair_scores(vectors: Array, pairs: Array, cosine: bool, threads: int | None) -> Array:
    def score(span: tuple[int, int]) -> Array:
        first, second = vectors[pairs[:, slice(*span)]]
        dots = np.einsum("ij,ij->i", first, second, dtype=np.float64)
        return dots * inverse_norms(first, 1) * inverse_norms(second, 1) if cosine else dots

    blocks = spans(pairs.shape[1], max(1, (1 << 19) // vectors.shape[1]))
    return np.concatenate(parallel_map(score, blocks, threads))
