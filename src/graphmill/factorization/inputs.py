"""Turns what `fit` is given into this rank's ratings.

In a group, files are shared out between the ranks. Data in memory must be the same on all of them.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np

from graphmill.base.arrays import release_freed_memory
from graphmill.base.errors import InputError
from graphmill.distributed.group import Group
from graphmill.factorization.dealing import Part
from graphmill.factorization.factors import Matched
from graphmill.factorization.model import Recommender
from graphmill.factorization.ratings import Ratings, joined_ids, merged_clicks, read_ratings
from graphmill.factorization.split import UserSplit
from graphmill.io.options import ReadOptions
from graphmill.io.parts import names_files


@dataclass(frozen=True, eq=False)
class Inputs:
    split: UserSplit
    ratings: Ratings
    # The ratings, and those that an older model was trained on.
    seen: Ratings
    test: Matched | None
    # The input's users, items, ratings and repeats.
    sizes: dict[str, int]


def read_inputs(
    group: Group,
    source: Any,
    test: Any,
    init: Recommender | None,
    reading: dict[str, Any],
    threads: int | None,
) -> Inputs:
    if group.size > 1:
        kinds = [None if each is None else names_files(each) for each in (source, test)]
        group.check_same({"the kind of data": kinds, "the reading": reading})
    known = None if init is None else (init._users, init._items)

    def read(source: Any, name: str, known: Any) -> Ratings | Part:
        if group.size > 1 and names_files(source):
            return Part(group, source, ReadOptions(**reading), threads, known)
        with group.raise_on_all():
            if not isinstance(source, Ratings):
                source = read_ratings(source, threads=threads, **reading)
            if not len(source):
                raise InputError(f"The {name} is empty. Give it at least one row.")
        if group.size > 1:
            group.check_same({f"the {name}": UserSplit.alone(source).fingerprint(source, threads)})
        return source

    # The test data is the smaller, so a fault in it shows before the long read.
    test = None if test is None else read(test, "test data", None)
    given = read(source, "training data", known)
    if isinstance(given, Part):
        split, ratings = given.deal()
        users = int(np.count_nonzero(np.diff(ratings._indptr)))
        users, count, repeats = group.all_reduce([users, len(ratings), ratings.repeats]).tolist()
        items = int(np.count_nonzero(group.all_reduce(ratings._item_counts)))
    else:
        users, items, count, repeats = given.num_users, given.num_items, len(given), given.repeats
        if known is not None:
            given = given._under(*joined_ids((given._users, given._items), known), threads)
        split = UserSplit.alone(given)
        if group.size > 1:
            split = UserSplit.balanced(group, np.arange(given.num_users + 1), given._indptr)
        ratings = split.own(given)
    seen = ratings
    if init is not None:
        seen = merged_clicks(ratings._users, ratings._items, init._seen, ratings)
    if test is not None:
        test = (
            test.matched(split, ratings) if isinstance(test, Part) else split.matched(test, ratings)
        )
    sizes = {"users": users, "items": items, "ratings": count, "repeats": repeats}
    release_freed_memory()  # the factors would not reuse what reading has freed
    return Inputs(split, ratings, seen, test, sizes)
