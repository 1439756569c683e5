"""factorize, recommend and predict, as typed."""

import csv
import io
import json
import subprocess
import sys
import tracemalloc

import numpy as np
import pytest

import graphmill as gm
from graphmill.cli.app import make_app


@pytest.fixture(scope="module")
def folder(tmp_path_factory, planted, cli):
    """train.csv, test.csv with one cold row, and the model trained on them."""
    folder = tmp_path_factory.mktemp("ratings")
    for name, columns, extra in zip(("train", "test"), planted, ("", "u1,new,3\n"), strict=True):
        rows = "".join(f"u{u},i{i},{r:.3f}\n" for u, i, r in zip(*columns, strict=True))
        (folder / f"{name}.csv").write_text(f"userId,movieId,rating\n{rows}{extra}")
    cli("factorize", folder / "train.csv", "--rank", 8, "-o", folder / "model")
    return folder


def test_factorize_scores_resumes_and_warm_starts(cli, folder, tmp_path):
    words = ["factorize", folder / "train.csv", "--test", folder / "test.csv", "--rank", 8]
    assert "1 of 4,001 pairs have an unseen" in cli(*words, "--epochs", 2, "-o", tmp_path / "a").out
    ran = cli(*words, "--resume", "-o", tmp_path / "a", "--json")
    assert "Resuming" in ran.err
    assert (ran.json["epochs"], ran.json["test_cold_pairs"]) == (20, 1)
    assert ran.json["train_rmse"] < ran.json["test_rmse"] < 0.2
    assert gm.load(tmp_path / "a").scores["test_rmse"] == ran.json["test_rmse"]
    warm = cli(*words, "--epochs", 1, "--init", tmp_path / "a", "-o", tmp_path / "b", "--json")
    assert warm.json["test_rmse"] < 0.2


def test_recommend_and_predict_do_not_import_pandas(folder):
    script = (
        "import sys, graphmill as gm; from graphmill.io.options import ReadOptions\n"
        "model = gm.load('model'); model.predict_file('test.csv', ReadOptions())\n"
        "for users in (None, ['u1'], ['u1', 'new']): model.recommendation_table(\n"
        "    users, 3, False, 1, allow=None, exclude=None, min_support=None)\n"
        "print('pandas' in sys.modules)"
    )
    ran = subprocess.run([sys.executable, "-c", script], cwd=folder, capture_output=True)
    assert ran.stdout.split() == [b"False"], ran.stderr


def test_factorize_learns_from_clicks(cli, clicks, tmp_path):
    for name, columns in zip(("train", "test"), clicks, strict=True):
        np.savetxt(tmp_path / name, np.column_stack(columns), "%d")
    ran = cli(
        "factorize",
        tmp_path / "train",
        "--test",
        tmp_path / "test",
        "--rank",
        12,
        "-o",
        tmp_path / "m",
    )
    assert f"recall at 10 {gm.load(tmp_path / 'm').scores['test_recall']:.4f}" in ran.out


def test_a_divergence_saves_no_model(cli, folder, tmp_path):
    words = ["--rank", 8, "--optimizer", "sgd", "--learning-rate", 50, "-o", tmp_path / "m"]
    assert "--learning-rate" in cli("factorize", folder / "train.csv", *words, status=2).err
    assert not (tmp_path / "m").exists()


def test_recommend_for_one_several_all_and_new_users(cli, folder, tmp_path):
    model = gm.load(folder / "model")
    expected = model.recommend("u3", 2)
    lines = cli("recommend", folder / "model", "u3", "-k", 2).out.splitlines()
    assert [line.split() for line in lines] == [[item, f"{score:.4f}"] for item, score in expected]
    ran = cli("recommend", folder / "model", "u3", "nobody", "-k", 1, "--json")
    assert "not seen the user" in ran.err
    assert [(row["user"], row["item"]) for row in ran.json["recommendations"]] == [
        ("u3", expected[0][0]),
        ("nobody", model.item_ids[model.item_biases.argmax()]),
    ]
    cli("recommend", folder / "model", "--all", "-k", 2, "-o", tmp_path / "all.csv")
    rows = list(csv.DictReader(io.StringIO((tmp_path / "all.csv").read_text())))
    assert len(rows) == 1200
    assert [row["item"] for row in rows if row["user"] == "u3"] == [item for item, _ in expected]
    new = "user,item,rating\nann,i1,5\nann,i2,1\n"
    out = cli("recommend", folder / "model", "--fold-in", "-", "-k", 1, stdin=new).out
    assert out.split()[:2] == [
        "ann",
        model.fold_in({"ann": {"i1": 5, "i2": 1}}).recommend("ann")[0][0],
    ]
    assert "Name the users" in cli("recommend", folder / "model", status=2).err


