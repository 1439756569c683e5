"""Trains vectors by negative sampling (Mikolov et al., 2013): skip-gram, CBOW and LINE.

An example is a few input rows and a few output rows, the first of them right and the others
negatives. Sharing one set of negatives over a window (Ji et al., 2016) turns an example into three
small matrix products, which run in registers: dot products, the outputs' steps, the inputs' steps.
All three use the values from before the example, so it is one exact gradient step.

Matrices come flat. Rows lie a stride apart, and their first `width` floats, a multiple of 16, are
trained. Outputs come in groups of six, as many as fill AVX2's registers; a negative equal to the
right output is padding, and does nothing.
"""

import math
from typing import Any

import numpy as np

from graphmill.base.arrays import Array
from graphmill.kernels.cpu.compiler import inline, kernel
from graphmill.kernels.cpu.primitives import (
    LANES,
    load,
    maximum,
    minimum,
    prefetch,
    splat,
    store,
    total,
    unsigned,
)
from graphmill.kernels.cpu.random import below, draw

GROUP = 6
# The loss takes logarithms, so only the first examples and one in so many after are scored.
SCORE_EVERY = 97


@kernel
def find_windows(tokens: Array, window: int, stream: Any, spans: Array, targets: Array) -> int:
    """Makes an example of each token that has company, and returns how many there are.

    A negative token ends a sentence. A row of `spans` becomes (first, centre, stop) in `tokens`,
    reaching 1..window each way, and the row of `targets` is filled with the centre's token.
    """
    count = start = stop = 0
    for centre in range(len(tokens)):
        if centre >= stop:
            start = stop = centre
            while stop < len(tokens) and tokens[stop] >= 0:
                stop += 1
        if stop - start > 1:
            reach = 1 + below(draw(stream, centre), window)
            spans[count, 0], spans[count, 1] = max(start, centre - reach), centre
            spans[count, 2] = min(stop, centre + reach + 1)
            for slot in range(targets.shape[1]):
                targets[count, slot] = tokens[centre]
            count += 1
    return count


@kernel
def find_pairs(pairs: Array, spans: Array, targets: Array) -> None:
    """`find_windows` for rows of (input, centre), read as one run of tokens."""
    for i in range(len(pairs)):
        spans[i, 0], spans[i, 1], spans[i, 2] = 2 * i, 2 * i + 1, 2 * i + 2
        for slot in range(targets.shape[1]):
            targets[i, slot] = pairs[i, 1]


@inline
def _sigmoid(x: Any) -> Any:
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
def to_gains(
    dots: Array, gains: Array, count: int, targets: Array, example: int, rate: Any
) -> None:
    """Turns each dot product into rate x (label - sigmoid)."""
    slots, row = targets.shape[1], targets[unsigned(example)]
    for at in range(0, count * slots, LANES):
        store(gains, at, _sigmoid(load(dots, at)) * -rate)
    at = 0
    while at < count * slots:
        gains[unsigned(at)] += rate
        at += slots
    for slot in range(1, slots):
        if row[unsigned(slot)] == row[0]:
            for i in range(count):
                gains[unsigned(i * slots + slot)] = 0


@inline
def sum_output_steps(
    inputs: Array, rows: Array, count: int, column: int, gains: Array, at: int, slots: int
) -> Any:
    a = b = c = d = e = f = splat(0.0)
    for i in range(count):
        x = load(inputs, rows[unsigned(i)] + column)
        a += x * gains[unsigned(at)]
        b += x * gains[unsigned(at + 1)]
        c += x * gains[unsigned(at + 2)]
        d += x * gains[unsigned(at + 3)]
        e += x * gains[unsigned(at + 4)]
        f += x * gains[unsigned(at + 5)]
        at += slots
    return a, b, c, d, e, f


@inline
def _step_inputs(
    inputs: Array, rows: Array, count: int, column: int, six: Any, gains: Array, at: int, slots: int
) -> None:
    for i in range(count):
        place = rows[unsigned(i)] + column
        x = load(inputs, place) + six[0] * gains[unsigned(at)]
        x += six[1] * gains[unsigned(at + 1)]
        x += six[2] * gains[unsigned(at + 2)]
        x += six[3] * gains[unsigned(at + 3)]
        x += six[4] * gains[unsigned(at + 4)]
        store(inputs, place, x + six[5] * gains[unsigned(at + 5)])
        at += slots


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
def _step_one(x: Any, outputs: Array, six: Any, column: int, gains: Any) -> Any:
    """Steps six outputs for their only input, and returns that input's step."""
    a, b, c, d, e, f = load_six(outputs, six, column)
    step = a * gains[0] + b * gains[1] + c * gains[2] + d * gains[3] + e * gains[4] + f * gains[5]
    add(outputs, six[0] + column, x * gains[0])
    add(outputs, six[1] + column, x * gains[1])
    add(outputs, six[2] + column, x * gains[2])
    add(outputs, six[3] + column, x * gains[3])
    add(outputs, six[4] + column, x * gains[4])
    add(outputs, six[5] + column, x * gains[5])
    return step


