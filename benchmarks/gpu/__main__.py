"""Runs the GPU's tests and benchmarks, each step in a process of its own, with a time limit.

It works from a checkout, without a network, data sets or an install. It goes on after a failure,
and ends with a table. Without a GPU, the steps that need one are skipped.
"""

import argparse
import contextlib
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path
from typing import Any, TextIO
from xml.etree import ElementTree

from benchmarks.gpu.figures import NO_GPU
from benchmarks.gpu.steps import PARTS, Step, Tests
from benchmarks.harness import ROOT, hardware

# A step with less time than this would only start.
_LEAST_SECONDS = 5


def execute(
    command: list[str], environment: dict[str, str], seconds: float, log: TextIO
) -> int | None:
    """The command's exit status, or None if it ran out of time. Its children end with it."""
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "errors": "replace"}
    process = subprocess.Popen(command, cwd=ROOT, env=environment, process_group=0, **options)

    def relay() -> None:
        for line in process.stdout:
            for stream in (sys.stdout, log):
                print(line, end="", file=stream, flush=True)

    reader = threading.Thread(target=relay, daemon=True)
    reader.start()
    try:
        return process.wait(seconds)
    except subprocess.TimeoutExpired:
        return None
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        reader.join(10)


def tests_in(report: Path) -> dict[str, Any]:
    """From pytest's JUnit file, which a run that was cut short lacks."""
    cases = list(ElementTree.parse(report).iter("testcase")) if report.exists() else []
    failed = [
        f"{case.get('classname')}::{case.get('name')}"
        for case in cases
        if case.find("failure") is not None or case.find("error") is not None
    ]
    skipped = sum(case.find("skipped") is not None for case in cases)
    return {"passed": len(cases) - len(failed) - skipped, "skipped": skipped, "failed": failed}


def run(
    step: Step, rehearse: bool, environment: dict[str, str], seconds: float, log: TextIO
) -> dict[str, Any]:
    outcome: dict[str, Any] = {"step": step.name, "status": "skipped", "seconds": 0}
    if seconds < min(_LEAST_SECONDS, step.seconds):
        return outcome | {"status": "not run", "note": "the part's time was up"}
    is_tests = isinstance(step, Tests)
    if is_tests and step.sanitized and not (rehearse or shutil.which("compute-sanitizer")):
        return outcome | {"note": "compute-sanitizer is not on the PATH"}
    with tempfile.TemporaryDirectory() as folder:
        results, start = Path(folder, "results"), time.monotonic()
        status = execute(step.command(rehearse, results), environment, seconds, log)
        outcome["seconds"] = round(time.monotonic() - start, 1)
        if is_tests:
            outcome["tests"] = tests_in(results)
        elif results.exists():
            outcome["results"] = list(map(json.loads, results.read_text().splitlines()))
    if status == NO_GPU or (status == 0 and is_tests and not outcome["tests"]["passed"]):
        return outcome | {"status": "failed" if rehearse else "skipped", "note": "found no GPU"}
    return outcome | {"status": {0: "passed", None: "timed out"}.get(status, "failed")}


def table(outcomes: list[dict[str, Any]]) -> str:
    """A line for each step, and for each failed test or figure that has an aim."""
    lines = []
    for each in outcomes:
        tests, results = each.get("tests"), each.get("results", [])
        note = f"{len(results)} results" if results else ""
        if tests:
            note = "{passed} passed, {0} failed, {skipped} skipped".format(
                len(tests["failed"]), **tests
            )
        note = each.get("note", note)
        lines.append(f"{each['step']:<16}{each['status']:<10}{each['seconds']:>5.0f} s  {note}")
        lines += [f"  {name}" for name in (tests["failed"][:5] if tests else [])]
        lines += [f"  {result['text']}" for result in results if result["is_headline"]]
    return "\n".join(lines)


def main(arguments: list[str] | None = None) -> int:
    steps = {step.name: step for part in PARTS.values() for step in part}
    listed = "; ".join(f"{name} ({', '.join(s.name for s in PARTS[name])})" for name in PARTS)
    parser = argparse.ArgumentParser("python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("names", nargs="*", help=f"parts or steps; by default all: {listed}")
    parser.add_argument("--rehearse", action="store_true", help="run every step tiny, on the shim")
    parser.add_argument("--minutes", type=float, default=9, help="the most that a part may take")
    parser.add_argument("--out", type=Path, default=ROOT / "out", help="for the JSON and the log")
    cache = os.environ.get("GRAPHMILL_CACHE_DIR") or ROOT / "out" / "kernels"
    parser.add_argument("--cache", type=Path, default=cache, help="for compiled kernels")
    given = parser.parse_args(arguments)
    if unknown := set(given.names) - {*PARTS, *steps}:
        parser.error(f"nothing is called {', '.join(unknown)}")
    paths = filter(None, [str(ROOT / "src"), os.environ.get("PYTHONPATH")])
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(paths), "PYTHONUNBUFFERED": "1"}
    environment["GRAPHMILL_CACHE_DIR"] = str(given.cache.resolve())
    given.out.mkdir(parents=True, exist_ok=True)
    stem = given.out / "-".join(["gpu", *["rehearsal"] * given.rehearse, *given.names])
    outcomes, file = [], stem.with_suffix(".json")
    report = {"host": hardware(), "rehearsal": given.rehearse, "steps": outcomes}
    with stem.with_suffix(".log").open("w") as log:
        for name in given.names or PARTS:
            deadline = time.monotonic() + 60 * given.minutes
            for step in PARTS.get(name) or [steps[name]]:
                for stream in (sys.stdout, log):
                    print(f"\n== {step.name}", file=stream, flush=True)
                # A step that is named alone has all the time.
                left = deadline - time.monotonic()
                seconds = min(step.seconds, left) if name in PARTS else left
                outcomes.append(run(step, given.rehearse, environment, seconds, log))
                file.write_text(json.dumps(report, indent=1))  # now, in case this run is cut short
    print(f"\n{report['host']}\n{table(outcomes)}\nWrote {file}.")
    if given.rehearse:
        print("This was a rehearsal: its figures mean nothing.")
    return int(any(each["status"] not in ("passed", "skipped") for each in outcomes))


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the step ends too
    sys.exit(main())
