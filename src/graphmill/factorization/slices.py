"""Rows that leave their home in host memory to be trained: for a GPU, and round the ranks.

In a group the items form two rings of slices, so that a rank trains one slice while its other one
is in flight (Harp's model rotation; Zhang, Peng and Qiu, 2017).
"""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from graphmill.base.arrays import Array, aligned_zeros
from graphmill.base.threads import spans
from graphmill.distributed.group import Group
from graphmill.kernels.cuda.device import CudaDevice

# Factors and state, as arrays or as tensors on a GPU.
Rows = tuple[Any, Any]
_ROWS_AT_ONCE = 1 << 16


class Slices:
    """Slice s is rows cuts[s]..cuts[s + 1]-1. It is in ring s % rings, and its home is rank
    s // rings. All ranks must make the same calls."""

    def __init__(self, group: Group, cuts: Array, home: Rows, gpu: CudaDevice | None) -> None:
        self._group, self.cuts, self._gpu = group, cuts, gpu
        self.rings, self._width = (len(cuts) - 1) // group.size, home[0].shape[1]
        self._own_cuts = cuts[group.rank * self.rings :][: self.rings + 1]
        self._home: Rows | None = home
        self._held: list[Rows] = []
        # In a group, what holds both parts of a slice, so that they travel as one message.
        self._parcels: list[Any] = []
        # In each ring, the home of the slice that each rank holds or awaits.
        self._homes = np.tile(np.arange(group.size), (self.rings, 1))
        self._waits: list[list[Callable[[], Any]]] = [[] for _ in range(self.rings)]

    def leave_home(self) -> None:
        if self._held or self._home is None:
            return
        factors, state = self._home
        held = [(factors[part], state[part]) for part in self._parts_of_home()]
        gpu = self._gpu
        if self._group.size == 1:
            self._held = [(gpu.upload(a), gpu.upload(b)) for a, b in held] if gpu else held
            return
        parcels = [self._parcel(len(factors), None) for factors, _ in held]
        for parcel, rows in zip(parcels, held, strict=True):
            for packed, part in zip(self._rows_in(parcel), rows, strict=True):
                packed[...] = part
        self._parcels = [gpu.upload(parcel) if gpu else parcel for parcel in parcels]
        self._held, self._home = [*map(self._rows_in, self._parcels)], None

    def _parts_of_home(self) -> list[slice]:
        cuts = self._own_cuts - self._own_cuts[0]
        return [slice(*cuts[ring : ring + 2]) for ring in range(self.rings)]

    def _parcel(self, rows: int, gpu: CudaDevice | None) -> Any:
        make: Any = aligned_zeros if gpu is None else gpu.empty
        return make(int(rows) * (self._width + 4), np.float32)

    def _rows_in(self, parcel: Any) -> Rows:
        rows = len(parcel) // (self._width + 4)
        cut = rows * self._width
        return parcel[:cut].reshape(rows, self._width), parcel[cut:].reshape(rows, 4)

    def send(self, ring: int, homes: Array) -> None:
        """Starts to move a ring's slices, so that rank r gets the one whose home is homes[r]."""
        if np.array_equal(homes, now := self._homes[ring]):
            return
        self.take(ring)
        rank, old = self._group.rank, self._parcels[ring]
        to, source = int(np.argmax(homes == now[rank])), int(np.argmax(now == homes[rank]))
        coming = homes[rank] * self.rings + ring
        new = self._parcel(self.cuts[coming + 1] - self.cuts[coming], self._gpu)
        self._waits[ring].append(self._group.start_send_recv(old, to, new, source))
        self._parcels[ring], self._held[ring] = new, self._rows_in(new)
        self._homes[ring] = homes

    def take(self, ring: int) -> tuple[int, Rows]:
        """This rank's slice of a ring, once it is here, and its number."""
        self.leave_home()
        while self._waits[ring]:
            self._waits[ring].pop()()
        return int(self._homes[ring, self._group.rank]) * self.rings + ring, self._held[ring]

    def read(self, ring: int) -> tuple[int, Rows]:
        """`take`, in host memory and only to be read."""
        number, (factors, state) = self.take(ring)
        if self._gpu:
            factors, state = self._gpu.download(factors), self._gpu.download(state)
        return number, (factors, state)

    def tour(self) -> Iterator[tuple[int, Rows]]:
        """Reads every slice, as all of them go round."""
        size = self._group.size
        for step in range(size):
            for ring in range(self.rings):
                here = self.read(ring)
                if step + 1 < size:
                    self.send(ring, (self._homes[ring] + 1) % size)
                yield here

    def at_home(self) -> Rows:
        """This rank's own rows in host memory, to read or to change."""
        if self._held and (self._gpu or self._home is None):
            for ring in range(self.rings):
                self.send(ring, np.arange(self._group.size))
            held = [self.take(ring)[1] for ring in range(self.rings)]
            count = self._own_cuts[-1] - self._own_cuts[0]
            self._home = self._home or self._rows_in(self._parcel(count, None))
            for part, rows in zip(self._parts_of_home(), held, strict=True):
                for ours, theirs in zip(self._home, rows, strict=True):
                    for span in spans(len(theirs), _ROWS_AT_ONCE):
                        block = theirs[slice(*span)]
                        ours[part][slice(*span)] = self._gpu.download(block) if self._gpu else block
            self._held, self._parcels = [], []
        assert self._home is not None
        return self._home
