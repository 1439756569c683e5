"""Decides what a column of a node table holds, from all of its values.

| A column whose values are                        | Is     |
| numbers, in one unit too; or true and false      | number |
| dates                                            | date   |
| lists of numbers, all of one length              | vector |
| other lists, or words between bars or semicolons | tags   |
| anything else, and numbers with leading zeros    | text   |
"""

import re
import unicodedata
from typing import Any

import numpy as np

from graphmill.base import arrow
from graphmill.base.arrays import Array
from graphmill.base.errors import InputError, option, quote
from graphmill.graph.node_columns import TAG_MARK, LooseColumn, is_binary
from graphmill.io import cells, dates, headers, reader
from graphmill.io.options import Field, ReadOptions

_LEADING_ZERO = re.compile(r"-?0[0-9]")
# "none" is as likely to be a category as a gap.
_GAPS = cells.MISSING - {"none"}
_GAPS_IN_NUMBERS = r"(?i)^(none|unknown|missing|n\.a\.|[-–—.]+|[-+]?inf(inity)?|#[a-z/0]+[!?])$"
# Negative amounts as accounts write them. In brackets, only a point tells one from a list.
_OWED = r"^(?:\(([0-9]{1,3}(?:,?[0-9]{3})*\.[0-9]+)\)|([0-9][0-9.,]*)-)$"
_UNITS = "$€£¥₹%"
_FLOAT32_INTEGERS = 2**24


def field_of(table: reader.Source, at: int) -> Field:
    """Numbers, for as long as its values are. Any other column is judged once it is whole."""
    values = {row[at] for row in table.sample}
    present = [text for text in values if text.lower() not in cells.MISSING]
    if not present and not table.facts.is_text:
        return Field(at, "any", missing=True)
    are_numbers = all(
        (headers.is_integer(text) or cells.is_number(text)) and not _LEADING_ZERO.match(text)
        for text in present
    )
    return Field(at, "float64" if present and are_numbers else "text", missing=True, or_text=True)


def narrowed(values: Array) -> Array:
    """float32, unless that would round whole numbers."""
    is_large = (np.abs(values) > _FLOAT32_INTEGERS).any()
    return values.astype(np.float64 if is_large else np.float32, copy=False)


def column_of(
    table: reader.Source, at: int, name: str, chunks: list[Any], reading: ReadOptions
) -> LooseColumn:
    import pyarrow as pa

    are_numbers = [isinstance(each, np.ndarray) for each in chunks]
    if all(are_numbers):
        written = {row[at].lower() for row in table.sample} - cells.MISSING
        return _of_numbers(name, np.concatenate(chunks), written)
    if any(are_numbers):
        mark = reading.decimal or cells.decimal_mark([row[at] for row in table.sample])
        chunks = [_written_alike(each, mark) for each in chunks]
    if not (kinds := [each.type for each in chunks if pa.types.is_nested(each.type)]):
        text = pa.chunked_array(map(cells.as_trimmed_text, chunks), pa.large_string())
        return _of_text(name, arrow.whole(text), table.name, reading)
    try:
        kind = pa.large_list(kinds[0].value_type)
        lists = pa.concat_arrays([each.cast(kind) for each in chunks])
        return _of_lists(name, lists)
    except (AttributeError, pa.ArrowException):
        raise InputError(
            f"{table.name}: the column {quote(name)} holds {kinds[0]}, but a value must be single "
            f"or a flat list. Flatten it, or list the others in {option('node_columns')}."
        ) from None


def _of_numbers(name: str, values: Array, written: set[str]) -> LooseColumn:
    is_boolean = bool(written) and written <= {"true", "false"} and is_binary(values)
    return LooseColumn(name, "number", values, is_boolean=is_boolean)


def categories_of(name: str, chunks: list[Any]) -> LooseColumn:
    import pyarrow as pa

    names, codes = _coded(pa.concat_arrays([_written_alike(each, None) for each in chunks]))
    return LooseColumn(name, "text", codes, names)


