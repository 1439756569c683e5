"""Reads NetworkX graphs, and through NetworkX, GML, GraphML and Pajek. Attributes are columns."""

import io
import re
from collections import Counter
from typing import Any

from graphmill.base.arrays import check_fits
from graphmill.base.errors import InputError, require
from graphmill.io import sources
from graphmill.io.cells import written
from graphmill.io.columnar import ColumnSheet, library_faults
from graphmill.io.options import SourceInfo
from graphmill.io.parts import Opened, listed
from graphmill.io.tables import of_columns

_STARTS = {
    "GML": rb"((#|Creator|Version)[^\n]*+\s++)*+graph\s*+\[\s*+[#a-zA-Z]",
    "Pajek": rb"(?i)((?!\*vertices)[^\n]*+\s++){0,30}\*vertices\s++\d",
    "GraphML": rb"(?s)(<!--.*?-->\s*+|<(\?|!DOCTYPE)[^\[>]*+(\[.*?\])?\s*+>\s*+)*+<graphml",
}


def of_graph(name: str, graph: Any, format: str) -> ColumnSheet:
    edges, nodes = list(graph.edges(data=True)), {node: written(node) for node in graph}
    if len(set(nodes.values())) < len(nodes):
        raise InputError(f'{name} has nodes that are written alike, like 1 and "1". Relabel them.')
    columns = {"source": [nodes[at[0]] for at in edges], "target": [nodes[at[1]] for at in edges]}
    # As in NetworkX, no weight means 1. GraphML may declare other defaults.
    defaults = {"weight": 1} | graph.graph.get("edge_default", {})
    keys = {key: None for _, _, data in edges for key in data} | graph.graph.get("edge_default", {})
    for key in keys:
        column = f"edge {key}" if str(key) in columns else str(key)
        columns[column] = [data.get(key, defaults.get(key)) for _, _, data in edges]
    facts = SourceInfo(format, graph.is_directed(), nodes=[*nodes.values()], fixed_columns=True)
    return of_columns(name, list(columns), list(columns.values()), facts)


def of_file(opened: Opened, encoding: str | None) -> ColumnSheet | None:
    """None if the text is in none of these formats."""
    head = opened.stream.peek(1 << 16 if b"<" in opened.stream.peek(8) else 1 << 12)
    head = head.removeprefix(b"\xef\xbb\xbf").lstrip()
    if not (format := next((key for key in _STARTS if re.match(_STARTS[key], head)), None)):
        return None
    name, nx = opened.name, require("networkx", "networkx")
    with library_faults(name, format):
        if format == "GraphML":  # XML declares its own encoding
            return of_graph(name, _graphml(nx, name, opened.stream.read()), format)
        blocks = sources.line_blocks(opened.stream, encoding)
        text = b"".join(block.data for block in blocks).decode()
        graph = _gml(nx, text) if format == "GML" else _pajek(nx, name, text)
    return of_graph(name, graph, format)


def _gml(nx: Any, text: str) -> Any:
    """Labels are the ids, if each node has its own."""
    # Published files repeat edges without saying so, which NetworkX would refuse.
    text = re.sub(r"(?m)^\s*+graph\s*+\[", r"\g<0> multigraph 1 ", text, count=1)
    graph = nx.parse_gml(text, label="id")
    labels = {node: written(label) for node, label in graph.nodes(data="label")}
    are_distinct = len({*labels.values()} - {""}) == len(graph)
    return nx.relabel_nodes(graph, labels) if are_distinct else graph


def _graphml(nx: Any, name: str, data: bytes) -> Any:
    from xml.parsers import expat

    def check_doctype(kind: str, system: Any, public: Any, has_declarations: bool) -> None:
        if has_declarations:
            raise InputError(f"{name} has XML declarations, which may expand. Remove its DOCTYPE.")

    # Expat fetches nothing. This pass stops before any entity, and counts what NetworkX must find.
    parser, tags = expat.ParserCreate(), Counter[str]()
    parser.StartDoctypeDeclHandler = check_doctype
    parser.StartElementHandler = lambda tag, attributes: tags.update([tag])
    parser.Parse(data, True)
    graph = nx.read_graphml(io.BytesIO(data), force_multigraph=True)
    if len(graph) < tags["node"] or graph.number_of_edges() < tags["edge"]:
        raise InputError(f"{name} holds several graphs, or repeats an id. Save one flat graph.")
    return graph


def _pajek(nx: Any, name: str, text: str) -> Any:
    """NetworkX misreads all but one list of vertices and one of edges, so it is given only that."""
    sections: list[list[str]] = []
    for line in map(str.strip, text.split("\n")):
        if line.startswith("*"):
            sections.append([line.lower()])
        elif line and sections and not line.startswith("%"):
            sections[-1].append(line)
    (title, *vertices), *rest = (each for each in sections if not each[0].startswith("*network"))
    rest, count = [each for each in rest if each[1:]], int(title.split()[1])
    if (kinds := [each[0].split()[0] for each in rest]) not in ([], ["*edges"], ["*arcs"]):
        raise InputError(
            f"{name} has the sections {listed(kinds)}, but graphmill reads one list, of *Edges or "
            "of *Arcs. Save it in that form."
        )
    check_fits(500 * count, f"The {count:,} vertices of {name}", "Fix its *Vertices line.")
    vertices = vertices or [f"{at} {at}" for at in range(1, count + 1)]
    edges = rest[0] if rest else ["*edges"]
    graph = nx.parse_pajek([f"*vertices {len(vertices)}", *vertices, *edges])
    if (len(graph), graph.number_of_edges()) != (count, len(edges) - 1):
        raise InputError(
            f"{name} declares {count:,} vertices and lists {len(edges) - 1:,} edges, but "
            f"{len(graph):,} and {graph.number_of_edges():,} are found. Give each vertex a label "
            "of its own, and each edge two of their numbers."
        )
    return graph
