"""Every rule beside a plain NumPy one, in float64, a key at a time."""

import numpy as np
import pytest

import graphmill as gm

pytestmark = pytest.mark.kernels


def sgd(rule, w, g, state):
    return w - rule.learning_rate * (g + rule.weight_decay * w)


def adagrad(rule, w, g, state):
    g = g + rule.weight_decay * w
    state["sum"] = state.get("sum", 0) + np.mean(g * g)
    return w - rule.learning_rate * g / (np.sqrt(state["sum"]) + rule.epsilon)


def adam(rule, w, g, state):
    g = g + rule.weight_decay * w
    t = state["steps"] = state.get("steps", 0) + 1
    m = state["mean"] = rule.beta1 * state.get("mean", 0) + (1 - rule.beta1) * g
    v = state["square"] = rule.beta2 * state.get("square", 0) + (1 - rule.beta2) * g * g
    unbiased = m / (1 - rule.beta1**t), v / (1 - rule.beta2**t)
    return w - rule.learning_rate * unbiased[0] / (np.sqrt(unbiased[1]) + rule.epsilon)


def ftrl(rule, w, g, state):
    before = state.get("sum", 0)
    n = state["sum"] = before + g * g
    sigma = (np.sqrt(n) - np.sqrt(before)) / rule.learning_rate
    z = state["linear"] = state.get("linear", 0) + g - sigma * w
    curvature = (rule.beta + np.sqrt(n)) / rule.learning_rate + rule.l2
    return np.where(abs(z) <= rule.l1, 0, -(z - np.sign(z) * rule.l1) / curvature)


RULES = {
    "sgd": (gm.SGD(0.1, weight_decay=0.01), sgd),
    "adagrad": (gm.Adagrad(0.1, weight_decay=0.01), adagrad),
    "adam": (gm.Adam(0.01, weight_decay=0.01), adam),
    "ftrl": (gm.FTRL(0.1, l1=0.5, l2=0.2), ftrl),
}


@pytest.mark.parametrize("dim", [1, 7, 16, 37])
@pytest.mark.parametrize("name", RULES)
def test_rule_equals_numpy(name, dim):
    (rule, step), random = RULES[name], np.random.default_rng(dim)
    table = gm.EmbeddingTable(dim, rule, shards=3, initial_scale=0.5)
    expected = table.pull(np.arange(30)).astype(np.float64)
    states = [{} for _ in expected]
    for _ in range(8):
        keys = random.integers(0, 29, 60)
        gradients = random.standard_normal((60, dim)).astype(np.float32)
        table.push(keys, gradients)
        for key in set(keys):
            summed = gradients[keys == key].sum(axis=0, dtype=np.float64)
            expected[key] = step(rule, expected[key], summed, states[key])
    np.testing.assert_allclose(table.pull(np.arange(30)), expected, atol=2e-5, rtol=1e-4)
    found = table.state(np.arange(29))
    assert found.keys() == states[0].keys()
    for field, values in found.items():
        np.testing.assert_allclose(values, [each[field] for each in states[:29]], 1e-4, 1e-4)


class HeterPS:
    """The click rule as HeterPS describes it. A new vector's values come from the table."""

    def __init__(self, rows):
        self.rows = rows.astype(np.float64)
        self.has_vector = rows[:, 1:].any(axis=1)
        self.show, self.click, self.weight_sum, self.vector_sum = np.zeros((4, len(rows)))

    def push(self, keys, gradients, show, click):
        earned = []
        for key in sorted(set(keys)):
            mine = keys == key
            self.show[key] += show[mine].sum()
            self.click[key] += click[mine].sum()
            g = gradients[mine].sum(axis=0) / show[mine].sum()
            self._step(key, slice(0, 1), g, self.weight_sum)
            if self.has_vector[key]:
                self._step(key, slice(1, None), g, self.vector_sum)
            elif 0.1 * (self.show[key] - self.click[key]) + self.click[key] >= 10:
                self.has_vector[key] = True
                earned.append(key)
        return earned

    def _step(self, key, part, g, sums):
        moved = self.rows[key, part] - 0.05 * np.sqrt(3 / (3 + sums[key])) * g[part]
        self.rows[key, part] = moved.clip(-10, 10)
        sums[key] += np.mean(g[part] ** 2)

    def check(self, table):
        keys = np.arange(len(self.rows))
        np.testing.assert_allclose(table.pull(keys), self.rows, atol=1e-5, rtol=1e-5)
        for name in ("show", "click", "weight_sum", "vector_sum", "has_vector"):
            np.testing.assert_allclose(table.state(keys)[name], getattr(self, name), 1e-5, 1e-8)


