"""Batches as Parquet files, in the layout of cuGraph's bulk sampler.

A file holds up to 256 batches. Its columns are independent arrays, padded with nulls to one length:

    majors, minors          each edge's drawing node and its neighbour, as positions in its batch
    map                     each position's graph index
    renumber_map_offsets    where each batch starts in `map`
    label_hop_offsets       where each hop of each batch starts among the edges
    edge_id, edge_type, weight      per edge, or all null

The columns nodes_per_hop, seed_of, input_positions and edges_are keep the rest of a `Batch`.
cuGraph does not write them, and its files are read without: see cugraph_hops.py. Its compressed
files have `major_offsets` in place of `majors`, and `label_hop_offsets` then counts rows.
"""

import dataclasses
import itertools
import os
import re
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import IO, Any

import numpy as np

from graphmill.base.arrays import Array, as_array
from graphmill.base.errors import InputError, printable
from graphmill.base.paths import as_path
from graphmill.distributed.group import Group
from graphmill.distributed.id_map import DistributedIdMap
from graphmill.graph.graph import Graph
from graphmill.graph.partitioned import PartitionedGraph
from graphmill.ids.id_map import IdMap
from graphmill.io import output
from graphmill.sampling import cugraph_hops
from graphmill.sampling.batch import Batch
from graphmill.sampling.epochs import stop_with_any_rank

BATCHES_PER_FILE = 256
_ROWS_PER_GROUP = 1 << 20
_TYPES = {
    "majors": np.int64,
    "minors": np.int64,
    "map": np.int64,
    "renumber_map_offsets": np.int64,
    "label_hop_offsets": np.int64,
    "weight": np.float32,
    "edge_id": np.int64,
    "edge_type": np.int32,
    "nodes_per_hop": np.int64,
    "seed_of": np.int64,
    "input_positions": np.int64,
    "edges_are": np.int8,
}
_EDGES_ARE: tuple[Any, ...] = ("new", "all", "induced")
_ONLY_READ = ("major_offsets", "input_offsets", "edge_inverse")
# The rank and number of the first batch, and those of the last. BulkSampler names no rank.
_NAME = re.compile(r"batch=(?:(\d+)\.)?(\d+)-(?:(\d+)\.)?(\d+)\.parquet")


def save_batches(
    batches: Iterable[Batch], folder: output.File, *, graph: Any = None, group: Any = None
) -> None:
    """Writes the batches of all ranks into a new folder, which appears only once it is whole.

    The batches must come from one `NeighborSampler`. Their features, and batches without seeds, are
    left out. With `graph`, the folder `ids` maps its indices to its ids.

    >>> sampler = gm.NeighborSampler(gm.generate_graph(1000, 8000), fanout=[10, 5])
    >>> gm.save_batches(sampler.batches(batch_size=400), "batches")
    >>> [batch.num_seeds for batch in gm.read_batches("batches")]
    [400, 400, 200]
    """
    group = Group.of(group)
    with ExitStack() as commit:
        with group.raise_on_all():
            _check_arguments(batches, graph)
            draft = ""
            if group.rank == 0:
                made = commit.enter_context(output.writing_folder(folder))
                draft = os.path.relpath(made, as_path(folder).resolve())
        # The draft lies beside the folder or in it, wherever each host has that mounted.
        draft = group.all_gather_json(draft)[0]
        path, remaining = Path(os.path.normpath(as_path(folder).resolve() / draft)), iter(batches)
        # Closing the batches first ends the other ranks' loops, should this rank fail.
        with group.raise_on_all(), ExitStack() as loop:
            loop.callback(getattr(remaining, "close", lambda: None))
            _write_batches(path, _to_write(remaining), group.rank)
            if graph is not None:
                _write_ids(path / "ids", graph, group.rank)
        with group.raise_on_all():
            commit.close()


def _check_arguments(batches: Any, graph: Any) -> None:
    if not isinstance(batches, Iterable):
        raise InputError(
            f"batches is a {type(batches).__name__}. Pass sampler.batches(...), or a list of them."
        )
    if not isinstance(graph, Graph | PartitionedGraph | None):
        raise InputError(f"graph is a {type(graph).__name__}. Pass sampler.graph, or leave it out.")


