"""Draws a batch with graphmill's sampler, and gives it the form of PyG's `SamplerOutput`."""

import functools
from typing import Any

import numpy as np
import torch
from torch_geometric.sampler import BaseSampler, HeteroSamplerOutput, SamplerOutput
from torch_geometric.sampler.base import NumNeighbors
from torch_geometric.sampler.neighbor_sampler import edge_sample, node_sample

from graphmill.base.arrays import Array
from graphmill.base.errors import InputError, quote
from graphmill.base.messages import warn
from graphmill.distributed.group import Group
from graphmill.graph.graph import Graph
from graphmill.graph.node_attributes import NodeChoice
from graphmill.graph.partitioned import PartitionedGraph
from graphmill.interop.arguments import check_choice, next_seed
from graphmill.interop.pyg.cuda import grouped_by_type
from graphmill.interop.pyg.graph_topology import GraphTopology
from graphmill.interop.pyg.inputs import check_no_choice
from graphmill.interop.pyg.links import LinkGuard, SeededNegativeSampling
from graphmill.interop.pyg.remote import data_of_stores, is_store_pair
from graphmill.interop.pyg.topology import Topology
from graphmill.kernels import cpu
from graphmill.kernels.cuda.device import CudaDevice
from graphmill.sampling.batch import NO_ARCS, Batch
from graphmill.sampling.neighbor import NeighborSampler


class PygSampling(BaseSampler):
    """PyG's sampling arguments, checked and translated. PyG's own loaders can drive it too."""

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
        choice: NodeChoice,
        device: Any,
        uva: bool,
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
        self.topology = _topology_of(data, time_attr, weight_attr, choice)
        self.num_neighbors = _as_num_neighbors(num_neighbors)
        self.bidirectional = subgraph == "bidirectional"
        self.disjoint = bool(disjoint) or time_attr is not None
        self.sampler = NeighborSampler(
            self.topology.graph,
            _fanout(self.num_neighbors, self.topology),
            replace=bool(replace),
            weighted=weight_attr is not None,
            temporal=None if time_attr is None else "latest" if latest else "uniform",
            disjoint=self.disjoint,
            induced=subgraph == "induced",
            device=device,
            uva=uva,
            **self.topology.edge_fields,  # type: ignore[arg-type]
        )
        self.group = Group.of(self.sampler.group)

    @property
    def gpu(self) -> CudaDevice | None:
        return self.sampler.core.backend().gpu

    def sample_from_nodes(self, index: Any, **options: Any) -> Any:
        self.topology.checked_nodes(index.input_type, index.node, "input_nodes")
        return self.around_nodes(index, (next_seed(), 0))

    def sample_from_edges(self, index: Any, neg_sampling: Any = None) -> Any:
        topology, kind = self.topology, index.input_type
        topology.checked_pairs(kind, torch.stack([index.row, index.col]), "edge_label_index")
        negatives = neg_sampling and SeededNegativeSampling(neg_sampling, topology, kind)
        return self.around_links(index, (next_seed(), 0), negatives, None)

    def around_nodes(self, nodes: Any, key: tuple[int, int]) -> Any:
        """The output for a checked `NodeSamplerInput`."""
        return self._completed(node_sample(nodes, functools.partial(self._draw, key, NO_ARCS)))

    def around_links(
        self,
        links: Any,
        key: tuple[int, int],
        negatives: SeededNegativeSampling | None,
        guard: LinkGuard | None,
    ) -> Any:
        """The output for a checked `EdgeSamplerInput`."""
        topology, rule = self.topology, None if negatives is None else negatives.for_batch(key)
        times = {kind: torch.from_numpy(time) for kind, time in topology.node_time.items()}
        if rule is not None and guard is not None and guard.checks:
            rule, times = guard.checked_negatives(rule, links), {}
        hidden = guard.hidden(links) if guard is not None and guard.hides else NO_ARCS
        # PyG cannot shape the triplets of no links, which a rank that has run short must take.
        lacks_triplets = rule is not None and rule.is_triplet() and not len(links.row)
        output = edge_sample(
            links,
            functools.partial(self._draw, key, hidden),
            topology.counts if topology.typed else topology.counts[None],
            self.disjoint,
            times if topology.typed else times.get(None),
            None if lacks_triplets else rule,
        )
        if lacks_triplets:
            output.metadata = (links.input_id, links.row, links.col, links.col, links.time)
        return self._completed(output)

    def _completed(self, output: Any) -> Any:
        if gpu := self.gpu:
            output.metadata = tuple(
                None if each is None else gpu.upload(each) for each in output.metadata
            )
        return output.to_bidirectional() if self.bidirectional else output

    def _draw(self, key: tuple[int, ...], hidden: Array, seeds: Any, times: Any) -> Any:
        """`seeds` and `times` are tensors, or for a `HeteroData`, tensors by node type."""
        topology = self.topology
        if not topology.typed:
            seeds, times = {None: seeds}, None if times is None else {None: times}
        nodes = [part.numpy() + topology.offset(kind) for kind, part in seeds.items()]
        time = None
        if times is not None:
            time = np.concatenate([times[kind].numpy() for kind in seeds])
        elif self.sampler.temporal:
            time = np.concatenate(
                [topology.node_time[k][part.numpy()] for k, part in seeds.items()]
            )
        core = self.sampler.core
        with self.group.raise_on_all():
            checked = core.checked_seeds(np.concatenate(nodes))
            request = core.request(checked, key, core.checked_time(time, len(checked)), hidden)
        (batch,) = core.sample([request])
        edges, values = topology.sampled_edges(batch)
        output = self._by_type(batch, edges) if topology.typed else _as_one_type(batch, edges)
        output.edge_values = values
        if self.sampler.induced:
            output.num_sampled_nodes = output.num_sampled_edges = None
        return output

    def _by_type(self, batch: Batch, edge_names: Array) -> Any:
        topology = self.topology
        nodes, edges = (
            grouped_by_type(gpu, topology, batch)
            if (gpu := self.gpu)
            else _grouped(topology, batch)
        )
        ends = edges.pairs(nodes.ranks.take(batch.edge_index))
        return HeteroSamplerOutput(
            node=nodes.values(batch.nodes, topology.first_node),
            row={kind: pair[0] for kind, pair in ends.items()},
            col={kind: pair[1] for kind, pair in ends.items()},
            edge=edges.values(edge_names, topology.first_edge),
            batch=None if batch.seed_of is None else nodes.values(batch.seed_of),
            num_sampled_nodes=nodes.per_hop,
            num_sampled_edges=edges.per_hop,
        )


