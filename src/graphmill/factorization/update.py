"""Joins new rows to those that a model was trained on, so that an update forgets nothing."""

from dataclasses import replace

import numpy as np

from graphmill.base.arrays import Array
from graphmill.base.messages import log
from graphmill.distributed.group import Group
from graphmill.factorization.baselines import latest_time
from graphmill.factorization.dataset import Dataset, quantile
from graphmill.factorization.model import Recommender
from graphmill.factorization.ratings import Ratings, joined

_NEARLY_ALL = 0.9


def with_older(data: Dataset, model: Recommender, threads: int | None) -> tuple[Dataset, Ratings]:
    """All the data, and the pairs that are new or have another rating.

    A new rating replaces the old one. New events add to the old, unless they are those again.
    """
    new = data.ratings
    old = model.seen_with_values(threads).reindexed(new.user_map, new.item_map, threads)
    kind = new.kind if old.kind == "clicks" else old.kind
    places = new.places_in(old)
    is_changed = places < 0
    if not model.objective.clicks:
        is_changed[places >= 0] = (
            new.values_or_ones()[places >= 0] != old.values_or_ones()[places[places >= 0]]
        )
    changed = new.select(is_changed)
    if kind != "ratings":
        old, new = _without_overlap(data.group, old, new)
    if old.times is None:
        new = replace(new, times=None, log=None)
    elif new.times is None:
        new = replace(new, times=np.full(len(new), latest_time(data.group, old.times)))
    both = joined(new.user_map, new.item_map, [old, new.rows()], kind, threads)
    both = data.valued_if_any_is(both)
    log.info(f"The model's {len(model.seen):,} pairs and the new rows make {data.count(both):,}.")
    return replace(data, ratings=both, seen=both), changed


def _without_overlap(group: Group, old: Ratings, new: Ratings) -> tuple[Ratings, Ratings]:
    """A nightly export may well be the whole log again, or its last month. Then it repeats all
    that the model has of that time, whereas new rows meet the old ones only here and there."""

    def are_nearly_all(marks: Array) -> bool:
        return group.total(int(marks.sum())) > _NEARLY_ALL * group.total(len(marks))

    rows = new.rows()
    if old.times is None or rows.times is None:
        places = old.places_in(new)
        is_again = (places >= 0) & (
            np.append(new.values_or_ones(), 0)[places] >= old.values_or_ones()
        )
        if not are_nearly_all(is_again):
            return old, new
        log.info("The new data repeats the model's, so it is taken for the whole log.")
        return old.select(places < 0), new
    places = rows.places_in(old)
    last = np.append(old.times, np.nan)[places]
    is_early, is_repeated = rows.times <= last, np.zeros(len(old), bool)
    is_repeated[places[rows.times == last]] = True
    early = rows.times[is_early & (rows.times > -np.inf)]
    first, latest = quantile(group, early, 0.5), quantile(group, early, 1)
    if not are_nearly_all(is_repeated[(old.times >= first) & (old.times <= latest)]):
        return old, new
    log.info(f"{group.total(int(is_early.sum())):,} rows are skipped, as the model has them.")
    return old, rows.select(~is_early).merged()
