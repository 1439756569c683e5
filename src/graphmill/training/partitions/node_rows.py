"""A row for each node, held in partitions, and read or written in the order of the nodes."""

import mmap
from collections.abc import Callable, Iterator

import numpy as np

from graphmill.base.arrays import Array, aligned_zeros, aranges
from graphmill.base.mapped import release_pages
from graphmill.base.threads import parallel_map, spans
from graphmill.distributed.group import Group
from graphmill.kernels import cpu
from graphmill.store import Stored, Writer
from graphmill.training.partitions.plan import PartitionPlan
from graphmill.training.partitions.rows import PartitionedRows

# Whole rows for some ascending nodes, which lie close together.
RowSource = Callable[[Array], Array]
_NAME = "partitions"
_SMALLEST_BLOCK, _LARGEST_BLOCK = 1 << 22, 1 << 30
_FLOATS_PER_RUN = 1 << 19
# A disk is fastest with several requests at a time, however few the cores.
_READERS = 4


class NodeRows:
    """Methods are collective."""

    def __init__(
        self, plan: PartitionPlan, partitions: PartitionedRows, group: Group, threads: int | None
    ) -> None:
        self.plan, self.partitions, self._group, self._threads = plan, partitions, group, threads
        # Large blocks mean few reads and exchanges. On disk, they can have the slots' memory.
        size = plan.room // 2 if plan.home == "disk" else min(plan.room, plan.bytes) // 16
        size = min(max(size, _SMALLEST_BLOCK), _LARGEST_BLOCK)
        steps = max(1, size // (4 * plan.floats * plan.count * plan.row_step))
        # A range of rows in every partition is a range of nodes.
        self._blocks = spans(plan.rows, steps * plan.row_step)

    def _piece(self, start: int, stop: int) -> Array:
        return aligned_zeros((stop - start, self.plan.floats), np.float32, mmap.PAGESIZE)

    def _runs(self, count: int) -> list[slice]:
        return [slice(*span) for span in spans(count, _FLOATS_PER_RUN // self.plan.floats + 1)]

    def fill(self, source: RowSource) -> None:
        self.partitions.vacate()
        for span in self._blocks:
            self._fill_block(source, *span)

    def _fill_block(self, source: RowSource, start: int, stop: int) -> None:
        plan, numbers = self.plan, sorted(self.partitions.held)
        pieces = self._piece(0, (stop - start) * len(numbers))
        by_partition = [plan.nodes_of(number, start, stop) for number in numbers]
        places = aranges(
            np.arange(len(numbers)) * (stop - start), np.array([*map(len, by_partition)])
        )
        order = np.argsort(nodes := np.concatenate(by_partition))

        def make(run: slice) -> None:
            pieces[places[order[run]]] = source(nodes[order[run]])

        def put(at: int) -> None:
            piece = pieces.reshape(len(numbers), -1)[at]
            self.partitions.write(numbers[at], start * plan.floats, piece)

        parallel_map(make, self._runs(len(nodes)), self._threads)
        parallel_map(put, range(len(numbers)), _READERS if plan.home else self._threads)

    def blocks(self, columns: slice = slice(None)) -> Iterator[tuple[Array, Array]]:
        """Runs of consecutive nodes and their rows, on every rank."""
        self.partitions.vacate()
        for start, stop in self._blocks:
            first, rows = start * self.plan.count, self._read_block(start, stop, columns)
            for run in self._runs(len(rows)):
                yield first + np.arange(run.start, run.stop), rows[run].copy()
            del rows

    def _read_block(self, start: int, stop: int, columns: slice) -> Array:
        plan, first = self.plan, start * self.plan.count
        count = max(min(stop * plan.count, plan.nodes) - first, 0)
        out = np.zeros((count, len(range(plan.floats)[columns])), np.float32)

        def get(number: int) -> None:
            nodes, piece = plan.nodes_of(number, start, stop), self._piece(start, stop)
            self.partitions.read(number, start * plan.floats, piece.reshape(-1))
            out[nodes - first] = piece[: len(nodes), columns]

        parallel_map(get, sorted(self.partitions.held), _READERS if plan.home else self._threads)
        return self._group.start_all_reduce(out)() if count else out

    def take(self, nodes: Array, width: int) -> Array:
        """The first `width` floats of some distinct, ascending nodes, on every rank."""
        plan, partitions = self.plan, self.partitions
        partitions.settle()
        out, places = np.zeros((len(nodes), width), np.float32), np.empty(len(nodes), np.int64)
        cpu.buckets.locate(nodes, np.arange(plan.count) * plan.rows, places)
        numbers, rows = np.divmod(places, plan.rows)

        def get(number: int) -> None:
            wanted = np.flatnonzero(numbers == number)
            if plan.home is None:
                out[wanted] = partitions.values(number).reshape(plan.rows, -1)[rows[wanted], :width]
                return
            # Runs of rows that are near enough to be worth one read.
            steps = rows[wanted] // plan.row_step
            gap = max(1, (1 << 16) // (4 * plan.floats * plan.row_step))
            far = (np.diff(steps) > gap) | (np.diff(steps // (16 * gap)) > 0)
            for run in np.split(wanted, np.flatnonzero(far) + 1) if len(wanted) else ():
                start, stop = (rows[run[[0, -1]]] // plan.row_step + [0, 1]) * plan.row_step
                piece = self._piece(start, stop)
                partitions.read(number, start * plan.floats, piece.reshape(-1))
                out[run] = piece[rows[run] - start, :width]

        parallel_map(get, sorted(partitions.held), _READERS if plan.home else self._threads)
        return self._group.start_all_reduce(out)()

    def save(self, writer: Writer) -> None:
        numbers = self._group.all_gather_json(self.partitions.save(writer, _NAME))
        writer.meta[_NAME] = [number for own in numbers for number in own]


def has_partitions(stored: Stored) -> bool:
    return _NAME in stored


def saved_rows(stored: Stored, nodes: int, floats: int) -> RowSource:
    """The rows that `NodeRows.save` wrote, however many partitions they were in."""
    parts = stored.parts(_NAME)
    with stored.understood():
        numbers, size = list(stored.meta[_NAME]), parts[0].size
        is_whole = sorted(numbers) == list(range(len(parts))) and size % floats == 0
        fits = all(part.shape == (size,) and part.dtype == np.float32 for part in parts)
    if not (is_whole and fits and size // floats * len(parts) >= nodes):
        raise stored.damaged(f"its partitions are not {nodes:,} rows of {floats}")
    by_number = [parts[at].reshape(-1, floats) for at in np.argsort(numbers)]
    starts = np.arange(len(parts)) * (size // floats)

    def take(wanted: Array) -> Array:
        out, places = np.empty((len(wanted), floats), np.float32), np.empty(len(wanted), np.int64)
        cpu.buckets.locate(wanted, starts, places)
        numbers, rows = np.divmod(places, size // floats)
        for number in np.unique(numbers):
            out[numbers == number] = by_number[number][rows[numbers == number]]
            release_pages(by_number[number])
        return out

    return take