def _topology_of(data: Any, time: str | None, weight: str | None, choice: NodeChoice) -> Topology:
    if isinstance(data, Graph | PartitionedGraph):
        return GraphTopology(data, time, weight, choice)
    check_no_choice(choice)
    if is_store_pair(data):
        data = data_of_stores(data[0], data[1], needed_whole=(time, weight))
    return Topology(data, time, weight)


def _grouped(topology: Topology, batch: Batch) -> tuple["_ByType", "_ByType"]:
    node_types = np.searchsorted(topology.first_node, batch.nodes, side="right") - 1
    edge_types = topology.edge_types_in(batch, node_types)
    return (
        _ByType(node_types, batch.nodes_per_hop, list(topology.counts)),
        _ByType(edge_types, batch.edges_per_hop, topology.edge_types),
    )


def _as_one_type(batch: Batch, edges: Any) -> Any:
    batch = batch.to_torch()
    return SamplerOutput(
        node=batch.nodes,
        row=batch.edge_index[0],
        col=batch.edge_index[1],
        edge=torch.as_tensor(edges),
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


def _as_num_neighbors(given: Any) -> Any:
    """Always a new one, since it remembers the first edge types that it is asked about."""
    try:
        if isinstance(given, NumNeighbors):
            return NumNeighbors(given.values, given.default)
        return NumNeighbors(dict(given) if hasattr(given, "keys") else list(given))
    except (ValueError, TypeError) as error:
        raise _misfit(error) from None


def _misfit(fault: Any) -> InputError:
    return InputError(
        f"num_neighbors does not fit the data: {fault}. Give a count for each hop, as in "
        "[15, 10], or such a list for every edge type."
    )


def _fanout(given: Any, topology: Topology) -> Any:
    """A list of hops, or one for each of the graph's edge types."""
    if not (topology.typed and topology.edge_types):
        if isinstance(given.values, dict):
            raise _misfit("it has no edge types")
        return given.values
    try:
        by_type = given.get_values(topology.edge_types)
    except (ValueError, TypeError) as error:
        raise _misfit(error) from None
    by_number: dict[int, Any] = {}
    for kind, number in zip(topology.edge_types, topology.type_numbers, strict=True):
        if list(by_number.setdefault(number, by_type[kind])) != list(by_type[kind]):
            raise InputError(
                f"The graph keeps {quote(kind)} and another relation as one edge type, so their "
                "num_neighbors must be equal. To tell them apart, give the loader graph.to_pyg()."
            )
    # The graph does not know of types that come after the last one with an edge.
    names = enumerate(topology.graph.edge_types)
    return {
        name: by_number.get(number, by_number[min(by_number)]) for number, name in names
    } or by_number[0]
