import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

import graphmill as gm

pytestmark = pytest.mark.kernels


def all_walks(graph, starts=None, **settings):
    return np.concatenate(list(gm.random_walks(graph, starts, **settings)))


def random_graph(nodes, edges, directed, weighted, **options):
    """The graph, and its weights as a dense matrix, which is made without graphmill."""
    random = np.random.default_rng(nodes + edges)
    source, target = random.integers(nodes, size=(2, edges))
    if not options:
        pairs = np.column_stack([source, target])
        source, target = np.unique(pairs if directed else np.sort(pairs), axis=0).T
    weight = random.choice([0, 0.5, 1, 7], len(source)) if weighted else None
    dense = np.zeros((nodes, nodes))
    np.add.at(dense, (source, target), weight if weighted else 1)
    if not directed:
        dense += dense.T - np.diag(np.diag(dense))
    graph = gm.Graph.from_edges(
        source, target, directed=directed, num_nodes=nodes, weight=weight, **options
    )
    return graph, dense


def assert_steps_follow(dense, walks, p, q):
    """A chi-square test of every step against node2vec's definition."""
    nodes, linked = len(dense), dense > 0
    old = np.column_stack([np.full(len(walks), nodes), walks[:, :-2]])
    here, there = walks[:, :-1], walks[:, 1:]
    assert ((there >= 0) == ((here >= 0) & linked.any(axis=1)[here])).all()
    seen = np.zeros((nodes + 1, nodes, nodes))
    np.add.at(seen, (old[there >= 0], here[there >= 0], there[there >= 0]), 1)
    bias = np.vstack([np.where(np.eye(nodes), 1 / p, np.where(linked, 1, 1 / q)), np.ones(nodes)])
    chance = dense[None] * bias[:, None, :]
    chance /= np.maximum(chance.sum(axis=2, keepdims=True), 1e-300)
    expected = chance * seen.sum(axis=2, keepdims=True)
    assert not seen[expected < 1e-4].any()
    large = expected >= 5
    freedom = large.sum() - large.any(axis=2).sum()
    assert freedom >= 10
    assert stats.chi2.sf(((seen - expected)[large] ** 2 / expected[large]).sum(), freedom) > 1e-4


@pytest.mark.parametrize("directed", [False, True])
@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize(
    ("p", "q"), [(1, 1), (0.25, 4), (4, 0.25), (0.5, 0.8), (3, 2), (200, 100), (1e9, 1e-3)]
)
def test_steps_have_node2vecs_exact_probabilities(directed, weighted, p, q):
    graph, dense = random_graph(14, 50, directed, weighted)
    walks = all_walks(graph, walks_per_node=1000, walk_length=12, p=p, q=q)
    assert_steps_follow(dense, walks, p, q)


def test_the_distribution_test_notices_a_small_error():
    graph, dense = random_graph(14, 50, False, False)
    walks = all_walks(graph, walks_per_node=1000, walk_length=12, p=0.25, q=4)
    with pytest.raises(AssertionError):
        assert_steps_follow(dense, walks, 0.25, 3.5)


@pytest.mark.parametrize("options", [{"keep_repeats": True}, {"time": -np.arange(90)}])
@pytest.mark.parametrize(("p", "q"), [(1, 1), (0.25, 4)])
def test_repeated_and_timed_edges_count_once_each(options, p, q):
    graph, dense = random_graph(12, 90, True, False, **options)
    assert_steps_follow(
        dense, all_walks(graph, walks_per_node=1000, walk_length=12, p=p, q=q), p, q
    )


def test_weights_can_be_ignored_and_bad_ones_are_refused():
    graph = gm.Graph.from_edges([0, 0], [1, 2], weight=[-1, 5], directed=True)
    with pytest.raises(gm.InputError, match=r"weight -1.*weighted=False"):
        gm.random_walks(graph)
    ends = all_walks(graph, [0], walks_per_node=4000, walk_length=2, weighted=False)[:, 1]
    assert np.mean(ends == 1) == pytest.approx(0.5, abs=0.03)


