"""Decides which columns of a click log are its label and features, and finds them again later."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from graphmill.base.errors import InputError, option, quote
from graphmill.base.settings import setting
from graphmill.io import headers, roles
from graphmill.io.options import ReadOptions, Role
from graphmill.io.reader import Source

LABEL = Role("label", "float32", "click clicked is_click target y class converted conversion")
_CRITEO = ["label", *(f"I{i}" for i in range(1, 14)), *(f"C{i}" for i in range(1, 27))]
_FRACTION = re.compile(r"[-+]?[\d.,]*[.,]\d*[1-9]\d*([eE][-+]?\d+)?|[-+]?\d+[eE]-\d+")


@dataclass(frozen=True, kw_only=True, eq=False)
class ClickReadOptions(ReadOptions):
    """Columns are given by header name or by number from 1, as a list or with commas between."""

    label: Any = setting(None, "The column that says whether there was a click.", stored=False)
    ignore: Any = setting(None, "Columns to leave out, such as id,time.", stored=False)
    numeric: Any = setting(
        None, "Columns of amounts, beyond those with fractions and Criteo's counts.", stored=False
    )
    categorical: Any = setting(None, "Columns to take as categories anyway.", stored=False)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.columns is not None:
            raise InputError(
                f"{option('columns')} does not apply to a click log. Choose columns with "
                f"{option('label')} and {option('ignore')} when training."
            )


@dataclass(frozen=True)
class LogColumns:
    """A log's layout. A feature's name is hashed into its keys; lines of features have none."""

    names: tuple[str, ...] = ()
    label: str = ""
    numeric: tuple[str, ...] = ()
    categorical: tuple[str, ...] = ()
    # False if the names are only the columns' numbers.
    named: bool = False

    def fingerprint(self) -> str:
        """Checkpoints hold a checksum of this very text."""
        return (
            f"Columns(names={self.names!a}, label={self.label!a}, numeric={self.numeric!a}, "
            f"categorical={self.categorical!a}, named={self.named!a})"
        )

    @classmethod
    def of(cls, source: Source, reading: ClickReadOptions) -> "LogColumns":
        if source.facts.shape_of_rows == "features":
            for name in ("label", "ignore", "numeric", "categorical"):
                if getattr(reading, name) is not None:
                    raise InputError(
                        f"{source.name} lists each row's features, and has no columns. "
                        f"Leave {option(name)} out."
                    )
            return cls()
        names, named = _names(source)
        # Without a header the names are ours, and numbers go by the file's own first column.
        known = names if named else []
        ignored, amounts, categories = (
            _positions(source, known, given)
            for given in (reading.ignore, reading.numeric, reading.categorical)
        )
        if both := amounts & categories:
            raise InputError(
                f"The column {quote(names[min(both)])} is in both {option('numeric')} and "
                f"{option('categorical')}. Leave it out of one."
            )
        # A nameless column under a header is a row number, or follows a last separator.
        ignored |= {at for at, name in enumerate(source.names or ()) if not name}
        if reading.label is None:
            label = _likely_label(source, known, ignored)
        else:
            label = _position(source, known, reading.label)
        features = [at for at in range(source.width) if at != label and at not in ignored]
        if not features:
            raise InputError(
                f"{source.name} has {roles.shown(source)}, which leaves no feature beside the "
                f"label. Check {option('ignore')} and {option('separator')}."
            )
        amounts |= {at for at in features if _is_amount(source, names, at)} - categories
        return cls(
            tuple(names),
            names[label],
            tuple(names[at] for at in features if at in amounts),
            tuple(names[at] for at in features if at not in amounts),
            named,
        )

    def places_in(self, source: Source) -> dict[str, int]:
        """Where a log keeps each of these columns. It may lack the label."""
        if (source.facts.shape_of_rows == "features") != (not self.names):
            learned = "columns" if self.names else "lines of features, such as libSVM's"
            raise InputError(
                f"{source.name} is {source.facts.format}, but the model learns from {learned}. "
                "Give it a file of the same kind."
            )
        if not self.names:
            return {}
        names, named = _names(source)
        features = self.numeric + self.categorical
        if named and self.named:
            found = {name: _place(names, name) for name in (self.label, *features)}
            lacking = [name for name in features if found[name] is None]
            if not lacking:
                return {name: at for name, at in found.items() if at is not None}
            if source.names:
                raise InputError(
                    f"{source.name} has no column {quote(lacking[0])}, which the model learns "
                    f"from. It has {roles.shown(source)}."
                )
        for layout in (self.names, [name for name in self.names if name != self.label]):
            if len(layout) == source.width:
                return {name: at for at, name in enumerate(layout)}
        raise InputError(
            f"{source.name} has {roles.shown(source)}, but the model learns from {len(self.names)} "
            "columns, label included. Give it a file in that layout."
        )


def _names(source: Source) -> tuple[list[str], bool]:
    """Distinct names, and whether they mean anything."""
    if not source.names:
        start = len(_CRITEO) - source.width  # Criteo's test files have no label
        if start in (0, 1) and _is_like_criteo(source, 14 - start):
            return _CRITEO[start:], True
        return [str(at + 1) for at in range(source.width)], False
    names: dict[str, None] = {}
    for at, name in enumerate(source.names):
        while not name or name in names:
            name = f"{name}#{at + 1}"
        names[name] = None
    return list(names), True


def _is_like_criteo(source: Source, first_hash: int) -> bool:
    hashes = [cell for row in source.sample[:50] for cell in row[first_hash:] if cell]
    hexadecimal = sum(bool(re.fullmatch("[0-9a-f]{8}", cell)) for cell in hashes)
    return 2 * hexadecimal > len(hashes) and not any(
        holds_text(source, at) for at in range(first_hash)
    )


def _place(names: Sequence[str], name: str) -> int | None:
    if name in names:
        return names.index(name)
    alike = [at for at, each in enumerate(names) if headers.key(each) == headers.key(name)]
    return alike[0] if len(alike) == 1 and headers.key(name) else None


def _position(source: Source, names: list[str], column: Any) -> int:
    return names.index(column) if column in names else source.position(column)


def _positions(source: Source, names: list[str], given: Any) -> set[int]:
    if isinstance(given, str) and given not in names:
        given = [piece.strip() for piece in given.split(",") if piece.strip()]
    elif isinstance(given, str) or not isinstance(given, Iterable):
        given = [] if given is None else [given]
    return {_position(source, names, column) for column in given}


def _likely_label(source: Source, names: list[str], ignored: set[int]) -> int:
    """Of the columns not ignored, the one best named for it; without names, the first."""
    ranked = [
        (rank, at)
        for at in range(source.width)
        if at not in ignored and (rank := headers.rank(names[at], LABEL) if names else (0, 0))
    ]
    if not ranked:
        raise InputError(
            f"{source.name} has {roles.shown(source)}, and none is plainly the label. "
            f"Name it with {option('label')}."
        )
    return min(ranked)[1]


def _is_amount(source: Source, names: list[str], at: int) -> bool:
    """Whole numbers are categories, since they are so often ids, unless Criteo's names say not."""
    if names[at].upper() in _CRITEO[1:14] and not holds_text(source, at):
        return True
    return any(_FRACTION.fullmatch(row[at]) for row in source.sample) and not holds_text(source, at)


def holds_text(source: Source, at: int) -> bool:
    """Unlike `source.kinds`, this looks at one column; a log has many, and most do not matter."""
    return headers.kind_of([row[at] for row in source.sample]) in ("text", "date")
