"""A table in a module's `state_dict`. One that several modules share is stored under the first.

Without a group, the entries are tensors: "table.keys", "table.rows" and so on. With one, each rank
stores its own rows, as the module's extra state. `torch.distributed.checkpoint` loads only the
names that a fresh model has, and tensors only into others of their shape. So there is a fixed set
of names, assigned to ranks round-robin, and a rank's rows are one tuple, which it stores whole.
"""

import hashlib
import weakref
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from graphmill.base.arrays import Array, as_array
from graphmill.base.errors import InputError
from graphmill.table.resharding import RankState
from graphmill.table.table import EmbeddingTable

EXTRA_STATE = "_extra_state"
# A checkpoint of up to this many ranks loads on any other such number.
_SLOTS = 64
_SHARED = "stored with another module"

# For each table: its keys in the last state_dict that it went into, and that entry's name.
_saved: weakref.WeakKeyDictionary[EmbeddingTable, tuple[Any, Any]] = weakref.WeakKeyDictionary()


def save(table: EmbeddingTable, destination: dict[str, Any], prefix: str) -> None:
    has_group = table.local.settings.group is not None
    name = prefix + (EXTRA_STATE if has_group else "table.keys")
    keys, first = _saved.get(table, (None, None))
    if first in destination and _keys_in(destination[first]) is keys():
        if has_group:
            destination[name] = _SHARED
        return
    if has_group:
        destination[name] = rank_slots(table)
    else:
        destination.update({f"{prefix}table.{name}": each for name, each in _tensors(table)})
    _saved[table] = weakref.ref(_keys_in(destination[name])), name


def rank_slots(table: EmbeddingTable) -> dict[str, Any]:
    rank, size = table.group.rank, table.group.size
    slots: dict[str, Any] = {f"rank{at}": () for at in range(rank, max(size, _SLOTS), size)}
    return slots | {f"rank{rank}": (rank, size, _tensors(table))}


def _tensors(table: EmbeddingTable) -> tuple[tuple[str, torch.Tensor], ...]:
    return tuple((name, _as_tensor(array)) for name, array in table.local.to_arrays().items())


def _keys_in(entry: Any) -> Any:
    return dict(next(iter(entry.values()))[2])["keys"] if isinstance(entry, dict) else entry


def _as_tensor(array: Array) -> torch.Tensor:
    return torch.from_numpy(array.view(np.int64) if array.dtype == np.uint64 else array)


def is_entry(name: str) -> bool:
    return name in ("proxy", EXTRA_STATE) or name.startswith("table.")


def load(table: EmbeddingTable, entries: Mapping[str, Any]) -> bool:
    """Replaces the table's contents by a module's entries. False if they hold no table."""
    if isinstance(slots := entries.get(EXTRA_STATE), Mapping):
        stored = [slot for slot in slots.values() if slot]
        states = [RankState(rank, size, _as_arrays(tensors)) for rank, size, tensors in stored]
        table.local.load_rank_states(states)
        return True
    arrays = _as_arrays(
        (name.removeprefix("table."), each)
        for name, each in entries.items()
        if name.startswith("table.")
    )
    if not arrays:
        return False
    group = table.group
    if group.size == 1:
        table.local.load_arrays(arrays)
        return True
    # Plain tensors are one whole table if every rank has the same, and else each rank's own part.
    digest = hashlib.sha256(np.ascontiguousarray(arrays.get("keys", ())).data).hexdigest()
    is_whole = len(set(group.all_gather_json(digest))) == 1
    # Format 1's release, which had no proxy, stored one rank's rows just as it did a whole table.
    owners = table.shard_of(arrays.get("keys", [])) % group.size
    if is_whole and "proxy" not in entries and len(owners) > 1 and not np.ptp(owners):
        raise InputError("The state holds one rank alone. Give each rank the state that it saved.")
    table.local.load_rank_states(
        [RankState(*((0, 1) if is_whole else (group.rank, group.size)), arrays)]
    )
    return True


def _as_arrays(tensors: Any) -> dict[str, Array]:
    return {name: as_array(tensor, name) for name, tensor in tensors}
