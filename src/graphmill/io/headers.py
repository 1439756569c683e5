"""What a column's name and its first values say about it."""

import re
from collections import Counter
from collections.abc import Sequence

from graphmill.io import dates
from graphmill.io.cells import MISSING, is_number, number
from graphmill.io.options import Role

_ENDINGS = ("", "id", "ids", "nodeid", "nid", "node", "idx", "index", "key", "no", "name", "label")
# Names that mark a header without saying which column is which.
_USUAL = re.compile(
    "(source|target|src|dst|from|to|start|end|head|tail|node|vertex|edge|user|item|id|name|weight|"
    "rating|label|class|category|group|type|relation|time|timestamp|date|score|value|count|word|"
    "person|friend|parent|child|follower|followee|following|sender|receiver|recipient|origin|"
    "destination|author|paper|citing|cited|gene|protein|col|column|customer|product|movie|left|"
    "right|first|second|subject|object|predicate|page|link|entity|actor|employee|manager|caller|"
    "knows|likes|follows|cites|neighbor|neighbour|partner|contact|member|other|owner|"
    "callee|quelle|ziel|von|nach|origen|destino|cible|winner|loser|buyer|seller|package|dependency)"
    "(id|name|node|[12abuvxy]|id[12]|[12]id)?"
)
_USUAL_PHRASE = re.compile(r"^(from|to|src|dst|source|target|start|end) | (from|to|src|dst|id)$")
_COMPACT_DATE = re.compile(r"(19|20)\d\d(0[1-9]|1[0-2])(0[1-9]|[12]\d|3[01])")


def words(name: str) -> list[str]:
    """The words of `userId`, `User ID` or Neo4j's `:START_ID(Person)` and `weight:float`."""
    name = re.sub(r"\([^()]*\)|\[[^\[\]]*\]", "", name[:200])
    name = re.sub(r"^\w*(?=:(START_ID|END_ID|TYPE)$)|(?<=\w):[a-z]+$", "", name)
    return re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).casefold())


def key(name: str) -> str:
    return "".join(words(name))


def rank(name: str, role: Role) -> tuple[int, int] | None:
    """How well a column's name fits a role, lowest best; None if it does not."""
    written, endings = key(name), _ENDINGS if role.kind in ("id", "text") else ("",)
    for order, known in enumerate(f"{role.name} {role.names}".split()):
        known = known.replace("_", "").casefold()
        if written.startswith(known) and written[len(known) :] in endings:
            return order, endings.index(written[len(known) :])
        if role.kind == "id" and written in (f"id{known}", f"node{known}"):
            return order, len(endings)
    return None


def is_usual(name: str) -> bool:
    parts = words(name)
    return bool(_USUAL.fullmatch("".join(parts)) or _USUAL_PHRASE.search(" ".join(parts)))


def known_names(row: Sequence[str], roles: Sequence[Role]) -> int:
    return sum(is_usual(cell) or any(rank(cell, role) for role in roles) for cell in row[:64])


def role_names(row: Sequence[str], roles: Sequence[Role]) -> int:
    """How many of the roles the row names."""
    return sum(any(rank(cell, role) for cell in row[:64]) for role in roles)


def kind_of(values: Sequence[str]) -> str:
    """What most of the values are: integer, number, time (Unix, or 20240131), date, boolean, text
    or empty.

    Most, not all, so that a bad value among the first is reported like one that comes later.
    """
    present = {
        text: count for text, count in Counter(values).items() if text.lower() not in MISSING
    }
    if not present:
        return "empty"

    def most(some: Sequence[str]) -> bool:
        rows = sum(present[text] for text in some)
        return 2 * len(some) >= len(present) and 2 * rows >= sum(present.values())

    if all(text.lower() in ("true", "false") for text in present):
        return "boolean"
    numbers = [text for text in present if is_integer(text) or is_number(text)]
    if not most(numbers):
        return "date" if most([text for text in present if dates.is_date(text)]) else "text"
    times = sum(present[text] for text in numbers if _is_time(text))
    if times >= 0.9 * sum(present[text] for text in numbers):
        return "time"
    return "integer" if all(map(is_integer, numbers)) else "number"


def _is_time(text: str) -> bool:
    """20240131; or seconds, or milli-, micro- or nanoseconds, from 1979 to 2103."""
    if len(text) < 9 and "e" not in text.lower():
        return len(text) == 8 and bool(_COMPACT_DATE.fullmatch(text))
    try:
        value = float(text) if is_integer(text) else number(text)
    except ValueError:
        return False
    return any(3e8 <= value / unit < 4.2e9 for unit in (1, 1e3, 1e6, 1e9))


def is_integer(text: str) -> bool:
    return text.isascii() and text.removeprefix("-").isdigit()


def is_value(text: str) -> bool:
    return is_integer(text) or is_number(text) or dates.is_date(text)
