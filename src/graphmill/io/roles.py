"""Decides which column plays which role: as the caller says, else by name, else by position."""

import re
from collections.abc import Mapping, Sequence
from typing import Any, Protocol

from graphmill.base.errors import InputError, option, quote
from graphmill.base.messages import counted
from graphmill.io import headers
from graphmill.io.cells import MISSING
from graphmill.io.options import Role, SourceInfo
from graphmill.io.parts import listed

_SKIP = ("", "-", "_", "skip", "ignore", "none")
_ROW_NUMBERS = re.compile(
    r"|unnamed\d+|index|indexlevel\d+|row(id|no|number)?|(edge|link)(id|no)|no"
)
_FITTING = {
    "float32": ("integer", "number"),
    "float64": ("integer", "number"),
    "time": ("time", "date"),
}


class ColumnRoles(Protocol):
    name: str
    names: list[str] | None
    width: int
    sample: list[list[str]]
    facts: SourceInfo

    @property
    def kinds(self) -> list[str]: ...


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


def as_given(table: ColumnRoles, roles: Sequence[Role], columns: Any) -> dict[str, int]:
    """`columns` is by role (weight=3), in the roles' order (2,1), or each column's role."""
    if isinstance(columns, str):
        columns = [piece.strip() for piece in columns.split(",")]
    if not isinstance(columns, Mapping | Sequence) or not columns:
        raise InputError(f"{option('columns')} is {quote(columns)}, but must name columns.")
    names = {headers.key(name) for name in table.names or ()}
    if isinstance(columns, Sequence):
        words = [str(each) for each in columns if each is not None and str(each) not in _SKIP]
        if words and all("=" in word and headers.key(word) not in names for word in words):
            columns = dict(word.split("=", 1) for word in words)
    if isinstance(columns, Mapping):
        found = _by_role(table, roles, columns)
    elif not {headers.key(word) for word in words} <= names and all(
        _role_named(word, roles) for word in words
    ):
        found = _in_file_order(table, roles, columns)
    else:
        found = _in_role_order(table, roles, columns)
    missing = [role.name for role in roles if role.required and role.name not in found]
    if missing or len(set(found.values())) < len(found):
        fault = f"gives no {missing[0]}" if missing else "gives one column two roles"
        raise InputError(f"{option('columns')} {fault}. {_how(roles)}")
    return found


def _how(roles: Sequence[Role]) -> str:
    example = ",".join(f"{role.name}={at + 1}" for at, role in enumerate(roles[:3]))
    return f"Say which column is which, as in {option('columns', example)}."


def _role_named(word: str, roles: Sequence[Role]) -> Role | None:
    ranked = [(rank, at) for at, role in enumerate(roles) if (rank := headers.rank(word, role))]
    return roles[min(ranked)[1]] if ranked else None


def _by_role(
    table: ColumnRoles, roles: Sequence[Role], columns: Mapping[Any, Any]
) -> dict[str, int]:
    """Required roles that are left out are found as usual. Optional ones stay out."""
    found = {}
    for name, column in columns.items():
        if (role := _role_named(str(name), roles)) is None:
            known = ", ".join(role.name for role in roles)
            raise InputError(
                f"{option('columns')} names {quote(name)}, but the roles are: {known}."
            )
        if column is not None and (
            str(column).strip() not in _SKIP or column in (table.names or ())
        ):
            found[role.name] = position(table, column)
    return found | detect(table, [role for role in roles if role.required], found)


def _in_file_order(
    table: ColumnRoles, roles: Sequence[Role], columns: Sequence[Any]
) -> dict[str, int]:
    named = [(at, _role_named(str(word), roles)) for at, word in enumerate(columns) if word]
    found = {role.name: at for at, role in named if role}
    if len(found) < sum(role is not None for _, role in named):
        raise InputError(f"{option('columns')} gives a role twice. {_how(roles)}")
    for name, at in found.items():
        if at >= table.width:
            raise InputError(
                f"{table.name} has {shown(table)}, so none is the {name}. {_how(roles)}"
            )
        stated = _role_named(table.names[at], roles) if table.names else None
        if stated and stated.name != name and not table.facts.fixed_columns:
            raise InputError(
                f"{option('columns')} makes column {at + 1} the {name}, but {table.name} has "
                f"{shown(table)}. {_how(roles)}"
            )
    return found


