"""The pulls and pushes of `spread.py` for a group on GPUs. Repeats are merged on the GPU, and
keys, rows and gradients travel as its tensors. The host learns only how many go to each rank.
"""

from typing import Any

import numpy as np

from graphmill.base.arrays import Array
from graphmill.distributed.group import Group
from graphmill.kernels.cuda.device import Tensor
from graphmill.table.gpu_table import _CudaTable, as_push
from graphmill.table.keys import Bags, Push
from graphmill.table.spread import _SpreadTable


class _SpreadCudaTable(_SpreadTable):
    _local: _CudaTable

    def _keys(self, keys: Any) -> Tensor:
        return self._local._keys(keys)

    def _floats(self, values: Any, shape: tuple[int, ...], name: str) -> Tensor:
        return self._local._floats(values, shape, name)

    def _memory(self) -> Any:
        return self._local._contents.gpus.memory()

    def _by_owner(self, keys: Tensor) -> tuple[Tensor, Array]:
        """The order in which the keys travel, and how many go to each rank."""
        gpu, size = self._local._home, self._group.size
        owners, order = gpu.torch.sort(self._local._owners(keys, size), stable=True)
        return order, np.diff(gpu.download(gpu.torch.searchsorted(owners, gpu.arange(size + 1))))

    def _fetch(self, keys: Tensor, create: bool) -> tuple[Tensor, Tensor]:
        group, local, gpu = self._group, self._local, self._local._home
        counting = create and self._counts_repeats
        with group.raise_on_all(), self._memory():
            distinct, inverse, repeats = keys.unique(return_inverse=True, return_counts=True)
            order, counts = self._by_owner(distinct)
            places = gpu.empty(len(order), np.int64).index_copy_(0, order, gpu.arange(len(order)))
            places = places[inverse]
            asking = [distinct[order], repeats[order] if counting else None]
        received, (asked, repeats) = _send(group, asking, counts)
        if counting:
            local._pull(asked.repeat_interleave(repeats), True)
        rows = local._pull(asked, create and not counting)
        return group.all_to_all(rows, received, counts), places

    def _pull(self, keys: Tensor, create: bool) -> Tensor:
        with self._memory():
            rows, places = self._fetch(keys, create)
            return rows[places]

    def _pull_bags(self, bags: Bags, create: bool) -> Tensor:
        local, gpu = self._local, self._local._home
        with self._memory():
            rows, places = self._fetch(bags.keys, create)
            out = gpu.empty((len(bags), self.dim), np.float32)
            scales, offsets = local._optional(bags.scales), gpu.upload(bags.offsets)
            return local._sum_runs(rows, None, places, scales, offsets, out)

    def _to_owners(self, merged: Push) -> Push:
        with self._group.raise_on_all(), self._memory():
            events = None
            if merged.counts is not None:
                events = self._local._home.torch.stack([*merged.counts, merged.slots], 1)
            order, counts = self._by_owner(merged.keys)
            given = merged.keys, merged.gradients, merged.repeats, events
            sending = [None if each is None else each[order] for each in given]
        with self._memory():
            return as_push(*_send(self._group, sending, counts)[1])


def _send(group: Group, tensors: list[Tensor], counts: Array) -> tuple[Array, list[Tensor]]:
    """Gives how many rows came from each rank, and those rows of each tensor that is not None."""
    received = group.exchange_counts(counts)
    return received, [
        None if each is None else group.all_to_all(each, counts, received) for each in tensors
    ]
