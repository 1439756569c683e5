"""Decides whether a row is a header, and which column plays which role.

The tables in `is_header` and `detect` are those under "Columns" in docs/files.md.
"""

import contextlib
import itertools
import math
import re
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, Protocol

from graphmill.base.errors import InputError, option, quote
from graphmill.base.messages import counted
from graphmill.io import headers
from graphmill.io.cells import MISSING
from graphmill.io.options import Role, SourceInfo
from graphmill.io.parts import listed

# The place of each role's column, from 0.
Places = dict[str, int]

_SKIP = ("", "-", "_", "skip", "ignore", "none")
_NUMBERS, _WORDS = ("integer", "number"), ("text", "boolean")
_FITTING = {"float32": _NUMBERS, "float64": _NUMBERS, "time": ("time", "date")}
# What names say, matched against their words with spaces between.
_ROW_NUMBER = re.compile(r"(|unnamed.*|index( level.*)?|(row|edge|link) ?(id|no|number)|no)$")
_ROW_NAME, _COLUMN_NAME = re.compile("row( ?names?)?"), re.compile("col(umn)?(names?)?")
_NO_ID = re.compile(
    r"\b(time|timestamp|date|datetime|ts|year|month|week|day|hour|price|cost|helpful|position|rank|"
    r"age|lat|lon|lng|latitude|longitude|rating|weight|score)\b| at$"
)
_NO_VALUE = re.compile(r"id$|\b(id|session|zip|code|category|type)\b")
_AMOUNT = re.compile(
    r"\b((play)?count|plays|listens|views|clicks|quantity|qty|hours|weight|stars|rate|grade)$"
)
_OF_A_NODE = re.compile(r"^(source|target|src|dst|from|to|node) ")
_PLAIN_WORDS = re.compile(r"(?:[^\W\d]|[ -])+")
_FRACTION = re.compile(r"-?\d*+[.,]0*+[1-9]\d*+")


class ColumnRoles(Protocol):
    name: str
    names: list[str] | None
    width: int
    sample: list[list[str]]
    facts: SourceInfo

    @property
    def kinds(self) -> list[str]: ...


class _Tie(InputError):
    """Its arguments are a question and the readings that would answer it."""


def is_header(
    name: str, row: list[str], below: list[list[str]], wanted: Sequence[Role], said: bool
) -> bool:
    """The first rule that applies decides. `said` answers the question: there is a header.

    1. It numbers the columns, or names them as the rows are named   header
    2. It holds a number or a date, and under two usual names        data
    3. A word stands above numbers, dates, or true and false         header
    4. Its cells come again below, or their like: user1, user2       data
    5. It has usual names, or plain words above codes                header
    6. It has plain words that stand out from those below            a question
    7. Anything else                                                 data
    """
    below = [each[:64] for each in below[:200] if each != row]
    if _labels_a_matrix(row, below):
        return True
    cells = [cell for cell in row[:64] if cell.lower() not in MISSING]
    words = [cell for cell in cells if not headers.is_value(cell)]
    known = headers.known_names(words, wanted)
    if not words or (words != cells and known < 2):
        return False
    columns = dict(zip(row, zip(*below, strict=False), strict=False))
    columns = {word: columns[word] for word in words if word in columns}
    forms = {re.sub(r"\d+", "0", cell) for each in below for cell in each}
    alike = sum(re.sub(r"\d+", "0", word) in forms for word in words)
    if any(_stands_above_values(word, column) for word, column in columns.items()):
        return known >= 2 or alike <= known
    if any(len(form) == 1 for form in forms - {"0"}):  # u and v are no names among other letters
        known = headers.known_names([word for word in words if len(word) > 1], wanted)
    if words != cells or (alike and known < max(2, alike + 1)):
        return False
    twins = re.fullmatch(r"(.{3,})[1a]\n\1[2b]", "\n".join(words[:2]).casefold())
    if known >= min(2, len(words)) or twins or (not row[0] and _counts_up(below)):
        return True
    if not columns or not all(map(_PLAIN_WORDS.fullmatch, words)):
        return False
    # Words in capitals may be codes themselves: EGFR above TP53.
    if any(map(_holds_codes, columns.values())) and not any(map(str.isupper, words)):
        return True
    is_doubtful = bool(headers.known_names(words, wanted)) or _stands_out(columns)
    if is_doubtful and not said:
        raise InputError(
            f"{name}: the first row, {listed(words)}, may name the columns or be data. "
            f"Pass {option('header', True)} or {option('header', False)}."
        )
    return is_doubtful


