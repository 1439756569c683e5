"""`NeighborLoader` and `LinkNeighborLoader`: their inputs, and the batch fields for those."""

from typing import Any

import numpy as np
import torch
from torch_geometric import loader as pyg
from torch_geometric.sampler import EdgeSamplerInput, NegativeSampling, NodeSamplerInput

from graphmill.base.arrays import Array, as_array
from graphmill.base.errors import InputError, quote
from graphmill.base.messages import warn
from graphmill.graph.graph import Graph
from graphmill.graph.node_attributes import NodeChoice
from graphmill.graph.node_rows import ids_of, is_pandas, row_of_each
from graphmill.graph.pyg import edge_stores, end_types, is_data, plain
from graphmill.interop.pyg.graph_topology import GraphTopology
from graphmill.interop.pyg.inputs import named_mask
from graphmill.interop.pyg.links import LinkGuard, SeededNegativeSampling
from graphmill.interop.pyg.neighborhood_loader import NeighborhoodLoader, Transform
from graphmill.interop.pyg.sampling import PygSampling
from graphmill.interop.pyg.threaded import Key, check_options
from graphmill.interop.pyg.topology import Topology, checked_times


class NeighborLoader(NeighborhoodLoader, pyg.NeighborLoader):
    """Batches of input nodes with their sampled neighbourhoods, as PyG's loader of this name gives.

    `num_workers` counts threads; 0 takes the cores, up to 8. `torch.manual_seed` makes an epoch
    repeat, at any number of threads. An argument that cannot be honoured is refused.

    `data` may also be a `Graph`, mapped or partitioned too. `x`, `y` and the arguments after
    them then choose among its nodes' columns, as in `Graph.to_pyg`.

    With `device="cuda"`, batches are sampled and their attributes gathered on that GPU. The graph
    and the attributes are copied there, or with `uva=True` read from pinned host memory.

    >>> import torch
    >>> from torch_geometric.data import Data
    >>> from graphmill.interop.pyg import NeighborLoader
    >>> data = Data(x=torch.rand(100, 16), edge_index=torch.randint(100, (2, 800)))
    >>> [batch.batch_size for batch in NeighborLoader(data, [10, 5], batch_size=64)]
    [64, 36]
    """

    def __init__(
        self,
        data: Any,
        num_neighbors: Any,
        input_nodes: Any = None,
        input_time: Any = None,
        replace: bool = False,
        subgraph_type: Any = "directional",
        disjoint: bool = False,
        temporal_strategy: str = "uniform",
        time_attr: str | None = None,
        weight_attr: str | None = None,
        transform: Transform | None = None,
        transform_sampler_output: Transform | None = None,
        is_sorted: bool = False,
        filter_per_worker: bool | None = None,
        neighbor_sampler: Any = None,
        directed: bool = True,
        input_id: Any = None,
        *,
        x: Any = None,
        y: Any = None,
        split: Any = None,
        attributes: Any = None,
        standardize: bool = False,
        amounts: bool = False,
        like: Any = None,
        device: Any = "cpu",
        uva: bool = False,
        **kwargs: Any,
    ) -> None:
        check_options(kwargs | {"neighbor_sampler": neighbor_sampler})
        if input_time is not None and time_attr is None:
            raise InputError("input_time needs a time_attr to compare with. Give both, or neither.")
        subgraph = subgraph_type if directed else "induced"
        rules = (replace, subgraph, disjoint, temporal_strategy, time_attr, weight_attr)
        choice = NodeChoice(x, y, split, attributes, standardize, amounts, like)
        sampling = neighbor_sampler or PygSampling(data, num_neighbors, *rules, choice, device, uva)
        data = _data_of(data, sampling)
        self.node_sampler = sampling
        kind, nodes, from_mask = _input_nodes(sampling.topology, input_nodes)
        if time_attr is not None and input_time is None and kind not in sampling.topology.node_time:
            raise InputError(
                f"The input nodes have no {quote(time_attr)} of their own. Pass input_time."
            )
        if input_id is None and from_mask:
            input_id = nodes
        self.input_nodes, self.input_time, self.input_id = input_nodes, input_time, input_id
        self.input_data = NodeSamplerInput(
            _one_each(input_id, len(nodes), "input_id"),
            torch.tensor(nodes, dtype=torch.int64, device="cpu"),
            _times(input_time, len(nodes), "input_time"),
            kind,
        )
        _warn_if_against_direction(data, sampling.topology, kind, nodes)
        steps = (transform, transform_sampler_output, filter_per_worker)
        super().__init__(data, sampling, len(nodes), *steps, kwargs)

    def _sample(self, positions: torch.Tensor, key: Key) -> Any:
        return self._sampling.around_nodes(self.input_data[positions], key)

    def _add_input_fields(self, batch: Any, metadata: Any) -> None:
        inputs = _store(batch, self.input_data.input_type)
        inputs.input_id, inputs.seed_time = metadata[:2]
        inputs.batch_size = len(inputs.input_id)


