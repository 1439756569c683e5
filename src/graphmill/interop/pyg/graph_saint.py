"""GraphSAINT's samplers (Zeng et al., 2020), with PyG's probabilities and normalisation."""

import contextlib
import functools
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NoReturn

import numpy as np
import torch

from graphmill.base.arrays import Array, fingerprint
from graphmill.base.errors import InputError, printable
from graphmill.base.messages import progress_bar
from graphmill.base.paths import as_path
from graphmill.base.rng import rng_key
from graphmill.base.threads import ordered_map
from graphmill.graph.walks import Walker, Weighted
from graphmill.ids.remap import sorted_distinct
from graphmill.interop.arguments import next_seed
from graphmill.interop.pyg.attributes import can_be_read_ahead
from graphmill.interop.pyg.inputs import checked_count, checked_nodes, take_choice
from graphmill.interop.pyg.saved import load_tensors, save_tensors
from graphmill.interop.pyg.subgraphs import Subgraph, SubgraphSource, check_size
from graphmill.interop.pyg.threaded import Key, ThreadedLoader, overrides
from graphmill.io import output
from graphmill.kernels import cpu


class GraphSAINTSampler(ThreadedLoader):
    """`num_steps` subgraphs an epoch, each induced by the nodes that `_sample_nodes(batch_size)`
    gives. Subclass it for a sampler of your own.

    With a `sample_coverage`, subgraphs are drawn at the start until they hold that many times the
    graph's nodes, and batches get `node_norm` and `edge_norm` from how often each occurred.

    `data` may also be a `Graph`, with the keywords of `Graph.to_pyg`.
    """

    def __init__(
        self,
        data: Any,
        batch_size: int,
        num_steps: int = 1,
        sample_coverage: int = 0,
        save_dir: Any = None,
        log: bool = True,
        **kwargs: Any,
    ) -> None:
        self._batch_size = checked_count(batch_size, "batch_size", 1)
        self.num_steps = checked_count(num_steps, "num_steps", 1)
        self.sample_coverage = checked_count(sample_coverage, "sample_coverage", 0)
        check_size(self._batch_size)
        choice = take_choice(kwargs)
        super().__init__(range(self.num_steps), kwargs)
        self._source = SubgraphSource(data, choice)
        self.data, self.save_dir, self.log = self._source.data, save_dir, log
        if "node_norm" in self.data or "edge_norm" in self.data:
            raise InputError("data has a node_norm or edge_norm already. Rename or delete it.")
        self._rows = self._source.rows
        self.N, self.E = self._source.graph.num_nodes, len(self._rows.indices)
        if not self.E:
            raise InputError("The graph has no edges, so there are no subgraphs to draw.")
        self._prepare()
        if self.sample_coverage:
            self.node_norm, self.edge_norm = self._saved_norms() if save_dir else self._norms()

    @functools.cached_property  # unlike a property, it lets a subclass set its own
    def adj(self) -> NoReturn:
        """Absent: in PyG, this is a matrix of torch-sparse."""
        raise AttributeError(
            "adj is a matrix of torch-sparse, which this sampler does not use. Take "
            "self.data.edge_index, self.N and self.E; for walks, subclass "
            "GraphSAINTRandomWalkSampler and call super()._sample_nodes(batch_size)."
        )

    def _prepare(self) -> None:
        """Builds what `_nodes` needs, once the rows are there."""

    def _nodes(self, stream: np.uint64, count: int) -> Array:
        raise NotImplementedError("A GraphSAINTSampler's subclass must define _sample_nodes.")

    def _sample_nodes(self, batch_size: int) -> torch.Tensor:
        count = checked_count(batch_size, "batch_size", 0)
        return torch.from_numpy(self._nodes(rng_key(next_seed(self.generator)), count)).long()

    def _is_overridden(self) -> bool:
        return overrides(self, GraphSAINTSampler, "_sample_nodes")

    def _draw(self, inputs: Array, key: Key) -> Subgraph | None:
        """A subclass's own draws wait for the caller's thread, where torch's seed decides them."""
        return None if self._is_overridden() else self._subgraph(key)

    def _subgraph(self, key: Key) -> Subgraph:
        if self._is_overridden():
            nodes = checked_nodes(self._sample_nodes(self._batch_size), self.N, "_sample_nodes()")
        else:
            nodes = self._nodes(rng_key(*key), self._batch_size)
        return self._source.inducer.among(sorted_distinct(nodes).astype(np.int64, copy=False))

    def _can_fill_ahead(self) -> bool:
        return not self._is_overridden() and can_be_read_ahead(self.data)

    def _fill(self, drawn: Subgraph | None, threads: int) -> Any:
        subgraph = self._subgraph((0, 0)) if drawn is None else drawn
        batch = self._source.cut(subgraph, threads)
        batch.num_nodes = len(subgraph.nodes)
        if self.sample_coverage:
            edges = self._source.inducer.edge_ids(subgraph)
            batch.node_norm = self.node_norm.index_select(0, torch.from_numpy(subgraph.nodes))
            batch.edge_norm = self.edge_norm.index_select(0, torch.from_numpy(edges))
        return batch

    def _norms(self) -> tuple[torch.Tensor, torch.Tensor]:
        node_counts, arc_counts = np.zeros(self.N, np.uint32), np.zeros(self.E, np.uint32)
        wanted, seen, subgraphs = self.N * self.sample_coverage, 0, 0
        bar = progress_bar("GraphSAINT's normalisation", wanted)
        with bar if self.log else contextlib.nullcontext(lambda done, detail: None) as show:
            for subgraph in self._endless_subgraphs():
                np.add.at(node_counts, subgraph.nodes, np.uint32(1))
                np.add.at(arc_counts, subgraph.arcs, np.uint32(1))
                seen, subgraphs = seen + len(subgraph.nodes), subgraphs + 1
                show(min(seen, wanted), "")
                if subgraphs % self.num_steps == 0 and seen >= wanted:
                    break
                if subgraphs == 1000 and not seen:
                    raise InputError("_sample_nodes gives no nodes, so none can be counted.")
        counts = node_counts.astype(np.float32)
        by_arc = counts.repeat(self._rows.degrees())
        with np.errstate(divide="ignore", invalid="ignore"):
            np.divide(by_arc, arc_counts, out=by_arc)
        # The constants for what was never drawn are PyG's.
        edge_norm = np.nan_to_num(by_arc.clip(max=1e4), copy=False, nan=0.1)
        if self._rows.edge_id is not None:
            edge_norm[self._rows.edge_id] = edge_norm.copy()
        node_norm = subgraphs / np.where(counts > 0, counts, np.float32(0.1)) / self.N
        return torch.from_numpy(node_norm), torch.from_numpy(edge_norm)

    def _endless_subgraphs(self) -> Iterator[Subgraph]:
        seed = next_seed(self.generator)
        keys = ((seed, number) for number in range(2**32 - 1))
        if self._is_overridden():
            return map(self._subgraph, keys)
        return ordered_map(self._subgraph, keys, self._thread_count())

    def _saved_norms(self) -> tuple[torch.Tensor, torch.Tensor]:
        path = self._path()
        if not path.exists():
            output.check_file(path)
            save_tensors(norms := self._norms(), path)
            return norms
        saved = load_tensors(path)
        parts = saved if isinstance(saved, tuple) else ()
        if [getattr(part, "shape", None) for part in parts] != [(self.N,), (self.E,)]:
            raise InputError(f"{printable(path)} is not this graph's normalisation. Delete it.")
        return saved

    def _path(self) -> Path:
        """Named by all that the norms depend on, so that no other graph's or size's are read."""
        rows = self._rows
        graph = fingerprint(rows.indptr, rows.indices, rows.edge_id)
        parts = [type(self).__name__.lower(), *self._sizes(), self.sample_coverage, graph]
        return as_path(self.save_dir) / ("_".join(map(str, parts)) + ".pt")

    def _sizes(self) -> tuple[int, ...]:
        return (self._batch_size,)

    def _sources(self, arcs: Array) -> Array:
        return np.searchsorted(self._rows.indptr, arcs, side="right") - 1


