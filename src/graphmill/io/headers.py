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
