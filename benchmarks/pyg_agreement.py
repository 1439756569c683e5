"""Checks that, with every neighbour taken, our loaders give the batches that PyG's own give.

`python -m benchmarks.pyg_agreement` runs the same cases here and in the peer's environment, which
has pyg-lib, and compares every field. Only the order of nodes and edges within a hop may differ.
"""

import hashlib
import json
import sys
import tarfile
import tempfile
from pathlib import Path

import numpy as np
import torch
from torch_geometric.data import Data, HeteroData
from torch_geometric.sampler import NegativeSampling

from benchmarks.harness import DATA, Side, run

ALL = [-1, -1]


def plain_graph(rng, nodes=300, edges=900):
    return Data(
        x=torch.tensor(rng.random((nodes, 5), np.float32)),
        y=torch.tensor(rng.integers(4, size=nodes)),
        born=torch.tensor(rng.integers(50, size=nodes)),
        edge_index=torch.tensor(rng.integers(nodes - 5, size=(2, edges))),
        edge_attr=torch.tensor(rng.random((edges, 2))),
        edge_time=torch.tensor(rng.integers(50, size=edges)),
        title="not per node",
    )


def shop(rng):
    """Three node types, of which one has no times, and an edge type without edges."""
    data, counts = HeteroData(), {"user": 80, "item": 50, "tag": 7}
    for kind, count in counts.items():
        data[kind].x = torch.tensor(rng.random((count, 3), np.float32))
        if kind != "tag":
            data[kind].born = torch.tensor(rng.integers(50, size=count))
    sizes = {"user buys item": 200, "item sold_to user": 150, "user knows user": 90}
    for name, edges in (sizes | {"tag marks item": 40, "item has tag": 0}).items():
        kind = tuple(name.split())
        ends = [rng.integers(counts[end], size=edges) for end in kind[::2]]
        data[kind].edge_index = torch.tensor(np.stack(ends))
        data[kind].edge_attr = torch.tensor(rng.random((edges, 2)))
        if "tag" not in kind:
            data[kind].edge_time = torch.tensor(rng.integers(50, size=edges))
    return data


def wn18rr():
    with tarfile.open(DATA / "wn18rr" / "WN18RR.tar.gz") as archive:
        rows = np.loadtxt(archive.extractfile("train.txt"), str)
    words, ends = np.unique(rows[:, [0, 2]].T, return_inverse=True)
    data = HeteroData()
    data["word"].num_nodes = len(words)
    for relation in np.unique(rows[:, 1]).tolist():
        chosen = ends.reshape(2, -1)[:, rows[:, 1] == relation]
        data["word", relation.strip("_"), "word"].edge_index = torch.tensor(chosen).contiguous()
    return data


def collegemsg():
    rows = torch.tensor(np.loadtxt(DATA / "collegemsg" / "CollegeMsg.txt.gz", np.int64))
    return Data(edge_index=rows[:, :2].T.contiguous() - 1, edge_time=rows[:, 2], num_nodes=1899)


def one_node(count, node):
    """Weights that leave negatives no choice, so that both sides draw the same."""
    return torch.eye(count)[node]


def cases():
    """Each case's name, data, and loader arguments."""
    rng = np.random.default_rng(0)
    graph, typed = plain_graph(rng), shop(rng)
    mask, times = torch.tensor(rng.random(300) < 0.3), torch.tensor(rng.integers(20, 50, size=300))
    per_type = {kind: [-1, -1 if "user" in kind else 0] for kind in typed.edge_types}
    for name, data, inputs, count in (("plain", graph, None, 300), ("typed", typed, "user", 80)):
        nodes = {"input_nodes": inputs}
        yield name, data, nodes
        yield f"{name}, 3 hops", data, nodes | {"num_neighbors": [-1] * 3}
        yield f"{name}, disjoint", data, nodes | {"disjoint": True}
        yield f"{name}, node times", data, nodes | {"time_attr": "born"}
        for attribute in ("born", "edge_time"):
            timed = {"time_attr": attribute, "input_time": times[:count]}
            yield f"{name}, {attribute} and input times", data, nodes | timed
        yield f"{name}, last", data, nodes | timed | {"temporal_strategy": "last"}
    yield "plain, mask", graph, {"input_nodes": mask}
    yield "plain, indices", graph, {"input_nodes": torch.arange(299, 100, -3)}
    # Where two edges join one pair, PyG may keep either's id.
    simple = Data(x=graph.x, edge_index=graph.edge_index.sort(dim=0)[0].unique(dim=1).contiguous())
    yield "plain, bidirectional", simple, {"subgraph_type": "bidirectional"}
    yield "typed, mask", typed, {"input_nodes": ("item", mask[:50])}
    yield "typed, fanout per type", typed, {"input_nodes": "user", "num_neighbors": per_type}

    for name, data, kind, counts in (
        ("plain", graph, None, (300, 300)),
        ("two types", typed, ("user", "buys", "item"), (80, 50)),
        ("one type", typed, ("user", "knows", "user"), (80, 80)),
    ):
        pairs = torch.tensor(np.stack([rng.integers(count, size=70) for count in counts]))
        links = {"edge_label_index": pairs if kind is None else (kind, pairs)}
        yield f"links, {name}, all edges", data, {"edge_label_index": kind}
        weights = one_node(counts[0], 3), one_node(counts[1], 4)
        for negatives, rule in {
            "labels": {"edge_label": torch.arange(70) % 3},
            "binary": {"neg_sampling": NegativeSampling("binary", 1.5, *weights)},
            "binary with labels": {
                "neg_sampling": NegativeSampling("binary", 1, *weights),
                "edge_label": torch.arange(70) % 3,
            },
            "one triplet": {"neg_sampling": NegativeSampling("triplet", 1, *weights)},
            "three triplets": {"neg_sampling": NegativeSampling("triplet", 3, *weights)},
        }.items():
            for how, more in {
                "joint": {},
                "disjoint": {"disjoint": True},
                "edge times": {"time_attr": "edge_time", "edge_label_time": times[:70]},
                "node times": {"time_attr": "born", "edge_label_time": times[:70] + 29},
            }.items():
                yield f"links, {name}, {negatives}, {how}", data, links | rule | more

    if not DATA.is_dir():
        print("Without the public data sets, WN18RR and CollegeMsg are left out.", file=sys.stderr)
        return
    words, messages = wn18rr(), collegemsg()
    some = {"input_nodes": ("word", torch.arange(0, 40_559, 7)), "batch_size": 512}
    yield "WN18RR", words, some
    yield "WN18RR, disjoint", words, some | {"disjoint": True}
    has_part = {"edge_label_index": ("word", "has_part", "word"), "batch_size": 512}
    yield "WN18RR, links", words, has_part
    yield "CollegeMsg", messages, {"batch_size": 256}
    sent, when = messages.edge_index[:, ::300], messages.edge_time[::300]
    timed = {"time_attr": "edge_time"}
    yield "CollegeMsg, by time", messages, timed | {"input_nodes": sent[0], "input_time": when}
    links = {"edge_label_index": sent, "edge_label_time": when - 1}
    yield "CollegeMsg, links by time", messages, timed | links


