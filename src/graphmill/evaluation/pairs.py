"""Turns a graph or an edge file into pairs of a model's rows."""

from typing import Any

import numpy as np

from graphmill import store
from graphmill.base.arrays import Array
from graphmill.base.errors import InputError
from graphmill.graph.edge_rows import read_edge_rows
from graphmill.graph.graph import Graph
from graphmill.graph.marks import marked_as_edges
from graphmill.graph.number_edges import numbered_ends
from graphmill.graph.pair_keys import distinct_pairs
from graphmill.graph.read import read_graph
from graphmill.ids.id_map import IdMap
from graphmill.ids.matching import are_trained, check_matched, rows_of, rows_of_nodes
from graphmill.io import parts
from graphmill.io.options import ReadOptions
from graphmill.io.vector_files import as_text

# Rows of shape (2, n), -1 for an id without a vector; Arrow text that starts with such an id; and
# a number for each pair, if the source has one.
_Found = tuple[Array, Any, Array | None]


def read_pairs(
    id_map: IdMap,
    reading: ReadOptions,
    threads: int | None,
    source: Any,
    things: str,
    marked: bool = False,
    trained: Array | None = None,
) -> tuple[Array, Array]:
    """The distinct pairs, as sorted (2, n) rows; and, if `marked`, those marked 0 apart.

    With the mask `trained`, pairs with any other row are left out.
    """
    where = parts.name_of(source) if parts.names_files(source) else "The data"
    if isinstance(source, Graph) or store.is_store(source):
        found, unknown, marks = _of_graph(read_graph(source, threads=threads), id_map)
    else:
        found, unknown, marks = _of_file(source, id_map, reading, threads, things)
    is_known = (found[0] >= 0) & (found[1] >= 0)
    check_matched(is_known, unknown, id_map, where, things)
    if trained is not None:
        is_known[is_known.copy()] = are_trained(found[:, is_known], trained, id_map, where, things)
    is_edge = marked_as_edges(marks if marked else None, len(is_known), where)
    edges = distinct_pairs(found[:, is_known & is_edge], len(id_map))
    if not edges.size:
        raise InputError(f"{where} holds no {things} between two nodes. Name another file.")
    return edges, distinct_pairs(found[:, is_known & ~is_edge], len(id_map))


def _of_graph(graph: Graph, id_map: IdMap) -> _Found:
    ids, rows = graph.id_map.to_arrow(), graph.outgoing()
    row_of = rows_of_nodes(graph.id_map, id_map)
    pairs = np.stack([rows.rows(), rows.indices])
    pairs = pairs if graph.directed else pairs[:, pairs[0] <= pairs[1]]
    found = row_of[pairs]
    return found, ids.take(pairs[found < 0][:1]), None


def _of_file(
    source: Any, id_map: IdMap, reading: ReadOptions, threads: int | None, things: str
) -> _Found:
    stream, rows = read_edge_rows(source, reading, threads, things)
    ends = rows["source"], rows["target"]
    if stream.has_node_types:
        own, indices = numbered_ends(stream, *ends, threads)
        pairs = np.stack(indices)
        found = rows_of_nodes(own, id_map)[pairs]
        return found, own.to_arrow().take(pairs[found < 0][:1]), rows.get("weight")
    types: list[str | None] = [*id_map.spaces] if len(id_map.spaces) == 2 else [None, None]
    if stream.sides and id_map.spaces.keys() >= {*stream.sides}:
        types = [*stream.sides]
    found = np.stack([rows_of(id_map, *each) for each in zip(ends, types, strict=True)])
    side = int(found[0].min(initial=0) >= 0)
    unknown = as_text(ends[side].take(np.flatnonzero(found[side] < 0)[:1]))
    return found, unknown, rows.get("weight")
