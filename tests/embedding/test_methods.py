"""One contract for every embedding method, on data with a planted answer; then what is special."""

import dataclasses
import gzip
import subprocess
import sys
import time

import numpy as np
import pytest

import graphmill as gm
from graphmill.evaluation.classification import classify_nodes
from tests.embedding.planted import GROUPS, METHODS, NODES, SIZE, planted, purity


@pytest.fixture(params=METHODS.values(), ids=METHODS)
def trainer(request):
    return request.param


def test_a_killed_command_resumes_in_mid_epoch(cli, tmp_path):
    graph = planted(METHODS["deepwalk"])
    graph.save(tmp_path / "graph")
    words = ["embed", tmp_path / "graph", "-o", tmp_path / "out", "--deterministic"]
    words += ["--walks-per-node", "50", "--dim", "64"]
    whole = gm.DeepWalk(walks_per_node=50, dim=64, deterministic=True).fit(graph)
    command = [sys.executable, "-m", "graphmill", *words, "--checkpoint-seconds", "0.001"]
    with subprocess.Popen(command, stderr=subprocess.DEVNULL) as process:
        while process.poll() is None and not list(tmp_path.glob("out/*/*/graphmill.json")):
            time.sleep(0.002)
        process.kill()
    assert not (tmp_path / "out" / "graphmill.json").exists()
    assert "Resuming" in cli(*words, "--resume", "--threads", 7).err
    assert np.array_equal(gm.load(tmp_path / "out").vectors, whole.vectors)


@pytest.mark.kernels
@pytest.mark.parametrize("rate", [30, 1e300])
def test_a_step_far_too_high_stops_and_saves_nothing(trainer, rate, tmp_path):
    with pytest.raises(gm.DivergedError, match="Lower learning_rate"):
        dataclasses.replace(trainer, learning_rate=rate).fit(planted(trainer), tmp_path)
    assert not list(tmp_path.iterdir())


def test_divergence_keeps_the_last_good_checkpoint(tmp_path):
    trainer = dataclasses.replace(METHODS["deepwalk"], deterministic=True)
    graph = planted(trainer)
    good = trainer.fit(graph, tmp_path)
    with pytest.raises(gm.DivergedError, match="last good checkpoint"):
        dataclasses.replace(trainer, epochs=2, learning_rate=100).fit(graph, tmp_path, resume=True)
    assert np.array_equal(trainer.fit(graph, tmp_path, resume=True).vectors, good.vectors)


def test_a_warm_start_matches_old_rows_by_id(trainer, tmp_path):
    older = trainer.fit(planted(trainer, groups=range(1, GROUPS, 2)))
    older.save(tmp_path)
    data, frozen = (
        planted(trainer),
        dataclasses.replace(trainer, learning_rate=1e-20, update_weight=1),
    )
    warm, cold = frozen.fit(data, init=tmp_path), frozen.fit(data)
    new = np.setdiff1d(warm.ids, older.ids)
    assert len(new) == NODES // 2
    np.testing.assert_allclose(warm[older.ids], older.vectors, atol=1e-6)
    np.testing.assert_allclose(warm[new], cold[new], atol=1e-6)
    if older.extras.context is not None:
        np.testing.assert_allclose(
            warm.extras.context[warm.index_of(older.ids)], older.extras.context, atol=1e-5
        )
    assert purity(trainer.fit(data, init=older)) > 0.97


def test_a_warm_start_keeps_node_types_apart_and_takes_outside_vectors(tmp_path):
    trainer = gm.DeepWalk(dim=2, learning_rate=1e-20)
    older = gm.DeepWalk(dim=2).fit(gm.read_graph(([1, 2], [1, 3]), bipartite=True))
    graph = gm.read_graph(([0, 1, 2], [1, 1, 3]), bipartite=True)
    assert np.array_equal(trainer.fit(graph, init=older).vectors[1:], older.vectors)
    plain = gm.read_graph((["1", "a"], ["a", "b"]))
    with pytest.raises(gm.InputError, match="other node types"):
        trainer.fit(plain, init=older)
    (tmp_path / "old.txt").write_text("2 2\n1 0.5 0.25\n9 1 1\n")
    assert trainer.fit(plain, init=tmp_path / "old.txt")["1"].tolist() == [0.5, 0.25]


