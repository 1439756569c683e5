"""The named text formats. Each adapter gives a layout if it recognises a file's first lines."""

import contextlib
import functools
import json
import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from graphmill.base import arrow
from graphmill.base.errors import InputError, option, quote
from graphmill.io import dates, layout
from graphmill.io.cells import written
from graphmill.io.delimited import Dialect, parse_table, words_of
from graphmill.io.layout import FirstLines, Hints, Layout, sample_of
from graphmill.io.options import MAX_DECLARED_SIZE, Field, SourceInfo
from graphmill.io.sheet import ParsedRows
from graphmill.io.sources import TextBlock, count_lines

_NUMBER = rb"[-+]?[\d.]++(?:[eE][-+]?\d++)?"
_FEATURES = {
    "libffm": rb"[ \t]*+(%b[ \t]++)?(\w++:\w++:%b([ \t]++|$))++$" % (_NUMBER, _NUMBER),
    "libSVM": rb"[ \t]*+(%b[ \t]++)?((\w++:){1,2}%b([ \t]++|$))++(#.*)?$" % (_NUMBER, _NUMBER),
    # A label, a weight and a tag; then a namespace and features, or features alone.
    "Vowpal Wabbit": rb"([-+]?[01](\.0*+)? ([^\s|]++ ){0,3}[^\s|]*+|'[^\s|]*+ ?)?"
    rb"\|([^\s|]++ ++[^\s|].*(?<!\|)| (?>[^|]*?[^\s|][ :][^\s|])[^|]*+(\|[^\s|].*)?)$",
}
# Tables that look like those: ids with colons, as in `chr1:500 chr2:70` or `12:30 7:15`.
_NOT_FEATURES = rb"\w*[^\W\d]\w*:|\d+:[\d:]++(\s++\d+:[\d:]++)?$(?<!:1)"
_NETWORKX = re.compile(rb"[ \t]*+([^\s,;]++)[\s,;]++([^\s,;]++)[\s,;]++(\{.*\})[ \t]*+$")
_ATTRIBUTE = re.compile(
    rb"""['"]([^'"\t]{1,100})['"]: (?:np\.\w+\()?(?:'([^'\t]*+)'|"([^"\t]*+)"|([^,)}\t]*+))"""
)
_KEYED = re.compile(rb"[ \t]*+([a-zA-Z](?:[\w-]*[a-zA-Z])?):(?:[ \t]|$)(.*)")
_DESCRIBING = {
    b"name",
    b"title",
    b"description",
    b"url",
    b"version",
    b"license",
    b"author",
    b"cite",
}
_UNREAD = {
    "JSON": rb'\s*+(\[\s*+)?\{\s*+"[^"\n]*+"\s*+:|\s*+\[\s*+\[',
    "XML or HTML": rb"(?i)\s*+<(\?xml|!doctype|html|graphml|gexf)",
    "Graphviz": rb"(strict )?(di)?graph\b[^\n{,;]*+\{",
    "DIMACS without its p line": rb"([^\n]*+\n){0,5}(e \d++ \d++[^\n]*+\n){3}",
    "Markdown": rb"```|\|[^\n]*+\n\|[ :|-]++\n",
    "printed tuples or lists": rb"(\([^\n()]*+\)|\[[^\n\[\]]*+\]),?\n",
    "a Git LFS pointer": rb"version https://git-lfs",
}


def detect(name: str, head: bytes, hints: Hints) -> Layout:
    """`head` is the file's first block."""
    start = layout.after_comments(head)
    comments = head[:start].decode().split("\n")[:-1]
    if declared := re.match(rb'"?sep=([,;|\t])"?\n', head[start : start + 8]):  # as Excel takes it
        reading = replace(hints.reading, separator=hints.reading.separator or declared[1].decode())
        hints, start = replace(hints, reading=reading), start + declared.end()
    first = FirstLines(name, comments, layout.first_lines(head, start, hints), hints)
    adapters = _DECLARED if hints.reading.separator else _DECLARED + _INFERRED
    found = next(filter(None, (adapter(first) for adapter in adapters)), None)
    is_table, found = found is None, found or layout.of_table(first)
    found = replace(found, start=start + found.start)
    if hints.every_row and is_table:
        return layout.with_every_row(found, head, hints)
    return replace(found, dialect=replace(found.dialect, every_row=hints.every_row))


def _most_lines_match(first: FirstLines, pattern: Any) -> bool:
    lines = [line for line in first.body.split(b"\n", 40)[:40] if line.strip()]
    return 2 * sum(bool(re.match(pattern, line)) for line in lines) > len(lines)


