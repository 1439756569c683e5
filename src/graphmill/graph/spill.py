"""Arrays and ids that wait on disk while a large graph is converted."""

import contextlib
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

from graphmill.base.arrays import Array
from graphmill.io import arrow
from graphmill.io.ids import IdMap


class Spill:
    """A nameless file of arrays, which the system removes however the process ends."""

    def __init__(self, folder: Path, files: contextlib.ExitStack) -> None:
        self._file = files.enter_context(tempfile.TemporaryFile(dir=folder))  # noqa: SIM115
        self.size = 0

    def write(self, array: Array, at: int | None = None) -> tuple[int, Any, int]:
        """Gives what `read` takes to read it back."""
        at = self.size if at is None else at
        self._file.seek(at)
        self._file.write(np.ascontiguousarray(array).view(np.uint8).data)
        self.size = max(self.size, at + array.nbytes)
        return at, array.dtype, len(array)

    def read(self, at: int, dtype: Any, count: int) -> Array:
        array = np.empty(count, dtype)
        self._file.seek(at)
        self._file.readinto(array.view(np.uint8).data)
        return array

    def close(self) -> None:
        self._file.close()


class SpilledIds:
    """The distinct ids of one id space so far. Merging seldom keeps the work linear."""

    def __init__(self, spill: Spill) -> None:
        self._spill, self.pieces = spill, [np.empty(0, np.int64)]

    def add(self, *columns: Any) -> tuple[Any, list[Array]]:
        """Numbers a chunk by itself. Gives where its ids are kept, and the columns as indices."""
        local, indices = IdMap.of(*columns, in_place=True)
        self.pieces.append(distinct := local.to_arrow() if local.is_text else local.array)
        if sum(map(len, self.pieces[1:])) > len(self.pieces[0]) // 2:
            merged = IdMap.of(*self.pieces)[0]
            self.pieces = [merged.to_arrow() if merged.is_text else merged.array]
        if not local.is_text:
            return [self._spill.write(distinct)], indices
        return [self._spill.write(each) for each in arrow.to_packed(distinct)], indices

    def indices(self, id_map: IdMap, kept: Any) -> Array:
        """The final index of each of a chunk's ids."""
        arrays = [self._spill.read(*each) for each in kept]
        return id_map.find(arrays[0] if len(arrays) == 1 else arrow.from_packed(*arrays))
