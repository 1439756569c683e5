"""Finds the files that a source names, and opens them unpacked. Content decides, not extension.

A folder and an archive are treated alike. `archive.zip/name` names one member, and in the same way
`data.npz/edges` names an array and `book.xlsx/Sheet2` a sheet.
"""

import contextlib
import errno
import functools
import glob
import io
import lzma
import os
import re
import shutil
import sys
import tarfile
import tempfile
import zipfile
import zlib
from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass, replace
from pathlib import Path, PurePosixPath
from typing import IO, Any

from graphmill.base.errors import InputError, printable, quote
from graphmill.base.messages import in_bytes
from graphmill.base.paths import as_path
from graphmill.io.options import ALWAYS_UNPACKED, MAX_EXPANSION, MAX_NESTING

_COMPRESSIONS = {
    "gzip": rb"\x1f\x8b",
    "bz2": rb"BZh[1-9](1AY&SY|\x17rE8P\x90)",
    "xz": rb"\xfd7zXZ\x00",
    "zstd": rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18",
    "lz4": rb"\x04\x22\x4d\x18",
}
_CONTAINERS = {
    "zip": rb"PK(\x03\x04|\x05\x06)",
    "tar": rb"(?s).{257}ustar(\x0000|  \x00)",
    "parquet": rb"PAR1[\x00-\x08\x15\x19]",
    "arrow": rb"ARROW1\x00\x00",
    "arrow stream": rb"\xff\xff\xff\xff",
    "npy": rb"\x93NUMPY",
    "mat": rb"(?s)MATLAB \d\.\d MAT-file",
}
_NOT_DATA = re.compile(
    r"(?i)[._].*|.*\.crc|(readme|licen[cs]e|copyright|release_v\d+)(\..*)?|~\$.*|thumbs.db|desktop.ini"
)
_DAMAGE = (EOFError, OSError, zlib.error, lzma.LZMAError, zipfile.BadZipFile, tarfile.TarError)


class Stream:
    """Bytes in order, with `peek`. A read is short only at the end."""

    closed = False

    def __init__(self, file: Any, name: str, packed: Callable[[], int] | None = None) -> None:
        """`packed` gives the size of the outermost file, if these bytes are unpacked from one."""
        self.file, self.name, self.packed = file, name, packed
        self.taken, self._ahead = 0, b""

    def peek(self, size: int) -> bytes:
        if len(self._ahead) < size:
            self._ahead += self._fetch(size - len(self._ahead))
        return self._ahead[:size]

    def read(self, size: int = -1) -> bytes:
        if size < 0:
            return b"".join(iter(lambda: self.read(1 << 24), b""))
        data = self.peek(size)
        self._ahead = self._ahead[size:]
        return data

    def close(self) -> None:
        """Whoever opened the file closes it."""

    def _fetch(self, size: int) -> bytes:
        pieces = []
        with _damage_named(self.name, self.packed is not None):
            while size > 0 and (piece := self.file.read(min(size, 1 << 24))):
                pieces.append(piece.encode(errors="replace") if isinstance(piece, str) else piece)
                size, self.taken = size - len(piece), self.taken + len(piece)
                if self.packed:
                    check_expansion(self.name, self.taken, self.packed())
        return b"".join(pieces)


def check_expansion(name: str, unpacked: int, packed: int) -> None:
    if unpacked > max(ALWAYS_UNPACKED, MAX_EXPANSION * packed):
        raise InputError(
            f"{name} unpacks from {in_bytes(packed)} to over {in_bytes(unpacked)}, and the limit "
            f"is {MAX_EXPANSION} times its size. If it is sound, unpack it first."
        )


@contextlib.contextmanager
def _damage_named(name: str, packed: bool = True) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except (*_DAMAGE, RuntimeError, ValueError, OverflowError) as error:  # the last three: zipfile
        if not packed and isinstance(error, OSError):
            raise InputError(f"{name} cannot be read: {error.strerror or error}.") from None
        if getattr(error, "errno", None) == errno.ENOSPC:  # our own disk is full
            raise
        raise InputError(
            f"{name} is cut short or damaged ({printable(error)[:100]}). Fetch or make it again."
        ) from None


@dataclass(frozen=True)
class FilePart:
    """One file. `open` gives its bytes as they are stored."""

    name: str
    open: Callable[[contextlib.ExitStack], Stream]
    # The array, sheet or member within it that was asked for.
    inner: str | None = None
    depth: int = 0
    # Where it lies, if it is not a stream or in an archive.
    path: Path | None = None


@dataclass(frozen=True)
class Opened:
    """One file, unpacked. `kind` is text, xlsx, npz, or a key of _CONTAINERS."""

    name: str
    kind: str
    stream: Stream
    inner: str | None
    stack: contextlib.ExitStack
    # How many files the source names.
    files: int = 1

    def seekable(self) -> IO[bytes]:
        """The file itself if it can be, else a temporary copy."""
        file = self.stream.file
        if self.stream.packed is None and isinstance(file, io.IOBase) and file.seekable():
            file.seek(0)
            return file  # type: ignore[return-value]
        copy = self.stack.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
        shutil.copyfileobj(self.stream, copy, 1 << 22)
        copy.seek(0)
        return copy


