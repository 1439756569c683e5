"""Turns a node table's columns into a matrix of features, and chooses them where nobody has."""

import fnmatch
import itertools
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from graphmill.base import arrow
from graphmill.base.arrays import Array, as_indices, check_fits
from graphmill.base.errors import InputError, quote, require
from graphmill.base.messages import log, warn
from graphmill.base.threads import spans
from graphmill.graph import label_leaks, node_labels
from graphmill.graph.node_columns import NodeColumn, NodeColumns
from graphmill.io import cells, headers
from graphmill.io.parts import listed

# How many categories or tags a column may have: to be chosen by default, and at all.
_FEW_CATEGORIES, _MAX_CATEGORIES = 256, 10_000
_FEW_TAGS = 1000
_LABEL_WORD = re.compile(r"\b(labels?|targets?|class(es)?|ground ?truth|pred(icted|iction)?)\b|^y ")
_ID_WORD = re.compile(r"(^| )(id|idx|index)$")
_FEATURES_WORD = re.compile(r"^x$|feat|emb|vec")
_NANOSECONDS_A_YEAR = 365.25 * 86400e9
_CELLS_AT_ONCE = 1 << 22
_ROWS_TO_TELL = 256
_LARGE = 10_000
_LEAK = "gives the label away"


@dataclass(frozen=True, eq=False)
class _Numbers:
    """Adjacent columns of a block. `mean` fills gaps, and with `scale` standardises."""

    first: NodeColumn
    width: int
    unit: float
    mean: Array | None
    scale: Array | None

    def fill(self, table: NodeColumns, rows: Array, out: Array) -> None:
        values = table.side_by_side(self.first, self.width)[rows]
        if self.mean is not None:
            values = np.where(np.isnan(values), self.mean, values)
        if self.scale is not None:
            values = (values - self.mean) / self.scale
        out[:] = values if self.unit == 1 or self.scale is not None else values / self.unit


@dataclass(frozen=True, eq=False)
class _Indicators:
    """A 0 or 1 for each category or tag. `by_code` is sparse, with a row for each code."""

    column: NodeColumn
    by_code: Any

    @property
    def width(self) -> int:
        return self.by_code.shape[1]

    def fill(self, table: NodeColumns, rows: Array, out: Array) -> None:
        out[:] = self.by_code[table.values(self.column)[rows]].toarray()


