"""Random histories of calls, on a table and on a dict that follows the manual."""

import shutil
import tempfile
import warnings
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    rule,
    run_state_machine_as_test,
)

import graphmill as gm

KEYS = st.lists(st.sampled_from([*range(14), 2**63, 2**64 - 1]), max_size=10) | st.builds(
    lambda start, count: list(range(start, start + count)), st.integers(0, 200), st.integers(0, 90)
)


@dataclass
class Row:
    values: np.ndarray
    last_used: int
    uses: int = 0
    sum: float = 0.0


class TableAndDict(RuleBasedStateMachine):
    folder = None

    @initialize(
        max_rows=st.sampled_from([None, 6, 50]),
        evict_by=st.sampled_from(["recency", "frequency"]),
        min_count=st.sampled_from([1, 1, 2]),
        expire_after=st.sampled_from([None, None, 4]),
    )
    def start(self, **given):
        self.table, self.given = gm.EmbeddingTable(3, gm.Adagrad(0.5), **given), given
        self.fresh = gm.EmbeddingTable(3)
        self.rows, self.waiting, self.clock, self.skipped = {}, Counter(), 0, 0
        self.folder, self.saved = Path(tempfile.mkdtemp()), False

    def teardown(self):
        if self.folder:
            shutil.rmtree(self.folder)

    def evict(self, spared=()):
        score = "uses" if self.given["evict_by"] == "frequency" else "last_used"
        ranked = sorted((getattr(row, score), key) for key, row in self.rows.items())
        excess = max(len(self.rows) - (self.given["max_rows"] or 10**9), 0)
        for key in [key for _, key in ranked if key not in spared][:excess]:
            del self.rows[key]

    def values(self, keys):
        rows = [self.rows[key].values if key in self.rows else np.zeros(3) for key in keys]
        return np.reshape(rows, (-1, 3))

    @rule(keys=KEYS)
    def pull(self, keys):
        self.clock += 1
        for key, count in Counter(keys).items():
            if key not in self.rows:
                self.waiting[key] += count
                if self.waiting[key] < self.given["min_count"]:
                    continue
                self.rows[key], count = Row(self.fresh.pull(key), 0), self.waiting.pop(key)
            self.rows[key].last_used = self.clock
            self.rows[key].uses += count
        oldest = self.clock - (self.given["expire_after"] or 10**9)
        self.rows = {key: row for key, row in self.rows.items() if row.last_used > oldest}
        self.evict(spared=keys)
        with warnings.catch_warnings(action="ignore"):
            np.testing.assert_allclose(self.table.pull(keys), self.values(keys), atol=1e-4)

    @rule(keys=KEYS, seed=st.integers(0, 99))
    def push(self, keys, seed):
        gradients = np.random.default_rng(seed).standard_normal((len(keys), 3))
        self.table.push(keys, gradients)
        self.skipped += sum(key not in self.rows for key in keys)
        for key in self.rows.keys() & keys:
            row, summed = self.rows[key], gradients[[each == key for each in keys]].sum(axis=0)
            row.sum += np.mean(summed**2)
            row.values = row.values - 0.5 * summed / np.sqrt(row.sum)
        self.evict()

    @rule(keys=KEYS, seed=st.integers(0, 99))
    def assign(self, keys, seed):
        values = np.random.default_rng(seed).standard_normal((len(keys), 3))
        self.table.assign(keys, values)
        self.clock += 1
        for key, each in zip(keys, values, strict=True):
            row = self.rows.setdefault(key, Row(each, 0))
            row.values, row.last_used = each, self.clock
            del self.waiting[key]
        self.evict()

    @rule(keys=KEYS)
    def remove(self, keys):
        assert self.table.remove(keys) == len(self.rows.keys() & keys)
        for key in keys:
            self.rows.pop(key, None)
            del self.waiting[key]

    @rule(delta=st.booleans(), reopen=st.booleans(), shards=st.sampled_from([1, 1, 1, 5]))
    def save(self, delta, reopen, shards):
        self.table.save(self.folder, delta=delta and self.saved)
        self.saved = True
        if reopen:
            self.table = gm.load(self.folder, shards=shards)
            self.evict()

    @invariant()
    def agree(self):
        keys, statistics = sorted(self.rows), self.table.statistics()
        assert list(self.table) == keys
        np.testing.assert_allclose(self.table.pull(keys, False), self.values(keys), atol=1e-4)
        sums = [self.rows[key].sum for key in keys]
        np.testing.assert_allclose(self.table.state(keys)["sum"], sums, rtol=1e-4, atol=1e-6)
        assert (statistics["skipped"], statistics["waiting"]) == (self.skipped, len(self.waiting))


@pytest.mark.kernels
def test_a_table_agrees_with_a_dict(monkeypatch):
    monkeypatch.setattr("os.fsync", lambda file: None)  # hundreds of saves, none of them precious
    run_state_machine_as_test(
        TableAndDict, settings=settings(max_examples=50, stateful_step_count=40)
    )
