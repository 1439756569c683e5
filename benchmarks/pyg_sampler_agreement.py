"""Checks our subgraph loaders, old sampler and Node2Vec against PyG's own.

`python -m benchmarks.pyg_sampler_agreement` runs the same cases here and in the peer's environment.
Where nothing is random, the batches must be equal but for the order of edges. Elsewhere both sides
count how often each outcome occurs, and no frequency may differ by more than chance allows.
"""

import importlib.util
import sys
import tempfile
from pathlib import Path
from statistics import NormalDist

import numpy as np
import torch
from torch_geometric.data import Data
from torch_geometric.utils import remove_self_loops, to_undirected

from benchmarks.harness import Side, run, verify
from benchmarks.pyg_samplers import class_of

TRIALS = 20_000
# The chance that one case fails though both sides draw alike.
LEVEL = 1e-4


def graph(nodes, edges, undirected=False):
    """Degrees are skewed. A directed one has loops, repeats and nodes without edges."""
    rng = np.random.default_rng(nodes)
    pairs = torch.tensor((rng.random((2, edges)) ** 2 * (nodes - 3)).astype(np.int64))
    if undirected:
        ring = torch.stack([torch.arange(nodes), torch.arange(nodes).roll(1)])
        pairs = remove_self_loops(to_undirected(torch.cat([pairs, ring], 1)))[0]
    return Data(
        x=torch.tensor(rng.random((nodes, 5), np.float32)),
        y=torch.tensor(rng.integers(4, size=nodes)),
        n_id=torch.arange(nodes),
        edge_index=pairs,
        e_id=torch.arange(pairs.shape[1]),
        edge_attr=torch.tensor(rng.random((pairs.shape[1], 2))),
    )


def fields(batch):
    order = batch.e_id.argsort(stable=True)
    if "ptr" in batch:  # an edge may lie in several of ShaDow's graphs
        order = order[batch.batch[batch.edge_index[0, order]].argsort(stable=True)]
    found = {"num_nodes": batch.num_nodes}
    for key, value in batch.items():
        if key in ("e_id", "edge_attr", "edge_norm", "edge_index"):
            value = value[:, order] if key == "edge_index" else value[order]
        found[key] = value
    return found


def exact_cases(ours, folder):
    """Each case's name, and the fields of each of its batches."""
    for kind, data in (("directed", graph(300, 1500)), ("undirected", graph(400, 900, True))):
        mask = data.y == 1
        for hops, inputs in ((1, None), (2, mask), (3, torch.tensor([9, 200, 0, 299]))):
            sampler = class_of(ours, "NeighborSampler")
            loader = sampler(data.edge_index, [-1] * hops, inputs, data.num_nodes, batch_size=32)
            yield f"NeighborSampler, {kind}, {hops} hops", [layers(*batch) for batch in loader]
            loader = class_of(ours, "ShaDowKHopSampler")(data, hops, 999, inputs, batch_size=32)
            yield f"ShaDow, {kind}, depth {hops}", list(map(fields, loader))
        yield f"GraphSAINT's batches and norms, {kind}", list(map(fields, scripted(ours, data)))
        yield f"Node2Vec's loss and gradient, {kind}", list(losses(ours, data))
    data = graph(400, 900, True)
    for form, keep in (("csr", False), ("csc", False), ("csr", True)):
        # PyG's side runs first, and ours reads the partition that it saved.
        options = {"sparse_format": form, "keep_inter_cluster_edges": keep, "filename": form}
        parts = class_of(ours, "ClusterData")(data, 12, save_dir=folder, log=False, **options)
        batches = [[3], [0, 1, 2], [11, 4, 7, 5], list(range(12))]
        loader = class_of(ours, "ClusterLoader")(parts, batch_sampler=batches)
        name = f"Cluster-GCN, {form}{', with edges between parts' * keep}"
        yield name, [*map(fields, loader), *(fields(parts[i]) for i in range(12))]


def layers(batch_size, n_id, adjs):
    found = {"batch_size": batch_size, "n_id": n_id}
    for number, (edge_index, e_id, size) in enumerate(adjs if isinstance(adjs, list) else [adjs]):
        order = e_id.argsort()
        layer = {"edge_index": edge_index[:, order], "e_id": e_id[order], "size": size}
        found |= {f"{name} {number}": value for name, value in layer.items()}
    return found


def scripted(ours, data):
    """A subclass that draws the same nodes on both sides."""
    rng = np.random.default_rng(0)

    class Scripted(class_of(ours, "GraphSAINTSampler")):
        def _sample_nodes(self, batch_size):
            return torch.tensor(rng.integers(self.N - 9, size=batch_size))

    return Scripted(data, 40, num_steps=7, sample_coverage=5, log=False)


def losses(ours, data):
    rng, nodes = np.random.default_rng(0), data.num_nodes
    for sparse in (False, True):
        model = class_of(ours, "Node2Vec")(
            data.edge_index, 24, 8, 4, num_nodes=nodes, sparse=sparse
        )
        model.embedding.weight.data[:] = torch.tensor(rng.normal(0, 0.4, (nodes, 24)))
        loss = model.loss(*(torch.tensor(rng.integers(nodes, size=(n, 4))) for n in (500, 900)))
        loss.backward()
        shapes = [each.shape for each in model.sample([1, 2, 3])]
        gradient = model.embedding.weight.grad.to_dense()
        yield {"loss": loss.detach(), "gradient": gradient, "shapes": shapes}


