"""Exact top-k search by dot product, for similar nodes and for recommendations.

It is brute force: blocks of queries meet blocks of candidates, and a heap keeps each query's best.
"""

import numbers
from dataclasses import dataclass
from typing import Any

import numpy as np

from graphmill.base.arrays import LANES, Array, check_fits, read_only
from graphmill.base.errors import InputError, option, quote
from graphmill.base.mapped import is_streamed, release_if_streamed
from graphmill.base.threads import checked_threads, parallel_map, spans, thread_count
from graphmill.kernels import cpu

_QUERIES_PER_TASK = 256
# Multiply-adds in one task: some hundredths of a second.
_TASK_WORK = 1 << 30
_BLOCK_VALUES = 1 << 20
# BLAS would give a larger product threads of its own. Fewer blocks are not worth waking ours.
_VALUES_FOR_ONE_THREAD, _BLOCKS_FOR_THREADS = 1 << 18, 8
_LOWEST = np.finfo(np.float32).min


def checked_count(value: Any, name: str) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < 1:
        raise InputError(f"{option(name)} is {quote(value)}, but must be a whole number above 0.")
    return int(value)


def inverse_norms(vectors: Array, threads: int | None = None) -> Array:
    """1 / length of each row, or 0 for a row of zeros. As `scale`, it turns dots into cosines."""
    out = np.zeros(len(vectors), np.float32)

    def fill(span: tuple[int, int]) -> None:
        rows = vectors[slice(*span)]
        norms = np.sqrt(np.einsum("ij,ij->i", rows, rows, dtype=np.float64))
        np.divide(1, norms, out=out[slice(*span)], where=norms > 1e-37)
        release_if_streamed(vectors)

    parallel_map(fill, spans(len(vectors), _rows_per_block(vectors)), threads)
    return out


def only(allowed: Array | None) -> Array | None:
    """A mask of candidates as a `bias`, which keeps all others out of the answers."""
    return None if allowed is None else np.where(allowed, np.float32(0), np.float32(-np.inf))


