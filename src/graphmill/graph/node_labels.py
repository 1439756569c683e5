"""A node table's labels as numbers, the names of those, and its split into training and test."""

import re
import unicodedata
from collections.abc import Sequence
from typing import Any

import numpy as np

from graphmill.base import arrow
from graphmill.base.arrays import Array, read_only
from graphmill.base.errors import InputError, option, quote
from graphmill.base.messages import counted, log, warn
from graphmill.base.threads import spans
from graphmill.graph.node_columns import TAG_MARK, NodeColumn, NodeColumns, is_binary
from graphmill.ids.id_map import IdMap
from graphmill.io import headers
from graphmill.io.parts import listed
from graphmill.kernels import cpu

# Whole numbers that count from 0 or 1 to below the first are classes as they stand. Others are
# numbered, if there are no more different ones than the second, and are else amounts.
_CLASS_NUMBERS, _CLASS_CODES = 1000, 30
_CLASS_WORD = re.compile(r"label|class|categor")
_SPLIT_STEPS = 1 << 30
_PARTS = {"train": "train(ing)?", "val": "val(id|idation)?|dev", "test": "test(ing)?"}
_SPLIT_NAME = re.compile(r"(data|train(val)?test)?(split|fold)\d*")


def has_coordinates(table: NodeColumns) -> bool:
    return all((found := table.find(name)) and found.kind == "number" for name in "xy")


