import numpy as np
import pytest
from scipy.stats import chisquare
from sklearn.metrics import roc_auc_score

import graphmill as gm
from graphmill.graph.pair_keys import is_among, pair_keys
from graphmill.ids.id_map import IdMap
from graphmill.scoring.unlinked import draw_unlinked


def arcs(graph):
    rows = graph.outgoing()
    columns = [rows.rows(), rows.indices, rows.weight, rows.time, rows.edge_type]
    return sorted(zip(*(each.tolist() for each in columns if each is not None), strict=True))


def pairs(graph):
    return {frozenset(arc[:2]) for arc in arcs(graph)}


@pytest.mark.parametrize("directed", [False, True])
@pytest.mark.parametrize("timed", [False, True])
def test_a_split_shares_out_every_edge_and_leaks_no_pair(directed, timed):
    random = np.random.default_rng(0)
    ends = (random.random((2, 900)) ** 2 * 120).astype(int)
    columns = {"time": np.arange(900), "edge_type": random.integers(0, 3, 900)} if timed else {}
    graph = gm.Graph.from_edges(*ends, directed=directed, weight=np.ones(900) * timed, **columns)
    train, test = gm.split_edges(graph, 0.3, seed=1)
    assert sorted(arcs(train) + arcs(test)) == arcs(graph)
    assert train.num_edges + test.num_edges == graph.num_edges
    assert not pairs(train) & pairs(test)
    linked = {pair for pair in pairs(graph) if len(pair) == 2}
    assert pairs(test) <= linked
    assert len(pairs(test)) == round(0.3 * len(linked))
    assert set().union(*(pairs(train) & linked)) == set().union(*linked)
    assert arcs(gm.split_edges(graph, 0.3, seed=1, threads=3)[1]) == arcs(test)
    assert arcs(gm.split_edges(graph, 0.3, seed=2)[1]) != arcs(test)


def test_a_graph_too_thin_to_split_says_so():
    with pytest.raises(gm.InputError, match="No edge can be held out"):
        gm.split_edges(gm.Graph.from_edges([0, 0, 0], [1, 2, 3], directed=False))
    with pytest.warns(gm.GraphmillWarning, match="only 1 were held out"):
        gm.split_edges(gm.Graph.from_edges([0, 1, 2], [1, 2, 0], directed=False), 0.9)


def test_negatives_are_uniform_over_unlinked_pairs_of_the_same_types():
    linked = pair_keys(np.array([0, 1]), np.array([3, 5]), 7)
    drawn = draw_unlinked(
        np.tile([[0], [3]], 5000),
        lambda pairs, _: is_among(pair_keys(*pairs, 7), linked),
        np.array([0, 3, 7]),
        seed=0,
    )
    found, counts = np.unique(drawn, axis=1, return_counts=True)
    expected = {(a, b) for a in range(3) for b in range(3, 7)} - {(0, 3), (1, 5)}
    assert set(map(tuple, found.T.tolist())) == expected
    assert chisquare(counts).pvalue > 1e-3


def test_a_complete_graph_has_no_negatives():
    emb = gm.Embedding([0, 1, 2], np.eye(3))
    with pytest.raises(gm.InputError, match="no unlinked pairs"):
        gm.evaluate(emb, edges=gm.Graph.from_edges([0, 1, 2], [1, 2, 0], directed=False))


@pytest.mark.parametrize("similarity", ["cosine", "dot"])
def test_scores_on_given_negatives_equal_a_direct_computation(tmp_path, similarity):
    vectors = np.random.default_rng(0).normal(size=(60, 5)).astype(np.float32)
    emb = gm.Embedding([f"n{i}" for i in range(60)], vectors)
    for name, step in (("edges", 1), ("negatives", 7)):
        (tmp_path / name).write_text("".join(f"n{i} n{i + step}\n" for i in range(50)))
    files = {name: tmp_path / name for name in ("edges", "negatives")}
    scores = gm.evaluate(emb, **files, similarity=similarity, hits=[5])
    if similarity == "cosine":
        vectors = vectors / np.linalg.norm(vectors, axis=1, keepdims=True)
    high, low = ((vectors[:50] * vectors[step : 50 + step]).sum(axis=1) for step in (1, 7))
    assert scores == pytest.approx(
        {
            "auc": roc_auc_score([1] * 50 + [0] * 50, [*high, *low]),
            "hits_at_5": np.mean(high > np.sort(low)[-5]),
            "edges": 50,
            "negatives": 50,
        }
    )


def test_training_edges_are_not_drawn_as_negatives_and_leaks_are_reported():
    group = np.arange(40) // 10
    graph = gm.Graph.from_edges(*np.nonzero(np.triu(group[:, None] == group, 1)), directed=False)
    emb, (train, test) = gm.Embedding(range(40), np.eye(4)[group]), gm.split_edges(graph, 0.3)
    assert gm.evaluate(emb, edges=test, graph=train)["auc"] == 1
    assert gm.evaluate(emb, edges=test)["auc"] < 1
    with pytest.warns(gm.GraphmillWarning, match="54 of the 54 held-out edges are in graph too"):
        gm.evaluate(emb, edges=test, graph=graph)


def test_an_edge_file_is_matched_column_by_column_to_two_node_types(tmp_path):
    ids = IdMap.joined({"user": IdMap(3), "item": IdMap(3)})
    emb = gm.Embedding(ids, np.eye(3, dtype=np.float32)[[0, 1, 2, 2, 0, 1]])
    (tmp_path / "edges").write_text("0,1\n1,2\n2,0\n2,9\n")
    with pytest.warns(gm.GraphmillWarning, match='1 of the 4 held-out edges .* "9"'):
        scores = gm.evaluate(emb, edges=tmp_path / "edges")
    assert (scores["auc"], scores["edges"]) == (1, 3)


