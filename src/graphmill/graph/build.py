"""Builds a CSR from an edge list, by a parallel bucket sort. See kernels/cpu/csr.py."""

from dataclasses import dataclass, replace

import numpy as np

from graphmill.base.arrays import Array, index_type, read_only, stable_order
from graphmill.base.errors import InputError, option
from graphmill.base.messages import counted, warn
from graphmill.base.threads import parallel_map, spans
from graphmill.graph.csr import CSR, EdgeList
from graphmill.kernels import cpu

_ARCS_PER_BUCKET = 1 << 16
_MAX_BUCKETS = 1 << 12
_ROWS_PER_TASK = 1 << 21


@dataclass(frozen=True)
class Built:
    rows: CSR
    # Arcs of undirected pairs that were given both ways, with different weights.
    disagreements: int


def build_rows(
    edges: EdgeList,
    nodes: int,
    *,
    mirror: bool = False,
    merge: bool = False,
    edge_ids: bool = False,
    threads: int | None,
    band: tuple[int, Array | None] | None = None,
) -> Built:
    """Rows by source. `mirror` adds each edge's reverse; `merge` joins repeated pairs, unless the
    edges have times or types.

    For a band of a larger graph, `nodes` counts its rows, and `band` gives that graph's nodes and
    each arc's origin in that graph's input.
    """
    neighbors, origins = band or (nodes, None)
    rank = _rank_by_type_and_time(edges)
    merge = merge and rank is None
    with_origin = edge_ids or edges.weight is not None or rank is not None
    buckets = _Buckets(edges, nodes, neighbors, mirror, with_origin, threads)
    if origins is not None and buckets.origin is not None:
        buckets.origin |= origins[buckets.origin >> 1] & 1
    indptr = np.zeros(nodes + 1, np.int64)
    adds_weights = merge and edges.weight is not None
    merged_weight = np.empty(len(buckets.indices) if adds_weights else 0, np.float32)

    def sort(bucket: int) -> tuple[int, int]:
        arcs = slice(*buckets.starts[bucket : bucket + 2])
        if arcs.start == arcs.stop:
            return 0, 0
        keys, disagreements = buckets.sorted_keys(arcs, rank), 0
        if merge and buckets.origin is not None:
            origin, merged = buckets.origin[arcs], merged_weight[arcs]
            disagreements = cpu.csr.merge_origins(keys, origin, edges.weight, merged)
        ends = buckets.ends_of(bucket, indptr)
        kept = cpu.csr.unpack(keys, buckets.index_bits, merge, buckets.indices[arcs], ends)
        return kept, disagreements

    results = parallel_map(sort, range(len(buckets.starts) - 1), threads)
    rank = None  # freed before the columns are made
    buckets.close_gaps([kept for kept, _ in results], indptr, merged_weight)

    row = buckets.origin
    if row is not None:
        row >>= 1

    def by_arc(column: Array | None) -> Array | None:
        return None if column is None or row is None else _take(column, row, threads)

    edge_id = None
    if edge_ids:
        edge_id = row if origins is None else by_arc(origins >> 1)
    rows = CSR(
        indptr,
        buckets.indices,
        weight=merged_weight if adds_weights else by_arc(edges.weight),
        time=by_arc(edges.time),
        edge_type=by_arc(edges.edge_type),
        edge_id=edge_id,
    )
    return Built(rows, sum(count for _, count in results))


def report_disagreements(arcs: int, ask: bool) -> None:
    """With `ask`, nobody has said that the edges are undirected, so no weight may be dropped."""
    if not arcs:
        return
    # A pair is seen from both of its ends.
    fault = f"The two directions have different weights in {counted(arcs // 2, 'pair')}"
    remedy = f"To keep both, pass {option('directed', True)}"
    if ask:
        raise InputError(f"{fault}. {remedy}; to keep the larger, {option('directed', False)}.")
    warn(f"{fault}, which took the larger. {remedy}.")


def transpose(rows: CSR, threads: int | None) -> CSR:
    """The rows of the reversed graph."""
    reversed_edges = EdgeList(rows.indices, rows.rows(), rows.weight, rows.time, rows.edge_type)
    nodes, has_ids = len(rows.indptr) - 1, rows.edge_id is not None
    built = build_rows(reversed_edges, nodes, edge_ids=has_ids, threads=threads).rows
    if rows.edge_id is None or built.edge_id is None:
        return built
    return CSR(**built._arrays() | {"edge_id": _take(rows.edge_id, built.edge_id, threads)})


def with_shared_edge_ids(rows: CSR, threads: int | None) -> CSR:
    """Gives both arcs of each undirected edge the smaller of their two ids."""
    mirrored = transpose(rows, threads)
    return replace(rows, edge_id=np.minimum(rows.edge_id, mirrored.edge_id))  # type: ignore[arg-type]


