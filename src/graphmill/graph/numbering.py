"""Numbers the ends and types of the edges that a stream gave."""

from typing import Any

import numpy as np

from graphmill.base.arrays import Array, check_fits, index_type
from graphmill.base.errors import InputError, option, quote
from graphmill.graph.columns import MAX_EDGE_TYPES
from graphmill.graph.stream import EdgeStream
from graphmill.io import arrow
from graphmill.io.ids import IdMap


def numbered_ends(
    stream: EdgeStream, source: Any, target: Any, threads: int | None
) -> tuple[IdMap, list[Array]]:
    if ranges := stream.id_ranges:
        nodes = sum(map(len, ranges))
        remedy = "If it declares too many, fix its size."
        check_fits(24 * nodes, f"The {nodes:,} nodes of {stream.table.name}", remedy)
        maps = [IdMap(np.arange(ids.start, ids.stop) if ids.start else len(ids)) for ids in ranges]
        ends = [np.subtract(end, ranges[0].start, out=end) for end in (source, target)]
    elif stream.bipartite:
        rows, sources = len(source), _with(source, stream.extra_ids)
        (left, source), (right, target) = IdMap.of_each(
            sources, target, threads=threads, in_place=True
        )
        maps, ends = [left, right], [source[:rows], target]
    else:
        id_map, ends = IdMap.of(source, target, *stream.extra_ids, threads=threads, in_place=True)
        maps = [id_map]
    ends = [end.astype(index_type(sum(map(len, maps))), copy=False) for end in ends[:2]]
    if not stream.bipartite:
        return maps[0], ends
    ends[1] += len(maps[0])
    return IdMap.joined({"source": maps[0], "target": maps[1]}), ends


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
    if len(names) > MAX_EDGE_TYPES:
        raise InputError(
            f"{stream.table.name} has {len(names):,} edge types, like {quote(*names.take([0]))}, "
            f"and the limit is {MAX_EDGE_TYPES:,}. Leave that column out with {option('columns')}."
        )
    return tuple(names.array.tolist()), numbers
