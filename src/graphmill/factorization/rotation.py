"""Factorisation by a group: users stay with their rank, and slices of the items go round.

A chunk is one step, in which each rank trains a slice of either ring. In the steps of an epoch
every slice visits every rank, in an order that is drawn anew each epoch.
"""

import dataclasses
from collections.abc import Iterable
from time import perf_counter

import numpy as np

from graphmill.base.arrays import Array
from graphmill.base.rng import rng_key
from graphmill.distributed.route import Route
from graphmill.factorization.factors import Factors
from graphmill.factorization.grid import Columns, column_bands
from graphmill.factorization.job import FactorJob
from graphmill.factorization.schedule import shuffled
from graphmill.store import Writer
from graphmill.training.job import ChunkResult

_RINGS = 2


class RotatingJob(FactorJob):
    def _arranged(self, item_counts: Array, threads: int | None) -> tuple[Columns, Array]:
        slices = _RINGS * self.group.size
        if threads is None:
            each = column_bands(self.total // slices**2, None)
        else:
            most = int(self.group.all_reduce(threads, "max"))
            each = max(-(-column_bands(self.total, 1) // slices), 2 * most if most > 1 else 1)
        columns = Columns.of(item_counts, each * slices, self.is_negative)
        # Slices are whole bands, and as equal in their ratings as that allows.
        ends = np.cumsum(np.append(0, item_counts[columns.item_at]))[columns.cuts]
        wanted = self.total * np.arange(1, slices) / slices
        inner = np.searchsorted((ends[:-1] + ends[1:]) / 2, wanted)
        return columns, np.array([0, *inner, columns.bands])

    def _prepare(self, firsts: Array) -> None:
        super()._prepare(firsts)
        self.chunks_per_epoch = self.group.size

    def _homes(self, epoch: int, step: int) -> Array:
        """Whose slices each rank trains in a step: a row of a random Latin square."""
        size = self.group.size
        epoch, step = epoch + step // size, step % size
        seats, order = (
            shuffled(rng_key(self.trainer.seed, name, epoch), size) for name in ("ranks", "slices")
        )
        return order[(seats + step) % size]

    def train(self, epoch: int, chunks: range) -> Iterable[ChunkResult]:
        size = self.group.size
        # All ranks get the same time for a slice, so a slow one trains less and delays nobody.
        seconds = self.timer.allow(self.total * len(chunks) // size) / (_RINGS * size * len(chunks))
        with self.on_device():
            tallies = [self._step(epoch, step, seconds) for step in chunks]
        started = perf_counter()
        done = [[tally.samples, tally.phases["train"]] for tally in tallies]
        samples, spent = self.group.all_reduce(np.sum(done, axis=0)).tolist()
        self.timer.record(int(samples), spent)
        tallies[-1].phases["wait"] += perf_counter() - started
        return tallies

    def _step(self, epoch: int, step: int, seconds: float) -> ChunkResult:
        slices, sums, computing, began = self.item_rows, np.zeros(3), 0.0, perf_counter()
        now, then = self._homes(epoch, step), self._homes(epoch, step + 1)
        for ring in range(_RINGS):
            slices.send(ring, now)  # only if scoring or saving has taken them elsewhere
        for ring in range(_RINGS):
            slices.take(ring)
            started, key = perf_counter(), (epoch, step, ring, self.group.rank)
            bands = shuffled(rng_key(self.trainer.seed, "rows", *key), self.row_bands)
            sums += self._train_slice(ring, bands, key, seconds).sum(axis=0)
            computing += perf_counter() - started
            slices.send(ring, then)
        phases = {"train": computing, "wait": perf_counter() - began - computing}
        return ChunkResult(int(sums[0]), sums[1], int(sums[2]), phases)

    def write_arrays(self, writer: Writer, arrays: dict[str, Array], prefix: str) -> None:
        own = {name: a for name, a in arrays.items() if name != "noise" or self.group.rank == 0}
        super().write_arrays(writer, own, prefix)

    def factors(self) -> Factors:
        """This rank's users, and its equal share of the items, in the order of their ids."""
        items = self.columns.item_at[self.home]
        ours = self._factors(self.users, self.items, np.arange(len(items)))
        route = Route(self.group, items * self.group.size // len(self.columns.item_at))
        order = np.argsort(route.send(items))
        return dataclasses.replace(
            ours,
            items=route.send(ours.items)[order],
            item_biases=route.send(ours.item_biases)[order],
        )
