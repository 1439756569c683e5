"""A graph's layout in the store, and the bounds checks of a saved graph before kernels read it."""

from collections.abc import Container
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from graphmill.base.mapped import in_blocks
from graphmill.graph.csr import CSR, structure_fault
from graphmill.graph.node_columns import NodeColumns
from graphmill.ids.id_map import IdMap
from graphmill.store import Stored, Writer

KIND = "graph"
_INDEX = (np.int32, np.int64)
_PER_ARC = {
    "weight": np.float32,
    "time": (np.int64, np.float64),
    "edge_type": np.int32,
    "edge_id": _INDEX,
}


@dataclass(frozen=True, eq=False)
class GraphData:
    id_map: IdMap
    directed: bool
    num_edges: int
    outgoing: CSR
    incoming: CSR | None = None
    edge_types: tuple[Any, ...] = ()
    edge_ids_are_positions: bool = False
    # By node type, under None if there are no types.
    node_columns: dict[Any, NodeColumns] = field(default_factory=dict)


def describe(
    id_map: IdMap,
    directed: bool,
    edges: int,
    edge_types: tuple[Any, ...],
    columns: Container[str],
    node_columns: dict[Any, NodeColumns],
) -> dict[str, Any]:
    described = {
        "nodes": len(id_map),
        "edges": edges,
        "directed": directed,
        "weighted": "weight" in columns,
        "timed": "time" in columns,
        "ids": "text" if id_map.is_text else "integers",
    }
    types = {"node_types": id_map.spaces, "edge_types": len(edge_types)}
    widths = {kind: len(table.columns) for kind, table in node_columns.items()}
    types["node_columns"] = widths.get(None, widths)
    return described | {name: value for name, value in types.items() if value}


def write_header(
    writer: Writer,
    id_map: IdMap,
    directed: bool,
    edges: int,
    edge_types: tuple[Any, ...],
    node_columns: dict[Any, NodeColumns],
) -> None:
    _write_sizes(writer, directed, edges, edge_types)
    id_map.write(writer, "ids")
    for at, kind in enumerate(id_map.spaces or [None]):
        if kind in node_columns:
            node_columns[kind].write(writer, f"nodes{at}")


def _write_sizes(writer: Writer, directed: bool, edges: int, edge_types: tuple[Any, ...]) -> None:
    writer.meta.update(
        directed=directed, edges=edges, edge_types=edge_types, edge_ids_are_positions=False
    )


def write(writer: Writer, graph: GraphData) -> None:
    write_header(
        writer, graph.id_map, graph.directed, graph.num_edges, graph.edge_types, graph.node_columns
    )
    write_edges(writer, graph)


def write_edges(writer: Writer, graph: GraphData) -> None:
    """Without the nodes, for a model that writes those itself."""
    _write_sizes(writer, graph.directed, graph.num_edges, graph.edge_types)
    writer.meta["edge_ids_are_positions"] = graph.edge_ids_are_positions
    for side, rows in (("outgoing", graph.outgoing), ("incoming", graph.incoming)):
        for name, array in rows._arrays().items() if rows else ():
            writer.array(f"{side}.{name}", array)


def read(stored: Stored) -> GraphData:
    id_map, meta = IdMap.read(stored, "ids"), stored.meta
    with stored.understood():
        types = tuple(map(_edge_type, meta["edge_types"]))
        outgoing = _read_rows(stored, "outgoing", len(id_map), len(types))
        counts: dict[Any, int] = id_map.spaces or {None: len(id_map)}
        ends = {end for kind in types if isinstance(kind, tuple) for end in (kind[0], kind[-1])}
        if id_map.spaces and not ends <= counts.keys():
            raise stored.damaged("an edge type names a node type that it lacks")
        has_incoming = "incoming.indptr" in stored
        return GraphData(
            id_map,
            bool(meta["directed"]),
            int(meta["edges"]),
            outgoing,
            _read_rows(stored, "incoming", len(id_map), len(types)) if has_incoming else None,
            types,
            bool(meta["edge_ids_are_positions"]),
            {
                kind: NodeColumns.read(stored, f"nodes{at}", rows)
                for at, (kind, rows) in enumerate(counts.items())
                if f"nodes{at}" in meta
            },
        )


def _edge_type(name: Any) -> Any:
    """A number, a name, or PyG's triple of names, which JSON holds as a list."""
    if isinstance(name, list) and all(isinstance(part, str) for part in name):
        return tuple(name)
    if not isinstance(name, int | str):
        raise TypeError
    return name


def _read_rows(stored: Stored, side: str, nodes: int, types: int) -> CSR:
    indptr = stored.array(f"{side}.indptr", np.int64, (nodes + 1,))
    indices = stored.array(f"{side}.indices", _INDEX, (None,))
    if fault := structure_fault(indptr, indices, None):
        raise stored.damaged(f"in its {side} rows, {fault}")
    columns = {
        name: stored.array(f"{side}.{name}", dtypes, indices.shape)
        for name, dtypes in _PER_ARC.items()
        if f"{side}.{name}" in stored
    }
    numbers = columns.get("edge_type", indices[:0])
    if not all(0 <= block.min() <= block.max() < types for block in in_blocks(numbers)):
        raise stored.damaged(f"its {side} rows have an edge type beyond the {types} it names")
    return CSR(indptr, indices, **columns)
