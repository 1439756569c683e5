"""Makes PyG's `Data` or `HeteroData` from a `Graph`. pyg.py is the way back."""

from typing import Any

import numpy as np

from graphmill.base.arrays import Array, as_array, check_fits, stable_order
from graphmill.base.errors import require
from graphmill.graph.node_attributes import NodeChoice, node_attributes, tables_of
from graphmill.graph.node_features import NodeFeatures
from graphmill.graph.relations import Relations


def data_of(graph: Any, choice: NodeChoice) -> Any:
    data = nodes_only(graph, choice, as_tensor)
    torch = require("torch", "pyg")
    for kind, attributes in edge_attributes(graph, graph.has_edge_ids).items():
        store = data if kind is None else data[kind]
        for name, values in attributes.items():
            store[name] = torch.from_numpy(values)
    return data


def nodes_only(graph: Any, choice: NodeChoice, convert: Any) -> Any:
    """The data without its edges. `convert` is applied to each attribute."""
    pyg = require("torch_geometric.data", "pyg")
    data, tables = pyg.HeteroData() if graph.node_types else pyg.Data(), tables_of(graph)
    for kind, attributes in node_attributes(graph, choice).items():
        store = data if kind is None else data[kind]
        store.num_nodes = tables[kind].rows
        for name, values in attributes.items():
            store[name] = convert(values)
    return data


def as_tensor(values: Any) -> Any:
    """The caller's own tensors and feature stores stay as they are."""
    torch = require("torch", "pyg")
    if isinstance(values, NodeFeatures):
        return values.to("cpu")
    if torch.is_tensor(values) or hasattr(values, "gather"):
        return values
    array = as_array(values, "A node attribute")
    return torch.from_numpy(array if array.flags.writeable else array.copy())


def edge_attributes(graph: Any, edge_ids: bool = False) -> dict[Any, dict[str, Array]]:
    """New arrays, by relation, or under None. Nodes count within their types."""
    rows = graph.outgoing(edge_ids)
    check_fits(
        (24 + 16 * edge_ids) * len(rows.indices),
        f"An edge_index of {len(rows.indices):,} edges",
        "Give the graph itself to a loader of graphmill.interop.pyg.",
    )
    values = {"edge_weight": rows.weight, "edge_time": rows.time}
    values = {name: column for name, column in values.items() if column is not None}
    if edge_ids:
        values["edge_id"] = rows.edge_id.astype(np.int64)
    if not graph.node_types:
        found = {"edge_index": np.stack([rows.rows(), rows.indices], dtype=np.int64)}
        if rows.edge_type is not None:
            found["edge_type"] = rows.edge_type.astype(np.int64)
        return {None: found | {name: column.copy() for name, column in values.items()}}
    relations, ranges = Relations(graph), graph.node_types
    numbers = relations.of_rows(rows)
    ends = np.cumsum(np.bincount(numbers, minlength=len(relations.names)))
    sources, by_relation = rows.rows(), {}
    for name, arcs in zip(relations.names, np.split(stable_order(numbers), ends), strict=False):
        pairs = np.stack([sources[arcs], rows.indices[arcs]], dtype=np.int64)
        pairs -= np.array([[ranges[name[0]].start], [ranges[name[-1]].start]])
        by_relation[name] = {"edge_index": pairs} | {n: each[arcs] for n, each in values.items()}
    return by_relation
