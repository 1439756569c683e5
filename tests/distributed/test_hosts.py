"""The four jobs under torchrun, across two network namespaces that stand for two hosts."""

import json
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest

import graphmill as gm

pytestmark = pytest.mark.slow
# These exist only inside the two namespaces, which have no other link.
ADDRESSES = ("10.213.0.1", "10.213.0.2")


@pytest.fixture
def torchrun():
    pytest.importorskip("torch")
    hosts, agents = [f"graphmill-{os.getpid()}-{host}" for host in "ab"], []

    def ip(*words):
        return subprocess.run(["ip", *words], capture_output=True).returncode == 0

    def start(*words, restarts=0):
        for number, host in enumerate(hosts):
            command = ["ip", "netns", "exec", host, sys.executable, "-m", "torch.distributed.run"]
            command += ["--nnodes=2", "--nproc-per-node=1", f"--max-restarts={restarts}"]
            command += ["--rdzv-backend=c10d", f"--rdzv-endpoint={ADDRESSES[0]}:29400"]
            command += [
                f"--rdzv-conf=is_host={int(number == 0)}",
                f"--local-addr={ADDRESSES[number]}",
            ]
            command += ["-m", "--", "graphmill", *map(str, words), "--json"]
            environment = os.environ | {"GLOO_SOCKET_IFNAME": "link0"}
            agents.append(
                subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True)
            )
        return agents

    if not shutil.which("ip") or not ip("netns", "add", hosts[0]):
        pytest.skip("network namespaces need Linux, iproute2 and root")
    try:
        assert ip("netns", "add", hosts[1])
        assert ip(
            "-n",
            hosts[0],
            "link",
            "add",
            "link0",
            "type",
            "veth",
            "peer",
            "link0",
            "netns",
            hosts[1],
        )
        for host, address in zip(hosts, ADDRESSES, strict=True):
            assert ip("-n", host, "address", "add", f"{address}/24", "dev", "link0")
            assert all(ip("-n", host, "link", "set", link, "up") for link in ("lo", "link0"))
        yield start
    finally:
        for agent in agents:
            agent.terminate()
            agent.wait()
        for host in hosts:
            ip("netns", "delete", host)


def result_of(agents):
    printed = "".join(agent.communicate()[0] for agent in agents)
    assert [agent.returncode for agent in agents] == [0, 0]
    return json.loads(printed)


@pytest.fixture
def files(tmp_path):
    """Users and items fall into four groups each, and like their own."""
    user, item = np.random.default_rng(0).integers(200, size=(2, 30_000))
    likes = user % 4 == item % 4
    np.savetxt(tmp_path / "edges.csv", np.c_[user, item][likes], "n%d", ",")
    np.savetxt(tmp_path / "ratings.csv", np.c_[user, item, 1 + 4 * likes], "%d", ",")
    clicks = np.c_[likes, user % 4, item % 4]
    np.savetxt(tmp_path / "clicks.csv", clicks, "%d,u%d,i%d", header="label,user,item", comments="")
    return tmp_path


def test_sample(torchrun, files, cli):
    words = ("sample", files / "edges.csv", "--fanout", "3,3", "--batch-size", 32)
    assert (
        result_of(torchrun(*words, "--partition"))["edges"] == cli(*words, "--json").json["edges"]
    )


def test_embed(torchrun, files):
    result_of(torchrun("embed", files / "edges.csv", "--dim", 17, "-o", files / "out"))
    assert {int(name[1:]) % 4 for name, _ in gm.load(files / "out").most_similar("n5")} == {1}


def test_ctr(torchrun, files):
    log = files / "clicks.csv"
    assert result_of(torchrun("ctr", log, "--test", log, "-o", files / "out"))["test_auc"] > 0.95


def test_factorize_resumes_after_a_rank_is_killed(torchrun, files, capfd):
    words = ("factorize", files / "ratings.csv", "--rank", 8, "--epochs", 300, "-o", files / "out")
    agents = torchrun(*words, "--resume", "--checkpoint-epochs", 10, restarts=2)
    while not list(files.glob("out/checkpoints/*/graphmill.json")):
        assert agents[1].poll() is None
        time.sleep(0.01)
    rank = Path(f"/proc/{agents[1].pid}/task/{agents[1].pid}/children").read_text()
    os.kill(int(rank), signal.SIGKILL)
    assert result_of(agents)["train_rmse"] < 0.5
    assert "Resuming from" in capfd.readouterr().err
    assert [entry["epoch"] for entry in gm.load(files / "out").history] == list(range(1, 301))