def _sizes(first: FirstLines, numbers: Any) -> list[int]:
    sizes = [int(each) for each in numbers]
    if max(sizes) > MAX_DECLARED_SIZE:
        raise InputError(
            f"{first.name} declares a size of {max(sizes):,}, and the limit is "
            f"{MAX_DECLARED_SIZE:,}. Fix that line."
        )
    return sizes


def _matrix(format: str, rows: int, columns: int, names: list[str], start: int) -> Layout:
    """Lines of two indices from 1, and perhaps a value."""
    facts = SourceInfo(format, shape=(rows, columns), first_index=1, fixed_columns=True)
    facts.bipartite = rows != columns
    return Layout(Dialect(" ", len(names), numeric=True), facts, start, names, len(names))


def _matrix_market(first: FirstLines) -> Layout | None:
    opening = next((line for line in first.comments if line.strip()), "")
    if not re.match(r"(?i)\s*%+ ?MatrixMarket", opening):
        return None
    banner = opening.lower().replace("%", " ").split()
    _, _, storage, values, symmetry = banner[:5] + ["", "", "", "real", "general"][len(banner) :]
    kinds = "coordinate (real|double|integer|pattern) (general|symmetric)"
    if not re.fullmatch(kinds, f"{storage} {values} {symmetry}"):
        raise InputError(
            f"{first.name} is Matrix Market of the kind {quote(' '.join(banner[1:]))}, but "
            "graphmill reads coordinate matrices that are real, integer or pattern, and general or "
            "symmetric. Load it with scipy.io.mmread, and pass that."
        )
    line = first.body[: first.body.find(b"\n") + 1]
    where = f"{first.name}, line {len(first.comments) + 1}"
    if not re.fullmatch(rb"\s*(\d{1,30}\s+){3}", line):
        raise InputError(
            f"{where}: {quote(line.decode().strip())} is not Matrix Market's size line. "
            "Give the numbers of rows, columns and entries there."
        )
    rows, columns, entries = _sizes(first, line.split())
    names = ["row", "column", "value"][: 2 if values == "pattern" else 3]
    found = _matrix("Matrix Market", rows, columns, names, len(line))
    if symmetry == "symmetric":
        if rows != columns:
            raise InputError(f"{where}: {rows} x {columns} cannot be symmetric. Fix that line.")
        found.facts.symmetric, found.facts.directed = True, False
    sample = sample_of(first.body[len(line) :], found.dialect)
    return replace(found, sample=sample, declared_rows=entries)


def _dimacs(first: FirstLines) -> Layout | None:
    """`p sp nodes arcs` and lines `a 1 2 7`; or `p edge nodes edges` and lines `e 1 2`."""
    opening = rb"(?:c\b[^\n]*+\n|\n)*+p +(sp|max|edges?|col) +(\d{1,30}) +(\d{1,30})[ \t]*\n"
    if not (problem := re.match(opening, first.body)):
        return None

    def rewrite(data: bytes) -> bytes:
        data = (b"\n" + data).replace(b"\na ", b"\n").replace(b"\ne ", b"\n")
        return re.sub(rb"\n[cn]\b[^\n]*", b"\n", data)[1:]

    (nodes, count), arcs = _sizes(first, problem.groups()[1:]), problem[1] in (b"sp", b"max")
    body = rewrite(first.body[problem.end() :])
    weighted = arcs or len(body.lstrip().partition(b"\n")[0].split()) == 3
    names = ["source", "target", "weight"][: 2 + weighted]
    found = _matrix("DIMACS", nodes, nodes, names, problem.end())
    found.facts.directed = arcs
    # Files of edges differ on whether their count takes in both directions.
    found.declared_rows = count if arcs else None
    return replace(found, rewrite=rewrite, sample=sample_of(body, found.dialect))


