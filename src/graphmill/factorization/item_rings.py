"""The items' rows as partitions that go round the ranks, on the CPU or from GPU to GPU.

A rank holds one partition of each ring. With two rings it trains one partition while its other one
is in flight (Harp's model rotation; Zhang, Peng and Qiu, 2017).
"""

from collections.abc import Iterator
from typing import Any

import numpy as np

from graphmill.base.arrays import Array, aligned_zeros
from graphmill.distributed.group import Group
from graphmill.training.device_rows import DeviceMemory, Rows, download_into
from graphmill.training.partitions.rows import PartitionedRows


class ItemRings:
    """Partition p is rows cuts[p]..cuts[p + 1]-1. It is in ring p % rings, and its owner is rank
    p // rings. `own` is this rank's rows, in float32 matrices. Methods are collective."""

    def __init__(self, group: Group, cuts: Array, own: Rows, device: DeviceMemory) -> None:
        self._group, self.cuts, self._device = group, cuts, device
        self.rings = (len(cuts) - 1) // group.size
        self._widths = [matrix.shape[1] for matrix in own]
        self._own = range(group.rank * self.rings, (group.rank + 1) * self.rings)
        own_cuts = cuts[self._own.start : self._own.stop + 1]
        self._own_cuts = (own_cuts - own_cuts[0]).tolist()
        # In each ring, the owner of the partition that each rank holds or awaits.
        self._owners = np.tile(np.arange(group.size), (self.rings, 1))
        # The rows are either here or in partitions, each of which is one flat message.
        self._host = own
        self._pack()

    def _views(self, flat: Any) -> Rows:
        rows = len(flat) // sum(self._widths)
        ends = (rows * np.cumsum(self._widths)).tolist()
        return tuple(
            flat[end - rows * width : end].reshape(rows, width)
            for end, width in zip(ends, self._widths, strict=True)
        )

    def _pack(self) -> None:
        sizes = (np.diff(self.cuts) * sum(self._widths)).tolist()
        slots = self.rings * min(self._group.size, 2)
        self._partitions = PartitionedRows(self._group, sizes, self._own, slots, self._device)
        for number, start, stop in zip(self._own, self._own_cuts, self._own_cuts[1:], strict=False):
            at = 0
            for matrix in self._host:
                self._partitions.write(number, at, flat := matrix[start:stop].reshape(-1))
                at += len(flat)
        self._host = ()

    def _held(self, ring: int) -> int:
        return int(self._owners[ring, self._group.rank]) * self.rings + ring

    def on_device(self, ring: int) -> tuple[int, Rows]:
        """The number and the rows of this rank's partition of a ring, once it has arrived."""
        if self._host:
            self._pack()
        self._partitions.lend([number := self._held(ring)])
        return number, self._views(self._partitions.values(number))

    def snapshot(self, ring: int) -> tuple[slice, Rows]:
        """That partition's range, and its rows in host memory, only to be read."""
        number, rows = self.on_device(ring)
        return slice(*self.cuts[number : number + 2]), tuple(map(self._device.download, rows))

    def send(self, ring: int, owners: Array) -> None:
        """Starts to move a ring's partitions, so that rank r gets that of rank owners[r]."""
        if np.array_equal(owners, now := self._owners[ring]):
            return
        leaving, rank = self.on_device(ring)[0], self._group.rank
        to, source = int(np.argmax(owners == now[rank])), int(np.argmax(now == owners[rank]))
        self._owners[ring] = owners
        moves = ((leaving, to), (self._held(ring), source)) if to != rank else (None, None)
        self._partitions.start_exchange(*moves)

    def snapshots(self) -> Iterator[tuple[slice, Rows]]:
        """Every partition's `snapshot`, as all of them pass round the ranks once. One is valid
        until the next is asked for."""
        size = self._group.size
        for step in range(size):
            for ring in range(self.rings):
                here = self.snapshot(ring)
                if step + 1 < size:
                    self.send(ring, (self._owners[ring] + 1) % size)
                yield here

    def on_host(self) -> Rows:
        """Brings this rank's own rows back to host memory, to read or to change."""
        if not self._host:
            for ring in range(self.rings):
                self.send(ring, np.arange(self._group.size))
            self._partitions.settle()
            arrived = [self.on_device(ring)[1] for ring in range(self.rings)]
            self._host = self._views(aligned_zeros(self._own_cuts[-1] * sum(self._widths)))
            for start, rows in zip(self._own_cuts, arrived, strict=False):
                for matrix, part in zip(self._host, rows, strict=True):
                    download_into(matrix[start:], part, self._device)
            del self._partitions
        return self._host
