"""Reads edges to score as a model's numbers, with -1 for a node or an edge type that it lacks."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from graphmill import store
from graphmill.base import arrow
from graphmill.base.arrays import Array
from graphmill.base.errors import InputError, option, quote
from graphmill.graph import pyg
from graphmill.graph.edge_rows import read_edge_rows
from graphmill.graph.graph import Graph
from graphmill.graph.marks import marked_as_edges
from graphmill.graph.number_edges import numbered_ends
from graphmill.graph.read import read_graph
from graphmill.ids.matching import rows_of_nodes
from graphmill.io import parts
from graphmill.io.options import ReadOptions
from graphmill.io.output import without_escapes
from graphmill.links.edges import all_edges
from graphmill.links.index import SOURCE, TARGET, LinkIndex, written
from graphmill.scoring.adjacency import Adjacency


@dataclass(frozen=True, eq=False)
class LinkRows:
    name: str
    edges: Array
    # False for a row that is marked as no edge.
    is_edge: Array
    # The source, any type, and the target, as they were written, in Arrow.
    columns: dict[str, Any]
    times: Array | None

    @property
    def is_known(self) -> Array:
        return self.edges.min(axis=1) >= 0

    def usual_time(self, training: Adjacency) -> float | None:
        """The median time of the edges that can be scored, and that training did not have."""
        if self.times is None:
            return None
        scored = self.is_edge & self.is_known
        times = self.times[scored][~training.has(self.edges[scored])]
        return float(np.median(times)) if len(times) else None

    def count_distinct(self, rows: Array) -> int:
        """Among the rows of a mask, as they were written."""
        import pyarrow as pa

        table = pa.table(self.columns).filter(arrow.from_numbers(rows))
        return len(table.group_by(list(self.columns), use_threads=False).aggregate([]))

    def first_unknown(self) -> str:
        """Such as: the node "x"."""
        row, column = np.argwhere(self.edges < 0)[0]
        value = self.columns[("source", "type", "target")[column]][int(row)].as_py()
        return f"the {'edge type' if column == 1 else 'node'} {quote(value)}"


def read_links(
    source: Any, index: LinkIndex, reading: ReadOptions, threads: int | None, things: str
) -> LinkRows:
    name = parts.name_of(source) if parts.names_files(source) else "The data"
    by_type = isinstance(source, Mapping) and any(isinstance(key, tuple) for key in source)
    if by_type or isinstance(source, Graph) or store.is_store(source) or pyg.is_data(source):
        return _of_graph(name, read_graph(source, threads=threads), index)
    stream, rows = read_edge_rows(source, reading, threads, things, index.numbers)
    relations, columns = np.zeros(len(rows), np.int64), {}
    if _matches_types(name, index, "type" in rows):
        columns["type"] = _in_arrow(rows["type"])
        relations = index.find_relations(rows["type"])
    ends = [rows["source"], rows["target"]]
    if stream.has_node_types:
        own, indices = numbered_ends(stream, ends[0], ends[1], threads)
        nodes = [rows_of_nodes(own, index.id_map)[each] for each in indices]
        ends = [arrow.take(own.to_arrow(), each) for each in indices]
    else:
        sides: Any = stream.sides if index.id_map.spaces.keys() >= {*stream.sides} else ()
        if stream.table.facts.is_text and len(index.id_map.spaces) < 2:
            ends = [without_escapes(ids, index.id_map, False) for ids in ends]
        typed = zip(ends, (SOURCE, TARGET), sides or (None, None), strict=True)
        nodes = [index.find_nodes(ids, relations, end, kind) for ids, end, kind in typed]
    columns = {"source": _in_arrow(ends[0]), **columns, "target": _in_arrow(ends[1])}
    is_edge = marked_as_edges(rows.get("weight"), len(relations), name)
    edges = np.column_stack([nodes[0], relations, nodes[1]])
    return LinkRows(name, edges, is_edge, columns, rows.get("time"))


def _in_arrow(values: Any) -> Any:
    return arrow.from_numbers(values) if isinstance(values, np.ndarray) else arrow.whole(values)


def _matches_types(name: str, index: LinkIndex, has_types: bool) -> bool:
    """Whether both sides have edge types. A model of several needs them."""
    if index.is_typed and not has_types:
        raise InputError(
            f"{name} has no edge types, but the model has. Give rows of source, type and target; "
            f"if it has them, name them with {option('columns')}."
        )
    return has_types and bool(index.edge_types)


def _of_graph(name: str, graph: Graph, index: LinkIndex) -> LinkRows:
    (edges, arcs), ids, columns = all_edges(graph), graph.id_map.to_arrow(), {}
    relations = np.zeros(len(edges), np.int64)
    if index.directed and not graph.directed:
        raise InputError(
            f"{name} is an undirected graph, but the model's edges have a direction. Read it with "
            f"{option('directed', True)}, or give the file itself."
        )
    if _matches_types(name, index, bool(graph.edge_types)):
        types = list(map(written, graph.edge_types))
        columns["type"] = arrow.take(arrow.from_strings(types), edges[:, 1])
        relations = index.find_relations(types)[edges[:, 1]]
    sources, targets = (arrow.take(ids, edges[:, at].copy()) for at in (0, 2))
    if graph.node_types or len(index.id_map.spaces) < 2:
        nodes = rows_of_nodes(graph.id_map, index.id_map)[edges[:, ::2]].T
    else:
        nodes = np.array(
            [index.find_nodes(x, relations, end) for end, x in enumerate((sources, targets))]
        )
    found = np.column_stack([nodes[0], relations, nodes[1]])
    columns = {"source": sources, **columns, "target": targets}
    times = None if (of_arcs := graph.outgoing().time) is None else of_arcs[arcs]
    return LinkRows(name, found, np.ones(len(found), bool), columns, times)
