"""`infer` against the model's own full pass."""

import numpy as np
import pytest
import torch
from torch_geometric import nn
from torch_geometric.utils import degree

import graphmill as gm
from graphmill.interop.pyg import infer, layers

pytestmark = pytest.mark.kernels
NODES, EDGES = 60, 400


@pytest.fixture(autouse=True)
def small_spans(monkeypatch):
    monkeypatch.setattr(layers, "_SUMS_AT_ONCE", 300)
    monkeypatch.setattr(layers, "_MESSAGES_AT_ONCE", 64 * 50)
    torch.manual_seed(0)


def inputs():
    """With loops, repeats and nodes that have no edges."""
    return torch.randn(NODES, 20), torch.randint(NODES - 5, (2, EDGES))


def check(model, *given, **named):
    out = infer(model, *given, **named)
    assert model.training and all("forward" not in vars(each) for each in model.modules())
    torch.testing.assert_close(out, model.eval()(*given, **named), atol=1e-4, rtol=1e-4)


class Mine(nn.MessagePassing):
    def forward(self, x, edge_index):
        return self.propagate(edge_index, x=x)

    def message(self, x_i, x_j):
        return (x_i - x_j).tanh()


MODELS = {
    "sage": lambda: nn.GraphSAGE(20, 37, 3, 4, norm="batch_norm", dropout=0.5),
    "sage options": lambda: nn.GraphSAGE(20, 8, 2, aggr="sum", project=True, normalize=True),
    "sage max": lambda: nn.GraphSAGE(20, 8, 2, aggr="max", jk="cat"),
    "lazy": lambda: nn.GraphSAGE(-1, 8, 2, root_weight=False),
    "gcn": lambda: nn.GCN(20, 16, 2, norm="graph_norm", improved=True),
    "lazy gcn": lambda: nn.GCN(-1, 16, 2, cached=True),
    "gin": lambda: nn.GIN(20, 8, 2, train_eps=True),
    "gat": lambda: nn.GAT(20, 8, 2, heads=2, v2=True),
    "edge": lambda: nn.EdgeCNN(20, 8, 2),
    "own": Mine,
}


@pytest.mark.parametrize("name", MODELS)
def test_it_equals_the_full_pass(name):
    check(MODELS[name](), *inputs())


@pytest.mark.parametrize(
    "layer",
    [
        lambda: nn.GCNConv(20, 8),
        lambda: nn.GCNConv(20, 8, improved=True),
        lambda: nn.GCNConv(20, 8, add_self_loops=False, bias=False),
        lambda: nn.GCNConv(20, 8, normalize=False),
        lambda: nn.GraphConv(20, 8, aggr="mean"),
    ],
)
def test_weights(layer):
    check(layer(), *inputs(), torch.rand(EDGES))


def test_edges_that_are_sorted_by_target():
    x, edges = inputs()
    check(nn.GCN(20, 8, 2), x, edges[:, edges[1].argsort()], torch.rand(EDGES))


def test_attributes_and_types_of_edges():
    check(nn.GAT(20, 8, 2, edge_dim=3), *inputs(), edge_attr=torch.rand(EDGES, 3))
    check(nn.RGCNConv(20, 8, 3), *inputs(), torch.randint(3, (EDGES,)))


@pytest.mark.parametrize("layer", [lambda: nn.APPNP(3, 0.1), lambda: nn.ChebConv(20, 4, 2)])
def test_a_layer_that_reaches_further_runs_whole(layer):
    with pytest.warns(gm.GraphmillWarning, match="all edges at once"):
        check(layer(), *inputs())


@pytest.mark.parametrize("layer", [nn.SAGEConv, nn.GATConv])
def test_no_layer_sees_all_edges(layer, monkeypatch):
    model, sizes = layer(20, 8), [0]
    model.register_aggregate_forward_pre_hook(lambda _, given: sizes.append(len(given[0]["index"])))
    infer(model, *inputs())
    assert max(sizes) < EDGES / 2


@pytest.mark.parametrize("directed", [False, True])
def test_a_mapped_graph_stands_for_the_edges(directed, tmp_path):
    class Reads(nn.GraphSAGE):
        def forward(self, x, edge_index):
            return super().forward(x, edge_index) * degree(edge_index[1], len(x))[:, None]

    x, edges = inputs()
    how = {"directed": directed, "num_nodes": NODES, "keep_repeats": True}
    gm.Graph.from_edges(*edges, weight=torch.rand(EDGES), **how).save(tmp_path)
    graph = gm.load(tmp_path)
    data = graph.to_pyg()
    for model, more in [(nn.GCN(20, 8, 2), [data.edge_weight]), (Reads(20, 8, 2), [])]:
        expected = model.eval()(x, data.edge_index, *more)
        torch.testing.assert_close(infer(model, x.numpy(), graph, *more), expected)
    with pytest.raises(gm.InputError, match="59 rows"):
        infer(nn.GCN(20, 8, 2), x[1:], graph)


@pytest.mark.parametrize("kind", ["sage", "gat"])
def test_typed_models(kind):
    random = np.random.default_rng(0)
    kinds = [("a", "to", "b"), ("b", "near", "b")]
    graph = gm.read_graph({k: random.integers(30, size=(200, 2)) for k in kinds}, reverse=True)
    data = graph.to_pyg(x={"a": torch.randn(30, 5), "b": torch.randn(30, 9)})
    plain = (
        nn.GraphSAGE(-1, 8, 2) if kind == "sage" else nn.GAT((-1, -1), 8, 2, add_self_loops=False)
    )
    model = nn.to_hetero(plain, data.metadata())
    check(model, data.x_dict, data.edge_index_dict)
    torch.testing.assert_close(
        infer(model, data.x_dict, graph), model(data.x_dict, data.edge_index_dict)
    )


def test_missing_features_are_named():
    with pytest.raises(gm.InputError, match="None for its features"):
        infer(nn.GraphSAGE(-1, 4, 2), None, gm.generate_graph(9, 9))


def test_an_edge_beyond_the_features_is_refused():
    with pytest.raises(gm.InputError, match=r"edge_index\[0\]\[0\] is 9"):
        infer(nn.SAGEConv(2, 2), torch.rand(3, 2), torch.tensor([[9], [0]]))
