"""The shim is only worth something if it fails where a GPU would."""

import os
from pathlib import Path

import numpy as np
import pytest
import torch

from graphmill.kernels.cuda.device import get_device
from tests.shim import host, streams


def probes():
    return get_device().kernels(Path(__file__).with_name("probes.cu"), VALUE="f32", FACTOR=3)


def wrong(how, out):
    probes().wrong(how, out, threads=32, block=32)


@pytest.mark.parametrize(
    ("how", "fault"),
    [
        (0, r"probes.cu:\d+: not all threads of the block reach this barrier"),
        (1, r"warp.cuh:\d+: not all 32 lanes reach this call"),
        (2, "must name all 32 lanes"),
        (3, "threads wait at different lines"),
    ],
)
def test_divergence_is_reported(shim, how, fault):
    with pytest.raises(RuntimeError, match=fault):
        wrong(how, get_device().zeros(32, np.int32))


def test_lanes_do_not_run_in_lockstep(shim):
    out = get_device().zeros(32, np.int32)
    wrong(4, out)
    assert out.tolist() != [1000 + (lane ^ 1) for lane in range(32)]


def test_tensors_are_as_strict_as_a_gpus(shim):
    here, there = (get_device(f"cuda:{n}").arange(4) for n in range(2))
    for other in (there, torch.arange(4)):
        with pytest.raises(RuntimeError, match="same device"):
            torch.cat([here, other])
        with pytest.raises(RuntimeError, match="same device"):
            other[here]
        with pytest.raises(RuntimeError, match="same device"):
            here[here] = other
    with pytest.raises(RuntimeError, match="same device"):
        torch.arange(4)[here] = 0
    here[:] = torch.arange(4)  # a slice takes a copy from anywhere
    with pytest.raises(TypeError, match="can't convert"):
        np.asarray(here)
    assert here.is_cuda
    assert not here.cpu().is_cuda
    assert get_device("cuda:0").holds(torch.sort(2 * here[torch.tensor([1, 0])]).values)
    assert get_device("cuda:1").holds(get_device("cuda:1").upload(here))
    assert not get_device("cuda:0").holds(torch.zeros(4, dtype=torch.int64).copy_(here))
    assert get_device().empty(1, np.int64).item() > 2**60


def test_what_would_block_the_host_is_counted(shim):
    def waits_of(call):
        streams.waits.clear()
        call()
        return streams.waits

    values = get_device().arange(4)
    for call in (
        lambda: values.cpu(),
        lambda: int(values[0]),
        lambda: values.copy_(torch.arange(4)),
        lambda: values[values > 1],
        lambda: values[[0, 1]],
        lambda: values.clone().__setitem__(values, 0),
        lambda: values.unique(),
        lambda: values.bincount(),
        lambda: values.repeat_interleave(values),
        lambda: get_device().upload(np.zeros(40 << 20, np.uint8)),
    ):
        assert waits_of(call)
    assert not waits_of(lambda: values[get_device().upload([1, 2])].cumsum(0).sort())


def test_streams_must_be_ordered(shim):
    gpu, kept = get_device(), []
    take = gpu.on_side_stream(lambda: kept.append(gpu.arange(4)) or kept)
    with pytest.raises(RuntimeError, match="side stream may still be writing"):
        kept[0].sum()
    gpu.synchronize()
    with pytest.raises(RuntimeError, match="may be freed under the default stream"):
        kept[0].sum()
    assert take()[0].sum().item() == 6
    early = gpu.zeros(4, np.float32)
    with pytest.raises(RuntimeError, match="default stream may still be writing"):
        gpu.on_side_stream(lambda: probes().scale(early, 4, gpu.empty(4, np.float32), threads=4))
    streams.waits.clear()
    download = gpu.start_download(early)
    assert not download.has_arrived()
    assert download.result().tolist() == [0] * 4
    assert streams.waits == [("event", "default")]


def test_the_sanitizer_sees_a_write_just_past_a_tensor(shim, capfd):
    if not host.is_sanitized():
        pytest.skip("runs under `python -m tests.shim`")
    kernel, out = probes().wrong, get_device().zeros(32, np.int32)
    kernel(5, get_device().zeros(33, np.int32), threads=32, block=32)
    if not (child := os.fork()):
        try:
            kernel(5, out, threads=32, block=32)
        finally:
            os._exit(0)
    assert os.waitpid(child, 0)[1] != 0
    assert "heap-buffer-overflow" in capfd.readouterr().err
