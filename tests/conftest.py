import json
import os
import signal
from dataclasses import dataclass
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings
from typer.testing import CliRunner

from graphmill.cli.app import make_app

pytest_plugins = ["tests.ranks", "tests.shim.plugin"]

# Tests run side by side, and idle OpenMP and BLAS threads would spin on the others' cores.
for pool in ("OMP", "OPENBLAS", "MKL"):
    os.environ.setdefault(f"{pool}_NUM_THREADS", "1")

# A background shell starts its jobs with Ctrl-C ignored, and their children would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=50,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def data():
    """The folder of public data sets, which may not be redistributed with graphmill."""
    default = Path(__file__).parents[2] / "shared" / "data"
    folder = Path(os.environ.get("GRAPHMILL_DATA", default))
    if not folder.is_dir():
        pytest.skip("the public data sets are absent; GRAPHMILL_DATA names their folder")
    return folder


@dataclass
class Ran:
    status: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)


@pytest.fixture(scope="session")
def cli():
    """Runs the command in this process, and checks its exit status: `cli("info", path).out`."""

    def run(*arguments, status=0, stdin=None):
        words = [str(argument) for argument in arguments]
        result = CliRunner().invoke(make_app(words), words, input=stdin, catch_exceptions=False)
        assert result.exit_code == status, result.stderr
        return Ran(result.exit_code, result.stdout, result.stderr)

    return run


def pytest_make_parametrize_id(val, argname):
    """Compressed bytes hold the time, and parallel runs need the same ids in every process."""
    return argname if isinstance(val, bytes) else None
