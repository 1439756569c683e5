"""Computes one of PyG's layers over a whole graph, a span of target nodes at a time.

Layers that only add up their neighbours do so in a kernel, which makes no message at all. Any
other runs as it is on each span's subgraph, if a trial shows that this changes nothing.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch.nn import functional
from torch_geometric import nn

from graphmill.base.arrays import Array, read_only
from graphmill.base.threads import parallel_map, spans, thread_count
from graphmill.graph.build import build_rows
from graphmill.graph.csr import CSR, EdgeList, row_spans
from graphmill.kernels import cpu

# A span's sums, and a subgraph's messages, hold about so many floats.
_SUMS_AT_ONCE, _MESSAGES_AT_ONCE = 1 << 22, 1 << 22
_TASKS_PER_THREAD = 8
_TRIAL_NODES, _TRIAL_EDGES = 24, 96


@dataclass(frozen=True, eq=False)
class LayerInput:
    sources: torch.Tensor
    targets: torch.Tensor
    # Whether the layer was given those two as a pair.
    is_pair: bool
    # By target. Where there are `edge_attributes`, `edge_id` has each arc's place in them.
    rows: CSR
    edge_attributes: dict[str, torch.Tensor]


def _by_spans(cuts: list[tuple[int, int]], compute: Callable[[int, int], Any]) -> torch.Tensor:
    out = None
    for first, stop in cuts or [(0, 0)]:
        part = compute(first, stop)
        if out is None:
            out = part.new_empty(cuts[-1][1] if cuts else 0, *part.shape[1:])
        out[first:stop] = part
    assert out is not None
    return out


def by_kernel(layer: Any, given: LayerInput, threads: int | None) -> torch.Tensor | None:
    """None for a layer, or an input, that the kernel does not serve. A subclass may differ."""
    compute = _KERNEL_LAYERS.get(type(layer))
    tensors = (given.sources, given.targets, *given.edge_attributes.values())
    is_plain = all(each.is_cpu and each.dtype == torch.float32 for each in tensors)
    has_weights_only = all(each.ndim == 1 for each in given.edge_attributes.values())
    adds_up = isinstance(layer.aggr, str) and layer.aggr in ("add", "sum", "mean")
    if compute is None or not (is_plain and has_weights_only and adds_up):
        return None
    by_edge = given.edge_attributes.get("edge_weight")
    weight = None if by_edge is None else by_edge.detach().numpy()[given.rows.edge_id]
    sums = _Sums(given.rows, weight, layer.aggr == "mean", thread_count(threads))
    return compute(layer, given, sums)


@dataclass(frozen=True, eq=False)
class _Sums:
    """Each target's weighted sum, or mean, of its neighbours' rows."""

    rows: CSR
    weight: Array | None
    is_mean: bool
    threads: int
    without_loops: bool = False

    def into(self, x: torch.Tensor, finish: Callable[[torch.Tensor, slice], Any]) -> torch.Tensor:
        """`finish` makes the result for some targets from their sums, which it may overwrite."""
        values, width = read_only(x.detach().contiguous().numpy().reshape(-1)), x.shape[1]
        indptr, indices, size = (
            self.rows.indptr,
            self.rows.indices,
            1 + _SUMS_AT_ONCE // (width + 1),
        )
        scratch = np.empty((min(size, len(indptr) - 1), width), np.float32)
        options = (self.weight, self.without_loops, self.is_mean, values)

        def compute(first: int, stop: int) -> Any:
            starts = indptr[first : stop + 1] - indptr[first]
            tasks = row_spans(starts, max(4096, starts[-1] // (_TASKS_PER_THREAD * self.threads)))

            def add_up(task: tuple[int, int]) -> None:
                out = scratch[slice(*task)]
                cpu.aggregate.sum_neighbors(indptr, indices, *options, first + task[0], out)

            parallel_map(add_up, tasks, self.threads)
            return finish(torch.from_numpy(scratch[: stop - first]), slice(first, stop))

        return _by_spans(spans(len(indptr) - 1, size), compute)

    def through(
        self, linear: Any, x: torch.Tensor, finish: Callable[[torch.Tensor, slice], Any]
    ) -> torch.Tensor:
        """`into`, of the sums after a linear map. One that narrows goes first, to read less."""
        linear(x[:1])  # which gives a lazy layer its weights
        if 2 * linear.weight.shape[0] > linear.weight.shape[1]:
            return self.into(x, lambda sums, part: finish(linear(sums), part))
        bias = 0 if linear.bias is None else linear.bias
        narrow = functional.linear(x, linear.weight)
        return self.into(narrow, lambda sums, part: finish(sums.add_(bias), part))


def _sage(layer: Any, given: LayerInput, sums: _Sums) -> torch.Tensor:
    def finish(out: torch.Tensor, part: slice) -> torch.Tensor:
        if layer.root_weight:
            out += layer.lin_r(given.targets[part])
        return functional.normalize(out) if layer.normalize else out

    sources = layer.lin(given.sources).relu_() if layer.project else given.sources
    return sums.through(layer.lin_l, sources, finish)


def _graph_conv(layer: Any, given: LayerInput, sums: _Sums) -> torch.Tensor:
    def finish(out: torch.Tensor, part: slice) -> torch.Tensor:
        return out.add_(layer.lin_root(given.targets[part]))

    return sums.through(layer.lin_rel, given.sources, finish)


def _gin(layer: Any, given: LayerInput, sums: _Sums) -> torch.Tensor | None:
    x = torch.rand(_TRIAL_NODES, given.sources.shape[1], generator=torch.Generator().manual_seed(0))
    if not _are_close(layer.nn(x)[:2], layer.nn(x[:2])):  # it has a norm over the nodes
        return None
    share = 1 + layer.eps
    return sums.into(given.sources, lambda out, at: layer.nn(out.add_(share * given.targets[at])))


def _gcn(layer: Any, given: LayerInput, sums: _Sums) -> torch.Tensor | None:
    """Degrees are those of the whole graph, which no subgraph could give."""
    if given.is_pair or sums.is_mean:
        return None
    x, loops = layer.lin(given.sources), torch.zeros(len(given.sources), 1)
    scale = torch.ones_like(loops)
    if layer.normalize:
        if layer.add_self_loops:  # a node gets one loop, which keeps any weight that it had
            loops += 2 if layer.improved and sums.weight is not None else 1
            if sums.weight is not None:
                rows = sums.rows
                cpu.aggregate.loop_weights(rows.indptr, rows.indices, sums.weight, loops.numpy())
            sums = replace(sums, without_loops=True)
        scale = sums.into(scale, lambda degrees, part: degrees.add_(loops[part])).pow_(-0.5)
        x *= scale.masked_fill_(scale == torch.inf, 0)
    bias = 0 if layer.bias is None else layer.bias
    return sums.into(x, lambda out, at: out.addcmul_(loops[at], x[at]).mul_(scale[at]).add_(bias))


_KERNEL_LAYERS: dict[type, Callable[[Any, LayerInput, _Sums], torch.Tensor | None]] = {
    nn.SAGEConv: _sage,
    nn.GraphConv: _graph_conv,
    nn.GINConv: _gin,
    nn.GCNConv: _gcn,
}


def by_subgraphs(forward: Callable[..., Any], given: LayerInput, arcs: int = 0) -> torch.Tensor:
    """The layer on spans of about `arcs` edges. A span's targets are its subgraph's first nodes."""
    rows, device = given.rows, given.sources.device

    def on_device(indices: Array) -> torch.Tensor:
        return torch.from_numpy(indices.astype(np.int64)).to(device)

    def compute(first: int, stop: int) -> Any:
        starts = rows.indptr[first : stop + 1]
        part, target = slice(starts[0], starts[-1]), np.arange(stop - first).repeat(np.diff(starts))
        neighbors, x = rows.indices[part], given.targets[first:stop]
        if given.is_pair:
            nodes, source = np.unique(neighbors, return_inverse=True)
            features: Any = (given.sources[on_device(nodes)], x)
        else:
            source, is_outside = (
                neighbors - np.int64(first),
                (neighbors < first) | (neighbors >= stop),
            )
            nodes, places = np.unique(neighbors[is_outside], return_inverse=True)
            source[is_outside] = stop - first + places
            features = torch.cat([x, given.sources[on_device(nodes)]])
        attributes = {}
        for name, values in given.edge_attributes.items():
            assert rows.edge_id is not None
            attributes[name] = values[on_device(rows.edge_id[part])]
        return forward(features, on_device(np.stack([source, target])), **attributes)[
            : stop - first
        ]

    arcs = arcs or _MESSAGES_AT_ONCE // max(64, given.sources.shape[1])
    return _by_spans(row_spans(rows.indptr, max(1, arcs)), compute)


def is_local(layer: Any, forward: Callable[..., Any], given: LayerInput) -> bool:
    """Whether a small random graph gives the same whole as in pieces.

    It does not for a layer that takes several hops, scales by its neighbours' degrees, or knows
    its nodes by their indices.
    """
    if getattr(layer, "cached", False) or not given.sources.is_floating_point():
        return False
    if not len(given.rows.indices):
        return True
    random, device = np.random.default_rng(0), given.sources.device
    pairs = random.integers(_TRIAL_NODES, size=(2, _TRIAL_EDGES))
    rows = build_rows(EdgeList(pairs[1], pairs[0]), _TRIAL_NODES, edge_ids=True, threads=1).rows
    sources, targets = (
        torch.from_numpy(random.normal(size=(_TRIAL_NODES, each.shape[1]))).to(each)
        for each in (given.sources, given.targets)
    )
    edges = torch.from_numpy(random.integers(len(given.rows.indices), size=_TRIAL_EDGES)).to(device)
    attributes = {name: values[edges] for name, values in given.edge_attributes.items()}
    trial = LayerInput(
        sources, targets if given.is_pair else sources, given.is_pair, rows, attributes
    )
    x = (sources, targets) if given.is_pair else sources
    try:
        whole = forward(x, torch.from_numpy(pairs).to(device), **attributes)
        return _are_close(whole, by_subgraphs(forward, trial, arcs=_TRIAL_EDGES // 8))
    except (RuntimeError, ValueError, IndexError, TypeError, AttributeError):
        return False  # the real call will raise it again, if the fault is the caller's


def _are_close(left: torch.Tensor, right: torch.Tensor) -> bool:
    tolerance = torch.finfo(left.dtype).eps ** 0.6 * float(left.abs().max())
    return left.shape == right.shape and torch.allclose(left, right, rtol=0, atol=tolerance)
