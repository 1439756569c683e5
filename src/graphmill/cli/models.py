"""Opens the model that a command names: a saved folder, or another tool's file of vectors."""

from pathlib import Path
from typing import Annotated, Any

import typer

from graphmill.base.errors import InputError, printable
from graphmill.embedding.formats import read_vectors
from graphmill.io import store
from graphmill.loading import load

Model = Annotated[
    Path, typer.Argument(help="A saved model, or a word2vec or GloVe file.", show_default=False)
]


def open_model(path: Path, needs: str, purpose: str) -> Any:
    """The model, if it has the attribute `needs`. `purpose` says what it otherwise lacks."""
    model = load(path) if path.is_dir() else read_vectors(path)
    if not hasattr(model, needs):
        kind = store.open_store(path).kind
        raise InputError(
            f"{printable(path)} holds a {kind}, which has {purpose}. Name a model that does."
        )
    return model
