"""Works out a text file's layout from its first lines: format, separator, title rows and header."""

import re
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

from graphmill.base.errors import InputError, option
from graphmill.io import banners, headers
from graphmill.io.cells import is_number
from graphmill.io.options import MAX_COLUMNS, SEPARATORS, ReadOptions, Role, SourceInfo
from graphmill.io.roles import is_header
from graphmill.io.rows import Dialect, SplitRows

SAMPLE_ROWS = 1000
_SAMPLE_BYTES = 1 << 18
_TITLE_ROWS = 30
# Blank lines, and comments that cannot be a row whose id starts with # or %.
PREAMBLE = re.compile(
    rb"(?:\s*+%+ ?(?i:MatrixMarket)[^\n]*+\n(?:[ \t]*+(?:%[^\n]*+)?\n)*+)?"
    rb"(?:[ \t]*+(?:[#%](?:(?:[ \t#%!=*-]|a?sym |bip )[^\n]*+)?)?\n)*+"
)
_DESCRIBED = {mark: f"{name}-separated" for name, mark in SEPARATORS.items()}


@dataclass
class Layout:
    dialect: Dialect
    facts: SourceInfo
    # Where the rows start, in bytes.
    start: int = 0
    names: list[str] | None = None
    width: int = 0
    sample: list[list[str]] = field(default_factory=list)
    # "lists": a key, then any number of values. "groups": Netflix's `item:` lines between rows.
    arrangement: Literal["table", "lists", "groups"] = "table"
    rewrite: Callable[[bytes], bytes] | None = None
    declared_rows: int | None = None


@dataclass(frozen=True)
class Hints:
    reading: ReadOptions
    roles: Sequence[Role] = ()
    lists: bool | None = False
    # The caller's setting for `lists`, if it has one, for messages to name.
    lists_option: str | None = None
    # The first part's layout, which a later part is expected to share.
    like: Layout | None = None


def detect(name: str, head: bytes, hints: Hints) -> Layout:
    """`head` is the file's first block. A layout of width 0 has no rows."""
    start = PREAMBLE.match(head).end()  # type: ignore[union-attr]
    comments = head[:start].decode().split("\n")[:-1]
    separator = hints.reading.separator
    if declared := re.match(rb'"?sep=([,;|\t])"?\n', head[start : start + 8]):  # as Excel takes it
        separator, start = separator or declared[1].decode(), start + declared.end()
    body = _first_lines(head, start, 40 if hints.like else SAMPLE_ROWS)
    if market := banners.matrix_market(name, comments, body):
        facts, width, entries, skip = market
        dialect, names = Dialect(" ", width, numeric=True), ["row", "column", "value"][:width]
        sample = [row for row in SplitRows(body, dialect).strings(1) if len(row) == width]
        return Layout(dialect, facts, start + skip, names, width, sample, declared_rows=entries)
    banners.refuse_other_formats(name, body)
    if separator is None and (special := _special(name, body, hints)):
        return replace(special, start=start)
    separator = separator or _separator(body, hints)
    layout = _delimited(name, body, separator, hints)
    if separator == " " and (joined := _join_clocks(body)) != body:
        # A date and its time of day are one cell, unless a header names them apart.
        other = _delimited(name, joined, separator, hints)
        layout = replace(other, rewrite=_join_clocks) if other.sample else layout
    layout.start += start
    if layout.width > MAX_COLUMNS:
        raise InputError(
            f"{name} has {layout.width:,} columns, and the limit is {MAX_COLUMNS:,}. "
            "Check that it has one row to a line."
        )
    stated = banners.read_comments(comments, layout.facts)
    if layout.names is None and layout.arrangement == "table" and layout.width:
        if stated is not None and layout.width >= 2:
            layout.names, layout.facts.fixed_columns = (
                (stated + [""] * layout.width)[: layout.width],
                True,
            )
        elif comments and hints.reading.header is not False:
            layout.names = _names_in_comment(comments[-1], layout, hints)
    return layout


def _join_clocks(data: bytes) -> bytes:
    return re.sub(rb"(?<=\d\d[-/.]\d\d) (?=\d\d:\d\d)|(?<=[-/.]\d{4}) (?=\d\d:\d\d)", b"T", data)


def _first_lines(head: bytes, start: int, count: int) -> bytes:
    end = start
    for line in range(count):
        if end == len(head) or (end - start > _SAMPLE_BYTES and line >= 8):
            break
        end = head.index(b"\n", end) + 1
    return head[start:end] or b"\n"


