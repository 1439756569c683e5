"""Argument checks and seeds that the PyG and Quiver layers share."""

from typing import Any

import torch

from graphmill.base.arrays import as_array
from graphmill.base.errors import InputError, quote


def check_choice(name: str, value: Any, *choices: str) -> None:
    if value not in choices:
        raise InputError(f"{name} is {quote(value)}, but must be one of: {', '.join(choices)}.")


def check_nodes_are_counted(nodes: Any, count: int, name: str, owner: str) -> None:
    """An `edge_index` does not show the nodes beyond the last one that has an edge."""
    given = as_array(nodes, name)
    if given.size and given.dtype.kind in "iu" and given.max() >= count:
        raise InputError(
            f"{name} holds {given.max()}, but there are {count:,} nodes. If the last nodes have no "
            f"edges, count them with {owner}(..., num_nodes=)."
        )


def next_seed(generator: torch.Generator | None = None) -> int:
    """Drawn from torch, so that `torch.manual_seed` makes a run repeat."""
    return int(torch.randint(2**63 - 1, (), generator=generator, device="cpu"))
