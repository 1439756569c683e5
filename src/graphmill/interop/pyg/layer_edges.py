"""A layer's edges as rows by target, built once for all the layers that share them."""

import dataclasses
from typing import Any

import numpy as np

from graphmill.base.arrays import Array, as_indices, index_type
from graphmill.base.errors import InputError
from graphmill.base.threads import spans
from graphmill.graph.build import build_rows, transpose
from graphmill.graph.columns import as_pairs
from graphmill.graph.csr import CSR, EdgeList
from graphmill.graph.graph import Graph
from graphmill.graph.pyg import plain


class LayerEdges:
    def __init__(self, source: Any, threads: int | None) -> None:
        """`source` is an `edge_index`, or a `Graph`, whose edges are in the order of `to_pyg`."""
        is_graph = isinstance(source, Graph)
        self._source: Any = source if is_graph else as_pairs(plain(source), "edge_index")
        self.count = len(source.outgoing().indices) if is_graph else self._source.shape[1]
        self._threads, self._rows = threads, dict[tuple[int, int, bool], CSR]()

    def incoming(self, sources: int, targets: int, with_positions: bool) -> CSR:
        """Rows whose indices are all below `sources`. With positions, `edge_id` has each arc's
        column in the `edge_index`."""
        key = (sources, targets, with_positions)
        if key not in self._rows:
            build = self._of_graph if isinstance(self._source, Graph) else self._of_pairs
            self._rows[key] = build(*key)
        return self._rows[key]

    def _of_graph(self, sources: int, targets: int, with_positions: bool) -> CSR:
        graph = self._source
        if not sources == targets == graph.num_nodes:
            raise InputError(
                f"The features have {sources:,} rows, but the graph has {graph.num_nodes:,} nodes. "
                "Give a row for each node, in the order of graph.ids."
            )
        if not with_positions:
            return graph.incoming()
        positions = np.arange(self.count, dtype=index_type(self.count))
        bare = dataclasses.replace(graph.outgoing(), weight=None, time=None, edge_type=None)
        return transpose(dataclasses.replace(bare, edge_id=positions), self._threads)

    def _of_pairs(self, sources: int, targets: int, with_positions: bool) -> CSR:
        edges = EdgeList(
            as_indices(self._source[1], targets, "edge_index[1]", "rows of features"),
            as_indices(self._source[0], sources, "edge_index[0]", "rows of features"),
        )
        if _is_sorted(edges.source):  # then the rows are there already, and need no memory
            indptr = np.searchsorted(edges.source, np.arange(targets + 1, dtype=edges.source.dtype))
            positions = np.arange(self.count) if with_positions else None
            return CSR(indptr, edges.target, edge_id=positions)
        options = {"edge_ids": with_positions, "threads": self._threads, "band": (sources, None)}
        return build_rows(edges, targets, **options).rows  # type: ignore[arg-type]


def _is_sorted(values: Array) -> bool:
    return all(
        (values[a:b] <= values[a + 1 : b + 1]).all() for a, b in spans(len(values) - 1, 1 << 20)
    )
