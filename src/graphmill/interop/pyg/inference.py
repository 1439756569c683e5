"""`infer`: a model's own forward pass over a whole graph, one layer at a time.

Each of PyG's layers is stood in for while the model runs, and makes its result for a few thousand
nodes at a time. No message is then ever held for all edges. Whatever the model does between its
layers runs as written, so the result is that of the full pass.
"""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any, get_args

import numpy as np
import torch
from torch_geometric.nn import MessagePassing

from graphmill.base.errors import InputError
from graphmill.base.messages import warn
from graphmill.base.threads import checked_threads
from graphmill.features.store import FeatureStore
from graphmill.graph import to_pyg
from graphmill.graph.graph import Graph
from graphmill.graph.node_features import NodeFeatures
from graphmill.interop.pyg.layer_edges import LayerEdges
from graphmill.interop.pyg.layers import LayerInput, by_kernel, by_subgraphs, is_local


def infer(model: torch.nn.Module, *inputs: Any, threads: int | None = None, **named: Any) -> Any:
    """What `model(*inputs, **named)` gives in evaluation mode, without memory for each edge.

    A `Graph` may stand for `edge_index`, and is then read where it lies. One with node types
    stands for `edge_index_dict`. Arrays and feature stores become tensors.

    >>> import torch
    >>> from torch_geometric.nn import GraphSAGE
    >>> from graphmill.interop.pyg import infer
    >>> graph = gm.generate_graph(1000, 8000)
    >>> infer(GraphSAGE(16, 32, num_layers=2), torch.rand(1000, 16), graph).shape
    torch.Size([1000, 32])
    """
    if not isinstance(model, torch.nn.Module):
        raise InputError(f"model is a {type(model).__name__}, but must be a torch module.")
    layers = _Layers(checked_threads(threads))
    inputs = tuple(map(_as_input, inputs))
    named = {name: _as_input(each) for name, each in named.items()}
    with torch.no_grad(), _evaluating(model), layers.standing_in(model):
        return model(*inputs, **named)


class _GraphEdges(torch.Tensor):
    """Stands for a graph's `edge_index`, which is built only if the model itself reads it."""

    graph: Graph

    @classmethod
    def of(cls, graph: Graph) -> "_GraphEdges":
        edges = torch.empty(2, 0, dtype=torch.int64).as_subclass(cls)
        edges.graph = graph
        return edges

    @functools.cached_property
    def built(self) -> torch.Tensor:
        rows = self.graph.outgoing()
        return torch.from_numpy(np.stack([rows.rows(), rows.indices], dtype=np.int64))

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        args, kwargs = torch.utils._pytree.tree_map_only(
            cls, lambda e: e.built, (args, kwargs or {})
        )
        return function(*args, **kwargs)


def _as_input(value: Any) -> Any:
    if isinstance(value, Graph) and value.node_types:
        by_relation = to_pyg.edge_attributes(value).items()
        return {kind: torch.from_numpy(each["edge_index"]) for kind, each in by_relation}
    if isinstance(value, Graph):
        return _GraphEdges.of(value)
    if type(value) is dict:
        return {key: _as_input(each) for key, each in value.items()}
    if isinstance(value, FeatureStore):
        return torch.as_tensor(value[:])
    return to_pyg.as_tensor(value) if isinstance(value, np.ndarray | NodeFeatures) else value


@contextlib.contextmanager
def _evaluating(model: torch.nn.Module) -> Iterator[None]:
    modes = {module: module.training for module in model.modules()}
    try:
        model.eval()
        yield
    finally:
        for module, training in modes.items():
            module.training = training


def _needs_features(call: inspect.BoundArguments) -> bool:
    """Some layers, such as `RGCNConv`, declare that `x` may be None."""
    declared = call.signature.parameters["x"].annotation
    return "Tensor" in str(declared) and type(None) not in get_args(declared)


class _Layers:
    def __init__(self, threads: int | None) -> None:
        self._threads, self._is_within = threads, False
        # By the identity of an `edge_index`, which is kept so that no other can take that.
        self._edges: dict[int, tuple[Any, LayerEdges]] = {}

    @contextlib.contextmanager
    def standing_in(self, model: torch.nn.Module) -> Iterator[None]:
        with contextlib.ExitStack() as restore:
            for layer in (each for each in model.modules() if isinstance(each, MessagePassing)):
                if "forward" in vars(layer):
                    restore.callback(setattr, layer, "forward", layer.forward)
                else:
                    restore.callback(delattr, layer, "forward")
                stand_in = functools.partial(self._forward, layer, layer.forward)
                layer.forward = functools.update_wrapper(stand_in, layer.forward)
            yield

    def _forward(self, layer: Any, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if self._is_within:  # a layer within a layer gets only the outer one's subgraph
            return forward(*args, **kwargs)
        self._is_within = True
        try:
            call = inspect.signature(forward).bind(*args, **kwargs)
            if call.arguments.get("x", 0) is None and _needs_features(call):
                raise InputError(
                    f"{type(layer).__name__} was given None for its features. Give the nodes some, "
                    "as in graph.to_pyg(x=...)."
                )
            given = self._input_of(layer, call)
            if given is not None and (out := by_kernel(layer, given, self._threads)) is not None:
                return out
            if given is not None and is_local(layer, forward, given):
                return by_subgraphs(forward, given)
            warn(
                f"{type(layer).__name__} cannot be cut into neighbourhoods, so it runs on all "
                "edges at once. The result is exact, but memory grows with the edges."
            )
            args, kwargs = torch.utils._pytree.tree_map_only(
                _GraphEdges, lambda edges: edges.built, (args, kwargs)
            )
            return forward(*args, **kwargs)
        finally:
            self._is_within = False

    def _input_of(self, layer: Any, call: inspect.BoundArguments) -> LayerInput | None:
        """None unless the call is of the usual form: features, edges, and attributes of edges."""
        if len(call.arguments) < 2 or layer.flow != "source_to_target":
            return None
        (_, x), (_, edge_index), *rest = call.arguments.items()
        ends = x if isinstance(x, tuple) and len(x) == 2 else (x, x)
        if not all(torch.is_tensor(each) and each.layout == torch.strided for each in ends):
            return None
        if ends[0].ndim != 2 or ends[1].ndim != 2 or (edges := self._edges_of(edge_index)) is None:
            return None
        others = {name: value for name, value in rest if value is not None}
        if not all(
            name.startswith("edge_")
            and torch.is_tensor(value)
            and value.shape[:1] == (edges.count,)
            for name, value in others.items()
        ):
            return None
        rows = edges.incoming(len(ends[0]), len(ends[1]), with_positions=bool(others))
        return LayerInput(*ends, isinstance(x, tuple), rows, others)

    def _edges_of(self, edge_index: Any) -> LayerEdges | None:
        if id(edge_index) not in self._edges:
            if isinstance(edge_index, _GraphEdges):
                source: Any = edge_index.graph
            elif torch.is_tensor(edge_index) and edge_index.layout == torch.strided:
                source = edge_index
            else:
                return None
            self._edges[id(edge_index)] = edge_index, LayerEdges(source, self._threads)
        return self._edges[id(edge_index)][1]