def _in_role_order(
    table: ColumnRoles, roles: Sequence[Role], columns: Sequence[Any]
) -> dict[str, int]:
    """Past the required roles, a column that is plainly a time or a type becomes that."""
    found: dict[str, int] = {}
    free = list(roles)
    for column in columns:
        if not free:
            known = ", ".join(role.name for role in roles)
            raise InputError(f"{option('columns')} names too many columns. The roles are: {known}.")
        role = free[0]
        if column is not None and str(column) not in _SKIP:
            at = position(table, column)
            if not role.required:
                kind, name = table.kinds[at], table.names[at] if table.names else ""
                fits = (each for each in free if kind in _FITTING.get(each.kind, ("text",)))
                role = _role_named(name, free) or next(fits, role)
            found[role.name] = at
        elif role.required:
            continue
        free.remove(role)
    return found


def detect(table: ColumnRoles, roles: Sequence[Role], found: dict[str, int]) -> dict[str, int]:
    """Adds to the columns already `found`."""
    found = dict(found)
    if table.facts.shape and not found:
        numbers = [role for role in roles[2:] if role.kind.startswith("float")]
        found = {
            role.name: at for at, role in enumerate([*roles[:2], *numbers][: min(3, table.width)])
        }
    elif table.names:
        _by_name(table, roles, found)
    _required_by_position(table, roles, found)
    last = max(found.values(), default=-1)
    # pandas numbers the columns that have no names.
    named = any(name and not name.isdigit() for name in table.names or ())
    for role in roles:
        if role.name not in found and (role.guess or not named):
            for at in range(0 if named else last + 1, table.width):
                taken = at in found.values() or (named and _is_other(table, at))
                if not taken and table.kinds[at] in _FITTING.get(role.kind, ("text",) * role.guess):
                    found[role.name] = at
                    break
    return {role.name: found[role.name] for role in roles if role.name in found}


def _is_other(table: ColumnRoles, at: int) -> bool:
    """Whether a column is named as a row number, an id or a time."""
    words = headers.words(table.names[at]) if table.names else []
    timed = {"id", "time", "timestamp", "date", "year", "ts"} & set(words)
    return bool(timed or _ROW_NUMBERS.fullmatch("".join(words)))


def _by_name(table: ColumnRoles, roles: Sequence[Role], found: dict[str, int]) -> None:
    names = (table.names or [])[:4096]
    ranked = sorted(
        (rank, order, at)
        for order, role in enumerate(roles)
        for at, name in enumerate(names)
        if (rank := headers.rank(name, role))
        and (role.required or table.kinds[at] != "empty" or not table.sample)
    )
    for rank, order, at in ranked:
        role = roles[order]
        if role.name in found or at in found.values():
            continue
        if sum(each[:2] == (rank, order) for each in ranked) > 1:
            raise InputError(
                f"{table.name} has two columns named {quote(names[at])}. {_how(roles)}"
            )
        found[role.name] = at
    ids = {name for role in roles if role.kind == "id" for name in headers.names_of(role)}
    for role in roles:  # such as combined_score, but not source_weight
        for at, words in enumerate(map(headers.words, names) if role.kind in _FITTING else ()):
            free = role.name not in found and at not in found.values()
            fits = words[1:] and words[-1] in headers.names_of(role)[:4] and words[0] not in ids
            if free and fits and table.kinds[at] in _FITTING[role.kind]:
                found[role.name] = at


def _required_by_position(table: ColumnRoles, roles: Sequence[Role], found: dict[str, int]) -> None:
    needed = [role for role in roles if role.required and role.name not in found]
    if not needed:
        return
    free = [at for at in range(table.width) if at not in found.values()]
    unclear = False
    if not table.facts.fixed_columns and table.sample:
        filled = [at for at in free if any(row[at] for row in table.sample)]
        free = filled if len(filled) >= len(needed) else free
        spare = [at for at in free[:2] if _numbers_the_rows(table, at, needed)]
        free = (
            [at for at in free if at not in spare]
            if len(free) - len(spare) >= len(needed)
            else free
        )
        unclear = len(free) > len(needed) and _is_unclear(table, needed, free)
    if len(free) < len(needed):
        wanted = ", ".join(role.name for role in roles if role.required)
        remedy = (
            f"name the {option('separator')}" if table.width == 1 else f"see {option('columns')}"
        )
        raise InputError(
            f"{table.name} has {shown(table)}, but these are needed: {wanted}. "
            f"Check that it is the right file, or {remedy}."
        )
    if unclear:
        raise InputError(
            f"{table.name} has {shown(table)}, and it is not clear which is the "
            f"{' and which the '.join(role.name for role in needed)}. {_how(roles)}"
        )
    found.update(zip((role.name for role in needed), free, strict=False))


