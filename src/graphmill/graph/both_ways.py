"""A directed graph's rows with every arc also reversed, for walks that may go against an edge."""

from pathlib import Path

import numpy as np

from graphmill.base.arrays import Array, check_fits
from graphmill.base.errors import option
from graphmill.base.mapped import in_a_file, is_streamed, mark_streamed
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
        rows.release()
    arcs = int(np.cumsum(indptr, out=indptr)[-1])

    def like(column: Array) -> Array:
        if arcs and is_mapped_file(column):
            made = in_a_file(arcs, column.dtype, scratch, "the edges in both directions")
            if is_streamed(column):
                mark_streamed(made)
            return made
        remedy = f"Run graphmill convert, or pass {option('direction', 'out')}."
        check_fits(arcs * column.itemsize, "The edges in both directions", remedy)
        return np.empty(arcs, column.dtype)

    indices, weight = like(rows.indices), None if rows.weight is None else like(rows.weight)

    both = CSR(indptr, indices, weight)

    def fill(band: tuple[int, int]) -> None:
        given, cursors = (rows.indptr, rows.indices, rows.weight), indptr[slice(*band)].copy()
        cpu.walks.fill_both_ways(*given, band[0], cursors, indices, weight)
        rows.release()
        both.release()

    per_band = min(max(arcs // thread_count(threads) + 1, _FEWEST_ARCS), _MOST_ARCS)
    parallel_map(fill, row_spans(indptr, per_band), threads)
    return both
