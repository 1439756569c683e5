"""Builds and saves a graph that need not fit in memory, by an external bucket sort.

1. Read the edges in chunks into a temporary file, and number their ids (spill.py).
2. Count each node's arcs, and cut the rows into bands that fit the budget.
3. Write every arc into its band's part of a second file.
4. Build each band, and append it to the result.

Only what is per node stays in memory. The result is what `read_graph` and `save` would give.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

import numpy as np

from graphmill import store
from graphmill.base.arrays import Array, index_type, read_only
from graphmill.base.errors import InputError, option
from graphmill.base.messages import in_bytes, progress_bar
from graphmill.base.settings import parse_size, takes
from graphmill.base.threads import checked_threads, ordered_map, thread_count
from graphmill.graph import bands, pyg, read, storage
from graphmill.graph.build import report_disagreements
from graphmill.graph.csr import EdgeList, row_spans, with_skipped_rows
from graphmill.graph.edge_parts import JoinedSources, read_joined
from graphmill.graph.graph import Graph
from graphmill.graph.join import EdgePart, JoinedEdges, JoinOptions
from graphmill.graph.spill import Place, Spill, SpilledEdges
from graphmill.graph.stream import EdgeStream, open_edges
from graphmill.kernels import cpu

# Python, the libraries and the reader's buffers.
_RESERVED_BYTES = 300 << 20
_BYTES_PER_NODE = 40
_ARCS_PER_STEP = 1 << 18


@takes(JoinOptions)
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
    so that the process stays within that size. `edge_ids=False` halves the result.

    >>> gm.convert_graph([("a", "b"), ("b", "c")], "path-graph", memory="1G")["edges"]
    2
    >>> gm.load("path-graph")
    <Graph: 3 nodes, 2 edges, undirected>
    """
    store.check_destination(folder, storage.KIND)
    budget = None if memory is None else parse_size(memory, "memory")
    threads = checked_threads(threads)
    if budget is None or store.is_store(source) or isinstance(source, Graph) or pyg.is_data(source):
        graph = read.read_graph(source, edge_ids=edge_ids, threads=threads, **settings)
        if budget is None:  # a built graph is saved as it is, since a transpose is built in memory
            graph.incoming()
        graph.save(folder)
        return graph.describe()
    reading = JoinOptions(**settings)
    with store.saving(folder, storage.KIND) as writer, contextlib.ExitStack() as files:
        return _Conversion(writer, files, budget, edge_ids, threads).run(source, reading)


