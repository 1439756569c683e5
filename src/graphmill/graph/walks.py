"""Random walks along outgoing edges, made on demand. The method is in kernels/cpu/walks.py."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from graphmill.base.arrays import Array, as_indices, check_fits, index_type, read_only
from graphmill.base.errors import InputError, option
from graphmill.base.settings import JobSettings, setting
from graphmill.base.streams import stream
from graphmill.base.threads import ordered_map, parallel_map, thread_count
from graphmill.graph.adjacency import Adjacency, EdgeList, check_probabilities, row_spans
from graphmill.graph.build import build_rows
from graphmill.graph.graph import Graph
from graphmill.kernels import cpu

_STEPS_PER_TASK = 1 << 19


@dataclass(frozen=True, kw_only=True)
class Weighted(JobSettings):
    weighted: bool = setting(True, "Follow edges in proportion to their weights, if they have any.")


@dataclass(frozen=True, kw_only=True)
class Walks(Weighted):
    walks_per_node: int = setting(10, "Walks from each node.", at_least=1, at_most=10**9)
    walk_length: int = setting(80, "Nodes in a walk, at most.", at_least=1, at_most=10**7)


@dataclass(frozen=True, kw_only=True)
class BiasedWalks(Walks):
    p: float = setting(1.0, "Going back to the last node has weight 1/p.", above=0)
    q: float = setting(1.0, "Going beyond the last node's neighbours has weight 1/q.", above=0)


@dataclass(frozen=True, kw_only=True)
class _Batches(BiasedWalks):
    batch_size: int | None = setting(None, "Walks in a batch.", at_least=1)
    epoch: int = setting(0, "Another epoch gives other walks.", at_least=0)


def check_graph(graph: Any) -> None:
    if not isinstance(graph, Graph):
        raise InputError(
            f"This needs a Graph, not a {type(graph).__name__}. Make one with read_graph."
        )


class Walker:
    """A graph made ready for walking. It costs 4 bytes an arc if weighted, and else nothing."""

    def __init__(self, graph: Graph, settings: Weighted, p: float = 1.0, q: float = 1.0) -> None:
        rows, threads = graph.outgoing(), settings.threads
        rows = Adjacency(rows.indptr, rows.indices, rows.weight if settings.weighted else None)
        check_probabilities(rows, f"Change the weights, or pass {option('weighted', False)}.")
        self._biases = None if p == q == 1 else _as_integers(1 / p, 1.0, 1 / q)
        self.rows = rows = rows if self._biases is None else _ascending(rows, threads)
        self._sums = None if rows.weight is None else _running_sums(rows, threads)
        self._symmetric = not graph.directed
        self.dtype = index_type(graph.num_nodes)

    def can_leave(self) -> Array:
        """For each node, whether a walk can go on from it."""
        indptr = self.rows.indptr
        able = indptr[1:] > indptr[:-1]
        if self._sums is not None:
            able[able] = self._sums[indptr[1:][able] - 1] > 0
        return able

    def walk(self, key: np.uint64, first_walk: int, starts: Array, steps: int, width: int) -> Array:
        """A row of `width` for each start: the start, up to `steps` further nodes, then -1."""
        out = np.empty((len(starts), width), self.dtype)
        out[:, 0] = starts
        graph = (self.rows.indptr, self.rows.indices, self._sums)
        task = (key, first_walk, out, steps, np.zeros(cpu.walks.SCRATCH_SHAPE, np.int64))
        if self._biases is None:
            cpu.walks.walk(*graph, *task)
        else:
            cpu.walks.walk_with_memory(*graph, self._symmetric, self._biases, *task)
        return out

    def numbered(
        self,
        key: np.uint64,
        numbers: tuple[int, int],
        length: int,
        starts: Array | None = None,
        padding: int = 0,
    ) -> Array:
        """A span of the endless series of walks that cycles through `starts`, or else through all
        nodes in a new order each time."""
        first, stop = numbers
        if starts is None:
            nodes, chosen = len(self.rows.indptr) - 1, np.empty(stop - first, np.int64)
            cpu.walks.fill_starts(stream(key, "starts"), first, nodes, chosen)
        else:
            chosen = starts[np.arange(first, stop) % len(starts)]
        return self.walk(key, first, chosen, length - 1, length + padding)


def random_walks(graph: Graph, starts: Any = None, **settings: Any) -> Iterator[Array]:
    """Yields batches of walks: arrays of node indices, a walk per row, with -1 after a dead end.

    `walks_per_node` times over, a walk leaves each of `starts` in the order given, or every node in
    a shuffled order. Settings: `walks_per_node=10`, `walk_length=80`, node2vec's `p=1.0` and
    `q=1.0`, `weighted=True`, `seed=0`, `epoch=0`, `batch_size` and `threads`. The last two do not
    change the walks.
    """
    asked = _Batches(**settings)
    check_graph(graph)
    if starts is not None:
        starts = as_indices(starts, graph.num_nodes, "starts").copy()
    total = asked.walks_per_node * (graph.num_nodes if starts is None else len(starts))
    size = max(1, min(total, asked.batch_size or _STEPS_PER_TASK // asked.walk_length))
    walker = Walker(graph, asked, asked.p, asked.q)
    at_once = min(total, size * (thread_count(asked.threads) + 2))
    check_fits(
        at_once * asked.walk_length * walker.dtype.itemsize,
        f"Batches of {size:,} walks",
        f"Lower {option('batch_size')}.",
    )
    key = stream(asked.seed, "walks", asked.epoch)

    def batch(first: int) -> Array:
        return walker.numbered(key, (first, min(first + size, total)), asked.walk_length, starts)

    return ordered_map(batch, range(0, total, size), asked.threads)


def _as_integers(*biases: float) -> tuple[int, ...]:
    """The biases scaled so that the largest is 2^31, and none is 0."""
    finite = [min(bias, 1e300) for bias in biases]
    return tuple(max(1, round(bias / max(finite) * 2**31)) for bias in finite)


def _running_sums(rows: Adjacency, threads: int | None) -> Array:
    sums = np.empty(len(rows.indices), np.uint32)
    parallel_map(
        lambda span: cpu.walks.accumulate(rows.indptr, rows.weight, *span, sums),
        row_spans(rows.indptr),
        threads,
    )
    return read_only(sums)


def _ascending(rows: Adjacency, threads: int | None) -> Adjacency:
    """The rows sorted by neighbour, with repeats merged into weights and without arcs of weight
    zero. They are copied only if they are not so already."""
    ascend = parallel_map(
        lambda span: cpu.walks.rows_ascend(rows.indptr, rows.indices, *span),
        row_spans(rows.indptr),
        threads,
    )
    if all(ascend) and (rows.weight is None or rows.weight.all()):
        return rows
    weight = np.ones(len(rows.indices), np.float32) if rows.weight is None else rows.weight
    kept = weight > 0
    edges = EdgeList(rows.rows()[kept], rows.indices[kept], weight[kept])
    nodes = len(rows.indptr) - 1
    merged = build_rows(
        edges, nodes, mirror=False, merge=True, edge_ids=False, threads=threads
    ).rows
    check_probabilities(merged, "Scale the weights down.")
    return merged