def _take(column: Array, positions: Array, threads: int | None) -> Array:
    out = np.empty(len(positions), column.dtype)
    tasks = [slice(*span) for span in spans(len(positions), 1 << 20)]
    parallel_map(
        lambda part: column.take(positions[part], out=out[part], mode="clip"), tasks, threads
    )
    return out


def _rank_by_type_and_time(edges: EdgeList) -> Array | None:
    """Non-negative integers that order the edges by (type, time); None if they have neither."""
    time = edges.time
    if time is None:
        return edges.edge_type
    if not len(time):
        return np.empty(0, np.int64)
    types = 1 if edges.edge_type is None else int(edges.edge_type.max()) + 1
    if time.dtype.kind == "i" and types * (int(time.max()) - int(time.min()) + 1) < 2**63:
        rank = time - time.min()
    else:
        rank = np.unique(time, return_inverse=True)[1]
    return rank if edges.edge_type is None else rank + edges.edge_type * (rank.max() + 1)


class _Buckets:
    """The arcs, partitioned into buckets of 2^shift consecutive rows."""

    def __init__(
        self,
        edges: EdgeList,
        nodes: int,
        neighbors: int,
        mirror: bool,
        with_origin: bool,
        threads: int | None,
    ) -> None:
        source, target = read_only(edges.source), read_only(edges.target)
        wanted = min(_MAX_BUCKETS, 1 + (len(source) << mirror) // _ARCS_PER_BUCKET)
        shift, self.index_bits = min(16, (nodes // wanted).bit_length()), neighbors.bit_length()
        # Where an arc's row can hide in its neighbour's spare bits, the build needs no more memory
        # than its result.
        spare = 32 - self.index_bits
        narrow = spare > 0 and nodes >> spare <= _MAX_BUCKETS
        self.shift = shift = min(shift, spare) if narrow else shift
        tasks = [slice(*span) for span in spans(len(source), _ROWS_PER_TASK)]
        counts = np.zeros((len(tasks), (nodes >> shift) + 1), np.int64)

        def count(task: int) -> None:
            part = tasks[task]
            cpu.csr.count_buckets(source[part], target[part], mirror, shift, counts[task])

        parallel_map(count, range(len(tasks)), threads)
        self.starts = np.concatenate([[0], np.cumsum(counts.sum(axis=0))])
        cursors = np.cumsum(counts, axis=0) - counts + self.starts[:-1]
        arcs = int(self.starts[-1])
        self.low = None if narrow else np.empty(arcs, np.uint16)
        self.indices = np.empty(arcs, index_type(neighbors))
        self.origin = np.empty(arcs, index_type(2 * len(source))) if with_origin else None

        def scatter(task: int) -> None:
            part, keys = tasks[task], self.indices.view(np.uint32) if narrow else self.indices
            out = ((shift, self.index_bits), cursors[task], self.low, keys, self.origin)
            cpu.csr.scatter(source[part], target[part], part.start, mirror, *out)

        parallel_map(scatter, range(len(tasks)), threads)

    def ends_of(self, bucket: int, indptr: Array) -> Array:
        return indptr[1 + (bucket << self.shift) : 1 + ((bucket + 1) << self.shift)]

    def sorted_keys(self, arcs: slice, rank: Array | None) -> Array:
        """One bucket's (row, neighbour) keys in row order. Its origins are reordered to match."""
        if self.low is None:
            keys = self.indices[arcs].view(np.uint32)
        else:
            keys = np.empty(arcs.stop - arcs.start, np.uint64)
            cpu.csr.pack(self.low[arcs], self.indices[arcs], self.index_bits, keys)
        if self.origin is None:
            keys.sort()
            return keys
        origin, order = self.origin[arcs], stable_order(keys)
        if rank is not None:
            order = order[stable_order(rank[origin[order] >> 1])]
            order = order[stable_order(keys[order] >> self.index_bits)]
        origin[:] = origin[order]
        return keys[order]

    def close_gaps(self, kept: list[int], indptr: Array, weight: Array) -> None:
        """Moves the buckets together where merging shortened them, and completes `indptr`."""
        del self.low
        arrays = [each for each in (self.indices, self.origin, weight) if each is not None]
        arrays, end = [array for array in arrays if len(array)], 0
        for bucket, (start, count) in enumerate(zip(self.starts.tolist(), kept, strict=False)):
            if start != end:
                for array in arrays:
                    array[end : end + count] = array[start : start + count]
            ends = self.ends_of(bucket, indptr)
            np.maximum.accumulate(ends, out=ends)
            ends += end
            end += count
        for array in arrays:
            array.resize(end, refcheck=False)
