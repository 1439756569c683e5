"""Cuts an epoch's inputs into batches, deals them to the ranks, and gives each its key."""

import dataclasses
import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

from graphmill.base.arrays import Array, fingerprint
from graphmill.base.errors import InputError, quote
from graphmill.base.settings import JobSettings, Settings, setting
from graphmill.base.sharing import Lock
from graphmill.base.streams import stream
from graphmill.base.threads import ordered_map
from graphmill.cluster.group import Group
from graphmill.kernels import cpu
from graphmill.sampling.batch import Batch
from graphmill.sampling.lockstep import in_step
from graphmill.sampling.partitioned_features import PartitionedFeatures

Key = int | tuple[int, ...]
AnyBatch = TypeVar("AnyBatch", bound=Batch)
# A batch's positions among the inputs, and its key.
Step = tuple[Array, Key]


class Counter:
    """The key or epoch to use when the caller gives none."""

    def __init__(self) -> None:
        self._next, self._lock = 0, Lock()

    def take(self) -> int:
        with self._lock:
            self._next += 1
            return self._next - 1


def key_path(key: Key) -> tuple[int, ...]:
    path = key if isinstance(key, tuple) else (key,)
    if not all(isinstance(part, int | np.integer) and 0 <= part < 2**64 for part in path):
        raise InputError(
            f"key is {quote(key)}, but must be a whole number, 0 or more, or a tuple of them."
        )
    return path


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
        sampler: JobSettings,
        inputs: Array,
        sample: Callable[[list[Step]], list[AnyBatch]],
        features: Any,
        bulk: int = 1,
        collective: bool = False,
    ) -> Iterator[AnyBatch]:
        """This rank's batches of `inputs`, in order. `sample` is given `bulk` steps at a time: on
        the thread pool, or, if it is `collective`, on the caller's thread."""
        group = Group._of(sampler.group)
        steps, spread = (
            self._steps(group, sampler.seed, inputs),
            isinstance(features, PartitionedFeatures),
        )
        spread |= getattr(features, "device", "cpu") != "cpu"  # a card uses the caller's stream
        threads = sampler.threads if collective else 1

        def make(some: list[Step]) -> list[AnyBatch]:
            return [
                dataclasses.replace(
                    batch,
                    input_positions=positions,
                    features=None
                    if features is None or spread
                    else features.gather(batch.nodes, threads=threads),
                )
                for batch, (positions, _) in zip(sample(some), some, strict=True)
            ]

        def flattened(bulks: Iterator[list[AnyBatch]]) -> Iterator[AnyBatch]:
            for batches in bulks:
                while batches:
                    batch = batches.pop(0)
                    yield (
                        dataclasses.replace(batch, features=features.gather(batch.nodes))
                        if spread
                        else batch
                    )

        some = iter(lambda: list(itertools.islice(steps, bulk)), [])
        batches = flattened(
            map(make, some) if collective else ordered_map(make, some, sampler.threads)
        )
        return in_step(group, batches) if group.size > 1 else batches

    def _steps(self, group: Group, seed: int, inputs: Array) -> Iterator[Step]:
        """A rank that runs short gets steps with no inputs."""
        count, order = self.count(len(inputs)), np.arange(len(inputs))
        if self.shuffle:
            cpu.random.fill_permutation(stream(seed, "shuffle", self.epoch), order)
        if group.size > 1:
            shared = {} if self.own_seeds else {"the list of seeds": fingerprint(inputs)}
            group._agree(self._stored() | shared, "Give all the same, or pass own_seeds=True.")
        if self.own_seeds:
            numbers = range(int(group._reduce(count, "max")))
        else:
            numbers = range(group.rank, -(-count // group.size) * group.size, group.size)
        order, size = order[: count * self.batch_size], self.batch_size
        return ((order[b * size : (b + 1) * size], (self.epoch, b)) for b in numbers)


def checked_features(features: Any, nodes: int) -> Any:
    """A store of features with a row per node, from one or from an array; or None."""
    if features is None:
        return None
    from graphmill.sampling.features import FeatureStore

    store = (
        features
        if isinstance(features, FeatureStore | PartitionedFeatures)
        else FeatureStore(features)
    )
    if len(store) < nodes:
        raise InputError(f"features has {len(store):,} rows, but the graph has {nodes:,} nodes.")
    return store
