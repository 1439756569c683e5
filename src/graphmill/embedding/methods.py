"""The embedding methods. Each is frozen settings, and `fit` returns an `Embedding`."""

from dataclasses import dataclass
from typing import Any, Literal

from graphmill.base.errors import InputError, option
from graphmill.base.settings import MAX_DIM, setting
from graphmill.embedding.corpus import Corpus
from graphmill.embedding.embedding import Embedding
from graphmill.embedding.graph_sources import EdgeSource, WalkSource
from graphmill.embedding.job import EmbeddingJob
from graphmill.embedding.matrices import Part, older_model
from graphmill.embedding.settings import EdgeTrainer, TextTrainer, WalkTrainer
from graphmill.graph.graph import Graph
from graphmill.graph.walks import BiasedWalks, Walker, check_graph
from graphmill.io.store import Folder

_SAMPLES_PER_NODE = 2_000


@dataclass(frozen=True, kw_only=True)
class DeepWalk(WalkTrainer):
    """Skip-gram over random walks (Perozzi, Al-Rfou and Skiena, 2014)."""

    def fit(
        self,
        graph: Graph,
        checkpoint: Folder | None = None,
        resume: bool = False,
        init: Embedding | Folder | None = None,
    ) -> Embedding:
        """A vector for each node, in the order of `graph.ids`.

        `checkpoint` names a folder to save progress to, and `resume` goes on from there. Nodes that
        the model `init` knows start from its vectors.
        """
        check_graph(graph)
        older = older_model(init, self.dim)
        source = WalkSource(graph, self._walker(graph), self)
        return EmbeddingJob(self, source, [Part(self.dim, context_length=1)]).fit(
            checkpoint, resume, older
        )

    def _walker(self, graph: Graph) -> Walker:
        return Walker(graph, self)


@dataclass(frozen=True, kw_only=True)
class Node2Vec(DeepWalk, BiasedWalks):
    """DeepWalk with walks that remember their last node (Grover and Leskovec, 2016)."""

    def _walker(self, graph: Graph) -> Walker:
        return Walker(graph, self, self.p, self.q)


@dataclass(frozen=True, kw_only=True)
class LINE(EdgeTrainer):
    """Negative sampling over single edges, drawn by weight (Tang et al., 2015)."""

    order: Literal[1, 2, "both"] = setting(
        2,
        "1 draws linked nodes together, 2 nodes with the same neighbours; both gives each half of "
        "the vector.",
    )
    samples: int | None = setting(
        None,
        f"Edges to draw in an epoch, for each order; by default {_SAMPLES_PER_NODE:,} a node.",
        at_least=1,
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.order == "both" and self.dim < 2:
            raise InputError(f"{option('order', 'both')} needs {option('dim')} to be at least 2.")

    def fit(
        self,
        graph: Graph,
        checkpoint: Folder | None = None,
        resume: bool = False,
        init: Embedding | Folder | None = None,
    ) -> Embedding:
        """A vector for each node, in the order of `graph.ids`. The arguments are DeepWalk's."""
        check_graph(graph)
        older = older_model(init, self.dim)
        samples = self.samples or _SAMPLES_PER_NODE * graph.num_nodes
        source = EdgeSource(graph, Walker(graph, self), self, samples)
        first = {1: self.dim, 2: 0, "both": self.dim // 2}[self.order]
        parts = [Part(first, has_context=False), Part(self.dim - first, context_length=0.3)]
        return EmbeddingJob(self, source, [part for part in parts if part.dim]).fit(
            checkpoint, resume, older
        )


@dataclass(frozen=True, kw_only=True)
class Word2Vec(TextTrainer):
    """Skip-gram or CBOW over text (Mikolov et al., 2013)."""

    dim: int = setting(100, "Length of each vector.", at_least=1, at_most=MAX_DIM)
    epochs: int = setting(5, "Passes over the data.", at_least=1)

    def fit(
        self,
        text: Any,
        checkpoint: Folder | None = None,
        resume: bool = False,
        init: Embedding | Folder | None = None,
    ) -> Embedding:
        """A vector for each word of `text`, and of `init`.

        `text` is a file, folder, glob or list of `Path`s with a sentence on each line, or any
        iterable of sentences, each a list of words or one string. It is read once. The other
        arguments are DeepWalk's.
        """
        older = older_model(init, self.dim)
        with Corpus(text, self, older, checkpoint) as source:
            parts = [Part(self.dim, context_length=0.3)]
            job = EmbeddingJob(self, source, parts, averaged=self.cbow)
            return job.fit(checkpoint, resume, older)
