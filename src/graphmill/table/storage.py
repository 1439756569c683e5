"""A table's saved form: its keys, and beside them one array for each thing that a row has.

Nothing saved depends on the shards or the index. An array may have several parts, alike across
arrays. A delta has the same arrays for the rows that changed, and the keys `removed` before them.
"""

import contextlib
import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from graphmill.base.arrays import Array
from graphmill.base.errors import InputError, option, printable, quote
from graphmill.base.settings import settings_of
from graphmill.base.signals import uninterrupted
from graphmill.base.threads import spans
from graphmill.store import Folder, Stored, Writer, is_store, open_store
from graphmill.table.dedup import UniqueKeys, distinct
from graphmill.table.keys import check_finite
from graphmill.table.optimizers import OPTIMIZERS, Optimizer
from graphmill.table.partition import COUNTERS, TablePartition
from graphmill.table.settings import TableSettings

KIND = "table"
_BLOCK_BYTES = 1 << 25
# Opening a save opens every delta's files, so a chain this long is folded into one full save.
_LONGEST_CHAIN = 24
# The counters that every rank keeps alike. The others are shares of a sum.
CLOCKS = ("pulls", "pushes")
# Sums of squares, and counts.
_NOT_NEGATIVE = ("sum", "square", "steps", "show", "click")


