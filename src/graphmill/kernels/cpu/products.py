"""Products of small matrices that are in the cache already (Goto and van de Geijn, 2008).

Six rows of the result stay in registers while a row of the right matrix passes by, so nothing is
packed. Unlike a call to BLAS, it needs no GIL between the products of one batch.
"""

from typing import Any

from llvmlite import binding
from numba import config

from graphmill.base.arrays import Array
from graphmill.kernels.cpu.compiler import inline, kernel
from graphmill.kernels.cpu.primitives import LANES, load, splat, store, unsigned

ROWS = 6
# AVX-512 has registers for 24 vectors of sums, and other processors for 6.
_FEATURES = (
    binding.get_host_cpu_features().flatten()
    if config.CPU_FEATURES is None
    else config.CPU_FEATURES
)
_IS_WIDE = "+avx512f" in _FEATURES and config.CPU_NAME is None


@inline
def _six(left: Array, at: int, stride: int) -> Any:
    return (
        left.flat[unsigned(at)],
        left.flat[unsigned(at + stride)],
        left.flat[unsigned(at + 2 * stride)],
        left.flat[unsigned(at + 3 * stride)],
        left.flat[unsigned(at + 4 * stride)],
        left.flat[unsigned(at + 5 * stride)],
    )


@inline
def _plus(sums: Any, factors: Any, x: Any) -> Any:
    return (
        sums[0] + x * factors[0],
        sums[1] + x * factors[1],
        sums[2] + x * factors[2],
        sums[3] + x * factors[3],
        sums[4] + x * factors[4],
        sums[5] + x * factors[5],
    )


@inline
def _start(out: Array, at: int, stride: int, adds: bool) -> Any:
    if not adds:
        zero = splat(0.0)
        return zero, zero, zero, zero, zero, zero
    return (
        load(out, at),
        load(out, at + stride),
        load(out, at + 2 * stride),
        load(out, at + 3 * stride),
        load(out, at + 4 * stride),
        load(out, at + 5 * stride),
    )


@inline
def _finish(out: Array, at: int, stride: int, sums: Any) -> None:
    store(out, at, sums[0])
    store(out, at + stride, sums[1])
    store(out, at + 2 * stride, sums[2])
    store(out, at + 3 * stride, sums[3])
    store(out, at + 4 * stride, sums[4])
    store(out, at + 5 * stride, sums[5])


@kernel
def multiply(
    left: Array,
    strides: tuple[int, int],
    right: Array,
    shape: tuple[int, int, int],
    out: Array,
    adds: bool,
) -> None:
    """out = left @ right, or with `adds`, out += that. `shape` is (rows, depth, columns), in
    multiples of (6, 1, 16). Entry (i, k) of the flat `left` is at i * strides[0] + k * strides[1];
    `right` and `out` have rows of at least `columns`."""
    (rows, depth, columns), (down, along) = shape, strides
    right_stride, stride = right.shape[1], out.shape[1]
    wide = columns - columns % (4 * LANES) if _IS_WIDE else 0
    for column in range(0, wide, 4 * LANES):
        for row in range(0, rows, ROWS):
            at = row * stride + column
            a, b = _start(out, at, stride, adds), _start(out, at + LANES, stride, adds)
            c = _start(out, at + 2 * LANES, stride, adds)
            d = _start(out, at + 3 * LANES, stride, adds)
            for k in range(depth):
                x = k * right_stride + column
                e, f = load(right, x), load(right, x + LANES)
                g, h = load(right, x + 2 * LANES), load(right, x + 3 * LANES)
                factors = _six(left, row * down + k * along, down)
                a, b = _plus(a, factors, e), _plus(b, factors, f)
                c, d = _plus(c, factors, g), _plus(d, factors, h)
            _finish(out, at, stride, a)
            _finish(out, at + LANES, stride, b)
            _finish(out, at + 2 * LANES, stride, c)
            _finish(out, at + 3 * LANES, stride, d)
    for column in range(wide, columns, LANES):
        for row in range(0, rows, ROWS):
            at = row * stride + column
            a = _start(out, at, stride, adds)
            for k in range(depth):
                factors = _six(left, row * down + k * along, down)
                a = _plus(a, factors, load(right, k * right_stride + column))
            _finish(out, at, stride, a)
