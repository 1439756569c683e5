"""One GPU's part of a table: its index, rows and state. Arguments are tensors on that GPU."""

import math
from typing import Any, NamedTuple

import numpy as np

from graphmill.base.arrays import Array
from graphmill.base.rng import rng_key
from graphmill.kernels.cuda.device import CudaDevice, Download, Tensor
from graphmill.kernels.cuda.launcher import WARP
from graphmill.table.memory import RowAllocator
from graphmill.table.optimizers import ClickRule, Optimizer
from graphmill.table.settings import TableSettings

_RULES = ("SGD", "Adagrad", "Adam", "FTRL")


class AbsentKeys(NamedTuple):
    """The keys of a pull that had no rows: so many, from the start of `keys`."""

    gpu: CudaDevice
    keys: Tensor
    total: Download

    def read(self) -> Array:
        (total,) = self.total.result()
        found = self.gpu.download(self.keys[:total]) if total else np.empty(0, np.int64)
        return found.view(np.uint64)


class CudaShard:
    def __init__(self, gpu: CudaDevice, settings: TableSettings, optimizer: Optimizer) -> None:
        self.gpu, self._settings, self.allocator = gpu, settings, RowAllocator()
        self._rng_key, self.columns, width = rng_key(settings.seed, "rows"), {}, 0
        for name, _, shape in optimizer._state(settings.dim):
            self.columns[name] = slice(width, width := width + math.prod(shape))
        self._scale = 0.0 if isinstance(optimizer, ClickRule) else settings.initial_scale
        self.slots = gpu.zeros((16, 2), np.int64)
        self.values = gpu.zeros((1, settings.dim), settings.dtype)
        # Counts of shows outgrow float32.
        self.state = gpu.zeros((1, width), "f8" if isinstance(optimizer, ClickRule) else "f4")
        # The rows stepped since the host last asked.
        self.changed = gpu.zeros(1, np.uint8)

    def _kernels(self, file: str) -> Any:
        constants: dict[str, Any] = {"VALUE": np.dtype(self._settings.dtype)}
        if file == "table_rows":
            constants["DIM"] = self._settings.dim
        return self.gpu.kernels(file, **({} if file == "hash_index" else constants))

    def reserve(self, count: int) -> None:
        """Room for `count` more keys. Running out of memory leaves every array usable."""
        end = self.allocator.end_after(count)
        for name in ("values", "state", "changed"):
            if len(old := getattr(self, name)) < end:
                grown = self.gpu.zeros((max(end, len(old) * 3 // 2), *old.shape[1:]), old.dtype)
                grown[: len(old)] = old
                setattr(self, name, grown)
        if (wanted := 2 * (len(self.allocator) + count)) > len(self.slots):
            self.slots = self.refilled(1 << (wanted - 1).bit_length())

    def refilled(self, size: int, without: Tensor = None) -> Tensor:
        """A new index of this one's entries, less some rows."""
        slots, dropped = self.gpu.zeros((size, 2), np.int64), None
        if without is not None:
            dropped = self.gpu.zeros(len(self.values), np.uint8).index_fill_(0, without, 1)
        count = len(self.slots)
        self._kernels("hash_index").refill(
            slots, size - 1, self.slots, count, dropped, threads=count
        )
        return slots

    def find(self, keys: Tensor, rows: Tensor = None) -> Tensor:
        count, mask = len(keys), len(self.slots) - 1
        rows = self.gpu.empty(count, np.int64) if rows is None else rows
        find = self._kernels("hash_index").find
        find(self.slots, mask, keys, count, rows, None, None, threads=count)
        return rows

    def find_with_absent(self, keys: Tensor) -> tuple[Tensor, AbsentKeys]:
        gpu, count, mask = self.gpu, len(keys), len(self.slots) - 1
        rows, absent = (gpu.empty(count, np.int64) for _ in range(2))
        total = gpu.zeros(1, np.int64)
        find = self._kernels("hash_index").find
        find(self.slots, mask, keys, count, rows, absent, total, threads=count)
        return rows, AbsentKeys(gpu, absent, gpu.start_download(total))

    def insert(self, keys: Tensor, rows: Tensor) -> None:
        count, mask = len(keys), len(self.slots) - 1
        self._kernels("hash_index").insert(self.slots, mask, keys, rows, count, threads=count)

    def create(self, keys: Tensor, rows: Tensor) -> None:
        count, draw = len(keys), self._kernels("table_rows").draw_rows
        threads = count * self._settings.dim
        draw(self._rng_key, keys, rows, count, self._scale, self.values, threads=threads)
        self.state.index_fill_(0, rows, 0)

    def gather(self, rows: Tensor, out: Tensor = None, keys: Tensor = None) -> Tensor:
        """With the rows' `keys`, one that is absent reads as what `create` will make."""
        count, dim = len(rows), self._settings.dim
        out = self.gpu.empty((count, dim), np.float32) if out is None else out
        threads = count * (dim if dim % 4 else dim // 4)
        new = (keys, self._rng_key, self._scale)
        self._kernels("table_rows").gather(self.values, rows, count, *new, out, threads=threads)
        return out

    def step(
        self,
        optimizer: Optimizer,
        push: int,
        keys: Tensor,
        rows: Tensor,
        sums: Tensor,
        events: Tensor,
    ) -> None:
        kernels, count, rule = self._kernels("table_steps"), len(keys), optimizer._rule()
        rounding = rng_key(self._settings.seed, "rounding", push)
        held = (self.values, self._settings.dim, self.state)
        if isinstance(optimizer, ClickRule):
            given = (self.changed, keys, rows, sums, events, count, rounding, self._rng_key)
            kernels.step_click_rule(*held, *given, *rule, threads=WARP * count)
            return
        numbers = (_RULES.index(type(optimizer).__name__), *(*rule, 0.0, 0.0, 0.0)[:5])
        stepped = (self.state.shape[1], self.changed, keys, rows, sums, count, rounding, *numbers)
        kernels.step(*held, *stepped, threads=WARP * count)
