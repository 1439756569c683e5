"""Labels, weights, the order of a log, threads, and a prediction for every row."""

import contextlib
import dataclasses
import io
import json
import tracemalloc

import numpy as np
import pandas as pd
import pytest

import graphmill as gm
from graphmill.ctr import spool
from graphmill.ctr.rows import NO_WORDS, CodedChunk
from graphmill.ctr.scores import scores_of
from graphmill.io.options import ReadOptions
from tests.ctr.test_trainer import QUICK, TEST, TRAIN, assert_same, planted

LR = gm.ClickTrainer(method="lr", epochs=3)
FRAME = pd.DataFrame(TRAIN)


def text(content):
    return io.BytesIO(content.encode())


def wide(rows, seed=0):
    random = np.random.default_rng(seed)
    cells = random.integers(50, size=(20, rows))
    logit = np.random.default_rng(9).normal(0, 0.4, (20, 50))[np.arange(20)[:, None], cells].sum(0)
    clicked = random.random(rows) < 1 / (1 + np.exp(1 - logit))
    return pd.DataFrame({"label": clicked * 1} | {f"c{i}": each for i, each in enumerate(cells)})


# The order of a log


def test_a_short_log_gives_one_model_in_any_order(tmp_path):
    for label, part in FRAME.groupby("clicked"):
        part.to_csv(tmp_path / f"part-{label}.csv", index=False)
    expected = gm.ClickTrainer().fit(FRAME)
    assert_same(gm.ClickTrainer().fit(FRAME.sort_values(["clicked", "price"])), expected)
    assert_same(gm.ClickTrainer().fit(tmp_path), expected)


def test_a_long_log_sorted_by_label_gives_the_model_of_the_shuffled_one():
    log, test = wide(300_000), wide(20_000, seed=1)
    shuffled, by_label = map(gm.ClickTrainer(method="lr").fit, (log, log.sort_values("label")))
    expected, found = shuffled.evaluate(test), by_label.evaluate(test)
    assert found["logloss"] == pytest.approx(expected["logloss"], abs=0.002)
    assert found["mean_prediction"] == pytest.approx(found["base_rate"], rel=0.03)
    for rows in ("train", "validation"):
        assert by_label.scores[f"{rows}_auc"] == pytest.approx(found["auc"], abs=0.015)


@pytest.mark.parametrize("rate", [0.002, 0.5])
def test_windows_hold_every_row_once_and_each_is_a_fair_sample(rate, monkeypatch):
    monkeypatch.setattr(spool, "_MOST_SLAB_ROWS", 40)
    count, size = 200_000, 10_000
    labels, ones = (np.arange(count) >= count * (1 - rate)).astype("f4"), np.ones(size, "f4")
    with contextlib.closing(spool.ScratchFile()) as file:
        slabs = []
        for start in range(0, count, size):
            numbers = np.arange(start, start + size, dtype=np.uint64)
            no_pairs = np.zeros(size + 1, np.int64), NO_WORDS
            chunk = CodedChunk(labels[numbers], ones, numbers[None], *no_pairs, np.arange(size))
            slabs.append(spool.write_slabs(file, chunk, np.uint64(start))[0])
        kept = spool.Spool(file, slabs, seed=0)
        windows = [kept.dealt(window).column(0) for window in range(kept.windows)]
    assert len(windows) == 20 and (np.sort(np.concatenate(windows)) == np.arange(count)).all()
    for rows in windows:
        assert labels[rows].mean() == pytest.approx(rate, rel=0.25)
        assert rows.mean() == pytest.approx(count / 2, rel=0.02)


def test_memory_is_level_at_ten_times_the_rows(monkeypatch, tmp_path):
    monkeypatch.setattr("graphmill.ctr.data._IN_MEMORY", 100_000)
    monkeypatch.setattr("graphmill.ctr.data._TRIAL_CELLS", 200_000)
    monkeypatch.setattr("graphmill.ctr.spool._WINDOW_SLABS", 16)
    monkeypatch.setattr("graphmill.io.sources.BLOCK_BYTES", 1 << 17)
    header, rows = wide(20_000).to_csv(index=False).split("\n", 1)
    peaks = []
    for times in (1, 1, 10):  # the first compiles
        (tmp_path / "log.csv").write_text(f"{header}\n{rows * times}")
        tracemalloc.start()
        gm.ClickTrainer(method="lr", epochs=2, threads=1).fit(tmp_path / "log.csv")
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[2] < 1.2 * peaks[1]


