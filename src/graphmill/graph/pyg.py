"""Makes a `Graph` of PyG's `Data` or `HeteroData`, without importing PyG."""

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
from graphmill.graph.stream import GraphReadOptions, asymmetry

_SETTINGS = ("directed", "keep_repeats", "skip_bad_rows")
_ATTRIBUTES = {"weight": ("edge_weight", "weight"), "time": ("edge_time", "time")}


def is_data(source: Any) -> bool:
    pyg = sys.modules.get("torch_geometric.data")
    return pyg is not None and isinstance(source, pyg.Data | pyg.HeteroData)


def graph_of(
    data: Any, reading: GraphReadOptions, edge_ids: bool | None, threads: int | None
) -> Graph:
    """Nodes keep their indices as ids. An edge's id is its column, counted on from type to type."""
    name, typed = type(data).__name__, hasattr(data, "edge_items")
    for key, declared in settings_of(GraphReadOptions).items():
        if key not in _SETTINGS and (value := getattr(reading, key)) is not declared.default:
            raise InputError(f"{option(key, value)} cannot apply to a {name}. Leave it out.")
    # A Data has one node type, None.
    nodes = dict(data.node_items()) if typed else {None: data._store}
    stores = dict(data.edge_items()) if typed else {(None, None, None): data._store}
    if not stores or not all("edge_index" in store for store in stores.values()):
        raise InputError(f"The {name} lacks an edge_index. Keep all its edges in that form.")
    pairs = {kind: _edge_index(store) for kind, store in stores.items()}
    counts = _node_counts(nodes, pairs)
    id_map = columns.counted_ids(counts if typed else counts[None])
    first = dict(zip(counts, np.cumsum([0, *counts.values()]), strict=False))
    source, target = (
        np.concatenate(
            [
                first[kind[end]] + as_indices(pair[end], counts[kind[end]], _label(kind, end))
                for kind, pair in pairs.items()
            ]
        )
        for end in (0, -1)
    )
    sizes = [pair.shape[1] for pair in pairs.values()]
    edges = EdgeList(source, target, **_weights_and_times(stores, sizes))
    types: tuple[Any, ...] = ()
    if typed:
        numbers, types = np.repeat(np.arange(len(sizes), dtype=np.int32), sizes), tuple(stores)
        edges = dataclasses.replace(edges, edge_type=numbers)
    elif "edge_type" in data:
        numbers, types = columns.as_edge_types(data.edge_type, len(source))
        edges = dataclasses.replace(edges, edge_type=numbers.copy())
    directed = reading.directed
    if directed is None:
        # PyG lists an undirected edge both ways, which would make two unless repeats merge.
        merges = not (reading.keep_repeats or types or edges.time is not None)
        is_symmetric = merges and asymmetry(source, target, edges.weight) == 0
        directed = not (is_symmetric and _attributes_mirror(data, source, target))
    graph = Graph.from_edge_list(
        edges, id_map, types, directed, reading.keep_repeats, edge_ids, threads
    )
    log.info(
        f"Read the {name}: {counted(graph.num_nodes, 'node')}, "
        f"{counted(graph.num_edges, 'directed edge' if directed else 'undirected edge')}."
    )
    return graph


def _label(kind: tuple[Any, ...], end: int) -> str:
    return f"data{'' if kind[0] is None else [kind]}.edge_index[{-end}]"


def _edge_index(store: Any) -> Array:
    given = store["edge_index"]
    pair = as_array(given.as_tensor() if hasattr(given, "as_tensor") else given, "edge_index")
    if pair.ndim != 2 or len(pair) != 2:
        raise InputError(f"edge_index has shape {pair.shape}, but must have shape (2, edges).")
    return pair


def _node_counts(nodes: dict[Any, Any], pairs: dict[Any, Array]) -> dict[Any, int]:
    """As PyG counts them, and where it cannot, up to the highest node with an edge."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Unable to accurately infer")
        stated = {kind: store.num_nodes for kind, store in nodes.items()}
    counts = {kind: int(count or 0) for kind, count in stated.items()}
    for kind, pair in pairs.items():
        for end in (0, -1):
            if stated.get(kind[end]) is None:
                highest = int(pair[end].max()) if pair.size else -1
                counts[kind[end]] = max(counts.get(kind[end], 0), highest + 1)
    return counts


def _weights_and_times(stores: dict[Any, Any], sizes: list[int]) -> dict[str, Array]:
    """An edge type without weights has 1, and one without times the earliest that there is."""
    found = {}
    for role, names in _ATTRIBUTES.items():
        check = columns.as_weights if role == "weight" else columns.as_times
        parts = [
            next((check(store[key], size) for key in names if _is_per_edge(store, key)), None)
            for store, size in zip(stores.values(), sizes, strict=True)
        ]
        if given := [part for part in parts if part is not None]:
            kind = np.result_type(*given)
            lowest = np.iinfo(kind).min if kind.kind == "i" else np.finfo(kind).min
            filler = 1 if role == "weight" else lowest
            found[role] = np.concatenate(
                [
                    np.full(size, filler, kind) if part is None else part
                    for part, size in zip(parts, sizes, strict=True)
                ]
            )
    return found


def _attributes_mirror(data: Any, source: Array, target: Array) -> bool:
    """Whether every edge has its reverse's attributes, so that one edge id can serve for both."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Unable to accurately infer")
        keys = {*data.edge_attrs(), "edge_attr"} - {"edge_index", "edge_weight"}
    if not (keys := {key for key in keys if key in data}):
        return True
    orders = np.lexsort([target, source]), np.lexsort([source, target])
    for key in keys:
        value = data[key]
        if isinstance(value, list | tuple):
            value = np.fromiter(value, object)
        try:
            axis, values = data.__cat_dim__(key, value), as_array(value, key)
            if not np.array_equal(*(values.take(order, axis) for order in orders)):
                return False
        except (ValueError, TypeError, IndexError, RuntimeError):  # these cannot be compared
            return False
    return True


def _is_per_edge(store: Any, key: str) -> bool:
    return key in store and (key.startswith("edge_") or store.is_edge_attr(key))
