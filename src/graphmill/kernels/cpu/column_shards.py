"""Negative sampling on one shard of the columns, for matrices that ranks split by dimension.

A batch takes three passes: `find_dots` gives this slice's share of every dot product; once the
shares are summed, `find_coefs` turns them into steps; `adjust` applies those to the slice.

All steps of a batch come from the same old dot products, so those of a row that it meets many times
would add up and overshoot. Each row's curvature is summed, in hashed bins, and a row beyond a limit
has its steps scaled down to it. A negative is scaled no less than its example's right output, or
the outputs would all drift away from the inputs. Layouts are as in negative_sampling.py.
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
    loss_of,
    offsets_of,
    prefetch_three,
    store_six,
    sum_output_steps,
    to_coefs,
)
from graphmill.kernels.cpu.primitives import LANES, load, prefetch, unsigned
from graphmill.kernels.cpu.random import below


@kernel
def find_dots(
    matrices: Matrices, windows: Windows, averaged: bool, floats: Array, dots: Array
) -> None:
    """Writes the dot products of all examples, one after another. Scratch: 2 x width `floats`."""
    (inputs, outputs, strides, width), (tokens, spans, targets, lead) = matrices, windows
    (examples, slots), (input_stride, output_stride), at = targets.shape, strides, 0
    mean, unused = floats[:width], floats[width : 2 * width]
    source = mean if averaged else inputs
    for example in range(examples):
        span = first, centre, stop = spans[example, 0], spans[example, 1], spans[example, 2]
        coming = tokens[unsigned(min(centre + lead, len(tokens) - 1))] * input_stride
        if averaged:
            average(inputs, tokens, span, input_stride, mean, unused)
        count = 1 if averaged else stop - 1 - first
        for slot in range(0, slots, GROUP):
            six = offsets_of(targets, example, slot, output_stride)
            ahead = offsets_of(targets, min(example + 1, examples - 1), slot, output_stride)
            fetched, share = 0, (width // LANES + count - 1) // count * LANES
            for i in range(count):
                for column in range(fetched, min(fetched + share, width), LANES):
                    prefetch_three(outputs, ahead[:3], column)
                    prefetch_three(outputs, ahead[3:], column)
                    prefetch(inputs, coming + column)
                fetched += share
                token = tokens[unsigned(first + i + (first + i >= centre))]
                row = 0 if averaged else token * input_stride
                dot_six(source, row, outputs, six, width, dots, at + i * slots + slot)
        at += count * slots


@inline
def _bin(loads: Array, row: Any, is_output: Any) -> Any:
    bits = unsigned(2 * row + is_output) * np.uint64(0x9E3779B97F4A7C15)
    return unsigned(below(bits, len(loads)))


@inline
def _curvature(coef: Any, per_rate: Any) -> Any:
    """The rate times the loss's curvature, but never under a quarter of the coefficient."""
    return abs(coef) * max(np.float32(1) - abs(coef) * per_rate, np.float32(0.25))


@kernel
def find_coefs(
    dots: Array,
    windows: Windows,
    averaged: bool,
    negatives: int,
    apart: bool,
    rate: float,
    loads: Array,
    coefs: Array,
) -> tuple[int, float, int]:
    """Fills `coefs`, which has 16 floats to spare, as `dots` has, and sums the curvature by row in
    `loads`. `apart`: the outputs are another matrix. Returns what `skip_gram.train` does."""
    tokens, spans, targets, _ = windows
    slots, pairs, loss, scored = targets.shape[1], 0, 0.0, 0
    per_rate = np.float32(1 / rate)
    for i in range(len(loads)):
        loads[i] = 0
    for example in range(len(spans)):
        first, centre, stop = spans[example, 0], spans[example, 1], spans[example, 2]
        count, own = 1 if averaged else stop - 1 - first, dots[pairs * slots :]
        if example % SCORE_EVERY == 0:
            loss += loss_of(own, count, targets, example)
            scored += count
        steps, pitch = coefs[pairs * slots :], 0 if averaged else slots
        to_coefs(own, steps, count, targets, example, np.float32(rate))
        pairs += count
        for i in range(stop - 1 - first):
            size = np.float32(0)
            for at in range(i * pitch, i * pitch + slots, GROUP):
                for slot in range(GROUP):
                    size += _curvature(steps[unsigned(at + slot)], per_rate)
            loads[_bin(loads, tokens[unsigned(first + i + (first + i >= centre))], False)] += size
        for slot in range(negatives + 1):
            size = np.float32(0)
            for i in range(count):
                size += _curvature(steps[unsigned(i * slots + slot)], per_rate)
            loads[_bin(loads, targets[example, slot], apart)] += size
    return pairs, loss, scored


