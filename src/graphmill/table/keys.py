"""Checks a caller's keys, bags and gradients, and holds them as `Bags` and `Push` for a backend."""

import dataclasses
import math
import numbers
import sys
from dataclasses import dataclass
from typing import Any

import numpy as np

from graphmill.base.arrays import Array, as_array, as_integers, read_only
from graphmill.base.errors import InputError, quote
from graphmill.table.optimizers import ClickRule, Optimizer

NO_SCALES = read_only(np.empty(0, np.float32))


class UnfitGradientError(InputError):
    """A gradient that is not finite, which to a trainer means that it has diverged."""


def unfit_gradient(key: int) -> UnfitGradientError:
    return UnfitGradientError(
        f"The gradient of key {key} holds NaN, infinity or a value too large to square. "
        "No row was changed."
    )


def as_keys(keys: Any) -> Array:
    """Contiguous uint64 of the same shape. Signed integers are taken as their bits."""
    if isinstance(keys, range | set | frozenset | type({}.keys())):
        keys = list(keys)
    array = as_array(keys, "keys")
    # NumPy turns a list of small and huge integers into floats, which loses their low bits.
    if array.dtype == object or (array.dtype.kind == "f" and isinstance(keys, list | tuple)):
        array = _exactly(np.array(keys, object))
    if array.size and array.dtype.kind not in "iu":
        raise _not_a_key(array.flat[0])
    if array.dtype == np.int64:
        array = array.view(np.uint64)
    return np.asarray(array, np.uint64, order="C")


def _exactly(keys: Array) -> Array:
    for key in keys.flat:
        whole = isinstance(key, numbers.Integral) and not isinstance(key, bool)
        if not (whole and -(2**63) <= int(key) < 2**64):
            raise _not_a_key(key)
    return np.array([int(key) % 2**64 for key in keys.flat], np.uint64).reshape(keys.shape)


def _not_a_key(value: Any) -> InputError:
    return InputError(
        f"keys holds the {type(value).__name__} {quote(value)}, but a key is an integer that fits "
        "in 64 bits. Keep ids as integers from the start, and pass text through gm.hash_keys."
    )


def as_floats(values: Any, shape: tuple[int, ...], name: str, dtype: Any = np.float32) -> Array:
    """Contiguous floats of exactly this shape. Values beyond the type become infinite."""
    array = as_array(values, name)
    if array.dtype.kind not in "fiub":
        raise InputError(f"{name} holds {array.dtype.name} values, but must hold real numbers.")
    if array.shape != shape and not (array.shape == (0,) and 0 in shape):
        raise InputError(f"{name} has shape {array.shape}, but must have shape {shape}.")
    if array.dtype != dtype:
        with np.errstate(over="ignore"):
            array = array.astype(dtype)
    return np.asarray(array, order="C").reshape(shape)


def check_finite(array: Array, name: str) -> Array:
    if array.size and not (np.isfinite(array.min()) and np.isfinite(array.max())):
        place = ", ".join(map(str, np.argwhere(~np.isfinite(np.atleast_1d(array)))[0]))
        raise InputError(
            f"{name}[{place}] is NaN, infinite or too large for {array.dtype.name}. "
            "No row was changed."
        )
    return array


@dataclass(frozen=True)
class Bags:
    """Bag b pools keys[offsets[b]:offsets[b + 1]], each times its scale (or 1, without scales)."""

    keys: Array
    offsets: Array
    scales: Array

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def bag_of_key(self) -> Array:
        return np.repeat(np.arange(len(self)), np.diff(self.offsets))


def as_bags(keys: Any, offsets: Any, mode: str, weights: Any, has_end: bool = True) -> Bags:
    """`keys` are checked already, and may be a tensor on a GPU. `has_end` is torch's
    `include_last_offset`."""
    count = math.prod(keys.shape)
    if mode not in ("sum", "mean"):
        raise InputError(f'mode is {quote(mode)}, but must be "sum" or "mean".')
    if keys.ndim != (2 if offsets is None else 1):
        raise InputError(
            f"keys has shape {tuple(keys.shape)}. Give one dimension with offsets, or two without."
        )
    if offsets is None:
        offsets = np.arange(len(keys) + 1) * keys.shape[1]
    elif not has_end:
        offsets = np.append(as_integers(offsets, "offsets"), count)
    offsets = as_integers(offsets, "offsets").astype(np.int64)
    sizes = np.diff(offsets)
    if not len(offsets) or offsets[0] or offsets[-1] != count or (sizes < 0).any():
        raise InputError(
            f"offsets must rise from 0 to the number of keys, {count:,}, with one entry more "
            "than there are bags."
            if has_end
            else f"offsets must give the start of each bag: 0 first, then rising, and none beyond "
            f"the number of keys, {count:,}."
        )
    scales = NO_SCALES
    if weights is not None:
        scales = check_finite(as_floats(weights, tuple(keys.shape), "weights"), "weights").ravel()
    if mode == "mean":
        shares = np.repeat(1 / np.maximum(sizes, 1).astype(np.float32), sizes)
        scales = shares if weights is None else shares * scales
    return Bags(keys.reshape(-1), offsets, read_only(scales))


def as_events(
    optimizer: Optimizer, shape: tuple[int, ...], show: Any, click: Any, slot: Any
) -> tuple[Array | None, Array | None]:
    """For the click rule: a row of shows and a row of clicks, and the slots if given."""
    if not isinstance(optimizer, ClickRule):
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


@dataclass(frozen=True)
class Push:
    """A checked push. Key i gets scales[i] * gradients[sources[i]], or else gradients[i]."""

    keys: Array
    gradients: Array
    sources: Array | None = None
    scales: Array | None = None
    # For the click rule: a row of shows and a row of clicks; and slots, NaN where not given.
    counts: Array | None = None
    slots: Array | None = None
    # How many occurrences each key stands for, once they are deduplicated.
    repeats: Array | None = None

    @classmethod
    def joined(cls, pushes: "list[Push]") -> "Push":
        """One push for several. Either all of them are deduplicated, or none is."""
        if len(pushes) == 1:
            return pushes[0]
        keys, gradients, counts, repeats = (
            _joined([getattr(each, name) for each in pushes], axis)
            for name, axis in [("keys", 0), ("gradients", 0), ("counts", 1), ("repeats", 0)]
        )
        slots = [np.full(len(p.keys), np.nan) if p.slots is None else p.slots for p in pushes]
        joined = cls(keys, gradients, None, None, counts, None, repeats)
        if counts is not None:
            joined = dataclasses.replace(joined, slots=_joined(slots, 0))
        if all(each.sources is None for each in pushes):
            return joined
        sources, scales, first = [], [], 0
        for each in pushes:
            count = len(each.keys)
            sources.append(first + (np.arange(count) if each.sources is None else each.sources))
            given = NO_SCALES if each.scales is None else each.scales
            scales.append(given if len(given) else np.ones(count, np.float32))
            first += len(each.gradients)
        return dataclasses.replace(
            joined, sources=np.concatenate(sources), scales=np.concatenate(scales)
        )


def _joined(pieces: list[Any], axis: int) -> Any:
    return None if pieces[0] is None else array_module(pieces[0]).concatenate(pieces, axis)


def array_module(values: Any) -> Any:
    """NumPy for an array, and torch for a tensor."""
    return np if isinstance(values, np.ndarray) else sys.modules["torch"]