class _Conversion:
    def __init__(
        self,
        writer: store.Writer,
        files: contextlib.ExitStack,
        budget: int,
        edge_ids: bool,
        threads: int | None,
    ) -> None:
        self._writer, self._files = writer, files
        self._edge_ids, self._threads = edge_ids, threads
        # A budget below what Python itself takes is kept as nearly as it can be.
        self._working = max(budget - _RESERVED_BYTES, budget // 4)

    def _new_spill(self) -> Spill:
        return Spill(self._writer.folder, self._files)

    def _spilled(self, stream: EdgeStream) -> SpilledEdges:
        return SpilledEdges(stream, self._new_spill(), self._working // 12, self._check_nodes_fit)

    def _spilled_part(self, stream: EdgeStream) -> EdgePart:
        edges = self._spilled(stream)
        held = (edges.id_map, edges.edge_types, edges.rows, edges.steps, stream.table.tally.gaps)
        return EdgePart(stream.table.name, *held)

    def run(self, source: Any, reading: JoinOptions) -> dict[str, Any]:
        self._edges: SpilledEdges | JoinedEdges
        self._stream: EdgeStream | JoinedSources
        tables = {}
        if reading.joins(source):
            self._stream = read_joined(source, reading, self._spilled_part, self._threads)
            self._edges, tables = self._stream.edges, self._stream.edges.node_columns
            self._skipped = self._edges.skipped
        else:
            with open_edges(source, reading, self._threads) as self._stream:
                self._edges = self._spilled(self._stream)
            self._skipped = self._stream.table.tally.gaps
        id_map, types, directed = self._edges.id_map, self._edges.edge_types, self._stream.directed
        held = sum(table.nbytes for table in tables.values())
        self._check_nodes_fit(len(id_map), held + (id_map.values.nbytes if id_map.is_text else 0))
        self._working -= held
        for side in ("outgoing", "incoming") if directed else ("outgoing",):
            arcs, loops = self._build(side, len(id_map))
        edges = arcs if directed else (arcs + loops) // 2
        storage.write_header(self._writer, id_map, directed, edges, types, tables)
        self._stream.say(len(id_map), edges, id_map.spaces)
        columns = bands.column_types(next(self._edges.steps(1))[1]) if self._edges.rows else {}
        return storage.describe(id_map, directed, edges, types, columns, tables)

    def _check_nodes_fit(self, nodes: int, other_bytes: int = 0) -> None:
        if (needed := _BYTES_PER_NODE * nodes + 3 * other_bytes) > 0.75 * self._working:
            raise InputError(
                f"The {nodes:,} nodes alone take {in_bytes(needed)}, and edges need room. Raise "
                f"{option('memory')} to {-(-(2 * needed + _RESERVED_BYTES) // 2**20)}M or more."
            )

    def _steps(self, side: str) -> Iterator[tuple[int, EdgeList]]:
        size = max(1 << 10, min(_ARCS_PER_STEP, self._working >> 9))
        for first, edges in self._edges.steps(size):
            yield first, edges if side == "outgoing" else edges.reversed()

    def _build(self, side: str, nodes: int) -> tuple[int, int]:
        """Writes one side's rows. Gives the numbers of arcs and of self-loops."""
        indptr, columns = np.zeros(nodes + 1, np.int64), {}
        for _, edges in self._steps(side):
            columns = bands.column_types(edges)
            source, target = read_only(edges.source), read_only(edges.target)
            cpu.csr.count_buckets(source, target, not self._stream.directed, 0, indptr[1:])
        np.cumsum(indptr, out=indptr)
        origin = index_type(2 * self._edges.rows) if self._edge_ids or columns else None
        record = bands.record_type(index_type(nodes), origin, columns)
        fitting = (self._working - _BYTES_PER_NODE * nodes) // (4 * record.itemsize + 32)
        cuts = row_spans(indptr, max(1 << 10, min(1 << 23, fitting))) or [(0, 0)]
        starts = indptr[[first for first, _ in cuts] + [nodes]]
        banded = self._sorted_by_band(side, record, cuts, starts)
        every_arc = Place(0, record, starts[-1])

        out: dict[str, list[Place]] = {}
        built_file, loops, disagreements = self._new_spill(), 0, 0
        with progress_bar("Building", len(cuts)) as show:
            for band, (first, stop) in enumerate(cuts):
                arcs = banded.read(every_arc.part(starts[band], starts[band + 1]))
                options = (not self._stream.keep_repeats, self._edge_ids, self._threads)
                built = bands.build_band(arcs, arcs["row"] - first, stop - first, nodes, *options)
                del arcs
                indptr[first + 1 : stop + 1] = built.rows.indptr[1:] + indptr[first]
                loops += int((built.rows.rows() + first == built.rows.indices).sum())
                disagreements += built.disagreements
                rows = with_skipped_rows(built.rows, self._skipped, self._edges.rows)
                for name, array in rows._arrays().items():
                    if name != "indptr":
                        out.setdefault(name, []).append(built_file.write(array))
                del built, rows, array
                show(band + 1, side)
        banded.close()
        report_disagreements(disagreements, self._stream.direction_is_default)
        self._writer.array(f"{side}.indptr", indptr)
        for name, places in out.items():
            blocks = map(built_file.read, places)
            self._writer.blocks(f"{side}.{name}", places[0].dtype, (indptr[-1],), blocks)
        built_file.close()
        return int(indptr[-1]), loops

    def _sorted_by_band(
        self, side: str, record: np.dtype[Any], cuts: list[tuple[int, int]], starts: Array
    ) -> Spill:
        """A file of all arcs, by band, and within a band in input order."""
        banded, cursor = self._new_spill(), starts[:-1].copy()
        rows_per_band = [stop - first for first, stop in cuts]
        band_of = np.repeat(np.arange(len(cuts), dtype=np.int32), rows_per_band)

        def sorted_arcs(step: tuple[int, EdgeList]) -> tuple[Array, Array]:
            first, edges = step
            ids = np.arange(first, first + len(edges.source))
            arcs = bands.arcs_of(edges, ids, not self._stream.directed, range(len(band_of)), record)
            band = band_of[arcs["row"]]
            counts, order = np.bincount(band, minlength=len(cuts)), np.empty(len(arcs), np.int64)
            cpu.routes.order_by_owner(band, np.cumsum(counts) - counts, order)
            return arcs.take(order), counts

        threads = min(4, thread_count(self._threads))
        with progress_bar("Sorting", int(starts[-1])) as show:
            for arcs, counts in ordered_map(sorted_arcs, self._steps(side), threads):
                ends = np.cumsum(counts)
                for band in np.flatnonzero(counts):
                    of_band = arcs[ends[band] - counts[band] : ends[band]]
                    banded.write(of_band, cursor[band] * record.itemsize)
                cursor += counts
                show(int((cursor - starts[:-1]).sum()), side)
        return banded
