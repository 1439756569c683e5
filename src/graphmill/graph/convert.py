"""Saves a graph that need not fit in memory, in four passes of bounded size.

1. Read the edges in chunks, each numbered by itself, into a temporary file; collect the ids.
2. Count each node's arcs, and cut the rows into bands that fit the budget.
3. Write every arc into its band's stretch of a second file.
4. Build each band, and append it to the result.

Only what is per node stays in memory. The result is what `read_graph` and `save` would give.
"""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import numpy as np

from graphmill.base.arrays import Array, index_type, read_only
from graphmill.base.errors import InputError, option
from graphmill.base.messages import in_bytes, progress_bar
from graphmill.base.settings import parse_size
from graphmill.base.threads import checked_threads, ordered_map, spans, thread_count
from graphmill.graph import bands, read, storage
from graphmill.graph.adjacency import EdgeList, row_spans
from graphmill.graph.build import warn_of_disagreements
from graphmill.graph.numbering import numbered_ends, numbered_types
from graphmill.graph.spill import Spill, SpilledIds
from graphmill.graph.stream import EdgeStream, GraphReading, open_edges
from graphmill.io import reader, store
from graphmill.io.ids import IdMap
from graphmill.io.reading import Batch
from graphmill.kernels import cpu

# Python, the libraries and the reader's buffers.
_RESERVED_BYTES = 300 << 20
_BYTES_PER_NODE = 40
_ARCS_PER_STEP = 1 << 18


def convert_graph(
    source: Any,
    folder: store.Folder,
    *,
    memory: int | str | None = None,
    edge_ids: bool = True,
    threads: int | None = None,
    **settings: Any,
) -> dict[str, Any]:
    """Reads a graph as `read_graph` does, saves it ready for sampling, and describes it.

    With `memory` (bytes, or text such as "1G"), the edges pass through temporary files in `folder`,
    so that the process stays within that size.
    """
    store.check_destination(folder, storage.KIND)
    budget = None if memory is None else parse_size(memory, "memory")
    threads = checked_threads(threads)
    if budget is None or store.is_store(source):
        graph = read.read_graph(source, edge_ids=edge_ids, threads=threads, **settings)
        if budget is None:  # a saved graph is copied as it is, since a transpose is built in memory
            graph.incoming()
        graph.save(folder)
        return graph._describe()
    reading = GraphReading(**settings)
    with store.saving(folder, storage.KIND) as writer, contextlib.ExitStack() as files:
        return _Conversion(writer, files, budget, edge_ids, threads).run(source, reading)


@dataclass
class _Chunk:
    first_row: int
    # Where the spill keeps each column, and each id space's ids.
    columns: dict[str, Any]
    ids: dict[str, Any]


