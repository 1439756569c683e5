"""`NeighborSampler`: checks settings and seeds once, then hands each batch's `Order` on.

A whole graph is sampled by hops.py or gpu_hops.py, a partitioned one by bulk.py or gpu_bulk.py.
"""

import functools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, Literal

import numpy as np

from graphmill.base.arrays import Array, as_array, as_indices, read_only
from graphmill.base.buffer_pool import BufferPool
from graphmill.base.errors import InputError, option, quote
from graphmill.base.messages import warn
from graphmill.base.rng import rng_key
from graphmill.base.settings import setting
from graphmill.base.threads import ScratchPool, parallel_map, thread_count
from graphmill.distributed.group import Group
from graphmill.graph.columns import as_times, check_row_per_node
from graphmill.graph.csr import CSR, check_probabilities, row_spans
from graphmill.graph.graph import Graph
from graphmill.graph.partitioned import PartitionedGraph
from graphmill.graph.workers import Counter
from graphmill.kernels import cpu
from graphmill.kernels.cuda.device import get_device
from graphmill.sampling.batch import Batch, Order
from graphmill.sampling.bulk import Bulk
from graphmill.sampling.drawing import NO_ARCS, Plan
from graphmill.sampling.epochs import (
    Epoch,
    Key,
    SamplerSettings,
    Step,
    checked_features,
    key_path,
)
from graphmill.sampling.gpu_bulk import CudaBulk
from graphmill.sampling.gpu_drawing import CudaRows
from graphmill.sampling.gpu_hops import sample_on_gpu
from graphmill.sampling.hops import Growing, sample_here
from graphmill.sampling.hubs import Hubs
from graphmill.sampling.numbering import MAX_BATCH_NODES, Slots


class _State:
    """What a sampler derives from its settings, and the little that changes as it runs."""

    def __init__(self, plan: Plan, threads: int, keys: Counter, epochs: Counter) -> None:
        self.plan, self.threads, self.keys, self.epochs = plan, threads, keys, epochs
        self.slots, self.buffers = ScratchPool(Slots), BufferPool(keep=8 * threads + 4)
        self.warned_of_direction = False
        self.gpu_rows: CudaRows | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return _State, (self.plan, self.threads, self.keys, self.epochs)


