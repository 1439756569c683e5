import numpy as np
import pytest
from scipy import optimize, special

import graphmill as gm
from graphmill import store
from graphmill.io.options import ReadOptions


def every_prediction(model):
    products = model.user_factors @ model.item_factors.T
    return model.mean + model.user_biases[:, None] + model.item_biases + products


def test_predictions_follow_the_formula_by_written_id(model):
    expected = every_prediction(model)
    np.testing.assert_allclose(model.predict([3, 9], ["7", "0"]), expected[[3, 9], [7, 0]], 1e-5)
    np.testing.assert_allclose(model.predict("3", range(200)), expected[3], atol=1e-5)
    assert isinstance(model.predict(3, 7), float)
    assert model.predict([], []).shape == (0,)
    with pytest.raises(gm.InputError, match="2 users but 3 items"):
        model.predict([1, 2], [1, 2, 3])


@pytest.mark.kernels
@pytest.mark.filterwarnings("ignore:.*ids are kept as text")
def test_a_cold_pair_gets_the_mean_and_any_known_bias(model, planted, tmp_path):
    assert model.mean == pytest.approx(planted[0][2].mean())
    pairs = ["x", 5, "x", 5], [7, "y", "y", 7]
    expected = model.mean + np.array([model.item_biases[7], model.user_biases[5], 0])
    found = model.predict(*pairs)
    np.testing.assert_allclose(found[:3], expected, 1e-6)
    model.save(tmp_path)
    for each in (model, gm.load(tmp_path)):
        scores = each.evaluate((*pairs, found + np.float32([1, 2, 3, 0.5])))
        wanted = {"rmse": np.sqrt(14.25 / 4), "rmse_warm": 0.5, "pairs": 4, "cold_pairs": 3}
        assert scores == pytest.approx(scores | wanted, rel=1e-4, nan_ok=True)


def test_without_biases_a_cold_pair_still_gets_the_mean(planted):
    model = gm.MatrixFactorization(rank=8, epochs=1, biases=False).fit(planted[0])
    assert model.predict("x", 7) == pytest.approx(planted[0][2].mean())
    with pytest.raises(gm.InputError, match='no user "x"'):
        model.recommend("x")


def test_recommendations_are_the_best_unseen_items(model, planted):
    expected = every_prediction(model)
    assert model.recommend(4, 1, include_seen=True)[0][0] == expected[4].argmax()
    expected[planted[0][:2]] = -np.inf
    lists = model.recommend(np.arange(600), k=5)
    for user in range(600):
        items, scores = zip(*lists[user], strict=True)
        np.testing.assert_allclose(scores, np.sort(expected[user])[:-6:-1], atol=1e-5)
        np.testing.assert_allclose(scores, expected[user, list(items)], atol=1e-5)
    assert [item for item, _ in model.recommend("4", 5)] == [item for item, _ in lists[4]]
    assert len(model.recommend(4, 10**9)) == np.isfinite(expected[4]).sum()
    assert model.recommend([]) == []
    with pytest.raises(gm.InputError, match="k is"):
        model.recommend(4, 0)


def test_a_stranger_gets_the_items_of_highest_bias_and_a_warning(model):
    with pytest.warns(gm.GraphmillWarning, match='not seen the user "x"'):
        ((item, score),) = model.recommend("x", 1)
    assert (item, score) == (model.item_biases.argmax(), pytest.approx(model.predict("x", item)))


def test_similar_items_are_by_cosine(click_model):
    unit = click_model.item_factors / np.linalg.norm(click_model.item_factors, axis=1)[:, None]
    items, cosines = zip(*click_model.most_similar("13", 20), strict=True)
    np.testing.assert_allclose(cosines, np.sort(unit @ unit[13])[-2:-22:-1], atol=1e-5)
    assert {item % 10 for item in items} == {3}
    assert [len(each) for each in click_model.most_similar([1, 2], 999)] == [499, 499]
    with pytest.raises(KeyError, match="no item"):
        click_model.most_similar(500)


