"""Where partitions stay while they are not lent: host memory, or a file each."""

import contextlib
import io
import mmap
import os
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Protocol

import numpy as np

from graphmill.base.arrays import Array, aligned_zeros
from graphmill.base.threads import spans
from graphmill.store import Writer

# Direct I/O moves whole blocks, at aligned places in the file and in memory.
DISK_BLOCK = 4096
_FLOATS_AT_ONCE = 1 << 20


class PartitionHome(Protocol):
    """Partitions are flat float32 of one size. Threads may work on different ones at once."""

    def read(self, number: int, start: int, out: Array) -> None: ...

    def write(self, number: int, start: int, values: Array) -> None:
        """A partition that has been saved is written anew from its start."""

    def forget(self, number: int) -> None: ...

    def is_finite(self, number: int) -> bool: ...

    def save(self, number: int, writer: Writer, name: str) -> None:
        """Adds the partition to a save, as a part of `name`."""


class MemoryHome:
    def __init__(self, size: int) -> None:
        self._size, self._held = size, dict[int, Array]()

    def read(self, number: int, start: int, out: Array) -> None:
        out[:] = self._held[number][start : start + len(out)]

    def write(self, number: int, start: int, values: Array) -> None:
        if number not in self._held:
            self._held[number] = np.zeros(self._size, np.float32)
        self._held[number][start : start + len(values)] = values

    def forget(self, number: int) -> None:
        self._held.pop(number, None)

    def is_finite(self, number: int) -> bool:
        return all_finite(self._held[number])

    def save(self, number: int, writer: Writer, name: str) -> None:
        writer.array(name, self._held[number])


def all_finite(values: Array) -> bool:
    blocks = spans(len(values), _FLOATS_AT_ONCE)
    return all(np.isfinite(values[start:stop]).all() for start, stop in blocks)


class DiskHome:
    """A .npy file for each partition, read and written past the page cache. That spares a copy,
    and leaves the machine's memory to others.

    A save takes a file as it is, by a hard link. That file is then never changed: the next write
    makes a new one. Sizes, starts and addresses must be multiples of `DISK_BLOCK` bytes.
    """

    def __init__(self, size: int, folder: Path) -> None:
        self._size, self._folder = size, folder
        # The checksum of each file that is on disk for good, and has not been written since.
        self._sealed: dict[int, int] = {}
        header = io.BytesIO()
        described = {"descr": "<f4", "fortran_order": False, "shape": (size,)}
        np.lib.format.write_array_header_1_0(header, described)
        text = header.getvalue()[10:-1].ljust(DISK_BLOCK - 11) + b"\n"
        self._header = aligned_zeros(DISK_BLOCK, np.uint8, mmap.PAGESIZE)
        self._header.data[:] = header.getvalue()[:8] + len(text).to_bytes(2, "little") + text

    def _path(self, number: int) -> Path:
        return self._folder / f"partition-{number}.npy"

    @contextlib.contextmanager
    def _opened(self, number: int, mode: str) -> Iterator[io.FileIO]:
        try:
            with io.FileIO(self._path(number), mode) as file:
                with contextlib.suppress(OSError, ImportError, AttributeError):  # not everywhere
                    import fcntl

                    fcntl.fcntl(file, fcntl.F_SETFL, os.O_DIRECT)
                yield file
        except OSError as error:
            error.filename = error.filename or os.fspath(self._folder)  # a full disk names none
            raise

    def read(self, number: int, start: int, out: Array) -> None:
        left = out.view(np.uint8).data
        with self._opened(number, "r") as file:
            file.seek(DISK_BLOCK + 4 * start)
            while len(left):
                if not (count := file.readinto(left)):
                    raise OSError(f"{self._path(number)} was cut short while training used it")
                left = left[count:]

    def write(self, number: int, start: int, values: Array) -> None:
        if number in self._sealed:
            self.forget(number)
        is_new, left = not self._path(number).exists(), values.view(np.uint8).data
        with self._opened(number, "x" if is_new else "r+") as file:
            if is_new:
                file.write(self._header.data)
                file.truncate(DISK_BLOCK + 4 * self._size)  # writes that extend a file are slower
            file.seek(DISK_BLOCK + 4 * start)
            while len(left):
                left = left[file.write(left) :]

    def forget(self, number: int) -> None:
        self._sealed.pop(number, None)
        self._path(number).unlink(missing_ok=True)

    def is_finite(self, number: int) -> bool:
        """The same pass seals the file."""
        if number in self._sealed:
            return True
        block = aligned_zeros(min(self._size, _FLOATS_AT_ONCE), np.float32, mmap.PAGESIZE)
        crc = zlib.crc32(self._header.data)
        for start, stop in spans(self._size, len(block)):
            self.read(number, start, values := block[: stop - start])
            if not np.isfinite(values).all():
                return False
            crc = zlib.crc32(values.data, crc)
        with self._opened(number, "r+") as file:
            os.fsync(file.fileno())
        self._sealed[number] = crc
        return True

    def save(self, number: int, writer: Writer, name: str) -> None:
        """After `is_finite`."""
        writer.link(name, self._path(number), self._sealed[number], np.float32, (self._size,))
