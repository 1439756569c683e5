"""A model that every rank has whole when training ends, if only as mapped files."""

import functools
from dataclasses import dataclass
from typing import Generic, TypeVar

from graphmill.distributed.group import Group
from graphmill.distributed.save import distributed_save
from graphmill.store import Folder
from graphmill.training.model import History
from graphmill.training.partitions.scratch import Scratch
from graphmill.vectors.model import Embedding

AnyEmbedding = TypeVar("AnyEmbedding", bound=Embedding)


@dataclass(frozen=True)
class FinishedModel(Generic[AnyEmbedding]):
    """A `ModelShard`. Its save links the matrices that `scratch` holds as files."""

    model: AnyEmbedding
    group: Group
    scratch: Scratch

    @property
    def history(self) -> History:
        return self.model.history

    def gather(self) -> AnyEmbedding:
        return self.model

    def save(self, folder: Folder) -> None:
        with distributed_save(self.group, folder, self.model.kind) as writer:
            if self.group.rank == 0:
                self.model.write(writer, functools.partial(self.scratch.write, writer))
