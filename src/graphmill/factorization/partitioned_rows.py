"""Row partitions that are passed between ranks for training, on the CPU or from GPU to GPU.

A rank holds one partition of each ring. With two rings it trains one partition while its other one
is in flight (Harp's model rotation; Zhang, Peng and Qiu, 2017).
"""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from graphmill.base.arrays import Array
from graphmill.distributed.group import Group
from graphmill.factorization.device_rows import DeviceMemory, HostMemory, Rows, download_into


class PartitionedRows:
    """Partition p is rows cuts[p]..cuts[p + 1]-1. It is in ring p % rings, and its owner is rank
    p // rings. `own` is this rank's rows, in matrices of one dtype. Methods are collective."""

    def __init__(self, group: Group, cuts: Array, own: Rows, device: DeviceMemory) -> None:
        self._group, self.cuts, self._device = group, cuts, device
        self.rings = (len(cuts) - 1) // group.size
        self._widths, self._dtype = [matrix.shape[1] for matrix in own], own[0].dtype
        own_cuts = cuts[group.rank * self.rings :][: self.rings + 1]
        self._own_cuts = (own_cuts - own_cuts[0]).tolist()
        # The rows are either here, or in a flat buffer for each ring, which travels as one message.
        self._host, self._buffers = own, list[Any]()
        # In each ring, the owner of the partition that each rank holds or awaits.
        self._owners = np.tile(np.arange(group.size), (self.rings, 1))
        self._waits: list[list[Callable[[], Any]]] = [[] for _ in range(self.rings)]
        self._pack()

    def _buffer(self, rows: int, device: DeviceMemory) -> Any:
        return device.empty(int(rows) * sum(self._widths), self._dtype)

    def _views(self, buffer: Any) -> Rows:
        rows = len(buffer) // sum(self._widths)
        ends = (rows * np.cumsum(self._widths)).tolist()
        return tuple(
            buffer[end - rows * width : end].reshape(rows, width)
            for end, width in zip(ends, self._widths, strict=True)
        )

    def _pack(self) -> None:
        for ring in range(self.rings):
            start, stop = self._own_cuts[ring : ring + 2]
            buffer = self._buffer(stop - start, HostMemory())
            for view, matrix in zip(self._views(buffer), self._host, strict=True):
                view[...] = matrix[start:stop]
            self._buffers.append(self._device.upload(buffer))
        self._host = ()

    def on_device(self, ring: int) -> tuple[int, Rows]:
        """The number and the rows of this rank's partition of a ring, once it has arrived."""
        if self._host:
            self._pack()
        while self._waits[ring]:
            self._waits[ring].pop()()
        owner = int(self._owners[ring, self._group.rank])
        return owner * self.rings + ring, self._views(self._buffers[ring])

    def snapshot(self, ring: int) -> tuple[slice, Rows]:
        """That partition's range, and its rows in host memory, only to be read."""
        number, rows = self.on_device(ring)
        return slice(*self.cuts[number : number + 2]), tuple(map(self._device.download, rows))

    def send(self, ring: int, owners: Array) -> None:
        """Starts to move a ring's partitions, so that rank r gets that of rank owners[r]."""
        if np.array_equal(owners, now := self._owners[ring]):
            return
        self.on_device(ring)
        rank, old = self._group.rank, self._buffers[ring]
        to, source = int(np.argmax(owners == now[rank])), int(np.argmax(now == owners[rank]))
        coming = owners[rank] * self.rings + ring
        new = self._buffer(self.cuts[coming + 1] - self.cuts[coming], self._device)
        self._waits[ring].append(self._group.start_send_recv(old, to, new, source))
        self._buffers[ring], self._owners[ring] = new, owners

    def snapshots(self) -> Iterator[tuple[slice, Rows]]:
        """Every partition's `snapshot`, as all of them pass round the ranks once."""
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
            arrived = [self.on_device(ring)[1] for ring in range(self.rings)]
            self._host = self._views(self._buffer(self._own_cuts[-1], HostMemory()))
            for start, rows in zip(self._own_cuts, arrived, strict=False):
                for matrix, part in zip(self._host, rows, strict=True):
                    download_into(matrix[start:], part, self._device)
            self._buffers = []
        return self._host