def test_a_temporary_folder_that_cannot_be_written_is_named(long_logs, monkeypatch, tmp_path):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path / "absent"))
    with pytest.raises(gm.InputError, match=r"absent.*TMPDIR"):
        LR.fit(TRAIN)


@pytest.mark.parametrize("streamed", [False, True])
def test_a_log_in_order_of_time_is_validated_on_its_last_rows_and_ends_on_them(streamed, request):
    if streamed:
        request.getfixturevalue("long_logs")
    random = np.random.default_rng(0)
    ad = np.where(
        np.arange(8000) < 7760, random.choice([*"ab"], 8000), random.choice([*"cd"], 8000)
    )
    log = {"ad": ad, "clicked": random.random(8000) < np.where(np.isin(ad, [*"ac"]), 0.9, 0.1)}
    model = gm.ClickTrainer(method="lr", order="time", validation=0.03, batch_size=16).fit(log)
    assert model.scores["validation_auc"] < 0.85 < model.scores["train_auc"]
    likely, unlikely = model.predict({"ad": ["c", "d"]})
    assert likely > 0.6 and unlikely < 0.4
    with pytest.raises(gm.InputError, match="sorted by label"):
        gm.ClickTrainer(order="time").fit(FRAME.sort_values("clicked"))


# Threads and tuning


@pytest.mark.parametrize("method", ["fm", "lr"])
@pytest.mark.parametrize("tags", [False, True])
def test_threads_that_share_each_step_give_one_model(method, tags, long_logs, monkeypatch):
    monkeypatch.setattr("graphmill.ctr.fm._LEAST_TASK", 16)
    log = TRAIN | ({"tags": [f"a{i % 3}|b{i % 7}" for i in range(4000)]} if tags else {})
    one, *others = (gm.ClickTrainer(method=method, epochs=2, threads=n).fit(log) for n in (1, 2, 7))
    for other in others:
        assert_same(other, one)


def test_later_epochs_neither_parse_nor_look_up(long_logs, monkeypatch):
    calls, dealt = [], spool.Spool.dealt
    monkeypatch.setattr(spool.Spool, "dealt", lambda *given: calls.append(0) or dealt(*given))
    dataclasses.replace(LR, epochs=1).fit(TRAIN)
    once = len(calls)
    assert len(LR.fit(TRAIN).history) == 3 and len(calls) == 2 * once > 10


def test_the_penalty_is_chosen_on_held_out_rows_unless_given():
    chosen = gm.ClickTrainer().fit(TRAIN)
    for penalty in (0.001, 0.3):
        given = gm.ClickTrainer(
            regularization=penalty, learning_rate=chosen.settings["learning_rate"]
        ).fit(TRAIN)
        assert given.settings["regularization"] == penalty
        assert given.scores["validation_logloss"] > chosen.scores["validation_logloss"]


def test_a_large_batch_is_reached_gradually_and_does_not_overshoot(long_logs, monkeypatch):
    monkeypatch.setattr("graphmill.ctr.run._LEAST_STEPS", 1)
    monkeypatch.setattr("graphmill.ctr.spool._WINDOW_SLABS", 512)
    log = wide(20_000)
    gradual = gm.ClickTrainer(epochs=1).fit(log)
    at_once = gm.ClickTrainer(epochs=1, batch_size=gradual.settings["batch_size"]).fit(log)
    assert gradual.scores["train_logloss"] < at_once.scores["train_logloss"] - 0.02


def test_a_long_log_stops_after_one_epoch_only_if_its_ids_are_rare(long_logs):
    rare = {f"id{i}": np.random.default_rng(i).integers(3000, size=4000) for i in range(3)}
    by_heart = gm.ClickTrainer().fit(TRAIN | rare, categorical=list(rare))
    assert len(by_heart.history) == 1 < len(gm.ClickTrainer().fit(planted(20_000)[0]).history)


def test_a_long_logs_penalty_falls_while_it_holds_the_model_back(long_logs, monkeypatch, tmp_path):
    monkeypatch.setattr("graphmill.ctr.tuning._LONG_LOG_PENALTY", 0.3)
    log, trainer = planted(8000)[0], gm.ClickTrainer(epochs=6, validation=0.1)
    held_back, steered = dataclasses.replace(trainer, regularization=0.3).fit(log), trainer.fit(log)
    assert steered.history[0]["penalty"] == 0.3 > steered.settings["regularization"]
    assert steered.evaluate(TEST)["logloss"] < held_back.evaluate(TEST)["logloss"] - 0.02
    dataclasses.replace(trainer, epochs=3).fit(log, checkpoint=tmp_path)
    assert_same(trainer.fit(log, checkpoint=tmp_path, resume=True), steered)


