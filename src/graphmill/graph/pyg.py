"""Reads PyG's `Data` or `HeteroData`, without importing PyG.

A `Data` has one node type and one edge type, both called None.
"""

import dataclasses
import sys
import warnings
from typing import Any

import numpy as np

from graphmill.base.arrays import Array, as_array, as_indices
from graphmill.base.errors import InputError, option
from graphmill.base.messages import counted, log
from graphmill.base.settings import settings_of
from graphmill.graph import columns
from graphmill.graph.csr import EdgeList
from graphmill.graph.graph import Graph
from graphmill.graph.join import JoinOptions
from graphmill.graph.node_columns import NodeColumns
from graphmill.graph.stream import asymmetry

_SETTINGS = ("directed", "keep_repeats", "skip_bad_rows")


def is_data(source: Any) -> bool:
    pyg = sys.modules.get("torch_geometric.data")
    return pyg is not None and isinstance(source, pyg.Data | pyg.HeteroData)


def _is_typed(data: Any) -> bool:
    return isinstance(data, sys.modules["torch_geometric.data"].HeteroData)


def node_stores(data: Any) -> dict[Any, Any]:
    return dict(data.node_items()) if _is_typed(data) else {None: data.stores[0]}


def edge_stores(data: Any) -> dict[Any, Any]:
    return dict(data.edge_items()) if _is_typed(data) else {None: data.stores[0]}


def end_types(edge_type: Any) -> tuple[Any, Any]:
    return (None, None) if edge_type is None else (edge_type[0], edge_type[-1])


def label(kind: Any, name: str) -> str:
    return f"data.{name}" if kind is None else f"data[{kind!r}].{name}"


def plain(value: Any) -> Any:
    """PyG's `EdgeIndex` and `Index` wrap a tensor, and cannot become arrays themselves."""
    return value.as_tensor() if hasattr(value, "as_tensor") else value


def join_times(times: dict[Any, Array], sizes: dict[Any, int]) -> Array:
    """Edge types without times get the earliest that there is, so every seed sees them."""
    always = columns.earliest_time(np.result_type(np.int64, *times.values()))
    parts = [times[kind] if kind in times else np.full(n, always) for kind, n in sizes.items()]
    return np.concatenate([np.full(0, always), *parts])


def graph_of(data: Any, reading: JoinOptions, edge_ids: bool | None, threads: int | None) -> Graph:
    """Nodes keep their indices as ids. An edge's id is its column, counted on from type to type."""
    name, typed = type(data).__name__, _is_typed(data)
    for key, declared in settings_of(JoinOptions).items():
        if key not in _SETTINGS and (value := getattr(reading, key)) is not declared.default:
            given = option(key, None if key == "nodes" else value)
            raise InputError(f"{given} cannot apply to a {name}. Leave it out.")
    nodes, stores = node_stores(data), edge_stores(data)
    if not stores or not all("edge_index" in store for store in stores.values()):
        raise InputError(f"The {name} lacks an edge_index. Keep all its edges in that form.")
    pairs = {k: columns.as_pairs(plain(stores[k]["edge_index"]), "edge_index") for k in stores}
    counts = _node_counts(nodes, pairs)
    id_map = columns.counted_ids(counts if typed else counts[None])
    first = dict(zip(counts, np.cumsum([0, *counts.values()]), strict=False))

    def joined(side: int) -> Array:
        parts = []
        for kind, pair in pairs.items():
            end, where = end_types(kind)[side], label(kind, f"edge_index[{side}]")
            parts.append(first[end] + as_indices(pair[side], counts[end], where))
        return np.concatenate(parts)

    source, target = joined(0), joined(1)
    sizes = {kind: pair.shape[1] for kind, pair in pairs.items()}
    edges = EdgeList(source, target, _weights(stores, sizes), _times(stores, sizes))
    types: tuple[Any, ...] = ()
    if typed:
        numbers = np.arange(len(sizes), dtype=np.int32).repeat([*sizes.values()])
        edges, types = dataclasses.replace(edges, edge_type=numbers), tuple(stores)
    elif "edge_type" in data:
        numbers, types = columns.as_edge_types(data.edge_type, len(source))
        edges = dataclasses.replace(edges, edge_type=numbers.copy())
    directed = reading.directed
    if directed is None:
        # PyG lists an undirected edge both ways, which would make two unless repeats merge.
        merges = not (reading.keep_repeats or types or edges.time is not None)
        is_symmetric = merges and asymmetry(source, target, edges.weight) == 0
        directed = not (is_symmetric and _attributes_mirror(data, source, target))
    tables = {kind: _node_columns(store, counts[kind]) for kind, store in nodes.items()}
    tables = {kind: table for kind, table in tables.items() if table.columns}
    options = (directed, reading.keep_repeats, edge_ids, threads)
    graph = Graph.from_edge_list(edges, id_map, types, *options, node_columns=tables)
    log.info(
        f"Read the {name}: {counted(graph.num_nodes, 'node')}, "
        f"{counted(graph.num_edges, 'directed edge' if directed else 'undirected edge')}."
    )
    return graph


