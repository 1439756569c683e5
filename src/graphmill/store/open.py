"""Opens a save, and names any damage before it can reach a kernel."""

import contextlib
import mmap
import os
import weakref
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, cast

import numpy as np

from graphmill.base.arrays import Array, read_only
from graphmill.base.errors import InputError, option, printable, quote
from graphmill.base.mapped import map_of, release_pages
from graphmill.base.paths import as_path
from graphmill.store.manifest import (
    BLOCK_BYTES,
    CHECKPOINTS,
    MANIFEST,
    OUR_FILE,
    Folder,
    damaged,
    is_store,
    listed_parts,
    manifest_bytes,
    read_manifest,
)

# For each mapped file that has not been checked yet: its path, its checksum, and that of any
# pages of header before the map.
_unverified = weakref.WeakKeyDictionary[mmap.mmap, tuple[Path, int, int]]()


def verify_mapped(*arrays: Any) -> None:
    """Checks, once, the saved files that these arrays are views of. Anything else is passed over.

    Opening only maps, so whatever copies a whole array elsewhere calls this first.
    """
    for owner in map(map_of, arrays):
        if owner is not None and (expected := _unverified.get(owner)):
            path, crc, found = expected
            # The map is read, since a later save may have deleted the file.
            for start in range(0, len(owner), BLOCK_BYTES):
                found = zlib.crc32(memoryview(owner)[start : start + BLOCK_BYTES], found)
                if len(owner) > BLOCK_BYTES:
                    release_pages(owner)
            if found != crc:
                raise damaged(path.parent, f"{path.name} does not match its checksum")
            _unverified.pop(owner, None)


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
        return damaged(self.folder, fault)

    def verify(self, rank: int = 0, ranks: int = 1) -> None:
        """Checks every byte, for a caller that is about to read them all; or one rank's share."""
        saves = (*self.parents, self)
        files = [part for save in saves for parts in save._parts.values() for part in parts]
        verify_mapped(*files[rank::ranks])

    @contextlib.contextmanager
    def understood(self) -> Iterator[None]:
        """Reports a missing or ill-typed entry of `meta` as damage."""
        try:
            yield
        except InputError:
            raise
        except (LookupError, TypeError, ValueError, AttributeError, OverflowError) as error:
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
        if len(parts) > 1:
            verify_mapped(*parts)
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
        except MemoryError:  # Arrow's is an ArrowException too
            raise
        except (pa.ArrowException, OSError, TypeError, IndexError, UnicodeError):
            raise self.damaged(f"{name} is not a valid Arrow file") from None
        if column.null_count:
            raise self.damaged(f"{name} has missing values")
        return column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()

    def _open_part(self, part: dict[str, Any], verify: bool) -> Any:
        name = part["file"]
        if not OUR_FILE.fullmatch(name):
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
        if not verify:
            mapping = cast(mmap.mmap, array.base)
            with path.open("rb") as file:
                before = zlib.crc32(file.read(size - len(mapping)))
            _unverified[mapping] = path, part["crc32"], before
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
        while block := file.read(BLOCK_BYTES):
            crc = zlib.crc32(block, crc)
    return crc


def open_store(folder: Folder, kind: str | None = None, verify: bool = False) -> Stored:
    """Opens a save and checks its sizes; with `verify`, every byte."""
    path = as_path(folder)
    if not is_store(path):
        if any(map(is_store, path.glob(f"{CHECKPOINTS}/*"))):
            raise InputError(
                f"{printable(path)} holds an unfinished run, and no model yet. "
                f"Run the same training again with {option('resume', True)}."
            )
        fault = f"has no {MANIFEST}" if path.exists() else "does not exist"
        fault = "is a file" if path.is_file() else fault
        raise InputError(f"{printable(path)} {fault}. Name a folder that graphmill saved.")
    while True:
        manifest = read_manifest(path)
        try:
            if kind not in (None, manifest["kind"]):
                found = printable(manifest["kind"])
                raise InputError(f"{printable(path)} holds a saved {found}. Name a saved {kind}.")
            if verify and (path / MANIFEST).read_bytes() != manifest_bytes(manifest):
                if read_manifest(path) != manifest:
                    continue
                raise damaged(path, f"{MANIFEST} was edited")
            _allow_open_files(len(listed_parts(manifest)))
            return Stored(path, manifest["kind"], manifest, verify)
        except FileNotFoundError as error:
            if read_manifest(path) == manifest:  # else a new save has just replaced this one
                raise damaged(path, f"{Path(error.filename or '').name} is missing") from None
        except InputError:
            raise
        except (KeyError, TypeError, ValueError, AttributeError, OverflowError):
            raise damaged(path, f"{MANIFEST} is not a manifest") from None
