"""Direction must not strand nodes, unless the user asks to follow it."""

import dataclasses

import numpy as np
import pytest

import graphmill as gm
from graphmill.base.shared_memory import is_mapped_file
from graphmill.graph import both_ways
from tests.embedding.planted import METHODS, NODES, SIZE, purity
from tests.graph.test_walks import all_walks, random_graph


def half_sinks():
    """Planted groups, in which every edge leads from an even node to an odd one."""
    random = np.random.default_rng(0)
    group = random.integers(NODES // SIZE, size=3000) * SIZE
    source, target = group + 2 * random.integers(SIZE // 2, size=(2, 3000))
    return gm.Graph.from_edges(source, target + 1, directed=True)


@pytest.mark.parametrize("name", ["deepwalk", "node2vec", "line2", "line-both"])
def test_sinks_get_vectors_as_good_as_the_others(name):
    model = METHODS[name].fit(half_sinks())
    assert model.trained.all() and purity(model) > 0.97


def test_direction_out_leaves_sinks_untrained():
    model = dataclasses.replace(METHODS["line2"], direction="out").fit(half_sinks())
    assert np.array_equal(model.trained, model.ids % 2 == 0)


@pytest.mark.parametrize(
    ("more", "chosen"),
    [
        ([], "out"),
        ([(2, 3, 1)], "both"),
        ([(3, 2, 1)], "both"),
        ([(2, 3, 1), (3, 3, 1)], "both"),
        ([(2, 3, 1), (3, 0, 0)], "both"),
        ([(2, 3, 0)], "out"),
    ],
)
def test_direction_is_kept_where_every_node_has_a_way_out_and_in(more, chosen):
    source, target, weight = np.array([(0, 1, 1), (1, 2, 1), (2, 0, 1), *more]).T
    graph = gm.Graph.from_edges(source, target, weight=weight, directed=True, num_nodes=5)
    vectors = {
        direction: gm.DeepWalk(dim=4, direction=direction, threads=1).fit(graph).vectors
        for direction in (None, "out", "both")
    }
    assert [each for each in ("out", "both") if (vectors[each] == vectors[None]).all()] == [chosen]


@pytest.mark.kernels
@pytest.mark.parametrize("saved", [False, True])
@pytest.mark.parametrize("weighted", [False, True])
def test_rows_both_ways_are_the_matrix_plus_its_transpose(weighted, saved, tmp_path, monkeypatch):
    monkeypatch.setattr(both_ways, "_MOST_ARCS", 50)
    graph, dense = random_graph(30, 200, True, weighted)
    if saved:
        graph.save(tmp_path / "graph")
        graph = gm.load(tmp_path / "graph")
    rows, found = both_ways.both_ways(graph.outgoing(), 2, tmp_path), np.zeros_like(dense)
    np.add.at(found, (rows.rows(), rows.indices), rows.weight if weighted else 1)
    assert np.array_equal(found, dense + dense.T - np.diag(np.diag(dense)))
    assert is_mapped_file(rows.indices) == saved


def test_random_walks_go_forwards_unless_asked():
    path = gm.Graph.from_edges([0], [1], directed=True)
    settings = {"starts": [0], "walks_per_node": 1, "walk_length": 3}
    assert all_walks(path, **settings).tolist() == [[0, 1, -1]]
    assert all_walks(path, direction="both", **settings).tolist() == [[0, 1, 0]]