@inline
def prefetch_three(outputs: Array, rows: Any, column: int) -> None:
    prefetch(outputs, rows[0] + column)
    prefetch(outputs, rows[1] + column)
    prefetch(outputs, rows[2] + column)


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


@inline
def _spread(inputs: Array, tokens: Array, span: Any, stride: int, step: Array) -> None:
    first, centre, stop = span
    for place in range(first, stop - 1):
        row = tokens[unsigned(place + (place >= centre))] * stride
        for column in range(0, len(step), LANES):
            add(inputs, row + column, load(step, column))


@kernel
def train(
    inputs: Array,
    outputs: Array,
    strides: tuple[int, int],
    width: int,
    tokens: Array,
    spans: Array,
    targets: Array,
    averaged: bool,
    lead: int,
    rates: tuple[float, float],
    rows: Array,
    floats: Array,
) -> tuple[int, float, int]:
    """Trains examples in order, at a rate that moves from the first of `rates` to the second.
    Returns the pairs trained, a sum of losses, and the pairs in that sum.

    An example's inputs are the tokens of its span, without the centre. With `averaged` (CBOW) their
    mean is the one input, and each takes its whole step. The token `lead` places past a centre is
    prefetched. Inputs are trained in pieces as long as the int64 scratch `rows`. The scratch
    `floats` has (slots + 2) x width + len(rows) x slots + 16.
    """
    (examples, slots), (input_stride, output_stride) = targets.shape, strides
    mean, step = floats[:width], floats[width : 2 * width]
    steps, gains = floats[2 * width : (slots + 2) * width], floats[(slots + 2) * width :]
    source, destination = (mean, step) if averaged else (inputs, inputs)
    slope = (rates[1] - rates[0]) / max(examples, 1)
    pairs, loss, scored = 0, 0.0, 0
    for example in range(examples):
        span = first, centre, stop = spans[example, 0], spans[example, 1], spans[example, 2]
        rate, later = np.float32(rates[0] + slope * example), min(example + 2, examples - 1)
        coming = tokens[unsigned(min(centre + lead, len(tokens) - 1))] * input_stride
        if averaged:
            average(inputs, tokens, span, input_stride, mean, step)
            first, stop = centre, centre + 2
        while first < stop - 1:
            count = min(stop - 1 - first, len(rows))
            for i in range(count):
                place = first + i + (first + i >= centre)
                rows[unsigned(i)] = 0 if averaged else tokens[unsigned(place)] * input_stride
            first += count
            pairs += count

            for slot in range(0, slots, GROUP):
                six = offsets_of(targets, example, slot, output_stride)
                for i in range(count):
                    dot_six(source, rows[unsigned(i)], outputs, six, width, gains, i * slots + slot)
            if example < 4 or example % SCORE_EVERY == 0:
                loss += loss_of(gains, count, targets, example)
                scored += count
            to_gains(gains, gains, count, targets, example, rate)

            if count == 1 and slots == GROUP:  # the usual LINE and CBOW: one pass does both steps
                six = offsets_of(targets, example, 0, output_stride)
                ahead = offsets_of(targets, later, 0, output_stride)
                held = gains[0], gains[1], gains[2], gains[3], gains[4], gains[5]
                for column in range(0, width, LANES):
                    prefetch_three(outputs, ahead[:3], column)
                    prefetch_three(outputs, ahead[3:], column)
                    prefetch(inputs, coming + column)
                    x = load(source, rows[0] + column)
                    add(destination, rows[0] + column, _step_one(x, outputs, six, column, held))
                continue

            # Prefetches are spread over both products, so that they never queue for a buffer.
            for slot in range(0, slots, GROUP):
                ahead = offsets_of(targets, later, slot, output_stride)
                for column in range(0, width, LANES):
                    prefetch_three(outputs, ahead[:3], column)
                    sums = sum_output_steps(source, rows, count, column, gains, slot, slots)
                    store_six(steps, slot * width + column, width, sums)
            for slot in range(0, slots, GROUP):
                six = offsets_of(targets, example, slot, output_stride)
                ahead = offsets_of(targets, later, slot, output_stride)
                for column in range(0, width, LANES):
                    prefetch_three(outputs, ahead[3:], column)
                    prefetch(inputs, coming + column)
                    old = load_six(outputs, six, column)
                    _step_inputs(destination, rows, count, column, old, gains, slot, slots)
            for slot in range(slots):
                row = targets[unsigned(example), unsigned(slot)] * output_stride
                for column in range(0, width, LANES):
                    add(outputs, row + column, load(steps, slot * width + column))
        if averaged:
            _spread(inputs, tokens, span, input_stride, step)
    return pairs, loss, scored
