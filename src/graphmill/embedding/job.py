"""What the training loop runs: a source's examples, on a backend, in one process or in a group."""

import math
from collections.abc import Iterable

from graphmill.base.arrays import Array
from graphmill.base.errors import InputError, option, printable
from graphmill.distributed.group import Group
from graphmill.embedding.backend import EmbeddingBackend
from graphmill.embedding.distributed import train_sharded
from graphmill.embedding.examples import EpochSchedule, ExampleSource
from graphmill.embedding.settings import EmbeddingSettings
from graphmill.embedding.weights import EmbeddingWeights
from graphmill.store import Stored, Writer
from graphmill.training.job import ChunkResult, Job


class EmbeddingJob(Job):
    def __init__(
        self,
        settings: EmbeddingSettings,
        backend: EmbeddingBackend,
        source: ExampleSource,
        weights: EmbeddingWeights,
        older: str | None,
        frozen: Array | None = None,
        contexts_frozen: bool = False,
    ) -> None:
        """`older` is a digest of the model whose vectors will join the result, or be interpolated
        with it. A checkpoint does not hold those, so a resume needs the same model. `frozen` marks
        the rows to hold still."""
        self._settings, self._backend, self._group = settings, backend, Group.of(settings.group)
        self._source, self._weights = source, weights
        self._older = older
        self.chunks_per_epoch, self.fingerprint = source.chunks, source.fingerprint
        # Vectors of zeros score log 2 on every output.
        self.loss_limit = 10 * math.log(2) * (1 + settings.negative)
        self._on_host = [weights.vectors.values, weights.context.values]
        with backend.memory_for("the vectors", sum(matrix.nbytes for matrix in self._on_host)):
            self._on_device = [backend.upload(matrix) for matrix in self._on_host]
            self._frozen = None if frozen is None else backend.upload(frozen), contexts_frozen
        # A GPU holds rows still only between the batches that a group trains in.
        freezes_on_gpu = frozen is not None and settings.device != "cpu"
        self._in_batches = settings.group is not None or freezes_on_gpu

    def train(self, epoch: int, chunks: range) -> Iterable[ChunkResult]:
        backend, (vectors, context) = self._backend, self._on_device
        weights = self._weights.for_kernels(vectors, context, *self._frozen)
        schedule = EpochSchedule(self._settings, self._source, weights, epoch)
        with backend.memory_for("the examples"):
            if not self._in_batches:
                return backend.train(schedule, chunks)
            prepared, rows = backend.prepared(schedule, chunks), len(self._source.id_map)
            return [train_sharded(self._group, backend, chunk, rows) for chunk in prepared]

    def arrays(self) -> dict[str, Array]:
        """The matrices in host memory, brought up to date."""
        for device, host in zip(self._on_device, self._on_host, strict=True):
            self._backend.copy(device, host)
        return {name: matrix.values for name, matrix in self._weights.by_name().items()}

    def saved_bytes(self) -> tuple[int, int]:
        ranks = self._group.size
        size = sum(4 * each.rows * each.dim for each in self._weights.by_name().values()) // ranks
        return size, size + self._source.id_map.nbytes // ranks

    def save(self, writer: Writer) -> None:
        self.arrays()
        writer.meta["older"] = self._older
        self._weights.write(writer)

    def restore(self, stored: Stored) -> None:
        if stored.meta.get("older", self._older) != self._older:
            raise InputError(
                f"{printable(stored.folder)} is of a run with another older model, or none. "
                f"Resume with the same {option('init')} and {option('update_weight')}."
            )
        for name, matrix in self._weights.by_name().items():
            matrix.read(stored, name)
        for host, device in zip(self._on_host, self._on_device, strict=True):
            self._backend.copy(host, device)
