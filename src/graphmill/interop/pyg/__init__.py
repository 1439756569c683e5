"""PyG's neighbour loaders, with its arguments and batches, on graphmill's sampler.

Change `from torch_geometric.loader import NeighborLoader` to import from here. Neither pyg-lib nor
torch-sparse is needed.
"""

from graphmill.base.errors import require

require("torch_geometric", "pyg")

from graphmill.interop.pyg.cluster import ClusterData, ClusterLoader  # noqa: E402
from graphmill.interop.pyg.graph_saint import (  # noqa: E402
    GraphSAINTEdgeSampler,
    GraphSAINTNodeSampler,
    GraphSAINTRandomWalkSampler,
    GraphSAINTSampler,
)
from graphmill.interop.pyg.inference import infer  # noqa: E402
from graphmill.interop.pyg.loaders import LinkNeighborLoader, NeighborLoader  # noqa: E402
from graphmill.interop.pyg.neighbor_sampler import NeighborSampler  # noqa: E402
from graphmill.interop.pyg.node2vec import Node2Vec  # noqa: E402
from graphmill.interop.pyg.shadow import ShaDowKHopSampler  # noqa: E402

__all__ = [
    "ClusterData",
    "ClusterLoader",
    "GraphSAINTEdgeSampler",
    "GraphSAINTNodeSampler",
    "GraphSAINTRandomWalkSampler",
    "GraphSAINTSampler",
    "LinkNeighborLoader",
    "NeighborLoader",
    "NeighborSampler",
    "Node2Vec",
    "ShaDowKHopSampler",
    "infer",
]
