"""Against a breadth-first search in plain Python. benchmarks/pyg_agreement.py runs PyG itself."""

import copy
import multiprocessing
import threading
from collections import Counter

import numpy as np
import pytest
import torch
from scipy.stats import chisquare
from torch_geometric import EdgeIndex
from torch_geometric.data import Data, HeteroData
from torch_geometric.nn import GraphSAGE
from torch_geometric.sampler import NegativeSampling

import graphmill as gm
from benchmarks import graphsage, pyg_agreement
from graphmill.interop.pyg import LinkNeighborLoader, NeighborLoader

PLAIN = pyg_agreement.plain_graph(np.random.default_rng(0))
SHOP = pyg_agreement.shop(np.random.default_rng(0))
BUYS = ("user", "buys", "item")
TIMES = torch.tensor(np.random.default_rng(1).integers(10, 50, size=300))


def by_type(data):
    """The node stores and the edge stores, where a Data's types are None."""
    if isinstance(data, Data):
        return {None: data}, {(None, None, None): data}
    return dict(data.node_items()), dict(data.edge_items())


def search(data, seeds, hops, disjoint=False, time_attr=None, times=None):
    """The (hop, tree, type, node) and the (hop, tree, type, edge) within reach of the seeds."""
    nodes, edges = by_type(data)
    frontier = [(tree * disjoint, kind, node) for tree, (kind, node) in enumerate(seeds)]
    seen, found_edges = set(frontier), []
    found_nodes = [(0, *each) for each in frontier]
    for hop in range(hops):
        frontier, last = [], frontier
        for tree, kind, node in last:
            for edge_type, store in (item for item in edges.items() if item[0][2] == kind):
                for edge in np.flatnonzero(store.edge_index[1].numpy() == node).tolist():
                    source = store.edge_index[0, edge].item()
                    holder, at = (
                        (nodes[edge_type[0]], source) if time_attr == "born" else (store, edge)
                    )
                    if time_attr and time_attr in holder and holder[time_attr][at] > times[tree]:
                        continue
                    found_edges.append((hop, tree, edge_type, edge))
                    if (reached := (tree, edge_type[0], source)) not in seen:
                        seen.add(reached)
                        frontier.append(reached)
        found_nodes += [(hop + 1, *each) for each in frontier]
    return Counter(found_nodes), Counter(found_edges)


def contents(data, batch):
    """The same of a batch, whose attributes must be those of its nodes and edges."""
    (nodes, edges), (all_nodes, all_edges) = by_type(batch), by_type(data)
    found_nodes, found_edges, trees = [], [], {}
    for kind, store in nodes.items():
        trees[kind] = store["batch"] if "batch" in store else torch.zeros_like(store.n_id)
        hops = np.repeat(np.arange(len(store.num_sampled_nodes)), store.num_sampled_nodes)
        rows = zip(hops.tolist(), trees[kind].tolist(), store.n_id.tolist(), strict=True)
        found_nodes += [(hop, tree, kind, node) for hop, tree, node in rows]
        assert store.num_nodes == len(store.n_id)
        for name in {"x", "y", "born"} & set(all_nodes[kind].keys()):
            assert torch.equal(store[name], all_nodes[kind][name][store.n_id])
    for kind, store in edges.items():
        source, target = store.edge_index
        ends = torch.stack([nodes[kind[0]].n_id[source], nodes[kind[2]].n_id[target]])
        assert store.edge_index.is_contiguous()
        assert torch.equal(ends, all_edges[kind].edge_index[:, store.e_id])
        assert torch.equal(trees[kind[0]][source], trees[kind[2]][target])
        for name in {"edge_attr", "edge_time"} & set(all_edges[kind].keys()):
            assert torch.equal(store[name], all_edges[kind][name][store.e_id])
        hops = np.repeat(np.arange(len(store.num_sampled_edges)), store.num_sampled_edges)
        rows = zip(hops.tolist(), trees[kind[2]][target].tolist(), store.e_id.tolist(), strict=True)
        found_edges += [(hop, tree, kind, edge) for hop, tree, edge in rows]
    return Counter(found_nodes), Counter(found_edges)


