"""Reads a `Data` or `HeteroData` into one CSR, in which each type has a range of indices."""

from typing import Any

import numpy as np
import torch
from torch_geometric.data import Data, HeteroData

from graphmill.base.arrays import Array, as_indices, index_type
from graphmill.base.errors import InputError, quote
from graphmill.graph.columns import as_pairs, as_times, as_weights
from graphmill.graph.graph import Graph
from graphmill.graph.partitioned import PartitionedGraph
from graphmill.graph.pyg import edge_stores, end_types, join_times, label, node_stores, plain
from graphmill.sampling.batch import Batch


class Topology:
    """A `Data` has one node type and one edge type, both called None."""

    graph: Graph | PartitionedGraph
    # `edge_types_in` as a table, by edge type and the ends' node types; None if the first decides.
    relation_table: Array | None = None

    def __init__(self, data: Any, time_attr: str | None, weight_attr: str | None) -> None:
        if not isinstance(data, Data | HeteroData):
            raise InputError(
                f"data is a {type(data).__name__}, but must be a Data, a HeteroData, a Graph "
                "or a (FeatureStore, GraphStore) pair. For features on disk, set data.x to a "
                "graphmill.FeatureStore."
            )
        self.data, self.typed = data, isinstance(data, HeteroData)
        nodes, edges = node_stores(data), edge_stores(data)
        self.counts = {kind: _node_count(kind, store) for kind, store in nodes.items()}
        self.first_node = np.cumsum([0, *self.counts.values()])
        self.edge_types = list(edges)
        # The number that `graph` has for each of those, and what its samples must bring.
        self.type_numbers = list(range(len(edges)))
        self.edge_fields = {"edge_ids": True, "edge_weights": False, "edge_times": False}
        ends = {kind: self._checked_edges(kind, store) for kind, store in edges.items()}
        sizes = {kind: len(source) for kind, (source, _) in ends.items()}
        self.first_edge = np.cumsum([0, *sizes.values()])
        self.node_time, edge_time = self._times(data, time_attr, sizes)
        for kind, (source, _) in ends.items():
            if end_types(kind)[0] in self.node_time:
                edge_time[kind] = self.node_time[end_types(kind)[0]][source]
        source, target = (self._joined_ends(ends, side) for side in (0, 1))
        numbers = np.arange(len(edges), dtype=np.int32)
        # Reversed, so that the rows built are the incoming ones, which are all that is needed.
        self.graph = Graph.from_edges(
            target,
            source,
            directed=True,
            num_nodes=int(self.first_node[-1]),
            weight=None if weight_attr is None else _weights(edges, weight_attr, sizes),
            time=None if time_attr is None else join_times(edge_time, sizes),
            edge_type=np.repeat(numbers, [*sizes.values()]) if self.typed and edges else None,
            keep_repeats=True,
            edge_ids=True,
        ).for_sampling_forwards(edge_ids=True)

    def checked_nodes(self, kind: str | None, nodes: Any, name: str) -> Array:
        if kind not in self.counts:
            known = ", ".join(map(quote, self.counts))
            raise InputError(f"{name} names the node type {quote(kind)}, but data has: {known}.")
        things = "nodes" if kind is None else f"{quote(kind)} nodes"
        return as_indices(plain(nodes), self.counts[kind], name, things)

    def checked_pairs(self, kind: Any, pairs: Any, name: str) -> tuple[Array, Array]:
        if getattr(pairs, "layout", torch.strided) != torch.strided:
            raise InputError(f"{name} is a sparse matrix, but must have the shape (2, edges).")
        array = as_pairs(plain(pairs), name)
        source, target = (
            self.checked_nodes(end, array[side], f"{name}[{side}]")
            for side, end in enumerate(end_types(kind))
        )
        return source, target

    def offset(self, kind: str | None) -> int:
        """The graph's index of a node type's first node."""
        return int(self.first_node[list(self.counts).index(kind)])

    def edges_of(self, kind: Any) -> Any:
        """The `edge_index` of an edge type, or None."""
        return edge_stores(self.data).get(kind, {}).get("edge_index")

    def edge_types_in(self, batch: Batch, node_types: Array) -> Array:
        """Each sampled edge's position in `edge_types`."""
        return np.empty(0, np.int64) if batch.edge_types is None else batch.edge_types

    def sampled_edges(self, batch: Batch) -> tuple[Any, dict[str, Any]]:
        """What PyG's `SamplerOutput` is to call the edges, and any values for `add_edges`."""
        return batch.edge_ids, {}

    def add_edges(self, batch: Any, sampled: Any) -> None:
        """Completes a batch with what `data` does not hold."""

    def _checked_edges(self, kind: Any, store: Any) -> tuple[Array, Array]:
        for name in ("adj", "adj_t"):
            if name in store:
                raise InputError(
                    f"{label(kind, name)} is not supported. Keep the edges in edge_index: leave "
                    "out the ToSparseTensor transform."
                )
        pairs = store.get("edge_index", np.empty((2, 0), np.int64))
        return self.checked_pairs(kind, pairs, label(kind, "edge_index"))

    def _joined_ends(self, ends: dict[Any, tuple[Array, Array]], side: int) -> Array:
        if not self.typed:
            return ends[None][side]
        out = np.empty(self.first_edge[-1], index_type(self.first_node[-1]))
        for start, (kind, pair) in zip(self.first_edge, ends.items(), strict=False):
            part = out[start : start + len(pair[side])]
            part[:] = pair[side]
            part += self.offset(end_types(kind)[side])
        return out

    def _times(
        self, data: Any, name: str | None, sizes: dict[Any, int]
    ) -> tuple[dict[Any, Array], dict[Any, Array]]:
        """The times by node type and by edge type. At most one of the two has any."""
        if name is None:
            return {}, {}
        on_nodes = {
            kind: checked_times(store[name], self.counts[kind], label(kind, name), "nodes")
            for kind, store in node_stores(data).items()
            if name in store and (self.typed or store.is_node_attr(name))
        }
        on_edges = {
            kind: checked_times(store[name], sizes[kind], label(kind, name), "edges")
            for kind, store in edge_stores(data).items()
            if name in store and (self.typed or not on_nodes)
        }
        if bool(on_nodes) == bool(on_edges):
            found = "both nodes and edges have" if on_nodes else "neither nodes nor edges have"
            raise InputError(
                f"time_attr is {quote(name)}, which {found}. Name an attribute of one or the other."
            )
        return on_nodes, on_edges


def checked_times(values: Any, count: int, name: str, things: str) -> Array:
    try:
        return as_times(values, count, things).copy()
    except InputError as error:
        raise InputError(f"In {name}: {error}") from None


def _node_count(kind: str | None, store: Any) -> int:
    if store.num_nodes is None:
        raise InputError(f"The number of nodes is not known. Set {label(kind, 'num_nodes')}.")
    return int(store.num_nodes)


def _weights(stores: dict[Any, Any], name: str, sizes: dict[Any, int]) -> Array:
    """Edge types without weights are drawn uniformly."""
    if not any(name in store for store in stores.values()):
        raise InputError(f"weight_attr is {quote(name)}, but no edges have such an attribute.")
    parts = [
        as_weights(store[name], sizes[kind]) if name in store else np.ones(sizes[kind], np.float32)
        for kind, store in stores.items()
    ]
    for kind, part in zip(stores, parts, strict=True):
        if len(part) and part.min() < 0:
            raise InputError(
                f"{label(kind, name)}[{part.argmin()}] is {part.min():g}, which cannot be a "
                "probability. Mend the weights, or leave out weight_attr."
            )
    return np.concatenate(parts)
