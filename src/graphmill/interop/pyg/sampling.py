"""Draws a batch with graphmill's sampler, and gives it the form of PyG's `SamplerOutput`."""

import itertools
from typing import Any

import numpy as np
import torch
from torch_geometric.sampler import HeteroSamplerOutput, NegativeSampling, SamplerOutput
from torch_geometric.sampler.base import NumNeighbors

from graphmill.base.arrays import Array, as_array
from graphmill.base.errors import InputError
from graphmill.base.messages import warn
from graphmill.base.rng import rng_key
from graphmill.graph.pyg import end_types
from graphmill.interop.arguments import check_choice
from graphmill.interop.pyg.topology import Topology
from graphmill.kernels import cpu
from graphmill.sampling.batch import Batch
from graphmill.sampling.neighbor import NeighborSampler


class PygSampling:
    """PyG's sampling arguments, checked and translated."""

    def __init__(
        self,
        data: Any,
        num_neighbors: Any,
        replace: bool,
        subgraph_type: Any,
        disjoint: bool,
        temporal_strategy: str,
        time_attr: str | None,
        weight_attr: str | None,
    ) -> None:
        subgraph = getattr(subgraph_type, "value", subgraph_type)
        check_choice("subgraph_type", subgraph, "directional", "bidirectional", "induced")
        check_choice("temporal_strategy", temporal_strategy, "uniform", "last")
        latest = temporal_strategy == "last"
        if latest and time_attr is None:
            warn('temporal_strategy="last" has no effect without a time_attr.')
        elif latest and (replace or weight_attr is not None):
            raise InputError(
                'temporal_strategy="last" draws nothing at random, so neither replace nor '
                "weight_attr can apply. Leave them out."
            )
        self.topology = Topology(data, time_attr, weight_attr)
        self.bidirectional = subgraph == "bidirectional"
        self.disjoint = bool(disjoint) or time_attr is not None
        self._sampler = NeighborSampler(
            self.topology.graph,
            _fanout(num_neighbors, self.topology),
            replace=bool(replace),
            weighted=weight_attr is not None,
            temporal=None if time_attr is None else "latest" if latest else "uniform",
            disjoint=self.disjoint,
            induced=subgraph == "induced",
            edge_ids=True,
        )

    def draw(self, key: tuple[int, ...], seeds: Any, times: Any) -> Any:
        """`seeds` and `times` are tensors, or for a `HeteroData`, tensors by node type."""
        topology = self.topology
        if not topology.typed:
            seeds, times = {None: seeds}, None if times is None else {None: times}
        nodes = [part.numpy() + topology.offset(kind) for kind, part in seeds.items()]
        time = None
        if times is not None:
            time = np.concatenate([times[kind].numpy() for kind in seeds])
        elif self._sampler.temporal:
            time = np.concatenate(
                [topology.node_time[k][part.numpy()] for k, part in seeds.items()]
            )
        batch = self._sampler.sample(np.concatenate(nodes), key, time=time)
        output = self._by_type(batch) if topology.typed else _as_one_type(batch)
        if self._sampler.induced:
            output.num_sampled_nodes = output.num_sampled_edges = None
        return output

    def _by_type(self, batch: Batch) -> Any:
        topology = self.topology
        node_types = np.searchsorted(topology.first_node, batch.nodes, side="right") - 1
        nodes = _ByType(node_types, batch.nodes_per_hop, list(topology.counts))
        edge_types = np.empty(0, np.int64) if batch.edge_types is None else batch.edge_types
        edges = _ByType(edge_types, batch.edges_per_hop, topology.edge_types)
        ends = edges.pairs(nodes.ranks.take(batch.edge_index))
        return HeteroSamplerOutput(
            node=nodes.values(batch.nodes, topology.first_node),
            row={kind: pair[0] for kind, pair in ends.items()},
            col={kind: pair[1] for kind, pair in ends.items()},
            edge=edges.values(batch.edge_ids, topology.first_edge),
            batch=None if batch.seed_of is None else nodes.values(batch.seed_of),
            num_sampled_nodes=nodes.per_hop,
            num_sampled_edges=edges.per_hop,
        )


def _as_one_type(batch: Batch) -> Any:
    batch = batch.to_torch()
    return SamplerOutput(
        node=batch.nodes,
        row=batch.edge_index[0],
        col=batch.edge_index[1],
        edge=batch.edge_ids,
        batch=batch.seed_of,
        num_sampled_nodes=batch.nodes_per_hop,
        num_sampled_edges=batch.edges_per_hop,
    )


