"""Relabels graph indices as positions in a batch, through a dense array or a hash table."""

from collections.abc import Callable

import numpy as np

from graphmill.base.arrays import Array
from graphmill.kernels import cpu

# Up to here a slot per node costs each thread 32 MB at most, and beats hashing.
DENSE_NODES = 1 << 23


class Slots:
    """One thread's map, reused from batch to batch. See kernels/cpu/relabel.py."""

    def __init__(self) -> None:
        self._slots, self._highest = np.zeros(0, np.uint32), 0
        # What `emptied` gave last. Whoever took that still finds their entries in it.
        self.latest: tuple[Array, int] | None = None

    def emptied(self, size: int, positions: int) -> tuple[Array, int]:
        """`size` free slots, to hold at most so many positions, and their base."""
        if size > len(self._slots) or self._highest + positions + 1 >= 2**32:
            self._slots, self._highest = np.zeros(max(size, len(self._slots)), np.uint32), 0
        base, self._highest = self._highest + 1, self._highest + positions + 1
        self.latest = self._slots[:size], base
        return self.latest


class Relabeler:
    """A batch's nodes so far, and in a disjoint batch the seed of each, as `trees`.

    The hops of one batch may run on any thread, between those of other batches. A hop that does
    not find the map as the last one left it enters the nodes so far afresh.
    """

    def __init__(
        self, seeds: Array, graph_nodes: int, disjoint: bool, empty: Callable[[int], Array]
    ) -> None:
        self.nodes = seeds.astype(np.int64)
        self.trees = np.arange(len(seeds)) if disjoint else None
        self._graph_nodes, self._empty = graph_nodes, empty
        self._dense: tuple[Array, int] | None = None

    def add(self, slots: Slots, found: Array, targets: Array) -> None:
        """Turns the neighbours `found` for `targets` into positions, appending the new ones."""
        count, most = len(self.nodes), len(self.nodes) + len(found)
        nodes = self._extended(self.nodes, most + 1)
        if self._graph_nodes <= DENSE_NODES and self.trees is None:
            if self._dense is None or self._dense is not slots.latest:
                self._dense = slots.emptied(self._graph_nodes, count + self._graph_nodes)
                cpu.relabel.enter_dense(*self._dense, self.nodes)
            count = cpu.relabel.relabel_dense(*self._dense, found, nodes, count)
        else:
            table = self.hashed(slots, most)
            trees = None if self.trees is None else self._extended(self.trees, most)
            count = cpu.relabel.relabel_hashed(*table, found, targets, nodes, trees, count, True)
            self.trees = None if trees is None else trees[:count]
        self.nodes = nodes[:count]

    def hashed(self, slots: Slots, most: int) -> tuple[Array, int, int]:
        """A hash table of the nodes so far, with room for `most`."""
        bits = (2 * most + 1).bit_length()
        table = (*slots.emptied(1 << bits, most), 64 - bits)
        cpu.relabel.enter_hashed(*table, self.nodes, self.trees)
        return table

    def look_up(self, table: tuple[Array, int, int], found: Array, targets: Array) -> None:
        """Turns `found` into positions, negative for the nodes that the batch lacks."""
        cpu.relabel.relabel_hashed(*table, found, targets, self.nodes, self.trees, 0, False)

    def _extended(self, array: Array, size: int) -> Array:
        longer = self._empty(size)
        longer[: len(array)] = array
        return longer
