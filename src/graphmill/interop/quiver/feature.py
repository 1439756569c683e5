"""Quiver's `Feature`, on a `FeatureStore`."""

from collections.abc import Sequence, Sized
from typing import Any

import numpy as np
import torch

from graphmill.base.errors import InputError, quote
from graphmill.base.settings import parse_size
from graphmill.features.store import FeatureStore
from graphmill.interop.arguments import check_choice
from graphmill.interop.quiver.topology import CSRTopo
from graphmill.kernels.cuda.device import has_gpu


class Feature:
    """Rows by node, read with `feature[ids]` as tensors on the GPU `rank`.

    The `device_cache_size` bytes of highest degree lie on the GPU, and the rest in pinned host
    memory. In another process, the GPU is the one that is current there at first use.

    Without a GPU, or with an empty `device_list`, the tensors are on the CPU, and only a mapped
    file has a cache.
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
        check_choice("cache_policy", cache_policy, "device_replicate", "p2p_clique_replicate")
        if not isinstance(device_list, Sized):
            raise InputError(f"device_list is {quote(device_list)}, but must be a list, as in [0].")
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
        device = f"cuda:{self.rank}" if len(self.device_list) and has_gpu() else "cpu"
        if device != "cpu" or store.rows.is_mapped():
            size = self.device_cache_size
            store = FeatureStore(cpu_tensor, cache_size=size, cache_by=degrees, device=device)
        self._store = store

    def __getitem__(self, node_idx: Any) -> torch.Tensor:
        return torch.as_tensor(self._filled()[node_idx])

    def __len__(self) -> int:
        return len(self._filled())

    @property
    def shape(self) -> torch.Size:
        """The number of rows, and then the shape of one."""
        return torch.Size(self._filled().shape)

    def size(self, dim: int | None = None) -> Any:
        """`shape`, or one entry of it."""
        return self.shape if dim is None else self.shape[dim]

    def dim(self) -> int:
        """The number of dimensions."""
        return len(self.shape)

    def __repr__(self) -> str:
        return f"<Feature: {'no rows yet' if self._store is None else self._store}>"

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if self._store is not None:
            self._store.follow_current_gpu()

    def _filled(self) -> FeatureStore:
        if self._store is None:
            raise InputError("This Feature has no rows yet. Call from_cpu_tensor first.")
        return self._store
