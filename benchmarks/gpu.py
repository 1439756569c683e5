"""`python -m benchmarks.gpu`: every GPU test, then every GPU benchmark, on a real GPU.

It needs no network and no data set. Without a GPU, all of it is shown as skipped.

Each file `gpu_<job>.py` has a generator `benchmarks(gpu, small)`, which verifies its outputs and
yields a `Figure` per measurement. The tests run each with `small=True`, so that it stays working.
"""

import argparse
import importlib
import subprocess
import sys
import time
import traceback
from pathlib import Path
from typing import Any

from benchmarks.harness import ROOT, hardware


def jobs() -> list[str]:
    return sorted(path.stem.removeprefix("gpu_") for path in Path(__file__).parent.glob("gpu_*.py"))


def run_job(job: str, gpu: Any) -> bool:
    try:
        for figure in importlib.import_module(f"benchmarks.gpu_{job}").benchmarks(gpu, False):
            print(figure, flush=True)
    except (Exception, SystemExit):  # time on a GPU is scarce, so the other jobs still run
        traceback.print_exc()
        return False
    finally:
        gpu.torch.cuda.empty_cache()
    return True


def main(arguments: list[str] | None = None) -> int:
    from graphmill.base.errors import InputError, MissingExtraError
    from graphmill.kernels.cuda.device import get_device

    known = ["tests", *jobs()]
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("names", nargs="*", help=f"any of: {', '.join(known)}; by default all")
    names = parser.parse_args(arguments).names or known
    if unknown := set(names) - set(known):
        parser.error(f"nothing is called {', '.join(unknown)}")
    start, failed, gpu = time.perf_counter(), [], None
    try:
        gpu = get_device("cuda:0")
        print(f"{gpu.description.name}, torch {gpu.torch.__version__}; {hardware()}", flush=True)
    except (InputError, MissingExtraError) as error:
        print(error, flush=True)
    for name in names:
        print(f"\n{name}:" if gpu or name == "tests" else f"{name}: skipped", flush=True)
        if name == "tests":
            command = [sys.executable, "-m", "pytest", "-q", "-m", "gpu", "--timeout=120"]
            passed = subprocess.run(command, cwd=ROOT, check=False).returncode == 0
        else:
            passed = gpu is None or run_job(name, gpu)
        failed += [] if passed else [name]
    outcome = f"Failed: {', '.join(failed)}" if failed else "Passed" if gpu else "Skipped: no GPU"
    print(f"\n{outcome} ({time.perf_counter() - start:.0f} s)")
    return len(failed)


if __name__ == "__main__":
    sys.exit(main())
