"""What one rank has when training ends, and how the ranks make one model of that."""

import dataclasses
from dataclasses import dataclass

from graphmill.base.arrays import index_type
from graphmill.distributed.id_map import DistributedIdMap
from graphmill.distributed.save import distributed_save
from graphmill.factorization import storage
from graphmill.factorization.model import Recommender
from graphmill.factorization.ratings import Ratings
from graphmill.factorization.split import UserSplit
from graphmill.store import Folder
from graphmill.training.model import History


@dataclass(frozen=True, eq=False)
class Trained:
    """In a group, `own` has only this rank's users and its share of the items' factors."""

    own: Recommender
    split: UserSplit
    # The input's users, items, ratings and repeats.
    sizes: dict[str, int]

    @property
    def history(self) -> History:
        return self.own.history

    def _seen(self) -> Ratings:
        """This rank's part of each array, such that the parts of all ranks join to the whole."""
        seen = self.own._seen
        indptr = seen._indptr[bool(self.split.group.rank) :] + self.split.before(seen)
        columns = seen._columns.astype(index_type(seen.num_items), copy=False)
        return dataclasses.replace(seen, _indptr=indptr, _columns=columns)

    def gather(self) -> Recommender:
        own, group = self.own, self.split.group
        if group.size == 1:
            return own
        names, seen = ("users", "items", "user_biases", "item_biases"), self._seen()
        joined = {name: group.all_gather(getattr(own._factors, name))[0] for name in names}
        users = DistributedIdMap(group, seen._users.values, self.split.starts).gathered()
        indptr, columns = (group.all_gather(each)[0] for each in (seen._indptr, seen._columns))
        factors = dataclasses.replace(own._factors, **joined)
        seen = Ratings(users, seen._items, indptr, columns, None)
        return Recommender(factors, seen, own._rule, own._noise, own.record())

    def save(self, folder: Folder) -> None:
        group, seen = self.split.group, self._seen()
        with distributed_save(group, folder, storage.KIND) as writer:
            storage.write(writer, self.own._factors, seen, with_item_ids=group.rank == 0)
            writer.meta.update(self.own._meta())
            writer.meta["user_ids"]["count"] = self.split.users
