"""Makes examples of tokens or of edges. embedding/examples.py says what an example is."""

from typing import Any

from graphmill.base.arrays import Array
from graphmill.kernels.cpu.compiler import kernel
from graphmill.kernels.cpu.random import below, draw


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
