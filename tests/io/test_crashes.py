"""kill -9 and a full disk, during real saves and checkpoints, leave the old state or the new."""

import errno
import itertools
import os
import random
import shutil
import signal
import subprocess
import sys
import time

import numpy as np
import pytest

import graphmill as gm
from graphmill import store
from graphmill.training.job import ChunkResult, Job
from graphmill.training.loop import run_job
from graphmill.training.settings import TrainingSettings

pytestmark = [
    pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork"),
    pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning"),
]


class Counting(Job):
    """After epoch e, every number is e."""

    chunks_per_epoch, fingerprint = 1, ""

    def __init__(self, stop_at_once=False):
        self.numbers, self.stop_at_once = np.zeros((2, 30_000)), stop_at_once

    def train(self, epoch, chunks):
        assert (self.numbers == epoch).all()
        if self.stop_at_once:
            raise EOFError
        self.numbers += 1
        return [ChunkResult(1, 1.0, 1)]

    def arrays(self):
        return {"first": self.numbers[0], "second": self.numbers[1]}


class Filling(Counting):
    """Something else fills the disk in the second epoch."""

    def __init__(self, disk):
        super().__init__()
        self.numbers, self.disk = self.numbers[:, :15_000], disk

    def train(self, epoch, chunks):
        if epoch:
            (self.disk / "other").write_bytes(bytes(shutil.disk_usage(self.disk).free - 50_000))
        return super().train(epoch, chunks)


def kill_during(work, seconds):
    started, told = os.pipe()
    if not (child := os.fork()):
        try:
            os.write(told, b"!")
            work()
        finally:
            os._exit(1)
    os.read(started, 1)
    time.sleep(seconds)
    os.kill(child, signal.SIGKILL)
    assert os.waitpid(child, 0)[1] == signal.SIGKILL
    os.close(started)
    os.close(told)


def model(value, rows=2000):
    return gm.Embedding(
        [f"{value}-{row:04}" for row in range(rows)], np.full((rows, 16), value, np.float32)
    )


def value_of(folder):
    opened = gm.load(folder, verify=True)
    value = int(opened.vectors[0, 0])
    assert (opened.vectors == value).all() and opened.ids[0] == f"{value}-0000"
    return value


def test_kill_9_during_saves(tmp_path):
    models, rng, seen, torn = [model(value) for value in range(3)], random.Random(0), set(), 0
    models[0].save(tmp_path)
    files = len(list(tmp_path.iterdir()))
    for _ in range(100):
        kill_during(
            lambda: [each.save(tmp_path) for each in itertools.cycle(models)], rng.uniform(0, 0.06)
        )
        seen.add(value_of(tmp_path))
        torn += len(list(tmp_path.iterdir())) > files
    assert torn > 0, "no kill fell within a save"
    models[1].save(tmp_path)
    assert (value_of(tmp_path), len(list(tmp_path.iterdir()))) == (1, files)


def test_kill_9_during_checkpoints(tmp_path):
    endless, rng, reached = TrainingSettings(epochs=10**9, checkpoint_epochs=1), random.Random(1), 1
    run_job(TrainingSettings(), Counting(), tmp_path, False)
    for _ in range(100):
        kill_during(lambda: run_job(endless, Counting(), tmp_path, True), rng.uniform(0, 0.06))
        job = Counting(stop_at_once=True)
        with pytest.raises(EOFError):
            run_job(endless, job, tmp_path, True)
        assert job.numbers[0, 0] >= reached
        reached = job.numbers[0, 0]
    assert reached > 1


@pytest.fixture
def small_disk(tmp_path):
    command = ["mount", "-t", "tmpfs", "-o", "size=1m", "none", tmp_path]
    if not shutil.which("mount") or subprocess.run(command, capture_output=True).returncode:
        pytest.skip("mounting a small file system needs Linux and root")
    yield tmp_path
    subprocess.run(["umount", "--lazy", tmp_path], check=True)


def test_a_disk_that_really_fills(small_disk, cli):
    model(1).save(small_disk / "model")
    with pytest.raises(OSError) as raised:
        model(2, rows=30_000).save(small_disk / "model")
    assert raised.value.errno == errno.ENOSPC and value_of(small_disk / "model") == 1
    assert "No space left" in cli("generate", "-o", small_disk / "graph", status=1).err
    assert not (small_disk / "graph").exists()
    with pytest.raises(OSError, match="No space"):
        run_job(
            TrainingSettings(epochs=9, checkpoint_epochs=1),
            Filling(small_disk),
            small_disk / "run",
            False,
        )
    (kept,) = (small_disk / "run").iterdir()
    assert (store.open_store(kept, verify=True).array("second") == 1).all()


@pytest.mark.parametrize("more", [(), ("--checkpoint-seconds", 1e-9)])
@pytest.mark.parametrize(
    ("name", "header", "options"),
    [
        ("embed", "source,target,weight", ("--dim", 64, "--walks-per-node", 1)),
        ("factorize", "user,item,rating", ("--rank", 128)),
        ("ctr", "user,item,label", ("--rank", 127)),
    ],
)
def test_a_model_that_fits_the_disk_once_is_saved(
    small_disk, tmp_path_factory, cli, name, header, options, more
):
    data = tmp_path_factory.mktemp("data") / "rows.csv"
    last = 1 if name == "embed" else 0
    data.write_text("\n".join([header, *(f"{i},{600 + i},{last + i % 2}" for i in range(600))]))
    ran = cli(name, data, *options, *more, "--epochs", 2, "-o", small_disk / "m")
    assert "too little for a checkpoint" in ran.err
    assert len(gm.load(small_disk / "m", verify=True).history) == 2
    assert shutil.disk_usage(small_disk).used > 600_000


def test_what_a_killed_save_left_makes_room_for_the_retry(small_disk):
    (small_disk / "vectors.0-0.gm-0123456789abcdef.npy").write_bytes(bytes(700_000))
    model(1, rows=8000).save(small_disk)
    assert value_of(small_disk) == 1


# Runs a command, which gets a signal just as it would have given its output its name.
SIGNALLED = """
import os, pathlib, sys
from graphmill.cli.app import main
number = int(sys.argv.pop(1))
pathlib.Path.replace = pathlib.Path.rename = lambda *paths: os.kill(os.getpid(), number)
main()
"""


@pytest.mark.parametrize("number", [signal.SIGTERM, getattr(signal, "SIGKILL", None)])
@pytest.mark.parametrize(
    ("words", "exists"),
    [
        (("export", "vectors", "--format", "npy"), False),
        (("export", "vectors", "--format", "angel"), True),
        (("sample", "graph", "--fanout", "2"), False),
        (("sample", "graph", "--fanout", "2"), True),
    ],
)
def test_a_stopped_output_does_not_block_the_retry(
    tmp_path, monkeypatch, cli, number, words, exists
):
    monkeypatch.chdir(tmp_path)
    model(1).save("vectors")
    gm.generate_graph(20, 60).save("graph")
    (tmp_path / ("new/out" if exists else "new")).mkdir(parents=True)
    words = [*words, "-o", "new/out"]
    stopped = subprocess.run([sys.executable, "-c", SIGNALLED, str(int(number)), *words])
    assert stopped.returncode in (-number, 128 + number)
    assert bool(list(tmp_path.glob("new/**/.*"))) == (number == signal.SIGKILL)
    cli(*words)
    assert (tmp_path / "new" / "out").exists() and not list(tmp_path.glob("new/**/.*"))
