"""Whole commands, from a text file to the result, beside scripts that do the same with a peer.

Our time is that of the process. A peer's starts after Python and NumPy have, and it saves its
arrays in the cheapest way, without syncing them.
"""

import json
import resource
import subprocess
import sys
import tempfile
from pathlib import Path
from time import perf_counter

import numpy as np

from benchmarks.building import edge_file
from benchmarks.embedding import gensim_deepwalk
from benchmarks.factorization import RANK, Libmf, goals_on_movielens
from benchmarks.harness import DATA, THREADS, Side, compare, main, peak_memory, verify
from benchmarks.sampling import BATCH_SIZE, FANOUT, WARM_UP, in_pinned_workers

BLOGCATALOG = DATA / "blogcatalog" / "edges.csv.gz"


def command(*words):
    """What `graphmill ... --json` printed, and the figures of that one run."""
    line = [sys.executable, "-m", "graphmill", *words, "--threads", THREADS, "--json", "--quiet"]
    started = perf_counter()
    done = subprocess.run(list(map(str, line)), check=True, stdout=subprocess.PIPE)
    peak = 1024 * resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss
    return json.loads(done.stdout), {"seconds": perf_counter() - started, "peak_bytes": peak}


def undirected_rows(path, skip):
    """CSR of a CSV of integer ids, numbered from 0."""
    from scipy.sparse import coo_matrix

    ends = np.loadtxt(path, np.int32, delimiter=",", skiprows=skip)
    ends = (np.cumsum(np.bincount(ends.ravel()) > 0, dtype=np.int32) - 1)[ends]
    arcs, nodes = (ends.ravel(), ends[:, ::-1].ravel()), int(ends.max()) + 1
    rows = coo_matrix((np.ones(ends.size, bool), arcs), (nodes, nodes)).tocsr()
    return rows.indptr, rows.indices


def our_sample(path):
    result, figures = command("sample", path, "--expand", "all", "--batch-size", BATCH_SIZE)
    return figures | {"work": result["edges"], "sampled_edges": result["edges"]}


def dgl_sample(path):
    started = perf_counter()
    import dgl
    import torch

    rows = [torch.from_numpy(array) for array in undirected_rows(path, skip=1)]
    graph = dgl.graph(("csc", (*rows, torch.empty(0, dtype=torch.int32)))).formats(["csc"])
    seeds = torch.randperm(graph.num_nodes(), dtype=torch.int32).split(BATCH_SIZE)
    sampler = dgl.dataloading.NeighborSampler(FANOUT[::-1])

    def sample(number):
        return sum(each.num_edges() for each in sampler.sample_blocks(graph, seeds[number])[2]), 0

    figures, _ = in_pinned_workers(sample, len(seeds) - WARM_UP)
    edges = figures["edges_per_batch"] * len(seeds)
    return {"work": edges, "seconds": perf_counter() - started, "sampled_edges": edges}


def sample(rounds):
    path = {"path": edge_file(10_000_000)}
    sides = [Side("graphmill sample", our_sample, path), Side("DGL", dgl_sample, path, "dgl")]
    found = compare("10M edges of CSV to an epoch of batches", "edges", sides, rounds)
    ours, theirs = (figures["sampled_edges"] for figures in found.values())
    verify(abs(ours / theirs - 1) < 0.01, "both sides sampled as many edges")


def our_embed():
    import graphmill as gm

    with tempfile.TemporaryDirectory() as folder:
        result, figures = command("embed", BLOGCATALOG, "-o", Path(folder, "model"))
        nodes = len(gm.load(Path(folder, "model")).vectors)
    verify(result["loss"] < 3, "the loss fell")
    return figures | {"work": nodes * 800}


def gensim_embed():
    started = perf_counter()
    vectors = gensim_deepwalk(*undirected_rows(BLOGCATALOG, skip=0), seed=0)
    with tempfile.TemporaryFile() as file:
        np.save(file, vectors)
    return {"work": len(vectors) * 800, "seconds": perf_counter() - started}


def embed(rounds):
    sides = [Side("graphmill embed", our_embed), Side("gensim", gensim_embed, peer="gensim")]
    compare("BlogCatalog's CSV to saved vectors", "tokens", sides, rounds)


def our_factorize(train, test, epochs, target):
    import graphmill as gm

    with tempfile.TemporaryDirectory() as folder:
        model = Path(folder, "model")
        result, figures = command(
            "factorize", train, "--rank", RANK, "--epochs", epochs, "-o", model
        )
        user, item, rating = np.loadtxt(test, unpack=True)
        rmse = np.sqrt(np.mean((gm.load(model).predict(user, item) - rating) ** 2))
    verify(rmse < target + 0.001, "graphmill reached the target")
    return figures | {"work": result["ratings"], "test_rmse": rmse}


def libmf_factorize(train, test, epochs, target):
    started, libmf = perf_counter(), Libmf()
    ratings = libmf.read(train)
    model = libmf.fit(ratings, epochs)
    with tempfile.TemporaryFile() as file:
        file.writelines(libmf.factors(model))
    figures = {"seconds": perf_counter() - started, "peak_bytes": peak_memory()}
    rmse = libmf.rmse(libmf.read(test), model)
    verify(rmse < target + 0.001, "LIBMF reached the target")
    return figures | {"work": ratings.nnz, "test_rmse": rmse}


def factorize(rounds):
    ours, theirs = goals_on_movielens()
    sides = [
        Side("graphmill factorize", our_factorize, ours),
        Side("LIBMF", libmf_factorize, theirs, "libmf"),
    ]
    compare("MovieLens-10M's text to a saved model of that RMSE", "ratings", sides, rounds)


if __name__ == "__main__":
    main(sample, embed, factorize)
