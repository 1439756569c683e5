"""Counts and times: how they are told from ratings, added up, and split."""

import collections

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import graphmill as gm

N, DAY = 600, 86_400
RANDOM = np.random.default_rng(0)
PAIRS = dict(zip(("user", "item"), np.divmod(np.arange(N), 20), strict=True))
STARS = RANDOM.choice([1, 2, 3, 4, 5], N, p=[0.06, 0.11, 0.27, 0.34, 0.22])
TAILED = np.ceil(RANDOM.lognormal(1, 1.5, N))
LEANING = RANDOM.choice([1, 2, 3, 4, 5], N, p=[0.6, 0.2, 0.1, 0.06, 0.04])


def rows_of(ratings):
    return sorted(tuple(row.values()) for row in ratings.to_arrow().to_pylist())


@pytest.mark.parametrize(
    ("name", "values", "kind"),
    [
        ("plays", STARS, "counts"),
        ("Quantity", LEANING, "counts"),
        ("hours_played", TAILED / 10, "counts"),
        ("value", TAILED, "counts"),
        ("value", np.ones(N), "counts"),
        ("value", STARS, "ratings"),
        ("value", np.r_[STARS[1:], 99], "ratings"),
        ("value", np.where(STARS == 5, 4, 1), "ratings"),
        ("value", RANDOM.uniform(-10, 10, N), "ratings"),
        ("score", RANDOM.integers(0, 101, N), "ratings"),
        ("rating", LEANING, "ratings"),
    ],
)
def test_counts_are_told_from_ratings_by_name_and_shape(name, values, kind):
    assert gm.read_ratings(PAIRS | {name: values}).kind == kind


@pytest.mark.parametrize(("name", "values"), [("value", LEANING), ("rating", TAILED)])
def test_where_name_and_shape_cannot_tell_it_asks_and_either_answer_works(name, values):
    with pytest.raises(gm.InputError, match="counts or ratings"):
        gm.read_ratings(PAIRS | {name: values})
    for role in ("count", "rating"):
        assert gm.read_ratings(PAIRS | {name: values}, {role: name}).kind == f"{role}s"


def test_a_pair_bought_twice_and_returned_once_adds_up():
    ratings = gm.read_ratings({"user": [1] * 3, "item": [2] * 3, "quantity": [10, 10, -1]})
    assert (ratings.to_scipy().toarray().tolist(), ratings.repeats) == ([[19]], 2)


small = st.integers(0, 4)


@pytest.mark.kernels
@given(st.lists(st.tuples(small, small, st.integers(-3, 9), st.integers(0, 50)), min_size=1))
def test_counts_add_up_and_keep_their_latest_time(rows):
    totals, latest = collections.Counter(), collections.Counter()
    for user, item, count, day in rows:
        totals[user, item] += count
        latest[user, item] = max(latest[user, item], day)
    ratings = gm.read_ratings(pd.DataFrame(rows, columns=["user", "item", "count", "day"]))
    assert ratings.values.tolist() == [totals[pair] for pair in sorted(totals)]
    assert ratings.times.tolist() == [latest[pair] * DAY for pair in sorted(totals)]


@pytest.mark.parametrize(
    "written",
    [
        lambda t: t.strftime("%Y-%m-%d"),
        lambda t: t.strftime("%Y-%m-%dT%H:%M:%SZ"),
        lambda t: t.strftime("%Y%m%d"),
        lambda t: t.as_unit("s").asi8,
        lambda t: t.as_unit("ms").asi8,
        lambda t: t.as_unit("ns").asi8,
    ],
)
def test_a_time_means_the_same_in_every_form(tmp_path, written):
    times = pd.date_range("2023-12-25", periods=N)
    pd.DataFrame(PAIRS | {"timestamp": written(times)}).to_csv(tmp_path / "a.csv", index=False)
    for source in (tmp_path / "a.csv", pd.DataFrame(PAIRS | {"timestamp": times})):
        np.testing.assert_allclose(
            gm.read_ratings(source).times, times.as_unit("s").asi8, atol=1e-3
        )


@pytest.mark.parametrize("stamp", [1_704_067_200, 1_704_067_200_000, 20240101])
def test_zeros_among_times_are_gaps(stamp):
    is_gap = (np.arange(N) < 250) | (np.arange(N) % 10 == 0)
    times = gm.read_ratings(PAIRS | {"timestamp": np.where(is_gap, 0, stamp)}).times
    np.testing.assert_array_equal(times, np.where(is_gap, -np.inf, 1_704_067_200))


def test_the_squared_loss_takes_unnamed_values_for_ratings():
    model = gm.MatrixFactorization(rank=2, loss="squared").fit(PAIRS | {"value": LEANING})
    assert model.mean == pytest.approx(LEANING.mean())


@pytest.fixture(scope="module")
def log():
    """Rows with distinct times, in no order. Many repeat a pair, and user 99 has one."""
    random = np.random.default_rng(1)
    user, item = np.append(random.integers(30, size=999), 99), random.integers(20, size=1000)
    time = pd.to_datetime(1_700_000_000 + 60 * random.permutation(1000), unit="s")
    return pd.DataFrame({"user": user, "item": item, "count": 1 + item % 3, "time": time})


@pytest.mark.parametrize(("by", "share"), [("time", 0.2), ("last", 1), ("last", 3), ("last", 0.25)])
def test_a_split_by_time_parts_the_rows_before_they_are_added_up(log, by, share):
    if by == "time":
        held = log.time.rank() > 800
    else:
        times = log.groupby("user").time
        size, from_last = times.transform("size"), times.rank(ascending=False)
        held = (from_last <= (share if share >= 1 else np.rint(size * share))) & (from_last < size)
    for part, rows in zip(
        gm.read_ratings(log).split(share, by=by), (log[~held], log[held]), strict=True
    ):
        assert rows_of(part) == sorted(rows.itertuples(index=False, name=None))
        totals = rows.groupby(["user", "item"])["count"].sum()
        assert part.values.tolist() == totals.tolist()


def test_a_split_by_time_needs_several_times(log):
    with pytest.raises(gm.InputError, match="needs times"):
        gm.read_ratings(PAIRS).split(by="time")
    with pytest.raises(gm.InputError, match="all have one time"):
        gm.read_ratings(log.assign(time=log.time[0])).split(by="time")


def test_steams_hours_are_counts(data):
    assert gm.read_ratings(data / "steam/steam-200k.csv.gz").kind == "counts"
