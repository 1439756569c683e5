"""`LinkIndex`: the user's nodes and edge types as a model's numbers."""

import difflib
import functools
from dataclasses import dataclass
from typing import Any

import numpy as np

from graphmill.base.arrays import Array
from graphmill.base.errors import InputError, UnknownIdError, option, printable, quote
from graphmill.ids.id_map import IdMap, is_one_id
from graphmill.scoring.unlinked import type_bounds

SOURCE, TARGET = 0, 1


def written(edge_type: Any) -> str:
    """A triple of names as source,name,target."""
    return ",".join(map(str, edge_type)) if isinstance(edge_type, tuple) else str(edge_type)


@dataclass(frozen=True, eq=False)
class LinkIndex:
    id_map: IdMap
    edge_types: tuple[Any, ...]
    directed: bool
    # Whether relation r joins a source of node type a to a target of type b, at [r, a, b].
    meets: Array

    @property
    def is_typed(self) -> bool:
        return len(self.edge_types) > 1

    @functools.cached_property
    def numbers(self) -> dict[str, int]:
        """Of the edge types, by written form. A triple also goes by a middle name of its own."""
        middles = [kind[1] for kind in self.edge_types if isinstance(kind, tuple)]
        short = {name: at for at, name in enumerate(middles) if middles.count(name) == 1}
        return short | {written(kind): at for at, kind in enumerate(self.edge_types)}

    def find_relations(self, edge_types: Any) -> Array:
        """The number of each, or -1."""
        if isinstance(edge_types, list | tuple) and any(isinstance(x, tuple) for x in edge_types):
            edge_types = list(map(written, edge_types))
        distinct, (which,) = IdMap.of(edge_types)
        numbers = self.numbers
        return np.array([numbers.get(str(x), -1) for x in distinct.array.tolist()], np.int64)[which]

    def relations_of(self, edge_type: Any) -> Array:
        """`find_relations` for none, one or many, where an unknown one is an error."""
        if edge_type is None and not self.is_typed:
            return np.zeros(1, np.int64)
        known = list(map(written, self.edge_types))
        if edge_type is None:
            raise InputError(
                f"This model has {len(known):,} edge types, so it needs {option('edge_type')}, "
                f"such as {', '.join(map(quote, known[:3]))}."
            )
        if not known:
            raise InputError(f"This model's edges have no types. Leave out {option('edge_type')}.")
        is_triple = isinstance(edge_type, tuple) and isinstance(self.edge_types[0], tuple)
        is_one = is_one_id(edge_type) or (is_triple and isinstance(edge_type[0], str))
        many = [edge_type] if is_one else edge_type
        found = self.find_relations(many)
        if len(found) and found.min() < 0:
            missing = written(list(many)[int(found.argmin())])
            near = ", ".join(map(quote, difflib.get_close_matches(missing, known) or known[:3]))
            raise UnknownIdError(
                f"There is no edge type {quote(missing, 200)}. Write it as the input did, "
                f"like {near}."
            )
        return found

    def find_nodes(
        self, ids: Any, relations: Array, end: int, node_type: str | None = None
    ) -> Array:
        """The node of each id at that end of its relation, or -1. An id that several node types
        have is of the type that the relation has there."""
        spaces = list(self.id_map.spaces)
        if node_type is not None or len(spaces) < 2:
            return self.id_map.find(ids, node_type)
        found = np.stack([self.id_map.find(ids, space) for space in spaces], axis=1)
        usual = self.meets.max(axis=2 - end)[relations.clip(0)]
        if len(found) == 1:
            found = found.repeat(len(usual), axis=0)
        fitting = np.where(usual, found, -1)
        if not self.directed:  # either end may come first
            fitting = np.where((fitting >= 0).any(axis=1, keepdims=True), fitting, found)
        if len(shared := np.flatnonzero((fitting >= 0).sum(axis=1) > 1)):
            (example,) = self.id_map.take([fitting[shared[0]].max()])
            raise InputError(
                f"Several node types have the id {quote(example)}, and the edge type does not tell "
                f"them apart. Name its type with {option('node_type')}, or in a file, in the "
                "columns source_type and target_type."
            )
        return fitting.max(axis=1)

    def nodes_of(self, ids: Any, relations: Array, end: int, node_type: str | None = None) -> Array:
        """`find_nodes` for one id or many, where an unknown one is an error."""
        many = [ids] if is_one_id(ids) else ids
        found = self.find_nodes(many, relations, end, node_type)
        if len(found) and found.min() < 0:
            at = int(found.argmin())
            id, relation = list(many)[at % len(many)], relations[at % len(relations)]
            if node_type is not None or len(self.id_map.spaces) < 2:
                self.id_map.index_of([id], node_type, printable(node_type or "node"))
            raise self._misfit(id, self.meets[relation].max(axis=1 - end), end)
        return found

    def _misfit(self, id: Any, is_usual: Array, end: int) -> InputError:
        """For an id that is of none of the node types that a relation has at one end."""
        wanted = [
            printable(x) for x, usual in zip(self.id_map.spaces, is_usual, strict=True) if usual
        ]
        if not wanted:
            return InputError(
                "No training edge has this type, so nothing is known of it. Name another."
            )
        others = [printable(x) for x in self.id_map.spaces if self.id_map.find([id], x)[0] >= 0]
        remedy = "Write it as the input did."
        if others:
            remedy = (
                f"That id is of the type {others[0]}: swap source and target, or to recommend, "
                f"pass {option('direction', ('in', 'out')[end])}."
            )
        return UnknownIdError(f"There is no {' or '.join(wanted)} {quote(id)}. {remedy}")

    def types_of(self, nodes: Array) -> Array:
        return np.searchsorted(type_bounds(self.id_map), nodes, "right") - 1

    def joins(self, relation: int, backwards: bool) -> Array:
        """By the anchor's node type and the answer's: whether the relation leads there."""
        meets = self.meets[relation]
        return (meets.T if backwards else meets) if self.directed else meets | meets.T
