"""One rank's shard of a trained recommender, and how the ranks gather or save the whole."""

import dataclasses
from dataclasses import dataclass

import numpy as np

from graphmill.base.arrays import index_type
from graphmill.distributed.group import Group
from graphmill.distributed.id_map import DistributedIdMap
from graphmill.distributed.save import distributed_save
from graphmill.factorization import storage
from graphmill.factorization.model import Recommender
from graphmill.factorization.ratings import Ratings
from graphmill.store import Folder
from graphmill.training.model import History


@dataclass(frozen=True, eq=False)
class RecommenderShard:
    """In a group, `model` has only this rank's users and its share of the items' factors."""

    model: Recommender
    group: Group
    # The input's users, items, ratings and repeats.
    sizes: dict[str, int]

    @property
    def history(self) -> History:
        return self.model.history

    def _joinable(self) -> tuple[DistributedIdMap, Ratings]:
        """The users, and seen pairs whose arrays join those of the other ranks end to end."""
        group, seen = self.group, self.model.seen
        users, pairs = group.all_gather(np.array([[seen.num_users, len(seen)]]))[0].T
        indptr = seen.indptr[bool(group.rank) :] + pairs[: group.rank].sum()
        indices = seen.indices.astype(index_type(seen.num_items), copy=False)
        ids = DistributedIdMap(group, seen.user_map.values, np.append(0, np.cumsum(users)))
        return ids, dataclasses.replace(seen, indptr=indptr, indices=indices)

    def gather(self) -> Recommender:
        model, group = self.model, self.group
        if group.size == 1:
            return model
        names, (users, seen) = ("users", "items", "user_biases", "item_biases"), self._joinable()
        joined = {name: group.all_gather(getattr(model.factors, name))[0] for name in names}
        indptr, indices = group.all_gather(seen.indptr)[0], group.all_gather(seen.indices)[0]
        factors = dataclasses.replace(model.factors, **joined)
        seen = Ratings(users.gathered(), seen.item_map, indptr, indices, None)
        return Recommender(factors, seen, model.objective, model.noise, model.record())

    def save(self, folder: Folder) -> None:
        users, seen = self._joinable()
        with distributed_save(self.group, folder, storage.KIND) as writer:
            storage.write(writer, self.model.factors, seen, with_item_ids=self.group.rank == 0)
            writer.meta.update(self.model.meta())
            writer.meta["user_ids"]["count"] = len(users)
