"""A log means the same in every form, and a mismatch is said aloud."""

import dataclasses
import io
import logging
import warnings

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

import graphmill as gm
from graphmill.ctr.features import ColumnRule

ROWS = np.arange(160)
LOG = {"click": ROWS % 2, "site": np.where(ROWS % 2, "a", "b"), "buy": ROWS // 2 % 2}


@pytest.mark.parametrize(
    "feature", [ROWS % 2 == 1, pd.Timestamp("2024-01-01 10:00") + pd.to_timedelta(ROWS % 2, "h")]
)
def test_booleans_and_times_are_the_same_features_in_csv_and_a_dataframe(tmp_path, feature):
    frame = pd.DataFrame({"click": ROWS % 2, "feature": feature})
    frame.to_csv(tmp_path / "log.csv", index=False)
    model = gm.ClickTrainer(epochs=2).fit(tmp_path / "log.csv")
    np.testing.assert_array_equal(model.predict(frame), model.predict(tmp_path / "log.csv"))
    assert model.evaluate(frame)["auc"] == 1


def test_a_log_of_unknown_features_gets_a_warning():
    model = gm.ClickTrainer(epochs=1).fit(LOG)
    with pytest.warns(gm.GraphmillWarning, match="knows none of the features"):
        model.predict({"site": ["x"] * 20, "buy": [7] * 20})


def test_a_warm_start_refuses_another_label():
    trainer = gm.ClickTrainer(epochs=1)
    with pytest.raises(gm.InputError, match="its own label"):
        trainer.fit(LOG, init=trainer.fit(LOG), label="buy")


def test_a_bad_row_in_the_test_log_does_not_cost_the_model():
    with pytest.warns(gm.GraphmillWarning, match="not scored.*is not 1, 0 or -1"):
        model = gm.ClickTrainer(epochs=2).fit(LOG, test=LOG | {"click": np.append(ROWS[1:] % 2, 2)})
    assert "test_auc" not in model.scores and model.evaluate(LOG)["auc"] == 1


def score_a_bad_test_log(group, folder):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        model = gm.ClickTrainer(epochs=2, group=group).fit(folder / "a.csv", folder / "b.csv")
    said = sum("not scored" in str(each.message) for each in caught)
    return said, "test_auc" in model.scores, model.evaluate(LOG)["auc"]


def test_nor_does_it_on_several_ranks(ranks, tmp_path):
    pd.DataFrame(LOG).to_csv(tmp_path / "a.csv", index=False)
    (tmp_path / "b.csv").write_text((tmp_path / "a.csv").read_text() + "2,a,1\n")
    assert list(ranks(2, score_a_bad_test_log, tmp_path)) == [(1, False, 1), (0, False, 1)]


def test_a_column_of_few_values_that_are_all_unknown_gets_a_warning():
    log = pd.DataFrame(LOG | {"user": [f"u{row // 2}" for row in ROWS]})
    model = gm.ClickTrainer(epochs=1).fit(log)
    capitals = log.assign(site=log["site"].str.upper().where(ROWS > 3))
    with pytest.warns(gm.GraphmillWarning, match='has in "site". Check'):
        model.predict(capitals)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        model.predict(log.assign(user=log["user"] + "new"))
        model.predict(pd.concat([capitals, log[:1]]))


@pytest.mark.parametrize("first", ["ignore", "numeric"])
def test_a_warm_start_does_not_guess_the_weight_again(first):
    trainer, log = gm.ClickTrainer(epochs=1), LOG | {"sample_weight": 1 + ROWS % 3}
    older = trainer.fit(log, **{first: "sample_weight"})
    assert older.columns.weight is None
    assert trainer.fit(log, init=older).columns == older.columns


def test_a_warm_start_keeps_its_weight_unless_that_is_ignored():
    trainer, log = gm.ClickTrainer(epochs=1), LOG | {"w": 1 + ROWS % 3}
    older = trainer.fit(log, weight="w")
    assert trainer.fit(log, init=older).columns == older.columns
    assert trainer.fit(log, init=older, ignore="w").columns.weight is None


def test_a_model_of_format_1_does_not_trim_typed_text():
    trainer, log = gm.ClickTrainer(epochs=9), LOG | {"site": np.where(ROWS % 2, " a", "a")}
    older = trainer.fit(LOG, ignore="buy")
    older.columns = dataclasses.replace(older.columns, rules=(ColumnRule("site", "text"),))
    model = trainer.fit(log, init=older)
    padded, bare = model.predict({"site": [" a", "a"]})
    assert padded > bare == model.predict(io.BytesIO(b"site,buy\n a,1\n"), header=True)[0]


def test_the_note_names_columns_as_the_file_does(caplog):
    with caplog.at_level(logging.INFO, "graphmill"):
        gm.ClickTrainer(epochs=1).fit(LOG)
    assert 'columns "site", "buy", label="click"' in caplog.text


def test_a_column_of_structs_is_refused():
    with pytest.raises(gm.InputError, match='"more" holds struct'):
        gm.ClickTrainer().fit(pa.table(LOG | {"more": [{"a": 1}] * len(ROWS)}))


INCOMES = pd.DataFrame({"site": LOG["site"], "target": np.where(ROWS % 2, ">50K", "<=50K")})


@pytest.mark.parametrize("first_other", [0, 100])
def test_other_labels_cost_the_scores_but_no_prediction(cli, tmp_path, first_other):
    model = gm.ClickTrainer(epochs=2).fit(INCOMES, positive=">50K")
    model.save(tmp_path / "model")
    dotted = INCOMES.assign(target=INCOMES.target + np.where(first_other <= ROWS, ".", ""))
    dotted.to_csv(tmp_path / "test.csv", index=False)
    ran = cli("predict", tmp_path / "model", tmp_path / "test.csv", "-o", tmp_path / "out.csv")
    said = " ".join(ran.err.split())
    assert '"<=50K.", ">50K."' in said and "not scored" in said and "auc" not in ran.out.lower()
    expected = model.predict(INCOMES[["site"]])
    np.testing.assert_allclose(pd.read_csv(tmp_path / "out.csv").prediction, expected, 1e-5)
    np.testing.assert_array_equal(model.predict(dotted), expected)
    with pytest.warns(gm.GraphmillWarning, match="in the order of training"):
        model.predict(dotted.set_axis([0, 1], axis=1))


def test_a_test_log_of_other_labels_is_refused_before_training(monkeypatch):
    monkeypatch.delattr("graphmill.ctr.run.ClickRun.train")
    dotted = INCOMES.assign(target=INCOMES.target + ".")
    with pytest.raises(gm.InputError, match=r'not ">50K" or "<=50K", such as "<=50K.", ">50K."'):
        gm.ClickTrainer().fit(INCOMES, test=dotted, positive=">50K")


@pytest.mark.parametrize(
    "labels", [ROWS % 2 == 1, ROWS % 2 * 2.0 - 1, np.where(ROWS % 2, "Yes", "No")]
)
def test_a_test_log_may_spell_the_usual_labels_in_any_way(labels):
    assert gm.ClickTrainer(epochs=2).fit(LOG, test=LOG | {"click": labels}).scores["test_auc"] == 1


def test_a_suggested_value_is_quoted_for_the_shell(cli, tmp_path):
    INCOMES.to_csv(tmp_path / "log.csv", index=False)
    said = cli("ctr", tmp_path / "log.csv", "--header", "-o", tmp_path / "model", status=2).err
    assert "--positive '<=50K' or --positive '>50K'" in said


def test_one_row_is_told_how_to_become_a_table():
    model, row = gm.ClickTrainer(epochs=1).fit(LOG), pd.DataFrame(LOG).iloc[0]
    for given in (row, row.to_dict(), {"site": "a"}):
        with pytest.raises(gm.InputError, match=r"For one row, pass df.iloc\[\[0\]\]"):
            model.predict(given)


@pytest.mark.parametrize(("method", "notes"), [("lr", 1), ("fm", 0)])
def test_a_penalty_without_effect_is_noted(caplog, method, notes):
    with caplog.at_level(logging.INFO, "graphmill"):
        gm.ClickTrainer(method=method, regularization=0.1, epochs=2).fit(LOG)
    assert caplog.text.count("regularization has no effect") == notes


def test_shifted_columns_without_names_are_refused(cli, tmp_path):
    frame = pd.DataFrame({"visits": ROWS % 7, "age": 20 + ROWS % 9, "click": ROWS % 2})
    frame.to_csv(tmp_path / "train.csv", header=False, index=False)
    frame[["visits", "age"]].to_csv(tmp_path / "new.csv", header=False)  # row numbers come first
    cli("ctr", tmp_path / "train.csv", "--label", 3, "--epochs", 1, "-o", tmp_path / "model")
    refusal = cli("predict", tmp_path / "model", tmp_path / "new.csv", status=2).err
    assert "in the order of training" in " ".join(refusal.split())


def test_rows_that_cannot_be_scored_get_no_verdict(cli, tmp_path):
    frame = pd.DataFrame(LOG)[["click", "site"]].assign(w=1)
    gm.ClickTrainer(epochs=1).fit(frame, weight="w").save(tmp_path / "model")
    frame[frame.click == 0].to_csv(tmp_path / "misses.csv", index=False)
    said = cli("evaluate", tmp_path / "model", tmp_path / "misses.csv").out
    assert "no AUC" in said and "worse" not in said
    with pytest.raises(gm.InputError, match="no row with a weight above 0"):
        gm.load(tmp_path / "model").evaluate(frame.assign(w=0))
