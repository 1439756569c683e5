"""Negative sampling where an example has one input: an edge of LINE, or CBOW's mean of a window.

Every gradient comes from the values before the example. Layouts are as in negative_sampling.py.
"""

from typing import Any

import numpy as np

from graphmill.base.arrays import Array
from graphmill.kernels.cpu.compiler import inline, kernel
from graphmill.kernels.cpu.negative_sampling import (
    GROUP,
    SCORE_EVERY,
    Matrices,
    Windows,
    add,
    average,
    dot_six,
    load_six,
    look_up_pages,
    loss_of,
    offsets_of,
    prefetch_three,
    to_coefs,
)
from graphmill.kernels.cpu.primitives import LANES, load, prefetch_for_write, unsigned


@inline
def _step_one(x: Any, outputs: Array, six: Any, column: int, coefs: Any) -> Any:
    """Steps six outputs for their only input, and returns that input's step."""
    a, b, c, d, e, f = load_six(outputs, six, column)
    step = a * coefs[0] + b * coefs[1] + c * coefs[2] + d * coefs[3] + e * coefs[4] + f * coefs[5]
    add(outputs, six[0] + column, x * coefs[0])
    add(outputs, six[1] + column, x * coefs[1])
    add(outputs, six[2] + column, x * coefs[2])
    add(outputs, six[3] + column, x * coefs[3])
    add(outputs, six[4] + column, x * coefs[4])
    add(outputs, six[5] + column, x * coefs[5])
    return step


@inline
def _spread(inputs: Array, tokens: Array, span: Any, stride: int, step: Array) -> None:
    first, centre, stop = span
    for place in range(first, stop - 1):
        row = tokens[unsigned(place + (place >= centre))] * stride
        for column in range(0, len(step), LANES):
            add(inputs, row + column, load(step, column))


@kernel
def train(
    matrices: Matrices, windows: Windows, rates: tuple[float, float], averaged: bool, floats: Array
) -> tuple[int, float, int]:
    """Like `skip_gram.train`. The input is a span's first token or, with `averaged`, the mean of
    its tokens, which each take the mean's whole step. `floats` has 2 x width + slots + 16."""
    (inputs, outputs, strides, width), (tokens, spans, targets, lead) = matrices, windows
    (examples, slots), (input_stride, output_stride) = targets.shape, strides
    mean, step, coefs = floats[:width], floats[width : 2 * width], floats[2 * width :]
    source, destination = (mean, step) if averaged else (inputs, inputs)
    slope, loss, scored = (rates[1] - rates[0]) / max(examples, 1), 0.0, 0
    for example in range(examples):
        look_up_pages(matrices, windows, example)
        span = first, centre, _ = spans[example, 0], spans[example, 1], spans[example, 2]
        rate, later = np.float32(rates[0] + slope * example), min(example + 2, examples - 1)
        coming = tokens[unsigned(min(centre + lead, len(tokens) - 1))] * input_stride
        row = 0 if averaged else tokens[unsigned(first)] * input_stride
        if averaged:
            average(inputs, tokens, span, input_stride, mean, step)
        for slot in range(0, slots, GROUP):
            six = offsets_of(targets, example, slot, output_stride)
            dot_six(source, row, outputs, six, width, coefs, slot)
        if example < 4 or example % SCORE_EVERY == 0:
            loss += loss_of(coefs, 1, targets, example)
            scored += 1
        to_coefs(coefs, coefs, 1, targets, example, rate)
        for slot in range(0, slots, GROUP):
            six = offsets_of(targets, example, slot, output_stride)
            ahead, own = offsets_of(targets, later, slot, output_stride), coefs[slot:]
            held = own[0], own[1], own[2], own[3], own[4], own[5]
            for column in range(0, width, LANES):
                prefetch_three(outputs, ahead[:3], column)
                prefetch_three(outputs, ahead[3:], column)
                prefetch_for_write(inputs, coming + column)
                x = load(source, row + column)
                add(destination, row + column, _step_one(x, outputs, six, column, held))
        if averaged:
            _spread(inputs, tokens, span, input_stride, step)
    return examples, loss, scored
