"""What a look at a file of training edges settles, before it is read as a graph."""

import os
from collections.abc import Mapping
from typing import Any

from graphmill.base import arrow
from graphmill.base.errors import InputError, option, quote
from graphmill.base.messages import log
from graphmill.base.paths import as_path
from graphmill.base.settings import settings_of
from graphmill.graph.edge_rows import mark_column
from graphmill.graph.stream import EdgeStream, GraphReadOptions, open_edges
from graphmill.ids.id_map import IdMap
from graphmill.io.options import Field
from graphmill.links.model import LinkModel

_ENDS = ("source", "target")


def options_for_links(
    source: Any, options: dict[str, Any], older: LinkModel | None, threads: int | None
) -> dict[str, Any]:
    """Further options for `read_graph`. Only a source that can be read twice is looked at."""
    is_file = isinstance(source, str | os.PathLike) and as_path(source).is_file()
    is_table = hasattr(source, "columns") or (
        isinstance(source, Mapping) and all(isinstance(name, str) for name in source)
    )
    if not (is_file or is_table) or options.keys() - settings_of(GraphReadOptions):
        return {}
    reading, known = GraphReadOptions(**options), older.index.numbers if older else {}
    # A stream can be read once, and each of the two checks may read it through.
    with open_edges(source, reading, threads, edge_types=known) as stream:
        _refuse_marked_rows(stream)
    with open_edges(source, reading, threads, edge_types=known) as stream:
        found: dict[str, Any] = {}
        if known and "type" in stream.fields and not (stream.table.names or reading.columns):
            # The older model's types have told which column is which.
            found["columns"] = ",".join(f"{x}={at.position + 1}" for x, at in stream.fields.items())
        if reading.bipartite is None and not (stream.sides or stream.has_node_types):
            if older and tuple(older.node_types) == _ENDS:
                _refuse_crossed_sides(stream, older.id_map)
                found["bipartite"] = True
            elif not older and "type" not in stream.fields and _share_no_id(stream):
                log.info(
                    "The two columns share no id, so the graph is taken as bipartite. "
                    f"{option('bipartite', False)} says otherwise."
                )
                found["bipartite"] = True
    return found


def _refuse_marked_rows(stream: EdgeStream) -> None:
    table, at = stream.table, mark_column(stream)
    if at is None or not table.names:
        return
    marks = {row[at].removesuffix(".0").lower() for row in table.sample}
    if not marks <= {"0", "-1", "false", "1", "true"}:
        return
    # The edges often come first, and the other pairs after them.
    stream.fields["weight"] = Field(at, "float32")
    if marks - {"1", "true"} or any((batch["weight"] <= 0).any() for batch in stream.batches()):
        raise InputError(
            f"{table.name}: the column {quote(table.names[at])} marks some rows as no edges. "
            "Train on the rows marked 1 alone; negatives are drawn for you."
        )


def _distinct_ids(stream: EdgeStream) -> list[Any]:
    """Of the sources and of the targets, as text. Memory follows the ids, not the rows."""
    import pyarrow as pa

    def merged(parts: list[Any]) -> Any:
        return pa.chunked_array(parts, pa.large_string()).unique()

    found: tuple[list[Any], list[Any]] = ([], [])
    for batch in stream.batches():
        for end, parts in zip(_ENDS, found, strict=True):
            parts.append(arrow.whole(arrow.as_text(batch[end])).unique())
            if sum(map(len, parts)) > 2 * len(parts[0]):
                parts[:] = [merged(parts)]
    return list(map(merged, found))


def _common(one: Any, other: Any) -> Any:
    import pyarrow.compute as pc

    return one.filter(pc.is_in(one, value_set=other))


def _share_no_id(stream: EdgeStream) -> bool:
    table, fields = stream.table, stream.fields
    if table.facts.fixed_columns or table.facts.shape or table.facts.shape_of_rows != "table":
        return False
    left, right = ({row[fields[end].position] for row in table.sample} for end in _ENDS)
    return not left & right and not len(_common(*_distinct_ids(stream)))


def _refuse_crossed_sides(stream: EdgeStream, older: IdMap) -> None:
    """Where the older sides share no id, one in the other column would become a second node."""
    known = arrow.whole(arrow.as_text(older.to_arrow()))
    sides = [known[slice(*older.bounds(end))] for end in _ENDS]
    if len(_common(*sides)):
        return
    for end, ids, others in zip(_ENDS, _distinct_ids(stream), sides[::-1], strict=True):
        if len(crossed := _common(ids, others)):
            raise InputError(
                f"{stream.table.name}: {quote(crossed[0].as_py())} is a {end}, but the model given "
                f"as {option('init')} is bipartite, and has it on the other side. Swap the ids of "
                f"such rows; or, if it is another node, pass {option('bipartite', True)}."
            )