def test_predict_keeps_every_row_in_order_and_scores_them(cli, folder, tmp_path):
    model = gm.load(folder / "model")
    ran = cli(
        "predict", folder / "model", folder / "test.csv", "-o", tmp_path / "out.csv", "--json"
    )
    scores = model.evaluate(folder / "test.csv")
    for name in ("rmse", "rmse_warm", "pairs", "cold_pairs"):
        assert ran.json[name] == pytest.approx(scores[name], rel=1e-4)
    assert len((tmp_path / "out.csv").read_text().splitlines()) == 4002
    pairs = "user,item\nu2,i1\n=1+1,i1\nu2,i1\n"
    rows = list(csv.DictReader(io.StringIO(cli("predict", folder / "model", "-", stdin=pairs).out)))
    assert [(row["user"], row["cold"]) for row in rows] == [
        ("u2", "false"),
        ("'=1+1", "true"),
        ("u2", "false"),
    ]
    expected = pytest.approx(model.predict(["u2", "=1+1", "u2"], "i1").tolist())
    assert [float(row["prediction"]) for row in rows] == expected
    assert (
        cli("predict", folder / "model", "-", "--json", stdin=pairs).json["predictions"] == expected
    )


def read_rows(path):
    return list(csv.DictReader(io.StringIO(path.read_text())))


def test_ids_that_a_spreadsheet_would_run_come_back_as_they_were(cli, tmp_path):
    users, items = ["@ann", "'@ann", "'tis", "-5", "'-5", "bo"], ["-x9", "'-x9", "=1", "a"]
    pairs = [(user, item) for user in users for item in items]
    lines = [f"{user},{item},{n % 5}" for n, (user, item) in enumerate(pairs)]
    (tmp_path / "raw.csv").write_text("\n".join(["user,item,rating", *lines]))
    cli("factorize", tmp_path / "raw.csv", "--rank", 4, "-o", model := tmp_path / "m")
    for name in ("a.csv", "a.parquet"):
        cli("recommend", model, "--all", "--include-seen", "-o", tmp_path / name)
    cli("predict", model, tmp_path / "a.csv", "-o", tmp_path / "b.csv")
    listed, predicted = read_rows(tmp_path / "a.csv"), read_rows(tmp_path / "b.csv")
    assert "rating" not in predicted[0]  # the model's own scores are none
    for row, again in zip(listed, predicted, strict=True):
        assert (again["user"], again["item"], again["cold"]) == (row["user"], row["item"], "false")
        assert row["item"][0] in "'a" and row["user"][0] != "@"
    scores = [float(row["score"]) for row in listed]
    for name, expected in {
        "a.csv": scores,
        "a.parquet": scores,
        "b.csv": scores,
        "raw.csv": gm.load(model).predict(*map(list, zip(*pairs, strict=True))).tolist(),
    }.items():
        found = cli("predict", model, tmp_path / name, "--json").json["predictions"]
        assert found == pytest.approx(expected, abs=1e-5)
    cut = cli("predict", model, "-", "--json", stdin="user,item\nbo,'=1\n").json
    assert cut["cold_pairs"] == 0


def test_printed_recommendations_are_aligned_and_safe_for_a_terminal(cli, tmp_path):
    users, items = ["é", "a\x1b[1m", "long name"] * 2, ["x", "yy", "z\u200b"] + ["w"] * 3
    for scale in (1e-5, 1, 1e18):
        model = gm.MatrixFactorization(rank=2).fit((users, items, scale * (np.arange(6) - 2.5)))
        model.save(tmp_path)
        shown = {"a\x1b[1m": r"a\x1b[1m", "z\u200b": r"z\u200b"}
        assert cli("recommend", tmp_path, "--all").out.splitlines() == [
            f"{shown.get(user, user):9}  {shown.get(item, item):7}  {score:.4f}"
            for user, best in zip(model.user_ids, model.recommend(model.user_ids), strict=True)
            for item, score in best
        ]


@pytest.mark.parametrize(
    ("name", "as_json"), [("recommend", ()), ("predict", ()), ("predict", ("--json",))]
)
def test_a_long_result_is_printed_a_block_at_a_time(cli, tmp_path, monkeypatch, name, as_json):
    users = np.arange(4000)
    ratings = users, users % 101, users % 5
    gm.MatrixFactorization(rank=2, epochs=1).fit(ratings, save_to=tmp_path / "m")
    listing = ["recommend", tmp_path / "m", "--all", "-k", 100]
    cli(*listing, "-o", tmp_path / "all.parquet")
    words = listing if name == "recommend" else [name, tmp_path / "m", tmp_path / "all.parquet"]

    def peak(*words):
        words = list(map(str, words))
        with (tmp_path / "out").open("w") as out, monkeypatch.context() as patch:
            patch.setattr(sys, "stdout", out)
            app = make_app(words)
            tracemalloc.start()
            try:
                app(words, standalone_mode=False)
                return tracemalloc.get_traced_memory()[1]
            finally:
                tracemalloc.stop()

    assert peak(*words, "-o", tmp_path / "out.csv") + 20e6 > peak(*words, *as_json)
    text = (tmp_path / "out").read_text()
    if as_json:
        assert len(json.loads(text)["predictions"]) == 400_000
    else:
        assert text.count("\n") == 400_000 + (name == "predict")


