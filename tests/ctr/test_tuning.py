"""What training settles by itself: long logs, logs in order of time, and down-sampled ones."""

import logging

import numpy as np
import pandas as pd
import pytest

import graphmill as gm
from graphmill.ctr import data, tuning
from graphmill.ctr.rows import NO_VALUES, Samples
from tests.ctr.test_rows import LR, wide
from tests.ctr.test_trainer import TRAIN, assert_same


def faint_pairs(rows, seed=0):
    """Many weak pairs, whose vectors the usual penalty holds at zero."""
    random, truth = np.random.default_rng(seed), np.random.default_rng(9).normal(size=(12, 6, 2))
    cells = random.integers(6, size=(12, rows))
    vectors = truth[np.arange(12)[:, None], cells]
    logit = 0.03 * (vectors.sum(0) ** 2 - (vectors**2).sum(0)).sum(1) / 2
    clicked = random.random(rows) < 1 / (1 + np.exp(-logit))
    return {"label": clicked} | {f"id{i} key": each for i, each in enumerate(cells)}


@pytest.fixture
def spooled(monkeypatch):
    """A log of a few thousand rows is just too long for memory."""
    monkeypatch.setattr(data, "_IN_MEMORY", 30_000)
    monkeypatch.setattr("graphmill.ctr.spool._WINDOW_SLABS", 8)


def test_a_log_just_too_long_for_memory_is_as_well_learned_as_a_short_one(request, caplog):
    log, test = faint_pairs(20_000), faint_pairs(20_000, seed=1)
    short = gm.ClickTrainer().fit(log, test)
    request.getfixturevalue("spooled")
    with caplog.at_level(logging.INFO, "graphmill"):
        long = gm.ClickTrainer().fit(log, test)
    usual = gm.ClickTrainer(learning_rate=0.3, regularization=0.01, rank=15).fit(log, test)
    loss = long.scores["test_logloss"]
    assert (
        loss < short.scores["test_logloss"] + 0.002 and loss < usual.scores["test_logloss"] - 0.003
    )
    assert long.settings["rank"] == 31 and "overfit" in long.history[0]
    assert "Chose" in caplog.text and "Training again on all 20,000 rows" in caplog.text


def test_a_tuned_long_log_resumes_to_the_same_model_on_any_threads(spooled, tmp_path):
    log = faint_pairs(4000)
    expected = gm.ClickTrainer(threads=1).fit(log, checkpoint=tmp_path)
    assert_same(gm.ClickTrainer(threads=3).fit(log, checkpoint=tmp_path, resume=True), expected)


@pytest.mark.parametrize(("ids", "has_trials"), [(5, True), (3000, False)])
def test_a_sample_is_tried_only_if_its_features_recur(
    ids, has_trials, spooled, monkeypatch, caplog
):
    monkeypatch.setattr(data, "_TRIAL_CELLS", 15_000)
    monkeypatch.setattr("graphmill.ctr.run._MANY_FEATURES", 1000)
    log = faint_pairs(4000) | {"user": np.random.default_rng(0).integers(ids, size=4000)}
    with caplog.at_level(logging.INFO, "graphmill"):
        model = gm.ClickTrainer(epochs=1).fit(log)
    assert ("Chose" in caplog.text) == has_trials
    assert model.settings["rank"] == (31 if has_trials else 15)


@pytest.mark.parametrize("power", [1.2, 2])
def test_the_features_of_a_log_are_foreseen_from_its_sample(power):
    keys, ones = np.random.default_rng(0).zipf(power, 10**6).astype(np.uint64), np.ones(20_000)
    some = Samples(ones, ones, np.arange(20_001), keys[:20_000], NO_VALUES)
    assert tuning.expected_features(some, 10**6) == pytest.approx(len(np.unique(keys)), rel=0.35)


def test_the_report_shows_the_epochs_and_held_out_rows_of_the_run(tmp_path):
    gm.write_report(model := gm.ClickTrainer(method="lr").fit(TRAIN), page := tmp_path / "a.html")
    kept = np.argmin([epoch["validation_logloss"] for epoch in model.history]) + 1
    assert f"<dt>epochs</dt><dd>{len(model.history)} run, {kept} kept</dd>" in page.read_text()
    assert "<dt>validation</dt><dd>400 rows</dd>" in page.read_text()


# A log in order of time


@pytest.mark.parametrize("streamed", [False, True])
def test_labels_that_are_sorted_are_told_from_labels_that_are_late(streamed, request):
    if streamed:
        request.getfixturevalue("long_logs")
    random, trainer = np.random.default_rng(0), gm.ClickTrainer(order="time", method="lr", epochs=1)
    ad, clicked = random.integers(5, size=8000), random.random(8000) < 0.05
    clicked[6999] = True
    assert trainer.fit({"ad": ad, "clicked": clicked}).rows == 8000
    by_day = np.sort(clicked.reshape(4, -1)).reshape(-1)
    for labels, changes in ((np.sort(clicked), 1), (np.sort(clicked)[::-1], 1), (by_day, 7)):
        with pytest.raises(gm.InputError, match=f"only {changes} time.* sorted by label"):
            trainer.fit({"ad": ad, "clicked": labels.copy()})
    with pytest.raises(gm.InputError, match=r"None of the last 1,000 rows.*not final yet, drop"):
        trainer.fit({"ad": ad, "clicked": clicked & (np.arange(8000) < 7000)})


def test_ending_on_the_latest_rows_does_not_forget_the_others():
    log, test = wide(4000), wide(20_000, seed=1)
    shuffled, in_time = (
        gm.ClickTrainer(order=each).fit(log, test) for each in ("shuffled", "time")
    )
    assert in_time.scores["test_logloss"] < shuffled.scores["test_logloss"] + 0.004


# Down-sampled negatives


def rare_clicks(rows, seed):
    random = np.random.default_rng(seed)
    cells = random.integers(20, size=(12, rows))
    logit = np.random.default_rng(9).normal(0, 0.3, (12, 20))[np.arange(12)[:, None], cells].sum(0)
    clicked = random.random(rows) < 1 / (1 + np.exp(3.5 - logit))
    return pd.DataFrame({"label": clicked} | {f"c{i} key": each for i, each in enumerate(cells)})


def thinned(log):
    return log[log["label"] | (np.arange(len(log)) % 10 == 0)]


def test_a_small_down_sampled_log_is_not_over_predicted():
    test, shares = rare_clicks(20_000, seed=0), []
    for seed in range(1, 5):
        log = rare_clicks(8000, seed)
        found = gm.ClickTrainer(negative_rate=0.1).fit(thinned(log)).evaluate(test)
        assert found["logloss"] < found["base_rate_logloss"]
        shares.append(found["mean_prediction"] / log["label"].mean())
    assert np.mean(shares) == pytest.approx(1, abs=0.04)


def test_a_warm_start_keeps_the_negative_rate_unless_given_another():
    first, second, test = (rare_clicks(30_000, seed) for seed in range(3))
    older = gm.ClickTrainer(method="lr", epochs=3, negative_rate=0.1).fit(thinned(first))
    whole = gm.ClickTrainer(method="lr", epochs=3, negative_rate=1).fit(second, init=older)
    for model, rate in ((LR.fit(thinned(second), init=older), 0.1), (whole, 1)):
        found = model.evaluate(test)
        assert found["mean_prediction"] == pytest.approx(found["base_rate"], rel=0.2)
        assert model.settings["negative_rate"] == rate
