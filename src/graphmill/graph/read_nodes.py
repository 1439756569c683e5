"""Reads a node table: finds its ids and types, and has node_values.py judge the other columns."""

import contextlib
import dataclasses
import os
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from graphmill.base import arrow
from graphmill.base.arrays import as_array
from graphmill.base.errors import InputError, option, quote
from graphmill.base.messages import counted
from graphmill.graph.edge_columns import stem_of
from graphmill.graph.node_columns import LooseColumn
from graphmill.graph.node_rows import is_pandas
from graphmill.graph.node_values import categories_of, column_of, field_of, narrowed
from graphmill.io import headers, parts, reader, roles
from graphmill.io.cells import as_arrow
from graphmill.io.gathering import ColumnBuilder
from graphmill.io.options import Field, ReadOptions, Role

_USUAL_FILES = ("nodes", "node", "vertices")
_TABLE_FILE = re.compile(r"(?i)\.([ct]sv|txt|dat|jsonl?|parquet|pq|arrow|feather)(\.\w{2,4})?$")
_ID_NAMES = "id nodeid node vertexid vertex nid nodeidx nodeindex"
_TYPE_NAMES = "nodetype ntype vertextype"
# These may as well name a class, so they count only where the edges show that nodes have types.
_LIKELY_TYPE_NAMES = "type kind entitytype"
_OTHER_NAMES = Role("label", "text", "class category topic group split title features name")


@dataclass(frozen=True, eq=False)
class ListedNodes:
    """The rows of one node table, in its own order."""

    where: str
    ids: Any
    columns: list[LooseColumn]


@dataclass(frozen=True)
class NodeReading:
    reading: ReadOptions
    columns: Any
    threads: int | None


@dataclass(frozen=True)
class _GivenColumns:
    """The places of the columns that `node_columns` names. With none `kept`, all are."""

    roles: dict[str, int]
    categories: list[int]
    kept: list[int]


def is_by_type(nodes: Any) -> bool:
    """Whether this is a table for each node type, and not the columns of one table."""
    return isinstance(nodes, Mapping) and bool(nodes) and all(map(_is_table, nodes, nodes.values()))


def _is_table(key: Any, source: Any) -> bool:
    if isinstance(source, list | tuple):  # the parts of a table, or a column of text
        are_files = bool(source) and all(_TABLE_FILE.search(str(each)) for each in source)
        return are_files and headers.key(str(key)) not in _ID_NAMES.split()
    is_file = parts.names_files(source)
    is_frame = hasattr(type(source), "collect_schema") or hasattr(type(source), "columns")
    return is_file or is_frame or isinstance(source, Mapping)


def read_nodes(nodes: Any, how: NodeReading, edges_have_types: bool) -> dict[Any, ListedNodes]:
    """The nodes by type, under None if they have no types."""
    if not is_by_type(nodes):
        return _read(nodes, None, how, _TYPE_NAMES + f" {_LIKELY_TYPE_NAMES}" * edges_have_types)
    found: dict[Any, ListedNodes] = {}
    for kind, source in nodes.items():
        if not isinstance(kind, str):
            raise InputError(f"{option('nodes')} has the key {quote(kind)}. Name types with text.")
        by_type = isinstance(how.columns, Mapping) and how.columns.keys() <= nodes.keys()
        own = dataclasses.replace(how, columns=how.columns.get(kind)) if by_type else how
        found |= _read(source, kind, own, "")
    return found


def _read(source: Any, kind: str | None, how: NodeReading, type_names: str) -> dict[Any, Any]:
    with _opened(_with_arrow_lists(_with_named_index(source)), kind, how) as table:
        given = _as_given(table, how.columns)
        id_at, type_at, others = _places(table, kind, given, type_names)
        fields = {"id": Field(id_at, "id")}
        if type_at is not None:
            fields["node type"] = Field(type_at, "text")
        names = _column_names(table)
        keys = {at: quote(names[at]) if names[at] in fields else names[at] for at in others}
        for at in others:
            is_text = at in given.categories
            fields[keys[at]] = Field(at, "text", missing=True) if is_text else field_of(table, at)
        ids, chunks = ColumnBuilder("id"), {name: list[Any]() for name in fields}
        for batch in table.batches(fields):
            ids.add(batch.pop("id"))
            for name, values in batch.items():
                is_numbers = isinstance(values, np.ndarray)
                chunks[name].append(narrowed(values) if is_numbers else as_arrow(values))
    columns = [
        categories_of(names[at], chunks.pop(keys[at]))
        if at in given.categories
        else column_of(table, at, names[at], chunks.pop(keys[at]), how.reading)
        for at in others
    ]
    kinds = [counted(sum(c.kind == k for c in columns), f"{k} column") for k in _kinds_of(columns)]
    table.say(", ".join([counted(table.tally.rows, f"{kind or ''} node".lstrip()), *kinds]))
    listed = ListedNodes(f"{table.name}, column {quote(names[id_at])}", ids.finish(), columns)
    _refuse_a_sum_row(listed)
    return {kind: listed} if type_at is None else _parted(listed, chunks["node type"])