def _to_write(batches: Iterable[Batch]) -> Iterator[Batch]:
    """Those with seeds. A reader cuts the columns by position, so all must fill them alike."""
    first_form = None
    for number, batch in enumerate(batches):
        if type(batch) is not Batch:
            raise InputError(
                f"This layout has no place for a {type(batch).__name__}. "
                "Save a NeighborSampler's batches."
            )
        per_edge = (batch.edge_ids, batch.edge_types, batch.edge_weights)
        optional = (*per_edge, batch.seed_of, batch.input_positions)
        form = [len(batch.nodes_per_hop), len(batch.edges_per_hop), *(a is None for a in optional)]
        if form != (first_form := first_form or form):
            raise InputError(
                f"Batch {number} has other hops or fields than the first. Save each sampler's "
                "batches to a folder of their own, from either batches() or sample()."
            )
        if batch.num_seeds:
            yield batch


def _write_ids(folder: Path, graph: Any, rank: int) -> None:
    import pyarrow as pa

    spaces = graph.id_spaces.values() if isinstance(graph, PartitionedGraph) else [graph.id_map]
    first = 0
    for number, ids in enumerate(spaces):
        if isinstance(ids, DistributedIdMap):
            own, start = IdMap(ids.own), first + ids.starts[rank]
        else:
            own, start = ids, first
        if isinstance(ids, DistributedIdMap) or rank == 0:
            table = pa.table({"index": np.arange(start, start + len(own)), "id": own.to_arrow()})
            output.write_table(folder / f"part-{number:03}-{rank:05}.parquet", table)
        first += len(ids)


def _write_batches(folder: Path, batches: Iterable[Batch], rank: int) -> None:
    """Memory holds one batch and one row group: columns wait in temporary files."""
    remaining, first = iter(batches), 0
    for opening in remaining:
        group = itertools.chain([opening], itertools.islice(remaining, BATCHES_PER_FILE - 1))
        with ExitStack() as stack:
            spills = {
                name: stack.enter_context(tempfile.TemporaryFile(dir=folder)) for name in _TYPES
            }
            count = 0
            for columns in _columns(group):
                count += "map" in columns
                for name, values in columns.items():
                    spills[name].write(np.ascontiguousarray(values, _TYPES[name]).data)
            name = f"batch={rank:05}.{first:08}-{rank:05}.{first + count - 1:08}.parquet"
            _write_padded(folder / name, spills)
        first += count


def _columns(batches: Iterable[Batch]) -> Iterator[dict[str, Array]]:
    nodes = edges = 0
    yield {"renumber_map_offsets": np.zeros(1), "label_hop_offsets": np.zeros(1)}
    for batch in batches:
        nodes += len(batch.nodes)
        columns = {
            "majors": batch.edge_index[1],
            "minors": batch.edge_index[0],
            "map": batch.nodes,
            "renumber_map_offsets": [nodes],
            "label_hop_offsets": edges + np.cumsum(batch.edges_per_hop),
            "weight": batch.edge_weights,
            "edge_id": batch.edge_ids,
            "edge_type": batch.edge_types,
            "nodes_per_hop": batch.nodes_per_hop,
            "seed_of": batch.seed_of,
            "input_positions": batch.input_positions,
            "edges_are": [_EDGES_ARE.index(batch._edges_are)],
        }
        edges += sum(batch.edges_per_hop)
        yield {name: as_array(each, name) for name, each in columns.items() if each is not None}


def _write_padded(path: Path, spills: Mapping[str, IO[bytes]]) -> None:
    import pyarrow as pa
    from pyarrow import parquet

    schema = pa.schema({name: pa.from_numpy_dtype(kind) for name, kind in _TYPES.items()})
    for spill in spills.values():
        spill.seek(0)
    with parquet.ParquetWriter(path, schema, use_dictionary=False) as writer:
        while True:
            parts = [
                np.frombuffer(spills[name].read(_ROWS_PER_GROUP * np.dtype(kind).itemsize), kind)
                for name, kind in _TYPES.items()
            ]
            if not (rows := max(map(len, parts))):
                return
            padded = [
                pa.chunked_array([pa.array(part), pa.nulls(rows - len(part), kind)])
                for part, kind in zip(parts, schema.types, strict=True)
            ]
            writer.write_table(pa.table(padded, schema=schema))


