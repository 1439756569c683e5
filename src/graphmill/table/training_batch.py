"""A training step's keys, deduplicated and looked up once for both its pull and its push.

Threads split the batch by key, as in dedup.py, and keep their arrays from step to step.
"""

import numpy as np

from graphmill.base.arrays import Array, read_only
from graphmill.base.buffer_pool import BufferPool
from graphmill.base.threads import parallel_map, thread_count
from graphmill.kernels import cpu
from graphmill.table.keys import NO_SCALES, Push, unfit_gradient
from graphmill.table.memory import GrowableArray
from graphmill.table.partition import TablePartition
from graphmill.table.rows import CACHE_BYTES
from graphmill.table.tasks import task_count

# Fewer keys would not repay compiling the kernels. More bytes of rows would keep too much memory
# between steps.
_FEWEST_KEYS, _MOST_BYTES = 1 << 10, 1 << 26
# Every part scans all the keys. More threads than this do better with a pull by position.
_MOST_PARTS = 16


def _parts_for(keys: int, threads: int) -> int:
    return min(task_count(keys, threads), threads)


class _BatchPart:
    """Of the batch's positions, `size` are this part's, and they hold `count` distinct keys."""

    def __init__(self, room: int, dim: int) -> None:
        self.room, self.size, self.count = room, 0, 0
        self.positions, self.inverse = np.empty(room, np.int64), np.empty(room, np.uint32)
        distinct, self.rows = np.empty(room + 1, np.uint64), np.empty(room, np.uint32)
        slots, self.keys = np.empty(2 * room + 1, np.uint32), distinct[1:]
        self.scratch = self.positions, self.inverse, distinct, self.rows, slots
        self.sums = GrowableArray(np.float32, (dim,))


class TrainingBatch:
    """It has one holder at a time: the table hands it to one pull, and then to one push."""

    def __init__(self, dim: int, threads: int | None) -> None:
        self._dim, self._threads, self._outputs = dim, thread_count(threads), BufferPool(keep=2)
        self._parts: list[_BatchPart] = []
        self._size = 0
        # Of the index, when every key had its row.
        self._version: object = None

    @staticmethod
    def suits(partition: TablePartition, keys: int) -> bool:
        size = 4 * keys * partition.settings.dim
        is_plain = partition.rows.fills_lines and not partition.counts_repeats
        parts = _parts_for(keys, thread_count(partition.settings.threads))
        return is_plain and keys >= _FEWEST_KEYS and size <= _MOST_BYTES and parts <= _MOST_PARTS

    def pull(self, partition: TablePartition, keys: Array) -> tuple[Array, bool]:
        """The rows, and whether they are complete. If not, call `complete`."""
        owners = _parts_for(len(keys), self._threads)
        if owners != len(self._parts) or len(keys) > self._parts[0].room:
            self._parts = [_BatchPart(len(keys) + len(keys) // 4, self._dim) for _ in range(owners)]
        self._size, self._version = len(keys), None
        out = self._outputs.empty(4 * len(keys) * self._dim).view(np.float32).reshape(-1, self._dim)
        kernel, keys = cpu.table_batch.puller(self._dim), read_only(keys)
        # A table that keeps usage must record the pull before it is read.
        values = partition.rows.bits()[: 0 if partition.usage else None]
        shared = partition.index.views, values, out, out.nbytes >= CACHE_BYTES

        def pull_part(owner: int) -> bool:
            part = self._parts[owner]
            part.size, part.count, is_read = kernel(keys, owner, owners, part.scratch, *shared)
            return is_read

        if is_complete := all(parallel_map(pull_part, range(owners), self._threads)):
            self._version = partition.index.version
        return out, is_complete

    def distinct_keys(self) -> Array:
        return np.concatenate([part.keys[: part.count] for part in self._parts])

    def complete(self, partition: TablePartition, rows: Array, out: Array) -> None:
        """Fills `out`, given the row number of each of `distinct_keys`."""
        kernel, values = cpu.table_rows.spreader(self._dim), partition.rows.bits()
        for part in self._parts:
            part.rows[: part.count], rows = rows[: part.count], rows[part.count :]

        def read(part: _BatchPart) -> None:
            found, positions = part.rows[: part.count], part.positions[: part.size]
            kernel(values, found, positions, part.inverse, out, out.nbytes >= CACHE_BYTES)

        parallel_map(read, self._parts, self._threads)
        self._version = partition.index.version

    def summed(self, partition: TablePartition, push: Push) -> list[tuple[Push, Array, int]]:
        """Each part's sums, its rows, and 0 skipped keys; an empty list unless `push` has the keys
        of the last pull, and those still have the same rows."""
        is_plain = push.sources is None and len(push.keys) == self._size
        if not is_plain or self._version is not partition.index.version:
            return []
        kernel = cpu.table_batch.pulled_summer(self._dim)
        keys, gradients, prepared = read_only(push.keys), read_only(push.gradients), []
        for part in self._parts:
            part.sums.reserve(part.count + 1)
            summed = Push(part.keys[: part.count], part.sums.array[: part.count + 1])
            prepared.append((summed, part.rows[: part.count], 0))

        def sum_part(i: int) -> int:
            part, sums = self._parts[i], prepared[i][0].gradients
            return kernel(keys, gradients, part.scratch, part.size, NO_SCALES, sums)

        faults = parallel_map(sum_part, range(len(self._parts)), self._threads)
        if cpu.table_batch.OTHER_KEYS in faults:
            return []
        for part, fault in zip(self._parts, faults, strict=True):
            if fault >= 0:
                raise unfit_gradient(part.keys[fault])
        return prepared
