import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from graphmill import InputError
from graphmill.scoring.shortlist import Shortlist
from graphmill.scoring.top_k import inverse_norms, top_k


def sorted_by_numpy(scores, k):
    order = np.argsort(-scores, axis=1, kind="stable")[:, :k]
    best = np.take_along_axis(scores, order, 1)
    return np.where(best > -np.inf, order, -1), best


@pytest.mark.kernels
@given(
    queries=st.sampled_from([1, 2, 16, 17, 300]),
    count=st.sampled_from([1, 5, 6, 7, 193, 2500]),
    dim=st.sampled_from([1, 3, 16, 21]),
    k=st.sampled_from([1, 2, 10, 400]),
    padding=st.sampled_from([0, 11]),
    adjusted=st.booleans(),
    threads=st.sampled_from([1, 2, 7]),
)
def test_equals_a_full_sort_ties_included(queries, count, dim, k, padding, adjusted, threads):
    random = np.random.default_rng(queries * count)
    # Small integers make every sum exact, and ties common.
    asked = random.integers(-3, 4, (queries, dim)).astype(np.float32)
    rows = random.integers(-3, 4, (count, dim + padding)).astype(np.float32)[:, :dim]
    scores, options = asked @ rows.T, {}
    if adjusted:
        scale, bias = random.integers(0, 4, (2, count)).astype(np.float32)
        bias[::9] = -np.inf
        hidden = random.random(scores.shape) < 0.3
        scores = np.where(hidden, -np.inf, scores * scale + bias)
        unsorted = np.concatenate([np.flatnonzero(row)[::-1] for row in hidden])
        indptr = np.append(0, hidden.sum(axis=1).cumsum())
        options = {"scale": scale, "bias": bias, "excluded": (indptr, unsorted)}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            "graphmill.scoring.top_k._TASK_WORK", 1
        )  # so that the candidates come in several pieces
        found, best = top_k(asked, rows, k, threads=threads, **options)
    expected, expected_best = sorted_by_numpy(scores, k)
    np.testing.assert_array_equal(found, expected)
    np.testing.assert_array_equal(best, expected_best)


@pytest.mark.kernels
@pytest.mark.parametrize("queries", [1, 3])
def test_any_memory_layout_is_taken_and_nan_is_never_an_answer(queries):
    rows = np.asfortranarray([[np.nan, 0], [1, 0], [3, 0], [2, 0]])[::-1]
    found, _ = top_k(np.ones((queries, 2)), rows, 4)
    assert found.tolist() == [[1, 0, 2, -1]] * queries


def test_nothing_to_search_gives_empty_answers():
    assert top_k(np.ones((2, 3)), np.ones((0, 3)), 5)[0].shape == (2, 0)
    assert top_k(np.ones((0, 3)), np.ones((9, 3)), 5)[0].shape == (0, 5)


@pytest.mark.parametrize("k", [0, -1, 2.5, "3", True])
def test_k_must_be_a_count(k):
    with pytest.raises(InputError, match="whole number above 0"):
        top_k(np.ones((1, 2)), np.ones((3, 2)), k)


def test_queries_must_be_as_wide_as_the_vectors():
    with pytest.raises(InputError, match="do not fit"):
        top_k(np.ones((2, 5)), np.ones((3, 2)), 1)


def test_norms_survive_zeros_and_values_whose_squares_overflow():
    rows = np.array([[3, 4], [0, 0], [3e30, 4e30]], np.float32)
    np.testing.assert_allclose(inverse_norms(rows), [0.2, 0, 2e-31], rtol=1e-6)


@pytest.mark.kernels
@pytest.mark.parametrize("k", [1, 10, 3000])
def test_a_shortlist_gives_the_answers_of_the_whole_search(k):
    random = np.random.default_rng(0)
    lengths = random.permutation(np.arange(1, 5001) ** -0.8)
    candidates = (random.normal(size=(5000, 8)) * lengths[:, None]).astype(np.float32)
    queries = random.normal(size=(200, 8)).astype(np.float32)
    bias = random.uniform(0, 1e-3, 5000).astype(np.float32)
    shortlist = Shortlist.of(candidates, bias, queries)
    # Some queries may have none of the long candidates, and one is all zeros.
    unwanted = random.random((200, 5000)) < np.where(
        lengths > 0.002, np.linspace(0, 1.2, 200)[:, None], 0.01
    )
    queries[5], bias[::7] = 0, -np.inf
    excluded = np.append(0, np.cumsum(unwanted.sum(1))), np.nonzero(unwanted)[1]
    dense = np.where(unwanted, -np.inf, queries @ candidates.T + bias)
    found, scores = shortlist.top_k(queries, k, bias, excluded, None)
    assert not np.isin(found, shortlist.indices).all()
    np.testing.assert_allclose(scores, -np.sort(-dense)[:, :k], atol=1e-6)
    listed = np.where(found < 0, -np.inf, np.take_along_axis(dense, found, 1))
    np.testing.assert_allclose(listed, scores, atol=1e-6)
    for row, query in enumerate(queries):
        best, values = shortlist.top_k_of_one(query, k, bias, np.flatnonzero(unwanted[row]), None)
        np.testing.assert_allclose(values, scores[row, found[row] >= 0], atol=1e-6)
        np.testing.assert_allclose(values, dense[row, best], atol=1e-6)


def test_candidates_of_one_length_get_no_shortlist():
    vectors = np.random.default_rng(0).normal(size=(5000, 32)).astype(np.float32)
    assert Shortlist.of(vectors, np.zeros(5000, np.float32), vectors) is None
