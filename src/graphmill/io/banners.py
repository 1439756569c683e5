"""The text formats that announce themselves: Matrix Market, SNAP, KONECT, NetworkX and libSVM."""

import re
from collections.abc import Callable

from graphmill.base.errors import InputError, option, quote
from graphmill.io.options import MAX_DECLARED_SIZE, SourceInfo

LIBSVM = re.compile(
    rb"[ \t]*+[-+]?[\d.]++([eE][-+]?\d++)?([ \t]++(\w++:){1,2}[-+\d.eE]++)++[ \t]*+(#.*)?$"
    rb"|([ \t]*+(\d++:){1,2}[-+\d.eE]++)++[ \t]*+$"  # without a label
    rb"|([-+]?[01](\.0*+)? ([^\s|]++ ){0,3}[^\s|]*+|'[^\s|]*+ ?)?"  # Vowpal Wabbit
    rb"\|([^\s|]++ ++[^\s|].*(?<!\|)| (?>[^|]*?[^\s|][ :][^\s|])[^|]*+(\|[^\s|].*)?)$"
)
NETWORKX = re.compile(rb"[ \t]*+([^\s,;]++)[\s,;]++([^\s,;]++)[\s,;]++(\{.*\})[ \t]*+$")
_ATTRIBUTE = re.compile(
    rb"""['"]([^'"\t]{1,100})['"]: (?:np\.\w+\()?(?:'([^'\t]*+)'|"([^"\t]*+)"|([^,)}\t]*+))"""
)
_OTHERS = {
    "JSON": rb'\s*+(\[\s*+)?\{\s*+"[^"\n]*+"\s*+:|\s*+\[\s*+\[',
    "XML or HTML": rb"(?i)\s*+<(\?xml|!doctype|html|graphml|gexf)",
    "Graphviz": rb"(strict )?(di)?graph\b[^\n{,;]*+\{",
    "DIMACS": rb"(c\b[^\n]*+\n)*+p (edge|sp|col) \d+ \d+",
    "Markdown": rb"```|\|[^\n]*+\n\|[ :|-]++\n",
    "printed tuples or lists": rb"(\([^\n()]*+\)|\[[^\n\[\]]*+\]),?\n",
    "a Git LFS pointer": rb"version https://git-lfs",
}


def refuse_other_formats(name: str, body: bytes) -> None:
    for format, pattern in _OTHERS.items():
        if re.match(pattern, body):
            raise InputError(
                f"{name} is {format}, which graphmill does not read. "
                "Save its rows as CSV or Parquet, or load it in Python and pass that."
            )


def matrix_market(
    name: str, comments: list[str], body: bytes
) -> tuple[SourceInfo, int, int, int] | None:
    """The facts, the columns and entries that are declared, and the length of the size line."""
    first = next((line for line in comments if line.strip()), "")
    if not re.match(r"(?i)\s*%+ ?MatrixMarket", first):
        return None
    banner = first.lower().replace("%", " ").split()
    _, _, storage, values, symmetry = banner[:5] + ["", "", "", "real", "general"][len(banner) :]
    if (
        storage != "coordinate"
        or values not in ("real", "double", "integer", "pattern")
        or symmetry not in ("general", "symmetric")
    ):
        raise InputError(
            f"{name} is Matrix Market of the kind {quote(' '.join(banner[1:]))}, but graphmill "
            "reads coordinate matrices that are real, integer or pattern, and general or "
            "symmetric. Load it with scipy.io.mmread, and pass that."
        )
    line = body[: body.index(b"\n") + 1]
    where = f"{name}, line {len(comments) + 1}"
    if not re.fullmatch(rb"\s*(\d{1,30}\s+){3}", line):
        raise InputError(
            f"{where}: {quote(line.decode().strip())} is not Matrix Market's size line. "
            "Give the numbers of rows, columns and entries there."
        )
    rows, columns, entries = map(int, line.split())
    if max(rows, columns, entries) > MAX_DECLARED_SIZE:
        raise InputError(
            f"{where} declares a size of {max(rows, columns, entries):,}, and the limit is "
            f"{MAX_DECLARED_SIZE:,}. Fix that line."
        )
    symmetric = symmetry == "symmetric"
    if symmetric and rows != columns:
        raise InputError(f"{where}: {rows} x {columns} cannot be symmetric. Fix that line.")
    facts = SourceInfo("Matrix Market", shape=(rows, columns), first_index=1, fixed_columns=True)
    facts.symmetric, facts.bipartite = symmetric, rows != columns
    facts.directed = False if symmetric else None
    return facts, 2 if values == "pattern" else 3, entries, len(line)


def read_comments(comments: list[str], facts: SourceInfo) -> list[str] | None:
    """Notes what SNAP's or KONECT's first lines say. Returns KONECT's columns."""
    for line in comments[:50]:
        if snap := re.match(r"(?i)\s*#\s*(un)?directed (\w+ )?(multi)?(graph|network)\b", line):
            facts.format, facts.directed = "SNAP", not snap[1]
            return None
        if konect := re.match(r"\s*%\s*(sym|asym|bip)(?:\s+([a-z]+))?\s*$", line):
            facts.format, facts.directed = "KONECT", konect[1] == "asym"
            facts.bipartite = konect[1] == "bip"
            return ["source", "target", "" if konect[2] == "unweighted" else "weight", "time"]
    return None


def _attributes(written: bytes) -> dict[bytes, bytes]:
    return {key: one or two or bare for key, one, two, bare in _ATTRIBUTE.findall(written)}


def networkx_keys(body: bytes) -> list[str]:
    found = (NETWORKX.match(line) for line in body.split(b"\n"))
    keys = {key: None for match in found if match for key in _attributes(match[3])}
    return [key.decode() for key in keys][:64]


def networkx_rewriter(name: str, keys: list[str], guard: bool) -> Callable[[bytes], bytes]:
    """Turns `a b {'weight': 2}` into cells between tabs. As in NetworkX, no weight means 1."""
    wanted = [(key.encode(), b"1" * (key == "weight")) for key in keys]

    def cells(line: bytes) -> bytes:
        if line.startswith(b"# ") or not (match := NETWORKX.match(line)):
            return line if line.startswith(b"#") else b" ".join(line.split())
        found = _attributes(match[3]) if len(match[3]) > 2 else {}
        if guard and b"weight" in found and "weight" not in keys:
            raise InputError(
                f"{name}: the edge {quote(line.decode())} has a weight, but the first edges have "
                f"none. Give the first a weight too, or pass {option('columns', '1,2')}."
            )
        return b"\t".join([match[1], match[2], *(found.get(*each) for each in wanted)])

    return lambda data: b"\n".join(map(cells, data.split(b"\n")))
