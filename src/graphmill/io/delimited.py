"""A block of delimited lines to columns.

Kernels read a block of plain numbers or plain cells, and Arrow any other. Arrow has no comments,
line numbers or rows of several widths, so a block with such lines is tidied first: only those
lines, and a file's sample, are cut into cells in Python.
"""

import contextlib
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from graphmill.base import arrow
from graphmill.base.arrays import Array
from graphmill.base.arrow import BLANKS
from graphmill.base.errors import quote
from graphmill.base.messages import counted
from graphmill.io.cells import WHOLE_FLOAT, CutColumn, as_trimmed_text, lengths_of
from graphmill.io.options import Field
from graphmill.io.sheet import ParsedRows
from graphmill.io.sources import count_lines
from graphmill.kernels import cpu

_NEWLINE, _SPACE, _QUOTE = b'\n "'
_QUOTED = rb'"(?:[^"]++|"")*+"'
_MARKED = re.compile(rb" *+[#%](.|\n)")
_PLAIN_LINE = re.compile(rb"(?:-?[0-9]++(?:\.[0-9]{1,14}+)?(?:[^0-9.\n]|(?=\n)))++\n")
_UNCLOSED = "a quote opens here and never closes"
_ZERO_BYTES = "it holds zero bytes, so the file may be damaged"
_POWERS = 10.0 ** np.arange(16)
# A smaller block, in bytes, would not repay compiling the kernels that cut cells.
WORTH_CUTTING = 1 << 16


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
    # Every line of the table's width is a row: one of empty cells too, or one that starts with #.
    every_row: bool = False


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
    if not (line := _MARKED.match(data, at)):
        return False
    among_numbers = dialect.numeric and (dialect.separator == " " or line[1].isdigit())
    return among_numbers or line[1] in b" \t#%\n"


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
        dialect = replace(dialect, separator="\x1f", header=header)
        data = data.replace(b"::", b"\x1f")
    # One byte is found many times as fast, and rows of numbers seldom hold a header's first.
    repeats = bool(dialect.header) and dialect.header[0] in data and dialect.header in data
    if not repeats and (rows := _plain_numbers(data, dialect, fields)):
        return rows
    import pyarrow as pa

    if dialect.separator == " " and b'"' not in data:
        data = _single_spaces(data)
        repeats = bool(dialect.header) and _single_spaces(dialect.header) in data
    if len(data) >= WORTH_CUTTING and not repeats and (rows := _plain_cells(data, dialect, fields)):
        return rows
    positions = sorted({field.position for field in fields})
    if not repeats and (lines := _lines_if_tidy(data, dialect.separator)) is not None:
        with contextlib.suppress(pa.ArrowInvalid):  # a row of another width
            return ParsedRows(_by_arrow(data, dialect, positions), lines)
    data, rows = _tidied(data, dialect)
    rows.columns = _by_arrow(data, dialect, positions)
    return rows


def _plain_numbers(data: bytes, dialect: Dialect, fields: list[Field]) -> ParsedRows | None:
    """Several times as fast as Arrow, which a file of numbers then never has to load."""
    if dialect.separator in "::-.0123456789" or not _PLAIN_LINE.match(data):
        return None
    shape = dialect.width, count_lines(data)
    if 2 * shape[0] * shape[1] > len(data) or any(each.kind in ("text", "any") for each in fields):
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


def _plain_cells(data: bytes, dialect: Dialect, fields: list[Field]) -> ParsedRows | None:
    """Faster than Arrow with the checks that it needs, and integers are never made text."""
    separator, width = dialect.separator, dialect.width
    if len(separator) > 1 or b"\0" in data or (separator == " " and (b"#" in data or b'"' in data)):
        return None
    text, edges = np.frombuffer(data, np.uint8), np.empty(len(data) + 8, np.int32)
    # The first lines spare most blocks that are not plain a pass over all of them.
    for some in (text[: data.find(b"\n", 1 << 14) + 1 or None], text):
        if not (rows := cpu.text.plain_cells(some, ord(separator), width, edges)):
            return None
    columns, packed = dict[int, Any](), np.empty(len(data), np.uint8)
    # A column that has two fields is text, which serves any.
    uses = Counter(field.position for field in fields)
    for field in fields:
        at, is_float = field.position, field.kind.startswith("float")
        if field.kind == "any" and uses[at] == 1:
            columns[at] = CutColumn(text, edges, width, at, rows)
            continue
        columns[at] = np.empty(rows, np.float64 if is_float else np.int64)
        cells, gaps = (text, edges[at:], width), is_float and field.missing
        is_text = field.kind == "text" or uses[at] > 1
        if is_text or not cpu.text.column_integers(*cells, gaps, columns[at]):
            cpu.text.column_text(*cells, offsets := np.empty(rows + 1, np.int64), packed)
            columns[at] = arrow.from_packed(offsets, packed[: offsets[-1]].copy())
    return ParsedRows(columns, np.arange(rows))


