"""The one store: a folder with a JSON manifest, .npy arrays that can be mapped, and ids in Arrow.

A save writes new files, syncs them, then switches the manifest, so a crash leaves the old state or
the new one. Files never change once written. Each carries the name of its save, which is how
tidying up knows ours from anyone else's. docs/storage.md describes the format.
"""

import contextlib
import json
import math
import os
import re
import secrets
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO, Any

import numpy as np

from graphmill.base.arrays import Array, read_only
from graphmill.base.errors import InputError, printable, quote
from graphmill.base.threads import spans
from graphmill.base.version import VERSION

FORMAT = 1
MANIFEST = "graphmill.json"
CHECKPOINTS = "checkpoints"
_LOCK = ".graphmill.lock"
_LOCK_SECONDS = 60
_OUR_FILE = re.compile(r"[\w.-]+\.gm-[0-9a-f]{16}\.(npy|arrow|json)")
_BLOCK = 1 << 24

Folder = str | os.PathLike[str]


def is_store(folder: Any) -> bool:
    return isinstance(folder, str | os.PathLike) and (Path(folder) / MANIFEST).is_file()


def check_destination(folder: Folder, kind: str) -> None:
    """Refuses a folder that a save of `kind` must not go to. Call it before long work, too."""
    path = Path(folder)
    where = printable(path)
    nearest = next(each for each in (path, *path.absolute().parents) if each.exists())
    if not nearest.is_dir():
        raise InputError(f"{printable(nearest)} is a file. Name a new or empty folder to save to.")
    if not os.access(nearest, os.W_OK | os.X_OK):
        raise InputError(f"{where} cannot be written. Name a folder that you may write to.")
    if is_store(path):
        if (present := _read_manifest(path)["kind"]) != kind:
            raise InputError(
                f"{where} holds a saved {printable(present)}, which saving this {kind} would "
                "replace. Name another folder."
            )
    elif path.is_dir():
        for entry in path.iterdir():
            if entry.name not in (_LOCK, CHECKPOINTS) and not _OUR_FILE.fullmatch(entry.name):
                raise InputError(
                    f"{where} holds other files, such as {quote(entry.name)}. "
                    "Name a new or empty folder to save to."
                )


class _Checksummed:
    """A file that counts and checksums what is written to it."""

    closed = False

    def __init__(self, file: IO[bytes]) -> None:
        self._file, self.size, self.crc = file, 0, 0

    def write(self, data: Any) -> int:
        view = memoryview(data)
        self.crc = zlib.crc32(view, self.crc)
        self.size += view.nbytes
        return self._file.write(view)


