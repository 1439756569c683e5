"""Guesses a delimited file's separator, title rows and header, by the rules in docs/files.md."""

import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace

from graphmill.base.errors import InputError, option
from graphmill.base.messages import counted
from graphmill.io import headers
from graphmill.io.cells import is_number, is_value
from graphmill.io.delimited import (
    Dialect,
    cells_at,
    could_be_row,
    fitted,
    parse_lists,
    parse_table,
    rows_of,
)
from graphmill.io.options import MAX_COLUMNS, SEPARATORS, Field, ReadOptions, Role, SourceInfo
from graphmill.io.roles import is_header
from graphmill.io.sheet import ParsedRows
from graphmill.io.sources import TextBlock

SAMPLE_ROWS = 1000
_SAMPLE_BYTES = 1 << 18
_TITLE_ROWS = 30
# Blank lines, and comments that cannot be a row whose id starts with # or %.
_COMMENTS = re.compile(
    rb"(?:\s*+%+ ?(?i:MatrixMarket)[^\n]*+\n(?:[ \t]*+(?:%[^\n]*+)?\n)*+)?"
    rb"(?:[ \t]*+(?:[#%](?:(?:[ \t#%!=*-]|a?sym |bip )[^\n]*+)?)?\n)*+"
)
_DESCRIBED = {mark: f"{name}-separated" for name, mark in SEPARATORS.items()}

Rows = list[list[str]]


@dataclass
class Layout:
    dialect: Dialect
    facts: SourceInfo
    # Where the rows start, in bytes.
    start: int = 0
    names: list[str] | None = None
    width: int = 0
    sample: Rows = field(default_factory=list)
    # A block goes through these three. `carry` runs in order, and hands on what a later block
    # needs of the earlier. `rewrite` keeps every line in its place.
    carry: Callable[[Iterator[TextBlock]], Iterator[TextBlock]] | None = None
    rewrite: Callable[[bytes], bytes] | None = None
    parse: Callable[[bytes, Dialect, list[Field]], ParsedRows] = parse_table
    declared_rows: int | None = None
    # Whether a negative third column takes an edge away.
    has_removals: bool = False


@dataclass(frozen=True)
class Hints:
    reading: ReadOptions
    roles: Sequence[Role] = ()
    lists: bool | None = False
    # The caller's setting for `lists`, if it has one, for messages to name.
    lists_option: str | None = None
    # The first part's layout, which a later part is expected to share.
    like: Layout | None = None
    # Whether lines of features are expected, so that `1:5 3:2` is no pair of ids.
    features: bool = False
    # As in `Dialect`.
    every_row: bool = False


@dataclass(frozen=True)
class FirstLines:
    """A file's opening comments, and the lines after them."""

    name: str
    comments: list[str]
    body: bytes
    hints: Hints


def after_comments(data: bytes) -> int:
    return _COMMENTS.match(data).end()  # type: ignore[union-attr]


def first_lines(head: bytes, start: int, hints: Hints) -> bytes:
    end = start
    for line in range(40 if hints.like else SAMPLE_ROWS):
        if end == len(head) or (end - start > _SAMPLE_BYTES and line >= 8):
            break
        end = head.index(b"\n", end) + 1
    return head[start:end]


def sample_of(body: bytes, dialect: Dialect) -> Rows:
    rows = (fitted(cells, dialect) for cells, _, _ in rows_of(body, dialect))
    return [row for row in rows if len(row) == dialect.width]


def of_table(first: FirstLines) -> Layout:
    """A layout of width 0 has no rows."""
    separator = first.hints.reading.separator or _separator(first.body, first.hints)
    layout = _with_separator(first, separator)
    if separator == " " and (joined := _join_clocks(first.body)) != first.body:
        # A date and its time of day are one cell, unless a header names them apart.
        other = _with_separator(replace(first, body=joined), separator)
        layout = replace(other, rewrite=_join_clocks) if other.sample else layout
    if layout.width > MAX_COLUMNS:
        raise InputError(
            f"{first.name} has {layout.width:,} columns, and the limit is {MAX_COLUMNS:,}. "
            "Check that it has one row to a line."
        )
    if layout.names is None and first.comments and first.hints.reading.header is not False:
        # NumPy and SNAP write the header as a last comment.
        line = first.comments[-1].lstrip("#% \t").encode() + b"\n"
        for mark in (separator, " ", ",") if layout.parse is parse_table else ():
            names = cells_at(line, 0, mark)[0] or []
            if len(names) == layout.width and _named_roles(names, first.hints) >= 2:
                return replace(layout, names=names)
    return layout