def _written_alike(chunk: Any, decimal: str | None) -> Any:
    """As text, in which 7 is written one way, whether the chunk was read as numbers or not."""
    import pyarrow.compute as pc

    if not isinstance(chunk, np.ndarray):
        return pc.replace_substring_regex(chunk, cells.WHOLE_FLOAT, r"\1")
    text = arrow.as_text(arrow.from_numbers(chunk))
    return pc.replace_substring(text, ".", ",") if decimal == "comma" else text


def _coded(text: Any) -> tuple[Any, Array]:
    """The distinct values in order, and each row's place among them; -1 for a gap."""
    import pyarrow.compute as pc

    distinct = text.unique()
    if pc.any(pc.match_substring_regex(distinct, r"\p{Mn}")).as_py():  # é may be one sign or two
        composed = [unicodedata.normalize("NFC", each) for each in distinct.to_pylist()]
        text = arrow.from_strings(composed).take(pc.index_in(text, distinct))
        distinct = text.unique()
    is_gap = pc.is_in(pc.utf8_lower(distinct), arrow.from_strings(sorted(_GAPS)))
    is_code = pc.match_substring_regex(distinct, "^[A-Z]{2}$")
    if pc.all(pc.or_(is_gap, is_code)).as_py() and pc.any(pc.and_not(is_code, is_gap)).as_py():
        is_gap = pc.and_not(is_gap, is_code)  # beside EU and US, NA is a place
    names = distinct.filter(pc.invert(is_gap)).sort()
    return names, arrow.to_numbers(pc.index_in(text, names).fill_null(-1))


def _spread(values: Array, codes: Array) -> Array:
    """Each row's value, from those of the distinct texts."""
    return np.concatenate([values, np.full((1, *values.shape[1:]), np.nan, values.dtype)])[codes]


def _of_text(name: str, text: Any, where: str, reading: ReadOptions) -> LooseColumn:
    import pyarrow.compute as pc

    names, codes = _coded(text)
    if not (some := _some_of(names)):
        return LooseColumn(name, "number", np.full(len(codes), np.nan, np.float32))

    def match(pattern: str) -> Array:
        return arrow.to_numbers(pc.match_substring_regex(names, pattern))

    if (numbers := _as_numbers(names, name, where, reading.decimal)) is not None:
        return _of_numbers(name, _spread(numbers, codes), {each.lower() for each in some})
    if all(map(cells.is_number, some)):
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
    if match(r"\S; ?\S").mean() >= 0.3 and not match(r"\|").any():
        return LooseColumn(name, "tags", codes, pc.replace_substring(names, ";", TAG_MARK))
    has_bars = match(r"\S\|\S").mean() >= 0.1
    return LooseColumn(name, "tags" if has_bars else "text", codes, names)


def _as_numbers(names: Any, name: str, where: str, decimal: str | None) -> Array | None:
    """The number that each text stands for, or NaN for a word such as "unknown"."""
    import pyarrow.compute as pc

    if not pc.any(pc.match_substring_regex(names, "(?i)[0-9]|^(true|false)$")).as_py():
        return None
    text = pc.replace_substring_regex(names, _GAPS_IN_NUMBERS, "")
    if len(units := {*_UNITS} & {*"".join(_some_of(text))}) == 1:
        text = cells.as_trimmed_text(pc.replace_substring(text, *units, "", max_replacements=1))
    text = pc.replace_substring_regex(text, _OWED, r"-\1\2")
    some = list(filter(None, _some_of(text)))
    if not all(cells.is_number(each) or each.lower() in ("true", "false") for each in some):
        return None
    if pc.any(pc.match_substring_regex(text, f"^{_LEADING_ZERO.pattern}")).as_py():
        return None
    mark = decimal or cells.decimal_mark(some)
    numbers, faults = cells.convert(text, cells.Wanted(Field(0, "float64", True), name, mark))
    if faults and faults[0].remedy:
        value = quote(names[int(faults[0].rows.argmax())].as_py())
        raise InputError(
            f"{where}, column {quote(name)}: {value} may have a decimal comma or a thousands "
            f"comma. {faults[0].remedy}."
        )
    return None if faults else narrowed(numbers)


def _some_of(names: Any) -> list[str]:
    return list(names[:: len(names) // 200 + 1].to_pylist())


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
