"""Negative sampling that trains new rows against older ones, which are never written.

A pair of two frozen rows is skipped, so the work follows the new rows' share of the examples.
Layouts are as in negative_sampling.py.
"""

import math

import numpy as np

from graphmill.base.arrays import Array
from graphmill.kernels.cpu.compiler import inline, kernel
from graphmill.kernels.cpu.negative_sampling import SCORE_EVERY, Matrices, Windows, add, average
from graphmill.kernels.cpu.primitives import LANES, load, splat, store, total, unsigned


@inline
def _dot(inputs: Array, row: int, outputs: Array, other: int, width: int) -> float:
    products = splat(0.0)
    for column in range(0, width, LANES):
        products += load(inputs, row + column) * load(outputs, other + column)
    return float(total(products))


@kernel
def train(
    matrices: Matrices,
    windows: Windows,
    rates: tuple[float, float],
    averaged: bool,
    frozen: Array,
    outputs_frozen: bool,
    floats: Array,
) -> tuple[int, float, int]:
    """Like `skip_gram.train`, or with `averaged` CBOW, one pair at a time. `frozen` marks rows of
    the inputs, and with `outputs_frozen` of the outputs too. `floats` has 2 x width."""
    (inputs, outputs, strides, width), (tokens, spans, targets, _) = matrices, windows
    examples, (input_stride, output_stride) = len(targets), strides
    mean, step = floats[:width], floats[width : 2 * width]
    source, slope = mean if averaged else inputs, (rates[1] - rates[0]) / max(examples, 1)
    pairs, loss, scored = 0, 0.0, 0
    for example in range(examples):
        span = first, centre, stop = spans[example, 0], spans[example, 1], spans[example, 2]
        rate, own = rates[0] + slope * example, targets[example]
        scores, count = example < 4 or example % SCORE_EVERY == 0, stop - 1 - first
        if averaged:
            average(inputs, tokens, span, input_stride, mean, step)
        pairs += 1 if averaged else count
        scored += (1 if averaged else count) * scores
        for i in range(count):
            token = unsigned(tokens[unsigned(first + i + (first + i >= centre))])
            row, learns = np.int64(token) * input_stride, not frozen[token]
            read = 0 if averaged else row
            # A mean meets the outputs once, and each of its tokens then takes that step.
            for slot in range(0 if averaged and i else len(own)):
                other = own[slot] * output_stride
                output_learns = not (outputs_frozen and frozen[unsigned(own[slot])])
                if slot and own[slot] == own[0]:
                    continue
                if not (learns or output_learns or averaged or scores):
                    continue
                dot = _dot(source, read, outputs, other, width)
                wrong = dot if slot else -dot
                if scores:
                    loss += (wrong + abs(wrong)) / 2 + math.log1p(math.exp(-abs(wrong)))
                coef = np.float32((-rate if slot else rate) / (1 + math.exp(min(-wrong, 30.0))))
                for column in range(0, width, LANES):
                    add(step, column, load(outputs, other + column) * coef)
                    if output_learns:
                        add(outputs, other + column, load(source, read + column) * coef)
            for column in range(0, width if learns else 0, LANES):
                add(inputs, row + column, load(step, column))
            for column in range(0, 0 if averaged else width, LANES):
                store(step, column, splat(0.0))
    return pairs, loss, scored
