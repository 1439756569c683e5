"""Link prediction: do held-out edges score higher than pairs of nodes that are not linked?"""

import numpy as np

from graphmill.base.arrays import Array
from graphmill.base.errors import InputError, option
from graphmill.base.threads import parallel_map, spans
from graphmill.evaluation.draws import random_bits
from graphmill.evaluation.nearest import inverse_norms
from graphmill.graph.adjacency import Adjacency
from graphmill.io.numbering import sorted_distinct

_DRAWING_ROUNDS = 2_000
_FEWEST_SAMPLED = 1 << 16


def pair_keys(first: Array, second: Array, nodes: int) -> Array:
    """One number per unordered pair. Similarity has no direction, so neither has a link here."""
    low, high = np.minimum(first, second), np.maximum(first, second)
    return low.astype(np.uint64) * np.uint64(nodes) + high.astype(np.uint64)


def pairs_of(keys: Array, nodes: int) -> Array:
    """The reverse of `pair_keys`, as a (2, n) array."""
    return np.stack(np.divmod(keys, np.uint64(nodes))).astype(np.int64)


def distinct_keys(pairs: Array, nodes: int) -> Array:
    """The sorted keys of a (2, n) array of rows, each pair once, without self-loops."""
    return sorted_distinct(pair_keys(pairs[0], pairs[1], nodes)[pairs[0] != pairs[1]])


def distinct_pairs(pairs: Array, nodes: int) -> Array:
    return pairs_of(distinct_keys(pairs, nodes), nodes)


def sample_positions(count: int, nodes: int) -> Array:
    """Which of `count` edges a model keeps as a record of its training: all of a small graph's,
    else one a node, evenly spread."""
    size = min(count, max(_FEWEST_SAMPLED, nodes))
    return np.linspace(0, count - 1, size).round().astype(np.int64)


def sample_edges(rows: Adjacency) -> Array:
    """The keys of a sample of the edges that walks can take."""
    nodes = len(rows.indptr) - 1
    arcs = sample_positions(len(rows.indices), nodes)
    arcs = arcs if rows.weight is None else arcs[rows.weight[arcs] > 0]
    sources = np.searchsorted(rows.indptr, arcs, side="right") - 1
    return distinct_keys(np.stack([sources, rows.indices[arcs]]), nodes)


def is_among(keys: Array, ordered: Array) -> Array:
    if not len(ordered):
        return np.zeros(len(keys), bool)
    return ordered[np.searchsorted(ordered, keys).clip(max=len(ordered) - 1)] == keys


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