def test_cold_clicks_count_as_misses(click_model):
    best = click_model.recommend(3, 1)[0][0]
    scores = click_model.evaluate(([3, 3, 3], [best, 900, 901]), k=1)
    wanted = {"recall": 1 / 3, "recall_warm": 1, "ndcg": 1, "pairs": 3, "cold_pairs": 2}
    assert scores == pytest.approx(scores | wanted)


@pytest.mark.parametrize("name", ["new", -1, 11])
def test_a_folded_in_user_predicts_like_the_trained_one(model, planted, name):
    user, item, rating = (column[planted[0][0] == 11] for column in planted[0])
    folded = model.fold_in({name: dict(zip(item.tolist(), rating.tolist(), strict=True))})
    expected = every_prediction(model)
    np.testing.assert_allclose(folded.predict(name, range(200)), expected[11], atol=0.15)
    np.testing.assert_allclose(folded.predict(12, range(200)), expected[12], atol=1e-5)
    np.testing.assert_array_equal(every_prediction(model), expected)
    for ours, theirs in ((name, user[0]), (12, 12)):
        assert dict(folded.recommend(ours, 999)).keys() == dict(model.recommend(theirs, 999)).keys()


@pytest.mark.parametrize("count", [3, 30])
@pytest.mark.parametrize("loss", ["squared", "bpr"])
def test_folding_in_minimises_the_training_loss(planted, loss, count):
    settings = {"rank": 8, "epochs": 5, "regularization": 0.05, "loss": loss}
    model = gm.MatrixFactorization(**settings).fit(planted[0])
    rating, scale = np.linspace(1, 5, count), planted[0][2].std()

    def objective(x):
        scores = model.item_factors @ x[:8] + model.item_biases
        if loss == "bpr":
            return -special.log_expit(scores[:count, None] - scores[count:]).mean() + 0.025 * x @ x
        return np.mean(((scores[:count] + model.mean - rating) / scale + x[8]) ** 2) + 0.05 * x @ x

    folded = model.fold_in((["new"] * count, np.arange(count), rating), keep_others=False)
    found = np.append(folded.user_factors[0], folded.user_biases[0] / scale)
    assert folded.user_ids.tolist() == ["new"]
    np.testing.assert_allclose(found, optimize.minimize(objective, np.zeros(9)).x, atol=2e-3)


def test_folding_in_clicks_and_unknown_items(click_model, model):
    with pytest.warns(gm.GraphmillWarning, match='such as "nothing"'):
        folded = click_model.fold_in({"new": [4, 14, 24, 34, "nothing"]})
    assert {item % 10 for item, _ in folded.recommend("new")} == {4}
    with pytest.raises(gm.InputError, match="only users and items"):
        model.fold_in({"new": [4]})
    with pytest.raises(gm.InputError, match="each user's items"):
        model.fold_in({4: 5.0})


@pytest.mark.parametrize("name", ["model", "click_model", "als_model"])
def test_a_saved_model_answers_alike(request, tmp_path, name):
    model = request.getfixturevalue(name)
    model.save(tmp_path)
    loaded = gm.load(tmp_path, verify=True)
    for part in ("history", "settings", "scores", "mean", "chosen"):
        assert getattr(loaded, part) == getattr(model, part)
    assert loaded.recommend([1, 2]) == model.recommend([1, 2])
    new = {"new": {1: 2.0, 5: 4.0}}
    assert loaded.fold_in(new).recommend("new") == model.fold_in(new).recommend("new")


@pytest.mark.parametrize(("name", "value"), [("seen.items", 200), ("seen.indptr", -1)])
def test_damaged_indices_are_refused(model, tmp_path, name, value):
    model.save(tmp_path)
    assert name in store.open_store(tmp_path)
    np.load(next(tmp_path.glob(f"{name}.*")), mmap_mode="r+")[3] = value
    with pytest.raises(gm.InputError, match="damaged"):
        gm.load(tmp_path)