def _stands_above_values(word: str, column: Sequence[str]) -> bool:
    return headers.kind_of(column) not in ("text", "empty", headers.kind_of([word]))


def _labels_a_matrix(row: list[str], below: list[list[str]]) -> bool:
    """As pandas writes `,0,1`, `id,0,1,2`, or `,a,b,c` above the rows a, b and c."""
    corner, *labels = row
    numbered = _counts_up([[label] for label in labels])
    if corner:
        return numbered and len(labels) >= 3 and headers.is_usual(corner)
    keys = [each[0] for each in below]
    return (numbered and labels[0] == "0") or (len(keys) > 1 and keys == labels[: len(keys)])


def _holds_codes(column: Sequence[str]) -> bool:
    return len({*column}) >= 10 and all(re.search(r"\d|@|://", cell) for cell in column)


def _stands_out(columns: dict[str, tuple[str, ...]]) -> bool:
    """Whether only the first row has capitals, or only it lacks them, or most other ids repeat."""
    ids = Counter(cell for column in list(columns.values())[:2] for cell in column)
    top, rest = ({cell[:1].isupper() for cell in cells} for cells in (columns, ids))
    repeated = sum(count for count in ids.values() if count > 1)
    return not top & rest or 3 * repeated >= 2 * ids.total()


def _counts_up(rows: list[list[str]]) -> bool:
    """Whether the first column is 0, 1, 2, ... or 1, 2, 3, ..."""
    counts = ([str(first + at) for at in range(len(rows))] for first in (0, 1))
    return bool(rows) and [row[0] for row in rows] in counts


def detect(table: ColumnRoles, roles: Sequence[Role], found: Places) -> Places:
    """Adds to the columns already `found`. Each rule fills roles that those before left open.

    1. The role's name, or a name that ends in it     `userId`, `src`; `user_rating`
    2. Ids: the first columns that can be ids         not a date, `price` or a row number
    3. Values: by place, unless the name says other   `plays`; not `price`, `session` or `day`
    """
    found = dict(found)
    if table.facts.shape and not found:  # a matrix: row, column, value
        order = [*roles[:2], *(role for role in roles[2:] if role.kind.startswith("float"))]
        return {role.name: at for at, role in enumerate(order[: min(3, table.width)])}
    rules = (_by_name, _ids_by_place, _values_by_place)
    try:
        for rule in rules:
            rule(table, roles, found)
    except _Tie as tie:
        question, readings = tie.args[0], tie.args[1][:4]
        # An option reads only what it names, so each must name the other roles too.
        for reading, rule in itertools.product(readings, rules):
            with contextlib.suppress(InputError):
                rule(table, roles, reading)
        raise unclear(table, question, *readings) from None
    return {role.name: found[role.name] for role in roles if role.name in found}


def free_columns(table: ColumnRoles, found: Places) -> dict[int, str]:
    """The columns without a role, each with the words of its name."""
    names = enumerate((table.names or [""] * table.width)[:4096])
    return {at: " ".join(headers.words(name)) for at, name in names if at not in found.values()}


def _is_named(table: ColumnRoles) -> bool:
    """pandas numbers the columns that have no names."""
    return any(name and not name.isdigit() for name in table.names or ())


