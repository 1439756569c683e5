"""Arrow arrays to ids, numbers and times, so a value has one meaning whatever its source.

Arrow converts what is plain. Each distinct odd number then goes through `number`.
"""

import contextlib
import math
import re
import unicodedata
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from graphmill.base import arrow
from graphmill.base.arrays import Array
from graphmill.base.arrow import BLANKS
from graphmill.base.errors import InputError, option, quote
from graphmill.io import dates
from graphmill.io.options import MAX_ID_BYTES, Field
from graphmill.kernels import cpu

MISSING = {"", "na", "n/a", "#n/a", "nan", "null", "none", "\\n", "?", "<na>", "nat"}
# How pandas writes the integers of a column that has gaps.
WHOLE_FLOAT = r"^(0|-?[1-9][0-9]{0,14})\.0$"

_PLAIN = r"[+-]?([0-9]+(\.[0-9]*)?|\.[0-9]+)([eE][+-]?[0-9]+)?"
_GROUPED = r"[+-]?[1-9][0-9]{0,2}(%s[0-9]{3})+"
_NO_NUMBER = re.compile("[a-df-zA-DF-Z]")
_EITHER = re.compile(r"[+-]?[1-9][0-9]{0,2}[.,][0-9]{3}")


@dataclass(frozen=True)
class Wanted:
    """A field, what messages call it, and how its column writes values, where that is known."""

    field: Field
    label: str
    decimal: str | None = None
    dated: bool = False
    day_first: bool | None = None


@dataclass(frozen=True)
class Fault:
    """The rows of a batch that cannot be read, and what is wrong with the first."""

    rows: Array
    text: str
    remedy: str = ""


@dataclass(frozen=True)
class CutColumn:
    """A column that is still in its block of text, as `plain_cells` in kernels/cpu/text.py cut it.

    A field of the kind "any" may come so, which spares a copy of its cells.
    """

    text: Array
    edges: Array
    width: int
    position: int
    rows: int

    def to_arrow(self) -> Any:
        offsets, packed = np.empty(self.rows + 1, np.int64), np.empty(len(self.text), np.uint8)
        cpu.text.column_text(self.text, self.edges[self.position :], self.width, offsets, packed)
        return arrow.from_packed(offsets, packed[: offsets[-1]].copy())

    def filter(self, mask: Any) -> Any:
        return self.to_arrow().filter(mask)


def as_arrow(column: Any) -> Any:
    return column.to_arrow() if isinstance(column, CutColumn) else column


def faults_where(bad: Array, describe: Callable[[int], str], remedy: str = "") -> list[Fault]:
    return [Fault(bad, describe(int(bad.argmax())), remedy)] if bad.any() else []


def convert(column: Any, wanted: Wanted) -> tuple[Any, list[Fault]]:
    """The values of an Arrow array or of NumPy's numbers. Those of faulty rows mean nothing."""
    if isinstance(column, CutColumn):
        return column, []
    values, faults = _converted(column, wanted)
    if faults and wanted.field.or_text:
        column = arrow.from_numbers(column) if isinstance(column, np.ndarray) else plain(column)
        return as_trimmed_text(column), []
    return values, faults


def _converted(column: Any, wanted: Wanted) -> tuple[Any, list[Fault]]:
    if isinstance(column, np.ndarray):
        return _from_numbers(column, np.zeros(len(column), bool), wanted)
    import pyarrow as pa

    column, field = plain(column), wanted.field
    if field.kind == "any":
        return column, []
    kind = column.type
    if pa.types.is_nested(kind):
        raise InputError(f"The {wanted.label} holds {kind}, not single values. Explode it first.")
    numeric = pa.types.is_integer(kind) or pa.types.is_floating(kind)
    if field.kind == "time" and (pa.types.is_timestamp(kind) or pa.types.is_date(kind)):
        column = column.cast(pa.timestamp("ns", getattr(kind, "tz", None))).cast(pa.int64())
    elif field.kind in ("id", "text"):
        if not numeric or field.missing or field.kind == "text":
            return _labels(as_trimmed_text(column), wanted)
    elif not (numeric or pa.types.is_boolean(kind)):
        return (_dates if wanted.dated else _numbers)(as_trimmed_text(column), wanted)
    nulls = arrow.to_numbers(column.is_null()) if column.null_count else np.zeros(len(column), bool)
    return _from_numbers(arrow.to_numbers(column), nulls, wanted)


