"""`read_graph`: any source of edges to a `Graph`."""

from typing import Any

import numpy as np

from graphmill.base.arrays import Array, check_fits, index_type
from graphmill.base.errors import InputError, option, quote
from graphmill.base.messages import log
from graphmill.base.settings import JobSettings, settings_of
from graphmill.graph import storage
from graphmill.graph.adjacency import EdgeList
from graphmill.graph.columns import MAX_EDGE_TYPES
from graphmill.graph.graph import Graph
from graphmill.graph.stream import EdgeStream, GraphReading, open_edges
from graphmill.io import arrow, parts, reader, store
from graphmill.io.ids import IdMap
from graphmill.io.reading import counted

__all__ = ["GraphReading", "read_graph"]


def read_graph(
    source: Any,
    directed: bool | None = None,
    columns: Any = None,
    bipartite: bool = False,
    *,
    edge_ids: bool | None = None,
    threads: int | None = None,
    **settings: Any,
) -> Graph:
    """Reads a graph from a file, folder, glob, "-" for standard input, DataFrame, Arrow table,
    array, SciPy matrix or NetworkX graph, or opens a saved one. docs/files.md has the rules.

    `settings` are `skip_bad_rows`, `keep_repeats`, `adjacency`, `separator`, `header`, `decimal`,
    `dates` and `encoding`. `edge_ids` is as in `Graph.from_edges`.
    """
    for name in settings.keys() - settings_of(GraphReading).keys():
        raise TypeError(f"read_graph() got an unexpected keyword argument {name!r}")
    reading = GraphReading(directed=directed, columns=columns, bipartite=bipartite, **settings)
    threads = settings_of(JobSettings)["threads"].checked(threads)
    if isinstance(source, Graph):
        return _unchanged(source, reading, "This")
    if store.is_store(source):
        graph = Graph(storage.read(store.open_store(source, storage.KIND)), threads)
        name, kind = parts.name_of(source), "directed edge" if graph.directed else "undirected edge"
        _unchanged(graph, reading, name)
        log.info(
            f"Opened {name}: {counted(graph.num_nodes, 'node')}, {counted(graph.num_edges, kind)}."
        )
        return graph
    with open_edges(source, reading, threads) as stream:
        rows = reader.gather(stream.table, stream.fields, stream.batches())
    id_map, ends = _numbered(stream, rows.pop("source"), rows.pop("target"), threads)
    if id_map.is_text and not stream.bipartite:
        _warn_of_split_nodes(stream, id_map)
    types, numbers = _edge_types(stream, rows.pop("type", None), threads)
    edges = EdgeList(ends[0], ends[1], rows.get("weight"), rows.get("time"), numbers)
    arcs = len(rows) * (1 if stream.directed else 2)
    check_fits(
        sum(each.nbytes for each in (*ends, *rows.values())) + 6 * arcs + 8 * len(id_map),
        f"Building a graph from the {len(rows):,} rows of {stream.table.name}",
        f"Run graphmill convert with {option('memory')}.",
    )
    graph = Graph._build(
        edges, id_map, types, stream.directed, stream.keep_repeats, edge_ids, threads
    )
    stream.say(graph)
    return graph


def _unchanged(graph: Graph, reading: GraphReading, name: str) -> Graph:
    """A graph that is already built, unless a setting asks for it to be something else."""
    holds = {"directed": graph.directed, "bipartite": len(graph.node_types) == 2}
    for key, declared in settings_of(GraphReading).items():
        value = getattr(reading, key)
        if key != "skip_bad_rows" and value is not declared.default and value is not holds.get(key):
            raise InputError(
                f"{name} is a graph that is already built, so {option(key, value)} cannot apply. "
                "Leave it out, or read the original file with it."
            )
    return graph


def _numbered(
    stream: EdgeStream, source: Any, target: Any, threads: int | None
) -> tuple[IdMap, list[Array]]:
    if ranges := stream.id_ranges:
        nodes = sum(map(len, ranges))
        remedy = "If it declares too many, fix its size."
        check_fits(24 * nodes, f"The {nodes:,} nodes of {stream.table.name}", remedy)
        maps = [IdMap(np.arange(ids.start, ids.stop) if ids.start else len(ids)) for ids in ranges]
        ends = [np.subtract(end, ranges[0].start, out=end) for end in (source, target)]
    elif stream.bipartite:
        rows, sources = len(source), _with(source, stream.extra_ids)
        (left, source), (right, target) = IdMap.of_each(
            sources, target, threads=threads, in_place=True
        )
        maps, ends = [left, right], [source[:rows], target]
    else:
        id_map, ends = IdMap.of(source, target, *stream.extra_ids, threads=threads, in_place=True)
        maps = [id_map]
    ends = [end.astype(index_type(sum(map(len, maps))), copy=False) for end in ends[:2]]
    if not stream.bipartite:
        return maps[0], ends
    ends[1] += len(maps[0])
    return IdMap.joined({"source": maps[0], "target": maps[1]}), ends


def _warn_of_split_nodes(stream: EdgeStream, id_map: IdMap) -> None:
    """pandas writes 7.0 in a column that had a gap, and 7 in the other."""
    import pyarrow.compute as pc

    ids = id_map.to_arrow()
    pointed = ids.filter(pc.ends_with(ids, ".0"))[:10_000].to_pylist()
    pointed = [each for each in pointed if each[:-2].isdigit()]
    if pointed and (found := id_map.find([each[:-2] for each in pointed])).max() >= 0:
        both = pointed[int(found.argmax())]
        log.warning(
            f"{stream.table.name} has the ids {quote(both[:-2])} and {quote(both)}, which are two "
            "nodes, since ids are kept as written. If they are one, save both columns as integers."
        )


def _with(ids: Any, more: list[Any]) -> Any:
    if not more:
        return ids
    import pyarrow as pa

    text = arrow.as_text(ids)
    return pa.chunked_array([*getattr(text, "chunks", [text]), *more])


def _edge_types(
    stream: EdgeStream, column: Any, threads: int | None
) -> tuple[tuple[Any, ...], Array | None]:
    if column is None:
        return (), None
    names, (numbers,) = IdMap.of(column, threads=threads, in_place=True)
    if len(names) > MAX_EDGE_TYPES:
        raise InputError(
            f"{stream.table.name} has {len(names):,} edge types, like {quote(*names.take([0]))}, "
            f"and the limit is {MAX_EDGE_TYPES:,}. Leave that column out with {option('columns')}."
        )
    return tuple(names.array.tolist()), numbers
