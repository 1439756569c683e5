"""Starts training from an older model, whose rows are matched by id."""

import numpy as np

from graphmill.base.arrays import Array
from graphmill.base.errors import InputError, option
from graphmill.base.messages import log, warn
from graphmill.base.threads import parallel_map
from graphmill.embedding.matrices import Matrices
from graphmill.embedding.model import Embedding
from graphmill.io.ids import IdMap


def check_dim(older: Embedding, dim: int) -> None:
    if older.dim != dim:
        raise InputError(
            f"The model given as {option('init')} has vectors of length {older.dim}, not {dim}. "
            f"Pass {option('dim', older.dim)}."
        )


def copy_known_rows(
    older: Embedding, id_map: IdMap, matrices: Matrices, threads: int | None
) -> None:
    found = _rows_in(older._id_map, id_map)
    matched = int((found >= 0).sum())
    if not matched:
        raise InputError(
            f"The model given as {option('init')} has none of these ids. Leave it out."
        )

    def copy(block: slice) -> None:
        rows = block.start + np.flatnonzero(found[block] >= 0)
        vectors = older.vectors[found[rows]]
        context = None if older._context is None else older._context[found[rows]]
        if not all(each is None or np.isfinite(each).all() for each in (vectors, context)):
            raise InputError(f"The model given as {option('init')} holds NaN or infinity.")
        matrices.start_from(rows, vectors, context)

    parallel_map(copy, matrices.vectors.blocks, threads)
    log.info(f"{matched:,} vectors start from the older model, and {len(found) - matched:,} anew.")
    if left := len(older) - matched:
        warn(f"{left:,} ids of the older model are not in this data, and are left out.")


def _rows_in(older: IdMap, newer: IdMap) -> Array:
    """For each newer id, its row among the older ones of the same node type, or -1."""
    if set(older.spaces) != set(newer.spaces) and max(len(older.spaces), len(newer.spaces)) > 1:
        raise InputError(
            f"The model given as {option('init')} has other node types than this data, so their "
            f"ids cannot be matched. Read both graphs with the same {option('bipartite')}."
        )
    ids, spaces = newer.to_arrow(), list(newer.spaces) if len(newer.spaces) > 1 else [None]
    return np.concatenate([older.find(ids[slice(*newer.bounds(each))], each) for each in spaces])
