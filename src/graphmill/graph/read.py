"""`read_graph`: any source of edges to a `Graph`."""

import os
from collections.abc import Mapping
from typing import Any

from graphmill import store
from graphmill.base.arrays import check_fits
from graphmill.base.errors import InputError, option
from graphmill.base.messages import counted, log
from graphmill.base.paths import as_path
from graphmill.base.settings import settings_of, takes
from graphmill.base.threads import checked_threads
from graphmill.graph import pyg, storage
from graphmill.graph.csr import EdgeList
from graphmill.graph.edge_parts import read_joined
from graphmill.graph.graph import Graph
from graphmill.graph.join import EdgePart, JoinOptions
from graphmill.graph.number_edges import numbered_ends, numbered_types
from graphmill.graph.stream import EdgeStream, GraphReadOptions, open_edges
from graphmill.ids.id_map import IdMap
from graphmill.io import parts, reader

__all__ = ["GraphReadOptions", "read_graph"]


@takes(JoinOptions)
def read_graph(
    source: Any,
    directed: bool | None = None,
    columns: Any = None,
    bipartite: bool | None = None,
    *,
    edge_ids: bool | None = None,
    threads: int | None = None,
    **settings: Any,
) -> Graph:
    """Reads a graph from a file, folder, glob, "-" for standard input, DataFrame, Arrow table,
    array, SciPy matrix, NetworkX graph, or PyG's `Data` or `HeteroData`, or opens a saved one.
    docs/files.md has the rules.

    `nodes` joins a table of features and labels by id. For several types, `source` is a dict by
    (source type, name, target type), and `nodes` one by node type: see docs/tables.md.

    `edge_ids` is as in `Graph.from_edges`.

    >>> gm.read_graph({"from": ["ann", "bob"], "to": ["bob", "007"], "weight": [2, 0.5]})
    <Graph: 3 nodes, 2 edges, undirected, weighted>
    """
    reading = JoinOptions(directed=directed, columns=columns, bipartite=bipartite, **settings)
    threads = checked_threads(threads)
    if isinstance(source, Graph):
        return _unchanged(source, reading, "This")
    if pyg.is_data(source):
        return pyg.graph_of(source, reading, edge_ids, threads)
    if store.is_store(source):
        graph = Graph(storage.read(store.open_store(source, storage.KIND)), threads)
        name, kind = parts.name_of(source), "directed edge" if graph.directed else "undirected edge"
        _unchanged(graph, reading, name)
        log.info(
            f"Opened {name}: {counted(graph.num_nodes, 'node')}, {counted(graph.num_edges, kind)}."
        )
        return graph
    if reading.joins(source):
        return _joined(source, reading, edge_ids, threads)
    with open_edges(source, reading, threads) as stream:
        id_map, types, edges = _in_memory(stream, threads)
    options = (stream.directed, stream.keep_repeats, edge_ids, threads)
    graph = Graph.from_edge_list(
        edges, id_map, types, *options, stream.direction_is_default, skipped=stream.table.tally.gaps
    )
    stream.say(graph.num_nodes, graph.num_edges, id_map.spaces)
    return graph


def _in_memory(stream: EdgeStream, threads: int | None) -> tuple[IdMap, tuple[Any, ...], EdgeList]:
    rows = reader.gather(stream.table, stream.fields, stream.batches())
    id_map, ends = numbered_ends(stream, rows.pop("source"), rows.pop("target"), threads)
    types, numbers = numbered_types(stream, rows.pop("type", None), threads)
    arcs = len(rows) * (1 if stream.directed else 2)
    check_fits(
        sum(each.nbytes for each in (*ends, *rows.values())) + 6 * arcs + 8 * len(id_map),
        f"Building a graph from the {len(rows):,} rows of {stream.table.name}",
        f"Run graphmill convert with {option('memory')}.",
    )
    return id_map, types, EdgeList(ends[0], ends[1], rows.get("weight"), rows.get("time"), numbers)


def _joined(source: Any, reading: JoinOptions, edge_ids: bool | None, threads: int | None) -> Graph:
    def read(stream: EdgeStream) -> EdgePart:
        return EdgePart.in_memory(
            stream.table.name, *_in_memory(stream, threads), stream.table.tally.gaps
        )

    sources = read_joined(source, reading, read, threads)
    joined = sources.edges
    graph = Graph.from_edge_list(
        joined.whole(),
        joined.id_map,
        joined.edge_types,
        *(sources.directed, sources.keep_repeats, edge_ids, threads),
        direction_is_default=sources.direction_is_default,
        node_columns=joined.node_columns,
        skipped=joined.skipped,
    )
    sources.say(graph.num_nodes, graph.num_edges, graph.id_map.spaces)
    return graph


def _unchanged(graph: Graph, reading: JoinOptions, name: str) -> Graph:
    """A graph that is already built, unless a setting asks for it to be something else."""
    holds = {"directed": graph.directed, "bipartite": len(graph.node_types) == 2}
    for key, declared in settings_of(JoinOptions).items():
        value = getattr(reading, key)
        if key == "bipartite" and not value:
            continue
        if key != "skip_bad_rows" and value is not declared.default and value is not holds.get(key):
            given = option(key, None if key == "nodes" else value)
            raise InputError(
                f"{name} is a graph that is already built, so {given} cannot apply. "
                "Leave it out, or read the original file with it."
            )
    return graph


def can_be_read_twice(source: Any) -> bool:
    """As rows: so no pipe, and no graph that is built already."""
    if isinstance(source, str | os.PathLike):
        path = as_path(source)
        is_pipe = path.exists() and not (path.is_file() or path.is_dir())
        return not (is_pipe or os.fspath(source) == "-" or store.is_store(source))
    if isinstance(source, list | tuple):
        return not parts.names_files(source) or all(map(can_be_read_twice, source))
    if isinstance(source, Mapping):
        return all(isinstance(name, str) for name in source)
    return hasattr(source, "columns")
