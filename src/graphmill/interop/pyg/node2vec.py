"""PyG's `Node2Vec` module, with its walks and its loss on graphmill's kernels."""

import functools
from typing import Any

import numpy as np
import torch
from torch_geometric.nn.models import node2vec as theirs

from graphmill.base.arrays import Array, as_indices, check_fits, stable_order
from graphmill.base.buffer_pool import BufferPool
from graphmill.base.errors import InputError
from graphmill.base.rng import rng_key
from graphmill.base.threads import parallel_map, spans
from graphmill.graph.pyg import plain
from graphmill.graph.walks import BiasedWalks, Walker
from graphmill.interop.arguments import check_nodes_are_counted, next_seed
from graphmill.interop.pyg.inputs import (
    check_node_count,
    checked_count,
    checked_edges,
    graph_of,
    is_graph,
)
from graphmill.interop.pyg.threaded import Key, ThreadedLoader, overrides
from graphmill.kernels import cpu

_ROWS_PER_TASK = 2048


class Node2Vec(theirs.Node2Vec):
    """PyG's module of this name: `loader()` gives windows of walks and of random nodes, and `loss`
    scores them. `graphmill.Node2Vec` trains the same kind of vectors much faster, outside torch.
    `edge_index` may also be a `Graph`, whose weights are not used.

    >>> import torch
    >>> from graphmill.interop.pyg import Node2Vec
    >>> model = Node2Vec(torch.randint(100, (2, 800)), 16, walk_length=20, context_size=10)
    >>> pos_rw, neg_rw = next(iter(model.loader(batch_size=32)))
    >>> pos_rw.shape, model.loss(pos_rw, neg_rw).requires_grad
    (torch.Size([352, 10]), True)
    """

    def __init__(
        self,
        edge_index: Any,
        embedding_dim: int,
        walk_length: int,
        context_size: int,
        walks_per_node: int = 1,
        p: float = 1.0,
        q: float = 1.0,
        num_negative_samples: int = 1,
        num_nodes: int | None = None,
        sparse: bool = False,
    ) -> None:
        torch.nn.Module.__init__(self)  # PyG's own would ask for pyg-lib
        self.embedding_dim = checked_count(embedding_dim, "embedding_dim", 1)
        self.context_size = checked_count(context_size, "context_size", 2)
        # As in PyG, the argument counts a walk's nodes and the attribute its steps.
        self.walk_length = checked_count(walk_length, "walk_length", self.context_size) - 1
        self.walks_per_node = checked_count(walks_per_node, "walks_per_node", 1)
        self.num_negative_samples = checked_count(num_negative_samples, "num_negative_samples", 1)
        settings = BiasedWalks(p=p, q=q, weighted=False)
        self.p, self.q, self.EPS = p, q, 1e-15
        graph, self._is_of_graph = edge_index, is_graph(edge_index)
        if self._is_of_graph:
            check_node_count(graph, num_nodes)
        else:
            graph = graph_of(*checked_edges(edge_index, num_nodes), edge_ids=False)
        self.num_nodes = graph.num_nodes
        self._rows, self._memory = graph.outgoing(), BufferPool()
        self._walker = Walker(graph, settings, settings.p, settings.q)
        self.embedding = torch.nn.Embedding(self.num_nodes, embedding_dim, sparse=sparse)
        self.reset_parameters()

    @functools.cached_property
    def rowptr(self) -> torch.Tensor:
        """Where each node's neighbours begin in `col`. Both are copies, for a subclass's walks."""
        return torch.tensor(self._rows.indptr)

    @functools.cached_property
    def col(self) -> torch.Tensor:
        """Every node's neighbours, end to end."""
        return torch.tensor(self._rows.indices, dtype=torch.int64)

    def loader(self, **kwargs: Any) -> Any:
        """Batches of `(pos_rw, neg_rw)` from every node. Takes a DataLoader's options."""
        return _WalkLoader(self, kwargs)

    def pos_sample(self, batch: Any) -> torch.Tensor:
        """Every window of `walks_per_node` walks from each node."""
        return self._walked(batch, (next_seed(), 0))

    def neg_sample(self, batch: Any) -> torch.Tensor:
        """The same of `num_negative_samples` times as many walks, which step to any node."""
        return self._jumped(batch, (next_seed(), 0))

    def _starts(self, batch: Any, times: int) -> Array:
        count = len(self._rows.indptr) - 1
        if not self._is_of_graph:
            check_nodes_are_counted(plain(batch), count, "batch", "Node2Vec")
        nodes = as_indices(plain(batch), count, "batch")
        if not 2 <= self.context_size <= self.walk_length + 1:
            raise InputError("context_size must be from 2 to the number of nodes in a walk.")
        size = 8 * len(nodes) * times * (self.walk_length + 1) * self.context_size
        if size > 1 << 30:
            check_fits(size, "A batch of windows", "Lower batch_size.")
        return nodes[None].repeat(times, 0).reshape(-1)

    def _walked(self, batch: Any, key: Key) -> torch.Tensor:
        starts, steps = self._starts(batch, self.walks_per_node), self.walk_length
        return self._windows(self._walker.walk(rng_key(*key, "walks"), 0, starts, steps, steps + 1))

    def _jumped(self, batch: Any, key: Key) -> torch.Tensor:
        starts = self._starts(batch, self.walks_per_node * self.num_negative_samples)
        walks = np.empty((len(starts), self.walk_length + 1), np.int64)
        bounds = np.broadcast_to(self.num_nodes, walks.size)
        cpu.random.fill_below(rng_key(*key, "negatives"), bounds, walks.reshape(-1))
        walks[:, 0] = starts
        return self._windows(walks)

    def _windows(self, walks: Array) -> torch.Tensor:
        size = self.context_size
        windows = self._memory.integers(walks.shape[1] - size + 1, len(walks), size)
        cpu.windows.cut(walks, windows)
        return torch.from_numpy(windows.reshape(-1, size))

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def loss(self, pos_rw: torch.Tensor, neg_rw: torch.Tensor) -> torch.Tensor:
        """PyG's loss and gradient. Float32 vectors on the CPU are read in place by a kernel."""
        if not (_is_plain(self.embedding) and pos_rw.shape[1:] == neg_rw.shape[1:]):
            return super().loss(pos_rw, neg_rw)
        windows, weight = torch.cat([pos_rw, neg_rw]), self.embedding.weight
        if windows.dim() != 2 or windows.shape[1] < 2:
            raise InputError("pos_rw and neg_rw must hold a window of 2 or more nodes in each row.")
        nodes = as_indices(windows.reshape(-1), len(weight), "A window's nodes")
        how = (nodes.reshape(windows.shape), self.embedding.sparse, self._memory)
        chances = _WindowScores.apply(weight, *how).sigmoid()  # type: ignore[no-untyped-call]
        positive, negative = chances[: len(pos_rw)], chances[len(pos_rw) :]
        return -(positive + self.EPS).log().mean() - (1 - negative + self.EPS).log().mean()