class LinkNeighborLoader(NeighborhoodLoader, pyg.LinkNeighborLoader):
    """Batches of input edges, their negatives, and the sampled neighbourhoods of all their ends,
    as PyG's loader of this name gives. Threads, seeds, graphs and GPUs are as in `NeighborLoader`.

    With `hide_links`, a batch's own links and their mirrors are left out of its sample. With
    `check_negatives`, a negative is never an edge, one of the links or a node with itself.
    """

    def __init__(
        self,
        data: Any,
        num_neighbors: Any,
        edge_label_index: Any = None,
        edge_label: Any = None,
        edge_label_time: Any = None,
        replace: bool = False,
        subgraph_type: Any = "directional",
        disjoint: bool = False,
        temporal_strategy: str = "uniform",
        neg_sampling: Any = None,
        neg_sampling_ratio: float | None = None,
        time_attr: str | None = None,
        weight_attr: str | None = None,
        transform: Transform | None = None,
        transform_sampler_output: Transform | None = None,
        is_sorted: bool = False,
        filter_per_worker: bool | None = None,
        neighbor_sampler: Any = None,
        directed: bool = True,
        input_id: Any = None,
        *,
        x: Any = None,
        y: Any = None,
        split: Any = None,
        attributes: Any = None,
        standardize: bool = False,
        amounts: bool = False,
        like: Any = None,
        device: Any = "cpu",
        uva: bool = False,
        hide_links: bool = False,
        check_negatives: bool = False,
        **kwargs: Any,
    ) -> None:
        check_options(kwargs | {"neighbor_sampler": neighbor_sampler})
        if (edge_label_time is None) != (time_attr is None):
            raise InputError("Sampling by time needs both edge_label_time and time_attr.")
        self.neg_sampling = rule = _negative_rule(neg_sampling, neg_sampling_ratio)
        if rule is not None and rule.is_triplet() and edge_label is not None:
            raise InputError(
                "edge_label cannot go with triplets. Leave it out, and use the batch's src_index, "
                "dst_pos_index and dst_neg_index."
            )
        subgraph = subgraph_type if directed else "induced"
        rules = (replace, subgraph, disjoint, temporal_strategy, time_attr, weight_attr)
        choice = NodeChoice(x, y, split, attributes, standardize, amounts, like)
        sampling = neighbor_sampler or PygSampling(data, num_neighbors, *rules, choice, device, uva)
        data = _data_of(data, sampling)
        self.link_sampler = sampling
        kind, (source, target) = _input_edges(data, sampling.topology, edge_label_index)
        labels = _one_each(edge_label, len(source), "edge_label")
        if rule is not None and labels is not None and labels.numel() and labels.min() == 0:
            labels = labels + 1  # as in PyG: 0 is kept for the negatives
        self.edge_label_index = edge_label_index
        self.input_data = EdgeSamplerInput(
            _one_each(input_id, len(source), "input_id"),
            torch.as_tensor(source, dtype=torch.int64, device="cpu"),
            torch.as_tensor(target, dtype=torch.int64, device="cpu"),
            labels,
            _times(edge_label_time, len(source), "edge_label_time"),
            kind,
        )
        self._negatives = (
            None if rule is None else SeededNegativeSampling(rule, sampling.topology, kind)
        )
        self._guard = None
        if hide_links or check_negatives:
            asked = (kind, self.input_data, hide_links, check_negatives and rule is not None)
            self._guard = LinkGuard(sampling.sampler, sampling.topology, *asked)
        steps = (transform, transform_sampler_output, filter_per_worker)
        super().__init__(data, sampling, len(source), *steps, kwargs)

    def _sample(self, positions: torch.Tensor, key: Key) -> Any:
        links = self.input_data[positions]
        return self._sampling.around_links(links, key, self._negatives, self._guard)

    def _add_input_fields(self, batch: Any, metadata: Any) -> None:
        kind = self.input_data.input_type
        links = _store(batch, kind)
        links.input_id = metadata[0]
        if self.neg_sampling is None or self.neg_sampling.is_binary():
            links.edge_label_index, links.edge_label, links.edge_label_time = metadata[1:4]
            return
        sources, targets = (_store(batch, end) for end in end_types(kind))
        sources.src_index, targets.dst_pos_index, targets.dst_neg_index = metadata[1:4]
        sources.seed_time = targets.seed_time = metadata[4]
        links.edge_label_index = links.edge_label_time = None


