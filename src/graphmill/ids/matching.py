"""Matches the ids in a test file to the rows of a model, and says what did not match."""

from typing import Any

import numpy as np

from graphmill.base.arrays import Array
from graphmill.base.errors import InputError, option, printable, quote
from graphmill.base.messages import log, warn
from graphmill.ids.id_map import IdMap


def rows_of(id_map: IdMap, ids: Any, node_type: str | None = None) -> Array:
    """The row of each id, or -1. `node_type` is needed only for an id that several types have."""
    if node_type is not None or len(id_map.spaces) <= 1:
        return id_map.find(ids, node_type)
    found = np.stack([id_map.find(ids, space) for space in id_map.spaces])
    if len(shared := np.flatnonzero((found >= 0).sum(axis=0) > 1)):
        (example,) = id_map.take([found[:, shared[0]].max()])
        choices = " or ".join(printable(option("node_type", space)) for space in id_map.spaces)
        raise InputError(f"Several node types have the id {quote(example)}. Pass {choices}.")
    return found.max(axis=0)


def check_matched(
    is_known: Array, unknown: Any, id_map: IdMap, where: str, things: str, expected: bool = False
) -> None:
    """Refuses a test of which nothing can be scored, and warns of one that is scored in part.

    `unknown` is an Arrow column that starts with an id that has no vector, if there is one.
    """
    if not len(is_known):
        raise InputError(f"{where} holds no {things}. Name another file.")
    if is_known.all():
        return
    example = quote(unknown[0].as_py())
    if not is_known.any():
        ours = ", ".join(map(quote, id_map.take(range(min(3, len(id_map))))))
        raise InputError(
            f"{where}: none of the {things} can be scored, because ids such as {example} have no "
            f"vector. The model's ids are like {ours}. Check the file, and {option('columns')}."
        )
    (log.info if expected else warn)(
        f"{where}: {(~is_known).sum():,} of the {len(is_known):,} {things} are left out, because "
        f"ids such as {example} have no vector."
    )


def are_trained(
    rows: Array, trained: Array | None, id_map: IdMap, where: str, things: str
) -> Array:
    """Which rows, or which pairs of a (2, n) array, have trained vectors. Warns of the others."""
    rows = np.atleast_2d(rows)
    if trained is None:
        return np.ones(rows.shape[1], bool)
    is_trained = np.logical_and.reduce(trained[rows])
    if not is_trained.all():
        (example,) = id_map.take(rows[~trained[rows]][:1])
        cause = f"ids such as {quote(example)} were never trained"
        if not is_trained.any():
            raise InputError(
                f"{where}: none of the {things} can be scored, because {cause}. "
                "Train on data that links them to others."
            )
        warn(
            f"{where}: {(~is_trained).sum():,} of the {len(is_trained):,} {things} are left out, "
            f"because {cause}."
        )
    return is_trained


def _ids_by_type(id_map: IdMap) -> dict[str | None, Any]:
    ids = id_map.to_arrow()
    spaces: list[str | None] = [*id_map.spaces] if len(id_map.spaces) > 1 else [None]
    return {space: ids[slice(*id_map.bounds(space))] for space in spaces}


def rows_in(id_map: IdMap, other: IdMap) -> Array:
    """For each of the other ids, its row among those of the same node type in `id_map`, or -1."""
    if set(id_map.spaces) != set(other.spaces) and max(len(id_map.spaces), len(other.spaces)) > 1:
        raise InputError(
            f"The model given as {option('init')} has other node types than this data, so their "
            f"ids cannot be matched. Read both graphs with the same {option('bipartite')}."
        )
    typed = _ids_by_type(other).items()
    return np.concatenate([id_map.find(ids, space, trim=False) for space, ids in typed])


def union(older: IdMap, newer: IdMap) -> IdMap:
    old = _ids_by_type(older)
    maps = [IdMap.of(old[space], ids)[0] for space, ids in _ids_by_type(newer).items()]
    if not newer.spaces:
        return maps[0]
    alike = (id_map for id_map, _ in IdMap.of_one_type(maps))
    return IdMap.joined(dict(zip(newer.spaces, alike, strict=True)))


def rows_of_nodes(own: IdMap, id_map: IdMap) -> Array:
    """The model's row of each of a graph's nodes, or -1."""
    ids, names = own.to_arrow(), list(own.spaces)
    if not names or len(id_map.spaces) < 2:
        return rows_of(id_map, ids)
    if not id_map.spaces.keys() >= {*names} and len(names) == len(id_map.spaces):
        names = list(id_map.spaces)  # another file may name its columns differently
    typed = zip(own.spaces, names, strict=True)
    return np.concatenate([id_map.find(ids[slice(*own.bounds(a))], b) for a, b in typed])
