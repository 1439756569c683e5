"""Factorisation on a GPU, on generated ratings with the users and items of the Netflix prize."""

import numpy as np

import graphmill as gm
from benchmarks.gpu import baselines
from benchmarks.gpu.figures import Figure
from benchmarks.harness import verify


def results(gpu, small):
    users, items, each = (30, 40, 10) if small else (480_000, 17_700, 100)
    random = np.random.default_rng(0)
    user = np.repeat(np.arange(users, dtype=np.int32), each)
    # One item from each of `each` ranges, and more often a low one: distinct, sorted and skewed.
    within = np.int32(items // each * random.random(len(user), np.float32) ** 2)
    item = np.tile(np.arange(each, dtype=np.int32) * (items // each), users) + within
    tastes, traits = (random.standard_normal(size, np.float32) for size in (users, items))
    stars = 3 + tastes[user] * traits[item] + traits[item]
    ratings = gm.read_ratings((user, item, stars))
    for loss, name, aim in (("squared", "Factorisation", 1e9), ("bpr", "BPR", None)):
        trainer = gm.MatrixFactorization(rank=128, epochs=6, loss=loss, device=gpu.name)
        first, *later = trainer.fit(ratings).history
        verify(later[-1]["loss"] < 0.9 * first["loss"], "the loss fell")
        work = sum(epoch["samples"] for epoch in later)
        seconds = sum(epoch["phases"]["train"] for epoch in later)
        yield Figure(f"{name}, rank 128", "updates", work, seconds, aim=aim)
    some = random.integers(0, len(user), 200 if small else 1 << 20)
    pairs = user[some], item[some]
    yield baselines.sgd(gpu, "Factorisation", "updates", pairs, stars[some] - 3, lambda dot: dot)
