"""Which keys a table holds: creation, admission, eviction, expiry, and what changed since a save.

The shards of one process share one index and one set of rows, so their number costs nothing and
eviction sees them all. The caller checks all input and holds the lock. In a group, this is
one rank's part; `use` and `trim` are then collective wherever there is a budget or expiry.
"""

import weakref
from collections.abc import Iterable, Mapping

import numpy as np

from graphmill.base.arrays import Array
from graphmill.base.errors import InputError, option
from graphmill.base.messages import warn
from graphmill.base.signals import uninterrupted
from graphmill.base.threads import parallel_map
from graphmill.distributed.group import Group
from graphmill.distributed.route import Route
from graphmill.kernels import cpu
from graphmill.table.admission import Admission
from graphmill.table.index import Index
from graphmill.table.memory import Growing, Numbering
from graphmill.table.merging import Share, distinct
from graphmill.table.optimizers import ClickRule, Optimizer
from graphmill.table.rows import ClickRows, Rows, Update
from graphmill.table.settings import TableSettings
from graphmill.table.together import kth_smallest, total

# A row's mark says how it differs from the last save.
FREE, SAVED, CHANGED, NEW = range(4)
COUNTERS = ("pulls", "pushes", "skipped", "evicted", "expired")

# What a memory budget allows for a key beside its row, and for a key awaiting admission.
_KEY_BYTES, _WAITING_BYTES = 32, 24
_WAITING_PER_ROW, _LEAST_WAITING = 2, 1 << 16
# Choosing rows to evict scans the table, so a larger one frees a sixteenth more than it must.
_EXACT_BUDGET = 10_000


class Hold:
    """While this lives, its keys are neither evicted nor expired."""

    def __init__(self, keys: Array) -> None:
        self.keys = keys


