"""What every trainer and its model have in common."""

import errno
import os
import shutil
import subprocess
import sys

import numpy as np
import pytest

import graphmill as gm
from graphmill.store import write
from graphmill.training.checkpoints import Checkpoints
from tests.io.test_store import flip_a_bit

ROWS = np.arange(200)
USERS, ITEMS = ROWS % 20, ROWS // 20
TEXT = [["a", "b", "c"], ["c", "b"]] * 20


@pytest.fixture(params=["DeepWalk", "Node2Vec", "LINE", "Word2Vec", "ratings", "clicks"])
def job(request):
    """A quick trainer, and data for it."""
    if request.param == "ratings":
        return gm.MatrixFactorization(rank=16, epochs=2), (USERS, ITEMS, 1 + ROWS % 5)
    if request.param == "clicks":
        return gm.ClickTrainer(epochs=2), {"user": USERS, "item": ITEMS, "label": ROWS % 3 == 0}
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


def test_a_damaged_model_is_not_started_from_or_saved_again(job, tmp_path):
    trainer, data = job
    trainer.fit(data, save_to=tmp_path / "m")
    flip_a_bit(tmp_path / "m", "rows", "item_factors", "vectors")
    for attempt in (
        lambda: trainer.fit(data, init=tmp_path / "m"),
        lambda: trainer.fit(data, init=gm.load(tmp_path / "m")),
        lambda: gm.load(tmp_path / "m").save(tmp_path / "copy"),
        lambda: gm.load(tmp_path / "m").save(tmp_path / "m"),
    ):
        with pytest.raises(gm.InputError, match="does not match its checksum"):
            attempt()
    assert not (tmp_path / "copy").exists()


@pytest.fixture(params=["embed", "word2vec", "factorize", "ctr"])
def command(request, tmp_path):
    """A quick command that trains, without its output."""
    rows = [f"{row % 2},{row % 20},{1 + row // 20}" for row in ROWS]
    lines = {"ctr": ["label,a,b", *rows], "word2vec": [row.replace(",", " ") for row in rows]}
    pairs = ["source,target" if request.param == "embed" else "user,item", *(r[2:] for r in rows)]
    (tmp_path / "data").write_text("\n".join(lines.get(request.param, pairs)))
    return [request.param, tmp_path / "data", "--epochs", 1]


@pytest.mark.parametrize("replacing", [False, True])
def test_a_run_whose_model_was_not_saved_is_not_replaced(
    cli, command, tmp_path, monkeypatch, replacing
):
    words, commit = [*command, "-o", tmp_path / "m"], write._commit

    def only_checkpoints(writer, kind, parents):
        if kind != "checkpoint":
            raise OSError(errno.ENOSPC, "No space left on device")
        commit(writer, kind, parents)

    if replacing:
        cli(*words)
    with monkeypatch.context() as patch:
        patch.setattr(write, "_commit", only_checkpoints)
        cli(*words, status=1)
    assert "--resume" in cli(*words, "--seed", 1, status=2).err
    assert "Epoch" not in cli(*words, "--resume").err
    os.utime(next(tmp_path.glob("m/checkpoints/*/graphmill.json")))  # as a copy of the folder may
    cli(*words, "--seed", 1)


def test_factorisation_takes_the_readers_options(tmp_path):
    (path := tmp_path / "a.csv").write_text("stars,a,b\n5,1,1\nbad,1,2\n3,2,2\n")
    with pytest.warns(gm.GraphmillWarning, match="bad rows? skipped"):
        model = gm.MatrixFactorization(rank=16).fit(path, columns="a,b,stars", skip_bad_rows=True)
    assert model.mean == 4


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="needs named pipes")
def test_a_second_run_is_refused_before_it_reads_and_a_killed_one_blocks_nothing(
    cli, command, tmp_path
):
    os.mkfifo(pipe := tmp_path / "pipe")
    name, output = command[0], ("-o", tmp_path / "m")
    first = subprocess.Popen([sys.executable, "-m", "graphmill", name, pipe, *output])
    with first, pipe.open("w"):  # the pipe opens once the first run is reading
        try:
            for more in ((), ("--resume",)):
                refused = cli(name, tmp_path / "missing", *output, *more, status=2)
                assert "Another run is training" in refused.err
        finally:
            first.kill()
    cli(*command, *output)
    assert [path.name for path in tmp_path.glob("m/checkpoints/*")] == ["checkpoint-000001"]


