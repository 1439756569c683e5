"""Serving a link model, from Python and by the commands."""

import csv
from pathlib import Path

import numpy as np
import pytest

import graphmill as gm
from tests.links.planted import as_table, communities, edge_list, knowledge

QUICK = {"dim": 16, "epochs": 3, "regularization": 0.02}


@pytest.fixture(scope="module")
def typed():
    return gm.LinkPredictor(**QUICK).fit(knowledge()[0])


@pytest.fixture(scope="module")
def shop():
    """Users and items share their ids."""
    user, item = np.random.default_rng(0).integers([[50], [30]], size=(2, 600))
    buys, follows = {"user": user, "item": item}, {"source": user, "target": (user * 7 + item) % 50}
    graph = gm.read_graph({("user", "buys", "item"): buys, ("user", "follows", "user"): follows})
    return gm.LinkPredictor(**QUICK).fit(graph), graph


@pytest.mark.kernels
@pytest.mark.parametrize("direction", ["out", "in"])
@pytest.mark.parametrize("kind", ["typed", "transe", "directed", "undirected"])
def test_recommendations_are_the_best_predictions_that_are_not_known(kind, direction, monkeypatch):
    monkeypatch.setattr("graphmill.links.ranking._WIDEST_TILE", 50)
    graph = communities(kind == "directed") if "directed" in kind else knowledge()[0]
    model = gm.LinkPredictor(method="transe" if kind == "transe" else "complex", **QUICK).fit(graph)
    edge_type, order = "after" if graph.edge_types else None, 1 if direction == "out" else -1
    known = {edge[::order] for edge in edge_list(graph)}
    known |= set() if graph.directed else {edge[::-1] for edge in known}
    lists = model.recommend([0, 7, 0], 1000, edge_type, direction=direction)
    for node, found in zip([0, 7, 0], lists, strict=True):
        others = [n for n in graph.ids.tolist() if n != node and (node, edge_type, n) not in known]
        expected = dict(
            zip(others, model.predict(*(node, others)[::order], edge_type), strict=True)
        )
        assert dict(found) == pytest.approx(expected, abs=1e-4)
        assert [score for _, score in found] == sorted(dict(found).values(), reverse=True)
        best = model.recommend(node, 3, edge_type, direction=direction)
        assert [id for id, _ in best] == [id for id, _ in found[:3]]


def test_the_edge_type_tells_node_types_apart(shop):
    model, graph = shop
    bought = set(
        graph.ids[
            [n for n in graph.neighbors(graph.index_of(3, "user")) if n in graph.node_types["item"]]
        ]
    )
    assert {id for id, _ in model.recommend(3, 99, "buys")} == set(range(30)) - bought
    table = model.recommendation_table(k=2, edge_type=("user", "buys", "item"), direction="in")
    assert table["target"].to_pylist() == np.repeat(range(30), 2).tolist()
    assert set(table["source_type"].to_pylist()) == {"user"}
    user, item = (
        model.vectors[model.index_of(3, kind)].view(np.complex64) for kind in ("user", "item")
    )
    relation = model.relation_vectors[model.edge_types.index(("user", "buys", "item"))]
    expected = (user * relation.view(np.complex64) * item.conj()).real.sum()
    assert model.predict(3, 3, "buys") == pytest.approx(expected, abs=1e-5)
    with pytest.raises(gm.InputError, match='There is no item "45"'):
        model.predict(3, 45, "buys")
    with pytest.raises(gm.InputError, match="direction='in'"):
        model.recommend(3, edge_type="buys", node_type="item")


