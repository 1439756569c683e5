"""A file of edges to score, row by row, with its ids as they are written."""

from collections.abc import Container
from typing import Any

import numpy as np

from graphmill.base.errors import InputError
from graphmill.base.messages import counted
from graphmill.base.settings import settings_of
from graphmill.graph.marks import MarkColumn, mark_column
from graphmill.graph.stream import EdgeStream, GraphReadOptions, open_edges
from graphmill.io import reader
from graphmill.io.options import ReadOptions


def read_edge_rows(
    source: Any,
    reading: ReadOptions,
    threads: int | None,
    things: str,
    edge_types: Container[str] = (),
) -> tuple[EdgeStream, Any]:
    """The stream, once read, and its columns. One that marks true edges comes as "weight"."""
    given = {name: getattr(reading, name) for name in settings_of(ReadOptions)}
    with open_edges(source, GraphReadOptions(**given), threads, edge_types=edge_types) as stream:
        table, fields = stream.table, stream.fields
        column, kind = mark_column(stream), fields.get("type")
        if not (column or edge_types) and kind and table.kinds[kind.position] == "boolean":
            column = MarkColumn(fields.pop("type").position)
        if column:
            is_blank = table.kinds[column.position] == "empty"
            fields["label"] = column.field(missing=is_blank)
            if not is_blank:  # a pair that is no edge may have no weight
                fields.pop("weight", None)
        rows = reader.gather(table, fields, stream.batches())
    if column and not (gaps := np.isnan(marks := column.numbers(rows.pop("label")))).all():
        if gaps.any():
            raise InputError(
                f"{table.name}: column {table.called(column.position)} marks which rows are edges, "
                f"but has no value in data row {gaps.argmax() + 1:,}. Mark every row, or none."
            )
        rows["weight"] = marks
    table.say(f"{counted(len(rows), 'row')} of {things}")
    return stream, rows
