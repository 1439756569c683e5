"""Sorts a batch's nodes or edges by type, keeping their order: one pass to rank, one to place."""

from graphmill.base.arrays import Array
from graphmill.kernels.cpu.compiler import kernel
from graphmill.kernels.cpu.primitives import unsigned


@kernel
def rank(types: Array, per_hop: Array, totals: Array, ranks: Array) -> None:
    """Numbers each item within its type. `totals[hop + 1, type]` counts those up to that hop."""
    start = 0
    for hop in range(len(per_hop)):
        running = totals[hop + 1]
        for kind in range(len(running)):
            running[kind] = totals[hop, kind]
        for i in range(start, start + per_hop[hop]):
            kind = unsigned(types[unsigned(i)])
            ranks[unsigned(i)] = running[kind]
            running[kind] += 1
        start += per_hop[hop]


@kernel
def place(
    values: Array, types: Array, ranks: Array, starts: Array, less: Array, out: Array
) -> None:
    """Writes each value, minus its type's entry in `less`, to its type's stretch of `out`."""
    for i in range(len(values)):
        kind = unsigned(types[i])
        out[unsigned(starts[kind] + ranks[i])] = values[i] - less[kind]
