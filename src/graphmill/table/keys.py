"""Checks a caller's keys, bags and gradients, and holds them as `Bags` and `Push` for a backend."""

import math
import numbers
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from graphmill.base.arrays import Array, as_array, as_integers, read_only, type_name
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
        raise InputError(
            f"{name} holds {type_name(array.dtype)} values, but must hold real numbers."
        )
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
) -> Array | None:
    """`Push.events`, from a value for each key or one for all."""
    if not isinstance(optimizer, ClickRule):
        if show is None and click is None and slot is None:
            return None
        raise InputError("Only gm.ClickRule() keeps show, click and slot. Leave them out.")

    def checked(values: Any, name: str) -> Array:
        array = as_array(values, name)
        return check_finite(as_floats(array, shape if array.ndim else (), name, np.float64), name)

    shows = 1 if show is None else checked(show, "show")
    clicks = 0 if click is None else checked(click, "click")
    slots = np.nan if slot is None else checked(slot, "slot")
    events = np.empty((3, *shape))
    events[0], events[1], events[2] = shows, clicks, slots
    if events.size and (events[:2].min() < 0 or events[:2].max() > 2**53):
        raise InputError("show and click must be counts from 0 to 2^53. No row was changed.")
    if slot is not None and np.any((slots % 1 != 0) | (np.abs(slots) >= 2**31)):
        raise InputError("slot must hold 32-bit integers. No row was changed.")
    return events.reshape(3, -1).T


class Push(NamedTuple):
    """A checked push. Key i gets scales[i] * gradients[sources[i]], or else gradients[i]."""

    keys: Array
    gradients: Array
    # For the click rule: each key's shows, clicks and slot, which is NaN where not given.
    events: Array | None = None
    # How many occurrences each key stands for, once they are deduplicated.
    repeats: Array | None = None
    sources: Array | None = None
    scales: Array = NO_SCALES

    @classmethod
    def of_bags(cls, bags: Bags, gradients: Array, events: Array | None) -> "Push":
        return cls(bags.keys, gradients, events, None, bags.bag_of_key(), bags.scales)

    @classmethod
    def joined(cls, pushes: "list[Push]") -> "Push":
        """One push for several. Either all of them are deduplicated, or none is."""
        if len(pushes) == 1:
            return pushes[0]
        columns = zip(*((p.keys, p.gradients, p.events, p.repeats) for p in pushes), strict=True)
        keys, gradients, events, repeats = map(_joined, columns)
        if all(each.sources is None for each in pushes):
            return cls(keys, gradients, events, repeats)
        sources, scales, first = [], [], 0
        for each in pushes:
            count = len(each.keys)
            sources.append(first + (np.arange(count) if each.sources is None else each.sources))
            scales.append(each.scales if len(each.scales) else np.ones(count, np.float32))
            first += len(each.gradients)
        return cls(keys, gradients, events, repeats, _joined(sources), _joined(scales))


def _joined(pieces: Sequence[Any]) -> Any:
    return None if pieces[0] is None else array_module(pieces[0]).concatenate(pieces)


def array_module(values: Any) -> Any:
    """NumPy for an array, and torch for a tensor."""
    return np if isinstance(values, np.ndarray) else sys.modules["torch"]
