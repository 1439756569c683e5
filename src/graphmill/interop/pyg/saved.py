"""The files in a loader's `save_dir`, which are in torch's format, as PyG's are."""

import pickle
from pathlib import Path
from typing import Any

import torch

from graphmill.base.errors import InputError, printable
from graphmill.io import output


def save_tensors(value: Any, path: Path) -> None:
    with output.writing(path) as file:
        torch.save(value, file)


def load_tensors(path: Path, *classes: type) -> Any:
    """Reads tensors, plain containers and these classes, and runs no code from the file."""
    try:
        with torch.serialization.safe_globals([*classes]):
            return torch.load(path, map_location="cpu", weights_only=True)
    except (pickle.UnpicklingError, RuntimeError, EOFError, ValueError, LookupError, OSError):
        raise InputError(
            f"{printable(path)} cannot be read as a loader's saved tensors. Delete it, or name "
            "another save_dir."
        ) from None