def drawn_cases(ours):
    """Each case's name, its trials, and an outcome's number for each time that it occurred. No
    outcome occurs twice in a trial."""
    data = graph(24, 70, True)
    nodes, edges = data.num_nodes, data.num_edges
    for name, arguments in (("Node", [6]), ("Edge", [3]), ("RandomWalk", [2, 3])):
        sampler = class_of(ours, f"GraphSAINT{name}Sampler")
        loader = sampler(data, *arguments, num_steps=TRIALS // 4)
        found = [torch.cat([batch.n_id, nodes + batch.e_id]) for batch in loader]
        yield f"GraphSAINT{name}Sampler: nodes and edges", TRIALS // 4, found
    for p, q in ((1, 1), (0.25, 4), (0.5, 2), (1, 3), (3, 0.5)):
        # torch-cluster accepts any step that passes the test for 1/q, so these walks are unbiased.
        biases = (1, 1) if ours and q < 1 else (p, q)
        model = class_of(ours, "Node2Vec")(data.edge_index, 2, 4, 4, TRIALS, *biases)
        for name, walks in zip(("walks", "negatives"), model.sample([5]), strict=True):
            steps = [nodes**2 * i + nodes * walks[:, i] + walks[:, i + 1] for i in range(3)]
            steps.append(nodes**2 * 3 + nodes * walks[:, 1] + walks[:, 3])
            if name == "walks" or p == q == 1:
                against = " in PyG, against p=q=1" * (q < 1)
                yield f"Node2Vec's {name}, p={p}, q={q}{against}", TRIALS, steps
    for renumber in (False, True):
        rng, drawn = np.random.default_rng(0), {"NeighborSampler": [], "ShaDow": [], "replace": []}
        for _ in range(TRIALS // 5):
            number = torch.tensor(rng.permutation(nodes)) if renumber else torch.arange(nodes)
            moved = Data(edge_index=number[data.edge_index], n_id=number.argsort(), num_nodes=nodes)
            adjs = class_of(ours, "NeighborSampler")(moved.edge_index, [3, 2]).sample(number[:2])[2]
            drawn["NeighborSampler"] += [adjs[0].e_id, edges + adjs[1].e_id]
            for name in ("ShaDow", "replace"):
                shadow = class_of(ours, "ShaDowKHopSampler")(moved, 2, 2, replace=name == "replace")
                drawn[name].append(shadow.collate_fn([int(number[0])]).n_id)
        for name, found in drawn.items():
            name = "ShaDow with replacement" if name == "replace" else name
            yield f"{name}, {'renumbered' if renumber else FIXED}", TRIALS // 5, found


# torch-sparse's draws without replacement favour some places in a row. Renumbering the nodes for
# each trial takes that out.
FIXED = "in one numbering"
BIASED = [f"NeighborSampler, {FIXED}", f"ShaDow, {FIXED}"]


def describe_all(ours, folder):
    if ours:
        packages = filter(importlib.util.find_spec, ("pyg_lib", "torch_sparse", "torch_cluster"))
        verify(not list(packages), "our side runs without PyG's compiled packages")
    torch.manual_seed(0)
    torch.set_num_threads(1)
    found = {}
    for name, batches in exact_cases(ours, folder):
        for number, batch in enumerate(batches):
            found |= {f"={name}|{number} {key}": np.asarray(value) for key, value in batch.items()}
    for name, trials, outcomes in drawn_cases(ours):
        found[f"~{name}|{trials}"] = torch.cat(outcomes).bincount(minlength=2400).numpy()
    star = torch.tensor([[1, 2, 3, 4, 5], [0] * 5])
    sampler = class_of(ours, "NeighborSampler")(star, [2])
    picks = torch.cat([sampler.sample([0])[2].e_id for _ in range(5000)]).bincount(minlength=5)
    print("Ours" if ours else "PyG", "draws 2 of 5 neighbours:", (picks / 5000).numpy().round(2))
    np.savez(Path(folder, "ours" if ours else "theirs"), **found)
    return {}


def are_equal(a, b):
    if a is None or b is None or (a.shape, a.dtype) != (b.shape, b.dtype):
        return False
    return np.allclose(a, b, rtol=1e-5, atol=1e-8) if a.dtype.kind == "f" else (a == b).all()


def largest_gap(a, b, trials):
    """In standard errors, and the most that chance allows over all the outcomes."""
    seen = (a + b > 0) & (a + b < 2 * trials)
    a, b = a[seen], b[seen]
    gaps = np.abs(a - b) / np.sqrt((a + b) * (1 - (a + b) / (2 * trials)))
    return gaps.max(), NormalDist().inv_cdf(1 - LEVEL / 2 / len(gaps))


def main():
    with tempfile.TemporaryDirectory() as folder:
        run(Side("PyG", describe_all, {"ours": False, "folder": folder}, "pyg"))
        run(Side("graphmill", describe_all, {"ours": True, "folder": folder}))
        ours, theirs = (dict(np.load(Path(folder, f"{side}.npz"))) for side in ("ours", "theirs"))
    agree = {}
    for key in ours | theirs:
        name, _, detail = key[1:].partition("|")
        if key[0] == "=":
            if not (same := are_equal(ours.get(key), theirs.get(key))):
                print(f"{name}: batch {detail} differs")
            agree[name] = agree.get(name, True) and same
        else:
            gap, allowed = largest_gap(ours[key], theirs[key], int(detail))
            note = " (torch-sparse's bias)" * (name in BIASED)
            print(f"{name}: largest gap {gap:.1f} standard errors, of {allowed:.1f} allowed{note}")
            if name not in BIASED:
                agree[name] = gap <= allowed
    exact = {key.partition("|")[0] for key in ours if key[0] == "="}
    print(f"{sum(agree.values())} of {len(agree)} cases agree; {len(exact)} are compared exactly.")
    sys.exit(not all(agree.values()))


if __name__ == "__main__":
    main()