def blocks_of(partition: TablePartition, count: int) -> list[slice]:
    size = max(1, _BLOCK_BYTES // (partition.rows.row_bytes + 32))
    return [slice(*span) for span in spans(count, size)]


def describe(partition: TablePartition) -> dict[str, Any]:
    optimizer = partition.optimizer
    return {
        "settings": partition.settings.stored_values(),
        "optimizer": {"name": type(optimizer).__name__, **optimizer.stored_values()},
        "counters": {
            name: count if name in CLOCKS else partition.group.total(count)
            for name, count in partition.counters.items()
        },
        "rows": partition.group.total(len(partition.index)),
    }


def configuration(
    meta: Mapping[str, Any], changes: Mapping[str, Any]
) -> tuple[TableSettings, Optimizer]:
    """The settings and optimiser that `describe` wrote, with a caller's changes."""
    optimizer = OPTIMIZERS[meta["optimizer"]["name"]].from_stored(meta["optimizer"])
    changes = dict(changes)
    if type(other := changes.pop("optimizer", optimizer)) is not type(optimizer):
        raise InputError(
            f"The table's state is {type(optimizer).__name__}'s, so optimizer must be one too. "
            "For another, assign the rows to a new table."
        )
    for name in changes.keys() - settings_of(TableSettings).keys():
        raise InputError(f"A table has no setting {quote(name)}. Leave it out.")
    if changes.get("dim", dim := meta["settings"]["dim"]) != dim:
        raise InputError(f"The table was saved with {option('dim', dim)}, which cannot change.")
    return TableSettings.from_stored(meta["settings"], **changes), other


def _in_saved_order(partition: TablePartition, keys: Array) -> tuple[Array, Array]:
    """By key, so that equal tables give equal files; but a mapped file is read front to back."""
    keys.sort()
    rows = partition.index.find(keys)
    if partition.settings.mapped_in is None:
        return keys, rows
    order = np.argsort(rows)
    return keys[order], rows[order]


def _waiting(partition: TablePartition) -> dict[str, Array]:
    keys = np.sort(partition.admission.waiting.entries()[0])
    return {"waiting_keys": keys, "waiting_counts": partition.admission.waiting.find(keys)}


def delta_will_do(partition: TablePartition, folder: Folder) -> bool:
    """False where the folder is better replaced by a full save."""
    base = open_store(folder, KIND) if is_store(folder) else None
    if base is None or base.save_id != partition.save_id:
        raise InputError(
            f"{printable(folder)} does not hold the save that this table last wrote or was loaded "
            "from, so a delta has nothing to build on. Save without delta=True."
        )
    # Loading with other settings may have changed every row.
    same_settings = base.meta["table"]["settings"] == partition.settings.stored_values()
    return same_settings and len(base.parents) < _LONGEST_CHAIN


def write(partition: TablePartition, writer: Writer, delta: bool = False) -> None:
    if delta:
        removed, keys = partition.changes()
        writer.array("removed", removed)
    else:
        keys = partition.index.entries()[0]
    keys, rows = _in_saved_order(partition, keys)
    writer.array("keys", keys)
    with contextlib.ExitStack() as stack:
        for file in () if delta else partition.rows.files():
            stack.enter_context(file.reading_ahead())
        for name, (dtype, shape) in partition.layout().items():
            blocks = (
                partition.read(rows[block], name) for block in blocks_of(partition, len(rows))
            )
            writer.blocks(name, dtype, (len(rows), *shape), blocks)
    if partition.settings.min_count > 1:
        for name, array in _waiting(partition).items():
            writer.array(name, array)
    writer.meta["table"] = describe(partition)


def saved_bytes(partition: TablePartition) -> int:
    """The size of the arrays that `write` saves for this rank."""
    row = sum(dtype.itemsize * math.prod(shape) for dtype, shape in partition.layout().values())
    return len(partition.index) * (8 + row) + 12 * len(partition.admission.waiting)


def to_arrays(partition: TablePartition) -> dict[str, Array]:
    """Everything but the settings, as arrays in memory."""
    keys, rows = _in_saved_order(partition, partition.index.entries()[0])
    arrays = {
        name: partition.read(rows, name).astype(dtype, copy=False)
        for name, (dtype, _) in partition.layout().items()
    }
    counters = np.array([partition.counters[name] for name in COUNTERS], np.int64)
    return {"keys": keys, **arrays, **_waiting(partition), "counters": counters}


def from_arrays(partition: TablePartition, arrays: Mapping[str, Array]) -> None:
    """Fills an empty table with what `to_arrays` gave."""
    counters = expect(arrays, "counters", np.int64, (len(COUNTERS),))
    partition.counters = dict(zip(COUNTERS, counters.tolist(), strict=True))
    _add_rows(partition, arrays)
    _add_waiting(partition, arrays)


def read(partition: TablePartition, stored: Stored) -> None:
    """Fills an empty table from a save and the saves that it builds on."""
    with partition.group.raise_on_all(), stored.understood():
        if partition.group.rank == 0:
            stored.verify()
        counters, rows = stored.meta["table"]["counters"], int(stored.meta["table"]["rows"])
        for name in COUNTERS if partition.group.rank == 0 else CLOCKS:
            partition.counters[name] = abs(int(counters[name]))
        try:
            for save in (*stored.parents, stored):
                _apply(partition, save)
            if "waiting_keys" in stored:
                names = ("waiting_keys", "waiting_counts")
                _add_waiting(partition, {name: stored.array(name) for name in names})
        except _Unfit as error:
            raise stored.damaged(str(error).rstrip(".")) from None
    if (found := partition.group.total(len(partition.index))) != rows:
        raise stored.damaged(f"it holds {found:,} rows, not {rows:,}")
    partition.mark_saved(stored.save_id)
    partition.trim()


def _apply(partition: TablePartition, save: Stored) -> None:
    if "removed" in save:
        partition.remove(np.unique(save.array("removed", np.uint64, (None,))))
    names = [name for name in ("keys", *partition.layout()) if name in save]
    for part in range(len(save.parts("keys"))):
        _add_rows(partition, {name: save.parts(name)[part] for name in names})


class _Unfit(InputError):
    """Arrays that are not a table's, or not this table's."""


def expect(arrays: Mapping[str, Array], name: str, dtype: Any, shape: tuple[int, ...]) -> Array:
    """Any width of the type will do, and keys may be signed, as torch holds them."""
    if name not in arrays:
        raise _Unfit(f"The table's {name} are missing.")
    array, wanted = arrays[name], np.dtype(dtype)
    kinds = "iu" if name.endswith("keys") else wanted.kind
    if array.dtype.kind not in kinds or array.shape != shape:
        raise _Unfit(
            f"The table's {name} are {array.dtype} {array.shape}, but must be {wanted} {shape}."
        )
    return array


def _expect_keys(arrays: Mapping[str, Array], name: str) -> Array:
    keys = expect(arrays, name, np.uint64, (np.size(arrays.get(name, ())),))
    return np.ascontiguousarray(keys, np.uint64)


def checked(partition: TablePartition, name: str, values: Array) -> Array:
    """One of a row's arrays in the table's type, once it is known to keep every step finite."""
    dtype = partition.settings.dtype if name == "rows" else partition.layout()[name][0]
    with np.errstate(over="ignore", invalid="ignore"):
        converted = check_finite(values.astype(dtype, copy=False), name)
    if name.startswith("state.") and name.endswith(_NOT_NEGATIVE) and (converted < 0).any():
        raise InputError(f"{name} holds a negative value. No row was changed.")
    return values if name == "rows" else converted


def _add_rows(partition: TablePartition, arrays: Mapping[str, Array]) -> None:
    keys = _expect_keys(arrays, "keys")
    given = {
        name: expect(arrays, name, dtype, (len(keys), *shape))
        for name, (dtype, shape) in partition.layout().items()
        if name in arrays or name not in partition.usage
    }
    if not len(partition.index) and partition.group.size == 1:
        with uninterrupted():
            partition.reserve(len(keys))
    for block in blocks_of(partition, len(keys)):
        mine = _mine(partition, keys[block])
        own = keys[block][mine]
        if len(distinct(own, UniqueKeys.counts, partition.settings.threads)[0]) < len(own):
            raise _Unfit("The table's keys repeat.")
        try:
            piece = {name: checked(partition, name, given[name][block][mine]) for name in given}
        except InputError as error:
            raise _Unfit(str(error).removesuffix(" No row was changed.")) from None
        partition.write(own, piece)


def _mine(partition: TablePartition, keys: Array) -> Any:
    """An index that picks this rank's keys."""
    alone = partition.group.size == 1
    return slice(None) if alone else np.flatnonzero(partition.owners(keys) == partition.group.rank)


def _add_waiting(partition: TablePartition, arrays: Mapping[str, Array]) -> None:
    keys = _expect_keys(arrays, "waiting_keys")
    counts = expect(arrays, "waiting_counts", np.uint32, keys.shape).astype(np.uint32)
    if len(np.unique(keys)) < len(keys) or not counts.all():
        raise _Unfit("The table's waiting keys repeat, or have no count.")
    if partition.settings.min_count > 1:
        mine = _mine(partition, keys)
        partition.admission.waiting.insert(keys[mine], counts[mine])