def read_batches(folder: output.File, group: Any = None) -> Iterator[Batch]:
    """The saved batches, by the rank that wrote them and then in order; cuGraph's too.

    In a group of any size, each rank gets a run of them, and one that runs short an empty batch.
    """
    group = Group.of(group)
    with group.raise_on_all():
        named = sorted(
            (m for p in as_path(folder).glob("batch=*") if (m := _NAME.fullmatch(p.name))),
            key=lambda m: (int(m[1] or 0), int(m[2])),
        )
        if not named:
            raise InputError(
                f"{printable(folder)} holds no batches. Name a folder that save_batches or cuGraph "
                "wrote."
            )
        for match in named:
            if int(match[4]) < int(match[2]):
                raise InputError(f"{printable(match[0])} ends before it begins. Sample it again.")
    counts = [int(match[4]) - int(match[2]) + 1 for match in named]
    each, longer = divmod(sum(counts), group.size)
    first, count = group.rank * each + min(group.rank, longer), each + (group.rank < longer)

    def ours() -> Iterator[Batch]:
        for match, held, end in zip(named, counts, itertools.accumulate(counts), strict=True):
            start = first - (end - held)  # of this rank's run, counted within the file
            if wanted := range(max(0, start), min(held, start + count)):
                yield from _read_file(as_path(folder) / match[0], held, wanted)
        if count < each + bool(longer):
            yield _emptied(next(_read_file(as_path(folder) / named[0][0], counts[0], range(1))))

    return stop_with_any_rank(group, ours()) if group.size > 1 else ours()


def _emptied(batch: Batch) -> Batch:
    arrays = {name: a[..., :0] for name, a in vars(batch).items() if isinstance(a, np.ndarray)}
    zeros = {name: [0] * len(a) for name, a in vars(batch).items() if isinstance(a, list)}
    emptied: dict[str, Any] = arrays | zeros
    return dataclasses.replace(batch, **emptied)


class _PaddedColumn:
    """Reads slices of one null-padded column, keeping only the row group that it last needed."""

    def __init__(self, file: Any, name: str) -> None:
        self._type = np.dtype(np.float32 if name == "weight" else np.int64)
        self._file, self._name, self._held = file, name, (-1, np.empty(0, self._type))
        sizes = [file.metadata.row_group(g).num_rows for g in range(file.num_row_groups)]
        self._starts = np.cumsum([0, *sizes] if name in file.schema_arrow.names else [0])
        self.is_present = len(self[0:1]) > 0

    def __getitem__(self, part: slice) -> Array:
        pieces, stop = (
            [np.empty(0, self._type)],
            self._starts[-1] if part.stop is None else part.stop,
        )
        for number, (start, end) in enumerate(itertools.pairwise(self._starts)):
            if start < stop and end > part.start:
                if self._held[0] != number:
                    values = self._file.read_row_group(number, [self._name]).column(0).drop_null()
                    self._held = (
                        number,
                        values.cast(self._type.name, safe=self._type.kind == "i").to_numpy(),
                    )
                pieces.append(self._held[1][max(0, part.start - start) : stop - start])
                if len(self._held[1]) < end - start:  # the padding has begun
                    break
        return np.concatenate(pieces)


def _read_file(path: Path, count: int, wanted: range) -> Iterator[Batch]:
    import pyarrow as pa
    from pyarrow import parquet

    try:
        with parquet.ParquetFile(path) as file:
            is_older = "hop_id" in file.schema_arrow.names
            if not is_older:
                yield from map(_BatchFile(file, count).batch, wanted)
    except MemoryError:  # Arrow's is an ArrowException too
        raise
    except (pa.ArrowException, OSError, ValueError, IndexError) as error:
        raise InputError(
            f"{printable(path)} is damaged: {printable(error)}. Sample it again."
        ) from None
    if is_older:
        raise InputError(
            f"{printable(path)} has BulkSampler's layout with a hop_id for each edge, which cannot "
            'be read. Sample with compression="CSR" and renumber=True.'
        )


