"""Pulls and pushes on the CPU. Threads split a batch, by position to pull and by key to push."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from graphmill.base.arrays import Array, aligned_empty
from graphmill.base.threads import spans
from graphmill.kernels import cpu
from graphmill.table.dedup import UniqueKeys, map_unique, unique_keys
from graphmill.table.eviction import Hold
from graphmill.table.keys import Bags, Push, as_floats, as_keys
from graphmill.table.local import LocalTable
from graphmill.table.optimizers import Adagrad, Optimizer
from graphmill.table.partition import TablePartition
from graphmill.table.tasks import in_parallel

# A writer waits for no more lookups than these.
_KEYS_PER_LOCK = 1 << 15


class RowsInPlace(NamedTuple):
    """What `CpuTable.in_place` lends. Keep neither beyond its block."""

    # Every row by its number, to read.
    values: Array
    # Steps distinct rows by their float32 gradients, which are padded to whole vectors unless a row
    # is one value. Threads may step different rows at once.
    step: Callable[[Array, Array], None]


class CpuTable(LocalTable):
    partition_type = TablePartition
    as_keys = staticmethod(as_keys)
    as_floats = staticmethod(as_floats)

    def pull(self, keys: Array, create: bool, bags: Bags | None = None) -> Array:
        if bags is not None:
            with self._looking_up(keys, create) as rows:
                assert rows is not None
                return self.partition.rows.pool(rows, bags)
        out = aligned_empty(len(keys), self.dim)

        def read(rows: Array, span: slice) -> None:
            self.partition.rows.read_into(rows, out[span])

        with self._looking_up(keys, create, read) as rows:
            if rows is not None:
                in_parallel(lambda span: read(rows[span], span), len(rows), self.settings.threads)
        return out

    @contextlib.contextmanager
    def _looking_up(
        self, keys: Array, create: bool, read: Callable[[Array, slice], None] | None = None
    ) -> Iterator[Array | None]:
        """Holds the lock and yields the keys' row numbers; or None, if no row had to be created
        and so each thread could `read` its span as soon as it had found it."""
        rows, seen = np.empty(len(keys), np.uint32), None

        def find(span: slice) -> bool:
            rows[span] = found = self.partition.index.find(keys[span], threaded=False)
            complete = not create or np.count_nonzero(found) == len(found)
            if complete and read:
                read(found, span)
            return bool(complete)

        if not (create and self.partition.usage):
            with self.reading():
                seen = self.partition, self.partition.index.version
                if all(in_parallel(find, len(keys), self.settings.threads)):
                    yield None if read else rows
                    return
        with self.changing():
            stale = seen != (self.partition, self.partition.index.version)
            yield self.partition.use(keys, self.partition.index.find(keys) if stale else rows)

    def push(
        self, push: Push, releasing: Sequence[Hold | None] = (), optimizer: Optimizer | None = None
    ) -> None:
        def prepare(part: UniqueKeys) -> tuple[Push, Array, int]:
            summed, rows = part.summed(push), self.partition.index.find(part.keys, threaded=False)
            if np.count_nonzero(rows) == len(rows):
                return summed, rows, 0
            return summed, rows, int(part.repeats(push)[rows == 0].sum())

        with self.changing():
            optimizer = optimizer or self.partition.optimizer
            prepared = map_unique(push.keys, prepare, self.settings.threads)
            parts, rows, skips = zip(*prepared, strict=True)
            self.partition.step(list(parts), list(rows), sum(skips), optimizer)
            self.partition.release(releasing)

    def coalesce(self, push: Push) -> Push:
        def of_part(part: UniqueKeys) -> Push:
            summed = part.summed(push)
            unpadded = np.ascontiguousarray(summed.gradients[:, : self.dim])
            return Push(part.keys, unpadded, summed.events, part.repeats(push).astype(np.uint64))

        return Push.joined(map_unique(push.keys, of_part, self.settings.threads))

    @property
    def steps_in_place(self) -> bool:
        """Whether rows are Adagrad's, in float32, and keep their numbers: none waits, is evicted or
        expires. A trainer may then look its keys up once, and use `in_place`."""
        is_plain = self.settings.dtype == "float32" and isinstance(
            self.partition.optimizer, Adagrad
        )
        return is_plain and not self.partition.usage and self.settings.min_count == 1

    def look_ahead(self, keys: Array) -> Callable[[], Array]:
        """Does on any thread the part of `row_numbers` that changes nothing. What it returns does
        the rest, unless a row was removed or a save loaded in between."""
        rows = np.empty(len(keys), np.uint32)
        for start, stop in spans(len(keys), _KEYS_PER_LOCK):
            with self.reading():
                rows[start:stop] = self.partition.index.find(keys[start:stop], threaded=False)
        missing = unique_keys(keys, np.flatnonzero(rows == 0))

        def finish() -> Array:
            rows[missing.positions] = self.row_numbers(missing.keys)[missing.inverse]
            return rows

        return finish

    def row_numbers(self, keys: Array) -> Array:
        """Creates the missing rows. The numbers hold until a row is removed or a save loaded."""
        with self._looking_up(keys, create=True) as rows:
            assert rows is not None
            return rows

    @contextlib.contextmanager
    def in_place(self) -> Iterator[RowsInPlace]:
        """Keeps the rows from moving during many steps, which need no lookup and no copy.

        It is for the table's one trainer: other threads may look keys up meanwhile.
        """

        def step(rows: Array, gradients: Array) -> None:
            partition.rows.step_in_place(rows, gradients, partition.optimizer)
            if partition.save_id:
                partition.mark_changed(rows)

        with self.reading():
            partition = self.partition
            partition.counters["pushes"] += 1
            yield RowsInPlace(partition.rows.values(), step)

    def unique(self, keys: Array, counting: bool) -> tuple[Array, Array, Array | None]:
        parts = map_unique(keys, lambda part: part, self.settings.threads)
        inverse, first = np.empty(len(keys), np.uint32), 0
        for part in parts:
            inverse[part.positions] = part.inverse + first
            first += len(part.keys)
        counts = np.concatenate([part.counts() for part in parts]) if counting else None
        return np.concatenate([part.keys for part in parts]), inverse, counts

    def owners(self, keys: Array) -> Array:
        return self.partition.owners(keys)

    def repeat(self, keys: Array, counts: Array) -> Array:
        return np.repeat(keys, counts)

    def expand(self, rows: Array, order: Array, inverse: Array, bags: Bags | None) -> Array:
        arrival = np.empty(len(order), np.uint32)
        arrival[order] = np.arange(len(order))
        places = arrival.take(inverse)
        if bags is None:
            return rows.take(places, axis=0)
        out = aligned_empty(len(bags), self.dim)
        cpu.table_rows.pooler(0)(rows, places, bags.scales, bags.offsets, out)
        return out
