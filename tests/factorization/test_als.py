"""Implicit ALS, against NumPy and on planted tastes."""

import dataclasses

import numpy as np
import pytest

import graphmill as gm

DAY = 86_400
SETTLED = {
    "regularization": 3.0,
    "confidence": 5.0,
    "count_power": 0.5,
    "half_life": 20,
    "trend": 0,
}


@pytest.fixture(scope="module")
def events():
    """Columns of distinct pairs. User 0 has every item, and user 1 has one."""
    random = np.random.default_rng(0)
    has = random.random((150, 90)) < np.linspace(0.02, 0.4, 90)
    has[0], has[1] = True, np.arange(90) == 7
    user, item = np.nonzero(has)
    count, day = random.integers(1, 30, len(user)), random.integers(0, 100, len(user))
    return {"user": user, "item": item, "count": count, "time": 1_700_000_000 + day * DAY}


def strengths(events):
    """As a dense matrix, by the formula in the manual."""
    age = (events["time"].max() - events["time"]) / DAY
    each = np.sqrt(events["count"] / np.median(events["count"])) * (0.1 + 0.5 ** (age / 20))
    dense = np.zeros((150, 90))
    dense[events["user"], events["item"]] = each / each.mean()
    return dense


def exact(others, weights):
    others = others.astype(np.float64)
    shared = others.T @ others + 3 * np.eye(others.shape[1])
    return np.array(
        [np.linalg.solve(shared + 5 * (others.T * s) @ others, 6 * s @ others) for s in weights]
    )


def scores_of(model):
    return model.user_factors @ model.item_factors.T


@pytest.mark.kernels
@pytest.mark.parametrize("rank", [1, 16, 37])
def test_an_epoch_with_enough_inner_steps_is_the_exact_solve(events, rank):
    before = gm.ALS(rank=rank, epochs=1, **SETTLED).fit(events)
    after = gm.ALS(rank=rank, epochs=1, inner_steps=60, **SETTLED).fit(events, init=before)
    items = exact(before.user_factors, strengths(events).T)
    users = exact(items, strengths(events))
    np.testing.assert_allclose(scores_of(after), users @ items.T, atol=2e-4)


def test_the_loss_falls_and_is_that_of_the_formula(events):
    model = gm.ALS(rank=10, **SETTLED).fit(events)
    x = scores_of(model)
    loss = np.sum(x**2) + np.sum(strengths(events) * (6 * (1 - x) ** 2 - x**2))
    loss += 3 * (np.sum(model.user_factors**2) + np.sum(model.item_factors**2))
    losses = [epoch["loss"] for epoch in model.history]
    assert losses[-1] == pytest.approx(loss / len(events["user"]), rel=1e-4)
    assert (np.diff(losses) < 0).all()


@pytest.mark.kernels
@pytest.mark.parametrize("saved", [False, True])
def test_folding_in_users_and_items_is_the_exact_solve(events, tmp_path, saved):
    model, weights = gm.ALS(rank=10, **SETTLED).fit(events), strengths(events)
    if saved:
        model.save(tmp_path)
        model = gm.load(tmp_path)
    for side, number in (("user", 5), ("item", 60)):
        rows = {name: column[events[side] == number] for name, column in events.items()}
        folded = model.fold_in(rows | {side: rows[side] + 1000})
        if side == "user":
            found, wanted = folded.user_factors, exact(model.item_factors, weights[5:6])
        else:
            found, wanted = folded.item_factors, exact(model.user_factors, weights.T[60:61])
        np.testing.assert_allclose(found[-1:], wanted, atol=1e-4)
        np.testing.assert_array_equal(
            scores_of(folded)[:150, :90].round(5), scores_of(model).round(5)
        )


def test_a_user_is_solved_exactly_after_items_were_folded_in(events):
    model = gm.ALS(rank=10, **SETTLED).fit(events)
    model = model.fold_in(events | {"item": events["item"] + 100 * (events["item"] > 40)})
    rows = {name: column[events["user"] == 5] for name, column in events.items()}
    weights = np.pad(strengths(events)[5:6], ((0, 0), (0, 49)))
    found = model.fold_in(rows | {"user": rows["user"] + 1000}).user_factors[-1:]
    np.testing.assert_allclose(found, exact(model.item_factors, weights), atol=1e-4)


def own_quarter(model):
    lists = model.recommend(model.user_ids, 5)
    return np.mean([[item % 4 == user % 4 for item, _ in best] for user, best in enumerate(lists)])


@pytest.mark.parametrize("trainer", [gm.ALS(), gm.MatrixFactorization(rank=16)])
@pytest.mark.parametrize("name", ["plays", "value"])
def test_log_normal_counts_give_each_group_its_own_items(plays, trainer, name):
    model = trainer.fit({"user": plays["user"], "item": plays["item"], name: plays["plays"]})
    assert own_quarter(model) > 0.97


def test_counts_are_never_fitted_as_stars(plays):
    with pytest.raises(gm.InputError, match="holds counts"):
        gm.MatrixFactorization(loss="squared").fit(plays)


def test_tuning_records_its_choice_and_leaves_what_is_given(plays, tmp_path):
    model = gm.ALS(confidence=7).fit(plays, save_to=tmp_path) and gm.load(tmp_path)
    assert model.chosen.keys() == {"regularization", "count_power"}
    assert model.settings.items() >= (model.chosen | {"confidence": 7}).items()
    assert model.scores["validation_ndcg"] > 2 * model.scores["validation_popularity_ndcg"]
    again = gm.ALS(confidence=7, **model.chosen).fit(plays)
    np.testing.assert_array_equal(again.user_factors, model.user_factors)
    assert again.chosen == {}


