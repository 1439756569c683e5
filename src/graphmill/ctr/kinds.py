"""Decides from a fair sample of a log what each column holds, and where its bins lie.

The rules are those under "Features" in docs/clicks.md.
"""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from graphmill.base.arrays import Array
from graphmill.base.threads import parallel_map
from graphmill.ctr.features import ColumnRule
from graphmill.ctr.rows import PackedRows
from graphmill.io import headers
from graphmill.kernels import cpu

# What names say, matched against their words with spaces between.
_THINGS = (
    "user|item|ad|app|site|session|device|product|customer|client|visitor|account|campaign|"
    "advertiser|publisher|creative|movie|store|shop|brand|category|city|region|country|query|order"
)
_ID = re.compile(
    rf"^({_THINGS}) ?(id|no|number)?$|^id |"
    r"\b(ids?|uid|uuid|key|code|zip|zipcode|sku)( (str|string|text|int|raw|hash|hashed|[xy]|\d+))*$"
)
_AMOUNT = re.compile(
    r"\b(price|cost|amount|cents|revenue|income|salary|balance|spend|age|years?|count|num|total|"
    r"duration|seconds|minutes|hours|days|distance|size|length|width|height|weight|score|rating|"
    r"stars|rank|position|quantity|qty|temperature|lat|latitude|lon|lng|longitude)\b|^i(1[0-3]|\d)$|"
    r"\b(time|delay|tenure|latency|nights|weeks|months|secs|mins|ms)$"
)
_TIME = re.compile(r"(date|time|timestamp|\bts|\bdt|\bday|\bat|\bon|created|updated)\b|^date")
# Excel's days from 1954 to 2064; and Unix time from 1990 to 2039, in seconds to nanoseconds.
_TIME_RANGES = [(20_000, 60_000), *((6.4e8 * unit, 2.2e9 * unit) for unit in (1, 1e3, 1e6, 1e9))]
_DAY = 86400
# The share of a column's filled cells that must be numbers, or times. Other words are features.
_MOSTLY = 0.9
# With no more values than this, each has its own feature whatever the column's kind.
_FEW_VALUES = 32
# Standard errors beyond which a pattern in the labels is no accident.
_SURE = 4.0
_COARSE = 8


@dataclass(frozen=True)
class LogSample:
    """Some of a log's `total` rows, and by column what was noticed in all of them."""

    rows: PackedRows
    total: int
    has_words: Array
    has_plain_lists: Array


def decided(
    rules: Sequence[ColumnRule], sample: LogSample, fine: bool, threads: int | None
) -> tuple[ColumnRule, ...]:
    """The rules, with those that lack a kind or bins filled in. `fine` adds coarser sets of bins,
    each of which costs a feature for each number."""
    labels = sample.rows.labels_and_weights()[0].astype(np.float64)
    tag_rows, tag_columns, tags = sample.rows.tags(len(rules))

    def decide(at: int) -> ColumnRule:
        rule = rules[at]
        if rule.kind == "category" and rule.spelling.verbatim and not rule.has_few_values:
            return replace(rule, has_few_values=_has_few_values(sample.rows.column(at)))
        if rule.kind != "open" and (rule.kind != "number" or rule.bins):
            return rule
        codes = sample.rows.column(at)
        rule = _of_values(rule, codes, labels, sample.total, fine) or replace(rule, kind="category")
        if rule.kind in ("number", "time"):
            return replace(rule, refuses_words=not sample.has_words[at])
        own, worded = (
            tag_columns == at,
            tag_rows[tag_columns == cpu.click_cells.WORDS + np.uint64(at)],
        )
        prose = _of_prose(rule, codes, worded, sample.total)
        # Free text has a bar or brackets now and then.
        is_plain = sample.has_plain_lists[at] and prose is None
        if _holds_tags(codes, tag_rows[own], tags[own], is_plain):
            return ColumnRule(rule.name, "tags", spelling=rule.spelling)
        if prose is None and _is_unique(codes, sample.total):
            return replace(rule, kind="unused", bins=())
        return prose or replace(rule, has_few_values=_has_few_values(codes))

    found = parallel_map(decide, range(len(rules)), threads)
    if all(rule.kind == "unused" for rule in found):
        return tuple(replace(rule, kind="category") for rule in found)
    return tuple(found)


