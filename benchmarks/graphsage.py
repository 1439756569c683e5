"""GraphSAGE trained through our PyG loader, beside the same model trained on the whole graph.

python -m benchmarks.graphsage [cora] [tolokers]; a round is a seed, and a split.
"""

import statistics
import warnings

import numpy as np
import torch
from sklearn.metrics import roc_auc_score
from torch_geometric.data import Data
from torch_geometric.nn import GraphSAGE
from torch_geometric.utils import to_torch_csr_tensor, to_undirected

from benchmarks.harness import DATA, main
from graphmill.interop.pyg import NeighborLoader


def read_cora(seed):
    """A random 60/20/20 split, scored by accuracy."""
    rows = np.loadtxt(DATA / "cora" / "cora.content.gz", str)
    rows = rows[np.argsort(rows[:, 0].astype(int))]
    cites = np.loadtxt(DATA / "cora" / "cora.cites", int).T
    data = Data(
        x=torch.tensor(rows[:, 1:-1] == "1").float(),
        y=torch.tensor(np.unique(rows[:, -1], return_inverse=True)[1]),
        edge_index=to_undirected(torch.tensor(np.searchsorted(rows[:, 0].astype(int), cites))),
    )
    split = torch.tensor(np.random.default_rng(seed).permutation(2708)).tensor_split([1625, 2166])
    return data, split, lambda y, out: (out.argmax(1) == y).float().mean().item()


def read_tolokers(seed):
    """The published splits, scored by AUC."""
    file = np.load(DATA / "tolokers" / "tolokers.npz")
    x = torch.tensor(file["node_features"])
    data = Data(
        x=(x - x.mean(0)) / x.std(0),
        y=torch.tensor(file["node_labels"]),
        edge_index=to_undirected(torch.tensor(file["edges"].T)),
    )
    split = [torch.tensor(file[f"{part}_masks"][seed % 10]) for part in ("train", "val", "test")]
    return data, split, lambda y, out: roc_auc_score(y, out[:, 1] - out[:, 0])


def trained(problem, seed, steps, fanout=None):
    """The test score where validation was best. Both ways are scored on the whole graph."""
    data, (train, validation, test), score = problem
    torch.manual_seed(seed)
    model = GraphSAGE(data.num_features, 64, 2, int(data.y.max()) + 1, dropout=0.2)
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    with warnings.catch_warnings(action="ignore"):  # torch calls its sparse tensors a beta
        whole = to_torch_csr_tensor(data.edge_index, size=data.num_nodes)

    def losses():
        loader = fanout and NeighborLoader(data, fanout, train, batch_size=512, shuffle=True)
        while True:
            for batch in loader or ():
                out = model(batch.x, batch.edge_index)[: batch.batch_size]
                yield torch.nn.functional.cross_entropy(out, batch.y[: batch.batch_size])
            if not fanout:
                yield torch.nn.functional.cross_entropy(model(data.x, whole)[train], data.y[train])

    scores = []
    for step, loss in zip(range(1, steps + 1), losses(), strict=False):
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if step % (steps // 10) == 0:
            with torch.no_grad():
                out = model.eval()(data.x, whole)
            scores.append([score(data.y[part], out[part]) for part in (validation, test)])
            model.train()
    return 100 * max(scores, key=lambda pair: pair[0])[1]


def both_ways(title, read, steps, rounds):
    print(f"\n{title}: {steps} steps, mean of {rounds}")
    problems = [read(seed) for seed in range(rounds)]
    for name, fanout in (("graphmill, fanout 25,10", [25, 10]), ("full batch", None)):
        scores = [trained(problem, seed, steps, fanout) for seed, problem in enumerate(problems)]
        each = ", ".join(f"{score:.2f}" for score in scores)
        print(f"  {name:<26}{statistics.mean(scores):.2f}  ({each})", flush=True)


def cora(rounds):
    both_ways("Cora, accuracy", read_cora, 40, rounds)


def tolokers(rounds):
    both_ways("Tolokers, AUC", read_tolokers, 300, rounds)


if __name__ == "__main__":
    main(cora, tolokers)
