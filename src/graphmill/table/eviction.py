"""Decides which keys get and keep rows: admission by count, LRU or LFU eviction, and expiry.

Time is counted in pulls. In a group, one budget covers all ranks, so choosing rows is collective.
"""

import weakref

import numpy as np

from graphmill.base.arrays import Array
from graphmill.base.errors import InputError, option
from graphmill.distributed.group import Group
from graphmill.distributed.route import Route
from graphmill.table.hash_index import HashIndex
from graphmill.table.memory import GrowableArray
from graphmill.table.settings import TableSettings

# What a memory budget allows for a key beside its row, and for a key awaiting admission.
_KEY_BYTES, _WAITING_BYTES = 32, 24
_WAITING_PER_ROW, _LEAST_WAITING = 2, 1 << 16
# Choosing rows to evict scans the table, so a larger one frees a sixteenth more than it must.
_EXACT_BUDGET = 10_000
_NOTHING = np.empty(0, np.uint64), np.empty(0, np.uint32)


class Hold:
    """While this lives, its keys are neither evicted nor expired."""

    def __init__(self, keys: Array) -> None:
        self.keys = keys


class AdmissionFilter:
    """Counts, exactly, the keys that have been pulled too seldom to get a row."""

    def __init__(self, settings: TableSettings, budget: int | None) -> None:
        self._min_count, self._threads = settings.min_count, settings.threads
        self._limit = budget and max(_WAITING_PER_ROW * budget, _LEAST_WAITING)
        # A key's value in this index is its count.
        self.waiting = HashIndex(self._threads)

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
        self.waiting = HashIndex(self._threads)
        self.waiting.insert(keys[kept], counts[kept] >> 1)


class EvictionPolicy:
    """Chooses the rows to remove, as keys and row numbers. `occupied` marks the rows in use."""

    def __init__(
        self, settings: TableSettings, group: Group, index: HashIndex, row_bytes: int
    ) -> None:
        self._settings, self._group, self._index = settings, group, index
        self.budget = _row_budget(settings, row_bytes)
        self.holds: weakref.WeakSet[Hold] = weakref.WeakSet()
        # Kept only where needed: the clock at each row's last use, and how often it was pulled.
        self.usage: dict[str, GrowableArray] = {}
        if self.budget or settings.expire_after:
            self.usage["last_used"] = GrowableArray(np.uint32)
        if self.budget and settings.evict_by == "frequency":
            self.usage["uses"] = GrowableArray(np.uint32)

    def _ages(self, end: int, now: int) -> Array:
        """Pulls since each row's last use. The subtraction wraps, as the clock does."""
        return np.uint32(now % 2**32) - self.usage["last_used"].array[:end]

    def _removable(self, occupied: Array) -> Array:
        removable, group = occupied != 0, self._group
        held = np.concatenate([np.empty(0, np.uint64), *(hold.keys for hold in list(self.holds))])
        if group.size > 1:
            held = Route(group, self._settings.shard_of(held) % group.size).send(held)
        removable[self._index.find(held)] = False
        removable[0] = False
        return removable

    def to_expire(self, occupied: Array, now: int) -> tuple[Array, Array]:
        after = self._settings.expire_after
        if not after or now % max(after // 16, 1):
            return _NOTHING
        stale = self._removable(occupied) & (self._ages(len(occupied), now) >= after)
        return self._index.entries(stale) if stale.any() else _NOTHING

    def to_evict(
        self, occupied: Array, now: int, room_for: int, spare_latest: bool
    ) -> tuple[Array, Array]:
        """Down to the budget: the lowest score first, and among equals the lowest key."""
        group, budget = self._group, self.budget
        if not budget or (excess := group.total(len(self._index) + room_for) - budget) <= 0:
            return _NOTHING
        ages, removable = self._ages(len(occupied), now), self._removable(occupied)
        if spare_latest:
            removable &= ages != 0
        scores = self.usage["uses"].array[: len(ages)] if "uses" in self.usage else ~ages
        ranked = scores[removable]
        excess += budget // 16 if budget > _EXACT_BUDGET else 0
        if not (count := min(excess, group.total(len(ranked)))):
            return _NOTHING
        highest = group.kth_smallest(ranked, count)
        keys, rows = self._index.entries(removable & (scores <= highest))
        chosen = scores[rows] < highest
        wanted = count - group.total(int(np.count_nonzero(chosen)))
        chosen |= keys <= group.kth_smallest(keys[~chosen], wanted)
        return keys[chosen], rows[chosen]


def _row_budget(settings: TableSettings, row_bytes: int) -> int | None:
    if settings.max_memory is None:
        return settings.max_rows
    waiting = _WAITING_PER_ROW * _WAITING_BYTES if settings.min_count > 1 else 0
    each = row_bytes + _KEY_BYTES + waiting
    fitting = int(settings.max_memory) // each
    if not fitting:
        raise InputError(
            f"{option('max_memory')} is {settings.max_memory} bytes, but one row takes {each}. "
            'Give a size such as "8G".'
        )
    return min(fitting, settings.max_rows or fitting)