Chooser = Callable[[str, dict[str, FilePart]], list[FilePart]]


def every_part(name: str, parts: dict[str, FilePart]) -> list[FilePart]:
    return list(parts.values())


def names_files(source: Any) -> bool:
    if isinstance(source, list | tuple):
        return bool(source) and all(isinstance(each, str | os.PathLike) for each in source)
    return isinstance(source, str | os.PathLike | io.IOBase) or (
        callable(getattr(source, "read", None)) and hasattr(source, "closed")
    )


def name_of(source: Any) -> str:
    if isinstance(source, list | tuple):
        return name_of(source[0]) + (" and the rest" if len(source) > 1 else "")
    if isinstance(source, str | os.PathLike):
        return "standard input" if os.fspath(source) == "-" else printable(os.fspath(source))
    return printable(getattr(source, "name", "the stream"))


def open_all(source: Any, choose: Chooser = every_part) -> Generator[Opened, None, None]:
    """Opens each file in turn, and closes it when the next is asked for.

    `choose` picks among a folder's or an archive's files, by their paths within it.
    """
    for part in (found := _parts_of(source, choose)):
        with contextlib.closing(open_part(part, choose)) as files:
            yield from (replace(opened, files=len(found)) for opened in files)


def open_part(part: FilePart, choose: Chooser) -> Generator[Opened, None, None]:
    with contextlib.ExitStack() as stack:
        stream, depth = unpacked(part, stack)
        opened = Opened(part.name, _kind(stream, _CONTAINERS) or "text", stream, part.inner, stack)
        if opened.kind not in ("zip", "tar"):
            if part.inner and opened.kind != "mat":
                raise InputError(
                    f"{part.name} is not an archive, so {quote(part.inner)} is not in it."
                )
            yield opened
            return
        file = opened.seekable()
        packed = stream.packed or functools.partial(int, file.seek(0, os.SEEK_END))
        members = _members(opened, file, packed, depth + 1)
        if opened.kind == "zip" and members and all(name.endswith(".npy") for name in members):
            yield replace(opened, kind="npz", stream=Stream(_rewound(file), part.name))
        elif "xl/workbook.xml" in members:
            yield replace(opened, kind="xlsx", stream=Stream(_rewound(file), part.name))
        else:
            for member in _chosen(part.name, _within(part, members), choose):
                yield from open_part(member, choose)


def unpacked(part: FilePart, stack: contextlib.ExitStack) -> tuple[Stream, int]:
    """The part with every layer of compression taken off, and how deep that is."""
    stream, depth = part.open(stack), part.depth
    while depth <= MAX_NESTING and (compression := _kind(stream, _COMPRESSIONS)):
        packed = stream.packed or _size_so_far(stream)
        file = stack.enter_context(_decompressor(compression, stream))
        stream, depth = Stream(file, part.name, packed), depth + 1
    if depth > MAX_NESTING:
        raise InputError(f"{part.name} is packed more than {MAX_NESTING} times. Unpack it first.")
    return stream, depth


def _size_so_far(stream: Stream) -> Callable[[], int]:
    size = 0
    with contextlib.suppress(OSError, AttributeError):
        size = os.fstat(stream.file.fileno()).st_size
    return lambda: max(size, stream.taken)


def _rewound(file: IO[bytes]) -> IO[bytes]:
    file.seek(0)
    return file


def _kind(stream: Stream, patterns: dict[str, bytes]) -> str | None:
    head = stream.peek(512)
    return next((kind for kind, pattern in patterns.items() if re.match(pattern, head)), None)


def _decompressor(compression: str, stream: Any) -> Any:
    if compression == "gzip":
        import gzip

        return gzip.GzipFile(fileobj=stream, mode="rb")
    if compression == "bz2":
        import bz2

        return bz2.BZ2File(stream)
    if compression == "xz":
        return lzma.LZMAFile(stream)
    import pyarrow as pa

    return pa.CompressedInputStream(pa.PythonFile(stream, "r"), compression)


def _members(
    opened: Opened, file: IO[bytes], packed: Callable[[], int], depth: int
) -> dict[str, FilePart]:
    archive: Any
    with _damage_named(opened.name):
        if opened.kind == "zip":
            archive = opened.stack.enter_context(zipfile.ZipFile(file))
            found = {each.filename: each for each in archive.infolist() if not each.is_dir()}
            sizes = [each.file_size for each in found.values()]
        else:
            archive = opened.stack.enter_context(tarfile.TarFile(fileobj=_rewound(file)))
            found = {each.name: each for each in archive.getmembers() if each.isfile()}
            sizes = [each.size for each in found.values()]
            # tarfile takes a cut between two members for the end; a whole archive ends in zeros.
            if file.seek(archive.offset) >= 0 and file.read(512) != bytes(512):
                raise EOFError("it has no end mark")
    check_expansion(opened.name, sum(sizes), packed())

    def part(path: str) -> FilePart:
        name = f"{opened.name}/{printable(PurePosixPath(path))}"

        def open_member(stack: contextlib.ExitStack) -> Stream:
            with _damage_named(name):
                extract = archive.open if opened.kind == "zip" else archive.extractfile
                return Stream(stack.enter_context(extract(found[path])), name, packed)

        return FilePart(name, open_member, depth=depth)

    return {str(PurePosixPath(path)).lstrip("/"): part(path) for path in found}


