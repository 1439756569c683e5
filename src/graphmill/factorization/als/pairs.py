"""The events by user and by item, and where the other side's vectors come from.

In a group, a rank owns a range of the users and one of the items, with all the events of either.
Before a half-step it fetches just the vectors that those events name.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np

from graphmill.base.arrays import Array, aligned_empty, index_type, read_only
from graphmill.distributed.group import Group
from graphmill.distributed.route import Route
from graphmill.factorization.dataset import Dataset
from graphmill.factorization.ratings import Ratings, from_indices
from graphmill.graph.csr import EdgeList
from graphmill.ids.id_map import IdMap

# Rotating an item's vector costs about as much as so many events.
_EVENTS_PER_ROW = 8


class SidePairs:
    """The events of this rank's users, or of its items, which are `first` on of `total`.

    `starts` is each rank's first row of the other side.
    """

    def __init__(
        self, group: Group, events: Ratings, first: int, total: int, starts: Array
    ) -> None:
        self.group, self.events, self.first, self.total = group, events, first, total
        # Into what `others` gives.
        self.indices = events.indices
        if group.size > 1:
            is_needed = np.zeros(events.num_items, bool)
            is_needed[events.indices] = True
            places = np.cumsum(is_needed, dtype=events.indices.dtype) - 1
            self.indices, needed = read_only(places[events.indices]), np.flatnonzero(is_needed)
            self._route = Route(group, np.searchsorted(starts[1:], needed, "right"))
            self._asked = self._route.send(needed) - starts[group.rank]

    def others(self, own: Array) -> Array:
        """The other side's vectors that these events name, given this rank's `own`. Collective."""
        if self.group.size == 1:
            return own
        route = self._route
        fetched = aligned_empty(int(route.counts.sum()), own.shape[1])
        sent = own.take(self._asked, axis=0)
        return self.group.start_all_to_all(sent, route.received, route.counts, fetched)()


@dataclass(frozen=True, eq=False)
class BothSides:
    users: SidePairs
    items: SidePairs

    @classmethod
    def of(cls, data: Dataset, threads: int | None) -> Self:
        group, events = data.group, data.ratings
        user_starts = np.append(
            0, np.cumsum(group.exchange_counts([events.num_users] * group.size))
        )
        costs = np.cumsum(np.append(0, data.item_counts() + _EVENTS_PER_ROW))
        item_starts = np.searchsorted(costs, costs[-1] * np.arange(group.size + 1) // group.size)
        first, stop = item_starts[group.rank : group.rank + 2].tolist()
        pairs = EdgeList(events.indices, events.user_of_pairs(), events.values, events.times)
        if group.size > 1:
            users = pairs.target.astype(index_type(data.num_users)) + data.first_user
            route = Route(group, np.searchsorted(item_starts[1:], events.indices, "right"))
            pairs = EdgeList(pairs.source, users, pairs.weight, pairs.time).changed(route.send)
            pairs.source[:] -= first
        with group.raise_on_all():
            maps = IdMap(stop - first), IdMap(data.num_users)
            by_item = from_indices(*maps, pairs, events.kind, threads)
        return cls(
            SidePairs(group, events, data.first_user, data.num_users, item_starts),
            SidePairs(group, by_item, first, events.num_items, user_starts),
        )
