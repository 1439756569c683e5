"""Reads a chunk's coded labels as clicks and misses, and finds the rows that are neither."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from graphmill.base import arrow
from graphmill.base.arrays import Array
from graphmill.base.errors import InputError, option, printable, quote
from graphmill.ctr import cells
from graphmill.ctr.columns import LABEL_WORDS, LogColumns
from graphmill.ctr.encoder import ParsedChunk, code_of
from graphmill.io.cells import Fault
from graphmill.kernels import cpu

MOST_NAMED = 4


def with_negative(columns: LogColumns, parsed: ParsedChunk) -> LogColumns:
    """Where the click's value is named, the first other one in the log stands for a miss."""
    if columns.positive is None or columns.negative is not None:
        return columns
    codes = parsed.chunk.labels
    others = (codes != code_of(columns.positive)) & (codes != cpu.click_cells.MISSING)
    if not others.any():
        return columns
    return replace(columns, negative=parsed.label_at(int(others.argmax())))


def allowed_labels(columns: LogColumns) -> str:
    if columns.positive is None:
        return "1, 0 or -1"
    return f"{quote(columns.positive)} or {quote(columns.negative)}"


def _as_clicks(codes: Array, label_at: Callable[[int], str], columns: LogColumns) -> Array:
    labels = np.full(len(codes), np.nan, np.float32)
    if columns.positive is not None:
        labels[codes == code_of(columns.positive)] = 1
        if columns.negative is not None:
            labels[codes == code_of(columns.negative)] = 0
    else:
        numbers = codes.view(np.float64)
        labels[numbers == 1], labels[(numbers == 0) | (numbers == -1)] = 1, 0
        worded = np.flatnonzero(codes >= cpu.click_cells.TEXT)
        for first in worded[np.unique(codes[worded], return_index=True)[1][:64]]:
            labels[codes == codes[first]] = LABEL_WORDS.get(label_at(int(first)).lower(), np.nan)
    return labels


def unknown_labels(codes: Array, labels: Array, label_at: Callable[[int], str]) -> list[str]:
    """A few of the values that were read as neither a click nor a miss."""
    rows = np.flatnonzero(np.isnan(labels) & (codes != cpu.click_cells.MISSING))
    firsts = np.sort(rows[np.unique(codes[rows], return_index=True)[1]])
    return [label_at(int(row)).strip() for row in firsts[:MOST_NAMED]]


def all_unknown(texts: list[str], columns: LogColumns) -> list[str]:
    """A few of these labels, unless any of them is a click or a miss."""
    texts, codes = [text.strip() for text in texts], np.empty(len(texts), np.uint64)
    cells.encode(arrow.from_strings(texts), codes, cells.Spelling())
    labels = _as_clicks(codes, texts.__getitem__, columns)
    return unknown_labels(codes, labels, texts.__getitem__) if np.isnan(labels).all() else []


def checked_labels(
    parsed: ParsedChunk, columns: LogColumns, needs_labels: bool, skips: bool, rows_before: int
) -> tuple[Array, list[Fault]]:
    """1, 0 or NaN for each row. `rows_before` is how many rows of the log were kept so far.

    Without `needs_labels`, an unknown label is a fault only if the reader `skips` bad rows.
    """
    codes = parsed.chunk.labels
    labels = _as_clicks(codes, parsed.label_at, columns)
    is_absent, allowed = codes == cpu.click_cells.MISSING, allowed_labels(columns)
    is_bad = np.zeros(len(codes), bool)
    is_bad[parsed.chunk.kept] = needs_labels or skips
    is_bad &= np.isnan(labels) & (~is_absent | needs_labels)
    if not is_bad.any():
        return labels, []
    row = int(is_bad.argmax())
    fault = "is missing" if is_absent[row] else f"{quote(parsed.label_at(row))} is not {allowed}"
    is_learning = any(rule.kind == "open" for rule in columns.rules) or not columns.names
    if is_learning and needs_labels and columns.positive is None and not is_absent[row]:
        _ask_for_positive(parsed, labels, row, rows_before)
    is_guess = columns.names and not (rows_before or columns.named)
    remedy = f"Fix that row, give {option('label')} or {option('header', True)}"
    return labels, [Fault(is_bad, f"the label {fault}", remedy if is_guess else "")]


def _ask_for_positive(parsed: ParsedChunk, labels: Array, row: int, rows_before: int) -> None:
    """If the label has two values, skipping the rows of one is no remedy."""
    codes = parsed.chunk.labels
    values, firsts = np.unique(codes, return_index=True)
    firsts = firsts[values != cpu.click_cells.MISSING]
    if len(firsts) > 2 or (rows_before and not np.isnan(labels).all()):
        return
    choices = (option("positive", parsed.label_at(int(first))) for first in sorted(firsts))
    raise InputError(
        f"{parsed.where(row)}: the label {quote(parsed.label_at(row))} is not 1, 0 or -1. "
        f"Name the value that counts as a click, as in {printable(' or '.join(choices))}."
    )
