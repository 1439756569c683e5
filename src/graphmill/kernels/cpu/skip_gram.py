"""Skip-gram with one set of negatives for a whole window (Ji et al., 2016).

That turns a window into small matrix products, which run in registers. Every gradient comes from
the values before the window. Then each input meets the outputs in turn, and both step, so a row is
read once for both. The layouts are those of negative_sampling.py.
"""

import math
from typing import Any

import numpy as np

from graphmill.base.arrays import Array
from graphmill.kernels.cpu.compiler import inline, kernel
from graphmill.kernels.cpu.lanes import half_totals, load_halves
from graphmill.kernels.cpu.negative_sampling import (
    GROUP,
    SCORE_EVERY,
    Matrices,
    Windows,
    add,
    look_up_pages,
    offsets_of,
    prefetch_three,
    sigmoid,
)
from graphmill.kernels.cpu.primitives import LANES, load, prefetch_for_write, splat, store, unsigned

# An input's dot products with a group of outputs, and then its coefficients, take half a vector.
HALF = LANES // 2
_RIGHT = np.array([1, 0, 0, 0, 0, 0, 0, 0] * 2, np.float32)


@inline
def _multiply(inputs: Array, one: int, other: int, outputs: Array, six: Any, width: int) -> Any:
    """Two inputs by six outputs: eight loads feed twelve multiply-adds."""
    a = b = c = d = e = f = splat(0.0)
    for column in range(0, width, HALF):
        x = load_halves(inputs, one + column, other + column)
        a += x * load_halves(outputs, six[0] + column, six[0] + column)
        b += x * load_halves(outputs, six[1] + column, six[1] + column)
        c += x * load_halves(outputs, six[2] + column, six[2] + column)
        d += x * load_halves(outputs, six[3] + column, six[3] + column)
        e += x * load_halves(outputs, six[4] + column, six[4] + column)
        f += x * load_halves(outputs, six[5] + column, six[5] + column)
    return half_totals((a, b, c, d, e, f))


@inline
def _loss_of(dots: Array, count: int, own: Array, slot: int) -> float:
    loss = 0.0
    for k in range(GROUP):
        if slot + k == 0 or own[slot + k] != own[0]:
            for i in range(count):
                wrong = dots[i * HALF + k] * (1 if slot + k else -1)
                loss += (wrong + abs(wrong)) / 2 + math.log1p(math.exp(-abs(wrong)))
    return loss


@inline
def _to_coefs(dots: Array, count: int, own: Array, slot: int, rate: Any) -> None:
    """Turns each dot product into rate x (label - sigmoid)."""
    labels = load(_RIGHT, 0) * (rate if slot == 0 else np.float32(0))
    for at in range(0, count * HALF, LANES):
        store(dots, at, labels - sigmoid(load(dots, at)) * rate)
    for k in range(GROUP):
        if own[unsigned(slot + k)] == own[0] and slot + k:
            for i in range(count):
                dots[unsigned(i * HALF + k)] = 0


@inline
def _step(
    inputs: Array, rows: Array, outputs: Array, three: Any, column: int, coefs: Array
) -> None:
    """Steps 16 columns of three outputs and of the inputs, whose `rows` end at a negative one."""
    a = load(outputs, three[0] + column)
    b = load(outputs, three[1] + column)
    c = load(outputs, three[2] + column)
    to_a = to_b = to_c = splat(0.0)
    i = 0
    while rows[unsigned(i)] >= 0:  # a counted loop would be unrolled, and its end mispredicted
        place, at = rows[unsigned(i)] + column, i * HALF
        x, coef = load(inputs, place), coefs[unsigned(at)]
        to_a, x = to_a + x * coef, x + a * coef
        coef = coefs[unsigned(at + 1)]
        to_b, x = to_b + x * coef, x + b * coef
        coef = coefs[unsigned(at + 2)]
        to_c, x = to_c + x * coef, x + c * coef
        store(inputs, place, x)
        i += 1
    add(outputs, three[0] + column, to_a)
    add(outputs, three[1] + column, to_b)
    add(outputs, three[2] + column, to_c)


@inline
def _three(own: Array, slot: int, stride: int) -> Any:
    at = unsigned(slot)
    return own[at] * stride, own[at + unsigned(1)] * stride, own[at + unsigned(2)] * stride


@kernel
def train(
    matrices: Matrices, windows: Windows, rates: tuple[float, float], rows: Array, coefs: Array
) -> tuple[int, float, int]:
    """Trains examples in order, at a rate that moves from the first of `rates` to the second.
    Returns the pairs trained, a sum of losses, and the pairs in that sum.

    Inputs are trained in pieces, one shorter than the int64 scratch `rows`. `coefs` is scratch
    too: len(rows) x HALF for each group.
    """
    (inputs, outputs, strides, width), (tokens, spans, targets, lead) = matrices, windows
    examples, (input_stride, output_stride) = len(targets), strides
    slope = (rates[1] - rates[0]) / max(examples, 1)
    pairs, loss, scored = 0, 0.0, 0
    for example in range(examples):
        look_up_pages(matrices, windows, example)
        first, centre, stop = spans[example, 0], spans[example, 1], spans[example, 2]
        rate, own = np.float32(rates[0] + slope * example), targets[example]
        later = targets[unsigned(min(example + 1, examples - 1))]
        coming = tokens[unsigned(min(centre + lead, len(tokens) - 1))] * input_stride
        scores = example < 4 or example % SCORE_EVERY == 0
        while first < stop - 1:
            count = min(stop - 1 - first, len(rows) - 1)
            for i in range(count):
                rows[i] = tokens[unsigned(first + i + (first + i >= centre))] * input_stride
            rows[unsigned(count)] = rows[0]  # a partner for an odd one
            first, pairs, scored = first + count, pairs + count, scored + count * scores

            for group in range(len(coefs)):
                slot, dots = group * GROUP, coefs[group]
                six = offsets_of(targets, example, slot, output_stride)
                for i in range(0, count, 2):
                    one, other = rows[unsigned(i)], rows[unsigned(i + 1)]
                    store(dots, i * HALF, _multiply(inputs, one, other, outputs, six, width))
                if scores:
                    loss += _loss_of(dots, count, own, slot)
                _to_coefs(dots, count, own, slot, rate)

            rows[unsigned(count)] = -1
            for half in range(2 * len(coefs)):
                three = _three(own, 3 * half, output_stride)
                ahead = _three(later, 3 * half, output_stride)
                its_coefs = coefs[unsigned(half >> 1), unsigned(3 * (half & 1)) :]
                for column in range(0, width, LANES):
                    prefetch_three(outputs, ahead, column)
                    prefetch_for_write(inputs, coming + column)
                    _step(inputs, rows, outputs, three, column, its_coefs)
    return pairs, loss, scored
