"""Reads a node table: finds its ids, and decides what each other column holds.

| A column whose values are                        | Is     |
| numbers, or true and false                       | number |
| dates                                            | date   |
| lists of numbers, all of one length              | vector |
| other lists, or words with bars between          | tags   |
| anything else, and numbers with leading zeros    | text   |
"""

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
from graphmill.base.arrays import Array, as_array
from graphmill.base.errors import InputError, option, quote
from graphmill.base.messages import counted
from graphmill.graph.edge_columns import stem_of
from graphmill.graph.node_columns import TAG_MARK, LooseColumn
from graphmill.io import cells, dates, headers, parts, reader, roles
from graphmill.io.gathering import ColumnBuilder
from graphmill.io.options import Field, ReadOptions, Role

_USUAL_FILES = ("nodes", "node", "vertices")
_ID_NAMES = "id nodeid node vertexid vertex nid nodeidx nodeindex"
_TYPE_NAMES = "nodetype ntype vertextype"
# These may as well name a class, so they count only where the edges show that nodes have types.
_LIKELY_TYPE_NAMES = "type kind entitytype"
_OTHER_NAMES = Role("label", "text", "class category topic group split title features name")
_LEADING_ZERO = re.compile(r"-?0[0-9]")
# "none" is as likely to be a category as a gap.
_GAPS = sorted(cells.MISSING - {"none"})
_FLOAT32_INTEGERS = 2**24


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


def is_by_type(nodes: Any) -> bool:
    """Whether this is a table for each node type, and not the columns of one table."""
    return isinstance(nodes, Mapping) and bool(nodes) and all(map(_is_table, nodes.values()))


def _is_table(source: Any) -> bool:
    is_file = parts.names_files(source) and not isinstance(source, list | tuple)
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
    with _opened(_with_arrow_lists(source), kind, how) as table:
        id_at, type_at, others = _places(table, kind, how.columns, type_names)
        fields = {"id": Field(id_at, "id")}
        if type_at is not None:
            fields["node type"] = Field(type_at, "text")
        names = _column_names(table)
        keys = {at: names[at] + "'" * (names[at] in fields) for at in others}
        fields |= {keys[at]: _field(table, at) for at in others}
        ids, chunks = ColumnBuilder("id"), {name: list[Any]() for name in fields}
        for batch in table.batches(fields):
            ids.add(batch.pop("id"))
            for name, values in batch.items():
                chunks[name].append(_narrowed(values) if isinstance(values, np.ndarray) else values)
    columns = [_column(names[at], chunks.pop(keys[at]), table.name, how.reading) for at in others]
    kinds = [counted(sum(c.kind == k for c in columns), f"{k} column") for k in _kinds_of(columns)]
    table.say(", ".join([counted(table.tally.rows, f"{kind or ''} node".lstrip()), *kinds]))
    listed = ListedNodes(f"{table.name}, column {quote(names[id_at])}", ids.finish(), columns)
    return {kind: listed} if type_at is None else _parted(listed, chunks["node type"])


def _kinds_of(columns: list[LooseColumn]) -> list[str]:
    return list(dict.fromkeys(column.kind for column in columns))


@contextlib.contextmanager
def _opened(source: Any, kind: str | None, how: NodeReading) -> Iterator[reader.Source]:
    hints = (Role("id", "id", f"{_ID_NAMES} {stem_of(kind or '')}"), _OTHER_NAMES)
    prefer, reading = [*filter(None, [kind]), *_USUAL_FILES], how.reading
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
            yield table
    except InputError as error:
        message = str(error)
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

    is_pandas = hasattr(source, "iloc") and hasattr(source, "columns")
    if not (is_pandas or isinstance(source, Mapping)):
        return source
    if not any(is_nested(column) for _, column in source.items()):
        return source
    if is_pandas and source.index.name is not None and source.index.name not in source.columns:
        source = source.reset_index()
    return {str(n): nested(n, each) if is_nested(each) else each for n, each in source.items()}


def _is_text(value: Any) -> bool:
    return isinstance(value, str | bytes)


def _column_names(table: reader.Source) -> list[str]:
    """A column without a name goes by its number."""
    names = table.names or [""] * table.width
    return [name or str(at + table.facts.first_column) for at, name in enumerate(names)]


