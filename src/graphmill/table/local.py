"""The rows that one process holds, under a read-write lock: what the CPU and CUDA backends share.

Pulls and pushes are each device's own. All else takes NumPy arrays, and is written here once.
"""

import os
import threading
import weakref
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, ClassVar

import numpy as np

from graphmill import store
from graphmill.base.arrays import Array
from graphmill.base.errors import InputError
from graphmill.distributed.group import Group
from graphmill.distributed.save import distributed_save
from graphmill.table import storage
from graphmill.table.dedup import UniqueKeys, distinct
from graphmill.table.eviction import Hold
from graphmill.table.keys import Bags, Push, as_keys
from graphmill.table.optimizers import Optimizer
from graphmill.table.partition import TablePartition
from graphmill.table.resharding import RankState, reshard
from graphmill.table.settings import TableSettings


class ReadWriteLock:
    """A waiting writer goes before later readers, so that lookups cannot starve training."""

    def __init__(self) -> None:
        self._reset()
        _locks.add(self)

    def _reset(self) -> None:
        self._turn = threading.RLock()
        self._no_readers = threading.Condition(threading.Lock())
        self._readers: set[object] = set()

    @contextmanager
    def shared(self) -> Iterator[None]:
        reader = object()
        try:
            with self._turn:
                self._readers.add(reader)
            yield
        finally:
            with self._no_readers:
                self._readers.discard(reader)
                self._no_readers.notify()

    @contextmanager
    def exclusive(self) -> Iterator[None]:
        with self._turn:
            if self._readers:
                with self._no_readers:
                    self._no_readers.wait_for(lambda: not self._readers)
            yield


_locks: weakref.WeakSet[ReadWriteLock] = weakref.WeakSet()


def _reset_locks() -> None:
    """The threads that held them do not exist in a forked child."""
    for lock in _locks:
        lock._reset()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_reset_locks)