def _metis(first: FirstLines) -> Layout | None:
    """`nodes edges [flags [node weights]]`, then each node's neighbours on a line of its own."""
    opening = rb" *(\d{1,12})[ \t]+(\d{1,12})(?:[ \t]+([01]{1,3})(?:[ \t]+(\d{1,3}))?)?[ \t]*\n"
    if not (sizes := re.match(opening, first.body)) or first.hints.like:
        return None
    nodes, edges, flags = int(sizes[1]), int(sizes[2]), (sizes[3] or b"").decode().zfill(3)
    skip = int(flags[0]) + int(flags[1]) * int(sizes[4] or 1)
    step = 1 + int(flags[2])
    lines = first.body[sizes.end() :].decode().split("\n")[:-1]
    rows = [line.split()[skip:] for line in lines if not line.startswith("%")]
    lists = {str(node): set(row[::step]) for node, row in enumerate(rows, 1)}
    listed = set[str]().union(*lists.values())
    if not all(re.fullmatch("[1-9][0-9]{0,12}", each) and int(each) <= nodes for each in listed):
        return None
    # Every edge is listed at both its ends. Lists of one length are much like a table's rows.
    mutual = [
        key in lists[end] and key != end for key in lists for end in lists[key] if end in lists
    ]
    proof = 2 if len({len(row) for row in rows if row}) > 1 else 6
    by_name = re.search(r"(?i)\.(graph|metis)(\.\w+)?$", first.name)
    if (
        not all(mutual)
        or (len(mutual) < proof and not (by_name and len(rows) >= min(nodes, 500)))
        or any(rows[nodes:])
    ):
        return None

    def carry(blocks: Iterator[TextBlock]) -> Iterator[TextBlock]:
        """Puts the number of its first node above each block."""
        node = 1
        for block in blocks:
            yield replace(block, data=b"%d\n%b" % (node, block.data), line=block.line - 1)
            node += count_lines(block.data) - (b"\n" + block.data).count(b"\n%")

    def parse(data: bytes, dialect: Dialect, fields: list[Field]) -> ParsedRows:
        words, rows = words_of(data, dialect)
        lines = rows.lines
        text = np.frombuffer(data, np.uint8)
        is_node = text[np.flatnonzero(text == ord("\n"))[:-1] + 1] != ord("%")
        numbers = int(words[0].as_py()) - 1 + np.append(0, np.cumsum(is_node))
        counts = np.bincount(lines)
        place = np.arange(len(lines)) - (np.cumsum(counts) - counts)[lines] - skip
        uneven = (counts - skip) % step > 0
        at = np.flatnonzero((lines > 0) & (place >= 0) & (place % step == 0) & ~uneven[lines])
        columns = [numbers[lines[at]], *(arrow.take(words, at + each) for each in range(step))]
        odd = [int(line) for line in np.flatnonzero(uneven & (counts > 0)) if line]
        rows.unreadable |= dict.fromkeys(odd, "a neighbour has no weight")
        return replace(rows, columns=dict(enumerate(columns)), lines=lines[at])

    found = _matrix("METIS", nodes, nodes, ["source", "target", "weight"][: 1 + step], sizes.end())
    found.facts.directed = False
    found.facts.remarks += ["the nodes' weights are not used"] if skip else []
    found.sample = [
        [str(node), *row[at : at + step]]
        for node, row in enumerate(rows, 1)
        for at in range(0, min(len(row) - step + 1, 20), step)
    ][: layout.SAMPLE_ROWS]
    return replace(found, carry=carry, parse=parse, declared_rows=2 * edges)


def _snap(first: FirstLines) -> Layout | None:
    for line in first.comments[:50]:
        if snap := re.match(r"(?i)\s*#\s*(un)?directed (\w+ )?(multi)?(graph|network)\b", line):
            found = layout.of_table(first)
            found.facts.format, found.facts.directed = "SNAP", not snap[1]
            return found
    return None


def _konect(first: FirstLines) -> Layout | None:
    """`% sym|asym|bip weights`, and perhaps `% edges sources targets`."""
    opening = (
        r"(?m)^ *% *(sym|asym|bip)(?:[ \t]+([a-z]+))?[ \t]*$"
        r"(?:\n% *\d+ +(\d{1,30}) +(\d{1,30}) *$)?"
    )
    if not (konect := re.search(opening, "\n".join(first.comments[:50]))):
        return None
    found = layout.of_table(first)
    facts = found.facts
    facts.format, facts.directed, facts.bipartite = (
        "KONECT",
        konect[1] == "asym",
        konect[1] == "bip",
    )
    if found.names is None and found.width >= 2 and facts.shape_of_rows == "table":
        names = ["source", "target", "" if konect[2] == "unweighted" else "weight", "time"]
        found.names, facts.fixed_columns = (names + [""] * found.width)[: found.width], True
        found.has_removals = found.width > 2 and konect[2] in ("dynamic", "unweighted", "positive")
        if konect[3]:
            sizes = _sizes(first, konect.groups()[2:])
            facts.id_counts = (sizes[0], sizes[1]) if facts.bipartite else (max(sizes), max(sizes))
    return found