def default_label(table: NodeColumns) -> NodeColumn | None:
    """The column that is named as one. Gephi's `Label` is a name for each node, and no class."""
    for name in ("label", "labels", "y"):
        column = table.find(name)
        if column is None or (name == "y" and has_coordinates(table)):
            continue
        if column.kind != "text" or len(column.names) <= max(2, table.rows // 2):
            return column
    return None


def indicators(column: NodeColumn, like: NodeColumn | None = None) -> tuple[Any, Any]:
    """The categories or tags, and a sparse row of them for each code. A last row serves -1.
    With `like`, they are those of that column."""
    import pyarrow.compute as pc
    from scipy import sparse

    names, rows = column.names, np.arange(len(column.names))
    places = rows
    if column.kind == "tags":
        lists = pc.split_pattern(column.names, TAG_MARK)
        tags = pc.utf8_trim_whitespace(lists.flatten())
        is_tag = arrow.to_numbers(pc.binary_length(tags)) > 0
        rows = arrow.to_numbers(pc.list_parent_indices(lists))[is_tag]
        known, (places,) = IdMap.of(tags.filter(arrow.from_numbers(is_tag)))
        names = known.to_arrow()
    if like is not None and like.names is not column.names:
        own, names = names, indicators(like)[0]
        places = _places_among(names, own, column)[places]
        rows, places = rows[places >= 0], places[places >= 0]
    shape = (len(column.names) + 1, len(names))
    return names, sparse.csr_array((np.ones(len(rows), bool), (rows, places)), shape)


def _places_among(known: Any, values: Any, column: NodeColumn) -> Array:
    """Of distinct Arrow values; -1 for one that `like` never had."""
    import pyarrow.compute as pc

    places = pc.index_in(values.cast(known.type), known)
    if places.null_count:
        new = values.filter(places.is_null()).to_pylist()
        warn(
            f"The column {quote(column.name)} has {counted(len(new), 'value')} that like lacks: "
            f"{listed(new, 3)}. Such a value counts as a gap."
        )
    return arrow.to_numbers(places.fill_null(-1)).astype(np.int64)


def encoded(
    table: NodeColumns,
    columns: Sequence[NodeColumn],
    amounts: bool = False,
    like: NodeColumns | None = None,
) -> tuple[Array, Array | None]:
    """The labels, and the names of their classes if they have any. `columns` are of `like`, if
    that is given, and so are the classes.

    Classes are int64, with -1 for a node without one. Amounts and rows of several labels are
    float32, with NaN.
    """
    column, own = columns[0], [table.counterpart(each) for each in columns]
    if len(columns) > 1 or (amounts and column.names is not None):
        if odd := [each.name for each in columns if each.kind != "number"]:
            what = "Amounts" if amounts else "Several labels"
            raise InputError(f"{what} must all be numbers, and {quote(odd[0])} is not.")
        rows = np.column_stack([table.values(each) for each in own]).astype(np.float32)
        return rows, np.array([each.name for each in columns], np.dtypes.StringDType())
    values = table.values(own[0])
    if column.kind == "text":
        _warn_of_spellings(column)
        places = np.append(_places_among(column.names, own[0].names, column), -1)
        return places[values], IdMap(column.names).array
    if column.kind == "tags":
        names, by_code = indicators(own[0], column)
        rows = by_code[values].toarray().astype(np.float32)
        rows[values < 0] = np.nan
        return rows, IdMap(names).array
    classes = None if amounts else _whole_classes(column, (like or table).values(column))
    if classes is None:
        return values.astype(np.float32), None
    is_known = (values == values) & ((values != -1) | (-1 in classes))
    met, labels = np.unique(values[is_known]).astype(np.float64), np.full(len(values), -1)
    places = _places_among(arrow.from_numbers(classes), arrow.from_numbers(met), column)
    labels[is_known] = places[met.searchsorted(values[is_known])]
    return labels, classes.astype(bool if column.is_boolean else np.int64)


def _whole_classes(column: NodeColumn, values: Array) -> Array | None:
    """The number that each class stands for; None if they are amounts."""
    if column.kind != "number":
        return None
    known = values[values == values]
    distinct = np.unique(known).astype(np.float64)
    if not len(distinct) or (distinct % 1).any():
        return None
    if distinct[0] == -1 and 0 in distinct:  # as OGB and PyG mark a node without a label
        distinct = distinct[1:]
    name, count, highest = quote(column.name), len(distinct), distinct[-1]
    most = _CLASS_NUMBERS if _CLASS_WORD.search(column.name.lower()) else _CLASS_CODES
    if distinct[0] in (0, 1) and highest < min(_CLASS_NUMBERS, max(10, 1.25 * count)):
        distinct = np.arange(highest + 1)
    elif count > min(most, max(2, len(known) // 2)):
        as_classes = option("node_columns", f"category={column.name}")
        log.info(f"Label: {name} holds amounts. For classes, read it with {as_classes}.")
        return None
    if not column.is_boolean:
        log.info(f"Label: {name} holds {len(distinct):,} classes. For amounts, pass amounts=True.")
    return distinct


def _warn_of_spellings(column: NodeColumn) -> None:
    """Such classes stay apart, since in genotypes or part numbers the case does count."""
    first_of: dict[str, str] = {}
    for name in column.names[:_CLASS_NUMBERS].to_pylist():
        key = unicodedata.normalize("NFKC", name).casefold().rstrip(".")
        if len(key) > 2 and first_of.setdefault(key, name) != name:
            warn(
                f"In the column {quote(column.name)}, {quote(first_of[key])} and {quote(name)} "
                "are two classes. If they are one, spell them alike."
            )
            return


def are_labelled(labels: Array) -> Array:
    known = labels != -1 if labels.dtype.kind == "i" else labels == labels
    return np.asarray(known.any(axis=tuple(range(1, known.ndim))))


def _part_of(text: str, form: str = "{}") -> str | None:
    key = headers.key(text)
    return next((p for p in _PARTS if re.fullmatch(form.format(f"({_PARTS[p]})"), key)), None)


def _marked_part(table: NodeColumns, column: NodeColumn) -> str | None:
    """The part that a column such as `train_mask` or `is_test` marks. A `test` may hold scores."""
    part = _part_of(column.name, "(is|in){0}(set)?|{0}(mask|set)?")
    return part if part and column.names is None and is_binary(table.values(column)) else None


def _parts_named(column: NodeColumn) -> set[str]:
    """The parts among its values, if training is one."""
    is_short = column.kind == "text" and len(column.names) <= 8
    parts = set(filter(None, map(_part_of, column.names.to_pylist() if is_short else ())))
    return parts if "train" in parts else set()


def is_split(table: NodeColumns, column: NodeColumn) -> bool:
    """The value "train" alone is no sign of one, as it may stand beside "bus"."""
    is_named = _SPLIT_NAME.fullmatch(headers.key(column.name))
    return bool(is_named or _marked_part(table, column) or len(_parts_named(column)) > 1)


def masks(
    table: NodeColumns, ids: IdMap | None, split: Any, labelled: Array | None
) -> dict[str, Array]:
    """`train_mask` and its like. They hold only labelled nodes, so that no loss meets a -1."""
    among = np.ones(table.rows, bool) if labelled is None else labelled
    if isinstance(split, list | tuple):
        parts = _at_random(split, ids)
    elif split is None:
        parts = _found(table, must=labelled is not None)
    else:
        parts = {} if split is False else _of_column(table, table.column(split))
    if not parts and labelled is not None:
        parts = {"train": among}
    return {f"{part}_mask": mask & among for part, mask in parts.items()}


def _found(table: NodeColumns, must: bool) -> dict[str, Array]:
    """With `must`, a split that is not understood is an error, lest test nodes be trained on."""
    splits = [each for each in table.columns.values() if is_split(table, each)]
    marks = {_marked_part(table, each): each for each in splits if each.kind == "number"}
    if marks.keys() - {None}:
        parts = {part: table.values(column) == 1 for part, column in marks.items() if part}
        return {"train": ~np.logical_or.reduce([*parts.values()])} | parts
    splits = [each for each in splits if _parts_named(each)] or splits * must
    if len(splits) > 1 and must:
        raise InputError(
            f"Both {quote(splits[0].name)} and {quote(splits[1].name)} may be the split. "
            "Name one with split=, or pass split=False."
        )
    return _of_column(table, splits[0]) if len(splits) == 1 else {}


def _of_column(table: NodeColumns, column: NodeColumn) -> dict[str, Array]:
    if not _parts_named(column):
        raise InputError(
            f"The column {quote(column.name)} does not say which nodes are for training. Write "
            "train, val and test there; or pass split=False, and make masks from "
            f"graph.nodes()[{quote(column.name)}]."
        )
    of_code = np.array([*map(_part_of, column.names.to_pylist()), None])
    return {part: (of_code == part)[table.values(column)] for part in _PARTS if part in of_code}


def _at_random(shares: Sequence[Any], ids: IdMap | None) -> dict[str, Array]:
    """By a hash of each id as written, so that a node keeps its part whatever else changes."""
    are_numbers = all(isinstance(each, int | float) and each >= 0 for each in shares)
    if not (len(shares) in (2, 3) and are_numbers and abs(sum(shares) - 1) < 1e-6):
        raise InputError(
            f"split is {quote(shares)}, but must be a column's name, or shares that add up to 1: "
            "(train, val, test) or (train, test)."
        )
    if ids is None:
        raise InputError("No rank holds all ids, which a split by shares needs. Make the masks.")
    values, steps = ids.values, np.empty(len(ids), np.int64)
    for start, stop in spans(len(ids), 1 << 20):
        offsets, text = map(read_only, arrow.to_packed(arrow.as_text(values[start:stop])))
        keys = np.empty(stop - start, np.uint64)
        cpu.hash_index.fnv1a(text, offsets, keys)
        cpu.hash_index.hash_to_shards(keys, _SPLIT_STEPS, steps[start:stop])
    parts = np.searchsorted(np.cumsum(shares[:-1]) * _SPLIT_STEPS, steps, "right")
    names = list(_PARTS) if len(shares) == 3 else ["train", "test"]
    return {name: parts == at for at, name in enumerate(names)}
