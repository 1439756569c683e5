"""A file of edges to score, row by row, with its ids as they are written."""

from collections.abc import Container
from typing import Any

import numpy as np

from graphmill.base.arrays import Array
from graphmill.base.errors import InputError, quote
from graphmill.base.messages import counted, log
from graphmill.base.settings import settings_of
from graphmill.graph.stream import EdgeStream, GraphReadOptions, open_edges
from graphmill.io import headers, reader, roles
from graphmill.io.cells import MISSING
from graphmill.io.options import Field, ReadOptions

_MARK_NAMES = ("label", "y", "isedge", "linked", "exists", "class")
_MARK_WORDS = {"yes", "no", "y", "n", "t", "f"}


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
        if (at := mark_column(stream)) is not None:
            fields.pop("weight", None)  # a pair that is no edge may have none
            fields["label"] = Field(at, "float32")
        rows = reader.gather(table, fields, stream.batches())
    if at is not None:
        rows["weight"] = rows.pop("label")
    table.say(f"{counted(len(rows), 'row')} of {things}")
    return stream, rows


def mark_column(stream: EdgeStream) -> int | None:
    """A column, of no other role, whose name says that it tells edges from other pairs."""
    table, used = stream.table, {field.position for field in stream.fields.values()}
    for at, name in enumerate(table.names or ()):
        if at in used or headers.key(name) not in _MARK_NAMES:
            continue
        if table.kinds[at] in roles.NUMBERS:
            return at
        if (words := {row[at].lower() for row in table.sample} - MISSING) and words <= _MARK_WORDS:
            raise InputError(
                f"{table.name}: the column {table.called(at)} seems to mark which rows are edges, "
                f"with words such as {quote(max(words))}. Write 1 and 0 instead, or rename it."
            )
    return None


def marked_as_edges(marks: Array | None, count: int, where: str) -> Array:
    """Which rows are edges: all, unless they are marked 1 for an edge and 0 or -1 for none."""
    if marks is None or not np.isin(marks, (-1, 0, 1)).all() or marks.min(initial=1) == 1:
        return np.ones(count, bool)
    log.info(f"{where}: the {(marks < 1).sum():,} pairs that are not marked 1 are negatives.")
    return marks > 0
