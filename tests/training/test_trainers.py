"""What every trainer and its model have in common."""

import numpy as np
import pytest

import graphmill as gm

ROWS = np.arange(200)
USERS, ITEMS = ROWS % 20, ROWS // 20
TEXT = [["a", "b", "c"], ["c", "b"]] * 20


@pytest.fixture(params=["DeepWalk", "Node2Vec", "LINE", "Word2Vec", "ratings", "clicks"])
def job(request):
    """A quick trainer, and data for it."""
    if request.param == "ratings":
        return gm.MatrixFactorization(rank=16, epochs=2), (USERS, ITEMS, 1 + ROWS % 5)
    if request.param == "clicks":
        return gm.ClickTrainer(epochs=2), {"user": USERS, "item": ITEMS, "label": ROWS % 2}
    data = TEXT if request.param == "Word2Vec" else gm.generate_graph(20, 60)
    return getattr(gm, request.param)(dim=16, epochs=2), data


def test_a_model_has_its_record_and_a_save_keeps_it(job, tmp_path):
    trainer, data = job
    model = trainer.fit(data=data)
    assert [entry["epoch"] for entry in model.history] == [1, 2]
    assert {"loss", "samples", "seconds", "phases", "trace"} <= model.history[0].keys()
    assert {"method", "seed", "epochs", "learning_rate"} <= model.settings.keys()
    assert repr(model).startswith(f"<{type(model).__name__}: ")
    model.save(tmp_path)
    back = gm.load(tmp_path)
    for view in (repr, lambda each: (each.history, each.settings, each.scores)):
        assert view(back) == view(model)


def test_a_model_can_be_saved_by_fit_and_started_from(job, tmp_path):
    trainer, data = job
    history = trainer.fit(data, save_to=tmp_path)
    assert gm.load(tmp_path).history == history
    assert type(trainer.fit(data, init=tmp_path)) is type(gm.load(tmp_path))


def test_wrong_arguments_are_refused_before_the_data_is_read(job, tmp_path):
    (tmp_path / "notes.txt").touch()
    for arguments, message in [
        ({"checkpoint": True}, "must name a folder"),
        ({"resume": True}, "Pass checkpoint="),
        ({"init": 3}, "or its folder"),
        ({"save_to": tmp_path}, "holds other files"),
        ({"checkpoint": tmp_path / "m", "save_to": tmp_path / "m"}, "its own folder"),
    ]:
        with pytest.raises(gm.InputError, match=message):
            job[0].fit(tmp_path / "missing.csv", **arguments)


def test_factorisation_takes_the_readers_options(tmp_path):
    (path := tmp_path / "a.csv").write_text("stars,a,b\n5,1,1\nbad,1,2\n3,2,2\n")
    with pytest.warns(gm.GraphmillWarning, match="bad rows? skipped"):
        model = gm.MatrixFactorization(rank=16).fit(path, columns="a,b,stars", skip_bad_rows=True)
    assert model.mean == 4
