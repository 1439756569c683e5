"""Turns text into a table's keys."""

from typing import Any

import numpy as np

from graphmill.base import arrow
from graphmill.base.arrays import Array, read_only
from graphmill.base.errors import InputError, quote
from graphmill.kernels import cpu


def hash_keys(text: Any) -> Array:
    """The key of each string: the 64-bit FNV-1a hash of its UTF-8 bytes, as int64.

    `text` is a string, nested lists of them, an array or a column, and the result has its shape.
    The hash is the same in every process and release.

    >>> gm.hash_keys(["", "foobar"]).view("uint64").tolist()
    [14695981039346656037, 9625390261332436968]
    """
    import pyarrow as pa

    strings = np.asarray(text, object)
    flat = strings.reshape(-1)
    try:
        packed = pa.array(flat, pa.large_binary())
    except (pa.ArrowException, UnicodeError):
        packed = None
    if packed is None or packed.null_count:
        odd = next(each for each in flat if not _is_text(each))
        raise InputError(
            f"The keys hold the {type(odd).__name__} {quote(odd)} where text is expected. "
            "Give valid text for every key, and pad lists to one length."
        )
    offsets, data = arrow.to_packed(packed)
    keys = np.empty(len(flat), np.uint64)
    cpu.hash_index.fnv1a(read_only(data), read_only(offsets), keys)
    return keys.view(np.int64).reshape(strings.shape)


def _is_text(value: Any) -> bool:
    if isinstance(value, str):
        return value == value.encode(errors="replace").decode()
    return isinstance(value, bytes)


def holds_text(keys: Any) -> bool:
    """Judges by the first key. `hash_keys` and `as_keys` refuse a mixture."""
    while isinstance(keys, list | tuple) and keys:
        keys = keys[0]
    if hasattr(keys, "__array__") and not hasattr(keys, "detach"):
        keys = next(iter(np.asarray(keys).flat), None)
    return isinstance(keys, str | bytes)
