"""Examples from a graph: windows over walks for DeepWalk and node2vec, single edges for LINE."""

from typing import NamedTuple

import numpy as np

from graphmill.base.arrays import Array, fingerprint
from graphmill.base.errors import InputError
from graphmill.base.messages import log
from graphmill.base.rng import rng_key
from graphmill.embedding.backend import EmbeddingBackend
from graphmill.embedding.examples import EmbeddingData, Examples, ExampleSource, chunk_size
from graphmill.embedding.negatives import AliasTable, ExampleBuilder
from graphmill.embedding.settings import EmbeddingSettings, WalkEmbeddingSettings
from graphmill.graph.csr import CSR, row_spans
from graphmill.graph.graph import Graph
from graphmill.graph.pair_keys import sample_edges
from graphmill.graph.walks import Walker
from graphmill.kernels import cpu

_PILOT_TOKENS = 1 << 22


class WalkedGraph(NamedTuple):
    graph: Graph
    walker: Walker
    # When folding in: each node's degree in the older data. See fold_in.py.
    older_degrees: Array | None = None

    def with_older(self, frequencies: Array) -> Array:
        """The nodes' frequencies in this graph and the older data together."""
        if self.older_degrees is None:
            return frequencies
        return frequencies * (2 * self.graph.num_edges / frequencies.sum()) + self.older_degrees


class GraphExamples(EmbeddingData):
    unit = "edges"

    def __init__(self, walked: WalkedGraph, most_sampled: int | None = None) -> None:
        graph, walker, older_degrees = walked
        self.id_map, self.fingerprint = graph.id_map, graph.fingerprint()
        self._walker, self.graph, self.edges = (
            walker,
            walker.rows,
            sample_edges(walker.rows, most_sampled),
        )
        self.size, self.occurs = graph.num_edges, _linked_nodes(graph, walker)
        if older_degrees is None and (skipped := int((~self.occurs).sum())):
            why = "not on the metapath" if walker.layers else "isolated"
            log.info(f"{skipped:,} of {graph.num_nodes:,} nodes are {why}, so training skips them.")
        if layers := walker.layers:  # the graph's own fingerprint leaves out the types
            self.fingerprint += fingerprint(layers.rows.indptr, layers.rows.indices)


class WalkSource(GraphExamples, ExampleSource):
    def __init__(
        self,
        walked: WalkedGraph,
        settings: WalkEmbeddingSettings,
        backend: EmbeddingBackend,
    ) -> None:
        super().__init__(walked)
        walker = walked.walker
        self._settings = settings
        self._walks, length = settings.walks_per_node * walker.walks_per_pass, settings.walk_length
        self._window = min(settings.window, length)
        visits = visits_of(walked, settings, backend)
        self._builder = ExampleBuilder(visits, settings.negative_power, settings.negative, backend)
        tokens = chunk_size(self._walks * length, settings.dim, settings.negative, self._window)
        self._walks_per_chunk = max(1, tokens // length)
        self.chunks = -(-self._walks // self._walks_per_chunk)

    def examples(self, key: np.uint64, chunk: int, count: int = 1) -> Examples:
        first = chunk * self._walks_per_chunk
        numbers = (first, min(first + count * self._walks_per_chunk, self._walks))
        walks = self._walker.numbered(key, numbers, self._settings.walk_length, padding=1)
        return self._builder.for_windows(rng_key(int(key), chunk), walks.reshape(-1), self._window)


class EdgeSource(GraphExamples, ExampleSource):
    """Draws an arc by weight in two steps: a node by its total weight, then one step of a walk."""

    largest_boost = 4.0

    def __init__(
        self,
        walked: WalkedGraph,
        settings: EmbeddingSettings,
        backend: EmbeddingBackend,
        samples: int,
    ) -> None:
        super().__init__(walked)
        walker = walked.walker
        self._samples = samples
        leaving, arriving = strengths(walker.rows, not walker.symmetric)
        self._sources = AliasTable(leaving, 1, backend)
        degrees = walked.with_older(leaving + arriving)
        self._builder = ExampleBuilder(degrees, settings.negative_power, settings.negative, backend)
        self._per_chunk = chunk_size(samples, settings.dim, settings.negative, 1)
        self.chunks = -(-samples // self._per_chunk)

    def examples(self, key: np.uint64, chunk: int, count: int = 1) -> Examples:
        first = chunk * self._per_chunk
        starts = self._walker.empty((min(count * self._per_chunk, self._samples - first), 1))
        self._sources.fill(rng_key(int(key), chunk, "sources"), starts, range(1))
        pairs = self._walker.walk(rng_key(int(key), "edges"), first, starts[:, 0], 1, 2)
        return self._builder.for_pairs(rng_key(int(key), chunk), pairs)


def visits_of(
    walked: WalkedGraph, settings: WalkEmbeddingSettings, backend: EmbeddingBackend
) -> Array:
    """How often walks visit each node. Degree would tell only in a connected, undirected graph,
    so a pilot takes one walk from every node, or more from those of a small graph."""
    key, length, nodes = (
        rng_key(settings.seed, "pilot"),
        settings.walk_length,
        walked.walker.walks_per_pass,
    )
    walks = nodes * min(settings.walks_per_node, max(1, _PILOT_TOKENS // (nodes * length)))
    return walked.with_older(backend.count_visits(walked.walker, key, walks, length))


def strengths(rows: CSR, directed: bool) -> tuple[Array, Array]:
    """The total weight that leaves each node, and that arrives at it."""
    leaving = np.zeros(len(rows.indptr) - 1)
    arriving = np.zeros_like(leaving) if directed else None
    for span in row_spans(rows.indptr):
        cpu.walks.add_strengths(rows.indptr, rows.indices, rows.weight, *span, leaving, arriving)
        rows.release()
    return leaving, leaving if arriving is None else arriving


def _linked_nodes(graph: Graph, walker: Walker) -> Array:
    """Which nodes have an edge that walks can take. Refuses a graph without any."""
    nodes, layers = graph.num_nodes, walker.layers
    rows = layers.rows if layers else walker.rows
    leaves, arrives = (each > 0 for each in strengths(rows, bool(layers) or not walker.symmetric))
    if not leaves.any():
        edges = "no edge of positive weight" if graph.num_edges else "no edges"
        raise InputError(f"The graph has {edges}, so there is nothing to learn from.")
    linked = np.zeros(nodes, bool)
    linked[layers.nodes[:-1][leaves | arrives] if layers else leaves | arrives] = True
    return linked