def with_every_row(found: Layout, head: bytes, hints: Hints) -> Layout:
    """Without a header, the opening comments that have the table's width are its first rows."""
    if not found.width and (like := hints.like):  # a part may hold nothing else
        found = replace(found, dialect=like.dialect, width=like.dialect.width)
    found = replace(found, dialect=replace(found.dialect, every_row=True))
    if found.names or found.parse is not parse_table or found.start != after_comments(head):
        return found
    for line in re.finditer(rb"[^\n]*+\n", head[: found.start]):
        if could_be_row(line[0], 0, found.dialect) and not _is_remark(line[0], found):
            return replace(found, start=line.start())
    return found


def _is_remark(line: bytes, found: Layout) -> bool:
    """Whether it has a word above numbers, as NumPy's header has."""
    cells = cells_at(line, 0, found.dialect.separator)[0] or []
    columns = list(zip(cells, *found.sample[:200], strict=False))[1:64]
    return any(
        headers.kind_of([cell]) == "text" and headers.kind_of(below) not in ("text", "empty")
        for cell, *below in columns
    )


def _join_clocks(data: bytes) -> bytes:
    return re.sub(rb"(?<=\d\d[-/.]\d\d) (?=\d\d:\d\d)|(?<=[-/.]\d{4}) (?=\d\d:\d\d)", b"T", data)


