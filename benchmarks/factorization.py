"""Matrix factorisation beside LIBMF, and BPR beside the implicit library.

LIBMF is called through its C interface just as its own mf-train calls it: its reader, no copy of
the data, L2 regularisation alone.
"""

import bz2
import ctypes
import gzip
import lzma
import os
import shutil
import sysconfig
import tempfile
from pathlib import Path
from time import perf_counter

import numpy as np

from benchmarks.harness import (
    DATA,
    THREADS,
    WORKLOADS,
    Side,
    compare,
    limit,
    main,
    peak_memory,
    run,
    verify,
)

RANK = 128
# Users, items and ratings: the Netflix prize's shape, at a fifth of its ratings.
SHAPE = 480_000, 17_700, 20_000_000
# Of five pairs of penalty and step, the one with the best test RMSE on MovieLens-10M.
LIBMF_SETTINGS = {"penalty": 0.03, "step": 0.05, "bins": 20}
# Half its default step, which ranks better on this data.
IMPLICIT_SETTINGS = {"learning_rate": 0.005, "regularization": 0.01, "iterations": 100}


# Workloads


def generated() -> Path:
    """Distinct pairs in random order, with skewed counts and a planted rank of 8."""
    path = WORKLOADS / "ratings-20m.txt"
    if not path.exists():
        import pyarrow as pa
        from pyarrow import csv

        (users, items, count), random = SHAPE, np.random.default_rng(0)

        def skewed(size: int, offset: int) -> np.ndarray:
            weights = random.permutation((np.arange(size) + offset) ** -0.8)
            drawn = random.multinomial(count * 11 // 10, weights / weights.sum())
            return random.permutation(np.repeat(np.arange(size), drawn))

        pairs = np.sort(skewed(users, 1000) * items + skewed(items, 30))
        pairs = random.permutation(pairs[np.diff(pairs, prepend=-1) > 0])[:count]
        user, item = np.divmod(pairs, items)
        value = 3.5 + 0.5 * random.standard_normal(count, np.float32)
        for _ in range(8):
            tastes, traits = (random.standard_normal(size, np.float32) for size in (users, items))
            value += 0.3 * tastes[user] * traits[item]
        table = pa.table([user, item, value.round().clip(1, 5).astype(np.int8)], list("uir"))
        options = csv.WriteOptions(include_header=False, delimiter=" ")
        csv.write_csv(table, path.with_suffix(".draft"), options)
        path.with_suffix(".draft").replace(path)
    return path


def unpacked(name: str) -> Path:
    source = DATA / name
    path = WORKLOADS / source.stem
    if not path.exists():
        opener = {".xz": lzma, ".bz2": bz2, ".gz": gzip}[source.suffix]
        with opener.open(source) as packed, path.with_suffix(".draft").open("wb") as plain:
            shutil.copyfileobj(packed, plain)
        path.with_suffix(".draft").replace(path)
    return path


def movielens_10m() -> dict[str, Path]:
    train, test = "ml-10m/movielens-train.mm.xz", "ml-10m/movielens-test.mm.bz2"
    return {"train": unpacked(train), "test": unpacked(test)}


# LIBMF


class Problem(ctypes.Structure):
    _fields_ = (
        ("m", ctypes.c_int),
        ("n", ctypes.c_int),
        ("nnz", ctypes.c_longlong),
        ("R", ctypes.c_void_p),
    )


class Parameters(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_int) for name in ("fun", "k", "threads", "bins", "epochs")),
        *((name, ctypes.c_float) for name in ("p1", "p2", "q1", "q2", "eta")),
        *((name, ctypes.c_bool) for name in ("nmf", "quiet", "copy")),
    )


class Model(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_int) for name in ("fun", "m", "n", "k")),
        ("mean", ctypes.c_float),
        *((name, ctypes.c_void_p) for name in ("P", "Q")),
    )


class CppString(ctypes.Structure):
    _fields_ = (("text", ctypes.c_char_p), ("size", ctypes.c_size_t), ("spare", ctypes.c_char * 16))


class Libmf:
    def __init__(self) -> None:
        self.c = ctypes.CDLL(str(next(Path(sysconfig.get_path("platlib")).glob("libmf*.so"))))
        self.c.read_problem.restype = Problem
        self.c.mf_train_with_validation.restype = ctypes.c_void_p
        self.c.calc_rmse.restype = ctypes.c_double

    def read(self, path: str) -> Problem:
        return self.c.read_problem(ctypes.byref(CppString(path.encode(), len(path.encode()))))

    def fit(self, train: Problem, epochs: int, test: Problem | None = None) -> ctypes.c_void_p:
        """With `test`, it prints a line of scores after each epoch."""
        penalty, step, bins = LIBMF_SETTINGS.values()
        bins = max(bins, 2 * THREADS + 1)
        settings = Parameters(0, RANK, THREADS, bins, epochs, 0, penalty, 0, penalty, step)
        settings.quiet = test is None
        problems = ctypes.byref(train), ctypes.byref(test or Problem())
        return ctypes.c_void_p(self.c.mf_train_with_validation(*problems, settings))

    def factors(self, model: ctypes.c_void_p) -> list[ctypes.Array]:
        held = Model.from_address(model.value)
        sides = (held.P, held.m), (held.Q, held.n)
        return [(ctypes.c_float * (rows * held.k)).from_address(at) for at, rows in sides]

    def rmse(self, problem: Problem, model: ctypes.c_void_p) -> float:
        return self.c.calc_rmse(ctypes.byref(problem), model)


