"""Dates as people write them, to nanoseconds since 1970. A date without a zone is taken as UTC."""

import contextlib
import re
from typing import Any

import numpy as np

from graphmill.base import arrow
from graphmill.base.arrays import Array

# In place of a value that cannot be read. Both lie before 1678.
NO_DATE, EITHER_WAY = -(2**63), 1 - 2**63

_MONTH = r"(?P<name>jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]{0,6}\.?"
_CLOCK = (
    r"(?:,?[ T]+(?P<hour>[01]?\d|2[0-3]):(?P<minute>[0-5]\d)"
    r"(?::(?P<second>[0-5]\d)(?:[.,](?P<fraction>\d{1,9})\d*)?)? ?(?P<half>[ap]m)? ?(?:z|utc|gmt)?"
    r"(?:(?P<sign>[+-])(?P<hours>\d\d):?(?P<minutes>\d\d)?)?)?"
)
_FORMS = [
    f"(?i)^{date}{_CLOCK}$"
    for date in (
        r"(?P<year>\d{4})[-/.](?P<month>\d\d?)[-/.](?P<day>\d\d?)",
        r"(?P<day>\d\d?)\.(?P<month>\d\d?)\.(?P<year>\d{4})",
        r"(?P<first>\d\d?)[-/](?P<other>\d\d?)[-/](?P<year>\d{4}|\d\d)",
        rf"(?P<day>\d\d?)[- ]{_MONTH}[- ](?P<year>\d{{4}}|\d\d)",
        rf"{_MONTH} (?P<day>\d\d?),? (?P<year>\d{{4}})",
    )
]


def is_date(text: str) -> bool:
    likely = 6 <= len(text) <= 48 and not text.isalnum()
    return likely and any(re.match(form, text, re.ASCII) for form in _FORMS)


def day_first(values: list[str]) -> bool | None:
    """Whether dates like 01/02/2024 start with the day, if any of these shows it."""
    for date in filter(None, map(re.compile(_FORMS[2]).match, values)):
        if max(int(date["first"]), int(date["other"])) > 12:
            return int(date["first"]) > 12
    return None


def nanoseconds(text: Any, day_first: bool | None) -> Array:
    import pyarrow as pa
    import pyarrow.compute as pc

    for zone in (None, "UTC"):
        with contextlib.suppress(pa.ArrowInvalid):
            text[:1].cast(pa.timestamp("ns", zone))  # a cast is slow to fail on every row
            return arrow.to_numbers(text.cast(pa.timestamp("ns", zone)).cast(pa.int64()))
    encoded = text.dictionary_encode()
    values = np.full(len(encoded.dictionary), NO_DATE)
    for form in _FORMS:
        found = pc.extract_regex(encoded.dictionary, form)
        if found.null_count < len(found):
            values[arrow.to_numbers(found.is_valid())] = _of_pieces(found.drop_null(), day_first)
    return values[arrow.to_numbers(encoded.indices)]


def _of_pieces(found: Any, day_first: bool | None) -> Array:
    import pyarrow as pa
    import pyarrow.compute as pc

    pieces = {field.name: found.field(field.name) for field in found.type}

    def whole(name: str) -> Array:
        return arrow.to_numbers(pc.utf8_lpad(pieces[name], 1, "0").cast(pa.int64()))

    def holds(name: str, text: str) -> Array:
        return arrow.to_numbers(pc.match_substring(pieces[name], text, ignore_case=True))

    if "first" in pieces:
        pieces |= zip(
            ("day", "month") if day_first else ("month", "day"),
            [pieces["first"], pieces["other"]],
            strict=True,
        )
    month, code = (pieces["name"], "%b") if "name" in pieces else (pieces["month"], "%m")
    # Arrow would take February 31 for a day in March, so the day is added and checked here.
    start = pc.strptime(arrow.joined(month, " 2000"), f"{code} %Y", "s", error_is_null=True)
    year = whole("year")
    year = np.where(year < 100, year + np.where(year < 69, 2000, 1900), year)
    months = (12 * (year - 1970) + arrow.to_numbers(pc.month(start)) % 13 - 1).astype("M8[M]")
    days = months.astype("M8[D]") + whole("day") - 1
    good = arrow.to_numbers(start.is_valid()) & (days.astype("M8[M]") == months)
    hour = np.where(holds("half", "m"), whole("hour") % 12 + 12 * holds("half", "p"), whole("hour"))
    zone = (60 * whole("hours") + whole("minutes")) * np.where(holds("sign", "-"), -1, 1)
    seconds = 60 * (1440 * days.astype(int) + 60 * hour + whole("minute") - zone) + whole("second")
    pieces["fraction"] = pc.utf8_rpad(pieces["fraction"], 9, "0")
    good &= (year >= 1678) & (year <= 2261)
    values = np.where(good, seconds * 10**9 + whole("fraction"), NO_DATE)
    if "first" in pieces and day_first is None:
        values[whole("first") != whole("other")] = EITHER_WAY
    return values
