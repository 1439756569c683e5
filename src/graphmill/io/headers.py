"""What a column's name and its first values say about it, and whether a row is a header."""

import re
from collections import Counter
from collections.abc import Sequence

from graphmill.io import dates
from graphmill.io.cells import MISSING, is_number, number
from graphmill.io.options import Role

_ENDINGS = ("", "id", "ids", "nodeid", "nid", "node", "idx", "index", "key", "no", "name", "label")
# Names that mark a header without saying which column is which.
_COMMON = re.compile(
    "(source|target|src|dst|from|to|start|end|head|tail|node|vertex|edge|user|item|id|name|weight|"
    "rating|label|class|category|group|type|relation|time|timestamp|date|score|value|count|word|"
    "person|friend|parent|child|follower|followee|following|sender|receiver|recipient|origin|"
    "destination|author|paper|citing|cited|gene|protein|col|column|customer|product|movie|left|"
    "right|first|second|subject|object|predicate|page|link|entity|actor|employee|manager|caller|"
    "knows|likes|follows|cites|neighbor|neighbour|partner|contact|member|other|"
    "callee|quelle|ziel|von|nach|origen|destino|cible|winner|loser|buyer|seller|package|dependency)"
    "(id|name|node|[12abuvxy]|id[12]|[12]id)?"
)
_WORDS = re.compile(r"(?:[^\W\d]| )+")
_CODE = re.compile(r"\d|@|://")


def words(name: str) -> list[str]:
    """The words of `userId`, `User ID` or Neo4j's `:START_ID(Person)` and `weight:float`."""
    name = re.sub(r"\([^()]*\)|\[[^\[\]]*\]", "", name[:200])
    name = re.sub(r"^\w*(?=:(START_ID|END_ID|TYPE)$)|(?<=\w):[a-z]+$", "", name)
    return re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).casefold())


def key(name: str) -> str:
    return "".join(words(name))


def names_of(role: Role) -> list[str]:
    return [key(name) for name in (role.name, *role.names.split())]


def rank(name: str, role: Role) -> tuple[int, int] | None:
    """How well a column's name fits a role, lowest best; None if it does not."""
    written = key(name)
    for order, known in enumerate(names_of(role)):
        if written.startswith(known) and written[len(known) :] in _ENDINGS:
            ending = _ENDINGS.index(written[len(known) :])
            if not ending or role.kind in ("id", "text"):
                return order, ending
        if role.kind == "id" and written in (f"id{known}", f"node{known}"):
            return order, len(_ENDINGS)
    return None


def known_names(row: Sequence[str], roles: Sequence[Role]) -> int:
    return sum(is_usual(cell) or any(rank(cell, role) for role in roles) for cell in row[:64])


def is_usual(name: str) -> bool:
    return bool(_COMMON.fullmatch(key(name)))


def role_names(row: Sequence[str], roles: Sequence[Role]) -> int:
    """How many of the roles the row names."""
    return sum(any(rank(cell, role) for cell in row[:64]) for role in roles)


def recurrence(rows: Sequence[Sequence[str]]) -> float:
    """The share of the first two columns' cells that come more than once."""
    counts = Counter(cell for row in rows for cell in row[:2])
    return sum(count for count in counts.values() if count > 1) / max(1, counts.total())


def kind_of(values: Sequence[str]) -> str:
    """What most of the values are: integer, number, time (Unix), date, text or empty.

    Most, not all, so that a bad value among the first is reported like one that comes later.
    """
    counts = Counter(values)
    present = {text: count for text, count in counts.items() if text.lower() not in MISSING}
    if not present:
        return "empty"

    def most(some: Sequence[str]) -> bool:
        rows = sum(present[text] for text in some)
        return 2 * len(some) >= len(present) and 2 * rows >= sum(present.values())

    numbers = [text for text in present if is_integer(text) or is_number(text)]
    if not most(numbers):
        return "date" if most([text for text in present if dates.is_date(text)]) else "text"
    times = sum(present[text] for text in numbers if _is_unix_time(text))
    if times >= 0.9 * sum(present[text] for text in numbers):
        return "time"
    return "integer" if all(map(is_integer, numbers)) else "number"


def is_integer(text: str) -> bool:
    return text.isascii() and text.removeprefix("-").isdigit()


def _is_unix_time(text: str) -> bool:
    """Seconds, or milli-, micro- or nanoseconds, from 1979 to 2103."""
    if len(text) < 9 and "e" not in text.lower():
        return False
    try:
        value = float(text) if is_integer(text) else number(text)
    except ValueError:
        return False
    return any(3e8 <= value / unit < 4.2e9 for unit in (1, 1e3, 1e6, 1e9))


def is_value(text: str) -> bool:
    return is_integer(text) or is_number(text) or dates.is_date(text)


def is_header(row: list[str], below: list[list[str]], roles: Sequence[Role]) -> bool:
    named = [cell for cell in row if cell]
    known, values = known_names(named, roles), sum(map(is_value, named))
    if row[1:] and not row[0] and named == [str(at) for at in range(len(row) - 1)]:
        return True  # pandas, given no names
    if not row[0] and len(below) > 1 and [each[0] for each in below] == row[1 : len(below) + 1]:
        return True  # a matrix, whose rows are named like its columns
    if not named or (values and not known) or all(cell.lower() in MISSING for cell in named):
        return False
    below = [each for each in below if each != row]
    if not below:
        return known >= min(2, len(named)) and not values
    columns = [column[:200] for column in zip(*below, strict=False)][:64]
    # A name does not come again as a value, nor has it the form of those below: user1, user2.
    again = {cell for each in below for cell in each[:64]}
    forms = {re.sub(r"\d+", "0", cell) for cell in again if not is_value(cell)}
    alike = sum(re.sub(r"\d+", "0", cell) in forms for cell in named[:64])
    pairs = [(cell, column) for cell, column in zip(row, columns, strict=False) if cell]
    above_values = [cell for cell, column in pairs if kind_of(column) not in ("text", "empty")]
    if values:  # such as id,0,1,2
        counting = [cell for cell in named if is_value(cell)]
        numbered = counting in ([str(at + base) for at in range(values)] for base in (0, 1))
        return not alike and (
            (known >= 2 and not all(map(is_value, above_values)))
            or (numbered and values >= 3 and key(named[0]) in ("id", "node", "nodeid", "name"))
        )
    if any(cell.lower() not in MISSING for cell in above_values):
        return known >= 2 or alike <= known
    if any(len(cell) == 1 for cell in named) and any(len(cell) == 1 for cell in forms):
        return False  # u and v, among other letters
    if alike:
        return alike < known and known >= 2
    twins = re.fullmatch(r"(.{3,})[1a]\n\1[2b]", "\n".join(named[:2]).casefold())
    indexed = not row[0] and len(named) > 1 and all(map(is_integer, columns[0]))
    if twins or indexed or known >= min(2, len(named)) or _above_codes(pairs):
        return True
    return known > 0 and len(below) >= 10 and recurrence(below) >= 0.8


def _above_codes(pairs: list[tuple[str, tuple[str, ...]]]) -> bool:
    """Whether plain words stand above a column of codes, such as DB0042, addresses or UUIDs."""
    if not all(_WORDS.fullmatch(cell) and not cell.isupper() for cell, _ in pairs):
        return False  # words in capitals may be codes themselves: EGFR above TP53
    return any(len({*column}) >= 10 and all(map(_CODE.search, column)) for _, column in pairs)
