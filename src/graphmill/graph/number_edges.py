"""Maps the node ids and edge types that an `EdgeStream` gave to consecutive indices."""

import itertools
from collections.abc import Sequence, Sized
from typing import Any

import numpy as np

from graphmill.base import arrow
from graphmill.base.arrays import Array, check_fits, index_type
from graphmill.base.errors import InputError, option, quote
from graphmill.graph.columns import MAX_EDGE_TYPES
from graphmill.graph.stream import TYPE_MARK, EdgeStream
from graphmill.ids.id_map import IdMap


def numbered_ends(
    stream: EdgeStream, source: Any, target: Any, threads: int | None
) -> tuple[IdMap, list[Array]]:
    """The graph's ids, and both columns as indices. The columns may be overwritten."""
    if stream.id_ranges:
        return joined_ids(stream, declared_ids(stream)), declared_ends(stream, source, target)
    if stream.bipartite:
        rows, sources = len(source), _with(source, stream.extra_ids)
        (left, source), (right, target) = IdMap.of_each(
            sources, target, threads=threads, in_place=True
        )
        maps, ends = [left, right], [source[:rows], target]
    else:
        id_map, ends = IdMap.of(source, target, *stream.extra_ids, threads=threads, in_place=True)
        if stream.has_node_types:
            id_map, moved = parted_by_type(id_map)
            return id_map, [moved[end] for end in ends[:2]]
        maps = [id_map]
    return joined_ids(stream, maps), joined_ends(maps, ends[0], ends[1])


def parted_by_type(marked: IdMap) -> tuple[IdMap, Array]:
    """Ids that start with their node's type as an id space for each type, and where each moved."""
    import pyarrow.compute as pc

    pieces = pc.split_pattern(arrow.as_text(marked.to_arrow()), TYPE_MARK, max_splits=1)
    types, ids = (pc.list_element(pieces, at) for at in (0, 1))
    # The ids are sorted, so those of a type lie together.
    runs = pc.run_end_encode(types)
    starts = [0, *runs.run_ends.to_pylist()]
    spaces = IdMap.of_each(*(ids[start:stop] for start, stop in itertools.pairwise(starts)))
    moved = np.concatenate([start + at for start, (_, at) in zip(starts, spaces, strict=False)])
    by_name = zip(runs.values.to_pylist(), spaces, strict=True)
    id_map = IdMap.joined({name: space for name, (space, _) in by_name})
    return id_map, moved.astype(index_type(len(id_map)), copy=False)


def declared_ids(stream: EdgeStream) -> list[IdMap]:
    """The ids of each id space, where the source declares how many there are."""
    nodes = sum(map(len, stream.id_ranges))
    remedy = "If it declares too many, fix its size."
    check_fits(24 * nodes, f"The {nodes:,} nodes of {stream.table.name}", remedy)
    return [IdMap(np.arange(r.start, r.stop) if r.start else len(r)) for r in stream.id_ranges]


def declared_ends(stream: EdgeStream, source: Array, target: Array) -> list[Array]:
    """Columns of declared ids as indices, in place."""
    source -= stream.id_ranges[0].start
    target -= stream.id_ranges[-1].start
    return joined_ends(stream.id_ranges, source, target)


def joined_ids(stream: EdgeStream, maps: Sequence[IdMap]) -> IdMap:
    """From the map of all nodes, or from those of the sources and of the targets."""
    return maps[0] if len(maps) == 1 else IdMap.joined(dict(zip(stream.sides, maps, strict=True)))


def joined_ends(spaces: Sequence[Sized], source: Array, target: Array) -> list[Array]:
    """Indices within the id spaces as those of the graph, where targets follow sources."""
    dtype = index_type(sum(map(len, spaces)))
    source, target = source.astype(dtype, copy=False), target.astype(dtype, copy=False)
    if len(spaces) > 1:
        target += len(spaces[0])
    return [source, target]


def _with(ids: Any, more: list[Any]) -> Any:
    if not more:
        return ids
    import pyarrow as pa

    text = arrow.as_text(ids)
    return pa.chunked_array([*getattr(text, "chunks", [text]), *more])


def numbered_types(
    stream: EdgeStream, column: Any, threads: int | None
) -> tuple[tuple[Any, ...], Array | None]:
    if column is None:
        return (), None
    names, (numbers,) = IdMap.of(column, threads=threads, in_place=True)
    return type_names(stream, names), numbers


def type_names(stream: EdgeStream, names: IdMap) -> tuple[Any, ...]:
    if len(names) > MAX_EDGE_TYPES:
        raise InputError(
            f"{stream.table.name} has {len(names):,} edge types, like {quote(*names.take([0]))}, "
            f"and the limit is {MAX_EDGE_TYPES:,}. Leave that column out with {option('columns')}."
        )
    return tuple(names.array.tolist())
