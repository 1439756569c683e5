"""Deals a source out to several processes, so that each parses only its share.

Many files are dealt whole. Otherwise each file's blocks, or row groups, are dealt in turn. Every
piece has an `order`, which sorts the pieces of all processes back into the order of the source.
"""

import functools
import io
import os
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

from graphmill.base.errors import InputError
from graphmill.base.messages import in_bytes
from graphmill.io import parts
from graphmill.io.options import MAX_LINE_BYTES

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


def plain_path(stream: parts.Stream) -> Path | None:
    """The file behind a stream, if its bytes are the stream's."""
    plain = stream.packed is None and isinstance(stream.file, io.BufferedReader)
    return (
        Path(stream.file.name)
        if plain and isinstance(stream.file.name, str) and stream.file.seekable()
        else None
    )


def blocks_by_seeking(
    path: Path, start: int, step: int, share: RankShare
) -> Iterator[tuple[int, bytes, Callable[[], int]]]:
    """The share's blocks from byte `start` on, numbered from 1, and a way to learn their lines.

    A block is the lines that begin within its `step` bytes. Lines are counted only for a message.
    """
    with path.open("rb") as file:

        def rest_of_line() -> bytes:
            if len(rest := file.readline(MAX_LINE_BYTES + 1)) > MAX_LINE_BYTES:
                raise line_too_long(parts.name_of(path))
            return rest

        for piece, low in enumerate(range(start, path.stat().st_size, step), 1):
            if share.has(piece):
                file.seek(low - 1)
                begin = low - 1 + len(rest_of_line())
                if data := file.read(max(0, low + step - begin)):
                    data += b"" if data.endswith(b"\n") else rest_of_line()
                    yield piece, data, functools.cache(functools.partial(_line_at, path, begin))


def _line_at(path: Path, offset: int) -> int:
    line = 1
    with path.open("rb") as file:
        while data := file.read(min(1 << 24, max(0, offset - file.tell()))):
            data += file.read(1) if data.endswith(b"\r") else b""
            line += data.count(b"\n") + len(re.findall(rb"\r(?!\n)", data))
    return line


def line_too_long(name: str) -> InputError:
    return InputError(
        f"{name} has a line of over {in_bytes(MAX_LINE_BYTES)}, which is the limit. "
        "Check that it is text with one row to a line."
    )