def _single_spaces(data: bytes) -> bytes:
    data = data.replace(b"\t", b" ")
    text = np.frombuffer(data, np.uint8)
    blank = text <= _SPACE
    if not (blank[0] or (blank[1:] & blank[:-1]).any()):
        return data
    for step in (1, -1):  # spaces after a space or a newline, then those before one
        text = text[~((text == _SPACE) & np.roll((text == _SPACE) | (text == _NEWLINE), step))]
    return text.tobytes()


def _lines_if_tidy(data: bytes, separator: str) -> Array | None:
    """The lines on which rows start, if Arrow can read the block as it is."""
    import pyarrow.compute as pc

    if len(separator) > 1 or b"\0" in data or (separator == " " and b"#" in data):
        return None
    text = np.frombuffer(data, np.uint8)
    ends = np.flatnonzero(text == _NEWLINE)
    starts = np.append(0, ends + 1)
    is_row = text[starts[:-1]] != _NEWLINE
    if b'"' in data:
        # Quotes must come in pairs around whole cells. A doubled one closes and opens again.
        quotes, edges = np.flatnonzero(text == _QUOTE), np.zeros(256, bool)
        edges[[_NEWLINE, _QUOTE, ord(separator)]] = True
        outside = np.append(text[quotes[::2] - 1], text[quotes[1::2] + 1])
        if len(quotes) % 2 or not edges[outside].all():
            return None
        within = np.searchsorted(quotes, ends[:-1]) % 2 == 1
        if separator == " " and (within.any() or _single_spaces(data) != data):
            return None
        is_row[1:] &= ~within
    lines = np.flatnonzero(is_row)
    first = text[starts[lines] + (text[starts[lines]] == _QUOTE)]
    # Comments, and rows of blanks. In UTF-8 a no-break space starts with 0xC2.
    if len(doubtful := lines[(first <= ord("%")) | (first == ord(separator)) | (first == 0xC2)]):
        no_row = rf'^ *[#%]|^["{BLANKS}\x{ord(separator):02x}]*\n'
        some = arrow.take(arrow.from_packed(starts, data), doubtful)
        if pc.any(pc.match_substring_regex(some, no_row)).as_py():
            return None
    return lines


def _simple_rows(dialect: Dialect, names: list[str] | None) -> re.Pattern[bytes]:
    """Matches a run of lines that need no tidying."""
    if dialect.separator == "::":
        return re.compile(b"")
    mark = rb"\x%02x" % ord(dialect.separator)
    cell = rb'(?:"(?:[^"\n\0]|"")*+"| *+[^"\n\0%b][^\n\0%b]*+| *+)' % (mark, mark)
    if dialect.separator == " ":
        cell = rb'(?:"(?:[^"\n\0]|"")++"|[^"# \t\n\0][^ \t\n\0]*+)'
    no_row = rb' *[#%%]|["\t \xc2\xa0%b]*\n' % mark
    if names:
        no_row += rb'|[ "]*+%b[ "]*+[%b\n]' % (re.escape(names[0].encode()), mark)
    return re.compile(
        rb"(?:(?!%b)%b(?:%b%b){%d}\n)*+" % (no_row, cell, mark, cell, dialect.width - 1)
    )