def libmf_updates(path: str) -> dict:
    """Its first epoch trains only 8 columns, so the rate is that of epochs 3 to 7."""
    libmf, started = Libmf(), perf_counter()
    train = libmf.read(path)
    reading, seconds = perf_counter() - started, []
    for epochs in (2, 7):
        started = perf_counter()
        model = libmf.fit(train, epochs)
        seconds.append(perf_counter() - started)
        rmse = libmf.rmse(train, model) if epochs == 7 else None
        libmf.c.mf_destroy_model(ctypes.byref(model))
    verify(train.nnz == SHAPE[2] and rmse < 0.8, "LIBMF read every rating and fitted them")
    figures = {"read_seconds": reading, "train_rmse": rmse, "whole_seconds": reading + seconds[1]}
    return {"work": 5 * train.nnz, "seconds": seconds[1] - seconds[0], **figures}


def libmf_curve(train: str, test: str) -> dict:
    libmf = Libmf()
    with tempfile.TemporaryFile("r") as log:
        os.dup2(log.fileno(), 1)
        libmf.fit(libmf.read(train), 20, libmf.read(test))
        log.seek(0)
        curve = [float(line.split()[2]) for line in log if line.split()[0].isdigit()]
    return {"curve": curve}


def libmf_to_target(train: str, test: str, epochs: int, target: float) -> dict:
    libmf, started = Libmf(), perf_counter()
    ratings = libmf.read(train)
    read = perf_counter()
    model = libmf.fit(ratings, epochs)
    figures = timed(started, read) | {"epochs": epochs, "work": ratings.nnz}
    rmse = libmf.rmse(libmf.read(test), model)
    verify(rmse < target + 0.001, "LIBMF reached the target")
    return figures | {"test_rmse": rmse}


def timed(started: float, read: float) -> dict:
    now = perf_counter()
    figures = {"read_seconds": read - started, "whole_seconds": now - started}
    return figures | {"seconds": now - read, "peak_bytes": peak_memory()}


# graphmill


def our_updates(path: str) -> dict:
    started = perf_counter()
    import graphmill as gm

    ratings = gm.read_ratings(path, threads=THREADS)
    read = perf_counter()
    model = gm.MatrixFactorization(rank=RANK, epochs=7, threads=THREADS).fit(ratings)
    figures, rmse = timed(started, read), model.scores["train_rmse"]
    verify(len(ratings) == SHAPE[2] and rmse < 0.8, "graphmill read every rating and fitted them")
    work, seconds = (
        sum(epoch[key] for epoch in model.history[2:]) for key in ("samples", "seconds")
    )
    return figures | {"work": work, "seconds": seconds, "train_rmse": rmse}


def our_curve(train: str, test: str) -> dict:
    import graphmill as gm

    model = gm.MatrixFactorization(rank=RANK, threads=THREADS).fit(train, test)
    return {"curve": [epoch["test_rmse"] for epoch in model.history]}


def ours_to_target(train: str, test: str, epochs: int, target: float) -> dict:
    started = perf_counter()
    import graphmill as gm

    ratings = gm.read_ratings(train, threads=THREADS)
    read = perf_counter()
    model = gm.MatrixFactorization(rank=RANK, epochs=epochs, threads=THREADS).fit(ratings)
    figures = timed(started, read) | {"epochs": epochs, "work": len(ratings)}
    user, item, rating = np.loadtxt(test, unpack=True)
    rmse = np.sqrt(np.mean((model.predict(user, item) - rating) ** 2))
    verify(rmse < target + 0.001, "graphmill reached the target")
    return figures | {"test_rmse": rmse}


def harps_test(train: str, test: str) -> dict:
    import graphmill as gm

    rule = {"biases": False, "optimizer": "sgd", "regularization": 0.05, "learning_rate": 0.002}
    model = gm.MatrixFactorization(rank=40, epochs=200, threads=THREADS, **rule).fit(train, test)
    verify(0.80 < model.scores["test_rmse_warm"] < 0.84, "the RMSE lies in Harp's range")
    work = sum(epoch["samples"] for epoch in model.history)
    seconds = sum(epoch["phases"]["train"] for epoch in model.history)
    return {"work": work, "seconds": seconds, **model.scores}


