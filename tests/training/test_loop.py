"""The loop, driving a job whose state is a record of the chunks that it was given."""

import shutil
import signal
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest

import graphmill as gm
from graphmill.base.settings import setting
from graphmill.distributed.group import Group
from graphmill.training import loop
from graphmill.training.checkpoints import claimed
from graphmill.training.job import ChunkResult, Job
from graphmill.training.settings import TrainingSettings

CHUNKS = 70


@dataclass(frozen=True, kw_only=True)
class Settings(TrainingSettings):
    dim: int = setting(1, "")


class Recorder(Job):
    chunks_per_epoch, fingerprint = CHUNKS, "data"

    def __init__(self, events=None, scores=None, **attributes):
        self.visits, self.events, self.scores = np.zeros((9, CHUNKS)), events or {}, scores
        vars(self).update(attributes)

    def train(self, epoch, chunks):
        for chunk in chunks:
            if chunk < CHUNKS:
                self.visits[epoch, chunk] += 1
                loss = self.events.get((epoch, chunk), lambda job: None)(self)
                yield ChunkResult(10, loss or 2.0 * chunk, 2, {"walk": 1, "learn": 3})

    def score(self, epoch, loss):
        return {"held_out": self.scores[epoch]} if self.scores else {}

    def arrays(self):
        return {"visits": self.visits}


def run_job(settings, job, folder, resume):
    with claimed(folder, resume, None, Group.of(None)):
        return loop.run_job(settings, job, folder, resume)


def timeless(history):
    return [{k: v for k, v in entry.items() if k not in ("seconds", "phases")} for entry in history]


@pytest.mark.parametrize("known", [CHUNKS, None])
def test_each_chunk_is_trained_once_and_accounted_for(known):
    job = Recorder(chunks_per_epoch=known)
    history = run_job(Settings(epochs=2), job, None, False)
    assert (job.visits[:2] == 1).all() and not job.visits[2:].any()
    assert [(e["epoch"], e["samples"], e["loss"]) for e in history] == [
        (1, 700, 34.5),
        (2, 700, 34.5),
    ]
    assert history[0]["trace"] == [1.5 + 4 * i for i in range(17)] + [68.5]
    assert history[0]["phases"]["learn"] == pytest.approx(3 * history[0]["phases"]["walk"])


@pytest.mark.parametrize("known", [CHUNKS, None])
@pytest.mark.parametrize(
    ("number", "raised"), [(signal.SIGINT, KeyboardInterrupt), (signal.SIGTERM, SystemExit)]
)
def test_a_signal_writes_a_checkpoint_that_resumes_exactly(tmp_path, number, raised, known):
    before = signal.getsignal(number)
    stopped = Recorder({(0, 1): lambda job: signal.raise_signal(number)}, chunks_per_epoch=known)
    with pytest.raises(raised):
        run_job(Settings(epochs=3, threads=2), stopped, tmp_path, False)
    assert 0 < stopped.visits.sum() < CHUNKS and signal.getsignal(number) is before
    job = Recorder(chunks_per_epoch=known)
    history = run_job(Settings(epochs=3, threads=7), job, tmp_path, True)
    assert (job.visits[:3] == 1).all()
    assert timeless(history) == timeless(run_job(Settings(epochs=3), Recorder(), None, False))


@pytest.mark.parametrize(
    ("settings", "data"),
    [({}, "data"), ({"epochs": 5}, "data"), ({"dim": 2}, "data"), ({}, "other")],
)
def test_forgetting_to_resume_loses_nothing(tmp_path, settings, data):
    with pytest.raises(KeyboardInterrupt):
        run_job(Settings(), Recorder({(0, 0): lambda job: signal.raise_signal(2)}), tmp_path, False)
    with pytest.raises(gm.InputError, match=r"unfinished run.*resume=True"):
        run_job(Settings(**settings), Recorder(fingerprint=data), tmp_path, False)
    job = Recorder({(0, 0): lambda job: pytest.fail("started again")})
    run_job(Settings(), job, tmp_path, True)
    assert (job.visits[0] == 1).all()
    run_job(
        Settings(**settings), Recorder(fingerprint=data), tmp_path, False
    )  # now it has finished


