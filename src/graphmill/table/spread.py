"""A table whose shards lie on the ranks of a group, as in HeterPS: shard s on rank s mod size.

Each rank merges its repeated keys first, so a key crosses the network once per rank and call. The
owner then treats what arrives as one batch, in rank order.
"""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from graphmill.base.arrays import Array, aligned_empty
from graphmill.distributed.route import Route
from graphmill.kernels import cpu
from graphmill.table import storage
from graphmill.table.contents import Contents, Hold
from graphmill.table.keys import Bags, Push, unfit_gradient
from graphmill.table.merging import Share, merge
from graphmill.table.table import EmbeddingTable
from graphmill.table.together import total


class _SpreadTable(EmbeddingTable):
    """All ranks must make the same calls in the same order, from one thread each."""

    def _open(self, optimizer: Any) -> None:
        group = self._group
        if self._settings.shards < group.size:
            self._settings = dataclasses.replace(self._settings, shards=group.size)
        group.check_same(self.settings | {"optimizer": repr(optimizer)})
        alone = dataclasses.replace(self._settings, group=None)
        self._local = EmbeddingTable(optimizer=optimizer, **vars(alone))
        self._lock = self._local._lock
        self._adopt(self._local._contents)

    def _new_contents(self, optimizer: Any) -> Contents:
        contents = self._local._new_contents(optimizer)
        contents.group = self._group
        return contents

    def _adopt(self, contents: Contents) -> None:
        contents.group = self._group
        self._contents = self._local._contents = contents

    def __len__(self) -> int:
        return total(self._group, len(self._local))

    @property
    def _counts_repeats(self) -> bool:
        """Whether an owner must know how often a pull has each key."""
        return self._settings.min_count > 1 or "uses" in self._contents.usage

    @property
    def _largest_gradient(self) -> float:
        """Small enough that no owner can find the ranks' total unfit, and so refuse alone."""
        return 1e19 / self._group.size / math.sqrt(self.dim)

    def _route(self, keys: Array) -> Route:
        return Route(self._group, self._contents.owners(keys))

    def _shares(self, keys: Array) -> tuple[list[Share], Array]:
        shares = merge(keys, lambda share: share, self._settings.threads)
        return shares, np.concatenate([share.keys for share in shares])

    def _fetch(self, keys: Array, create: bool) -> tuple[Array, Array]:
        """The rows of the distinct keys, and which of them each key has."""
        shares, distinct = self._shares(keys)
        route, local = self._route(distinct), self._local
        asked = route.send(distinct)
        counting = create and self._counts_repeats
        if counting:
            counts = route.send(np.concatenate([share.counts() for share in shares]))
            local._pull(np.repeat(asked, counts), True)
        rows = local._pull(asked, create and not counting)
        # The answers stay in the order in which they arrive, which spares a copy of them.
        arrived = self._group.all_to_all(rows, route.received, route.counts)
        arrival, places = np.empty(len(distinct), np.uint32), np.empty(len(keys), np.uint32)
        arrival[route.order], first = np.arange(len(distinct)), 0
        for share in shares:
            places[share.positions] = arrival[first:][share.inverse]
            first += len(share.keys)
        return arrived, places

    def _pull(self, keys: Array, create: bool) -> Any:
        rows, places = self._fetch(keys, create)
        return rows.take(places, axis=0)

    def _pull_bags(self, bags: Bags, create: bool) -> Any:
        out = aligned_empty(len(bags), self.dim)
        cpu.table_rows.pooler(0)(*self._fetch(bags.keys, create), bags.scales, bags.offsets, out)
        return out

    def _push(self, push: Push, releasing: Sequence[Hold | None] = ()) -> None:
        with self._group.raise_on_all():
            merged = self._merged(push)
        self._step(self._to_owners(merged), self.optimizer, releasing)

    def _merged(self, push: Push) -> Push:
        merged = self._local._merged(push)
        sums = merged.gradients
        if len(sums) and max(sums.max(), -sums.min()) > self._largest_gradient:
            raise unfit_gradient(int(merged.keys[abs(sums).argmax() // self.dim]) % 2**64)
        return merged

    def _to_owners(self, merged: Push) -> Push:
        assert merged.repeats is not None
        route, counts, slots = self._route(merged.keys), None, None
        keys, repeats = route.send(np.stack([merged.keys.view(np.int64), merged.repeats], 1)).T
        if merged.counts is not None and merged.slots is not None:
            events = route.send(np.stack([*merged.counts, merged.slots], axis=1))
            counts, slots = events.T[:2], events[:, 2]
        keys = np.ascontiguousarray(keys).view(np.uint64)
        return Push(keys, route.send(merged.gradients), None, None, counts, slots, repeats)

    def _step(self, push: Push, optimizer: Any, releasing: Sequence[Hold | None]) -> None:
        self._local._step(push, optimizer, releasing)

    def _read(self, keys: Array, names: Sequence[str]) -> dict[str, Array]:
        route = self._route(keys)
        found = self._local._read(route.send(keys), names)
        return {name: route.answer(values) for name, values in found.items()}

    def _assign(self, keys: Array, arrays: Mapping[str, Array]) -> None:
        self._group.check_same({"the state assigned": sorted(arrays)})
        route = self._route(keys)
        arrived = {name: route.send(arrays[name]) for name in sorted(arrays)}
        self._local._assign(route.send(keys), arrived)

    def _remove(self, keys: Array) -> int:
        return total(self._group, self._local._remove(self._route(keys).send(keys)))

    def statistics(self) -> dict[str, Any]:
        ranks = self._group.all_gather_json(self._local.statistics())
        return {name: np.sum([each[name] for each in ranks], axis=0).tolist() for name in ranks[0]}

    def _whole(self) -> EmbeddingTable:
        counters = storage.describe(self._contents)["counters"]
        arrays = {name: self._group.all_gather(each)[0] for name, each in self._to_arrays().items()}
        whole = self._local._empty_copy()
        whole._from_arrays(arrays | {"counters": np.array(list(counters.values()))})
        return whole

    def __getstate__(self) -> Any:
        raise TypeError("A table that spans a group cannot be copied or pickled. Save it instead.")
