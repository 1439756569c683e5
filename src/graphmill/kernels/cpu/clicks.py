"""A minibatch's step for a factorisation machine (Rendle, 2010), or for logistic regression.

A feature's row is its weight, then its vector. The sum over pairs of features is half the square of
their sum less the sum of their squares, so a sample costs time in proportion to its features.

Threads first split the samples: `forward` scores them, and `route` sorts their features by owner.
Then each owner sums the gradients of its rows. It meets them in the order of the samples, so every
sum is the same, bit for bit, for any number of threads.

Kernels are compiled for rows of a `fixed` width, or of any with 0. Width 1 uses no vectors.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from graphmill.base.arrays import Array
from graphmill.kernels.cpu.compiler import inline, kernel
from graphmill.kernels.cpu.lanes import load_some
from graphmill.kernels.cpu.primitives import (
    LANES,
    load,
    select,
    splat,
    store,
    total,
    unsigned,
)
from graphmill.kernels.cpu.table_rows import prefetch_coming, prefetch_row

_AHEAD = 64
_LOW = np.uint64(0xFFFFFFFF)
_HALF = np.uint64(32)


@kernel
def take_samples(
    offsets: Array, keys: Array, values: Array, chosen: Array, to_keys: Array, to_values: Array
) -> None:
    count = 0
    for sample in chosen:
        start, size = offsets[sample], offsets[sample + 1] - offsets[sample]
        for i in range(size):
            to_keys[unsigned(count + i)] = keys[unsigned(start + i)]
        for i in range(size if len(values) else 0):
            to_values[unsigned(count + i)] = values[unsigned(start + i)]
        count += size


@inline
def _value(values: Array, i: Any) -> Any:
    return values[unsigned(i)] if len(values) else np.float32(1)


@functools.cache
def forward_of(fixed: int) -> Callable[..., None]:
    @kernel
    def forward(
        rows: Array,
        features: Array,
        values: Array,
        offsets: Array,
        bias: float,
        scales: Array,
        logits: Array,
        sums: Array,
    ) -> None:
        """Writes each sample's logit, and in `sums` the padded sum of its rows.

        `features` are indices into `rows`; empty `values` are ones. `scales` has each column's
        factor in the linear term, then in the pair term.
        """
        if fixed and rows.shape[1] != fixed:
            return
        dim, width, last = rows.shape[1], fixed or scales.shape[1], len(features) - 1
        for sample in range(len(logits)):
            start, stop = offsets[sample], offsets[sample + 1]
            for i in range(start + _AHEAD, stop + _AHEAD):
                prefetch_row(rows, features[unsigned(min(i, last))])
            if fixed == 1:
                weight = np.float32(0)
                for i in range(start, stop):
                    weight += _value(values, i) * rows[unsigned(features[unsigned(i)]), 0]
                logits[sample] = bias + scales[0, 0] * weight
                continue
            terms = splat(0)
            for column in range(0, dim, LANES):
                summed = squares = splat(0)
                for i in range(start, stop):
                    place = np.int64(features[unsigned(i)]) * dim + column
                    piece = _value(values, i) * load_some(rows, place, dim - column)
                    summed += piece
                    squares += piece * piece
                store(sums, sample * width + column, summed)
                terms += load(scales, column) * summed
                terms += load(scales, width + column) * (summed * summed - squares) * 0.5
            logits[sample] = bias + total(terms)

    return forward


@kernel
def log_losses(logits: Array, labels: Array, weights: Array, errors: Array, losses: Array) -> None:
    """Each sample's weighted loss, and its derivative by the logit."""
    for i in range(len(logits)):
        logit = np.float64(logits[i])
        small = math.exp(-abs(logit))
        errors[i] = weights[i] * (select(logit < 0, small, 1.0) / (1 + small) - labels[i])
        losses[i] = weights[i] * (max(logit, 0.0) - logit * labels[i] + math.log(1 + small))


@inline
def _owner(feature: Any, owners: Any) -> Any:
    """Sixteen rows in a run have one owner, since their weights or sums share a cache line."""
    scrambled = (np.uint64(feature) >> np.uint64(4)) * np.uint64(0x9E3779B1) & _LOW
    return scrambled * unsigned(owners) >> _HALF