def _of_values(
    rule: ColumnRule, codes: Array, labels: Array, total: int, fine: bool
) -> ColumnRule | None:
    """The rule for a column of numbers or times; None for any other."""
    name, kinds = " ".join(headers.words(rule.name)), cpu.click_cells
    is_number = ~np.isnan(codes.view(np.float64))
    numbers, filled = codes.view(np.float64)[is_number], np.count_nonzero(codes != kinds.MISSING)
    times = np.count_nonzero((codes > kinds.MISSING) & (codes < kinds.TEXT) & ~is_number)
    is_open = rule.kind == "open"
    if times > _MOSTLY * filled or (
        is_open and len(numbers) > _MOSTLY * filled and _are_times(name, numbers)
    ):
        kinds.fill_seconds(codes, seconds := np.empty(len(codes)))
        return _of_times(rule, seconds[~np.isnan(seconds)], fine)
    if is_open and (_ID.search(name) or len(numbers) <= _MOSTLY * filled):
        return None
    amount = replace(rule, kind="number", bins=_bins(numbers, fine))
    if not is_open or _AMOUNT.search(name):
        return amount
    whole = _as_whole(numbers)
    if whole is None:
        return amount
    values, places, counts = np.unique(whole, return_inverse=True, return_counts=True)
    residuals = labels[is_number] - labels[is_number].mean()
    if len(values) <= _FEW_VALUES:
        means = np.bincount(places, residuals) / counts
        is_ordered = len(values) > 4 and (_is_smooth(np.log(counts)) or _is_smooth(means))
        return replace(amount, bins=amount.bins[:1], by_value=True) if is_ordered else None
    if np.mean(whole % 5 == 0) > 0.6 and np.mean(values % 5 == 0) > 0.4:  # people round amounts
        return amount
    if len(values) == len(whole) and np.ptp(values) < 2 * total:  # it numbers the rows
        return None
    # How many other rows of the log have a row's value. An id that never returns is of no use.
    if (counts @ counts / len(whole) - 1) * total / len(codes) < 1:
        return amount
    is_like_ids = _is_ragged(counts) or _values_matter(whole, places, counts, residuals)
    if _has_trend(places, counts, residuals):
        return replace(amount, by_value=is_like_ids)
    if is_like_ids:  # or counts, if they grow steadily rarer
        is_falling = _is_smooth(np.log(counts))
        return replace(rule, kind="category", bins=amount.bins[:1]) if is_falling else None
    # Evenly spread, it is most likely an id. If not, a few bins still catch most of it.
    return replace(rule, kind="category", bins=amount.bins[:1]) if _is_flat(whole) else amount


def _as_whole(numbers: Array) -> Array | None:
    """The numbers, if they are whole or may be ids with a point for thousands, as in 1.001."""
    if (numbers == np.floor(numbers)).all():
        return numbers
    if numbers.min() < 1 or numbers.max() >= 1000:
        return None
    thousandths = np.rint(1000 * numbers)
    is_exact = np.abs(1000 * numbers - thousandths).max() < 0.05
    return thousandths if is_exact and (thousandths % 10 > 0).mean() > 0.5 else None


def _is_smooth(series: Array) -> bool:
    """By von Neumann's ratio, which is about 2 for a series in no order."""
    return bool(np.mean(np.diff(series) ** 2) < 0.6 * series.var())


def _is_ragged(counts: Array) -> bool:
    """Neighbouring amounts are about as common as each other, which makes this mean about 1."""
    return bool(np.minimum(np.diff(counts) ** 2 / (counts[1:] + counts[:-1]), 20).mean() > 3)


def _is_flat(numbers: Array) -> bool:
    shares = np.linspace(0, 1, 17)
    spread = (np.quantile(numbers, shares) - numbers.min()) / np.ptp(numbers)
    return bool(np.abs(spread - shares).max() < 0.1)


def _has_trend(places: Array, counts: Array, residuals: Array) -> bool:
    """Whether neighbouring values have like labels, which those of ids have no reason to."""
    effects = np.bincount(places, residuals) / np.sqrt(counts)
    runs, spread = np.array_split(effects - effects.mean(), _COARSE), effects.var()
    within = np.mean([run.var() for run in runs])
    chi_square = sum(len(run) * run.mean() ** 2 / max(run.var(), within, 1e-12) for run in runs)
    return bool(spread and chi_square > _COARSE + 2 * _SURE * math.sqrt(_COARSE))


