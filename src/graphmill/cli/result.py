"""What a command returns, and how that is printed for people or as JSON."""

import json
import math
import os
import shutil
import sys
import textwrap
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from graphmill.base import arrow
from graphmill.base.errors import printable
from graphmill.base.threads import spans
from graphmill.report.charts import shown

_ROWS_AT_ONCE = 1 << 15


@dataclass(frozen=True)
class Result:
    """`fields` is what --json prints. People get `lines`, or else the fields one per line.

    Pass a user's text through `printable` before it goes into `lines`. A long result is an Arrow
    table or column in `fields`, and blocks of lines in `lines`.
    """

    fields: dict[str, Any]
    lines: Iterable[str] | None = None
    exit_status: int = 0

    def print_json(self, **more: Any) -> None:
        _print(_json_pieces(self.fields | more), end="")

    def print_text(self) -> None:
        _print(_listed(_plain(self.fields)) if self.lines is None else self.lines)


def training_fields(history: Sequence[dict[str, Any]], seconds: float) -> dict[str, Any]:
    """What every command that trains reports. `seconds` includes reading and saving."""
    return {
        "epochs": len(history),
        "loss": history[-1]["loss"],
        "samples": sum(epoch["samples"] for epoch in history),
        "training_seconds": sum(epoch["seconds"] for epoch in history),
        "seconds": seconds,
    }


def partition_fields(settings: dict[str, Any]) -> dict[str, int]:
    """From the settings of a model that did not fit in memory."""
    names = ("partitions", "resident_partitions", "swaps")
    return {name: settings[name] for name in names if name in settings}


def scored_lines(pairs: Sequence[tuple[Any, float]]) -> Iterator[str]:
    """`scored_table` for a few ids and their scores."""
    import pyarrow as pa

    ids = arrow.from_strings([str(id) for id, _ in pairs])
    scores = arrow.from_numbers(np.array([score for _, score in pairs], float))
    return scored_table(pa.table({"id": ids, "score": scores}))


def scored_table(table: Any) -> Iterator[str]:
    """Columns of ids and then one of scores, aligned, as blocks of lines."""
    import pyarrow.compute as pc

    blocks = [block.columns for block in table.to_batches(_ROWS_AT_ONCE) if len(block)]
    widths = [
        [pc.max(pc.utf8_length(_printable(ids))).as_py() for ids in block[:-1]] for block in blocks
    ]
    widest = [max(column) for column in zip(*widths, strict=True)]
    for *ids, scores in blocks:
        cells = [pc.utf8_rpad(_printable(x), n + 2) for x, n in zip(ids, widest, strict=True)]
        ends, text = arrow.to_packed(arrow.joined(*cells, _four_decimals(scores), "\n"))
        yield text[ends[0] : ends[-1] - 1].tobytes().decode()


def _printable(ids: Any) -> Any:
    import pyarrow.compute as pc

    text = arrow.as_text(ids)
    odd = pc.invert(pc.utf8_is_printable(text))
    if not odd.true_count:
        return text
    escaped = arrow.from_strings([printable(id) for id in text.filter(odd).to_pylist()])
    return pc.replace_with_mask(text, odd, escaped)


def _four_decimals(scores: Any) -> Any:
    import pyarrow.compute as pc

    values = arrow.to_numbers(scores).astype(np.float64)
    if not (abs(values) < 1e14).all():
        return arrow.from_strings([f"{value:.4f}" for value in values])
    whole, part = np.divmod(np.rint(abs(values) * 1e4).astype(np.int64), 10_000)
    signs = arrow.take(arrow.from_strings(["", "-"]), np.signbit(values).view(np.uint8))
    return arrow.joined(signs, whole, ".", pc.utf8_lpad(arrow.as_text(part), 4, "0"))


def _json_pieces(fields: dict[str, Any]) -> Iterator[str]:
    """One object on one line. Arrow values become Python's only a block at a time."""
    yield "{"
    for number, (name, value) in enumerate(fields.items()):
        yield f"{', ' if number else ''}{json.dumps(name)}: "
        if not hasattr(value, "to_pylist"):
            yield json.dumps(_plain(value))
            continue
        yield "["
        for start, stop in spans(len(value), _ROWS_AT_ONCE):
            rows = value[start:stop].to_pylist()
            try:
                text = json.dumps(rows, allow_nan=False)
            except ValueError:
                text = json.dumps(_plain(rows))
            yield (", " if start else "") + text[1:-1]
        yield "]"
    yield "}\n"


def _listed(fields: dict[str, Any]) -> Iterator[str]:
    indent = max(map(len, fields), default=0) + 2
    for name, value in fields.items():
        line = name.ljust(indent) + printable(shown(value))
        if sys.stdout.isatty():
            width = max(shutil.get_terminal_size().columns, 2 * indent)
            line = textwrap.fill(line, width, subsequent_indent=" " * indent)
        yield line


def _print(lines: Iterable[str], end: str = "\n") -> None:
    encoding = sys.stdout.encoding or "utf-8"
    for line in lines:
        print(line.encode(encoding, "backslashreplace").decode(encoding), end=end)
    sys.stdout.flush()


def _plain(value: Any) -> Any:
    """The value in JSON's own types, which have no NaN."""
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, dict):
        return {str(key): _plain(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(each) for each in value]
    if isinstance(value, float) and not math.isfinite(value):
        return None
    return os.fspath(value) if isinstance(value, os.PathLike) else value
