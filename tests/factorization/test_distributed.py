"""Factorisation by several real processes, against one process and against NumPy."""

import json
import subprocess
import sys
import time
import warnings

import numpy as np
import pytest

import graphmill as gm
from graphmill.factorization.cpu import CpuFactorization
from graphmill.factorization.dataset import ReadPlan
from graphmill.factorization.distributed_ratings import read_shard
from graphmill.training.trainer import FitRequest


def trainer(**settings):
    return gm.MatrixFactorization(**{"rank": 8, "threads": 1} | settings)


def fit(group, settings, *data, **options):
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*repeat a user")
        return trainer(group=group, **settings).fit(*data, **options)


def fit_with(group, settings, data, options):
    return fit(group, settings, *data, **options)


def written(folder, columns, parts=1, prefix=""):
    """A folder of CSV parts. With a prefix, the users' ids are text."""
    folder.mkdir()
    lines = [prefix + ",".join(map(str, row)) + "\n" for row in zip(*columns, strict=True)]
    header = ",".join(["user", "item", "rating"][: len(columns)]) + "\n"
    for part, rows in enumerate(np.array_split(lines, parts)):
        (folder / f"part-{part:02}.csv").write_text(header + "".join(rows))
    return folder


def numbers(model):
    parts = model.user_factors, model.item_factors, model.user_biases, model.item_biases
    return np.concatenate([part.ravel() for part in parts])


def test_ranks_find_the_planted_model_and_save_it_in_parts(ranks, planted, tmp_path):
    train, test = planted
    cold = [
        np.append(column, more)
        for column, more in zip(test, ([999, 5], [5, 999], [3, 3]), strict=True)
    ]
    data = written(tmp_path / "train", train, 13), written(tmp_path / "test", cold)
    settings = {"epochs": 12}
    histories = ranks(3, fit_with, settings, data, {"save_to": tmp_path / "model"})
    model, alone = gm.load(tmp_path / "model"), fit(None, settings, *data)
    assert histories[0] == histories[2] == model.history
    assert [epoch["samples"] for epoch in model.history] == [40_000] * 12
    assert all({"train", "wait"} <= {*each} for each in model.history[0]["phases_by_rank"])
    assert len(list((tmp_path / "model").glob("user_factors.*"))) == 3
    assert model.scores["test_rmse_warm"] == pytest.approx(alone.scores["test_rmse_warm"], abs=0.03)
    assert (model.scores["test_pairs"], model.scores["test_cold_pairs"]) == (4002, 2)
    for name, (user, item, rating) in {"train": train, "test": cold}.items():
        rmse = np.sqrt(np.mean((model.predict(user, item) - rating) ** 2))
        assert model.scores[f"{name}_rmse"] == pytest.approx(rmse, rel=1e-4)
    assert (model.seen.to_scipy() != alone.seen.to_scipy()).nnz == 0


def ids_of_model(group, path):
    trainer = gm.MatrixFactorization(rank=2, epochs=1, group=group)
    model = trainer.fit(path)
    return model.user_ids.tolist(), model.item_ids.tolist()


def test_users_and_items_each_keep_their_type_of_id(ranks, tmp_path):
    (path := tmp_path / "ratings").write_text("user,item,rating\nann,11,4\nbob,2,5\n")
    assert ranks(2, ids_of_model, path) == [(["ann", "bob"], [2, 11])] * 2


def visits(group, source, threads):
    """With steps too small to matter, Adagrad's sums count the visits."""
    plan = ReadPlan(threads, "ratings", timed=False)
    data = read_shard(FitRequest(source, None, None, False, None, {}, group), plan)
    job = trainer(loss="squared", threads=threads, learning_rate=1e-30)._job(data, {})
    job.arrays()["users"][:] = job.arrays()["items"][:] = 0
    job.train(0, range(1))
    job.train(0, range(1, group.size))
    user_sums, item_sums = (job.arrays()[name][:, 1] - 5 for name in ("user_state", "item_state"))
    items = job.layout.item_at[job.layout.owned], item_sums
    return user_sums, items, [job.owners(e, 0).tolist() for e in range(9)]


@pytest.mark.parametrize(("size", "items"), [(4, 300), (3, 2)])
def test_an_epoch_brings_each_rating_its_item_once(ranks, size, items):
    random = np.random.default_rng(0)
    user, item = np.divmod(random.choice(500 * items, 200 * items, replace=False), items)
    source = user, item, np.resize([-1.0, 1.0], len(user))
    users, columns, orders = zip(*ranks(size, visits, source, 2), strict=True)
    np.testing.assert_array_equal(np.concatenate(users), np.unique(user, return_counts=True)[1])
    at, counts = np.concatenate(columns, axis=1)
    np.testing.assert_array_equal(counts[np.argsort(at)], np.bincount(item))
    assert len(set(map(tuple, orders[0]))) > 2