@pytest.mark.filterwarnings("ignore:.*kept as text")
@pytest.mark.parametrize("new_item", [7, "x"])
def test_kept_ids_stay_with_their_node_types(new_item):
    trainer = gm.DeepWalk(dim=4)
    older = trainer.fit(gm.read_graph(([1, 2, 10], [1, 10, 2]), bipartite=True))
    edges = ["1", "3"], ["1", str(new_item)]
    newer = trainer.fit(gm.read_graph(edges, bipartite=True), init=older)
    assert newer.node_types == {"source": range(4), "target": range(4, 8)}
    for kind in ("source", "target"):
        found, wanted = (each.vectors[each.index_of([2, 10], kind)] for each in (newer, older))
        assert np.array_equal(found, wanted)


def test_outside_vectors_that_joined_line_keeps_can_start_a_later_run():
    trainer = gm.LINE(dim=2, order="both", learning_rate=1e-20)
    older = gm.Embedding(["a", "z"], [[1, 1], [1, -1]])
    between = trainer.fit(gm.read_graph((["a"], ["b"])), init=older)
    assert trainer.fit(gm.read_graph((["a"], ["z"])), init=between)["z"].tolist() == [1, -1]


def test_a_resume_cannot_lose_the_ids_that_a_warm_start_keeps(tmp_path):
    trainer, graph = gm.DeepWalk(dim=4), gm.read_graph((["a"], ["b"]))
    older = gm.Embedding(["a", "z"], np.eye(2, 4))
    whole = trainer.fit(graph, tmp_path, init=older)
    with pytest.raises(gm.InputError, match="Resume with the same init"):
        trainer.fit(graph, tmp_path, resume=True)
    resumed = trainer.fit(graph, tmp_path, resume=True, init=older)
    assert np.array_equal(resumed.vectors, whole.vectors)
    assert resumed.trained.all()


@pytest.mark.parametrize(
    ("trainer", "untrained"),
    [
        (gm.DeepWalk(dim=8), [4, 5]),
        (gm.DeepWalk(dim=8, weighted=False), [5]),
        (gm.LINE(dim=8, order=1), [4, 5]),
        (gm.LINE(dim=8, order="both"), [4, 5]),
        (gm.LINE(dim=8, order=2), [4, 5]),
        (gm.LINE(dim=8, order=2, direction="out"), [3, 4, 5]),
    ],
)
def test_a_model_knows_which_vectors_training_never_moved(trainer, untrained, tmp_path):
    """3 is a sink, 4 has an edge of weight zero, and 5 has none."""
    edges = {"weight": [1, 1, 1, 1, 0], "directed": True, "num_nodes": 6}
    graph = gm.Graph.from_edges([0, 1, 2, 2, 4], [1, 2, 0, 3, 0], **edges)
    trainer.fit(graph, tmp_path / "checkpoints", save_to=tmp_path)
    resumed = trainer.fit(graph, tmp_path / "checkpoints", resume=True)
    for model in (gm.load(tmp_path), resumed):
        with pytest.raises(gm.InputError, match='"5" was never trained'):
            model.most_similar(5)
        assert np.flatnonzero(~model.trained).tolist() == untrained


def test_a_warm_start_remembers_what_either_run_has_trained():
    trainer, nodes = gm.DeepWalk(dim=4), {"directed": False}
    older = trainer.fit(gm.Graph.from_edges([0], [1], num_nodes=5, **nodes))
    newer = trainer.fit(gm.Graph.from_edges([1], [2], num_nodes=4, **nodes), init=older)
    assert newer.trained.tolist() == [True, True, True, False, False]


