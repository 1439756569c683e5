"""What each column of a click log gives the model, and the making of those features."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, get_args

import numpy as np

from graphmill.base.arrays import Array
from graphmill.base.rng import rng_key
from graphmill.ctr.cells import Spelling
from graphmill.ctr.rows import NO_VALUES, NO_WORDS, CodedChunk, PackedRows, Samples
from graphmill.kernels import cpu

# "open" is yet to be decided, and "unused" never repeats or never changes, so it gives nothing. The
# last two are those of format 1: logarithmic buckets, and text as it is written.
ColumnKind = Literal[
    "open", "number", "category", "time", "tags", "words", "unused", "buckets", "text"
]
TIME_PARTS = ("hour", "weekday", "day", "month")


@dataclass(frozen=True)
class ColumnRule:
    """A column's name is hashed into its keys."""

    name: str
    kind: ColumnKind = "open"
    # Each list of rising edges gives a feature: the bin of the number or the time.
    bins: tuple[tuple[float, ...], ...] = ()
    # Whether a number, or free text, is also a feature by its very value, as a category is.
    by_value: bool = False
    time_parts: tuple[str, ...] = ()
    # Whether a word among the numbers or times is a fault. Otherwise it is a feature.
    refuses_words: bool = False
    spelling: Spelling = Spelling()
    # Whether a category had so few values that a log with none of them is most likely misspelled.
    has_few_values: bool = False
    # Features of two columns together: one of its `recipes`, the other's name, and one of that's.
    crosses: tuple[tuple[int, str, int], ...] = ()

    @classmethod
    def from_stored(cls, stored: Mapping[str, Any]) -> "ColumnRule":
        bins = tuple(tuple(map(float, edges)) for edges in stored["bins"])
        parts, spelling = tuple(stored["time_parts"]), Spelling(**stored["spelling"])
        is_known = stored["kind"] in get_args(ColumnKind) and {*parts} <= {*TIME_PARTS}
        if not is_known or not all((np.diff([-math.inf, *edges]) > 0).all() for edges in bins):
            raise ValueError
        by_value, refuses_words = bool(stored["by_value"]), bool(stored["refuses_words"])
        name, few = str(stored["name"]), bool(stored.get("has_few_values"))
        crosses = tuple((int(a), str(other), int(b)) for a, other, b in stored["crosses"])
        given = bins, by_value, parts, refuses_words, spelling, few, crosses
        return cls(name, stored["kind"], *given)

    def salt(self, *path: int | str) -> np.uint64:
        return rng_key(0, *self.name.encode(errors="backslashreplace"), *path)

    def keys_of(self, codes: Array) -> Array:
        """The feature that each code gives as a category."""
        ones, no_pairs = np.ones(len(codes), np.float32), np.zeros(len(codes) + 1, np.int64)
        chunk = CodedChunk(ones, ones, codes[None], no_pairs, NO_WORDS, np.arange(len(codes)))
        return FeatureMaker([ColumnRule(self.name, "category")])(chunk.packed()).keys

    def recipes(self) -> list[tuple[int, np.uint64, tuple[float, ...]]]:
        """For each feature: how it is made, its salt, and its edges."""
        ways = cpu.click_cells
        whole = {"category": ways.BY_VALUE, "tags": ways.BY_TAG}
        whole |= {"buckets": ways.AS_KEY, "text": ways.AS_KEY}
        way = ways.BY_VALUE if self.by_value else whole.get(self.kind)
        found: list[Any] = [] if way is None else [(way, self.salt(), ())]
        found += [(ways.BY_WORD, self.salt("words"), ())] * (self.kind == "words")
        binned = ways.BY_TIME if self.kind == "time" else ways.BY_BIN
        found += [(binned, self.salt("bins", at), edges) for at, edges in enumerate(self.bins)]
        return found + [
            (ways.BY_HOUR + TIME_PARTS.index(part), self.salt(part), ()) for part in self.time_parts
        ]

    def crossable(self) -> list[int]:
        """The `recipes` that may be crossed: the value or the first bins, and a time's parts."""
        count = len(self.recipes()) if self.kind in ("number", "category", "time") else 0
        return [at for at in range(count) if at == 0 or at >= count - len(self.time_parts)]


def check_crosses(rules: Sequence[ColumnRule]) -> None:
    """For saved rules. Raises what `Stored.understood` reports."""
    by_name = {rule.name: rule for rule in rules}
    for rule in rules:
        for own, name, other in rule.crosses:
            if own not in rule.crossable() or other not in by_name[name].crossable():
                raise ValueError


class FeatureMaker:
    """Makes samples of rows whose columns follow `rules`. Lines of features have no rules.

    With `only`, it makes the features of that one column, and if `crossed` those that it shares
    with another. Weights are divided by `mean_weight`.
    """

    def __init__(
        self,
        rules: Sequence[ColumnRule],
        mean_weight: float = 1.0,
        only: int | None = None,
        crossed: bool = False,
    ) -> None:
        self._width, self._mean_weight = len(rules), np.float32(mean_weight)
        recipes, salts, edges = [], [], list[float]()
        several = (cpu.click_cells.BY_TAG, cpu.click_cells.BY_WORD)
        columns = range(len(rules)) if only is None else [only]
        found = [[(column, *recipe)] for column in columns for recipe in rules[column].recipes()]
        places = {rule.name: at for at, rule in enumerate(rules)}
        for column, rule in enumerate(rules) if only is None or crossed else ():
            for own, name, other in rule.crosses:
                if only in (None, column, at := places[name]):
                    found.append(
                        [(column, *rule.recipes()[own]), (at, *rules[at].recipes()[other])]
                    )
        for halves in sorted(found, key=lambda halves: halves[0][1] in several):
            recipe, salt = [-1] * 8, 0
            for at, (column, way, own_salt, own_edges) in enumerate(halves):
                recipe[4 * at : 4 * at + 4] = column, way, len(edges), len(own_edges) + 1
                salt = (3 * salt + int(own_salt)) % 2**64
                edges += [*own_edges, math.inf]
            recipes.append(recipe)
            salts.append(salt)
        self._is_ragged = any(halves[0][1] in several for halves in found)
        self._recipes = np.array(recipes, np.int64).reshape(-1, 8)
        self._salts, self._edges = np.array(salts, np.uint64), np.array(edges, np.float64)

    @property
    def columns(self) -> int:
        """The number of features in a sample, if that is the same for all; else 0."""
        return 0 if self._is_ragged else len(self._recipes)

    def __call__(self, rows: PackedRows) -> Samples:
        labels, weights = rows.labels_and_weights()
        pairs = int(rows.lengths().sum() - len(rows) * (cpu.click_cells.HEADER + self._width)) // 2
        keys = np.empty(pairs + len(rows) * len(self._recipes), np.uint64)
        offsets, values = np.zeros(len(rows) + 1, np.int64), NO_VALUES
        if self._width:
            recipes = self._recipes, self._salts, self._edges
            cpu.click_cells.table_features(
                rows.words, rows.starts, self._width, *recipes, offsets, keys
            )
        else:
            values = np.empty(pairs, np.float32)
            cpu.click_cells.listed_features(rows.words, rows.starts, offsets, keys, values)
        return Samples(labels, weights / self._mean_weight, offsets, keys[: offsets[-1]], values)
