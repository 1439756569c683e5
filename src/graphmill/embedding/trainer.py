"""`fit`, which every embedding method shares: from data to a model, alone or in a group."""

import contextlib
from dataclasses import dataclass
from typing import Any

from graphmill.base.arrays import Array
from graphmill.base.errors import InputError, option
from graphmill.distributed.group import Group
from graphmill.distributed.save import distributed_save
from graphmill.embedding.examples import ExampleSource
from graphmill.embedding.job import EmbeddingJob
from graphmill.embedding.matrices import Matrices, Part
from graphmill.embedding.model import KIND, Embedding
from graphmill.embedding.settings import EmbeddingSettings
from graphmill.embedding.warm_start import WarmStart, check_dim
from graphmill.ids.id_map import IdMap
from graphmill.store import Folder
from graphmill.training.loop import run_job
from graphmill.training.model import History, Record
from graphmill.training.trainer import FitRequest, Trainer

# On a GPU, a warp holds six rows in registers.
_WIDEST_ON_GPU = 1024


@dataclass(frozen=True, kw_only=True)
class EmbeddingTrainer(EmbeddingSettings, Trainer[Embedding]):
    model_type = Embedding
    fit_lacks = ("test",)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.device != "cpu" and self.group is None and self.dim > _WIDEST_ON_GPU:
            raise InputError(
                f"{option('dim')} is {self.dim}, but one GPU trains at most {_WIDEST_ON_GPU}. "
                f"Use {option('device', 'cpu')}, or a group."
            )

    def _source(self, data: Any, older: Embedding | None, near: Folder | None) -> ExampleSource:
        raise NotImplementedError

    def _parts(self) -> list[Part]:
        raise NotImplementedError

    def train(self, request: FitRequest[Embedding]) -> "EmbeddingShard":
        data, checkpoint, older, group = (
            request.data,
            request.checkpoint,
            request.init,
            request.group,
        )
        with contextlib.ExitStack() as opened:
            with group.raise_on_all():
                if older is not None:
                    check_dim(older, self.dim)
                source = opened.enter_context(
                    contextlib.closing(self._source(data, older, checkpoint))
                )
                rows = len(source.id_map)
                matrices = Matrices(rows, self._parts(), self.seed, self.threads, group)
                warm = None if older is None else WarmStart(older, source, self)
                if warm:
                    warm.start(matrices)
                at_start, kept = matrices.checksums(), warm.kept if warm else 0
                job = EmbeddingJob(self, source, matrices, getattr(self, "cbow", False), kept)
                job.interpolates = warm is not None and warm.weight < 1
            history = run_job(self, job, checkpoint, request.resume)
        job.arrays()
        id_map, trained, edges = source.id_map, matrices.changed_since(at_start), source.edges
        if warm:
            warm.interpolate(matrices)
        matrices.finish()
        if warm:
            warm.finish(matrices)
            id_map, trained, edges = warm.id_map, warm.trained(trained), warm.edges(edges)
        arrays = {
            "order": source.order,
            "trained": None if trained.all() else trained,
            "edges": edges,
        }
        size = warm.data_size if warm else {source.unit: source.size}
        record = Record(history, {"method": type(self).__name__.lower(), **self.stored_values()})
        return EmbeddingShard(group, id_map, matrices, arrays, record, size)


@dataclass(frozen=True)
class EmbeddingShard:
    """In a group, `matrices` hold this rank's columns of every row."""

    group: Group
    id_map: IdMap
    matrices: Matrices
    arrays: dict[str, Array | None]
    record: Record
    data_size: dict[str, int]

    @property
    def history(self) -> History:
        return self.record.history

    def gather(self) -> Embedding:
        whole = {name: matrix.gathered() for name, matrix in self.matrices.by_name().items()}
        vectors, context = whole["vectors"], whole.get("context")
        return Embedding._of(
            self.id_map,
            vectors,
            context,
            record=self.record,
            data_size=self.data_size,
            **self.arrays,
        )

    def save(self, folder: Folder) -> None:
        """What `Embedding.save` writes, with each rank's band of rows as a part."""
        with distributed_save(self.group, folder, KIND) as writer:
            writer.meta.update(self.record.meta(), data_size=self.data_size)
            for name, matrix in self.matrices.by_name().items():
                matrix.write(writer, name)
            if self.group.rank == 0:
                self.id_map.write(writer, "ids")
                for name, array in self.arrays.items():
                    if array is not None:
                        writer.array(name, array)