class _ByType:
    """Groups a batch's nodes, or its edges, by type, with a stable counting sort."""

    def __init__(self, types: Array, per_hop: list[int], names: list[Any]) -> None:
        self._types, self._names, self.ranks = types, names, np.empty(len(types), np.int64)
        totals = np.zeros((len(per_hop) + 1, len(names)), np.int64)
        cpu.by_type.rank(types, np.array(per_hop, np.int64), totals, self.ranks)
        self.per_hop = dict(zip(names, np.diff(totals, axis=0).T.tolist(), strict=True))
        self._starts = np.concatenate([[0], np.cumsum(totals[-1])])

    def values(self, values: Array, first: Array | None = None) -> dict[Any, torch.Tensor]:
        """By type, each counted from its type's `first`."""
        out = np.empty(len(values), np.int64)
        less = np.zeros_like(self._starts) if first is None else first
        cpu.by_type.place(values, self._types, self.ranks, self._starts, less, out)
        parts = np.split(out, self._starts[1:-1])
        return dict(zip(self._names, map(torch.from_numpy, parts), strict=False))

    def pairs(self, pairs: Array) -> dict[Any, torch.Tensor]:
        """By type, as contiguous tensors of two rows."""
        out, starts = np.empty(pairs.size, np.int64), self._starts
        for row, places in zip(pairs, (2 * starts, starts[:-1] + starts[1:]), strict=True):
            cpu.by_type.place(row, self._types, self.ranks, places, np.zeros_like(starts), out)
        parts = (part.reshape(2, -1) for part in np.split(out, 2 * starts[1:-1]))
        return dict(zip(self._names, map(torch.from_numpy, parts), strict=False))


class SeededNegativeSampling:
    """Makes a `NegativeSampling` for each batch that draws from that batch's own stream, since
    torch's one generator would make the result depend on which thread came first."""

    def __init__(self, rule: Any, topology: Topology, edge_type: Any) -> None:
        self._rule, self._sums = rule, {}
        for end, kind in zip(("src", "dst"), end_types(edge_type), strict=True):
            if (given := getattr(rule, f"{end}_weight")) is None:
                continue
            weight, count = as_array(given, f"{end}_weight"), topology.counts[kind]
            sums = np.cumsum(weight, dtype=np.float64)
            if weight.shape != (count,) or not (count and weight.min() >= 0 < sums[-1] < np.inf):
                raise InputError(
                    f"neg_sampling.{end}_weight must give each of the {count:,} nodes a finite "
                    "weight, 0 or more, and some node a weight above 0."
                )
            self._sums[end] = sums / sums[-1]

    def for_batch(self, key: tuple[int, ...]) -> Any:
        rule, calls = NegativeSampling(self._rule.mode, self._rule.amount), itertools.count()

        def sample(count: int, end: str, nodes: int) -> torch.Tensor:
            sums, out = self._sums.get(end), np.empty(count, np.int64)
            bounds = np.full(count, nodes if sums is None else 2**53)
            cpu.random.fill_below(rng_key(key[0], "negatives", *key[1:], next(calls)), bounds, out)
            return torch.from_numpy(
                out if sums is None else sums.searchsorted(out / 2**53, "right")
            )

        rule.sample = sample
        return rule


def _fanout(num_neighbors: Any, topology: Topology) -> Any:
    """A list of hops, or one for each number that the graph gives an edge type."""
    try:
        given = num_neighbors
        if not isinstance(given, NumNeighbors):
            given = NumNeighbors(dict(given) if hasattr(given, "keys") else list(given))
        if not (topology.typed and topology.edge_types):
            if isinstance(given.values, dict):
                raise ValueError("it has no edge types")
            return given.values
        by_type = given.get_values(topology.edge_types)
    except (ValueError, TypeError) as error:
        raise InputError(
            f"num_neighbors does not fit the data: {error}. Give a count for each hop, as in "
            "[15, 10], or such a list for every edge type."
        ) from None
    hops = [by_type[kind] for kind in topology.edge_types]
    # The graph does not know of types that come after the last one with an edge.
    return dict(zip(topology.graph.edge_types, hops, strict=False)) or hops[0]