def _tidied(data: bytes, dialect: Dialect) -> tuple[bytes, ParsedRows]:
    """Only the rows of the right width, as Arrow reads them; and their lines and the faults."""
    names = cells_at(dialect.header, 0, dialect.separator)[0] if dialect.header else None
    simple_rows, rows = _simple_rows(dialect, names), ParsedRows({}, np.empty(0))
    pieces, lines, at, line, every_row = [], list[int](), 0, 0, dialect.every_row
    while at < len(data):
        if (end := simple_rows.match(data, at).end()) > at:  # type: ignore[union-attr]
            pieces.append(data[at:end])
            lines += range(line, line + data.count(b"\n", at, end))
        elif is_comment(data, at, dialect) and not (every_row and could_be_row(data, at, dialect)):
            end, rows.comments = data.index(b"\n", at) + 1, rows.comments + 1
        else:
            cells, end = cells_at(data, at, dialect.separator)
            if cells is None:
                rows.unreadable[line] = _UNCLOSED
            elif (any(cells) or (every_row and len(cells) == dialect.width)) and cells != names:
                cells = fitted(cells, dialect)
                fits = len(cells) == dialect.width
                worded = dialect.numeric and not "".join(cells[1:2])[:1].isdigit()
                if _MARKED.match(data, at) and ((worded and not every_row) or not fits):
                    rows.comments += 1
                elif not fits or data.find(b"\0", at, end) >= 0:
                    rows.first_is_long |= len(cells) > dialect.width and not rows.unreadable
                    rows.unreadable[line] = _fault(data[at : end - 1], len(cells), dialect.width)
                else:
                    quoted = ('"' + cell.replace('"', '""') + '"' for cell in cells)
                    pieces.append(dialect.separator[0].join(quoted).encode() + b"\n")
                    lines.append(line)
                    if _MARKED.match(data, at) and (worded or is_comment(data, at, Dialect(""))):
                        rows.like_comments.append(line)
        at, line = end, line + data.count(b"\n", at, end)
    rows.lines = np.array(lines, np.int64)
    return b"".join(pieces), rows


def could_be_row(data: bytes, at: int, dialect: Dialect) -> bool:
    """Whether a line that looks like a comment has the table's width. Where blanks part the
    columns, any remark may have it by chance, so a mark that stands alone is no cell."""
    cells = cells_at(data, at, dialect.separator)[0]
    if not cells or not any(cells) or (dialect.separator == " " and not cells[0].strip("#%")):
        return False
    return len(fitted(cells, dialect)) == dialect.width


def _fault(row: bytes, cells: int, width: int) -> str:
    if b"\0" in row:
        return _ZERO_BYTES
    text = row[:200].decode(errors="ignore").replace("\x1f", "::").replace("\t", " ")
    return f"{quote(text)} has {counted(cells, 'column')}, but the others have {width}"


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
        # As one block, quotes may hold line breaks without the slow `newlines_in_values`.
        csv.ParseOptions(delimiter=dialect.separator[0], quote_char='"' if b'"' in data else False),
        csv.ConvertOptions(
            column_types=dict.fromkeys(wanted, pa.large_string()),
            include_columns=wanted,
            check_utf8=False,
        ),
    )
    return dict(zip(positions, map(arrow.whole, table.columns), strict=True))


def words_of(data: bytes, dialect: Dialect) -> tuple[Any, ParsedRows]:
    """Every cell that is not empty, of rows of any length; and the line of each."""
    import pyarrow.compute as pc

    separator, rows = dialect.separator, ParsedRows({}, np.empty(0))
    if any(mark in data for mark in (b'"', b"\0", b"#", b"\n%", b" %")) or data[:1] == b"%":
        lines, separator = data.split(b"\n"), "\0"
        for number, line in enumerate(lines):
            cells = cells_at(line + b"\n", 0, dialect.separator)[0]
            if is_comment(line + b"\n", 0, dialect):
                cells, rows.comments = [], rows.comments + 1
            elif cells is None or b"\0" in line:
                cells, rows.unreadable[number] = [], _ZERO_BYTES if cells else _UNCLOSED
            lines[number] = separator.join(cells).encode()
        data = b"\n".join(lines)
    data = data.replace(b"\t", b" ") if separator == " " else data
    text = pc.split_pattern(arrow.from_packed(np.array([0, len(data)]), data), "\n").flatten()
    lists = pc.split_pattern(text, separator)
    filled = lengths_of(words := as_trimmed_text(lists.flatten())) > 0
    rows.lines = arrow.to_numbers(pc.list_parent_indices(lists))[filled]
    return words.filter(arrow.from_numbers(filled)), rows


def parse_lists(data: bytes, dialect: Dialect, fields: list[Field]) -> ParsedRows:
    """Rows of `key value value ...`, as a column of keys and one of values."""
    import pyarrow.compute as pc

    words, rows = words_of(data, dialect)
    is_key = np.diff(rows.lines, prepend=-1) > 0
    keys = pc.replace_substring_regex(words.filter(arrow.from_numbers(is_key)), "(.):$", r"\1")
    owners = np.cumsum(is_key)[~is_key] - 1
    rows.columns = {0: arrow.take(keys, owners), 1: words.filter(arrow.from_numbers(~is_key))}
    rows.lines = rows.lines[~is_key]
    if len(alone := np.flatnonzero(np.bincount(owners, minlength=len(keys)) == 0)):
        rows.lone_keys = pc.replace_substring_regex(arrow.take(keys, alone), WHOLE_FLOAT, r"\1")
    return rows
