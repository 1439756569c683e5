"""driver.py, which the shim replaces, through the real cuda.core down to a mock driver library."""

import contextlib
import importlib
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import MagicMock

import numpy as np
import pytest

HERE = Path(__file__).parent


def launch_and_pin():
    from graphmill import InputError
    from graphmill.kernels.cuda.device import get_device

    torch = sys.modules["torch"] = MagicMock()
    torch.cuda.device_count.return_value = 1
    torch.cuda.device = lambda index: contextlib.nullcontext()
    torch.device.return_value = SimpleNamespace(index=0)
    torch.cuda.get_device_properties.return_value = MagicMock(
        major=9, minor=0, multi_processor_count=132
    )
    gpu = get_device("cuda:0")
    scale = gpu.kernels(HERE / "probes.cu", VALUE=np.float32, FACTOR=3).scale
    out = MagicMock(device=torch.device(), dtype="torch.float32", data_ptr=lambda: 2**47)
    values = gpu.pin(np.zeros(10, np.float32), "a test", "")
    for handle in (0, 77):  # torch's default stream is the null one
        stream = SimpleNamespace(cuda_stream=handle, __cuda_stream__=lambda at=handle: (0, at))
        torch.cuda.current_stream.return_value = stream
        scale(values, 2**40, out, threads=1000, block=128)
        out.record_stream.assert_called_with(stream)
    # The mock allows 768 threads, as 80 registers would.
    assert scale.resident_warps(64) == 132 * 24
    # A new thread has no context, and the mock refuses a launch without one.
    with ThreadPoolExecutor() as pool:
        pool.submit(scale, values, 2**40, out, threads=1000, block=128).result()
    # torch may bind a thread's context unknown to cuda.core, before a stream's first launch.
    api = importlib.import_module("cuda.bindings.driver")
    with ThreadPoolExecutor(1, "", api.cuCtxSetCurrent, api.cuCtxGetCurrent()[1:]) as pool:
        stream.cuda_stream, stream.__cuda_stream__ = 78, lambda: (0, 78)
        pool.submit(scale, values, 2**40, out, threads=1000, block=128).result()
    del values, pool
    with pytest.raises(InputError, match=r"Pinning .* failed: CUDA_ERROR_OUT_OF_MEMORY"):
        gpu.pin(np.zeros(1 << 20), "a test", "")


@pytest.mark.skipif(not shutil.which("g++"), reason="needs g++")
def test_launches_and_pins_reach_the_driver_as_meant(tmp_path):
    pytest.importorskip("cuda.core")
    library = tmp_path / "libcuda.so.1"
    subprocess.run(["g++", "-shared", "-fPIC", HERE / "libcuda.cpp", "-o", library], check=True)
    environment = os.environ | {"LD_LIBRARY_PATH": str(tmp_path)}
    calls = subprocess.check_output([sys.executable, __file__], env=environment, text=True)
    launches = [f"scale 8 128 {stream} 4096 {2**40} {2**47}" for stream in (0, 77, 77, 78)]
    assert calls.splitlines() == ["pin 3", *launches, "unpin"]


if __name__ == "__main__":
    launch_and_pin()