@pytest.mark.parametrize(
    ("settings", "resume"), [({}, False), ({}, True), ({"dim": 2, "epochs": 5}, True)]
)
def test_deleting_what_a_refusal_names_lets_a_new_run_start(tmp_path, settings, resume):
    stopped = Settings(epochs=5, checkpoint_epochs=1, keep_checkpoints=3)
    with pytest.raises(ZeroDivisionError):
        run_job(stopped, Recorder({(3, 0): lambda job: 1 / 0}), tmp_path, False)
    with pytest.raises(gm.InputError, match=r"delete \S+\.$") as refusal:
        run_job(Settings(**settings), Recorder(), tmp_path, resume)
    named = Path(str(refusal.value).split()[-1][:-1])
    for path in named.parent.glob(named.name):
        shutil.rmtree(path)
    assert run_job(Settings(**settings), Recorder(), tmp_path, resume)


def test_checkpoints_by_time_survive_a_crash_in_mid_epoch(tmp_path, caplog):
    caplog.set_level("INFO", "graphmill")
    settings = Settings(checkpoint_seconds=1e-9, threads=1)
    with pytest.raises(ZeroDivisionError):
        run_job(settings, Recorder({(0, 60): lambda job: 1 / 0}), tmp_path, False)
    job = Recorder({(0, 0): lambda job: pytest.fail("started again")})
    run_job(settings, job, tmp_path, True)
    assert (job.visits[0] == 1).all() and "% into epoch 1." in caplog.text


def test_only_the_last_checkpoints_are_kept_and_a_run_can_be_extended(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    run_job(
        Settings(epochs=6, checkpoint_epochs=2, keep_checkpoints=2), Recorder(), tmp_path, False
    )
    names = sorted(path.name for path in tmp_path.iterdir())
    assert names == ["checkpoint-000002", "checkpoint-000003", "notes.txt"]
    job = Recorder()
    assert len(run_job(Settings(epochs=8), job, tmp_path, True)) == 8
    assert (job.visits[:8] == 1).all()


@pytest.mark.parametrize(
    ("settings", "attributes", "message"),
    [
        ({"epochs": 2, "dim": 3}, {}, "with dim=1"),
        ({"epochs": 2}, {"fingerprint": "other"}, "on other data"),
        ({"epochs": 1}, {}, "already past epochs=1"),
    ],
)
def test_another_run_is_not_resumed(tmp_path, settings, attributes, message):
    run_job(Settings(epochs=2), Recorder(), tmp_path, False)
    with pytest.raises(gm.InputError, match=message):
        run_job(Settings(**settings), Recorder(**attributes), tmp_path, True)


@pytest.mark.parametrize(
    "fault", [lambda job: float("nan"), lambda job: 1e12, lambda job: job.visits.fill(np.inf)]
)
def test_divergence_keeps_the_last_good_checkpoint(tmp_path, fault):
    settings = Settings(epochs=3, checkpoint_epochs=1)
    with pytest.raises(gm.DivergedError, match=r"Lower learning_rate.*checkpoint-000001"):
        run_job(settings, Recorder({(1, 5): fault}, loss_limit=1e3), tmp_path, False)
    job = Recorder()
    run_job(settings, job, tmp_path, True)
    assert (job.visits[:3] == 1).all()
    with pytest.raises(gm.DivergedError, match="Nothing was saved"):
        run_job(settings, Recorder({(2, 5): fault}, loss_limit=1e3), None, False)


@pytest.mark.parametrize("sign", [1, -1])
def test_early_stopping_returns_the_best_epoch_across_a_resume(tmp_path, sign, caplog):
    caplog.set_level("INFO", "graphmill")
    scores = [sign * score for score in (5, 3, 4, 2, 3, 3, 1, 1, 1)]
    watching = {"scores": scores, "watched": "held_out", "patience": 2, "watched_rises": sign < 0}
    run_job(Settings(epochs=5), Recorder(**watching), tmp_path, False)
    job = Recorder(**watching)
    assert len(run_job(Settings(epochs=9), job, tmp_path, True)) == 6
    assert job.visits.sum(axis=1).tolist() == [CHUNKS] * 4 + [0] * 5
    assert "Keeping epoch 4, the best by held_out." in caplog.text