class _Conversion:
    def __init__(
        self,
        writer: store.Writer,
        files: contextlib.ExitStack,
        budget: int,
        edge_ids: bool,
        threads: int | None,
    ) -> None:
        self._writer, self._files, self._budget = writer, files, budget
        self._edge_ids, self._threads = edge_ids, threads
        self._spill, self._rows = self._new_spill(), 0
        self._chunks: list[_Chunk] = []
        # A budget below what Python itself takes is kept as nearly as it can be.
        self._working = max(budget - _RESERVED_BYTES, budget // 4)

    def _new_spill(self) -> Spill:
        return Spill(self._writer.folder, self._files)

    def run(self, source: Any, reading: GraphReading) -> dict[str, Any]:
        with open_edges(source, reading, self._threads) as stream:
            spaces = self._read(stream)
        id_map, types = self._number(stream, spaces)
        self._check_nodes_fit(len(id_map), id_map.to_arrow().nbytes if id_map.is_text else 0)
        directed, arcs, loops = stream.directed, 0, 0
        for side in ("outgoing", "incoming") if directed else ("outgoing",):
            arcs, loops = self._build(side, len(id_map), directed, stream.keep_repeats)
        edges = arcs if directed else (arcs + loops) // 2
        storage.write_header(self._writer, id_map, directed, edges, types)
        node_types = {name: range(size) for name, size in id_map.spaces.items()}
        stream.say(SimpleNamespace(num_nodes=len(id_map), num_edges=edges, node_types=node_types))
        return storage.describe(id_map, directed, edges, types, stream.fields)

    def _check_nodes_fit(self, nodes: int, text_bytes: int) -> None:
        if (needed := _BYTES_PER_NODE * nodes + 3 * text_bytes) > 0.75 * self._working:
            raise InputError(
                f"The {nodes:,} nodes alone take {in_bytes(needed)}, and edges need room. Raise "
                f"{option('memory')} to {-(-(2 * needed + _RESERVED_BYTES) // 2**20)}M or more."
            )

    def _read(self, stream: EdgeStream) -> dict[str, SpilledIds]:
        ends = (
            {"source": ["source"], "target": ["target"]}
            if stream.bipartite
            else {"node": ["source", "target"]}
        )
        ends = ({} if stream.id_ranges else ends) | (
            {"type": ["type"]} if "type" in stream.fields else {}
        )
        spaces, batches = {name: SpilledIds(self._spill) for name in ends}, stream.batches()
        with progress_bar("Reading", None) as show:
            while len(
                rows := reader.gather(
                    stream.table, stream.fields, _some(batches, self._working // 12)
                )
            ):
                chunk = _Chunk(self._rows, {}, {})
                self._rows += len(rows)
                for name, columns in ends.items():
                    chunk.ids[name], indices = spaces[name].add(
                        *(rows[column] for column in columns)
                    )
                    rows.update(zip(columns, indices, strict=True))
                    self._check_nodes_fit(len(spaces[name].pieces[0]), 0)
                chunk.columns = {name: self._spill.write(column) for name, column in rows.items()}
                self._chunks.append(chunk)
                show(self._rows, f"{self._rows:,} rows")
        return spaces

    def _number(
        self, stream: EdgeStream, spaces: dict[str, SpilledIds]
    ) -> tuple[IdMap, tuple[Any, ...]]:
        """Gives the spilled chunks their final indices."""
        maps = {
            name: IdMap.of(*ids.pieces, *(stream.extra_ids if name in ("node", "source") else ()))[
                0
            ]
            for name, ids in spaces.items()
        }
        if stream.id_ranges:
            id_map = numbered_ends(
                stream, np.empty(0, np.int64), np.empty(0, np.int64), self._threads
            )[0]
        elif stream.bipartite:
            (maps["source"], _), (maps["target"], _) = IdMap.of_each(
                maps["source"].to_arrow(), maps["target"].to_arrow()
            )
            id_map = IdMap.joined({name: maps[name] for name in ("source", "target")})
        else:
            id_map = maps["node"]
        for ids in spaces.values():
            ids.pieces = []
        offsets = {"target": id_map.spaces.get("source", 0)}
        for chunk in self._chunks:
            final = {
                name: spaces[name].indices(maps[name], kept) for name, kept in chunk.ids.items()
            }
            for name in chunk.columns.keys() & {"source", "target", "type"}:
                column, index = (
                    self._spill.read(*chunk.columns[name]),
                    final.get(name, final.get("node")),
                )
                kind = np.dtype(np.int32) if name == "type" else index_type(len(id_map))
                if index is None or (name != "type" and stream.id_ranges):
                    column = (column - (stream.id_ranges or [range(0)])[0].start).astype(kind)
                else:
                    column = index.astype(kind)[column]
                column += offsets.get(name, 0)
                in_place = chunk.columns[name][0] if chunk.columns[name][1] == kind else None
                chunk.columns[name] = self._spill.write(column, in_place)
        return id_map, numbered_types(
            stream, maps["type"].to_arrow() if "type" in maps else None, None
        )[0]

    def _edges(self, side: str) -> Iterator[tuple[int, EdgeList]]:
        """The edges in small steps, each with the number of its first row."""
        kinds = (
            {
                name: np.result_type(*(chunk.columns[name][1] for chunk in self._chunks))
                for name in self._chunks[0].columns
            }
            if self._chunks
            else {}
        )
        step = max(1 << 10, min(_ARCS_PER_STEP, self._working >> 9))
        for chunk in self._chunks:
            for start, stop in spans(chunk.columns["source"][2], step):
                columns = {
                    "edge_type" if name == "type" else name: self._spill.read(
                        at + start * dtype.itemsize, dtype, stop - start
                    ).astype(kinds[name], copy=False)
                    for name, (at, dtype, _) in chunk.columns.items()
                }
                edges = EdgeList(**columns)
                yield (
                    chunk.first_row + start,
                    edges if side == "outgoing" else bands.reversed_edges(edges),
                )

    def _build(self, side: str, nodes: int, directed: bool, keep_repeats: bool) -> tuple[int, int]:
        """Writes one side's rows. Gives the numbers of arcs and of self-loops."""
        indptr, columns = np.zeros(nodes + 1, np.int64), {}
        for _, edges in self._edges(side):
            columns = bands.column_types(edges)
            cpu.csr.count_buckets(
                read_only(edges.source), read_only(edges.target), not directed, 0, indptr[1:]
            )
        np.cumsum(indptr, out=indptr)
        origin = index_type(2 * self._rows) if self._edge_ids or columns else None
        record = bands.record_type(index_type(nodes), origin, columns)
        room = self._working - _BYTES_PER_NODE * nodes
        cuts = row_spans(
            indptr, max(1 << 10, min(1 << 23, room // (4 * record.itemsize + 32)))
        ) or [(0, 0)]
        starts = indptr[[first for first, _ in cuts] + [nodes]]
        banded = self._distributed(side, directed, record, cuts, starts, nodes)

        merge = not keep_repeats and not columns.keys() & {"time", "edge_type"}
        out: dict[str, list[Any]] = {}
        built_file, loops, disagreements = self._new_spill(), 0, 0
        with progress_bar("Building", len(cuts)) as show:
            for number, (first, stop) in enumerate(cuts):
                arcs = banded.read(
                    starts[number] * record.itemsize, record, starts[number + 1] - starts[number]
                )
                built = bands.build_band(
                    arcs,
                    arcs["row"] - first,
                    stop - first,
                    nodes,
                    merge,
                    self._edge_ids,
                    self._threads,
                )
                del arcs
                indptr[first + 1 : stop + 1] = built.rows.indptr[1:] + indptr[first]
                loops += int((built.rows.rows() + first == built.rows.indices).sum())
                disagreements += built.disagreements
                for name, array in built.rows._arrays().items():
                    if name != "indptr":
                        out.setdefault(name, []).append(built_file.write(array))
                del built, array
                show(number + 1, side)
        banded.close()
        warn_of_disagreements(disagreements)
        self._writer.array(f"{side}.indptr", indptr)
        for name, pieces in out.items():
            blocks = (built_file.read(*piece) for piece in pieces)
            self._writer.blocks(f"{side}.{name}", pieces[0][1], (indptr[-1],), blocks)
        built_file.close()
        return int(indptr[-1]), loops

    def _distributed(
        self,
        side: str,
        directed: bool,
        record: np.dtype[Any],
        cuts: list[tuple[int, int]],
        starts: Array,
        nodes: int,
    ) -> Spill:
        """A file of all arcs, by band, and within a band in input order."""
        banded, cursor = self._new_spill(), starts[:-1].copy()
        band_of = np.repeat(
            np.arange(len(cuts), dtype=np.int32), [stop - first for first, stop in cuts]
        )

        def sorted_arcs(step: tuple[int, EdgeList]) -> tuple[Array, Array]:
            first, edges = step
            arcs = bands.arcs_of(
                edges,
                np.arange(first, first + len(edges.source)),
                not directed,
                range(nodes),
                record,
            )
            band = band_of[arcs["row"]]
            counts, order = np.bincount(band, minlength=len(cuts)), np.empty(len(arcs), np.int64)
            cpu.routes.order_by_owner(band, np.cumsum(counts) - counts, order)
            return arcs.take(order), counts

        with progress_bar("Sorting", int(starts[-1])) as show:
            for arcs, counts in ordered_map(
                sorted_arcs, self._edges(side), min(4, thread_count(self._threads))
            ):
                ends = np.cumsum(counts)
                for band in np.flatnonzero(counts):
                    banded.write(
                        arcs[ends[band] - counts[band] : ends[band]], cursor[band] * record.itemsize
                    )
                cursor += counts
                show(int((cursor - starts[:-1]).sum()), side)
        return banded


def _some(batches: Iterator[Batch], size: int) -> Iterator[Batch]:
    """The next batches, up to about `size` bytes."""
    for batch in batches:
        yield batch
        if (size := size - sum(column.nbytes for column in batch.values())) <= 0:
            return
