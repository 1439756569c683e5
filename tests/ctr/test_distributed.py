"""Click models on several ranks."""

import json
import subprocess
import sys

import numpy as np
import pytest

import graphmill as gm
from tests.ctr.test_tuning import rare_clicks


def write_log(path, rows, seed):
    random = np.random.default_rng(seed)
    user, item = random.integers(0, 20, (2, rows))
    clicked = (user % 2 == item % 2) ^ (random.random(rows) < 0.1)
    np.savetxt(
        path, np.stack([clicked, user, item], 1), "%d", ",", header="label,user,item", comments=""
    )
    return path


def click_training(group, log, test, folder, epochs, in_memory):
    from graphmill.ctr import data

    usual, data._IN_MEMORY = data._IN_MEMORY, in_memory
    try:
        trainer = gm.ClickTrainer(epochs=epochs, validation=0.1, batch_size=64, group=group)
        model = trainer.fit(log, test, checkpoint=folder, resume=True)
    finally:
        data._IN_MEMORY = usual
    alone = model.evaluate(test)["auc"]  # no longer collective
    return model.scores["test_auc"], alone, model.rows, len(model.table), len(model.history)


@pytest.mark.parametrize("in_memory", [10**6, 1000])
def test_click_training_resumes_on_another_number_of_ranks(ranks, in_memory, tmp_path):
    files = write_log(tmp_path / "a.csv", 3001, 0), write_log(tmp_path / "b.csv", 1000, 1)
    ranks(3, click_training, *files, tmp_path / "checkpoints", 2, in_memory)
    first, second = ranks(2, click_training, *files, tmp_path / "checkpoints", 4, in_memory)
    assert first == second
    assert first[0] == first[1] > 0.87
    assert first[2:] == (3001, 20 + 20 + 20 * 20, 4)  # user and item are crossed


def training_on_parts(group, log, test, in_memory):
    from graphmill.ctr import data, spool

    usual = data._IN_MEMORY, spool._WINDOW_SLABS
    data._IN_MEMORY, spool._WINDOW_SLABS = in_memory, 4
    try:
        return gm.ClickTrainer(method="lr", epochs=2, group=group).fit(log, test).scores
    finally:
        data._IN_MEMORY, spool._WINDOW_SLABS = usual


@pytest.mark.parametrize("in_memory", [10**6, 10_000])
def test_ranks_that_each_hold_one_label_learn_the_shuffled_model(ranks, in_memory, tmp_path):
    log, test = rare_clicks(12_000, seed=0), rare_clicks(12_000, seed=1)
    for label, part in log.groupby("label"):
        part.to_parquet(tmp_path / f"part-{label}.parquet", index=False)
    test.to_csv(path := tmp_path / "test.csv", index=False)
    expected = gm.ClickTrainer(method="lr", epochs=2).fit(log, test).scores
    found, _ = ranks(2, training_on_parts, str(tmp_path / "part-*"), path, in_memory)
    assert found["test_logloss"] == pytest.approx(expected["test_logloss"], abs=0.002)
    assert found["train_auc"] == pytest.approx(expected["train_auc"], abs=0.04)


def training_in_time(group, log):
    with pytest.raises(gm.InputError) as caught:
        gm.ClickTrainer(order="time", group=group).fit(log)
    return str(caught.value)


def test_ranks_refuse_a_log_in_order_of_time(ranks, tmp_path):
    said = ranks(2, training_in_time, write_log(tmp_path / "a.csv", 3001, 0))
    assert all("order='time' needs one process" in each for each in said)


def test_the_command_with_workers(tmp_path):
    pytest.importorskip("torch")
    log, test = write_log(tmp_path / "a.csv", 3001, 0), write_log(tmp_path / "b.csv", 1000, 1)
    words = ["ctr", log, "--test", test, "--workers", "2", "-o", tmp_path / "m", "--json"]
    ran = subprocess.run(
        [sys.executable, "-m", "graphmill", *words], capture_output=True, text=True, timeout=90
    )
    assert ran.returncode == 0, ran.stderr
    assert ran.stderr.count("3,001 rows,") == ran.stderr.count("Training again") == 1
    assert (
        json.loads(ran.stdout)["test_auc"] == gm.load(tmp_path / "m").evaluate(test)["auc"] > 0.87
    )
