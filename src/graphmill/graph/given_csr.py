"""Checks the arrays of `Graph.from_csr`, and copies only what kernels cannot use as it is."""

from typing import Any

import numpy as np

from graphmill.base import shared_memory
from graphmill.base.arrays import as_array, as_integers
from graphmill.base.errors import InputError
from graphmill.graph import columns
from graphmill.graph.build import build_rows, transpose, with_shared_edge_ids
from graphmill.graph.csr import CSR, EdgeList, structure_fault, survey, values_mirror
from graphmill.graph.storage import GraphData
from graphmill.ids.id_map import IdMap


def contents_of_csr(
    indptr: Any, indices: Any, weight: Any, time: Any, directed: bool, threads: int | None
) -> GraphData:
    indptr, indices, weight, time = (
        as_array(each, "rows").copy() if shared_memory.may_move(each) else each
        for each in (indptr, indices, weight, time)
    )
    indptr = as_integers(indptr, "indptr").astype(np.int64, copy=False)
    indices = as_integers(indices, "indices")
    if fault := structure_fault(indptr, indices, threads):
        raise InputError(f"These arrays are not a CSR: {fault}.")
    weight = None if weight is None else columns.as_weights(weight, len(indices))
    time = None if time is None else columns.as_times(time, len(indices))
    rows, nodes = CSR(indptr, indices, weight, time), len(indptr) - 1
    loops, is_sorted, is_symmetric = survey(rows, threads)
    if not (directed or is_symmetric):
        raise InputError(
            "directed=False needs every edge listed from both of its ends, and some are not. "
            "Pass directed=True, or use Graph.from_edges."
        )
    if not (directed or values_mirror(rows, rows.time, threads)):
        raise InputError(
            "directed=False needs one time for each edge, but some have another at each end. "
            "Pass directed=True, or make them equal."
        )
    if not is_sorted:
        edges = EdgeList(rows.rows(), indices, weight, time)
        rows = build_rows(edges, nodes, edge_ids=True, threads=threads).rows
        rows = rows if directed else with_shared_edge_ids(rows, threads)
    # A digest would miss weights that are swapped between two times of one pair.
    has_both = weight is not None and time is not None
    if not directed and (has_both or not values_mirror(rows, rows.weight, threads)):
        _refuse_two_weights(rows, threads)
    count = len(indices) if directed else (len(indices) + loops) // 2
    return GraphData(IdMap(nodes), directed, count, rows, None, (), is_sorted)


def _refuse_two_weights(rows: CSR, threads: int | None) -> None:
    """Rounding alone, as after normalising by degree, is no second weight."""
    ours, theirs = rows.weight, transpose(rows, threads).weight
    assert ours is not None and theirs is not None
    if not (same := np.isclose(ours, theirs, rtol=1e-6, atol=0)).all():
        arc = int(same.argmin())
        source, target = np.searchsorted(rows.indptr, arc, "right") - 1, rows.indices[arc]
        raise InputError(
            f"directed=False needs one weight for each edge, but {source} to {target} has "
            f"{ours[arc]:.7g} and {target} to {source} has {theirs[arc]:.7g}. "
            "Pass directed=True, or make them equal."
        )
