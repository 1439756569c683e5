"""Makes examples of tokens or of edges. embedding/examples.py says what an example is."""

from typing import Any

from graphmill.base.arrays import Array
from graphmill.kernels.cpu.compiler import inline, kernel
from graphmill.kernels.cpu.primitives import unsigned
from graphmill.kernels.cpu.random import below, draw
from graphmill.kernels.cpu.row_ranges import first_above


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


@kernel
def list_pairs(tokens: Array, spans: Array, pairs: Array) -> None:
    """A row of (input, centre) for each input of each window."""
    count = 0
    for i in range(len(spans)):
        first, centre, stop = spans[i, 0], spans[i, 1], spans[i, 2]
        for place in range(first, stop - 1):
            pairs[unsigned(count), 0] = tokens[unsigned(place + (place >= centre))]
            pairs[unsigned(count), 1] = tokens[unsigned(centre)]
            count += 1


@kernel
def spread_over(ends: Array, start: float, step: float, out: Array) -> None:
    """Item j reaches from ends[j] to ends[j + 1]. out[i] is the item at start + i x step."""
    last = first_above(ends, 0, len(ends), ends[-1] * (1 - 1e-15)) - 1
    item = first_above(ends, 0, last + 1, start) - 1
    for i in range(len(out)):
        while item < last and ends[unsigned(item + 1)] <= start + i * step:
            item += 1
        out[i] = item


@inline
def _run_of(row: int, starts: Array, rows: int) -> int:
    found = 0
    for run in range(len(starts)):
        found += run * (unsigned(row - starts[run]) < unsigned(rows))
    return found


@kernel
def sort_by_output(pairs: Array, starts: Array, rows: int, ends: Array, out: Array) -> None:
    """Rewrites pairs of rows of a buffer, grouped by the run of `rows` that the output is in. The
    outputs become relative to their run's start. `ends` is zeros, one more than the starts, and
    becomes where each group ends."""
    for i in range(len(pairs)):
        ends[_run_of(pairs[i, 1], starts, rows) + 1] += 1
    for run in range(len(starts)):
        ends[run + 1] += ends[run]
    for i in range(len(pairs)):
        run = _run_of(pairs[i, 1], starts, rows)
        at = unsigned(ends[run])
        ends[run] += 1
        out[at, 0], out[at, 1] = pairs[i, 0], pairs[i, 1] - starts[run]
