"""What a seed gives: batches, walks, table rows and deterministic models.

`python -m tests.released.seeded` prints seeded.json. Change a line of it only where a result is
meant to change, and say so in CHANGELOG.md.
"""

import hashlib
import json
from pathlib import Path

import numpy as np

import graphmill as gm

LISTED = Path(__file__).with_suffix(".json")
N = np.arange(6000)
SOURCE, TARGET = N * N % 397, (N * 31 + N // 7) % 401
RATINGS = {"user": N % 211, "item": N // 13 * 7 % 463, "rating": 1 + (N % 211 + N // 13) % 5}
CLICKS = {"label": (N % 3 == N % 7 % 3) * 1, "a": N % 20, "b": [f"s{i % 17}" for i in N]}
CLICKS["amount"] = N % 50 / 8
TEXT = [[f"w{(i * j + j * j) % 97}" for j in range(12)] for i in range(400)]

SAMPLERS = {
    "uniform": {},
    "all": {"expand": "all"},
    "replace": {"replace": True},
    "weighted": {"weighted": True},
    "disjoint": {"disjoint": True},
    "induced": {"induced": True},
    "induced disjoint": {"induced": True, "disjoint": True},
    "temporal": {"temporal": "uniform"},
    "latest": {"temporal": "latest"},
}
SHORT_WALKS = {"dim": 20, "walks_per_node": 2, "walk_length": 12}
EMBEDDINGS = {
    "deepwalk": (gm.DeepWalk, SHORT_WALKS),
    "node2vec": (gm.Node2Vec, SHORT_WALKS | {"p": 0.5, "q": 2}),
    "line": (gm.LINE, {"dim": 20, "order": "both", "samples": 20_000}),
    "skip-gram": (gm.Word2Vec, {"dim": 20, "epochs": 2}),
    "cbow": (gm.Word2Vec, {"dim": 20, "epochs": 2, "cbow": True}),
}
RECOMMENDERS = {
    "ratings": {"validation": 0.1},
    "harp": {"biases": False, "optimizer": "sgd"},
    "bpr": {"loss": "bpr"},
}


def graph(**columns):
    return gm.Graph.from_edges(
        *np.sort([SOURCE, TARGET], 0), directed=False, weight=1 + N % 4, **columns
    )


def samples(**where):
    for name, settings in SAMPLERS.items():
        timed = "temporal" in settings
        whole = graph(time=N % 50, edge_type=N % 2) if timed else graph()
        sampler = gm.NeighborSampler(whole, [4, 3], seed=5, edge_ids=True, **settings, **where)
        batches = list(sampler.batches(N[:300], 128, time=30 if timed else None))
        yield name, [a for b in batches for a in (b.nodes, b.edge_index, b.edge_ids)]
    sampler = gm.NeighborSampler(graph(), [3, 2], **where)
    for mode in ("binary", "triplet"):
        links = gm.LinkSampler(sampler, mode=mode, check_negatives=True, hide_links=True)
        batches = list(links.batches(SOURCE[:200], TARGET[:200], 64))
        yield mode, [a for b in batches for a in (b.nodes, b.edge_index, b.link_index)]


def walks(**where):
    for name, bias in {"walks": {}, "biased walks": {"p": 0.25, "q": 4}}.items():
        yield name, list(gm.random_walks(graph(), walks_per_node=1, walk_length=9, **bias, **where))


def embeddings(**where):
    for name, (method, settings) in EMBEDDINGS.items():
        data = TEXT if method is gm.Word2Vec else graph()
        yield name, [method(**{"deterministic": True} | settings | where).fit(data).vectors]


def recommenders(**where):
    for name, settings in RECOMMENDERS.items():
        settings = {"rank": 8, "epochs": 3, "deterministic": True} | settings | where
        model = gm.MatrixFactorization(**settings).fit(RATINGS)
        yield name, [model.user_factors, model.item_factors, model.item_biases]


def click_models(**where):
    for method in ("fm", "lr"):
        yield (
            method,
            [gm.ClickTrainer(method=method, epochs=2, **where).fit(CLICKS).predict(CLICKS)],
        )


def tables(**where):
    for optimizer in (gm.Adam(0.1), gm.FTRL(), gm.ClickRule(threshold=0.5)):
        table = gm.EmbeddingTable(5, optimizer, seed=3, max_rows=350, dtype="float16", **where)
        for keys in (SOURCE, TARGET[:900] + 100):
            table.push(keys, table.pull(keys) + 0.01)
        yield type(optimizer).__name__, [table.pull(N[:600], create=False)]


KINDS = (samples, walks, embeddings, recommenders, click_models, tables)


def digest(arrays):
    """Exact for integers. Floats differ between processors in their last bits, so they give a few
    sums with random signs."""
    flat = np.concatenate([np.ravel(array) for array in arrays])
    if flat.dtype.kind == "i":
        return hashlib.sha256(flat.astype("<i8").tobytes()).hexdigest()[:16]
    signs = np.random.PCG64(0).random_raw((4, len(flat))) % 2 * 2.0 - 1
    return (signs @ flat / np.linalg.norm(flat)).round(5).tolist()


if __name__ == "__main__":
    found = {name: digest(arrays) for kind in KINDS for name, arrays in kind()}
    print("{\n" + ",\n".join(f'"{name}": {json.dumps(x)}' for name, x in found.items()) + "\n}")
