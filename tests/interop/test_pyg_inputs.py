"""The PyG loaders on a `Graph` and on PyG's stores; hidden links; and what of PyG's drives them."""

import numpy as np
import pytest
import torch
from torch_geometric.data import Data, HeteroData
from torch_geometric.loader import LinkLoader, NodeLoader
from torch_geometric.nn import GraphSAGE
from torch_geometric.testing import MyFeatureStore, MyGraphStore

import graphmill as gm
from graphmill.interop.pyg import LinkNeighborLoader, NeighborLoader, infer

RATES, BACK = ("user", "rates", "film"), ("film", "rev_rates", "user")
VIEWS = ("user", "views", "film")


def some_edges(seed, sources, targets, count):
    random = np.random.default_rng(seed)
    pairs = np.unique(random.integers((sources, targets), size=(count, 2)), axis=0)
    weight, time = 1 + random.random(len(pairs)), random.integers(50, size=len(pairs))
    return {"source": pairs[:, 0], "target": pairs[:, 1], "weight": weight, "time": time}


def table(count):
    ids = np.arange(count)[::-1]
    return {"id": ids, "a": ids / 2, "b": np.where(ids % 5, ids, np.nan), "label": ids % 3}


def make(name):
    if name == "plain":
        return gm.read_graph(some_edges(0, 30, 30, 120), nodes=table(32)), None
    nodes = {"user": table(20), "film": table(30)}
    if name == "undirected":
        edges = some_edges(0, 20, 30, 90)
        return gm.read_graph(
            {"user": edges["source"], "film": edges["target"]}, nodes=nodes
        ), "user"
    edges = {RATES: some_edges(0, 20, 30, 90), VIEWS: some_edges(1, 20, 30, 150)}
    how = {"reverse": True} if name == "typed" else {"directed": False}
    return gm.read_graph(edges, nodes=nodes, **how), "user"


def contents(batch):
    """Every node and edge with its attributes, whatever their order."""
    found, typed = {}, isinstance(batch, HeteroData)
    for kind, store in batch.node_items() if typed else [(None, batch)]:
        columns = (store[name].tolist() for name in ("n_id", "x", "y", "train_mask"))
        found[kind] = sorted(zip(*columns, strict=True))
    for kind, store in batch.edge_items() if typed else [("edges", batch)]:
        ends = (batch[kind[0]], batch[kind[-1]]) if typed else (batch, batch)
        columns = [end.n_id[row] for end, row in zip(ends, store.edge_index, strict=True)]
        columns += [
            store[name] for name in ("edge_weight", "edge_time", "edge_id") if name in store
        ]
        found[kind] = sorted(zip(*(each.tolist() for each in columns), strict=True))
    return found


@pytest.mark.parametrize("name", ["plain", "typed", "undirected", "undirected and typed"])
@pytest.mark.parametrize("how", [{}, {"subgraph_type": "induced"}, {"num_workers": 2}])
def test_a_mapped_graph_gives_the_batches_of_its_data(name, how, tmp_path):
    graph, kind = make(name)
    graph.save(tmp_path / "graph")
    how = how | {"input_nodes": "train_mask" if kind is None else (kind, "train_mask")}
    sources = gm.load(tmp_path / "graph"), graph.to_pyg()
    loaders = (NeighborLoader(each, [-1, -1], batch_size=7, **how) for each in sources)
    for ours, theirs in zip(*loaders, strict=True):
        assert contents(ours) == contents(theirs) and ours.num_edges


def test_a_graph_is_sampled_by_its_own_times_and_gives_edge_ids():
    edges, (graph, _) = some_edges(0, 30, 30, 120), make("plain")
    how = {"time_attr": "edge_time", "weight_attr": "edge_weight", "batch_size": 32, "x": "a"}
    (batch,) = NeighborLoader(graph, [3], input_time=torch.full((32,), 20), **how)
    assert batch.edge_time.max() <= 20 and batch.x.flatten().equal(batch.n_id / 2)
    assert batch.n_id[batch.edge_index[0]].tolist() == edges["source"][batch.e_id].tolist()
    assert batch.edge_time.tolist() == edges["time"][batch.e_id].tolist()
    with pytest.raises(gm.InputError, match="attributes="):
        NeighborLoader(graph, [3], time_attr="a")
    with pytest.raises(gm.InputError, match="x chooses"):
        NeighborLoader(graph.to_pyg(), [3], x="a")


def test_a_loader_encodes_like_another_graph():
    graph, small = make("plain")[0], gm.read_graph([(0, 1)], nodes=table(3))
    (batch,) = NeighborLoader(small, [1], standardize=True, like=graph, batch_size=3)
    assert batch.x.equal(graph.to_pyg(standardize=True).x[:3])