class _BatchFile:
    """Offsets go on from those of the file before, so each counts from its own first value."""

    def __init__(self, file: Any, count: int) -> None:
        self._columns = columns = {n: _PaddedColumn(file, n) for n in (*_TYPES, *_ONLY_READ)}
        self._node_ends = _from_zero(columns["renumber_map_offsets"][0:])
        self._hop_ends = _from_zero(columns["label_hop_offsets"][0:])
        self._hops, spare = divmod(len(self._hop_ends) - 1, count)
        if len(self._node_ends) != count + 1 or spare or self._hops < 0:
            raise ValueError("its offsets do not match the batches in its name")
        self._first_edge = columns["major_offsets"][0:1]
        self._per_hop = columns["nodes_per_hop"][0:].reshape(count, -1)
        # With `edge_inverse` the inputs are links, and tell nothing about the seeds.
        self._inputs = np.diff(columns["input_offsets"][0:])
        if columns["edge_inverse"].is_present or len(self._inputs) != count:
            self._inputs = np.zeros(count, np.int64)

    def batch(self, b: int) -> Batch:
        nodes = slice(*self._node_ends[b : b + 2])
        ends, rows = self._hop_ends[b * self._hops : (b + 1) * self._hops + 1], None
        if len(self._first_edge):
            offsets = self._values("major_offsets", slice(ends[0], ends[-1] + 1)) - self._first_edge
            if offsets[0] < 0 or (np.diff(offsets) < 0).any():
                raise ValueError(f"the major_offsets of batch {b} fall")
            rows, ends = np.diff(ends), offsets[ends - ends[0]]
        edges, edges_per_hop = slice(ends[0], ends[-1]), np.diff(ends)
        found, minors = self._values("map", nodes), self._values("minors", edges)
        if rows is None:
            majors, seed_bounds = self._values("majors", edges), None
        else:
            majors, seed_bounds = cugraph_hops.expanded(offsets, rows, minors)
        edge_index = np.stack([minors, majors])
        if edge_index.size and not 0 <= edge_index.min() <= edge_index.max() < len(found):
            raise ValueError(f"batch {b} has edges to nodes that it lacks")
        if len(added := self._per_hop[b]):
            edges_are = _EDGES_ARE[self._values("edges_are", slice(b, b + 1))[0]]
        else:
            hops = np.split(edge_index, ends[1:-1] - ends[0], axis=1)
            added = cugraph_hops.nodes_per_hop(hops, len(found), seed_bounds, self._inputs[b])
            edges_are = "all" if cugraph_hops.seeds_draw_again(hops) else "new"
        seeds = slice(self._per_hop[:b, :1].sum(), self._per_hop[: b + 1, :1].sum())
        return Batch(
            nodes=found,
            edge_index=edge_index,
            nodes_per_hop=added.tolist(),
            edges_per_hop=edges_per_hop.tolist(),
            edge_ids=self._optional("edge_id", edges),
            edge_types=self._optional("edge_type", edges),
            edge_weights=self._optional("weight", edges),
            seed_of=self._optional("seed_of", nodes),
            input_positions=self._optional("input_positions", seeds),
            _edges_are=edges_are,
        )

    def _values(self, name: str, part: slice) -> Array:
        if len(values := self._columns[name][part]) != part.stop - part.start:
            raise ValueError(f"its offsets point outside the column {name}")
        return values

    def _optional(self, name: str, part: slice) -> Array | None:
        return self._values(name, part) if self._columns[name].is_present else None


def _from_zero(offsets: Array) -> Array:
    if (np.diff(offsets) < 0).any():
        raise ValueError("its offsets fall")
    return offsets - offsets[:1]