def _within(archive: FilePart, members: dict[str, FilePart]) -> dict[str, FilePart]:
    if archive.inner is None:
        return {path: part for path, part in members.items() if _is_data(path)}
    inner = f"/{archive.inner}/"
    found = {path: part for path, part in members.items() if f"/{path}/".endswith(inner)} or {
        path: part for path, part in members.items() if inner in f"/{path}" and _is_data(path)
    }
    if not found:
        raise InputError(
            f"{archive.name} holds no {quote(archive.inner)}. Name one of: {listed(members)}."
        )
    return found


def listed(names: Any, limit: int = 6) -> str:
    names = list(names)
    return ", ".join(map(quote, names[:limit])) + (
        f" and {len(names) - limit:,} more" if len(names) > limit else ""
    )


def _is_data(path: str) -> bool:
    return not any(_NOT_DATA.fullmatch(piece) for piece in PurePosixPath(path).parts)


def _natural(name: str) -> list[Any]:
    """Sorts part-2 before part-10."""
    pieces = re.split(r"([0-9]{1,18})", name)
    return [[int(piece) if at % 2 else piece for at, piece in enumerate(pieces)], name]


def _chosen(name: str, parts: dict[str, FilePart], choose: Chooser) -> list[FilePart]:
    if not parts:
        raise InputError(f"{name} holds no data files. Name a file, or a folder of them.")
    return choose(name, {path: parts[path] for path in sorted(parts, key=_natural)})


def bytes_on_disk(source: Any, choose: Chooser) -> int | None:
    """The size of the files that a source names; None unless all of it is in ordinary files."""
    if not names_files(source):
        return None
    paths = [part.path for part in _parts_of(source, choose)]
    sizes = [path.stat().st_size for path in paths if path and path.is_file()]
    return sum(sizes) if len(sizes) == len(paths) else None


def _parts_of(source: Any, choose: Chooser) -> list[FilePart]:
    name = name_of(source)
    if isinstance(source, list | tuple):
        return [part for each in source for part in _parts_of(each, choose)]
    if not isinstance(source, str | os.PathLike):
        return [FilePart(name, lambda stack: Stream(source, name))]
    written = os.fsdecode(source)
    if written == "-":
        if sys.stdin is None or sys.stdin.isatty():
            raise InputError("Nothing is piped to standard input. Pipe a file in, or name one.")
        return [FilePart(name, lambda stack: Stream(getattr(sys.stdin, "buffer", sys.stdin), name))]
    if not written or "\0" in written:
        raise InputError(f"{quote(written)} is not a path. Name a file or a folder.")
    path = as_path(written)
    if os.path.isdir(path):  # noqa: PTH112  # Path's raises for a name that is too long
        return _chosen(name, _files_under(path), choose)
    if os.path.lexists(path):
        return [file_part(path)]
    if holder := next(filter(os.path.isfile, path.parents), None):
        return [replace(file_part(holder), inner=path.relative_to(holder).as_posix())]
    matches = glob.glob(str(path), recursive=True)  # noqa: PTH207  # Path's takes no absolute one
    # A wildcard passes over what a folder's listing would, such as Spark's _temporary.
    files = [
        each
        for each in map(Path, sorted(matches, key=_natural))
        if all(piece in path.parts or _is_data(piece) for piece in each.parts)
    ]
    if "**" in written:  # it matches each folder and also what is in it
        files = [each for each in files if not each.is_dir()]
    if files:
        return [part for each in files for part in _parts_of(each, choose)]
    if re.match(r"\w+:/", written):
        raise InputError(f"{name} is an address. Download it first, or pipe it to standard input.")
    fault = "matches no file" if glob.has_magic(written) else "does not exist"
    raise InputError(f"{name} {fault}. Check the path.")


def _files_under(folder: Path) -> dict[str, FilePart]:
    def refuse(error: OSError) -> None:
        raise InputError(f"{printable(error.filename)} cannot be read: {error.strerror}.")

    found, seen = {}, set()
    for root, folders, files in os.walk(folder, onerror=refuse, followlinks=True):
        if (real := os.path.realpath(root)) in seen:
            folders.clear()
            continue
        seen.add(real)
        folders[:] = sorted(filter(_is_data, folders))
        for path in (Path(root, file) for file in files if _is_data(file)):
            found[path.relative_to(folder).as_posix()] = file_part(path)
    return found


def file_part(path: Path) -> FilePart:
    name = printable(path)

    def open_file(stack: contextlib.ExitStack) -> Stream:
        try:
            return Stream(stack.enter_context(path.open("rb")), name)
        except OSError as error:
            raise InputError(f"{name} cannot be read: {error.strerror}. Check the path.") from None

    return FilePart(name, open_file, path=path)
