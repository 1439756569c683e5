"""The runner of `python -m benchmarks.gpu`. CI rehearses its real steps apart from the tests."""

import json
import subprocess
import sys
from dataclasses import dataclass

import pytest

from benchmarks.gpu import __main__ as runner
from benchmarks.gpu import steps
from benchmarks.gpu.figures import NO_GPU

RESULT = json.dumps({"text": "so far", "is_headline": True})
# The child would keep the step's output open, and so the runner waiting.
HANGS = f"""
import subprocess, sys
print({RESULT!r}, file=open(sys.argv[1], "w"), flush=True)
subprocess.run(["sleep", "600"])
"""


@dataclass(frozen=True)
class Script:
    name: str
    code: str
    seconds: float = 60

    def command(self, rehearse, results):
        return [sys.executable, "-c", self.code, str(results)]


@pytest.fixture
def run(monkeypatch, tmp_path):
    def run(part, *arguments):
        monkeypatch.setattr(runner, "PARTS", {"part": part})
        status = runner.main(["--out", str(tmp_path), *arguments])
        (file,) = tmp_path.glob("*.json")
        return status, json.loads(file.read_text())["steps"]

    return run


def test_it_goes_on_after_a_crash_or_a_hang_and_keeps_what_they_found(run, capsys, tmp_path):
    cache = "import os; print('cache', os.environ['GRAPHMILL_CACHE_DIR'])"
    part = [
        Script("crashes", "import os; os.kill(os.getpid(), 9)"),
        Script("hangs", HANGS, seconds=3),
        Script("works", cache),
    ]
    status, outcomes = run(part, "--cache", str(tmp_path / "own"))
    assert status == 1
    assert [each["status"] for each in outcomes] == ["failed", "timed out", "passed"]
    assert outcomes[1]["seconds"] < 10
    assert "  so far\nworks " in capsys.readouterr().out
    assert f"cache {tmp_path / 'own'}" in (tmp_path / "gpu.log").read_text()


def test_a_part_ends_when_its_time_is_up(run, monkeypatch):
    monkeypatch.setattr(runner, "_LEAST_SECONDS", 0.1)
    _, outcomes = run([Script("hangs", HANGS), Script("late", "")], "--minutes", "0.01")
    assert [each["status"] for each in outcomes] == ["timed out", "not run"]


def test_a_step_that_finds_no_gpu_is_skipped_but_fails_a_rehearsal(run, tmp_path):
    part = [Script("needs one", f"raise SystemExit({NO_GPU})")]
    status, (outcome,) = run(part)
    assert (status, outcome["status"]) == (0, "skipped")
    assert runner.main(["--rehearse", "--out", str(tmp_path)]) == 1


def test_failed_tests_are_named(tmp_path):
    (tmp_path / "test_some.py").write_text(
        "import pytest\ndef test_a(): pass\ndef test_b(): 1 / 0\ndef test_c(): pytest.skip()"
    )
    command = [sys.executable, "-m", "pytest", "--junitxml=report", "test_some.py"]
    subprocess.run(command, cwd=tmp_path, capture_output=True, check=False)
    found = runner.tests_in(tmp_path / "report")
    assert found == {"passed": 1, "skipped": 1, "failed": ["test_some::test_b"]}


def test_every_test_that_needs_a_gpu_is_in_some_step(request):
    every = [step for part in steps.PARTS.values() for step in part]
    files = {file for step in every if isinstance(step, steps.Tests) for file in step.files()}
    marked = {item.location[0] for item in request.session.items if item.get_closest_marker("gpu")}
    assert {"tests/sampling/test_cuda.py", "tests/test_docs.py", *marked} <= files
