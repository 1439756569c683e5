"""What `LinkPredictor` learns, and how it decides when to stop."""

import signal

import numpy as np
import pytest

import graphmill as gm
from graphmill.links.edges import LinkData
from graphmill.links.job import LinkJob
from graphmill.links.schedule import LinkSchedule
from graphmill.links.settings import METHODS, LinkSettings
from graphmill.links.tuning import _climbed
from tests.links.planted import as_table, communities, edge_list, knowledge


@pytest.mark.parametrize("method", METHODS)
def test_each_method_finds_the_planted_links(method):
    train, test = knowledge()
    scores = gm.LinkPredictor(method=method, dim=32).fit(train, test).scores
    # DistMult cannot tell the two ends of "after" apart, nor TransE a node from those near it.
    assert scores["test_mrr"] > {"distmult": 0.6, "transe": 0.4}.get(method, 0.95)
    assert scores["test_commonest_mrr"] < 0.1 and scores["test_auc"] > 0.95


@pytest.mark.parametrize("directed", [False, True])
def test_a_plain_graph_beats_both_heuristics(directed):
    train, test = gm.split_edges(communities(directed, 1200, 6000))
    scores = gm.LinkPredictor(dim=16).fit(train, test).scores
    for part in ("test", "validation"):
        best = max(scores[f"{part}_degree_product_auc"], scores[f"{part}_adamic_adar_auc"])
        assert scores[f"{part}_auc"] > best


def test_the_test_edges_change_nothing():
    train, test = gm.split_edges(communities())
    trainer = gm.LinkPredictor(dim=16, epochs=4, deterministic=True)
    with_test, without = trainer.fit(train, test), trainer.fit(train)
    np.testing.assert_array_equal(with_test.predict(0, range(400)), without.predict(0, range(400)))


@pytest.mark.parametrize("directed", [False, True])
def test_validation_edges_are_never_examples_and_spare_every_node(directed):
    source, target = np.random.default_rng(0).integers(600, size=(2, 1200)).repeat(2, axis=1)
    graph = gm.Graph.from_edges(source, target, directed=directed, keep_repeats=True)
    data = LinkData.of(graph, LinkSettings(validation=0.2))
    held = {tuple(edge) for edge in data.validation[:, ::2].tolist()}
    examples = {tuple(row) for row in data.examples(0, 0)[:, :2].tolist()}
    assert len(held) > 200 and not held & examples
    assert not {edge[::-1] for edge in held} & examples
    others = {(s, t) for s, _, t in edge_list(graph) if s != t and (t, s) not in held}
    assert held | examples == others | held
    assert directed or {node for edge in examples for node in edge} == set(
        np.flatnonzero(data.linked)
    )


def test_training_closes_once_the_validation_mrr_stalls():
    schedule = LinkSchedule(60, 2, True, [0.1, 0.3, 0.4, 0.39])
    assert schedule.closing == range(40, 60) and schedule.rate(4) == 1
    schedule.scores.append(0.401)
    assert schedule.closing == range(5, 8) and schedule.rate(6.5) == 0.5
    assert LinkSchedule(9, 2, False).closing == range(4, 9)
    history = gm.LinkPredictor(dim=16, regularization=0.01).fit(knowledge()[0]).history
    assert len(history) < 30 and "validation_mrr" in history[0].keys() - history[-1].keys()


def test_the_penalty_is_chosen_by_the_data():
    random = np.random.default_rng(0)
    source = random.integers(2000, size=3000)
    sparse = gm.Graph.from_edges(
        source, source // 10 * 10 + random.integers(10, size=3000), directed=False
    )
    dense = gm.read_graph([(a, b) for a in range(150) for b in range(a) if (a * b + a + b) % 7 < 3])
    chosen = [
        gm.LinkPredictor(dim=32, epochs=12, deterministic=True).fit(x).settings["regularization"]
        for x in (sparse, dense)
    ]
    assert chosen[0] >= 0.1 and chosen[1] <= 0.05


