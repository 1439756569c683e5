"""The steps that all embedding methods share: source, weights, warm start, job, then the model."""

import contextlib
from abc import abstractmethod
from dataclasses import dataclass, replace

from graphmill.base.errors import InputError, option
from graphmill.distributed.group import Group
from graphmill.distributed.save import distributed_save
from graphmill.embedding.backend import EmbeddingBackend, backend_for
from graphmill.embedding.examples import ExampleSource
from graphmill.embedding.job import EmbeddingJob
from graphmill.embedding.model import Embedding
from graphmill.embedding.settings import EmbeddingSettings
from graphmill.embedding.storage import KIND, EmbeddingExtras
from graphmill.embedding.warm_start import WarmStart, check_dim
from graphmill.embedding.weights import EmbeddingWeights, Subvector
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

    @abstractmethod
    def _source(
        self, request: FitRequest[Embedding], backend: EmbeddingBackend
    ) -> ExampleSource: ...

    @abstractmethod
    def _subvectors(self) -> list[Subvector]: ...

    def train(self, request: FitRequest[Embedding]) -> "EmbeddingShard":
        older, group, backend = request.init, request.group, backend_for(self)
        with contextlib.ExitStack() as opened:
            with group.raise_on_all():
                if older is not None:
                    check_dim(older, self.dim)
                source = opened.enter_context(contextlib.closing(self._source(request, backend)))
                id_map = source.id_map
                weights = EmbeddingWeights(
                    len(id_map), self._subvectors(), self.seed, self.threads, group
                )
                warm = None if older is None else WarmStart(older, source, self, weights)
                needs = warm.needs() if warm else None
                at_start = weights.checksums()
                frozen = (warm.frozen, warm.has_context) if warm else ()
                job = EmbeddingJob(self, backend, source, weights, needs, *frozen)
            history = run_job(self, job, request.checkpoint, request.resume)
        job.arrays()  # brings the weights back from the device
        trained, edges = weights.changed_since(at_start), source.edges
        if warm:
            warm.finish(trained)
            id_map, trained, edges = warm.id_map, warm.trained(trained), warm.edges(edges)
        else:
            weights.normalize(trained)
        size = warm.data_size if warm else {source.unit: source.size}
        mask = None if trained.all() else trained
        extras = EmbeddingExtras(order=source.order, trained=mask, edges=edges, data_size=size)
        record = Record(history, {"method": type(self).__name__.lower(), **self.stored_values()})
        return EmbeddingShard(group, id_map, weights, extras, record)


@dataclass(frozen=True)
class EmbeddingShard:
    """In a group, `weights` hold this rank's columns of every row."""

    group: Group
    id_map: IdMap
    weights: EmbeddingWeights
    extras: EmbeddingExtras
    record: Record

    @property
    def history(self) -> History:
        return self.record.history

    def gather(self) -> Embedding:
        whole = {name: matrix.gathered() for name, matrix in self.weights.by_name().items()}
        extras = replace(self.extras, context=whole.get("context"))
        return Embedding.from_sorted(self.id_map, whole["vectors"], extras, self.record)

    def save(self, folder: Folder) -> None:
        """What `Embedding.save` writes, with each rank's range of rows as a part."""
        with distributed_save(self.group, folder, KIND) as writer:
            writer.meta.update(self.record.meta())
            self.weights.write(writer)
            if self.group.rank == 0:
                self.id_map.write(writer, "ids")
                self.extras.write(writer)
