"""Sends each item to the rank that owns it, and brings the answers back in the order asked."""

from typing import Any

import numpy as np

from graphmill.base.arrays import Array
from graphmill.cluster.group import Group
from graphmill.io import arrow
from graphmill.kernels import cpu


class Route:
    """Made by all ranks together, from the owning rank of each of their items."""

    def __init__(self, group: Group, owners: Array) -> None:
        self.group = group
        self.counts = np.bincount(owners, minlength=group.size)
        # The items in the order in which they travel: by owner, and otherwise as given.
        self.order = np.empty(len(owners), np.int64)
        cpu.routes.order_by_owner(owners, np.cumsum(self.counts) - self.counts, self.order)
        self.received = group._counts_to_receive(self.counts)

    def send(self, rows: Array) -> Array:
        """A row per item. Gives the rows for the items that this rank owns, by sender."""
        return self.group._all_to_all(rows.take(self.order, axis=0), self.counts, self.received)

    def answer(self, rows: Array) -> Array:
        """A row per item received. Gives the rows for this rank's own items."""
        arrived = self.group._all_to_all(rows, self.received, self.counts)
        out = np.empty_like(arrived)
        out[self.order] = arrived
        return out


def send_text(group: Group, text: Any, counts: Array, received: Array) -> Any:
    """`_all_to_all` for an Arrow array of large strings."""
    offsets, data = arrow.to_packed(text)
    lengths = group._all_to_all(np.diff(offsets), counts, received)
    arrived = np.concatenate([[0], np.cumsum(lengths)])
    sending, arriving = (
        np.diff(ends[np.concatenate([[0], np.cumsum(each)])])
        for ends, each in ((offsets, counts), (arrived, received))
    )
    data = group._all_to_all(data[offsets[0] : offsets[-1]], sending, arriving)
    return arrow.from_packed(arrived, data)


def gather_text(group: Group, text: Any) -> Any:
    """`_gather` for an Arrow array of large strings."""
    offsets, data = arrow.to_packed(text)
    ends = np.concatenate([[0], np.cumsum(group._gather(np.diff(offsets))[0])])
    data = group._gather(data[offsets[0] : offsets[-1]])[0]
    return arrow.from_packed(ends, data)
