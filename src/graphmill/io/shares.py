"""Deals a source out to several processes, so that each parses only its share.

Many files are dealt whole. Otherwise each file's blocks, or row groups, are dealt in turn. Every
piece has an `order`, which sorts the pieces of all processes back into the order of the source.
"""

import os
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

from graphmill.base.errors import InputError
from graphmill.io import parts

_PIECE_BITS = 40


@dataclass(frozen=True)
class RankShare:
    """What process `rank` of `size` takes of the source's file number `file`."""

    rank: int = 0
    size: int = 1
    file: int = 0
    whole_files: bool = False

    @classmethod
    def of(cls, part: tuple[int, int] | None, source: Any) -> Self:
        rank, size = part or (0, 1)
        if not 0 <= rank < size:
            raise ValueError(f"There is no part {rank} of {size}.")
        if size > 1 and parts.names_files(source):
            for each in source if isinstance(source, list | tuple) else [source]:
                named = isinstance(each, str | os.PathLike) and os.fspath(each) != "-"
                if not named or Path(each).is_fifo():
                    raise InputError(
                        f"{parts.name_of(each)} can be read only once, so several processes "
                        "cannot share it. Save it to a file, and name that."
                    )
        return cls(rank, size)

    def of_file(self, file: int, files: int) -> Self:
        return replace(self, file=file, whole_files=files >= 4 * self.size)

    @property
    def cuts_files(self) -> bool:
        return self.size > 1 and not self.whole_files

    @property
    def is_empty(self) -> bool:
        return self.whole_files and not self.has(0)

    def has(self, piece: int) -> bool:
        return (self.file + (0 if self.whole_files else piece)) % self.size == self.rank

    def order(self, piece: int) -> int:
        return (self.file << _PIECE_BITS) + piece
