"""Spills edges to temporary files while a graph larger than memory is converted.

A chunk's ids get local indices as it is read, and the graph's once every id is known.
"""

import contextlib
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from graphmill.base import arrow
from graphmill.base.arrays import Array, index_type
from graphmill.base.messages import progress_bar
from graphmill.base.threads import spans
from graphmill.graph.csr import EdgeList
from graphmill.graph.number_edges import (
    declared_ends,
    declared_ids,
    joined_ids,
    parted_by_type,
    type_names,
)
from graphmill.graph.stream import EdgeStream
from graphmill.ids.id_map import IdMap
from graphmill.io import reader
from graphmill.io.options import RowChunk


class Place(NamedTuple):
    """Where an array lies in a spill."""

    at: int
    dtype: np.dtype[Any]
    length: int

    def part(self, start: int, stop: int) -> "Place":
        return Place(self.at + start * self.dtype.itemsize, self.dtype, stop - start)


class Spill:
    """A nameless file of arrays, which the system removes however the process ends."""

    def __init__(self, folder: Path, files: contextlib.ExitStack) -> None:
        self._file = files.enter_context(tempfile.TemporaryFile(dir=folder))  # noqa: SIM115
        self._size = 0

    def write(self, array: Array, at: int | None = None) -> Place:
        at = self._size if at is None else at
        self._file.seek(at)
        self._file.write(np.ascontiguousarray(array).view(np.uint8).data)
        self._size = max(self._size, at + array.nbytes)
        return Place(at, array.dtype, len(array))

    def read(self, place: Place) -> Array:
        array = np.empty(place.length, place.dtype)
        self._file.seek(place.at)
        self._file.readinto(array.view(np.uint8).data)
        return array

    def close(self) -> None:
        self._file.close()


@dataclass
class _SpilledChunk:
    first_row: int
    columns: dict[str, Place]
    # The chunk's own ids in each id space: integers, or the offsets and the bytes of text.
    ids: dict[str, list[Place]]


class _IdSpace:
    """The distinct ids that some columns have held so far. Merging seldom keeps the work linear."""

    def __init__(self, *columns: str) -> None:
        self.columns, self.pieces = columns, [np.empty(0, np.int64)]

    def add(self, ids: IdMap) -> None:
        self.pieces.append(ids.values)
        if sum(map(len, self.pieces[1:])) > len(self.pieces[0]) // 2:
            self.pieces = [IdMap.of(*self.pieces)[0].values]

    def finish(self, *more: Any) -> IdMap:
        pieces, self.pieces = self.pieces, []
        return IdMap.of(*pieces, *more)[0]


class SpilledEdges:
    """All of a stream's edges, with the `id_map` and `edge_types` that `read_graph` would give."""

    def __init__(
        self, stream: EdgeStream, spill: Spill, chunk_bytes: int, check_fit: Callable[[int], None]
    ) -> None:
        """`check_fit` is told how many ids there are at least, as they grow."""
        self._stream, self._spill = stream, spill
        self._chunks: list[_SpilledChunk] = []
        self._spaces: dict[str, _IdSpace] = {}
        if stream.bipartite and not stream.id_ranges:
            self._spaces = {"source": _IdSpace("source"), "target": _IdSpace("target")}
        elif not stream.id_ranges:
            self._spaces = {"source": _IdSpace("source", "target")}
        if "type" in stream.fields:
            self._spaces["type"] = _IdSpace("type")
        self.rows, batches = 0, stream.batches()
        with progress_bar("Reading", None) as show:
            while rows := reader.gather(stream.table, stream.fields, _some(batches, chunk_bytes)):
                self._add(rows)
                check_fit(max((len(each.pieces[0]) for each in self._spaces.values()), default=0))
                show(self.rows, f"{self.rows:,} rows")
        self.id_map, self.edge_types = self._number()

    def _add(self, rows: reader.WholeColumns) -> None:
        if self._stream.id_ranges:
            ends = declared_ends(self._stream, rows["source"], rows["target"])
            rows["source"], rows["target"] = ends
        kept = {}
        for name, space in self._spaces.items():
            ids, indices = IdMap.of(*(rows[column] for column in space.columns), in_place=True)
            rows.update(zip(space.columns, indices, strict=True))
            space.add(ids)
            arrays = arrow.to_packed(ids.values) if ids.is_text else [ids.values]
            kept[name] = [self._spill.write(array) for array in arrays]
        columns = {name: self._spill.write(column) for name, column in rows.items()}
        self._chunks.append(_SpilledChunk(self.rows, columns, kept))
        self.rows += len(rows)

    def _number(self) -> tuple[IdMap, tuple[Any, ...]]:
        """Gives the chunks their final indices."""
        stream, spaces = self._stream, self._spaces
        if stream.id_ranges:
            maps = declared_ids(stream)
        else:
            maps = [spaces["source"].finish(*stream.extra_ids)]
            if "target" in spaces:
                maps = [each for each, _ in IdMap.of_one_type([*maps, spaces["target"].finish()])]
        dtype, types = index_type(sum(map(len, maps))), None
        if stream.has_node_types:
            id_map, moved = parted_by_type(maps[0])
            self._renumber("source", lambda own: moved[maps[0].find(own)], dtype)
        else:
            id_map = joined_ids(stream, maps)
            if "source" in spaces:
                self._renumber("source", maps[0].find, dtype)
            if "target" in spaces:
                self._renumber("target", lambda own: len(maps[0]) + maps[1].find(own), dtype)
        if "type" in spaces:
            types = spaces["type"].finish()
            self._renumber("type", types.find, np.dtype(np.int32))
        return id_map, () if types is None else type_names(stream, types)

    def _renumber(self, space: str, find: Callable[[Any], Array], dtype: np.dtype[Any]) -> None:
        for chunk in self._chunks:
            arrays = [self._spill.read(place) for place in chunk.ids[space]]
            own = arrays[0] if len(arrays) == 1 else arrow.from_packed(*arrays)
            index = find(own).astype(dtype)
            for name in self._spaces[space].columns:
                old = chunk.columns[name]
                at = old.at if old.dtype == dtype else None
                chunk.columns[name] = self._spill.write(index[self._spill.read(old)], at)

    def steps(self, size: int) -> Iterator[tuple[int, EdgeList]]:
        """The edges, `size` at a time, each with the number of its first row."""
        dtypes: dict[str, Any] = {}  # times may be integers in one chunk, and not in another
        for chunk in self._chunks:
            for name, place in chunk.columns.items():
                dtypes[name] = np.result_type(dtypes.get(name, place.dtype), place.dtype)
        for chunk in self._chunks:
            for span in spans(chunk.columns["source"].length, size):
                columns: dict[str, Any] = {
                    name: self._spill.read(place.part(*span)).astype(dtypes[name], copy=False)
                    for name, place in chunk.columns.items()
                }
                columns["edge_type"] = columns.pop("type", None)
                yield chunk.first_row + span[0], EdgeList(**columns)


def _some(batches: Iterator[RowChunk], size: int) -> Iterator[RowChunk]:
    """The next batches, up to about `size` bytes."""
    for batch in batches:
        yield batch
        if (size := size - sum(column.nbytes for column in batch.values())) <= 0:
            return