def _refuse_a_sum_row(listed: ListedNodes) -> None:
    """A spreadsheet's last row would be a node, and spoil every mean. A firm may have its name."""
    if isinstance(listed.ids, np.ndarray) or len(listed.ids) < 3:
        return
    last = listed.ids[-1].as_py()
    if headers.key(last) not in ("total", "totals", "grandtotal", "sum"):
        return
    for column in (each for each in listed.columns if each.kind == "number"):
        total = np.nansum(column.values[:-1], dtype=np.float64)
        if total and np.isclose(total, column.values[-1]):
            raise InputError(
                f"{listed.where}: the last row, {quote(last)}, holds the sum of "
                f"{quote(column.name)}, so it is no node. Delete that row."
            )


def _kinds_of(columns: list[LooseColumn]) -> list[str]:
    return list(dict.fromkeys(column.kind for column in columns))


@contextlib.contextmanager
def _opened(source: Any, kind: str | None, how: NodeReading) -> Iterator[reader.Source]:
    hints = (Role("id", "id", f"{_ID_NAMES} {stem_of(kind or '')}"), _OTHER_NAMES)
    prefer, reading = [*filter(None, [kind]), *_USUAL_FILES], how.reading
    called = f"the {quote(kind)} nodes" if kind else "the nodes"
    try:
        if (
            reading.header is None
            and isinstance(source, str | os.PathLike)
            and Path(source).is_file()
        ):
            headless = dataclasses.replace(reading, header=False)
            with reader.open_source(source, headless, hints, prefer=prefer) as table:
                if table.facts.is_text and _starts_with_names(table.sample):
                    reading = dataclasses.replace(reading, header=True)
        with reader.open_source(source, reading, hints, how.threads, prefer=prefer) as table:
            if not parts.names_files(source):  # two DataFrames are called alike
                table.name += f" of {called}"
            yield table
    except InputError as error:
        message = re.sub("the DataFrame(?! of)", lambda m: f"{m[0]} of {called}", str(error))
        for value in (True, False):  # the reader names the option of the edges
            message = message.replace(option("header", value), option("node_header", value))
        raise InputError(message) from None


def _starts_with_names(sample: list[list[str]]) -> bool:
    """Words, none of which comes again, above a column whose few values all do."""
    if len(sample) < 5 or any(map(headers.is_value, sample[0])):
        return False
    columns = list(zip(*sample[1:], strict=True))
    if any(name in column for name, column in zip(sample[0], columns, strict=True)):
        return False
    return any(all(column.count(each) > 1 for each in {*column}) for column in columns[:64])


def _with_named_index(source: Any) -> Any:
    """pandas' index holds ids if it is text. Numbers may be what a shuffle or a filter left."""
    is_frame = is_pandas(source) and source.ndim == 2
    if is_frame and source.index.names == [None] and source.index.inferred_type == "string":
        return source.rename_axis("node index")
    return source


def _with_arrow_lists(source: Any) -> Any:
    """The reader takes Python's lists for text, and refuses a matrix as a column."""
    import pyarrow as pa

    def is_nested(column: Any) -> bool:
        if getattr(column, "ndim", 1) == 2:
            return True
        may_be = isinstance(column, list | tuple) or getattr(column, "dtype", None) == np.dtype("O")
        values = (each for each in column if each is not None and not isinstance(each, float))
        return may_be and hasattr(first := next(values, ""), "__len__") and not _is_text(first)

    def nested(name: Any, column: Any) -> Any:
        if getattr(column, "ndim", 1) == 2:
            matrix = as_array(column, name)
            flat = arrow.from_numbers(matrix.reshape(-1))
            return pa.FixedSizeListArray.from_arrays(flat, matrix.shape[1])
        try:
            return pa.array(column, from_pandas=True)
        except (pa.ArrowException, TypeError) as error:
            raise InputError(f"The node column {quote(name)} cannot be read: {error}.") from None

    is_frame = is_pandas(source) and source.ndim == 2
    if not (is_frame or isinstance(source, Mapping)):
        return source
    if not any(is_nested(column) for _, column in source.items()):
        return source
    if is_frame and source.index.name is not None and source.index.name not in source.columns:
        source = source.reset_index()
    return {str(n): nested(n, each) if is_nested(each) else each for n, each in source.items()}


def _is_text(value: Any) -> bool:
    return isinstance(value, str | bytes)


def _column_names(table: reader.Source) -> list[str]:
    """A column without a name goes by its number."""
    names = table.names or [""] * table.width
    return [name or str(at + table.facts.first_column) for at, name in enumerate(names)]


