"""Reads the sources of a graph that is made of several tables, and hands them to join.py."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from graphmill.base.errors import InputError, option, printable, quote
from graphmill.base.messages import counted, log
from graphmill.graph.join import EdgePart, JoinedEdges, JoinOptions, is_by_edge_type
from graphmill.graph.stream import EdgeStream, open_edges
from graphmill.io.parts import names_files


@dataclass(frozen=True, eq=False)
class JoinedSources:
    """Tells of several sources what an `EdgeStream` tells of one."""

    edges: JoinedEdges
    directed: bool
    direction_is_default: bool
    keep_repeats: bool

    def say(self, num_nodes: int, num_edges: int, spaces: dict[str, int]) -> None:
        sizes = ", ".join(f"{size:,} {name}" for name, size in spaces.items())
        nodes = counted(num_nodes, "node") + (f" ({sizes})" if sizes else "")
        edges = counted(num_edges, "directed edge" if self.directed else "undirected edge")
        log.info(printable(f"Joined them: {nodes}, {edges}."))


def read_joined(
    source: Any, options: JoinOptions, read: Callable[[EdgeStream], EdgePart], threads: int | None
) -> JoinedSources:
    """`read` takes in one stream's edges, to memory or to disk."""
    if is_by_edge_type(source):
        if options.bipartite is not None:
            raise InputError(
                f"The edge types name the node types. Leave out {option('bipartite')}."
            )
        parts = [_typed_part(kind, each, options, read, threads) for kind, each in source.items()]
        joined = JoinedEdges(parts, options, threads)
        return JoinedSources(joined, options.directed is not False, False, True)
    with open_edges(source, options, threads, node_types=options.node_types()) as stream:
        part = read(stream)
    stream.table.say(counted(part.rows, "row"))
    joined = JoinedEdges([part], options, threads)
    directed, by_default = stream.directed, stream.direction_is_default
    if options.reverse and not part.edge_types:
        if options.directed:
            raise InputError(
                f"These edges have no types, so {option('reverse', True)} makes them undirected. "
                f"Leave out that or {option('directed', True)}."
            )
        directed = by_default = False
    elif options.reverse:
        directed = True
    return JoinedSources(joined, directed, by_default, stream.keep_repeats)


def _typed_part(
    triple: tuple[str, str, str],
    source: Any,
    options: JoinOptions,
    read: Callable[[EdgeStream], EdgePart],
    threads: int | None,
) -> EdgePart:
    columns = options.columns
    if isinstance(columns, Mapping) and is_by_edge_type(columns):
        columns = columns.get(triple)
    reading = replace(options, columns=columns, bipartite=True, directed=True, reverse=False)
    with open_edges(source, reading, threads, end_types=triple[::2]) as stream:
        if not names_files(source):  # two DataFrames are called alike
            stream.table.name += f" of the {quote(triple[1])} edges"
        part = replace(read(stream), triple=triple)
    stream.table.say(counted(part.rows, f"{quote(triple[1])} edge"))
    return part
