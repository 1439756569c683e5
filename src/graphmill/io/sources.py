"""Text from files, folders, globs and standard input, as blocks of whole lines.

Whatever it was saved as, a block is UTF-8 with a bare newline after every line.
"""

import codecs
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from graphmill.base.errors import InputError, option
from graphmill.base.messages import log
from graphmill.io import parts
from graphmill.io.options import MAX_LINE_BYTES
from graphmill.io.shares import RankShare, line_too_long

BLOCK_BYTES = 1 << 21

_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
# Windows-1252 is Latin-1 with letters in place of most of its control codes.
_WESTERN = "".join(bytes([code]).decode("cp1252", "ignore") or chr(code) for code in range(256))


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
            yield from numbered(
                opened.name, raw_blocks(opened.stream, encoding, long_lines), share=share
            )


def numbered(
    name: str, blocks: Iterator[bytes], line: int = 1, share: RankShare | None = None
) -> Iterator[TextBlock]:
    told, share = False, share or RankShare()
    for piece, raw in enumerate(blocks):
        data, western = cleaned(raw)
        if western and not told:
            log.info(f"{name}: {western_remark()}.")
        if share.has(piece):
            yield TextBlock(data, name, line, share.order(piece))
        line, told = line + data.count(b"\n") - raw.endswith(b" "), told or western


def raw_blocks(
    stream: parts.Stream, encoding: str | None, long_lines: bool = False
) -> Iterator[bytes]:
    """Blocks that end where a line does. `cleaned`, which may run on any thread, does the rest."""
    carried: list[bytes] = []
    waiting = 0
    for data in _byte_wide(stream, encoding):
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


def _byte_wide(stream: parts.Stream, encoding: str | None) -> Iterator[bytes]:
    """The stream in pieces, recoded to UTF-8 if it is in a wide or a named encoding."""
    head = stream.peek(4096)
    encoding = encoding or wide_encoding(head)
    if encoding is None:
        if b"\0" in head[:1024]:
            raise InputError(
                f"{stream.name} is not text, nor in a binary format that graphmill reads. "
                "Save it as CSV or Parquet."
            )
        yield from iter(lambda: stream.read(BLOCK_BYTES), b"")
        return
    decoder = codecs.getincrementaldecoder(encoding)()
    try:
        while data := stream.read(BLOCK_BYTES):
            yield decoder.decode(data).encode()
        yield decoder.decode(b"", final=True).encode()
    except UnicodeError as error:
        raise InputError(
            f"{stream.name} is not valid {encoding} ({getattr(error, 'reason', error)}). "
            f"Name its encoding with {option('encoding')}, or save it as UTF-8."
        ) from None


def wide_encoding(head: bytes) -> str | None:
    for mark, encoding in _MARKS.items():
        if head.startswith(mark):
            return encoding
    # Without a mark, UTF-16 shows in the zero half of every separator and newline.
    even, odd = head[0::2].count(0), head[1::2].count(0)
    if max(even, odd) > max(len(head) // 16, 8 * min(even, odd)):
        return "utf-16-le" if odd > even else "utf-16-be"
    return None


def _as_western(error: UnicodeError) -> tuple[str, int]:
    assert isinstance(error, UnicodeDecodeError)
    return _WESTERN[error.object[error.start]], error.start + 1


codecs.register_error("graphmill.western", _as_western)


def cleaned(raw: bytes) -> tuple[bytes, bool]:
    """The block in its one form, and whether it held bytes that are not UTF-8.

    Each such byte is read as Latin-1, so an id reads the same wherever in a file it comes.
    """
    western = False
    if b"\r" in raw:
        raw = raw.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
    if not raw.isascii():
        # Files that were joined bring their marks along.
        raw = raw.removeprefix(codecs.BOM_UTF8).replace(b"\n" + codecs.BOM_UTF8, b"\n")
        try:
            raw.decode()
        except UnicodeDecodeError:
            raw, western = raw.decode("utf-8", "graphmill.western").encode(), True
    return raw if raw.endswith(b"\n") else raw + b"\n", western


def western_remark() -> str:
    return f"not UTF-8, so read as Latin-1 (name another with {option('encoding')})"
