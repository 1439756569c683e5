"""Runs a benchmark's function on several ranks of this machine, each pinned to one core."""

import importlib
import inspect
import json
import os
import sys
import tempfile
from pathlib import Path

from benchmarks.harness import peak_memory


def on_ranks(count, function, **arguments):
    """The figures that `function(group, **arguments)` returns on each rank, with `peak_bytes`."""
    from graphmill.distributed.launch import run_workers

    with tempfile.TemporaryDirectory() as folder:
        call = [
            Path(inspect.getfile(function)).stem,
            function.__name__,
            json.dumps(arguments, default=str),
            folder,
        ]
        status, cause = run_workers([sys.executable, "-m", "benchmarks.ranks", *call], count)
        if status:
            raise SystemExit(cause or "A rank failed.")
        return [json.loads((Path(folder) / str(rank)).read_text()) for rank in range(count)]


def _as_rank(module, name, arguments, folder):
    import torch.distributed  # noqa: F401  # one rank alone imports what several do

    from graphmill.cli import ranks

    cores = sorted(os.sched_getaffinity(0))
    core = cores[int(os.environ["RANK"]) % len(cores)]
    group = ranks.join(1, 600)
    for thread in Path("/proc/self/task").iterdir():
        os.sched_setaffinity(int(thread.name), {core})
    function = getattr(importlib.import_module(f"benchmarks.{module}"), name)
    figures = function(group, **json.loads(arguments))
    text = json.dumps({"peak_bytes": peak_memory()} | figures, default=float)
    (Path(folder) / str(group.rank)).write_text(text)
    if group.size > 1:
        ranks.leave(group)


if __name__ == "__main__":
    _as_rank(*sys.argv[1:])
