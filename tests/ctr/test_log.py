"""A log means the same in every form, and a mismatch is said aloud."""

import numpy as np
import pandas as pd
import pytest

import graphmill as gm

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
