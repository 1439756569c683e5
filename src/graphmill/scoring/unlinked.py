"""Draws the pairs that held-out edges are compared with."""

from collections.abc import Callable

import numpy as np

from graphmill.base.arrays import Array
from graphmill.base.draws import random_bits
from graphmill.ids.id_map import IdMap

_ROUNDS = 2_000


def type_bounds(id_map: IdMap) -> Array:
    """The first node of each type, and then the number of nodes."""
    return np.cumsum([0, *(id_map.spaces.values() or [len(id_map)])])


def draw_unlinked(
    positive: Array,
    is_linked: Callable[[Array, Array], Array],
    bounds: Array,
    seed: int,
    among: Array | None = None,
    kept: Array | None = None,
    rounds: int = _ROUNDS,
) -> Array:
    """For each column of the (2, n) `positive`, a uniform pair of two nodes of the same types, for
    which `is_linked(pairs, columns)` is false; or -1 twice, if none is found.

    `among` lists the nodes to draw from. The ends where `kept` is true stay as they are.
    """
    places = bounds if among is None else np.searchsorted(among, bounds)
    types = np.searchsorted(bounds, positive, side="right") - 1
    starts, sizes = places[types], np.diff(places)[types].astype(np.uint64)
    pairs, pending = np.empty_like(positive), np.arange(positive.shape[1])
    for turn in range(rounds):
        bits = random_bits(2 * len(pending), seed, "unlinked", turn).reshape(2, -1)
        drawn = starts[:, pending] + (bits % sizes[:, pending]).astype(np.int64)
        drawn = drawn if among is None else among[drawn]
        if kept is not None:
            drawn = np.where(kept[:, pending], positive[:, pending], drawn)
        pairs[:, pending] = drawn
        before, pending = len(pending), pending[(drawn[0] == drawn[1]) | is_linked(drawn, pending)]
        if not len(pending) or len(pending) == before > 100_000:
            break
    pairs[:, pending] = -1
    return pairs
