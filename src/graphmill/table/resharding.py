"""Reshards a table's state, as `storage.to_arrays` gave it on some ranks, to any other number."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from graphmill.base.arrays import Array
from graphmill.base.errors import InputError
from graphmill.distributed.route import Route
from graphmill.table import storage
from graphmill.table.partition import COUNTERS, TablePartition


class RankState(NamedTuple):
    """What rank `rank` of `size` held."""

    rank: int
    size: int
    arrays: Mapping[str, Array]


def reshard(empty: TablePartition, states: Sequence[RankState]) -> dict[str, Array]:
    """The arrays of the keys that this rank owns. Any rank may bring any of the old ranks' states,
    but all of those must be there."""
    group, template = empty.group, storage.to_arrays(empty)
    with group.raise_on_all():
        for state in states:
            _check_shapes(state.arrays, template, optional=empty.usage.keys())
    brought = group.all_gather_json(
        [(each.rank, each.size, each.arrays["counters"], sorted(each.arrays)) for each in states]
    )
    # Of a state that several ranks bring, the first copy is used.
    first: dict[int, Any] = {
        state[0]: (at, *state[1:]) for at in range(group.size)[::-1] for state in brought[at]
    }
    counters = _joined_counters(first, group.rank)
    mine = [each.arrays for each in states if first[each.rank][0] == group.rank]
    shared = [name for name in template if all(name in each[-1] for each in first.values())]
    arrays = {"counters": counters}
    for waiting in (False, True):
        names = [n for n in shared if n != "counters" and n.startswith("waiting_") == waiting]
        local = {
            name: np.concatenate(
                [template[name], *(each[name] for each in mine)],
                dtype=np.float32 if name == "rows" else template[name].dtype,
                casting="unsafe",
            )
            for name in names
        }
        route = Route(group, empty.owners(local["waiting_keys" if waiting else "keys"]))
        arrays |= {name: route.send(local[name]) for name in names}
    return arrays


def _check_shapes(
    arrays: Mapping[str, Array], template: Mapping[str, Array], optional: Collection[str]
) -> None:
    for name, like in template.items():
        if name in arrays or name not in optional:
            keys = arrays.get("waiting_keys" if name.startswith("waiting_") else "keys", ())
            shape = like.shape if name == "counters" else (np.size(keys), *like.shape[1:])
            storage.expect(arrays, name, like.dtype, shape)


def _joined_counters(states: Mapping[int, tuple[Any, ...]], rank: int) -> Array:
    """This rank's counters, once the states are known to be all of one table at one step."""
    _, sizes, counters, _ = zip(*states.values(), strict=True)
    if sorted(states) != list(range(max(sizes))):
        raise InputError(
            f"The state holds the rows of {len(states)} of the {max(sizes)} ranks that the table "
            "was on. Each rank must save its own state_dict. Use torch.distributed.checkpoint, "
            "or table.save."
        )
    is_clock = np.isin(COUNTERS, storage.CLOCKS)
    if len(set(sizes)) > 1 or np.ptp(counters, axis=0)[is_clock].any():
        raise InputError("The ranks' states are from different steps. Load those of one save.")
    return np.where(is_clock, counters[0], np.sum(counters, axis=0) * (rank == 0))
