"""A small save of each stored kind, and what can be seen of it.

When the format changes, `python -m tests.released.saves` adds a folder for the new version.
A folder that has been released is never made again: every later release must open it.
"""

import json
import shutil
import sys
from pathlib import Path

import numpy as np

import graphmill as gm
from graphmill import store

HERE = Path(__file__).parent
ROWS = np.arange(60)
EDGES = {"source": [f"n{i % 11}" for i in ROWS], "target": [f"é{i * i % 7}" for i in ROWS]}
RATINGS = {"user": ROWS % 12, "item": [f"{i * 7 % 5:03}" for i in ROWS], "rating": 1 + ROWS % 5}
EVENTS = {"user": ROWS % 11, "item": RATINGS["item"], "plays": 1 + ROWS % 4, "day": ROWS // 2}
FACTS = EDGES | {"type": ["ab"[i % 2] for i in ROWS]}
MESSAGES = {
    "source": np.arange(900) % 41,
    "target": np.arange(900) ** 2 % 37,
    "time": np.arange(900),
}
# Enough for a second regression, on links that are missing from the past.
LONG_MESSAGES = {
    "source": np.arange(1500) % 61,
    "target": np.arange(1500) ** 2 % 53,
    "time": np.arange(1500),
}
CLICKS = {"label": ROWS % 2, "site": [f"s{i % 4}" for i in ROWS], "visits": ROWS % 7}
CLICK_TABLE = CLICKS | {
    "price": [f"${i * i}.50" for i in ROWS],
    "shown_at": [f"202{i % 3}-0{1 + i % 9}-1{i % 7} 0{i % 5}:30" for i in ROWS],
    "tags": [f"a{i % 3}|b{i % 5}" for i in ROWS],
}
KEYS = np.array([0, 5, 6, 2**64 - 1], np.uint64)
# Each trainer's settings and data. Its model is saved under its name, and its checkpoint beside it.
TRAINED = {
    "embedding": ("DeepWalk", {"dim": 3, "walks_per_node": 2, "walk_length": 5}, EDGES),
    "recommender": ("MatrixFactorization", {"rank": 3}, RATINGS),
    "click-model": ("ClickTrainer", {}, CLICKS),
    "link-model": ("LinkPredictor", {"dim": 4}, FACTS),
    "plain-link-model": ("LinkPredictor", {"dim": 4}, MESSAGES),
    "als": ("ALS", {"rank": 3, "half_life": 2, "trend": 0.5}, EVENTS),
}


# Checkpoints hold the trainer's class name, and a digest of the data and of any model in `init`.
RESUMED = TRAINED | {
    "node2vec": ("Node2Vec", {"dim": 3, "walks_per_node": 2, "walk_length": 5, "q": 2}, EDGES),
    "line": ("LINE", {"dim": 4, "order": "both", "samples": 500}, EDGES),
    "partitioned-line": ("LINE", {"dim": 4, "samples": 500, "memory": 2000}, EDGES),
    "word2vec": ("Word2Vec", {"dim": 3, "min_count": 1}, list(zip(*EDGES.values(), strict=True))),
    "warm-recommender": TRAINED["recommender"],
    "warm-click-model": TRAINED["click-model"],
}


def train(name, checkpoint, epochs=2):
    trainer, settings, data = RESUMED[name]
    init = HERE / "format-1" / name.removeprefix("warm-") if name.startswith("warm-") else None
    return getattr(gm, trainer)(epochs=epochs, **settings).fit(
        gm.read_graph(data) if data is EDGES else data,
        checkpoint=checkpoint,
        resume=True,
        init=init,
    )


def make(folder):
    more = {
        "weight": 1 + ROWS / 4,
        "time": 1_700_000_000 + ROWS % 9,
        "type": ["ab"[i % 2] for i in ROWS],
    }
    gm.convert_graph(EDGES | more, folder / "graph", bipartite=True)
    people = {"id": ROWS[::-1], "age": np.where(ROWS % 9, ROWS / 2, np.nan), "big": ROWS + 2**40}
    people |= {"team": EDGES["target"], "tags": [["a", f"t{i % 3}"] for i in ROWS]}
    people["x"] = ROWS.reshape(-1, 1) * [1, -1]
    knows = {("person", "knows", "thing"): {"source": ROWS, "target": EDGES["source"]}}
    gm.convert_graph(knows, folder / "table-graph", nodes={"person": people}, reverse=True)
    gm.generate_graph(9, 20).save(folder / "plain-graph")
    gm.ClickTrainer(epochs=2, rank=2).fit(CLICK_TABLE).save(folder / "click-model-of-a-table")
    gm.LinkPredictor(epochs=2, dim=4).fit(LONG_MESSAGES).save(folder / "timed-link-model")
    for name in TRAINED:
        train(name, folder / f"{name}-checkpoints").save(folder / name)
    for name in RESUMED.keys() - TRAINED:
        train(name, folder / f"{name}-checkpoints")
    for name, optimizer in {
        "table": gm.Adam(0.1),
        "click-table": gm.ClickRule(threshold=0.15),
    }.items():
        table = gm.EmbeddingTable(dim=3, optimizer=optimizer, shards=3, max_rows=50)
        table.push(KEYS, table.pull(KEYS) + 1)
        table.save(folder / name)
        table.remove([5])
        table.push([6, 7], table.pull([6, 7]) - 1)
        table.save(folder / name, delta=True)


def seen_in(opened):
    """What a user can get from an opened save, through its kernels too, as lists."""
    if isinstance(opened, gm.Graph):
        batch = gm.NeighborSampler(opened, [2, 2], edge_ids=True).sample(range(opened.num_nodes), 0)
        seen = {"ids": opened.ids, "types": opened.edge_types, "sampled": batch.edge_ids}
        seen |= {name: a for name, a in vars(opened.outgoing(True)).items() if a is not None}
        if "person" in opened.node_types:
            people = opened.nodes("person")
            seen |= {"x": people.features(list(people.columns)), "teams": people.classes("team")}
    elif isinstance(opened, gm.LinkModel):
        ids, kind = opened.ids, opened.edge_types[-1] if opened.edge_types else None
        seen = {"ids": ids, "predicted": opened.predict(ids, ids[::-1], kind)}
        seen["recommended"] = [id for id, _ in opened.recommend(ids[1], 3, kind, direction="in")]
        is_timed = opened.parts.period is not None
        for name, time in (("past_auc", 5), ("next_auc", 9999)) if is_timed else ():
            pairs = {"source": ROWS, "target": ROWS**2 % 53 + 1, "time": ROWS + time}
            seen[name] = opened.evaluate(pairs)["auc"]
    elif isinstance(opened, gm.Embedding):
        found = opened.nearest(opened.vectors, 2)
        seen = {"ids": opened.ids, "vectors": opened.vectors, "nearest": len(found)}
    elif isinstance(opened, gm.Recommender):
        seen = {"predicted": opened.predict(RATINGS["user"], RATINGS["item"])}
        seen["recommended"] = [item for item, _ in opened.recommend(3, k=9)]
    elif isinstance(opened, gm.ClickModel):
        seen = {"predicted": opened.predict(CLICK_TABLE)}
    else:
        keys = opened.keys()
        seen = {"keys": keys, "rows": opened.pull(keys, create=False), **opened.state(keys)}
        opened.push(keys, np.ones((len(keys), opened.dim), np.float32))
        seen["stepped"] = opened.pull(keys)
    history = {"history": opened.history} if hasattr(opened, "history") else {}
    return {name: np.asarray(value).tolist() for name, value in seen.items()} | history


if __name__ == "__main__":
    target = HERE / f"format-{store.FORMAT}"
    if target.exists():
        sys.exit(f"{target} exists already.")
    try:
        make(target)
        saves = sorted(filter(store.is_store, target.iterdir()))
        lines = (f'"{path.name}": {json.dumps(seen_in(gm.load(path)))}' for path in saves)
        (target / "expected.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")
    except BaseException:
        shutil.rmtree(target, ignore_errors=True)
        raise
    for lock in target.rglob(".graphmill.lock"):
        lock.unlink()
