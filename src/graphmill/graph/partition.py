"""Builds one graph from the edges that many ranks hold or read: partitioned, or replicated."""

import dataclasses
from typing import Any

import numpy as np

from graphmill import store
from graphmill.base.arrays import Array, as_indices, index_type, stable_order
from graphmill.base.errors import InputError
from graphmill.base.settings import takes
from graphmill.base.threads import checked_threads, spans
from graphmill.distributed.group import Group
from graphmill.distributed.id_map import DistributedIdMap, number_ids, row_numbers
from graphmill.distributed.reading import add_up_tallies, part_of
from graphmill.graph import columns, read
from graphmill.graph.csr import EdgeList
from graphmill.graph.graph import Graph
from graphmill.graph.join import JoinOptions
from graphmill.graph.number_edges import declared_ends, declared_ids, joined_ends
from graphmill.graph.partitioned import EdgeShare, PartitionedGraph, checked_grid
from graphmill.graph.stream import EdgeStream, open_edges
from graphmill.ids.id_map import IdMap
from graphmill.io import parts, reader


def partition_edges(
    source: Any,
    target: Any,
    group: Any,
    *,
    directed: bool,
    num_nodes: Any = None,
    weight: Any = None,
    time: Any = None,
    edge_type: Any = None,
    edge_id: Any = None,
    keep_repeats: bool = False,
    edge_ids: bool | None = None,
    grid: tuple[int, int] | None = None,
    replicate: bool = False,
    threads: int | None = None,
) -> Any:
    """`Graph.from_edges` over the slices of all ranks, any of which may be empty.

    Gives a `PartitionedGraph` on a `grid` of (rows, columns) ranks, by default one column; or with
    `replicate`, the whole `Graph` on every rank. An edge's id is its `edge_id`, or else its row in
    the slices joined in rank order; a partitioned graph keeps those only with `edge_ids=True`.
    """
    group = Group.of(group)
    with group.raise_on_all():
        source, target = columns.as_ends(source, target)
        count, directed = len(source), columns.checked_direction(directed)
        given: dict[str, Any] = {
            "weight": None if weight is None else columns.as_weights(weight, count),
            "time": None if time is None else columns.as_times(time, count),
            "edge_type": None if edge_type is None else columns.as_edge_types(edge_type, count)[0],
            "edge_id": None if edge_id is None else as_indices(edge_id, 2**62, "edge_id", "ids"),
        }
        if given["edge_id"] is not None and len(given["edge_id"]) != count:
            raise InputError(
                f"edge_id has {len(edge_id):,} entries, but there are {count:,} edges."
            )
        shape, threads = checked_grid(grid, group.size), checked_threads(threads)
    shared = {"directed": directed, "num_nodes": num_nodes, "keep_repeats": keep_repeats}
    group.check_same(shared | {"edge_ids": edge_ids, "grid": shape, "replicate": replicate})
    given = _alike_on_all_ranks(group, given, count)
    if num_nodes is None:
        largest = max(source.max(initial=-1), target.max(initial=-1))
        num_nodes = 1 + int(group.all_reduce(largest, "max"))
    with group.raise_on_all():
        id_map = columns.counted_ids(num_nodes)
        ends = as_indices(source, len(id_map), "source"), as_indices(target, len(id_map), "target")
    types: tuple[Any, ...] = ()
    if given["edge_type"] is not None:
        written = np.asarray(edge_type if count else [])
        given["edge_type"], types = _edge_types(group, written, given["edge_type"])
    ids = given.pop("edge_id")
    edge_ids = True if ids is not None and edge_ids is None else edge_ids
    if ids is None:  # one run of consecutive ids
        ids = np.array([[0], row_numbers(group, [(group.rank, count)])])
    spaces = _spaces_of(id_map)
    share = EdgeShare(EdgeList(*ends, **given), ids, spaces, types, directed, keep_repeats)
    return _built(share, group, shape, replicate, edge_ids, threads)