# Clicks


def clicks_of(path: str):
    from scipy.sparse import csr_matrix

    user, item = np.loadtxt(path, np.int32, usecols=(0, 1), unpack=True)
    return csr_matrix((np.ones(len(user), np.float32), (user, item)), (944, 1683))


def ranking_figures(scores: np.ndarray, train, test) -> dict:
    """Recall and NDCG at 10, by the same code for both sides."""
    scores[train.nonzero()] = -np.inf
    wanted = test.toarray() > 0
    hits = np.take_along_axis(wanted, np.argsort(-scores)[:, :10], 1)[wanted.any(1)]
    counts, gains = wanted.sum(1)[wanted.any(1)], 1 / np.log2(np.arange(2, 12))
    ndcg = np.mean(hits @ gains / gains.cumsum()[np.minimum(counts, 10) - 1])
    verify(ndcg > 0.1, "the ranking is far better than chance")
    return {"recall": np.mean(hits.sum(1) / counts), "ndcg": ndcg}


def our_bpr(train: str, test: str) -> dict:
    import graphmill as gm

    clicks, trainer = clicks_of(train), gm.MatrixFactorization(loss="bpr", threads=THREADS)
    started = perf_counter()
    trainer.fit(clicks)
    again = perf_counter()
    model = trainer.fit(clicks)
    figures = {"seconds": perf_counter() - again, "first_seconds": again - started}
    figures |= {"work": clicks.nnz, "peak_bytes": peak_memory()}
    scores = model.predict(*np.indices(clicks.shape).reshape(2, -1)).reshape(clicks.shape)
    return figures | ranking_figures(scores, clicks, clicks_of(test))


def implicit_bpr(train: str, test: str, settings: dict) -> dict:
    clicks, started = clicks_of(train), perf_counter()
    from implicit.cpu.bpr import BayesianPersonalizedRanking

    def fit():
        model = BayesianPersonalizedRanking(num_threads=THREADS, random_state=0, **settings)
        model.fit(clicks, show_progress=False)
        return model

    fit()
    again = perf_counter()
    model = fit()
    figures = {"seconds": perf_counter() - again, "first_seconds": again - started}
    figures |= {"work": clicks.nnz, "peak_bytes": peak_memory()}
    scores = model.user_factors @ model.item_factors.T
    return figures | ranking_figures(scores, clicks, clicks_of(test))


# Benchmarks


def updates(rounds: int) -> dict:
    path = {"path": generated()}
    sides = [
        Side("graphmill", our_updates, path),
        Side("LIBMF", libmf_updates, path, "libmf"),
        limit("row_rewrites", **path, rank=RANK),
    ]
    return compare(f"Updates at rank {RANK}, 20M ratings in random order", "updates", sides, rounds)


def goals_on_movielens() -> tuple[dict, dict]:
    """For us and for LIBMF: the files, a test RMSE that both reach, and the epochs it takes."""
    files = movielens_10m()
    ours = run(Side("graphmill", our_curve, files))["curve"]
    theirs = run(Side("LIBMF", libmf_curve, files, "libmf"))["curve"]
    # Both curves are flat at their best, where the number of epochs would be a matter of chance.
    target = max(min(ours), min(theirs)) + 0.0005
    print(f"Best RMSE: our defaults {min(ours):.4f}, LIBMF {min(theirs):.4f}. Target {target:.4f}.")

    def goal(curve: list[float]) -> dict:
        return files | {"target": target, "epochs": 1 + int(np.argmax(np.less(curve, target)))}

    return goal(ours), goal(theirs)


def convergence(rounds: int) -> None:
    ours, theirs = goals_on_movielens()
    sides = [
        Side("graphmill", ours_to_target, ours),
        Side("LIBMF", libmf_to_target, theirs, "libmf"),
    ]
    compare("To that RMSE on MovieLens-10M, preparation included", "ratings", sides, rounds)


def harp(rounds: int) -> None:
    compare("Harp's own test", "updates", [Side("graphmill", harps_test, movielens_10m())], rounds)


def clicks(rounds: int) -> None:
    files = {"train": unpacked("ml-100k/u1.base.gz"), "test": DATA / "ml-100k/u1.test"}
    sides = [
        Side("graphmill", our_bpr, files),
        Side("implicit", implicit_bpr, files | {"settings": {}}, "implicit"),
        Side("implicit, tuned", implicit_bpr, files | {"settings": IMPLICIT_SETTINGS}, "implicit"),
    ]
    compare("A whole BPR fit on MovieLens-100k u1", "clicks", sides, rounds)


if __name__ == "__main__":
    main(updates, convergence, harp, clicks)
