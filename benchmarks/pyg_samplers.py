"""PyG's other loaders and its Node2Vec beside ours, by one script with only the import changed.

python -m benchmarks.pyg_samplers [flickr] [million] [tolokers] [node2vec_training] [cora]

The settings are those of PyG's examples. Each side runs without workers and with them, and its
better rate counts. `copy_ms` is the time of a plain copy of as many bytes as a batch's features.
"""

import gzip
import importlib
import os
import statistics
import time
import timeit

import numpy as np

from benchmarks.harness import DATA, THREADS, WORKLOADS, Side, compare, main, verify
from benchmarks.workloads import graph_folder, load_rows

WIDTHS = {"flickr": 500, "million": 100, "tolokers": 10}
# Each loader's class and arguments.
LOADERS = {
    "NeighborSampler, 25 and 10": ("NeighborSampler", {"sizes": [25, 10], "batch_size": 1024}),
    "NeighborSampler, every neighbour": ("NeighborSampler", {"sizes": [-1], "batch_size": 1024}),
    "GraphSAINT, nodes": ("GraphSAINTNodeSampler", {"batch_size": 6000}),
    # PyG draws a number for every edge of the graph, for each edge of the batch.
    "GraphSAINT, edges": ("GraphSAINTEdgeSampler", {"batch_size": 100}),
    "GraphSAINT, walks": ("GraphSAINTRandomWalkSampler", {"batch_size": 6000, "walk_length": 2}),
    "ShaDow": ("ShaDowKHopSampler", {"depth": 2, "num_neighbors": 5, "batch_size": 1024}),
    "Cluster-GCN": ("ClusterLoader", {"batch_size": 20}),
    "Node2Vec's loader": ("Node2Vec", {"batch_size": 128}),
}
# PyG's example cuts Reddit into 1,500 parts. Those of Tolokers have as many nodes each.
PARTS = {"flickr": 1500, "tolokers": 75}
WALKS = {"embedding_dim": 128, "walk_length": 20, "context_size": 10, "walks_per_node": 10}
SECONDS = 1.0


def class_of(ours, name):
    theirs = "torch_geometric.nn" if name == "Node2Vec" else "torch_geometric.loader"
    return getattr(importlib.import_module("graphmill.interop.pyg" if ours else theirs), name)


def data_of(graph):
    """Column 0 of `x` is the node's index, so that a wrong row shows."""
    import torch
    from torch_geometric.data import Data

    if graph == "tolokers":
        pairs = np.load(DATA / "tolokers" / "tolokers.npz")["edges"].T.astype(np.int64)
        edge_index = np.unique(np.hstack([pairs, pairs[::-1]]), axis=1).copy()
        nodes = int(pairs.max()) + 1
    else:
        indptr, indices = load_rows(graph)
        nodes = len(indptr) - 1
        edge_index = np.stack([np.repeat(np.arange(nodes), np.diff(indptr)), indices])
    x = torch.ones(nodes, WIDTHS[graph])
    x[:, 0] = torch.arange(nodes)
    y = torch.arange(nodes) % 7
    return Data(x=x, y=y, train_mask=y < 4, edge_index=torch.from_numpy(edge_index))


def loader_maker(ours, graph, data, name, arguments):
    cls = class_of(ours, name)
    if name == "Node2Vec":
        model = cls(data.edge_index, **WALKS, sparse=True, num_nodes=data.num_nodes)
        return lambda **options: model.loader(shuffle=True, **arguments, **options)
    if name.startswith("GraphSAINT"):
        return lambda **options: cls(data, num_steps=1000, **arguments, **options)
    given = data.edge_index if name == "NeighborSampler" else data
    if name == "ClusterLoader":  # both sides read one saved partition
        given = class_of(ours, "ClusterData")(
            data, PARTS[graph], save_dir=WORKLOADS / graph, log=False
        )
    return lambda **options: cls(given, shuffle=True, **arguments, **options)


def checked_edges(name, batch):
    """The pairs of graph indices that the batch claims to be edges."""
    if name == "Node2Vec":
        moved = batch[0][batch[0][:, 0] != batch[0][:, 1]]
        return moved[:, :2].T
    if name == "NeighborSampler":
        _, n_id, adjs = batch
        return n_id[(adjs[0] if isinstance(adjs, list) else adjs).edge_index]
    return batch.x[:, 0].long()[batch.edge_index]


def size_of(name, batch):
    if name == "Node2Vec":
        return len(batch[0]) + len(batch[1])
    if name == "NeighborSampler":
        adjs = batch[2] if isinstance(batch[2], list) else [batch[2]]
        return sum(adj.edge_index.shape[1] for adj in adjs)
    return batch.edge_index.shape[1]


def endless(loader):
    while True:
        yield from loader