def _places(
    table: reader.Source, kind: str | None, given: Any, type_names: str
) -> tuple[int, int | None, list[int]]:
    """The columns of the ids and of the types, and those to keep."""
    if table.facts.shape or table.facts.shape_of_rows != "table":
        raise InputError(
            f"{table.name} is not a table with a column of ids ({table.facts.format}). "
            'Give features as {"id": ids, "x": matrix}.'
        )
    said, kept = _as_given(table, given)
    keys = [headers.key(re.sub(r"(?i).*:ID\b.*", "id", name)) for name in table.names or ()]

    def named(names: str) -> int | None:
        return next((keys.index(name) for name in names.split() if name in keys), None)

    own = f"{stem_of(kind)}id {_ID_NAMES} {stem_of(kind)}" if kind else _ID_NAMES
    id_at = said.get("id", named(own))
    type_at = said.get("type", named(type_names))
    if id_at is None:
        id_at = _id_by_place(table, type_at)
    if kept is None:
        kept = [at for at in range(table.width) if not _is_filler(table, at)]
    others, names = [at for at in kept if at not in (id_at, type_at)], _column_names(table)
    for name, count in Counter(names[at] for at in others).most_common(1):
        if count > 1:
            raise InputError(f"{table.name} has two columns named {quote(name)}. Rename one.")
    return id_at, type_at, others


def _as_given(table: reader.Source, given: Any) -> tuple[dict[str, int], list[int] | None]:
    """`node_columns` as the places of the id and the type, and of any columns that it lists."""
    if isinstance(given, Mapping):
        given = [f"{role}={column}" for role, column in given.items()]
    pieces = given.split(",") if isinstance(given, str) else given or ()
    if not isinstance(pieces, Sequence):
        raise InputError(f"{option('node_columns')} is {quote(given)}, but must name columns.")
    said, kept = {}, []
    for piece in pieces:
        role, mark, column = str(piece).strip().partition("=")
        if not mark:
            kept.append(table.position(piece))
        elif role in ("id", "type"):
            said[role] = table.position(column)
        else:
            raise InputError(
                f"{option('node_columns')} names the role {quote(role)}, but the roles are id and "
                "type. List any other columns to keep by their names alone."
            )
    return said, list(dict.fromkeys(kept)) or None


def _is_filler(table: reader.Source, at: int) -> bool:
    """pandas' row numbers, or what a last separator leaves."""
    if table.names and re.fullmatch(r"(Unnamed: \d+|__index_level_\d+__)?", table.names[at]):
        return at == 0 or table.kinds[at] == "empty" or table.names[at].startswith("__")
    return False


def _id_by_place(table: reader.Source, type_at: int | None) -> int:
    """The first column; after pandas' row numbers, the next one if it can be an id."""
    words = roles.free_columns(table, {})
    first, *rest = [at for at in range(table.width) if at != type_at][:2] or [0]
    numbers = [row[first] for row in table.sample]
    if rest and _is_filler(table, first) and numbers == [*map(str, range(len(numbers)))]:
        is_distinct = len({row[rest[0]] for row in table.sample}) == len(table.sample)
        if is_distinct and roles.can_be_id(table, rest[0], words[rest[0]]):
            return rest[0]
    if not roles.can_be_id(table, first, words[first]):
        raise InputError(
            f"{table.name} has {roles.shown(table)}, and it is not clear which holds the nodes' "
            f"ids. Name it, as in {option('node_columns', 'id=NAME')}."
        )
    return first


def _field(table: reader.Source, at: int) -> Field:
    """Numbers, if all the first values are. Any other column is judged once it is whole."""
    values = {row[at] for row in table.sample}
    present = [text for text in values if text.lower() not in cells.MISSING]
    if not present and not table.facts.is_text:
        return Field(at, "any", missing=True)
    are_numbers = all(
        (headers.is_integer(text) or cells.is_number(text)) and not _LEADING_ZERO.match(text)
        for text in present
    )
    return Field(at, "float64" if present and are_numbers else "text", missing=True)


def _narrowed(values: Array) -> Array:
    """float32, unless that would round whole numbers."""
    is_large = (np.abs(values) > _FLOAT32_INTEGERS).any()
    return values.astype(np.float64 if is_large else np.float32, copy=False)


def _column(name: str, chunks: list[Any], where: str, reading: ReadOptions) -> LooseColumn:
    import pyarrow as pa

    if isinstance(chunks[0], np.ndarray):
        return LooseColumn(name, "number", np.concatenate(chunks))
    if not (kinds := [each.type for each in chunks if pa.types.is_nested(each.type)]):
        text = pa.chunked_array(map(cells.as_trimmed_text, chunks), pa.large_string())
        return _of_text(name, arrow.whole(text), reading)
    try:
        kind = pa.large_list(kinds[0].value_type)
        lists = pa.concat_arrays([each.cast(kind) for each in chunks])
        return _of_lists(name, lists)
    except (AttributeError, pa.ArrowException):
        raise InputError(
            f"{where}: the column {quote(name)} holds {kinds[0]}, but a value must be single "
            f"or a flat list. Flatten it, or list the others in {option('node_columns')}."
        ) from None