@takes(JoinOptions)
def partition_graph(
    source: Any,
    group: Any,
    *,
    grid: tuple[int, int] | None = None,
    replicate: bool = False,
    edge_ids: bool | None = None,
    threads: int | None = None,
    **settings: Any,
) -> Any:
    """`read_graph` by a group: each rank parses its own part of the files, and no rank holds every
    id. The result is as from `partition_edges`. Data in memory must be the same on all ranks.

    With node tables, every rank reads everything; a saved graph's are mapped instead.
    """
    group = Group.of(group)
    with group.raise_on_all():
        reading, shape = JoinOptions(**settings), checked_grid(grid, group.size)
        threads = checked_threads(threads)
    whole = isinstance(source, Graph) or store.is_store(source) or not parts.names_files(source)
    whole = whole or reading.joins(source)
    shared = {"edge_ids": edge_ids, "grid": shape, "replicate": replicate}
    shared["nodes"] = reading.nodes is not None
    group.check_same(vars(reading) | shared | {"the kind of source": whole})
    if whole or (replicate and group.size == 1):
        with group.raise_on_all():
            graph: Any = read.read_graph(source, edge_ids=edge_ids, threads=threads, **settings)
        if replicate:
            return graph
        share = _share_of(graph, group, bool(edge_ids))
        nodes = (graph.node_columns, graph.id_map)
        return PartitionedGraph(share, group, shape, bool(edge_ids), threads, *nodes)
    with group.raise_on_all(), open_edges(source, reading, threads, part=part_of(group)) as stream:
        if stream.has_node_types:
            raise InputError(
                f"{stream.table.name} has columns of node types, which a group cannot read in "
                "parts. Save it with graphmill convert first, and give that folder."
            )
        rows = reader.gather(stream.table, stream.fields, stream.batches())
    add_up_tallies(group, stream.table)
    stream.refuse_counts_as_edge()
    stream.asymmetry = sum(group.all_gather_json(stream.asymmetry)) % 2**64
    spaces, ends = _numbered(group, stream, rows.pop("source"), rows.pop("target"), threads)
    numbers, types = _edge_types(group, rows.pop("type"), None) if "type" in rows else (None, ())
    given = _alike_on_all_ranks(
        group, {name: rows.get(name) for name in ("weight", "time")}, len(rows)
    )
    starts = np.cumsum([0, *(count for _, count in rows.runs)])[:-1]
    ids = np.array([starts, row_numbers(group, rows.runs)], np.int64)
    edges = EdgeList(ends[0], ends[1], edge_type=numbers, **given)
    options = (stream.directed, stream.keep_repeats, stream.direction_is_default)
    share = EdgeShare(edges, ids, spaces, types, *options)
    graph = _built(share, group, shape, replicate, edge_ids, threads)
    stream.say(graph.num_nodes, graph.num_edges, {name: len(ids) for name, ids in spaces.items()})
    return graph


def read_replicated(source: Any, group: Any, **settings: Any) -> Graph:
    """The same whole graph on every rank; with no group, just `read_graph`."""
    return partition_graph(source, group, replicate=True, **settings)


def _alike_on_all_ranks(group: Group, given: dict[str, Any], count: int) -> dict[str, Any]:
    """Gives each column one type. A rank without edges may leave out what the others have."""
    ours = {name: column.dtype.str for name, column in given.items() if column is not None}
    everyone = group.all_gather_json([count, ours])
    having = [kinds for edges, kinds in everyone if edges] or [kinds for _, kinds in everyone[:1]]
    alike = {}
    for name, column in given.items():
        kinds = [each.get(name) for each in having]
        if any(kinds) and not all(kinds):
            raise InputError(f"Some ranks give {name} and some do not. Give it on all, or on none.")
        values = np.empty(0) if column is None else column
        alike[name] = values.astype(np.result_type(*kinds), copy=False) if any(kinds) else None
    return alike