def loading(ours, graph, title):
    name, arguments = LOADERS[title]
    data, cores, best = data_of(graph), sorted(os.sched_getaffinity(0)), None
    codes = (data.edge_index[0] * data.num_nodes + data.edge_index[1]).numpy()
    make = loader_maker(ours, graph, data, name, arguments)
    for workers in (0, THREADS):
        options = {"num_workers": workers}
        if workers and not ours:
            options["worker_init_fn"] = lambda i: os.sched_setaffinity(0, [cores[i % len(cores)]])
            options["persistent_workers"] = True
        batches = endless(make(**options))
        source, target = checked_edges(name, next(batches)).numpy()
        claimed = source * data.num_nodes + target
        found = codes[codes.searchsorted(claimed).clip(max=len(codes) - 1)]
        verify(len(claimed) and (found == claimed).all(), "a batch's edges are the graph's")
        for _ in range(2 * workers + 1):  # takes what was made ahead meanwhile
            next(batches)
        sizes, began = [], time.perf_counter()
        while len(sizes) % THREADS or time.perf_counter() - began < SECONDS:
            sizes.append(size_of(name, next(batches)))
        seconds = time.perf_counter() - began
        batches.close()
        if best is None or sum(sizes) / seconds > best["work"] / best["seconds"]:
            best = {"work": sum(sizes), "seconds": seconds, "workers": workers}
            best |= {"a_batch": np.mean(sizes), "ms_a_batch": 1000 * seconds / len(sizes)}
    if ours and name not in ("NeighborSampler", "Node2Vec"):
        best["copy_ms"] = copy_ms(data.x, next(iter(make())).num_nodes)
    return best


