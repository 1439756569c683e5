"""Draws one hop's arcs on a GPU, for the requests of many batches at once.

The rows lie on the GPU or in pinned host memory. kernels/cuda/windows.cuh describes the records.
"""

import weakref
from dataclasses import dataclass
from typing import Any

import numpy as np

from graphmill.base.arrays import Array
from graphmill.base.errors import option
from graphmill.kernels.cuda.device import CudaDevice, Tensor
from graphmill.sampling.drawing import Plan
from graphmill.sampling.hubs import ranges

REQUEST_WORDS, _WINDOW_WORDS = 5, 8
# Some of a window's words.
START, STOP, REQUEST, _FIRST_HIDDEN, _LAST_HIDDEN = 1, 2, 4, 5, 6

# Samplers of one graph share its arrays. Each keeps its rows alive, so the id cannot be reused.
_placed: weakref.WeakValueDictionary[tuple[int, str, CudaDevice, bool], Any] = (
    weakref.WeakValueDictionary()
)


@dataclass(frozen=True)
class Hidden:
    """Each batch's sorted hidden arcs, end to end, and where each batch's begin."""

    arcs: Tensor = None
    starts: Tensor = None


@dataclass(frozen=True)
class Windows:
    requests: Tensor
    rows: Tensor
    hidden: Hidden
    # Where each window's edges begin, and then their total.
    edge_starts: Tensor
    # Where each request's windows begin; None if each has one.
    window_starts: Tensor

    def first_edges(self, requests: Tensor) -> Tensor:
        """Where the edges of these requests begin. One past the last request gives the total."""
        starts = self.window_starts
        return self.edge_starts[requests if starts is None else starts[requests]]

    def narrowed(self, gpu: CudaDevice, some: Tensor, arcs: Array, window: Array) -> "Windows":
        """As the CPU's `Windows.narrowed`. None of `arcs` may be hidden."""
        counts, found = gpu.full(len(self.rows), 1, np.int64), np.bincount(window, None, len(some))
        counts[some] = gpu.upload(found)
        starts = running_starts(gpu, counts)
        origin = gpu.arange(len(counts)).repeat_interleave(counts)
        rows, edges = self.rows[origin], self.edge_starts.diff()[origin]
        replaced = gpu.upload(ranges(gpu.download(starts[some]), found))
        rows[replaced, START], rows[replaced, STOP] = gpu.upload(arcs), gpu.upload(arcs + 1)
        rows[replaced, _LAST_HIDDEN], edges[replaced] = rows[replaced, _FIRST_HIDDEN], 1
        starts = starts if self.window_starts is None else starts[self.window_starts]
        return Windows(self.requests, rows, self.hidden, running_starts(gpu, edges), starts)


@dataclass(frozen=True)
class Edges:
    # The neighbours' keys, the positions that drew them, and the batch's other columns.
    keys: Tensor
    targets: Tensor
    columns: dict[str, Tensor]
    # Where each batch's begin, and then the total.
    starts: Array


def running_starts(gpu: CudaDevice, counts: Tensor) -> Tensor:
    """Zero, and then the running sums of `counts`."""
    starts = gpu.empty(len(counts) + 1, counts.dtype)
    starts[:1].zero_()
    gpu.torch.cumsum(counts, 0, dtype=counts.dtype, out=starts[1:])
    return starts


