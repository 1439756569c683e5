"""Features of a click log, and the factorisation machine (Rendle, 2010) that learns from them.

A feature's row is its weight, then its vector. The sum over pairs of features is half the square of
their sum less the sum of their squares, so a sample costs time in proportion to its features.
Logistic regression is the same with no vector.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from graphmill.base.arrays import Array
from graphmill.kernels.cpu.compiler import kernel
from graphmill.kernels.cpu.lanes import load_some, load_word
from graphmill.kernels.cpu.primitives import LANES, load, splat, store, total, unsigned
from graphmill.kernels.cpu.random import draw, mix

_POINT, _ZERO = b".0"
_CAPITALISED = tuple(np.uint64(int.from_bytes(word, "little")) for word in (b"True", b"False"))


@kernel
def hash_text(column: Any, text: Array, offsets: Array, keys: Array) -> None:
    """A key for each cell of a column: its length, then its bytes eight at a time."""
    for i in range(len(keys)):
        start, stop = offsets[i], offsets[i + 1]
        # pandas writes 7 as 7.0 in a file whose column has a gap.
        if stop - start > 2 and text[stop - 2] == _POINT and text[stop - 1] == _ZERO:
            stop -= 2
        key = draw(column, stop - start)
        while start + 8 <= stop:
            key, start = mix(key ^ load_word(text, start)), start + 8
        if start < stop:
            word = np.uint64(0)
            for byte in range(stop - start):
                word |= np.uint64(text[unsigned(start + byte)]) << np.uint64(8 * byte)
            # pandas writes True where Parquet and most others have true.
            if start == offsets[i] and (word == _CAPITALISED[0] or word == _CAPITALISED[1]):
                word |= np.uint64(0x20)
            key = mix(key ^ word)
        keys[i] = key


@kernel
def hash_buckets(column: Any, bits: Array, dropped: int, keys: Array) -> None:
    """A key for each number, given as the bits of a float32. Dropping the low bits leaves buckets
    of equal width on a logarithmic scale. Every NaN, which is an empty cell, is one bucket."""
    for i in range(len(keys)):
        size = bits[i] & 0x7FFFFFFF
        bucket = -1 if size > 0x7F800000 else (np.int64(bits[i]) >> dropped) * (size != 0)
        keys[i] = mix(draw(column, bucket))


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


@functools.cache
def machine_of(
    fixed: int,
) -> Callable[[Array, Array, Array, Array, float, Array, Array, Array, Array], tuple[float, float]]:
    """For rows of a `fixed` width, or of any with 0."""

    @kernel
    def machine(
        rows: Array,
        features: Array,
        values: Array,
        offsets: Array,
        bias: float,
        roles: Array,
        logits: Array,
        labels: Array,
        gradients: Array,
    ) -> tuple[float, float]:
        """Writes each sample's logit. With labels, adds to the padded `gradients`, and returns the
        summed log loss and the bias's gradient.

        `features` are indices into `rows`; empty `values` are ones. `roles` has each column's
        factor in the linear term, in the pair term and in the penalty, then a row of scratch.
        """
        dim, width = fixed or rows.shape[1], fixed or roles.shape[1]
        loss = slope = 0.0
        for sample in range(len(logits)):
            start, stop, terms = offsets[sample], offsets[sample + 1], splat(0)
            for column in range(0, dim, LANES):
                summed = squares = splat(0)
                for i in range(start, stop):
                    value = values[unsigned(i)] if len(values) else np.float32(1)
                    place = np.int64(features[unsigned(i)]) * dim + column
                    piece = value * load_some(rows, place, dim - column)
                    summed += piece
                    squares += piece * piece
                store(roles, 3 * width + column, summed)
                terms += load(roles, column) * summed
                terms += load(roles, width + column) * (summed * summed - squares) * 0.5
            logits[sample] = logit = bias + total(terms)
            if not len(labels):
                continue
            error = 1 / (1 + math.exp(-logit)) - labels[sample]
            loss += max(logit, 0.0) - logit * labels[sample] + math.log1p(math.exp(-abs(logit)))
            slope += error
            for column in range(0, dim, LANES):
                pairs = error * load(roles, width + column)
                shared = error * load(roles, column) + pairs * load(roles, 3 * width + column)
                penalty = load(roles, 2 * width + column)
                for i in range(start, stop):
                    value = values[unsigned(i)] if len(values) else np.float32(1)
                    row = np.int64(features[unsigned(i)])
                    piece = load_some(rows, row * dim + column, dim - column)
                    gradient = value * (shared - value * pairs * piece) + penalty * piece
                    place = row * width + column
                    store(gradients, place, load(gradients, place) + gradient)
        return loss, slope

    return machine
