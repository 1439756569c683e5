"""The JSON file that says what a save holds, and the names that our files have."""

import json
import os
import re
import zlib
from pathlib import Path
from typing import Any

from graphmill.base.errors import InputError, printable
from graphmill.base.paths import as_path
from graphmill.base.version import VERSION

FORMAT = 2
MANIFEST = "graphmill.json"
CHECKPOINTS = "checkpoints"
OUR_FILE = re.compile(r"[\w.-]+\.gm-[0-9a-f]{16}\.(npy|arrow|json)")
BLOCK_BYTES = 1 << 24

Folder = str | os.PathLike[str]


def is_store(folder: Any) -> bool:
    return isinstance(folder, str | os.PathLike) and (as_path(folder) / MANIFEST).is_file()


def checksum(manifest: dict[str, Any]) -> int:
    return zlib.crc32(json.dumps({**manifest, "crc32": 0}, sort_keys=True).encode())


def manifest_bytes(manifest: dict[str, Any]) -> bytes:
    return json.dumps(manifest, indent=1).encode() + b"\n"


def listed_parts(manifest: dict[str, Any]) -> list[dict[str, Any]]:
    """The entry of every file that the save needs, its parents' included."""
    saves = [*manifest["parents"], manifest]
    return [part for save in saves for parts in save["arrays"].values() for part in parts]


def damaged(folder: Path, fault: str) -> InputError:
    return InputError(
        f"{printable(folder)} is damaged: {fault}. "
        "Restore it from a copy, or delete it and make it again."
    )


def read_manifest(folder: Path) -> dict[str, Any]:
    try:
        manifest = json.loads((folder / MANIFEST).read_bytes())
        version = manifest["format"]
        newer, whole = version > FORMAT, manifest.get("crc32") == checksum(manifest)
    except (ValueError, TypeError, KeyError, RecursionError):
        raise damaged(folder, f"{MANIFEST} is not a manifest") from None
    if newer:
        raise InputError(
            f"{printable(folder)} is in format {version}, but graphmill {VERSION} reads formats up "
            f"to {FORMAT}. Upgrade graphmill."
        )
    if not whole:
        raise damaged(folder, f"{MANIFEST} does not match its checksum")
    if not isinstance(manifest.get("kind"), str):
        raise damaged(folder, f"{MANIFEST} does not say what it holds")
    return manifest