@pytest.mark.parametrize("scale", [1e-40, 1, 1e37])
def test_weights_of_any_size_keep_their_proportions(scale):
    weight = np.array([1, 0, 3, 0]) * scale
    graph = gm.Graph.from_edges([0] * 4, [1, 2, 3, 4], weight=weight, directed=True)
    ends = all_walks(graph, [0], walks_per_node=8000, walk_length=2)[:, 1]
    assert set(ends) == {1, 3}
    assert np.mean(ends == 1) == pytest.approx(0.25, abs=0.02)


@pytest.mark.parametrize("bias", [{}, {"p": 0.25, "q": 4}])
@pytest.mark.parametrize("weighted", [False, True])
def test_walks_depend_on_seed_and_epoch_but_not_on_threads_or_batches(bias, weighted):
    graph = random_graph(300, 1500, True, weighted)[0]
    walks = all_walks(graph, threads=1, **bias)
    assert walks.shape == (3000, 80)
    for threads, batch_size in ((2, 7), (7, 129)):
        assert np.array_equal(
            walks, all_walks(graph, threads=threads, batch_size=batch_size, **bias)
        )
    for other in ({"seed": 1}, {"epoch": 1}):
        assert not np.array_equal(walks, all_walks(graph, **other, **bias))


@given(
    edges=st.lists(st.tuples(st.integers(0, 8), st.integers(0, 8), st.sampled_from([0.0, 2.0]))),
    nodes=st.integers(9, 140),
    length=st.integers(1, 5),
    weighted=st.booleans(),
    p=st.sampled_from([1, 1e-300, 1e300]),
)
def test_each_pass_leaves_every_node_once_and_ends_only_at_dead_ends(
    edges, nodes, length, weighted, p
):
    source, target, weight = np.array(edges).reshape(-1, 3).T
    source, target = source.astype(int), target.astype(int)
    graph = gm.Graph.from_edges(source, target, weight=weight, directed=True, num_nodes=nodes)
    linked = np.zeros((nodes, nodes), bool)
    np.logical_or.at(linked, (source, target), (weight > 0) | (not weighted))
    walks = all_walks(graph, walks_per_node=2, walk_length=length, weighted=weighted, p=p)
    assert (np.sort(walks[:, 0].reshape(2, -1)) == np.arange(nodes)).all()
    here, there = walks[:, :-1], walks[:, 1:]
    assert ((there >= 0) == ((here >= 0) & linked.any(axis=1)[here])).all()
    assert linked[here, there][there >= 0].all()


def test_passes_are_shuffled_differently():
    order = all_walks(random_graph(1000, 10, True, False)[0], walks_per_node=2, walk_length=1)
    correlations = np.corrcoef([*order.reshape(2, -1), np.arange(1000)])
    assert np.abs(correlations - np.eye(3)).max() < 0.15


def test_given_starts_keep_their_order_and_walks_stream():
    graph = gm.Graph.from_edges([0, 1], [1, 2], directed=True, num_nodes=4)
    batches = gm.random_walks(graph, [3, 0, 1], walks_per_node=10**9, walk_length=4, batch_size=4)
    assert next(batches).tolist() == [
        [3, -1, -1, -1],
        [0, 1, 2, -1],
        [1, 2, -1, -1],
        [3, -1, -1, -1],
    ]
    assert list(gm.random_walks(graph, [])) == []


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"starts": [0, 2]}, r"starts\[1\] is 2"),
        ({"starts": [-1]}, r"starts\[0\] is -1"),
        ({"p": 0}, "p is .* above 0"),
        ({"q": float("nan")}, "q is .* finite"),
        ({"walk_length": 0}, "walk_length is"),
        ({"graph": "edges.csv"}, "read_graph"),
        ({"walks_per_node": 10**9, "walk_length": 10**7, "batch_size": 10**9}, "Lower batch_size"),
    ],
)
def test_bad_input_is_refused_at_the_call(arguments, message):
    with pytest.raises(gm.InputError, match=message):
        gm.random_walks(**{"graph": gm.Graph.from_edges([0], [1], directed=False)} | arguments)
