"""The one store: a folder with a JSON manifest, .npy arrays that can be mapped, and ids in Arrow.

docs/storage.md describes the format.
"""

from graphmill.store.manifest import CHECKPOINTS, FORMAT, MANIFEST, Folder, is_store
from graphmill.store.open import Stored, open_store, verify_mapped
from graphmill.store.write import Writer, check_destination, locked, remove, saving

__all__ = [
    "CHECKPOINTS",
    "FORMAT",
    "MANIFEST",
    "Folder",
    "Stored",
    "Writer",
    "check_destination",
    "is_store",
    "locked",
    "open_store",
    "remove",
    "saving",
    "verify_mapped",
]