def _counts_up(table: ColumnRoles, at: int) -> bool:
    values = [row[at] for row in table.sample]
    return any(values == [str(base + row) for row in range(len(values))] for base in (0, 1))


def _numbers_the_rows(table: ColumnRoles, at: int, needed: list[Role]) -> bool:
    """A pandas index, say."""
    if table.names:
        return bool(_ROW_NUMBERS.fullmatch(headers.key(table.names[at])))
    pairs = [role.kind for role in needed[:2]] == ["id", "id"] and len(table.sample) >= 3
    return at == 0 and pairs and table.kinds[1:3] == ["text", "text"] and _counts_up(table, 0)


def _is_unclear(table: ColumnRoles, needed: list[Role], free: list[int]) -> bool:
    kinds, taken, rest = table.kinds, free[: len(needed)], free[len(needed) :]
    ids = [at for at, role in zip(taken, needed, strict=True) if role.kind == "id"]
    if any(kinds[at] == "date" or _holds_fractions(table, at) for at in ids):
        return True
    if table.names:
        names = table.names
        if len(ids) > 1 and any(headers.key(names[at]) in ("id", "year", "time") for at in ids):
            return True
        values = [{row[at] for row in table.sample} for at in ids]
        usual = [
            headers.is_usual(name) or headers.words(name)[-1:] == ["id"]
            for name in names[: free[-1] + 1]
        ]
        rivals = [at for at in rest if kinds[at] == "text"]
        if not (ids and rivals) or (len(ids) > 1 and values[0] & values[1]):
            return False
        return not all(usual[at] for at in ids) or any(usual[at] for at in rivals)
    # A first column of 0, 1, 2, ... may be an index, if there are ids enough without it.
    if len(ids) < 2 or len(table.sample) < 20 or not _counts_up(table, taken[0]):
        return False
    second, third = ([row[at] for row in table.sample] for at in (taken[1], rest[0]))
    chain = second[:-1] == [row[taken[0]] for row in table.sample[1:]]
    alike = max(map(len, second)) == max(map(len, third)) and 2 * len({*third}) >= len({*second})
    return kinds[rest[0]] == kinds[taken[1]] and len({*third}) > 5 and alike and not chain


def _holds_fractions(table: ColumnRoles, at: int) -> bool:
    fraction = re.compile(r"-?\d*+[.,]0*+[1-9]\d*+")
    return table.kinds[at] == "number" and any(fraction.fullmatch(row[at]) for row in table.sample)


def is_header(row: list[str], below: list[list[str]], roles: Sequence[Role]) -> bool:
    named = [cell for cell in row if cell]
    known, values = headers.known_names(named, roles), sum(map(headers.is_value, named))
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
    forms = {re.sub(r"\d+", "0", cell) for cell in again if not headers.is_value(cell)}
    alike = sum(re.sub(r"\d+", "0", cell) in forms for cell in named[:64])
    pairs = [(cell, column) for cell, column in zip(row, columns, strict=False) if cell]
    above_values = [
        cell for cell, column in pairs if headers.kind_of(column) not in ("text", "empty")
    ]
    if values:  # such as id,0,1,2
        counting = [cell for cell in named if headers.is_value(cell)]
        numbered = counting in ([str(at + base) for at in range(values)] for base in (0, 1))
        return not alike and (
            (known >= 2 and not all(map(headers.is_value, above_values)))
            or (
                numbered
                and values >= 3
                and headers.key(named[0]) in ("id", "node", "nodeid", "name")
            )
        )
    if any(cell.lower() not in MISSING for cell in above_values):
        return known >= 2 or alike <= known
    if any(len(cell) == 1 for cell in named) and any(len(cell) == 1 for cell in forms):
        return False  # u and v, among other letters
    if alike:
        return alike < known and known >= 2
    twins = re.fullmatch(r"(.{3,})[1a]\n\1[2b]", "\n".join(named[:2]).casefold())
    indexed = not row[0] and len(named) > 1 and all(map(headers.is_integer, columns[0]))
    if twins or indexed or known >= min(2, len(named)) or _above_codes(pairs):
        return True
    return known > 0 and len(below) >= 10 and headers.recurrence(below) >= 0.8


def _above_codes(pairs: list[tuple[str, tuple[str, ...]]]) -> bool:
    """Whether plain words stand above a column of codes, such as DB0042, addresses or UUIDs."""
    if not all(headers._WORDS.fullmatch(cell) and not cell.isupper() for cell, _ in pairs):
        return False  # words in capitals may be codes themselves: EGFR above TP53
    return any(
        len({*column}) >= 10 and all(map(headers._CODE.search, column)) for _, column in pairs
    )
