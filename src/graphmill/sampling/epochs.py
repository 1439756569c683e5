"""An epoch: shuffles the inputs, shards the batches over ranks, and prefetches them on threads."""

import contextlib
import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, Self, TypeVar

import numpy as np

from graphmill.base.arrays import Array, fingerprint
from graphmill.base.errors import GroupError, InputError
from graphmill.base.messages import warn
from graphmill.base.rng import rng_key
from graphmill.base.settings import Settings, setting
from graphmill.base.threads import ordered_map
from graphmill.distributed.group import Group
from graphmill.features.distributed import PartitionedFeatures
from graphmill.features.store import FeatureStore
from graphmill.graph.columns import check_row_per_node
from graphmill.graph.graph import Graph
from graphmill.graph.node_features import NodeFeatures
from graphmill.graph.partitioned import PartitionedGraph
from graphmill.graph.workers import WorkerSeeds
from graphmill.kernels import cpu
from graphmill.sampling.batch import Batch
from graphmill.sampling.sampler import Key, SamplerCore
from graphmill.sampling.settings import NeighborSettings

AnyBatch = TypeVar("AnyBatch", bound=Batch)
# A batch's positions among the inputs, and its key.
Step = tuple[Array, Key]


class EpochBatches(Iterator[AnyBatch]):
    """An iterator over one epoch. Its length is the number of batches that this rank gets.

    A second loop over it is an error. Starting another epoch would instead never end a program
    that takes slices until one is empty.
    """

    def __init__(self, batches: Iterator[AnyBatch], count: int) -> None:
        self._batches, self._count, self._has_ended = batches, count, False

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> Self:
        if self._has_ended and self._count:
            raise InputError(
                "These batches are one epoch, and it has ended. Call batches() anew for each epoch."
            )
        return self

    def __next__(self) -> AnyBatch:
        try:
            return next(self._batches)
        except StopIteration:
            self._has_ended = True
            raise

    def close(self) -> None:
        self._batches.close()  # type: ignore[attr-defined]


