"""A block of delimited lines to columns.

Arrow parses the block. It has no comments, line numbers or rows of several widths, so a block with
such lines is tidied first: only those lines, and a file's sample, are cut into cells in Python.
"""

import contextlib
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from graphmill.base import arrow
from graphmill.base.arrays import Array
from graphmill.base.errors import quote
from graphmill.base.messages import counted
from graphmill.io.cells import BLANKS, as_trimmed_text, lengths_of
from graphmill.io.options import Field
from graphmill.io.sheet import ParsedRows
from graphmill.io.sources import count_lines
from graphmill.kernels import cpu

_NEWLINE, _SPACE = ord("\n"), ord(" ")
_QUOTED = rb'"(?:[^"]++|"")*+"'
_POWERS = 10.0 ** np.arange(16)


@dataclass(frozen=True)
class Dialect:
    # A space stands for any run of spaces and tabs.
    separator: str
    width: int = 0
    # Rows end in a separator, which some may lack.
    padded: bool = False
    # The first column holds numbers, so a line that starts with #5 is a comment.
    numeric: bool = False
    # The header's line, which joined files repeat.
    header: bytes = b""


def cells_at(data: bytes, at: int, separator: str) -> tuple[list[str] | None, int]:
    """The row that starts at `at`, and where it ends. It is None if a quote never closes."""
    end = data.index(b"\n", at) + 1
    line = data[at : end - 1].decode()
    if separator == " ":
        line = re.sub(r"[ \t]#[ \t].*", "", line) if '"' not in line else line
        found = re.findall(r'"((?:[^"]++|"")*+)"(?![^ \t])|([^ \t]+)', line)
        return [(bare or quoted.replace('""', '"')).strip(BLANKS) for quoted, bare in found], end
    if '"' not in line:
        return [cell.strip(BLANKS) for cell in line.split(separator)], end
    cells, mark = [], re.escape(separator).encode()
    pattern = re.compile(rb' *+(?:(%b) *+|(?!(?!%b)")(.*?))(%b|\n)' % (_QUOTED, _QUOTED, mark))
    while cell := pattern.match(data, at):
        text = cell[1][1:-1].replace(b'""', b'"') if cell[1] else cell[2]
        cells.append(text.decode().strip(BLANKS))
        at = cell.end()
        if cell[3] == b"\n":
            return cells, at
    return None, end


def is_comment(data: bytes, at: int, dialect: Dialect) -> bool:
    """Whether the line cannot be a row whose id starts with # or %, such as #python."""
    if not dialect.numeric:
        after = rb"[ \t#%\n]"
    else:
        after = rb"" if dialect.separator == " " else rb"[ \t#%\n0-9]"
    return bool(re.compile(rb" *+[#%]" + after).match(data, at))


def rows_of(data: bytes, dialect: Dialect) -> Iterator[tuple[list[str], int, int]]:
    """Each row that can be read and is not blank, with where it starts and ends."""
    at = 0
    while at < len(data):
        if is_comment(data, at, dialect):
            at = data.index(b"\n", at) + 1
            continue
        cells, end = cells_at(data, at, dialect.separator)
        if cells and any(cells):
            yield cells, at, end
        at = end


def open_row(data: bytes, separator: str) -> int:
    """Where the row starts whose quote is still open at the end; the length, if none does."""
    marks = re.escape(separator[0]).encode()
    cell = rb'(?: *+%b[^\n%b]*+|(?! *+")[^\n%b]*+)' % (_QUOTED, marks, marks)
    rows = rb'(?:[^"\n]*+\n|[#%%] [^\n]*+\n|%b(?:%b%b)*+\n)*+' % (cell, marks, cell)
    return re.match(rows, data).end()  # type: ignore[union-attr]


def parse_table(data: bytes, dialect: Dialect, fields: list[Field]) -> ParsedRows:
    if dialect.separator == "::" and b'"' not in data and b"\x1f" not in data:
        header = dialect.header.replace(b"::", b"\x1f")
        dialect = Dialect("\x1f", dialect.width, dialect.padded, dialect.numeric, header)
        data = data.replace(b"::", b"\x1f")
    repeats = bool(dialect.header) and dialect.header in data
    if not repeats and (rows := _plain_numbers(data, dialect, fields)):
        return rows
    import pyarrow as pa

    if dialect.separator == " " and b'"' not in data:
        data = _single_spaces(data)
        repeats = bool(dialect.header) and _single_spaces(dialect.header) in data
    positions = sorted({field.position for field in fields})
    if not repeats and (lines := _lines_if_tidy(data, dialect.separator)) is not None:
        with contextlib.suppress(pa.ArrowInvalid):  # a row of another width
            return ParsedRows(_by_arrow(data, dialect, positions), lines)
    data, rows = _tidied(data, dialect)
    rows.columns = _by_arrow(data, dialect, positions)
    return rows


