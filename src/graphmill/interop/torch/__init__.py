"""Embedding tables in a torch training loop."""

from graphmill.base.errors import require

require("torch", "torch")

from graphmill.interop.torch.modules import Embedding, EmbeddingBag  # noqa: E402
from graphmill.interop.torch.optimizer import TableOptimizer  # noqa: E402

__all__ = ["Embedding", "EmbeddingBag", "TableOptimizer"]
