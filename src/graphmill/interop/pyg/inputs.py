"""Checks what the loaders for graphs of one type are given: a graph, edges, nodes and counts."""

import dataclasses
import numbers
from typing import Any

import numpy as np
import torch
from torch_geometric.data import Data, HeteroData

from graphmill.base.arrays import Array, as_array, as_indices, check_fits
from graphmill.base.errors import InputError, quote
from graphmill.graph.columns import as_pairs
from graphmill.graph.csr import EdgeList
from graphmill.graph.graph import Graph
from graphmill.graph.node_attributes import NodeChoice
from graphmill.graph.partitioned import PartitionedGraph
from graphmill.graph.pyg import plain
from graphmill.interop.pyg.attributes import check_feature_stores


def checked_count(value: Any, name: str, least: int) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < least:
        raise InputError(f"{name} is {quote(value)}, but must be a whole number, {least} or more.")
    return int(value)


def take_choice(options: dict[str, Any]) -> NodeChoice:
    """Removes the arguments of `Graph.to_pyg` from a loader's keywords."""
    names = [field.name for field in dataclasses.fields(NodeChoice)]
    return NodeChoice(**{name: options.pop(name) for name in names if name in options})


def is_graph(given: Any) -> bool:
    """Whether this is a `Graph`. Refuses the kinds of graph that these loaders cannot take."""
    if isinstance(given, PartitionedGraph):
        raise InputError("This loader needs a whole graph. Use NeighborLoader, or pass a Graph.")
    if isinstance(given, HeteroData) or (isinstance(given, Graph) and given.node_types):
        data = "data" if isinstance(given, HeteroData) else "graph.to_pyg()"
        raise InputError(
            "The graph has node types, and this loader takes one without. Pass "
            f"{data}.to_homogeneous(), or use NeighborLoader."
        )
    return isinstance(given, Graph)


def check_no_choice(choice: NodeChoice) -> None:
    for name, value in vars(choice).items():
        if value is not getattr(NodeChoice, name):
            raise InputError(
                f"{name} chooses among a Graph's columns. For PyG's data, leave it out."
            )


def check_data(data: Any, choice: NodeChoice) -> None:
    if not isinstance(data, Data):
        raise InputError(f"data is a {type(data).__name__}, but must be a Data or a Graph.")
    check_no_choice(choice)
    if data.edge_index is None:
        raise InputError(
            "data has no edge_index. Keep the edges there: leave out the ToSparseTensor transform."
        )
    check_feature_stores(data)


def checked_edges(edge_index: Any, num_nodes: Any, least: int = 0) -> tuple[EdgeList, int]:
    """The edges of a (2, E) tensor, and the number of nodes. Unless that is given, it reaches the
    highest node with an edge, or `least`."""
    if isinstance(edge_index, Data):
        raise InputError("edge_index is a Data. Pass data.edge_index, with num_nodes.")
    if hasattr(edge_index, "coo") or getattr(edge_index, "layout", torch.strided) != torch.strided:
        raise InputError(
            "edge_index is a sparse matrix, but must have the shape (2, edges). Pass "
            "data.edge_index, and leave out the ToSparseTensor transform."
        )
    pairs = as_pairs(plain(edge_index), "edge_index")
    if num_nodes is None:
        highest = int(pairs.max(initial=0)) if pairs.size and pairs.dtype.kind in "iu" else -1
        num_nodes = max(highest + 1, least)
    nodes = checked_count(num_nodes, "num_nodes", 0)
    check_fits(8 * nodes, f"A graph of {nodes:,} nodes", "edge_index must hold node indices.")
    source, target = (as_indices(pairs[side], nodes, f"edge_index[{side}]") for side in (0, 1))
    return EdgeList(source, target), nodes


def graph_of(edges: EdgeList, nodes: int, edge_ids: bool) -> Graph:
    """With every column of the `edge_index` as an edge of its own, whose id is that column."""
    return Graph.from_edges(
        edges.source,
        edges.target,
        directed=True,
        num_nodes=nodes,
        keep_repeats=True,
        edge_ids=edge_ids,
    )


def check_node_count(graph: Graph, num_nodes: Any) -> None:
    if num_nodes is not None and num_nodes != graph.num_nodes:
        raise InputError(
            f"num_nodes is {quote(num_nodes)}, but the graph has {graph.num_nodes:,}. Leave it out."
        )


def checked_nodes(given: Any, count: int, name: str = "node_idx") -> Array:
    """A copy of the indices, or those of a mask; all nodes for None."""
    if isinstance(given, str):
        raise InputError(
            f"{name} is the name {quote(given)}, but this loader knows only the edges. Pass the "
            "mask itself, as in data.train_mask or graph.to_pyg().train_mask."
        )
    nodes = np.arange(count) if given is None else as_array(plain(given), name).reshape(-1)
    if nodes.dtype == bool:
        if len(nodes) != count:
            raise InputError(f"{name} is a mask of {len(nodes):,}, but there are {count:,} nodes.")
        return np.flatnonzero(nodes)
    return as_indices(nodes, count, name).astype(np.int64)


def named_mask(store: Any, name: str, argument: str) -> Any:
    masks = [key for key, value in store.items() if getattr(value, "dtype", None) == torch.bool]
    if name not in masks:
        raise InputError(
            f"{argument} names {quote(name)}, but the nodes' masks are: "
            f"{', '.join(map(quote, masks)) or 'none'}. Name one, or give indices."
        )
    return store[name]