def test_a_warm_start_in_place_keeps_what_the_new_data_lacks(cli, tmp_path):
    (tmp_path / "old.csv").write_text("user,item,rating\nann,1,5\nann,2,1\nbo,2,4\nbo,3,2\n")
    (tmp_path / "new.csv").write_text("user,item,rating\nbo,3,1\ncy,3,5\ncy,x,2\n")
    (tmp_path / "old.log").write_text("label,site\n1,a\n0,b\n")
    (tmp_path / "new.log").write_text("label,site\n1,c\n0,b\n")
    models = []
    for name, ending in (("factorize", "csv"), ("ctr", "log")):
        cli(name, tmp_path / f"old.{ending}", "-o", folder := tmp_path / name)
        models.append(gm.load(folder))
        cli(name, tmp_path / f"new.{ending}", "--init", folder, "-o", folder)
        models.append(gm.load(folder))
    old, new, old_clicks, new_clicks = models
    np.testing.assert_allclose(new.predict("ann", [1, 2]), old.predict("ann", [1, 2]), rtol=1e-6)
    assert {item for item, _ in new.recommend("ann")} == {"3", "x"}
    keys = old_clicks.table.keys()
    same = (new_clicks.table.pull(keys, create=False) == old_clicks.table.pull(keys)).all(axis=1)
    assert (len(new_clicks.table), same.sum()) == (3, 1)


def test_a_run_survives_the_loss_of_its_checkpoints_and_a_disk_too_full_for_the_last(
    tmp_path, monkeypatch
):
    trainer, ratings = (
        gm.MatrixFactorization(rank=16, epochs=4, checkpoint_epochs=1),
        (USERS, ITEMS),
    )
    folders, calls = {"checkpoint": tmp_path / "checkpoints", "save_to": tmp_path}, []
    would_crowd = Checkpoints.would_crowd_out_model

    def deleted_then_full(self):
        calls.append(None)
        if len(calls) == 2:
            shutil.rmtree(folders["checkpoint"])
        return would_crowd(self) or len(calls) > 2

    with monkeypatch.context() as patch:
        patch.setattr(Checkpoints, "would_crowd_out_model", deleted_then_full)
        assert len(trainer.fit(ratings, **folders)) == 4
    assert len(trainer.fit(ratings, **folders)) == 4


def test_a_subclass_keeps_its_own_fit():
    class Counting(gm.ClickTrainer):
        def fit(self, data):
            return len(super().fit(data).history)

    assert Counting(epochs=2).fit({"user": USERS, "label": ROWS % 2}) == 2


def test_a_small_update_of_clicks_is_learned():
    user, item = np.divmod(np.arange(200 * 80), 80)
    clicked = (user % 4 == item % 4) & (np.random.default_rng(0).random(len(user)) < 0.6)
    trainer = gm.MatrixFactorization(rank=16, deterministic=True)
    older = trainer.fit((user[clicked], item[clicked]))
    newer = trainer.fit(([999] * 10, np.arange(1, 40, 4)), init=older)
    for asker, kind in ((999, 1), (2, 2)):
        assert {item % 4 for item, _ in newer.recommend(asker, k=5)} == {kind}
    np.testing.assert_array_equal(newer.item_factors[::4], older.item_factors[::4])


def test_a_resume_needs_the_older_vectors_that_it_started_from(tmp_path):
    trainer, graph = gm.DeepWalk(dim=8, walk_length=5), gm.generate_graph(20, 60)
    first, second = (gm.DeepWalk(dim=8, seed=s).fit(gm.generate_graph(40, 200)) for s in (0, 1))
    trainer.fit(graph, checkpoint=tmp_path, init=first)
    with pytest.raises(gm.InputError, match="same init"):
        trainer.fit(graph, checkpoint=tmp_path, init=second, resume=True)


def test_a_repeated_update_keeps_its_weight():
    trainer, update = gm.LINE(dim=2, samples=1000), gm.generate_graph(20_000, 5000, seed=1)
    model = first = trainer.fit(gm.generate_graph(20_000, 400_000))
    for _ in range(4):
        model = trainer.fit(update, init=model)
    assert model.extras.data_size == pytest.approx(first.extras.data_size, rel=0.05)
