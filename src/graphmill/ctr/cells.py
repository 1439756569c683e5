"""Codes a column of a click log, so that a value means the same as text and in a typed column.

A kernel reads plain numbers and words. Arrow reads the distinct cells that may be more: dates,
prices such as $1,299.00, and lists.
"""

import re
import string
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from graphmill.base import arrow
from graphmill.base.arrays import Array, read_only
from graphmill.base.arrow import BLANKS
from graphmill.io import dates
from graphmill.io.cells import CutColumn, as_arrow, as_trimmed_text, decimal_mark, is_number
from graphmill.kernels import cpu

_UNIT = r"(?:(?:[A-Z]{1,2})?\p{Sc}|USD|EUR|GBP|CHF|JPY|CNY|INR|CAD|AUD)"
_DIGITS = r"(?:(?:0|[1-9]\d*|[1-9]\d{0,2}(?:[GROUP '’]\d{2,3})*[GROUP '’]\d{3})(?:[MARK]\d+)?)"
_AMOUNT = rf"^[-+−(]?(?:{_UNIT} ?)?[-−(]?{_DIGITS}(?:[eE][-+]\d\d?)?(?: ?(?:{_UNIT}|%))?\)?$"
_AMOUNTS = {
    mark: _AMOUNT.replace("GROUP", group).replace("MARK", mark) for mark, group in (".,", ",.")
}
_ANY_NUMBER = r"^[-+]?\d+(?:\.\d*)?(?:[eE][-+]?\d\d?)?$"
_CLOCK = r"^(\d\d?:\d\d(?::[\d.]+)?(?: ?[aApP][mM])?)$"
_LIKE_DATE = r"^(?:\d{1,4}[-/. ]\w{1,9}\.?[-/. ]\d{1,4}(?:$|[ ,T])|[A-Za-z]{3,9}\.? \d\d?,? \d{4})"
_ISO_DATE = r"^\d{4}-\d\d-\d\d(?:$|[ T])"
_BETWEEN_TAGS = "\x1f"
_BRACKETED = rf"(?s)^\[.*\]$|{_BETWEEN_TAGS}"
_AROUND_WORDS = string.punctuation + "‘’“”„«»…–—¡¿"
# The first form that a cell has says what lies between its tags.
_LISTS = [
    (_BETWEEN_TAGS, _BETWEEN_TAGS),
    (r"^\[\s*['\"].*\]$", r"['\"]\s*,?\s+['\"]|['\"],['\"]"),
    (r"(?s)^\[[^,]*\]$", r"\s+"),
    (r"\|", r"\|"),
    (";", ";"),
    (",", ","),
]
_TILE_CELLS = 1280
_NO_ROWS = np.empty(0, np.int64)


@dataclass(frozen=True)
class Spelling:
    """How a column writes the values that could be read in two ways."""

    # Whether 1.001 is a thousand and one, and 1,001 is about one.
    decimal_comma: bool = False
    day_first: bool | None = None
    # Whether a cell stays text unless a typed column would print it so, as with 1.10, $5 and NA.
    verbatim: bool = False

    @property
    def numbers(self) -> int:
        if self.verbatim:
            return cpu.click_cells.VERBATIM
        return cpu.click_cells.WITHOUT_POINT if self.decimal_comma else cpu.click_cells.WITH_POINT


@dataclass
class CodedColumn:
    codes: Array
    # The marks of kernels/cpu/click_cells.py, of all cells together.
    marks: int = 0
    # Each tag's row and code.
    tag_rows: Array | None = None
    tags: Array | None = None
    # Whether some lists have brackets or bars, which ordinary text has not.
    has_plain_lists: bool = False
    # The rows whose date may start with the day or with the month.
    unclear_dates: Array | None = None
    # What these dates show, if the spelling leaves it open.
    day_first: bool | None = None


def shown_decimal_comma(cells: list[str], may_be_thousands: bool) -> bool | None:
    """Whether a column's first cells show a decimal comma; None if they show neither mark."""
    marked = [
        re.sub(r"^[^\w.,]+|[^\w.,]+$", "", cell) for cell in cells if "," in cell or "." in cell
    ]
    if not marked or not all(map(is_number, marked[:100])):
        return None
    if not all(re.fullmatch(r"[1-9]\d{0,2}[.,]\d{3}", cell) for cell in marked):
        return decimal_mark(marked) == "comma"
    # Beside 999, and with never fewer digits after it, the mark in 1.001 is for thousands.
    is_grouped = len({*marked}) >= 20 and any(
        re.fullmatch("[1-9][0-9]{0,2}", cell) for cell in cells
    )
    return "." in marked[0] if is_grouped and may_be_thousands else None


def may_be_prose(cells: list[str]) -> bool:
    """Whether a column's first cells leave it open that it is free text."""
    filled = [cell for cell in cells if cell]
    is_varied = len({*filled}) >= min(32, len(filled) / 4)
    return is_varied and 4 * sum(len(cell.split(maxsplit=1)) > 1 for cell in filled) >= len(filled)