def test_text_ids_repeats_and_the_validation_split_are_one_processs(ranks, planted, tmp_path):
    """Steps too small to matter leave the start, which only equal data and splits score alike."""
    user, item, rating = (column[:6000] for column in planted[0])
    again = np.r_[user, user[:900]], np.r_[item, item[:900]], np.r_[rating, 6 - rating[:900]]
    data = (
        written(tmp_path / "train", again, 17, "u"),
        written(tmp_path / "test", planted[1], 1, "u"),
    )
    settings = {"epochs": 1, "learning_rate": 1e-30, "validation": 0.3}
    alone = fit(None, settings, *data)
    for model in ranks(2, fit_with, settings, data, {}):
        np.testing.assert_array_equal(model.user_ids, alone.user_ids)
        np.testing.assert_allclose(numbers(model), numbers(alone), atol=1e-6)
        assert model.scores == pytest.approx(alone.scores)
        assert model.recommend("u7") == alone.recommend("u7")


def test_bpr_ranks_over_all_partitions(ranks, clicks):
    test = np.append(clicks[1][0], [900, 1]), np.append(clicks[1][1], [1, 900])
    model, other = ranks(2, fit_with, {"rank": 12, "epochs": 12}, (clicks[0], test), {})
    np.testing.assert_array_equal(numbers(model), numbers(other))
    lists = model.recommend(np.arange(800))
    assert np.mean([[item % 10 == u % 10 for item, _ in lists[u]] for u in range(800)]) > 0.9
    scores = {name.removeprefix("test_"): value for name, value in model.scores.items()}
    assert scores == pytest.approx(model.evaluate(test))


def test_a_warm_start_on_clicks_leaves_the_items_that_they_lack(ranks, click_model, clicks):
    user, item = (column[clicks[0][0] % 10 < 3] for column in clicks[0])
    settings, data = {"rank": 12, "epochs": 2}, [(user + 1000, item)]
    warm = ranks(2, fit_with, settings, data, {"init": click_model})[1]
    moved = (warm.item_factors != click_model.item_factors).any(axis=1)
    np.testing.assert_array_equal(moved, click_model.item_ids % 10 < 3)


def timed_shares(group, source):
    """Rank 1 takes four times as long over a block as rank 0."""
    train = CpuFactorization.train

    def slowly(self, step):
        train_band = self._train_band
        self._train_band = lambda *work: (time.sleep(0.004 * 4**group.rank), train_band(*work))[1]
        sums = train(self, step)
        self._train_band = train_band
        trained.append(sums[:, 0].sum())
        return sums

    trained, CpuFactorization.train = [], slowly
    try:
        fit(group, {"epochs": 5, "regularization": 0.05, "train_ratio": 0.5}, source)
    finally:
        CpuFactorization.train = train
    return sum(trained)


def test_under_the_timer_a_slow_rank_trains_less(ranks):
    user, item = np.divmod(np.arange(100_000), 100)
    fast, slow = ranks(2, timed_shares, (user, item, item % 5))
    assert 0 < slow < fast
    assert 0.3 < (fast + slow) / 500_000 < 0.7


def refusal(group, sources):
    with pytest.raises((gm.InputError, gm.GroupError)) as raised:
        fit(group, {}, sources[group.rank])
    return str(raised.value)


def test_all_ranks_refuse_what_one_cannot_take(ranks, tmp_path):
    two, other, one = ([1, 2], [1, 1], [3, 4]), ([1, 2], [1, 1], [3, 5]), ([1], [1], [3])
    bad = written(tmp_path / "bad", (range(80), range(80), [*range(79), "four"]), 8)
    cases = {"disagree: the training data": (two, other), "too few": (one, one), "four": (bad, bad)}
    for words, sources in cases.items():
        assert all(words in message for message in ranks(2, refusal, sources))


def test_the_command_with_workers(planted, tmp_path):
    pytest.importorskip("torch")
    source = written(tmp_path / "train", planted[0], 2)
    words = (
        "factorize",
        source,
        "--rank=8",
        "--epochs=3",
        "--workers=2",
        "--json",
        "-o",
        tmp_path / "out",
    )
    done = subprocess.run(
        [sys.executable, "-m", "graphmill", *words], capture_output=True, check=False
    )
    assert done.returncode == 0, done.stderr
    said = json.loads(done.stdout)
    assert (said["users"], said["items"], said["ratings"]) == (600, 200, 40_000)
    assert len(said["compute_seconds"]) == len(said["wait_seconds"]) == 2
    assert gm.load(tmp_path / "out").evaluate(source)["rmse"] == pytest.approx(
        said["train_rmse"], rel=1e-5
    )