def plain(column: Any) -> Any:
    """One array, without a dictionary or an extension type."""
    import pyarrow as pa

    column = arrow.whole(column)
    column = column.storage if isinstance(column, pa.ExtensionArray) else column
    if not pa.types.is_dictionary(column.type):
        return column
    values = column.dictionary  # Arrow cannot take from string views, which Polars uses
    values = arrow.as_text(values) if pa.types.is_string_view(values.type) else values
    return values.take(column.indices)


def written(value: Any) -> str:
    """A Python value as a text file would hold it."""
    if isinstance(value, float | np.floating):
        return "" if math.isnan(value) else str(int(value)) if value.is_integer() else str(value)
    if isinstance(value, bytes):
        return value.decode(errors="backslashreplace")
    return "" if value is None else str(value)


def as_untrimmed_text(column: Any) -> Any:
    import pyarrow as pa
    import pyarrow.compute as pc

    if pa.types.is_fixed_size_binary(column.type):
        column = arrow.from_strings([value.hex() if value else "" for value in column.to_pylist()])
    elif pa.types.is_timestamp(column.type):  # as a CSV file has it: without a fraction of zeros
        column = pc.replace_substring_regex(arrow.as_text(column), r"\.0+$", "")
    elif pa.types.is_floating(column.type):
        column = arrow.from_strings([written(value) for value in column.to_pylist()])
    text = arrow.as_text(column)
    return pc.coalesce(text, arrow.from_strings([""])[0]) if text.null_count else text


def as_trimmed_text(column: Any) -> Any:
    import pyarrow.compute as pc

    text = as_untrimmed_text(column)
    # As a signed byte, anything beyond ASCII is below a space too.
    has_blanks = _bytes_of(text).view(np.int8).min(initial=127) <= ord(" ")
    return pc.utf8_trim(text, BLANKS) if has_blanks else text


def _bytes_of(text: Any) -> Array:
    offsets, data = arrow.to_packed(text)
    return data[offsets[0] : offsets[-1]]


def lengths_of(text: Any) -> Array:
    return np.diff(arrow.to_packed(text)[0])


def _from_numbers(values: Array, nulls: Array, wanted: Wanted) -> tuple[Any, list[Fault]]:
    kind, label, faults, absent = wanted.field.kind, wanted.label, [], nulls
    if values.dtype.kind == "f":
        absent = nulls | np.isnan(values)
        odd, cause, remedy = np.isinf(values), "is not finite", ""
        if kind == "id":  # pandas makes floats of a column with a gap
            exact = 2.0 ** (np.finfo(values.dtype).nmant + 1)
            odd = (values != np.rint(values)) | (np.abs(values) >= exact)
            cause, remedy = "is a float that may have been rounded", "Keep ids as integers or text"
        odd &= ~absent
        faults += faults_where(odd, lambda row: f"the {label} {quote(values[row])} {cause}", remedy)
        values = np.where(odd | absent, 0, values) if kind == "id" else values
    if not wanted.field.missing:
        faults += faults_where(absent, lambda row: f"the {label} is missing")
    is_gapped = wanted.field.missing and nulls.any()
    if kind == "id" or (kind == "time" and values.dtype.kind != "f" and not is_gapped):
        low, high = int(values.min(initial=0)), int(values.max(initial=0))
        if high >= 2**63:
            return arrow.as_text(values) if kind == "id" else values.astype(np.float64), faults
        narrow = kind == "id" and max(-low, high) < 2**31
        return values.astype(np.int32 if narrow else np.int64), faults
    with np.errstate(over="ignore"):
        numbers = values.astype(np.float32 if kind == "float32" else np.float64)
    numbers[nulls] = np.nan
    return numbers, faults + faults_where(
        np.isinf(numbers),
        lambda row: f"the {label} {quote(values[row])} is too large for a 32-bit float",
    )


