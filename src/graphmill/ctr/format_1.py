"""Resumes the checkpoints of format 1, whose runs have no bins, weights or tuning.

Such a checkpoint holds only a digest of its columns and data, so both are worked out as they were.
"""

import os
import re
import zlib
from dataclasses import replace
from typing import Any

import numpy as np

from graphmill.base.paths import as_path
from graphmill.ctr.columns import CRITEO, ClickReadOptions, LogColumns, holds_text
from graphmill.ctr.features import ColumnRule
from graphmill.ctr.fm import FactorizationMachine
from graphmill.ctr.log import ClickLog
from graphmill.ctr.rows import Samples
from graphmill.distributed.group import Group
from graphmill.io.reader import Source

_FRACTION = re.compile(r"[-+]?[\d.,]*[.,]\d*[1-9]\d*([eE][-+]?\d+)?|[-+]?\d+[eE]-\d+")


def columns_of(source: Source, reading: ClickReadOptions) -> LogColumns:
    """Amounts were Criteo's counts, and columns with a fraction among their first values."""
    columns = LogColumns.of(source, reading)
    rules = {rule.name: rule for rule in columns.rules}
    if columns.weight is not None:
        rules[columns.weight] = ColumnRule(columns.weight)
    amounts, categories = [], []
    for at, name in enumerate(columns.names):
        if name not in rules:
            continue
        has_fraction = any(_FRACTION.fullmatch(row[at]) for row in source.sample)
        is_amount = (name.upper() in CRITEO[1:14] or has_fraction) and not holds_text(source, at)
        if rules[name].kind == "number" or (rules[name].kind == "open" and is_amount):
            amounts.append(ColumnRule(name, "buckets"))
        else:
            categories.append(ColumnRule(name, "text"))
    return replace(columns, rules=(*amounts, *categories), weight=None)


def rows_to_hold_out(rows: int, share: float | None, is_wanted: bool) -> int:
    if share is not None:
        return int(rows * share)
    return min(rows // 10, 2500) if is_wanted and rows >= 200 else 0


def fingerprint(
    log: ClickLog,
    source: Any,
    whole: Samples | None,
    holds_out: bool,
    older: FactorizationMachine | None,
    group: Group,
) -> str:
    """`whole` is this rank's part of a short log. A long one went by its first rows and size."""
    columns = log.columns
    if whole is None:
        is_file = isinstance(source, str | os.PathLike) and as_path(source).is_file()
        known: Any = (log.source.sample, as_path(source).stat().st_size if is_file else None)
    else:
        labels = np.repeat(whole.labels.astype(np.uint64), np.diff(whole.offsets))
        bits = (whole.keys + 1) * (2 * labels + 1)
        if len(whole.values):
            bits *= whole.values.view(np.uint32) | 1
        known = (group.total(len(whole)), sum(group.all_gather_json(int(bits.sum()))) % 2**64)
    described = (
        f"(Columns(names={columns.names!a}, label={columns.label!a}, numeric={columns.numeric!a}, "
        f"categorical={columns.categorical!a}, named={columns.named!a}), {known!a})"
    )
    text = f"{zlib.crc32(described.encode()):08x}" + " less some rows" * holds_out
    if older is not None:
        text += f" Machine(rank={older.rank}, linear={older.linear!r}, pairs={older.pairs!r})"
    return text
