"""Bytes to lines. Whatever it was saved as, a block is UTF-8 with a newline after every line."""

import codecs
import functools
import io
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from graphmill.base.errors import InputError, option
from graphmill.base.messages import in_bytes
from graphmill.io import parts
from graphmill.io.options import MAX_LINE_BYTES
from graphmill.io.shares import RankShare
from graphmill.kernels import cpu

BLOCK_BYTES = 1 << 21
_UTF16_MARKS = (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)


@dataclass(frozen=True)
class TextBlock:
    data: bytes
    name: str
    line: int
    # Sorts the blocks of all the parts into the order of the source.
    order: int = 0


def line_blocks(
    source: Any,
    encoding: str | None = None,
    long_lines: bool = False,
    part: tuple[int, int] | None = None,
) -> Iterator[TextBlock]:
    """With `long_lines`, a line longer than a block is cut at a space instead of kept whole.
    With `part`, a process's (rank, size), only its share is given."""
    dealt = RankShare.of(part, source)
    for file, opened in enumerate(parts.open_all(source)):
        if opened.kind != "text":
            raise InputError(f"{opened.name} is {opened.kind}, not text. Name a text file.")
        if not (share := dealt.of_file(file, opened.files)).is_empty:
            blocks = raw_blocks(opened.stream, encoding, long_lines)
            yield from numbered(opened.name, blocks, 1, share)


def numbered(
    name: str, blocks: Iterable[bytes], line: int, share: RankShare
) -> Iterator[TextBlock]:
    for piece, raw in enumerate(blocks):
        data = cleaned(raw)
        if share.has(piece):
            yield TextBlock(data, name, line, share.order(piece))
        line += count_lines(data) - raw.endswith(b" ")


def recoded(
    name: str, pieces: Iterable[bytes], encoding: str | None, first_line: Callable[[], int] = int
) -> Iterator[bytes]:
    """The pieces in UTF-8. `first_line` gives the number of the first, if that is not 1."""
    import webencodings

    decoder: Any = webencodings.IncrementalDecoder("utf-8", "strict")
    if encoding:
        decoder = codecs.getincrementaldecoder(encoding)()
    lines, keeps_ascii = 0, False
    try:
        for piece in pieces:
            data = piece if keeps_ascii and piece.isascii() else decoder.decode(piece).encode()
            yield data
            # ASCII is its own UTF-8, unless it follows half of a character.
            codec = encoding or getattr(decoder.encoding, "name", None)
            keeps_ascii = codec == "utf-8" and piece[-1:] < b"\x80"
            lines += count_lines(data) or data.count(b"\r")
        yield decoder.decode(b"", True).encode()
    except UnicodeError as error:
        codec = encoding or decoder.encoding.name
        if isinstance(error, UnicodeDecodeError):
            before = error.object[: error.start].decode(codec, "replace")
            lines += before.count("\n") or before.count("\r")
        raise InputError(
            f"{name}, line {(first_line() or 1) + lines}: the text is not valid {codec}. Name its "
            f"encoding, as in {option('encoding', 'cp1252')} (Western), cp1251 (Cyrillic) or "
            "shift_jis, or save it as UTF-8."
        ) from None


def raw_blocks(
    stream: parts.Stream, encoding: str | None, long_lines: bool = False
) -> Iterator[bytes]:
    """Blocks of UTF-8 that end where a line does. `cleaned` does the rest."""
    head = stream.peek(1024)
    is_utf16 = head.startswith(_UTF16_MARKS) and not head.startswith(codecs.BOM_UTF32_LE)
    if b"\0" in head and not (encoding or is_utf16):
        raise InputError(
            f"{stream.name} is not text in UTF-8, nor in a binary format that graphmill reads. "
            f"Save it as CSV or Parquet, or name its {option('encoding')}, such as utf-16-le."
        )
    carried: list[bytes] = []
    waiting, pieces = 0, iter(lambda: stream.read(BLOCK_BYTES), b"")
    for data in recoded(stream.name, pieces, encoding):
        # A last CR may be half of a CRLF.
        end = data.rfind(b"\n") + 1 or data.rfind(b"\r", 0, -1) + 1
        if not end and long_lines and waiting:
            end = data.rfind(b" ") + 1
        if end:
            yield b"".join([*carried, memoryview(data)[:end]])
            carried, waiting = [], 0
        carried.append(data[end:])
        waiting += len(data) - end
        if waiting > MAX_LINE_BYTES:
            raise line_too_long(stream.name)
    if waiting:
        yield b"".join(carried)


def cleaned(raw: bytes) -> bytes:
    if b"\r" in raw:
        raw = raw.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
    if b"\xef" in raw:  # files that were joined bring their marks along
        raw = raw.removeprefix(codecs.BOM_UTF8).replace(b"\n" + codecs.BOM_UTF8, b"\n")
    return raw if raw.endswith(b"\n") else raw + b"\n"


def count_lines(data: bytes) -> int:
    """Several times as fast as `bytes.count`, and other threads run meanwhile."""
    text = np.frombuffer(data, np.uint8)
    if len(text) < BLOCK_BYTES // 2:  # a small file need not wait for a kernel to load
        return int(np.count_nonzero(text == ord("\n")))
    return cpu.text.count_newlines(text)


def seekable_text(stream: parts.Stream, encoding: str | None) -> tuple[Path, int] | None:
    """The file behind a stream and where its text starts, if its own bytes are the UTF-8."""
    file, start = stream.file, stream.peek(3)
    if encoding or stream.packed or start.startswith(_UTF16_MARKS):
        return None
    if isinstance(file, io.BufferedReader) and isinstance(file.name, str) and file.seekable():
        return Path(file.name), 3 * (start == codecs.BOM_UTF8)
    return None


def blocks_by_seeking(
    path: Path, start: int, share: RankShare
) -> Iterator[tuple[int, bytes, Callable[[], int]]]:
    """The share's blocks from byte `start` on, numbered from 1, and a way to learn their lines.

    A block is the lines that begin within its bytes. Lines are counted only for a message.
    """
    name = parts.name_of(path)
    with path.open("rb") as file:

        def rest_of_line() -> bytes:
            if len(rest := file.readline(MAX_LINE_BYTES + 1)) > MAX_LINE_BYTES:
                raise line_too_long(name)
            return rest

        for piece, low in enumerate(range(start, path.stat().st_size, BLOCK_BYTES), 1):
            if share.has(piece):
                file.seek(low - 1)
                begin = low - 1 + len(rest_of_line())
                if data := file.read(max(0, low + BLOCK_BYTES - begin)):
                    data += b"" if data.endswith(b"\n") else rest_of_line()
                    line = functools.cache(functools.partial(_line_at, path, begin))
                    yield piece, cleaned(b"".join(recoded(name, [data], "utf-8", line))), line


def _line_at(path: Path, offset: int) -> int:
    line = 1
    with path.open("rb") as file:
        while data := file.read(min(1 << 24, max(0, offset - file.tell()))):
            data += file.read(1) if data.endswith(b"\r") else b""
            line += data.count(b"\n") + data.count(b"\r") - data.count(b"\r\n")
    return line


def line_too_long(name: str) -> InputError:
    return InputError(
        f"{name} has a line of over {in_bytes(MAX_LINE_BYTES)}, which is the limit. "
        "Check that it is text with one row to a line."
    )