class CudaRows:
    def __init__(self, gpu: CudaDevice, plan: Plan, timed: bool, uva: bool) -> None:
        self.gpu, self.plan, rows = gpu, plan, plan.rows
        arrays = {"indptr": rows.indptr, "indices": rows.indices, **plan.columns()}
        arrays |= {"time": rows.time} if timed and rows.time is not None else {}
        arrays |= {} if plan.sums is None else {"sums": plan.sums}
        remedy = f"Pass {option('uva', True)} (mode UVA) to keep it in pinned host memory."
        with gpu.memory_for("the graph", remedy, sum(each.nbytes for each in arrays.values())):
            self._arrays = {name: self._place(name, each, uva) for name, each in arrays.items()}
            # The last row is for induced edges.
            self._fanouts = gpu.upload(np.vstack([plan.fanouts, [-1] * plan.fanouts.shape[1]]))
        weight = rows.weight
        self.has_weightless = plan.sums is not None and weight is not None and not weight.all()
        time_type = self._arrays["time"].dtype if "time" in self._arrays else np.int64
        self._windows = gpu.kernels("windows", TIME=time_type)

    def _place(self, name: str, array: Array, uva: bool) -> Any:
        key = (id(self.plan.rows), name, self.gpu, uva)
        if (placed := _placed.get(key)) is None:
            kind = {"indptr": np.int64, "edge_types": np.int32}.get(name, array.dtype)
            array = np.asarray(array, kind)
            remedy = f"Or keep the graph on the GPU, or use {option('device', 'cpu')}."
            placed = self.gpu.pin(array, "the graph", remedy) if uva else self.gpu.upload(array)
            _placed[key] = placed
        return placed

    def windows(self, requests: Tensor, hop: int, hidden: Hidden) -> Windows:
        """The windows of a hop's requests. Hop -1 takes every arc."""
        gpu, plan, count, fanouts = self.gpu, self.plan, len(requests), self._fanouts[hop]
        indptr, types, time = map(self._arrays.get, ("indptr", "edge_types", "time"))
        window_starts, total = None, count
        if types is not None:
            each = gpu.empty(count, np.int64)
            self._windows.count_types(indptr, types, fanouts, requests, count, each, threads=count)
            window_starts = running_starts(gpu, each)
            total = int(window_starts[-1])
        rows, arcs = gpu.empty((total, _WINDOW_WORDS), np.int64), gpu.empty(total, np.int64)
        rules = (fanouts, plan.replace, plan.latest, hidden.arcs, hidden.starts)
        out = (window_starts, rows, arcs)
        # An empty tensor is a null pointer, which the kernel would take for a graph without types.
        threads = count if total else 0
        self._windows.find(indptr, types, time, *rules, requests, count, *out, threads=threads)
        return Windows(requests, rows, hidden, running_starts(gpu, arcs), window_starts)

    def choose(
        self, windows: Windows, first: int, count: int, by_weight: bool = True
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The keys, targets and arcs of some edges; by weight, it must be all of them.
        A key is -1 where the weights ran out. Arcs are None if nothing needs them."""
        gpu, replace, indices = self.gpu, self.plan.replace, self._arrays["indices"]
        sums, hidden = self._arrays.get("sums") if by_weight else None, windows.hidden.arcs
        arcs = gpu.empty(count, np.int64) if sums is not None or self.plan.columns() else None
        given = (windows.rows, windows.edge_starts, len(windows.rows))
        if sums is not None:
            gaps = None if replace else gpu.empty((count, 2), np.int64)
            draw = gpu.kernels("weighted").choose
            draw(sums, replace, hidden, *given, gaps, arcs, threads=len(windows.rows))
        keys, targets = gpu.empty(count, np.int64), gpu.empty(count, np.int32)
        choose = gpu.kernels("neighbors", INDEX=indices.dtype).choose
        out = (first, count, arcs, keys, targets)
        choose(indices, sums, replace, hidden, windows.requests, *given, *out, threads=count)
        return keys, targets, arcs

    def columns(self, arcs: Tensor) -> dict[str, Tensor]:
        columns = {}
        for name in self.plan.columns():
            values, columns[name] = self._arrays[name], self.gpu.empty(len(arcs), np.int64)
            gather = self.gpu.kernels("neighbors", INDEX=values.dtype).gather
            gather(values, arcs, len(arcs), columns[name], threads=len(arcs))
        return columns

    def draw(self, windows: Windows, starts: Array) -> tuple[Edges, Tensor]:
        """All the windows' edges, given where each batch's begin. Also the numbers of those that
        were kept, or None if that is all of them."""
        keys, targets, arcs = self.choose(windows, 0, int(starts[-1]))
        kept = None
        if self.has_weightless:
            kept = (keys >= 0).nonzero().view(-1)
            keys, targets, arcs = keys[kept], targets[kept], arcs[kept]
            starts = self.gpu.download(self.gpu.torch.searchsorted(kept, self.gpu.upload(starts)))
        return Edges(keys, targets, self.columns(arcs), starts), kept
