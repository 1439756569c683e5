"""Factorisation by a group, with model rotation: users stay on their rank, and items go round.

A chunk is one step, in which each rank trains an item partition of either ring. In the steps of an
epoch every partition visits every rank, in an order that is drawn anew each epoch.
"""

import dataclasses
from collections.abc import Iterable, Iterator
from time import perf_counter

import numpy as np

from graphmill.base.arrays import Array
from graphmill.base.rng import rng_key
from graphmill.distributed.group import Group
from graphmill.distributed.route import Route
from graphmill.factorization.backend import explaining_memory
from graphmill.factorization.blocks import ItemLayout, column_bands
from graphmill.factorization.factors import Factors
from graphmill.factorization.item_rings import ItemRings
from graphmill.factorization.job import FactorJob
from graphmill.factorization.parameters import as_factors, weighted_norms
from graphmill.factorization.scoring import ItemSubset
from graphmill.store import Writer
from graphmill.training.device_rows import Rows
from graphmill.training.job import ChunkResult
from graphmill.training.shuffle import permutation

_RINGS = 2


def rotation_layout(group: Group, counts: Array, threads: int | None, clicks: bool) -> ItemLayout:
    """An `ItemLayout` with a partition for each ring and rank."""
    partitions, total = _RINGS * group.size, int(counts.sum())
    if threads is None:
        each = column_bands(total // partitions**2, None)
    else:
        most = int(group.all_reduce(threads, "max"))
        each = max(-(-column_bands(total, 1) // partitions), 2 * most if most > 1 else 1)
    layout = ItemLayout.of(counts, each * partitions, clicks)
    # Partitions are whole bands, and as equal in their ratings as that allows.
    ends = np.cumsum(np.append(0, layout.counts))[layout.cuts]
    wanted = total * np.arange(1, partitions) / partitions
    bands = np.array([0, *np.searchsorted((ends[:-1] + ends[1:]) / 2, wanted), layout.bands])
    start, stop = layout.cuts[bands[::_RINGS]][group.rank : group.rank + 2].tolist()
    return dataclasses.replace(layout, partition_bands=bands, owned=slice(start, stop))


class RotatingJob(FactorJob):
    def _place_items(self, rows: Rows) -> None:
        self.group, cuts = self.data.group, self.layout.partition_cuts
        self.partitions = ItemRings(self.group, cuts, rows, self.device)
        self.chunks_per_epoch = self.group.size

    def owners(self, epoch: int, step: int) -> Array:
        """Whose partitions each rank trains in a step: a row of a random Latin square."""
        size, seed = self.group.size, self.settings.seed
        epoch, step = epoch + step // size, step % size
        seats = permutation(rng_key(seed, "ranks", epoch), size)
        return permutation(rng_key(seed, "slices", epoch), size)[(seats + step) % size]

    def train(self, epoch: int, chunks: range) -> Iterable[ChunkResult]:
        size, total = self.group.size, int(self.layout.counts.sum())
        # All ranks get the same time for a partition, so a slow one trains less and delays nobody.
        seconds = self.timer.allow(total * len(chunks) // size) / (_RINGS * size * len(chunks))
        with explaining_memory(self.device):
            results = [self._step(epoch, step, seconds) for step in chunks]
        started = perf_counter()
        done = [[result.samples, result.phases["train"]] for result in results]
        samples, spent = self.group.all_reduce(np.sum(done, axis=0)).tolist()
        self.timer.record(int(samples), spent)
        results[-1].phases["wait"] += perf_counter() - started
        return results

    def _step(self, epoch: int, step: int, seconds: float) -> ChunkResult:
        partitions, sums, computing, began = self.partitions, np.zeros(3), 0.0, perf_counter()
        now, then = self.owners(epoch, step), self.owners(epoch, step + 1)
        for ring in range(_RINGS):
            partitions.send(ring, now)  # only if scoring or saving has taken them elsewhere
        for ring in range(_RINGS):
            number, items = partitions.on_device(ring)
            started, key = perf_counter(), (epoch, step, ring, self.group.rank)
            sums += self._train_bands(self._band_order(key), number, items, key, seconds).sum(0)
            computing += perf_counter() - started
            partitions.send(ring, then)
        phases = {"train": computing, "wait": perf_counter() - began - computing}
        return ChunkResult.of(sums, phases)

    def write_arrays(self, writer: Writer, arrays: dict[str, Array], prefix: str) -> None:
        own = {name: a for name, a in arrays.items() if name != "noise" or self.group.rank == 0}
        super().write_arrays(writer, own, prefix)

    def _items_on_host(self) -> Rows:
        return self.partitions.on_host()

    def _item_norms(self) -> float:
        held = map(self.partitions.snapshot, range(_RINGS))
        norms = sum(weighted_norms(rows, self.layout.counts[columns]) for columns, rows in held)
        return float(self.group.all_reduce(norms))

    def _item_subsets(self) -> Iterator[ItemSubset]:
        users, left = self.users.snapshot(), len(self.layout.item_at)
        for columns, rows in self.partitions.snapshots():
            if len(items := self.layout.item_at[columns]):
                order, left = np.argsort(items), left - len(items)
                factors = as_factors(users, rows, order, self.objective, self.dim)
                yield ItemSubset(factors, items[order], is_last=not left)

    def factors(self) -> Factors:
        """This rank's users, and its equal share of the items, in the order of their ids."""
        users, rows = self.users.on_host(), self.partitions.on_host()
        items = self.layout.item_at[self.layout.owned]
        ours = as_factors(users, rows, np.arange(len(items)), self.objective, self.dim)
        route = Route(self.group, items * self.group.size // len(self.layout.item_at))
        order = np.argsort(arrived := route.send(items))
        vectors, biases = route.send(ours.items)[order], route.send(ours.item_biases)[order]
        trained = dataclasses.replace(ours, items=vectors, item_biases=biases)
        return self._blended(trained, arrived[order])