def _features(first: FirstLines) -> Layout | None:
    """Lines of a label and features, which their own parsers read."""
    for format, pattern in _FEATURES.items():
        if _most_lines_match(first, pattern) and (
            first.hints.features or not _most_lines_match(first, _NOT_FEATURES)
        ):
            return Layout(Dialect(" ", 1), SourceInfo(format, shape_of_rows="features"), width=1)
    return None


def _netflix(first: FirstLines) -> Layout | None:
    """An `item:` line, then rows of `user,rating,date`."""
    like = first.hints.like
    follows = like and like.facts.format == "Netflix's layout" and re.match(rb"\d+:\n", first.body)
    if not (follows or re.match(rb"(\d+:\n)++\d+(,|\n)", first.body)):
        return None

    def carry(blocks: Iterator[TextBlock]) -> Iterator[TextBlock]:
        """Puts the last `item:` line before it above each block."""
        item = b"\n"
        for block in blocks:
            data = item + block.data
            yield replace(block, data=data, line=block.line - 1)
            if (end := data.rfind(b":\n")) >= 0:
                item = data[data.rfind(b"\n", 0, end) + 1 : end + 2]

    def rewrite(data: bytes) -> bytes:
        """Starts each row with its item."""
        before, *groups = re.split(rb"\n(\d+):(?=\n|\Z)", b"\n" + data[:-1])
        pairs = zip(groups[::2], groups[1::2], strict=True)
        rows = (b"\n" + rows.replace(b"\n", b"\n%b," % item) for item, rows in pairs)
        return re.sub(rb"\n\d+, *(?=\n)", b"\n", b"".join([before, *rows, b"\n"]))[1:]

    def parse(data: bytes, dialect: Dialect, fields: list[Field]) -> ParsedRows:
        swap = {0: 1, 1: 0}
        fields = [replace(each, position=swap.get(each.position, each.position)) for each in fields]
        rows = parse_table(data, dialect, fields)
        return replace(rows, columns={swap.get(at, at): each for at, each in rows.columns.items()})

    body = rewrite(first.body)
    line = body.lstrip().partition(b"\n")[0]
    width = line.count(b",") + 1 if line or not like else like.width
    dialect = Dialect(",", max(2, width), numeric=True)
    sample = [[user, item, *rest] for item, user, *rest in sample_of(body, dialect)]
    dated = width == 3 and any(dates.is_date(row[2]) for row in sample)
    names = ["user", "item", *(["time"] if dated else ["rating", "time"]), *[""] * width]
    facts = SourceInfo("Netflix's layout", bipartite=True, fixed_columns=True)
    names = names[: dialect.width]
    return Layout(dialect, facts, 0, names, len(names), sample, carry, rewrite, parse)


def _attributes(text: bytes) -> dict[bytes, bytes]:
    return {key: one or two or bare for key, one, two, bare in _ATTRIBUTE.findall(text)}


def _networkx(first: FirstLines) -> Layout | None:
    """`a b {'weight': 2}`. As in NetworkX, no weight means 1."""
    if not _most_lines_match(first, _NETWORKX):
        return None
    edges = filter(None, map(_NETWORKX.match, first.body.split(b"\n")))
    keys = list(dict.fromkeys(key for edge in edges for key in _attributes(edge[3])))[:64]
    if (like := first.hints.like) and like.rewrite and like.names:
        keys = [name.encode() for name in like.names[2:]]

    def cells(line: bytes) -> bytes:
        if line.startswith(b"# ") or not (edge := _NETWORKX.match(line)):
            return line if line.startswith(b"#") else b" ".join(line.split())
        found = _attributes(edge[3]) if len(edge[3]) > 2 else {}
        if b"weight" in found and b"weight" not in keys and first.hints.reading.columns is None:
            raise InputError(
                f"{first.name}: the edge {quote(line.decode())} has a weight, but the first edges "
                f"have none. Give the first a weight too, or pass {option('columns', '1,2')}."
            )
        values = (found.get(key, b"1" * (key == b"weight")) for key in keys)
        return b"\t".join([edge[1], edge[2], *values])

    def rewrite(data: bytes) -> bytes:
        return b"\n".join(map(cells, data.split(b"\n")))

    names = ["source", "target", *(key.decode() for key in keys)]
    dialect, facts = Dialect("\t", len(names)), SourceInfo("NetworkX edge list", fixed_columns=True)
    sample = sample_of(rewrite(first.body), dialect)
    return Layout(dialect, facts, 0, names, len(names), sample, rewrite=rewrite)