def _sorted_draws(stream: np.uint64, count: int, below: int) -> Array:
    """Sorted, so that searches for them follow one another through memory."""
    draws = np.empty(count, np.int64)
    cpu.random.fill_below(stream, np.full(count, below), draws)
    draws.sort()
    return draws


class GraphSAINTNodeSampler(GraphSAINTSampler):
    """Draws `batch_size` nodes, with replacement, in proportion to their outgoing edges."""

    def _nodes(self, stream: np.uint64, count: int) -> Array:
        return self._sources(_sorted_draws(stream, count, self.E))


class GraphSAINTEdgeSampler(GraphSAINTSampler):
    """Draws `batch_size` edges, with replacement, and takes their ends. As in PyG, an edge's weight
    is the in-degree of its source plus the out-degree of its target.

    With `inverse_degrees` it is the paper's, which favours edges between nodes that have few: one
    over the source's out-degree, plus one over the target's in-degree.
    """

    def __init__(
        self,
        data: Any,
        batch_size: int,
        num_steps: int = 1,
        sample_coverage: int = 0,
        save_dir: Any = None,
        log: bool = True,
        *,
        inverse_degrees: bool = False,
        **kwargs: Any,
    ) -> None:
        self.inverse_degrees = bool(inverse_degrees)
        super().__init__(data, batch_size, num_steps, sample_coverage, save_dir, log, **kwargs)

    def _sizes(self) -> tuple[int, ...]:
        return self._batch_size, int(self.inverse_degrees)

    def _prepare(self) -> None:
        leaving, targets = self._rows.degrees(), self._rows.indices
        of_source, of_target = np.bincount(targets, minlength=self.N), leaving
        if self.inverse_degrees:  # in fixed point, scaled so that the sum fits in 63 bits
            one = 2**61 // self.N
            of_source, of_target = one // leaving.clip(min=1), one // of_source.clip(min=1)
        weights = of_source.repeat(leaving)
        weights += of_target[targets]
        if not weights.any():  # no edge follows another
            weights[:] = 1
        self._sums = np.cumsum(weights, out=weights)

    def _nodes(self, stream: np.uint64, count: int) -> Array:
        draws = _sorted_draws(stream, count, self._sums[-1])
        arcs = np.searchsorted(self._sums, draws, side="right")
        return np.concatenate([self._sources(arcs), self._rows.indices[arcs]])


