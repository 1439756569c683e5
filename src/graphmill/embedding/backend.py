"""What embedding training needs from a device. Arrays on a GPU are torch tensors."""

from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from typing import Protocol

import numpy as np

from graphmill.base.arrays import Array
from graphmill.embedding.cpu import CpuEmbedding
from graphmill.embedding.cuda import CudaEmbedding
from graphmill.embedding.examples import EpochSchedule, Examples, PreparedChunk
from graphmill.embedding.settings import EmbeddingSettings
from graphmill.embedding.weights import KernelWeights
from graphmill.graph.walks import Walker
from graphmill.kernels.cuda.device import gpu_of
from graphmill.training.device_rows import DeviceMemory
from graphmill.training.job import ChunkResult


class ShardPasses(Protocol):
    """The three passes over a batch of examples, on this rank's columns. See distributed.py."""

    # The number of pairs before each example, in host memory.
    offsets: Array
    # The column numbers of a padded row, on the device.
    columns: Array
    # The sums of a `ChunkResult`, on the device.
    sums: Array

    def find_dots(self, batch: slice) -> Array:
        """This shard's partial dot products, and 16 spare floats after them."""

    def find_coefficients(self, batch: slice, dots: Array, rate: float) -> None:
        """Turns whole dot products into gradient coefficients, and sums each row's curvature."""

    def apply(self, batch: slice, limit: float) -> None:
        """Takes the SGD steps, clipped for any row whose curvature is above `limit`."""


class EmbeddingBackend(Protocol):
    @property
    def device(self) -> DeviceMemory: ...

    def memory_for(self, what: str, size: int | None = None) -> AbstractContextManager[None]:
        """Turns a lack of device memory into a clear error. Only the weights give their `size`."""

    def upload(self, array: Array) -> Array:
        """The array on the device; on the CPU, the array itself."""

    def copy(self, source: Array, target: Array) -> None:
        """Brings a matrix up to date from its upload, or the upload from the matrix."""

    def count_visits(self, walker: Walker, key: np.uint64, walks: int, length: int) -> Array:
        """How often the first so many walks visit each node, in host memory."""

    def find_windows(
        self, tokens: Array, window: int, key: np.uint64, slots: int
    ) -> tuple[Array, Array]:
        """The spans and targets of `Examples`, with the negatives still to draw."""

    def find_pairs(self, pairs: Array, slots: int) -> tuple[Array, Array]: ...

    def draw(
        self, table: Array, key: np.uint64, out: Array, columns: range, reuse: tuple[int, int]
    ) -> None:
        """Fills columns of `out` from an alias table."""

    def prepared(self, schedule: EpochSchedule, chunks: range) -> Iterable[PreparedChunk]:
        """The chunks in order, prefetched where that helps."""

    def train(self, schedule: EpochSchedule, chunks: range) -> Iterable[ChunkResult]:
        """Trains whole rows, in one process."""

    def train_prepared(
        self, prepare: Callable[[int, int], PreparedChunk], chunks: int, rows: int, in_order: bool
    ) -> Iterable[ChunkResult]:
        """The same for chunks 0..chunks-1 of examples among so many rows, where
        `prepare(first, count)` gives some of them."""

    def shard_passes(self, weights: KernelWeights, examples: Examples) -> ShardPasses: ...


def backend_for(settings: EmbeddingSettings) -> EmbeddingBackend:
    gpu = gpu_of(settings.device)
    return CudaEmbedding(gpu) if gpu else CpuEmbedding(settings.threads)
