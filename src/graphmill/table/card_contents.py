"""A table's index and rows on cards, behind the interface that they have on the host.

Admission, eviction, expiry and saving therefore work unchanged, by copying keys and row numbers.
Row r of card c is row r * cards + c to the host, and 0 stays the absent row.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

import numpy as np

from graphmill.base.arrays import Array
from graphmill.base.errors import option
from graphmill.kernels.cuda.card import Tensor, open_card
from graphmill.table.card_shard import CardShard
from graphmill.table.contents import FREE, Contents
from graphmill.table.optimizers import ClickRule, Optimizer
from graphmill.table.settings import TableSettings


class Cards:
    """The shards of all cards, and the numbering of their rows."""

    def __init__(self, settings: TableSettings, optimizer: Optimizer) -> None:
        self.settings = settings
        self.cards = [open_card(device) for device in settings._cards()]
        with self.memory():
            self.shards = [CardShard(card, settings, optimizer) for card in self.cards]

    def memory(self) -> contextlib.AbstractContextManager[None]:
        fullest = self.cards[0] if len(self.cards) == 1 else None
        return fullest.memory_for("the table", _remedy()) if fullest else self._memory_of_many()

    @contextlib.contextmanager
    def _memory_of_many(self) -> Iterator[None]:
        try:
            yield
        except self.cards[0].torch.OutOfMemoryError:
            with min(self.cards, key=lambda card: card.free_memory()).memory_for(
                "the table", _remedy()
            ):
                raise

    def of_keys(self, keys: Array) -> Array:
        return self.settings._shard_of(keys) % len(self.cards)

    def split(self, owners: Array, *arrays: Array) -> list[tuple[CardShard, Array, list[Tensor]]]:
        """For each card: its shard, its positions, and its part of each array, uploaded."""
        parts = []
        for number, shard in enumerate(self.shards):
            mine = np.flatnonzero(owners == number)
            taken = [each[mine] for each in arrays]
            taken = [each.view(np.int64) if each.dtype == np.uint64 else each for each in taken]
            parts.append((shard, mine, [shard.card.upload(each) for each in taken]))
        return parts

    def by_row(self, rows: Array, *arrays: Array) -> list[tuple[CardShard, Array, list[Tensor]]]:
        """`split`, with each card's own row numbers before the arrays."""
        own, owners = np.divmod(rows.astype(np.int64), len(self.cards))
        return self.split(owners, own, *arrays)

    def to_host(self, shard: CardShard, rows: Tensor) -> Array:
        own = shard.card.download(rows)
        return np.where(own, own * len(self.cards) + self.shards.index(shard), 0).astype(np.uint32)

    @property
    def end(self) -> int:
        return len(self.shards) * max(shard.numbering.end for shard in self.shards)

    def give_back(self, rows: Array) -> None:
        own, owners = np.divmod(rows, len(self.shards))
        for number, shard in enumerate(self.shards):
            shard.numbering.give_back(own[owners == number])


def _remedy() -> str:
    return f"Use more cards, a budget, {option('dtype', 'float16')} or {option('device', 'cpu')}."


class CardIndex:
    def __init__(self, cards: Cards) -> None:
        self._cards, self._count = cards, 0

    def __len__(self) -> int:
        return self._count

    @property
    def nbytes(self) -> int:
        return sum(shard.slots.nbytes for shard in self._cards.shards)

    def find(self, keys: Array) -> Array:
        rows = np.empty(len(keys), np.uint32)
        for shard, mine, (own,) in self._cards.split(self._cards.of_keys(keys), keys):
            rows[mine] = self._cards.to_host(shard, shard.find(own))
        return rows

    def insert(self, keys: Array, rows: Array) -> None:
        for shard, _, (own_rows, own_keys) in self._cards.by_row(rows, keys):
            shard.insert(own_keys, own_rows)
        self._count += len(keys)

    def remove(self, keys: Array) -> None:
        """Builds each index anew, which a card does in one pass."""
        parts = [part for part in self._cards.by_row(self.find(keys)) if len(part[1])]
        built = [shard.refilled(len(shard.slots), rows) for shard, _, (rows,) in parts]
        for (shard, _, _), slots in zip(parts, built, strict=True):
            shard.slots = slots
        self._count -= len(keys)

    def entries(self, wanted: Array | None = None) -> tuple[Array, Array]:
        found = []
        for shard in self._cards.shards:
            used = shard.slots[shard.slots[:, 1] != 0]
            keys = shard.card.download(used[:, 0]).view(np.uint64)
            found.append((keys, self._cards.to_host(shard, used[:, 1])))
        keys, rows = map(np.concatenate, zip(*found, strict=True))
        return (keys, rows) if wanted is None else (keys[wanted[rows]], rows[wanted[rows]])


