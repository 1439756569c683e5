"""A table's values and optimiser state, by row number. Nothing here knows the index."""

import functools

import numpy as np

from graphmill.base.arrays import CACHE_LINE, Array, aligned_empty, read_only
from graphmill.base.rng import rng_key
from graphmill.base.threads import parallel_map, spans
from graphmill.kernels import cpu
from graphmill.table.keys import Bags, Push
from graphmill.table.memory import GrowableArray, RowAllocator
from graphmill.table.optimizers import ClickRule, Optimizer
from graphmill.table.settings import TableSettings
from graphmill.table.tasks import fixed_width, in_parallel, task_count

# A thread's output beyond this would only push the rows, which a push needs next, out of the cache.
CACHE_BYTES = 1 << 22


@functools.lru_cache(maxsize=64)
def _rule_of(optimizer: Optimizer, dtype: type) -> Array:
    return np.array(optimizer._rule(), dtype)


class RowStore:
    def __init__(self, settings: TableSettings, optimizer: Optimizer) -> None:
        self._settings = settings
        self._state_type = np.dtype(optimizer._state(settings.dim))
        self._rng_key = rng_key(settings.seed, "rows")
        self._values, self._state = self._make_arrays()
        self._fixed = fixed_width(self._values.array.shape[1])

    def _make_arrays(self) -> tuple[GrowableArray, GrowableArray]:
        settings = self._settings
        return (
            GrowableArray(settings.dtype, (settings.dim,), settings.mapped_in),
            GrowableArray(np.float32, (self._state_type.itemsize // 4,), settings.mapped_in),
        )

    @property
    def row_bytes(self) -> int:
        return self._values.row_bytes + self._state.row_bytes

    def nbytes(self, rows: int) -> int:
        return rows * self.row_bytes

    def reserve(self, end: int) -> None:
        self._values.reserve(end)
        self._state.reserve(end)

    def files(self) -> list[GrowableArray]:
        return [] if self._settings.mapped_in is None else [self._values, self._state]

    def create(self, keys: Array, rows: Array) -> None:
        scale = self._settings.initial_scale
        self._draw(keys, rows, -scale, scale)
        self._state.array[rows] = 0

    def _draw(self, keys: Array, rows: Array, low: float, high: float) -> None:
        def draw_span(span: slice) -> None:
            values, piece = self.bits(), np.zeros(16, np.float32)
            drawn = read_only(keys[span])
            cpu.table_rows.draw_rows(self._rng_key, drawn, rows[span], low, high, values, piece)

        in_parallel(draw_span, len(keys), self._settings.threads)

    def release(self, rows: Array) -> None:
        """Frees what removed rows hold outside these arrays."""

    def read(self, rows: Array) -> Array:
        out = aligned_empty(len(rows), self._settings.dim)
        in_parallel(
            lambda span: self.read_into(rows[span], out[span]), len(rows), self._settings.threads
        )
        return out

    def read_into(self, rows: Array, out: Array) -> None:
        past_cache = out.nbytes >= CACHE_BYTES and out.shape[1] == self._fixed
        past_cache = past_cache and out.ctypes.data % CACHE_LINE == 0
        cpu.table_rows.gatherer(self._fixed)(self.bits(), rows, out, past_cache)

    @property
    def fills_lines(self) -> bool:
        """Whether rows fill whole cache lines, so that threads can write them side by side."""
        return self._fixed == self._settings.dim

    def bits(self) -> Array:
        """The values, as kernels take them."""
        values = self._values.array
        return values.view(np.uint16) if values.dtype == np.float16 else values

    def pool(self, rows: Array, bags: Bags) -> Array:
        out, threads = aligned_empty(len(bags), self._settings.dim), self._settings.threads
        size = max(1, -(-len(bags) // task_count(len(rows), threads)))
        parallel_map(
            lambda span: self._pool(rows, bags, *span, out), spans(len(bags), size), threads
        )
        return out

    def _pool(self, rows: Array, bags: Bags, start: int, stop: int, out: Array) -> None:
        offsets = bags.offsets[start : stop + 1]
        cpu.table_rows.pooler(self._fixed)(self.bits(), rows, bags.scales, offsets, out[start:stop])

    def is_finite(self, end: int) -> bool:
        def check(span: slice) -> bool:
            return bool(np.isfinite(self._values.array[span]).all())

        return all(in_parallel(check, end, self._settings.threads))

    def write(self, rows: Array, values: Array) -> None:
        self._values.array[rows] = values

    def read_state(self, rows: Array, name: str) -> Array:
        return self._state.array.view(self._state_type)[name][rows, 0]

    def write_state(self, rows: Array, name: str, values: Array) -> None:
        self._state.array.view(self._state_type)[name][rows, 0] = values

    def step(self, parts: list[Push], rows: list[Array], push: int, optimizer: Optimizer) -> None:
        """Steps the rows of each of `UniqueKeys.summed`, in parallel. Row 0 is skipped."""
        rule = _rule_of(optimizer, np.float32)
        kernel = cpu.table_steps.stepper(type(optimizer).__name__, self._fixed)
        values, state, rounding = self.bits(), self._state.array, self._rounding(push)
        keys = [read_only(part.keys) for part in parts]

        def step_part(i: int) -> None:
            kernel(values, state, keys[i], rows[i], parts[i].gradients, rule, rounding)

        parallel_map(step_part, range(len(parts)), self._settings.threads)

    def values(self) -> Array:
        return read_only(self._values.array)

    def step_in_place(self, rows: Array, gradients: Array, optimizer: Optimizer) -> None:
        """`step` for float32, whose rounding needs no keys, on the caller's thread."""
        width = 1 if gradients.shape[1] == 1 else self._fixed
        kernel = cpu.table_steps.stepper(type(optimizer).__name__, width)
        rule, arrays = _rule_of(optimizer, np.float32), (self._values.array, self._state.array)
        kernel(*arrays, rows, rows, gradients, rule, self._rng_key)

    def _rounding(self, push: int) -> np.uint64:
        exact = self._settings.dtype == "float32"
        return self._rng_key if exact else rng_key(self._settings.seed, "rounding", push)


_CLICK_RECORD = np.dtype(
    [
        ("show", "f8"),
        ("click", "f8"),
        ("slot", "i4"),
        ("weight", "f4"),
        ("weight_sum", "f4"),
        ("vector_sum", "f4"),
        ("vector", "u4"),
    ],
    align=True,
)


class ClickRuleRowStore(RowStore):
    """A record per row, with the number of its vector if it has one. Vectors lie apart."""

    def _make_arrays(self) -> tuple[GrowableArray, GrowableArray]:
        settings, self._vectors = self._settings, RowAllocator()
        return (
            GrowableArray(settings.dtype, (settings.dim - 1,), settings.mapped_in),
            GrowableArray(_CLICK_RECORD, (), settings.mapped_in),
        )

    def nbytes(self, rows: int) -> int:
        return rows * self._state.row_bytes + len(self._vectors) * self._values.row_bytes

    def reserve(self, end: int) -> None:
        self._state.reserve(end)

    def create(self, keys: Array, rows: Array) -> None:
        self._state.array[rows] = 0

    def release(self, rows: Array) -> None:
        vectors = self._state.array["vector"][rows]
        self._vectors.give_back(vectors[vectors != 0])
        self._state.array["vector"][rows] = 0

    def _add_vectors(self, rows: Array) -> Array:
        self._values.reserve(self._vectors.end_after(len(rows)))
        self._state.array["vector"][rows] = vectors = self._vectors.take(len(rows))
        return vectors

    def read_into(self, rows: Array, out: Array) -> None:
        super().read_into(self._state.array["vector"][rows], out)
        out[:, 0] = self._state.array["weight"][rows]

    def _pool(self, rows: Array, bags: Bags, start: int, stop: int, out: Array) -> None:
        first, last = bags.offsets[start], bags.offsets[stop]
        values = aligned_empty(last - first, self._settings.dim)
        self.read_into(rows[first:last], values)
        places, offsets = np.arange(len(values), dtype=np.uint32), bags.offsets[start : stop + 1]
        cpu.table_rows.pooler(0)(
            values, places, bags.scales[first:last], offsets - first, out[start:stop]
        )

    def write(self, rows: Array, values: Array) -> None:
        lacking = self._state.array["vector"][rows] == 0
        self._add_vectors(rows[lacking & values[:, 1:].any(axis=1)])
        self._state.array["weight"][rows] = values[:, 0]
        self._values.array[self._state.array["vector"][rows]] = values[:, 1:]
        self._values.array[0] = 0

    def read_state(self, rows: Array, name: str) -> Array:
        if name == "has_vector":
            return self._state.array["vector"][rows] != 0
        return self._state.array[name][rows]

    def write_state(self, rows: Array, name: str, values: Array) -> None:
        if name != "has_vector":
            self._state.array[name][rows] = values
            return
        self.release(rows[~values])
        added = self._add_vectors(rows[values & ~self.read_state(rows, name)])
        self._values.array[added] = 0

    def step(self, parts: list[Push], rows: list[Array], push: int, optimizer: Optimizer) -> None:
        assert isinstance(optimizer, ClickRule)
        rule, rounding = _rule_of(optimizer, np.float64), self._rounding(push)

        def step_part(i: int) -> Array:
            part, records, due = parts[i], self._state.array, np.zeros(len(rows[i]), bool)
            assert part.events is not None
            cpu.table_steps.step_click_rule(
                self.bits(),
                records,
                read_only(part.keys),
                rows[i],
                part.gradients,
                np.ascontiguousarray(part.events[:, :2]),
                rule,
                rounding,
                due,
            )
            slots = part.events[:, 2]
            if (given := (rows[i] != 0) & ~np.isnan(slots)).any():
                records["slot"][rows[i][given]] = slots[given]
            return due

        dues = parallel_map(step_part, range(len(parts)), self._settings.threads)
        for part, found, due in zip(parts, rows, dues, strict=True):
            if due.any():
                vectors = self._add_vectors(found[due])
                self._draw(part.keys[due], vectors, 0.0, optimizer.vector_scale)
