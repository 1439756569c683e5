"""Features of two columns together: found where they are planted, and nowhere else."""

import dataclasses

import numpy as np
import pytest

import graphmill as gm
from graphmill.ctr.columns import LogColumns

TRAINER = gm.ClickTrainer(rank=1, epochs=4, learning_rate=0.3, regularization=0.01)


def made(seed, crossed, base=-1):
    """A log and its true logits. A shop may have an effect for each eighth of the prices."""
    effects, random = np.random.default_rng(0).normal(size=(3, 20, 8)), np.random.default_rng(seed)
    (shop, other), price = random.integers(20, size=(2, 12_000)), random.uniform(0, 8, 12_000)
    logits = base + effects[0, shop, 0] + effects[1, other, 0] + price / 8
    logits += crossed * effects[2, shop, price.astype(int)]
    log = {"shop": shop, "price": price, "other": [f"o{each}" for each in other]}
    return log | {"label": random.logistic(size=12_000) < logits}, logits


def crosses_of(model):
    return [{rule.name, other} for rule in model.columns.rules for _, other, _ in rule.crosses]


@pytest.mark.kernels
def test_a_planted_cross_is_found_learned_and_saved(tmp_path):
    (test, logits), model = made(2, True), TRAINER.fit(made(1, True)[0])
    assert crosses_of(model) == [{"shop", "price"}]
    linear = dataclasses.replace(TRAINER, method="lr", rank=None).fit(made(1, True)[0])
    chances, truth = model.predict(test), 1 / (1 + np.exp(-logits))
    assert np.mean((chances - truth) ** 2) < np.mean((linear.predict(test) - truth) ** 2) / 2
    model.save(tmp_path)
    np.testing.assert_array_equal(gm.load(tmp_path).predict(test), chances)
    assert crosses_of(TRAINER.fit(test, init=tmp_path)) == [{"shop", "price"}]


@pytest.mark.parametrize("base", [-1, -6])
def test_effects_that_only_add_up_get_no_cross(base):
    assert crosses_of(TRAINER.fit(made(1, False, base)[0])) == []


def test_a_crossed_columns_importance_is_that_of_shuffling_it():
    model = TRAINER.fit(log := made(1, True)[0])
    for name in ("shop", "price"):
        shuffled = model.evaluate(log | {name: np.roll(log[name], 1)})["logloss"]
        rise = shuffled - model.evaluate(log)["logloss"]
        assert model.importance[name] == pytest.approx(rise, rel=0.15)


@pytest.mark.parametrize("cross", [(0, "nothing", 0), (7, "price", 0), (0, "price", -1)])
def test_a_saved_cross_must_name_features_that_exist(cross):
    columns = TRAINER.fit(made(1, False)[0]).columns
    rules = dataclasses.replace(columns.rules[0], crosses=(cross,)), *columns.rules[1:]
    with pytest.raises((KeyError, ValueError)):
        LogColumns.from_stored(dataclasses.replace(columns, rules=rules).stored())
