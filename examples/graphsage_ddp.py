"""Trains GraphSAGE under DDP, on a graph and features that are partitioned over the ranks.

    torchrun --nproc-per-node 2 examples/graphsage_ddp.py [CORA_FOLDER]

The folder holds cora.cites and cora.content(.gz). Without it, the graph is made up.
"""

import os
import sys
from pathlib import Path

import numpy as np
import torch
from torch_geometric.nn import GraphSAGE

import graphmill as gm


def cora(folder, group):
    graph = gm.partition_graph(folder / "cora.cites", group)
    content = np.loadtxt(next(folder.glob("cora.content*")), dtype=str)
    content = content[np.argsort(graph.index_of(content[:, 0]))]
    return graph, content[:, 1:-1].astype(np.float32), np.unique_inverse(content[:, -1])[1]


def made_up(group, nodes=3000, classes=5):
    """A node's features barely tell its class, but its neighbours share it."""
    rng, y = np.random.default_rng(0), np.arange(nodes) % classes
    source, target = rng.integers(nodes, size=(2, 6 * nodes))[:, group.rank :: group.size]
    graph = gm.partition_edges(source, target - y[target] + y[source], group, directed=False)
    return graph, (np.eye(classes, 16)[y] + rng.normal(size=(nodes, 16))).astype(np.float32), y


def train(group, graph, x, y, process_group=None):
    features = gm.PartitionedFeatures(
        np.array_split(x, group.size)[group.rank], group, cache_size="1M", cache_by=graph
    )
    nodes, y = np.random.default_rng(0).permutation(graph.num_nodes), torch.from_numpy(y)
    torch.manual_seed(0)
    model = GraphSAGE(x.shape[1], hidden_channels=32, num_layers=2, out_channels=int(y.max()) + 1)
    model = torch.nn.parallel.DistributedDataParallel(model, process_group=process_group)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    sampler = gm.NeighborSampler(graph, [10, 10])

    def predictions(seeds):
        # Every rank takes the same number of steps; one that runs short gets an empty batch.
        for batch in map(gm.Batch.to_torch, sampler.batches(seeds, 128, features=features)):
            scores = model(batch.features, batch.edge_index)[: batch.num_seeds]
            yield scores, y[batch.nodes[: batch.num_seeds]]

    for epoch in range(1, 5):
        for scores, truth in predictions(nodes[::2]):
            optimizer.zero_grad()
            (torch.nn.functional.cross_entropy(scores, truth, reduction="sum") / 128).backward()
            optimizer.step()
        with torch.no_grad():
            right = sum((s.argmax(1) == truth).sum() for s, truth in predictions(nodes[1::2]))
        torch.distributed.all_reduce(right, group=process_group)
        accuracy = float(right) / len(nodes[1::2])
        if group.rank == 0:
            print(f"epoch {epoch}: test accuracy {accuracy:.3f}")
    return accuracy


if __name__ == "__main__":
    if "RANK" not in os.environ:
        sys.exit(__doc__)
    torch.distributed.init_process_group("gloo")
    everyone = gm.Group()
    train(everyone, *(cora(Path(sys.argv[1]), everyone) if sys.argv[1:] else made_up(everyone)))
    torch.distributed.destroy_process_group()