def test_a_bipartite_graph_recommends_across():
    user, item = np.random.default_rng(0).integers([[50], [30]], size=(2, 600))
    model = gm.LinkPredictor(**QUICK).fit(
        {"user": [f"u{u}" for u in user], "item": [f"i{i}" for i in item]}, bipartite=True
    )
    assert {id[0] for id, _ in model.recommend("u3", 99)} == {"i"}
    assert {id[0] for id, _ in model.recommend("i3", 99)} == {"u"}
    assert model.predict("u3", "i4") == pytest.approx(model.predict("i4", "u3"))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda m: m.predict(0, 1), 'needs edge_type, such as "after", "near"'),
        (lambda m: m.predict(0, 1, "nera"), 'no edge type "nera".*like "near"'),
        (lambda m: m.predict(0, [1, 999], "near"), 'no node "999"'),
        (lambda m: m.predict([0, 1], [1, 2, 3], "near"), "2 sources, 3 targets"),
        (lambda m: m.recommend(999, edge_type="near"), 'no node "999"'),
        (lambda m: m.recommend(0, 0, "near"), "above 0"),
        (lambda m: m.recommend(0, 1, "near", direction="up"), "out or in"),
        (lambda m: gm.evaluate(m, edges=[(0, 1)]), "its own evaluate"),
    ],
)
def test_errors_say_what_to_do(typed, call, message):
    with pytest.raises(gm.InputError, match=message):
        call(typed)


def test_a_saved_model_gives_the_same(tmp_path):
    time = np.arange(3000)
    source, target = np.random.default_rng(0).integers(200, size=(2, 3000))
    model = gm.LinkPredictor(**QUICK).fit(
        gm.Graph.from_edges(source, target, directed=True, time=time)
    )
    model.save(tmp_path)
    opened = gm.load(tmp_path, verify=True)
    assert opened.recommend(5, direction="in") == model.recommend(5, direction="in")
    assert opened.scores == model.scores and opened.most_similar(5) == model.most_similar(5)


def test_the_commands_train_and_serve(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    train, test = knowledge()
    rows = {
        "train": edge_list(train),
        "test": [*zip(*test.values(), strict=True), (0, "near", 999)],
    }
    for name, edges in rows.items():
        Path(f"{name}.txt").write_text("".join(f"n{s}\t{kind}\tn{t}\n" for s, kind, t in edges))
    ran = cli("links", "train.txt", "--test", "test.txt", "-o", "m", "--dim", 32, "--json").json
    assert ran["test_mrr"] > 0.9 and ran["test_unknown_edges"] == 1 and ran["training_seconds"] > 0
    model = gm.load("m")
    assert cli("evaluate", "m", "test.txt", "--json").json["mrr"] == ran["test_mrr"]
    assert "commonest answers: 0.0" in cli("evaluate", "m", "test.txt", "--known", "train.txt").out

    said = cli("predict", "m", "test.txt", "-o", "scores.csv").out
    assert f"1 of {len(rows['test'])} pairs have an unknown node or type" in said
    *known, unknown = csv.DictReader(Path("scores.csv").read_text().splitlines())
    table = as_table([(row["source"], row["type"], row["target"]) for row in known])
    expected = model.predict(table["source"], table["target"], table["type"])
    np.testing.assert_allclose([float(row["prediction"]) for row in known], expected, rtol=1e-5)
    assert (unknown["target"], unknown["prediction"]) == ("n999", "")

    shown = cli("recommend", "m", "n1", "--edge-type", "after", "--direction", "in", "-k", 2).out
    assert shown.split()[::2] == [id for id, _ in model.recommend("n1", 2, "after", direction="in")]
    cli("recommend", "m", "--all", "--edge-type", "near", "-k", 2, "-o", "new.csv")
    assert gm.read_graph("new.csv").num_edges == 2 * len(model)
    assert "only to a recommender" in cli("recommend", "m", "n1", "--min-support", 2, status=2).err

    assert cli("similar", "m", "n0", "-k", 1).out.split()[0] == model.most_similar("n0")[0][0]
    cli("export", "m", "-o", "v.parquet")
    np.testing.assert_array_equal(gm.read_vectors("v.parquet").vectors, model.vectors)
    cli("report", "m", "-o", "page.html", "--layout", "pca")
    assert "commonest" in Path("page.html").read_text()
    assert cli("info", "m", "--json").json["edge_types"] == 2


def test_an_undirected_edge_type_names_its_own_ends():
    user, item = np.random.default_rng(0).integers([[50], [30]], size=(2, 600))
    edges = {("item", "like", "item"): (item, user % 30), ("user", "buys", "item"): (user, item)}
    model = gm.LinkPredictor(**QUICK).fit(gm.read_graph(edges, directed=False))
    assert model.predict(3, 7, "buys") == model.predict(3, 7, "buys", node_type=("user", "item"))
    assert model.predict(3, 7, "buys") != model.predict(7, 3, "buys")
