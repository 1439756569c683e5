"""Decides which columns of a click log are its label and features, and finds them again later."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

from graphmill.base.errors import InputError, option, printable, quote
from graphmill.base.settings import setting
from graphmill.ctr.cells import Spelling
from graphmill.ctr.features import ColumnKind, ColumnRule, check_crosses
from graphmill.io import headers, roles
from graphmill.io.cells import MISSING, written
from graphmill.io.options import ReadOptions, Role
from graphmill.io.parts import listed
from graphmill.io.reader import Source

LABEL = Role(
    "label", "float32", "click clicked is_click is_clicked target y class converted conversion"
)
# The words that a label may be without `positive`, in any case.
LABEL_WORDS = dict.fromkeys(["1", "true", "t", "yes", "y"], 1)
LABEL_WORDS |= dict.fromkeys(["0", "-1", "false", "f", "no", "n"], 0)
CRITEO = ["label", *(f"I{i}" for i in range(1, 14)), *(f"C{i}" for i in range(1, 27))]
# Names that only hint at the label, matched against their words; and those that say little.
_ABOUT_CLICKS = re.compile(r"\b(clicked|converted|label)\b|^(is|has|did|ad) (click|conversion)$")
_ABOUT_THE_PAST = re.compile(r"\b(before|prev|previous|previously|prior|last|ever|past)\b")
_VAGUE = ("target", "y", "class")
_WEIGHT = re.compile("(sample|row|instance|example|importance|case)weights?")


@dataclass(frozen=True, kw_only=True, eq=False)
class ClickReadOptions(ReadOptions):
    """Columns are given by header name or by number from 1, as a list or with commas between."""

    label: Any = setting(None, "The column that says whether there was a click.", stored=False)
    positive: Any = setting(
        None, "The label's value that counts as a click, if it is not 1, true or yes.", stored=False
    )
    weight: Any = setting(
        None, "The column of sample weights, which count in training and in scores.", stored=False
    )
    ignore: Any = setting(None, "Columns to leave out, such as id,time.", stored=False)
    numeric: Any = setting(
        None, "Columns to treat as numbers, whatever they look like.", stored=False
    )
    categorical: Any = setting(
        None, "Columns to treat as categories, whatever they look like.", stored=False
    )


@dataclass(frozen=True)
class LogColumns:
    """A log's layout. Lines of features have no names and no rules."""

    names: tuple[str, ...] = ()
    label: str = ""
    rules: tuple[ColumnRule, ...] = ()
    # False if the names are only the columns' numbers.
    named: bool = False
    weight: str | None = None
    # The label's two values as written, if they are not among `LABEL_WORDS`.
    positive: str | None = None
    negative: str | None = None

    def of_kind(self, *kinds: ColumnKind) -> tuple[str, ...]:
        return tuple(rule.name for rule in self.rules if rule.kind in kinds)

    @property
    def numeric(self) -> tuple[str, ...]:
        return self.of_kind("number", "buckets")

    @property
    def categorical(self) -> tuple[str, ...]:
        return self.of_kind("category", "text")

    def stored(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_stored(cls, stored: Mapping[str, Any]) -> "LogColumns":
        """Format 1 has two lists of names in place of rules."""
        if "rules" in stored:
            check_crosses(rules := [ColumnRule.from_stored(each) for each in stored["rules"]])
        else:
            rules = [ColumnRule(str(name), "buckets") for name in stored["numeric"]]
            rules += [ColumnRule(str(name), "text") for name in stored["categorical"]]
        names = tuple(map(str, stored["names"]))
        if {rule.name for rule in rules} - set(names) or bool(rules) != bool(names):
            raise ValueError
        texts = (stored.get(name) for name in ("weight", "positive", "negative"))
        optional = (None if text is None else str(text) for text in texts)
        return cls(names, str(stored["label"]), tuple(rules), bool(stored["named"]), *optional)

    @classmethod
    def of(
        cls, source: Source, reading: ClickReadOptions, older: "LogColumns | None" = None
    ) -> "LogColumns":
        """The layout that a log and the options show. Nothing is guessed that `older` settled."""
        positive = None if reading.positive is None else written(reading.positive).strip()
        if source.facts.shape_of_rows == "features":
            for name in ("label", "weight", "ignore", "numeric", "categorical"):
                if getattr(reading, name) is not None:
                    raise _no_columns(source, name)
            return cls(positive=positive)
        names, named = _names(source)
        # Without a header the names are ours, and numbers go by the file's own first column.
        known = names if named else []
        ignored, amounts, categories = (
            set(_positions(source, known, given))
            for given in (reading.ignore, reading.numeric, reading.categorical)
        )
        if both := amounts & categories:
            raise InputError(
                f"The column {quote(names[min(both)])} is in both {option('numeric')} and "
                f"{option('categorical')}. Leave it out of one."
            )
        # A nameless column under a header is a row number, or follows a last separator.
        ignored |= {at for at, name in enumerate(source.names or ()) if not name}
        settled = older.places_in(source) if older else {}
        taken = ignored | amounts | categories
        weight = settled.get(older.weight or "") if older else None
        if weight is None or weight in taken or reading.weight is not None:
            weight = _weight(source, known, reading, taken | {*settled.values()})
        ignored |= set() if weight is None else {weight}
        if reading.label is not None:
            at_label = _position(source, known, reading.label)
        elif older is None or (at_label := settled.get(older.label, -1)) < 0:
            at_label = _likely_label(source, known, ignored, positive)
        if at_label == weight:
            raise InputError(
                f"The column {quote(names[at_label])} cannot be both the label and the weight. "
                f"Check {option('label')} and {option('weight')}."
            )
        kinds: dict[int, ColumnKind] = dict.fromkeys(amounts, "number")
        kinds |= dict.fromkeys(categories, "category")
        rules = tuple(
            ColumnRule(
                names[at],
                kinds.get(at, "open"),
                refuses_words=at in amounts,
                spelling=Spelling(verbatim=at in categories),
            )
            for at in range(source.width)
            if at != at_label and at not in ignored
        )
        if not rules:
            raise InputError(
                f"{source.name} has {roles.shown(source)}, which leaves no feature beside the "
                f"label. Check {option('ignore')} and {option('separator')}."
            )
        weight_name = None if weight is None else names[weight]
        return cls(tuple(names), names[at_label], rules, named, weight_name, positive)

    def continued_in(self, source: Source, reading: ClickReadOptions) -> "LogColumns":
        """For a warm start: these columns, and those of the log that they lack."""
        places = self.places_in(source)
        given = [getattr(reading, name) for name in ("label", "weight", "positive")]
        given += [reading.ignore, reading.numeric, reading.categorical]
        if given.count(None) == len(given) and not (self.named and source.names):
            return self
        asked = LogColumns.of(source, reading, self)
        if reading.positive is not None and self.positive not in (None, asked.positive):
            raise _other_columns()
        same = replace(self, positive=self.positive or asked.positive)
        if not self.names:
            return same
        by_place = {asked.names.index(rule.name): rule for rule in asked.rules}
        known = {places[rule.name]: rule for rule in self.rules if rule.kind != "unused"}
        allowed = {"number": ("number", "time", "buckets"), "category": ("category", "text")}
        for at, rule in known.items():
            if at not in by_place or rule.kind not in allowed.get(by_place[at].kind, [rule.kind]):
                raise _other_columns()
        if reading.label is not None and places.get(self.label) != asked.names.index(asked.label):
            raise _other_columns()
        # What the model left out on purpose stays out, unless an option names it.
        left_out = {places.get(name) for name in self.names if name not in self.of_kind("unused")}
        new = [
            rule
            for at, rule in by_place.items()
            if at not in known and (at not in left_out or rule.kind != "open")
        ]
        # A log without a header names its columns otherwise than the model does.
        own_names = {asked.names[at]: name for name, at in places.items()}
        weight = asked.weight and own_names.get(asked.weight, asked.weight)
        added = [*(rule.name for rule in new), *filter(None, [weight])]
        names = tuple(dict.fromkeys([*self.names, *added]))
        return replace(same, names=names, rules=(*known.values(), *new), weight=weight)

    def places_in(self, source: Source) -> dict[str, int]:
        """Where a log keeps each of these columns. It may lack any but the features."""
        if (source.facts.shape_of_rows == "features") != (not self.names):
            learned = "columns" if self.names else "lines of features, such as libSVM's"
            raise InputError(
                f"{source.name} is {source.facts.format}, but the model learns from {learned}. "
                "Give it a file of the same kind."
            )
        if not self.names:
            return {}
        names, named = _names(source)
        features = [rule.name for rule in self.rules if rule.kind != "unused"]
        if named and self.named:
            found = _places(names, self.names)
            lacking = [name for name in features if name not in found]
            if not lacking:
                return found
            if source.names:
                raise InputError(
                    f"{source.name} has no column {quote(lacking[0])}, which the model learns "
                    f"from. It has {roles.shown(source)}."
                )
        for absent in ((), (self.label,), (self.label, self.weight)):
            layout = [name for name in self.names if name not in absent]
            if len(layout) == source.width:
                return {name: at for at, name in enumerate(layout)}
        raise InputError(
            f"{source.name} has {roles.shown(source)}, but the model learns from {len(self.names)} "
            "columns, label included. Give it a file in that layout."
        )


def _names(source: Source) -> tuple[list[str], bool]:
    """Distinct names, and whether they mean anything."""
    if not source.names:
        start = len(CRITEO) - source.width  # Criteo's test files have no label
        if start in (0, 1) and _is_like_criteo(source, 14 - start):
            return CRITEO[start:], True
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


def _places(names: Sequence[str], wanted: Sequence[str]) -> dict[str, int]:
    """By the very name, or else by the only one that has its letters and digits."""
    exact, alike = {name: at for at, name in enumerate(names)}, dict[str, int | None]()
    for at, key in enumerate(map(headers.key, names)):
        alike[key] = at if key and key not in alike else None
    found = {name: exact.get(name, alike.get(headers.key(name))) for name in wanted}
    return {name: at for name, at in found.items() if at is not None}


def _position(source: Source, names: list[str], column: Any) -> int:
    return names.index(column) if column in names else source.position(column)


def _positions(source: Source, names: list[str], given: Any) -> list[int]:
    if isinstance(given, str) and given not in names:
        given = [piece.strip() for piece in given.split(",") if piece.strip()]
    elif isinstance(given, str) or not isinstance(given, Iterable):
        given = [] if given is None else [given]
    return [_position(source, names, column) for column in given]


def columns_named(source: Source, given: Any) -> dict[str, int]:
    """The names and places of the columns that a user lists."""
    if given is None:
        return {}
    if source.facts.shape_of_rows == "features":
        raise _no_columns(source, "keep")
    names, named = _names(source)
    return {names[at]: at for at in _positions(source, names if named else [], given)}


def _no_columns(source: Source, name: str) -> InputError:
    return InputError(
        f"{source.name} lists each row's features, and has no columns. Leave {option(name)} out."
    )


def _weight(
    source: Source, names: list[str], reading: ClickReadOptions, taken: set[int]
) -> int | None:
    """A bare `weight` may be a parcel's, so only a name like `sample_weight` is taken unasked."""
    if reading.weight is not None:
        return _position(source, names, reading.weight)
    found = [at for at, name in enumerate(names) if _WEIGHT.fullmatch(headers.key(name))]
    if len(found := [at for at in found if at not in taken]) > 1:
        raise InputError(
            f"{source.name} has {listed([names[at] for at in found])}, and it is not clear which "
            f"is the weight. Name it with {option('weight')}, and {option('ignore')} the others."
        )
    return found[0] if found else None


def _first_values(source: Source, at: int) -> set[str]:
    return {row[at].lower().removesuffix(".0") for row in source.sample} - MISSING


def _likely_label(source: Source, names: list[str], ignored: set[int], positive: str | None) -> int:
    """Of the columns not ignored, the one that may be the label, by its name and first values."""
    free = [at for at in range(source.width) if at not in ignored]
    if names:
        usual = [at for at in free if headers.rank(names[at], LABEL)]
        words = {at: " ".join(headers.words(names[at])) for at in free if at not in usual}
        hinted = [
            at
            for at, name in words.items()
            if _ABOUT_CLICKS.search(name) and not _ABOUT_THE_PAST.search(name)
        ]
        able = [at for at in usual if len(_first_values(source, at)) <= 2]
        if all(headers.key(names[at]) in _VAGUE for at in able):
            able += [at for at in hinted if len(_first_values(source, at)) <= 2]
        able = able or usual[:1]
    else:
        firsts = {at: _first_values(source, at) for at in free}
        if positive is None:
            able = [at for at in free if firsts[at] and firsts[at] <= LABEL_WORDS.keys()]
            # Beside a first column that has both values, one that never varies is no rival.
            if able and able[0] == free[0] and len(firsts[free[0]]) > 1:
                able = [at for at in able if len(firsts[at]) > 1]
        else:
            able = [at for at in free if positive.lower() in firsts[at] and len(firsts[at]) <= 2]
        # A first column with two values, or with a bad one, is as likely as a later one of 0 and 1.
        if able and able[0] != free[0] and positive is None and len(firsts[free[0]]) <= 3:
            able.insert(0, free[0])
        able = able or free[:1]
    if len(able) == 1:
        return able[0]
    if not able:
        raise InputError(
            f"{source.name} has {roles.shown(source)}, and none is plainly the label. "
            f"Name it with {option('label')}."
        )
    choices = [names[at] if names else at + source.facts.first_column for at in sorted(able)[:4]]
    raise InputError(
        f"{source.name} has {roles.shown(source)}, and it is not clear which is the label. "
        f"Pass {printable(' or '.join(option('label', each) for each in choices))}."
    )


def _other_columns() -> InputError:
    return InputError(
        f"The model in {option('init')} has its own label and features, and these differ. "
        "Leave those options out, or start without it."
    )


def holds_text(source: Source, at: int) -> bool:
    """Unlike `source.kinds`, this looks at one column; a log has many, and most do not matter."""
    return headers.kind_of([row[at] for row in source.sample]) in ("text", "date", "boolean")
