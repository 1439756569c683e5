"""`PartitionedRows`: row partitions that are lent to this rank's threads or GPU, a few at a time.

A lent partition lies in a slot of one buffer on the device. The others are at home, in host memory
or on disk, or with other ranks. They are loaded, written back and sent while training goes on.
"""

import mmap
from collections.abc import Callable, Iterable, Sequence
from concurrent import futures
from typing import Any

import numpy as np

from graphmill.base.arrays import Array, aligned_zeros, padded_width
from graphmill.base.threads import in_background, parallel_map, spans
from graphmill.distributed.group import Group
from graphmill.store import Writer
from graphmill.training.device_rows import DeviceMemory
from graphmill.training.partitions.homes import PartitionHome, all_finite

_FLOATS_PER_COPY = 1 << 22


class PartitionedRows:
    """Partition p is `sizes[p]` float32. This rank begins with the partitions `own`, which it must
    `write` before it lends them. Without a `home`, there must be a slot for each of those, and for
    each that is being sent."""

    def __init__(
        self,
        group: Group,
        sizes: Sequence[int],
        own: Iterable[int],
        slots: int,
        device: DeviceMemory,
        home: PartitionHome | None = None,
    ) -> None:
        self._group, self._sizes, self._device, self._home = group, sizes, device, home
        self._shape = (slots, padded_width(max(sizes)))
        self._buffer: Any = None
        self.held = set(own)
        # In the order of their last use.
        self._slot_of = {} if home else {number: slot for slot, number in enumerate(self.held)}
        self._free = list(range(len(self._slot_of), slots))
        # Partitions whose slot differs from their home.
        self._changed = set(self._slot_of)
        # The last copy to or from the home, by slot and by partition.
        self._slot_copies: dict[int, futures.Future[None]] = {}
        self._copies: dict[int, futures.Future[None]] = {}
        # Exchanges under way: the slot that leaves, the partition that arrives, and its wait.
        self._exchanges: list[tuple[int | None, int | None, Callable[[], Any]]] = []
        if home is None:  # threads write to the slots from the start
            self._allocate()

    def _allocate(self) -> None:
        size = self._shape[0] * self._shape[1]
        self._buffer = self._device.empty(size, np.float32).reshape(self._shape)

    @property
    def buffer(self) -> Any:
        """A row for each slot, on the device."""
        if self._buffer is None:
            self._allocate()
        return self._buffer

    def values(self, number: int) -> Any:
        """Those of a partition that is lent."""
        return self.buffer[self._slot_of[number], : self._sizes[number]]

    def lend(self, numbers: Sequence[int], coming: Sequence[int] = ()) -> list[int]:
        """The slots of some partitions, once all are there, to read and change until the next call.
        Any other slots begin to load those that are `coming`."""
        for number in numbers:
            self._fetch(number, numbers)
        kept = [*numbers, *(number for number in coming if number in self._slot_of)]
        for number in coming:
            if number in self.held and number not in kept and len({*kept}) < self._shape[0]:
                self._fetch(number, kept)
                kept.append(number)
        for number in numbers:
            self._await(number)
        self._changed.update(numbers)
        return [self._slot_of[number] for number in numbers]

    def start_exchange(
        self, leaving: tuple[int, int] | None, coming: tuple[int, int] | None
    ) -> None:
        """Starts to send a partition to a rank and to receive one from a rank, each given as
        (partition, rank). All ranks take part, with None if they have nothing to do."""
        sent = received = self.buffer[0, :0]
        slot = None
        if leaving:
            (slot,), sent = self.lend(leaving[:1]), self.values(leaving[0])
            del self._slot_of[leaving[0]]
            self.held.remove(leaving[0])
            self._changed.remove(leaving[0])
            if self._home:
                self._copies.pop(leaving[0], None)
                self._home.forget(leaving[0])
        if coming:
            self._slot_of[coming[0]] = target = self._free_slot(())
            if copy := self._slot_copies.pop(target, None):
                copy.result()
            self.held.add(coming[0])
            self._changed.add(coming[0])
            received = self.values(coming[0])
        to, source = (each[1] if each else self._group.rank for each in (leaving, coming))
        wait = self._group.start_send_recv(sent, to, received, source)
        self._exchanges.append((slot, coming[0] if coming else None, wait))

    def read(self, number: int, start: int, out: Array) -> None:
        """Fills `out`, in host memory, from a partition's floats. Call `settle` first."""
        if number in self._slot_of:
            out[:] = self._device.download(self.values(number)[start : start + len(out)])
        else:
            assert self._home is not None
            self._home.read(number, start, out)

    def write(self, number: int, start: int, values: Array) -> None:
        """The reverse of `read`."""
        if number in self._slot_of:
            self.values(number)[start : start + len(values)] = self._device.upload(values)
            self._changed.add(number)
        else:
            assert self._home is not None
            self._home.write(number, start, values)

    def settle(self) -> None:
        """Waits until nothing is in flight."""
        while self._exchanges:
            self._finish_exchange()
        for copy in [*self._copies.values(), *self._slot_copies.values()]:
            copy.result()

    def flush(self) -> None:
        """Brings the home, if there is one, up to date."""
        self.settle()
        for number in list(self._changed) if self._home else ():
            self._write_back(number)
        self.settle()

    def vacate(self) -> None:
        """Sends every partition home, if there is one, and frees the slots' memory."""
        self.flush()
        if self._home:
            self._slot_of, self._free, self._buffer = {}, list(range(self._shape[0])), None

    def is_finite(self, threads: int | None) -> bool:
        self.flush()
        if self._home:
            return all(parallel_map(self._home.is_finite, list(self.held), threads))
        return all(all_finite(self._device.download(self.values(n))) for n in self.held)

    def save(self, writer: Writer, name: str) -> list[int]:
        """After `is_finite`, writes this rank's partitions as parts, and gives their numbers."""
        for number in (numbers := sorted(self.held)):
            if self._home:
                self._home.save(number, writer, name)
            else:
                writer.array(name, self._device.download(self.values(number)))
        return numbers

    def close(self) -> None:
        """Lets the copies end, however they do, so that the home can be removed."""
        futures.wait([*self._copies.values(), *self._slot_copies.values()])

    def _await(self, number: int) -> None:
        while any(arriving == number for _, arriving, _ in self._exchanges):
            self._finish_exchange()
        if copy := self._copies.get(number):
            copy.result()

    def _finish_exchange(self) -> None:
        slot, _, wait = self._exchanges.pop(0)
        wait()
        if slot is not None:
            self._free.append(slot)

    def _fetch(self, number: int, kept: Sequence[int]) -> None:
        if number in self._slot_of:
            self._slot_of[number] = self._slot_of.pop(number)
            return
        self._slot_of[number] = self._free_slot(kept)
        self._copy(number, loading=True)

    def _free_slot(self, kept: Sequence[int]) -> int:
        """Its former partition may still be on its way home."""
        while self._exchanges and not self._free:
            self._finish_exchange()
        if self._free:
            return self._free.pop()
        oldest = next(number for number in self._slot_of if number not in kept)
        self._write_back(oldest)
        return self._slot_of.pop(oldest)

    def _write_back(self, number: int) -> None:
        if number in self._changed:
            self._changed.remove(number)
            self._copy(number, loading=False)

    def _copy(self, number: int, loading: bool) -> None:
        """Starts a copy between a partition's slot and its home, after the earlier ones of both."""
        slot, values = self._slot_of[number], self.values(number)
        earlier = [each for each in (self._slot_copies.get(slot), self._copies.get(number)) if each]

        def copy() -> None:
            while earlier:
                earlier.pop().result()
            assert self._home is not None
            if isinstance(values, np.ndarray):
                (self._home.read if loading else self._home.write)(number, 0, values)
            else:
                self._copy_through_host(number, values, loading)

        self._slot_copies[slot] = self._copies[number] = in_background(copy)

    def _copy_through_host(self, number: int, values: Any, loading: bool) -> None:
        assert self._home is not None
        block = aligned_zeros(min(len(values), _FLOATS_PER_COPY), np.float32, mmap.PAGESIZE)
        for start, stop in spans(len(values), len(block)):
            if loading:
                self._home.read(number, start, block[: stop - start])
                values[start:stop] = self._device.upload(block[: stop - start])
            else:
                block[: stop - start] = self._device.download(values[start:stop])
                self._home.write(number, start, block[: stop - start])
        self._device.download(values[:1])  # waits, since the trainer may be on another stream