@dataclass(frozen=True, eq=False)
class NeighborSampler(SamplerSettings):
    """Draws minibatches of neighbours, along incoming edges, for training graph neural networks.

    A batch depends only on the graph, the settings, `seed`, the key and the seeds.

    >>> graph = gm.generate_graph(1000, 8000)
    >>> sampler = gm.NeighborSampler(graph, fanout=[10, 5])
    >>> [batch.num_seeds for batch in sampler.batches(np.arange(600), batch_size=256)]
    [256, 256, 88]
    >>> sampler.sample([7, 3], key=0).nodes[:2]
    array([7, 3])
    """

    graph: Graph | PartitionedGraph
    fanout: Sequence[int] | Mapping[Any, Sequence[int]] = setting(
        (15, 10, 5), "Neighbours to draw at each hop, per edge type if there are types; -1 is all."
    )
    _: KW_ONLY
    expand: Literal["new", "all"] = setting(
        "new", "Draw once for each node, or again at every hop for all nodes so far."
    )
    replace: bool = setting(False, "Let one edge be drawn more than once.")
    weighted: bool = setting(False, "Draw edges in proportion to their weights.")
    temporal: Literal["uniform", "latest"] | None = setting(
        None,
        "Draw from the edges no later than the seed's time: at random, or the latest.",
        on_command_line=False,
    )
    disjoint: bool = setting(False, "Give each seed a subgraph of its own.")
    induced: bool = setting(False, "Return every edge between the sampled nodes.")
    edge_ids: bool = setting(False, "Also return each edge's row in the input.")
    bulk: int = setting(
        8, "Batches sampled at once, on a GPU or a partitioned graph.", at_least=1, at_most=1 << 16
    )
    uva: bool = setting(
        False, "On a GPU: read the graph from pinned host memory, not the GPU's.", stored=False
    )
    _state: _State = field(init=False, repr=False)

    def __post_init__(self) -> None:
        super().__post_init__()
        if not isinstance(self.graph, Graph | PartitionedGraph):
            raise InputError(
                f"graph is a {type(self.graph).__name__}. Make a Graph with read_graph, "
                "Graph.from_edges or Graph.from_csr."
            )
        if isinstance(self.graph, PartitionedGraph):
            object.__setattr__(self, "group", self.graph.group)
        group = Group.of(self.group)
        with group.raise_on_all():
            plan = self._plan()
        if group.size > 1:
            sizes = {"the graph": [self.graph.num_nodes, self.graph.num_edges]}
            group.check_same(self.stored_values() | {"fanout": plan.fanouts} | sizes)
        threads = thread_count(self.threads)
        object.__setattr__(self, "_state", _State(plan, threads, Counter(), Counter()))
        if self.device != "cpu":
            with group.raise_on_all():
                self._gpu_rows()

    def _gpu_rows(self) -> CudaRows:
        """The graph as the GPU reads it. A copy of the sampler places it again."""
        state = self._state
        if state.gpu_rows is None:
            gpu, timed = get_device(self.device), self.temporal is not None
            state.gpu_rows = CudaRows(gpu, state.plan, timed, self.uva)
        return state.gpu_rows

    def _plan(self) -> Plan:
        graph = self.graph
        fanouts = _fanout_table(self.fanout, graph.edge_types)
        rows = graph.incoming(self.edge_ids) if isinstance(graph, Graph) else graph._rows
        self._refuse_contradictions(rows)
        return Plan(
            rows=rows,
            graph_nodes=graph.num_nodes,
            fanouts=fanouts,
            sums=_running_sums(rows, self.threads) if self.weighted else None,
            expand=self.expand,
            replace=self.replace,
            latest=self.temporal == "latest",
            # Seeds with different times cannot share a neighbourhood.
            disjoint=self.disjoint or self.temporal is not None,
            induced=self.induced,
            hubs=Hubs(rows, self.threads) if self.induced else None,
            edge_ids=self.edge_ids,
        )

    def _refuse_contradictions(self, rows: CSR) -> None:
        if self.uva and self.device == "cpu":
            raise InputError(f"{option('uva', True)} needs {option('device', 'cuda')}.")
        is_tiled = isinstance(self.graph, PartitionedGraph) and self.graph.grid[1] > 1
        if is_tiled and self.device != "cpu":
            raise InputError(f"On GPUs a graph is partitioned by rows. Leave out {option('grid')}.")
        if self.induced and isinstance(self.graph, PartitionedGraph):
            raise InputError(
                f"{option('induced', True)} needs the whole graph on each rank. "
                f"Pass {option('replicate', True)}, or leave it out."
            )
        if self.edge_ids and rows.edge_id is None:
            raise InputError(
                "This graph was partitioned without edge ids. Pass edge_ids=True there."
            )
        if self.weighted and not self.graph.weighted:
            raise InputError(
                f"{option('weighted', True)} needs edge weights, and this graph has none. "
                "Give it weights, or sample uniformly."
            )
        if self.temporal and rows.time is None:
            raise InputError(
                f"{option('temporal', self.temporal)} needs edge times, and this graph has none. "
                "Give it times, or leave that setting out."
            )
        if self.temporal == "latest" and (self.weighted or self.replace):
            other = option("weighted" if self.weighted else "replace", True)
            raise InputError(
                f"{option('temporal', 'latest')} draws nothing at random, so {other} cannot apply. "
                "Leave one of them out."
            )

    def sample(self, seeds: Any, key: Key | None = None, *, time: Any = None) -> Batch:
        """One batch around `seeds`, which are node indices or a mask over the nodes.

        The same `key` repeats a batch; without one, each call takes the next number, and in a
        DataLoader's worker that worker's seed too. A temporal sampler needs a `time` for each seed,
        or one for all. On a partitioned graph, all ranks must call it together.
        """
        partitioned = isinstance(self.graph, PartitionedGraph)
        with Group.of(self.group if partitioned else None).raise_on_all():
            seeds = self._checked_seeds(seeds)
            time = self._checked_time(time, len(seeds))
            key = key_path(self._state.keys.key() if key is None else key)
        return self._sample_steps(seeds, time, [(np.arange(len(seeds)), key)])[0]

    def batches(
        self,
        seeds: Any = None,
        batch_size: int = 1024,
        shuffle: bool = True,
        epoch: int | None = None,
        *,
        drop_last: bool = False,
        time: Any = None,
        features: Any = None,
        own_seeds: bool = False,
    ) -> Iterator[Batch]:
        """One epoch over `seeds`, by default all nodes. Threads work a few batches ahead.

        Batch b equals `sample(its seeds, key=(epoch, b))`. Without an `epoch`, each call takes the
        next number; a DataLoader's workers then shuffle alike, and draw by their own seeds. With
        `features`, a `FeatureStore` or an array, each batch brings its rows.

        In a group, the ranks share one list and batch b goes to rank b mod N, or with `own_seeds`
        each brings its own. A rank that runs short gets empty batches.
        """
        epoch, worker = self._state.epochs.epoch(epoch)
        with Group.of(self.group).raise_on_all():
            seeds = self._checked_seeds(np.arange(self.graph.num_nodes) if seeds is None else seeds)
            time = self._checked_time(time, len(seeds))
            features = checked_features(features, self.graph, self.threads)
            cutting = Epoch(
                batch_size=batch_size,
                shuffle=shuffle,
                drop_last=drop_last,
                epoch=epoch,
                own_seeds=own_seeds,
            )
        sample = functools.partial(self._sample_steps, seeds, time)
        return cutting.batches(self, seeds, sample, features, self._steps_at_once(), worker)

    def _steps_at_once(self) -> int | None:
        """`bulk`, where batches share launches or exchanges."""
        shares = isinstance(self.graph, PartitionedGraph) or self.device != "cpu"
        return self.bulk if shares else None

    def _sample_steps(self, seeds: Array, time: Array | None, steps: list[Step]) -> list[Batch]:
        return self._sample_all(
            [self._order(seeds[at], key, None if time is None else time[at]) for at, key in steps]
        )

    def _order(
        self, seeds: Array, key: Key, time: Array | None = None, hidden: Array = NO_ARCS
    ) -> Order:
        return Order(seeds, rng_key(self.seed, "neighbors", *key_path(key)), time, hidden)

    def _sample_all(self, orders: list[Order]) -> list[Batch]:
        graph, state = self.graph, self._state
        if isinstance(graph, Graph):
            if self.device == "cpu":
                return [self._sample(order) for order in orders]
            return sample_on_gpu(self._gpu_rows(), orders)
        if self.device == "cpu":
            return Bulk(graph, state.plan, state.slots, state.buffers, state.threads).sample(orders)
        return CudaBulk(self._gpu_rows(), graph.group).sample(orders)

    def _sample(self, order: Order) -> Batch:
        state = self._state
        batch = Growing(state.plan, state.buffers, order.seeds, order.time)
        with state.slots.borrow() as slots:
            return sample_here(state.plan, batch, slots, order.stream, order.hidden)

    def _checked_seeds(self, seeds: Any) -> Array:
        """A copy, so that the caller cannot change the seeds once they are checked."""
        given = as_array(seeds, "seeds")
        if given.dtype == bool and given.ndim == 1:
            check_row_per_node(self.graph, len(given), "seeds")
            given = np.flatnonzero(given)
        checked = np.array(as_indices(given, self.graph.num_nodes, "seeds"), np.int64)
        if isinstance(self.graph, Graph) and self.graph.directed:
            self._warn_if_against_direction(self.graph, checked)
        return checked

    def _warn_if_against_direction(self, graph: Graph, seeds: Array) -> None:
        def have_arcs(rows: CSR) -> bool:
            return bool((rows.indptr[seeds + 1] > rows.indptr[seeds]).any())

        state = self._state
        if state.warned_of_direction or have_arcs(state.plan.rows):
            return
        if have_arcs(graph.outgoing()):
            state.warned_of_direction = True
            warn(
                "These seeds have outgoing edges only. Sampling follows the incoming direction, "
                f"so it finds no edges. Add the reverse edges, or use {option('directed', False)}."
            )

    def _checked_time(self, time: Any, count: int) -> Array | None:
        """A time per seed, in the type of the graph's times."""
        graph_time = self._state.plan.rows.time
        if self.temporal is None or graph_time is None:
            if time is not None:
                raise InputError('time needs a sampler made with temporal="uniform" or "latest".')
            return None
        if time is None:
            raise InputError("A temporal sampler needs the time of each seed. Pass time=.")
        given, some = as_array(time, "time"), graph_time[:: len(graph_time) // 1000 + 1]
        # As nanoseconds, such times would all fall in the first months of 1970.
        if given.dtype.kind == "M" and len(some) and -1e16 < some.min() <= some.max() < 1e16:
            raise InputError(
                "time holds dates, but the graph's times are plain numbers. "
                "Give it in the graph's own unit."
            )
        times = as_times(np.full(count, given) if given.ndim == 0 else given, count, things="seeds")
        if times.dtype.kind == "f" and graph_time.dtype.kind == "i":
            times = np.floor(times).clip(-(2.0**63), np.nextafter(2.0**63, 0))
        return times.astype(graph_time.dtype)


def _fanout_table(fanout: Any, edge_types: tuple[Any, ...]) -> Array:
    if not isinstance(fanout, Mapping):
        return np.repeat(_checked_hops(fanout)[:, None], max(1, len(edge_types)), axis=1)
    known = ", ".join(map(quote, edge_types[:20])) or "none"
    for kind in fanout.keys() - set(edge_types):
        raise InputError(f"fanout names the edge type {quote(kind)}, but the graph has: {known}.")
    for kind in set(edge_types) - fanout.keys():
        raise InputError(f"fanout lacks the edge type {quote(kind)}. Give zeros to leave it out.")
    columns = [_checked_hops(fanout[kind]) for kind in edge_types]
    if len({len(column) for column in columns}) != 1:
        raise InputError("fanout must give every edge type the same number of hops.")
    return np.stack(columns, axis=1)


def _checked_hops(fanout: Any) -> Array:
    hops = as_array(fanout, "fanout")
    if hops.ndim != 1 or (
        len(hops)
        and (hops.dtype.kind not in "iu" or hops.min() < -1 or hops.max() > MAX_BATCH_NODES)
    ):
        raise InputError(
            f"{option('fanout')} is {quote(fanout)}, but must give a whole number for each hop, "
            f"from -1 (all) to {MAX_BATCH_NODES:,}, as in {option('fanout', [15, 10, 5])}."
        )
    return hops.astype(np.int64)


def _running_sums(rows: CSR, threads: int | None) -> Array:
    check_probabilities(rows, f"Mend the weights, or sample without {option('weighted', True)}.")
    sums = np.empty(rows.indptr[-1], np.int64)
    parallel_map(
        lambda span: cpu.weighted.running_sums(rows.indptr, rows.weight, *span, sums),
        row_spans(rows.indptr),
        threads,
    )
    return read_only(sums)
