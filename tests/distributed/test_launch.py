"""Commands with --workers: results, and how a dead, stuck or failing rank ends the job."""

import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

import graphmill as gm

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


def wait_until(condition):
    for _ in range(8000):
        if found := condition():
            return found
        time.sleep(0.05)
    pytest.fail("it never happened")


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


class Job:
    def __init__(self, *words):
        command = [sys.executable, "-m", "graphmill", *map(str, words), "--workers", "2"]
        self.process = subprocess.Popen(
            command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
        )
        children = Path(f"/proc/{self.process.pid}/task/{self.process.pid}/children")
        self.ranks = wait_until(
            lambda: len(p := children.read_text().split()) == 2 and list(map(int, p))
        )

    def end(self):
        out, err = self.process.communicate()
        wait_until(lambda: not any(map(is_running, self.ranks)))
        assert "Traceback" not in err
        return self.process.returncode, out, err


@pytest.fixture
def start():
    pytest.importorskip("torch")
    jobs = []
    yield lambda *words: jobs.append(Job(*words)) or jobs[-1]
    for job in jobs:
        job.process.kill()


@pytest.fixture
def training(start, tmp_path):
    """Starts a run that would take hours, and waits for its first checkpoint."""
    gm.generate_graph(300, 2000).save(tmp_path / "graph")

    def begin(*options):
        words = ("--dim", 32, "--walks-per-node", 10**6, "--checkpoint-seconds", 0.01, *options)
        job = start("embed", tmp_path / "graph", "-o", tmp_path / "out", *words)
        wait_until(
            lambda: (
                job.process.poll() is not None
                or list(tmp_path.glob("out/checkpoints/*/graphmill.json"))
            )
        )
        return job

    return begin


def test_workers_give_the_batches_of_one_process(start, cli, tmp_path):
    (path := tmp_path / "edges.csv").write_text(
        "".join(f"n{i},n{i * i % 97}\n" for i in range(300))
    )
    words = ("sample", path, "--fanout", "2,2", "--batch-size", 64, "--json", "-o")
    status, out, err = start(*words, tmp_path / "two", "--grid", "1,2").end()
    alone = cli(*words, tmp_path / "one").json
    assert (status, err.count("Read ")) == (0, 1), err
    assert [json.loads(out)[key] for key in ("batches", "edges")] == [5, alone["edges"]]
    two, one = ([b.nodes.tolist() for b in gm.read_batches(tmp_path / n)] for n in ("two", "one"))
    assert two == one[0::2] + one[1::2]


def test_bad_input_on_one_rank_is_one_message(start, tmp_path):
    (path := tmp_path / "edges.csv").write_text("1,2\n" * 1_500_000 + "3\n")
    status, _, err = start("sample", path, "-o", tmp_path / "out").end()
    assert (status, err.count("Error")) == (2, 1) and "line 1500001" in err
    assert not (tmp_path / "out").exists()


def listening_addresses(pid):
    sockets = {
        str(link.readlink()) for link in Path(f"/proc/{pid}/fd").iterdir() if link.is_socket()
    }
    tables = (path.read_text().splitlines()[1:] for path in Path(f"/proc/{pid}/net").glob("tcp*"))
    rows = [line.split() for table in tables for line in table]
    return {
        row[1].partition(":")[0]
        for row in rows
        if row[3] == "0A" and f"socket:[{row[9]}]" in sockets
    }


def test_ranks_listen_on_loopback_and_a_dead_one_is_named(training):
    job = training()
    loopback = {"0100007F", "00000000000000000000000001000000"}
    addresses = set().union(*map(listening_addresses, [job.process.pid, *job.ranks]))
    assert addresses and addresses <= loopback
    os.kill(job.ranks[1], signal.SIGKILL)
    status, _, err = job.end()
    assert status == 1 and "Rank 1 was killed by SIGKILL" in err


@pytest.mark.slow
def test_a_stuck_rank_is_named_after_the_timeout(training):
    job = training("--timeout", 30)
    os.kill(job.ranks[1], signal.SIGSTOP)
    status, _, err = job.end()
    assert status == 1 and "Rank 1 is stuck: rank 0 waited 30 s" in err


@pytest.mark.slow
def test_ctrl_c_stops_all_ranks_at_a_checkpoint(training):
    job = training()
    job.process.send_signal(signal.SIGINT)
    status, _, err = job.end()
    assert status == 130 and "Go on with --resume" in err


def test_ranks_end_with_a_killed_launcher(training):
    job = training()
    job.process.kill()
    assert job.end()[0] == -signal.SIGKILL