def batches_on_rank(group, name, folder):
    graph, kind = gm.partition_graph(folder, group, edge_ids=True), make(name)[1]
    own = torch.arange(14) if group.rank else torch.arange(14, 18)
    loader = NeighborLoader(graph, [-1, -1], own if kind is None else (kind, own), batch_size=7)
    pairs = torch.stack([own, own])
    pairs = pairs if kind is None else (("user", "to", "film"), pairs)
    links = LinkNeighborLoader(graph, [2], pairs, neg_sampling="triplet", batch_size=7)
    return len(loader), [contents(batch) for batch in loader], len(list(links))


@pytest.mark.parametrize("name", ["plain", "typed", "undirected"])
def test_a_partitioned_graph_feeds_every_rank_equally_often(name, ranks, tmp_path):
    graph, kind = make(name)
    graph.save(tmp_path / "graph")
    short, long = ranks(2, batches_on_rank, name, tmp_path / "graph")
    inputs = torch.arange(18) if kind is None else (kind, torch.arange(18))
    expected = [contents(b) for b in NeighborLoader(graph.to_pyg(), [-1, -1], inputs, batch_size=7)]
    assert short[0] == long[0] == short[2] == long[2] == 2
    assert [*long[1], short[1][0]] == expected and not any(short[1][1].values())


def pairs_of(batch, kind, name="edge_index"):
    ends = (batch, batch) if kind is None else (batch[kind[0]], batch[kind[-1]])
    rows = (batch if kind is None else batch[kind])[name]
    return list(
        zip(*(end.n_id[row].tolist() for end, row in zip(ends, rows, strict=True)), strict=True)
    )


@pytest.mark.parametrize("as_data", [False, True])
def test_links_and_their_mirrors_are_hidden_and_nothing_else(as_data):
    graph = make("typed")[0]
    source = graph.to_pyg() if as_data else graph
    shown, hidden = (
        LinkNeighborLoader(source, [-1], RATES, batch_size=16, hide_links=hide) for hide in (0, 1)
    )
    for full, batch in zip(shown, hidden, strict=True):
        links = set(pairs_of(batch, RATES, "edge_label_index"))
        assert links <= set(pairs_of(full, RATES))
        assert set(pairs_of(batch, RATES)) == set(pairs_of(full, RATES)) - links
        assert set(pairs_of(batch, BACK)) == set(pairs_of(full, BACK)) - {p[::-1] for p in links}
        assert set(pairs_of(batch, VIEWS)) == set(pairs_of(full, VIEWS))


def test_a_temporal_link_is_hidden_only_at_its_time():
    data = Data(edge_index=torch.tensor([[0, 0], [1, 1]]), time=torch.tensor([3, 5]), num_nodes=3)
    how = {"edge_label_time": torch.tensor([5]), "time_attr": "time", "hide_links": True}
    (batch,) = LinkNeighborLoader(data, [-1], torch.tensor([[0], [1]]), **how)
    assert batch.time.tolist() == [3]


@pytest.mark.parametrize("mode", ["binary", "triplet"])
@pytest.mark.parametrize("disjoint", [False, True])
def test_checked_negatives_are_every_pair_that_is_no_edge(mode, disjoint):
    edges = [(a, b) for a in range(8) for b in range(8) if a != b and (a + b) % 4]
    data, met = Data(edge_index=torch.tensor(edges).T, num_nodes=8), set()
    how = {"neg_sampling": {"mode": mode, "amount": 9}, "disjoint": disjoint, "batch_size": 16}
    torch.manual_seed(0)
    for batch in LinkNeighborLoader(data, [1], check_negatives=True, **how):
        if mode == "binary":
            pairs = batch.edge_label_index[:, batch.edge_label == 0]
        else:
            pairs = torch.stack([batch.src_index.repeat_interleave(9), batch.dst_neg_index.ravel()])
        met |= set(map(tuple, batch.n_id[pairs].T.tolist()))
    assert met == {(a, b) for a in range(8) for b in range(8) if a != b} - set(edges)


def test_checked_negatives_are_no_link_of_another_batch():
    links = torch.tensor([(a, b) for a in range(8) for b in range(a) if (a + b) % 3]).T
    data = Data(edge_index=torch.tensor([[0], [3]]), num_nodes=8)
    for batch in LinkNeighborLoader(data, [1], links, neg_sampling_ratio=9, check_negatives=True):
        assert not (batch.n_id[batch.edge_label_index[:, 1:]].sum(dim=0) % 3).any()


