"""Ranks, baselines and AUC, against plain NumPy and NetworkX."""

from collections import Counter

import networkx as nx
import numpy as np
import pytest

import graphmill as gm
from graphmill.graph.csr import row_spans
from graphmill.links import ranking
from graphmill.links.settings import METHODS
from graphmill.scoring.adjacency import Adjacency
from tests.links.planted import as_table, communities, edge_list, knowledge, ranks_by

QUICK = {"dim": 16, "epochs": 2, "regularization": 0.02}


@pytest.fixture(autouse=True)
def small_tiles(monkeypatch):
    monkeypatch.setattr(ranking, "_WIDEST_TILE", 37)
    monkeypatch.setattr(ranking, "_QUERIES_PER_TASK", 20)


def formula(model, method):
    def score(sources, kind, targets):
        s, t = model[sources].astype(float), model[targets].astype(float)
        r = model.relation_vectors[model.edge_types.index(kind)].astype(float)
        if method in ("complex", "rotate"):
            s, r, t = (x.view(complex) for x in (s, r, t))
        if method in ("complex", "distmult"):
            return (s * r * t.conj()).real.sum(axis=1)
        return -(abs((s + r if method == "transe" else s * r) - t) ** 2).sum(axis=1) / 2

    return score


@pytest.mark.kernels
@pytest.mark.parametrize("method", METHODS)
def test_typed_scores_equal_a_numpy_ranking(method):
    train, table = knowledge()
    rows = list(zip(*table.values(), strict=True))
    test, more, unknown = rows[::9], rows[1::2], [(0, "near", 999), (0, "beside", 1)]
    model = gm.LinkPredictor(method=method, **QUICK).fit(train)
    scores = model.evaluate(as_table(test + unknown * 3 + edge_list(train)[:3]), as_table(more))
    assert [scores[x] for x in ("edges", "unknown_edges", "seen_edges")] == [len(test) + 2, 2, 3]

    known, everyone = edge_list(train) + more, lambda _: model.ids.tolist()
    ranks, share = (
        ranks_by(formula(model, method), test, known, everyone),
        len(test) / (len(test) + 2),
    )
    assert scores["mrr_known"] == pytest.approx(np.mean(1 / ranks), abs=1e-3)
    assert scores["mrr"] == pytest.approx(np.mean(1 / ranks) * share, abs=1e-3)
    assert scores["hits_at_3"] == pytest.approx(np.mean(ranks <= 3) * share, abs=0.01)
    sources, kinds, targets = zip(*test, strict=True)
    expected = [formula(model, method)([s], kind, [t])[0] for s, kind, t in test]
    np.testing.assert_allclose(model.predict(sources, targets, kinds), expected, atol=1e-5)

    arriving = Counter(edge[1:] for edge in edge_list(train))
    leaving = Counter(edge[:2] for edge in edge_list(train))

    def commonest(sources, kind, targets):
        return [leaving[s, kind] + arriving[kind, t] for s, t in zip(sources, targets, strict=True)]

    theirs = np.mean(1 / ranks_by(commonest, test, known, everyone))
    assert scores["commonest_mrr"] == pytest.approx(theirs * share)


@pytest.mark.kernels
@pytest.mark.parametrize("directed", [False, True])
def test_plain_scores_and_baselines_equal_a_numpy_ranking(directed):
    train, held_out = gm.split_edges(communities(directed, 120, 900), 0.15)
    model, test, known = gm.LinkPredictor(**QUICK).fit(train), edge_list(held_out), edge_list(train)
    scores, network = model.evaluate(held_out), nx.Graph((s, t) for s, _, t in known if s != t)
    network.add_nodes_from(range(120))
    out, into = train.outgoing().degrees(), train.incoming().degrees()
    scorers = {
        "": lambda s, _, t: model.predict(s, t),
        "degree_product_": lambda s, _, t: out[s] * into[t],
        "adamic_adar_": lambda s, _, t: [
            round(x, 5) for *_, x in nx.adamic_adar_index(network, [*zip(s, t, strict=True)])
        ],
    }
    either_way = known + [edge[::-1] for edge in known]  # the split is by pairs
    for name, score in scorers.items():
        ranks = ranks_by(score, test, either_way, lambda _: range(120), directed, with_anchor=False)
        assert scores[f"{name}mrr"] == pytest.approx(np.mean(1 / ranks), abs=2e-3)
    # Where replies are held out, the other unanswered edges are rivals. One stray changes nothing.
    replies = [edge[::-1] for edge in known if edge[::-1] not in known]
    for count, filtered in ((1, either_way), (20, known)) if directed else ():
        mixed = edge_list(held_out) + replies[:count]
        ranks = ranks_by(scorers[""], mixed, filtered, lambda _: range(120), with_anchor=False)
        mrr = model.evaluate([edge[::2] for edge in mixed])["mrr"]
        assert mrr == pytest.approx(np.mean(1 / ranks), abs=1e-3)


