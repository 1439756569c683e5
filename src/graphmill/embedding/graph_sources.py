"""Examples from a graph: windows over walks for DeepWalk and node2vec, single edges for LINE."""

import numpy as np

from graphmill.base.arrays import Array
from graphmill.base.errors import InputError, option
from graphmill.base.messages import log, warn
from graphmill.base.rng import rng_key
from graphmill.embedding.backend import EmbeddingBackend
from graphmill.embedding.examples import Examples, ExampleSource, chunk_size
from graphmill.embedding.negatives import AliasTable, ExampleBuilder
from graphmill.embedding.settings import EmbeddingSettings, WalkEmbeddingSettings
from graphmill.graph.csr import row_spans
from graphmill.graph.graph import Graph
from graphmill.graph.pair_keys import sample_edges
from graphmill.graph.walks import Walker
from graphmill.kernels import cpu

# The share of nodes with a way in but none out, from which the user is told.
_MANY_SINKS = 0.1
_PILOT_TOKENS = 1 << 22


class _GraphSource(ExampleSource):
    unit = "edges"

    def __init__(self, graph: Graph, walker: Walker) -> None:
        self.id_map, self.fingerprint = graph.id_map, graph.fingerprint()
        self._walker, self.graph, self.edges = walker, walker.rows, sample_edges(walker.rows)
        self.size, self.occurs = graph.num_edges, _linked_nodes(graph, walker)


class WalkSource(_GraphSource):
    def __init__(
        self,
        graph: Graph,
        walker: Walker,
        settings: WalkEmbeddingSettings,
        backend: EmbeddingBackend,
    ) -> None:
        super().__init__(graph, walker)
        self._settings = settings
        self._walks, length = settings.walks_per_node * graph.num_nodes, settings.walk_length
        self._window = min(settings.window, length)
        visits = self._visits(graph.num_nodes, backend)
        self._builder = ExampleBuilder(visits, settings.negative_power, settings.negative, backend)
        tokens = chunk_size(self._walks * length, settings.dim, settings.negative, self._window)
        self._walks_per_chunk = max(1, tokens // length)
        self.chunks = -(-self._walks // self._walks_per_chunk)

    def _visits(self, nodes: int, backend: EmbeddingBackend) -> Array:
        """How often walks visit each node. Degree would tell only in a connected, undirected graph,
        so a pilot takes one walk from every node, or more from those of a small graph."""
        key, length = rng_key(self._settings.seed, "pilot"), self._settings.walk_length
        walks = min(self._walks, nodes * max(1, _PILOT_TOKENS // (nodes * length)))
        return backend.count_visits(self._walker, key, walks, length)

    def examples(self, key: np.uint64, chunk: int, count: int = 1) -> Examples:
        first = chunk * self._walks_per_chunk
        numbers = (first, min(first + count * self._walks_per_chunk, self._walks))
        walks = self._walker.numbered(key, numbers, self._settings.walk_length, padding=1)
        return self._builder.for_windows(rng_key(int(key), chunk), walks.reshape(-1), self._window)


class EdgeSource(_GraphSource):
    """Draws an arc by weight in two steps: a node by its total weight, then one step of a walk."""

    def __init__(
        self,
        graph: Graph,
        walker: Walker,
        settings: EmbeddingSettings,
        backend: EmbeddingBackend,
        samples: int,
    ) -> None:
        super().__init__(graph, walker)
        self._samples = samples
        leaving, arriving = _strengths(walker, graph.directed)
        self._sources = AliasTable(leaving, 1, backend)
        self._builder = ExampleBuilder(
            leaving + arriving, settings.negative_power, settings.negative, backend
        )
        self._per_chunk = chunk_size(samples, settings.dim, settings.negative, 1)
        self.chunks = -(-samples // self._per_chunk)

    def examples(self, key: np.uint64, chunk: int, count: int = 1) -> Examples:
        first = chunk * self._per_chunk
        starts = self._walker.empty((min(count * self._per_chunk, self._samples - first), 1))
        self._sources.fill(rng_key(int(key), chunk, "sources"), starts, range(1))
        pairs = self._walker.walk(rng_key(int(key), "edges"), first, starts[:, 0], 1, 2)
        return self._builder.for_pairs(rng_key(int(key), chunk), pairs)


def _strengths(walker: Walker, directed: bool) -> tuple[Array, Array]:
    """The total weight that leaves each node, and that arrives at it."""
    rows = walker.rows
    leaving = np.zeros(len(rows.indptr) - 1)
    arriving = np.zeros_like(leaving) if directed else None
    for span in row_spans(rows.indptr):
        cpu.walks.add_strengths(rows.indptr, rows.indices, rows.weight, *span, leaving, arriving)
    return leaving, leaving if arriving is None else arriving


def _linked_nodes(graph: Graph, walker: Walker) -> Array:
    """Which nodes have an edge. Refuses a graph without any, and warns of many sinks."""
    nodes, stuck = graph.num_nodes, ~walker.can_leave()
    if stuck.all():
        edges = "no edge of positive weight" if graph.num_edges else "no edges"
        raise InputError(f"The graph has {edges}, so there is nothing to learn from.")
    linked = ~stuck
    if graph.directed and stuck.any():
        linked |= _strengths(walker, True)[1] > 0
        sinks = int((stuck & linked).sum())
        if sinks >= _MANY_SINKS * nodes:
            warn(
                f"{sinks:,} of {nodes:,} nodes ({sinks / nodes:.0%}) are sinks: no edge leaves "
                "them, so walks end there and their vectors learn little. Unless direction "
                f"matters, read the graph with {option('directed', False)}."
            )
    if isolated := int((~linked).sum()):
        log.info(f"{isolated:,} of {nodes:,} nodes are isolated, so training skips them.")
    return linked
