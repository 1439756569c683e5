"""Quiver's samplers, which give `(n_id, batch_size, adjs)`."""

import queue
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np
import torch

from graphmill.base.errors import InputError, quote
from graphmill.base.messages import warn
from graphmill.base.settings import MAX_THREADS
from graphmill.base.threads import ordered_map
from graphmill.interop.quiver.topology import CSRTopo
from graphmill.sampling.sampler import NeighborSampler

__all__ = ["Adj", "GraphSageSampler", "MixedGraphSageSampler", "SampleJob"]

_Seeds = TypeVar("_Seeds", covariant=True)


class Adj(NamedTuple):
    """One layer. `size` holds the counts of its sources and its targets, which come first."""

    edge_index: torch.Tensor
    e_id: torch.Tensor
    size: torch.Tensor

    def to(self, *args: Any, **kwargs: Any) -> "Adj":
        return Adj(self.edge_index.to(*args, **kwargs), self.e_id.to(*args, **kwargs), self.size)


_Sample = tuple[torch.Tensor, int, list[Adj]]
_Worker = Callable[[Any, tuple[int, ...]], _Sample]


class GraphSageSampler:
    """Draws `sizes[hop]` neighbours for every node so far, at each hop; -1 takes them all.

    `torch.manual_seed` makes the draws repeat.
    """

    def __init__(
        self, csr_topo: CSRTopo, sizes: Sequence[int], device: Any = 0, mode: str = "UVA"
    ) -> None:
        _check_mode(mode, on_cpu=("CPU",), on_gpu=("UVA", "GPU"))
        if not isinstance(csr_topo, CSRTopo):
            raise InputError(f"csr_topo is a {type(csr_topo).__name__}. Pass CSRTopo(edge_index).")
        self.csr_topo, self.sizes, self.device, self.mode = csr_topo, sizes, "cpu", mode
        self._sampler = NeighborSampler(
            csr_topo._graph, sizes, expand="all", edge_ids=csr_topo._eid is not None
        )

    def sample(self, input_nodes: Any) -> _Sample:
        """The nodes, seeds first; the number of seeds; and the layers, outermost first."""
        return self._sample(input_nodes, (_next_seed(),))

    def _sample(self, seeds: Any, key: tuple[int, ...]) -> _Sample:
        batch, eid = self._sampler.sample(seeds, key), self.csr_topo._eid
        adjs = [
            Adj(
                torch.from_numpy(np.ascontiguousarray(block.edge_index)),
                torch.from_numpy(np.empty(0, np.int64) if eid is None else eid[block.edge_ids]),
                torch.from_numpy(np.array([block.num_sources, block.num_targets], np.int64)),
            )
            for block in batch.blocks()
        ]
        return torch.from_numpy(batch.nodes), batch.num_seeds, adjs


class SampleJob(Generic[_Seeds]):
    """An epoch's batches of seeds. Subclass it, with all three methods."""

    def __getitem__(self, index: int) -> _Seeds:
        raise NotImplementedError

    def __len__(self) -> int:
        raise NotImplementedError

    def shuffle(self) -> None:
        """Called at the start of each epoch."""
        raise NotImplementedError


class MixedGraphSageSampler:
    """Iterate once per epoch, for every batch of the job, once and in the job's order.

    A worker takes the next batch whenever it is free, so a faster one takes more. No batch depends
    on which worker drew it. The CPU's `num_workers` are threads.
    """

    def __init__(
        self,
        sample_job: SampleJob[Any],
        num_workers: int,
        csr_topo: CSRTopo,
        sizes: Sequence[int],
        device: Any = 0,
        mode: str = "UVA_CPU_MIXED",
    ) -> None:
        on_cpu = ("UVA_CPU_MIXED", "GPU_CPU_MIXED", "CPU")
        _check_mode(mode, on_cpu, on_gpu=("UVA_ONLY", "GPU_ONLY"))
        if num_workers not in range(MAX_THREADS + 1):
            raise InputError(
                f"num_workers is {quote(num_workers)}, but must be from 0 to {MAX_THREADS:,}."
            )
        for method in ("__len__", "__getitem__", "shuffle"):
            if not hasattr(sample_job, method):
                raise InputError(f"The job has no {method} method. Subclass SampleJob.")
        self.sample_job, self.num_workers, self.csr_topo = sample_job, num_workers, csr_topo
        self.sizes, self.device, self.mode = sizes, device, mode
        on_threads = GraphSageSampler(csr_topo, sizes, mode="CPU")._sample
        self._workers: list[_Worker] = [on_threads] * max(int(num_workers), 1)
        if mode != "CPU":
            warn(f'{_NO_GPU}, so mode="{mode}" goes on without one. Pass mode="CPU" to say so.')

    def __len__(self) -> int:
        return len(self.sample_job)

    def __iter__(self) -> Iterator[_Sample]:
        self.sample_job.shuffle()
        seed = _next_seed()
        free: queue.SimpleQueue[_Worker] = queue.SimpleQueue()
        for worker in self._workers:
            free.put(worker)

        def sample(task: tuple[int, Any]) -> _Sample:
            worker = free.get()
            try:
                return worker(task[1], (seed, task[0]))
            finally:
                free.put(worker)

        # Copied at once, since a job may hand out one buffer again and again.
        tasks = ((i, torch.as_tensor(self.sample_job[i]).clone()) for i in range(len(self)))
        # The longer queue lets fast workers go on while a slow one holds the oldest batch.
        return ordered_map(sample, tasks, len(self._workers), ahead=2 * len(self._workers) + 4)


_NO_GPU = "This version of graphmill cannot sample on a GPU"


def _check_mode(mode: str, on_cpu: tuple[str, ...], on_gpu: tuple[str, ...]) -> None:
    if mode in on_gpu:
        raise InputError(f'{_NO_GPU}, which mode="{mode}" needs. Pass mode="CPU".')
    if mode not in on_cpu:
        raise InputError(
            f"mode is {quote(mode)}, but must be one of: {', '.join(on_gpu + on_cpu)}."
        )


def _next_seed() -> int:
    return int(torch.randint(2**63 - 1, (), device="cpu"))
