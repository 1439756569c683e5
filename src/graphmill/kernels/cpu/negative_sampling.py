"""The parts of a step of negative sampling (Mikolov et al., 2013) that its kernels share.

An example is a few input rows and a few output rows, the first of them right and the others
negatives. Matrices come flat. Rows lie a stride apart, and their first `width` floats, a multiple
of 16, are trained. Outputs come in groups of six, as many as fill AVX2's registers; a negative
equal to the right output is padding, and does nothing.
"""

import math
from typing import Any

import numpy as np

from graphmill.base.arrays import Array
from graphmill.kernels.cpu.compiler import inline
from graphmill.kernels.cpu.primitives import (
    LANES,
    load,
    maximum,
    minimum,
    prefetch_for_write,
    splat,
    store,
    total,
    unsigned,
)

GROUP = 6
# The loss takes logarithms, so only the first examples and one in so many after are scored.
SCORE_EVERY = 97
_BURST = 16

# The inputs, the outputs, their strides, and the width.
Matrices = tuple[Array, Array, tuple[int, int], int]
# The tokens, spans and targets of examples, and how many tokens past a centre to prefetch.
Windows = tuple[Array, Array, Array, int]


@inline
def sigmoid(x: Any) -> Any:
    """To within 1e-5, as exp(-x / 16) by its series, squared four times. NaN comes through."""
    t = minimum(maximum(x, -12.0), 12.0) * -0.0625
    power = 1.0 + t * (1.0 + t * (0.5 + t * (1 / 6 + t * (1 / 24 + t * (1 / 120)))))
    for _ in range(4):
        power = power * power
    return 1.0 / (1.0 + power)


@inline
def offsets_of(targets: Array, example: int, slot: int, stride: int) -> Any:
    row, at = targets[unsigned(example)], unsigned(slot)
    return (
        row[at] * stride,
        row[at + unsigned(1)] * stride,
        row[at + unsigned(2)] * stride,
        row[at + unsigned(3)] * stride,
        row[at + unsigned(4)] * stride,
        row[at + unsigned(5)] * stride,
    )


@inline
def dot_six(
    inputs: Array, row: int, outputs: Array, six: Any, width: int, dots: Array, at: Any
) -> None:
    a = b = c = d = e = f = splat(0.0)
    for column in range(0, width, LANES):
        x = load(inputs, row + column)
        a += x * load(outputs, six[0] + column)
        b += x * load(outputs, six[1] + column)
        c += x * load(outputs, six[2] + column)
        d += x * load(outputs, six[3] + column)
        e += x * load(outputs, six[4] + column)
        f += x * load(outputs, six[5] + column)
    dots[unsigned(at)], dots[unsigned(at + 1)] = total(a), total(b)
    dots[unsigned(at + 2)], dots[unsigned(at + 3)] = total(c), total(d)
    dots[unsigned(at + 4)], dots[unsigned(at + 5)] = total(e), total(f)


@inline
def loss_of(dots: Array, count: int, targets: Array, example: int) -> float:
    loss, slots = 0.0, targets.shape[1]
    for at in range(count * slots):
        slot = at % slots
        if not slot or targets[example, slot] != targets[example, 0]:
            wrong = dots[at] if slot else -dots[at]
            loss += (wrong + abs(wrong)) / 2 + math.log1p(math.exp(-abs(wrong)))
    return loss


@inline
def to_coefs(
    dots: Array, coefs: Array, count: int, targets: Array, example: int, rate: Any
) -> None:
    """Turns each dot product into rate x (label - sigmoid)."""
    slots, row = targets.shape[1], targets[unsigned(example)]
    for at in range(0, count * slots, LANES):
        store(coefs, at, sigmoid(load(dots, at)) * -rate)
    at = 0
    while at < count * slots:
        coefs[unsigned(at)] += rate
        at += slots
    for slot in range(1, slots):
        if row[unsigned(slot)] == row[0]:
            for i in range(count):
                coefs[unsigned(i * slots + slot)] = 0


@inline
def sum_output_steps(
    inputs: Array, rows: Array, count: int, column: int, coefs: Array, at: int, slots: int
) -> Any:
    a = b = c = d = e = f = splat(0.0)
    for i in range(count):
        x = load(inputs, rows[unsigned(i)] + column)
        a += x * coefs[unsigned(at)]
        b += x * coefs[unsigned(at + 1)]
        c += x * coefs[unsigned(at + 2)]
        d += x * coefs[unsigned(at + 3)]
        e += x * coefs[unsigned(at + 4)]
        f += x * coefs[unsigned(at + 5)]
        at += slots
    return a, b, c, d, e, f


@inline
def load_six(outputs: Array, six: Any, column: int) -> Any:
    return (
        load(outputs, six[0] + column),
        load(outputs, six[1] + column),
        load(outputs, six[2] + column),
        load(outputs, six[3] + column),
        load(outputs, six[4] + column),
        load(outputs, six[5] + column),
    )


@inline
def store_six(steps: Array, at: int, width: int, six: Any) -> None:
    store(steps, at, six[0])
    store(steps, at + width, six[1])
    store(steps, at + 2 * width, six[2])
    store(steps, at + 3 * width, six[3])
    store(steps, at + 4 * width, six[4])
    store(steps, at + 5 * width, six[5])


@inline
def add(array: Array, offset: int, step: Any) -> None:
    store(array, offset, load(array, offset) + step)


@inline
def prefetch_three(outputs: Array, rows: Any, column: int) -> None:
    """For writing: a row that another core holds then changes hands once, not twice."""
    prefetch_for_write(outputs, rows[0] + column)
    prefetch_for_write(outputs, rows[1] + column)
    prefetch_for_write(outputs, rows[2] + column)


@inline
def look_up_pages(matrices: Matrices, windows: Windows, example: int) -> None:
    """Now and then, touches the rows of the coming examples, so that their page lookups overlap."""
    (inputs, outputs, strides, _), (tokens, spans, targets, lead) = matrices, windows
    if example % _BURST == 0:
        for later in range(example + 2, min(example + 2 + _BURST, len(spans))):
            token = tokens[unsigned(min(spans[unsigned(later), 1] + lead, len(tokens) - 1))]
            prefetch_for_write(inputs, token * strides[0])
            for target in targets[unsigned(later)]:
                prefetch_for_write(outputs, target * strides[1])


@inline
def average(inputs: Array, tokens: Array, span: Any, stride: int, mean: Array, step: Array) -> None:
    first, centre, stop = span
    share = np.float32(1) / np.float32(stop - first - 1)
    for column in range(0, len(mean), LANES):
        x = splat(0.0)
        for place in range(first, stop - 1):
            x += load(inputs, tokens[unsigned(place + (place >= centre))] * stride + column)
        store(mean, column, x * share)
        store(step, column, splat(0.0))