def _coded(text: Any) -> tuple[Any, Array]:
    """The distinct values in order, and each row's place among them; -1 for a gap."""
    import pyarrow.compute as pc

    distinct = text.unique()
    is_gap = pc.is_in(pc.utf8_lower(distinct), arrow.from_strings(_GAPS))
    names = distinct.filter(pc.invert(is_gap)).sort()
    return names, arrow.to_numbers(pc.index_in(text, names).fill_null(-1))


def _spread(values: Array, codes: Array) -> Array:
    """Each row's value, from those of the distinct texts."""
    return np.concatenate([values, np.full((1, *values.shape[1:]), np.nan, values.dtype)])[codes]


def _of_text(name: str, text: Any, reading: ReadOptions) -> LooseColumn:
    import pyarrow.compute as pc

    names, codes = _coded(text)
    some = names[:: len(names) // 200 + 1].to_pylist()
    if not some:
        return LooseColumn(name, "number", np.full(len(codes), np.nan, np.float32))

    def match(pattern: str) -> Array:
        return arrow.to_numbers(pc.match_substring_regex(names, pattern))

    if all(cells.is_number(x) or x.lower() in ("true", "false", "none") for x in some):
        mark = reading.decimal or cells.decimal_mark(some)
        numbers, faults = cells.convert(names, cells.Wanted(Field(0, "float64", True), name, mark))
        if not (faults or match(f"^{_LEADING_ZERO.pattern}").any()):
            return LooseColumn(name, "number", _spread(_narrowed(numbers), codes))
        return LooseColumn(name, "text", codes, names)
    if all(map(dates.is_date, some)):
        day_first = reading.dates == "day-first" if reading.dates else dates.day_first(some)
        wanted = cells.Wanted(Field(0, "time"), name, dated=True, day_first=day_first)
        times, faults = cells.convert(names, wanted)
        if not faults:
            return LooseColumn(name, "date", _spread(times.astype(np.float64), codes))
    are_bracketed = match(r"(?s)^[\[({].*[\])}]$").all()
    if are_bracketed or match(r"^[-+0-9.eE]+([,;| ]+[-+0-9.eE]+)+$").all():
        inner = pc.utf8_trim(names, "[](){} \n")
        if (vectors := _as_vectors(pc.split_pattern_regex(inner, r"[,;|\s]+"))) is not None:
            return LooseColumn(name, "vector", _spread(vectors, codes))
    if are_bracketed:
        marked = pc.replace_substring_regex(inner, r"""['"]?\s*,\s*['"]?|['"]\s+['"]""", TAG_MARK)
        return LooseColumn(name, "tags", codes, pc.utf8_trim(marked, "'\""))
    has_bars = match(r"\S\|\S").mean() >= 0.1
    return LooseColumn(name, "tags" if has_bars else "text", codes, names)


def _of_lists(name: str, lists: Any) -> LooseColumn:
    import pyarrow as pa
    import pyarrow.compute as pc

    is_there = arrow.to_numbers(lists.is_valid())
    is_text = pa.types.is_string(kind := lists.type.value_type) or pa.types.is_large_string(kind)
    if not is_text and (vectors := _as_vectors(lists.drop_null())) is not None:
        rows = np.where(is_there, np.cumsum(is_there) - 1, -1)
        return LooseColumn(name, "vector", vectors if is_there.all() else _spread(vectors, rows))
    mark = arrow.from_strings([TAG_MARK])[0]
    joined = pc.binary_join(lists.cast(pa.large_list(pa.large_string())), mark)
    names, codes = _coded(cells.as_trimmed_text(joined))
    return LooseColumn(name, "tags", codes, names)


def _as_vectors(lists: Any) -> Array | None:
    """A row for each list, if all hold equally many numbers."""
    import pyarrow as pa

    lengths = arrow.to_numbers(lists.value_lengths())
    if not len(lengths) or not 0 < lengths.min() == lengths.max():
        return None
    try:
        numbers = lists.flatten().cast(pa.float32(), safe=False).fill_null(np.nan)
    except pa.ArrowException:
        return None
    values = arrow.to_numbers(numbers).reshape(len(lengths), -1)
    return np.where(np.isinf(values), np.float32(np.nan), values)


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
