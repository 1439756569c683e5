import warnings

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import sparse

import graphmill as gm


def as_dict(ratings):
    matrix = ratings.to_scipy().tocoo()
    pairs = zip(
        ratings.user_ids[matrix.row].tolist(), ratings.item_ids[matrix.col].tolist(), strict=True
    )
    return dict(zip(pairs, matrix.data.tolist(), strict=True))


@pytest.mark.kernels
@given(st.lists(st.tuples(st.integers(-3, 5), st.integers(0, 4), st.integers(-9, 9)), min_size=1))
def test_a_repeated_pair_keeps_its_last_value_and_is_reported(rows):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        ratings = gm.read_ratings(tuple(np.array(rows).T))
    expected = {(user, item): value for user, item, value in rows}
    assert as_dict(ratings) == expected
    assert ratings.repeats == len(rows) - len(expected)
    assert len(caught) == (ratings.repeats > 0)


def test_the_last_value_wins_across_buckets_and_threads():
    random = np.random.default_rng(0)
    user, item = random.integers(0, 700, (2, 300_000))
    value = np.arange(len(user), dtype=np.float32) + 1
    with pytest.warns(gm.GraphmillWarning, match="keeps its last rating"):
        ratings = gm.read_ratings((user, item, value), threads=3)
    expected = np.zeros((700, 700), np.float32)
    np.maximum.at(expected, (user, item), value)
    np.testing.assert_array_equal(ratings.to_scipy().toarray(), expected)


def test_files_frames_and_parts_agree(tmp_path):
    expected = {("ann", "007"): -1.5, ("ann", "7"): 0.0, ("bo b", "7"): 4.0}
    frame = pd.DataFrame(
        [(*pair, x) for pair, x in expected.items()], columns=["user", "item", "rating"]
    )
    frame[["rating", "item", "user"]].to_csv(tmp_path / "whole.csv", index=False)
    (tmp_path / "parts").mkdir()
    frame[:2].to_csv(tmp_path / "parts" / "part-0.csv", index=False)
    frame[2:].to_csv(tmp_path / "parts" / "part-1.csv", index=False)
    for source in (frame, tmp_path / "whole.csv", tmp_path / "parts"):
        assert as_dict(gm.read_ratings(source)) == expected


def test_a_matrix_keeps_its_indices_and_stored_zeros():
    matrix = sparse.csr_array(([2.0, 0.0, -1.0], ([0, 2, 2], [4, 1, 4])), shape=(4, 6))
    assert as_dict(gm.read_ratings(matrix)) == {(0, 4): 2.0, (2, 1): 0.0, (2, 4): -1.0}


def test_the_callers_arrays_are_neither_changed_nor_kept():
    columns = np.int32([5, 6]), np.int32([8, 9]), np.float32([1, 2])
    ratings = gm.read_ratings(columns)
    assert [each.tolist() for each in columns] == [[5, 6], [8, 9], [1, 2]]
    for each in columns:
        each[:] = 99
    assert as_dict(ratings) == {(5, 8): 1, (6, 9): 2}


def test_two_columns_are_clicks_and_repeat_without_a_warning():
    ratings = gm.read_ratings((["a", "a", "b"], ["x", "x", "y"]))
    assert (repr(ratings), ratings.repeats) == ("<Ratings: 2 users, 2 items, 2 clicks>", 1)


@pytest.mark.parametrize("value", ["four", "nan", "inf", "1e60"])
def test_a_bad_rating_names_its_line(tmp_path, value):
    path = tmp_path / "ratings.csv"
    path.write_text(f"user,item,rating\n1,1,3\n1,2,4\n2,1,{value}\n")
    with pytest.raises(gm.InputError, match="line 4"):
        gm.read_ratings(path)
    with pytest.warns(gm.GraphmillWarning, match="bad rows? skipped"):
        assert len(gm.read_ratings(path, skip_bad_rows=True)) == 2


@pytest.mark.parametrize("source", [([1, 2], [2, 2], [1, np.nan]), sparse.csr_array((3, 4))])
def test_nothing_to_learn_from_is_refused(source):
    with pytest.raises(gm.InputError):
        gm.read_ratings(source)


@pytest.mark.kernels
def test_a_split_parts_the_ratings_and_leaves_nobody_without_one():
    random = np.random.default_rng(0)
    user, item = np.divmod(random.choice(3000 * 1500, 8000, replace=False), 1500)
    ratings = gm.read_ratings((user, item, random.normal(size=8000)))
    kept, held = ratings.split(0.2)
    assert len(kept) + len(held) == len(ratings)
    assert as_dict(kept) | as_dict(held) == as_dict(ratings)
    assert 0.15 < len(held) / len(ratings) < 0.21
    for part in (kept, held):
        assert all(abs(part.to_scipy()).sum(axis).min() > 0 for axis in (0, 1))
    assert as_dict(held) == as_dict(ratings.split(0.2)[1]) != as_dict(ratings.split(0.2, seed=1)[1])
    with pytest.raises(gm.InputError, match="between 0 and 1"):
        ratings.split(20)


@pytest.mark.parametrize(
    ("name", "count", "mean"),
    [
        ("ml-100k/u.data", 100_000, 3.52986),
        ("ml-latest-small/ratings.csv.gz", 100_836, 3.50156),
        ("ml-1m-head/ratings.dat.gz", 50_440, None),
        ("libmf-demo/binary_matrix.te.txt", None, None),
        ("netflix-format/mv_0000001.txt", 5, None),
    ],
)
def test_public_files(data, name, count, mean):
    values = gm.read_ratings(data / name).to_scipy().data
    assert len(values) == (count or len((data / name).read_text().splitlines()))
    assert -1 <= values.min() < values.max() <= 5
    assert mean is None or values.mean() == pytest.approx(mean, abs=1e-4)


def test_a_split_that_holds_nothing_out_is_refused():
    with pytest.raises(gm.InputError, match="holds out none of these 2 ratings"):
        gm.read_ratings(([1, 2], [1, 2], [4, 5])).split(0.5)
