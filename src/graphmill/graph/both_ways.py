"""A directed graph's rows with every arc also reversed, for walks that may go against an edge."""

import os
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

from graphmill.base.arrays import Array, check_fits
from graphmill.base.errors import InputError, option, printable
from graphmill.base.messages import in_bytes
from graphmill.base.shared_memory import is_mapped_file
from graphmill.base.threads import parallel_map, thread_count
from graphmill.graph.csr import CSR, map_rows, row_spans
from graphmill.kernels import cpu

# Each band of rows costs a pass over the graph, and is written in random order, so it should fit
# the page cache.
_FEWEST_ARCS, _MOST_ARCS = 1 << 22, 1 << 27


def ways_out_and_in(rows: CSR, threads: int | None) -> tuple[Array, Array]:
    """For each node, whether an arc of positive weight leads to another node, and from another."""
    leaves, arrives = np.zeros((2, len(rows.indptr) - 1), bool)
    arcs = rows.indptr, rows.indices, rows.weight
    map_rows(lambda a, b: cpu.walks.mark_ends(*arcs, a, b, leaves, arrives), rows, threads)
    return leaves, arrives


def both_ways(rows: CSR, threads: int | None, scratch: Path | None = None) -> CSR:
    """Each row has its own arcs and then those that arrive, so it is not sorted. A self-loop stays
    one arc. Rows that are mapped from a file give rows in a temporary one, in `scratch`."""
    indptr = np.zeros_like(rows.indptr)
    indptr[1:] = rows.degrees()
    for span in row_spans(rows.indptr):
        cpu.walks.count_arrivals(rows.indptr, rows.indices, *span, indptr[1:])
    arcs = int(np.cumsum(indptr, out=indptr)[-1])

    def like(column: Array) -> Array:
        if arcs and is_mapped_file(column):
            return _in_a_file(arcs, column.dtype, scratch)
        check_fits(
            arcs * column.itemsize, "The edges in both directions", _remedy("Run graphmill convert")
        )
        return np.empty(arcs, column.dtype)

    indices, weight = like(rows.indices), None if rows.weight is None else like(rows.weight)

    def fill(band: tuple[int, int]) -> None:
        given, cursors = (rows.indptr, rows.indices, rows.weight), indptr[slice(*band)].copy()
        cpu.walks.fill_both_ways(*given, band[0], cursors, indices, weight)

    per_band = min(max(arcs // thread_count(threads) + 1, _FEWEST_ARCS), _MOST_ARCS)
    parallel_map(fill, row_spans(indptr, per_band), threads)
    return CSR(indptr, indices, weight)


def _in_a_file(count: int, dtype: np.dtype[Any], folder: Path | None) -> Array:
    size = count * dtype.itemsize
    try:
        with tempfile.TemporaryFile(dir=folder) as file:
            if hasattr(os, "posix_fallocate"):  # else a full disk would kill the process later
                os.posix_fallocate(file.fileno(), 0, size)
            return np.asarray(np.memmap(file, dtype, "r+", shape=count))
    except OSError as error:
        raise InputError(
            f"{printable(folder or tempfile.gettempdir())} cannot take the {in_bytes(size)} of "
            f"the edges in both directions: {error.strerror}. {_remedy('Set TMPDIR')}"
        ) from None


def _remedy(first: str) -> str:
    return f"{first}, or pass {option('direction', 'out')}."
