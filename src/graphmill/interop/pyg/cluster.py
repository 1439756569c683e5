"""Cluster-GCN's loading (Chiang et al., 2019): METIS cuts the graph, and a batch joins parts."""

import sys
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch_geometric.loader import cluster as theirs

from graphmill.base.arrays import Array, aranges, as_array, as_indices, index_type, stable_order
from graphmill.base.errors import InputError, printable, require
from graphmill.base.paths import as_path
from graphmill.base.threads import thread_count
from graphmill.graph.build import build_rows
from graphmill.graph.csr import CSR, EdgeList, structure_fault, survey
from graphmill.graph.node_attributes import NodeChoice
from graphmill.ids.remap import sorted_distinct
from graphmill.interop.arguments import check_choice
from graphmill.interop.pyg.attributes import can_be_read_ahead
from graphmill.interop.pyg.inputs import check_data, checked_count, checked_edges, is_graph
from graphmill.interop.pyg.saved import load_tensors, save_tensors
from graphmill.interop.pyg.subgraphs import Inducer, Subgraph, SubgraphAttributes
from graphmill.interop.pyg.threaded import Key, ThreadedLoader
from graphmill.io import output


class ClusterData(theirs.ClusterData):
    """A graph cut into `num_parts` parts by METIS, which the `metis` extra installs.

    As in PyG, `partition` numbers the nodes part by part, `data` holds a copy of the attributes in
    that order, and `self[i]` is one part. A file in `save_dir` serves both this class and PyG's.
    `data` may also be a `Graph`, with the keywords of `Graph.to_pyg`.
    """

    def __init__(
        self,
        data: Any,
        num_parts: int,
        recursive: bool = False,
        save_dir: Any = None,
        filename: str | None = None,
        log: bool = True,
        keep_inter_cluster_edges: bool = False,
        sparse_format: str = "csr",
        *,
        x: Any = None,
        y: Any = None,
        split: Any = None,
        attributes: Any = None,
        standardize: bool = False,
        amounts: bool = False,
        like: Any = None,
    ) -> None:
        check_choice("sparse_format", sparse_format, "csr", "csc")
        self.num_parts, self.recursive = checked_count(num_parts, "num_parts", 1), recursive
        self.keep_inter_cluster_edges, self.sparse_format = keep_inter_cluster_edges, sparse_format
        choice = NodeChoice(x, y, split, attributes, standardize, amounts, like)
        if is_graph(data):  # METIS needs all edges in memory, and `self.data` is a copy
            data = data.to_pyg(**vars(choice))
        else:
            check_data(data, choice)
        nodes = int(data.num_nodes)
        if num_parts > nodes:
            raise InputError(f"num_parts is {num_parts:,}, but there are only {nodes:,} nodes.")
        path = None
        if save_dir is not None:
            folder = f"part_{num_parts}{'_recursive' if recursive else ''}"
            path = as_path(save_dir) / folder / (filename or "metis.pt")
        if path is not None and path.exists():
            self.partition = self._saved_partition(data.edge_index, nodes, path)
        else:
            if path is not None:
                output.check_file(path)
            if log:
                print(f"Cutting the graph into {num_parts:,} parts with METIS.", file=sys.stderr)
            self.partition = self._partition(data.edge_index, self._metis(data.edge_index, nodes))
            if path is not None:
                save_tensors(self.partition, path)
        node_perm, edge_perm = self.partition.node_perm.numpy(), self.partition.edge_perm.numpy()
        self.data = SubgraphAttributes().cut(data, node_perm, lambda: edge_perm, thread_count(None))
        self.data.edge_attrs()  # PyG remembers which they are, and could not tell without the edges
        self.data.edge_index = None
        if data.x is None:  # nothing else may tell a batch's size
            self.data.num_nodes = nodes

    def _metis(self, edge_index: Any, num_nodes: int) -> torch.Tensor:
        """Each node's part. METIS may crash on a loop, a repeat or an edge without its mirror."""
        pymetis = require("pymetis", "metis")
        edges, _ = checked_edges(edge_index, num_nodes)
        edges = edges.take(edges.source != edges.target)
        rows = build_rows(edges, num_nodes, mirror=True, merge=True, threads=None).rows
        dtype = pymetis.zero_copy_dtype()
        if len(rows.indices) > np.iinfo(dtype).max:
            raise InputError("The graph has too many edges for this build of METIS, of 32 bits.")
        graph = pymetis.CSRAdjacency(rows.indptr.astype(dtype), rows.indices.astype(dtype))
        cut = pymetis.part_graph(self.num_parts, graph, recursive=bool(self.recursive))
        return torch.from_numpy(np.array(cut.vertex_part, np.int64))

    def _partition(self, edge_index: Any, cluster: Any) -> Any:
        parts = as_indices(cluster, self.num_parts, "cluster", "parts")
        partptr = np.append(0, np.cumsum(np.bincount(parts, minlength=self.num_parts)))
        return _renumbered(edge_index, stable_order(parts), partptr, self.sparse_format)

    def _saved_partition(self, edge_index: Any, nodes: int, path: Path) -> Any:
        """Only the nodes' order is trusted; the rest is made again, and must come out alike."""
        saved = load_tensors(path, theirs.Partition)
        try:
            order = as_indices(saved.node_perm, nodes, "node_perm").astype(np.int64)
            partptr = as_indices(saved.partptr, nodes + 1, "partptr").astype(np.int64)
            form = getattr(saved, "sparse_format", "csr")
            fits = (
                len(sorted_distinct(order)) == len(order) == nodes
                and len(partptr) == self.num_parts + 1
                and (partptr[0], partptr[-1]) == (0, nodes)
                and bool((np.diff(partptr) >= 0).all())
            )
            saved_rows = as_array(saved.indptr, "indptr"), as_array(saved.index, "index")
        except (AttributeError, InputError):
            fits = False
        if fits:
            again = _renumbered(edge_index, order, partptr, form)
            fits = all(map(np.array_equal, saved_rows, (again.indptr, again.index)))
        if not fits:
            raise InputError(
                f"{printable(path)} is not a partition of this graph. Delete it, or give another "
                "filename."
            )
        if form == self.sparse_format:
            return again
        return _renumbered(edge_index, order, partptr, self.sparse_format)