def _plain_numbers(data: bytes, dialect: Dialect, fields: list[Field]) -> ParsedRows | None:
    """Over twice as fast as Arrow, which a file of numbers then never has to load."""
    if len(dialect.separator) > 1 or not re.match(rb"(?:-?[0-9][0-9.]*+[^0-9\n]?)++\n", data):
        return None
    shape = dialect.width, count_lines(data)
    if 2 * shape[0] * shape[1] > len(data) or any(each.kind == "text" for each in fields):
        return None
    digits, places = np.empty(shape, np.int64), np.zeros(shape, np.uint8)
    text = np.frombuffer(data, np.uint8)
    if not cpu.text.plain_numbers(text, ord(dialect.separator), digits, places):
        return None
    columns = {field.position: digits[field.position] for field in fields}
    for field in fields:
        if places[at := field.position].any():
            if field.kind == "id":
                return None
            columns[at] = digits[at] / _POWERS[places[at]]
    return ParsedRows(columns, np.arange(shape[1]))


def _single_spaces(data: bytes) -> bytes:
    text = np.frombuffer(data.replace(b"\t", b" "), np.uint8)
    for step in (1, -1):  # spaces after a space or a newline, then those before one
        extra = (text == _SPACE) & np.roll((text == _SPACE) | (text == _NEWLINE), step)
        text = text[~extra] if extra.any() else text
    return text.tobytes()


def _simple_cell(separator: str) -> str:
    """A cell that Arrow reads as `cells_at` does, in a pattern for both Python and Arrow."""
    mark = f"\\x{ord(separator[0]):02x}"
    if separator == " ":
        return r'(?:"(?:[^"\n\x00]|"")+"|[^"# \t\n\x00][^ \t\n\x00]*)'
    return rf'(?:"(?:[^"\n\x00]|"")*"| *[^" \n\x00{mark}][^\n\x00{mark}]*| *)'


def _lines_if_tidy(data: bytes, separator: str) -> Array | None:
    """The lines that hold rows, if Arrow can read the block as it is."""
    import pyarrow.compute as pc

    if len(separator) > 1 or b"\0" in data or (separator == " " and b"#" in data):
        return None
    text = np.frombuffer(data, np.uint8)
    starts = np.append(0, np.flatnonzero(text == _NEWLINE) + 1)
    first, lines = text[starts[:-1]], arrow.from_packed(starts, data)
    mark, cell = f"\\x{ord(separator):02x}", _simple_cell(separator)
    doubtful = (first <= ord("%")) | (first == ord(separator)) | (first == 0xC2)
    if (doubtful := np.flatnonzero(doubtful & (first != _NEWLINE))).size:
        no_row = rf'^ *[#%]|^["{BLANKS}{mark}]*\n'
        if pc.any(pc.match_substring_regex(arrow.take(lines, doubtful), no_row)).as_py():
            return None
    simple = rf"^(?:{cell}(?:{mark}{cell})*)?\n"
    if b'"' in data and not pc.all(pc.match_substring_regex(lines, simple)).as_py():
        return None
    return np.flatnonzero(first != _NEWLINE)


def _tidied(data: bytes, dialect: Dialect) -> tuple[bytes, ParsedRows]:
    """Only the rows of the right width, as Arrow reads them; and their lines and the faults."""
    separator, width = dialect.separator, dialect.width
    mark, cell = f"\\x{ord(separator[0]):02x}", _simple_cell(separator)
    names = cells_at(dialect.header, 0, separator)[0] if dialect.header else None
    no_row = rf' *[#%]|["\t \xc2\xa0{mark}]*\n' + ("|" if separator == "::" else "")
    no_row += "".join(
        rf'|"?{re.escape(name.encode().decode("latin-1"))}' for name in (names or [])[:1]
    )
    row = rf"(?!{no_row}){cell}(?:{mark}{cell}){{{width - 1}}}\n"
    simple_rows = re.compile(f"(?:{row})*+".encode("latin-1"))
    pieces, lines, rows, at, line = [], list[int](), ParsedRows({}, np.empty(0)), 0, 0
    while at < len(data):
        if (end := simple_rows.match(data, at).end()) > at:  # type: ignore[union-attr]
            pieces.append(data[at:end])
            lines += range(line, line + data.count(b"\n", at, end))
        elif is_comment(data, at, dialect):
            end, rows.comments = data.index(b"\n", at) + 1, rows.comments + 1
        else:
            cells, end = cells_at(data, at, separator)
            if cells is None:
                rows.unreadable[line] = "a quote opens here and never closes"
            elif data.find(b"\0", at, end) >= 0:
                rows.unreadable[line] = "it holds zero bytes, so the file may be damaged"
            elif any(cells) and cells != names:
                cells = fitted(cells, dialect)
                marked = data[at:end].lstrip(b" ").startswith((b"#", b"%"))
                worded = dialect.numeric and not "".join(cells[1:2])[:1].isdigit()
                if marked and (len(cells) != width or worded):
                    rows.comments += 1
                elif len(cells) != width:
                    shown = quote(
                        data[at : end - 1][:200]
                        .decode(errors="ignore")
                        .replace("\x1f", "::")
                        .replace("\t", " ")
                    )
                    count = counted(len(cells), "column")
                    rows.unreadable[line] = f"{shown} has {count}, but the others have {width}"
                else:
                    quoted = ('"' + cell.replace('"', '""') + '"' for cell in cells)
                    pieces.append(separator[0].join(quoted).encode() + b"\n")
                    lines.append(line)
        at, line = end, line + data.count(b"\n", at, end)
    rows.lines = np.array(lines, np.int64)
    return b"".join(pieces), rows