# Labels


def test_a_label_of_two_words_asks_for_the_positive_one(cli, tmp_path):
    log = FRAME.assign(clicked=np.where(FRAME["clicked"], ">50K", "<=50K"))
    log.to_csv(path := tmp_path / "a.csv", index=False)
    for more in ([], ["--skip-bad-rows"]):
        assert "--positive" in cli("ctr", path, "-o", tmp_path / "m", *more, status=2).err
    cli("ctr", path, "-o", tmp_path / "m", "--positive", ">50K", "--epochs", 2)
    model = gm.load(tmp_path / "m")
    assert_same(model, QUICK.fit(FRAME))
    assert model.evaluate(log) == QUICK.fit(FRAME).evaluate(FRAME)
    assert_same(QUICK.fit(FRAME.assign(clicked=2 - FRAME["clicked"]), positive=1), model)
    with pytest.raises(gm.InputError, match=r'50K\." is not ">50K" or "<=50K"'):
        model.evaluate(log.assign(clicked=log["clicked"] + "."))
    with pytest.raises(gm.InputError, match='is not "rich" or'):
        QUICK.fit(log, positive="rich")


@pytest.mark.parametrize(
    "content", ["y,is_clicked,a\n1,0,x\n0,1,y\n", "y,Clicked_on_Ad\n1,0\n0,1\n", "1,0,7\n0,1,8\n"]
)
def test_two_columns_that_may_be_the_label_get_a_question(content):
    with pytest.raises(gm.InputError, match=r"which is the label\. Pass label=.* or label="):
        LR.fit(text(content))


@pytest.mark.parametrize(
    ("content", "label"),
    [
        ("Age,Male,Clicked_on_Ad\n30,1,0\n40,0,1\n", "Clicked_on_Ad"),
        ("clicked_before,clicked\n1,0\n0,1\n", "clicked"),
        ("class,y\n1,0\n2,1\n3,1\n", "y"),
    ],
)
def test_the_label_is_found_by_its_name_and_values(content, label):
    assert LR.fit(text(content)).columns.label == label


def test_a_column_that_gives_the_label_away_draws_a_warning():
    spent = FRAME["clicked"] * np.random.default_rng(0).random(4000)
    with pytest.warns(gm.GraphmillWarning, match='"spent" alone gives the label away') as caught:
        LR.fit(FRAME.assign(spent=spent))
    assert len(caught) == 1


# Weights


def down_sampled():
    log, test = wide(40_000), wide(20_000, seed=1)
    return log[(log["label"] == 1) | (np.arange(len(log)) % 5 == 0)], test


@pytest.mark.parametrize("how", ["negative_rate", "weight", "sample_weight"])
def test_down_sampled_negatives_are_corrected(how):
    log, test = down_sampled()
    if how == "negative_rate":
        model = gm.ClickTrainer(method="lr", negative_rate=0.2).fit(log)
    else:
        name, given = ("w", {"weight": "w"}) if how == "weight" else (how, {})
        weighted = log.assign(**{name: np.where(log["label"], 100, 500)})
        model = gm.ClickTrainer(method="lr").fit(weighted, **given)
    assert len(model.columns.rules) == 20
    found = model.evaluate(test)
    assert found["mean_prediction"] == pytest.approx(found["base_rate"], rel=0.05)
    assert abs(np.diff(model.diagnosis.calibration).mean()) < 0.03


def test_weights_count_as_repeats_in_training_and_in_scores():
    ad, clicked, weight = ["a", "a", "b", "b"] * 500, [1, 0] * 1000, [3, 1, 1, 4] * 500
    model = dataclasses.replace(LR, epochs=40).fit(
        {"ad": ad, "y": clicked, "n": weight}, weight="n"
    )
    np.testing.assert_allclose(model.predict({"ad": ["a", "b"]}), [0.75, 0.2], atol=0.02)
    lines = (f"{y} {n} |x {a}\n" for y, n, a in zip(clicked, weight, ad, strict=True))
    from_vw = dataclasses.replace(LR, epochs=40).fit(text("".join(lines)))
    np.testing.assert_allclose(from_vw.predict(text("1 |x a\n1 |x b\n")), [0.75, 0.2], atol=0.02)
    random = np.random.default_rng(0)
    labels, chances, counts = (
        random.integers(2, size=99),
        random.random(99).round(1),
        random.integers(4, size=99),
    )
    repeated = np.repeat(labels, counts), np.repeat(chances, counts), np.ones(counts.sum())
    assert scores_of(labels, chances, counts) == pytest.approx(scores_of(*repeated))