def _later(rows: Rows) -> Rows:
    """The earlier rows may be titles."""
    return rows[len(rows) // 2 :] if len(rows) >= 6 else rows


def _separator(body: bytes, hints: Hints) -> str:
    evenness, cut = {}, {}
    marks = [mark for mark in SEPARATORS.values() if mark.encode() in body]
    marks += [" "] if "\t" in marks and " " not in marks else []
    if len(marks) == 1:
        return marks[0]
    if b'"' not in body:  # else a row may span lines
        body = b"".join(body.splitlines(keepends=True)[-200:])
    for mark in marks:
        rows = _later([cells for cells, _, _ in rows_of(body, Dialect(mark))])
        widths = Counter(len(row) for row in rows if len(row) > 1)
        if widths and 3 * widths.total() >= len(rows):
            width, count = widths.most_common(1)[0]
            like = hints.like and hints.like.dialect
            if like and like.separator == mark and like.width in (0, width):
                return mark
            evenness[mark] = (count + widths.total()) / len(rows)
            cut[mark] = [row[:40] for row in rows if len(row) == width]
    # 1. It cuts most rows evenly.
    likely = [mark for mark in evenness if evenness[mark] >= 0.6 * max(evenness.values())]
    # 2. It is not within an id that comes in both of the first columns: std::map std::less.
    for mark in likely.copy():
        ids = (
            {row[0] for row in cut[mark]} & {row[1] for row in cut[mark]} if mark in likely else ()
        )
        likely = [each for each in likely if each == mark or all(each not in x[1:-1] for x in ids)]

    def merit(mark: str) -> tuple[float, ...]:
        rows = cut[mark][len(cut[mark]) > 1 :][-20:]
        cells = [cell for row in rows for cell in row if cell]
        values = sum(is_value(cell) and " " not in cell for cell in cells)
        commas = mark == " " and any("," in cell for cell in cells)
        return (
            # 3. Blanks, if the commas are decimal: a b 0,5.
            commas and b"\t" not in body and all(map(_has_decimal_commas, rows)),
            # 4. It leaves only numbers and dates.
            values == len(cells) and not commas,
            # 5. Anything before blanks; then the most even, a tab, and the most numbers.
            mark != " ",
            round(evenness[mark], 1),
            mark == "\t",
            values / len(rows),
        )

    return max(likely, key=merit, default=" " if hints.lists else "\t")


def _has_decimal_commas(row: list[str]) -> bool:
    numbers = all(is_number(cell) for cell in row[2:] if "," in cell)
    return len(row) >= 3 and numbers and not re.search("[,;|]", row[0] + row[1])


def _extent(row: list[str]) -> int:
    return len(row) - next((at for at, cell in enumerate(reversed(row)) if cell), len(row))


def _named_roles(row: list[str], hints: Hints) -> int:
    return sum(any(headers.rank(cell, role) for cell in row[:64]) for role in hints.roles)


def _with_separator(first: FirstLines, separator: str) -> Layout:
    body, hints, like = first.body, first.hints, first.hints.like
    facts = SourceInfo(_DESCRIBED.get(separator, "delimited"))
    if not (found := list(rows_of(body, Dialect(separator)))):
        # An open quote is left for the parser to report, with its line.
        width = (like.width if like else 2) if b'"' in body else 0
        return Layout(Dialect(separator, width), facts, width=width)
    rows = [cells for cells, _, _ in found]
    data = [row for row in rows if not row[0].startswith(("#", "%"))] or rows
    numeric = all(re.match(r"-?[0-9]+(:?$| +[0-9])", row[0]) for row in data[len(data) // 2 :])
    widths = Counter(map(len, _later(data)))
    width = max(widths, key=lambda count: (count > 1, widths[count]))
    titles, named = _top(first.name, rows, width, numeric, hints)
    if titles:
        facts.remarks.append(f"{counted(titles, 'title row')} skipped")
    start = found[titles + named - 1][2] if titles + named else 0
    below = [row for row in rows[titles + named :] if not (named and row == rows[titles])]
    below = [row for row in below if not (numeric and row[0].startswith(("#", "%")))]
    if lists := _as_lists(first, below, Dialect(separator, numeric=numeric), named):
        facts.format, facts.shape_of_rows = "lists", "lists"
        return replace(lists, start=start, facts=facts)
    if like and like.dialect.width in map(len, below) and len(below) < 6:
        width = like.dialect.width
    names, header = None, b""
    if named:
        names = _fitted_names([cell.lstrip("#% ") for cell in rows[titles]], below, width)
        width, header = len(names), body[found[titles][1] : start]
    full = [row for row in below if len(row) == width]
    padded = width > 1 and bool(full) and not any(row[-1] for row in [*full, names or [""]])
    dialect = Dialect(separator, width, padded, numeric, header)
    sample = [[*row, ""][:width] for row in below if len(row) + padded >= width >= _extent(row)]
    return Layout(dialect, facts, start, names, width, sample)


def _top(name: str, rows: Rows, width: int, numeric: bool, hints: Hints) -> tuple[int, bool]:
    """How many title rows there are, and whether a header follows them."""
    said, like = hints.reading.header, hints.like
    # Titles and the header lie above the first row with two numbers.
    valued = (sum(map(is_value, row[:64])) >= 2 and len(row) == width for row in rows[:_TITLE_ROWS])
    top = rows[: 1 + next((at for at, found in enumerate(valued) if found), _TITLE_ROWS)]
    fullest = max(sum(map(bool, row)) for row in _later(rows[:200]))

    def is_wide(row: list[str]) -> bool:
        if numeric and row[0].startswith(("#", "%")) and _named_roles(row, hints) < 2:
            return len(row) == width and len({*map(len, _later(rows))}) < 3  # else a comment
        filled = sum(map(bool, row)) >= max(min(2, width), min(width, fullest) - 1)
        return filled and (len(row) >= width - 1 or _named_roles(row, hints) >= 2)

    wide = [at for at, row in enumerate(top) if is_wide(row)]
    if like and like.names and said is not False:
        names = {"", *map(headers.key, like.names)}
        for at, row in enumerate(top[: 1 + min(wide, default=0)]):
            if {"", *map(headers.key, row)} == names:
                return at, True
    for at in _header_places(top, wide, hints) if said is not False else ():
        below = [row for row in rows[at + 1 : at + 200] if len(row) == width]
        if like and not like.names and _named_roles(top[at], hints) < 2:
            break
        if (said and not like) or is_header(name, top[at], below, hints.roles, bool(said)):
            return at, True
    # Without a header, only words above rows of numbers are surely a title.
    for at, row in enumerate(top):
        whole = any(re.fullmatch("-?[0-9]+:?", cell) for cell in row[:width])
        is_row = len(row) == width and (hints.every_row or _extent(row) == width)
        if not numeric or whole or is_row:
            return at, False
    return 0, False


def _header_places(top: Rows, wide: list[int], hints: Hints) -> list[int]:
    """A row that names two roles; else the first that is about as wide as the table."""
    if named := [at for at in wide[:5] if _named_roles(top[at], hints) >= 2]:
        return named[:1]
    # A row with gaps above a fuller one of words only groups the columns: Pair,,Scores.
    if len(wide) > 1 and sum(map(bool, top[wide[0]])) < len(top[wide[1]]):
        second = top[wide[1]]
        if all(second) and not any(map(is_value, second[:64])):
            return wide[:2] if all(top[wide[0]]) else [wide[1], wide[0]]
    return wide[:1] or [0]


def _fitted_names(names: list[str], below: Rows, width: int) -> list[str]:
    """The header at the rows' width, where a last separator or R's row names set them apart."""
    if len(names) == width - 1:
        if all(_extent(row) < width for row in below):
            return [*names, ""]
        if all(row[0] == str(at + 1) for at, row in enumerate(below)):
            return ["", *names]
    return names[: max(width, _extent(names))]


def _as_lists(first: FirstLines, rows: Rows, dialect: Dialect, named: bool) -> Layout | None:
    lists, like, rewrite = first.hints.lists, first.hints.like, None
    if lists is None and like:
        lists = like.facts.shape_of_rows == "lists"
    if lists is False or not rows:
        return None
    keyed = all(row[0].endswith(":") for row in rows)
    ragged = len({*map(len, rows)}) > 1
    nested = sum(len(row) == 2 and bool(re.fullmatch(r"\d+([, ]+\d+)+", row[1])) for row in rows)
    is_pairs = lists or all(len(row) <= 2 for row in rows)
    if is_pairs and dialect.numeric and dialect.separator != "," and 5 * nested >= len(rows):
        blanks = bytes.maketrans(b"," + dialect.separator[0].encode(), b"  ")
        rows = [re.findall(r"[^, ]+", " ".join(row)) or [""] for row in rows]
        lists, dialect = True, replace(dialect, separator=" ")

        def rewrite(data: bytes) -> bytes:
            return data.translate(blanks)

    rows = [[cell for cell in row if cell] or [""] for row in rows]
    if named and all(len(row) <= 2 for row in rows):
        return None
    by_name = re.search(r"(?i)\.adj(list)?(\.\w+)?$", first.name) and not named
    if not (lists or by_name or (not named and (keyed or (ragged and _are_lists(rows))))):
        return None
    sample = [[row[0].rstrip(":"), cell] for row in rows for cell in row[1:20]][:SAMPLE_ROWS]
    return Layout(dialect, SourceInfo(""), 0, None, 2, sample, rewrite=rewrite, parse=parse_lists)


def _are_lists(rows: Rows) -> bool:
    """Whether rows of many lengths list neighbours, and are not a table with a few bad rows."""
    lists, widths = {row[0]: set(row[1:]) for row in rows}, Counter(map(len, rows))
    fractions = any(re.fullmatch(r"-?\d*[.,]\d+", cell) for row in rows for cell in row[:20])
    if len(lists) < len(rows) or fractions or max(widths) < 3:
        return False
    mutual = [key in lists[each] for key in lists for each in lists[key] - {key} if each in lists]
    varied = len(widths) >= 3 and len(rows) >= 10 and max(widths.values()) <= 0.7 * len(rows)
    return varied or (len(mutual) >= 4 and all(mutual))


class NoRowsError(InputError):
    pass


def no_rows(name: str, header: bool) -> InputError:
    if header:
        remedy = f"If that line is data, pass {option('header', False)}."
        return NoRowsError(f"{name} has a header but no rows. {remedy}")
    return NoRowsError(f"{name} is empty: it has no rows. Check that it was written in full.")