class CardRows:
    def __init__(self, cards: Cards, optimizer: Optimizer) -> None:
        self._cards, self.optimizer, first = cards, optimizer, cards.shards[0]
        self.state_type = np.dtype(optimizer._state(cards.settings.dim))
        self.row_bytes = first.values[0].nbytes + first.state[0].nbytes
        self._has_vectors = isinstance(optimizer, ClickRule)

    def nbytes(self, rows: int) -> int:
        return sum(shard.values.nbytes + shard.state.nbytes for shard in self._cards.shards)

    def files(self) -> list[Any]:
        return []

    def create(self, keys: Array, rows: Array) -> None:
        scale = 0.0 if self._has_vectors else self._cards.settings.initial_scale
        for shard, _, (own_rows, own_keys) in self._cards.by_row(rows, keys):
            shard.create(own_keys, own_rows, scale)

    def release(self, rows: Array) -> None:
        """On a card, a row has room for its vector from the start."""

    def read(self, rows: Array) -> Array:
        out = np.empty((len(rows), self._cards.settings.dim), np.float32)
        for shard, mine, (own,) in self._cards.by_row(rows):
            out[mine] = shard.card.download(shard.gather(own))
        return out

    def write(self, rows: Array, values: Array) -> None:
        stored = values.astype(self._cards.settings.dtype)
        for shard, _, (own, given) in self._cards.by_row(rows, stored):
            shard.values.index_copy_(0, own, given)
        if self._has_vectors:
            filled = rows[values[:, 1:].any(axis=1)]
            self.write_state(filled, "has_vector", np.ones(len(filled), bool))

    def read_state(self, rows: Array, name: str) -> Array:
        field = self.state_type[name]
        out = np.empty((len(rows), *field.shape), field.base)
        for shard, mine, (own,) in self._cards.by_row(rows):
            found = shard.card.download(shard.state[:, shard.columns[name]][own])
            out[mine] = found.reshape(len(mine), *field.shape)
        return out

    def write_state(self, rows: Array, name: str, values: Array) -> None:
        columns = values if values.ndim == 2 else values[:, None]
        wide = columns.astype(np.float64 if self._has_vectors else np.float32)
        for shard, _, (own, given) in self._cards.by_row(rows, wide):
            shard.state[:, shard.columns[name]].index_copy_(0, own, given)
            if name == "has_vector":
                shard.values[:, 1:].index_fill_(0, own[given[:, 0] == 0], 0)


class CardContents(Contents):
    def _make_parts(self, optimizer: Optimizer) -> tuple[Any, Any, Any]:
        self.cards = Cards(self.settings, optimizer)
        return CardIndex(self.cards), CardRows(self.cards, optimizer), self.cards

    def reserve(self, count: int) -> None:
        """Room is made as keys come, since it is not yet known on which cards they fall."""

    def _take_rows(self, keys: Array) -> Array:
        shards, owners = self.cards.shards, self.cards.of_keys(keys)
        counts = np.bincount(owners, minlength=len(shards)).tolist()
        for shard, count in zip(shards, counts, strict=True):
            shard.reserve(count)
        ends = (
            shard.numbering.end_after(count) for shard, count in zip(shards, counts, strict=True)
        )
        self._reserve_marks(len(shards) * max(ends))
        rows = np.empty(len(keys), np.uint32)
        for number, shard in enumerate(shards):
            rows[owners == number] = shard.numbering.take(counts[number]) * len(shards) + number
        return rows

    def _collect_changes(self) -> None:
        for shard in self.cards.shards:
            rows = self.cards.to_host(shard, shard.changed.nonzero()[:, 0])
            self._mark_changed(rows[self._marks.array[rows] != FREE])
            shard.changed.zero_()

    def changes(self) -> tuple[Array, Array]:
        self._collect_changes()
        return super().changes()

    def mark_saved(self, save_id: str) -> None:
        for shard in self.cards.shards:
            shard.changed.zero_()
        super().mark_saved(save_id)