@inline
def _damping(loads: Array, row: Any, is_output: Any, limit: float) -> Any:
    most: Any = np.float32(limit)
    return most / max(loads[_bin(loads, row, is_output)], most)


@kernel
def adjust(
    matrices: Matrices,
    windows: Windows,
    averaged: bool,
    apart: bool,
    coefs: Array,
    loads: Array,
    limit: float,
    rows: Array,
    floats: Array,
) -> None:
    """Steps each example's rows in turn. Scratch: int64 `rows` for the most inputs of an example,
    and that many `floats` more than (slots + 2) x width."""
    (inputs, outputs, strides, width), (tokens, spans, targets, lead) = matrices, windows
    (examples, slots), (input_stride, output_stride), at = targets.shape, strides, 0
    mean, unused = floats[:width], floats[width : 2 * width]
    steps, scales = floats[2 * width : (slots + 2) * width], floats[(slots + 2) * width :]
    source, pitch = (mean, 0) if averaged else (inputs, slots)
    for example in range(examples):
        span = first, centre, stop = spans[example, 0], spans[example, 1], spans[example, 2]
        members, later = stop - 1 - first, min(example + 1, examples - 1)
        coming = tokens[unsigned(min(centre + lead, len(tokens) - 1))] * input_stride
        for i in range(members):
            token = tokens[unsigned(first + i + (first + i >= centre))]
            rows[unsigned(i)] = token * input_stride
            scales[unsigned(i)] = _damping(loads, token, False, limit)
        count, first_row = 1 if averaged else members, rows[0]
        if averaged:
            average(inputs, tokens, span, input_stride, mean, unused)
            rows[0] = 0
        for slot in range(0, slots, GROUP):
            ahead = offsets_of(targets, later, slot, output_stride)
            for column in range(0, width, LANES):
                prefetch_three(outputs, ahead[:3], column)
                sums = sum_output_steps(source, rows, count, column, coefs, at + slot, slots)
                store_six(steps, slot * width + column, width, sums)
        rows[0] = first_row
        for slot in range(0, slots, GROUP):
            six = offsets_of(targets, example, slot, output_stride)
            ahead = offsets_of(targets, later, slot, output_stride)
            for column in range(0, width, LANES):
                prefetch_three(outputs, ahead[3:], column)
                prefetch(inputs, coming + column)
                a, b, c, d, e, f = load_six(outputs, six, column)
                for i in range(members):
                    coef = at + i * pitch + slot
                    x = a * coefs[unsigned(coef)] + b * coefs[unsigned(coef + 1)]
                    x = x + c * coefs[unsigned(coef + 2)] + d * coefs[unsigned(coef + 3)]
                    x = x + e * coefs[unsigned(coef + 4)] + f * coefs[unsigned(coef + 5)]
                    add(inputs, rows[unsigned(i)] + column, x * scales[unsigned(i)])
        most = _damping(loads, targets[unsigned(example), 0], apart, limit)
        for slot in range(slots):
            target = targets[unsigned(example), unsigned(slot)]
            scale = min(_damping(loads, target, apart, limit), most)
            for column in range(0, width, LANES):
                step = load(steps, slot * width + column) * scale
                add(outputs, target * output_stride + column, step)
        at += count * slots