def _data_of(given: Any, sampling: PygSampling) -> Any:
    """What the batches' attributes are cut from."""
    return given if is_data(given) else sampling.topology.data


def _store(batch: Any, kind: Any) -> Any:
    return batch if kind is None else batch[kind]


def _input_nodes(topology: Topology, given: Any) -> tuple[str | None, Array, bool]:
    """The inputs' node type, their indices, and whether they came as a mask."""
    kind = None
    if topology.typed:
        given = (given, None) if isinstance(given, str) else given
        if not (isinstance(given, tuple | list) and len(given) == 2 and isinstance(given[0], str)):
            raise InputError(
                'input_nodes must name a node type of the HeteroData: "paper", or ("paper", nodes).'
            )
        kind, given = given
    if isinstance(given, str) and kind in topology.counts:
        given = named_mask(_store(topology.data, kind), given, "input_nodes")
    count = topology.counts.get(kind, 0)
    nodes = np.arange(count) if given is None else as_array(plain(given), "input_nodes")
    if is_mask := nodes.dtype == bool:
        if is_pandas(given) and isinstance(topology, GraphTopology) and kind in topology.counts:
            rows = row_of_each(given, ids_of(topology.graph, kind), "input_nodes")
            nodes = np.append(nodes, False)[rows]
        if kind in topology.counts and nodes.shape != (count,):
            raise InputError(
                f"input_nodes is a mask of shape {nodes.shape}, but there are {count:,} nodes."
            )
        nodes = np.flatnonzero(nodes)
    return kind, topology.checked_nodes(kind, nodes, "input_nodes"), is_mask


def _input_edges(data: Any, topology: Topology, given: Any) -> tuple[Any, tuple[Array, Array]]:
    kind = None
    if topology.typed:
        if isinstance(given, tuple | list) and all(isinstance(part, str) for part in given):
            given = (given, None)
        if not (isinstance(given, tuple | list) and len(given) == 2):
            given = ((), None)
        kind = data._to_canonical(*given[0]) if isinstance(given[0], tuple | list) else None
        given = given[1]
        if not (isinstance(kind, tuple) and len(kind) == 3):
            raise InputError(
                "edge_label_index must name an edge type of the HeteroData: "
                '("user", "rates", "film"), or (that type, edges).'
            )
    if given is None:
        given = topology.edges_of(kind)
        if given is None:
            which = "" if kind is None else f" of the type {quote(kind)}"
            raise InputError(f"data has no edges{which}. Give them in edge_label_index.")
    return kind, topology.checked_pairs(kind, given, "edge_label_index")


def _negative_rule(rule: Any, ratio: float | None) -> Any:
    if ratio and rule is not None:
        raise InputError("neg_sampling and neg_sampling_ratio are both given. Leave one out.")
    try:
        return NegativeSampling("binary", ratio) if ratio else NegativeSampling.cast(rule)
    except (ValueError, TypeError) as error:
        raise InputError(f"The negatives cannot be drawn as asked: {error}") from None


def _one_each(values: Any, inputs: int, name: str) -> torch.Tensor | None:
    if values is None:
        return None
    tensor = torch.as_tensor(values)
    if tensor.shape[:1] != (inputs,):
        raise InputError(
            f"{name} has shape {tuple(tensor.shape)}, but there are {inputs:,} inputs."
        )
    return tensor


def _times(values: Any, inputs: int, name: str) -> torch.Tensor | None:
    if values is None:
        return None
    checked = checked_times(values, inputs, name, "inputs")
    return values.detach() if torch.is_tensor(values) else torch.tensor(checked)


def _warn_if_against_direction(data: Any, topology: Topology, kind: Any, nodes: Array) -> None:
    if isinstance(topology, GraphTopology) or not isinstance(topology.graph, Graph):
        return  # its own sampler warns
    indptr = topology.graph.incoming().indptr[topology.offset(kind) :]
    if not (indptr[nodes + 1] > indptr[nodes]).any() and any(
        np.isin(as_array(plain(store.edge_index), "edge_index")[0], nodes).any()
        for edge_type, store in edge_stores(data).items()
        if end_types(edge_type)[0] == kind and "edge_index" in store
    ):
        warn(
            "The input nodes have outgoing edges only, and sampling follows the incoming "
            "direction, so it finds no edges. Add the reverse edges, as PyG's ToUndirected does."
        )
