"""The embedding table: checks what callers give, takes the lock, and leaves the rest to others."""

import contextlib
import pkgutil
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from graphmill.base.arrays import Array, aligned_empty, as_array
from graphmill.base.errors import InputError, quote
from graphmill.base.settings import takes
from graphmill.distributed.group import Group
from graphmill.table import storage
from graphmill.table.contents import Hold
from graphmill.table.keys import Bags, Push, as_bags, as_floats, as_keys, check_finite
from graphmill.table.merging import Share, distinct, merge
from graphmill.table.optimizers import Adagrad, ClickRule, Optimizer
from graphmill.table.rows import Update
from graphmill.table.settings import TableSettings
from graphmill.table.state import TableState
from graphmill.table.tasks import in_parallel

# The subclass for a table that is (spread over a group, on GPUs).
_VARIANTS = {
    (True, False): "spread:_SpreadTable",
    (False, True): "gpu_table:_CudaTable",
    (True, True): "gpu_spread:_SpreadCudaTable",
}


class EmbeddingTable(TableState):
    """A row of `dim` floats for any 64-bit key, with the optimiser inside.

    In one process, every method may be called from several threads.

    >>> table = gm.EmbeddingTable(dim=2, optimizer=gm.SGD(0.5), initial_scale=0)
    >>> table.pull([7, 2**64 - 1]).shape
    (2, 2)
    >>> table.push([7, 7], [[1, 0], [1, -4]])
    >>> table.pull([7]).tolist()
    [[-1.0, 2.0]]
    """

    @takes(TableSettings)
    def __init__(self, dim: int = 16, optimizer: Optimizer | None = None, **settings: Any) -> None:
        self._specialize(settings)
        super().__init__(Adagrad() if optimizer is None else optimizer, dim=dim, **settings)

    def _specialize(self, settings: Mapping[str, Any]) -> None:
        """Groups and GPUs replace a few private methods. Input is checked here, once."""
        sharded = Group.of(settings.get("group")).size > 1
        if variant := _VARIANTS.get((sharded, "cuda" in str(settings.get("device")))):
            self.__class__ = pkgutil.resolve_name(f"{__package__}.{variant}")

    def _keys(self, keys: Any) -> Any:
        """Checked keys, where pulls and pushes want them."""
        return as_keys(keys)

    def _floats(self, values: Any, shape: tuple[int, ...], name: str) -> Any:
        return as_floats(values, shape, name)

    @property
    def dim(self) -> int:
        """The values in a row."""
        return self._settings.dim

    @property
    def shards(self) -> int:
        """The number of parts into which the keys fall."""
        return self._settings.shards

    @property
    def settings(self) -> dict[str, Any]:
        """The settings that a save keeps."""
        return self._settings.stored_values()

    @property
    def optimizer(self) -> Optimizer:
        """Assign another of the same class to change the learning rate; the state is kept."""
        return self._contents.rows.optimizer

    @optimizer.setter
    def optimizer(self, optimizer: Optimizer) -> None:
        with self._changing() as contents:
            changed = storage.configuration(storage.describe(contents), {"optimizer": optimizer})
            contents.rows.optimizer = changed[1]

    def __len__(self) -> int:
        return len(self._contents.index)

    def __contains__(self, key: Any) -> bool:
        return bool(self.contains(key))

    def __iter__(self) -> Iterator[int]:
        return map(int, self.keys())

    def __repr__(self) -> str:
        here = " on this rank" if self._group.size > 1 else ""
        return (
            f"<EmbeddingTable: {len(self._contents.index):,} rows of {self.dim} "
            f"{self._settings.dtype}{here}, shards={self.shards}, {self.optimizer}>"
        )

    # Lookups

    def pull(self, keys: Any, create: bool = True) -> Array:
        """The keys' rows as float32, shaped `(*keys.shape, dim)`.

        Missing rows are created. With `create=False` they read as zeros, and nothing changes.
        """
        keys = self._keys(keys)
        return self._pull(keys.reshape(-1), create).reshape(*keys.shape, self.dim)

    def _pull(self, keys: Any, create: bool) -> Any:
        out = aligned_empty(len(keys), self.dim)

        def read(rows: Array, span: slice) -> None:
            self._contents.rows.read_into(rows, out[span])

        with self._looking_up(keys, create, read) as rows:
            if rows is not None:
                in_parallel(lambda span: read(rows[span], span), len(rows), self._settings.threads)
        return out

    def pull_pooled(
        self,
        keys: Any,
        offsets: Any = None,
        *,
        mode: str = "sum",
        weights: Any = None,
        create: bool = True,
    ) -> Array:
        """One row per bag: the sum of its keys' rows, each times its weight.

        Bag b is `keys[offsets[b]:offsets[b + 1]]`, or row b of two-dimensional keys. "mean" divides
        by the number of keys. An empty bag gives zeros.
        """
        return self._pull_bags(as_bags(self._keys(keys), offsets, mode, weights), create)

    def _pull_bags(self, bags: Bags, create: bool) -> Any:
        with self._looking_up(bags.keys, create) as rows:
            assert rows is not None
            return self._contents.rows.pool(rows, bags)

    @contextlib.contextmanager
    def _looking_up(
        self, keys: Array, create: bool, read: Callable[[Array, slice], None] | None = None
    ) -> Iterator[Array | None]:
        """Holds the lock and yields the keys' row numbers; or None, if no row had to be created
        and so each thread could `read` its span as soon as it had found it."""
        rows, seen = np.empty(len(keys), np.uint32), None

        def find(span: slice) -> bool:
            rows[span] = found = contents.index.find(keys[span], threaded=False)
            complete = not create or np.count_nonzero(found) == len(found)
            if complete and read:
                read(found, span)
            return bool(complete)

        if not (create and self._contents.usage):
            with self._reading() as contents:
                seen = contents, contents.index.version
                if all(in_parallel(find, len(keys), self._settings.threads)):
                    yield None if read else rows
                    return
        with self._changing() as contents:
            stale = seen != (contents, contents.index.version)
            yield contents.use(keys, contents.index.find(keys) if stale else rows)

    def contains(self, keys: Any) -> Array:
        """Whether each key has a row."""
        keys = as_keys(keys)
        return self._read(keys.reshape(-1), ["present"])["present"].reshape(keys.shape)

    def state(self, keys: Any) -> dict[str, Array]:
        """The optimiser's state for each key, by name; zeros for a key without a row."""
        names = [name for name in self._contents.layout() if name.startswith("state.")]
        found = self._read(as_keys(keys).reshape(-1), names)
        return {name.removeprefix("state."): values for name, values in found.items()}

    def _read(self, keys: Array, names: Sequence[str]) -> dict[str, Array]:
        with self._reading() as contents:
            rows = contents.index.find(keys)
            return {
                name: rows != 0 if name == "present" else contents.read(rows, name)
                for name in names
            }

    # Training

    def push(
        self, keys: Any, gradients: Any, *, show: Any = None, click: Any = None, slot: Any = None
    ) -> None:
        """Sums the gradients of repeated keys, then steps each row once.

        A key without a row is skipped, and counted in `statistics()`. For `ClickRule`, each
        occurrence adds its `show` (1) and `click` (0), and sets its `slot`.
        """
        with self._group.raise_on_all():
            keys = self._keys(keys)
            gradients = self._floats(gradients, (*keys.shape, self.dim), "gradients")
            events = self._events(tuple(keys.shape), show, click, slot)
        self._push(Push(keys.reshape(-1), gradients.reshape(-1, self.dim), None, None, *events))

    def push_pooled(
        self,
        keys: Any,
        gradients: Any,
        offsets: Any = None,
        *,
        mode: str = "sum",
        weights: Any = None,
        show: Any = None,
        click: Any = None,
        slot: Any = None,
    ) -> None:
        """The push that matches `pull_pooled`: `gradients` has one row per bag."""
        with self._group.raise_on_all():
            keys = self._keys(keys)
            bags = as_bags(keys, offsets, mode, weights)
            gradients = self._floats(gradients, (len(bags), self.dim), "gradients")
            events = self._events(tuple(keys.shape), show, click, slot)
        self._push(Push(bags.keys, gradients, bags.bag_of_key(), bags.scales, *events))

    def _events(
        self, shape: tuple[int, ...], show: Any, click: Any, slot: Any
    ) -> tuple[Array | None, Array | None]:
        """For the click rule: a row of shows and a row of clicks, and the slots if given."""
        if not isinstance(self.optimizer, ClickRule):
            if show is None and click is None and slot is None:
                return None, None
            raise InputError("Only gm.ClickRule() keeps show, click and slot. Leave them out.")

        def per_key(values: Any, name: str) -> Array:
            array = as_array(values, name)
            array = np.broadcast_to(array, shape) if array.ndim == 0 else array
            return check_finite(as_floats(array, shape, name, np.float64), name).flatten()

        shows = per_key(1 if show is None else show, "show")
        counts = np.stack([shows, per_key(0 if click is None else click, "click")])
        if ((counts < 0) | (counts > 2**53)).any():
            raise InputError("show and click must be counts from 0 to 2^53. No row was changed.")
        slots = None if slot is None else per_key(slot, "slot")
        if slots is not None and ((slots % 1 != 0) | (abs(slots) >= 2**31)).any():
            raise InputError("slot must hold 32-bit integers. No row was changed.")
        return counts, slots

    def _push(self, push: Push, releasing: Sequence[Hold | None] = ()) -> None:
        self._step(push, self.optimizer, releasing)

    def _merged(self, push: Push) -> Push:
        """The same push with each key once. Raises `UnfitGradientError`."""

        def of_share(share: Share) -> Push:
            update, repeats = share.update(push), share.repeats(push).astype(np.int64)
            counts = None if update.shows_and_clicks is None else update.shows_and_clicks.T
            slots = update.slots
            if counts is not None and slots is None:
                slots = np.full(len(share.keys), np.nan)
            sums = np.ascontiguousarray(update.sums[:, : self.dim])
            return Push(share.keys, sums, None, None, counts, slots, repeats)

        return Push.joined(merge(push.keys, of_share, self._settings.threads))

    def _to_owners(self, merged: Push) -> Push:
        """The parts of all ranks' merged pushes whose keys this rank owns."""
        return merged

    def _step(self, push: Push, optimizer: Optimizer, releasing: Sequence[Hold | None]) -> None:
        """Steps rows that this rank owns."""

        def prepare(share: Share) -> tuple[Update, Array, int]:
            update, rows = share.update(push), contents.index.find(share.keys, threaded=False)
            if np.count_nonzero(rows) == len(rows):
                return update, rows, 0
            return update, rows, int(share.repeats(push)[rows == 0].sum())

        with self._changing() as contents:
            prepared = merge(push.keys, prepare, self._settings.threads)
            updates, rows, skips = zip(*prepared, strict=True)
            contents.step(list(updates), list(rows), sum(skips), optimizer)
            contents.release(releasing)

    def _hold(self, keys: Any) -> Hold | None:
        """Spares the keys from eviction and expiry until the result is dropped."""
        if not self._contents.usage:
            return None
        hold = Hold(as_keys(keys).reshape(-1))
        with self._changing() as contents:
            contents.holds.add(hold)
        return hold

    # Contents

    def assign(self, keys: Any, rows: Any, state: Mapping[str, Any] | None = None) -> None:
        """Sets rows, creating those that are missing. Of a repeated key, the last row counts.

        `state` sets any of what `state()` gives; the rest stays, or starts afresh in a new row.
        """
        with self._group.raise_on_all():
            checked = self._to_assign(keys, rows, state)
        self._assign(*checked)

    def _to_assign(
        self, keys: Any, rows: Any, state: Mapping[str, Any] | None
    ) -> tuple[Array, dict[str, Array]]:
        keys = as_keys(keys)
        values = as_floats(rows, (*keys.shape, self.dim), "rows").reshape(-1, self.dim)
        keys, layout = keys.reshape(-1), self._contents.layout()
        arrays = {"rows": storage.checked(self._contents, "rows", values)}
        for field, given in (state or {}).items():
            if (name := f"state.{field}") not in layout:
                raise InputError(f"{type(self.optimizer).__name__} keeps no {quote(field)}.")
            given = as_floats(given, (len(keys), *layout[name][1]), name, np.float64)
            arrays[name] = storage.checked(self._contents, name, check_finite(given, name))
        return keys, arrays

    def _assign(self, keys: Array, arrays: Mapping[str, Array]) -> None:
        with self._changing() as contents:
            contents.counters["pulls"] += bool(contents.usage)
            for block in storage.blocks_of(contents, len(keys)):
                found, last = distinct(keys[block], Share.last_positions, self._settings.threads)
                if len(found) == len(keys[block]):
                    contents.write(keys[block], {name: arrays[name][block] for name in arrays})
                else:
                    contents.write(found, {name: arrays[name][block][last] for name in arrays})
                if contents.group.size == 1:  # ranks have different numbers of blocks
                    contents.trim()
            contents.trim()

    def remove(self, keys: Any) -> int:
        """Removes the keys' rows, and returns how many there were."""
        return self._remove(as_keys(keys).reshape(-1))

    def _remove(self, keys: Array) -> int:
        found, _ = distinct(keys, Share.counts, self._settings.threads)
        with self._changing() as contents:
            return contents.remove(found)

    def shard_of(self, keys: Any) -> Array:
        """Each key's shard, whether or not it has a row."""
        keys = as_keys(keys)
        return self._settings._shard_of(keys.reshape(-1)).reshape(keys.shape)

    def keys(self, shard: int | None = None) -> Array:
        """The keys of the table, or of one shard, as sorted uint64. In a group: this rank's."""
        if shard is not None and shard not in range(self.shards):
            raise InputError(f"shard is {quote(shard)}, but must be from 0 to {self.shards - 1}.")
        with self._reading() as contents:
            keys = contents.index.entries()[0]
        keys = keys if shard is None else keys[self.shard_of(keys) == shard]
        keys.sort()
        return keys

    def items(self, shard: int | None = None) -> Iterator[tuple[Array, Array]]:
        """Yields `(keys, rows)` in blocks, by key. Keys removed meanwhile are left out."""
        keys = self.keys(shard)
        for block in storage.blocks_of(self._contents, len(keys)):
            with self._reading() as contents:
                rows = contents.index.find(keys[block])
                values = contents.rows.read(rows[rows != 0])
            yield keys[block][rows != 0], values

    def statistics(self) -> dict[str, Any]:
        """Sizes and counts. With several shards, this reads every key."""
        with self._reading() as contents:
            sizes = [len(contents.index)]
            if self.shards > 1:
                shards = self.shard_of(contents.index.entries()[0])
                sizes = np.bincount(shards, minlength=self.shards).tolist()
            return {
                "rows": len(contents.index),
                "rows_per_shard": sizes,
                "bytes": contents.nbytes(),
                "waiting": len(contents.admission.waiting),
                **{name: contents.counters[name] for name in ("skipped", "evicted", "expired")},
            }

    def describe(self) -> dict[str, Any]:
        described = storage.describe(self._contents)
        return self.statistics() | {key: described[key] for key in ("optimizer", "settings")}