def _special(name: str, body: bytes, hints: Hints) -> Layout | None:
    lines = [line for line in body.split(b"\n", 40)[:40] if line.strip()]
    if lines and 2 * sum(bool(banners.LIBSVM.match(line)) for line in lines) > len(lines):
        return Layout(Dialect(" "), SourceInfo("libSVM", shape_of_rows="features"), width=1)
    if re.match(rb"\d+:\n(\d+:\n)*+\d+(,|\n)", body) or (
        hints.like and hints.like.arrangement == "groups" and re.match(rb"\d+:\n", body)
    ):
        rows = [
            row for row in SplitRows(body, Dialect(",")).strings() if row and row[0][-1:] != ":"
        ]
        width = len(rows[0]) if rows else hints.like.dialect.width if hints.like else 1
        sample = [[row[0], lines[0][:-1].decode(), *row[1:]] for row in rows if len(row) == width]
        dated = width == 2 and headers.kind_of([row[2] for row in sample]) == "date"
        names = ["user", "item", *(["time"] if dated else ["rating", "time"]), *[""] * width]
        facts = SourceInfo("Netflix's layout", bipartite=True, fixed_columns=True)
        dialect = Dialect(",", width, numeric=True)
        return Layout(dialect, facts, 0, names[: width + 1], width + 1, sample, "groups")
    if lines and 2 * sum(bool(banners.NETWORKX.match(line)) for line in lines) > len(lines):
        keys = banners.networkx_keys(body)
        if hints.like and hints.like.rewrite and hints.like.names:
            keys = hints.like.names[2:]
        rewrite = banners.networkx_rewriter(name, keys, hints.reading.columns is None)
        names = ["source", "target", *keys]
        dialect = Dialect("\t", len(names))
        sample = [
            row for row in SplitRows(rewrite(body), dialect).strings() if len(row) == len(names)
        ]
        facts = SourceInfo("NetworkX edge list", fixed_columns=True)
        return Layout(dialect, facts, 0, names, len(names), sample, rewrite=rewrite)
    return None


