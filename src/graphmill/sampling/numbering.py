"""The nodes of a batch in the making, and the map from a node to its position among them."""

from collections.abc import Callable

import numpy as np

from graphmill.base.arrays import Array
from graphmill.kernels import cpu

# Up to here a slot per node costs each thread 32 MB at most, and beats hashing.
DENSE_NODES = 1 << 23
MAX_BATCH_NODES = 1 << 30


class Slots:
    """One thread's map, reused from batch to batch. See kernels/cpu/relabel.py."""

    def __init__(self) -> None:
        self._slots = np.zeros(0, np.uint32)
        self._base = self._highest = 0

    def emptied(self, size: int) -> tuple[Array, int]:
        """`size` free slots, and their base."""
        if size > len(self._slots) or self._highest + MAX_BATCH_NODES >= 2**32:
            self._slots, self._highest = np.zeros(max(size, len(self._slots)), np.uint32), 0
        self._base = self._highest + 1
        return self._slots[:size], self._base

    def will_hold(self, positions: int) -> None:
        self._highest = max(self._highest, self._base + positions)


class Numbering:
    def __init__(
        self,
        seeds: Array,
        graph_nodes: int,
        disjoint: bool,
        slots: Slots,
        empty: Callable[[int], Array],
    ) -> None:
        self._empty = empty
        self.nodes = seeds.astype(np.int64)
        self.trees = np.arange(len(seeds)) if disjoint else None
        self._slots, self._dense = slots, None
        if graph_nodes <= DENSE_NODES and not disjoint:
            self._dense = slots.emptied(graph_nodes)
            slots.will_hold(len(seeds))
            cpu.relabel.enter_dense(*self._dense, self.nodes)

    def add(self, found: Array, targets: Array) -> None:
        """Turns the neighbours `found` for `targets` into positions, appending the new ones."""
        count, most = len(self.nodes), len(self.nodes) + len(found)
        nodes = self._extended(self.nodes, most + 1)
        if self._dense:
            self._slots.will_hold(most)
            count = cpu.relabel.relabel_dense(*self._dense, found, nodes, count)
        else:
            table = self.hashed(most)
            trees = None if self.trees is None else self._extended(self.trees, most)
            count = cpu.relabel.relabel_hashed(*table, found, targets, nodes, trees, count, True)
            self.trees = None if trees is None else trees[:count]
        self.nodes = nodes[:count]

    def hashed(self, most: int) -> tuple[Array, int, int]:
        """A hash table of the nodes so far, with room for `most`. It ends the dense map."""
        bits = (2 * most + 1).bit_length()
        table, self._dense = (*self._slots.emptied(1 << bits), 64 - bits), None
        self._slots.will_hold(most)
        cpu.relabel.enter_hashed(*table, self.nodes, self.trees)
        return table

    def look_up(self, table: tuple[Array, int, int], found: Array, targets: Array) -> None:
        """Turns `found` into positions, negative for the nodes that the batch lacks."""
        cpu.relabel.relabel_hashed(*table, found, targets, self.nodes, self.trees, 0, False)

    def _extended(self, array: Array, size: int) -> Array:
        longer = self._empty(size)
        longer[: len(array)] = array
        return longer
