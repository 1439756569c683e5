"""Reads rows of user, item, rating or count, and time, and tells ratings from counts.

The tables in `_choose` and `feedback_of` are those under "Input" in docs/factorization.md.
"""

import dataclasses
import math
import re
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from graphmill.base.arrays import Array
from graphmill.base.errors import InputError, option, quote
from graphmill.base.messages import counted, warn
from graphmill.base.settings import takes
from graphmill.base.threads import checked_threads
from graphmill.factorization.ratings import Feedback, Ratings, from_indices
from graphmill.graph.csr import EdgeList
from graphmill.ids.id_map import IdMap
from graphmill.io import dates, headers, reader, roles
from graphmill.io.options import Field, ReadOptions, Role, RowChunk

_COUNTS = (
    "counts plays playcount listens views clicks quantity qty units purchases visits frequency "
    "hours minutes seconds duration playtime watchtime"
)
USER = Role("user", "id", "uid customer reviewer member visitor")
ITEM = Role("item", "id", "iid movie product asin book isbn song sku stock_code")
RATING = Role("rating", "float32", "ratings score stars value overall", required=False, guess=True)
COUNT = Role("count", "float32", _COUNTS, required=False)
TIME = Role("time", "time", "timestamp date datetime ts day", required=False)
ROLES = USER, ITEM, RATING, COUNT, TIME

# What names say, matched against their words with spaces between.
_A_RATING = re.compile(r"\b(ratings?|stars|overall|grade|rate)$")
_A_COUNT = re.compile(
    rf"\b(count|{_COUNTS.replace(' ', '|')}|(play|watch) time)( (played|watched|sold|bought))?$"
)
_A_TIME = re.compile(r"\b(time|timestamp|date|datetime|ts|day)\b| (at|on)$")
_TOTAL = re.compile(r"(?i)((grand )?totals?|sum|average):?")
# Values that show a column's shape, and the fewest that can.
SAMPLE, _FEWEST = 1 << 16, 50
DAY = 86_400
# Seconds whose microseconds still fit in 64 bits.
_LATEST = 9e12


@takes(ReadOptions)
def read_ratings(
    source: Any, columns: Any = None, *, threads: int | None = None, **reading: Any
) -> Ratings:
    """Reads rows of user and item, each perhaps with a rating or a count, and a time.

    `source` is a file, a folder of parts, a glob, a DataFrame, a SciPy matrix or a tuple of
    columns. A repeated pair keeps its last rating; counts and clicks add up.

    >>> gm.read_ratings((["ann", "ann", "bo"], [1, 2, 1], [5, 1, 4]))
    <Ratings: 2 users, 2 items, 3 ratings>
    >>> gm.read_ratings({"user": [7, 7, 7], "item": [1, 1, 1], "quantity": [10, 10, -1]}).values
    array([19.], dtype=float32)
    """
    threads = checked_threads(threads)
    rows = read_rows(source, ReadOptions(columns=columns, **reading), threads, timed=True)
    return ratings_of(rows, None, threads)


@dataclasses.dataclass(frozen=True, eq=False)
class RatingRows:
    """The `columns` "user", "item" and, where the source has them, "value" and "time"."""

    columns: reader.WholeColumns
    fields: dict[str, Field]
    # What the values are, if the caller or a count's name has said so.
    kind: Feedback | None

    @property
    def table(self) -> reader.Source:
        return self.columns.table

    def as_rated(self) -> "RatingRows":
        return self if self.kind == "clicks" else dataclasses.replace(self, kind="ratings")


def read_rows(
    source: Any,
    reading: ReadOptions,
    threads: int | None,
    part: tuple[int, int] | None = None,
    timed: bool | None = False,
    unrated: Sequence[list[str]] = (),
) -> RatingRows:
    """`timed` says whether times are wanted; None, unless a name says that these are ratings.
    Under a header in `unrated`, no column is taken for a value."""
    with reader.open_source(source, reading, ROLES, threads, lists=None, part=part) as table:
        is_unrated = reading.columns is None and table.names in unrated
        fields = table.choose((USER, ITEM)) if is_unrated else _choose(table, reading)
        if timed is None:
            timed = not ("rating" in fields and _A_RATING.search(_name(table, fields["rating"])))
        if (time := fields.pop("time", None)) and timed:
            fields["time"] = dataclasses.replace(time, missing=True)
        batches = table.batches(fields)
        if reading.columns is None:
            batches = _refusing_a_total(table, fields, batches)
        columns = reader.gather(table, fields, batches)
    kind: Feedback | None = "counts" if "count" in fields else "clicks"
    if "rating" in fields:
        kind = "ratings" if _says_rating(reading.columns) else None
    for name in fields.keys() & {"rating", "count"}:
        columns["value"] = columns.pop(name)
    if "time" in fields:
        columns["time"] = _in_seconds(
            columns["time"], table.kinds[fields["time"].position] == "date"
        )
    return RatingRows(columns, fields, kind)


