"""Cuts nodes into partitions at random, and sorts examples by the partitions of their two nodes.

With p partitions, node i is row i // p of its partition. Each run of p nodes is dealt out from a
hashed start, so no table is needed, and a range of nodes is one range of rows in every partition.
The hash has no seed: saved partitions depend on it.
"""

from typing import Any

import numpy as np

from graphmill.base.arrays import Array
from graphmill.kernels.cpu.compiler import inline, kernel
from graphmill.kernels.cpu.primitives import high_product, select, unsigned
from graphmill.kernels.cpu.random import below, draw


@inline
def _first_partition(row: Any, count: int) -> Any:
    return below(draw(0, row), count)


@inline
def _place(node: Any, count: int, inverse: Any) -> Any:
    """The partition and the row. `inverse` is (2^64 - 1) // count, which spares a division."""
    row = np.int64(high_product(unsigned(node) + np.uint64(1), inverse))
    partition = node - row * count + _first_partition(row, count)
    return select(partition >= count, partition - count, partition), row


@inline
def _inverse(count: int) -> Any:
    return np.uint64(2**64 - 1) // unsigned(count)


@kernel
def fill_nodes(partition: int, count: int, first_row: int, out: Array) -> None:
    """The node of each row from `first_row` on. Rows at the end may be beyond the last node."""
    for i in range(len(out)):
        place = partition - _first_partition(first_row + i, count)
        out[i] = (first_row + i) * count + select(place < 0, place + count, place)


@kernel
def locate(nodes: Array, starts: Array, out: Array) -> None:
    """The row of each node in a buffer where partition p begins at row starts[p]."""
    inverse = _inverse(len(starts))
    for i in range(len(nodes)):
        partition, row = _place(nodes[i], len(starts), inverse)
        out[i] = starts[unsigned(partition)] + row


@kernel
def assign(
    examples: Array, turns: Array, first_cells: Array, stream: Any, cells: Array, counts: Array
) -> None:
    """Gives each example, whose first two columns are nodes, a random cell of its bucket's turn.
    Turn t has the cells from first_cells[t] up to first_cells[t + 1]."""
    inverse = _inverse(len(turns))
    for i in range(len(examples)):
        one = _place(examples[i, 0], len(turns), inverse)[0]
        other = _place(examples[i, 1], len(turns), inverse)[0]
        turn = turns[unsigned(one), unsigned(other)]
        first = first_cells[unsigned(turn)]
        cells[i] = cell = first + below(draw(stream, i), first_cells[unsigned(turn + 1)] - first)
        counts[unsigned(cell)] += 1


@kernel
def scatter(words: Array, cells: Array, cursors: Array, out: Array) -> None:
    """Copies each row to its cell's cursor, which moves on."""
    for i in range(len(words)):
        at = cursors[unsigned(cells[i])]
        cursors[unsigned(cells[i])] = at + 1
        for column in range(words.shape[1]):
            out[unsigned(at), unsigned(column)] = words[i, unsigned(column)]


@kernel
def shuffle(stream: Any, words: Array) -> None:
    """The rows, in place (Fisher and Yates)."""
    for i in range(len(words)):
        j = unsigned(below(draw(stream, i), i + 1))
        for column in range(words.shape[1]):
            at = unsigned(column)
            words[i, at], words[j, at] = words[j, at], words[i, at]
