"""Trains ComplEx, DistMult, TransE and RotatE by a sampled softmax (Jean et al., 2015).

An example is (anchor, relation, answer, whether the anchor could be an answer). The relation turns
the anchor's vector into a query, which should score the answer above the other nodes. A batch
shares its negatives (Lerer et al., 2019), so its scores and both of their gradients are matrix
products. The anchor, which is often the strongest rival, is not left to the sample. The penalty is
N3 (Lacroix et al., 2018).

A row is `width` floats and then their sums of squared gradients, for Adagrad. A complex number is
two adjacent floats. Relation r is numbered 2 r from source to target, and 2 r + 1 backwards.
"""

import functools
import math
from typing import Any

import numpy as np

from graphmill.base.arrays import Array
from graphmill.kernels.cpu.compiler import Kernel, inline, kernel
from graphmill.kernels.cpu.lanes import imaginary_parts, real_parts, swapped_parts
from graphmill.kernels.cpu.primitives import (
    LANES,
    load,
    maximum,
    prefetch_for_write,
    select,
    splat,
    square_root,
    store,
    total,
    unsigned,
)
from graphmill.kernels.cpu.products import ROWS, multiply

# Examples that are scored together, while their rows stay in the cache.
TILE = 8 * ROWS
# The planes of a tile's scratch.
_ANCHOR, _ANSWER, _QUERY, _TO_QUERY = range(4)
PLANES = 4
# Times a vector: itself, its conjugate, and its negative.
_SIGNS = np.array([[1, 1] * 8, [1, -1] * 8, [-1, -1] * 8], np.float32).ravel()
_TINY = 1e-20


@inline
def _exp(x: Any) -> Any:
    """Of x <= 0, as the series at x / 32, squared five times. It stops falling at exp(-20)."""
    t = maximum(x, -20.0) * (1 / 32)
    power = 1.0 + t * (1.0 + t * (0.5 + t * (1 / 6 + t * (1 / 24 + t * (1 / 120 + t * (1 / 720))))))
    for _ in range(5):
        power = power * power
    return power


@inline
def _conjugate(z: Any) -> Any:
    return z * load(_SIGNS, LANES)


@inline
def _complex_product(a: Any, b: Any) -> Any:
    return a * real_parts(b) - _conjugate(swapped_parts(a) * imaginary_parts(b))


@inline
def _pair_sums(x: Any) -> Any:
    return x + swapped_parts(x)


@inline
def _step(rows: Array, at: int, width: int, gradient: Any, rate: Any) -> None:
    squares = load(rows, at + width) + gradient * gradient
    store(rows, at + width, squares)
    store(rows, at, load(rows, at) - gradient * rate / square_root(squares + _TINY))


@inline
def _softmax(scores: Array, at: int, count: int, right: Any, own: Any, weight: Any) -> Any:
    """Turns the negatives' scores into their gradients. Gives the gradients of the answer's score
    and of the anchor's own, and the loss."""
    highest = splat(max(right, own))
    for column in range(at, at + count, LANES):
        highest = maximum(highest, load(scores, column))
    store(scores, at + count, highest)
    top = scores.flat[unsigned(at + count)]
    for lane in range(1, LANES):
        top = max(top, scores.flat[unsigned(at + count + lane)])
    sums = splat(0.0)
    for column in range(at, at + count, LANES):
        powers = _exp(load(scores, column) - top)
        store(scores, column, powers)
        sums += powers
    of_right, of_own = math.exp(right - top), math.exp(own - top)
    whole = total(sums) + of_right + of_own
    share = weight / whole
    for column in range(at, at + count, LANES):
        store(scores, column, load(scores, column) * share)
    return of_right * share - weight, of_own * share, math.log(whole) + top - right


