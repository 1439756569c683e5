"""Cuts an epoch's inputs into batches, and names the random stream of each."""

import dataclasses
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

from graphmill.base.arrays import Array
from graphmill.base.errors import InputError, quote
from graphmill.base.settings import JobSettings, Settings, setting
from graphmill.base.sharing import Lock
from graphmill.base.streams import stream
from graphmill.base.threads import ordered_map
from graphmill.kernels import cpu
from graphmill.sampling.batch import Batch

Key = int | tuple[int, ...]
AnyBatch = TypeVar("AnyBatch", bound=Batch)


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

    def count(self, inputs: int) -> int:
        return inputs // self.batch_size if self.drop_last else -(-inputs // self.batch_size)

    def batches(
        self,
        sampler: JobSettings,
        inputs: int,
        sample: Callable[[Array, Key], AnyBatch],
        features: Any,
    ) -> Iterator[AnyBatch]:
        """`sample(positions, key)` for each batch, on the thread pool and in order."""
        order = np.arange(inputs)
        if self.shuffle:
            cpu.random.fill_permutation(stream(sampler.seed, "shuffle", self.epoch), order)

        def make(number: int) -> AnyBatch:
            positions = order[number * self.batch_size : (number + 1) * self.batch_size]
            batch = sample(positions, (self.epoch, number))
            rows = None if features is None else features.gather(batch.nodes, threads=1)
            return dataclasses.replace(batch, input_positions=positions, features=rows)

        return ordered_map(make, range(self.count(inputs)), sampler.threads)


def checked_features(features: Any, nodes: int) -> Any:
    """A `FeatureStore` with a row per node, from one or from an array; or None."""
    if features is None:
        return None
    from graphmill.sampling.features import FeatureStore

    store = features if isinstance(features, FeatureStore) else FeatureStore(features)
    if len(store) < nodes:
        raise InputError(f"features has {len(store):,} rows, but the graph has {nodes:,} nodes.")
    return store
