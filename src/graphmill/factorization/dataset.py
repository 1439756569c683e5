"""The ratings that one process trains on, leaves out of rankings, and is scored on."""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from graphmill.base import arrow
from graphmill.base.arrays import Array, read_only
from graphmill.base.errors import InputError
from graphmill.base.rng import rng_key
from graphmill.base.threads import parallel_map
from graphmill.distributed.group import Group
from graphmill.factorization.factors import MatchedRatings
from graphmill.factorization.ratings import Feedback, Ratings
from graphmill.factorization.read import RatingRows, ratings_of, read_rows
from graphmill.graph.csr import row_spans
from graphmill.ids.id_map import IdMap
from graphmill.io.options import ReadOptions
from graphmill.kernels import cpu
from graphmill.training.trainer import FitRequest


@dataclass(frozen=True, eq=False)
class Dataset:
    """Its methods are collective, and answer as one process with all the ratings would."""

    ratings: Ratings
    # All the input, and what an older model was trained on. The model keeps it.
    seen: Ratings
    test: MatchedRatings | None
    # The input's users, items, ratings and repeats.
    sizes: dict[str, int]
    # In a group, the ratings are those of the users from `first_user` on, of `num_users` in all.
    group: Group
    first_user: int
    num_users: int
    validation: Ratings | None = None

    def count(self, ratings: Ratings) -> int:
        return self.group.total(len(ratings))

    def valued_if_any_is(self, ratings: Ratings) -> Ratings:
        """With values if any rank's have them, as when only one rank's clicks repeat."""
        valued = self.group.total(ratings.values is not None)
        return replace(ratings, values=ratings.values_or_ones()) if valued else ratings

    def item_counts(self) -> Array:
        return self.group.all_reduce(self.ratings.item_counts)

    def mean_and_std(self, threads: int | None) -> tuple[float, float]:
        own = self.ratings.mean_and_std(threads) if len(self.ratings) else (0.0, 0.0)
        counts, means, stds = self.group.all_gather(np.array([[len(self.ratings), *own]]))[0].T
        origin = means[counts.argmax()]  # so that equal ratings have a deviation of exactly 0
        shares = counts / counts.sum()
        mean = origin + shares @ (means - origin)
        return float(mean), math.sqrt(shares @ (stds**2 + (means - mean) ** 2))

    def hold_out(self, share: float, seed: int) -> tuple[Ratings, Ratings]:
        """The ranks take turns, since an item's last rating must stay."""
        group, left = self.group, self.item_counts().copy()
        before = int(group.exchange_counts([len(self.ratings)] * group.size)[: group.rank].sum())
        for rank in range(group.size):
            if rank == group.rank:
                parts = self.ratings.hold_out(share, seed, before, left)
            left = group.all_reduce(left, "min")
        return parts

    def fingerprint(self, threads: int | None) -> str:
        total = sum(self.group.all_gather_json(digest(self.ratings, self.first_user, threads)))
        return f"{total % 2**64:016x}"


def quantile(group: Group, values: Array, share: float) -> float:
    """Of all ranks' floats: one of them, or NaN if there is none."""
    if not (count := group.total(len(values))):
        return math.nan
    # With these bits flipped, floats sort as unsigned integers.
    unsigned = np.dtype(f"u{values.itemsize}").type
    keys, sign = values.view(unsigned).copy(), unsigned(1 << 8 * values.itemsize - 1)
    np.invert(keys, keys, where=(is_negative := keys >= sign))
    np.bitwise_or(keys, sign, keys, where=~is_negative)
    key = unsigned(group.kth_smallest(keys, max(1, math.ceil(share * count))))
    return float((key ^ sign if key & sign else ~key).view(values.dtype))


@dataclass(frozen=True)
class ReadPlan:
    """How a trainer wants its data read."""

    threads: int | None
    # What values without a telling name are; None leaves it to their distribution.
    expected: Feedback | None
    # As for `read_rows`.
    timed: bool | None
    # What a model to start from has seen. Its ids are kept.
    older: Ratings | None = None
    # For a checkpoint in format 1, which took all values for ratings, and had one type of id.
    as_format_1: bool = False


def read_dataset(request: FitRequest[Any], plan: ReadPlan) -> Dataset:
    """For one process."""
    test, options, threads = request.test, request.read_options, plan.threads
    # The test data is the smaller, so a fault in it shows before the long read.
    test = None if test is None else opened(test, options, threads, timed=False)
    ratings = opened(request.data, options, threads, plan.timed, plan.as_format_1)
    ratings = as_ratings(ratings, "training data", plan.expected, threads)
    sizes = sizes_of(ratings)
    ratings = ratings.with_ids_of(plan.older, plan.as_format_1, threads)
    if test is not None:
        test = as_ratings(test, "test data", ratings.kind, threads)
        test = MatchedRatings.of(test, ratings.user_map, ratings.item_map)
    return Dataset(ratings, ratings, test, sizes, request.group, 0, ratings.num_users)


def opened(
    source: Any,
    options: dict[str, Any],
    threads: int | None,
    timed: bool | None,
    as_format_1: bool = False,
) -> Ratings | RatingRows:
    if isinstance(source, Ratings):
        return source
    rows = read_rows(source, ReadOptions(**options), threads, timed=timed)
    return rows.as_rated() if as_format_1 else rows


def as_ratings(
    source: Ratings | RatingRows, name: str, expected: Feedback | None, threads: int | None
) -> Ratings:
    ratings = source if isinstance(source, Ratings) else ratings_of(source, expected, threads)
    if not len(ratings):
        raise InputError(f"The {name} is empty. Give it at least one row.")
    return ratings


def sizes_of(ratings: Ratings) -> dict[str, int]:
    sides = {"users": ratings.num_users, "items": ratings.num_items}
    return sides | {"ratings": len(ratings), "repeats": ratings.repeats}


def digest(ratings: Ratings, first_user: int, threads: int | None) -> int:
    """A sum of hashes, so the digests of ranges of users add up to that of all of them."""
    tables = {"users": _id_words(ratings.user_map), "columns": (ratings.indptr, ratings.indices)}
    if ratings.values is not None:
        tables["values"] = ratings.indptr, ratings.values.view(np.int32)
    if ratings.times is not None:
        tables["times"] = ratings.indptr, ratings.times.view(np.int64)
    if first_user == 0:
        tables["items"] = _id_words(ratings.item_map)

    def hash_rows(task: tuple[str, int, int]) -> int:
        name, start, stop = task
        indptr, words = read_only(tables[name][0][start : stop + 1]), read_only(tables[name][1])
        return int(cpu.blocks.digest(rng_key(0, name), first_user + start, indptr, words))

    tasks = [(name, *span) for name in tables for span in row_spans(tables[name][0], 1 << 20)]
    return sum(parallel_map(hash_rows, tasks, threads)) % 2**64


def _id_words(ids: IdMap) -> tuple[Array, Array]:
    """The ids as CSR, with a row of bytes or of 32-bit words for each."""
    if ids.is_text:
        return arrow.to_packed(ids.to_arrow())
    return np.arange(0, 2 * len(ids) + 1, 2), np.ascontiguousarray(ids.array, "i8").view(np.int32)
