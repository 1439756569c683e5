"""Chooses settings on a validation split of the training data, or of a sample of its users."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np

from graphmill.base.arrays import Array
from graphmill.base.messages import log
from graphmill.base.rng import rng_key
from graphmill.factorization.dataset import Dataset, quantile
from graphmill.factorization.ratings import Ratings, skip_draws
from graphmill.ids.id_map import IdMap
from graphmill.kernels import cpu

_HELD_OUT = 0.15
# Fewer held-out pairs, or users with one, could not tell one setting from another.
_FEWEST_PAIRS, _FEWEST_USERS_BY_TIME = 100, 200
# A sample has at least this share of the pairs.
_LEAST_SHARE = 1 / 20
# An update keeps what was chosen, until the data has grown by this factor.
_GROWTH = 1.5

Choice = dict[str, Any]


@dataclass(frozen=True)
class Tuning:
    """What was chosen, for data of so many pairs, and its scores if a validation split chose it."""

    chosen: Choice = field(default_factory=dict)
    pairs: int = 0
    scores: dict[str, float] = field(default_factory=dict)

    @classmethod
    def read(cls, meta: Mapping[str, Any], pairs: int = 0) -> Self:
        """From a manifest. In format 1 nothing was chosen, for its `pairs`."""
        saved = meta.get("tuning", {"chosen": {}, "pairs": pairs, "scores": {}})
        numbers = [*saved["chosen"].values(), *saved["scores"].values()]
        if not all(isinstance(each, int | float) and 0 <= each < math.inf for each in numbers):
            raise ValueError
        return cls(dict(saved["chosen"]), int(saved["pairs"]), dict(saved["scores"]))

    def still_suits(self, pairs: int) -> bool:
        return pairs <= _GROWTH * self.pairs

    def summary(self) -> str:
        return ", ".join(f"{name.replace('_', ' ')} {x:.3g}" for name, x in self.chosen.items())


def trial_data(data: Dataset, most: int, seed: int, by_time: bool = False) -> Dataset | None:
    """About `most` of the pairs, split for validation; None if they are too few.

    With `by_time` the latest rows are held out, if enough known users come back for new items.
    Otherwise the split is at random, and has no times.
    """
    sample, own = _sample(data, most, seed), int(rng_key(seed, "tuning"))
    kept, held = (by_time and _latest_held_out(sample)) or sample.hold_out(_HELD_OUT, own)
    if data.count(held) < _FEWEST_PAIRS:
        return None
    how = "at random" if kept.times is None else "as the latest"
    log.info(f"Tuning on {data.count(kept):,} pairs, with {data.count(held):,} held out {how}.")
    return replace(sample, ratings=kept, seen=kept, validation=held)


def _sample(data: Dataset, most: int, seed: int) -> Dataset:
    """All pairs of some users, with only the items that they have."""
    ratings, group = data.ratings, data.group
    share = max(most / data.count(ratings), _LEAST_SHARE)
    if share >= 1:
        return replace(data, test=None, validation=None)
    draws = np.empty((ratings.num_users, 1), np.float32)
    key = skip_draws(rng_key(seed, "tuned users"), data.first_user)
    cpu.random.fill_uniform(key, draws, (0, len(draws)), (0, 0, 1), 0.0, 1.0)
    users = np.flatnonzero(draws < share)
    counts = group.exchange_counts([len(users)] * group.size)
    if not counts.all():  # a few users have nearly all the pairs
        return replace(data, test=None, validation=None)
    some = ratings.of_users(users, IdMap(len(users)))
    some = _with_items(some, group.all_reduce(some.item_counts) > 0)
    first = int(counts[: group.rank].sum())
    return Dataset(some, some, None, data.sizes, group, first, int(counts.sum()))


def _with_items(ratings: Ratings, used: Array) -> Ratings:
    columns = (np.cumsum(used) - 1).astype(ratings.indices.dtype)[ratings.indices]
    log = None if ratings.log is None else _with_items(ratings.log, used)
    return replace(ratings, item_map=IdMap(int(used.sum())), indices=columns, log=log)


def _latest_held_out(data: Dataset) -> tuple[Ratings, Ratings] | None:
    """The earlier events, and the later pairs that are new, of their users and items."""
    if (times := data.ratings.rows().times) is None:
        return None
    cut = quantile(data.group, times, 1 - _HELD_OUT)
    kept, held = (part.events() for part in data.ratings.split_rows(times > cut))
    known_users = np.diff(kept.indptr) > 0
    known_items = data.group.all_reduce(kept.item_counts) > 0
    is_new = held.places_in(kept) < 0
    held = held.select(is_new & known_users[held.user_of_pairs()] & known_items[held.indices])
    users = data.group.total(int(np.count_nonzero(np.diff(held.indptr))))
    enough = users >= _FEWEST_USERS_BY_TIME and data.count(held) >= _FEWEST_PAIRS
    return (data.valued_if_any_is(kept), held) if enough else None


def climb(
    ladders: Mapping[str, Sequence[Any]],
    start: Choice,
    score: Callable[[Choice], float],
    margin: float,
    most: int,
) -> Choice:
    """Coordinate search for the highest score, in at most `most` trials.

    Each setting in turn moves along its ladder of values, up or else down, for as long as that
    gains more than the share `margin`. That goes round until none moves.
    """
    scores: dict[tuple[Any, ...], float] = {}

    def scored(choice: Choice) -> float:
        if (key := tuple(choice.values())) not in scores:
            scores[key] = score(choice) if len(scores) < most else -math.inf
        return scores[key]

    best, before = start, None
    while best != before:
        before = best
        for name, ladder in ladders.items():
            first = ladder.index(best[name])
            for onward in (ladder[first + 1 :], ladder[:first][::-1]):
                for value in onward:
                    bar = scored(best) + margin * abs(scored(best))
                    if not scored(best | {name: value}) > bar:
                        break
                    best = best | {name: value}
                if best[name] != ladder[first]:
                    break
    return best
