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