def _objects(data: bytes) -> dict[int, dict[str, Any] | None]:
    """The object on each line that is not blank; None where it holds something else."""
    found: dict[int, dict[str, Any] | None] = {}
    for number, line in enumerate(data.split(b"\n")):
        if line.strip():
            found[number] = None
            with contextlib.suppress(ValueError, RecursionError):
                found[number] = json.loads(line.decode()) if line.lstrip()[:1] == b"{" else None
    return found


def _json_lines(first: FirstLines) -> Layout | None:
    if not re.match(rb"[ \t]*\{[^\n]*\}[ \t]*\n", first.body):
        return None
    objects = list(filter(None, _objects(first.body).values()))
    # One object of lists is a whole document, such as NetworkX's node-link data.
    if all(isinstance(value, list | dict | bool) for each in objects for value in each.values()):
        return None
    keys = list(dict.fromkeys(key for each in objects for key in each))[:4096]
    kinds = [{type(each.get(key)) for each in objects} - {type(None)} for key in keys]
    sample = [[written(each.get(key)).strip() for key in keys] for each in objects]
    parse = functools.partial(_parse_json, keys, kinds)
    return Layout(Dialect(" "), SourceInfo("JSON lines"), 0, keys, len(keys), sample, parse=parse)


def _parse_json(
    keys: list[str], kinds: list[set[type]], data: bytes, dialect: Dialect, fields: list[Field]
) -> ParsedRows:
    import pyarrow as pa
    import pyarrow.json

    # Given no types, Arrow would make times of text that looks like one.
    types = {str: pa.large_string(), float: pa.float64(), int: pa.int64(), bool: pa.bool_()}
    positions, lines = {field.position for field in fields}, count_lines(data)
    if nested := [keys[at] for at in positions if kinds[at] & {list, dict}]:
        raise InputError(
            f"The key {quote(nested[0])} holds lists or objects, not single values. "
            "Explode it first."
        )
    schema = {
        keys[at]: next((types[kind] for kind in types if kind in kinds[at]), types[str])
        for at in positions
    }
    if (b"\n" + data).count(b"\n{") == lines:
        with contextlib.suppress(pa.ArrowInvalid, UnicodeError):
            table = pyarrow.json.read_json(
                pa.BufferReader(data),
                pyarrow.json.ReadOptions(use_threads=False, block_size=len(data) + 1),
                pyarrow.json.ParseOptions(pa.schema(schema), unexpected_field_behavior="ignore"),
            )
            table.validate(full=True)
            if len(table) == lines:
                return ParsedRows({at: table[keys[at]] for at in positions}, np.arange(lines))
    # Arrow names no line, and takes no column of mixed types.
    objects = _objects(data)
    good = {line: each for line, each in objects.items() if each is not None}
    columns = {
        at: arrow.from_strings([written(each.get(keys[at])) for each in good.values()])
        for at in positions
    }
    faults = {line: "it is not a JSON object" for line in objects if line not in good}
    return ParsedRows(columns, np.array(list(good), np.int64), faults)


def _description(first: FirstLines) -> None:
    """Lines of `key: value` look like lists, but have a description's keys or share no word."""
    if first.hints.lists or not _most_lines_match(first, _KEYED):
        return
    lines = first.body.split(b"\n", 200)[:200]
    pairs = [(found[1].lower(), found[2]) for found in map(_KEYED.match, lines) if found]
    words = [word for key, value in pairs for word in {key, *re.split(rb"[\s,;]+", value)} if word]
    is_unshared = len(pairs) >= 5 and len({*words}) == len(words)
    if is_unshared or len(_DESCRIBING & {key for key, _ in pairs}) >= 2:
        raise InputError(
            f"{first.name} has lines of a key and a value, such as {quote(lines[0].decode())}, and "
            f"no rows. Name the data file; if they are lists, pass {option('separator', 'space')}."
        )


def _unread(first: FirstLines) -> None:
    for format, pattern in _UNREAD.items():
        if re.match(pattern, first.body):
            raise InputError(
                f"{first.name} is {format}, which graphmill does not read. "
                "Save its rows as CSV or Parquet, or load it in Python and pass that."
            )


# The first to recognise a file reads it. Naming a separator turns off those that are inferred.
_DECLARED = [_matrix_market, _dimacs, _snap, _konect, _json_lines, _unread]
_INFERRED = [_features, _netflix, _networkx, _metis, _description]
