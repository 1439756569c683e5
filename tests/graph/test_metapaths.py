"""Walks by a metapath, against the chances that a list of edges gives."""

import numpy as np
import pytest
from scipy import stats

import graphmill as gm
from tests.graph.test_walks import all_walks

pytestmark = pytest.mark.kernels
SIZES = {"author": 6, "paper": 9, "venue": 3}
KINDS = np.repeat(list(SIZES), list(SIZES.values()))
RELATIONS = {
    "writes": ("author", "paper"),
    "reviews": ("author", "paper"),
    "cites": ("paper", "paper"),
    "in": ("paper", "venue"),
}


def library(directed=True):
    """A graph, and each relation's weights as a dense matrix."""
    random, dense, edges = np.random.default_rng(0), {}, []
    for name, ends in RELATIONS.items():
        fits = np.outer(*(end == KINDS for end in ends)) & ~np.eye(18, dtype=bool)
        dense[name] = fits * (random.random(fits.shape) < 0.4) * random.integers(1, 5, fits.shape)
        edges += [(a, b, dense[name][a, b], name) for a, b in np.argwhere(dense[name])]
    source, target, weight, kind = map(list, zip(*edges, strict=True))
    columns = {"weight": weight, "edge_type": kind, "time": random.integers(9, size=len(edges))}
    return gm.Graph.from_edges(source, target, directed=directed, num_nodes=SIZES, **columns), dense


@pytest.mark.parametrize(
    ("metapath", "settings", "steps"),
    [
        ("author,paper,venue,paper,author", {}, "writes+reviews in -in -writes+-reviews"),
        ("author, paper", {}, "writes+reviews -writes+-reviews"),
        ("writes,rev_reviews", {}, "writes -reviews"),
        ("author,writes,paper,cites,paper,writes,author", {}, "writes cites -writes"),
        ([("paper", "in", "venue"), ("venue", "rev_in", "paper")], {}, "in -in"),
        (["cites"], {}, "cites"),
        (["cites"], {"direction": "both"}, "cites+-cites"),
        ("paper", {}, "cites+-cites"),
        ("paper", {"direction": "out"}, "cites"),
        ("cites", {"directed": False}, "cites+-cites"),
        ("venue,paper", {"directed": False, "weighted": False}, "-in in"),
    ],
)
def test_each_step_takes_the_edges_that_fit_by_weight(metapath, settings, steps):
    settings = dict(settings)
    graph, dense = library(settings.pop("directed", True))
    dense |= {f"-{name}": matrix.T for name, matrix in dense.items()}
    steps = [sum(dense[name] for name in step.split("+")) for step in steps.split()]
    walks = all_walks(graph, metapath=metapath, walks_per_node=1500, walk_length=7, **settings)
    for place in range(6):
        weights = steps[place % len(steps)]
        weights = weights if settings.get("weighted", True) else weights > 0
        here, there = walks[walks[:, place] >= 0, place : place + 2].T
        assert np.array_equal(there >= 0, weights.any(axis=1)[here])
        counts = np.zeros((18, 18))
        np.add.at(counts, (here[there >= 0], there[there >= 0]), 1)
        wanted = weights * (counts.sum(axis=1) / weights.sum(axis=1).clip(1))[:, None]
        assert counts.any() and not counts[wanted == 0].any()
        assert stats.chisquare(counts[wanted > 0], wanted[wanted > 0]).pvalue > 1e-4


def test_walks_start_at_the_first_type_whatever_the_batches():
    graph, settings = library()[0], {"metapath": "paper,author", "walks_per_node": 2}
    walks = all_walks(graph, **settings)
    assert sorted(walks[:, 0]) == sorted([*range(6, 15)] * 2)
    assert np.array_equal(walks, all_walks(graph, batch_size=5, threads=2, **settings))
    assert all_walks(graph, [14, 6], **settings)[:, 0].tolist() == [14, 6, 14, 6]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"metapath": "author,book"}, '"book".*node types are "author".*edge types "cites"'),
        ({"metapath": [("author", "likes", "paper")]}, 'names "likes"'),
        ({"metapath": "author,paper,venue"}, 'step 3 .* edge from "venue" to "author"'),
        ({"metapath": "writes,writes"}, "step 2 .*rev_ before"),
        ({"metapath": "writes"}, "step 1 .*rev_ before"),
        ({"metapath": "author,paper", "direction": "out"}, "step 2"),
        ({"metapath": "author,,paper"}, "must list node types or edge types"),
        ({"metapath": []}, "must list"),
        ({"metapath": "paper", "starts": [0]}, "node 0.* from 6 to 14"),
        ({"metapath": "paper", "q": 2}, "do not apply to a metapath"),
        ({"metapath": "paper", "device": "cuda"}, "only on the CPU"),
    ],
)
def test_a_metapath_that_cannot_be_walked_is_refused(settings, message):
    with pytest.raises(gm.InputError, match=message):
        gm.random_walks(library()[0], **settings)


def test_a_graph_without_types_says_how_to_get_them():
    with pytest.raises(gm.InputError, match=r"no types.*bipartite=True"):
        gm.random_walks(gm.generate_graph(9, 20), metapath="user,item")


def test_the_metapath_decides_which_nodes_are_alike(cli, tmp_path):
    """People of one decade share clubs, and those of one last digit share shops."""
    random, people = np.random.default_rng(0), np.arange(60).repeat(4)
    rows = ["source,source_type,target,target_type"]
    for kind, group in (("club", people // 10), ("shop", people % 10)):
        places = 3 * group + random.integers(3, size=len(people))
        rows += [f"{a},person,{b},{kind}" for a, b in zip(people, places, strict=True)]
    (edges := tmp_path / "edges.csv").write_text("\n".join(rows))
    options = ["--directed", "--dim", 16, "--walk-length", 20, "--threads", 1]
    for kind, group in (("club", lambda id: id // 10), ("shop", lambda id: id % 10)):
        cli("embed", edges, "-o", tmp_path / kind, "--metapath", f"person,{kind},person", *options)
        model = gm.load(tmp_path / kind)
        nearest = model.most_similar(np.arange(60), k=3, node_type="person")
        assert all(group(int(b)) == group(a) for a, row in enumerate(nearest) for b, _ in row)
        for name, members in model.node_types.items():
            assert set(model.trained[members]) == {name in ("person", kind)}
    refused = cli("embed", edges, "-o", tmp_path / "shop", "--resume", *options, status=2)
    assert "--metapath person,shop,person" in refused.err