def first(loader):
    return next(iter(loader))


@pytest.mark.kernels
@pytest.mark.parametrize(("graph", "kind"), [(PLAIN, None), (SHOP, "user"), (SHOP, "item")])
@pytest.mark.parametrize("time_attr", [None, "disjoint", "born", "edge_time"])
def test_full_neighbourhoods(graph, kind, time_attr):
    disjoint, time_attr = time_attr is not None, None if time_attr == "disjoint" else time_attr
    inputs, times = torch.arange(49, 9, -1), TIMES[:40] if time_attr else None
    options = {"disjoint": disjoint, "time_attr": time_attr, "batch_size": 16, "shuffle": True}
    loader = NeighborLoader(graph, [-1, -1], (kind, inputs) if kind else inputs, times, **options)
    positions = []
    for batch in loader:
        store = by_type(batch)[0][kind]
        seeds, limits = inputs[store.input_id], time_attr and times[store.input_id]
        assert torch.equal(store.n_id[: store.batch_size], seeds)
        assert not time_attr or torch.equal(store.seed_time, limits)
        seeds = [(kind, node) for node in seeds.tolist()]
        assert contents(graph, batch) == search(graph, seeds, 2, disjoint, time_attr, limits)
        positions += store.input_id.tolist()
    assert len(loader) == 3
    assert sorted(positions) == list(range(40)) != positions


def test_wn18rr_and_collegemsg(data, monkeypatch):
    monkeypatch.setattr(pyg_agreement, "DATA", data)
    words, messages = pyg_agreement.wn18rr(), pyg_agreement.collegemsg()
    seeds = torch.arange(5, 40_000, 1000)
    batch = first(NeighborLoader(words, [-1, -1], ("word", seeds), batch_size=40))
    assert contents(words, batch) == search(words, [("word", n) for n in seeds.tolist()], 2)
    seeds, times = messages.edge_index[0, 500:5000:900], messages.edge_time[500:5000:900]
    loader = NeighborLoader(messages, [-1, -1], seeds, times, time_attr="edge_time", batch_size=5)
    expected = search(messages, [(None, n) for n in seeds.tolist()], 2, True, "edge_time", times)
    assert contents(messages, first(loader)) == expected
    assert len(expected[1]) > 100


def test_seeds_take_their_own_times_and_last_takes_the_latest():
    options = {"time_attr": "born", "temporal_strategy": "last", "batch_size": 300}
    batch = first(NeighborLoader(PLAIN, [2], **options))
    for node in range(300):
        times = PLAIN.born[PLAIN.edge_index[0, PLAIN.edge_index[1] == node]]
        drawn = batch.born[batch.edge_index[0, batch.edge_index[1] == node]]
        assert sorted(drawn.tolist()) == sorted(times[times <= PLAIN.born[node]].tolist())[-2:]


def test_last_draws_uniformly_from_edges_without_times():
    graph = HeteroData(item={"born": torch.tensor([5]), "num_nodes": 1}, tag={"num_nodes": 6})
    graph["tag", "marks", "item"].edge_index = torch.tensor([range(6), [0] * 6])
    options = {"time_attr": "born", "temporal_strategy": "last", "batch_size": 3000}
    torch.manual_seed(0)
    batch = first(NeighborLoader(graph, [2], ("item", [0] * 3000), **options))
    assert chisquare(batch["tag"].n_id.bincount(minlength=6)).pvalue > 1e-4