class LocalTable(ABC):
    """A `TableBackend` for the keys that this rank owns."""

    partition_type: ClassVar[type[TablePartition]]

    def __init__(self, settings: TableSettings, optimizer: Optimizer, group: Group) -> None:
        self.settings, self.group, self.dim = settings, group, settings.dim
        self._lock, self._process = ReadWriteLock(), os.getpid()
        self.partition = self.partition_type(settings, optimizer, group)

    def reading(self) -> AbstractContextManager[None]:
        self._check_process()
        return self._lock.shared()

    def changing(self) -> AbstractContextManager[None]:
        self._check_process()
        return self._lock.exclusive()

    def _check_process(self) -> None:
        if self.settings.mapped_in is not None and os.getpid() != self._process:
            raise InputError(
                "A mapped table cannot be used after a fork: both processes would write one file. "
                "Save it, and load it in the child."
            )

    # Each device's own, on its arrays or tensors

    @abstractmethod
    def as_keys(self, keys: Any) -> Any:
        """A caller's keys, checked, contiguous and on this device."""

    @abstractmethod
    def as_floats(self, values: Any, shape: tuple[int, ...], name: str) -> Any: ...

    @abstractmethod
    def pull(self, keys: Any, create: bool, bags: Bags | None = None) -> Any:
        """A row for each key, or for each of the `bags`, which hold those keys."""

    @abstractmethod
    def push(
        self, push: Push, releasing: Sequence[Hold | None] = (), optimizer: Optimizer | None = None
    ) -> None:
        """Steps each row once, by `optimizer` if given, and then lets the held rows be evicted."""

    @abstractmethod
    def coalesce(self, push: Push) -> Push:
        """The same push with each key once. Not collective. Raises `UnfitGradientError`."""

    # What `ShardedTable` needs of a device

    @abstractmethod
    def unique(self, keys: Any, counting: bool) -> tuple[Any, Any, Any]:
        """The distinct keys, each key's place among them, and their counts if `counting`."""

    @abstractmethod
    def owners(self, keys: Any) -> Any:
        """The rank of each key."""

    @abstractmethod
    def repeat(self, keys: Any, counts: Any) -> Any: ...

    @abstractmethod
    def expand(self, rows: Any, order: Any, inverse: Any, bags: Bags | None) -> Any:
        """Undoes `unique`, given the row of distinct key `order[i]` as `rows[i]`: a row for each
        key, or for each bag."""

    def allocating(self, on_all_ranks: bool = False) -> AbstractContextManager[None]:
        """Explains a lack of device memory in the block. With `on_all_ranks`, all raise it."""
        return nullcontext()

    # By key, on the host

    def send_to_owners(self, coalesced: Push) -> Push:
        return coalesced

    def hold(self, keys: Any) -> Hold | None:
        """Spares the keys from eviction and expiry until the result is dropped."""
        if not self.partition.usage:
            return None
        hold = Hold(as_keys(keys).reshape(-1))
        with self.changing():
            self.partition.eviction.holds.add(hold)
        return hold

    def read(self, keys: Array, names: Sequence[str]) -> dict[str, Array]:
        """The arrays that `TablePartition.layout` names; "present" says which keys have rows."""
        with self.reading():
            rows = self.partition.index.find(keys)
            return {
                name: rows != 0 if name == "present" else self.partition.read(rows, name)
                for name in names
            }

    def assign(self, keys: Array, arrays: Mapping[str, Array]) -> None:
        with self.changing():
            partition = self.partition
            partition.counters["pulls"] += bool(partition.usage)
            for block in storage.blocks_of(partition, len(keys)):
                found, last = distinct(
                    keys[block], UniqueKeys.last_positions, self.settings.threads
                )
                if len(found) == len(keys[block]):
                    partition.write(keys[block], {name: arrays[name][block] for name in arrays})
                else:
                    partition.write(found, {name: arrays[name][block][last] for name in arrays})
                if partition.group.size == 1:  # ranks have different numbers of blocks
                    partition.trim()
            partition.trim()

    def remove(self, keys: Array) -> int:
        found, _ = distinct(keys, UniqueKeys.counts, self.settings.threads)
        with self.changing():
            return self.partition.remove(found)

    def row_count(self) -> int:
        return len(self.partition.index)

    def statistics(self) -> dict[str, Any]:
        with self.reading():
            partition, shards = self.partition, self.settings.shards
            sizes = [len(partition.index)]
            if shards > 1:
                keys = partition.index.entries()[0]
                sizes = np.bincount(self.settings.shard_of(keys), minlength=shards).tolist()
            return {
                "rows": len(partition.index),
                "rows_per_shard": sizes,
                "bytes": partition.nbytes(),
                "waiting": len(partition.admission.waiting),
                **{name: partition.counters[name] for name in ("skipped", "evicted", "expired")},
            }

    def is_finite(self) -> bool:
        with self.reading():
            return self.partition.is_finite()

    # Saving and loading. In a group, all but `to_arrays` are collective.

    def save(self, folder: store.Folder, delta: bool) -> None:
        with self.changing():
            with self.group.raise_on_all():
                delta = delta and storage.delta_will_do(self.partition, folder)
            parent = self.partition.save_id if delta else None
            with distributed_save(self.group, folder, storage.KIND, parent) as writer:
                storage.write(self.partition, writer, delta)
            self.partition.mark_saved(writer.save_id)

    def write(self, writer: store.Writer) -> None:
        """Adds the table to a model's save or a checkpoint."""
        with self.reading():
            storage.write(self.partition, writer)

    def load(self, stored: store.Stored) -> None:
        with self.changing():
            self.partition = self._empty_partition()
            storage.read(self.partition, stored)

    def to_arrays(self) -> dict[str, Array]:
        with self.reading():
            return storage.to_arrays(self.partition)

    def load_arrays(self, arrays: Mapping[str, Array]) -> None:
        """Replaces all rows by what `to_arrays` gave. If the arrays do not fit, nothing changes."""
        with self.changing():
            with self.group.raise_on_all():
                fresh = self._empty_partition()
                storage.from_arrays(fresh, arrays)
            fresh.trim()
            self.partition = fresh

    def load_rank_states(self, states: Sequence[RankState]) -> None:
        """`load_arrays`, for a table that was on any number of ranks."""
        self.load_arrays(reshard(self._empty_partition(), states))

    def _empty_partition(self) -> TablePartition:
        return self.partition_type(self.settings, self.partition.optimizer, self.group)
