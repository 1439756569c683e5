"""PyG's old `NeighborSampler`, which gives `(batch_size, n_id, adjs)`."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import numpy as np
import torch
from torch_geometric.loader.neighbor_sampler import Adj, EdgeIndex

from graphmill.base.arrays import Array, as_array, stable_order
from graphmill.base.errors import InputError, quote
from graphmill.graph.csr import CSR
from graphmill.graph.graph import Graph
from graphmill.graph.pyg import plain
from graphmill.graph.storage import GraphData
from graphmill.interop.arguments import check_nodes_are_counted, next_seed
from graphmill.interop.pyg.inputs import (
    check_node_count,
    checked_count,
    checked_edges,
    checked_nodes,
    graph_of,
    is_graph,
)
from graphmill.interop.pyg.threaded import Key, ThreadedLoader, overrides
from graphmill.sampling import neighbor


class NeighborSampler(ThreadedLoader):
    """Batches of `(batch_size, n_id, adjs)`, as PyG's sampler of this name gives.

    At each hop, every node so far draws `sizes[hop]` of its incoming edges; -1 takes them all.
    `adjs` has an `(edge_index, e_id, size)` per layer, outermost first, or is that of the only one.
    `edge_index` may also be a `Graph`; `e_id` then holds its edge ids, if it has any. Or it may be
    torch's sparse `adj_t`, and then each layer has such a matrix in place of its `edge_index`.

    >>> import torch
    >>> from graphmill.interop.pyg import NeighborSampler
    >>> sampler = NeighborSampler(torch.tensor([[1, 2, 3], [0, 0, 1]]), sizes=[5, 5])
    >>> batch_size, n_id, adjs = sampler.sample([0])
    >>> n_id.tolist(), [adj.size for adj in adjs]
    ([0, 1, 2, 3], [(4, 3), (3, 1)])
    """

    def __init__(
        self,
        edge_index: Any,
        sizes: Sequence[int],
        node_idx: Any = None,
        num_nodes: int | None = None,
        return_e_id: bool = True,
        transform: Callable[..., Any] | None = None,
        **kwargs: Any,
    ) -> None:
        if not isinstance(sizes, list | tuple | np.ndarray) or not len(sizes):
            raise InputError(f"sizes is {quote(sizes)}. Give a count per hop, as in [15, 10].")
        fanout = [checked_count(size, "A size", -1) for size in sizes]
        self.edge_index, self.node_idx = edge_index, node_idx
        self.sizes, self.return_e_id, self.transform = sizes, return_e_id, transform
        self._values = None
        if getattr(edge_index, "layout", torch.strided) != torch.strided:
            edge_index, self._values, num_nodes = _edges_of_matrix(edge_index)
        with_ids = bool(return_e_id) or self._values is not None
        if is_graph(edge_index):
            check_node_count(edge_index, num_nodes)
            with_ids = with_ids and edge_index.has_edge_ids
            graph, rows = edge_index, edge_index.incoming(with_ids)
        else:
            edges, nodes = checked_edges(edge_index, num_nodes, _nodes_implied_by(node_idx))
            # Reversed, so that the rows built are the incoming ones, which are all that is needed.
            graph = graph_of(edges.reversed(), nodes, with_ids)
            rows = graph.outgoing(with_ids)
        self.num_nodes = graph.num_nodes
        super().__init__(checked_nodes(node_idx, graph.num_nodes), kwargs)
        # Without types, since a size counts the edges of all types together.
        rows = CSR(rows.indptr, rows.indices, edge_id=rows.edge_id)
        graph = Graph(GraphData(graph.id_map, False, graph.num_edges, rows, None, ()))
        self._neighbors = neighbor.NeighborSampler(graph, fanout, expand="all", edge_ids=with_ids)

    @functools.cached_property  # unlike a property, it lets a subclass set its own
    def adj_t(self) -> NoReturn:
        """Absent: in PyG, this is a matrix of torch-sparse."""
        raise AttributeError(
            "adj_t is a matrix of torch-sparse, which this sampler does not use. Take "
            "self.edge_index and self.num_nodes; for walks, Node2Vec(...).pos_sample."
        )

    def sample(self, batch: Any) -> Any:
        """The batch around these nodes. A subclass may override it, and then iterating calls it."""
        if not isinstance(self.edge_index, Graph):
            check_nodes_are_counted(plain(batch), self.num_nodes, "batch", "NeighborSampler")
        return self._transformed(self._layers(batch, (next_seed(self.generator), 0)))

    def _draw(self, inputs: Array, key: Key) -> Any:
        return inputs if overrides(self, NeighborSampler, "sample") else self._layers(inputs, key)

    def _finish(self, batch: Any) -> Any:
        if isinstance(batch, tuple):
            return self._transformed(batch)
        return self.sample(np.asarray(batch).tolist())

    def _layers(self, seeds: Any, key: Key) -> tuple[int, torch.Tensor, Any]:
        batch = self._neighbors.sample(plain(seeds), key)
        adjs = [
            EdgeIndex(
                torch.from_numpy(np.ascontiguousarray(block.edge_index)),
                None if block.edge_ids is None else torch.from_numpy(block.edge_ids),
                (block.num_sources, block.num_targets),
            )
            for block in batch.blocks()
        ]
        if self._values is not None:
            adjs = [_as_matrix(adj, self._values, self.return_e_id) for adj in adjs]
        return batch.num_seeds, torch.from_numpy(batch.nodes), adjs if len(adjs) > 1 else adjs[0]

    def _transformed(self, batch: tuple[Any, ...]) -> Any:
        return batch if self.transform is None else self.transform(*batch)

    def __repr__(self) -> str:
        return f"{type(self).__name__}(sizes={self.sizes})"


def _edges_of_matrix(adj_t: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, int]:
    """The `edge_index`, each edge's value, and the number of nodes. A row is a target."""
    if adj_t.dim() < 2 or adj_t.shape[0] != adj_t.shape[1]:
        raise InputError(f"adj_t has shape {tuple(adj_t.shape)}, but must be square.")
    entries = adj_t.cpu().to_sparse_coo().coalesce()
    return entries.indices().flip(0), entries.values(), len(adj_t)


def _as_matrix(layer: Any, values: torch.Tensor, with_ids: bool) -> Any:
    (source, target), (sources, targets) = layer.edge_index, layer.size
    order = torch.from_numpy(stable_order((target * sources + source).numpy()))
    indptr = torch.searchsorted(target[order], torch.arange(targets + 1))
    e_id, shape = layer.e_id[order], (targets, sources, *values.shape[1:])
    adj_t = torch.sparse_csr_tensor(
        indptr, source[order], values[e_id], shape, check_invariants=False
    )
    return Adj(adj_t, e_id if with_ids else None, layer.size)


def _nodes_implied_by(node_idx: Any) -> int:
    nodes = as_array([] if node_idx is None else plain(node_idx), "node_idx")
    if nodes.dtype == bool:
        return nodes.size
    return int(nodes.max()) + 1 if nodes.size and nodes.dtype.kind in "iu" else 0
