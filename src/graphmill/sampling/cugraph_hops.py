"""Recovers what cuGraph's files leave unsaid about a batch: how its rows were compressed, where its
seeds and hops end, and whether nodes drew again.

cuGraph numbers a batch's nodes by the hop that first meets them, so the nodes known after a hop are
a prefix. A hop's edges are a (2, E) array of minors and majors.
"""

import itertools

import numpy as np

from graphmill.base.arrays import Array


def expanded(offsets: Array, rows: Array, minors: Array) -> tuple[Array, Array]:
    """Each edge's major, from a batch's row offsets and its count of rows in each hop; and the
    fewest and most seeds that those counts allow.

    The hops share one run of rows, or with `compress_per_hop` each begins again at node 0. No
    column says which. But only in the second form has the last hop a row for every node known
    before it, since in the first the seeds' rows lie in hop 0.
    """
    row_numbers, first_rows = np.arange(len(offsets) - 1), np.cumsum(rows) - rows
    if not len(rows):
        return row_numbers, np.zeros(2, np.int64)
    known = max(rows[0], minors[: offsets[first_rows[-1]] - offsets[0]].max(initial=-1) + 1)
    if per_hop := rows[-1] >= known:
        row_numbers -= first_rows.repeat(rows)
    # A shared run gives hop 0 every row before the first node that drew later.
    return row_numbers.repeat(np.diff(offsets)), np.array([rows[0] if per_hop else 0, rows[0]])


def nodes_per_hop(hops: list[Array], nodes: int, seed_bounds: Array | None, inputs: int) -> Array:
    """The seeds, then each hop's new nodes. A seed without edges leaves no trace among them, so the
    count of `inputs` decides, as far as the edges allow. It is 0 where the file has none."""
    fewest, most = (0, nodes) if seed_bounds is None else seed_bounds
    if not any(hop.size for hop in hops):
        fewest = most = nodes
    fewest = max(fewest, hops[0][1].max(initial=-1) + 1)
    known = [max(fewest, min(inputs, most))]
    for hop, following in itertools.pairwise(hops):
        known.append(max(known[-1], hop.max(initial=-1) + 1, following[1].max(initial=-1) + 1))
    if known[-1] > nodes:
        raise ValueError("a batch has more rows than nodes")
    return np.diff([0, *known, nodes])


def seeds_draw_again(hops: list[Array]) -> bool:
    """As they do with cuGraph's "carryover", which is `expand="all"`."""
    return len(hops) > 1 and hops[0].size > 0 and bool(np.isin(hops[0][1], hops[1][1]).all())