@pytest.mark.parametrize(
    ("name", "value", "use"),
    [
        ("item_factors", 0, lambda model: model.recommend(4)),
        ("item_biases", 0, lambda model: model.recommend(4)),
        ("item_factors", 0, lambda model: model.most_similar(9)),
        ("item_factors", 0, lambda model: model.fold_in({"a": {3: 5}}, keep_others=False)),
        ("item_factors", np.nan, lambda model: model.predict(4, 3)),
        ("user_factors", np.nan, lambda model: model.predict(3, 4)),
        ("user_factors", np.nan, lambda model: model.recommend(3)),
        ("user_biases", np.inf, lambda model: model.recommend(3)),
        ("user_factors", 0, lambda model: model.recommend(3)),
        ("user_factors", 0, lambda model: model.evaluate(([3], [4], [5]))),
        ("user_factors", 0, lambda model: model.predict_file(([3], [4]), ReadOptions())),
    ],
)
def test_damaged_factors_are_refused(model, tmp_path, name, value, use):
    model.save(tmp_path)
    np.load(next(tmp_path.glob(f"{name}.*")), mmap_mode="r+")[3] = value
    with pytest.raises(gm.InputError, match=f"{name}.*checksum"):
        use(gm.load(tmp_path))


def test_serving_one_user_does_not_read_the_others(model, tmp_path):
    model.save(tmp_path)
    np.load(next(tmp_path.glob("user_factors.*")), mmap_mode="r+")[3] = np.nan
    loaded = gm.load(tmp_path)
    assert (loaded.recommend(4), loaded.predict(4, 5)) == (model.recommend(4), model.predict(4, 5))


def read_harp(folder, side):
    lines = [
        line for path in sorted(folder.glob(f"{side}-*")) for line in path.read_text().splitlines()
    ]
    ids, vectors = zip(*(line.split(" : ") for line in lines), strict=True)
    return list(ids), np.loadtxt(vectors)


@pytest.mark.parametrize(("biases", "width"), [(True, 10), (False, 8)])
def test_products_of_harps_files_are_predictions(planted, tmp_path, biases, width):
    model = gm.MatrixFactorization(rank=8, epochs=2, biases=biases).fit(*planted)
    files = model.export(tmp_path / "harp", slices=2)
    assert [file.name for file in files] == ["W-0", "W-1", "H-0", "H-1", "evaluation"]
    (users, w), (items, h) = (read_harp(tmp_path / "harp", side) for side in "WH")
    assert (w.shape, h.shape) == ((600, width), (200, width))
    np.testing.assert_allclose(w @ h[9], model.predict(users, items[9]), atol=1e-5)
    assert float(files[-1].read_text()) == model.scores["test_rmse_warm"]


def test_exports_refuse_what_would_read_back_wrong(tmp_path):
    model = gm.MatrixFactorization(rank=8, epochs=1).fit((["a b", "c"], ["x", "y"], [1, 2]))
    with pytest.raises(gm.InputError, match='"a b" has a blank'):
        model.export(tmp_path / "harp")
    assert not list(tmp_path.iterdir())
    for options, expected in (
        ({}, model.item_factors),
        ({"node_type": "user"}, model.user_factors),
    ):
        np.testing.assert_array_equal(
            np.load(model.export(tmp_path / "x.npy", **options)[0]), expected
        )


def test_whole_floats_are_the_same_ids_and_a_series_is_refused():
    model = gm.MatrixFactorization(rank=2).fit(([1, 1, 2], [5, 6, 5], [5.0, 1.0, 4.0]))
    assert model.predict([1.0, 1.0], [5.0, 6.0]).tolist() == model.predict(1, [5, 6]).tolist()
    with pytest.raises(gm.InputError, match="For a Series"):
        model.fold_in({"new": pytest.importorskip("pandas").Series({5: 1})})


def test_folding_in_knows_columns_by_their_usual_names():
    model = gm.MatrixFactorization(rank=16, epochs=1).fit(([1, 1, 2], [1, 2, 2]))
    folded = model.fold_in({"userId": [7, 7], "movieId": [1, 2]})
    assert folded.user_ids.tolist() == [1, 2, 7]


def test_a_folded_in_rating_is_never_taken_for_a_time():
    model = gm.MatrixFactorization(rank=16, epochs=1).fit(([1, 1, 2], [1, 2, 2], [1, 2, 3]))
    assert model.fold_in({7: {1: 1_700_000_000}}).predict(7, 1) > 1e6
