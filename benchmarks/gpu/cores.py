"""Every CPU job on 1, 2, 4 ... all cores, since a GPU's host is often the largest at hand.

Each job takes the threads, and gives a digest of its result, which must not depend on them. The
digest of a trainer that races is whether its loss fell.
"""

import time

import numpy as np

import graphmill as gm
from benchmarks.gpu.figures import Finding
from benchmarks.gpu.quality import planted
from graphmill.base.arrays import fingerprint
from graphmill.base.threads import thread_count

OPENS_GPU = False


def _graph_jobs(nodes):
    ends = planted(nodes, nodes, 10, 10 * nodes)
    graph = gm.Graph.from_edges(*ends, directed=False)
    smaller = gm.Graph.from_edges(*planted(nodes // 10, nodes // 10, 10, nodes), directed=False)
    rows = np.random.default_rng(0).random((nodes, 64), np.float32)
    walks, brief = {"walks_per_node": 1, "walk_length": 10}, {"window": 5, "learning_rate": 0.1}
    sentences = next(gm.random_walks(graph, batch_size=nodes // 4, **walks))

    def learns(trainer, data=graph):
        return trainer.fit(data).history[-1]["loss"] < (1 + trainer.negative) * np.log(2)

    def links(threads):
        first, last = gm.LinkPredictor(dim=32, epochs=2, threads=threads).fit(smaller).history
        return last["loss"] < first["loss"]

    def sample(threads):
        batches = gm.NeighborSampler(graph, threads=threads).batches(epoch=0)
        return sum(len(batch.nodes) for batch in batches)

    def gather(threads):
        store = gm.FeatureStore(rows, threads=threads)
        return [store[part][-1, -1] for part in np.array_split(np.concatenate(ends), 20)]

    def walk(threads):
        return [
            each[-1, -1]
            for each in gm.random_walks(graph, p=0.5, q=2, walks_per_node=1, threads=threads)
        ]

    return {
        "Building a graph": lambda n: (
            gm.Graph.from_edges(*ends, directed=False, threads=n).num_edges
        ),
        "Sampling": sample,
        "Gathering features": gather,
        "node2vec's walks": walk,
        "DeepWalk": lambda n: learns(gm.DeepWalk(threads=n, **walks, **brief)),
        "Link prediction": links,
        "LINE": lambda n: learns(gm.LINE(samples=20 * nodes, learning_rate=0.1, threads=n)),
        "Word2Vec": lambda n: learns(
            gm.Word2Vec(epochs=3, min_count=1, threads=n, **brief), sentences
        ),
    }


def _table_jobs(users):
    user, item = np.unique(planted(users, users // 5, 10, 30 * users), axis=1)
    events = gm.read_ratings((user, item))
    ratings = gm.read_ratings((user, item, 1.0 + item % 5))
    model, gradients = gm.ALS(rank=64, epochs=1).fit(events), np.ones((65_536, 16), np.float32)
    log = {"user": user, "item": item, "hour": item % 24, "clicked": (user + item) % 4 == 0}

    def learns(trainer, data):
        first, *_, last = trainer.fit(data).history
        return last["loss"] < first["loss"]

    def table(threads):
        rows, keys = gm.EmbeddingTable(threads=threads), user * users + item
        for part in np.array_split(np.tile(keys, 3), 1 + 3 * len(keys) // len(gradients)):
            rows.pull(part)
            rows.push(part, gradients[: len(part)])
        return fingerprint(rows.pull(keys[:1000]))

    def recommend(threads):
        return [
            each[0][0] for each in model.recommend(np.unique(user)[: users // 5], threads=threads)
        ]

    def clicks(threads):
        trained = gm.ClickTrainer(epochs=1, threads=threads).fit(log, label="clicked")
        return trained.history[-1]["loss"]

    sgd = {"rank": 64, "epochs": 5, "regularization": 0.02}
    return {
        "SGD on ratings": lambda n: learns(gm.MatrixFactorization(threads=n, **sgd), ratings),
        "BPR": lambda n: learns(gm.MatrixFactorization(loss="bpr", threads=n, **sgd), events),
        "ALS": lambda n: learns(gm.ALS(rank=64, epochs=3, threads=n), events),
        "Recommending": recommend,
        "Table pull and push": table,
        "Click model": clicks,
    }


def results(_, small):
    cores = thread_count(None)
    counts = sorted({cores, *(1 << power for power in range(cores.bit_length()))})
    warm_up = _graph_jobs(500) | _table_jobs(200)
    jobs = warm_up if small else _graph_jobs(500_000) | _table_jobs(100_000)
    for title, job in jobs.items():
        warm_up[title](cores)  # compiles
        seconds, digests = [], []
        for threads in counts:
            start = time.perf_counter()
            digests.append(job(threads))
            seconds.append(time.perf_counter() - start)
        values = {"seconds on 1": seconds[0]}
        values |= {
            f"x on {n}": seconds[0] / each for n, each in zip(counts, seconds, strict=True) if n > 1
        }
        yield Finding(title, values, bool(digests[0]) and all(d == digests[0] for d in digests))
