"""PyG's neighbour loaders, with its arguments and batches, on graphmill's sampler.

Change `from torch_geometric.loader import NeighborLoader` to import from here. Neither pyg-lib nor
torch-sparse is needed.
"""

from graphmill.base.errors import require

require("torch_geometric", "pyg")

from graphmill.interop.pyg.inference import infer  # noqa: E402
from graphmill.interop.pyg.loaders import LinkNeighborLoader, NeighborLoader  # noqa: E402

__all__ = ["LinkNeighborLoader", "NeighborLoader", "infer"]
