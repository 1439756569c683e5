"""Solves for each user's or item's vector, with the other side held still (Hu et al., 2008).

With the other side's rows y, their Gramian G, and the strength s of each of this row's pairs:

    (G + penalty I + confidence sum(s y y')) x = (1 + confidence) sum(s y)

The caller has rotated both sides so that G is diagonal. A conjugate-gradient step (Takács et al.,
2011) is then one pass over the row's own pairs, with no product by a matrix, and that diagonal is
its preconditioner. A pass takes four pairs at a time, so each load of the direction serves four.
"""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from graphmill.base.arrays import Array
from graphmill.kernels.cpu.compiler import inline, kernel
from graphmill.kernels.cpu.lanes import four_totals
from graphmill.kernels.cpu.primitives import LANES, load, prefetch, splat, store, total, unsigned

# The rows of `scratch`.
RESIDUAL, DIRECTION, PRODUCT, DIAGONAL, INVERSE, SCRATCH_ROWS = range(6)
# Pairs between a prefetch and its use.
_AHEAD = 12
# A row whose pairs take more floats than this has left the cache before its next pass.
_CACHED = 1 << 16
_ZERO, _ONE = np.float32(0), np.float32(1)
# A residual that has shrunk by this factor, in its square, is rounding error.
_SOLVED = np.float32(1e-12)
# A vector that the penalty drives to zero stops here, short of denormal numbers.
_NEGLIGIBLE = np.float32(1e-24)


@functools.cache
def row_solver(width: int) -> Callable[..., float]:
    @inline
    def sweep(
        pairs: Any, span: Any, others: Array, x: Any, target: Any, out: Array, fetches: bool
    ) -> Any:
        """Adds s (y.x - target) y to the product in `out`, if that is not empty. Returns the sums
        of s (y.x - target)^2 and of s. `x` is an array and an offset."""
        (indices, strengths), (start, stop), (vector, at) = pairs, span, x
        last, end, squares, mass = stop - 1, len(indices) - 1, _ZERO, _ZERO
        for i in range(start, stop, 4):
            i1, i2, i3 = min(i + 1, last), min(i + 2, last), min(i + 3, last)
            y0, y1 = np.int64(indices[unsigned(i)]), np.int64(indices[unsigned(i1)])
            y2, y3 = np.int64(indices[unsigned(i2)]), np.int64(indices[unsigned(i3)])
            y0, y1, y2, y3 = y0 * width, y1 * width, y2 * width, y3 * width
            s0 = s1 = s2 = s3 = _ONE
            if len(strengths):
                s0, s1 = strengths[unsigned(i)], strengths[unsigned(i1)]
                s2, s3 = strengths[unsigned(i2)], strengths[unsigned(i3)]
            if i + 3 > last:  # the last pair fills the empty places, with no strength
                s1, s2, s3 = s1 if i + 1 < stop else _ZERO, s2 if i + 2 < stop else _ZERO, _ZERO
            if fetches:
                for ahead in range(_AHEAD, _AHEAD + 4):
                    row = np.int64(indices[unsigned(min(i + ahead, end))]) * width
                    for lane in range(0, width, LANES):
                        prefetch(others, row + lane)
            d0 = d1 = d2 = d3 = splat(0)
            for lane in range(0, width, LANES):
                part = load(vector, at + lane)
                d0 += part * load(others, y0 + lane)
                d1 += part * load(others, y1 + lane)
                d2 += part * load(others, y2 + lane)
                d3 += part * load(others, y3 + lane)
            e0, e1, e2, e3 = four_totals((d0, d1, d2, d3))
            e0, e1, e2, e3 = e0 - target, e1 - target, e2 - target, e3 - target
            mass += (s0 + s1) + (s2 + s3)
            s0, s1, s2, s3 = s0 * e0, s1 * e1, s2 * e2, s3 * e3
            squares += (s0 * e0 + s1 * e1) + (s2 * e2 + s3 * e3)
            if len(out):
                for lane in range(0, width, LANES):
                    sums = load(out, PRODUCT * width + lane) + load(others, y0 + lane) * s0
                    sums += load(others, y1 + lane) * s1
                    sums += load(others, y2 + lane) * s2
                    store(out, PRODUCT * width + lane, sums + load(others, y3 + lane) * s3)
        return squares, mass

    @kernel
    def solve(
        rows: Array,
        indptr: Array,
        pairs: Any,
        others: Array,
        gramian: Array,
        penalty: Any,
        confidence: Any,
        steps: int,
        scratch: Array,
    ) -> float:
        """Takes up to `steps` steps from each of `rows`, and returns their loss after that.

        `pairs` is a CSR's indices into `others`, and strengths, which are empty if all are 1.
        `gramian` is G's diagonal. The loss leaves out the penalty on `others`.
        """
        residual, direction = RESIDUAL * width, DIRECTION * width
        product, diagonal, inverse = PRODUCT * width, DIAGONAL * width, INVERSE * width
        for lane in range(0, width, LANES):
            store(scratch, diagonal + lane, load(gramian, lane) + penalty)
            store(scratch, inverse + lane, _ONE / (load(gramian, lane) + penalty))
        target, loss = (_ONE + confidence) / confidence, 0.0
        for row in range(len(rows)):
            span, at = (indptr[row], indptr[row + 1]), row * width
            if span[0] == span[1]:
                rows[row] = 0
                continue
            is_long = (span[1] - span[0]) * width > _CACHED
            for lane in range(0, width, LANES):
                store(scratch, product + lane, splat(0))
            squares, mass = sweep(pairs, span, others, (rows, at), target, scratch, True)
            norms = sizes = splat(0)
            for lane in range(0, width, LANES):
                x, own = load(rows, at + lane), load(scratch, diagonal + lane)
                r = load(scratch, product + lane) * -confidence - own * x
                z = r * load(scratch, inverse + lane)
                store(scratch, residual + lane, r)
                store(scratch, direction + lane, z)
                norms += own * x * x
                sizes += r * z
            loss += total(norms) + confidence * squares - target * mass
            size = first = total(sizes)
            for step in range(steps):
                if not size > first * _SOLVED + _NEGLIGIBLE:
                    break
                sums = splat(0)
                for lane in range(0, width, LANES):
                    p = load(scratch, direction + lane)
                    sums += load(scratch, diagonal + lane) * p * p
                    store(scratch, product + lane, splat(0))
                # The last step needs only its length, and no product.
                out = scratch if step + 1 < steps else scratch[:0]
                squares, _ = sweep(pairs, span, others, (scratch, direction), _ZERO, out, is_long)
                length = size / (total(sums) + confidence * squares)
                loss -= length * size
                sizes = splat(0)
                for lane in range(0, width, LANES):
                    p = load(scratch, direction + lane)
                    store(rows, at + lane, load(rows, at + lane) + p * length)
                    moved = load(scratch, diagonal + lane) * p
                    moved += load(scratch, product + lane) * confidence
                    r = load(scratch, residual + lane) - moved * length
                    store(scratch, residual + lane, r)
                    sizes += r * r * load(scratch, inverse + lane)
                size, keep = total(sizes), total(sizes) / size
                for lane in range(0, width, LANES):
                    z = load(scratch, residual + lane) * load(scratch, inverse + lane)
                    store(scratch, direction + lane, z + load(scratch, direction + lane) * keep)
        return loss

    return solve
