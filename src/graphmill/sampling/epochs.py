"""Cuts an epoch's inputs into batches, deals them to the ranks, and gives each its key."""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import numpy as np

from graphmill.base.arrays import Array, fingerprint
from graphmill.base.errors import InputError, quote
from graphmill.base.rng import rng_key
from graphmill.base.settings import DeviceSetting, GroupSetting, JobSettings, Settings, setting
from graphmill.base.threads import ordered_map
from graphmill.distributed.group import Group
from graphmill.features.distributed import PartitionedFeatures
from graphmill.features.store import FeatureStore
from graphmill.graph.columns import check_row_per_node
from graphmill.graph.graph import Graph
from graphmill.graph.partitioned import PartitionedGraph
from graphmill.graph.workers import WorkerSeeds
from graphmill.kernels import cpu
from graphmill.sampling.batch import Batch
from graphmill.sampling.lockstep import in_step

Key = int | tuple[int, ...]
AnyBatch = TypeVar("AnyBatch", bound=Batch)
# A batch's positions among the inputs, and its key.
Step = tuple[Array, Key]


def key_path(key: Key) -> tuple[int, ...]:
    path = key if isinstance(key, tuple) else (key,)
    if not all(isinstance(part, int | np.integer) and 0 <= part < 2**64 for part in path):
        raise InputError(
            f"key is {quote(key)}, but must be a whole number, 0 or more, or a tuple of them."
        )
    return path


@dataclass(frozen=True, kw_only=True, eq=False)
class SamplerSettings(GroupSetting, DeviceSetting, JobSettings):
    pass


@dataclass(frozen=True, kw_only=True)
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
        sampler: SamplerSettings,
        inputs: Array,
        sample: Callable[[list[Step]], list[AnyBatch]],
        features: Any,
        bulk: int | None,
        worker: WorkerSeeds,
    ) -> Iterator[AnyBatch]:
        """This rank's batches of `inputs`, in order.

        Without a `bulk`, pool threads sample ahead, a step each. With one, the caller's thread
        samples so many steps at a time: a GPU's stream and collective calls belong to it.
        Features that may yet be written are gathered when their batch is taken.
        """
        group = Group.of(sampler.group)
        steps = self._steps(group, sampler.seed, inputs, worker)
        on_host = isinstance(features, FeatureStore) and features.device == "cpu"
        gathers_ahead = on_host and bulk is None and not features.may_change()

        def made(some: list[Step]) -> list[AnyBatch]:
            pairs = zip(sample(some), some, strict=True)
            return [replace(batch, input_positions=positions) for batch, (positions, _) in pairs]

        def made_ahead(step: Step) -> AnyBatch:
            (batch,) = made([step])
            rows = features.gather(batch.nodes, threads=1) if gathers_ahead else None
            return replace(batch, features=rows)

        def made_in_bulks() -> Iterator[AnyBatch]:
            while some := list(itertools.islice(steps, bulk)):
                ready = made(some)
                while ready:  # popped, so that each is freed as soon as the caller drops it
                    yield ready.pop(0)

        batches = made_in_bulks() if bulk else ordered_map(made_ahead, steps, sampler.threads)
        if features is not None and not gathers_ahead:
            how = {"threads": sampler.threads} if on_host else {}
            batches = (replace(b, features=features.gather(b.nodes, **how)) for b in batches)
        return in_step(group, batches) if group.size > 1 else batches

    def _steps(self, group: Group, seed: int, inputs: Array, worker: WorkerSeeds) -> Iterator[Step]:
        """A rank that runs short gets steps with no inputs."""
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
        return ((order[b * size : (b + 1) * size], (*worker.own, self.epoch, b)) for b in numbers)


def checked_features(features: Any, graph: Graph | PartitionedGraph, threads: int | None) -> Any:
    """A store of features with a row per node, from one or from an array; or None."""
    if features is None:
        return None
    if getattr(features, "requires_grad", False):
        raise InputError(
            "features requires grad, but a batch's rows are copies that carry none. To train it, "
            "look the rows up yourself, as in emb(batch.nodes); otherwise pass features.detach()."
        )
    is_store = isinstance(features, FeatureStore | PartitionedFeatures)
    store = features if is_store else FeatureStore(features, threads=threads)
    check_row_per_node(graph, len(store), "features")
    return store
