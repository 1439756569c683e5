"""Cells of text, and their conversion to ids, numbers and times.

Kernels convert what is plain. Each distinct odd value then goes through one Python function, the
same wherever in the file it is met.
"""

import itertools
import math
import re
import unicodedata
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from graphmill.base import arrow
from graphmill.base.arrays import Array, read_only
from graphmill.base.errors import option, quote
from graphmill.io import dates
from graphmill.io.options import MAX_ID_BYTES, Field
from graphmill.kernels import cpu

MISSING = {"", "na", "n/a", "#n/a", "nan", "null", "none", "\\n", "?", "<na>", "nat"}

_PLAIN = r"[+-]?([0-9]++\.?[0-9]*+|\.[0-9]++)([eE][+-]?[0-9]++)?"
_GROUPED = r"[+-]?[1-9][0-9]{0,2}(%s[0-9]{3})+"
_NO_NUMBER = re.compile("[a-df-zA-DF-Z]")
_EITHER = re.compile(r"[+-]?[1-9][0-9]{0,2}[.,][0-9]{3}")


@dataclass(frozen=True)
class Style:
    """How a column writes its values, where that is known."""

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
class Cells:
    """The cells `first + column` of `spans`, which lie in `data`."""

    data: Array
    spans: Array
    first: Array
    column: int
    quoted: bool = True

    @classmethod
    def of_text(cls, text: Any) -> Self:
        """From under 2 GB of Arrow large strings."""
        offsets, data = arrow.to_packed(text)
        ends = (offsets - offsets[0]).astype(np.int32)
        spans, first = np.stack([ends[:-1], ends[1:]], 1), np.arange(len(text), dtype=np.int32)
        return cls(read_only(data[offsets[0] :]), spans, first, 0, quoted=False)

    def _arguments(self) -> tuple[Array, Array, Array, int]:
        return self.data, self.spans, self.first, self.column

    def take(self, rows: Array) -> Self:
        return replace(self, first=self.first[rows])

    def lengths(self) -> Array:
        spans = self.spans.take(self.first + self.column, axis=0)
        return spans[:, 1] - spans[:, 0]

    def string(self, row: int) -> str:
        start, stop = self.spans[self.first[row] + self.column].tolist()
        text = self.data[start:stop].tobytes().decode(errors="replace")
        escaped = self.quoted and start and self.data[start - 1] == ord('"')
        return text.replace('""', '"') if escaped else text

    def integers(self) -> Array | None:
        """int32 or int64, if every cell is an integer as written."""
        out = np.empty(len(self.first), np.int64)
        bits = cpu.text.integers(*self._arguments(), out)
        return None if bits < 0 else out.astype(np.int32) if bits < 2**31 else out

    def _packed(self, lengths: Array) -> tuple[Array, Array]:
        offsets, out = np.empty(len(lengths) + 1, np.int64), np.empty(int(lengths.sum()), np.uint8)
        cpu.text.pack(*self._arguments(), self.quoted, offsets, out)
        return offsets, out

    def text(self, lengths: Array | None = None) -> Any:
        return arrow.from_packed(*self._packed(self.lengths() if lengths is None else lengths))

    def strings(self) -> list[str]:
        """Without Arrow, which a file of numbers then never has to load."""
        offsets, out = self._packed(self.lengths())
        data = out.tobytes()
        return [data[start:stop].decode() for start, stop in itertools.pairwise(offsets.tolist())]


def convert(cells: Cells, field: Field, label: str, style: Style) -> tuple[Any, Fault | None]:
    """The column's values. Those of faulty rows mean nothing."""
    if field.kind in ("id", "text"):
        return _labels(cells, field, label)
    if field.kind == "time" and style.dated:
        return _dates(cells, label, style)
    if field.kind == "time" and (whole := cells.integers()) is not None:
        return whole.astype(np.int64), None
    values, fault = _numbers(cells, field, label, style)
    return narrowed(values, field, label, fault, cells.string)


