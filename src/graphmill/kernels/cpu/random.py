"""Random draws by hashing a stream and a draw number (SplitMix64; Steele, Lea and Flood, 2014).

A draw is itself a stream, so `draw(draw(stream, node), i)` is the i-th number of that node.
Integer arithmetic only: any device gives the same bits. Streams come from `base/rng.py`.
"""

from typing import Any

import numpy as np

from graphmill.base.arrays import Array
from graphmill.kernels.cpu.compiler import inline, kernel
from graphmill.kernels.cpu.primitives import high_product, unsigned


@inline
def mix(bits: Any) -> Any:
    """Scrambles a uint64, one to one."""
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return bits ^ (bits >> np.uint64(31))


@inline
def draw(stream: Any, number: Any) -> Any:
    """64 random bits."""
    return mix(unsigned(stream) + (unsigned(number) + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15))


@inline
def below(bits: Any, count: Any) -> Any:
    """An int64 in 0..count-1, uniform to within count / 2^64."""
    return np.int64(high_product(bits, unsigned(count)))


@inline
def uniform(bits: Any) -> Any:
    """A float32 in [0, 1)."""
    return np.float32(np.int32(bits >> np.uint64(40))) * np.float32(2.0**-24)


@kernel
def fill_permutation(stream: Any, out: Array) -> None:
    """0..len(out)-1 in random order (Fisher and Yates). NumPy's order may change by version."""
    for i in range(len(out)):
        j = below(draw(stream, i), i + 1)
        out[i] = out[j]
        out[j] = i


@kernel
def fill_uniform(
    stream: Any,
    rows: Array,
    span: tuple[int, int],
    columns: tuple[int, ...],
    low: float,
    high: float,
) -> None:
    """Draws a span of rows. `columns` is (where they go, the number of the first in a whole row,
    how many), so that a value does not depend on how rows are sliced."""
    for row in range(span[0], span[1]):
        own = draw(stream, row)
        for i in range(columns[2]):
            share = uniform(draw(own, columns[1] + i))
            rows[row, unsigned(columns[0] + i)] = low + (high - low) * share


@kernel
def fill_below(stream: Any, counts: Array, out: Array) -> None:
    """out[i] is uniform in 0..counts[i]-1."""
    for i in range(len(out)):
        out[i] = below(draw(stream, i), counts[i])


@kernel
def fill_uniform_rows(
    stream: Any, numbers: Array, rows: Array, columns: tuple[int, ...], reach: float
) -> None:
    """`fill_uniform` from -reach to reach, for rows that are these `numbers` of a larger matrix."""
    for row in range(len(numbers)):
        own = draw(stream, numbers[row])
        for i in range(columns[2]):
            share = uniform(draw(own, columns[1] + i))
            rows[row, unsigned(columns[0] + i)] = 2 * reach * share - reach
