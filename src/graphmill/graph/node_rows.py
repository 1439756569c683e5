"""Puts the rows of a pandas Series or DataFrame in the order of the nodes, by its index."""

from typing import Any

import numpy as np

from graphmill.base.arrays import Array
from graphmill.base.errors import InputError, quote
from graphmill.ids.id_map import IdMap


def is_pandas(values: Any) -> bool:
    return hasattr(values, "iloc") and hasattr(values, "index")


def ids_of(graph: Any, kind: Any) -> IdMap | None:
    """The ids of one node type. None if they lie on many ranks, or `kind` is needed and None."""
    ids = graph.id_map
    if ids is None:
        return IdMap(graph.num_nodes) if graph.ids_are_indices and not graph.node_types else None
    if kind is None and len(ids.spaces) > 1:
        return None
    return IdMap(ids.values[slice(*ids.bounds(kind))]) if ids.spaces else ids


def row_of_each(frame: Any, ids: IdMap | None, name: str) -> Array:
    """Each node's row in the frame, or -1. Rows of other ids are passed over."""
    by_position = "If its rows are in the order of the nodes, pass its to_numpy()."
    index = frame.index
    if ids is None or index.nlevels > 1:
        raise InputError(f"The index of {name} cannot be matched to these nodes. {by_position}")
    nodes = ids.find(index.to_numpy())
    if index.name is None and index.inferred_type != "string":
        # Such numbers may be what a sort or a filter has left of pandas' own.
        are_ids = len(nodes) == len(ids) and nodes.min(initial=0) >= 0
        is_same = are_ids and (nodes == np.arange(len(ids))).all()
        if not (is_same or (are_ids and (index.min() != 0 or index.max() != len(ids) - 1))):
            raise InputError(
                f"The index of {name} has no name, so it may hold ids or row numbers. Give it the "
                f'ids with set_index, or mark them as such with rename_axis("id"). {by_position}'
            )
    (known,) = np.nonzero(nodes >= 0)
    if not len(known):
        raise InputError(
            f"The index of {name} holds no node's id. Give it the ids with set_index. {by_position}"
        )
    if (counts := np.bincount(nodes[known])).max() > 1:
        repeated = quote(*ids.take([counts.argmax()]))
        raise InputError(f"{name} has the id {repeated} more than once. Keep one row for each.")
    rows = np.full(len(ids), -1)
    rows[nodes[known]] = known
    return rows


def numbers_by_node(frame: Any, ids: IdMap | None, name: str, are_labels: bool) -> Array:
    """Features as float32. Labels as int64 or float32, with gaps for the nodes that have none."""
    rows = row_of_each(frame, ids, name)
    kinds = {each.kind for each in (frame.dtypes if frame.ndim == 2 else [frame.dtype])}
    as_table = "give it to read_graph as nodes=, and name its columns"
    if not kinds <= {*"biuf"}:
        raise InputError(f"{name} holds more than numbers. To have it encoded, {as_table}.")
    are_classes = are_labels and frame.ndim == 1 and "f" not in kinds
    dtype, gap = (np.int64, -1) if are_classes else (np.float32, np.nan)
    values = frame.astype("Int64" if are_classes else "float32").to_numpy(dtype, na_value=gap)[rows]
    values[rows < 0] = gap
    if not are_labels and np.isnan(values).any():
        assert ids is not None
        node = quote(*ids.take(np.argwhere(np.isnan(values))[0, :1]))
        raise InputError(f"{name} lacks a value for the node {node}. Fill its gaps, or {as_table}.")
    return values
