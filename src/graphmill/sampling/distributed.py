"""Samples a partitioned graph, on any backend, by all-to-all exchanges that many batches share.

A rank sends each node of its frontier, with that node's random stream, to the rank that owns its
row. The owner draws as one process would and answers with the neighbours; the asker relabels them.
"""

import contextlib
from collections.abc import Iterator

from graphmill.distributed.route import Route
from graphmill.graph.partitioned import PartitionedGraph
from graphmill.sampling.backend import SamplingBackend, memory_for
from graphmill.sampling.batch import Batch, BatchRequest
from graphmill.sampling.settings import Plan


class DistributedBulk:
    """Every call is collective. Each rank brings at least one request, which may have no seeds."""

    def __init__(
        self,
        graph: PartitionedGraph,
        plan: Plan,
        backend: SamplingBackend,
        requests: list[BatchRequest],
    ) -> None:
        self._graph, self._plan, self._backend = graph, plan, backend
        with self._local_work():
            self._bulk = backend.start(requests)
            self._prepare(0)

    @contextlib.contextmanager
    def _local_work(self) -> Iterator[None]:
        group, gpu = self._graph.group, self._backend.gpu
        with group.raise_on_all(), memory_for(gpu, "these batches", "Lower bulk. "):
            yield

    def _prepare(self, hop: int) -> None:
        """Runs within the last step's `_local_work`, since each of those costs an all-reduce."""
        if hop < len(self._plan.fanouts):
            self._owners, self._queries = self._bulk.queries(hop, self._graph.group.size)

    def draw(self, hop: int) -> None:
        graph, group, backend = self._graph, self._graph.group, self._backend
        route = Route(group, self._owners)
        queries = route.send(self._queries)
        del self._owners, self._queries
        with self._local_work():
            lengths, sending, columns = backend.serve(queries, route.received, hop)
        if self._plan.striped:
            columns |= graph.fetch_arcs(columns["neighbors"], self._plan.edge_ids)
        lengths = route.send_back(lengths)
        arriving = backend.segment_sums(lengths, route.counts)
        columns = {
            name: group.all_to_all(each, sending, arriving) for name, each in columns.items()
        }
        with self._local_work():
            self._bulk.add_answers(route, lengths, columns)
            self._prepare(hop + 1)

    def finish(self) -> list[Batch]:
        with self._local_work():
            return self._bulk.finish()