@dataclass(frozen=True)
class Epoch(Settings):
    batch_size: int = setting(1024, "Seeds per batch.", at_least=1)
    shuffle: bool = setting(True, "Take the seeds in random order.")
    drop_last: bool = setting(False, "Leave out a last batch that is short.", on_command_line=False)
    epoch: int = setting(0, "Number of the epoch; each number gives other batches.", at_least=0)
    own_seeds: bool = setting(False, "Each rank brings its own list.", on_command_line=False)

    def count(self, inputs: int) -> int:
        return inputs // self.batch_size if self.drop_last else -(-inputs // self.batch_size)

    def batches(
        self,
        sampler: NeighborSettings,
        core: SamplerCore,
        inputs: Array,
        sample: Callable[[list[Step]], list[AnyBatch]],
        features: Any,
        worker: WorkerSeeds,
        labels: Any = None,
    ) -> EpochBatches[AnyBatch]:
        """This rank's batches of `inputs`, in order.

        Pool threads sample ahead, a step each. For a GPU, one thread samples the next `bulk` steps
        on the side stream. Collective calls belong to the caller's thread, so on a partitioned
        graph that one samples, `bulk` steps at a time.
        Features that may yet be written are gathered when their batch is taken.
        """
        group = Group.of(sampler.group)
        count, steps = self._steps(group, sampler.seed, inputs, worker)
        in_bulk = sampler.device != "cpu" or isinstance(sampler.graph, PartitionedGraph)
        on_host = isinstance(features, FeatureStore) and features.device == "cpu"
        gathers_ahead = on_host and not in_bulk and not features.rows.may_change()

        def made(some: list[Step]) -> list[AnyBatch]:
            pairs = zip(sample(some), some, strict=True)
            return [replace(batch, input_positions=positions) for batch, (positions, _) in pairs]

        def made_ahead(step: Step) -> AnyBatch:
            (batch,) = made([step])
            rows = features.gather(batch.nodes, threads=1) if gathers_ahead else None
            return replace(batch, features=rows)

        def made_aside(some: list[Step]) -> Callable[[], list[AnyBatch]]:
            return core.aside(lambda: made(some))

        def made_in_bulks() -> Iterator[AnyBatch]:
            bulks: Iterator[list[Step]] = iter(lambda: [*itertools.islice(steps, sampler.bulk)], [])
            ahead = ordered_map(made_aside, bulks, 1, 1) if core.side_gpu else None
            for take in ahead or map(made_aside, bulks):
                ready = take()
                while ready:  # popped, so that each is freed as soon as the caller drops it
                    yield ready.pop(0)

        def rows_of(store: Any, nodes: Any, **how: Any) -> Any:
            if isinstance(store, PartitionedFeatures):
                return store.gather(nodes)
            return core.aside(lambda: store.gather(nodes, **how))()

        batches = made_in_bulks() if in_bulk else ordered_map(made_ahead, steps, sampler.threads)
        if features is not None and not gathers_ahead:
            how = {"threads": sampler.threads} if on_host else {}
            batches = (replace(b, features=rows_of(features, b.nodes, **how)) for b in batches)
        if labels is not None:
            batches = (replace(b, labels=rows_of(labels, b.nodes[: b.num_seeds])) for b in batches)
        batches = stop_with_any_rank(group, batches) if group.size > 1 else batches
        return EpochBatches(batches, count)

    def _steps(
        self, group: Group, seed: int, inputs: Array, worker: WorkerSeeds
    ) -> tuple[int, Iterator[Step]]:
        """This rank's steps, and their number. One that runs short gets steps with no inputs."""
        count, order = self.count(len(inputs)), np.arange(len(inputs))
        if self.shuffle:
            cpu.random.fill_permutation(rng_key(seed, "shuffle", *worker.shared, self.epoch), order)
        if group.size > 1:
            shared = {} if self.own_seeds else {"the list of seeds": fingerprint(inputs)}
            group.check_same(
                self.stored_values() | shared, "Give all the same, or pass own_seeds=True."
            )
        if self.own_seeds:
            numbers = range(int(group.all_reduce(count, "max")))
        else:
            numbers = range(group.rank, -(-count // group.size) * group.size, group.size)
        order, size = order[: count * self.batch_size], self.batch_size
        steps = ((order[b * size : (b + 1) * size], (*worker.own, self.epoch, b)) for b in numbers)
        return len(numbers), steps


def checked_features(
    features: Any, graph: Graph | PartitionedGraph, threads: int | None, name: str = "features"
) -> Any:
    """A store of features with a row per node, from one or from an array; or None."""
    if features is None:
        return None
    if getattr(features, "requires_grad", False):
        raise InputError(
            f"{name} requires grad, but a batch's rows are copies that carry none. To train it, "
            f"look the rows up yourself, as in emb(batch.nodes); otherwise pass {name}.detach()."
        )
    is_store = isinstance(features, FeatureStore | PartitionedFeatures | NodeFeatures)
    store = features if is_store else FeatureStore(features, threads=threads)
    check_row_per_node(graph, len(store), name)
    return store


def stop_with_any_rank(group: Group, batches: Iterator[Any]) -> Iterator[Any]:
    """Yields the batches, of which all ranks have as many. When one rank leaves the loop, or fails
    to make a batch, it ends on all, so that DDP does not hang."""
    try:
        for batch in batches:
            yield batch
            del batch
            if leaver := int(group.all_reduce(0, "max")):
                break
        else:
            return
    except GroupError:
        raise
    except (GeneratorExit, Exception):
        with contextlib.suppress(GroupError, ValueError):  # the group may be gone by now
            group.all_reduce(group.rank + 1, "max")
        raise
    warn(f"Rank {leaver - 1} left the loop over batches, so this epoch ends on all ranks.")
