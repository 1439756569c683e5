"""Finds the arcs that join given pairs of nodes, to hide links and to check negatives."""

from collections.abc import Sequence

import numpy as np

from graphmill.base.arrays import Array
from graphmill.sampling.hubs import Hubs
from graphmill.sampling.neighbor import NeighborSampler
from graphmill.sampling.row_ranges import RowRanges, find_arcs


class LinkArcs:
    """Pairs and links are two rows of checked int64 indices, source above target."""

    def __init__(self, sampler: NeighborSampler, counted: Sequence[bool], at_any_time: bool):
        """`counted` tells which edge types count. Without `at_any_time`, every search must give
        its times, which spares the index of hubs."""
        plan = sampler.core.plan
        self._rows, self._directed = plan.rows, sampler.graph.directed
        self._counted = np.array(counted or [True], np.int64)
        self._hubs = (plan.hubs or Hubs(plan.rows, sampler.threads)) if at_any_time else None

    def of_links(self, links: Array, time: Array | None) -> Array:
        """The sorted arcs of the links and of their mirrors; with `time`, those at that time."""
        both_ways = np.concatenate([links, links[::-1]], axis=1)
        return np.unique(self._find(both_ways, None if time is None else np.tile(time, 2))[0])

    def are_taken(self, pairs: Array, links: Array) -> Array:
        """Which pairs are an edge, one of the links, or a node with itself."""
        if not self._directed:
            links = np.concatenate([links, links[::-1]], axis=1)
        # Numbered within the batch, a pair fits one integer however large the graph.
        ends, local = np.unique(np.concatenate([pairs, links], axis=1), return_inverse=True)
        codes = np.array([len(ends), 1]) @ local.reshape(2, -1)
        taken = np.isin(codes[: pairs.shape[1]], codes[pairs.shape[1] :]) | (pairs[0] == pairs[1])
        taken[self._find(pairs)[1]] = True
        return taken

    def _find(self, pairs: Array, time: Array | None = None) -> tuple[Array, Array]:
        """The arcs that join the pairs (at their times, if given), and the pair of each."""
        rows, targets = self._rows, np.ascontiguousarray(pairs[1])
        ranges = RowRanges.of(rows, targets, 0, self._counted, np.uint64(0))
        sources = pairs[0, ranges.owner]
        if time is not None and rows.time is not None:
            ranges.keep_at(rows.time, time[ranges.owner])  # which leaves them sorted by neighbour
            arcs, which = find_arcs(rows.indices, True, ranges.start, ranges.stop, sources)
        else:
            assert self._hubs is not None
            arcs, which = self._hubs.arcs_from(ranges.start, ranges.stop, sources)
        return arcs, ranges.owner[which]
