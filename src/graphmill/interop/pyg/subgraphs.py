"""Induced subgraphs, and their `Data`: what GraphSAINT, ShaDow and Cluster-GCN have in common."""

import copy
import functools
from typing import Any, NamedTuple

import numpy as np
import torch

from graphmill.base.arrays import Array
from graphmill.base.buffer_pool import BufferPool
from graphmill.base.errors import InputError
from graphmill.base.threads import ScratchPool
from graphmill.graph.csr import CSR
from graphmill.graph.node_attributes import NodeChoice
from graphmill.interop.pyg.attributes import Attributes, is_per
from graphmill.interop.pyg.graph_topology import GraphTopology
from graphmill.interop.pyg.inputs import check_data, checked_edges, graph_of, is_graph
from graphmill.kernels import cpu
from graphmill.sampling.batch import MAX_BATCH_SIZE

_FEW = 1 << 13
# A batch takes up to three, and each of 8 threads may hold one.
_BUFFERS = 3 * 10


class Subgraph(NamedTuple):
    nodes: Array
    # (2, E) positions in `nodes`: each arc's row, and its neighbour.
    edge_index: Array
    # Each edge's position in the CSR.
    arcs: Array


class _InducerScratch:
    def __init__(self, nodes: int) -> None:
        self.marks = np.zeros(nodes // 32 + 1, np.uint64)
        self.ranks = np.empty(1 << 12, np.int32)


class Inducer:
    """Finds the arcs among checked nodes. Threads may share one."""

    def __init__(self, rows: CSR, rows_ascend: bool) -> None:
        self.rows, self._rows_ascend, self._buffers = rows, rows_ascend, BufferPool(_BUFFERS)
        self._scratch = ScratchPool(functools.partial(_InducerScratch, len(rows.indptr) - 1))

    def __reduce__(self) -> tuple[Any, ...]:
        return Inducer, (self.rows, self._rows_ascend)

    def among(
        self, nodes: Array, ends: Array | None = None, order: Array | None = None
    ) -> Subgraph:
        """The subgraph of distinct nodes, which ascend, or which `order` sorts. With `ends`, each
        nodes[ends[s]:ends[s + 1]] is such a set, and no edge joins two."""
        check_size(len(nodes))
        ends = np.array([0, len(nodes)]) if ends is None else ends
        members = nodes if order is None else nodes[order]
        rows, row_ends = self.rows, np.empty(len(nodes), np.int64)
        induce = functools.partial(
            cpu.subgraphs.induce, rows.indptr, rows.indices, self._rows_ascend, nodes, members, ends
        )
        with self._scratch.borrow() as scratch:
            while True:
                arcs = self._buffers.integers(len(scratch.ranks))
                if (count := induce(scratch.marks, arcs, scratch.ranks, row_ends)) >= 0:
                    break
                scratch.ranks = np.empty(2 * len(arcs), np.int32)
            edge_index = self._buffers.integers(2, count)
            if order is None:
                edge_index[1] = scratch.ranks[:count]
            else:
                cpu.gather.take(order, scratch.ranks[:count], edge_index[1])
        cpu.subgraphs.number_rows(row_ends, edge_index[0])
        return Subgraph(nodes, edge_index, arcs[:count])

    def edge_ids(self, subgraph: Subgraph) -> Array:
        """The columns of the `edge_index` that the rows were built from."""
        if self.rows.edge_id is None:
            return subgraph.arcs
        ids = self._buffers.integers(len(subgraph.arcs))
        cpu.gather.take(self.rows.edge_id, subgraph.arcs, ids)
        return ids


def check_size(nodes: int) -> None:
    if nodes > MAX_BATCH_SIZE:
        raise InputError(
            f"A batch would draw {nodes:,} nodes; the limit is {MAX_BATCH_SIZE:,}. "
            "Lower batch_size."
        )


class SubgraphAttributes(Attributes):
    def __reduce__(self) -> tuple[Any, ...]:
        return SubgraphAttributes, ()

    def _select(
        self, data: Any, threads: int, kind: Any, store: Any, key: str, value: Any, index: Any
    ) -> Any:
        """For a few labels or masks, setting up the kernel would cost more than it saves."""
        if type(value) is torch.Tensor and value.dim() == 1 and len(index) < _FEW and value.is_cpu:
            return value.index_select(0, index)
        return super()._select(data, threads, kind, store, key, value, index)

    def cut(self, data: Any, nodes: Array, edges: Any, threads: int) -> Any:
        """A copy of `data` with its attributes cut down to `nodes`, and to the edges whose ids
        `edges()` gives. That is called only if some attribute needs it."""
        out, store = copy.copy(data), data.stores[0]
        select = functools.partial(self._select, data, threads, None, store)
        node_ids, edge_ids = torch.from_numpy(nodes), None
        for key, value in store.items():
            if key == "num_nodes":
                out.num_nodes = len(nodes)
            elif key == "edge_index":
                continue
            elif is_per(store, key, "node"):
                out[key] = select(key, value, node_ids)
            elif is_per(store, key, "edge"):
                edge_ids = torch.from_numpy(edges()) if edge_ids is None else edge_ids
                out[key] = select(key, value, edge_ids)
        return out


class SubgraphSource:
    """A `Data`, or a `Graph` where it lies, from which subgraphs are cut.

    For a `Graph`, `data` has only the nodes' attributes, and an edge's id is its arc: that is its
    column in `to_pyg`.
    """

    def __init__(self, given: Any, choice: NodeChoice) -> None:
        self._edge_values: dict[str, Array | None] = {}
        if is_graph(given):
            self.data, self.graph = GraphTopology(given, None, None, choice).data, given
            own = given.outgoing(given.has_edge_ids)
            self._edge_values = {"weight": own.weight, "time": own.time, "type": own.edge_type}
            self._edge_values["id"] = own.edge_id
            self.rows = CSR(own.indptr, own.indices)
        else:
            check_data(given, choice)
            edges, nodes = checked_edges(given.edge_index, given.num_nodes)
            self.data, self.graph = given, graph_of(edges, nodes, edge_ids=True)
            self.rows = own = self.graph.outgoing(edge_ids=True)
        self.inducer = Inducer(self.rows, own.time is None and own.edge_type is None)
        self._attributes = SubgraphAttributes()

    def cut(self, subgraph: Subgraph, threads: int) -> Any:
        edges = functools.partial(self.inducer.edge_ids, subgraph)
        batch = self._attributes.cut(self.data, subgraph.nodes, edges, threads)
        device = getattr(self.data.edge_index, "device", "cpu")
        batch.edge_index = torch.from_numpy(subgraph.edge_index).to(device)
        for name, values in self._edge_values.items():
            if values is not None:
                taken = torch.from_numpy(values[subgraph.arcs])
                batch[f"edge_{name}"] = taken.long() if name in ("type", "id") else taken
        return batch
