"""Admission, eviction and expiry."""

import numpy as np
import pytest

import graphmill as gm


def test_a_key_is_admitted_at_its_count():
    table = gm.EmbeddingTable(2, min_count=3)
    assert not table.pull([1, 2, 2]).any()
    table.push([1, 2, 2], np.ones((3, 2)))
    assert (table.statistics()["waiting"], table.statistics()["skipped"]) == (2, 3)
    rows = table.pull([1, 2, 3, 3, 3])
    assert not rows[0].any()
    assert (rows[1:] == gm.EmbeddingTable(2).pull([2, 3, 3, 3])).all()
    assert (list(table), table.statistics()["waiting"]) == ([2, 3], 1)


def test_waiting_keys_are_bounded_under_a_budget_and_frequent_ones_survive():
    table = gm.EmbeddingTable(2, min_count=100, max_rows=10)
    table.pull([2**60] * 96)
    table.pull(np.arange(100_000))
    assert table.statistics()["waiting"] == 1
    table.pull([2**60] * 52)
    assert list(table) == [2**60]


def test_every_occurrence_counts_toward_frequency():
    table = gm.EmbeddingTable(2, max_rows=2, evict_by="frequency", shards=3)
    table.pull([7] * 10)
    for _ in range(9):
        table.pull([8])
    table.pull([9])
    assert list(table) == [7, 9]


def test_recency_is_decided_over_all_shards_with_ties_by_key():
    table = gm.EmbeddingTable(2, max_rows=5, shards=2, shard_by="modulo")
    for keys in ([6, 2, 4, 8], [1], [2], [3, 5]):
        table.pull(keys)
    assert (list(table), table.statistics()["evicted"]) == ([1, 2, 3, 5, 8], 2)


def test_a_batch_larger_than_the_budget_keeps_its_rows_until_the_push():
    table = gm.EmbeddingTable(1, gm.SGD(1.0), max_rows=3, initial_scale=0)
    with pytest.warns(gm.GraphmillWarning, match="budget"):
        table.pull(range(5))
    table.push(range(5), np.ones((5, 1)))
    assert (list(table), table.statistics()["skipped"]) == ([2, 3, 4], 0)
    assert table.pull([0, 4]).tolist() == [[0], [-1]]


@pytest.mark.parametrize("rule", [gm.Adam(), gm.ClickRule(threshold=0)])
def test_a_memory_budget_holds_through_churn(rule):
    table = gm.EmbeddingTable(8, rule, max_memory="8M", min_count=1)
    for start in range(0, 300_000, 10_000):
        keys = np.append(np.arange(100), np.arange(start, start + 10_000))
        table.push(keys, table.pull(keys) + 1)
        assert table.statistics()["bytes"] <= 8 << 20
    assert table.statistics()["bytes"] > 6 << 20
    assert table.contains(range(100)).all()
    assert table.keys()[100:].tolist() == list(range(300_100 - len(table), 300_000))


def test_expiry_and_a_fresh_start_afterwards():
    table = gm.EmbeddingTable(2, expire_after=3)
    first = table.pull([1, 2])
    table.push([1, 2], np.ones((2, 2)))
    for present in ([1, 2], [1, 2], [2]):
        table.pull([2])
        assert list(table) == present
    assert (table.pull(1) == first[0]).all()
    assert (table.state([1])["sum"], table.statistics()["expired"]) == (0, 1)


def test_the_clock_may_wrap():
    table = gm.EmbeddingTable(2, max_rows=3)
    table.local.partition.counters["pulls"] = 2**32 - 3
    for key in (9, 8, 7, 6, 5):
        table.pull([key])
    assert list(table) == [5, 6, 7]
