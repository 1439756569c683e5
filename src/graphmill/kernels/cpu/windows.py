"""Windows of random walks, and the dot products of each window's first node with its others.

A node recurs in many windows. Its gradient is summed in one place, over its own occurrences, so no
vector is copied per occurrence, threads share no row, and the sum has one order.
"""

import numpy as np

from graphmill.base.arrays import Array
from graphmill.kernels.cpu.compiler import inline, kernel
from graphmill.kernels.cpu.primitives import prefetch, select, unsigned

_AHEAD = 4


@kernel
def cut(walks: Array, out: Array) -> None:
    """out[offset, walk] is the window from that offset. A walk stays where it met a dead end."""
    offsets, _, size = out.shape
    for walk in range(len(walks)):
        if walks[walk, walks.shape[1] - 1] < 0:
            for step in range(1, walks.shape[1]):
                node = walks[walk, step]
                walks[walk, step] = select(node < 0, walks[walk, step - 1], node)
    for offset in range(offsets):
        for walk in range(len(walks)):
            for i in range(size):
                out[offset, walk, unsigned(i)] = walks[walk, unsigned(offset + i)]


@inline
def _prefetch_vector(vectors: Array, node: int) -> None:
    width = vectors.shape[1]
    for column in range(0, width, 16):
        prefetch(vectors, node * width + column)


@kernel
def score(vectors: Array, windows: Array, scores: Array) -> None:
    for w in range(len(windows)):
        first, later = vectors[windows[w, 0]], min(w + 1, len(windows) - 1)
        _prefetch_vector(vectors, windows[later, 0])
        for j in range(1, windows.shape[1]):
            _prefetch_vector(vectors, windows[later, j])
            other = vectors[windows[w, j]]
            total = np.float32(0)
            for column in range(len(first)):
                total += first[unsigned(column)] * other[unsigned(column)]
            scores[w, j - 1] = total


@inline
def _add(row: Array, factor: float, vector: Array) -> None:
    for column in range(len(row)):
        row[unsigned(column)] += factor * vector[unsigned(column)]


@kernel
def gradients(
    vectors: Array, windows: Array, by_score: Array, places: Array, ends: Array, out: Array
) -> None:
    """Row i of `out` is the gradient of the node that occurs at places[ends[i]:ends[i + 1]] of the
    flattened windows. `by_score` is the gradient of the scores."""
    size = windows.shape[1]
    for i in range(len(out)):
        row = out[i]
        for column in range(len(row)):
            row[column] = 0
        for at in range(ends[i], ends[i + 1]):
            _prefetch_vector(vectors, windows[places[min(at + _AHEAD, len(places) - 1)] // size, 0])
            w, j = divmod(places[at], size)
            if j:
                _add(row, by_score[w, j - 1], vectors[windows[w, 0]])
                continue
            for j in range(1, size):
                _add(row, by_score[w, j - 1], vectors[windows[w, j]])