def test_fanout_per_type_weights_and_replacement():
    fanout = {kind: [2 if kind == BUYS else 0, 0] for kind in SHOP.edge_types}
    batch = first(NeighborLoader(SHOP, fanout, "item", batch_size=50))
    degrees = SHOP[BUYS].edge_index[1].bincount(minlength=50)
    assert torch.equal(batch[BUYS].edge_index[1].bincount(minlength=50), degrees.clamp(max=2))
    assert batch.num_edges == batch[BUYS].num_edges

    star = Data(edge_index=torch.tensor([[1, 2, 3, 4], [0] * 4]), num_nodes=5)
    star.strength = torch.tensor([1.0, 0, 3, 6])
    torch.manual_seed(0)
    batch = first(NeighborLoader(star, [5000], [0], replace=True, weight_attr="strength"))
    counts = batch.e_id.bincount()
    assert counts[1] == 0
    assert chisquare(counts[[0, 2, 3]], [500, 1500, 3000]).pvalue > 1e-4


@pytest.mark.parametrize(("graph", "inputs"), [(PLAIN, None), (SHOP, "user")])
def test_induced(graph, inputs):
    batch = first(NeighborLoader(graph, [2, 2], inputs, subgraph_type="induced", batch_size=9))
    nodes, edges = by_type(batch)
    for kind, store in by_type(graph)[1].items():
        source, target = (torch.isin(store.edge_index[i], nodes[kind[2 * i]].n_id) for i in (0, 1))
        assert torch.equal(edges[kind].e_id.sort()[0], (source & target).nonzero()[:, 0])


def test_bidirectional():
    one, both = (
        first(NeighborLoader(PLAIN, [-1], batch_size=20, subgraph_type=kind)).edge_index.T.tolist()
        for kind in ("directional", "bidirectional")
    )
    assert sorted(map(tuple, both)) == sorted({(*e,) for e in one} | {(*e[::-1],) for e in one})


@pytest.mark.parametrize(("graph", "kind"), [(PLAIN, None), (SHOP, BUYS)])
def test_binary_links(graph, kind):
    links = graph[kind].edge_index[:, :25] if kind else graph.edge_index[:, :25]
    given, labels = (kind, links) if kind else links, torch.arange(25) % 2
    for batch in LinkNeighborLoader(
        graph, [-1], given, labels, neg_sampling_ratio=2, batch_size=10
    ):
        store, ends = batch[kind] if kind else batch, kind[::2] if kind else (None, None)
        count, nodes = len(store.input_id), by_type(batch)[0]
        pairs = torch.stack([nodes[e].n_id[store.edge_label_index[i]] for i, e in enumerate(ends)])
        assert torch.equal(pairs[:, :count], links[:, store.input_id])
        assert store.edge_label.tolist() == (labels[store.input_id] + 1).tolist() + [0] * 2 * count
        seeds = {(end, node) for end, row in zip(ends, pairs.tolist(), strict=True) for node in row}
        assert contents(graph, batch) == search(graph, seeds, 1)


def test_triplets_by_time():
    links, times = SHOP[BUYS].edge_index[:, :30], TIMES[:30] + 15
    rule = {"mode": "triplet", "amount": 3}
    options = {"edge_label_time": times, "time_attr": "born", "neg_sampling": rule}
    batch = first(LinkNeighborLoader(SHOP, [3], (BUYS, links), batch_size=30, **options))
    users, items = batch["user"], batch["item"]
    assert torch.equal(users.n_id[users.src_index], links[0])
    assert torch.equal(items.n_id[items.dst_pos_index], links[1])
    assert items.batch[items.dst_neg_index].tolist() == [[i] * 3 for i in range(30)]
    assert (items.born[30:] <= times[items.batch[30:]]).all()
    assert (users.born[30:] <= times[users.batch[30:]]).all()


def test_negatives_follow_their_weights():
    weight = torch.zeros(50).index_put((torch.tensor([0, 7, 49]),), torch.tensor([1.0, 2, 5]))
    rule = NegativeSampling("binary", 20, dst_weight=weight)
    torch.manual_seed(0)
    batch = first(LinkNeighborLoader(SHOP, [], BUYS, neg_sampling=rule, batch_size=200))
    users, items = batch[BUYS].edge_label_index[:, 200:]
    assert chisquare(batch["user"].n_id[users].bincount(minlength=80)).pvalue > 1e-4
    counts = batch["item"].n_id[items].bincount()[[0, 7, 49]]
    assert chisquare(counts, [500, 1000, 2500]).pvalue > 1e-4