class Writer:
    """One save in the making. Writing a name again adds a part to it."""

    def __init__(self, folder: Path, save_id: str, rank: int = 0) -> None:
        self.folder, self.save_id, self._rank = folder, save_id, rank
        self.meta: dict[str, Any] = {}
        self.parts: dict[str, list[dict[str, Any]]] = {}

    def array(self, name: str, array: Array) -> None:
        rows = max(1, _BLOCK * len(array) // max(1, array.nbytes))
        blocks = (array[start:stop] for start, stop in spans(len(array), rows))
        self.blocks(name, array.dtype, array.shape, blocks)

    def blocks(self, name: str, dtype: Any, shape: tuple[int, ...], rows: Iterable[Array]) -> None:
        """One array from consecutive blocks of rows, so that it need never be whole in memory."""
        dtype, shape = np.dtype(dtype).newbyteorder("<"), tuple(map(int, shape))
        with self._part(name, "npy", dtype=dtype.str, shape=list(shape)) as file:
            header = {"descr": dtype.str, "fortran_order": False, "shape": shape}
            np.lib.format.write_array_header_1_0(file, header)
            expected = file.size + math.prod(shape) * dtype.itemsize
            for block in rows:
                file.write(np.ascontiguousarray(block, dtype).reshape(-1).view(np.uint8))
            if file.size != expected:
                raise RuntimeError(f"The blocks of {name} do not make up its shape, {shape}.")

    def arrow(self, name: str, values: Any) -> None:
        import pyarrow as pa

        table = pa.table({name: values})
        with (
            self._part(name, "arrow", dtype=str(values.type), shape=[len(values)]) as file,
            pa.ipc.new_file(file, table.schema) as batches,
        ):
            batches.write_table(table)

    @contextlib.contextmanager
    def _part(self, name: str, suffix: str, **described: Any) -> Iterator[_Checksummed]:
        parts = self.parts.setdefault(name, [])
        file_name = f"{name}.{self._rank}-{len(parts)}.gm-{self.save_id}.{suffix}"
        with (self.folder / file_name).open("xb") as file:
            counted = _Checksummed(file)
            yield counted
            file.flush()
            os.fsync(file.fileno())
        parts.append({"file": file_name, "bytes": counted.size, "crc32": counted.crc, **described})


@contextlib.contextmanager
def saving(folder: Folder, kind: str, parent: str | None = None) -> Iterator[Writer]:
    """Yields a writer, and commits what it wrote if the block ends well.

    With `parent`, the id of the save that the folder holds now, this save is a delta on top of it.
    """
    path = Path(folder)
    check_destination(path, kind)
    is_new = not path.exists()
    path.mkdir(parents=True, exist_ok=True)
    try:
        with _locked(path):
            check_destination(path, kind)
            parents = [] if parent is None else _chain_ending_in(path, parent)
            try:
                yield (writer := Writer(path, secrets.token_hex(8)))
                _commit(writer, kind, parents)
            finally:
                _remove_unlisted(path)
    except BaseException as error:
        if isinstance(error, OSError) and error.errno and not error.filename:
            error.filename = os.fspath(folder)  # a full disk does not say which
        if is_new and not is_store(path):
            _remove_if_empty(path)
        raise


def remove(folder: Path) -> None:
    """Deletes a save, and its folder unless that holds anything else."""
    with _locked(folder):
        (folder / MANIFEST).unlink(missing_ok=True)
        _remove_unlisted(folder)
    _remove_if_empty(folder)


def _remove_if_empty(folder: Path) -> None:
    with contextlib.suppress(OSError):
        if all(entry.name == _LOCK for entry in folder.iterdir()):
            (folder / _LOCK).unlink(missing_ok=True)
            folder.rmdir()


@contextlib.contextmanager
def _locked(folder: Path) -> Iterator[None]:
    import filelock

    try:
        held = filelock.FileLock(folder / _LOCK).acquire(timeout=_LOCK_SECONDS)
    except filelock.Timeout:
        raise InputError(
            f"Another process is saving to {printable(folder)}. Wait, or name another folder."
        ) from None
    with held:
        yield


def _chain_ending_in(folder: Path, parent: str) -> list[dict[str, Any]]:
    manifest = _read_manifest(folder) if is_store(folder) else None
    if manifest is None or manifest["save_id"] != parent:
        raise InputError(
            f"{printable(folder)} does not hold the save that this delta builds on. "
            "Save in full instead."
        )
    return [*manifest["parents"], {key: manifest[key] for key in ("save_id", "meta", "arrays")}]


def _checksum(manifest: dict[str, Any]) -> int:
    return zlib.crc32(json.dumps({**manifest, "crc32": 0}, sort_keys=True).encode())


def _commit(writer: Writer, kind: str, parents: list[dict[str, Any]]) -> None:
    manifest = {
        "format": FORMAT,
        "kind": kind,
        "written_by": f"graphmill {VERSION}",
        "save_id": writer.save_id,
        "meta": json.loads(json.dumps(writer.meta, default=lambda number: number.item())),
        "arrays": writer.parts,
        "parents": parents,
    }
    manifest["crc32"] = _checksum(manifest)
    draft = writer.folder / f"manifest.gm-{writer.save_id}.json"
    with draft.open("xb") as file:
        file.write(_manifest_bytes(manifest))
        file.flush()
        os.fsync(file.fileno())
    _sync_folder(writer.folder)
    draft.replace(writer.folder / MANIFEST)
    _sync_folder(writer.folder)


def _manifest_bytes(manifest: dict[str, Any]) -> bytes:
    return json.dumps(manifest, indent=1).encode() + b"\n"


def _sync_folder(folder: Path) -> None:
    if os.name == "posix":
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def _listed_parts(manifest: dict[str, Any]) -> list[dict[str, Any]]:
    saves = [*manifest["parents"], manifest]
    return [part for save in saves for parts in save["arrays"].values() for part in parts]


def _remove_unlisted(folder: Path) -> None:
    """Deletes our files that the manifest does not list: an older save's, or a failed one's."""
    parts = _listed_parts(_read_manifest(folder)) if is_store(folder) else []
    listed = {part["file"] for part in parts}
    for entry in folder.iterdir():
        if _OUR_FILE.fullmatch(entry.name) and entry.name not in listed:
            with contextlib.suppress(OSError):  # Windows keeps a mapped file; a later save tidies
                entry.unlink()


def _damaged(folder: Path, fault: str) -> InputError:
    return InputError(
        f"{printable(folder)} is damaged: {fault}. "
        "Restore it from a copy, or delete it and make it again."
    )


def _read_manifest(folder: Path) -> dict[str, Any]:
    try:
        manifest = json.loads((folder / MANIFEST).read_bytes())
        version = manifest["format"]
        newer, whole = version > FORMAT, manifest.get("crc32") == _checksum(manifest)
    except (ValueError, TypeError, KeyError, RecursionError):
        raise _damaged(folder, f"{MANIFEST} is not a manifest") from None
    if newer:
        raise InputError(
            f"{printable(folder)} is in format {version}, but graphmill {VERSION} reads formats up "
            f"to {FORMAT}. Upgrade graphmill."
        )
    if not whole:
        raise _damaged(folder, f"{MANIFEST} does not match its checksum")
    if not isinstance(manifest.get("kind"), str):
        raise _damaged(folder, f"{MANIFEST} does not say what it holds")
    return manifest


class Stored:
    """An opened save. Arrays are read-only maps of its files."""

    def __init__(self, folder: Path, kind: str, save: dict[str, Any], verify: bool) -> None:
        self.folder, self.kind = folder, kind
        self.save_id: str = save["save_id"]
        self.meta: dict[str, Any] = dict(save["meta"])
        # The saves that this delta builds on, oldest first.
        self.parents = [Stored(folder, kind, each, verify) for each in save.get("parents", [])]
        # Mapped now, so that a later save to the folder cannot take a file away from us.
        self._parts = {
            name: [self._open_part(part, verify) for part in parts]
            for name, parts in save["arrays"].items()
        }

    def __contains__(self, name: str) -> bool:
        return name in self._parts

    def damaged(self, fault: str) -> InputError:
        return _damaged(self.folder, fault)

    @contextlib.contextmanager
    def understood(self) -> Iterator[None]:
        """Reports a missing or ill-typed entry of `meta` as damage."""
        try:
            yield
        except InputError:
            raise
        except (
            KeyError,
            IndexError,
            TypeError,
            ValueError,
            AttributeError,
            OverflowError,
        ) as error:
            raise self.damaged(f"its manifest does not describe a {self.kind}") from error

    def parts(self, name: str) -> list[Any]:
        if not self._parts.get(name):
            raise self.damaged(f"it has no {name}")
        return self._parts[name]

    def array(self, name: str, dtypes: Any = None, shape: tuple[int | None, ...] = ()) -> Array:
        """The array, with its parts joined. It must have one of `dtypes`, and `shape` if given,
        where None is any length."""
        parts = self.parts(name)
        allowed = dtypes if isinstance(dtypes, tuple) else (dtypes,)
        if not all(isinstance(part, np.ndarray) for part in parts):
            raise self.damaged(f"{name} is not an array")
        array = parts[0] if len(parts) == 1 else read_only(np.concatenate(parts))
        sizes = zip(shape, array.shape, strict=False)
        if (dtypes is not None and array.dtype not in allowed) or (
            shape and (array.ndim != len(shape) or any(a not in (None, b) for a, b in sizes))
        ):
            raise self.damaged(f"{name} has type {array.dtype} and shape {array.shape}")
        return array

    def arrow(self, name: str) -> Any:
        import pyarrow as pa

        try:
            tables = [pa.ipc.open_file(part).read_all() for part in self.parts(name)]
            column = pa.concat_tables(tables).column(0)
            column.validate(full=True)
        except (pa.ArrowException, OSError, TypeError, IndexError, UnicodeError):
            raise self.damaged(f"{name} is not a valid Arrow file") from None
        if column.null_count:
            raise self.damaged(f"{name} has missing values")
        return column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()

    def _open_part(self, part: dict[str, Any], verify: bool) -> Any:
        name = part["file"]
        if not _OUR_FILE.fullmatch(name):
            raise self.damaged(f"its manifest names the file {quote(name)}")
        path = self.folder / name
        if (size := path.stat().st_size) != part["bytes"]:
            raise self.damaged(f"{name} has {size:,} bytes, not {part['bytes']:,}")
        # Arrow's parser trusts its input more than we may, so those files are always checked.
        if (verify or name.endswith(".arrow")) and _crc_of(path) != part["crc32"]:
            raise self.damaged(f"{name} does not match its checksum")
        if name.endswith(".arrow"):
            import pyarrow as pa

            return pa.memory_map(str(path)).read_buffer()
        try:
            array = np.lib.format.open_memmap(path, mode="r")
        except OSError:
            raise
        except Exception:  # NumPy parses the header as Python, which can fail in many ways
            raise self.damaged(f"{name} is not a .npy file") from None
        described = (array.dtype.str, list(array.shape), array.offset + array.nbytes)
        if described != (part["dtype"], part["shape"], size) or not array.flags.c_contiguous:
            raise self.damaged(f"{name} is not the array that the manifest describes")
        return np.asarray(array)


def _allow_open_files(count: int) -> None:
    """Each mapped part keeps a descriptor, and the usual limit is as low as 256."""
    if os.name == "posix" and count > 64:
        import resource

        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        wanted = 1024 + 4 * count
        if 0 <= soft < wanted:
            with contextlib.suppress(ValueError, OSError):
                resource.setrlimit(resource.RLIMIT_NOFILE, (min(wanted, hard % 2**63), hard))


def _crc_of(path: Path) -> int:
    crc = 0
    with path.open("rb") as file:
        while block := file.read(_BLOCK):
            crc = zlib.crc32(block, crc)
    return crc


def open_store(folder: Folder, kind: str | None = None, verify: bool = False) -> Stored:
    """Opens a save and checks its sizes; with `verify`, every byte."""
    path = Path(folder)
    if not is_store(path):
        fault = f"has no {MANIFEST}" if path.exists() else "does not exist"
        raise InputError(f"{printable(path)} {fault}. Name a folder that graphmill saved.")
    while True:
        manifest = _read_manifest(path)
        try:
            if kind not in (None, manifest["kind"]):
                found = printable(manifest["kind"])
                raise InputError(f"{printable(path)} holds a {found}. Name a saved {kind}.")
            if verify and (path / MANIFEST).read_bytes() != _manifest_bytes(manifest):
                if _read_manifest(path) != manifest:
                    continue
                raise _damaged(path, f"{MANIFEST} was edited")
            _allow_open_files(len(_listed_parts(manifest)))
            return Stored(path, manifest["kind"], manifest, verify)
        except FileNotFoundError as error:
            if _read_manifest(path) == manifest:  # else a new save has just replaced this one
                raise _damaged(path, f"{Path(error.filename or '').name} is missing") from None
        except InputError:
            raise
        except (KeyError, TypeError, ValueError, AttributeError, OverflowError):
            raise _damaged(path, f"{MANIFEST} is not a manifest") from None
