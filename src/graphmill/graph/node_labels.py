"""A node table's labels as numbers, the names of those, and its split into training and test."""

import re
import unicodedata
from collections.abc import Sequence
from typing import Any

import numpy as np

from graphmill.base import arrow
from graphmill.base.arrays import Array
from graphmill.base.errors import InputError, quote
from graphmill.base.messages import warn
from graphmill.base.rng import rng_key
from graphmill.graph.node_columns import TAG_MARK, NodeColumn, NodeColumns
from graphmill.ids.id_map import IdMap
from graphmill.io import headers
from graphmill.kernels import cpu

# Whole numbers from 0 to below the first are classes as they stand. Others are numbered, if there
# are no more different ones than the second, and are else amounts.
_CLASS_NUMBERS, _CLASS_CODES = 1000, 200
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


def indicators(column: NodeColumn) -> tuple[Any, Any]:
    """The categories or tags, and a sparse row of them for each code. A last row serves -1."""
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
    shape = (len(column.names) + 1, len(names))
    return names, sparse.csr_array((np.ones(len(rows), bool), (rows, places)), shape)


def encoded(table: NodeColumns, columns: Sequence[NodeColumn]) -> tuple[Array, Array | None]:
    """The labels, and the names of their classes if they have any.

    Classes are int64, with -1 for a node without one. Amounts and rows of several labels are
    float32, with NaN.
    """
    column = columns[0]
    if len(columns) > 1:
        if odd := [each.name for each in columns if each.kind != "number"]:
            raise InputError(f"Several labels must all be numbers, and {quote(odd[0])} is not.")
        rows = np.column_stack([table.values(each) for each in columns]).astype(np.float32)
        return rows, np.array([each.name for each in columns], np.dtypes.StringDType())
    values = table.values(column)
    if column.kind == "text":
        _warn_of_spellings(column)
        return values.astype(np.int64), IdMap(column.names).array
    if column.kind == "tags":
        names, by_code = indicators(column)
        rows = by_code[values].toarray().astype(np.float32)
        rows[values < 0] = np.nan
        return rows, np.array(names.to_pylist())
    is_known = values == values
    distinct = np.unique(values[is_known]).astype(np.float64) if column.kind == "number" else None
    if distinct is None or not len(distinct) or (distinct % 1).any():
        return values.astype(np.float32), None
    if distinct[0] == -1 and 0 in distinct:  # as OGB and PyG mark a node without a label
        distinct, is_known = distinct[1:], is_known & (values != -1)
    if 0 <= distinct[0] <= distinct[-1] < _CLASS_NUMBERS:
        distinct = np.arange(distinct[-1] + 1)
    elif len(distinct) > min(_CLASS_CODES, max(2, is_known.sum() // 2)):
        return values.astype(np.float32), None
    return np.where(is_known, distinct.searchsorted(values), -1), distinct.astype(np.int64)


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
    known = labels >= 0 if labels.dtype.kind == "i" else labels == labels
    return known if known.ndim == 1 else np.asarray(known.any(axis=1))


def _part_of(text: str, form: str = "{}") -> str | None:
    key = headers.key(text)
    return next((p for p in _PARTS if re.fullmatch(form.format(f"({_PARTS[p]})"), key)), None)


def _marked_part(column: NodeColumn) -> str | None:
    """The part that a column such as `train_mask` or `is_test` marks."""
    return (
        _part_of(column.name, "(is|in){0}(set)?|{0}(mask|set)?") if column.names is None else None
    )


def _names_parts(column: NodeColumn) -> bool:
    is_short = column.kind == "text" and len(column.names) <= 8
    return is_short and "train" in map(_part_of, column.names.to_pylist())


def is_split(table: NodeColumns, column: NodeColumn) -> bool:
    is_named = _SPLIT_NAME.fullmatch(headers.key(column.name))
    return bool(is_named or _marked_part(column) or _names_parts(column))


def masks(table: NodeColumns, split: Any, labelled: Array | None) -> dict[str, Array]:
    """`train_mask` and its like. They hold only labelled nodes, so that no loss meets a -1."""
    among = np.ones(table.rows, bool) if labelled is None else labelled
    if isinstance(split, list | tuple):
        parts = _at_random(split, among)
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
    marks = {_marked_part(each): each for each in splits if each.kind == "number"}
    if marks.keys() - {None}:
        parts = {part: table.values(column) == 1 for part, column in marks.items() if part}
        return {"train": ~np.logical_or.reduce([*parts.values()])} | parts
    splits = [each for each in splits if _names_parts(each)] or splits * must
    if len(splits) > 1 and must:
        raise InputError(
            f"Both {quote(splits[0].name)} and {quote(splits[1].name)} may be the split. "
            "Name one with split=, or pass split=False."
        )
    return _of_column(table, splits[0]) if len(splits) == 1 else {}


def _of_column(table: NodeColumns, column: NodeColumn) -> dict[str, Array]:
    if not _names_parts(column):
        raise InputError(
            f"The column {quote(column.name)} does not say which nodes are for training. Write "
            "train, val and test there; or pass split=False, and make masks from "
            f"graph.nodes()[{quote(column.name)}]."
        )
    of_code = np.array([*map(_part_of, column.names.to_pylist()), None])
    return {part: (of_code == part)[table.values(column)] for part in _PARTS if part in of_code}


def _at_random(shares: Sequence[Any], among: Array) -> dict[str, Array]:
    are_numbers = all(isinstance(each, int | float) and each >= 0 for each in shares)
    if not (len(shares) in (2, 3) and are_numbers and abs(sum(shares) - 1) < 1e-6):
        raise InputError(
            f"split is {quote(shares)}, but must be a column's name, or shares that add up to 1: "
            "(train, val, test) or (train, test)."
        )
    nodes = np.flatnonzero(among)
    order = np.arange(len(nodes))
    cpu.random.fill_permutation(rng_key(0, "split"), order)
    cuts = np.rint(np.cumsum(shares[:-1]) * len(nodes)).astype(np.int64)
    names = list(_PARTS) if len(shares) == 3 else ["train", "test"]
    parts = {name: np.zeros(len(among), bool) for name in names}
    for mask, chosen in zip(parts.values(), np.split(nodes[order], cuts), strict=True):
        mask[chosen] = True
    return parts