def described(batch):
    """Every field of a batch, with nodes and edges sorted within each hop."""
    fields = {}
    for store in batch.stores:
        values, kind = dict(store), store._key if store._key else None
        if "edge_index" in store:
            ends = (batch, batch) if kind is None else (batch[kind[0]], batch[kind[-1]])
            named = [
                end[name][store.edge_index[side]]
                for side, end in enumerate(ends)
                for name in ("n_id", "batch")
                if name in end
            ]
            values["edge_index"] = torch.stack(named, dim=1)
            keys = [*named, *([store.e_id] if "e_id" in store else [])]
            per_edge = ("edge_index", "e_id", "edge_attr", "edge_time")
            sort(values, per_edge, keys, store.get("num_sampled_edges"), keep_first=False)
        if "n_id" in store:
            keys = [store[name] for name in ("n_id", "batch") if name in store]
            per_node = ("n_id", "batch", "x", "y", "born")
            sort(values, per_node, keys, store.get("num_sampled_nodes"), keep_first=True)
        for name, value in values.items():
            if torch.is_tensor(value):
                digest = hashlib.sha256(value.contiguous().numpy().tobytes()).hexdigest()[:12]
                value = f"{value.dtype} {tuple(value.shape)} {digest}"
            fields[f"{kind} {name}"] = repr(value)
    return fields


def sort(values, names, keys, per_hop, keep_first):
    """With `keep_first`, the seeds must be in the same order on both sides."""
    hop = np.repeat(np.arange(len(per_hop)), per_hop) if per_hop else np.ones(len(keys[0]))
    place = np.where(keep_first & (hop == 0), np.arange(len(hop)), 0)
    order = torch.tensor(np.lexsort([*(key.numpy() for key in keys), place, hop]))
    values.update({name: values[name][order] for name in names if name in values})


def describe_all(ours, out):
    if ours:
        from graphmill.interop import pyg as loaders
    else:
        from torch_geometric import loader as loaders

    found = {}
    for name, data, arguments in cases():
        kind = "LinkNeighborLoader" if "edge_label_index" in arguments else "NeighborLoader"
        loader = getattr(loaders, kind)(
            data, **{"num_neighbors": ALL, "batch_size": 32} | arguments
        )
        found[name] = [described(batch) for batch in loader]
    Path(out).write_text(json.dumps(found))
    return {}


def main():
    with tempfile.TemporaryDirectory() as folder:
        paths = Path(folder, "ours"), Path(folder, "theirs")
        run(Side("graphmill", describe_all, {"ours": True, "out": paths[0]}))
        run(Side("PyG", describe_all, {"ours": False, "out": paths[1]}, "pyg"))
        ours, theirs = (json.loads(path.read_text()) for path in paths)
    different = [name for name in ours if ours[name] != theirs[name]]
    for name in different:
        print(f"{name}: {len(ours[name])} batches, against {len(theirs[name])}")
        pairs = zip(ours[name], theirs[name], strict=False)
        a, b = next(((a, b) for a, b in pairs if a != b), ({}, {}))
        for field in sorted(field for field in a | b if a.get(field) != b.get(field)):
            print(f"  {field}: ours {a.get(field)}, PyG's {b.get(field)}")
    batches = [batch for each in ours.values() for batch in each]
    print(
        f"{len(ours) - len(different)} of {len(ours)} cases agree "
        f"({len(batches):,} batches, {sum(map(len, batches)):,} fields)."
    )
    sys.exit(bool(different))


if __name__ == "__main__":
    main()