def _values_matter(numbers: Array, places: Array, counts: Array, residuals: Array) -> bool:
    """Whether rows with one value have like labels, beyond what bins explain."""
    bins = np.searchsorted(quantile_edges(numbers, 2 * _COARSE), numbers)
    left = residuals - (np.bincount(bins, residuals) / np.maximum(np.bincount(bins), 1))[bins]
    agreement = (np.bincount(places, left) ** 2 - np.bincount(places, left**2)) / counts
    return bool(agreement.sum() > _SURE * math.sqrt(agreement @ agreement) + 1e-6)


def _are_times(name: str, numbers: Array) -> bool:
    """20240131 shows what it is. Excel's days and Unix time need a name that says so."""
    if not len(numbers) or _ID.search(name):
        return False
    low, high = np.quantile(numbers, [0.01, 0.99])
    if low >= 1900_01_01 and high < 2100_01_01:
        month, day = numbers // 100 % 100, numbers % 100
        return bool(((month >= 1) & (month <= 12) & (day >= 1) & (day <= 31)).mean() > 0.99)
    is_in_range = any(first <= low and high <= last for first, last in _TIME_RANGES)
    return is_in_range and bool(_TIME.search(name))


def _of_times(rule: ColumnRule, seconds: Array, fine: bool) -> ColumnRule:
    """A part of the calendar is of use once the log has been through it twice."""
    days = np.ptp(seconds) / _DAY
    parts = {"hour": np.ptp(seconds % _DAY) > 0, "weekday": days >= 7}
    parts |= {"day": days >= 59, "month": days > 365}
    wanted = tuple(part for part, is_of_use in parts.items() if is_of_use)
    return replace(rule, kind="time", bins=_bins(seconds, fine), time_parts=wanted)


def _holds_tags(codes: Array, rows: Array, tags: Array, has_plain_lists: bool) -> bool:
    """Commas and semicolons make lists if their pieces recur: not in `Austin, TX` or a title."""
    lists = codes[np.unique(rows)]
    if not len(lists) or 20 * len(lists) < np.count_nonzero(codes != cpu.click_cells.MISSING):
        return False
    return has_plain_lists or len(np.unique(tags)) <= 0.7 * len(np.unique(lists))


def _of_prose(rule: ColumnRule, codes: Array, rows: Array, total: int) -> ColumnRule | None:
    """The rule for cells of several words that seldom repeat. `rows` has each word's row."""
    rows, lengths = np.unique(rows, return_counts=True)
    is_rare = 20 * len(rows) < np.count_nonzero(codes != cpu.click_cells.MISSING)
    if not len(rows) or is_rare or np.mean(lengths > 1) < 0.3:
        return None
    alone = np.count_nonzero(np.unique(codes[rows], return_counts=True)[1] == 1) / len(rows)
    if alone < 0.25:
        return None
    # Titles may come again, and more often in the whole log than in a sample.
    by_value = bool((1 - alone) * total > 0.2 * len(codes))
    return ColumnRule(rule.name, "words", by_value=by_value, spelling=rule.spelling)


def _has_few_values(codes: Array) -> bool:
    return len(np.unique(codes)) <= min(_FEW_VALUES, len(codes) // 5)


def _is_unique(codes: Array, total: int) -> bool:
    """If each value came twice in the log, the sample would show 50 repeats or more."""
    return len(codes) ** 2 >= 100 * total and bool(np.diff(np.sort(codes)).all())


def _bins(numbers: Array, fine: bool) -> tuple[tuple[float, ...], ...]:
    """Coarse bins learn from few rows, and fine ones add the detail."""
    count = int(np.clip(math.sqrt(len(numbers)) / 2, _COARSE, 64))
    levels = [quantile_edges(numbers, each) for each in ((_COARSE, count, 3) if fine else (count,))]
    return tuple(dict.fromkeys(tuple(edges.tolist()) for edges in levels))


def quantile_edges(numbers: Array, bins: int) -> Array:
    """Edges halfway between values. A value that would fill a bin has one to itself, and the others
    share the rest evenly."""
    values, counts = np.unique(numbers, return_counts=True)
    cuts = np.ones(max(len(values) - 1, 0), bool)
    if len(values) > bins:
        is_dominant = counts * bins >= len(numbers)
        others = np.where(is_dominant, 0, counts)
        middles = (np.cumsum(others) - others / 2) / others.sum()
        places = np.floor(middles * max(bins - is_dominant.sum(), 1))
        cuts = (np.diff(places) > 0) | is_dominant[1:] | is_dominant[:-1]
    return np.unique((values[1:] / 2 + values[:-1] / 2)[cuts])