def test_the_test_set_changes_no_choice(plays):
    test = plays["user"], (plays["item"] + 1) % 200
    np.testing.assert_array_equal(*(gm.ALS().fit(plays, x).item_factors for x in (None, test)))


@pytest.fixture(scope="module")
def drifting():
    """Every user moves to another quarter of the items at a time of their own."""
    random = np.random.default_rng(0)
    user, day = random.integers(600, size=30_000), random.uniform(0, 400, 30_000)
    taste = np.where(day < random.uniform(150, 280, 600)[user], user % 4, user // 4 % 4)
    rows = {"user": user, "item": random.integers(100, size=len(user)) * 4 + taste}
    return rows | {"count": np.ones(len(user)), "time": 1_700_000_000 + day * DAY}


def test_a_return_or_a_placeholder_date_changes_no_choice(drifting):
    row = {"user": 0, "item": 3, "count": -1, "time": 1.7e9}
    clean = gm.ALS(rank=8).fit(drifting)
    returned = gm.ALS(rank=8).fit({name: np.append(x, row[name]) for name, x in drifting.items()})
    assert (returned.chosen, returned.scores) == (clean.chosen, clean.scores)
    future = drifting | {"time": np.where(np.arange(30_000) < 100, 4.1e9, drifting["time"])}
    settled = gm.ALS(rank=8, **clean.chosen).fit(future)
    assert np.corrcoef(scores_of(settled).ravel(), scores_of(clean).ravel())[0, 1] > 0.98


def test_where_tastes_change_a_half_life_is_chosen_and_helps(drifting):
    train, test = gm.read_ratings(drifting).split(0.1, by="time")
    tuned, ageless = (gm.ALS(**x).fit(train, test) for x in ({}, {"half_life": 0}))
    assert 0 < tuned.chosen["half_life"] < 150
    assert tuned.scores["test_ndcg"] > 1.2 * ageless.scores["test_ndcg"]


def test_a_pair_with_a_total_of_zero_or_less_is_seen_but_no_event(events):
    returned = {"user": [1, 1, 1], "item": [3, 3, 4], "count": [2, -2, -1], "time": [1.7e9] * 3}
    both = {name: np.append(events[name], returned[name]) for name in events}
    model, plain = (gm.ALS(rank=8, **SETTLED).fit(each) for each in (both, events))
    np.testing.assert_allclose(scores_of(model), scores_of(plain), atol=1e-5)
    assert not {3, 4} & dict(model.recommend(1, 90)).keys()
    with pytest.raises(gm.InputError, match="above 0"):
        gm.ALS().fit(returned)


def test_equal_counts_give_the_model_of_plain_clicks(clicks):
    trainer, (user, item) = gm.ALS(regularization=3, confidence=5), clicks[0]
    sevens = trainer.fit({"user": user, "item": item, "count": np.full(len(user), 7)})
    np.testing.assert_allclose(scores_of(sevens), scores_of(trainer.fit((user, item))), atol=1e-5)


@pytest.mark.kernels
@pytest.mark.parametrize("items", [1, 3, 400])
def test_one_user_is_given_back_their_own_items(items):
    counts = 1 + np.arange(items) ** 2
    model = gm.ALS().fit({"user": [9] * items, "item": np.arange(items), "plays": counts})
    assert model.recommend(9) == []
    scores = dict(model.recommend(9, items, include_seen=True))
    assert len(scores) == items and scores[items - 1] >= scores[0] > 0


def test_a_half_life_without_times_is_refused(plays):
    with pytest.raises(gm.InputError, match="needs times"):
        gm.ALS(half_life=30).fit(plays)


def fit_on(group, trainer, *data, **options):
    return dataclasses.replace(trainer, group=group, threads=1).fit(*data, **options)


@pytest.mark.parametrize("size", [2, 3])
def test_ranks_give_the_model_of_one_process(ranks, events, tmp_path, size):
    rows = np.column_stack(list(events.values()))
    rows = np.random.default_rng(0).permutation(
        np.vstack([rows, np.add(rows[:200], [0, 0, 0, DAY])])
    )
    for number, part in enumerate(np.array_split(rows, 5)):
        np.savetxt(
            tmp_path / f"{number}.csv", part, "%d", ",", header=",".join(events), comments=""
        )
    trainer, test = gm.ALS(rank=10, inner_steps=20, **SETTLED | {"trend": 0.5}), ([1, 2], [80, 81])
    alone = trainer.fit(tmp_path, test)
    for model in ranks(size, fit_on, trainer, tmp_path, test):
        np.testing.assert_allclose(scores_of(model), scores_of(alone), atol=1e-3)
        assert model.scores == pytest.approx(alone.scores)
        np.testing.assert_array_equal(model.seen.times, alone.seen.times)


def test_ranks_choose_the_settings_of_one_process(ranks, plays):
    model, alone = ranks(2, fit_on, gm.ALS(), plays)[1], gm.ALS().fit(plays)
    assert model.chosen == alone.chosen
    assert own_quarter(model) > 0.97


def test_the_defaults_on_the_retail_log(data):
    columns = "user=CustomerID,item=StockCode,count=Quantity,time=InvoiceDate"
    with pytest.warns(gm.GraphmillWarning):
        log = gm.read_ratings(data / "online-retail/retail.csv.xz", columns, skip_bad_rows=True)
    scores = gm.ALS().fit(*log.split(0.2, by="time")).scores
    assert scores["test_ndcg_warm"] > 0.115
    assert scores["test_ndcg"] > scores["test_recent_popularity_ndcg"]
