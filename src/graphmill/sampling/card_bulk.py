"""bulk.py on cards: requests and their edges go from card to card, many batches per exchange."""

import contextlib
from collections.abc import Iterator, Sequence

import numpy as np

from graphmill.base.arrays import Array
from graphmill.cluster.group import Group
from graphmill.kernels.cuda.card import Tensor
from graphmill.sampling.batch import Batch, Order
from graphmill.sampling.card_drawing import CardRows, Edges, Hidden, running_starts
from graphmill.sampling.card_hops import CardBatches, smaller_batches, starts_of


class CardBulk:
    """`rows` is this rank's part of the graph: node n is row n // size of rank n % size."""

    def __init__(self, rows: CardRows, group: Group) -> None:
        self._rows, self._card, self._group = rows, rows.card, group

    @contextlib.contextmanager
    def _locally(self) -> Iterator[None]:
        remedy = f"Lower bulk. {smaller_batches()}"
        with self._group._together(), self._card.memory_for("these batches", remedy):
            yield

    def sample(self, orders: Sequence[Order]) -> list[Batch]:
        """A collective call: every rank brings at least one batch, which may have no seeds."""
        with self._locally():
            batches = CardBatches(self._rows, orders)
        for hop in range(len(self._rows.plan.fanouts)):
            self._hop(batches, hop)
        with self._locally():
            return batches.finish()

    def _hop(self, batches: CardBatches, hop: int) -> None:
        card, torch, group = self._card, self._card.torch, self._group
        with self._locally():
            requests, request_starts = batches.requests(hop)
            owners, order = torch.sort(requests[:, 0] % group.size, stable=True)
            by_owner = torch.searchsorted(owners, card.arange(group.size + 1))
            asked, requests = np.diff(card.download(by_owner)), requests[order]
            requests[:, 0].floor_divide_(group.size)
        received = group._counts_to_receive(asked)
        requests = group._all_to_all(requests, asked, received)
        with self._locally():
            lengths, served = self._serve(requests, starts_of(received), hop)
        arrived_starts = running_starts(card, group._all_to_all(lengths, received, asked))
        counts = np.diff(served.starts), np.diff(card.download(arrived_starts[by_owner]))
        columns = {"keys": served.keys, "targets": served.targets, **served.columns}
        columns = {name: group._all_to_all(each, *counts) for name, each in columns.items()}
        with self._locally():
            # The edges arrive by owner. Put them in the order of their requests.
            place = torch.empty_like(order).scatter_(0, order, card.arange(len(order)))
            lengths, total = arrived_starts.diff()[place], int(counts[1].sum())
            starts = running_starts(card, lengths)
            batches.check_room(batch_starts := card.download(starts[request_starts]))
            moves = arrived_starts[place] - starts[:-1]
            source = moves.repeat_interleave(lengths, output_size=total) + card.arange(total)
            columns = {name: each[source] for name, each in columns.items()}
            batches.add(Edges(columns.pop("keys"), columns.pop("targets"), columns, batch_starts))

    def _serve(self, requests: Tensor, by_sender: Array, hop: int) -> tuple[Tensor, Edges]:
        """How many edges each request drew, and those edges, with where each sender's begin."""
        card, windows = self._card, self._rows.windows(requests, hop, Hidden())
        starts = windows.first_edges(card.arange(len(requests) + 1))
        edges, kept = self._rows.draw(windows, card.download(starts[card.upload(by_sender)]))
        return (starts if kept is None else card.torch.searchsorted(kept, starts)).diff(), edges