@pytest.mark.parametrize("header", ["", "source,target,label\n"])
def test_pairs_marked_zero_are_the_negatives_not_edges(tmp_path, header):
    emb = gm.Embedding(list("abcd"), np.eye(2)[[0, 0, 1, 1]])
    (tmp_path / "pairs").write_text(header + "a,b,1\nc,d,1\na,c,0\nb,d,0\nd,a,0\n")
    scores = gm.evaluate(emb, edges=tmp_path / "pairs")
    assert (scores["auc"], scores["edges"], scores["negatives"]) == (1, 2, 3)


def test_a_bipartite_split_is_matched_by_node_type():
    users, items = np.nonzero(np.arange(12)[:, None] % 2 == np.arange(12) % 2)
    sizes = {"user": 12, "item": 12}
    graph = gm.Graph.from_edges(users, items + 12, directed=False, num_nodes=sizes)
    emb = gm.Embedding(graph.id_map, np.eye(2, dtype=np.float32)[np.arange(24) % 2])
    train, test = gm.split_edges(graph, 0.5)
    assert gm.evaluate(emb, edges=test, graph=train)["auc"] == 1


def test_a_file_of_self_loops_has_nothing_to_predict():
    with pytest.raises(gm.InputError, match="no held-out edges between two nodes"):
        gm.evaluate(gm.Embedding([0, 1], np.eye(2)), edges={"source": [1], "target": [1]})


QUICK = gm.DeepWalk(dim=8, walks_per_node=2, walk_length=10)


@pytest.fixture
def split():
    graph = gm.read_graph(tuple(np.random.default_rng(0).integers(0, 100, (2, 600)) * 3))
    return graph, *gm.split_edges(graph)


@pytest.mark.parametrize("trainer", [QUICK, gm.LINE(dim=8, samples=20_000)])
def test_a_model_that_has_seen_the_held_out_edges_says_so(split, trainer, tmp_path):
    whole, train, test = split
    trainer.fit(whole, save_to=tmp_path)
    count = f"{test.num_edges} of the {test.num_edges} held-out edges were trained on"
    with pytest.warns(gm.GraphmillWarning, match=f"seen other edges than those of graph.*{count}"):
        gm.evaluate(gm.load(tmp_path), edges=test, graph=train)
    with pytest.warns(gm.GraphmillWarning, match=f"seen held-out edges.*{count}"):
        gm.evaluate(gm.load(tmp_path), edges=test)


def test_the_same_edges_in_another_form_are_no_leak(split, tmp_path):
    _, train, test = split
    ends = [train.ids[list(arc)].tolist() for arc in reversed(arcs(train)) if arc[0] > arc[1]]
    (path := tmp_path / "train.csv").write_text("".join(f"{a},{b},2\n" for a, b in ends * 2))
    forms = [train, gm.read_graph(path, directed=True, keep_repeats=True)]
    for model in (QUICK.fit(train), QUICK.fit(gm.read_graph(path, keep_repeats=True))):
        scores = [gm.evaluate(model, edges=test, graph=graph) for graph in (*forms, path)]
        assert scores[0] == scores[1] == scores[2]
        gm.evaluate(model, edges=test)


def test_a_warm_start_inherits_the_edges_that_were_seen(split):
    whole, train, test = split
    with pytest.warns(gm.GraphmillWarning, match="held-out edges were trained on"):
        gm.evaluate(QUICK.fit(train, init=QUICK.fit(whole)), edges=test, graph=train)
    older = QUICK.fit(gm.read_graph(train.ids[np.array(arcs(train)[-200:])]))
    assert len(older) < train.num_nodes
    gm.evaluate(QUICK.fit(train, init=older), edges=test, graph=train)
    newer = QUICK.fit(gm.read_graph(([0, 1], [1, 2])), init=QUICK.fit(train))
    with pytest.warns(gm.GraphmillWarning, match='such as "0" to "1". If any are held out'):
        gm.evaluate(newer, edges=test, graph=train)


def test_a_large_graph_is_recorded_by_a_sample_that_still_shows_a_leak(split, monkeypatch):
    monkeypatch.setattr("graphmill.graph.pair_keys._FEWEST_SAMPLED", 1)
    whole, train, test = split
    model = QUICK.fit(train, init=QUICK.fit(whole))
    assert len(model.extras.edges) <= len(model)
    with pytest.warns(gm.GraphmillWarning, match="were trained on"):
        gm.evaluate(model, edges=test, graph=train)


def test_nodes_without_edges_make_no_easy_negatives():
    ends = np.random.default_rng(0).integers(0, 100, (2, 600))
    train, test = gm.split_edges(gm.Graph.from_edges(*ends, directed=False, num_nodes=1000))
    model = QUICK.fit(train)
    wanted = gm.evaluate(gm.Embedding(range(100), model.vectors[:100]), edges=test, graph=train)
    assert gm.evaluate(model, edges=test, graph=train) == wanted
    with pytest.warns(gm.GraphmillWarning, match='1 of the .* "500" were never trained'):
        more = np.array([*arcs(test), (0, 500)])
        assert gm.evaluate(model, edges=more, graph=train) == wanted


def test_swapped_edges_and_graph_are_pointed_out(split):
    _, train, test = split
    with pytest.warns(gm.GraphmillWarning, match="too high. Are they swapped"):
        gm.evaluate(QUICK.fit(train), edges=train, graph=test)