def _rows_per_block(vectors: Array) -> int:
    return max(1, _BLOCK_VALUES // max(1, vectors.shape[1]))


def top_k(
    queries: Array,
    candidates: Array,
    k: int,
    *,
    scale: Array | None = None,
    bias: Array | None = None,
    excluded: tuple[Array, Array] | None = None,
    threads: int | None = None,
) -> tuple[Array, Array]:
    """Each query's best candidates by `dot * scale + bias`: their indices and scores, best first.

    Both have min(k, candidates) columns, and end in -1 and -inf where too few candidates are left.
    Ties go to the lower index. `excluded` is (indptr, indices), with a row per query. `candidates`
    may be a view of wider rows, and is not copied.
    """
    k = min(checked_count(k, "k"), len(candidates))
    threads = thread_count(checked_threads(threads))
    queries = np.asarray(queries, np.float32)
    if queries.ndim != 2 or candidates.ndim != 2 or queries.shape[1] != candidates.shape[1]:
        raise InputError(
            f"Queries of shape {queries.shape} do not fit vectors of shape {candidates.shape}."
        )
    check_fits(
        40 * len(queries) * k,
        f"{k:,} answers to each of {len(queries):,} queries",
        f"Lower {option('k')}, or ask for fewer at a time.",
    )
    if not k or not len(queries):
        return np.empty((len(queries), k), np.int64), np.empty((len(queries), k), np.float32)
    candidates, count = _with_plain_rows(candidates), len(candidates)
    scales, biases = _per_candidate(scale, count), _per_candidate(bias, count)
    indptr, unwanted = _sorted_rows(excluded, len(queries), count)
    if len(queries) == 1:
        found, scores = np.full((1, k), -1), np.full((1, k), -np.inf, np.float32)
        best, values = top_k_of_one(queries[0], candidates, k, scale, bias, unwanted, threads)
        found[0, : len(best)], scores[0, : len(best)] = best, values
        return found, scores
    search = _Search(queries, candidates, k, scales, biases, indptr, unwanted, threads)
    found, scores = search.run()
    order = np.lexsort((found, -scores))[:, :k]
    scores = np.take_along_axis(scores, order, 1)
    return np.where(scores > -np.inf, np.take_along_axis(found, order, 1), -1), scores


def top_k_of_one(
    query: Array,
    candidates: Array,
    k: int,
    scale: Array | None,
    bias: Array | None,
    excluded: Array,
    threads: int | None,
) -> tuple[Array, Array]:
    """`top_k` for one query of float32, with no checks and no padding.

    One query is bound by memory, so NumPy does as well as a kernel, and a command starts sooner.
    """
    scores = np.empty(len(candidates), np.float32)

    def fill(span: tuple[int, int]) -> None:
        np.matmul(candidates[span[0] : span[1]], query, out=scores[span[0] : span[1]])
        release_if_streamed(candidates)

    blocks = spans(len(scores), max(1, _VALUES_FOR_ONE_THREAD // max(1, len(query))))
    parallel_map(fill, blocks, 1 if len(blocks) < _BLOCKS_FOR_THREADS else threads)
    if scale is not None:
        scores *= scale
    if bias is not None:
        scores += bias
    scores[excluded] = -np.inf
    np.fmax(scores, -np.inf, out=scores)  # in place of NaN
    k = min(k, len(scores))
    bar = max(np.partition(scores, -k)[-k], _LOWEST)
    found = np.flatnonzero(scores >= bar)
    found = found[np.argsort(-scores[found], kind="stable")[:k]]
    return found, scores[found]


def _with_plain_rows(rows: Array) -> Array:
    rows = np.asarray(rows, np.float32)
    plain = rows.strides[1] == 4 and rows.strides[0] > 0 and rows.flags.aligned
    return rows if plain else rows.copy()


def _per_candidate(values: Array | None, count: int) -> Array:
    if values is not None and np.shape(values) != (count,):
        raise ValueError(f"Expected a value for each of {count} candidates.")
    return read_only(np.ascontiguousarray(() if values is None else values, np.float32))


def _sorted_rows(rows: tuple[Array, Array] | None, queries: int, count: int) -> tuple[Array, Array]:
    if rows is None:
        return read_only(np.zeros(queries + 1, np.int64)), read_only(np.empty(0, np.int64))
    indptr = np.asarray(rows[0], np.int64)
    if len(indptr) != queries + 1 or indptr[0] < 0 or indptr[-1] > len(rows[1]):
        raise ValueError("The excluded candidates need one row per query.")
    indices = np.ascontiguousarray(rows[1][indptr[0] : indptr[-1]], np.int64)
    if len(indices) and not (indices.min() >= 0 and indices.max() < count):
        raise ValueError("An excluded candidate does not exist.")
    indptr = indptr - indptr[0]
    if not np.isin(np.flatnonzero(indices[1:] < indices[:-1]) + 1, indptr).all():
        offsets = np.repeat(np.arange(queries) * count, np.diff(indptr))
        indices = np.sort(indices + offsets) - offsets
    return read_only(indptr), read_only(indices)


@dataclass(frozen=True, eq=False)
class _Search:
    """Gives at least k unsorted (indices, scores) per query."""

    queries: Array
    candidates: Array
    k: int
    scale: Array
    bias: Array
    excluded_indptr: Array
    excluded: Array
    threads: int

    def run(self) -> tuple[Array, Array]:
        (count, dim), queries = self.candidates.shape, len(self.queries)
        stride = self.candidates.strides[0] // 4
        flat = np.lib.stride_tricks.as_strided(
            self.candidates, ((count - 1) * stride + dim,), (4,), writeable=False
        )
        blocks = spans(queries, _QUERIES_PER_TASK)
        step = max(1024, _TASK_WORK // (max(blocks[0][1], 4 * LANES) * max(dim, LANES)))
        step = (
            min(step, 4 * _rows_per_block(self.candidates))
            if is_streamed(self.candidates)
            else step
        )
        pieces = spans(count, step)
        # With too few blocks to go round, each block keeps several heaps, for different candidates.
        heaps = max(1, min(len(pieces), 4 * self.threads // len(blocks)))
        scores = np.full((heaps, queries, self.k), -np.inf, np.float32)
        found = np.full((heaps, queries, self.k), -1, np.int64)
        kernels = cpu.top_k

        def work(task: tuple[int, tuple[int, int], tuple[int, int]]) -> None:
            heap, piece, (first, stop) = task
            kernels.search(
                _as_panels(self.queries[first:stop]),
                flat,
                stride,
                *piece,
                self.scale,
                self.bias,
                self.excluded_indptr[first : stop + 1],
                self.excluded,
                scores[heap, first:stop],
                found[heap, first:stop],
                np.empty((kernels.AT_ONCE + 1, LANES), np.float32),
            )
            release_if_streamed(self.candidates)

        for turn in spans(len(pieces), heaps):
            offered = enumerate(pieces[slice(*turn)])
            tasks = [(heap, piece, block) for heap, piece in offered for block in blocks]
            parallel_map(work, tasks, self.threads)
        return np.concatenate(found, axis=1), np.concatenate(scores, axis=1)


def _as_panels(queries: Array) -> Array:
    padded = np.pad(queries, ((0, -len(queries) % LANES), (0, 0)))
    return padded.reshape(len(padded) // LANES, LANES, -1).transpose(0, 2, 1).copy()
