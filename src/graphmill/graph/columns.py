"""Checks arrays with an entry per edge or node, and gives them the types that kernels expect."""

import operator
from collections.abc import Mapping
from typing import Any

import numpy as np

from graphmill.base.arrays import Array, as_array, as_indices, as_integers, check_fits, type_name
from graphmill.base.errors import InputError, quote
from graphmill.ids.id_map import IdMap

MAX_EDGE_TYPES = 1 << 20
# What 64 bits of nanoseconds can hold.
_FIRST_DAY, _LAST_DAY = np.datetime64("1678-01-01"), np.datetime64("2261-12-31")


def _one_per_edge(values: Any, edges: int, name: str, kinds: str, things: str = "edges") -> Array:
    array = as_array(values, name)
    if array.shape != (edges,):
        raise InputError(f"{name} has shape {array.shape}, but there are {edges:,} {things}.")
    if edges and array.dtype.kind not in kinds:
        raise InputError(f"{name} holds {type_name(array.dtype)} values, but must hold numbers.")
    return array


def _refuse_non_finite(converted: Array, given: Array, name: str) -> None:
    if not (finite := np.isfinite(converted)).all():
        at = int(finite.argmin())
        raise InputError(
            f"{name}[{at}] is {given[at]}, which is not a finite {converted.dtype.name}. "
            "Mend or drop that row."
        )


def as_ends(source: Any, target: Any) -> tuple[Array, Array]:
    source, target = as_integers(source, "source"), as_integers(target, "target")
    if len(source) != len(target):
        raise InputError(f"source has {len(source):,} entries, but target has {len(target):,}.")
    return source, target


def counted_ends(source: Any, target: Any, num_nodes: Any) -> tuple[IdMap, Array, Array]:
    """The ids 0..n-1, and both ends as checked indices."""
    source, target = as_ends(source, target)
    if num_nodes is None:
        num_nodes = 1 + int(max(source.max(initial=-1), target.max(initial=-1), -1))
    id_map = counted_ids(num_nodes)
    return (
        id_map,
        as_indices(source, len(id_map), "source"),
        as_indices(target, len(id_map), "target"),
    )


def holds_text(column: Any) -> bool:
    """Whether a column starts with text."""
    if isinstance(column, str) or not np.iterable(column):
        return False
    first: Any = next(iter(column), None)
    return isinstance(first.as_py() if hasattr(first, "as_py") else first, str | bytes)


def numbered(source: Any, target: Any) -> tuple[IdMap, Array, Array]:
    """The ids in both ends, and those as indices."""
    id_map, ends = IdMap.of(source, target)
    return id_map, *as_ends(*ends)


def as_node_table(nodes: Any) -> Any:
    """A list of ids is a table of one column."""
    is_list = isinstance(nodes, list | tuple | range) or getattr(nodes, "ndim", None) == 1
    return {"id": nodes} if is_list else nodes


def as_pairs(values: Any, name: str) -> Array:
    pairs = as_array(values, name)
    if pairs.ndim != 2 or len(pairs) != 2:
        raise InputError(f"{name} has shape {pairs.shape}, but must have shape (2, edges).")
    return pairs


def as_weights(values: Any, edges: int) -> Array:
    given = _one_per_edge(values, edges, "weight", "biuf")
    with np.errstate(over="ignore"):
        weight = np.ascontiguousarray(given, np.float32)
    _refuse_non_finite(weight, given, "weight")
    return weight


def as_times(values: Any, count: int, things: str = "edges") -> Array:
    """int64 or float64. Dates become nanoseconds since 1970."""
    given = _one_per_edge(values, count, "time", "iufM", things)
    _refuse_non_finite(given, given, "time")
    if given.dtype.kind == "M":
        days = given.astype("datetime64[D]")
        if len(beyond := given[(days < _FIRST_DAY) | (days > _LAST_DAY)]):
            raise InputError(
                f"time holds {beyond[0]}, but a date must lie from {_FIRST_DAY} to {_LAST_DAY}. "
                "Give the times as numbers instead."
            )
        return given.astype("datetime64[ns]").view(np.int64)
    if given.dtype.kind == "f":
        return np.ascontiguousarray(given, np.float64)
    return as_integers(given, "time").astype(np.int64, copy=False)


def earliest_time(dtype: np.dtype[Any]) -> float:
    """The time of an edge that has none."""
    return np.iinfo(np.int64).min if dtype.kind == "i" else np.finfo(np.float64).min


def as_edge_types(values: Any, edges: int) -> tuple[Array, tuple[Any, ...]]:
    """Each edge's type number, and the types. Numbers stand for themselves; names are sorted."""
    given = _one_per_edge(values, edges, "edge_type", "iuOSTU")
    if given.dtype.kind in "iu" or not edges:
        numbers = as_indices(given, MAX_EDGE_TYPES, "edge_type", "edge types at most")
        return numbers.astype(np.int32, copy=False), tuple(range(numbers.max(initial=-1) + 1))
    names, (numbers,) = IdMap.of(given)
    return numbers.astype(np.int32, copy=False), tuple(names.array.tolist())


def checked_direction(directed: Any) -> bool:
    if not isinstance(directed, bool | np.bool_):
        raise InputError(f"directed is {quote(directed)}, but must be True or False.")
    return bool(directed)


def counted_ids(num_nodes: int | Mapping[str, int]) -> IdMap:
    """The ids 0..n-1, within each node type if there are several."""
    counts = num_nodes.values() if isinstance(num_nodes, Mapping) else [num_nodes]
    if not all(isinstance(count, int | np.integer) and count >= 0 for count in counts):
        raise InputError(f"num_nodes is {quote(num_nodes)}, but must be a whole number, 0 or more.")
    check_fits(
        8 * sum(map(int, counts)),
        f"A graph of {sum(map(int, counts)):,} nodes",
        "If the numbers are ids with gaps, not indices, pass the edges to read_graph.",
    )
    if isinstance(num_nodes, Mapping):
        spaces = {name: IdMap(int(count)) for name, count in num_nodes.items()}
        return IdMap.joined(spaces) if spaces else IdMap(0)
    return IdMap(operator.index(num_nodes))


def counts_from(ids: IdMap, first: int = 0) -> bool:
    """Whether the ids are first, first + 1 and so on. They are sorted, so the two ends tell."""
    last = len(ids) - 1
    return len(ids.spaces) < 2 and (last < 0 or ids.take([0, last]) == [first, first + last])


def check_row_per_node(graph: Any, rows: int, name: str) -> None:
    """Rows go by index. Spare ones mean that they go by id, which is right only if ids are indices.
    `graph` is whole or partitioned."""
    sizes = f"{name} has {rows:,} rows, but the graph has {graph.num_nodes:,} nodes"
    if rows < graph.num_nodes:
        raise InputError(f"{sizes}. Give a row for each node.")
    if rows > graph.num_nodes and not graph.ids_are_indices:
        by_id = "" if graph.node_types else f" If the rows go by id, pass {name}[graph.ids]."
        raise InputError(
            f"{sizes}, whose ids are not 0 to {graph.num_nodes - 1:,}, so nodes would get the rows "
            f"of others. Give each node one row, at graph.index_of(its id).{by_id}"
        )