def test_other_kinds_of_folder_are_refused(cli, folder, tmp_path):
    gm.Graph.from_edges([0], [1], directed=True).save(tmp_path)
    assert "or click model" in cli("predict", tmp_path, folder / "test.csv", status=2).err
    assert "Name a saved recommender" in cli("recommend", tmp_path, "u1", status=2).err


def test_the_shared_commands_serve_a_recommender(cli, folder, tmp_path):
    model = gm.load(folder / "model")
    assert cli("info", folder / "model", "--json").json["settings"]["rank"] == 8
    assert model.most_similar("i3", 1)[0][0] in cli("similar", folder / "model", "i3").out.split()
    cli("export", folder / "model", "-o", tmp_path / "harp")
    assert sorted(path.name for path in (tmp_path / "harp").iterdir()) == ["H-0", "W-0"]
    cli("report", folder / "model", "-o", tmp_path / "page.html")
    assert "rmse" in (tmp_path / "page.html").read_text().lower()


@pytest.fixture(scope="module")
def shop(tmp_path_factory, plays, cli):
    """A log with counts and dates, its split by time, and the default model of the first part."""
    folder, days = (
        tmp_path_factory.mktemp("shop"),
        np.random.default_rng(0).integers(300, size=8000),
    )
    rows = zip(*plays.values(), np.datetime64("2024-01-01") + days, strict=True)
    lines = "".join(f"u{user},{item},{count:g},{day}\n" for user, item, count, day in rows)
    (folder / "log.csv").write_text(f"customer,product,quantity,date\n{lines}")
    cli("split", folder / "log.csv", "--ratings", "--by", "time", "-o", folder / "parts")
    cli("factorize", folder / "parts/train.parquet", "-o", folder / "model")
    return folder


@pytest.mark.parametrize(
    ("options", "method"),
    [
        ("", "als"),
        ("--confidence 5", "als"),
        ("--loss bpr", "sgd"),
        ("--learning-rate 0.3", "sgd"),
        ("--method sgd", "sgd"),
    ],
)
def test_counts_get_als_unless_an_option_names_sgd(cli, shop, tmp_path, options, method):
    ran = cli("factorize", shop / "log.csv", *options.split(), "-o", tmp_path, "--json")
    assert (ran.json["feedback"], ran.json["method"]) == ("counts", method)
    assert "8,000 counts" in ran.err
    lists = cli("recommend", tmp_path, "--all", "-k", 5, "--json").json["recommendations"]
    assert np.mean([row["item"] % 4 == int(row["user"][1:]) % 4 for row in lists]) > 0.95


def test_options_of_both_methods_are_refused(cli, shop, tmp_path):
    words = "--confidence", 5, "--loss", "bpr", "-o", tmp_path
    assert "is for ALS, but --loss" in cli("factorize", shop / "log.csv", *words, status=2).err


def test_evaluate_and_the_report_show_the_baselines(cli, shop, tmp_path):
    train, test = (gm.read_ratings(shop / f"parts/{name}.parquet") for name in ("train", "test"))
    assert train.times.max() < test.times.min() and len(train) + len(test) == 8000
    words = "evaluate", shop / "model", shop / "parts/test.parquet", "-k", 5
    scores = gm.load(shop / "model").evaluate(test, 5)
    assert cli(*words, "--json").json == pytest.approx(scores)
    assert f"recent popularity: {scores['recent_popularity_ndcg']:.4f}" in cli(*words).out
    cli("report", shop / "model", "-o", tmp_path / "page.html")
    assert "recent popularity" in (tmp_path / "page.html").read_text()


def test_a_nightly_update_goes_on_with_the_models_method(cli, shop, tmp_path):
    words = "factorize", shop / "parts/test.parquet", "--init", shop / "model", "-o", tmp_path
    assert cli(*words, "--json").json["method"] == "als"
    assert (len(gm.load(tmp_path).seen), gm.load(tmp_path).chosen) == (
        8000,
        gm.load(words[3]).chosen,
    )


def test_recommend_takes_files_of_items_and_of_pairs(cli, shop, tmp_path):
    (tmp_path / "stock.txt").write_text("".join(f"{item}\n" for item in range(100)))
    model = gm.load(shop / "model")
    best = model.recommend("u3", 1, allow=range(100))[0][0]
    (tmp_path / "never.csv").write_text(f"item,user\n{best},u3\n")
    files = "--allow", tmp_path / "stock.txt", "--exclude", tmp_path / "never.csv"
    rows = cli("recommend", shop / "model", "u3", "u7", *files, "--json").json["recommendations"]
    wanted = model.recommend(["u3", "u7"], allow=range(100), exclude={"u3": [best]})
    assert [row["item"] for row in rows] == [item for each in wanted for item, _ in each]
    assert best not in dict(wanted[0])
    (tmp_path / "never.csv").write_text(f"household_id,product_id\nu3,{best}\n")
    assert '"household_id"' in cli("recommend", shop / "model", "u3", *files, status=2).err
