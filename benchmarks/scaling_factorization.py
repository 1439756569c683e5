"""Factorisation by model rotation: `python -m benchmarks.scaling_factorization`."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

from benchmarks.factorization import RANK, generated, movielens_10m
from benchmarks.harness import Side, compare, main, peak_memory, resident_memory, verify
from benchmarks.ranks import on_ranks


def fit(group, folder, train, test=None, slowed=False, **settings):
    import graphmill as gm

    group = gm.Group.of(group)
    fixed = {"rank": RANK, "threads": 1, "group": group}
    # Once on a little data, so that `idle` includes every import and kernel.
    little = Path(folder) / f"little-{group.size}.txt"
    gm.MatrixFactorization(epochs=1, **fixed).fit(little, little)
    idle, sent = resident_memory(reset_peak=True), group.bytes_sent
    rival = None
    if slowed and group.rank == 1:  # it shares this rank's core, and so takes half of it
        rival = subprocess.Popen(
            [sys.executable, "-c", f"import os\nwhile os.getppid() == {os.getpid()}: pass"]
        )
    try:
        trainer = gm.MatrixFactorization(**settings, **fixed)
        history = trainer.fit(train, test, save_to=Path(folder) / "model")
    finally:
        if rival:
            rival.kill()
    verify(history[-1]["train_rmse"] < 1.1, "the ratings were fitted")
    later = history[1:] or history
    phases = [epoch.get("phases_by_rank", [epoch["phases"]])[0] for epoch in later]
    wait, train = (sum(each.get(name, 0) for each in phases) for name in ("wait", "train"))
    figures = {"work": sum(epoch["samples"] for epoch in later), "seconds": train + wait}
    if test is not None:
        figures["test_rmse"] = history[-1]["test_rmse"]
    return figures | {
        "epoch_seconds": np.mean([epoch["seconds"] for epoch in later]),
        "wait_seconds": wait,
        "wait_share": wait / (train + wait),
        "megabytes_beyond_idle": (peak_memory() - idle) / 1e6,
        "megabytes_sent": (group.bytes_sent - sent) / 1e6,
    }


def ranks(count, **arguments):
    with tempfile.TemporaryDirectory() as folder:
        pairs = np.random.default_rng(0).permutation(10_000)[:5000]
        rows = np.column_stack([*np.divmod(pairs, 100), pairs % 5])
        np.savetxt(Path(folder) / f"little-{count}.txt", rows, "%d")
        everyone = on_ranks(count, fit, folder=folder, **arguments)
    return {name: max(each[name] for each in everyone) for name in everyone[0]}


def sides(counts, **work):
    return [Side(f"{count} x 1 thread", ranks, {"count": count, **work}) for count in counts]


def speed(rounds):
    work = {"train": generated(), "epochs": 5}
    compare(f"20M ratings at rank {RANK}", "updates", sides((2, 1), **work), rounds)


def quality(rounds):
    title = f"MovieLens-10M at rank {RANK} with the defaults"
    compare(title, "updates", sides((2, 1, 3, 4), **movielens_10m()), rounds)


def memory(rounds):
    work = {"train": generated(), "epochs": 1}
    compare(
        "Memory of a rank, 20M ratings, reading and saving included",
        "updates",
        sides((4, 1), **work),
        rounds,
    )


def straggler(rounds):
    work = {"count": 2, "train": movielens_10m()["train"], "slowed": True, "epochs": 10}
    both = [Side(f"train_ratio {r}", ranks, {"train_ratio": r, **work}) for r in (0.7, 1)]
    compare("Rank 0's waiting, while rank 1 has half a core", "updates", both, rounds)


if __name__ == "__main__":
    main(speed, quality, memory, straggler)