def _renumbered(edge_index: Any, order: Array, partptr: Array, sparse_format: str) -> Any:
    """PyG's `Partition`, for the nodes in this order."""
    edges, nodes = checked_edges(edge_index, len(order))
    numbers = np.empty(nodes, index_type(nodes))
    numbers[order] = np.arange(nodes)
    edges = EdgeList(numbers[edges.source], numbers[edges.target])
    edges = edges if sparse_format == "csr" else edges.reversed()
    rows = build_rows(edges, nodes, edge_ids=True, threads=None).rows
    arrays = (rows.indptr, rows.indices, partptr, order, rows.edge_id)
    tensors = (torch.from_numpy(np.array(array, np.int64)) for array in arrays)
    return theirs.Partition(*tensors, sparse_format)


class ClusterLoader(ThreadedLoader):
    """Batches of `batch_size` parts with all the edges among them, as PyG's loader gives.

    >>> import torch
    >>> from torch_geometric.data import Data
    >>> from graphmill.interop.pyg import ClusterData, ClusterLoader
    >>> data = Data(x=torch.rand(100, 16), edge_index=torch.randint(100, (2, 800)))
    >>> loader = ClusterLoader(ClusterData(data, 10, log=False), batch_size=2, shuffle=True)
    >>> len(loader), sum(batch.num_nodes for batch in loader)
    (5, 100)
    """

    def __init__(self, cluster_data: Any, **kwargs: Any) -> None:
        if not isinstance(cluster_data, theirs.ClusterData):
            raise InputError(
                f"cluster_data is a {type(cluster_data).__name__}. Pass "
                "ClusterData(data, num_parts)."
            )
        self.cluster_data, partition = cluster_data, cluster_data.partition
        super().__init__(range(len(cluster_data)), kwargs)
        # Checked copies, as users can reach the partition's own tensors.
        indptr = as_array(partition.indptr, "indptr").astype(np.int64)
        nodes = len(indptr) - 1
        indices = as_indices(partition.index, nodes, "index").astype(index_type(nodes))
        self._partptr = as_indices(partition.partptr, nodes + 1, "partptr").astype(np.int64)
        falls = (np.diff(self._partptr) < 0).any()
        if fault := "partptr falls" if falls else structure_fault(indptr, indices, None):
            raise InputError(f"cluster_data.partition is damaged: {fault}. Make it again.")
        rows = CSR(indptr, indices)
        self._inducer, self._attributes = Inducer(rows, survey(rows, None)[1]), SubgraphAttributes()
        self._by_target = partition.sparse_format == "csc"

    def _draw(self, inputs: Array, key: Key) -> Subgraph:
        parts = as_indices(inputs, len(self._partptr) - 1, "The batch", "parts")
        if len(sorted_distinct(parts)) < len(parts):  # a sampler with replacement
            parts = parts[np.sort(np.unique(parts, return_index=True)[1])]
        starts, sizes = self._partptr[parts], self._partptr[parts + 1] - self._partptr[parts]
        nodes, by_number = aranges(starts, sizes), np.argsort(parts)
        if (np.diff(parts) > 0).all():
            return self._inducer.among(nodes)
        positions = np.cumsum(sizes) - sizes
        return self._inducer.among(nodes, order=aranges(positions[by_number], sizes[by_number]))

    def _can_fill_ahead(self) -> bool:
        return can_be_read_ahead(self.cluster_data.data)

    def _fill(self, drawn: Subgraph, threads: int) -> Any:
        data = self.cluster_data.data
        batch = self._attributes.cut(data, drawn.nodes, lambda: drawn.arcs, threads)
        pairs = drawn.edge_index[::-1].copy() if self._by_target else drawn.edge_index
        batch.edge_index = torch.from_numpy(pairs)
        return batch
