"""Cuts examples into batches of pieces that share no row, so that threads give one result in any
order. The cuts follow from the data alone.

Pairs go in blocks, by random partitions of their two rows, as in stratified SGD (Gemulla et al.,
2011). A window would be torn apart by that. So windows are cut into consecutive pieces, and each
piece trains a copy of any row that several use. After the batch the copies' changes are merged, as
those of replicas are (see training/replicas.py).
"""

import itertools
import math
import zlib
from dataclasses import dataclass, replace

import numpy as np

from graphmill.base.arrays import Array, aligned_zeros
from graphmill.embedding.examples import PAIR_USES, WINDOW_USES, Examples
from graphmill.embedding.weights import KernelWeights
from graphmill.kernels import cpu

# For windows, each matrix ends in so many floats for the copies. Only those used take memory.
SPARE_FLOATS, _FILLED = 1 << 24, 0.85
# A shorter piece is not worth a call from Python.
_SHORTEST_PIECE = 1024
_ROWS_PER_PARTITION = 2048
# More pieces keep more threads busy, but make more copies, above all in a small model.
_ROWS_PER_SQUARED_PIECE = 1024
_MOST_USERS = 1 << 20


def most_window_pieces(rows: int) -> int:
    return _power_of_2_below(math.isqrt(rows // _ROWS_PER_SQUARED_PIECE))


def _power_of_2_below(limit: int) -> int:
    return 1 << max(limit.bit_length() - 1, 0)


@dataclass(frozen=True, eq=False)
class Copies:
    """Those of one matrix, as kernels/cpu/private_rows.py has them."""

    matrix: tuple[Array, int, int, int]
    copies: Array
    # Where each piece's copies start; and the last copy of each row.
    starts: list[int]
    lasts: Array

    def fill(self, piece: int) -> None:
        cpu.private_rows.fill_copies(self.matrix, self.copies, *self.starts[piece : piece + 2])

    def merge(self, share: int, shares: int) -> None:
        start, stop = (len(self.lasts) * at // shares for at in (share, share + 1))
        scratch = aligned_zeros(self.matrix[2])
        cpu.private_rows.merge_copies(self.matrix, self.copies, self.lasts[start:stop], scratch)


@dataclass(frozen=True, eq=False)
class DisjointBatch:
    weights: KernelWeights
    pieces: list[Examples]
    # The learning rates at the start of each piece and at its end.
    rates: tuple[float, float]
    copies: tuple[Copies, ...] = ()


def disjoint_batches(
    weights: KernelWeights, examples: Examples, rates: tuple[float, float], rows: int
) -> list[DisjointBatch]:
    """For windows, `weights` have `rows` rows and then any spare ones."""
    if examples.window is None:
        return _pair_batches(weights, examples, rates, rows)
    count, spare = len(examples.spans), len(weights.outputs) // weights.strides[1] - rows
    # A window brings its centre and its share of negatives, and those at a piece's ends more.
    longest = int(_FILLED * spare / (1 + examples.negatives / WINDOW_USES))
    if min(count, longest) < 2 * _SHORTEST_PIECE or weights.frozen is not None:
        return [DisjointBatch(weights, [examples], rates)]
    batches = -(-count // longest)
    spans = itertools.pairwise(count * at // batches for at in range(batches + 1))
    return [
        _window_batch(weights, examples.part(slice(*span)), own, rows)
        for span, own in zip(spans, _rates_in_turn(rates, batches), strict=True)
    ]


def _rates_in_turn(rates: tuple[float, float], batches: int) -> list[tuple[float, float]]:
    return list(itertools.pairwise(np.linspace(*rates, batches + 1).tolist()))


def _pair_batches(
    weights: KernelWeights, examples: Examples, rates: tuple[float, float], rows: int
) -> list[DisjointBatch]:
    most = min(rows // _ROWS_PER_PARTITION, math.isqrt(len(examples.spans) // _SHORTEST_PIECE))
    if (partitions := _power_of_2_below(most)) == 1:
        return [DisjointBatch(weights, [examples], rates)]
    pairs = np.column_stack([examples.tokens[::2], examples.targets[:, 0]])
    kernels = cpu.pair_blocks
    # Each chunk has other partitions, so that a row meets all negatives.
    hashing = zlib.crc32(examples.targets[:_SHORTEST_PIECE].data), partitions.bit_length() - 1
    ends, ordered = np.zeros(2 * partitions**2, np.int64), np.empty_like(pairs)
    kernels.sort_pairs(pairs, *hashing, ends, ordered)
    draws = examples.targets[::PAIR_USES, 1 : 1 + examples.negatives].flatten()
    pool, (pool_ends, cursors) = np.empty_like(draws), np.zeros((2, partitions), np.int64)
    kernels.sort_draws(draws, *hashing, pool_ends, pool)
    blocks = replace(examples, tokens=ordered.reshape(-1), targets=np.empty_like(examples.targets))
    counts = examples.negatives, PAIR_USES
    kernels.deal_negatives(
        ordered, ends, hashing, (pool, pool_ends, cursors), counts, blocks.targets
    )
    # Where inputs and outputs are one matrix, blocks (i, j) and (j, i) are one piece.
    cuts = np.append(0, ends)[:: 1 if weights.has_context else 2].tolist()
    per_batch, batches = len(cuts) // partitions, []
    for number, own_rates in enumerate(_rates_in_turn(rates, partitions)):
        spans = itertools.pairwise(cuts[number * per_batch :][: per_batch + 1])
        if pieces := [blocks.part(slice(start, stop)) for start, stop in spans if start < stop]:
            batches.append(DisjointBatch(weights, pieces, own_rates))
    return batches


def _window_batch(
    weights: KernelWeights, examples: Examples, rates: tuple[float, float], rows: int
) -> DisjointBatch:
    count = len(examples.spans)
    pieces = min(most_window_pieces(rows), _power_of_2_below(count // _SHORTEST_PIECE))
    cuts = count * np.arange(pieces + 1) // pieces
    own, token_cuts = _with_own_tokens(examples, cuts)
    inputs = weights.inputs, weights.strides[0], weights.width, rows
    outputs = weights.outputs, weights.strides[1], weights.width, rows
    of_inputs = _redirected(inputs, own.tokens, token_cuts)
    of_outputs = _redirected(outputs, own.targets.reshape(-1), cuts * own.targets.shape[1])
    if of_inputs is None or of_outputs is None:
        return DisjointBatch(weights, [examples], rates)
    parts = [own.part(slice(*span)) for span in itertools.pairwise(cuts.tolist())]
    return DisjointBatch(weights, parts, rates, (of_inputs, of_outputs))


def _with_own_tokens(examples: Examples, cuts: Array) -> tuple[Examples, Array]:
    """A copy in which no two pieces' windows overlap; and where each piece's tokens start."""
    assert examples.window is not None
    centres, reach = examples.spans[:, 1], np.int64(examples.window)
    firsts = (centres[cuts[:-1]] - reach).clip(0)
    stops = (centres[cuts[1:] - 1] + reach + 1).clip(max=len(examples.tokens))
    tokens = np.concatenate([examples.tokens[a:b] for a, b in zip(firsts, stops, strict=True)])
    starts = np.append(0, np.cumsum(stops - firsts))
    shifts = (starts[:-1] - firsts).astype(np.int32).repeat(3 * np.diff(cuts)).reshape(-1, 3)
    spans, targets = examples.spans + shifts, examples.targets.copy()
    return replace(examples, tokens=tokens, spans=spans, targets=targets), starts


def _redirected(matrix: tuple[Array, int, int, int], numbers: Array, cuts: Array) -> Copies | None:
    """Rewrites the pieces' row numbers. None if their copies do not fit."""
    (values, stride, _, rows), kernels = matrix, cpu.private_rows
    users = np.zeros(min(1 << rows.bit_length(), _MOST_USERS) + 1, np.uint8)
    kernels.mark_users(numbers, cuts, users)
    places = np.empty(len(numbers), np.int32)
    places = places[: kernels.find_shared(numbers, users, places)]
    copies, starts = np.empty((len(places), 2), numbers.dtype), np.empty_like(cuts)
    table = np.full((1 << min(rows, 3 * len(places) // 2).bit_length(), 2), -1, numbers.dtype)
    ends = np.searchsorted(places, cuts.astype(np.int32))
    kernels.redirect(numbers, (places, ends), rows, table, copies, starts)
    if rows + int(starts[-1]) > min(len(values) // stride, np.iinfo(numbers.dtype).max):
        return None
    lasts = table[:, 1].compress(table[:, 1] >= 0)
    return Copies(matrix, copies[: starts[-1]].copy(), starts.tolist(), lasts)
