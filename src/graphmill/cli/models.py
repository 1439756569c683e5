"""Opens the model that a command names: a saved folder, or another tool's file of vectors."""

from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Any

import typer

from graphmill import store
from graphmill.base.errors import InputError, option, printable
from graphmill.loading import load
from graphmill.vectors.model import read_vectors
from graphmill.vectors.read import holds_vectors

Model = Annotated[Path, typer.Argument(help="A saved model, or a file of vectors.")]
WITH_VECTORS = ("embedding", "link model", "recommender")


def open_model(path: Path, *kinds: str, verify: bool = False) -> Any:
    """The model at `path`. One of another kind is refused before it is loaded."""
    if "embedding" in kinds and (not path.is_dir() or holds_vectors(path)):
        return read_vectors(path)
    found = store.open_store(path).kind
    if found not in (*kinds, "checkpoint"):  # `load` says what to do with a checkpoint
        raise InputError(
            f"{printable(path)} holds a saved {printable(found)}. "
            f"Name a saved {' or '.join(kinds)}."
        )
    return load(path, verify=verify)


def refuse_columns(model: Any, reading: dict[str, Any]) -> None:
    if "columns" in reading and model.kind == "click model":
        raise InputError(
            f"{option('columns')} does not apply to a click model, which finds its columns by "
            "name. Leave it out."
        )


def refuse(names: Iterable[str], reason: str) -> None:
    """Options that were given, and do not apply."""
    for name in names:
        raise InputError(f"{option(name)} {reason}. Leave it out.")
