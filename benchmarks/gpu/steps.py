"""What to run, the most telling first. Each part is meant to fit ten minutes."""

import re
import sys
from dataclasses import dataclass
from pathlib import Path

from benchmarks.harness import ROOT

_SANITIZER = "compute-sanitizer --error-exitcode=1 --report-api-errors=no"
# Other processes escape the sanitizer, and under it everything waits.
_UNSANITIZED = "not (ranks or a_group or spawned or busy or wait)"
_TAKES_A_GPU = re.compile(r"[(,]\s*(gpu|two_gpus|on_shim|waits_of)[,)]|mark\.gpu")


@dataclass(frozen=True)
class Measurement:
    """The module of this name, run by `measure.py`."""

    name: str
    seconds: int

    def command(self, rehearse: bool, results: Path) -> list[str]:
        words = [sys.executable, "-m", "benchmarks.gpu.measure", self.name, str(results)]
        return words + ["--rehearse"] * rehearse


@dataclass(frozen=True)
class Tests:
    """The `gpu` tests in some folders of `tests`. A fault on the GPU fails all that follow it."""

    name: str
    seconds: int
    folders: tuple[str, ...]
    sanitized: bool = False

    def files(self) -> list[str]:
        """Only files with such tests, since others need packages that a GPU's host may lack."""
        paths = (
            p for each in self.folders for p in sorted((ROOT / "tests" / each).glob("test_*.py"))
        )
        return [
            str(p.relative_to(ROOT)) for p in paths if _TAKES_A_GPU.search(p.read_text("utf-8"))
        ]

    def command(self, rehearse: bool, results: Path) -> list[str]:
        words = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider"]
        words += ["--timeout=120", f"--junitxml={results}", *self.files()]
        words += ["-m", "shim", "--one-per-file"] if rehearse else ["-m", "gpu"]
        if not self.sanitized:
            return words
        # Without torch's cache each tensor is an allocation, whose edges the sanitizer knows.
        checker = ["env", "PYTORCH_NO_CUDA_MEMORY_CACHING=1", *_SANITIZER.split()]
        return [*([] if rehearse else checker), *words, "-k", _UNSANITIZED]


Step = Measurement | Tests

_DATA, _TRAINERS = ("sampling", "features", "table"), ("embedding", "factorization")
_OTHERS = tuple(
    sorted(
        {str(path.parent.relative_to(ROOT / "tests")) for path in ROOT.glob("tests/**/test_*.py")}
        - {"kernels/cuda", *_DATA, *_TRAINERS}
    )
)

PARTS: dict[str, list[Step]] = {
    "correctness": [
        Tests("launcher-tests", 90, ("kernels/cuda",)),
        Tests("data-tests", 240, _DATA),
        Tests("trainer-tests", 180, _TRAINERS),
        Measurement("nccl", 60),
        Measurement("quality", 180),
    ],
    "speed": [
        Measurement("limits", 40),
        Measurement("sampling", 180),
        Measurement("table", 90),
        Measurement("embedding", 150),
        Measurement("factorization", 120),
    ],
    "depth": [
        Tests("sanitizer", 200, (*_DATA, *_TRAINERS), sanitized=True),
        Tests("other-tests", 200, _OTHERS),
        Measurement("cores", 270),
    ],
}