def _places(
    table: reader.Source, kind: str | None, given: _GivenColumns, type_names: str
) -> tuple[int, int | None, list[int]]:
    """The columns of the ids and of the types, and those to keep."""
    if table.facts.shape or table.facts.shape_of_rows != "table":
        raise InputError(
            f"{table.name} is not a table with a column of ids ({table.facts.format}). "
            'Give features as {"id": ids, "x": matrix}.'
        )
    said, kept = given.roles, list(dict.fromkeys([*given.kept, *given.categories]))
    keys = [headers.key(re.sub(r"(?i).*:ID\b.*", "id", name)) for name in table.names or ()]

    def named(names: str) -> int | None:
        return next((keys.index(name) for name in names.split() if name in keys), None)

    own = f"{stem_of(kind)}id {_ID_NAMES} {stem_of(kind)}" if kind else _ID_NAMES
    id_at = said.get("id", named(own))
    type_at = said.get("type", named(type_names))
    if id_at is None:
        id_at = _unnamed_id(table, type_at)
    if not given.kept:
        kept = [at for at in range(table.width) if not _is_filler(table, at)]
    others, names = [at for at in kept if at not in (id_at, type_at)], _column_names(table)
    for name, count in Counter(names[at] for at in others).most_common(1):
        if count > 1:
            raise InputError(f"{table.name} has two columns named {quote(name)}. Rename one.")
    return id_at, type_at, others


def _as_given(table: reader.Source, given: Any) -> _GivenColumns:
    if isinstance(given, Mapping):
        given = [f"{role}={name}" for role, names in given.items() for name in np.ravel(names)]
    pieces = given.split(",") if isinstance(given, str) else given or ()
    if not isinstance(pieces, Sequence):
        raise InputError(f"{option('node_columns')} is {quote(given)}, but must name columns.")
    found = _GivenColumns({}, [], [])
    for piece in pieces:
        role, mark, column = str(piece).strip().partition("=")
        if not mark:
            found.kept.append(table.position(piece))
        elif role == "category":
            found.categories.append(table.position(column))
        elif role in ("id", "type"):
            found.roles[role] = table.position(column)
        else:
            raise InputError(
                f"{option('node_columns')} names the role {quote(role)}, but the roles are id, "
                "type and category. List any other columns to keep by their names alone."
            )
    return found


def _is_filler(table: reader.Source, at: int) -> bool:
    """pandas' row numbers, or what a last separator leaves."""
    if table.names and re.fullmatch(r"(Unnamed: \d+|__index_level_\d+__)?", table.names[at]):
        return at == 0 or table.kinds[at] == "empty" or table.names[at].startswith("__")
    return False


def _unnamed_id(table: reader.Source, type_at: int | None) -> int:
    """The one column like `paper_id` that does not repeat, or else the first. After pandas' row
    numbers, the next one counts as the first if it can be an id."""
    words = roles.free_columns(table, {})

    def is_distinct(at: int) -> bool:
        keys = {(row[at], type_at is None or row[type_at]) for row in table.sample}
        return len(keys) == len(table.sample) and roles.can_be_id(table, at, words[at])

    first, *rest = [at for at in range(table.width) if at != type_at] or [0]
    ends_in_id = [at for at, name in enumerate(table.names or ()) if _ends_in_id(name)]
    named = [at for at in ends_in_id if at != type_at and is_distinct(at)]
    counts_rows = [row[first] for row in table.sample] == [*map(str, range(len(table.sample)))]
    if rest and _is_filler(table, first) and counts_rows and (named or is_distinct(rest[0])):
        first = rest[0]
    if first in named or (not named and roles.can_be_id(table, first, words[first])):
        return first
    if len(named) == 1 and not is_distinct(first):
        return named[0]
    of_pandas = "" if table.facts.is_text else ' For pandas\' index, pass frame.rename_axis("id").'
    raise InputError(
        f"{table.name} has {roles.shown(table)}, and it is not clear which holds the nodes' "
        f"ids. Name it, as in {option('node_columns', 'id=NAME')}.{of_pandas}"
    )


def _ends_in_id(name: str) -> bool:
    return headers.words(name)[-1:] == ["id"]


def _parted(listed: ListedNodes, type_chunks: list[Any]) -> dict[Any, ListedNodes]:
    """By a column of types. Each type keeps the columns, and the names, that it has values in."""
    import pyarrow as pa

    types, found = pa.concat_arrays(type_chunks).dictionary_encode(), {}
    numbers = arrow.to_numbers(types.indices)
    for number, kind in enumerate(types.dictionary.to_pylist()):
        rows, columns = np.flatnonzero(numbers == number), []
        for column in listed.columns:
            values, names = column.values[rows], column.names
            if (np.isnan(values) if names is None else values < 0).all():
                continue
            if names is not None:
                used = np.unique(values[values >= 0])
                codes = np.where(values < 0, -1, used.searchsorted(values))
                values, names = codes.astype(np.int32), arrow.take(names, used)
            columns.append(dataclasses.replace(column, values=values, names=names))
        is_text = not isinstance(listed.ids, np.ndarray)
        ids = arrow.take(listed.ids, rows) if is_text else listed.ids[rows]
        found[kind] = ListedNodes(listed.where, ids, columns)
    return dict(sorted(found.items()))
