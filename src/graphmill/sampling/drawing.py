"""Draws one hop's arcs from the rows that this process holds."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import numpy as np

from graphmill.base.arrays import Array
from graphmill.base.errors import InputError, option
from graphmill.base.shared_memory import Shareable
from graphmill.graph.csr import CSR
from graphmill.kernels import cpu
from graphmill.sampling.hubs import Hubs
from graphmill.sampling.numbering import MAX_BATCH_NODES
from graphmill.sampling.windows import Windows

NO_ARCS = np.empty(0, np.int64)


@dataclass(frozen=True, eq=False)
class Plan(Shareable):
    """A sampler's checked settings, in the form that the passes use.

    `hidden`, wherever it is taken, is a sorted array of arcs to treat as absent.
    """

    rows: CSR
    graph_nodes: int
    # A row per hop and a column per edge type; one column if there are no types.
    fanouts: Array
    # Running sums of the weights, if draws are by weight.
    sums: Array | None
    expand: Literal["new", "all"]
    replace: bool
    latest: bool
    disjoint: bool
    induced: bool
    # For an induced batch's edges.
    hubs: Hubs | None
    edge_ids: bool

    def columns(self) -> dict[str, Array]:
        """What a batch carries for each edge, by the batch's name for it."""
        wanted = {"edge_ids": self.rows.edge_id if self.edge_ids else None}
        wanted["edge_types"] = self.rows.edge_type
        return {name: column for name, column in wanted.items() if column is not None}

    def windows(
        self,
        nodes: Array,
        first: int,
        fanouts: Array,
        stream: np.uint64 | Array,
        limits: Array | None,
        hidden: Array,
        empty: Callable[..., Array],
    ) -> Windows:
        """`Windows.of`, narrowed by a time limit for each node."""
        windows, time = Windows.of(self.rows, nodes, first, fanouts, stream, empty), self.rows.time
        if limits is not None and time is not None:
            windows.keep_until(time, limits[windows.owner - first])
            if self.latest:
                windows.keep_latest(time, hidden)
        return windows

    def most_arcs(self, windows: Windows, besides: int = 0) -> int:
        """Room enough for `draw`."""
        most = cpu.neighbors.most_arcs(windows.start, windows.stop, windows.fanout, self.replace)
        check_batch_size(besides + most)
        return most

    def draw(
        self, windows: Windows, hidden: Array, arcs: Array, found: Array | None, targets: Array
    ) -> int:
        """Fills in the arcs drawn, their neighbours and their windows' owners; gives how many.
        `found` may be `arcs` itself."""
        given = (windows.start, windows.stop, windows.fanout, windows.streams, windows.owner)
        indices = None if found is None else self.rows.indices
        if self.sums is None:
            out = (arcs, arcs if found is None else found, targets)
            return cpu.neighbors.choose(*given, self.replace, hidden, indices, *out)
        taken = min(int(self.fanouts.max()), int((windows.stop - windows.start).max(initial=0)))
        gaps = np.empty((len(hidden) + max(taken, 0), 2), np.int64)
        rest = (self.replace, hidden, gaps, arcs, targets)
        count = cpu.weighted.choose(self.sums, windows.row_start, *given, *rest)
        if found is not None:
            cpu.neighbors.gather(indices, arcs[:count], found)
        return count


def check_batch_size(entries: int) -> None:
    if entries > MAX_BATCH_NODES:
        raise InputError(
            f"A batch would hold {entries:,} nodes and edges; the limit is {MAX_BATCH_NODES:,}. "
            f"Lower {option('fanout')} or {option('batch_size')}."
        )
