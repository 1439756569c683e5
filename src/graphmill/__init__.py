"""Fast learning on large sparse data: sampling, embeddings, factorisation and embedding tables."""

import importlib
from typing import Any

from graphmill.base.version import VERSION as __version__

_EXPORTS = {
    "base.errors": "DivergedError GraphmillWarning GroupError InputError",
    "cluster.group": "Group",
    "embedding.embedding": "Embedding",
    "embedding.methods": "DeepWalk LINE Node2Vec Word2Vec",
    "embedding.formats": "read_vectors",
    "evaluation.evaluate": "evaluate",
    "evaluation.holdout": "split_edges",
    "evaluation.report": "write_report",
    "factorization.model": "Recommender",
    "factorization.ratings": "Ratings read_ratings",
    "factorization.trainer": "MatrixFactorization",
    "graph.convert": "convert_graph",
    "graph.partitioned": "PartitionedGraph",
    "graph.spread": "partition_edges partition_graph",
    "graph.generate": "generate_graph",
    "graph.graph": "Graph",
    "graph.read": "read_graph",
    "graph.walks": "random_walks",
    "loading": "load",
    "sampling.batch": "Batch",
    "sampling.batch_files": "read_batches save_batches",
    "sampling.partitioned_features": "PartitionedFeatures",
    "sampling.features": "FeatureStore",
    "sampling.links": "LinkBatch LinkSampler",
    "sampling.sampler": "NeighborSampler",
    "table.click": "ClickModel ClickTrainer",
    "table.optimizers": "Adagrad Adam ClickRule FTRL SGD",
    "table.table": "EmbeddingTable",
}
_MODULE_OF = {name: module for module, names in _EXPORTS.items() for name in names.split()}
__all__ = ["__version__", *sorted(_MODULE_OF)]


def __getattr__(name: str) -> Any:
    if name not in _MODULE_OF:
        raise AttributeError(f"module 'graphmill' has no attribute {name!r}")
    globals()[name] = getattr(importlib.import_module(f"graphmill.{_MODULE_OF[name]}"), name)
    return globals()[name]


def __dir__() -> list[str]:
    return __all__