def _fit(table: ColumnRoles, at: int, name: str, role: Role) -> tuple[float, int] | None:
    """How well a named column fits a role, lowest best; None if it does not."""
    kind = table.kinds[at]
    if kind == "date" and role.kind not in ("time", "text"):
        return None
    if kind == "empty" and table.sample and not role.required:
        return None
    endings = tuple(f" {each}" for each in [role.name, *role.names.split()[:3]])
    ends_in_it = name.endswith(endings) and not _OF_A_NODE.match(name)
    by_ending = (math.inf, 0) if ends_in_it and kind in _FITTING.get(role.kind, ()) else None
    return headers.rank(name, role) or by_ending


def _by_name(table: ColumnRoles, roles: Sequence[Role], found: Places) -> None:
    fits = defaultdict(list)
    for at, name in free_columns(table, found).items():
        for order, role in enumerate(roles):
            if name and (fit := _fit(table, at, name, role)):
                fits[fit, order, role.name].append(at)
    for (_, _, name), places in sorted(fits.items()):
        places = [at for at in places if name not in found and at not in found.values()]
        if len(places) > 1:
            raise _Tie(f"which is the {name}", [found | {name: at} for at in places])
        found.update((name, at) for at in places)


def can_be_id(table: ColumnRoles, at: int, name: str) -> bool:
    kind, values = table.kinds[at], [row[at] for row in table.sample]
    if kind == "date" or (kind == "time" and not name and len(values[0]) == len("20240131")):
        return False
    if kind == "boolean" or (kind == "number" and any(map(_FRACTION.fullmatch, values))):
        return False
    return (any(values) or not values) and not _NO_ID.search(name)


def _ids_by_place(table: ColumnRoles, roles: Sequence[Role], found: Places) -> None:
    needed = [role for role in roles if role.required and role.name not in found]
    if not needed:
        return
    free = free_columns(table, found)
    if any(role.kind != "id" for role in needed) or table.facts.fixed_columns:
        able = list(free)
    elif len(free) == len(needed) == table.width:  # there is no other reading
        able = [at for at in free if table.kinds[at] != "date"]
    else:
        able = [at for at in free if can_be_id(table, at, free[at])]
    if len(able) > len(needed) and _is_row_number(table, able[0], free[able[0]]):
        del able[0]
    names = [role.name for role in needed]
    if len(able) < len(needed):
        remedy = option("separator" if table.width == 1 else "columns")
        raise InputError(
            f"{table.name} has {shown(table)}, and none is left that can be the {names[-1]}. "
            f"Check that it is the right file, or give {remedy}."
        )
    if not table.facts.fixed_columns and _has_rivals(table, able, len(needed), free):
        choices = [each for each in (able, able[1:]) if len(each) >= len(names)]
        readings = [found | dict(zip(names, each, strict=False)) for each in choices]
        raise _Tie(f"which is the {' and which the '.join(names)}", readings)
    found.update(zip(names, able, strict=False))


def _is_row_number(table: ColumnRoles, at: int, name: str) -> bool:
    if table.names and _ROW_NAME.fullmatch(name):
        # R calls its row numbers so, but also the rows of a matrix in long form.
        repeats = len({row[at] for row in table.sample}) < len(table.sample)
        return not (repeats or any(map(_COLUMN_NAME.fullmatch, map(headers.key, table.names))))
    if table.names:
        return bool(_ROW_NUMBER.match(name))
    before_text = at == 0 and table.kinds[1:3] == ["text", "text"]
    return before_text and len(table.sample) >= 3 and _counts_up(table.sample)