def copy_ms(x, rows):
    """Of consecutive rows, into memory that is ready, on all of torch's threads."""
    out, parts = x[:rows].clone(), x[: len(x) // rows * rows].split(rows)
    seconds = timeit.repeat(lambda: [out.copy_(part) for part in parts], repeat=3, number=1)
    return 1000 * min(seconds) / len(parts)


def partitioning(ours, graph):
    """Both sides run METIS, and the share of edges that it cuts shows that."""
    data = data_of(graph)
    began = time.perf_counter()
    partition = class_of(ours, "ClusterData")(data, PARTS[graph], log=False).partition
    seconds = time.perf_counter() - began
    part = np.repeat(np.arange(PARTS[graph]), np.diff(partition.partptr))
    cut = np.mean(part.repeat(np.diff(partition.indptr)) != part[partition.index])
    return {"work": data.num_edges, "seconds": seconds, "cut": cut}


def normalising(ours, graph):
    data, cls = data_of(graph), class_of(ours, "GraphSAINTRandomWalkSampler")
    if ours:  # loads the kernels
        next(iter(cls(data, 10, 2)))
    runs = []
    for workers in (0, THREADS):  # PyG starts its workers again for every `num_steps` subgraphs
        began = time.perf_counter()
        loader = cls(data, 6000, 2, 5, sample_coverage=100, log=False, num_workers=workers)
        seconds, norm = time.perf_counter() - began, loader.edge_norm.mean().item()
        runs.append({"seconds": seconds, "workers": workers, "mean_norm": norm})
    return {"work": data.num_edges} | min(runs, key=lambda run: run["seconds"])


def both(function, **arguments):
    return [
        Side("graphmill", function, {"ours": True} | arguments),
        Side("PyG", function, {"ours": False} | arguments, "pyg"),
    ]


def loaders_on(graph, titles, rounds):
    for title in titles:
        unit = "windows" if "Node2Vec" in title else "edges"
        compare(f"{title}, on {graph}", unit, both(loading, graph=graph, title=title), rounds)


def flickr(rounds):
    graph_folder("flickr")
    loaders_on("flickr", LOADERS, rounds)
    compare("GraphSAINT's normalisation", "edges", both(normalising, graph="flickr"), rounds)
    compare("ClusterData", "edges", both(partitioning, graph="flickr"), rounds)


def million(rounds):
    """A batch of PyG's edge sampler would take 8 GB here, and METIS many minutes."""
    graph_folder("million")
    loaders_on("million", ["GraphSAINT, nodes", "GraphSAINT, walks", "ShaDow"], rounds)


def tolokers(rounds):
    """Real, dense, and with few features, so that finding edges is the work."""
    loaders_on("tolokers", ["GraphSAINT, nodes", "GraphSAINT, walks", "Cluster-GCN"], rounds)


def node2vec_steps(ours, p, q):
    import torch

    data = data_of("flickr")
    torch.manual_seed(0)
    model = class_of(ours, "Node2Vec")(
        data.edge_index, **WALKS, p=p, q=q, sparse=True, num_nodes=data.num_nodes
    )
    optimizer = torch.optim.SparseAdam(model.parameters(), lr=0.01)
    batches, work, stepping = iter(model.loader(batch_size=128, shuffle=True)), 0, 0.0
    for step in range(12):
        if step == 2:
            began, work, stepping = time.perf_counter(), 0, 0.0
        pos_rw, neg_rw = next(batches)
        optimizer.zero_grad()
        (loss := model.loss(pos_rw, neg_rw)).backward()
        before = time.perf_counter()
        optimizer.step()
        work, stepping = work + len(pos_rw), stepping + time.perf_counter() - before
    seconds = time.perf_counter() - began
    return {"work": work, "seconds": seconds, "optimizer_seconds": stepping, "loss": loss.item()}


def node2vec_training(rounds):
    graph_folder("flickr")
    sides = both(node2vec_steps, p=1, q=1)
    compare("Ten steps of Node2Vec with SparseAdam, on flickr", "windows", sides, rounds)


def cora_data():
    """Papers are split 60:20:20 at random, for training, validation and test."""
    import torch
    from torch_geometric.data import Data
    from torch_geometric.utils import to_undirected

    with gzip.open(DATA / "cora" / "cora.content.gz", "rt") as file:
        rows = np.array([line.split() for line in file])
    rows = rows[rows[:, 0].astype(int).argsort()]
    cites = np.loadtxt(DATA / "cora" / "cora.cites", int).T
    part = torch.tensor(np.random.default_rng(0).permutation(len(rows)) % 5)
    return Data(
        x=torch.tensor(rows[:, 1:-1] == "1").float(),
        y=torch.tensor(np.unique(rows[:, -1], return_inverse=True)[1]),
        edge_index=to_undirected(torch.tensor(rows[:, 0].astype(int).searchsorted(cites))),
        train_mask=part < 3,
        val_mask=part == 3,
        test_mask=part == 4,
    )


def cora_loader(data, method):
    from graphmill.interop import pyg

    norms = {"num_steps": 4, "sample_coverage": 100, "log": False}
    if method == "Cluster-GCN":
        return pyg.ClusterLoader(pyg.ClusterData(data, 40, log=False), batch_size=10, shuffle=True)
    if method == "GraphSAINT, walks":
        return pyg.GraphSAINTRandomWalkSampler(data, 300, 2, **norms)
    if method == "GraphSAINT, nodes":
        return pyg.GraphSAINTNodeSampler(data, 1000, **norms)
    if method.startswith("GraphSAINT, edges"):
        return pyg.GraphSAINTEdgeSampler(data, 600, inverse_degrees="paper" in method, **norms)
    return [data] * 4


def cora_accuracy(data, method, seed, epochs=25):
    """On the test papers, at the best epoch on the validation papers. Every method takes four steps
    an epoch, with one model: two layers that add a node's row to the mean of its neighbours'."""
    import torch
    from torch_geometric.nn import GraphConv
    from torch_geometric.utils import degree

    torch.manual_seed(seed)
    data.edge_weight = 1 / degree(data.edge_index[1])[data.edge_index[1]]
    loader, scores = cora_loader(data, method), []
    embed, convs = torch.nn.Linear(data.num_features, 32), [GraphConv(32, 32), GraphConv(32, 7)]
    model = torch.nn.ModuleList([embed, *convs])
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01, weight_decay=5e-3)

    def forward(batch):
        target = batch.edge_index[1]
        if "edge_norm" in batch:
            weight = batch.edge_weight * batch.edge_norm
        else:  # Cluster-GCN takes the mean over the neighbours in the batch
            weight = 1 / degree(target)[target]
        hidden = embed(batch.x)
        for conv in convs:
            hidden = torch.dropout(hidden.relu(), 0.5, model.training)
            hidden = conv(hidden, batch.edge_index, weight)
        return hidden

    for _ in range(epochs):
        model.train()
        for batch in loader:
            losses = torch.nn.functional.cross_entropy(forward(batch), batch.y, reduction="none")
            if "node_norm" in batch:
                loss = (losses * batch.node_norm)[batch.train_mask].sum()
                loss = loss / data.train_mask.float().mean()
            else:
                loss = losses[batch.train_mask].mean()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        model.eval()
        right = (forward(data).argmax(1) == data.y).float()
        scores.append((right[data.val_mask].mean().item(), right[data.test_mask].mean().item()))
    return 100 * max(scores, key=lambda pair: pair[0])[1]


CORA_METHODS = ["Full batch", "Cluster-GCN"]
CORA_METHODS += [
    f"GraphSAINT, {each}" for each in ("walks", "nodes", "edges", "edges as in the paper")
]


def cora(rounds):
    data = cora_data()
    print(f"\nTest accuracy on Cora: mean of {rounds} seeds")
    for method in CORA_METHODS:
        scores = [cora_accuracy(data, method, seed) for seed in range(rounds)]
        spread = f"{min(scores):.1f} to {max(scores):.1f}"
        print(f"  {method:<36}{statistics.mean(scores):.1f} ({spread})", flush=True)


if __name__ == "__main__":
    main(flickr, million, tolokers, node2vec_training, cora)