def _is_plain(embedding: Any) -> bool:
    """Whether a lookup does nothing but read rows that the kernels can read."""
    return (
        type(embedding) is torch.nn.Embedding
        and not (embedding._forward_hooks or embedding._forward_pre_hooks)
        and embedding.max_norm is embedding.padding_idx is None
        and not embedding.scale_grad_by_freq
        and type(embedding.weight) is torch.nn.Parameter
        and (embedding.weight.device.type, embedding.weight.dtype) == ("cpu", torch.float32)
        and embedding.weight.is_contiguous()
    )


class _WindowScores(torch.autograd.Function):
    """The dot product of each window's first node with each of its others."""

    @staticmethod
    def forward(
        ctx: Any, weight: torch.Tensor, windows: Array, sparse: bool, buffers: BufferPool
    ) -> torch.Tensor:
        vectors = weight.detach().numpy()
        scores = np.empty((len(windows), windows.shape[1] - 1), np.float32)
        parallel_map(
            lambda part: cpu.windows.score(vectors, windows[part], scores[part]),
            [slice(*span) for span in spans(len(windows), _ROWS_PER_TASK)],
            torch.get_num_threads(),
        )
        ctx.save_for_backward(weight)
        ctx.windows, ctx.sparse, ctx.buffers = windows, sparse, buffers
        return torch.from_numpy(scores)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, by_score: torch.Tensor) -> tuple[torch.Tensor, None, None, None]:
        (weight,), windows = ctx.saved_tensors, ctx.windows
        vectors, factors = weight.detach().numpy(), by_score.contiguous().numpy()
        places = stable_order(windows.reshape(-1))
        nodes = windows.reshape(-1)[places]
        ends = np.append(np.flatnonzero(np.diff(nodes, prepend=-1)), len(nodes))
        shape = (len(ends) - 1, vectors.shape[1])
        rows = ctx.buffers.empty(4 * shape[0] * shape[1]).view(np.float32).reshape(shape)

        def add_up(span: tuple[int, int]) -> None:
            own = ends[span[0] : span[1] + 1]
            cpu.windows.gradients(vectors, windows, factors, places, own, rows[slice(*span)])

        parallel_map(add_up, spans(len(rows), _ROWS_PER_TASK), torch.get_num_threads())
        indices, values = torch.from_numpy(nodes[ends[:-1]]).long(), torch.from_numpy(rows)
        if ctx.sparse:
            gradient = torch.sparse_coo_tensor(
                indices[None], values, weight.shape, is_coalesced=True, check_invariants=False
            )
        else:
            gradient = torch.zeros_like(weight).index_copy_(0, indices, values)
        return gradient, None, None, None


class _WalkLoader(ThreadedLoader):
    def __init__(self, model: Node2Vec, options: dict[str, Any]) -> None:
        super().__init__(range(model.num_nodes), options)
        self._model = model

    def _draw(self, inputs: Array, key: Key) -> Any:
        """A subclass's own sampling waits for the caller's thread."""
        if overrides(self._model, Node2Vec, "sample", "pos_sample", "neg_sample"):
            return inputs
        return self._model._walked(inputs, key), self._model._jumped(inputs, key)

    def _finish(self, batch: Any) -> Any:
        return batch if isinstance(batch, tuple) else self._model.sample(np.asarray(batch).tolist())