def _name(table: reader.Source, field: Field) -> str:
    return " ".join(headers.words(table.names[field.position])) if table.names else ""


def _says_rating(columns: Any) -> bool:
    if isinstance(columns, str):
        columns = columns.split(",")
    words = [str(each).partition("=")[0] for each in columns or ()]
    return any(headers.key(word) == "rating" for word in words)


def _choose(table: reader.Source, reading: ReadOptions) -> dict[str, Field]:
    """The first rule that applies gives the values' column.

    1. `columns` names one                       that one
    2. A column has one of the rating's names    that one
    3. A column's name says count                that one
    4. Anything else                             by place, as for any optional role
    """
    if reading.columns is not None:
        fields = table.choose(ROLES)
        if "rating" in fields and "count" in fields:
            raise InputError(f"{option('columns')} gives a rating and a count. Leave one out.")
        return fields
    names = roles.free_columns(table, {})
    numeric = [at for at in names if table.kinds[at] in ("integer", "number")]
    rated = any(headers.rank(names[at], RATING) or _A_RATING.search(names[at]) for at in numeric)
    counts = [] if rated else [at for at in numeric if _A_COUNT.search(names[at])]
    if counts:
        fields = table.choose((USER, ITEM, COUNT), {"count": counts[0]})
    else:
        fields = table.choose((USER, ITEM, RATING))
    found = {name: field.position for name, field in fields.items()}
    if (at := _time_column(table, found)) is not None:
        fields["time"], found["time"] = Field(at, "time"), at
    if len(counts) > 1:
        readings = [found | {"count": at} for at in counts]
        neither = {name: at for name, at in found.items() if name != "count"}
        raise roles.unclear(table, "which is the count", *readings, neither)
    return fields


def _time_column(table: reader.Source, found: dict[str, int]) -> int | None:
    """The best-named column of dates or Unix times; else one of numbers with a time's own name."""
    fits = []
    for at, name in roles.free_columns(table, found).items():
        kind, rank = table.kinds[at], headers.rank(name, TIME)
        is_nameless = not name or name.isdigit()
        is_time = kind == "time" and (is_nameless or _A_TIME.search(name))
        if kind == "date" or is_time or (rank and kind in ("integer", "number")):
            fits.append((kind not in ("date", "time"), rank is None, at))
    return min(fits)[2] if fits and not table.facts.shape else None