@pytest.mark.kernels
def test_overlap_ignores_direction_repeats_and_self_loops():
    source, target = np.random.default_rng(0).integers(30, size=(2, 200))
    graph = gm.Graph.from_edges(source, target, directed=True, keep_repeats=True, num_nodes=31)
    network = nx.Graph((s, t) for s, t in zip(source, target, strict=True) if s != t)
    network.add_nodes_from(range(31))
    pairs = [(a, b) for a in range(31) for b in range(31) if a != b]
    expected = np.column_stack([
        [len(list(nx.common_neighbors(network, *pair))) for pair in pairs],
        [x for *_, x in nx.adamic_adar_index(network, pairs)],
        [x for *_, x in nx.resource_allocation_index(network, pairs)],
    ])  # fmt: skip
    adjacency, (first, second) = Adjacency(graph), np.array(pairs).T
    np.testing.assert_allclose(adjacency.overlap(first, second), expected, rtol=1e-5)
    runs = [adjacency.overlap_with(np.arange(31), *run) for run in ((0, 9), (9, 22))]
    np.testing.assert_allclose(np.hstack(runs)[first, second], expected, rtol=1e-5)


@pytest.mark.kernels
def test_only_a_graph_with_many_even_cycles_and_no_odd_one_has_sides(monkeypatch):
    monkeypatch.setattr("graphmill.scoring.adjacency.row_spans", lambda rows: row_spans(rows, 7))

    def colours(network):
        ends = np.array(nx.convert_node_labels_to_integers(network).edges).T
        return Adjacency(gm.Graph.from_edges(*ends, directed=True)).colours

    grid = nx.convert_node_labels_to_integers(nx.grid_2d_graph(6, 6))
    expected = 1 - 2 * np.array([nx.bipartite.color(grid)[node] for node in grid])
    assert abs(colours(grid) @ expected) == 36
    grid.add_edges_from([(3, 3), (36, 37)])
    assert np.flatnonzero(colours(grid) == 0).tolist() == [36, 37]
    grid.add_edge(0, 35)
    assert colours(grid) is None and colours(nx.balanced_tree(3, 4)) is None


@pytest.mark.parametrize("mark", [int, bool])
def test_pairs_marked_zero_are_the_negatives(mark):
    from sklearn.metrics import roc_auc_score

    train, held_out = gm.split_edges(communities())
    model, edges = gm.LinkPredictor(**QUICK).fit(train), [edge[::2] for edge in edge_list(held_out)]
    others = [(a, 399 - a) for a in range(150)]
    sources, targets = map(list, zip(*edges, *others, strict=True))
    label = [mark(1)] * len(edges) + [mark(0)] * len(others)
    scores = model.evaluate({"source": sources, "target": targets, "label": label})
    assert scores["auc"] == pytest.approx(roc_auc_score(label, model.predict(sources, targets)))


def test_vectors_are_scored_beside_the_baselines():
    from sklearn.metrics import roc_auc_score

    train, held_out = gm.split_edges(communities())
    others, degrees = [(a, 399 - a) for a in range(150)], train.outgoing().degrees()
    vectors = gm.Embedding(range(400), np.random.default_rng(0).random((400, 4)))
    scores = gm.evaluate(vectors, edges=held_out, graph=train, negatives=others)
    network = nx.Graph((s, t) for s, _, t in edge_list(train) if s != t)
    pairs = [edge[::2] for edge in edge_list(held_out)] + others
    label = np.arange(len(pairs)) < held_out.num_edges
    products = [network.degree[a] * network.degree[b] for a, b in pairs]
    overlaps = [round(x, 5) for *_, x in nx.adamic_adar_index(network, pairs)]
    assert degrees.min() > 0
    assert scores["degree_product_auc"] == pytest.approx(roc_auc_score(label, products))
    assert scores["adamic_adar_auc"] == pytest.approx(roc_auc_score(label, overlaps), abs=1e-3)


@pytest.mark.parametrize(
    ("test", "message"),
    [
        ({"source": [0], "target": [1]}, "has no edge types"),
        (as_table([("x", "near", "y")]), 'lacks the node "x"'),
        (as_table([(0, "beside", 1)]), 'lacks the edge type "beside"'),
        (None, "nothing is held out"),
    ],
)
def test_a_useless_test_is_refused_before_training(test, message, monkeypatch):
    monkeypatch.delattr("graphmill.links.trainer.run_job")
    train = knowledge()[0]
    with pytest.raises(gm.InputError, match=message):
        gm.LinkPredictor().fit(train, test or train)


@pytest.mark.parametrize("line", ["{0} {1} {2}", "{0} {2} {1}"])
def test_the_models_edge_types_find_their_column_in_a_short_file(line, tmp_path):
    train, table = knowledge()
    model, first = gm.LinkPredictor(**QUICK).fit(train), next(zip(*table.values(), strict=True))
    (tmp_path / "test.txt").write_text(line.format(*first) + "\n")
    assert model.evaluate(tmp_path / "test.txt") == model.evaluate(as_table([first]))
