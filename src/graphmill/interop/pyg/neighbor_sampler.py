"""PyG's old `NeighborSampler`, which gives `(batch_size, n_id, adjs)`."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch_geometric.loader.neighbor_sampler import EdgeIndex

from graphmill.base.arrays import Array, as_array
from graphmill.base.errors import InputError, quote
from graphmill.graph.csr import CSR
from graphmill.graph.graph import Graph
from graphmill.graph.pyg import plain
from graphmill.graph.storage import GraphData
from graphmill.interop.arguments import next_seed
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
    `edge_index` may also be a `Graph`; `e_id` then holds its edge ids, if it has any.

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
        self.edge_index, self.node_idx, self.num_nodes = edge_index, node_idx, num_nodes
        self.sizes, self.return_e_id, self.transform = sizes, return_e_id, transform
        with_ids = bool(return_e_id)
        if is_graph(edge_index):
            check_node_count(edge_index, num_nodes)
            with_ids = with_ids and edge_index.has_edge_ids
            graph, rows = edge_index, edge_index.incoming(with_ids)
        else:
            edges, nodes = checked_edges(edge_index, num_nodes, _nodes_implied_by(node_idx))
            # Reversed, so that the rows built are the incoming ones, which are all that is needed.
            graph = graph_of(edges.reversed(), nodes, with_ids)
            rows = graph.outgoing(with_ids)
        super().__init__(checked_nodes(node_idx, graph.num_nodes), kwargs)
        # Without types, since a size counts the edges of all types together.
        rows = CSR(rows.indptr, rows.indices, edge_id=rows.edge_id)
        graph = Graph(GraphData(graph.id_map, False, graph.num_edges, rows, None, ()))
        self._neighbors = neighbor.NeighborSampler(graph, fanout, expand="all", edge_ids=with_ids)

    def sample(self, batch: Any) -> Any:
        """The batch around these nodes. A subclass may override it, and then iterating calls it."""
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
        return batch.num_seeds, torch.from_numpy(batch.nodes), adjs if len(adjs) > 1 else adjs[0]

    def _transformed(self, batch: tuple[Any, ...]) -> Any:
        return batch if self.transform is None else self.transform(*batch)

    def __repr__(self) -> str:
        return f"{type(self).__name__}(sizes={self.sizes})"


def _nodes_implied_by(node_idx: Any) -> int:
    nodes = as_array([] if node_idx is None else plain(node_idx), "node_idx")
    if nodes.dtype == bool:
        return nodes.size
    return int(nodes.max()) + 1 if nodes.size and nodes.dtype.kind in "iu" else 0