def epochs(loader, seed):
    torch.manual_seed(seed)
    return [
        [(b.n_id.tolist(), b.edge_index.tolist(), b.x.sum().item()) for b in loader] for _ in "ab"
    ]


def add_noise(batch):
    batch.x += torch.rand(1)
    return batch


@pytest.mark.parametrize("options", [{}, {"neg_sampling": "binary"}])
def test_manual_seed_repeats_epochs_however_the_work_is_spread(options):
    def loader(**more):
        kind = LinkNeighborLoader if options else NeighborLoader
        return kind(
            PLAIN, [2, 2], batch_size=50, shuffle=True, transform=add_noise, **options | more
        )

    expected = epochs(loader(), 3)
    assert expected[0] != expected[1]
    assert epochs(loader(), 4) != expected
    assert epochs(loader(num_workers=1, filter_per_worker=False), 3) == expected
    assert epochs(loader(num_workers=5, prefetch_factor=3, persistent_workers=True), 3) == expected
    assert epochs(copy.deepcopy(loader()), 3) == expected


def test_a_loader_goes_to_another_process():
    loader = NeighborLoader(PLAIN.clone(), [2, 2], batch_size=100, shuffle=True)
    expected = epochs(loader, 1)
    with multiprocessing.get_context("fork").Pool(1, torch.set_num_threads, (1,)) as pool:
        assert pool.apply(epochs, (loader, 1)) == expected


def test_torch_samplers_masks_and_generators():
    mask = torch.arange(300) % 3 == 0
    loader = NeighborLoader(PLAIN, [1], mask, batch_size=2, sampler=[5, 1, 7], drop_last=True)
    assert [batch.input_id.tolist() for batch in loader] == [[15, 3]]
    assert loader([2]).n_id[0] == 6
    loader = NeighborLoader(PLAIN, [1], batch_sampler=[[4], [9, 9]])
    assert [b.n_id[: b.batch_size].tolist() for b in loader] == [[4], [9, 9]]
    assert not list(NeighborLoader(PLAIN, [1], []))
    own = [
        NeighborLoader(PLAIN, [1], batch_size=99, shuffle=True, generator=generator.manual_seed(1))
        for generator in (torch.Generator(), torch.Generator())
    ]
    assert epochs(own[0], 1) == epochs(own[1], 2)


def test_every_kind_of_attribute():
    rows, names = torch.rand(300, 4), [f"n{i}" for i in range(300)]
    graph = Data(edge_index=EdgeIndex(PLAIN.edge_index), num_nodes=300, note="kept", names=names)
    graph.x, graph.edge_attr = gm.FeatureStore(rows), gm.FeatureStore(PLAIN.edge_attr.numpy())
    graph.halved, graph.strided, graph.array = rows.bfloat16(), rows[:, 1], rows.numpy()
    graph.some_index, graph.n_id = rows.T, torch.arange(300) + 1000
    loader = NeighborLoader(graph, [3], batch_size=40)
    batch = first(loader)
    nodes = batch.n_id - 1000
    for found in (batch.x, batch.array, batch.some_index.T):
        assert torch.equal(found, rows[nodes])
    assert torch.equal(batch.halved, rows.bfloat16()[nodes])
    assert torch.equal(batch.strided, rows[nodes, 1])
    assert torch.equal(batch.edge_attr, PLAIN.edge_attr[batch.e_id])
    assert (batch.names, batch.note) == ([names[i] for i in nodes], "kept")

    loader.data.halved = -graph.halved
    del loader.data.x
    assert "x" not in first(loader)
    assert first(loader).halved.max() <= 0


