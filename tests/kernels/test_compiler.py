"""The kernel cache, on a copy of the package whose files the tests may edit."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import graphmill

CALLEE = "from graphmill.kernels.cpu.compiler import inline\n@inline\ndef number(): return {}\n"
CALLER = """
from graphmill.kernels.cpu.callee import number
from graphmill.kernels.cpu.compiler import kernel
def times(factor):
    @kernel
    def scaled():
        return factor * number()
    return scaled
"""


@pytest.fixture
def run(tmp_path):
    shutil.copytree(Path(graphmill.__file__).parent, tmp_path / "graphmill")
    kernels = tmp_path / "graphmill" / "kernels" / "cpu"
    (kernels / "caller.py").write_text(CALLER)

    def run(number, cache=tmp_path / "cache"):
        (kernels / "callee.py").write_text(CALLEE.format(number))
        script = "from graphmill.kernels.cpu.caller import times; print(times(1)(), times(10)())"
        script = f"import logging; logging.basicConfig(level='INFO'); {script}"
        done = subprocess.run(
            [sys.executable, "-B", "-c", script],
            cwd=tmp_path,
            env=os.environ | {"GRAPHMILL_CACHE_DIR": str(cache)},
            capture_output=True,
            text=True,
            check=True,
        )
        return done.stdout.strip(), done.stderr

    return run


def test_code_is_reused_until_a_callee_changes_or_the_cache_is_damaged(run, tmp_path):
    out, err = run(3)
    assert (out, err.count("Compiling")) == ("3 30", 1)
    assert run(3) == ("3 30", "")
    assert run(4)[0] == "4 40"
    for file in (tmp_path / "cache" / "cpu").iterdir():
        file.write_bytes(file.read_bytes()[:-9] + b"\0" * 9)
    out, err = run(4)
    assert out == "4 40" and "Compiling" in err


def test_kernels_run_where_nothing_is_writable(run):
    out, err = run(3, cache=Path(os.devnull) / "cache")
    assert out == "3 30" and "GRAPHMILL_CACHE_DIR" in err


WITHOUT_ROOM = """
import re, resource
import numpy as np
from graphmill.kernels.cpu.random import fill_permutation

used = int(re.search(r"VmData:\\s+(\\d+)", open("/proc/self/status").read())[1]) << 10
limits = resource.getrlimit(resource.RLIMIT_DATA)
resource.setrlimit(resource.RLIMIT_DATA, (used + (16 << 20), limits[1]))
try:
    fill_permutation(np.uint64(1), order := np.zeros(3, np.int64))
except MemoryError as error:
    print(error)
resource.setrlimit(resource.RLIMIT_DATA, limits)
fill_permutation(np.uint64(1), order)
print(np.sort(order))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_without_room_to_compile_a_kernel_raises_and_works_later(tmp_path):
    environment = os.environ | {"GRAPHMILL_CACHE_DIR": str(tmp_path)}
    command = [sys.executable, "-c", WITHOUT_ROOM]
    printed = subprocess.check_output(command, env=environment, text=True, timeout=120)
    assert printed == "A kernel cannot be loaded. Raise the limit on memory.\n[0 1 2]\n"