def _in_seconds(times: Array, is_date: bool) -> Array:
    """The size of the numbers says their unit. Among Unix times or 20240131s, 0 is a gap."""
    seconds = times.astype(np.float64)
    missing = np.isnan(seconds) | (seconds <= dates.NO_DATE)
    sample = seconds[:: 1 + len(seconds) // SAMPLE]
    size = np.quantile(sample[sample > 0], 0.5, method="lower") if (sample > 0).any() else 0
    if is_date:
        seconds /= 1e9
    elif size > 1e8:
        missing |= seconds == 0
        seconds /= 1000.0 ** round(math.log(size / 1e9, 1000))
    elif 1900 <= size // 10_000 <= 2100 and 101 <= size % 10_000 <= 1231:
        missing |= (seconds <= 0) | (seconds >= 1e8)
        year, rest = np.divmod(np.where(missing, 0, seconds).astype(np.int64), 10_000)
        months = (12 * (year - 1970) + rest // 100 - 1).astype("M8[M]")
        seconds = (months.astype("M8[D]").astype(np.float64) + rest % 100 - 1) * DAY
    else:  # steps or day numbers
        seconds = seconds.clip(-_LATEST, _LATEST) * DAY
    return np.where(missing, -np.inf, seconds.clip(-_LATEST, _LATEST))


def _refusing_a_total(
    table: reader.Source, fields: dict[str, Field], batches: Iterator[RowChunk]
) -> Iterator[RowChunk]:
    """A spreadsheet's last row may sum up the others."""
    fault = None
    for batch in batches:
        fault = None
        for role in ("user", "item"):
            ids = batch[role]
            last = "" if isinstance(ids, np.ndarray) else ids[len(ids) - 1].as_py()
            if _TOTAL.fullmatch(last) and ids.to_pylist().count(last) == 1:
                fault = f"{batch.where(len(ids) - 1)}: {quote(last)} looks like a total, not an id"
        yield batch
    if fault:
        given = roles.as_option(table, {name: field.position for name, field in fields.items()})
        raise InputError(f"{fault}. Remove that row; or, if it is an id, pass {given}.")


def feedback_of(rows: RatingRows, sample: Array, expected: Feedback | None) -> Feedback:
    """What the values are, given a fair sample. The first rule that applies decides.

    1. `columns` or a count's name says so                 that
    2. A model or a trainer expects one kind               that
    3. They lean to the left or not at all, or are few     ratings
    4. They have a long tail to the right                  counts; a question if named as ratings
    5. They are all equal, or lean to the right a little   ratings if so named; else counts if
                                                           equal, and otherwise a question
    """
    if rows.kind is not None:
        return rows.kind
    if expected is not None:
        return "ratings" if expected == "ratings" else "counts"
    table, field = rows.table, rows.fields["rating"]
    is_named, shape = _A_RATING.search(_name(table, field)), _shape_of(sample)
    if shape == "level" or (is_named and shape != "long tail"):
        return "ratings"
    if not is_named and shape != "leaning":
        return "counts"
    places = {name: field.position for name, field in rows.fields.items()}
    as_count = {"count" if name == "rating" else name: at for name, at in places.items()}
    question = (
        f"whether the values, mostly near {np.median(sample):g} but up to {sample.max():g}, "
        "are counts or ratings"
    )
    raise roles.unclear(table, question, as_count, places)


def _shape_of(sample: Array) -> str:
    """Ratings lie on a scale, and seldom crowd at its low end. Counts do, and have no top."""
    if len(sample) < _FEWEST or np.mean(sample < 0) > 0.2:
        return "level"
    if sample.min() == sample.max() > 0:
        return "equal"
    positive = sample[sample > 0].astype(np.float64)
    if len(positive) < _FEWEST:
        return "level"
    # A stray 99 among stars must not make a tail.
    stray = max(0.002, 3 / len(positive))
    bottom, middle, top = np.quantile(positive, [stray, 0.5, 1 - stray])
    clipped = np.minimum(positive, top)
    if (spread := clipped.std()) < 1e-6 * top or top - middle < 2 * (middle - bottom):
        return "level"
    skew = np.mean(((clipped - clipped.mean()) / spread) ** 3)
    if skew < 0.5 + 2 * math.sqrt(6 / len(positive)):  # beyond twice its standard error
        return "level"
    if skew > 1 and top > max(10, 3 * middle):
        return "long tail"
    # Small counts thin out step by step. A scale's top is as well used as the step below.
    return "level" if np.sum(positive == top) > np.sum(positive == top - 1) + 10 else "leaning"


def ratings_of(rows: RatingRows, expected: Feedback | None, threads: int | None) -> Ratings:
    """Numbers the ids, and takes the columns out of `rows` so that they can be freed."""
    columns = rows.columns
    if not len(columns):
        raise no_ratings(rows.table)
    values = columns.pop("value", None)
    sample = np.empty(0) if values is None else values[:: 1 + len(values) // SAMPLE]
    kind = feedback_of(rows, sample, expected)
    users, (user_of_row,) = IdMap.of(columns.pop("user"), threads=threads, in_place=True)
    items, (item_of_row,) = IdMap.of(columns.pop("item"), threads=threads, in_place=True)
    pairs = EdgeList(user_of_row, item_of_row, values, columns.pop("time", None))
    ratings = from_indices(users, items, pairs, kind, threads)
    say_read(rows, len(users), len(items), len(ratings), ratings.repeats, kind)
    return ratings


def read_item_lists(source: Any, threads: int | None) -> Any:
    """A column of items; or `Ratings`, if rows have a user too, by name or as the first of several
    columns without names."""
    with reader.open_source(source, None, (USER, ITEM), threads) as table:
        names = table.names or ()
        by_user = table.width > 1 and (not names or headers.role_names(names, (USER,)) > 0)
        fields = table.choose((USER, ITEM) if by_user else (ITEM,))
        others = [name for at, name in enumerate(names) if at != fields["item"].position]
        # Beside a column that is named for items, only one that is named as ids may hold users.
        has_name = headers.role_names(names, (ITEM,)) > 0
        ids = [name for name in others if headers.key(name).endswith("id") or not has_name]
        if ids and not by_user:
            raise InputError(
                f"It is not clear whether {table.name} has a list for each user, by {quote(ids[0])}"
                ". If so, name its columns user and item. If not, give only the column of items."
            )
        columns = table.read(fields)
    table.say(counted(len(columns), "pair" if by_user else "item"))
    if not by_user:
        return columns["item"]
    (users, (rows,)), (items, (places,)) = (IdMap.of(columns[name]) for name in ("user", "item"))
    return from_indices(users, items, EdgeList(rows, places), "clicks", threads)


def no_ratings(table: reader.Source) -> InputError:
    if table.tally.skipped:
        return InputError(f"No row of {table.name} can be read. {table.tally.first_skipped}.")
    return InputError(f"{table.name} holds no ratings. Give rows of user, item and rating.")


def say_read(
    rows: RatingRows, users: int, items: int, pairs: int, repeats: int, kind: Feedback
) -> None:
    table, remarks = rows.table, []
    if kind == "counts" and rows.kind is None:
        remarks.append("the values are taken as counts, not ratings")
    if repeats and kind != "ratings":
        remarks.append(f"{repeats:,} repeats are added up")
    table.say(
        f"{counted(users, 'user')}, {counted(items, 'item')}, {counted(pairs, kind[:-1])}", remarks
    )
    if repeats and kind == "ratings":
        warn(
            f"{table.name}: {repeats:,} of its rows repeat a user and item. Each pair "
            f"keeps its last rating. If that is not meant, check {option('columns')}."
        )
