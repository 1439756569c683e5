"""`CSRTopo`: a graph whose rows are the neighbours that Quiver draws."""

import functools
from typing import Any, Self

import numpy as np
import torch

from graphmill.base import shared_memory
from graphmill.base.arrays import Array, as_integers, check_fits
from graphmill.base.errors import InputError
from graphmill.graph.columns import as_pairs
from graphmill.graph.graph import Graph
from graphmill.graph.pyg import plain


class CSRTopo(shared_memory.Shareable):
    """A graph for Quiver's samplers. Make it from `edge_index`, whose first row gives the rows and
    whose repeats merge, or from `indptr` and `indices`, as in `Graph.from_csr`. A `Graph` may stand
    for `edge_index`, and then its outgoing rows are taken as `indptr` and `indices`.

    `num_nodes` counts nodes beyond the highest that has an edge. With `eid`, an id for each edge
    given, samplers fill `Adj.e_id`.
    """

    def __init__(
        self,
        edge_index: Any = None,
        indptr: Any = None,
        indices: Any = None,
        eid: Any = None,
        *,
        num_nodes: int | None = None,
    ) -> None:
        if (indptr is None) != (indices is None) or (edge_index is None) == (indptr is None):
            raise InputError("A CSRTopo needs either edge_index, or both indptr and indices.")
        if isinstance(edge_index, Graph):
            rows = edge_index.outgoing()
            edge_index, indptr, indices = None, rows.indptr, rows.indices
        self._eid = None if eid is None else as_integers(eid, "eid").astype(np.int64)
        if edge_index is None:
            indptr = _with_trailing_sinks(
                as_integers(indptr, "indptr").copy(), as_integers(indices, "indices"), num_nodes
            )
            graph, given = Graph.from_csr(indptr, indices, directed=True), len(indices)
        else:
            pairs = as_pairs(plain(edge_index), "edge_index")
            graph = Graph.from_edges(
                *pairs, directed=True, num_nodes=num_nodes, edge_ids=eid is not None
            )
            given = pairs.shape[1]
        if self._eid is not None and len(self._eid) != given:
            raise InputError(f"eid has {len(self._eid):,} entries, but there are {given:,} edges.")
        self._graph = graph.for_sampling_forwards(edge_ids=eid is not None)
        self._given_as_rows = edge_index is None
        self._feature_order: torch.Tensor | None = None

    @property
    def feature_order(self) -> torch.Tensor | None:
        """Each node's row in the features, for you to set if you have sorted them yourself."""
        return self._feature_order

    @feature_order.setter
    def feature_order(self, order: Any) -> None:
        rows = None if order is None else as_integers(order, "feature_order")
        if rows is not None and len(rows) < self.node_count:
            raise InputError(
                f"feature_order has {len(rows):,} entries, but there are {self.node_count:,} "
                "nodes. Give the row of each."
            )
        self._feature_order = None if rows is None else torch.tensor(rows, dtype=torch.int64)

    # These three are copies, so that writing to one cannot mislead a kernel.

    @functools.cached_property
    def indptr(self) -> torch.Tensor:
        """Where each node's neighbours begin in `indices`, and then their total."""
        return torch.from_numpy(self._graph.outgoing().indptr.copy())

    @functools.cached_property
    def indices(self) -> torch.Tensor:
        """Every node's neighbours, end to end."""
        rows = self._graph.outgoing()
        indices = rows.indices.astype(np.int64)
        if self._given_as_rows and rows.edge_id is not None:  # we may have sorted the rows
            indices[rows.edge_id] = rows.indices
        return torch.from_numpy(indices)

    @functools.cached_property
    def degree(self) -> torch.Tensor:
        """The number of each node's neighbours."""
        return torch.from_numpy(self._graph.outgoing().degrees())

    @property
    def node_count(self) -> int:
        """The number of nodes."""
        return self._graph.num_nodes

    @property
    def edge_count(self) -> int:
        """The number of edges, once repeats have merged."""
        return self._graph.num_edges

    def share_memory_(self) -> Self:
        """Moves the graph to shared memory now, not when it first goes to a spawned process."""
        shared_memory.move(self._graph.outgoing())
        return self

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name.startswith("_")}

    def __repr__(self) -> str:
        return f"<CSRTopo: {self.node_count:,} nodes, {self.edge_count:,} edges>"


def _with_trailing_sinks(indptr: Array, indices: Array, num_nodes: int | None) -> Array:
    """Adds the empty rows that are missing where rows were counted from the sources alone."""
    nodes = int(indices.max(initial=-1)) + 1 if num_nodes is None else num_nodes
    if num_nodes is not None and num_nodes < len(indptr) - 1:
        raise InputError(f"num_nodes is {num_nodes:,}, but indptr has {len(indptr) - 1:,} rows.")
    if not len(indptr) or nodes < len(indptr):
        return indptr
    check_fits(8 * nodes, f"A graph of {nodes:,} nodes", "indices must hold node indices.")
    return np.pad(indptr, (0, nodes + 1 - len(indptr)), "edge")