@pytest.mark.parametrize("kind", [NeighborLoader, LinkNeighborLoader])
@pytest.mark.parametrize("options", [{}, {"num_workers": 2, "filter_per_worker": False}])
def test_attributes_written_during_the_epoch_are_current(kind, options):
    graph = Data(x=torch.zeros(300, 1), edge_index=PLAIN.edge_index, edge_attr=torch.zeros(900))
    for step, batch in enumerate(kind(graph, [2], batch_size=30, **options)):
        assert (batch.x == step).all()
        assert (batch.edge_attr == step).all()
        graph.x.numpy()[:] += 1  # which torch's version counter does not see
        graph.edge_attr = graph.edge_attr + 1


def arcs_of(graph, *columns):
    rows = graph.outgoing(edge_ids=True)
    return list(zip(rows.rows(), rows.indices, *(getattr(rows, c) for c in columns), strict=True))


def test_read_graph_takes_a_data():
    graph = gm.read_graph(Data(edge_index=torch.tensor([[3, 0], [1, 3]])))
    assert (graph.ids.tolist(), graph.directed) == ([0, 1, 2, 3], True)
    assert arcs_of(graph, "edge_id") == [(0, 3, 1), (3, 1, 0)]

    both_ways = Data(x=torch.ones(5, 1), edge_index=EdgeIndex([[0, 2], [2, 0]]))
    both_ways.edge_weight, both_ways.time = torch.tensor([4.0, 4]), torch.arange(5)
    graph = gm.read_graph(both_ways)
    assert (graph.num_nodes, graph.num_edges, graph.directed) == (5, 1, False)
    assert arcs_of(graph, "weight") == [(0, 2, 4), (2, 0, 4)]
    assert arcs_of(gm.read_graph(both_ways, keep_repeats=True)) == [(0, 2), (2, 0)]
    both_ways.edge_weight[1] = 9
    assert arcs_of(gm.read_graph(both_ways), "weight") == [(0, 2, 4), (2, 0, 9)]
    both_ways.time, both_ways.edge_type = torch.tensor([7, 8]), torch.tensor([1, 0])
    assert arcs_of(gm.read_graph(both_ways), "time", "edge_type") == [(0, 2, 7, 1), (2, 0, 8, 0)]


@pytest.mark.parametrize("form", [torch.tensor, np.array, list])
@pytest.mark.parametrize(("values", "directed"), [([1, 2, 3, 4], True), ([1, 2, 2, 1], False)])
def test_edge_ids_find_the_attributes_of_edges_listed_both_ways(form, values, directed):
    data = Data(edge_index=torch.tensor([[0, 1, 2, 1], [1, 2, 1, 0]]), edge_attr=form(values))
    graph = gm.read_graph(data)
    batch = gm.NeighborSampler(graph, [-1], edge_ids=True).sample([0, 1, 2])
    by_pair = dict(zip(map(tuple, data.edge_index.T.tolist()), values, strict=True))
    pairs = batch.nodes[batch.edge_index].T.tolist()
    assert [values[i] for i in batch.edge_ids] == [by_pair[tuple(pair)] for pair in pairs]
    assert graph.directed == directed


def test_links_of_a_heterodata_need_their_types_offsets():
    data = HeteroData({BUYS: {"edge_index": torch.tensor([[0, 4], [1, 2]])}})
    links, (users, items) = (
        gm.LinkSampler(gm.NeighborSampler(gm.read_graph(data))),
        data[BUYS].edge_index,
    )
    for call in (links.sample, links.batches):
        with pytest.raises(gm.InputError, match=r'"user" node to a "user".*add 5 to .*"item"'):
            call(users, items)
    batch = links.sample(users, items + 5)
    assert batch.nodes[batch.link_index[:, :2]].tolist() == [[0, 4], [6, 7]]


@pytest.mark.parametrize(
    ("features", "message"),
    [
        (lambda: PLAIN, r"features are a Data\b.*data\.x"),
        (lambda: SHOP, r"features are a HeteroData.*graph\.node_types"),
        (lambda: SHOP.x_dict, r"features are a dict.*graph\.node_types"),
    ],
)
def test_data_given_as_features_is_refused_by_name(features, message):
    with pytest.raises(gm.InputError, match=message):
        gm.NeighborSampler(gm.read_graph(SHOP)).batches(features=features())


