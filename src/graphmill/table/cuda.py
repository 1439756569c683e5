"""Pulls and pushes on GPUs. Keys and results are tensors on the first of them, `_home`.

A push is deduplicated by a sort and a segmented sum. Everything that a call needs is allocated
before any row changes, so running out of memory leaves the table as it was.

Only the host can create rows, but a pull does not wait to learn whether it must. A new row depends
on its key alone, so the pull draws its values, and notes the key. The host creates such rows once
the note has arrived, and before anything else looks at the table.
"""

import contextlib
import functools
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from graphmill.base.errors import InputError
from graphmill.base.signals import uninterrupted
from graphmill.distributed.group import Group
from graphmill.kernels.cuda.device import CudaDevice, Tensor
from graphmill.table.cuda_partition import CudaPartition
from graphmill.table.cuda_shard import AbsentKeys, CudaShard
from graphmill.table.cuda_sums import SegmentedSum
from graphmill.table.eviction import Hold
from graphmill.table.keys import Bags, Push, as_floats, as_keys, unfit_gradient
from graphmill.table.local import LocalTable
from graphmill.table.optimizers import Optimizer
from graphmill.table.settings import TableSettings


class CudaTable(LocalTable):
    partition_type = CudaPartition
    partition: CudaPartition

    def __init__(self, settings: TableSettings, optimizer: Optimizer, group: Group) -> None:
        super().__init__(settings, optimizer, group)
        self._absent: deque[AbsentKeys] = deque()

    @property
    def _home(self) -> CudaDevice:
        return self.partition.gpus.gpus[0]

    @contextlib.contextmanager
    def changing(self, waits: bool = True) -> Iterator[None]:
        with super().changing(), self.partition.gpus.memory():
            self._create_absent(waits)
            yield

    reading = changing

    @contextlib.contextmanager
    def allocating(self, on_all_ranks: bool = False) -> Iterator[None]:
        agreement = self.group.raise_on_all() if on_all_ranks else contextlib.nullcontext()
        with agreement, self.partition.gpus.memory():
            yield

    def row_count(self) -> int:
        with self.changing():
            return super().row_count()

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
        home, dim, partition = self._home, self.dim, self.partition
        # Admission and eviction are the host's to decide, and must see the keys at once.
        defers = create and not partition.usage and self.settings.min_count <= 1
        with self.changing(waits=not defers):
            out = home.empty((len(keys), dim), np.float32)
            pool = None if bags is None else self._pooling(bags)
            parts: list[tuple[Any, ...]] = []
            notes: list[Any] = []
            for shard, mine in self._split_by_gpu(keys):
                own = _part(shard, keys, mine)
                buffers = [out, None]
                if mine is not None:
                    buffers = [gpu.empty((len(own), dim), np.float32) for gpu in (shard.gpu, home)]
                rows, absent = shard.find_with_absent(own) if create else (shard.find(own), None)
                parts.append((shard, mine, own, rows, *buffers))
                notes.append(absent)
            if create and not defers:
                self._use(keys, notes)
                for shard, _, own, rows, *_ in parts:
                    shard.find(own, rows)
            for shard, mine, own, rows, there, here in parts:
                shard.gather(rows, there, own if defers else None)
                if mine is not None:
                    out.index_copy_(0, mine, here.copy_(there))
            self._absent += notes if defers else []
            return out if pool is None else pool(out)

    def _use(self, keys: Tensor, notes: list[AbsentKeys]) -> None:
        """Lets the host admit, evict and create."""
        partition = self.partition
        if partition.usage:
            used = self._home.download(keys).view(np.uint64)
            partition.use(used, partition.index.find(used))
        else:
            self._create(notes)

    def _create_absent(self, waits: bool) -> None:
        """Creates the rows that earlier pulls drew; unless it `waits`, only once some are known."""
        absent = self._absent
        while absent and absent[0].total.has_arrived() and not absent[0].total.result():
            absent.popleft()
        if absent and (waits or absent[0].total.has_arrived()):
            # If memory runs out, these keys are dropped: a later pull draws the same rows again.
            with uninterrupted():
                self._absent = deque()
                self._create(list(absent))

    def _create(self, notes: list[AbsentKeys]) -> None:
        # Sorted, so that row numbers do not depend on the order in which threads ran.
        missing = np.sort(np.concatenate([each.read() for each in notes]))
        if len(missing):
            self.partition.use(missing, np.zeros(len(missing), np.uint32), numbered=False)

    def _pooling(self, bags: Bags) -> Callable[..., Tensor]:
        """What pools rows into bags, given the rows and perhaps their `sources`."""
        home = self._home
        bag_of = home.torch.searchsorted(
            home.upload(bags.offsets[1:]), home.arange(len(bags.keys)), right=True
        )
        sums = SegmentedSum(home, bag_of, len(bags), self.dim, np.float32)
        return functools.partial(sums.of, scales=self._optional(bags.scales))

    def _optional(self, array: Any) -> Tensor:
        return None if array is None or not len(array) else self._home.upload(array)

    def coalesce(self, push: Push) -> Push:
        with self.partition.gpus.memory():
            return self._summed(push)

    def _summed(self, push: Push) -> Push:
        home, torch = self._home, self._home.torch
        ordered, order = torch.sort(push.keys, stable=True)
        keys, run, repeats = torch.unique_consecutive(
            ordered, return_inverse=True, return_counts=True
        )
        given = self._optional(push.sources), self._optional(push.scales)
        adder = SegmentedSum(home, run, len(keys), self.dim, np.float32)
        sums, last = adder.of(push.gradients, order, *given), repeats.cumsum(0) - 1
        if len(unfit := keys[~sums.square().sum(1).isfinite()]):
            raise unfit_gradient(int(unfit[0]) % 2**64)
        if push.repeats is not None:
            repeats = repeats.zero_().index_add_(0, run, home.upload(push.repeats)[order])
        if push.events is None:
            return Push(keys, sums, None, repeats)
        each = home.upload(push.events)
        events = SegmentedSum(home, run, len(keys), 3, np.float64).of(each, order)
        events[:, 2] = each[order[last], 2]  # the last slot counts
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
        return self._pooling(bags)(rows, sources=arrival[inverse])


def _part(shard: CudaShard, tensor: Tensor, positions: Tensor) -> Tensor:
    return tensor if tensor is None or positions is None else shard.gpu.upload(tensor[positions])