def test_heterps_own_scenario():
    table = gm.EmbeddingTable(9, gm.ClickRule(), shards=3, shard_by="modulo")
    rows = np.arange(10)[:, None] * 0.5 + np.arange(1, 10) * 0.01
    table.assign(range(10), rows)
    assert [table.keys(s).tolist() for s in range(3)] == [[0, 3, 6, 9], [1, 4, 7], [2, 5, 8]]
    assert table.statistics()["rows_per_shard"] == [4, 3, 3]
    np.testing.assert_allclose(table.pull([2, 3, 9, 1, 6]), rows[[2, 3, 9, 1, 6]], rtol=1e-6)

    keys, gradients = np.array([2, 3, 9, 1, 3]), np.arange(45.0).reshape(5, 9) / 10
    show, click = np.array([1, 2, 3, 4, 5]), np.array([0, 1, 1, 2, 3])
    table.push(keys, gradients, show=show, click=click, slot=[20, 30, 90, 10, 30])
    (reference := HeterPS(rows)).push(keys, gradients, show, click)
    reference.check(table)
    assert table.state([1, 2, 3, 9, 0])["slot"].tolist() == [10, 20, 30, 90, 0]


@pytest.mark.parametrize("dim", [2, 9, 20])
def test_click_rule_makes_a_vector_past_the_threshold_and_clamps(dim):
    table, random = gm.EmbeddingTable(dim, gm.ClickRule()), np.random.default_rng(0)
    reference, empty = HeterPS(table.pull(range(20))), table.statistics()["bytes"]
    assert not reference.rows.any()
    for _ in range(12):
        keys = random.geometric(0.2, 30) % 20
        gradients, show = random.standard_normal((30, dim)), random.integers(1, 4, 30)
        gradients[keys == 1] *= 1e4
        click = random.integers(0, 2, 30)
        table.push(keys, gradients, show=show, click=click)
        for key in reference.push(keys, gradients, show, click):
            reference.rows[key, 1:] = vector = table.pull(key)[1:]
            assert ((vector > 0) & (vector <= 1e-4)).all()
        reference.check(table)
    vectors = reference.has_vector.sum()
    assert 2 < vectors < 15
    assert table.statistics()["bytes"] - empty == vectors * (dim - 1) * 4


def test_click_rule_clamps_and_survives_no_shows():
    table = gm.EmbeddingTable(3, gm.ClickRule())
    table.assign([1], [[1, 1, 1]])
    table.push([1], [[1e4, -1e4, 0]], show=0)
    assert table.pull(1).tolist() == [-10, 10, 1]


@pytest.mark.parametrize("rule", [gm.SGD(1e9), gm.Adagrad(1e9), gm.Adam(1e9), gm.FTRL(1e9, 0)])
def test_extreme_steps_stay_finite(rule):
    table = gm.EmbeddingTable(3, rule)
    table.pull([1])
    for size in (0, 1e-30, *[1e19] * 5, -1e19, 0):
        table.push([1], [[size, -size, 0]])
    assert all(np.isfinite(each).all() for each in (table.pull(1), *table.state([1]).values()))


def test_float16_keeps_steps_smaller_than_its_precision():
    table = gm.EmbeddingTable(21, gm.SGD(1.0), dtype="float16")
    keys = np.arange(50)
    table.assign(keys, np.ones((50, 21)))
    table.push(keys, np.zeros((50, 21)))
    assert (table.pull(keys) == 1).all()
    for _ in range(200):  # rounding to nearest would stay at 1
        table.push(keys, np.full((50, 21), -1e-4))
    rows = table.pull(keys)
    assert (rows == rows.astype(np.float16)).all()
    np.testing.assert_allclose(rows.mean(axis=0), 1.02, atol=0.003)
    table.push([0], np.full((1, 21), -1e9))
    assert (table.pull(0) == 65504).all()


def test_a_click_rule_may_not_outgrow_float16():
    with pytest.raises(gm.InputError, match="at most 65504"):
        gm.EmbeddingTable(4, gm.ClickRule(limit=1e6), dtype="float16")


def test_the_learning_rate_may_change_but_not_the_rule():
    table = gm.EmbeddingTable(1, gm.Adagrad(1.0), initial_scale=0)
    table.push([5], table.pull([5]) + 3)
    table.optimizer = gm.Adagrad(0.5)
    table.push([5], [[4]])
    assert table.pull(5)[0] == pytest.approx(-1 - 0.5 * 4 / 5)
    with pytest.raises(gm.InputError, match="Adagrad"):
        table.optimizer = gm.Adam()
