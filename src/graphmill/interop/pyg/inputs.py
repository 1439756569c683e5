"""Checks what the loaders for graphs of one type are given: a `Data`, edges, nodes and counts."""

import numbers
from typing import Any

import numpy as np
import torch
from torch_geometric.data import Data

from graphmill.base.arrays import Array, as_array, as_indices, check_fits
from graphmill.base.errors import InputError, quote
from graphmill.graph.columns import as_pairs
from graphmill.graph.csr import EdgeList
from graphmill.graph.pyg import plain
from graphmill.interop.pyg.attributes import check_feature_stores


def checked_count(value: Any, name: str, least: int) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < least:
        raise InputError(f"{name} is {quote(value)}, but must be a whole number, {least} or more.")
    return int(value)


def checked_data(data: Any) -> Any:
    """A `Data` with an `edge_index`, from one or from a `Graph`."""
    data = data.to_pyg() if hasattr(data, "to_pyg") else data
    if hasattr(data, "to_homogeneous"):
        raise InputError(
            "data has node or edge types, and this loader takes a graph without. Pass "
            "data.to_homogeneous(), or use NeighborLoader."
        )
    if not isinstance(data, Data):
        raise InputError(f"data is a {type(data).__name__}, but must be a Data or a Graph.")
    if data.edge_index is None:
        raise InputError(
            "data has no edge_index. Keep the edges there: leave out the ToSparseTensor transform."
        )
    check_feature_stores(data)
    return data


def checked_edges(edge_index: Any, num_nodes: Any, least: int = 0) -> tuple[EdgeList, int]:
    """The edges of a (2, E) tensor or a `Graph`, and the number of nodes. Unless that is given, it
    reaches the highest node with an edge, or `least`."""
    if hasattr(edge_index, "to_pyg"):
        data = checked_data(edge_index)
        edge_index, least = data.edge_index, data.num_nodes
    if hasattr(edge_index, "coo") or getattr(edge_index, "layout", torch.strided) != torch.strided:
        raise InputError("edge_index is a sparse matrix, but must have the shape (2, edges).")
    pairs = as_pairs(plain(edge_index), "edge_index")
    if num_nodes is None:
        highest = int(pairs.max(initial=0)) if pairs.size and pairs.dtype.kind in "iu" else -1
        num_nodes = max(highest + 1, least)
    nodes = checked_count(num_nodes, "num_nodes", 0)
    check_fits(8 * nodes, f"A graph of {nodes:,} nodes", "edge_index must hold node indices.")
    source, target = (as_indices(pairs[side], nodes, f"edge_index[{side}]") for side in (0, 1))
    return EdgeList(source, target), nodes


def checked_nodes(given: Any, count: int, name: str = "node_idx") -> Array:
    """A copy of the indices, or those of a mask; all nodes for None."""
    nodes = np.arange(count) if given is None else as_array(plain(given), name).reshape(-1)
    if nodes.dtype == bool:
        if len(nodes) != count:
            raise InputError(f"{name} is a mask of {len(nodes):,}, but there are {count:,} nodes.")
        return np.flatnonzero(nodes)
    return as_indices(nodes, count, name).astype(np.int64)
