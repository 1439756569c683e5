"""Shares nodes among hosts or GPUs, by how likely each is to need them (see `sample_prob`)."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from graphmill.base.arrays import Array, as_array, as_indices
from graphmill.base.errors import InputError
from graphmill.interop.quiver.devices import placed

__all__ = ["partition_without_replication", "select_nodes"]


def select_nodes(device: Any, probs: Sequence[Any], ids: Any) -> tuple[torch.Tensor, torch.Tensor]:
    """The sum of `probs`, but 0 outside any `ids`; and a column of the nodes where it is not 0."""
    chances, nodes = _checked(probs, ids)
    total = np.zeros(len(probs[0]), np.float32)
    total[nodes] = chances.sum(0)
    return placed(total, device), placed(np.argwhere(total), device)


def partition_without_replication(
    device: Any, probs: Sequence[Any], ids: Any
) -> list[torch.Tensor]:
    """Cuts `ids`, or all nodes, into a part for each of `probs`. Sizes differ by 1 at most.

    Each node goes to the part with room that needs it most. A part that is offered too many keeps
    those that would lose most by their second choice.
    """
    chances, nodes = _checked(probs, ids)
    count = len(chances)
    room = len(nodes) // count + (np.arange(count) < len(nodes) % count)
    owners = np.full(len(nodes), -1)
    while len(waiting := np.flatnonzero(owners < 0)):
        open_parts = np.flatnonzero(room)
        offers = chances[np.ix_(open_parts, waiting)]
        choices, best = offers.argmax(0), offers.max(0)
        offers[choices, np.arange(len(waiting))] = 0
        loss = best - offers.max(0)
        for number, part in enumerate(open_parts):
            offered = np.flatnonzero(choices == number)
            kept = offered[np.argsort(-loss[offered], kind="stable")[: room[part]]]
            owners[waiting[kept]], room[part] = part, room[part] - len(kept)
    return [placed(nodes[owners == part], device) for part in range(count)]


def _checked(probs: Sequence[Any], ids: Any) -> tuple[Array, Array]:
    """The nodes' chances by part, and those nodes."""
    arrays = [as_array(each, "probs") for each in probs]
    if len({each.shape for each in arrays}) != 1 or arrays[0].ndim != 1:
        raise InputError("probs must be a list of tensors, each with a number for every node.")
    count = len(arrays[0])
    nodes = np.arange(count) if ids is None else as_array(ids, "ids").reshape(-1)
    nodes = as_indices(nodes, count, "ids").astype(np.int64)
    chances = np.stack([each[nodes] for each in arrays], dtype=np.float32)
    if not (np.isfinite(chances) & (chances >= 0)).all():
        raise InputError("probs has a value that is negative or not finite. Give probabilities.")
    return chances, nodes