@functools.cache
def trainer(method: str) -> Kernel:
    is_complex, is_distance = method in ("complex", "rotate"), method in ("transe", "rotate")
    translates, rotates = method == "transe", method == "rotate"
    backwards = 2 if translates else int(is_complex)

    @inline
    def apply(x: Any, relation: Any) -> Any:
        if translates:
            return x + relation
        return _complex_product(x, relation) if is_complex else x * relation

    @inline
    def back_through(gradient: Any, other: Any) -> Any:
        """The gradient of one argument of `apply`, from that of its result."""
        if translates:
            return gradient
        return _complex_product(gradient, _conjugate(other)) if is_complex else gradient * other

    @inline
    def cubed_slope(x: Any) -> Any:
        """A third of the gradient of the sum of cubed moduli."""
        return x * (square_root(_pair_sums(x * x)) if is_complex else maximum(x, 0.0 - x))

    @kernel
    def gather(rows: Array, negatives: Array, offsets: Array, scratch: Any) -> None:
        """Copies the negatives by row and by column. A distance adds minus half a squared norm."""
        by_row, by_column, _, biases, shares = scratch
        width = by_row.shape[1]
        for k in range(len(negatives)):
            at, squares = negatives[k] * 2 * width, splat(0.0)
            ahead = negatives[min(k + 2, len(negatives) - 1)] * 2 * width
            for column in range(0, width, LANES):
                prefetch_for_write(rows, ahead + column)
                x = load(rows, at + column)
                store(by_row, k * width + column, x)
                squares += x * x
            biases[k] = offsets[k] - total(squares) / 2 if is_distance else offsets[k]
            shares[k] = 0
        for first in range(0, len(negatives), LANES):
            for column in range(width):
                for k in range(first, first + LANES):
                    by_column[unsigned(column), unsigned(k)] = by_row[unsigned(k), unsigned(column)]

    @kernel
    def train_tile(
        rows: Array,
        relations: Array,
        examples: Array,
        weights: Array,
        negatives: Array,
        rate: float,
        penalty: float,
        shared: Any,
        scratch: Any,
    ) -> float:
        """Steps the anchors and answers, and adds to the gradients of negatives and relations."""
        by_row, by_column, to_negatives, biases, shares = shared
        planes, scores, ends, to_relations, uses = scratch
        count, width, drawn, stride = (
            len(examples),
            by_row.shape[1],
            len(negatives),
            scores.shape[1],
        )
        anchors, answers = planes[_ANCHOR], planes[_ANSWER]
        queries, to_queries = planes[_QUERY], planes[_TO_QUERY]
        for i in range(count):
            anchor, number, answer = examples[i, 0], examples[i, 1], examples[i, 2]
            later = min(i + 3, count - 1)
            signs = load(_SIGNS, LANES * backwards * (number & 1))
            right = own = splat(0.0)
            for column in range(0, width, LANES):
                prefetch_for_write(rows, examples[later, 0] * 2 * width + column)
                prefetch_for_write(rows, examples[later, 2] * 2 * width + column)
                x, y = (
                    load(rows, anchor * 2 * width + column),
                    load(rows, answer * 2 * width + column),
                )
                query = apply(x, load(relations, (number >> 1) * 2 * width + column) * signs)
                store(anchors, i * width + column, x)
                store(answers, i * width + column, y)
                store(queries, i * width + column, query)
                right += y * (query - y * 0.5 if is_distance else query)
                own += x * (query - x * 0.5 if is_distance else query)
            is_rival = examples[i, 3] and anchor != answer
            ends[i, 0], ends[i, 1] = total(right), total(own) if is_rival else -np.inf

        padded, loss = -(-count // ROWS) * ROWS, 0.0
        multiply(queries, (width, 1), by_column, (padded, width, drawn), scores, False)
        for i in range(count):
            anchor, answer, row = examples[i, 0], examples[i, 2], scores[i]
            for k in range(drawn):
                is_scored = (negatives[k] == answer) | (negatives[k] == anchor)
                row[k] = select(is_scored, np.float32(-np.inf), row[k] + biases[k])
            ends[i, 0], ends[i, 1], its_loss = _softmax(
                scores, i * stride, drawn, ends[i, 0], ends[i, 1], weights[i]
            )
            loss += its_loss * weights[i]
            for k in range(drawn if is_distance else 0):
                shares[k] += row[k]
            for column in range(width, 2 * width, LANES):
                prefetch_for_write(rows, anchor * 2 * width + column)
                prefetch_for_write(rows, answer * 2 * width + column)
        multiply(scores, (stride, 1), by_row, (padded, drawn, width), to_queries, False)
        shape = (len(to_negatives), count, width)
        multiply(scores, (1, stride), queries, shape, to_negatives, True)

        for i in range(count):
            anchor, number, answer = examples[i, 0], examples[i, 1], examples[i, 2]
            signs = load(_SIGNS, LANES * backwards * (number & 1))
            of_right, of_own, pull = ends[i, 0], ends[i, 1], 3 * penalty * weights[i]
            uses[number >> 1] += weights[i]
            for column in range(0, width, LANES):
                at, place = i * width + column, (number >> 1) * width + column
                x, y, query = load(anchors, at), load(answers, at), load(queries, at)
                relation = load(relations, (number >> 1) * 2 * width + column) * signs
                to_query = load(to_queries, at) + y * of_right + x * of_own
                to_x = (
                    back_through(to_query, relation)
                    + (query - x if is_distance else query) * of_own
                )
                to_y = (query - y if is_distance else query) * of_right
                store(
                    to_relations,
                    place,
                    load(to_relations, place) + back_through(to_query, x) * signs,
                )
                _step(rows, anchor * 2 * width + column, width, to_x + cubed_slope(x) * pull, rate)
                _step(rows, answer * 2 * width + column, width, to_y + cubed_slope(y) * pull, rate)
        return loss

    @kernel
    def step_shared(
        rows: Array,
        relations: Array,
        examples: Array,
        negatives: Array,
        rate: float,
        penalty: float,
        shared: Any,
        scratch: Any,
    ) -> None:
        """Steps the negatives and the relations, once for a batch, and clears their gradients."""
        by_row, _, to_negatives, _, shares = shared
        width, to_relations, uses = by_row.shape[1], scratch[3], scratch[4]
        for k in range(len(negatives)):
            ahead = negatives[min(k + 2, len(negatives) - 1)] * 2 * width + width
            for column in range(0, width, LANES):
                prefetch_for_write(rows, ahead + column)
                gradient = load(to_negatives, k * width + column)
                if is_distance:
                    gradient -= load(by_row, k * width + column) * shares[k]
                _step(rows, negatives[k] * 2 * width + column, width, gradient, rate)
                store(to_negatives, k * width + column, splat(0.0))
        for i in range(len(examples)):
            number = examples[i, 1] >> 1
            for column in range(0, width if uses[number] else 0, LANES):
                at = number * 2 * width + column
                relation, gradient = (
                    load(relations, at),
                    load(to_relations, number * width + column),
                )
                if rotates:  # along the unit circle
                    gradient -= relation * _pair_sums(gradient * relation)
                elif not translates:
                    gradient += cubed_slope(relation) * (3 * penalty * uses[number])
                _step(relations, at, width, gradient, rate)
                if rotates:
                    moved = load(relations, at)
                    store(relations, at, moved / square_root(_pair_sums(moved * moved) + _TINY))
                store(to_relations, number * width + column, splat(0.0))
            uses[number] = 0

    @kernel
    def train(
        rows: Array,
        relations: Array,
        examples: Array,
        weights: Array,
        batch: int,
        negatives: Array,
        offsets: Array,
        rate: float,
        penalty: float,
        shared: Any,
        scratch: Any,
    ) -> float:
        """Trains batches of `batch` examples, each with its row of `negatives`, and returns the
        summed loss. `offsets` are added to the negatives' scores. `shared` and `scratch` are zeros
        at first: see links/cpu.py."""
        loss = 0.0
        for number in range(len(negatives)):
            start, stop = number * batch, min((number + 1) * batch, len(examples))
            gather(rows, negatives[number], offsets, shared)
            for first in range(start, stop, TILE):
                tile = slice(first, min(first + TILE, stop))
                given = examples[tile], weights[tile], negatives[number]
                loss += train_tile(rows, relations, *given, rate, penalty, shared, scratch)
            whole = examples[start:stop], negatives[number]
            step_shared(rows, relations, *whole, rate, penalty, shared, scratch)
        return loss

    return train
