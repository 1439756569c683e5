"""What a group does about GPUs that is no GPU's own work: not starting CUDA, and naming faults."""

import os
import subprocess
import sys
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import torch
import torch.distributed as dist

import graphmill as gm
from graphmill.cli.app import make_app
from graphmill.distributed import failures

# As torch words them.
NCCL = "NCCL error in: ProcessGroupNCCL.cpp:3699, {}, NCCL version 2.27.3\n{}\nLast error:\n{}"
DUPLICATE = NCCL.format("invalid usage", "ncclInvalidUsage: ...", "Duplicate GPU detected")
OLD_DRIVER = NCCL.format(
    "unhandled cuda error",
    "ncclUnhandledCudaError: Call to CUDA function failed.",
    "Cuda failure 'CUDA driver version is insufficient for CUDA runtime version'",
)
REMOTE = NCCL.format("remote process exited", "ncclRemoteError: ...", "NET/IB: Got completion")


@pytest.fixture
def store(monkeypatch):
    made = dist.HashStore()
    monkeypatch.setattr(failures, "_store", lambda: made)
    monkeypatch.setattr(failures, "_SIGNING_SECONDS", 0)
    return made


def explanation(error, rank=0):
    group = SimpleNamespace(rank=rank, size=2, timeout=9)
    with pytest.raises(gm.GroupError) as caught, failures.explained(group):
        raise error
    return str(caught.value)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (DUPLICATE, "Duplicate GPU detected"),
        (OLD_DRIVER, "driver version is insufficient"),
        ("CUDA error: the launch timed out and was terminated", "launch timed out"),
    ],
)
def test_a_fault_of_this_gpu_blames_no_other_rank_and_reaches_them(store, text, cause):
    own = explanation(dist.DistBackendError(text))
    others = explanation(RuntimeError("Connection closed by peer"), rank=1)
    assert own.startswith("An exchange between GPUs failed on rank 0")
    assert others.startswith("Rank 0 failed with")
    assert cause in own
    assert cause in others


def test_a_lost_connection_is_a_dead_rank_only_if_one_is_missing(store):
    assert explanation(dist.DistBackendError(REMOTE)).startswith("Rank 1 has died")
    store.set("alive/1", "")
    assert "NET/IB" in explanation(dist.DistBackendError(REMOTE))


def test_a_lack_of_memory_is_left_to_the_caller(store):
    with pytest.raises(torch.OutOfMemoryError), failures.explained(None):
        raise torch.OutOfMemoryError("CUDA out of memory.")


ON_A_HOST_WITH_GPUS = """
import torch, graphmill as gm
from unittest.mock import Mock

torch.distributed.is_nccl_available, torch.cuda.device_count = lambda: True, lambda: 4
torch.distributed.init_process_group = start = Mock()
torch.cuda.set_device = choose = Mock()
torch.cuda._queued_calls.clear()
gm.Group()
assert start.call_args.args == ("cpu:gloo,cuda:nccl",) and not choose.called
# Only the driver's calls are replaced, so torch's own start runs what was left for it.
torch._C._cuda_getDeviceCount = torch._C._cuda_init = torch.cuda._cudart = Mock()
torch.cuda.init()
choose.assert_called_once_with(3)
"""


@pytest.mark.parametrize(("flags", "backend"), [([], "gloo"), (["--device", "cuda"], "cuda:nccl")])
def test_a_command_has_nccl_only_if_it_is_given_a_gpu(monkeypatch, tmp_path, flags, backend):
    place = {"RANK": "0", "WORLD_SIZE": "2", "GRAPHMILL_RENDEZVOUS": str(tmp_path)}
    monkeypatch.setattr(os, "environ", os.environ | place)
    monkeypatch.setattr("graphmill.distributed.launch.end_with_launcher", lambda: None)
    monkeypatch.setattr(dist, "is_nccl_available", lambda: True)
    monkeypatch.setattr(dist, "init_process_group", start := Mock(side_effect=KeyboardInterrupt))
    monkeypatch.setattr(torch.cuda, "device_count", count := Mock(return_value=2))
    monkeypatch.setattr(torch.cuda, "_lazy_call", choose := Mock())
    (tmp_path / "edges.csv").write_text("1,2\n")
    words = ["embed", str(tmp_path / "edges.csv"), "-o", str(tmp_path / "model"), *flags]
    with pytest.raises(SystemExit, match="130"):
        make_app(words)(words)
    assert start.call_args.args[0].endswith(backend)
    assert count.called == choose.called == bool(flags)


def test_a_rank_takes_its_gpu_only_when_something_starts_cuda(tmp_path):
    place = {"RANK": "3", "LOCAL_RANK": "3", "WORLD_SIZE": "4", "LOCAL_WORLD_SIZE": "4"}
    environment = os.environ | place | {"GRAPHMILL_RENDEZVOUS": str(tmp_path)}
    subprocess.run([sys.executable, "-c", ON_A_HOST_WITH_GPUS], env=environment, check=True)