class Contents:
    def __init__(self, settings: TableSettings, optimizer: Optimizer) -> None:
        self.settings = settings
        self.group = Group.of(None)
        self.index, self.rows, self._numbering = self._make_parts(optimizer)
        self.budget = self._row_budget()
        waiting = self.budget and max(_WAITING_PER_ROW * self.budget, _LEAST_WAITING)
        self.admission = Admission(settings.min_count, waiting, settings.threads)
        self._marks = Growing(np.uint8)
        # Kept only where needed: the clock at each row's last use, and how often it was pulled.
        self.usage: dict[str, Growing] = {}
        if self.budget or settings.expire_after:
            self.usage["last_used"] = Growing(np.uint32)
        if self.budget and settings.evict_by == "frequency":
            self.usage["uses"] = Growing(np.uint32)
        # "pulls" is the clock: it counts calls that may create rows, where usage is kept.
        self.counters = dict.fromkeys(COUNTERS, 0)
        self.holds: weakref.WeakSet[Hold] = weakref.WeakSet()
        self.save_id: str | None = None
        self._removed: list[Array] = []
        self._warned = False

    def _make_parts(self, optimizer: Optimizer) -> tuple[Index, Rows, Numbering]:
        rows = (ClickRows if isinstance(optimizer, ClickRule) else Rows)(self.settings, optimizer)
        return Index(self.settings.threads), rows, Numbering()

    def owners(self, keys: Array) -> Array:
        """The rank of each key."""
        return self.settings._shard_of(keys) % self.group.size

    def _row_budget(self) -> int | None:
        settings = self.settings
        if settings.max_memory is None:
            return settings.max_rows
        waiting = _WAITING_PER_ROW * _WAITING_BYTES if settings.min_count > 1 else 0
        each = self.rows.row_bytes + _KEY_BYTES + waiting
        fitting = int(settings.max_memory) // each
        if not fitting:
            raise InputError(
                f"{option('max_memory')} is {settings.max_memory} bytes, but one row takes {each}. "
                'Give a size such as "8G".'
            )
        return min(fitting, settings.max_rows or fitting)

    def nbytes(self) -> int:
        small = sum(each.row_bytes for each in (self._marks, *self.usage.values()))
        indexes = self.index.nbytes + self.admission.waiting.nbytes
        return self.rows.nbytes(self._numbering.end) + small * self._numbering.end + indexes

    def is_finite(self) -> bool:
        return self.rows.is_finite(self._numbering.end)

    # Pulling and pushing

    def use(self, keys: Array, rows: Array, numbered: bool = True) -> Array:
        """Records a pull, and completes `rows`, the keys' present numbers, with new rows,
        unless the caller will find them itself."""
        with uninterrupted():
            if self.usage:
                self.counters["pulls"] += 1
                self._stamp(rows)
                self._expire()
            missing = np.flatnonzero(rows == 0)
            new, earlier = keys[:0], None
            if len(missing):
                new, counts = distinct(keys[missing], Share.counts, self.settings.threads)
                if self.settings.min_count > 1:
                    new, earlier = self.admission.admit(new, counts)
            self.trim(room_for=len(new), spare_latest=True)
            if len(new):
                created = self._create(new)
                if numbered:
                    rows[missing] = self.index.find(keys[missing])
                if earlier is not None and "uses" in self.usage:
                    self.usage["uses"].array[created] = earlier
            if "uses" in self.usage:
                cpu.table_rows.count_uses(rows, self.usage["uses"].array)
        if self.budget and len(self.index) > self.budget and not self._warned:
            self._warned = True
            warn(
                f"{len(self.index):,} rows await a gradient, but the table's budget is "
                f"{self.budget:,}. It keeps them until the push. Raise the budget, or pull fewer."
            )
        return rows

    def step(
        self, updates: list[Update], rows: list[Array], skipped: int, optimizer: Optimizer
    ) -> None:
        with uninterrupted():
            self.rows.step(updates, rows, self.counters["pushes"], optimizer)
            self.counters["pushes"] += 1
            self.counters["skipped"] += skipped
            if self.save_id:
                parallel_map(self._mark_changed, rows, self.settings.threads)

    def release(self, holds: Iterable[Hold | None]) -> None:
        """Ends a push: rows that were kept for it may now be evicted."""
        for hold in filter(None, holds):
            self.holds.discard(hold)
        self.trim()

    def write(self, keys: Array, arrays: Mapping[str, Array]) -> None:
        """Sets any of what `read` gives, for distinct keys, creating their rows if need be."""
        with uninterrupted():
            rows = self.index.find(keys)
            missing = np.flatnonzero(rows == 0)
            if len(self.admission.waiting):
                self.admission.forget(keys[missing])
            rows[missing] = self._create(keys[missing])
            self._stamp(rows)
            self._mark_changed(rows)
            self.rows.write(rows, arrays["rows"])
            for name, values in arrays.items():
                if name in self.usage:
                    self.usage[name].array[rows] = values
                elif name.startswith("state."):
                    self.rows.write_state(rows, name.removeprefix("state."), values)

    def layout(self) -> dict[str, tuple[np.dtype[np.generic], tuple[int, ...]]]:
        """The type and shape of everything that a row has."""
        state, settings = self.rows.state_type, self.settings
        # The click rule's scalar weight is float32 whatever its vector is.
        dtype = "float32" if isinstance(self.rows.optimizer, ClickRule) else settings.dtype
        return {
            "rows": (np.dtype(dtype), (settings.dim,)),
            **{
                f"state.{name}": (state[name].base, state[name].shape) for name in state.names or ()
            },
            **dict.fromkeys(self.usage, (np.dtype(np.uint32), ())),
        }

    def read(self, rows: Array, name: str) -> Array:
        if name in self.usage:
            return self.usage[name].array[rows]
        if name == "rows":
            return self.rows.read(rows)
        return self.rows.read_state(rows, name.removeprefix("state."))

    # Coming and going

    def reserve(self, count: int) -> None:
        """All that can run out of memory, done before anything changes."""
        end = self._numbering.end_after(count)
        self.rows.reserve(end)
        self._reserve_marks(end)
        self.index.reserve(count)

    def _reserve_marks(self, end: int) -> None:
        for each in (self._marks, *self.usage.values()):
            each.reserve(end)

    def _take_rows(self, keys: Array) -> Array:
        self.reserve(len(keys))
        return self._numbering.take(len(keys))

    def _create(self, keys: Array) -> Array:
        rows = self._take_rows(keys)
        try:
            self.rows.create(keys, rows)
            self.index.insert(keys, rows)
        except BaseException:
            self._numbering.give_back(rows)
            raise
        self._marks.array[rows] = NEW
        self._stamp(rows)
        if "uses" in self.usage:
            self.usage["uses"].array[rows] = 0
        return rows

    def remove(self, keys: Array) -> int:
        """Removes distinct keys, and returns how many had rows."""
        with uninterrupted():
            if len(self.admission.waiting):
                self.admission.forget(keys)
            rows = self.index.find(keys)
            return self._drop(keys[rows != 0], rows[rows != 0])

    def _drop(self, keys: Array, rows: Array) -> int:
        if len(keys):
            self.index.remove(keys)
            if len(saved := keys[self._marks.array[rows] != NEW]):
                self._removed.append(saved)
            self._marks.array[rows] = FREE
            self.rows.release(rows)
            self._numbering.give_back(rows)
        return len(keys)

    def _stamp(self, rows: Array) -> None:
        if self.usage:
            self.usage["last_used"].array[rows] = self.counters["pulls"] % 2**32
            if self.save_id:
                self._mark_changed(rows)

    def _ages(self) -> Array:
        """Pulls since each row's last use. The subtraction wraps, as the clock does."""
        now = np.uint32(self.counters["pulls"] % 2**32)
        return now - self.usage["last_used"].array[: self._numbering.end]

    def _removable(self) -> Array:
        removable = self._marks.array[: self._numbering.end] != FREE
        held = np.concatenate([np.empty(0, np.uint64), *(hold.keys for hold in list(self.holds))])
        if self.group.size > 1:
            held = Route(self.group, self.owners(held)).send(held)
        removable[self.index.find(held)] = False
        removable[0] = False
        return removable

    def _expire(self) -> None:
        after = self.settings.expire_after
        if after and self.counters["pulls"] % max(after // 16, 1) == 0:
            stale = self._removable() & (self._ages() >= after)
            if stale.any():
                self.counters["expired"] += self._drop(*self.index.entries(stale))

    def trim(self, room_for: int = 0, spare_latest: bool = False) -> None:
        """Evicts down to the budget: the lowest score first, and among equals the lowest key."""
        group = self.group
        if (
            not self.budget
            or (excess := total(group, len(self.index) + room_for) - self.budget) <= 0
        ):
            return
        ages, removable = self._ages(), self._removable()
        if spare_latest:
            removable &= ages != 0
        scores = self.usage["uses"].array[: len(ages)] if "uses" in self.usage else ~ages
        ranked = scores[removable]
        excess += self.budget // 16 if self.budget > _EXACT_BUDGET else 0
        if not (count := min(excess, total(group, len(ranked)))):
            return
        highest = kth_smallest(group, ranked, count)
        keys, rows = self.index.entries(removable & (scores <= highest))
        chosen = scores[rows] < highest
        wanted = count - total(group, int(np.count_nonzero(chosen)))
        chosen |= keys <= kth_smallest(group, keys[~chosen], wanted)
        with uninterrupted():
            self.counters["evicted"] += self._drop(keys[chosen], rows[chosen])

    # Changes since the last save

    def _mark_changed(self, rows: Array) -> None:
        marks = self._marks.array
        marks[rows] = np.maximum(marks[rows], CHANGED)

    def changes(self) -> tuple[Array, Array]:
        """The keys removed, and the keys whose rows are new or changed."""
        removed = np.concatenate([np.empty(0, np.uint64), *self._removed])
        changed = self._marks.array[: self._numbering.end] >= CHANGED
        return np.sort(removed), self.index.entries(changed)[0]

    def mark_saved(self, save_id: str) -> None:
        with uninterrupted():
            marks = self._marks.array[: self._numbering.end]
            np.minimum(marks, SAVED, out=marks)
            self.save_id, self._removed = save_id, []
