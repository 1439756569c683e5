"""PyG's Lightning data modules, with graphmill's loaders in them."""

from typing import Any

import torch
from torch_geometric.data import HeteroData, lightning
from torch_geometric.sampler import BaseSampler

from graphmill.graph.graph import Graph
from graphmill.interop.pyg.inputs import take_choice
from graphmill.interop.pyg.loaders import LinkNeighborLoader, NeighborLoader


class _SharedSampling(BaseSampler):
    """Stands where PyG keeps its sampler, and holds ours once the first loader has built it.

    It takes no arguments, so PyG hands all of them on to the loaders. PyG copies it if evaluation
    has settings of its own, which is before any is built.
    """

    sampling: Any = None

    def sample_from_nodes(self, index: Any, **options: Any) -> Any:
        return self.sampling.sample_from_nodes(index)

    def sample_from_edges(self, index: Any, neg_sampling: Any = None) -> Any:
        return self.sampling.sample_from_edges(index, neg_sampling)


def _as_data(data: Any, options: dict[str, Any]) -> Any:
    """A `Graph` goes through `to_pyg`, whose arguments are taken out of `options`."""
    return data.to_pyg(**vars(take_choice(options))) if isinstance(data, Graph) else data


def _with_our_sampler(name: str, options: dict[str, Any]) -> dict[str, Any]:
    if options.get("loader", "neighbor") not in ("neighbor", "link_neighbor") or options.get(name):
        return options
    return {"pin_memory": torch.accelerator.is_available(), **options, name: _SharedSampling()}


class LightningNodeData(lightning.LightningNodeData):
    """As PyG's class of this name. Its neighbour loader is graphmill's."""

    def __init__(self, data: Any, *inputs: Any, **options: Any) -> None:
        data = _as_data(data, options)
        super().__init__(data, *inputs, **_with_our_sampler("node_sampler", options))

    def dataloader(
        self,
        input_nodes: Any,
        input_time: Any = None,
        input_id: Any = None,
        node_sampler: Any = None,
        **options: Any,
    ) -> Any:
        if not isinstance(node_sampler, _SharedSampling):
            return super().dataloader(input_nodes, input_time, input_id, node_sampler, **options)
        if input_nodes is None and isinstance(self.data, HeteroData):  # all of the trained type
            trained = self.input_train_nodes
            input_nodes = trained[0] if isinstance(trained, tuple | list) else trained
        loader = NeighborLoader(
            self.data,
            input_nodes=input_nodes,
            input_time=input_time,
            input_id=input_id,
            neighbor_sampler=node_sampler.sampling,
            **options,
        )
        node_sampler.sampling = loader.node_sampler
        return loader


class LightningLinkData(lightning.LightningLinkData):
    """As PyG's class of this name, with `LinkNeighborLoader`."""

    def __init__(self, data: Any, *inputs: Any, **options: Any) -> None:
        data = _as_data(data, options)
        super().__init__(data, *inputs, **_with_our_sampler("link_sampler", options))

    def dataloader(
        self,
        input_edges: Any,
        input_labels: Any = None,
        input_time: Any = None,
        input_id: Any = None,
        link_sampler: Any = None,
        **options: Any,
    ) -> Any:
        if not isinstance(link_sampler, _SharedSampling):
            inputs = (input_edges, input_labels, input_time, input_id)
            return super().dataloader(*inputs, link_sampler, **options)
        loader = LinkNeighborLoader(
            self.data,
            edge_label_index=input_edges,
            edge_label=input_labels,
            edge_label_time=input_time,
            input_id=input_id,
            neighbor_sampler=link_sampler.sampling,
            **options,
        )
        link_sampler.sampling = loader.link_sampler
        return loader