def _integers(text: Any) -> Array | None:
    """The values, if each is an integer that reads back as written."""
    import pyarrow as pa

    (offsets, data), used = arrow.to_packed(text), _bytes_of(text)
    if used.max(initial=0) > ord("9") or used.min(initial=99) < ord("-"):
        return None
    if not (lengths := lengths_of(text)).all():
        return None
    try:
        values = arrow.to_numbers(text.cast(pa.int64()))
    except pa.ArrowInvalid:
        return None
    lead = data[offsets[:-1] + (values < 0)]
    return None if ((lead <= ord("0")) & (lengths > 1)).any() else values


def _has_point_zero(text: Any) -> bool:
    """Spares addresses and the like the search for 7.0."""
    points = (data := _bytes_of(text))[:-1] == ord(".")
    return bool(points.any() and (points & (data[1:] == ord("0"))).any())


def _labels(text: Any, wanted: Wanted) -> tuple[Any, list[Fault]]:
    import pyarrow.compute as pc

    label, faults = wanted.label, []
    if wanted.field.kind == "id":
        if _has_point_zero(text):
            text = pc.replace_substring_regex(text, WHOLE_FLOAT, r"\1")
        if (whole := _integers(text)) is not None:
            return convert(whole, wanted)
        faults += faults_where(
            (sizes := lengths_of(text)) > MAX_ID_BYTES,
            lambda row: (
                f"the {label} {quote(text[row].as_py())} has {sizes[row]:,} bytes, and the limit "
                f"is {MAX_ID_BYTES:,}"
            ),
        )
        if not wanted.field.missing and (sizes == 2).any():  # a database's dump writes NULL so
            is_null = arrow.to_numbers(pc.equal(text, arrow.from_strings([r"\N"])[0]))
            faults += faults_where(is_null, lambda row: rf"the {label} is missing (\N)")
    if not wanted.field.missing:
        faults += faults_where(lengths_of(text) == 0, lambda row: f"the {label} is empty")
    return text, faults


def number(text: str, decimal: str | None = None) -> float:
    """A number as people write it: 1.5, 1,5, 1 234,5, −3. Raises ValueError with the fault."""
    text = unicodedata.normalize("NFKC", text).strip().replace("−", "-")
    if text.lower() in MISSING:
        return math.nan
    if text.lower() in ("true", "false"):
        return float(text.lower() == "true")
    if re.fullmatch(_GROUPED % "[ '’]" + "([.,][0-9]*)?", text):
        text = re.sub("[ '’]", "", text)
    if decimal is None and "," in text:
        if _EITHER.fullmatch(text):
            raise ValueError("may have a decimal comma or a thousands comma")
        decimal = "comma" if re.search(r"^[^,]*,[^,.]*$", text) else "point"
    if decimal == "comma":
        text = text.translate(str.maketrans(",.", ".,"))
    if re.fullmatch(_GROUPED % "," + r"(\.[0-9]*)?", text):
        text = text.replace(",", "")
    if re.fullmatch(_PLAIN, text):
        return float(text)
    if re.fullmatch(_PLAIN, text.replace(",", ".")):
        raise ValueError(f"does not have the decimal {decimal} that its column has")
    raise ValueError("is not finite" if re.fullmatch("(?i)[+-]?inf.*", text) else "is not a number")


def is_number(text: str) -> bool:
    if not text or _NO_NUMBER.search(text):  # spares most words and codes the slow reading below
        return False
    for decimal in ("point", "comma"):
        try:
            return not math.isnan(number(text, decimal))
        except ValueError:
            continue
    return False


