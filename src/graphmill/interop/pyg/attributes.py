"""Makes a batch's `Data` or `HeteroData`, with every attribute cut down to its nodes and edges."""

import copy
import functools
from typing import Any

import numpy as np
import torch
from torch_geometric.loader.utils import index_select

from graphmill.base.errors import InputError
from graphmill.features.distributed import PartitionedFeatures
from graphmill.features.store import FeatureStore
from graphmill.graph.node_features import NodeFeatures
from graphmill.graph.pyg import edge_stores, label, node_stores, plain
from graphmill.interop.pyg.remote import RemoteRows

# These ask other processes, or the user's own code, so only the caller's thread may read them.
_ELSEWHERE = PartitionedFeatures | RemoteRows
_GATHERED = FeatureStore | NodeFeatures | _ELSEWHERE


class Attributes:
    """Reads `data` anew for each batch, as PyG does, so its attributes may be replaced."""

    def __init__(self) -> None:
        # Kept from batch to batch for the memory that they recycle.
        self._stores: dict[Any, tuple[Any, FeatureStore]] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return Attributes, ()

    def batch(self, data: Any, sampled: Any, threads: int) -> Any:
        """`sampled` is a `SamplerOutput` or a `HeteroSamplerOutput`."""

        def part(name: str, kind: Any) -> Any:
            value = getattr(sampled, name)
            return value if kind is None or value is None else value.get(kind)

        out, nothing = copy.copy(data), self._placed(torch.empty(0, dtype=torch.int64))
        select = functools.partial(self._select, data, threads)
        for (kind, store), into in zip(node_stores(data).items(), out.node_stores, strict=True):
            nodes = nothing if part("node", kind) is None else part("node", kind)
            for key, value in store.items():
                if key == "num_nodes":
                    into.num_nodes = len(nodes)
                elif is_per(store, key, "node"):
                    into[key] = select(kind, store, key, value, nodes)
            into.n_id = into.get("n_id", nodes)
            if part("batch", kind) is not None or kind is None:
                into.batch = part("batch", kind)
            into.num_sampled_nodes = part("num_sampled_nodes", kind)
        for (kind, store), into in zip(edge_stores(data).items(), out.edge_stores, strict=True):
            row, col, edges = (part(name, kind) for name in ("row", "col", "edge"))
            if row is None:
                row = col = edges = nothing
            for key, value in store.items():
                if key == "edge_index":
                    into.edge_index = self._placed(_stacked(row, col), value)
                elif is_per(store, key, "edge"):
                    into[key] = None if edges is None else select(kind, store, key, value, edges)
            into.e_id = into.get("e_id", edges)
            into.num_sampled_edges = part("num_sampled_edges", kind)
        return out

    def _placed(self, indices: torch.Tensor, like: Any = None) -> torch.Tensor:
        return indices if like is None else indices.to(like.device)

    def _select(
        self, data: Any, threads: int, kind: Any, store: Any, key: str, value: Any, index: Any
    ) -> Any:
        if isinstance(value, FeatureStore):
            return torch.as_tensor(value.gather(index, threads=threads))
        if isinstance(value, NodeFeatures) and value.as_stored() is not None:
            value = value.as_stored()
        elif isinstance(value, _GATHERED):
            rows = value.gather(index)
            return torch.from_numpy(rows) if isinstance(rows, np.ndarray) else rows
        if isinstance(value, list | tuple):
            return [value[i] for i in index.tolist()]
        dim = data.__cat_dim__(key, value, store)
        if isinstance(value, np.ndarray) and value.dtype.kind not in "biufc":
            return value.take(index.numpy(), dim)
        if dim != 0 or not can_gather(value):
            return index_select(plain(value), index.to(getattr(value, "device", "cpu")), dim)
        identity = identity_of(value)
        known, rows = self._stores.get((kind, key), (None, None))
        if rows is None or known != identity:
            rows = FeatureStore(value)
            self._stores[kind, key] = identity, rows
        return torch.as_tensor(rows.gather(index, threads=threads))


def can_be_read_ahead(data: Any) -> bool:
    """False where reading must stay in step with the caller's gradients, or its GPU stream."""
    values = [value for store in data.stores for value in store.values()]
    return not any(isinstance(value, _ELSEWHERE) for value in values) and all(
        str(value.device) == "cpu" and not getattr(value, "requires_grad", False)
        for value in values
        if torch.is_tensor(value) or isinstance(value, FeatureStore)
    )


def check_feature_stores(data: Any) -> None:
    for kind, store in (*node_stores(data).items(), *edge_stores(data).items()):
        for key, value in store.items():
            if isinstance(value, _GATHERED) and not (
                is_per(store, key, "node") or is_per(store, key, "edge")
            ):
                raise InputError(
                    f"{label(kind, key)} has {len(value):,} rows, which is the number of neither "
                    "nodes nor edges. PyG cannot count nodes from a FeatureStore: set num_nodes."
                )


def is_per(store: Any, key: str, thing: str) -> bool:
    """Whether an attribute has an entry per "node", or per "edge"."""
    if not isinstance(store[key], _GATHERED):
        return getattr(store, f"is_{thing}_attr")(key)
    fits = [
        each
        for each in (("edge", "node") if "edge" in key else ("node", "edge"))
        if getattr(store, f"num_{each}s", None) == len(store[key])
    ]
    return fits[:1] == [thing]


def identity_of(value: Any) -> tuple[Any, ...]:
    """What tells one array's or tensor's memory from another's."""
    address = value.data_ptr() if torch.is_tensor(value) else value.ctypes.data
    return address, value.shape, value.dtype


def can_gather(value: Any) -> bool:
    if isinstance(value, np.ndarray):
        return value.flags.c_contiguous
    return (
        type(value) in (torch.Tensor, torch.nn.Parameter)
        and value.device.type == "cpu"
        and value.layout == torch.strided
        and value.is_contiguous()
        and not (value.requires_grad or value.is_quantized)
    )


def _stacked(row: torch.Tensor, col: torch.Tensor) -> torch.Tensor:
    """Without a copy, if these are still the two rows of one tensor."""
    base = row._base
    if base is None or base.shape != (2, len(row)):
        return torch.stack([row, col])
    return base if row.is_set_to(base[0]) and col.is_set_to(base[1]) else torch.stack([row, col])
