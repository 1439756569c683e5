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

from graphmill.base.errors import printable
from graphmill.evaluation.charts import shown


@dataclass(frozen=True)
class Result:
    """`fields` is what --json prints. People get `lines`, or else the fields one per line.

    Pass a user's text through `printable` before it goes into `lines`.
    """

    fields: dict[str, Any]
    lines: Iterable[str] | None = None
    exit_status: int = 0

    def print_json(self, **more: Any) -> None:
        _print([json.dumps(_plain(self.fields | more))])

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


def scored_lines(rows: Sequence[Sequence[Any]]) -> Iterator[str]:
    """Rows of ids and then a score, in aligned columns."""
    cells = [[printable(id) for id in row[:-1]] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for ids, row in zip(cells, rows, strict=True):
        yield "  ".join([*map(str.ljust, ids, widths), f"{row[-1]:.4f}"])


def _listed(fields: dict[str, Any]) -> Iterator[str]:
    indent = max(map(len, fields), default=0) + 2
    for name, value in fields.items():
        line = name.ljust(indent) + printable(shown(value))
        if sys.stdout.isatty():
            width = max(shutil.get_terminal_size().columns, 2 * indent)
            line = textwrap.fill(line, width, subsequent_indent=" " * indent)
        yield line


def _print(lines: Iterable[str]) -> None:
    encoding = sys.stdout.encoding or "utf-8"
    for line in lines:
        print(line.encode(encoding, "backslashreplace").decode(encoding))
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