@pytest.mark.parametrize("weight", ["-1", "", "heavy"])
def test_a_bad_weight_is_a_bad_row(weight):
    with pytest.raises(gm.InputError, match="line 3: the weight"):
        LR.fit(text(f"label,a,sample_weight\n1,x,2\n0,y,{weight}\n0,y,1\n"))


# Predictions


@pytest.mark.parametrize("repeats", [1, 5000])
def test_every_data_row_gets_a_prediction(repeats):
    model = LR.fit(text("query,cat,label\n" + "shoes,1,1\n# of days,3,0\n,,1\n,,\n,,0\n" * 20))
    assert model.rows == 80
    typed = model.predict({"query": ["shoes", None, "# of days"], "cat": [1, None, 3]})
    found = model.predict(text("query,cat\n" + "shoes,1\n,\n# of days,3\n# a remark\n\n" * repeats))
    assert found.tolist() == typed.tolist() * repeats and len({*found}) == 3


@pytest.mark.parametrize("lines", ["1:0.5 3:2\n2:1\n", "1:1 3:1\n2:1 4:1\n", "1:5 3:2\n2:7 4:3\n"])
def test_libsvm_lines_need_no_label(lines):
    model = LR.fit(text("1 1:1 3:2\n0 2:1 4:1\n" * 9))
    labelled = "".join(f"1 {line}\n" for line in lines.splitlines())
    assert model.predict(text(lines)).tolist() == model.predict(text(labelled)).tolist()


def test_the_first_row_and_a_lone_column_may_be_empty_or_like_a_comment():
    model = LR.fit({"query": ["shoes", "", "#1", "#1"] * 20, "label": [1, 1, 0, 1] * 20})
    expected = model.predict({"query": ["#1", "", "shoes"]}).tolist()
    assert model.predict(text('query\n#1\n""\nshoes\n')).tolist() == expected
    assert model.predict(text("query,n\n#1,3\n,\nshoes,1\n")).tolist() == expected
    assert model.predict(text("query,n\n,\nshoes,1\n,\n")).tolist() == [*expected[1:], expected[1]]


@pytest.mark.parametrize("repeats", [1, 9000])
@pytest.mark.parametrize("odd", ["#1001,2,c", "# of days,2,c", "#N/A,,c", "% off,2,c", "#N/A,,"])
def test_a_line_of_the_tables_width_is_a_row_wherever_it_stands(odd, repeats):
    rows = ['5,1,"a,b"', "6,1,c", odd, "7,2,c", "8,1,c"]
    labelled = "".join(f"{row},{at % 2}\n" for at, row in enumerate(rows * 6))
    model = LR.fit(text("order,visits,site,label\n" + labelled), categorical="order,visits")
    assert model.rows == 30
    expected = dict(
        zip(rows, model.predict(text("order,visits,site,label\n" + labelled)), strict=False)
    )
    for header in ("order,visits,site\n", ""):
        for lines in (rows * repeats, [odd, *rows[1:]] * repeats):
            found = model.predict(text(header + "\n".join(lines)))
            assert found.tolist() == [expected[line] for line in lines]
    assert model.predict(text(f"order,visits,site\n{odd}\n")).tolist() == [expected[odd]]


def test_a_part_may_hold_only_rows_that_look_like_comments(tmp_path):
    model = LR.fit(text("1,a,1\n0,b,2\n" * 9))
    (tmp_path / "part-1.csv").write_text("a,1\nb,2\n")
    (tmp_path / "part-2.csv").write_text("# of days,2\n")
    assert len(model.predict(tmp_path)) == 3
    assert len(model.predict(text("# site,n\na,1\nb,2\n"))) == 2  # as NumPy writes a header


@pytest.mark.parametrize(("yes", "no", "given"), [(1, 0, {}), ("won", "lost", {"positive": "won"})])
@pytest.mark.parametrize("header", ["site,label\n", ""])
def test_a_comment_of_the_tables_width_is_told_by_its_label(yes, no, given, header):
    remark = "# exported Monday, by Ann\n"
    content = f"{header}{remark}a,{yes}\n{remark}b,{no}\n# of days,{no}\na,{yes}\nb,{no}\n"
    model = LR.fit(text(content), label=2, header=bool(header), **given)
    assert model.rows == 5
    with pytest.warns(gm.GraphmillWarning, match="3 comments among the rows|2 comments"):
        found = model.predict_file(
            text(f"{content}a,b,c\n{remark}b,{no}\n"),
            ReadOptions(skip_bad_rows=True, header=bool(header)),
            keep="1",
        )[0]
    assert found[0].to_pylist() == ["a", "b", "# of days", "a", "b", None, "b"]
    assert np.isnan(found["prediction"]).tolist() == [False] * 5 + [True, False]