def test_read_graph_takes_a_heterodata(tmp_path):
    gm.convert_graph(SHOP, tmp_path / "shop", memory="1G")
    expected = Counter(
        (kind, *pair) for kind, store in SHOP.edge_items() for pair in store.edge_index.T.tolist()
    )
    for graph in (gm.read_graph(SHOP), gm.load(tmp_path / "shop")):
        nodes = graph.node_types
        assert {kind: len(nodes[kind]) for kind in nodes} == SHOP.num_nodes_dict
        found = Counter()
        for source, target, number in arcs_of(graph, "edge_type"):
            kind = graph.edge_types[number]
            found[kind, nodes[kind[0]].index(source), nodes[kind[2]].index(target)] += 1
        assert found == expected
    bare = HeteroData({BUYS: {"edge_index": torch.tensor([[1], [2]])}})
    assert gm.read_graph(bare).node_types == {"user": range(2), "item": range(2, 5)}


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: gm.read_graph(Data(x=torch.ones(2))), "lacks an edge_index"),
        (lambda: gm.read_graph(Data(edge_index=torch.ones(3, 2).long())), r"\(2, edges\)"),
        (lambda: gm.read_graph(Data(edge_index=PLAIN.edge_index, num_nodes=2)), "are 2 nodes"),
        (lambda: gm.read_graph(PLAIN, bipartite=True), "cannot apply"),
        (lambda: gm.read_graph([PLAIN, PLAIN]), "is not a row"),
        (lambda: gm.read_graph(list(PLAIN)), "or a matrix"),
        (lambda: gm.read_ratings(PLAIN), "Data cannot be read"),
    ],
)
def test_data_that_cannot_be_read(call, message):
    with pytest.raises(gm.InputError, match=message):
        call()


def test_trainable_features_are_read_in_step():
    graph = Data(x=torch.nn.Parameter(torch.zeros(300, 1)), edge_index=PLAIN.edge_index)
    for step, batch in enumerate(NeighborLoader(graph, [0], batch_size=50)):
        assert (batch.x == step).all()
        batch.x.sum().backward()
        graph.x.data += 1
    assert (graph.x.grad == 1).all()


def test_transforms_run_on_the_callers_thread_and_errors_arrive():
    def reverse(sampled):
        assert threading.current_thread() is threading.main_thread()
        sampled.row, sampled.col = sampled.col, sampled.row
        return sampled

    forward, backward = (
        first(NeighborLoader(PLAIN, [-1], batch_size=9, transform_sampler_output=step))
        for step in (None, reverse)
    )
    assert torch.equal(forward.edge_index.flip(0), backward.edge_index)
    with pytest.raises(gm.InputError, match="there are 300 inputs"):
        list(NeighborLoader(PLAIN, [1], sampler=[0, 300]))


def test_layers_can_be_trimmed():
    batch, model = first(NeighborLoader(PLAIN, [3, 3], batch_size=8)), GraphSAGE(5, 8, 2)
    trimmed = model(
        batch.x,
        batch.edge_index,
        num_sampled_nodes_per_hop=batch.num_sampled_nodes,
        num_sampled_edges_per_hop=batch.num_sampled_edges,
    )
    torch.testing.assert_close(trimmed[:8], model(batch.x, batch.edge_index)[:8])


@pytest.mark.kernels
def test_seeds_against_the_direction_and_graphs_without_edges():
    graph = HeteroData(author={"num_nodes": 2}, paper={"num_nodes": 3})
    assert first(NeighborLoader(graph, [2], "paper")).num_nodes == 1
    graph["author", "writes", "paper"].edge_index = torch.tensor([[0, 1], [2, 2]])
    with pytest.warns(gm.GraphmillWarning, match="direction"):
        batch = first(NeighborLoader(graph, [2], "author", batch_size=2))
    assert (batch.num_edges, batch["author"].num_nodes, batch["paper"].num_nodes) == (0, 2, 0)
    assert first(NeighborLoader(Data(x=torch.ones(3, 1)), [2], [2])).n_id.tolist() == [2]


