"""Host arrays that kernels read across the bus.

A large array is pinned where it lies, so processes that share it still hold one copy. Where the
driver refuses that (a mapped file, say), or the array is small, a copy is pinned instead.
"""

import contextlib
import mmap
import os
import weakref
from dataclasses import dataclass
from typing import Any

import numpy as np

from graphmill.base.arrays import Array, check_fits, read_only
from graphmill.base.errors import InputError
from graphmill.base.messages import in_bytes
from graphmill.base.shared_memory import Lock
from graphmill.base.threads import parallel_map, spans
from graphmill.kernels.cuda.driver import Driver, PinningError

# A smaller array is likely to share pages with others, and costs little to copy.
_IN_PLACE_FROM = 1 << 26


class Region:
    """Locked pages. They are released, once the GPUs are idle, when the last user is gone."""

    def __init__(self, driver: Driver, memory: Array, is_read_only: bool) -> None:
        self.start = memory.ctypes.data
        self.address = driver.pin(self.start, memory.nbytes, is_read_only)
        self.readers = {driver}
        release = weakref.finalize(self, _release, driver, self.readers, memory, os.getpid())
        release.atexit = False


def _release(driver: Driver, readers: set[Driver], memory: Array, owner: int) -> None:
    if os.getpid() == owner:
        for reader in list(readers):
            reader.synchronize()
        driver.unpin(memory.ctypes.data)


@dataclass(frozen=True, eq=False)
class Pinned:
    """Stands for a tensor in a launch, wherever the kernel takes a pointer to const."""

    array: Array
    region: Region

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.array.dtype

    @property
    def shape(self) -> tuple[int, ...]:
        return self.array.shape

    def __len__(self) -> int:
        return len(self.array)

    def data_ptr(self) -> int:
        offset = self.array.ctypes.data - self.region.start if self.array.size else 0
        return self.region.address + offset

    def __reduce__(self) -> Any:
        raise TypeError("Pinned memory belongs to one process. Send the array, and pin it there.")


_regions: weakref.WeakValueDictionary[tuple[int, int], Region] = weakref.WeakValueDictionary()
_pinning = Lock()


def pin(driver: Driver, array: Array, what: str, remedy: str) -> Pinned:
    if (whole := _allocation_of(array)) is not None:
        with _pinning:
            key = (whole.ctypes.data, whole.nbytes)
            region = _regions.get(key)
            for is_read_only in (False, True):
                with contextlib.suppress(PinningError):
                    region = _regions[key] = region or Region(driver, whole, is_read_only)
                    return Pinned(read_only(array), region)
    check_fits(array.nbytes, f"Pinning {what}", remedy)
    try:
        memory = np.frombuffer(mmap.mmap(-1, array.nbytes + mmap.PAGESIZE), np.uint8)
        region = Region(driver, memory, False)  # before the copy, so that a failure comes at once
    except (PinningError, OSError) as error:
        raise InputError(
            f"Pinning {in_bytes(array.nbytes)} of host memory for {what} failed: {error}. "
            f"Free some memory or raise the limit on locked memory (ulimit -l). {remedy}"
        ) from None
    copy = memory[: array.nbytes].view(array.dtype).reshape(array.shape)
    rows = max(1, (1 << 24) * len(array) // max(array.nbytes, 1))
    parts = [slice(*span) for span in spans(len(array), rows)]
    parallel_map(lambda part: np.copyto(copy[part], array[part]), parts, None)
    return Pinned(read_only(copy), region)


def _allocation_of(array: Array) -> Array | None:
    """The memory to pin in place, if any. CUDA cannot copy a range that is only partly pinned,
    so this is the whole array that `array` is a view of."""
    whole = array
    while isinstance(whole.base, np.ndarray):
        whole = whole.base
    storage = getattr(whole.base, "untyped_storage", None)
    suits = (
        _IN_PLACE_FROM <= array.nbytes <= whole.nbytes <= 2 * array.nbytes
        and array.flags.c_contiguous
        and array.flags.aligned
        and whole.flags.c_contiguous
        # torch moves a tensor's memory when it first shares it.
        and (storage is None or (storage().is_shared() and storage().nbytes() == whole.nbytes))
    )
    return whole if suits else None