class GraphSAINTRandomWalkSampler(GraphSAINTSampler):
    """Draws `batch_size` nodes uniformly, and walks `walk_length` steps from each.

    >>> import torch
    >>> from torch_geometric.data import Data
    >>> from graphmill.interop.pyg import GraphSAINTRandomWalkSampler
    >>> data = Data(x=torch.rand(100, 16), edge_index=torch.randint(100, (2, 800)))
    >>> loader = GraphSAINTRandomWalkSampler(data, 10, 2, num_steps=3, sample_coverage=50)
    >>> [len(batch.node_norm) == len(batch.x) <= 30 for batch in loader]
    [True, True, True]
    """

    def __init__(
        self,
        data: Any,
        batch_size: int,
        walk_length: int,
        num_steps: int = 1,
        sample_coverage: int = 0,
        save_dir: Any = None,
        log: bool = True,
        **kwargs: Any,
    ) -> None:
        self.walk_length = checked_count(walk_length, "walk_length", 0)
        super().__init__(data, batch_size, num_steps, sample_coverage, save_dir, log, **kwargs)

    def _prepare(self) -> None:
        check_size(self._batch_size * (self.walk_length + 1))
        self._walker = Walker(self._source.graph, Weighted(weighted=False))

    def _sizes(self) -> tuple[int, ...]:
        return self._batch_size, self.walk_length

    def _nodes(self, stream: np.uint64, count: int) -> Array:
        starts = _sorted_draws(rng_key(int(stream), "starts"), count, self.N)
        walks = self._walker.walk(stream, 0, starts, self.walk_length, self.walk_length + 1)
        return walks[walks >= 0]