def _separator(body: bytes, hints: Hints) -> str:
    """The separator that cuts the later rows most evenly; the earlier ones may be titles."""
    evenness, tails = {}, {}
    for mark in SEPARATORS.values():
        if mark.encode() not in body and not (mark == " " and b"\t" in body):
            continue
        rows = SplitRows(body, Dialect(mark))
        start = len(rows.count) // 2 if len(rows.count) >= 6 else 0
        counts = Counter(count for count in rows.count[start:].tolist() if count > 1)
        if counts and 3 * counts.total() >= len(rows.count) - start:
            width, even = counts.most_common(1)[0]
            like = hints.like and hints.like.dialect
            if like and like.separator == mark and like.width in (0, width):
                return mark
            evenness[mark] = (even + counts.total()) / (len(rows.count) - start)
            tail = rows.strings(max(start, len(rows.count) - max(2, min(200, 2000 // width))))
            tails[mark] = [row[:40] for row in tail if len(row) == width] or tail
    if not evenness:
        return " " if hints.lists else "\t"
    likely = [mark for mark in evenness if evenness[mark] >= 0.6 * max(evenness.values())]
    # An id that comes in both of the first columns is whole, whatever it holds: std::map std::less.
    for mark in likely.copy():
        pairs = [row for row in tails[mark] if len(row) > 1 and mark in likely]
        shared = {row[0] for row in pairs} & {row[1] for row in pairs}
        within = {other for other in likely for cell in shared if other in cell[1:-1]}
        likely = [other for other in likely if other == mark or other not in within]

    def merit(mark: str) -> tuple[float, ...]:
        last = tails[mark][len(tails[mark]) > 1 :][-20:]
        # Spaces within a number would make "1 234" one cell.
        cells = [cell for row in last for cell in row if cell]
        values = sum(headers.is_value(cell) and " " not in cell for cell in cells)
        if mark == " " and "," in likely and _has_decimal_commas(last, tails[","]):
            return (2,)
        plain = values == len(cells) and not (mark == " " and any("," in cell for cell in cells))
        return (
            plain,
            mark != " ",
            round(evenness[mark], 1),
            mark == "\t",
            values / max(1, len(last)),
        )

    return max(likely, key=merit)


def _has_decimal_commas(by_blanks: list[list[str]], by_commas: list[list[str]]) -> bool:
    """Whether the rows are like `a b 0,5`, and no other separator is in sight."""
    return all(
        len(row) >= 3
        and not any(re.search(r"[,;|]", cell) for cell in row[:2])
        and all(is_number(cell) for cell in row[2:] if "," in cell)
        for row in by_blanks
    ) and not any("\t" in cell for row in by_commas for cell in row)


def _extent(row: list[str]) -> int:
    return max((at + 1 for at, cell in enumerate(row) if cell), default=0)


def _delimited(name: str, body: bytes, separator: str, hints: Hints) -> Layout:
    split = SplitRows(body, Dialect(separator))
    kept = [
        (row, line) for row, line in zip(split.strings(), split.line.tolist(), strict=True) if row
    ]
    rows, lines = [row for row, _ in kept], [line for _, line in kept]
    facts = SourceInfo(_DESCRIBED.get(separator, "delimited"))
    if not rows:
        # An open quote is left for the parser to report, with its line.
        width = (hints.like.width if hints.like else 2) if len(split.count) else 0
        return Layout(Dialect(separator, width), facts, width=width)
    data = [row for row in rows if not row[0].startswith(("#", "%"))] or rows
    numeric = all(re.match(r"-?[0-9]+(:?$| +[0-9])", row[0]) for row in data[len(data) // 2 :])
    later = Counter(map(len, data[len(data) // 2 if len(data) >= 6 else 0 :]))
    width = max(later, key=lambda count: (count > 1, later[count]))
    at = _header_row(rows, width, hints)
    top = at + 1 if at is not None else _title_rows(rows, width, numeric)
    if titles := top - (at is not None):
        facts.remarks.append(f"{titles} title row{'s' * (titles > 1)} skipped")
    names = None if at is None else [cell.lstrip("#% ") for cell in rows[at]]
    offsets = [0, *(match.end() for match in re.finditer(b"\n", body))]
    after = split.line[split.line > lines[top - 1]] if top else [0]
    start = offsets[after[0]] if len(after) else len(body)
    below = [row for row in rows[top:] if not (numeric and row[0].startswith(("#", "%")))]
    below = [row for row in below if at is None or row != rows[at]]
    if lists := _as_lists(name, below, separator, numeric, at is not None, hints):
        return replace(
            lists, start=start, facts=replace(facts, format="lists", shape_of_rows="lists")
        )
    if hints.like and hints.like.dialect.width in map(len, below[:5]) and len(below) < 6:
        width = hints.like.dialect.width
    if names is not None:
        names, width = _fitted(names, below, width)
    padded = width > 1 and all(_extent(row) < width for row in below if len(row) == width)
    padded = padded and separator != " " and not (names and names[-1])
    padded = padded and any(len(row) == width for row in below)
    sample = [
        [*row, ""][:width] for row in below if len(row) + padded >= width and _extent(row) <= width
    ]
    header = b"" if at is None else body[offsets[lines[at]] : offsets[lines[at] + 1]]
    header = b"" if header.count(b'"') % 2 else header  # it goes on past this line
    return Layout(
        Dialect(separator, width, padded, numeric, header), facts, start, names, width, sample
    )


def _header_row(rows: list[list[str]], width: int, hints: Hints) -> int | None:
    said, like, roles = hints.reading.header, hints.like, hints.roles
    if said is False:
        return None

    def keys(names: list[str]) -> list[str]:
        return sorted(filter(None, map(headers.key, names)))

    found: dict[str, int] = {}
    ordinary = 0  # rows so far that could be data
    for at, row in enumerate(rows[:_TITLE_ROWS]):
        if like and like.names and not ordinary and keys(row) == keys(like.names):
            return at
        filled = sum(map(bool, row))
        fits = abs(len(row) - width) <= 1 or _extent(row) == width
        below = [each for each in rows[at + 1 : at + 200] if len(each) == width]
        fullest = max((sum(map(bool, each)) for each in below), default=filled)
        if not ordinary and _is_above_header(row, below, roles):
            continue
        # Titles are narrower than the table, but "Exported by,Ann" may be as wide.
        if filled >= min(2, width) and (fits or not ordinary):
            named = headers.role_names(row, roles) >= 2
            usual = not ordinary and headers.known_names(row, roles) >= 2
            other = (
                not ordinary and fits and filled >= fullest - 1 and not (like and not like.names)
            )
            forced = other and said and not like
            if forced or ((named or usual or other) and is_header(row, below, roles)):
                if fits and named:
                    return at
                found.setdefault("unfit" if not fits else "usual" if usual else "other", at)
        ordinary += len(row) == width and filled >= min(fullest, max(2, width - 1))
        if ordinary > 5 or (len(row) == width and sum(map(headers.is_value, row[:64])) >= 2):
            break
    default = 0 if said and not like else None
    return found.get("usual", found.get("other", found.get("unfit", default)))


def _is_above_header(row: list[str], below: list[list[str]], roles: Sequence[Role]) -> bool:
    """Whether a row with gaps only groups the columns that the next one names: Pair,,Scores."""
    if not below or all(row) or not all(below[0]) or headers.role_names(row, roles) >= 2:
        return False
    return not any(map(headers.is_value, row[:64])) and is_header(below[0], below[1:], roles)


def _title_rows(rows: list[list[str]], width: int, numeric: bool) -> int:
    """Without a header, only words above rows of numbers are surely a title."""
    for at, row in enumerate(rows[:_TITLE_ROWS]):
        values = any(headers.is_integer(cell.rstrip(":")) for cell in row[:width])
        if not numeric or values or _extent(row) == width == len(row):
            return at
    return 0


def _fitted(names: list[str], below: list[list[str]], width: int) -> tuple[list[str], int]:
    """The header and the rows at one width, where a separator or R's row names set them apart."""
    if len(names) == width - 1:
        if all(_extent(row) < width for row in below):
            return [*names, ""], width
        if all(row[0] == str(at + 1) for at, row in enumerate(below)):
            return ["", *names], width
    names = names[: max(width, _extent(names))]
    return names, len(names)


def _as_lists(
    name: str, rows: list[list[str]], separator: str, numeric: bool, named: bool, hints: Hints
) -> Layout | None:
    lists = hints.lists
    if lists is None and hints.like:
        lists = hints.like.arrangement == "lists"
    if lists is False or not rows:
        return None
    rewrite = None
    table_is_ragged = len({*map(len, rows)}) > 1 or all(row[0].endswith(":") for row in rows)
    nested = sum(len(row) == 2 and bool(re.fullmatch(r"\d+([, ]+\d+)+", row[1])) for row in rows)
    if numeric and separator != "," and 5 * nested >= len(rows):  # as in "1<tab>2,3,4"
        blanks = bytes.maketrans(b"," + separator[0].encode(), b"  ")
        rows = [re.findall(r"[^, ]+", " ".join(row)) for row in rows]
        lists, separator, rewrite = True, " ", lambda data: data.translate(blanks)
    rows = [[cell for cell in row if cell] for row in rows]
    rows = [row for row in rows if row]
    if named and all(len(row) <= 2 for row in rows):
        return None
    by_name = re.search(r"(?i)\.adj(list)?(\.\w+)?$", name)
    if not (lists or by_name or (table_is_ragged and not named and _are_lists(rows))):
        return None
    sample = [[row[0].rstrip(":"), cell] for row in rows for cell in row[1:20]][:SAMPLE_ROWS]
    dialect = Dialect(separator, numeric=numeric)
    return Layout(dialect, SourceInfo(""), 0, None, 2, sample, "lists", rewrite)


def _are_lists(rows: list[list[str]]) -> bool:
    """Whether rows of many lengths list neighbours, and are not a table with a few bad rows."""
    if all(row[0].endswith(":") for row in rows):
        return True
    lists, widths = {row[0]: set(row[1:]) for row in rows}, Counter(map(len, rows))
    fractions = any(re.fullmatch(r"-?\d*[.,]\d+", cell) for row in rows for cell in row[:20])
    if len(lists) < len(rows) or fractions or max(widths) < 3:
        return False
    mutual = [key in lists[each] for key in lists for each in lists[key] - {key} if each in lists]
    varied = len(widths) >= 3 and len(rows) >= 10 and max(widths.values()) <= 0.7 * len(rows)
    return varied or (len(mutual) >= 4 and all(mutual))


def _names_in_comment(comment: str, layout: Layout, hints: Hints) -> list[str] | None:
    """NumPy and SNAP write the header as a last comment."""
    for separator in (layout.dialect.separator, " ", ","):
        line = comment.lstrip("#% \t").encode() + b"\n"
        for names in SplitRows(line, Dialect(separator)).strings():
            fitting = sum(any(headers.rank(name, role) for role in hints.roles) for name in names)
            if len(names) == layout.width and fitting >= 2:
                return names
    return None


def no_rows(name: str, header: bool) -> InputError:
    if header:
        remedy = f"If that line is data, pass {option('header', False)}."
        return InputError(f"{name} has a header but no rows. {remedy}")
    return InputError(f"{name} is empty: it has no rows. Check that it was written in full.")