def _has_rivals(table: ColumnRoles, able: list[int], count: int, names: dict[int, str]) -> bool:
    """Whether others of the columns may as well be the ids as the first `count`."""
    taken, rest, kinds = able[:count], able[count:], table.kinds
    if not _is_named(table):
        passed = [at for at in names if at < taken[-1] and at not in taken and kinds[at] != "empty"]
        if not all(can_be_id(table, at, "") for at in passed):
            return True
        if count < 2 or not rest or len(table.sample) < 20 or not table.facts.is_text:
            return False
        # A first column of 0, 1, 2, ... may number the rows, if the third is like the second.
        second, third = ({row[at] for row in table.sample} for at in (taken[1], rest[0]))
        is_like = kinds[rest[0]] == kinds[taken[1]] and len(third) > max(5, len(second) / 2)
        return is_like and _counts_up(table.sample)
    if count > 1 and rest and names[taken[0]] == "id":
        return True
    first, last = ({row[at] for row in table.sample} for at in (taken[0], taken[-1]))
    usual = {at for at in able if headers.is_usual(names[at])}
    rivals = {at for at in rest if kinds[at] == "text" or (at in usual and taken[-1] not in usual)}
    is_plain = (count > 1 and first & last) or (usual.issuperset(taken) and not usual & rivals)
    return bool(rivals) and not is_plain


def _values_by_place(table: ColumnRoles, roles: Sequence[Role], found: Places) -> None:
    named, last = _is_named(table), max(found.values(), default=-1)
    for role in roles:
        if role.name in found or (named and not role.guess):
            continue
        free = free_columns(table, found)
        kinds = _FITTING.get(role.kind, ()) + ("boolean",) * role.kind.startswith("float")
        able = [at for at in free if table.kinds[at] in kinds]
        if not named:
            able = [at for at in able if at > last or role.kind == "time"]
        elif amounts := [at for at in able if _AMOUNT.search(free[at])]:
            able = amounts
        else:
            others = (_ROW_NUMBER.match, _ROW_NAME.fullmatch, _NO_ID.search, _NO_VALUE.search)
            able = [at for at in able if not any(says(free[at]) for says in others)]
        # True and false are 1 and 0, but beside a number they are only a flag.
        able = [at for at in able if table.kinds[at] != "boolean"] or able
        able = able if named else able[:1]
        # Where no name is known, as in another language, the header says nothing.
        is_sure = not named or amounts or not headers.role_names(table.names or (), roles)
        if len(able) > 1 or (able and not is_sure):
            readings = [found | {role.name: at} for at in able[:3]]
            raise _Tie(f"which is the {role.name}, if any", [*readings, found])
        found.update((role.name, at) for at in able)


def unclear(table: ColumnRoles, question: str, *readings: Places, other: str = "") -> InputError:
    """A question, with each of the readings as an option that is ready to paste."""
    return InputError(
        f"{table.name} has {shown(table)}, and it is not clear {question}. Say which column is "
        f"which, as in {' or '.join(as_option(table, each) for each in readings[:4])}{other}."
    )


def as_option(table: ColumnRoles, reading: Places) -> str:
    """Columns go by their names, where those are unique and need no quotes in a shell."""
    names, pieces = table.names or [""] * table.width, []
    for role, at in sorted(reading.items(), key=lambda item: item[1]):
        is_plain = re.fullmatch(r"[^\W\d][\w.-]*", names[at]) and names.count(names[at]) == 1
        is_plain = is_plain or (names[at].isdigit() and names.count(names[at]) == 1)
        pieces.append(f"{role}={names[at] if is_plain else at + table.facts.first_column}")
    return option("columns", ",".join(pieces))


def shown(table: ColumnRoles) -> str:
    if table.names:
        return f"the columns {listed(table.names, 8)}"
    like = f", like {listed(table.sample[0], 8)}" if table.sample else ""
    return counted(table.width, "column") + like


def position(table: ColumnRoles, column: Any) -> int:
    """A column's place from 0, given its name or its number from 1."""
    text, names = str(column).strip(), table.names or []
    for form in (str, str.casefold, headers.key) if isinstance(column, str) else ():
        found = [at for at, name in enumerate(names) if form(name) == form(text) and form(text)]
        if len(found) == 1:
            return found[0]
        if found:
            raise InputError(f"{table.name} has two columns named {quote(text)}. Give a number.")
    first = table.facts.first_column
    if headers.is_integer(text) and len(text) < 10 and 0 <= int(text) - first < table.width:
        return int(text) - first
    raise InputError(
        f"{table.name} has no column {quote(text)}: it has {shown(table)}. "
        f"Give {'a name, or ' if names else ''}a number from {first} to {table.width - 1 + first}."
    )