def _edge_types(group: Group, values: Any, numbers: Array | None) -> tuple[Array, tuple[Any, ...]]:
    """As in one process: given integers stand for themselves, and anything else is sorted."""
    named = numbers is None or (len(values) > 0 and values.dtype.kind not in "iu")
    if numbers is not None and not group.all_reduce(named, "max"):
        return numbers, tuple(range(1 + int(group.all_reduce(numbers.max(initial=-1), "max"))))
    ((names, (numbers,)),) = number_ids(group, [values])
    if len(names) > columns.MAX_EDGE_TYPES:
        raise InputError(
            f"There are {len(names):,} edge types; the limit is {columns.MAX_EDGE_TYPES:,}."
        )
    return numbers.astype(np.int32, copy=False), tuple(names.gathered().array.tolist())


def _numbered(
    group: Group, stream: EdgeStream, source: Any, target: Any, threads: int | None
) -> tuple[dict[Any, DistributedIdMap | IdMap], list[Array]]:
    maps: list[Any]
    if stream.id_ranges:
        maps, ends = declared_ids(stream), declared_ends(stream, source, target)
    elif stream.bipartite:
        (left, sources), (right, targets) = number_ids(group, [source, *stream.extra_ids], [target])
        maps, ends = [left, right], joined_ends([left, right], sources[0], targets[0])
    else:
        ((ids, ends),) = number_ids(group, [source, target, *stream.extra_ids])
        maps = [ids]
    return dict(zip(stream.sides or (None,), maps, strict=True)), ends


def _spaces_of(id_map: IdMap) -> dict[Any, DistributedIdMap | IdMap]:
    if not id_map.spaces:
        return {None: id_map}
    return {name: IdMap(id_map.values[slice(*id_map.bounds(name))]) for name in id_map.spaces}


def _share_of(graph: Graph, group: Group, edge_ids: bool) -> EdgeShare:
    """This rank's share of a graph that every rank has, mapped from one store or in memory."""
    rows = graph.outgoing(edge_ids)
    arcs = range(*(len(rows.indices) * rank // group.size for rank in (group.rank, group.rank + 1)))
    kept, sources = [], []
    for start, stop in spans(len(arcs), 1 << 20) or [(0, 0)]:
        arc = np.arange(arcs.start + start, arcs.start + stop)
        source = (np.searchsorted(rows.indptr, arc, "right") - 1).astype(rows.indices.dtype)
        once = slice(None) if graph.directed else source <= rows.indices[arc]
        kept.append(arc[once])
        sources.append(source[once])
    arc = np.concatenate(kept)
    others = (c if c is None else c[arc] for c in (rows.weight, rows.time, rows.edge_type))
    edges = EdgeList(np.concatenate(sources), rows.indices[arc], *others)
    spaces = _spaces_of(graph.id_map)
    ids = arc if rows.edge_id is None or not edge_ids else rows.edge_id[arc]
    return EdgeShare(edges, ids, spaces, graph.edge_types, graph.directed, keep_repeats=True)


def _built(
    share: EdgeShare,
    group: Group,
    grid: Any,
    replicate: bool,
    edge_ids: bool | None,
    threads: int | None,
) -> Graph | PartitionedGraph:
    if not replicate:
        return PartitionedGraph(share, group, grid, bool(edge_ids), threads)
    maps = {
        n: ids.gathered() if isinstance(ids, DistributedIdMap) else ids
        for n, ids in share.ids.items()
    }
    id_map = maps[None] if None in maps else IdMap.joined(maps)
    ends = {
        end: getattr(share.edges, end).astype(index_type(len(id_map)), copy=False)
        for end in ("source", "target")
    }
    edges = dataclasses.replace(share.edges, **ends).changed(lambda each: group.all_gather(each)[0])
    ids = group.all_gather(share.ids_of(0, len(share.edges.source)).astype(np.int64, copy=False))[0]
    if (ids[1:] < ids[:-1]).any():
        order = stable_order(ids)
        edges, ids = edges.take(order), ids[order]
    options = (share.edge_types, share.directed, share.keep_repeats, edge_ids, threads)
    graph = Graph.from_edge_list(edges, id_map, *options, share.direction_is_default)
    if edge_ids and share.edge_id.ndim == 1:
        graph._outgoing = dataclasses.replace(graph._outgoing, edge_id=ids[graph._outgoing.edge_id])
    return graph
