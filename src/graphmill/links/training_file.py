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
from graphmill.io import reader
from graphmill.links.model import LinkModel


def options_for_links(
    source: Any,
    options: dict[str, Any],
    older: LinkModel | None,
    may_read: bool,
    threads: int | None,
) -> dict[str, Any]:
    """Further options for `read_graph`. Only a source that can be read twice is looked at, and only
    with `may_read` is all of it held in memory."""
    is_file = isinstance(source, str | os.PathLike) and as_path(source).is_file()
    is_table = hasattr(source, "columns") or (
        isinstance(source, Mapping) and all(isinstance(name, str) for name in source)
    )
    if not (is_file or is_table) or options.keys() - settings_of(GraphReadOptions):
        return {}
    reading, known = GraphReadOptions(**options), older.index.numbers if older else {}
    with open_edges(source, reading, threads, edge_types=known) as stream:
        _refuse_marked_rows(stream)
        found: dict[str, Any] = {}
        if known and "type" in stream.fields and not (stream.table.names or reading.columns):
            # The older model's types have told which column is which.
            found["columns"] = ",".join(f"{x}={at.position + 1}" for x, at in stream.fields.items())
        if reading.bipartite is None and not (stream.sides or stream.has_node_types):
            if older:
                found |= (
                    {"bipartite": True} if list(older.node_types) == ["source", "target"] else {}
                )
            elif may_read and "type" not in stream.fields and _share_no_id(stream):
                log.info(
                    "The two columns share no id, so the graph is taken as bipartite. "
                    f"{option('bipartite', False)} says otherwise."
                )
                found["bipartite"] = True
    return found


def _refuse_marked_rows(stream: EdgeStream) -> None:
    table, at = stream.table, mark_column(stream)
    if at is not None and table.names:
        marks = {row[at].removesuffix(".0").lower() for row in table.sample}
        if marks & {"0", "-1", "false"} and marks <= {"0", "-1", "false", "1", "true"}:
            raise InputError(
                f"{table.name}: the column {quote(table.names[at])} marks some rows as no edges. "
                "Train on the rows marked 1 alone; negatives are drawn for you."
            )


def _share_no_id(stream: EdgeStream) -> bool:
    import pyarrow.compute as pc

    table, fields = stream.table, stream.fields
    if table.facts.fixed_columns or table.facts.shape or table.facts.shape_of_rows != "table":
        return False
    left, right = (
        {row[fields[end].position] for row in table.sample} for end in ("source", "target")
    )
    if left & right:
        return False
    rows = reader.gather(table, fields, stream.batches())
    sources, targets = (arrow.whole(arrow.as_text(rows[end])) for end in ("source", "target"))
    return not pc.any(pc.is_in(sources, value_set=targets)).as_py()
