"""Joins new rows to those that a model was trained on, so that an update forgets nothing."""

from dataclasses import replace

import numpy as np

from graphmill.factorization.baselines import latest_time
from graphmill.factorization.dataset import Dataset
from graphmill.factorization.model import Recommender
from graphmill.factorization.ratings import Ratings, joined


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
        old, new = _without_overlap(data, old, new)
    if old.times is None:
        new = replace(new, times=None, log=None)
    elif new.times is None:
        new = replace(new, times=np.full(len(new), latest_time(data.group, old.times)))
    both = data.alike(joined(new.user_map, new.item_map, [old, new.rows()], kind, threads))
    return replace(data, ratings=both, seen=both), changed


def _without_overlap(data: Dataset, old: Ratings, new: Ratings) -> tuple[Ratings, Ratings]:
    """A nightly export may well be the whole log again, or its last month."""
    rows = new.rows()
    if old.times is not None and rows.times is not None:
        places = rows.places_in(old)
        is_later = places < 0
        is_later[~is_later] = rows.times[~is_later] > old.times[places[~is_later]]
        return old, rows.select(is_later).merged()
    is_again = old.places_in(new) >= 0
    if 2 * data.group.total(int(is_again.sum())) > data.count(old):
        return old.select(~is_again), new
    return old, new
