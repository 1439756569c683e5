"""Dates as people write them, to nanoseconds since 1970. A date without a zone is taken as UTC."""

import re
from datetime import UTC, datetime, timedelta
from typing import Any

from graphmill.base import arrow
from graphmill.base.arrays import Array

_MONTHS = ["jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec"]
_CLOCK = (
    r"(?:,?[ T]+(?P<hour>\d\d?):(?P<minute>\d\d)(?::(?P<second>\d\d)(?:[.,](?P<fraction>\d+))?)?"
    r" ?(?P<half>[ap]m)? ?(?:z|utc|gmt)?(?:(?P<sign>[+-])(?P<hours>\d\d):?(?P<minutes>\d\d)?)?)?"
)
_FORMS = [
    re.compile(date + _CLOCK, re.IGNORECASE | re.ASCII)
    for date in (
        r"(?P<year>\d{4})[-/.](?P<month>\d\d?)[-/.](?P<day>\d\d?)",
        r"(?P<day>\d\d?)\.(?P<month>\d\d?)\.(?P<year>\d{4})",
        r"(?P<first>\d\d?)[-/](?P<other>\d\d?)[-/](?P<year>\d{4}|\d\d)",
        r"(?P<day>\d\d?)[- ](?P<name>[a-z]{3,9})\.?[- ](?P<year>\d{4}|\d\d)",
        r"(?P<name>[a-z]{3,9})\.? (?P<day>\d\d?),? (?P<year>\d{4})",
    )
]
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)


def _pieces(text: str) -> dict[str, Any] | None:
    for form in _FORMS:
        if match := form.fullmatch(text.strip()):
            pieces = {name: value.lower() for name, value in match.groupdict().items() if value}
            return pieces if pieces.get("name", "jan")[:3] in _MONTHS else None
    return None


def is_date(text: str) -> bool:
    return 6 <= len(text) <= 48 and _pieces(text) is not None


def day_first(values: list[str]) -> bool | None:
    """Whether dates like 01/02/2024 start with the day, if any of these shows it."""
    for pieces in filter(None, map(_pieces, values)):
        if "first" in pieces and max(int(pieces["first"]), int(pieces["other"])) > 12:
            return int(pieces["first"]) > 12
    return None


def moment(text: str, day_first: bool | None) -> int:
    """Raises ValueError with the fault."""
    if (pieces := _pieces(text)) is None:
        raise ValueError("is not a date")
    whole = {name: int(value[:9]) for name, value in pieces.items() if value.isdigit()}
    if "first" in whole:
        pair = whole["first"], whole["other"]
        if day_first is None and pair[0] != pair[1]:
            raise ValueError("may start with the day or with the month")
        whole["day"], whole["month"] = pair if day_first else pair[::-1]
    month = whole["month"] if "month" in whole else 1 + _MONTHS.index(pieces["name"][:3])
    year, hour = whole["year"], whole.get("hour", 0)
    if len(pieces["year"]) == 2:
        year += 1900 if year >= 69 else 2000
    if "half" in pieces:
        hour = hour % 12 + 12 * (pieces["half"] == "pm")
    clock = hour, whole.get("minute", 0), whole.get("second", 0)
    try:
        written = datetime(year, month, whole["day"], *clock, tzinfo=UTC)
    except ValueError:
        raise ValueError("is not a date") from None
    zone = 3600 * whole.get("hours", 0) + 60 * whole.get("minutes", 0)
    seconds = (written - _EPOCH) // timedelta(seconds=1)
    seconds += zone if pieces.get("sign") == "-" else -zone
    nanoseconds = seconds * 10**9 + int(pieces.get("fraction", "")[:9].ljust(9, "0"))
    if abs(nanoseconds) >= 2**63:
        raise ValueError("is outside the years 1678 to 2261")
    return nanoseconds


def all_iso(text: Any) -> Array | None:
    """The quick way, for Arrow text that is all in ISO 8601."""
    import pyarrow as pa

    for zone in (None, "UTC"):
        try:
            return arrow.to_numbers(text.cast(pa.timestamp("ns", zone)).cast(pa.int64()))
        except pa.ArrowInvalid:
            continue
    return None