def test_a_frame_without_rows_gives_no_predictions_but_a_file_is_refused():
    model = LR.fit(FRAME)
    assert model.predict(FRAME[:0]).shape == (0,)
    with pytest.raises(gm.InputError, match="no rows"):
        model.predict(text("user,item,price\n"))


def test_predict_carries_columns_through_past_skipped_rows(cli, tmp_path):
    (model := QUICK.fit(TRAIN)).save(tmp_path / "m")
    (log := tmp_path / "a.csv").write_text(
        "id,user,item,price\n007,1,a,.5\nbad\n=1+1,2,b,x\n9,3,,1\n"
    )
    words = ["predict", tmp_path / "m", log, "--skip-bad-rows", "--keep", "id,user"]
    cli(*words, "-o", tmp_path / "out.parquet")
    found = pd.read_parquet(tmp_path / "out.parquet")
    assert found[["id", "user"]].fillna("-").to_numpy().tolist() == [
        ["007", "1"],
        ["-", "-"],
        ["=1+1", "2"],
        ["9", "3"],
    ]
    assert found["prediction"].isna().tolist() == [False, True, True, False]
    assert found["prediction"][3] == model.predict({"user": [3], "item": [""], "price": [1]})[0]
    assert "'=1+1" in cli(*words).out
    assert 'no column "nope"' in cli(*words[:-1], "nope", status=2).err


# The report


def test_the_report_and_evaluate_show_the_base_rate(tmp_path):
    gm.ClickTrainer().fit(FRAME.rename(columns={"user": "<b>user id"})).save(tmp_path / "m")
    model = gm.load(tmp_path / "m")
    found, rate = model.evaluate(TEST | {"<b>user id": TEST["user"]}), TEST["clicked"].mean()
    entropy = -rate * np.log(rate) - (1 - rate) * np.log(1 - rate)
    assert found["logloss"] < found["base_rate_logloss"] == pytest.approx(entropy)
    assert (found["base_rate"], found["base_rate_auc"]) == (pytest.approx(rate), 0.5)
    assert list(model.importance)[-1] == "price"
    gm.write_report(model, tmp_path / "page.html")
    page = (tmp_path / "page.html").read_text()
    assert all(title in page for title in ("Calibration", "Columns that mattered", "the base rate"))
    assert page.count("<title>predicted") == 10 and "<b>user" not in page


def test_the_command_evaluates_beside_the_base_rate(cli, tmp_path):
    (model := QUICK.fit(TRAIN)).save(tmp_path / "m")
    pd.DataFrame(TEST).to_csv(test := tmp_path / "a.csv", index=False)
    found = cli("evaluate", tmp_path / "m", test, "--threads", 1, "--json").json
    assert found == model.evaluate(TEST) and found["logloss"] < found["base_rate_logloss"]


@pytest.mark.parametrize("command", ["predict", "evaluate"])
def test_the_commands_refuse_columns_for_a_click_model(command, cli, tmp_path):
    LR.fit(TRAIN).save(tmp_path / "m")
    FRAME.to_csv(log := tmp_path / "a.csv", index=False)
    assert "does not apply" in cli(command, tmp_path / "m", log, "--columns", "1,2", status=2).err


def test_importance_is_the_rise_in_loss_when_a_column_is_shuffled():
    model = QUICK.fit(FRAME)
    loss = model.evaluate(FRAME)["logloss"]
    for name, rise in model.importance.items():
        shuffled = FRAME.assign(**{name: np.roll(FRAME[name], 1)})
        assert rise == pytest.approx(model.evaluate(shuffled)["logloss"] - loss, rel=0.1, abs=0.01)


@pytest.mark.parametrize(
    "change", [{"bins": [[2, 1]]}, {"kind": "other"}, {"time_parts": ["week"]}]
)
def test_a_save_with_unsound_rules_is_refused(change, tmp_path):
    LR.fit(TRAIN).save(tmp_path)
    manifest = json.loads((tmp_path / "graphmill.json").read_text())
    manifest["meta"]["columns"]["rules"][-1] |= change
    (tmp_path / "graphmill.json").write_text(json.dumps(manifest))
    with pytest.raises(gm.InputError, match="damaged"):
        gm.load(tmp_path)
