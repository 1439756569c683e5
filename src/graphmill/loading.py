"""Opens whatever graphmill saved."""

import importlib
from typing import Any

from graphmill import store
from graphmill.base.errors import InputError, option, printable, quote

# Each class has `from_store(stored, **options)`, and `describe()` for the `info` command.
_CLASS_OF_KIND = {
    "graph": "graph.graph.Graph",
    "embedding": "vectors.model.Embedding",
    "link model": "links.model.LinkModel",
    "recommender": "factorization.model.Recommender",
    "table": "table.table.EmbeddingTable",
    "click model": "ctr.model.ClickModel",
}


def load(folder: store.Folder, *, verify: bool = False, **options: Any) -> Any:
    """Opens a saved graph, model or table. Large arrays are mapped, not read.

    Sizes and index arrays are always checked, and so is all of a table or a click model;
    `verify=True` checks every byte of any save. A table takes further options, such as another
    number of `shards`.

    >>> gm.read_graph([(1, 2), (2, 3)]).save("saved-graph")
    >>> gm.load("saved-graph")
    <Graph: 3 nodes, 2 edges, undirected>
    """
    stored = store.open_store(folder, verify=verify)
    if stored.kind == "checkpoint":
        raise InputError(
            f"{printable(folder)} is a checkpoint, not a finished model. "
            f"Run the same training again with {option('resume', True)}."
        )
    if stored.kind not in _CLASS_OF_KIND:
        raise InputError(
            f"{printable(folder)} holds a {quote(stored.kind)}, which this version does not know. "
            "Upgrade graphmill."
        )
    if options and stored.kind not in ("table", "click model"):
        raise InputError(f"{option(min(options))} does not apply to a {stored.kind}. Leave it out.")
    module, _, name = _CLASS_OF_KIND[stored.kind].rpartition(".")
    return getattr(importlib.import_module(f"graphmill.{module}"), name).from_store(
        stored, **options
    )
