"""Every embedding method in a small size, and data with a planted answer for it."""

import numpy as np

import graphmill as gm

GROUPS, SIZE = 8, 40
NODES = GROUPS * SIZE
WALKS = {"walks_per_node": 5, "walk_length": 20, "window": 5}
METHODS = {
    "deepwalk": gm.DeepWalk(dim=20, **WALKS),
    "node2vec": gm.Node2Vec(dim=20, p=0.5, q=2, **WALKS),
    "line1": gm.LINE(dim=20, order=1, samples=150_000),
    "line2": gm.LINE(dim=20, order=2, samples=150_000),
    "line-both": gm.LINE(dim=21, order="both", samples=150_000),
    "skip-gram": gm.Word2Vec(dim=20, epochs=1, subsample=0),
    "cbow": gm.Word2Vec(dim=20, epochs=1, subsample=0, cbow=True),
}


def planted(trainer, groups=range(GROUPS), seed=0):
    """Edges or sentences that mostly stay within groups of SIZE consecutive ids."""
    random, is_text = np.random.default_rng(seed), isinstance(trainer, gm.Word2Vec)
    shape = (1000 * len(groups), 8) if is_text else (300 * len(groups), 2)
    strays = random.random(shape) < 0.03
    group = np.where(strays, random.choice(groups, shape), random.choice(groups, (shape[0], 1)))
    rows = group * SIZE + random.integers(SIZE, size=shape)
    return rows if is_text else gm.read_graph(tuple(rows.T))


def purity(model):
    """The share of ids whose nearest neighbour is of their group."""
    unit = model.vectors / np.linalg.norm(model.vectors, axis=1, keepdims=True)
    nearest = (unit @ unit.T - 2 * np.eye(len(unit))).argmax(axis=1)
    return np.mean(model.ids[nearest] // SIZE == model.ids // SIZE)
