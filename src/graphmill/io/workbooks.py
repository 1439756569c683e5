"""Reads an .xlsx sheet as the CSV that it would be saved as, less the rounding."""

import csv
import io
import itertools
import re
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

from graphmill.base.errors import printable, require
from graphmill.io.cells import written
from graphmill.io.columnar import library_faults
from graphmill.io.matrices import pick
from graphmill.io.parts import Opened

_ROWS_PER_BLOCK = 1 << 14


def sheet_blocks(opened: Opened, prefer: Sequence[str]) -> tuple[str, Iterator[bytes]]:
    """The name of the sheet to read, and its rows as blocks of comma-separated lines."""
    openpyxl = require("openpyxl", "excel")
    with library_faults(opened.name, "a workbook"), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # about styles and extensions
        book = openpyxl.load_workbook(opened.seekable(), read_only=True, data_only=True)
        opened.stack.callback(book.close)
        sheets = {sheet.title: sheet for sheet in book.worksheets}
        for sheet in sheets.values():
            sheet.reset_dimensions()  # some writers state them wrongly
        tables = [title for title, sheet in sheets.items() if _holds_a_table(sheet)]
        title = pick(opened, list(sheets) if opened.inner or not tables else tables, prefer)
    name = opened.name if len(sheets) == 1 else f"{opened.name}/{printable(title)}"
    return name, _blocks(name, sheets[title])


def _holds_a_table(sheet: Any) -> bool:
    rows = itertools.islice(sheet.iter_rows(values_only=True), 50)
    wide = sum(sum(value is not None for value in row) > 1 for row in rows)
    return sheet.sheet_state == "visible" and wide > 1


def _blocks(name: str, sheet: Any) -> Iterator[bytes]:
    rows, width = sheet.iter_rows(), 0
    with library_faults(name, "a workbook"):
        while some := [list(map(_text, row)) for row in itertools.islice(rows, _ROWS_PER_BLOCK)]:
            width = width or max(map(len, some))
            text = io.StringIO()
            lines = csv.writer(text, lineterminator="\n", quoting=csv.QUOTE_ALL)
            lines.writerows(row + [""] * (width - len(row)) for row in some)
            yield text.getvalue().encode(errors="replace")


def _text(cell: Any) -> str:
    text = written(cell.value).strip()
    if isinstance(cell.value, int) and re.fullmatch("00+", cell.number_format or ""):
        return text.zfill(len(cell.number_format))  # shown with leading zeros
    return text