class NodeFeatures:
    """Float32 rows that are made when they are asked for, so that a mapped table stays on disk.

    `columns` are of `like`, which gives the means, scales and categories, and may be `table`.
    """

    def __init__(
        self,
        table: NodeColumns,
        columns: Sequence[NodeColumn],
        standardize: bool,
        like: NodeColumns,
    ) -> None:
        self._table, self._parts = table, list[_Numbers | _Indicators]()
        own = [table.counterpart(each) for each in columns]

        def run_of(at: int) -> Any:
            places = [(each.block, each.start - at) for each in (own[at], columns[at])]
            return places if columns[at].kind == "number" else at

        for _, numbers in itertools.groupby(range(len(own)), run_of):
            first, *_ = run = list(numbers)
            if own[first].names is not None:
                self._parts.append(_indicators(own[first], columns[first]))
                continue
            values = like.side_by_side(columns[first], sum(own[at].width for at in run))
            has_gaps = any(own[at].has_gaps for at in run)
            self._parts.append(_numbers(own[first], values, has_gaps, standardize))
        self.shape = (table.rows, sum(part.width for part in self._parts))

    def __len__(self) -> int:
        return self.shape[0]

    def as_stored(self) -> Array | None:
        """The block that already is these features, if there is one."""
        if len(self._parts) != 1 or not isinstance(part := self._parts[0], _Numbers):
            return None
        block = self._table.block(part.first.block)
        is_same = part.mean is None and block.shape == self.shape and block.dtype == np.float32
        return block if is_same and part.unit == 1 and not block.flags.writeable else None

    def gather(self, indices: Any) -> Array:
        rows = as_indices(indices, len(self), "indices")
        check_fits(4 * len(rows) * self.shape[1], "These features", "Choose fewer, with x=.")
        out = np.empty((len(rows), self.shape[1]), np.float32)
        ends = np.cumsum([part.width for part in self._parts])
        for first, stop in spans(len(rows), 1 + _CELLS_AT_ONCE // max(1, self.shape[1])):
            for part, end in zip(self._parts, ends, strict=True):
                part.fill(self._table, rows[first:stop], out[first:stop, end - part.width : end])
        return out

    def whole(self) -> Array:
        return self.gather(np.arange(len(self)))

    def to(self, device: Any) -> Any:
        """All rows as a tensor, which is how PyG's models ask for them."""
        return require("torch", "torch").from_numpy(self.whole()).to(device)


def _numbers(first: NodeColumn, values: Array, has_gaps: bool, standardize: bool) -> _Numbers:
    """`values` give the means and the scales."""
    layout = (first, values.shape[1], _NANOSECONDS_A_YEAR if first.kind == "date" else 1)
    if not (standardize or has_gaps):
        return _Numbers(*layout, None, None)
    chunks = [values[a:b] for a, b in spans(len(values), 1 + _CELLS_AT_ONCE // (layout[1] + 1))]
    zeros = np.zeros(values.shape[1])
    counts = sum(((each == each).sum(axis=0) for each in chunks), zeros).clip(min=1)
    mean = sum((np.nansum(each, axis=0, dtype=np.float64) for each in chunks), zeros) / counts
    if not standardize:
        return _Numbers(*layout, mean, None)
    spread = np.sqrt(
        sum((np.nansum((each - mean) ** 2, axis=0) for each in chunks), zeros) / counts
    )
    return _Numbers(*layout, mean, np.where(spread > 0, spread, 1))


def feature_names(columns: Sequence[NodeColumn]) -> list[str]:
    names = []
    for column in columns:
        if column.names is not None:
            values = node_labels.indicators(column)[0].to_pylist()
            names += [f"{column.name}={each}" for each in values]
        elif column.kind == "vector":
            names += [f"{column.name}_{at}" for at in range(column.width)]
        else:
            names.append(column.name)
    return names


def warn_if_large(table: NodeColumns, columns: Sequence[NodeColumn]) -> None:
    """Of numbers that would swamp the other features, judged by rows from all over the table."""
    some = slice(None, None, 1 + table.rows // 4096)
    numbers = (each for each in columns if each.kind == "number")
    if large := [c.name for c in numbers if (np.abs(table.values(c)[some]) > _LARGE).any()]:
        warn(
            f"The values of {listed(large)} go beyond {_LARGE:,}, and a network learns little from "
            "features of that size. Pass standardize=True, or scale them in the table."
        )


def _indicators(own: NodeColumn, column: NodeColumn) -> _Indicators:
    """For the categories of `column`."""
    if (odd := _odd_among_numbers(column)) is not None:
        raise InputError(
            f"The column {quote(column.name)} holds numbers, but also {quote(odd)}. "
            "Mend or empty that cell, or leave the column out of x."
        )
    names, by_code = node_labels.indicators(own, column)
    if len(names) > _MAX_CATEGORIES:
        raise InputError(
            f"The column {quote(column.name)} has {len(names):,} different values, and each would "
            f"be a feature; the limit is {_MAX_CATEGORIES:,}. Leave it out of x, or embed it first."
        )
    return _Indicators(own, by_code)


def _odd_among_numbers(column: NodeColumn) -> str | None:
    """A value that has made text of a column of measurements."""
    import pyarrow.compute as pc

    if column.kind != "text":
        return None
    is_number, has_fraction = (
        arrow.to_numbers(pc.match_substring_regex(column.names, pattern))
        for pattern in (r"^[-+]?[.,]?[0-9][0-9.,eE+-]*$", r"^[-+]?[0-9]*[.,][0-9]+$")
    )
    if is_number.all():
        return None
    # A few whole numbers beside a word are grades or sizes.
    are_many = len(is_number) >= 20 and is_number.mean() >= 0.9
    are_fractions = has_fraction.any() and is_number.mean() > 0.6
    odd: str = column.names[int(is_number.argmin())].as_py()
    return odd if (are_many or are_fractions) and not cells.is_number(odd) else None


def named_features(
    table: NodeColumns, names: Sequence[Any], labels: Sequence[NodeColumn]
) -> list[NodeColumn]:
    """Those of the names that this table has. A pattern chooses as the default would."""
    chosen = []
    for name in names:
        if (column := table.find(name)) in labels:
            raise InputError(
                f"{quote(name)} is the label, so it cannot be a feature. Drop it from x."
            )
        if column is not None:
            chosen.append(column)
        elif fitting := [table.columns[each] for each in matches(name, table.columns)]:
            chosen += default_features(table, labels, fitting)
    return list(dict.fromkeys(chosen))


def matches(name: Any, names: Iterable[str]) -> list[str]:
    """The names that fit a pattern such as "word_*"."""
    return fnmatch.filter(names, name) if isinstance(name, str) and "*" in name else []


def default_features(
    table: NodeColumns, labels: Sequence[NodeColumn], among: Sequence[NodeColumn] | None = None
) -> list[NodeColumn]:
    """Every column that can be a feature and cannot give the label away. The note has the rest."""
    columns = [each for each in among or table.columns.values() if each not in labels]
    reasons = {each: _why_not(table, each, labels) for each in columns}
    leaks = label_leaks.leaking(table, labels, [each for each in columns if not reasons[each]])
    reasons |= dict.fromkeys(leaks, _LEAK)
    by_reason: dict[str, list[str]] = {}
    for column, reason in reasons.items():
        if reason:
            by_reason.setdefault(reason, []).append(column.name)
    chosen = [column for column in columns if not reasons[column]]
    if columns:
        left = "".join(f"; not {listed(names)} ({reason})" for reason, names in by_reason.items())
        note = f"Features: {listed([column.name for column in chosen]) or 'none'}{left}."
        if leaks or any(map(_odd_among_numbers, columns)):  # nobody expects these to be left out
            warn(f"{note} To choose them yourself, name them with x=.")
        else:
            log.info(note)
    return chosen


def sure_features(table: NodeColumns) -> list[NodeColumn]:
    """With no label named, any column might be it, but for a vector that is named as features."""
    columns = [each for each in table.columns.values() if not node_labels.is_split(table, each)]
    chosen = [
        each
        for each in columns
        if each.kind == "vector" and _FEATURES_WORD.search(headers.key(each.name))
    ]
    if columns and not chosen:
        warn(
            f"The nodes get no features, since {listed([each.name for each in columns])} may hold "
            'a label. Name the features with x=, where "*" takes all, or the label with y=.'
        )
    return chosen


def _why_not(table: NodeColumns, column: NodeColumn, labels: Sequence[NodeColumn]) -> str:
    words = " ".join(headers.words(column.name))
    is_y = words == "y" and not node_labels.has_coordinates(table)
    label_words = (" ".join(headers.words(each.name)) for each in labels)
    if node_labels.is_split(table, column):
        return "the split"
    if is_y or _LABEL_WORD.search(words):
        return "named like a label"
    if any(f" {each} " in f" {words} " for each in label_words if not each.isdigit()):
        return "named after the label"
    if _ID_WORD.search(words) or _numbers_the_rows(table, column):
        return "an id"
    if column.kind == "date":
        return "a date"
    if (odd := _odd_among_numbers(column)) is not None:
        return f"numbers, but for {quote(odd)}"
    if column.kind == "text" and len(column.names) > min(_FEW_CATEGORIES, max(2, table.rows // 2)):
        return "too many different values"
    if column.kind == "tags" and len(node_labels.indicators(column)[0]) > _FEW_TAGS:
        return "too many different values"
    return ""


def _numbers_the_rows(table: NodeColumns, column: NodeColumn) -> bool:
    """Whole numbers that never repeat, and either count the rows or are all of one great length."""
    if column.kind != "number" or column.has_gaps or table.rows < _ROWS_TO_TELL:
        return False
    for values in (table.values(column)[:_ROWS_TO_TELL], table.values(column)):
        if (values % 1).any() or len(np.unique(values)) < len(values):
            return False
    low, high = int(values.min()), int(values.max())
    return high - low < table.rows or len(str(low)) == len(str(high)) > 8
