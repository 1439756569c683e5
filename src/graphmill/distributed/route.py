"""Sends each item to the rank that owns it, and brings the answers back in the order asked."""

from typing import Any

import numpy as np

from graphmill.base import arrow
from graphmill.base.arrays import Array
from graphmill.distributed.collectives import empty_rows
from graphmill.distributed.group import Group
from graphmill.kernels import cpu


class Route:
    """Made by all ranks together, from the owning rank of each of their items.

    `owners`, and so all rows, are either NumPy arrays or tensors on one GPU, where they stay.
    """

    def __init__(self, group: Group, owners: Any) -> None:
        self.group = group
        # `order` lists the items as they travel: by owner, and otherwise as given.
        if isinstance(owners, np.ndarray):
            self.counts = np.bincount(owners, minlength=group.size)
            self.order: Any = np.empty(len(owners), np.int64)
            cpu.routes.order_by_owner(owners, np.cumsum(self.counts) - self.counts, self.order)
        else:
            self.counts = owners.bincount(minlength=group.size).cpu().numpy()
            self.order = owners.argsort(stable=True)
        self.received = group.exchange_counts(self.counts)

    def send(self, rows: Any) -> Any:
        """A row per item. Gives the rows for the items that this rank owns, by sender."""
        ordered = (
            rows.take(self.order, axis=0) if isinstance(rows, np.ndarray) else rows[self.order]
        )
        return self.group.all_to_all(ordered, self.counts, self.received)

    def send_back(self, rows: Any) -> Any:
        """A row per item received. Gives the rows for this rank's own items, as in `order`."""
        return self.group.all_to_all(rows, self.received, self.counts)

    def answer(self, rows: Any) -> Any:
        """`send_back`, with the rows in the items' own order."""
        arrived = self.send_back(rows)
        out = empty_rows(arrived, len(arrived))
        out[self.order] = arrived
        return out


def send_text(group: Group, text: Any, counts: Array, received: Array) -> Any:
    """`all_to_all` for an Arrow array of large strings."""
    offsets, data = arrow.to_packed(text)
    lengths = group.all_to_all(np.diff(offsets), counts, received)
    arrived = np.concatenate([[0], np.cumsum(lengths)])
    sending, arriving = (
        np.diff(ends[np.concatenate([[0], np.cumsum(each)])])
        for ends, each in ((offsets, counts), (arrived, received))
    )
    data = group.all_to_all(data[offsets[0] : offsets[-1]], sending, arriving)
    return arrow.from_packed(arrived, data)
