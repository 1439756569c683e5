"""Counts, exactly, the keys that have been pulled too seldom to get a row."""

import numpy as np

from graphmill.base.arrays import Array
from graphmill.table.index import Index


class Admission:
    def __init__(self, min_count: int, limit: int | None, threads: int | None) -> None:
        self._min_count, self._limit, self._threads = min_count, limit, threads
        # A key's number in this index is its count.
        self.waiting = Index(threads)

    def admit(self, keys: Array, counts: Array) -> tuple[Array, Array]:
        """Adds to the counts of distinct keys. Gives those that now qualify, and their counts
        before this call."""
        self.waiting.reserve(len(keys))
        before = self.forget(keys)
        totals = before + counts
        admitted = totals >= self._min_count
        self.waiting.insert(keys[~admitted], totals[~admitted].astype(np.uint32))
        while self._limit is not None and len(self.waiting) > self._limit:
            self._halve()
        return keys[admitted], before[admitted]

    def forget(self, keys: Array) -> Array:
        """Drops the counts of distinct keys, and returns them."""
        counts = self.waiting.find(keys)
        self.waiting.remove(keys[counts != 0])
        return counts

    def _halve(self) -> None:
        keys, counts = self.waiting.entries()
        kept = counts > 1
        self.waiting = Index(self._threads)
        self.waiting.insert(keys[kept], counts[kept] >> 1)