def test_a_complete_graph_has_no_negatives():
    data = Data(edge_index=torch.tensor([[0, 1], [1, 0]]), num_nodes=2)
    with pytest.raises(gm.InputError, match="No negative"):
        next(iter(LinkNeighborLoader(data, [1], neg_sampling="binary", check_negatives=True)))


@pytest.mark.parametrize("name", ["plain", "typed"])
@pytest.mark.parametrize("layout", ["coo", "csr", "csc"])
def test_a_feature_store_and_a_graph_store(name, layout):
    graph, kind = make(name)
    data, features, edges = graph.to_pyg(), MyFeatureStore(), MyGraphStore()
    for group, store in data.node_items() if kind else [(None, data)]:
        for key in ("x", "y", "train_mask"):
            features.put_tensor(store[key], group_name=group, attr_name=key, index=None)
    for relation, store in data.edge_items() if kind else [(None, data)]:
        del store.edge_weight, store.edge_time, store.edge_id
        size, (row, col) = store.size() if kind else (32, 32), store.edge_index
        matrix = torch.sparse_coo_tensor(store.edge_index, row, size, check_invariants=True)
        if layout == "csr":
            row, col = (matrix := matrix.to_sparse_csr()).crow_indices(), matrix.col_indices()
        elif layout == "csc":
            row, col = (matrix := matrix.to_sparse_csc()).row_indices(), matrix.ccol_indices()
        edges.put_edge_index((row, col), edge_type=relation, layout=layout, size=size)
    loaders = (NeighborLoader(d, [-1, -1], kind, batch_size=7) for d in ((features, edges), data))
    for ours, theirs in zip(*loaders, strict=True):
        assert contents(ours) == contents(theirs) and ours.num_edges


@pytest.mark.parametrize("as_data", [False, True])
def test_pygs_own_inference(as_data):
    graph, model = make("plain")[0], GraphSAGE(2, 8, 2).eval()
    data = graph.to_pyg()
    loader = NeighborLoader(data if as_data else graph, [-1], batch_size=5)
    for out in (model.inference(loader), infer(model, loader.data.x, graph)):
        torch.testing.assert_close(out, model(data.x, data.edge_index))


def test_pygs_own_loaders_drive_our_sampler():
    data = make("typed")[0].to_pyg()
    ours = NeighborLoader(data, [-1], "user", batch_size=20)
    (batch,) = NodeLoader(data, ours.node_sampler, "user", batch_size=20)
    assert contents(batch) == contents(next(iter(ours)))
    (batch,) = LinkLoader(data, ours.node_sampler, RATES, neg_sampling="binary", batch_size=99)
    assert batch[RATES].edge_label.mean() == 0.5


def test_lightning_predicts_for_every_node_of_the_trained_type():
    pytest.importorskip("pytorch_lightning")
    from graphmill.interop.pyg.lightning import LightningNodeData

    how = {"y": {"user": "label", "film": False}, "num_neighbors": [1], "batch_size": 99}
    (batch,) = LightningNodeData(make("typed")[0], **how).predict_dataloader()
    assert batch["user"].batch_size == 20


@pytest.mark.filterwarnings("ignore:::pytorch_lightning")
def test_lightning_trains_from_the_data_modules():
    pl = pytest.importorskip("pytorch_lightning")
    from graphmill.interop.pyg.lightning import LightningLinkData, LightningNodeData

    class Model(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.net, self.seen = GraphSAGE(2, 3, 1), {"train": [], "val": []}

        def step(self, batch, part):
            self.seen[part].append(batch)
            return self.net(batch.x, batch.edge_index).square().mean()

        def training_step(self, batch):
            return self.step(batch, "train")

        def validation_step(self, batch):
            self.step(batch, "val")

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 1e-4)

    def fitted(module):
        quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
        pl.Trainer(max_epochs=1, num_sanity_val_steps=0, **quiet).fit(model := Model(), module)
        return model.seen

    data = make("plain")[0].to_pyg(split=(0.5, 0.25, 0.25))
    how = {"num_neighbors": [1], "batch_size": 8}
    more = {"split": (0.5, 0.25, 0.25), "eval_loader_kwargs": {"num_neighbors": [-1]}}
    seen = fitted(LightningNodeData(make("plain")[0], **more, **how))
    for part, batches in seen.items():
        seeds = torch.cat([batch.n_id[: batch.batch_size] for batch in batches])
        assert seeds.sort()[0].equal(data[f"{part}_mask"].nonzero().flatten())
    assert max(batch.num_edges for batch in seen["train"]) <= 8 < seen["val"][0].num_edges
    seen = fitted(LightningLinkData(data, data.edge_index[:, :16], neg_sampling="binary", **how))
    assert [len(batch.edge_label) for batch in seen["train"]] == [16, 16]
