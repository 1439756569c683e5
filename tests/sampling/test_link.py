import itertools
from collections import Counter

import numpy as np
import pytest
from scipy.stats import chisquare

import graphmill as gm

pytestmark = pytest.mark.kernels

RNG = np.random.default_rng(0)
SOURCE, TARGET = RNG.integers(20, size=(2, 150))
WEIGHT, TIME, TYPE = RNG.random(150), RNG.integers(4, size=150), RNG.integers(2, size=150)


def pairs_of(batch, index):
    return list(zip(*batch.nodes[index].tolist(), strict=True))


@pytest.mark.parametrize("disjoint", [False, True])
@pytest.mark.parametrize("mode", ["binary", "triplet"])
def test_links_come_first_then_their_negatives(mode, disjoint):
    graph = gm.Graph.from_edges(SOURCE, TARGET, directed=True)
    sampler = gm.NeighborSampler(graph, [2], disjoint=disjoint)
    links = gm.LinkSampler(sampler, negative=3, mode=mode, check_negatives=True)
    edges, seen = set(zip(SOURCE, TARGET, strict=True)), []
    for batch in links.batches(SOURCE, TARGET, 64):
        count, pairs = len(batch.input_positions), pairs_of(batch, batch.link_index)
        assert pairs[:count] == [(SOURCE[i], TARGET[i]) for i in batch.input_positions]
        assert batch.link_label.tolist() == [1] * count + [0] * 3 * count
        assert batch.link_index.max() < batch.num_seeds
        assert not any(pair in edges or pair[0] == pair[1] for pair in pairs[count:])
        if mode == "triplet":
            assert batch.link_index[0].tolist() == batch.link_index[0, :count].tolist() * 4
        seen += batch.input_positions.tolist()
    assert sorted(seen) == list(range(150))


def test_negatives_are_uniform_over_free_pairs_of_the_right_node_types():
    graph = gm.Graph.from_edges([0, 1], [3, 4], directed=False, num_nodes={"user": 3, "item": 4})
    links = gm.LinkSampler(gm.NeighborSampler(graph, []), negative=9000, check_negatives=True)
    batch = links.sample([2], [6])
    counts = Counter(pairs_of(batch, batch.link_index[:, 1:]))
    assert set(counts) == set(itertools.product(range(3), range(3, 7))) - {(0, 3), (1, 4), (2, 6)}
    assert chisquare(list(counts.values())).pvalue > 1e-4


def test_the_last_free_pair_is_found_and_a_full_row_is_named():
    graph = gm.Graph.from_edges([0] * 498, range(1, 499), directed=True, num_nodes=500)
    links = gm.LinkSampler(gm.NeighborSampler(graph, []), mode="triplet", check_negatives=True)
    batch = links.sample([0], [1])
    assert pairs_of(batch, batch.link_index) == [(0, 1), (0, 499)]
    with pytest.raises(gm.InputError, match="Node 0 already has an edge to every node"):
        links.sample([0], [499])


@pytest.mark.parametrize(
    "settings", [{}, {"replace": True}, {"weighted": True}, {"induced": True}, {"fanout": [-1]}]
)
@pytest.mark.parametrize("columns", [{}, {"time": TIME}, {"edge_type": TYPE}])
def test_hiding_links_equals_sampling_a_graph_without_them(settings, columns):
    def sample(kept, hide):
        given = {name: column[kept] for name, column in (columns | {"weight": WEIGHT}).items()}
        graph = gm.Graph.from_edges(
            SOURCE[kept], TARGET[kept], directed=True, num_nodes=20, keep_repeats=True, **given
        )
        sampler = gm.NeighborSampler(graph, **{"fanout": [3, 2]} | settings)
        return gm.LinkSampler(sampler, hide_links=hide).sample(SOURCE[:30], TARGET[:30], key=1)

    hidden = {frozenset(pair) for pair in zip(SOURCE[:30], TARGET[:30], strict=True)}
    kept = np.array([frozenset(pair) not in hidden for pair in zip(SOURCE, TARGET, strict=True)])
    ours, expected = sample(slice(None), True), sample(kept, False)
    assert sum(expected.edges_per_hop) > 20
    assert pairs_of(ours, ours.edge_index) == pairs_of(expected, expected.edge_index)


@pytest.mark.parametrize("temporal", [None, "latest"])
def test_by_default_no_link_is_in_its_own_sample(temporal):
    graph = gm.Graph.from_edges(SOURCE, TARGET, directed=False, time=np.arange(150))
    sampler = gm.NeighborSampler(graph, [-1], temporal=temporal, edge_ids=True)
    links = (SOURCE[100:120], TARGET[100:120])
    time = np.arange(100, 120) if temporal else None
    hidden, shown = (
        set(gm.LinkSampler(sampler, **given).sample(*links, time=time).edge_ids)
        for given in ({}, {"hide_links": False})
    )
    assert shown >= set(range(100, 120))
    assert len(hidden) > 50
    assert not hidden & set(range(100, 120))


def test_links_of_a_hub_with_times_are_hidden_and_are_no_negatives():
    leaves = np.arange(1, 3000)
    graph = gm.Graph.from_edges(leaves, 0 * leaves, directed=False, num_nodes=3001, time=-leaves)
    sampler = gm.NeighborSampler(graph, [-1], edge_ids=True)
    batch = gm.LinkSampler(sampler, mode="triplet", check_negatives=True).sample([0, 0], [7, 2000])
    assert pairs_of(batch, batch.link_index)[2:] == [(0, 3000)] * 2
    assert set(batch.edge_ids) == set(range(2999)) - {6, 1999}


def test_hiding_spares_earlier_edges_and_other_types_between_the_same_nodes():
    graph = gm.Graph.from_edges(
        [0, 0, 0, 1, 0],
        [1, 1, 1, 0, 1],
        directed=True,
        time=[1, 5, 9, 5, 5],
        edge_type=["buys", "buys", "buys", "bought by", "views"],
    )
    sampler = gm.NeighborSampler(graph, [-1], temporal="uniform", edge_ids=True)
    links = gm.LinkSampler(sampler, negative=0, hide_links=True, link_types=["buys", "bought by"])
    assert links.sample([0], [1], time=5).edge_ids.tolist() == [0, 4]


def test_other_links_get_other_negatives_under_the_same_key():
    links = gm.LinkSampler(gm.NeighborSampler(gm.generate_graph(1000, 10), []))
    first, second = (links.sample([at], [at + 1], key=0) for at in (0, 500))
    assert pairs_of(first, first.link_index)[1] != pairs_of(second, second.link_index)[1]


def test_no_links_make_an_empty_batch():
    sampler = gm.NeighborSampler(gm.Graph.from_edges([0], [1], directed=False), [2])
    batch = gm.LinkSampler(sampler, check_negatives=True, hide_links=True).sample([], [])
    assert (batch.link_index.shape, batch.edge_index.shape) == ((2, 0), (2, 0))
