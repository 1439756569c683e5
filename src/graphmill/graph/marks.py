"""Marks: a column that says which rows are edges, and which are other pairs.

In a test file those pairs are the negatives. Where every row becomes an edge, they are refused.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np

from graphmill.base import arrow
from graphmill.base.arrays import Array
from graphmill.base.errors import InputError, option
from graphmill.base.messages import log
from graphmill.graph.stream import EdgeStream
from graphmill.io import headers
from graphmill.io.cells import MISSING
from graphmill.io.options import Field

_NAMES = ("label", "y", "isedge", "linked", "exists", "class")
_WORDS = (("no", "yes"), ("n", "y"), ("f", "t"))


@dataclass(frozen=True)
class MarkColumn:
    position: int
    # The words for 0 and for 1, if it has no numbers.
    words: tuple[str, ...] = ()

    def field(self, missing: bool, or_text: bool = False) -> Field:
        return Field(self.position, "text" if self.words else "float32", missing, or_text)

    def numbers(self, values: Any) -> Array:
        """With NaN for a gap, and infinity for text that is no mark."""
        if isinstance(values, np.ndarray):
            return values
        meanings = dict.fromkeys(MISSING, np.nan) | dict(zip(self.words, (0, 1), strict=False))
        encoded = arrow.whole(values).dictionary_encode()
        found = [meanings.get(text.lower(), np.inf) for text in encoded.dictionary.to_pylist()]
        return np.array(found, np.float32)[arrow.to_numbers(encoded.indices)]


def mark_column(stream: EdgeStream) -> MarkColumn | None:
    """A column of no other role, whose name and first values are those of marks."""
    table, used = stream.table, {field.position for field in stream.fields.values()}
    for at, name in enumerate(table.names or ()):
        if at in used or headers.key(name) not in _NAMES:
            continue
        if table.kinds[at] in ("integer", "number", "boolean", "empty"):
            return MarkColumn(at)
        found = {row[at].lower() for row in table.sample} - MISSING
        if words := next((pair for pair in _WORDS if found <= {*pair}), None):
            return MarkColumn(at, words)
    return None


def marked_as_edges(marks: Array | None, count: int, where: str) -> Array:
    """Which rows are edges: all, unless they are marked 1 for an edge and 0 or -1 for none."""
    if marks is None or not np.isin(marks, (-1, 0, 1)).all() or marks.min(initial=1) == 1:
        return np.ones(count, bool)
    log.info(f"{where}: the {(marks < 1).sum():,} pairs that are not marked 1 are negatives.")
    return marks > 0


def refuse_marked_rows(stream: EdgeStream, by_name: bool, by_weight: bool) -> None:
    """Uses up the stream. `by_name` looks at the `mark_column`, and `by_weight` for weights of
    only 1 and 0. Weights of 1 and -1 are signs, and a matrix may store zeros."""
    table, allowed = stream.table, dict[MarkColumn, set[float]]()
    if by_name and (named := mark_column(stream)):
        allowed[named] = {1, 0, -1}
    if (weight := stream.fields.pop("weight", None)) and by_weight and not table.facts.shape:
        allowed[MarkColumn(weight.position)] = {1, 0}
    found = {column: set[float]() for column in allowed}
    stream.fields |= {str(column.position): column.field(True, True) for column in found}
    # The edges often come first, and the other pairs after them.
    for batch in stream.batches() if found else ():
        for column in list(found):
            marks = column.numbers(batch[str(column.position)])
            found[column].update(np.unique(marks[~np.isnan(marks)])[:4].tolist())
            if not found[column] <= allowed[column]:
                del found[column]
        if not found:
            return
    if marking := [column for column, marks in found.items() if marks - {1}]:
        raise InputError(
            f"{table.name}: column {table.called(marking[0].position)} marks some rows as no "
            "edges. Keep only the edges, since negatives are drawn for you. If it means something "
            f"else, list only the others in {option('columns')}."
        )
