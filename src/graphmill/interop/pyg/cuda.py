"""Turns a sample on a GPU into a batch there: groups it by type, and gathers its attributes."""

import itertools
from typing import Any, NamedTuple

import numpy as np
import torch
from torch_geometric.loader.utils import index_select

from graphmill.base.arrays import Array
from graphmill.base.errors import InputError, option
from graphmill.features.distributed import PartitionedFeatures
from graphmill.features.store import FeatureStore
from graphmill.graph.node_features import NodeFeatures
from graphmill.interop.pyg.attributes import Attributes, can_gather, identity_of
from graphmill.interop.pyg.topology import Topology
from graphmill.kernels.cuda.device import CudaDevice, Tensor
from graphmill.sampling.batch import Batch
from graphmill.sampling.neighbor import NeighborSampler


class CudaByType:
    """Groups a batch's nodes, or its edges, by type, with a stable sort. It waits once."""

    def __init__(
        self, gpu: CudaDevice, types: Tensor, per_hop: list[int], names: list[Any]
    ) -> None:
        self._gpu, self._names = gpu, names
        self._types, self._order = types.sort(stable=True)
        hop_ends, hops = gpu.upload(np.cumsum(per_hop, dtype=np.int64)), len(per_hop)
        keys = self._types * hops + torch.searchsorted(hop_ends, self._order, right=True)
        bounds = gpu.download(torch.searchsorted(keys, gpu.arange(len(names) * hops + 1)))
        if bounds[-1] < len(types):
            raise InputError(
                "An edge joins other node types than its edge type names, so the graph is damaged. "
                "Make it again from its tables."
            )
        counts = np.diff(bounds).reshape(len(names), hops)
        self.per_hop = dict(zip(names, counts.tolist(), strict=True))
        self._starts = np.append(0, counts.sum(axis=1).cumsum())

    @property
    def ranks(self) -> Tensor:
        """Each one's position among those of its type."""
        gpu, count = self._gpu, len(self._order)
        in_order = gpu.arange(count) - gpu.upload(self._starts)[self._types]
        return gpu.empty(count, np.int64).scatter_(0, self._order, in_order)

    def values(self, values: Tensor, first: Array | None = None) -> dict[Any, Tensor]:
        ordered = values[self._order]
        if first is not None:
            ordered = ordered - self._gpu.upload(first)[self._types]
        return {name: ordered[part] for name, part in self._parts()}

    def pairs(self, pairs: Tensor) -> dict[Any, Tensor]:
        ordered = pairs[:, self._order]
        return {name: ordered[:, part] for name, part in self._parts()}

    def _parts(self) -> list[tuple[Any, slice]]:
        spans = itertools.starmap(slice, itertools.pairwise(self._starts.tolist()))
        return list(zip(self._names, spans, strict=True))


def grouped_by_type(
    gpu: CudaDevice, topology: Topology, batch: Batch
) -> tuple[CudaByType, CudaByType]:
    """A batch's nodes, and its edges."""
    node_types = torch.searchsorted(gpu.upload(topology.first_node[1:]), batch.nodes, right=True)
    edge_types = batch.edge_types
    if edge_types is None:
        edge_types = gpu.zeros(batch.edge_index.shape[1], np.int64)
    if (relations := topology.relation_table) is not None:
        edge_types = gpu.upload(relations)[edge_types, *node_types[batch.edge_index]]
    return (
        CudaByType(gpu, node_types, batch.nodes_per_hop, list(topology.counts)),
        CudaByType(gpu, edge_types, batch.edges_per_hop, topology.edge_types),
    )


class _Copy(NamedTuple):
    # Kept, so that no other value can have its address.
    source: Any
    version: int
    # None once the source has been written to.
    rows: Any


class CudaAttributes(Attributes):
    """Values in host memory are copied to the GPU, or pinned, when they are first asked for. Those
    that may differ from such a copy are gathered on the host, and their rows uploaded."""

    def __init__(self, sampler: NeighborSampler) -> None:
        super().__init__()
        self._sampler, self._copies = sampler, dict[Any, _Copy]()

    def __reduce__(self) -> tuple[Any, ...]:
        return CudaAttributes, (self._sampler,)

    @property
    def _gpu(self) -> Any:
        """The sampler's, which in another process may be another GPU."""
        return self._sampler.core.backend().gpu

    def _placed(self, indices: Tensor, like: Any = None) -> Tensor:
        return self._gpu.upload(indices)

    def _select(
        self, data: Any, threads: int, kind: Any, store: Any, key: str, value: Any, index: Any
    ) -> Any:
        gpu = self._gpu
        if isinstance(value, NodeFeatures) and value.as_stored() is not None:
            value = value.as_stored()
        if gpu.holds(value):
            return index_select(value, index, data.__cat_dim__(key, value, store))
        if isinstance(value, FeatureStore | PartitionedFeatures):
            return gpu.upload(value.gather(index))
        is_by_row = _can_copy(value) and data.__cat_dim__(key, value, store) == 0
        if is_by_row and (copy := self._copy_of(kind, key, value)) is not None:
            return copy.index_select(0, index) if gpu.holds(copy) else copy.gather(index)
        rows = super()._select(data, threads, kind, store, key, value, index.cpu())
        if not torch.is_tensor(rows):
            return rows
        if rows.layout != torch.strided:
            return rows.to(gpu.name)
        return (
            gpu.empty(rows.shape, rows.dtype).copy_(rows)
            if rows.requires_grad
            else gpu.upload(rows)
        )

    def _copy_of(self, kind: Any, key: str, value: Any) -> Any:
        known, version = self._copies.get((kind, key)), getattr(value, "_version", 0)
        if known is None or identity_of(known.source) != identity_of(value):
            known = None
            self._copies.pop((kind, key), None)  # to free the old copy first
            self._copies[kind, key] = _Copy(value, version, self._copied(key, value))
        elif known.version != version:
            self._copies[kind, key] = _Copy(value, version, None)
        return self._copies[kind, key].rows

    def _copied(self, key: str, value: Any) -> Any:
        gpu = self._gpu
        if self._sampler.uva and value.nbytes:
            return FeatureStore(value, device=gpu.name)
        remedy = f"Pass {option('uva', True)}, or make it a FeatureStore with a cache."
        with gpu.memory_for(f"the attribute {key}", remedy, value.nbytes):
            return gpu.upload(value)


def _can_copy(value: Any) -> bool:
    """Whether a write to the value would be noticed, or cannot happen."""
    if isinstance(value, np.ndarray):
        return can_gather(value) and value.dtype.kind in "biufc" and not value.flags.writeable
    return can_gather(value) and not value.is_inference()