def test_graphsage_on_cora_matches_full_batch_training(data, monkeypatch):
    monkeypatch.setattr(graphsage, "DATA", data)
    cora = graphsage.read_cora(0)
    sampled, whole = (graphsage.trained(cora, 0, 20, fanout) for fanout in ([25, 10], None))
    assert sampled > max(whole - 2.5, 83)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"worker_init_fn": print}, "worker_init_fn is for worker processes"),
        ({"timeout": 3}, "timeout"),
        ({"multiprocessing_context": "spawn"}, "multiprocessing_context"),
        ({"neighbor_sampler": object()}, "neighbor_sampler"),
        ({"collate_fn": list}, "collate_fn"),
        ({"batchsize": 3}, '"batchsize" is not an argument'),
        ({"batch_size": 0}, "positive integer"),
        ({"batch_size": None}, "batch_size=None"),
        ({"num_workers": -1}, "num_workers"),
        ({"subgraph_type": "all"}, "subgraph_type"),
        ({"temporal_strategy": "first"}, "temporal_strategy"),
        ({"input_nodes": [300]}, r"input_nodes\[0\] is 300"),
        ({"input_nodes": torch.ones(5, dtype=torch.bool)}, "mask"),
        ({"input_time": TIMES}, "needs a time_attr"),
        ({"time_attr": "absent"}, "neither nodes nor edges"),
        ({"time_attr": "edge_time"}, "Pass input_time"),
        ({"time_attr": "born", "input_time": TIMES[:3]}, "300 inputs"),
        ({"time_attr": "born", "temporal_strategy": "last", "replace": True}, "nothing at random"),
        ({"weight_attr": "absent"}, "no edges have"),
        ({"num_neighbors": 5}, "num_neighbors"),
        ({"num_neighbors": {BUYS: [1]}}, "num_neighbors"),
        ({"data": (None, None)}, "a Data, a HeteroData"),
        ({"data": Data(adj_t=torch.eye(2).to_sparse(), num_nodes=2)}, "adj_t is not supported"),
        ({"data": Data(edge_index=torch.tensor([[0], [2]]), num_nodes=2)}, "there are 2 nodes"),
        ({"data": Data(x=gm.FeatureStore(np.ones(3)), num_nodes=2)}, "has 3 rows"),
        ({"data": SHOP}, "must name a node type"),
        ({"data": SHOP, "input_nodes": "shop"}, 'node type "shop"'),
        ({"data": SHOP, "input_nodes": ("tag", [7])}, '7 "tag" nodes'),
        ({"data": SHOP, "input_nodes": "user", "num_neighbors": {BUYS: [1]}}, "num_neighbors"),
        ({"edge_label_index": torch.tensor([[0], [300]])}, "is 300"),
        ({"edge_label_index": torch.zeros(3, 2).long()}, r"shape \(2, edges\)"),
        ({"edge_label": torch.ones(3)}, "900 inputs"),
        ({"edge_label": torch.ones(900), "neg_sampling": "triplet"}, "triplets"),
        ({"edge_label": None, "time_attr": "born"}, "edge_label_time"),
        ({"edge_label": None, "neg_sampling": "hard"}, "negatives"),
        ({"edge_label": None, "neg_sampling": ("binary", 1, torch.zeros(300))}, "src_weight"),
        ({"data": SHOP, "edge_label_index": None}, "must name an edge type"),
        ({"data": SHOP, "edge_label_index": ("user", "eats", "item")}, "no edges of the type"),
    ],
)
def test_what_cannot_be_honoured_is_refused(arguments, message):
    kind = LinkNeighborLoader if any("label" in name for name in arguments) else NeighborLoader
    with pytest.raises(gm.InputError, match=message):
        kind(**{"data": PLAIN, "num_neighbors": [2]} | arguments)