def as_given(table: ColumnRoles, roles: Sequence[Role], columns: Any) -> Places:
    """`columns` is by role (weight=3), each column's role (-,source,target), or in order (2,1)."""
    if isinstance(columns, str):
        columns = [piece.strip() for piece in columns.split(",")]
    if not isinstance(columns, Mapping | Sequence) or not columns:
        raise InputError(f"{option('columns')} is {quote(columns)}, but must name columns.")
    names = {headers.key(name) for name in table.names or ()}
    words = [str(each) for each in columns if not _is_skip(each)]
    roles_only = all(_role_named(word, roles) for word in words)
    if isinstance(columns, Mapping):
        found = _by_role(table, roles, columns)
    elif words and all("=" in word and headers.key(word) not in names for word in words):
        found = _by_role(table, roles, dict(word.split("=", 1) for word in words))
    elif roles_only and not names.issuperset(map(headers.key, words)):
        found = _in_file_order(table, roles, columns)
    else:
        found = _in_role_order(table, roles, columns)
    if missing := [role.name for role in roles if role.required and role.name not in found]:
        raise _misgiven(f"gives no {missing[0]}", roles)
    if len(set(found.values())) < len(found):
        raise _misgiven("gives one column two roles", roles)
    return found


def _is_skip(column: Any) -> bool:
    return column is None or str(column).strip() in _SKIP


def _misgiven(fault: str, roles: Sequence[Role]) -> InputError:
    known = ", ".join(role.name for role in roles)
    return InputError(f"{option('columns')} {fault}. Write role=column; the roles are: {known}.")


def _role_named(word: str, roles: Sequence[Role]) -> Role | None:
    ranked = [(rank, at) for at, role in enumerate(roles) if (rank := headers.rank(word, role))]
    return roles[min(ranked)[1]] if ranked else None


def _by_role(table: ColumnRoles, roles: Sequence[Role], columns: Mapping[Any, Any]) -> Places:
    """Required roles that are left out are found as usual. Optional ones stay out."""
    found = {}
    for name, column in columns.items():
        if (role := _role_named(str(name), roles)) is None:
            raise _misgiven(f"names {quote(name)}", roles)
        if not _is_skip(column) or column in (table.names or ()):
            found[role.name] = position(table, column)
    return found | detect(table, [role for role in roles if role.required], found)


def _in_file_order(table: ColumnRoles, roles: Sequence[Role], columns: Sequence[Any]) -> Places:
    found: Places = {}
    for at, word in enumerate(columns):
        if (role := _role_named(str(word), roles)) is None:
            continue
        if role.name in found:
            raise _misgiven("gives a role twice", roles)
        is_headed = table.names and at < table.width and not table.facts.fixed_columns
        stated = _role_named(table.names[at], roles) if table.names and is_headed else None
        if at >= table.width or stated not in (None, role):
            fault = f"makes column {at + 1} the {role.name}, but {table.name} has {shown(table)}"
            raise _misgiven(fault, roles)
        found[role.name] = at
    return found


def _in_role_order(table: ColumnRoles, roles: Sequence[Role], columns: Sequence[Any]) -> Places:
    """Past the required roles, a column that is plainly a time or a type becomes that."""
    found: Places = {}
    free = list(roles)
    for column in columns:
        if not free:
            raise _misgiven("names too many columns", roles)
        role = free[0]
        if not _is_skip(column):
            at = position(table, column)
            if not role.required:
                kind, name = table.kinds[at], table.names[at] if table.names else ""
                fits = (each for each in free if kind in _FITTING.get(each.kind, _WORDS))
                role = _role_named(name, free) or next(fits, role)
            found[role.name] = at
        elif role.required:
            continue
        free.remove(role)
    return found
