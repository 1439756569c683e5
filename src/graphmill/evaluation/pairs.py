"""Turns a graph or an edge file into pairs of a model's rows."""

from typing import Any

import numpy as np

from graphmill import store
from graphmill.base.arrays import Array
from graphmill.base.errors import InputError
from graphmill.base.messages import counted, log
from graphmill.base.settings import settings_of
from graphmill.graph.graph import Graph
from graphmill.graph.number_edges import numbered_ends
from graphmill.graph.pair_keys import distinct_pairs
from graphmill.graph.read import read_graph
from graphmill.graph.stream import GraphReadOptions, open_edges
from graphmill.ids.id_map import IdMap
from graphmill.ids.matching import are_trained, check_matched, rows_of
from graphmill.io import headers, parts, reader
from graphmill.io.options import Field, ReadOptions
from graphmill.io.vector_files import as_text

_MARK_NAMES = ("label", "y", "isedge", "linked", "exists", "class")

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
    is_edge = np.ones(len(is_known), bool)
    if marked and marks is not None and np.isin(marks, (-1, 0, 1)).all() and marks.min() < 1:
        is_edge = marks > 0
        log.info(f"{where}: the {(~is_edge).sum():,} pairs that are not marked 1 are negatives.")
    edges = distinct_pairs(found[:, is_known & is_edge], len(id_map))
    if not edges.size:
        raise InputError(f"{where} holds no {things} between two nodes. Name another file.")
    return edges, distinct_pairs(found[:, is_known & ~is_edge], len(id_map))


def _rows_of_nodes(own: IdMap, id_map: IdMap) -> Array:
    """The model's row of each of a graph's nodes, or -1."""
    ids, names = own.to_arrow(), list(own.spaces)
    if not names or len(id_map.spaces) < 2:
        return rows_of(id_map, ids)
    if not id_map.spaces.keys() >= {*names} and len(names) == len(id_map.spaces):
        names = list(id_map.spaces)  # another file may name its columns differently
    typed = zip(own.spaces, names, strict=True)
    return np.concatenate([id_map.find(ids[slice(*own.bounds(a))], b) for a, b in typed])


def _of_graph(graph: Graph, id_map: IdMap) -> _Found:
    ids, rows = graph.id_map.to_arrow(), graph.outgoing()
    row_of = _rows_of_nodes(graph.id_map, id_map)
    pairs = np.stack([rows.rows(), rows.indices])
    pairs = pairs if graph.directed else pairs[:, pairs[0] <= pairs[1]]
    found = row_of[pairs]
    return found, ids.take(pairs[found < 0][:1]), None


def _of_file(
    source: Any, id_map: IdMap, reading: ReadOptions, threads: int | None, things: str
) -> _Found:
    given = {name: getattr(reading, name) for name in settings_of(ReadOptions)}
    with open_edges(source, GraphReadOptions(**given), threads) as stream:
        table, fields = stream.table, stream.fields
        used = {field.position for field in fields.values()}
        for at, name in enumerate(table.names or ()):
            if headers.key(name) in _MARK_NAMES and at not in used and table.kinds[at] != "text":
                fields["weight"] = Field(at, "float32")
        rows = reader.gather(table, fields, stream.batches())
    table.say(f"{counted(len(rows), 'row')} of {things}")
    ends = rows["source"], rows["target"]
    if stream.has_node_types:
        own, indices = numbered_ends(stream, *ends, threads)
        pairs = np.stack(indices)
        found = _rows_of_nodes(own, id_map)[pairs]
        return found, own.to_arrow().take(pairs[found < 0][:1]), rows.get("weight")
    types: list[str | None] = [*id_map.spaces] if len(id_map.spaces) == 2 else [None, None]
    if stream.sides and id_map.spaces.keys() >= {*stream.sides}:
        types = [*stream.sides]
    found = np.stack([rows_of(id_map, *each) for each in zip(ends, types, strict=True)])
    side = int(found[0].min(initial=0) >= 0)
    unknown = as_text(ends[side].take(np.flatnonzero(found[side] < 0)[:1]))
    return found, unknown, rows.get("weight")