def decimal_mark(values: list[str]) -> str | None:
    """The mark that these values show. 1.234 counts for a point only if no comma says otherwise."""
    marked = [text for text in values if "," in text or "." in text]
    clear = [text for text in marked if not _EITHER.fullmatch(text)]
    for text in clear:
        if is_number(text):
            last = max(",.", key=text.rfind)
            return "comma" if (last == ",") == (text.count(last) == 1) else "point"
    return "point" if marked and not any("," in text for text in marked) else None


def is_value(text: str) -> bool:
    return text.isdecimal() or is_number(text) or dates.is_date(text)


def _cast(text: Any, rows: Array) -> Array:
    """Those rows as doubles, and NaN for the others."""
    import pyarrow as pa

    buffers = [arrow.from_numbers(rows).buffers()[1], *map(pa.py_buffer, arrow.to_packed(text))]
    values = pa.Array.from_buffers(text.type, len(text), buffers).cast(pa.float64())
    return np.where(rows, arrow.to_numbers(values), np.nan)


def _numbers(text: Any, wanted: Wanted) -> tuple[Array, list[Fault]]:
    import pyarrow as pa
    import pyarrow.compute as pc

    if wanted.field.kind == "time" and (whole := _integers(text)) is not None:
        return convert(whole, wanted)
    pointed, filled, values = text, lengths_of(text) > 0, None
    if wanted.decimal == "comma":
        pointed = pc.replace_substring(pc.replace_substring(text, ".", "?"), ",", ".")
    causes: dict[str, str] = {}
    with contextlib.suppress(pa.ArrowInvalid):
        values = _cast(pointed, filled)
    if values is None:
        simple = arrow.to_numbers(pc.match_substring_regex(pointed, f"^{_PLAIN}$"))
        values, rest = _cast(pointed, simple), np.flatnonzero(filled & ~simple)
        encoded, meanings = arrow.take(text, rest).dictionary_encode(), []
        for each in encoded.dictionary.to_pylist():
            try:
                meanings.append(number(each, wanted.decimal))
            except ValueError as error:
                causes[each] = str(error)
                meanings.append(np.inf)
        values[rest] = np.array(meanings)[arrow.to_numbers(encoded.indices)]
    bad, faults = np.isinf(values) if wanted.field.missing else ~np.isfinite(values), []
    if bad.any():
        cell = text[row := int(bad.argmax())].as_py()
        cause = causes.get(cell, "is not a number" if np.isnan(values[row]) else "is not finite")
        either = f"Pass {option('decimal', 'comma')} or {option('decimal', 'point')}"
        fault = (
            f"the {wanted.label} {quote(cell)} {cause}" if cell else f"the {wanted.label} is empty"
        )
        faults, values[bad] = [Fault(bad, fault, either if "thousands" in cause else "")], 0
    numbers, more = _converted(values, wanted)
    return numbers, faults + more


def _dates(text: Any, wanted: Wanted) -> tuple[Array, list[Fault]]:
    """With `missing`, an empty cell is `dates.NO_DATE`."""
    values = dates.nanoseconds(text, wanted.day_first)
    needed = np.ones(len(values), bool)
    if wanted.field.missing and values.min(initial=0) == dates.NO_DATE:
        import pyarrow.compute as pc

        words = arrow.from_strings(sorted(MISSING))
        needed = ~arrow.to_numbers(pc.is_in(pc.utf8_lower(text), words))

    def fault(code: int, cause: str, remedy: str = "") -> list[Fault]:
        return faults_where(
            needed & (values == code),
            lambda row: f"the {wanted.label} {quote(text[row].as_py())} {cause}",
            remedy,
        )

    either = f"Pass {option('dates', 'day-first')} or {option('dates', 'month-first')}"
    return values, [
        *fault(dates.NO_DATE, "is not a date in the years 1678 to 2261"),
        *fault(dates.EITHER_WAY, "may start with the day or with the month", either),
    ]
