"""PyG's `(FeatureStore, GraphStore)` pair as a `Data` or `HeteroData` whose features stay there."""

import copy
from collections.abc import Collection
from typing import Any

import torch
from torch_geometric import data as pyg
from torch_geometric.index import ptr2index

from graphmill.base.errors import InputError
from graphmill.graph.pyg import end_types


class RemoteRows:
    """One tensor of a PyG feature store, which is asked for each batch's rows."""

    def __init__(self, store: Any, attr: Any, rows: int) -> None:
        self._store, self._attr, self._rows = store, attr, rows

    def __len__(self) -> int:
        return self._rows

    def gather(self, index: Any) -> Any:
        attr = copy.copy(self._attr)
        attr.index = index
        return self._store.get_tensor(attr)

    def to(self, device: Any) -> torch.Tensor:
        return torch.as_tensor(self.gather(None)).to(device)


def is_store_pair(data: Any) -> bool:
    kinds = (pyg.FeatureStore, pyg.GraphStore)
    return isinstance(data, tuple | list) and len(data) == 2 and all(map(isinstance, data, kinds))


def data_of_stores(features: Any, graph: Any, needed_whole: Collection[str | None]) -> Any:
    """The edges are read now, and so are the attributes that sampling needs whole."""
    edge_attrs = {attr.edge_type: attr for attr in graph.get_all_edge_attrs()}
    if not edge_attrs:
        raise InputError("The GraphStore has no edges. Add them with put_edge_index.")
    data = pyg.Data() if None in edge_attrs else pyg.HeteroData()
    counts: dict[Any, int] = {}

    def store_of(kind: Any) -> Any:
        return data if None in edge_attrs else data[kind]

    for kind, attr in edge_attrs.items():
        row, col = map(torch.as_tensor, graph.get_edge_index(attr))
        row = ptr2index(row) if attr.layout.value == "csr" else row
        col = ptr2index(col) if attr.layout.value == "csc" else col
        store_of(kind).edge_index = torch.stack([row, col])
        sizes = attr.size or [int(end.max()) + 1 if len(end) else 0 for end in (row, col)]
        for end, size in zip(end_types(kind), sizes, strict=True):
            counts[end] = max(counts.get(end, 0), size)
    for attr in features.get_all_tensor_attrs():
        kind = None if None in edge_attrs else attr.group_name
        whole = copy.copy(attr)
        whole.index = None
        rows = RemoteRows(features, attr, features.get_tensor_size(whole)[0])
        store_of(kind)[attr.attr_name] = rows.to("cpu") if attr.attr_name in needed_whole else rows
        is_per_edge = kind is None and len(rows) == data.edge_index.shape[1] != counts[None]
        if not (isinstance(kind, tuple) or is_per_edge):
            counts[kind] = max(counts.get(kind, 0), len(rows))
    for kind, count in counts.items():
        store_of(kind).num_nodes = count
    return data
