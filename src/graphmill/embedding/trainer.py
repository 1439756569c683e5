"""`fit`, which every embedding method shares: from data to a model, alone or in a group."""

import contextlib
from dataclasses import dataclass
from typing import Any, overload

from graphmill.base.arrays import Array
from graphmill.base.errors import InputError, option
from graphmill.cluster.group import Group
from graphmill.cluster.saving import saving_together
from graphmill.embedding.examples import Source
from graphmill.embedding.job import EmbeddingJob
from graphmill.embedding.matrices import Matrices, Part
from graphmill.embedding.model import KIND, Embedding
from graphmill.embedding.settings import EmbeddingTrainer
from graphmill.embedding.warm_start import WarmStart, check_dim
from graphmill.io.ids import IdMap
from graphmill.io.store import Folder
from graphmill.training.checkpoints import claimed
from graphmill.training.loop import train
from graphmill.training.model import History, Record

Init = Embedding | Folder | None
# On a card, a warp holds six rows in registers.
_WIDEST_ON_CARD = 1024


@dataclass(frozen=True, kw_only=True)
class Method(EmbeddingTrainer):
    def __post_init__(self) -> None:
        super().__post_init__()
        if self.device != "cpu" and self.group is None and self.dim > _WIDEST_ON_CARD:
            raise InputError(
                f"{option('dim')} is {self.dim}, but one GPU trains at most {_WIDEST_ON_CARD}. "
                f"Use {option('device', 'cpu')}, or a group."
            )

    def _source(self, data: Any, older: Embedding | None, near: Folder | None) -> Source:
        raise NotImplementedError

    def _parts(self) -> list[Part]:
        raise NotImplementedError

    @overload
    def fit(
        self,
        data: Any,
        checkpoint: Folder | None = ...,
        resume: bool = ...,
        init: Init = ...,
        *,
        save_to: Folder,
    ) -> History: ...

    @overload
    def fit(
        self, data: Any, checkpoint: Folder | None = ..., resume: bool = ..., init: Init = ...
    ) -> Embedding: ...

    def fit(
        self,
        data: Any,
        checkpoint: Folder | None = None,
        resume: bool = False,
        init: Init = None,
        *,
        save_to: Folder | None = None,
    ) -> Embedding | History:
        """A vector for each node, in the order of `graph.ids`, or for each word.

        `checkpoint` names a folder to save progress to, and `resume` goes on from there. Ids that
        the model `init` knows start from its vectors, and those that the data lacks are kept too.
        In a group, every rank gives the same data and gets the whole model; with `save_to` the
        model is saved instead, without any rank holding it, and the history is returned.
        """
        group = Group._of(self.group)
        older = self._begin(Embedding, checkpoint, resume, init, save_to)
        with claimed(checkpoint, resume, save_to, group):
            return self._fit(data, checkpoint, resume, older, save_to, group)

    def _fit(
        self,
        data: Any,
        checkpoint: Folder | None,
        resume: bool,
        older: Embedding | None,
        save_to: Folder | None,
        group: Group,
    ) -> Embedding | History:
        with contextlib.ExitStack() as opened:
            with group._together():
                if older is not None:
                    check_dim(older, self.dim)
                source = opened.enter_context(
                    contextlib.closing(self._source(data, older, checkpoint))
                )
                rows = len(source.id_map)
                matrices = Matrices(rows, self._parts(), self.seed, self.threads, group)
                warm = None if older is None else WarmStart(older, source.id_map, self.threads)
                if warm:
                    warm.start(matrices)
                at_start, kept = matrices.checksums(), warm.kept if warm else 0
                job = EmbeddingJob(self, source, matrices, getattr(self, "cbow", False), kept)
            history = train(self, job, checkpoint, resume)
        job.arrays()
        id_map, trained, edges = source.id_map, matrices.changed_since(at_start), source.edges
        matrices.finish()
        if warm:
            warm.finish(matrices)
            id_map, trained, edges = warm.id_map, warm.trained(trained), warm.edges(edges)
        arrays = {
            "order": source.order,
            "trained": None if trained.all() else trained,
            "edges": edges,
        }
        record = Record(history, {"method": type(self).__name__.lower(), **self._stored()})
        if save_to is not None:
            _save(group, save_to, id_map, matrices, arrays, record)
            return history
        whole = {name: matrix.gathered() for name, matrix in matrices.by_name().items()}
        return Embedding._of(
            id_map, whole["vectors"], whole.get("context"), record=record, **arrays
        )


def _save(
    group: Group,
    folder: Folder,
    id_map: IdMap,
    matrices: Matrices,
    arrays: dict[str, Array | None],
    record: Record,
) -> None:
    """What `Embedding.save` writes, with each rank's band of rows as a part."""
    with saving_together(group, folder, KIND) as writer:
        writer.meta.update(record.meta())
        for name, matrix in matrices.by_name().items():
            matrix.write(writer, name)
        if group.rank == 0:
            id_map.write(writer, "ids")
            for name, array in arrays.items():
                if array is not None:
                    writer.array(name, array)