@pytest.mark.parametrize(
    ("init", "message"),
    [
        (lambda: gm.Embedding([0], np.ones((1, 3))), "length 3, not 2. Pass dim=3"),
        (lambda: gm.Embedding(["x"], np.ones((1, 2))), 'none of these ids.*"x".*"0".*same form'),
        (lambda: gm.Embedding([], np.ones((0, 2))), "has no vectors"),
        (lambda: np.ones((2, 2)), "must be a gm.Embedding"),
        (lambda: "no-such-model", "does not exist"),
    ],
)
def test_an_unfit_warm_start_is_refused(init, message):
    with pytest.raises(gm.InputError, match=message):
        gm.DeepWalk(dim=2).fit(gm.Graph.from_edges([0], [1], directed=False), init=init())


@pytest.mark.kernels
@pytest.mark.parametrize("settings", [{}, {"negative": 20}, {"window": 80}, {"learning_rate": 0.2}])
@pytest.mark.parametrize("edges", [([0], [0]), ([0], [1]), ([0] * 30, range(1, 31))])
def test_tiny_graphs_where_one_node_fills_the_window_stay_stable(edges, settings):
    model = gm.DeepWalk(**settings).fit(gm.Graph.from_edges(*edges, directed=False))
    assert np.linalg.norm(model.vectors, axis=1).max() < 10


@pytest.mark.parametrize(
    ("method", "share"), [(gm.DeepWalk, 0.9), (gm.Node2Vec, 0.9), (gm.LINE, 0.75)]
)
def test_the_defaults_split_the_karate_club(method, share):
    networkx = pytest.importorskip("networkx")
    club = networkx.karate_club_graph()
    vectors = method().fit(gm.read_graph(club)).vectors
    unit = vectors / np.linalg.norm(vectors, axis=1, keepdims=True)
    follows = [club.nodes[node]["club"] == "Mr. Hi" for node in range(34)]
    assert np.mean((unit @ unit[0] > unit @ unit[33]) == follows) > share


@pytest.mark.parametrize("method", [gm.DeepWalk, gm.LINE])
def test_groups_that_only_the_weights_show(method):
    source, target = np.triu_indices(2 * SIZE, 1)
    weight = np.where(source // SIZE == target // SIZE, 30, 1)
    graph = gm.Graph.from_edges(source, target, weight=weight, directed=False)
    assert purity(method(dim=16).fit(graph)) == 1
    assert purity(method(dim=16, weighted=False).fit(graph)) < 0.75


@pytest.mark.kernels
@pytest.mark.parametrize("method", [gm.DeepWalk, gm.LINE])
def test_isolated_nodes_keep_a_small_vector(method):
    graph = gm.Graph.from_edges([0, 0, 1], [1, 2, 3], directed=True, num_nodes=6)
    lengths = np.linalg.norm(method().fit(graph).vectors, axis=1)
    assert 0 < lengths[4:].min() <= lengths[4:].max() < 0.03 < lengths[0]


@pytest.mark.parametrize("method", [gm.DeepWalk, gm.LINE])
def test_nothing_to_learn_from_is_refused(method):
    for edges, weight, nodes in (([], None, 0), ([], None, 3), ([0], [0.0], 2)):
        graph = gm.Graph.from_edges(edges, edges, weight=weight, directed=True, num_nodes=nodes)
        with pytest.raises(gm.InputError, match="nothing to learn"):
            method().fit(graph)
    with pytest.raises(gm.InputError, match="read_graph"):
        method().fit("edges.csv")


def test_joined_line_has_two_halves_of_unit_length():
    vectors = METHODS["line-both"].fit(planted(None)).vectors
    for half in (vectors[:, :10], vectors[:, 10:]):
        np.testing.assert_allclose(np.linalg.norm(half, axis=1), 1, atol=1e-5)
    with pytest.raises(gm.InputError, match="at least 2"):
        gm.LINE(order="both", dim=1)


def test_deepwalk_classifies_cora(data):
    graph = gm.read_graph(data / "cora" / "cora.cites")
    with gzip.open(data / "cora" / "cora.content.gz", "rt") as lines:
        topic = {int(line.split("\t", 1)[0]): line.rsplit("\t", 1)[1] for line in lines}
    labels = np.unique([topic[node] for node in graph.ids], return_inverse=True)[1]
    assert classify_nodes(gm.DeepWalk().fit(graph).vectors, labels)["micro_f1"] > 0.805
