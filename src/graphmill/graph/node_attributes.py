"""Decides each node type's `x`, `y` and masks, from the arguments of `to_pyg`."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from graphmill.base.errors import InputError, quote
from graphmill.graph import node_features, node_labels
from graphmill.graph.node_columns import NodeColumn, NodeColumns, no_column
from graphmill.graph.node_features import NodeFeatures
from graphmill.ids.id_map import unknown_space

# By node type, under None if there are no types.
Tables = dict[Any, NodeColumns]
Chosen = dict[Any, list[NodeColumn]]
_TAKEN_NAMES = ("x", "y", "edge_index", "num_nodes", "n_id", "batch", "batch_size")


@dataclass(frozen=True, eq=False)
class NodeChoice:
    """Each but `standardize` serves every node type, or is a dict by node type."""

    x: Any = None
    y: Any = None
    split: Any = None
    attributes: Any = None
    standardize: bool = False


def tables_of(graph: Any) -> Tables:
    """A table for every node type of a whole or partitioned graph, if only an empty one."""
    counts = {kind: len(nodes) for kind, nodes in graph.node_types.items()}
    counts = counts or {None: graph.num_nodes}
    return {kind: graph.node_columns.get(kind, NodeColumns(n)) for kind, n in counts.items()}


def node_attributes(graph: Any, choice: NodeChoice) -> dict[Any, dict[str, Any]]:
    """By node type and name: arrays, `NodeFeatures`, and whatever rows the caller gave."""
    tables = tables_of(graph)
    x, y, split, others = (
        _by_type(name, getattr(choice, name), tables) for name in ("x", "y", "split", "attributes")
    )
    for given in (choice.y, choice.attributes, choice.split if _is_name(choice.split) else None):
        _check_names(tables, given)
    labels = {kind: label_columns(table, y[kind]) for kind, table in tables.items()}
    features = feature_columns(tables, choice.x, labels)
    found: dict[Any, dict[str, Any]] = {}
    for kind, table in tables.items():
        own = found[kind] = {}
        if table.are_attributes:
            own |= {name: table.values(column) for name, column in table.columns.items()}
        for column in filter(None, map(table.find, as_list(others[kind]))):
            own[_attribute_name(column)] = _as_attribute(table, column)
        if features[kind] and not (
            table.are_attributes and x[kind] is None and not choice.standardize
        ):
            own["x"] = NodeFeatures(table, features[kind], choice.standardize)
        labelled = None
        if labels[kind] and not (table.are_attributes and y[kind] is None):
            own["y"] = node_labels.encoded(table, labels[kind])[0]
            labelled = node_labels.are_labelled(own["y"])
        for name, given in (("x", x[kind]), ("y", y[kind])):
            if _are_rows(given):
                own[name] = _checked_rows(name, kind, given, table.rows)
        is_ours = isinstance(choice.split, Mapping) or "y" in own or len(tables) == 1
        if _is_name(split[kind]) and not isinstance(choice.split, Mapping):
            is_ours = table.find(split[kind]) is not None
        if is_ours and not (table.are_attributes and split[kind] is None):
            own |= node_labels.masks(table, split[kind], labelled)
    if any("x" in own for own in found.values()):
        for kind, own in found.items():  # a typed network needs an input for every type
            if not tables[kind].are_attributes:
                own.setdefault("x", np.ones((tables[kind].rows, 1), np.float32))
    return found


def label_columns(table: NodeColumns, y: Any) -> list[NodeColumn]:
    """Those of the named labels that this table has."""
    if y is None:
        return list(filter(None, [node_labels.default_label(table)]))
    return list(filter(None, map(table.find, as_list(y))))


def labels_by_index(graph: Any, labels: Any) -> Any:
    """A column's name as a label for each of the graph's indices, with gaps for the node types
    that lack it. Any other `labels` are returned as they are."""
    if not (isinstance(labels, str) and graph.node_columns) or labels.endswith(".npy"):
        return labels
    tables = tables_of(graph)
    if not (kinds := [kind for kind, table in tables.items() if table.find(labels)]):
        raise no_column(labels, [name for table in tables.values() for name in table.columns])
    kind, *others = kinds
    if others:
        raise InputError(
            f"Both {quote(kind)} and {quote(others[0])} nodes have a column {quote(labels)}. "
            "Give labels as an array with a row for each of the graph's nodes."
        )
    own = node_labels.encoded(tables[kind], [tables[kind].column(labels)])[0]
    if kind is None:
        return own
    gap = -1 if own.dtype.kind == "i" else np.nan
    whole, nodes = (
        np.full((graph.num_nodes, *own.shape[1:]), gap, own.dtype),
        graph.node_types[kind],
    )
    whole[nodes.start : nodes.stop] = own
    return whole


def feature_columns(tables: Tables, x: Any, labels: Chosen) -> Chosen:
    _check_names(tables, x)
    chosen, has_label = {}, any(labels.values())
    for kind, given in _by_type("x", x, tables).items():
        table = tables[kind]
        if given is not None:
            chosen[kind] = node_features.named_features(table, as_list(given), labels[kind])
        elif table.are_attributes:
            chosen[kind] = list(filter(None, [table.columns.get("x")]))
        elif has_label:
            chosen[kind] = node_features.default_features(table, labels[kind])
        else:
            chosen[kind] = node_features.sure_features(table)
    return chosen


def as_list(names: Any) -> list[Any]:
    """The columns that an argument names; none if it gives the rows themselves."""
    if names is None or names is False or _are_rows(names):
        return []
    if _is_name(names):
        return [names]
    try:
        return list(names)
    except TypeError:
        raise InputError(f"{quote(names)} is neither a column's name nor a list of them.") from None


def _is_name(value: Any) -> bool:
    return isinstance(value, str | int | np.integer) and not isinstance(value, bool)


def _are_rows(value: Any) -> bool:
    """An array, a tensor or a feature store, and not an array of names."""
    is_text = getattr(getattr(value, "dtype", None), "kind", "") in ("O", "U", "T")
    return bool(getattr(value, "shape", ())) and not is_text


def _by_type(name: str, given: Any, tables: Tables) -> dict[Any, Any]:
    if not isinstance(given, Mapping):
        if _are_rows(given) and len(tables) > 1:
            raise InputError(f"{name} is one array, but the nodes have types. Give a dict by type.")
        return dict.fromkeys(tables, given)
    for kind in given.keys() - tables.keys():
        raise unknown_space(kind, filter(None, tables))
    return {kind: given.get(kind) for kind in tables}


def _check_names(tables: Tables, given: Any) -> None:
    """Each name must be a column of some type, or of the type that it is given for."""
    if isinstance(given, Mapping):
        for kind, names in _by_type("", given, tables).items():
            _check_names({kind: tables[kind]}, names)
        return
    known = list(dict.fromkeys(name for table in tables.values() for name in table.columns))
    for name in as_list(given):
        if not node_features.matches(name, known) and not any(
            t.find(name) for t in tables.values()
        ):
            raise no_column(name, known)


def _checked_rows(name: str, kind: Any, rows: Any, count: int) -> Any:
    if len(rows) != count:
        nodes = "nodes" if kind is None else f"{quote(kind)} nodes"
        raise InputError(
            f"{name} has {len(rows):,} rows, but the graph has {count:,} {nodes}. Give a row for "
            "each, in the order of graph.nodes().ids."
        )
    return rows


def _attribute_name(column: NodeColumn) -> str:
    if column.name in _TAKEN_NAMES or column.name.startswith("_"):
        raise InputError(
            f"PyG has its own use for the name {quote(column.name)}. Leave it out of attributes, "
            "and take it from graph.nodes()."
        )
    return column.name


def _as_attribute(table: NodeColumns, column: NodeColumn) -> Any:
    """Whole numbers and dates as int64, where a missing date is the earliest; text as classes."""
    values = table.values(column)
    if column.names is not None:
        return node_labels.encoded(table, [column])[0]
    if column.kind == "date":
        return values.astype("timedelta64[ns]").view(np.int64)
    is_whole = column.kind == "number" and values.dtype.kind == "f" and not (values % 1).any()
    return values.astype(np.int64) if is_whole else values
