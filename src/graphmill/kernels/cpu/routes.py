"""Sorts items by the rank that owns them, and puts answers of any length back in order."""

from graphmill.base.arrays import Array
from graphmill.kernels.cpu.compiler import kernel
from graphmill.kernels.cpu.primitives import unsigned


@kernel
def order_by_owner(owners: Array, cursor: Array, order: Array) -> None:
    """A stable counting sort; `cursor` holds where each owner's items begin."""
    for i in range(len(owners)):
        owner = unsigned(owners[i])
        order[unsigned(cursor[owner])] = i
        cursor[owner] += 1


@kernel
def interleave(values: Array, owners: Array, lengths: Array, cursor: Array, out: Array) -> None:
    """Item i takes the next `lengths[i]` of its owner's values, which go on at `cursor[owner]`."""
    written = 0
    for i in range(len(owners)):
        owner = unsigned(owners[i])
        start = cursor[owner]
        for j in range(lengths[i]):
            out[unsigned(written + j)] = values[unsigned(start + j)]
        cursor[owner] += lengths[i]
        written += lengths[i]


@kernel
def repeat_positions(first: int, lengths: Array, out: Array) -> None:
    written = 0
    for i in range(len(lengths)):
        for j in range(lengths[i]):
            out[unsigned(written + j)] = first + i
        written += lengths[i]