def test_heavier_edges_count_for_more():
    """Everyone likes all of 40 items, and the first 20 far more."""
    user, item = np.divmod(np.arange(100 * 40), 40)
    edges = {"source": user, "target": 100 + item, "type": user % 2}
    graph = gm.read_graph(edges | {"weight": np.where(item < 20, 50.0, 1.0)})
    for weighted, low, high in ((True, 1, 5), (False, -0.3, 0.3)):
        model = gm.LinkPredictor(dim=8, regularization=0.01, weighted=weighted).fit(graph)
        scores = model.predict(0, 100 + np.arange(40), 0)
        assert low < scores[:20].mean() - scores[20:].mean() < high
    with pytest.raises(gm.InputError, match="weighted=False"):
        gm.LinkPredictor().fit(gm.read_graph(edges | {"weight": item - 1.0}))


def test_a_timed_graph_learns_who_is_active_now():
    """The active nodes are a window that moves along the ids."""
    random, time = np.random.default_rng(0), np.arange(6000)
    source, target = random.permutation(400)[time // 20 + random.integers(100, size=(2, 6000))]
    graph = gm.Graph.from_edges(source, target, directed=True, time=time)
    scores = gm.LinkPredictor(dim=16).fit(*gm.split_edges(graph, 0.03, by="time")).scores
    assert scores["test_auc"] > 0.9 > scores["test_degree_product_auc"]


def test_a_timed_graph_also_finds_the_links_that_are_missing_from_its_past(tmp_path, cli):
    random, time = np.random.default_rng(0), np.arange(6000)
    ends = random.permutation(400)[time // 20 + random.integers(100, size=(2, 6000))]
    rows = np.column_stack([*ends, time + 1_600_000_000])
    np.savetxt(tmp_path / "all.csv", rows, "%d", ",", header="source,target,time", comments="")
    cli("split", tmp_path / "all.csv", "-o", tmp_path / "split")
    model = gm.LinkPredictor(dim=16).fit(tmp_path / "split/train.csv", tmp_path / "split/test.csv")
    model.save(tmp_path / "model")
    scores = gm.load(tmp_path / "model").evaluate(gm.load(tmp_path / "split/test"))
    assert scores["auc"] == pytest.approx(model.scores["test_auc"])
    assert scores["auc"] > 0.75 > scores["degree_product_auc"]


def test_only_new_edges_within_the_training_period_count_as_past():
    random, time = np.random.default_rng(0), np.arange(6000) + 10_000
    source, target = random.permutation(900)[time // 20 + random.integers(100, size=(2, 6000))]
    rows = {"source": source, "target": target, "time": time}
    model = gm.LinkPredictor(dim=16).fit({name: values[:5800] for name, values in rows.items()})
    later = {name: values[5800:] for name, values in rows.items()}
    for same in (rows, later | {"time": later["time"] // 1000}):  # a snapshot; another unit
        assert model.evaluate(same)["auc"] == pytest.approx(model.evaluate(later)["auc"], abs=0.01)


def test_an_epochs_sweeps_take_each_edge_once():
    graph = gm.generate_graph(300, 5000)
    data = LinkData.of(graph, LinkSettings())
    whole, parts = data.examples(0, 2), [data.examples(0, 2, part, 3) for part in range(3)]
    assert sorted(np.vstack(parts).tolist()) == sorted(whole.tolist())
    assert min(map(len, parts)) > len(whole) / 4


def test_a_warm_start_learns_new_nodes_and_types_and_keeps_the_old_edges():
    train, test = knowledge()
    older = gm.LinkPredictor(dim=32, deterministic=True).fit(train)
    news = [("new", "near", n) for n in (0, 2, 4, 6, 8)] + [
        (0, "owns", "thing"),
        (2, "owns", "thing"),
    ]
    newer = gm.LinkPredictor(deterministic=True).fit(
        as_table([(str(s), r, str(t)) for s, r, t in news]), init=older
    )
    assert newer.edge_types == ("after", "near", "owns") and len(newer) == len(older) + 2
    assert {id for id, _ in newer.recommend("new", 5, "near")} == {"10", "12", "14", "16", "18"}
    assert newer.evaluate(test)["mrr"] > older.evaluate(test)["mrr"] - 0.03
    np.testing.assert_array_equal(newer[range(20, 160)], older[range(20, 160)])


@pytest.mark.parametrize(
    ("settings", "edges", "message"),
    [
        ({"dim": 7}, [(0, 1)], "Make it even"),
        ({"method": "transe"}, [(0, 1)], "needs edges with a direction"),
        ({}, [(1, 1)], "no edge between two nodes"),
        ({"memory": "much"}, [(0, 1)], "must be a size"),
    ],
)
def test_refusals(settings, edges, message):
    with pytest.raises(gm.InputError, match=message):
        gm.LinkPredictor(**settings).fit(edges)


@pytest.mark.kernels
@pytest.mark.parametrize(
    "edges", [[(0, 1)], [(0, n) for n in range(1, 900)], [("a", "r", "a"), ("a", "s", "b")]]
)
def test_tiny_and_lopsided_graphs_train(edges):
    model = gm.LinkPredictor(dim=2, epochs=3).fit(edges)
    assert np.isfinite(model.predict(edges[0][0], model.ids, *model.edge_types[:1])).all()


def test_umls_reaches_its_published_mrr(data, tmp_path):
    import tarfile

    with tarfile.open(data / "umls" / "umls.tar.gz") as archive:
        archive.extractall(tmp_path, filter="data")
    train, valid, test = (tmp_path / f"{name}.txt" for name in ("train", "valid", "test"))
    assert gm.LinkPredictor().fit(train, test, known=valid).scores["test_mrr"] > 0.92


def test_listing_both_directions_does_not_teach_the_model_to_copy():
    train, test = gm.split_edges(communities(False, 1200, 6000))
    rows, trainer = train.outgoing(), gm.LinkPredictor(dim=16, deterministic=True)
    both_ways = gm.Graph.from_edges(rows.rows(), rows.indices, directed=True, num_nodes=1200)
    pairs = [edge[::2] for edge in edge_list(test)]
    scores = [trainer.fit(graph, pairs).scores for graph in (train, both_ways)]
    assert scores[1]["test_auc"] > scores[0]["test_auc"] - 0.02
    with pytest.raises(gm.InputError, match="directed=True"):
        trainer.fit(both_ways, test)


def test_a_few_new_nodes_leave_a_plain_model_as_good():
    train, test = gm.split_edges(communities(False, 1200, 6000))
    older = gm.LinkPredictor(dim=16, deterministic=True).fit(train, test)
    news = [(2000 + n, 40 * n + step) for n in range(30) for step in range(3)]
    newer = gm.LinkPredictor(deterministic=True).fit(news, test, init=older)
    assert len(newer.history) < 8 and newer.scores["test_mrr"] > 0.9 * older.scores["test_mrr"]
    assert {id // 40 for id, _ in newer.recommend(2005, 3)} == {5}


def test_an_update_of_a_timed_model_follows_the_latest_activity():
    random, time = np.random.default_rng(0), np.arange(6200)
    source, target = random.permutation(420)[time // 20 + random.integers(100, size=(2, 6200))]
    rows = {"source": source, "target": target, "time": time}
    old, news, test = (
        {name: values[part] for name, values in rows.items()}
        for part in (slice(4500), slice(4500, 6000), slice(6000, None))
    )
    older = gm.LinkPredictor(dim=16, regularization=0.05).fit(old)
    newer = gm.LinkPredictor().fit(news, test, init=older)
    assert newer.scores["test_auc"] > 0.9 > newer.scores["test_degree_product_auc"]


@pytest.mark.parametrize(
    ("peak", "margin", "chosen"),
    [(0.4, 0, 0.4), (0.0125, 0, 0.0125), (0.025, 2, 0.05), (99, 0, 1.6)],
)
def test_a_large_graphs_penalty_climbs_to_the_peak(peak, margin, chosen):
    assert _climbed(lambda penalty: -(np.log2(penalty / peak) ** 2), 0.05, margin) == chosen


def test_a_stop_among_the_closing_epochs_changes_nothing(tmp_path, monkeypatch):
    trainer, graph = (
        gm.LinkPredictor(dim=8, regularization=0.01, deterministic=True),
        knowledge()[0],
    )
    unbroken, train = trainer.fit(graph), LinkJob.train

    def stopping(job, epoch, chunks):
        if epoch == len(unbroken.history) - 2:
            monkeypatch.undo()
            signal.raise_signal(signal.SIGINT)
        return train(job, epoch, chunks)

    monkeypatch.setattr(LinkJob, "train", stopping)
    with pytest.raises(KeyboardInterrupt):
        trainer.fit(graph, checkpoint=tmp_path)
    resumed = trainer.fit(graph, checkpoint=tmp_path, resume=True)
    np.testing.assert_array_equal(resumed.vectors, unbroken.vectors)
