"""Splits a log into training and validation samples. A short log is held, a long one streamed."""

import itertools
import os
import zlib
from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from graphmill.base.arrays import Array
from graphmill.base.errors import InputError, option
from graphmill.base.messages import warn
from graphmill.base.paths import as_path
from graphmill.base.rng import rng_key
from graphmill.ctr.columns import ClickReadOptions
from graphmill.ctr.log import ClickLog, Samples, open_log
from graphmill.ctr.settings import ClickSettings
from graphmill.distributed.group import Group
from graphmill.io.folders import Picker
from graphmill.io.parts import bytes_on_disk
from graphmill.kernels import cpu

# A log of up to this many cells, in all, is kept in memory, and can afford many passes.
_IN_MEMORY = 1 << 22
_LEAST_HELD_OUT, _MOST_HELD_OUT = 20, 2500


@dataclass(frozen=True)
class ClickData:
    """`head` is in memory. `rest` reads what follows it in a long log, once for each call."""

    head: Samples
    rest: Callable[[], Generator[Samples, None, None]]
    is_long: bool
    validation: Samples | None
    fingerprint: str
    # The bytes in a long log's files, which show a change in the part that is not yet read.
    size: int | None


def permutation(count: int, seed: int, *path: int | str) -> Array:
    order = np.empty(count, np.int64)
    cpu.random.fill_permutation(rng_key(seed, *path), order)
    return order


def read_data(
    settings: ClickSettings, source: Any, reading: ClickReadOptions, log: ClickLog
) -> ClickData:
    """`log` is `source`, opened. Later epochs of a long log open it again."""
    group = Group.of(settings.group)
    with group.raise_on_all():
        head, first_rest = _read_head(log.samples)
    rows = group.total(len(head))
    cells = rows + group.total(len(head.keys))
    is_long = group.total(first_rest is not None) > 0 or cells > _IN_MEMORY
    # Of a long log only the start is known yet; the job checks the rest as it resumes.
    known = (log.first_rows, _size_of(source)) if is_long else (rows, _digest(head, group))
    described = f"({log.columns.fingerprint()}, {known!a})"
    fingerprint = f"{zlib.crc32(described.encode()):08x}"
    if not is_long:
        log.say(group)
        if (clicks := group.total(int(np.count_nonzero(head.labels)))) in (0, rows):
            warn(f"Every label in {log.name} is {int(clicks > 0)}, so there is little to learn.")
    elif (settings.epochs or 1) > 1 and _is_read_once(source):
        raise InputError(
            f"{log.name} is too long to keep in memory, and can be read only once. "
            f"Use {option('epochs', 1)}, or save it to a file."
        )
    passes = itertools.count()

    def rest() -> Generator[Samples, None, None]:
        if next(passes) == 0 or not is_long:
            yield from first_rest or ()
            return
        with open_log(source, reading, log.columns, "needed", settings.threads, group) as again:
            yield from _read_head(again.samples)[1] or ()

    validation = None
    if group.total(held := _rows_to_hold_out(settings, rows, is_long) * len(head) // rows):
        order = permutation(len(head), settings.seed, "validation")
        head, validation = head.take(order[held:]), head.take(order[:held])
        fingerprint += " less some rows"
    elif settings.validation:
        raise InputError(
            f"{option('validation', settings.validation)} holds out none of these {rows:,} rows. "
            "Raise it, or leave it out."
        )
    with group.raise_on_all():
        size = bytes_on_disk(source, Picker(()).choose) if is_long else None
    return ClickData(head, rest, is_long, validation, fingerprint, size)


def _read_head(samples: Iterator[Samples]) -> tuple[Samples, Iterator[Samples] | None]:
    """The samples that stay in memory; and the rest, if there are more."""
    head: list[Samples] = []
    room = _IN_MEMORY
    for piece in samples:
        if room <= 0:
            return Samples.joined(head), itertools.chain([piece], samples)
        head.append(piece)
        room -= len(piece.keys) + len(piece)
    return Samples.joined(head), None


def _rows_to_hold_out(settings: ClickSettings, rows: int, is_long: bool) -> int:
    if settings.validation is not None:
        return int(rows * settings.validation)
    if settings.epochs is not None or is_long or rows // 10 < _LEAST_HELD_OUT:
        return 0
    return min(rows // 10, _MOST_HELD_OUT)


def _digest(samples: Samples, group: Group) -> int:
    """A sum over all features, so that it is the same however the rows are shared out."""
    labels = np.repeat(samples.labels.astype(np.uint64), np.diff(samples.offsets))
    bits = (samples.keys + 1) * (2 * labels + 1)
    if len(samples.values):
        bits *= samples.values.view(np.uint32) | 1
    return sum(group.all_gather_json(int(bits.sum()))) % 2**64


def _size_of(source: Any) -> int | None:
    is_file = isinstance(source, str | os.PathLike) and as_path(source).is_file()
    return as_path(source).stat().st_size if is_file else None


def _is_read_once(source: Any) -> bool:
    if not isinstance(source, str | os.PathLike):
        return hasattr(source, "read") or isinstance(source, Iterator)
    return os.fspath(source) == "-" or as_path(source).is_fifo() or as_path(source).is_char_device()
