"""Host arrays that kernels read across the bus.

A large array is pinned where it lies, so processes that share it still hold one copy. Where the
driver refuses that (a mapped file, say), or the array is small, a copy is pinned instead. Either
way every page is read in and stays in memory, so all that is pinned must fit there.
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
from graphmill.base.shared_memory import Lock, is_mapped_file
from graphmill.base.threads import parallel_map, spans
from graphmill.kernels.cuda.driver import Driver, PinningError

# A smaller array is likely to share pages with others, and costs little to copy.
_IN_PLACE_FROM = 1 << 26
_UNLOCK = "Free some memory or raise the limit on locked memory (ulimit -l)."


class Region:
    """Locked pages. They are released, once the GPUs are idle, when the last user is gone."""

    def __init__(self, driver: Driver, memory: Array, is_read_only: bool) -> None:
        self.start, self.size = memory.ctypes.data, memory.nbytes
        self.address = driver.pin(self.start, memory.nbytes, is_read_only)
        self.readers = {driver}
        _locked.add(self)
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


class HostWord:
    """An i64 in host memory, at first 0, that kernels write. The host reads it without waiting."""

    dtype = np.dtype(np.int64)

    def __init__(self, driver: Driver) -> None:
        self._words = np.frombuffer(mmap.mmap(-1, mmap.PAGESIZE), np.int64)
        try:
            self.region = Region(driver, self._words, False)
        except PinningError as error:
            raise InputError(f"Pinning a page of host memory failed: {error}. {_UNLOCK}") from None

    def data_ptr(self) -> int:
        return self.region.address

    def take(self) -> int:
        """What has been written so far. It is 0 again afterwards."""
        if value := int(self._words[0]):
            self._words[0] = 0
        return value


_locked: weakref.WeakSet[Region] = weakref.WeakSet()
# Those that were pinned in place, by address and size.
_regions: weakref.WeakValueDictionary[tuple[int, int], Region] = weakref.WeakValueDictionary()
_pinning = Lock()


def _check_room(size: int, what: str, remedy: str) -> None:
    pinned = sum(region.size for region in list(_locked))
    besides = f", with the {in_bytes(pinned)} that are pinned already," if pinned >> 20 else ""
    check_fits(pinned + size, f"Pinning {what}{besides}", remedy)


def pin(driver: Driver, array: Array, what: str, remedy: str) -> Pinned:
    if (whole := _allocation_of(array)) is not None:
        with _pinning:
            key = (whole.ctypes.data, whole.nbytes)
            if (region := _regions.get(key)) is None:
                _check_room(whole.nbytes, what, remedy)
            for is_read_only in (False, True):
                with contextlib.suppress(PinningError):
                    region = _regions[key] = region or Region(driver, whole, is_read_only)
                    return Pinned(read_only(array), region)
    # A file's pages can make way for their copy. An array's stay.
    _check_room(array.nbytes * (1 if is_mapped_file(array) else 2), what, remedy)
    try:
        memory = np.frombuffer(mmap.mmap(-1, array.nbytes + mmap.PAGESIZE), np.uint8)
        region = Region(driver, memory, False)  # before the copy, so that a failure comes at once
    except (PinningError, OSError) as error:
        raise InputError(
            f"Pinning {in_bytes(array.nbytes)} of host memory for {what} failed: {error}. "
            f"{_UNLOCK} {remedy}"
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