@kernel
def route(
    features: Array,
    values: Array,
    offsets: Array,
    first: int,
    begin: int,
    bounds: Array,
    uses: Array,
    use_values: Array,
) -> None:
    """Sorts the features of some samples, numbered from `first`, into `uses` from `begin` on.

    A use is a feature above its sample's number. Owner o gets uses[bounds[o]:bounds[o + 1]].
    """
    owners, one = len(bounds) - 1, np.uint64(1)
    bounds[:] = 0
    for i in range(offsets[0], offsets[-1] if owners > 1 else 0):
        bounds[_owner(features[unsigned(i)], owners) + one] += 1
    bounds[0] = begin
    for owner in range(owners):
        bounds[owner + 1], begin = begin, begin + bounds[owner + 1]
    for sample in range(len(offsets) - 1):
        for i in range(offsets[sample], offsets[sample + 1]):
            feature = features[unsigned(i)]
            cursor = _owner(feature, owners) + one
            at = unsigned(bounds[cursor])
            bounds[cursor] += 1
            uses[at] = np.uint64(feature) << _HALF | unsigned(first + sample)
            if len(values):
                use_values[at] = values[unsigned(i)]


@kernel
def route_by_column(
    features: Array, columns: int, first: int, begin: int, bounds: Array, uses: Array
) -> None:
    """`route` for samples that have one feature in each column. Columns share no feature, so an
    owner takes whole ones, and nothing needs counting."""
    owners, count = len(bounds) - 1, len(features) // columns
    for owner in range(owners + 1):
        bounds[owner] = begin + count * (columns * owner // owners)
    for column in range(columns):
        for sample in range(count):
            feature = np.uint64(features[unsigned(sample * columns + column)])
            at = unsigned(begin + column * count + sample)
            uses[at] = feature << _HALF | unsigned(first + sample)


@kernel
def number_uses(uses: Array, bounds: Array, owner: int, slots: Array, places: Array) -> Any:
    """Numbers an owner's features from 1 as they first appear, in `places`, and counts them.

    `bounds` has a line from each `route`. `slots` is a hash table, a power of two long, of features
    above their numbers. Only a collision branches, and no store waits for a load to learn its
    address: where speculative store bypass is off, as in many VMs, that stalls every later load.
    """
    count, done, mask = np.uint64(0), 0, unsigned(len(slots) - 1)
    slots[:] = 0
    for span in range(len(bounds)):
        for i in range(bounds[span, owner], bounds[span, owner + 1]):
            feature = uses[unsigned(i)] >> _HALF
            slot = feature * np.uint64(0x9E3779B97F4A7C15) >> _HALF + np.uint64(8) & mask
            while min(slots[slot], slots[slot] >> _HALF ^ feature):
                slot = (slot + np.uint64(1)) & mask
            is_new = slots[slot] == 0
            count += np.uint64(is_new)
            slots[slot] = entry = select(is_new, feature << _HALF | count, slots[slot])
            places[unsigned(done)] = entry
            done += 1
    return np.int64(count)


@functools.cache
def backward_of(fixed: int) -> Callable[..., None]:
    @kernel
    def backward(
        rows: Array,
        uses: Array,
        use_values: Array,
        bounds: Array,
        owner: int,
        errors: Array,
        weights: Array,
        sums: Array,
        scales: Array,
        penalty: float,
        places: Array,
        distinct: Array,
        shrinks: Array,
        gradients: Array,
    ) -> None:
        """Lists an owner's features in distinct[1:], at their `places`, with their `gradients`.

        `shrinks` is scratch. Row 0 of it, and of `gradients`, is zero: a first use is added to it.
        """
        if fixed and rows.shape[1] != fixed:
            return
        dim, width = rows.shape[1], fixed or scales.shape[1]
        count, done, linear = np.int64(0), 0, scales[0, 0]
        pairs, l2 = scales[1, 1], np.float32(penalty)
        for span in range(len(bounds)):
            for i in range(bounds[span, owner], bounds[span, owner + 1]):
                use, value = uses[unsigned(i)], _value(use_values, i)
                sample, place = use & _LOW, np.int64(places[unsigned(done)])
                distinct[unsigned(place)], done = use >> _HALF, done + 1
                so_far, count = select(place > count, 0, place), max(place, count)
                error = value * errors[sample]
                if fixed == 1:
                    gradients[unsigned(place), 0] = gradients[unsigned(so_far), 0] + linear * error
                    continue
                # A row does not pair with itself; that and the penalty are multiples of it.
                shrink = l2 * weights[sample] - pairs * value * error
                shrinks[unsigned(place)] = shrinks[unsigned(so_far)] + shrink
                for column in range(0, width, LANES):
                    summed = load(sums, np.int64(sample) * width + column)
                    slope = load(scales, column) + load(scales, width + column) * summed
                    before = load(gradients, so_far * width + column)
                    store(gradients, place * width + column, before + error * slope)
        features = distinct[: count + 1]
        for own in range(1, 1 if fixed == 1 else count + 1):
            prefetch_coming(rows, features, own)
            for column in range(0, dim, LANES):
                row = load_some(rows, np.int64(features[own]) * dim + column, dim - column)
                shrunk = shrinks[own] * load(scales, 2 * width + column) * row
                at = own * width + column
                store(gradients, at, load(gradients, at) + shrunk)

    return backward
