"""Builds a CSR one band (a range of rows) at a time, for graphs larger than one host's memory.

Arcs travel to their band as records, over the network or through a file. Built there, they give
exactly the rows that building the whole graph at once would.
"""

from typing import Any

import numpy as np

from graphmill.base.arrays import Array, read_only, stable_order
from graphmill.graph.build import Built, build_rows
from graphmill.graph.csr import EdgeList
from graphmill.kernels import cpu

_COLUMNS = ("weight", "time", "edge_type")


def record_type(index: Any, origin: Any, columns: dict[str, Any]) -> np.dtype[Any]:
    """`origin` is the type of twice an edge's id, plus one for its mirror; None to do without."""
    fields = {"row": index, "neighbor": index, "origin": origin, **columns}
    return np.dtype([(name, kind) for name, kind in fields.items() if kind is not None])


def column_types(edges: EdgeList) -> dict[str, Any]:
    present = ((name, getattr(edges, name)) for name in _COLUMNS)
    return {name: column.dtype for name, column in present if column is not None}


def arcs_of(edges: EdgeList, ids: Array, mirror: bool, rows: range, record: np.dtype[Any]) -> Array:
    """Records of the arcs that leave `rows`, in input order. `ids` are the edges' ids."""
    source, target = read_only(edges.source), read_only(edges.target)
    out = np.empty((3, 2 * len(source) + 1), np.int64)
    count = cpu.csr.select_arcs(source, target, mirror, rows.start, rows.stop, out)
    row, neighbor, origin = out[:, :count]
    arcs, edge = np.empty(count, record), origin >> 1
    arcs["row"], arcs["neighbor"] = row, neighbor
    for name in (record.names or ())[2:]:
        if name == "origin":
            arcs[name] = 2 * ids[edge].astype(np.int64) + (origin & 1)
        else:
            arcs[name] = getattr(edges, name)[edge]
    return arcs


def build_band(
    arcs: Array, row: Array, rows: int, nodes: int, merge: bool, edge_ids: bool, threads: int | None
) -> Built:
    """`row` is each arc's row within the band, of `rows`."""
    names, origin, order = arcs.dtype.names or (), None, slice(None)
    if "origin" in names:
        origin = arcs["origin"]
        if (origin[1:] < origin[:-1]).any():
            order = stable_order(origin)  # type: ignore[assignment]
        origin = origin[order]
    columns = {name: arcs[name] for name in _COLUMNS if name in names}
    edges = EdgeList(row, arcs["neighbor"], **columns).take(order)
    band = (nodes, origin)
    return build_rows(edges, rows, merge=merge, edge_ids=edge_ids, threads=threads, band=band)
