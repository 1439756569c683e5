"""A table's index and rows on GPUs, behind the interfaces of `HashIndex` and `RowStore`.

Admission, eviction, expiry and saving therefore run on the host, by copying keys and row numbers.
Row r of GPU g is row r * GPUs + g to the host, and 0 stays the absent row.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

import numpy as np

from graphmill.base.arrays import Array
from graphmill.base.errors import option
from graphmill.kernels.cuda.device import Tensor, get_device
from graphmill.table.cuda_shard import CudaShard
from graphmill.table.optimizers import ClickRule, Optimizer
from graphmill.table.partition import FREE, TablePartition
from graphmill.table.settings import TableSettings


class CudaShards:
    """A shard for each GPU. To the host, this is also the allocator of their rows."""

    def __init__(self, settings: TableSettings, optimizer: Optimizer) -> None:
        self.settings = settings
        self.gpus = [get_device(device) for device in settings.gpus()]
        with self.memory():
            self.shards = [CudaShard(gpu, settings, optimizer) for gpu in self.gpus]

    @contextlib.contextmanager
    def memory(self) -> Iterator[None]:
        """Turns a lack of memory into an error that names the fullest GPU."""
        try:
            yield
        except self.gpus[0].torch.OutOfMemoryError:
            fullest = min(self.gpus, key=lambda gpu: gpu.free_memory())
            smaller = f"{option('dtype', 'float16')} or {option('device', 'cpu')}"
            with fullest.memory_for("the table", f"Use more GPUs, a budget, {smaller}."):
                raise

    def of_keys(self, keys: Array) -> Array:
        return self.settings.shard_of(keys) % len(self.gpus)

    def split(self, owners: Array, *arrays: Array) -> list[tuple[CudaShard, Array, list[Tensor]]]:
        """For each GPU: its shard, its positions, and its part of each array, uploaded."""
        parts = []
        for number, shard in enumerate(self.shards):
            mine = np.flatnonzero(owners == number)
            taken = [each[mine] for each in arrays]
            taken = [each.view(np.int64) if each.dtype == np.uint64 else each for each in taken]
            parts.append((shard, mine, [shard.gpu.upload(each) for each in taken]))
        return parts

    def by_row(self, rows: Array, *arrays: Array) -> list[tuple[CudaShard, Array, list[Tensor]]]:
        """`split`, with each GPU's own row numbers before the arrays."""
        own, owners = np.divmod(rows.astype(np.int64), len(self.gpus))
        return self.split(owners, own, *arrays)

    def to_host(self, shard: CudaShard, rows: Tensor) -> Array:
        own = shard.gpu.download(rows)
        return np.where(own, own * len(self.gpus) + self.shards.index(shard), 0).astype(np.uint32)

    @property
    def end(self) -> int:
        return len(self.shards) * max(shard.allocator.end for shard in self.shards)

    def give_back(self, rows: Array) -> None:
        own, owners = np.divmod(rows, len(self.shards))
        for number, shard in enumerate(self.shards):
            shard.allocator.give_back(own[owners == number])


class CudaHashIndex:
    def __init__(self, gpus: CudaShards) -> None:
        self._gpus, self._count = gpus, 0

    def __len__(self) -> int:
        return self._count

    @property
    def nbytes(self) -> int:
        return sum(shard.slots.nbytes for shard in self._gpus.shards)

    def find(self, keys: Array) -> Array:
        rows = np.empty(len(keys), np.uint32)
        for shard, mine, (own,) in self._gpus.split(self._gpus.of_keys(keys), keys):
            rows[mine] = self._gpus.to_host(shard, shard.find(own))
        return rows

    def insert(self, keys: Array, rows: Array) -> None:
        for shard, _, (own_rows, own_keys) in self._gpus.by_row(rows, keys):
            shard.insert(own_keys, own_rows)
        self._count += len(keys)

    def remove(self, keys: Array) -> None:
        """Rebuilds each index, which a GPU does in one pass."""
        parts = [part for part in self._gpus.by_row(self.find(keys)) if len(part[1])]
        built = [shard.refilled(len(shard.slots), rows) for shard, _, (rows,) in parts]
        for (shard, _, _), slots in zip(parts, built, strict=True):
            shard.slots = slots
        self._count -= len(keys)

    def entries(self, wanted: Array | None = None) -> tuple[Array, Array]:
        found = []
        for shard in self._gpus.shards:
            used = shard.slots[shard.slots[:, 1] != 0]
            keys = shard.gpu.download(used[:, 0]).view(np.uint64)
            found.append((keys, self._gpus.to_host(shard, used[:, 1])))
        keys, rows = map(np.concatenate, zip(*found, strict=True))
        return (keys, rows) if wanted is None else (keys[wanted[rows]], rows[wanted[rows]])


