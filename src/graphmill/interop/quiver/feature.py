"""Quiver's `Feature`, on a `FeatureStore`."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from graphmill.base import sharing
from graphmill.base.errors import InputError, quote
from graphmill.base.settings import parse_size
from graphmill.interop.quiver.topology import CSRTopo
from graphmill.sampling.features import FeatureStore

_POLICIES = ("device_replicate", "p2p_clique_replicate")


class Feature:
    """Rows by node, read with `feature[ids]` as tensors on the CPU.

    Rows in memory are read where they lie. Of a mapped file, the `device_cache_size` bytes of
    highest degree are kept in memory.
    """

    def __init__(
        self,
        rank: int,
        device_list: Sequence[int],
        device_cache_size: int | str = 0,
        cache_policy: str = "device_replicate",
        csr_topo: CSRTopo | None = None,
    ) -> None:
        parse_size(device_cache_size, "device_cache_size")
        if cache_policy not in _POLICIES:
            raise InputError(
                f"cache_policy is {quote(cache_policy)}, but must be {' or '.join(_POLICIES)}."
            )
        self.rank, self.device_list, self.device_cache_size = rank, device_list, device_cache_size
        self.cache_policy, self.csr_topo = cache_policy, csr_topo
        self._store: FeatureStore | None = None

    def from_cpu_tensor(self, cpu_tensor: Any) -> None:
        """Takes a tensor or array, which is not copied, or the path of a .npy file."""
        store, degrees = FeatureStore(cpu_tensor), None
        if self.csr_topo is not None:
            if (isolated := len(store) - self.csr_topo.node_count) < 0:
                raise InputError(
                    f"The features have {len(store):,} rows, but csr_topo has "
                    f"{self.csr_topo.node_count:,} nodes. Give a row for each node."
                )
            degrees = np.pad(self.csr_topo._graph.outgoing().degrees(), (0, isolated))
        if sharing.is_mapped_file(store._bytes()):
            store = FeatureStore(cpu_tensor, cache_size=self.device_cache_size, cache_by=degrees)
        self._store = store

    def __getitem__(self, node_idx: Any) -> torch.Tensor:
        return torch.as_tensor(self._filled()[node_idx])

    def __len__(self) -> int:
        return len(self._filled())

    @property
    def shape(self) -> torch.Size:
        return torch.Size(self._filled().shape)

    def size(self, dim: int | None = None) -> Any:
        return self.shape if dim is None else self.shape[dim]

    def dim(self) -> int:
        return len(self.shape)

    def _filled(self) -> FeatureStore:
        if self._store is None:
            raise InputError("This Feature has no rows yet. Call from_cpu_tensor first.")
        return self._store
