"""One integer for each unordered pair of nodes, so that a set of edges is a sorted array."""

import numpy as np

from graphmill.base.arrays import Array
from graphmill.base.mapped import take_rows
from graphmill.graph.csr import CSR
from graphmill.ids.remap import sorted_distinct

_FEWEST_SAMPLED = 1 << 16


def pair_keys(first: Array, second: Array, nodes: int) -> Array:
    """One number per unordered pair, since the similarity of embeddings has no direction."""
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


def sample_edges(rows: CSR, most: int | None = None) -> Array:
    """The keys of a sample of the edges that walks can take."""
    nodes = len(rows.indptr) - 1
    arcs = sample_positions(len(rows.indices), min(nodes, most or nodes))
    arcs = arcs if rows.weight is None else arcs[take_rows(rows.weight, arcs) > 0]
    sources = np.searchsorted(rows.indptr, arcs, side="right") - 1
    return distinct_keys(np.stack([sources, take_rows(rows.indices, arcs)]), nodes)


def is_among(keys: Array, ordered: Array) -> Array:
    if not len(ordered):
        return np.zeros(len(keys), bool)
    return ordered[np.searchsorted(ordered, keys).clip(max=len(ordered) - 1)] == keys
