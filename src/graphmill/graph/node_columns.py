"""The columns of one node type, a row per node in index order, and their layout in the store.

Columns of a kind lie side by side in a block, so a table of any width is a few files, and a node's
numbers are one read.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, Self, get_args

import numpy as np

from graphmill.base import shared_memory
from graphmill.base.arrays import Array, as_array, check_fits, read_only
from graphmill.base.errors import InputError, option, quote
from graphmill.io import headers
from graphmill.io.parts import listed
from graphmill.store import Stored, Writer

# Text is a code into the column's `names`, or -1 for a gap. So are tags, whose names join a node's
# tags with TAG_MARK. The other kinds are floats, with NaN for a gap. Dates count nanoseconds.
ColumnKind = Literal["number", "date", "vector", "text", "tags"]
TAG_MARK = "|"
# In place of a block's number, for a column without any value.
_ALL_GAPS = -1


@dataclass(frozen=True, eq=False)
class LooseColumn:
    """A column as it was read: in the order of its file, and in an array of its own."""

    name: str
    kind: ColumnKind
    values: Array
    names: Any = None
    is_boolean: bool = False


@dataclass(frozen=True, eq=False)
class NodeColumn:
    name: str
    kind: ColumnKind
    block: int
    start: int
    width: int
    # False only where it is known to have none.
    has_gaps: bool
    # Whether its 1 and 0 were written as true and false.
    is_boolean: bool = False
    # Sorted Arrow text, for text and tags.
    names: Any = None


class NodeColumns(shared_memory.Shareable):
    """`are_attributes` marks columns that came from PyG, and go back under their own names."""

    def __init__(
        self,
        rows: int,
        columns: Sequence[NodeColumn] = (),
        blocks: Sequence[Any] = (),
        are_attributes: bool = False,
    ) -> None:
        self.rows, self.are_attributes = rows, are_attributes
        self.columns = {column.name: column for column in columns}
        # A tensor is viewed anew at each use, since torch may move it.
        self._blocks = list(blocks)

    @classmethod
    def packed(cls, loose: Sequence[LooseColumn], order: Array) -> Self:
        """Node i takes row `order[i]` of each column, or a gap where that is -1."""
        size = len(order) * sum(each.values[:1].nbytes for each in loose)
        check_fits(
            2 * size, "The node table", f"Read fewer columns, with {option('node_columns')}."
        )
        groups: dict[Any, list[LooseColumn]] = {}
        for each in loose:
            key = each.name if each.kind == "vector" else each.values.dtype.type
            groups.setdefault(key, []).append(each)
        columns, blocks, unlisted = {}, list[Array](), order < 0
        for group in groups.values():
            block = np.column_stack([each.values for each in group]).take(order, axis=0)
            is_codes = block.dtype.kind == "i"
            block[unlisted] = -1 if is_codes else np.nan
            lowest = block.min(axis=0, initial=0)
            gaps = lowest < 0 if is_codes else np.isnan(lowest)
            width = block.shape[1] // len(group)
            for at, each in enumerate(group):
                has_gaps = bool(gaps[at : at + width].any())
                place = (len(blocks), at, width, has_gaps, each.is_boolean)
                columns[each.name] = NodeColumn(each.name, each.kind, *place, each.names)
            blocks.append(read_only(block))
        return cls(len(order), [columns[each.name] for each in loose], blocks)

    @classmethod
    def of_attributes(cls, rows: int, attributes: dict[str, Any]) -> Self:
        """Over arrays or tensors of one or two dimensions, which are not copied."""
        columns = []
        for at, (name, values) in enumerate(attributes.items()):
            is_vector = values.ndim == 2
            kind: ColumnKind = "vector" if is_vector else "number"
            width = values.shape[1] if is_vector else 1
            columns.append(NodeColumn(name, kind, at, 0, width, has_gaps=True))
        blocks = [each if each.ndim == 2 else each[:, None] for each in attributes.values()]
        return cls(rows, columns, blocks, are_attributes=True)

    def block(self, number: int) -> Array:
        return as_array(self._blocks[number], "A node attribute")

    @property
    def nbytes(self) -> int:
        return sum(block.nbytes for block in self._blocks)

    def side_by_side(self, first: NodeColumn, width: int) -> Array:
        """A view of so many places of a block, from a column on."""
        if first.block == _ALL_GAPS:
            return np.broadcast_to(np.nan if first.names is None else -1, (self.rows, width))
        return self.block(first.block)[:, first.start : first.start + width]

    def values(self, column: NodeColumn) -> Array:
        """A view, which has two dimensions only for a vector."""
        part = self.side_by_side(column, column.width)
        return read_only(part if column.kind == "vector" else part[:, 0])

    def find(self, name: Any) -> NodeColumn | None:
        """By name, in any case; by number, if there was no header; or counting back from -1."""
        if isinstance(name, int | np.integer) and name < 0:
            return list(self.columns.values())[name] if -name <= len(self.columns) else None
        if str(name) in self.columns:
            return self.columns[str(name)]
        alike = [each for each in self.columns if each.casefold() == str(name).casefold()]
        return self.columns[alike[0]] if len(alike) == 1 else None

    def column(self, name: Any) -> NodeColumn:
        if (found := self.find(name)) is None:
            raise no_column(name, list(self.columns))
        return found

    def counterpart(self, model: NodeColumn) -> NodeColumn:
        """The column that can be encoded as `model`, of the table given as `like`, is."""
        if (own := self.find(model.name)) is None:
            raise InputError(
                f"The nodes of like have the column {quote(model.name)}, but these lack it. "
                "Add it, if only with empty cells."
            )
        if own.names is not None and model.names is not None:
            return replace(own, kind=model.kind)
        if (own.kind, own.width) == (model.kind, model.width):
            return own
        if own.kind == "number" and np.isnan(self.values(own)).all():  # no value told its kind
            names = None if model.names is None else model.names[:0]
            return replace(model, block=_ALL_GAPS, start=0, has_gaps=True, names=names)
        found = [f"{c.kind} ({c.width})" if c.kind == "vector" else c.kind for c in (own, model)]
        remedy = "Write it alike in both"
        if own.kind == "number" and model.names is not None:
            remedy = f"Read it with {option('node_columns', f'category={own.name}')}"
        raise InputError(
            f"The column {quote(own.name)} is of the kind {found[0]} here, but {found[1]} in like. "
            f"{remedy}."
        )

    def prepare_to_share(self) -> None:
        self._blocks = [
            block if isinstance(block, np.ndarray) else self.block(at).copy()
            for at, block in enumerate(self._blocks)
        ]

    def write(self, writer: Writer, name: str) -> None:
        for at in range(len(self._blocks)):
            writer.array(f"{name}.block{at}", self.block(at))
        described = []
        for at, each in enumerate(self.columns.values()):
            if each.names is not None:
                writer.arrow(f"{name}.names{at}", each.names)
            place = (each.block, each.start, each.width)
            described.append([each.name, each.kind, *place, each.has_gaps, each.is_boolean])
        writer.meta[name] = {
            "blocks": len(self._blocks),
            "columns": described,
            "are_attributes": self.are_attributes,
        }

    @classmethod
    def read(cls, stored: Stored, name: str, rows: int) -> Self:
        meta, columns = stored.meta[name], []
        blocks = [
            stored.array(f"{name}.block{at}", None, (rows, None)) for at in range(meta["blocks"])
        ]
        for at, described in enumerate(meta["columns"]):
            column = NodeColumn(*described)
            block = blocks[range(len(blocks)).index(column.block)]
            fits = 0 <= column.start <= column.start + column.width <= block.shape[1]
            fits &= column.kind in get_args(ColumnKind) and block.dtype.kind in "biuf"
            fits &= column.kind == "vector" or column.width == 1
            if fits and column.kind in ("text", "tags"):
                column = replace(column, names=stored.arrow(f"{name}.names{at}"))
                codes = block[:, column.start]
                fits = block.dtype == np.int32 and str(column.names.type) == "large_string"
                fits &= -1 <= codes.min(initial=-1) <= codes.max(initial=-1) < len(column.names)
            if not fits:
                raise stored.damaged(f"the node column {quote(column.name)} does not fit its array")
            columns.append(column)
        return cls(rows, columns, blocks, bool(meta["are_attributes"]))


def is_binary(values: Array) -> bool:
    """Whether there is only 0 and 1, beside any gaps."""
    return bool(((values == 0) | (values == 1) | (values != values)).all())


def no_column(name: Any, known: list[str]) -> InputError:
    if not known:
        return InputError(
            f"These nodes have no columns, so none is {quote(name)}. Give read_graph a table of "
            f"them, with {option('nodes')}."
        )
    remedy = "Name one of those."
    if all(map(headers.is_integer, known)):
        remedy = f"If the table's first row names its columns, pass {option('node_header', True)}."
    shown = (
        listed(known, 12) if len(known) <= 12 else f"{listed(known[:8], 8)} to {quote(known[-1])}"
    )
    return InputError(f"The nodes have no column {quote(name)}: they have {shown}. {remedy}")
