"""`PartitionedFeatures`, on real processes over loopback."""

import numpy as np
import pytest

import graphmill as gm

RNG, NODES = np.random.default_rng(0), 500
SEEDS, FEATURES = RNG.integers(NODES, size=333), RNG.random((NODES, 3), np.float32)


def slice_of(group, count):
    """Uneven slices, of which rank 1's is empty."""
    shares = np.array([3, 0, 1, 2][: group.size])
    ends = np.cumsum([0, *shares]) * count // shares.sum()
    return slice(*ends[group.rank : group.rank + 2])


def hot_rows(group, cache_size):
    part = slice_of(group, NODES)
    store = gm.PartitionedFeatures(
        FEATURES[part], group, cache_size=cache_size, cache_by=np.arange(NODES)[part] % 100
    )
    np.testing.assert_array_equal(
        store[SEEDS[: 100 * group.rank]], FEATURES[SEEDS[: 100 * group.rank]]
    )
    return store._hot.tolist()


@pytest.mark.parametrize(
    ("cache_size", "hot"),
    [(0, []), (11, []), (84, [98, 99, 198, 199, 299, 399, 499]), ("1M", list(range(NODES)))],
)
def test_the_most_used_rows_are_on_every_rank(ranks, cache_size, hot):
    assert ranks(3, hot_rows, cache_size) == [hot] * 3


@pytest.mark.parametrize("uses", [[0, 5, 1, np.inf], [-1e300, -0.5, -np.inf, 1e-300], [1, 9, 0, 9]])
def test_the_most_used_rows_are_found_at_any_scale(uses):
    store = gm.PartitionedFeatures(np.zeros((4, 1), np.uint8), None, cache_size=2, cache_by=uses)
    assert store._hot.tolist() == [1, 3]


def test_a_tensors_rows_are_partitioned_without_a_copy():
    import torch

    store = gm.PartitionedFeatures(rows := torch.zeros(4, 2), None)
    rows.share_memory_()[3] = 7
    assert store[[3, 0]].tolist() == [[7, 7], [0, 0]]
