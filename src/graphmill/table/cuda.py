"""Pulls and pushes on GPUs. Keys and results are tensors on the first of them, `_home`.

A push is deduplicated by a sort and a segmented sum. Everything that a call needs is allocated
before any row changes, so running out of memory leaves the table as it was.
"""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from graphmill.base.errors import InputError
from graphmill.base.signals import uninterrupted
from graphmill.kernels.cuda.device import CudaDevice, Tensor
from graphmill.table.cuda_partition import CudaPartition
from graphmill.table.cuda_shard import CudaShard
from graphmill.table.eviction import Hold
from graphmill.table.keys import Bags, Push, as_floats, as_keys, unfit_gradient
from graphmill.table.local import LocalTable
from graphmill.table.optimizers import Optimizer


class CudaTable(LocalTable):
    partition_type = CudaPartition
    partition: CudaPartition

    @property
    def _home(self) -> CudaDevice:
        return self.partition.gpus.gpus[0]

    @contextlib.contextmanager
    def changing(self) -> Iterator[None]:
        with super().changing(), self.partition.gpus.memory():
            yield

    reading = changing

    @contextlib.contextmanager
    def allocating(self, on_all_ranks: bool = False) -> Iterator[None]:
        agreement = self.group.raise_on_all() if on_all_ranks else contextlib.nullcontext()
        with agreement, self.partition.gpus.memory():
            yield

    def as_keys(self, keys: Any) -> Tensor:
        gpu = self._home
        on_gpu = isinstance(keys, gpu.torch.Tensor) and keys.is_cuda
        with self.partition.gpus.memory():
            if on_gpu and keys.dtype in (gpu.torch.int32, gpu.torch.int64):
                return gpu.upload(keys, np.int64)
            return gpu.upload(as_keys(keys).view(np.int64))

    def as_floats(self, values: Any, shape: tuple[int, ...], name: str) -> Tensor:
        gpu = self._home
        if not (isinstance(values, gpu.torch.Tensor) and values.is_floating_point()):
            values = as_floats(values, shape, name)
        if tuple(values.shape) != shape:
            raise InputError(
                f"{name} has shape {tuple(values.shape)}, but must have shape {shape}."
            )
        with self.partition.gpus.memory():
            return gpu.upload(values, np.float32)

    def _split_by_gpu(self, keys: Tensor) -> list[tuple[CudaShard, Tensor]]:
        """Each GPU's shard, with the positions of its keys; None for all of them."""
        shards = self.partition.gpus.shards
        if len(shards) == 1:
            return [(shards[0], None)]
        owners = self._shards_modulo(keys, len(shards))
        return [(shard, (owners == at).nonzero()[:, 0]) for at, shard in enumerate(shards)]

    def _shards_modulo(self, keys: Tensor, among: int) -> Tensor:
        """Each key's shard, modulo a number of GPUs or of ranks."""
        settings, count = self.settings, len(keys)
        owners, by_modulo = self._home.empty(count, np.int64), settings.shard_by == "modulo"
        deal = self._home.kernels("hash_index").deal
        deal(keys, count, settings.shards, by_modulo, among, owners, threads=count)
        return owners

    def pull(self, keys: Tensor, create: bool, bags: Bags | None = None) -> Tensor:
        home, dim = self._home, self.dim
        with self.changing():
            out = home.empty((len(keys), dim), np.float32)
            pooling = None if bags is None else self._pooling(bags)
            parts: list[tuple[Any, ...]] = []
            for shard, mine in self._split_by_gpu(keys):
                own = _part(shard, keys, mine)
                buffers = [out, None]
                if mine is not None:
                    buffers = [gpu.empty((len(own), dim), np.float32) for gpu in (shard.gpu, home)]
                parts.append((shard, mine, own, shard.find(own), *buffers))
            if create and self._create(keys, parts):
                for shard, _, own, rows, *_ in parts:
                    shard.find(own, rows)
            for shard, mine, _, rows, there, here in parts:
                shard.gather(rows, there)
                if mine is not None:
                    out.index_copy_(0, mine, here.copy_(there))
            return out if pooling is None else self._sum_runs(out, None, None, *pooling)

    def _create(self, keys: Tensor, parts: list[Any]) -> bool:
        """Lets the host admit, evict and create, and says whether row numbers may have changed."""
        partition = self.partition
        if partition.usage:
            used = self._home.download(keys).view(np.uint64)
            partition.use(used, partition.index.find(used))
            return True
        absent = [shard.gpu.download(own[rows == 0]) for shard, _, own, rows, *_ in parts]
        if len(missing := np.concatenate(absent).view(np.uint64)):
            partition.use(missing, np.zeros(len(missing), np.uint32), numbered=False)
        return bool(len(missing))

    def _pooling(self, bags: Bags) -> tuple[Tensor, Tensor, Tensor]:
        """The scales, bounds and output with which `_sum_runs` pools bags."""
        out = self._home.empty((len(bags), self.dim), np.float32)
        return self._optional(bags.scales), self._home.upload(bags.offsets), out

    def _optional(self, array: Any) -> Tensor:
        return None if array is None or not len(array) else self._home.upload(array)

    def _sum_runs(
        self,
        rows: Tensor,
        order: Tensor,
        sources: Tensor,
        scales: Tensor,
        bounds: Tensor,
        out: Tensor,
    ) -> Tensor:
        """A segmented sum of scaled rows, through two optional indirections."""
        add = self._home.kernels("dedup").sum_runs
        add(rows, self.dim, order, sources, scales, bounds, len(out), out, threads=out.numel())
        return out

    def coalesce(self, push: Push) -> Push:
        with self.partition.gpus.memory():
            return self._summed(push)

    def _summed(self, push: Push) -> Push:
        home, torch = self._home, self._home.torch
        ordered, order = torch.sort(push.keys, stable=True)
        keys, run, repeats = torch.unique_consecutive(
            ordered, return_inverse=True, return_counts=True
        )
        bounds = home.zeros(len(keys) + 1, np.int64)
        bounds[1:] = repeats.cumsum(0)
        given = self._optional(push.sources), self._optional(push.scales)
        sums = home.empty((len(keys), self.dim), np.float32)
        self._sum_runs(push.gradients, order, *given, bounds, sums)
        if len(unfit := keys[~sums.square().sum(1).isfinite()]):
            raise unfit_gradient(int(unfit[0]) % 2**64)
        if push.repeats is not None:
            repeats = repeats.zero_().index_add_(0, run, home.upload(push.repeats)[order])
        if push.events is None:
            return Push(keys, sums, None, repeats)
        ordered = home.upload(push.events)[order]
        events = home.zeros((len(keys), 3), np.float64).index_add_(0, run, ordered)
        events[:, 2] = ordered[bounds[1:] - 1, 2]  # the last slot counts
        return Push(keys, sums, events, repeats)

    def push(
        self, push: Push, releasing: Sequence[Hold | None] = (), optimizer: Optimizer | None = None
    ) -> None:
        with self.changing():
            partition = self.partition
            optimizer = optimizer or partition.optimizer
            summed, steps, skipped = self._summed(push), [], 0
            for shard, mine in self._split_by_gpu(summed.keys):
                keys, sums, events, repeats = (_part(shard, each, mine) for each in summed[:4])
                rows = shard.find(keys)
                skipped += int((repeats * (rows == 0)).sum())
                steps.append((shard, keys, rows, sums, events))
            with uninterrupted():
                for shard, *given in steps:
                    shard.step(optimizer, partition.counters["pushes"], *given)
                partition.counters["pushes"] += 1
                partition.counters["skipped"] += skipped
            partition.release(releasing)

    def unique(self, keys: Tensor, counting: bool) -> tuple[Tensor, Tensor, Tensor]:
        return keys.unique(return_inverse=True, return_counts=True)

    def owners(self, keys: Tensor) -> Tensor:
        return self._shards_modulo(keys, self.group.size)

    def repeat(self, keys: Tensor, counts: Tensor) -> Tensor:
        return keys.repeat_interleave(counts)

    def expand(self, rows: Tensor, order: Tensor, inverse: Tensor, bags: Bags | None) -> Tensor:
        home = self._home
        arrival = home.empty(len(order), np.int64).index_copy_(0, order, home.arange(len(order)))
        if bags is None:
            return rows[arrival[inverse]]
        return self._sum_runs(rows, None, arrival[inverse], *self._pooling(bags))


def _part(shard: CudaShard, tensor: Tensor, positions: Tensor) -> Tensor:
    return tensor if tensor is None or positions is None else shard.gpu.upload(tensor[positions])