def _node_counts(nodes: dict[Any, Any], pairs: dict[Any, Array]) -> dict[Any, int]:
    """As PyG counts them, and where it cannot, up to the highest node with an edge."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Unable to accurately infer")
        stated = {kind: store.num_nodes for kind, store in nodes.items()}
    counts = {kind: int(count or 0) for kind, count in stated.items()}
    for kind, pair in pairs.items():
        for end, indices in zip(end_types(kind), pair, strict=True):
            if stated.get(end) is None:
                counts[end] = max(counts.get(end, 0), int(indices.max()) + 1 if pair.size else 0)
    return counts


def _node_columns(store: Any, count: int) -> NodeColumns:
    """The attributes that are a number or a vector for each node, and lie in main memory."""
    torch, found = sys.modules["torch"], {}
    for name, value in store.items():
        if type(value) is torch.Tensor:
            is_plain = value.is_cpu and value.layout == torch.strided and not value.requires_grad
            is_plain = is_plain and not (value.is_complex() or value.is_quantized)
        else:
            is_plain = isinstance(value, np.ndarray) and value.dtype.kind in "biuf"
        if is_plain and value.ndim in (1, 2) and len(value) == count:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "Unable to accurately infer")
                if store.is_node_attr(name):
                    is_bfloat = value.dtype is torch.bfloat16
                    found[name] = value.float() if is_bfloat else value
    return NodeColumns.of_attributes(count, found)


def _per_edge(stores: dict[Any, Any], name: str) -> dict[Any, Any]:
    """The attribute edge_`name`, or else `name` if it is per edge, of each type that has one."""
    found = {}
    for kind, store in stores.items():
        if f"edge_{name}" in store:
            found[kind] = store[f"edge_{name}"]
        elif name in store and store.is_edge_attr(name):
            found[kind] = store[name]
    return found


def _weights(stores: dict[Any, Any], sizes: dict[Any, int]) -> Array | None:
    if not (given := _per_edge(stores, "weight")):
        return None
    parts = [
        columns.as_weights(given[k] if k in given else np.ones(n), n) for k, n in sizes.items()
    ]
    return np.concatenate(parts)


def _times(stores: dict[Any, Any], sizes: dict[Any, int]) -> Array | None:
    given = {k: columns.as_times(each, sizes[k]) for k, each in _per_edge(stores, "time").items()}
    return join_times(given, sizes) if given else None


def _attributes_mirror(data: Any, source: Array, target: Array) -> bool:
    """Whether every edge has its reverse's attributes, so that one edge id can serve for both."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Unable to accurately infer")
        keys = {*data.edge_attrs(), "edge_attr"} - {"edge_index", "edge_weight"}
    if not (keys := {key for key in keys if key in data}):
        return True
    forward, backward = np.lexsort([target, source]), np.lexsort([source, target])
    for key in keys:
        value = data[key]
        if isinstance(value, list | tuple):
            value = np.fromiter(value, object)
        try:
            axis, values = data.__cat_dim__(key, value), as_array(value, key)
            if not np.array_equal(values.take(forward, axis), values.take(backward, axis)):
                return False
        except (ValueError, TypeError, IndexError, RuntimeError):  # these cannot be compared
            return False
    return True
