"""Whether a GPU's models are as good as the CPU's, on planted data with hubs.

The data are large enough to fill a GPU, and the runs so short that a lost step would show.
"""

import dataclasses

import numpy as np

import graphmill as gm
from benchmarks.gpu.figures import Finding


def planted(rows, columns, groups, count):
    """Pairs, most of them within a group, whose columns are skewed. Id i is in group i % groups."""
    random = np.random.default_rng(0)
    row = random.integers(0, rows, count)
    group = np.where(random.random(count) < 0.2, random.integers(0, groups, count), row % groups)
    return row, (columns // groups * random.random(count) ** 3).astype(np.int64) * groups + group


def compared(gpu, small, title, trainer, data, score):
    """`score` gives a model's, and the trivial one. The GPU must make most of the CPU's gain."""
    (on_cpu, trivial), (on_gpu, _) = (
        score(dataclasses.replace(trainer, device=device).fit(data)) for device in ("cpu", gpu.name)
    )
    share = (on_gpu - trivial) / (on_cpu - trivial)
    values = {"GPU": on_gpu, "CPU": on_cpu, "trivial": trivial, "share of the gain": share}
    return Finding(title, values, share > (0.7 if small else 0.95))


def results(gpu, small):
    nodes, groups, dim = (80, 2, 16) if small else (120_000, 40, 128)
    graph = gm.read_graph(planted(nodes, nodes, groups, 8 * nodes), directed=False)
    some = graph.ids[:20_000]

    def f1(model):
        labels = {"id": some, "label": some % groups}
        return gm.evaluate(model, labels=labels, splits=1)["micro_f1"], 1 / groups

    line = gm.LINE(dim=dim, samples=8000 if small else 10_000_000, negative=1, learning_rate=0.1)
    yield compared(gpu, small, "LINE, micro-F1", line, graph, f1)
    walks = {
        "walks_per_node": 6 if small else 2,
        "walk_length": 10,
        "window": 3,
        "learning_rate": 0.1,
    }
    yield compared(
        gpu, small, "DeepWalk, micro-F1", gm.DeepWalk(dim=dim, negative=2, **walks), graph, f1
    )

    users, items = (60, 40) if small else (100_000, 30_000)
    user, item = np.unique(planted(users, items, groups, 30 * users), axis=1)
    settings = {"rank": dim, "epochs": 5}
    train, test = gm.read_ratings((user, item)).split(0.2)

    def ndcg(model):
        scores = model.evaluate(test)
        return scores["ndcg"], scores["popularity_ndcg"]

    yield compared(
        gpu, small, "BPR, NDCG", gm.MatrixFactorization(loss="bpr", **settings), train, ndcg
    )
    random = np.random.default_rng(1)
    taste, trait = random.standard_normal(users), random.standard_normal(items)
    stars = 3 + taste[user] * trait[item] + trait[item] + 0.3 * random.standard_normal(len(user))
    train, rated = gm.read_ratings((user, item, stars)).split(0.2)

    def rmse(model):
        return model.evaluate(rated)["rmse"], stars.std()

    yield compared(
        gpu,
        small,
        "Ratings, RMSE",
        gm.MatrixFactorization(regularization=0.02, **settings),
        train,
        rmse,
    )