class CudaRowStore:
    def __init__(self, gpus: CudaShards, optimizer: Optimizer) -> None:
        self._gpus, first = gpus, gpus.shards[0]
        self._state_type = np.dtype(optimizer._state(gpus.settings.dim))
        self.row_bytes = first.values[0].nbytes + first.state[0].nbytes
        self._has_vectors = isinstance(optimizer, ClickRule)

    def nbytes(self, rows: int) -> int:
        return sum(shard.values.nbytes + shard.state.nbytes for shard in self._gpus.shards)

    def files(self) -> list[Any]:
        return []

    def create(self, keys: Array, rows: Array) -> None:
        for shard, _, (own_rows, own_keys) in self._gpus.by_row(rows, keys):
            shard.create(own_keys, own_rows)

    def release(self, rows: Array) -> None:
        """On a GPU, a row has room for its vector from the start."""

    def read(self, rows: Array) -> Array:
        out = np.empty((len(rows), self._gpus.settings.dim), np.float32)
        for shard, mine, (own,) in self._gpus.by_row(rows):
            out[mine] = shard.gpu.download(shard.gather(own))
        return out

    def write(self, rows: Array, values: Array) -> None:
        stored = values.astype(self._gpus.settings.dtype)
        for shard, _, (own, given) in self._gpus.by_row(rows, stored):
            shard.values.index_copy_(0, own, given)
        if self._has_vectors:
            filled = rows[values[:, 1:].any(axis=1)]
            self.write_state(filled, "has_vector", np.ones(len(filled), bool))

    def read_state(self, rows: Array, name: str) -> Array:
        field = self._state_type[name]
        out = np.empty((len(rows), *field.shape), field.base)
        for shard, mine, (own,) in self._gpus.by_row(rows):
            found = shard.gpu.download(shard.state[:, shard.columns[name]][own])
            out[mine] = found.reshape(len(mine), *field.shape)
        return out

    def write_state(self, rows: Array, name: str, values: Array) -> None:
        columns = values if values.ndim == 2 else values[:, None]
        wide = columns.astype(np.float64 if self._has_vectors else np.float32)
        for shard, _, (own, given) in self._gpus.by_row(rows, wide):
            shard.state[:, shard.columns[name]].index_copy_(0, own, given)
            if name == "has_vector":
                shard.values[:, 1:].index_fill_(0, own[given[:, 0] == 0], 0)


class CudaPartition(TablePartition):
    def _make_parts(self, optimizer: Optimizer) -> tuple[Any, Any, Any]:
        self.gpus = CudaShards(self.settings, optimizer)
        return CudaHashIndex(self.gpus), CudaRowStore(self.gpus, optimizer), self.gpus

    def reserve(self, count: int) -> None:
        """Room is made as keys come, since it is not yet known on which GPUs they fall."""

    def _take_rows(self, keys: Array) -> Array:
        shards, owners = self.gpus.shards, self.gpus.of_keys(keys)
        counts = np.bincount(owners, minlength=len(shards)).tolist()
        for shard, count in zip(shards, counts, strict=True):
            shard.reserve(count)
        ends = (
            shard.allocator.end_after(count) for shard, count in zip(shards, counts, strict=True)
        )
        self._reserve_marks(len(shards) * max(ends))
        rows = np.empty(len(keys), np.uint32)
        for number, shard in enumerate(shards):
            rows[owners == number] = shard.allocator.take(counts[number]) * len(shards) + number
        return rows

    def changes(self) -> tuple[Array, Array]:
        for shard in self.gpus.shards:
            rows = self.gpus.to_host(shard, shard.changed.nonzero()[:, 0])
            self.mark_changed(rows[self._marks.array[rows] != FREE])
            shard.changed.zero_()
        return super().changes()

    def mark_saved(self, save_id: str) -> None:
        for shard in self.gpus.shards:
            shard.changed.zero_()
        super().mark_saved(save_id)
