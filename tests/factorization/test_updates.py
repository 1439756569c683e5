"""`init=` with only the new rows: nothing is forgotten, and nothing counts twice."""

import numpy as np
import pytest

import graphmill as gm

DAY = 86_400


def part(columns, rows):
    return tuple(column[rows] for column in columns)


@pytest.mark.parametrize(
    "trainer",
    [
        gm.ALS(rank=12),
        gm.MatrixFactorization(rank=12, deterministic=True),
    ],
)
def test_new_clicks_teach_the_new_users_and_harm_no_others(clicks, trainer):
    train, test = clicks
    is_new = (train[0] >= 700) & (train[0] % 10 < 3)
    older = trainer.fit(part(train, ~is_new))
    newer = trainer.fit(part(train, is_new), init=older)
    theirs = (test[0] >= 700) & (test[0] % 10 < 3)
    before = older.evaluate(part(test, ~theirs))["recall"]
    assert newer.evaluate(part(test, ~theirs))["recall"] > before - 0.02
    lists = newer.recommend(users := np.unique(train[0][is_new]))
    assert (
        np.mean([[i % 10 == u % 10 for i, _ in x] for u, x in zip(users, lists, strict=True)]) > 0.9
    )
    assert len(newer.seen) == len(train[0])


@pytest.mark.parametrize("settings", [{}, {"biases": False, "optimizer": "sgd"}])
def test_a_few_new_ratings_improve_a_model(planted, settings):
    (train, test), trainer = planted, gm.MatrixFactorization(rank=8, deterministic=True, **settings)
    is_new = (train[0] < 20) & (train[1] > 5)
    older = trainer.fit(part(train, ~is_new), test)
    newer = trainer.fit(part(train, is_new), test, init=older)
    whole = trainer.fit(train, test).scores["test_rmse"]
    assert newer.scores["test_rmse"] < min(1.15 * whole, 0.9 * older.scores["test_rmse"])


@pytest.mark.parametrize(
    ("times", "sent_again"), [(True, 0), (True, 300), (True, 900), (False, 0), (False, 900)]
)
def test_an_update_holds_every_event_once(times, sent_again):
    random = np.random.default_rng(0)
    log = {"user": random.integers(60, size=1000), "item": random.integers(50, size=1000)}
    log["count"] = random.integers(1, 5, 1000)
    log |= {"time": 1_700_000_000 + np.arange(1000) * 600} if times else {}
    trainer = gm.ALS(rank=4, epochs=1)
    older = trainer.fit({name: column[:900] for name, column in log.items()})
    newer = trainer.fit({name: x[900 - sent_again :] for name, x in log.items()}, init=older)
    totals = np.zeros((60, 50))
    np.add.at(totals, (log["user"], log["item"]), log["count"])
    np.testing.assert_array_equal(newer.seen.to_scipy().toarray(), totals)
    assert newer.chosen == older.chosen


@pytest.mark.parametrize("when", [{}, {"date": ["2024-05-01"] * 4}])
def test_more_events_of_the_same_day_or_of_most_pairs_are_added(when):
    log = {"user": [1, 1, 2, 2], "item": [5, 6, 5, 6], "plays": [100, 200, 1, 1]} | when
    more = {name: column[:3] for name, column in log.items()} | {"plays": [1, 1, 50]}
    newer = gm.ALS(rank=2).fit(more, init=gm.ALS(rank=2).fit(log))
    assert newer.seen.values.tolist() == [101, 201, 51, 1]


@pytest.mark.parametrize("settings", [{}, {"regularization": 0.1}])
def test_an_update_leaves_the_others_of_a_blended_model_as_they_are(settings):
    random = np.random.default_rng(0)
    user, item = np.divmod(random.choice(500 * 400, 3000, replace=False), 400)
    older = gm.MatrixFactorization(rank=8).fit((user, item, random.normal(size=3000) + user % 3))
    assert older.chosen["blend"] < 0.9
    newer = gm.MatrixFactorization(rank=8, **settings).fit(([7], [9], [2.0]), init=older)
    others = part((user, item), (user != 7) & (item != 9))
    np.testing.assert_allclose(newer.predict(*others), older.predict(*others), atol=1e-5)


def test_a_new_rating_replaces_the_old_one(model, planted):
    user, item, _ = part(planted[0], 0)
    newer = gm.MatrixFactorization(rank=8).fit(([user], [item], [-3.0]), init=model)
    assert (len(newer.seen), newer.seen.to_scipy()[user, item]) == (len(model.seen), -3)
    assert newer.predict(user, item) < model.predict(user, item)


def test_a_model_of_another_method_is_refused(als_model, model, plays):
    with pytest.raises(gm.InputError, match="trained with ALS"):
        gm.MatrixFactorization(rank=8).fit(plays, init=als_model)
    with pytest.raises(gm.InputError, match="trained with MatrixFactorization"):
        gm.ALS().fit(plays, init=model)


@pytest.fixture(scope="module")
def u1(data):
    return [np.loadtxt(data / "ml-100k" / name, int).T for name in ("u1.base.gz", "u1.test")]


def test_800_new_ratings_leave_movielens_no_worse(u1):
    (train, test), trainer = u1, gm.MatrixFactorization(deterministic=True)
    is_new = np.random.default_rng(0).permutation(train.shape[1]) < 800
    older = trainer.fit(part(train[:3], ~is_new), tuple(test[:3]))
    newer = trainer.fit(part(train[:3], is_new), tuple(test[:3]), init=older)
    assert newer.scores["test_rmse"] <= older.scores["test_rmse"] < 0.925


@pytest.mark.parametrize("optimizer", ["adagrad", "sgd"])
def test_thirty_daily_updates_lie_between_a_stale_model_and_a_new_one(u1, optimizer):
    (train, test), trainer = u1, gm.MatrixFactorization(optimizer=optimizer, deterministic=True)
    age = (train[3].max() - train[3]) // DAY
    stale = model = trainer.fit(part(train[:3], age >= 30))
    for day in np.unique(age[age < 30])[::-1]:
        model = trainer.fit(part(train[:3], age == day), init=model)
    whole = trainer.fit(tuple(train[:3]))
    stale, updated, whole = (x.evaluate(tuple(test[:3]))["rmse"] for x in (stale, model, whole))
    assert whole - 0.003 < updated < (stale + whole) / 2