def encode_in_place(columns: Sequence[Any], spellings: Sequence[Spelling], codes: Array) -> Array:
    """Codes at once those columns that are still in their block of text. Gives each column's marks;
    -1 if it is not done, as it is of another form or may hold more than plain numbers and words."""
    cut = {at: column for at, column in enumerate(columns) if isinstance(column, CutColumn)}
    marks = np.full(len(columns), -1)
    if cut:
        block, marks[list(cut)] = next(iter(cut.values())), 0
        places = np.array([(at, cut[at].position, spellings[at].numbers) for at in cut])
        tile = np.empty((2, max(_TILE_CELLS // block.width, 8) * block.width), np.uint64)
        cells = block.text, block.edges, block.width
        cpu.click_cells.encode_block(*cells, places, tile, codes, marks)
    return np.where(marks > cpu.click_cells.IS_TEXT, -1, marks)


def encode(
    column: Any, codes: Array, spelling: Spelling, is_amount: bool = False, guesses: bool = True
) -> CodedColumn:
    """Fills `codes`, and splits lists into tags. With `is_amount`, 007 is 7. With `guesses`, the
    dates here may settle what the spelling leaves open.

    A code must not depend on the column's kind, which is decided only after the log is coded.
    """
    import pyarrow as pa
    import pyarrow.compute as pc

    if _encode_typed(column := as_arrow(column), codes):
        return CodedColumn(codes)
    is_text = column.type == pa.large_string() and not column.null_count
    text = column if is_text else as_text(column, _BETWEEN_TAGS)
    kinds, marks = cpu.click_cells, np.empty(len(codes), np.uint8)
    found = _encode_text(text, spelling, codes, marks)
    if found & kinds.IS_WIDE:
        text = pc.replace_substring_regex(text, f"[{BLANKS[2:]}]", " ")
        found = _encode_text(text, spelling, codes, marks)
    coded = CodedColumn(codes, found)
    if found & (odd := kinds.IS_TEXT if is_amount else kinds.MAY_BE_VALUE):
        _read_values(text, np.flatnonzero(marks & odd), spelling, is_amount, guesses, coded)
    if found & kinds.MAY_BE_LIST:
        may_be_list = codes >= kinds.TEXT
        if spelling.verbatim:
            may_be_list &= _matches(pc.utf8_trim(text, BLANKS), _BRACKETED)
        elif not spelling.decimal_comma:  # 1,200 is a number, unless the column holds lists
            may_be_list |= _matches(text, r"^[\d, ]+$")
        if len(rows := np.flatnonzero((marks & kinds.MAY_BE_LIST > 0) & may_be_list)):
            _split_lists(text, rows, coded)
    return coded


def _encode_typed(column: Any, codes: Array) -> bool:
    """False if the column is not of numbers or times."""
    import pyarrow as pa

    kind, types, kinds = column.type, pa.types, cpu.click_cells
    if types.is_timestamp(kind) or types.is_date(kind):
        stamps = column if types.is_timestamp(kind) else column.cast(pa.timestamp("ms"))
        per_second = {"s": 1, "ms": 10**3, "us": 10**6, "ns": 10**9}[stamps.type.unit]
        codes[:] = _time_codes(arrow.to_numbers(stamps.cast(pa.int64())) // per_second)
    elif types.is_integer(kind) or types.is_boolean(kind) or types.is_duration(kind):
        signed = not types.is_uint64(kind)
        bits = arrow.to_numbers(column.cast(pa.int64()) if signed else column).view(np.uint64)
        kinds.encode_integers(bits, signed, codes)
    elif types.is_floating(kind):
        kinds.encode_floats(arrow.to_numbers(column).astype(np.float64), codes)
    else:
        return False
    if column.null_count:
        codes[arrow.to_numbers(column.is_null())] = kinds.MISSING
    return True


def _time_codes(seconds: Array) -> Array:
    return seconds.clip(-(2**40), 2**40).view(np.uint64) + cpu.click_cells.TIME


def as_text(column: Any, between: str) -> Any:
    """Lists become their tags, each after a `between`."""
    import pyarrow as pa
    import pyarrow.compute as pc

    if pa.types.is_nested(column.type):
        lists = column.cast(pa.large_list(column.type.value_type))
        tags = type(lists).from_arrays(lists.offsets, as_trimmed_text(lists.values))
        marked = arrow.joined(between, pc.binary_join(tags, arrow.from_strings([between])[0]))
        column = pc.if_else(lists.is_valid(), marked, pa.nulls(len(lists), marked.type))
    return as_trimmed_text(column)


def _encode_text(text: Any, spelling: Spelling, codes: Array, marks: Array) -> int:
    offsets, data = map(read_only, arrow.to_packed(text))
    return cpu.click_cells.encode_text(data, offsets, spelling.numbers, codes, marks)


def _matches(text: Any, pattern: str) -> Array:
    import pyarrow.compute as pc

    return arrow.to_numbers(pc.match_substring_regex(text, pattern))


def _distinct(text: Any, rows: Array) -> tuple[Any, Array]:
    """The distinct cells in those rows, trimmed, and which of them each row has."""
    import pyarrow.compute as pc

    encoded = arrow.take(text, rows).dictionary_encode()
    return pc.utf8_trim(encoded.dictionary, BLANKS), arrow.to_numbers(encoded.indices)


def _read_values(
    text: Any, rows: Array, spelling: Spelling, is_amount: bool, guesses: bool, coded: CodedColumn
) -> None:
    """Recodes those of the rows that hold a date, a time of day or a formatted number."""
    import pyarrow.compute as pc

    cells, places = _distinct(text, rows)
    found = np.full(len(cells), unread := cpu.click_cells.TEXT)
    cells = pc.replace_substring_regex(cells, _CLOCK, r"1970-01-01 \1")
    if len(
        dated := np.flatnonzero(_matches(cells, _ISO_DATE if spelling.verbatim else _LIKE_DATE))
    ):
        written = arrow.take(cells, dated)
        times = dates.nanoseconds(written, spelling.day_first)
        if guesses and (times == dates.EITHER_WAY).any():
            coded.day_first = dates.day_first(written.to_pylist())
            times = dates.nanoseconds(written, coded.day_first)
        found[dated] = np.where(times > dates.EITHER_WAY, _time_codes(times // 10**9), unread)
        coded.unclear_dates = rows[np.isin(places, dated[times == dates.EITHER_WAY])]
    forms = [(mark, _AMOUNTS[mark]) for mark in (",." if spelling.decimal_comma else ".,")]
    for mark, form in forms * (not spelling.verbatim) + [(".", _ANY_NUMBER)] * is_amount:
        if len(left := np.flatnonzero(found == unread)):
            amounts = left[_matches(arrow.take(cells, left), form)]
            found[amounts] = _amount_codes(arrow.take(cells, amounts), mark)
    coded.codes[rows] = np.where(found[places] == unread, coded.codes[rows], found[places])
    if not (coded.codes >= unread).any():
        coded.marks &= ~cpu.click_cells.IS_TEXT


def _amount_codes(cells: Any, mark: str) -> Array:
    import pyarrow as pa
    import pyarrow.compute as pc

    digits = pc.replace_substring_regex(cells, rf"^\D+|\D+$|[^-+\deE{mark}]", "")
    sizes = arrow.to_numbers(pc.replace_substring(digits, ",", ".").cast(pa.float64()))
    numbers = np.where(_matches(cells, r"^\D*[-−(]"), -sizes, sizes)
    numbers /= np.where(_matches(cells, "%"), 100, 1)
    cpu.click_cells.encode_floats(numbers, codes := np.empty(len(numbers), np.uint64))
    return codes


def _split_lists(text: Any, rows: Array, coded: CodedColumn) -> None:
    import pyarrow.compute as pc

    cells, places = _distinct(text, rows)
    is_bracketed = _matches(cells, _BRACKETED)
    coded.has_plain_lists = bool(is_bracketed.any() or _matches(cells, r"\S\|\S").any())
    joined = cells
    for form, between in reversed(_LISTS):
        if (has_form := _matches(cells, form)).any():
            split = pc.replace_substring_regex(cells, between, _BETWEEN_TAGS)
            joined = pc.if_else(arrow.from_numbers(has_form), split, joined)
    lists = arrow.take(pc.split_pattern(joined, _BETWEEN_TAGS), places)
    tags = pc.utf8_trim(lists.flatten(), BLANKS + "[]{}'\"\n")
    codes, marks = np.empty(len(tags), np.uint64), np.empty(len(tags), np.uint8)
    _encode_text(tags, Spelling(), codes, marks)
    owners = rows[arrow.to_numbers(pc.list_parent_indices(lists))] if len(tags) else _NO_ROWS
    is_tag = codes != cpu.click_cells.MISSING
    coded.tag_rows, coded.tags = owners[is_tag], codes[is_tag]
    # A list has one code, whether it is typed or printed.
    sums, bracketed = np.zeros(len(coded.codes), np.uint64), rows[is_bracketed[places]]
    np.add.at(sums, coded.tag_rows, coded.tags ^ coded.tags >> np.uint64(32))
    coded.codes[bracketed] = sums[bracketed] | cpu.click_cells.TEXT
    coded.codes[np.setdiff1d(rows, coded.tag_rows)] = cpu.click_cells.MISSING


def words_in(column: Any, codes: Array) -> tuple[Array, Array]:
    """The row and the code of each lower-cased word, in the cells that are text but no list."""
    import pyarrow.compute as pc

    if not len(rows := np.flatnonzero(codes >= cpu.click_cells.TEXT)):
        return _NO_ROWS, codes[:0]
    cells = as_text(arrow.take(column, rows), _BETWEEN_TAGS)
    lists = pc.utf8_split_whitespace(pc.utf8_lower(cells))
    words = pc.utf8_trim(lists.flatten(), _AROUND_WORDS)
    found, marks = np.empty(len(words), np.uint64), np.empty(len(words), np.uint8)
    _encode_text(words, Spelling(verbatim=True), found, marks)
    owners = arrow.to_numbers(pc.list_parent_indices(lists))
    is_word = (found != cpu.click_cells.MISSING) & ~_matches(cells, _BRACKETED)[owners]
    return rows[owners[is_word]], found[is_word]