def _labels(cells: Cells, field: Field, label: str) -> tuple[Any, Fault | None]:
    if field.kind == "id" and (whole := cells.integers()) is not None:
        return whole, None
    lengths = cells.lengths()
    text = cells.text(lengths)
    bad = np.zeros(len(lengths), bool) if field.missing else lengths == 0
    if field.kind == "id":
        bad |= lengths > MAX_ID_BYTES
        offsets, data = arrow.to_packed(text)
        if cells.quoted:  # most likely two stray quotes, which have swallowed the rows between
            breaks = np.flatnonzero(data[: offsets[-1]] == ord("\n"))
            bad[np.searchsorted(offsets, breaks, side="right") - 1] = True
    if not bad.any():
        return text, None
    row = int(bad.argmax())
    if not lengths[row]:
        return text, Fault(bad, f"the {label} is empty")
    long = f"has {lengths[row]:,} bytes, and the limit is {MAX_ID_BYTES:,}"
    fault = long if lengths[row] > MAX_ID_BYTES else "has a line break within its quotes"
    return text, Fault(bad, f"the {label} {quote(cells.string(row))} {fault}")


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


def _numbers(cells: Cells, field: Field, label: str, style: Style) -> tuple[Array, Fault | None]:
    values = np.empty(len(cells.first))
    point = ord("," if style.decimal == "comma" else ".")
    empty, left = cpu.text.decimals(*cells._arguments(), point, values)
    faults: dict[str, str] = {}
    if left:
        rows = np.flatnonzero(np.isinf(values))
        text = cells.take(rows).text()
        if (odd := _by_library(text, style)) is None:
            odd = _each_distinct(text, lambda each: number(each, style.decimal), faults, np.inf)
        values[rows] = odd
    if not (left or (empty and not field.missing)):
        return values, None
    bad = np.isinf(values) if field.missing else ~np.isfinite(values)
    if not bad.any():
        return values, None
    written = cells.string(int(bad.argmax()))
    fault = faults.get(written, "is too large" if is_number(written) else "is not a number")
    remedy = f"Pass {option('decimal', 'comma')} or {option('decimal', 'point')}"
    described = f"the {label} {quote(written)} {fault}" if written else f"the {label} is empty"
    return values, Fault(bad, described, remedy if "thousands" in fault else "")


def _by_library(text: Any, style: Style) -> Array | None:
    """Long decimals, such as Python prints, if that is all there is."""
    import pyarrow as pa
    import pyarrow.compute as pc

    if style.decimal == "comma":
        if pc.any(pc.match_substring(text, ".")).as_py():
            return None
        text = pc.replace_substring(text, ",", ".")
    try:
        values = arrow.to_numbers(text.cast(pa.float64()))
    except pa.ArrowInvalid:
        return None
    return values if np.isfinite(values).all() else None


def _each_distinct(text: Any, parse: Callable[[str], Any], faults: dict[str, str], bad: Any) -> Any:
    """`parse` of every cell, or `bad` where that fails for a reason which then goes in `faults`."""
    encoded, values = text.dictionary_encode(), []
    for each in encoded.dictionary.to_pylist():
        try:
            values.append(parse(each))
        except ValueError as error:
            faults[each] = str(error)
            values.append(bad)
    return np.array(values, type(bad))[arrow.to_numbers(encoded.indices)]


def narrowed(
    values: Array, field: Field, label: str, fault: Fault | None, written: Callable[[int], Any]
) -> tuple[Array, Fault | None]:
    """Doubles in the field's own type."""
    if field.kind != "float32":
        return values, fault
    with np.errstate(over="ignore"):
        values = values.astype(np.float32)
    if not (huge := np.isinf(values)).any():
        return values, fault
    if fault and fault.rows.argmax() <= huge.argmax():
        return values, replace(fault, rows=fault.rows | huge)
    text = f"the {label} {quote(written(int(huge.argmax())))} is too large for a 32-bit float"
    return values, Fault(huge if fault is None else fault.rows | huge, text)


def _dates(cells: Cells, label: str, style: Style) -> tuple[Array, Fault | None]:
    text, bad = cells.text(), np.iinfo(np.int64).min
    if (values := dates.all_iso(text)) is not None:
        return values, None
    faults: dict[str, str] = {}
    values = _each_distinct(text, lambda each: dates.moment(each, style.day_first), faults, bad)
    if not faults:
        return values, None
    written = cells.string(int(values.argmin()))
    either = f"Pass {option('dates', 'day-first')} or {option('dates', 'month-first')}"
    remedy = either if "month" in faults[written] else ""
    described = f"the {label} {quote(written)} {faults[written]}"
    return values, Fault(values == bad, described, remedy)