def fitted(cells: list[str], dialect: Dialect) -> list[str]:
    """The row at the table's width, if it differs only in empty cells at its end."""
    width = dialect.width
    if (
        len(cells) < width
        and dialect.numeric
        and dialect.separator == "\t"
        and cells[0][:1].isdigit()
    ):
        cells = " ".join(cells).split() if " " in "".join(cells) else cells  # spaces for a tab
    if dialect.padded and len(cells) == width - 1:
        return [*cells, ""]
    return cells if any(cells[width:]) else cells[:width]


def _by_arrow(data: bytes, dialect: Dialect, positions: list[int]) -> dict[int, Any]:
    import pyarrow as pa
    from pyarrow import csv

    # Arrow refuses an empty block, and would drop a byte-order mark at the start of one.
    data, wanted = b"\n" + data, [str(at) for at in positions]
    names = [str(at) for at in range(dialect.width)]
    table = csv.read_csv(
        pa.BufferReader(data),
        csv.ReadOptions(column_names=names, use_threads=False, block_size=len(data) + 1),
        csv.ParseOptions(delimiter=dialect.separator[0], newlines_in_values=True),
        csv.ConvertOptions(
            column_types=dict.fromkeys(wanted, pa.large_string()),
            include_columns=wanted,
            check_utf8=False,
        ),
    )
    return dict(zip(positions, map(arrow.whole, table.columns), strict=True))


def words_of(data: bytes, dialect: Dialect) -> tuple[Any, Array]:
    """Every cell that is not empty, of rows of any length, and the line of each."""
    import pyarrow.compute as pc

    if b'"' in data or b"#" in data or b"%" in data:
        rows = list(rows_of(data, dialect))
        words = arrow.from_strings([cell for cells, _, _ in rows for cell in cells])
        ends = np.flatnonzero(np.frombuffer(data, np.uint8) == _NEWLINE)
        lines = np.searchsorted(ends, [start for _, start, _ in rows])
        lines = np.repeat(lines, np.array([len(cells) for cells, _, _ in rows], int))
    else:
        data = data.replace(b"\t", b" ") if dialect.separator == " " else data
        text = pc.split_pattern(arrow.from_packed(np.array([0, len(data)]), data), "\n").flatten()
        lists = pc.split_pattern(text, dialect.separator)
        words = as_trimmed_text(lists.flatten())
        lines = arrow.to_numbers(pc.list_parent_indices(lists))
    filled = lengths_of(words) > 0
    return words.filter(arrow.from_numbers(filled)), lines[filled]


def parse_lists(data: bytes, dialect: Dialect, fields: list[Field]) -> ParsedRows:
    """Rows of `key value value ...`, as a column of keys and one of values."""
    import pyarrow.compute as pc

    words, lines = words_of(data, dialect)
    is_key = np.diff(lines, prepend=-1) > 0
    keys = pc.replace_substring_regex(words.filter(arrow.from_numbers(is_key)), "(.):$", r"\1")
    owners = np.cumsum(is_key)[~is_key] - 1
    columns = {0: arrow.take(keys, owners), 1: words.filter(arrow.from_numbers(~is_key))}
    alone = np.flatnonzero(np.bincount(owners, minlength=len(keys)) == 0)
    lone_keys = arrow.take(keys, alone) if len(alone) else None
    return ParsedRows(columns, lines[~is_key], lone_keys=lone_keys)
