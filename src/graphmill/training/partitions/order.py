"""The order in which partitions are held, so that every two are together once in a sweep.

The examples between two partitions are a bucket. A step is the time for which each rank holds one
set of partitions, and trains the buckets that are together for the first time.

One rank swaps partitions in Marius's order (Mohoney et al., 2021). N ranks put the partitions in
2 N teams, which meet in a round-robin tournament; within a meeting, a rank swaps in that order too.
"""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from graphmill.base.arrays import Array
from graphmill.training.shuffle import permutation

# A partition, the rank that sends it, and the rank that receives it.
Move = tuple[int, int, int]


def swap_order(count: int, resident: int) -> Iterator[list[int]]:
    """The partitions in memory, as one is swapped at a time. All but one stay, while each
    unfinished partition passes through the last place; then those that stayed are finished."""
    held, waiting = list(range(min(resident, count))), list(range(resident, count))
    yield held.copy()
    while waiting:
        for at in range(len(waiting)):
            held[-1], waiting[at] = waiting[at], held[-1]
            yield held.copy()
        for at in range(min(resident - 1, len(waiting))):
            held[at] = waiting.pop(0)
            yield held.copy()


def fewest_swaps(count: int, resident: int) -> int:
    """The lower bound: a swap brings together at most `resident` - 1 new pairs."""
    apart = math.comb(count, 2) - math.comb(min(resident, count), 2)
    return -(-apart // (resident - 1)) if apart else 0


def _tournament(ranks: int) -> Iterator[Array]:
    """Each round's two teams for each rank, of which it had one in the round before."""
    last = 2 * ranks - 1
    for turn in range(last):
        partner = (2 * turn - np.arange(last + 1)) % last
        partner[turn], partner[last] = last, turn
        if not turn:
            firsts = np.flatnonzero(partner > np.arange(last + 1))
            teams = np.column_stack([firsts, partner[firsts]])
        else:
            rank_of, before = np.argsort(teams.ravel()) // 2, teams.copy()
            is_done = np.zeros(ranks, bool)
            for rank in range(ranks):
                kept = before[rank, 0]
                # The rank that gives up a team keeps its other one, and so on round a cycle.
                while not is_done[rank]:
                    teams[rank], is_done[rank] = (kept, partner[kept]), True
                    rank, kept = rank_of[partner[kept]], partner[kept]
                    kept = before[rank].sum() - kept
        yield teams.copy()


@dataclass(frozen=True, eq=False)
class Sweep:
    """One pass over all buckets."""

    # By step and rank, the partitions that are lent.
    lent: Array
    # By step, its round of the tournament; and by round and partition, the rank that holds it.
    rounds: Array
    holders: Array
    # By pair of partitions, who trains their bucket and when: rank x steps + step.
    turns: Array

    @property
    def shares(self) -> Array:
        """The share of all buckets that one rank trains in each step."""
        return np.bincount(self.turns.ravel())[: len(self.lent)] / self.turns.size

    def shuffled(self, key: np.uint64) -> "Sweep":
        """With other partitions in the same places, so that a node meets other negatives."""
        now = permutation(key, len(self.turns))
        before = np.argsort(now)
        turns = self.turns[np.ix_(before, before)]
        return Sweep(now[self.lent], self.rounds, self.holders[:, before], turns)


def plan_sweep(count: int, resident: int, ranks: int) -> Sweep:
    """With several ranks, `count` is a multiple of twice their number."""
    teams = np.arange(count).reshape(2 * ranks if ranks > 1 else 1, -1)
    meetings = _tournament(ranks) if ranks > 1 else [np.zeros((1, 1), int)]
    step_of, rank_of = np.full((2, count, count), -1, np.int32)
    lent, rounds, holders = list[Array](), list[int](), list[Array]()
    for number, meeting in enumerate(meetings):
        held = teams[meeting].reshape(ranks, -1)
        holders.append(np.argsort(held.ravel()) // held.shape[1])
        for places in swap_order(held.shape[1], resident):
            together = held[:, places]
            rows, columns = together[:, :, None], together[:, None, :]
            if (is_new := step_of[rows, columns] < 0).any():
                for table, value in ((step_of, len(lent)), (rank_of, np.c_[:ranks][:, None])):
                    table[rows, columns] = np.where(is_new, value, table[rows, columns])
                lent.append(together)
                rounds.append(number)
    turns = rank_of * np.int32(len(lent)) + step_of
    return Sweep(np.array(lent), np.array(rounds), np.array(holders), turns)


def exchanges(now: Array, then: Array) -> Iterator[list[Move]]:
    """The moves from one list of holders to another, in which each rank has as many partitions. In
    each batch of moves a rank sends one partition and receives one, or does nothing."""
    waiting: dict[int, list[int]] = {}
    for number in np.flatnonzero(now != then).tolist():
        waiting.setdefault(int(now[number]), []).append(number)
    while any(waiting.values()):
        batch: list[Move] = []
        seen: set[int] = set()
        for rank in waiting:
            path: list[int] = []
            while rank not in seen and waiting[rank]:
                seen.add(rank)
                path.append(rank)
                rank = int(then[waiting[rank][-1]])
            cycle = [*path[path.index(rank) :], rank] if rank in path else []
            batch += [(waiting[one].pop(), one, other) for one, other in itertools.pairwise(cycle)]
        yield batch
