"""Fast learning on large sparse data: sampling, embeddings, factorisation and embedding tables.

Job                 Data            Start with
Sample minibatches  read_graph      NeighborSampler, LinkSampler
Learn vectors       read_graph      DeepWalk, Node2Vec, LINE; for text, Word2Vec
Recommend           read_ratings    MatrixFactorization
Sparse parameters   any 64-bit key  EmbeddingTable; for a log of clicks, ClickTrainer

Graphs, models and tables have `save(folder)`, and `load` opens any of them.

>>> graph = gm.read_graph({"source": ["ann", "bob", "cy"], "target": ["bob", "cy", "ann"]})
>>> gm.DeepWalk(dim=16).fit(graph).save("vectors")
>>> gm.load("vectors")["ann"].shape
(16,)
"""

import lazy_loader

from graphmill.base.version import VERSION

__version__ = VERSION
# The exports are listed once, in __init__.pyi, and each is imported at its first use.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
