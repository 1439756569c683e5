"""Finds the columns of a node table that give its label away, from their values alone.

| A column gives it away if                        | As with                              |
| its value tells the label                        | a code or a subtopic for `topic`     |
| the label tells its value, or one of its tags    | `is_art`, a faculty, a one-hot row   |
| the same holds for its gaps                      | `refund`, filled only after a return |
| each class has a range of it to itself           | the score that a threshold cut       |
| it ranks the nodes as an amount does             | `cents` beside `price`               |

A feature that is merely good stays: each rule asks for a match that is all but perfect.
"""

from collections.abc import Iterator, Sequence

import numpy as np

from graphmill.base.arrays import Array
from graphmill.graph import node_labels
from graphmill.graph.node_columns import NodeColumn, NodeColumns

_ROWS_COMPARED, _FEW_CLASSES = 4096, 256
# Chance alone must lead to so many wrong guesses, and the column may leave this share of them.
_ERRORS_BY_CHANCE, _ERRORS_LEFT = 8, 0.02
_ROWS_TO_ORDER, _RANK_CORRELATION = 100, 0.999


def leaking(
    table: NodeColumns, labels: Sequence[NodeColumn], columns: Sequence[NodeColumn]
) -> set[NodeColumn]:
    found = set()
    for label in labels:
        values = _one_number_each(table, label, slice(None))
        rows = _compared_rows(values)
        classes = _numbered(values[rows])
        if classes.max(initial=0) == 0:
            continue
        for column in columns:
            if column not in found and _leaks(table, column, rows, label, classes):
                found.add(column)
    return found


def _one_number_each(table: NodeColumns, column: NodeColumn, rows: Array | slice) -> Array:
    """Equal where the values are, and NaN for a gap."""
    values = table.values(column)[rows]
    if column.kind == "vector":
        weights = np.random.default_rng(0).random(column.width, np.float32)
        return np.einsum("ij,j->i", values, weights)
    return values if column.names is None else np.where(values < 0, np.nan, values)


def _compared_rows(labels: Array) -> Array:
    """Labelled rows from all over the table. Each class gets a share, so that rare ones count."""
    rows = np.flatnonzero(labels == labels)
    classes = np.unique(labels[rows])
    if not 0 < len(classes) <= _FEW_CLASSES:
        return _some_of(rows, _ROWS_COMPARED)
    share = _ROWS_COMPARED // len(classes)
    return np.concatenate([_some_of(np.flatnonzero(labels == each), share) for each in classes])


def _some_of(rows: Array, most: int) -> Array:
    return np.random.default_rng(0).choice(rows, most, replace=False) if len(rows) > most else rows


def _numbered(values: Array) -> Array:
    return np.unique(values, return_inverse=True)[1]


def _leaks(
    table: NodeColumns, column: NodeColumn, rows: Array, label: NodeColumn, classes: Array
) -> bool:
    values = _one_number_each(table, column, rows)
    is_known = values == values
    codes, known = _numbered(values[is_known]), classes[is_known]
    if _tells(codes, known) or _tells(known, codes):
        return True
    if any(_tells(classes, mark.astype(int)) for mark in _marks(table, column, rows, is_known)):
        return True
    if column.kind not in ("number", "date") or len(codes) < _ROWS_TO_ORDER:
        return False
    return _keeps_classes_apart(codes, known) or (
        label.kind in ("number", "date") and _ranks_alike(codes, known)
    )


def _marks(table: NodeColumns, column: NodeColumn, rows: Array, is_known: Array) -> Iterator[Array]:
    """Which rows have a value, and which have each of the tags that are common enough to tell."""
    if not is_known.all():
        yield is_known
    if column.kind == "tags":
        tags = node_labels.indicators(column)[1][table.values(column)[rows]].tocsc()
        for at in np.flatnonzero(np.diff(tags.indptr) >= _ERRORS_BY_CHANCE):
            yield np.isin(np.arange(len(rows)), tags.indices[tags.indptr[at] : tags.indptr[at + 1]])


def _tells(given: Array, wanted: Array) -> bool:
    """Whether the commonest `wanted` for each value of `given` is all but always right."""
    rows, groups = len(given), np.count_nonzero(np.bincount(given))
    if not 0 < 3 * groups <= rows:  # a value that seldom repeats tells anything
        return False
    sizes = np.bincount(wanted)
    by_chance = (rows - groups) * (1 - sizes.max() / rows)
    if by_chance < _ERRORS_BY_CHANCE:
        return False
    pairs, counts = np.unique(given * len(sizes) + wanted, return_counts=True)
    starts = np.flatnonzero(np.diff(pairs // len(sizes), prepend=-1))
    return bool(rows - np.maximum.reduceat(counts, starts).sum() <= _ERRORS_LEFT * by_chance)


def _keeps_classes_apart(codes: Array, classes: Array) -> bool:
    sizes = np.bincount(classes)
    if (sizes >= _ERRORS_BY_CHANCE).sum() < 2 or 3 * np.count_nonzero(sizes) > len(classes):
        return False
    lowest, highest = np.full(len(sizes), len(codes)), np.full(len(sizes), -1)
    np.minimum.at(lowest, classes, codes)
    np.maximum.at(highest, classes, codes)
    return bool((np.sort(highest[sizes > 0])[:-1] < np.sort(lowest[sizes > 0])[1:]).all())


def _ranks_alike(left: Array, right: Array) -> bool:
    """By Spearman's correlation."""
    ranks = []
    for codes in (left, right):
        sizes = np.bincount(codes)
        if np.count_nonzero(sizes) < _ERRORS_BY_CHANCE:
            return False
        ranks.append((np.cumsum(sizes) - sizes / 2)[codes])
    return bool(abs(np.asarray(np.corrcoef(ranks))[0, 1]) >= _RANK_CORRELATION)
