"""The kernels behind every embedding method, acoefficientst plain NumPy."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import special, stats

import graphmill as gm
from graphmill.distributed.group import Group
from graphmill.embedding.cpu import CpuEmbedding, step
from graphmill.embedding.graph_sources import EdgeSource, WalkedGraph
from graphmill.embedding.negatives import AliasTable, ExampleBuilder
from graphmill.embedding.weights import EmbeddingWeights, Subvector
from graphmill.graph.walks import Walker

pytestmark = pytest.mark.kernels
KEY, CPU = np.uint64(5), CpuEmbedding(1)


def step_in_turn(inputs, rows, outputs, targets, coefficients):
    for three in np.arange(len(targets)).reshape(-1, 3):
        before = outputs[targets[three]]
        for row, own in zip(rows, coefficients[:, three], strict=True):
            for target, y, coefficient in zip(targets[three], before, own, strict=True):
                outputs[target] += coefficient * inputs[row]
                inputs[row] += coefficient * y


def reference(inputs, outputs, examples, rate, cbow, piece):
    """Gradient steps on -log sigmoid(x.right) - sum of log sigmoid(-x.negative), in place."""
    losses = []
    for (first, centre, stop), targets in zip(examples.spans, examples.targets, strict=True):
        window = np.delete(examples.tokens[first:stop], centre - first)
        sign = np.array([1, *np.where(targets[1:] == targets[0], 0, -1)])
        for rows in [window] if cbow else np.split(window, range(piece, len(window), piece)):
            x = inputs[rows].mean(axis=0, keepdims=True) if cbow else inputs[rows]
            y = outputs[targets]
            losses += list(-special.log_expit(sign * (x @ y.T)) @ abs(sign))
            coefficients = rate * sign * special.expit(-sign * (x @ y.T))
            if cbow or examples.window is None:
                for six in np.arange(len(targets)).reshape(-1, 6):
                    np.add.at(inputs, rows, coefficients[:, six] @ outputs[targets[six]])
                    np.add.at(outputs, targets[six], coefficients[:, six].T @ x)
            else:
                step_in_turn(inputs, rows, outputs, targets, coefficients)
    return losses


def random_matrices(parts, scale=1.0):
    matrices, random = EmbeddingWeights(30, parts, 0, 1, Group.of(None)), np.random.default_rng(0)
    values = matrices.vectors.values, matrices.context.values
    for matrix in values:
        matrix[:] = random.normal(0, scale * parts[0].dim ** -0.25, matrix.shape)
    return matrices, values


@pytest.mark.parametrize("cbow", [False, True])
@pytest.mark.parametrize(("dim", "negative", "window"), [(16, 5, 3), (128, 1, 1), (48, 13, 30)])
def test_windows_train_as_numpy_does(cbow, dim, negative, window):
    tokens = np.random.default_rng(1).integers(30, size=70, dtype=np.int32)
    tokens[[5, 6, 8]] = -1
    examples = ExampleBuilder(np.ones(30), 1, negative, CPU).for_windows(KEY, tokens, window, cbow)
    matrices, values = random_matrices([Subvector(dim)])
    inputs, outputs = values[0].astype(float), values[1].astype(float)
    losses = reference(inputs, outputs, examples, 0.02, cbow, piece=20)
    pairs, _, _ = step(matrices.for_kernels(*values)[0], examples, (0.02, 0.02))
    assert pairs == len(losses)
    np.testing.assert_allclose(values[0], inputs, atol=2e-4)
    np.testing.assert_allclose(values[1], outputs, atol=2e-4)


@pytest.mark.parametrize("length", [2, 3, 4])
def test_the_first_windows_are_scored_as_numpy_does(length):
    examples = ExampleBuilder(np.ones(30), 1, 8, CPU).for_windows(KEY, np.arange(length), 3)
    matrices, values = random_matrices([Subvector(32)])
    losses = reference(*(each.astype(float) for each in values), examples, 0.02, False, 20)
    tally = step(matrices.for_kernels(*values)[0], examples, (0.02, 0.02))
    assert tally == (len(losses), pytest.approx(sum(losses), rel=1e-4), len(losses))


@pytest.mark.parametrize("scale", [1, 4])
@pytest.mark.parametrize("part", [0, 1])
def test_edges_train_as_numpy_does_and_leave_the_other_half_alone(part, scale):
    pairs = np.array([[1, 2], [2, 1], [3, 3], [29, 0]], np.int32)
    examples = ExampleBuilder(np.ones(30), 1, 5, CPU).for_pairs(KEY, pairs)
    matrices, values = random_matrices([Subvector(32, has_context=False), Subvector(32)], scale)
    inputs, contexts = values[0].astype(float), values[1].astype(float)
    trained = inputs[:, 32 * part : 32 * part + 32]
    losses = reference(trained, contexts[:, :32] if part else trained, examples, 0.1, False, 1)
    tally = step(matrices.for_kernels(*values)[part], examples, (0.1, 0.1))
    assert tally == (4, pytest.approx(sum(losses), rel=1e-4), 4)
    np.testing.assert_allclose(values[0], inputs, atol=1e-4)
    np.testing.assert_allclose(values[1], contexts, atol=1e-4)


@given(st.lists(st.integers(-1, 3), max_size=30), st.integers(1, 6))
def test_windows_stay_inside_their_sentence(tokens, window):
    tokens = np.array(tokens, np.int32)
    examples = ExampleBuilder(np.ones(4), 1, 2, CPU).for_windows(KEY, tokens, window)
    present = np.pad(tokens >= 0, 1)
    centres = np.flatnonzero(present[1:-1] & (present[:-2] | present[2:]))
    assert examples.spans[:, 1].tolist() == centres.tolist()
    assert (examples.targets[:, [0, 3, 4, 5]] == tokens[centres, None]).all()
    for first, centre, stop in examples.spans:
        assert (tokens[first:stop] >= 0).all()
        assert 1 <= max(centre - first, stop - 1 - centre) <= window


def test_a_window_reaches_each_distance_equally_often():
    spans = (
        ExampleBuilder(np.ones(1), 1, 1, CPU)
        .for_windows(KEY, np.zeros(20_000, np.int32), 5)
        .spans[5:-5]
    )
    assert (spans[:, 1] - spans[:, 0] == spans[:, 2] - 1 - spans[:, 1]).all()
    assert stats.chisquare(np.bincount(spans[:, 1] - spans[:, 0], minlength=6)[1:]).pvalue > 1e-4


@given(
    st.lists(st.sampled_from([0, 1e-9, 1, 1, 2, 3.5, 1e6]), min_size=1, max_size=40).filter(any),
    st.sampled_from([-0.5, 0, 0.75, 1]),
)
def test_an_alias_table_holds_its_distribution(weights, power):
    weights = np.array(weights, float)
    share, alias = AliasTable(weights, power, CPU)._table.T
    held = share + np.bincount(alias, 2.0**31 - share, len(weights))
    wanted = np.array([weight**power if weight else 0 for weight in weights])
    np.testing.assert_allclose(held / held.sum(), wanted / wanted.sum(), atol=1e-8)
    assert not held[weights == 0].any()


@pytest.mark.parametrize("power", [0.75, 0.0])
def test_line_draws_edges_by_weight_and_negatives_by_degree(power):
    source, target, weight = [0, 0, 1, 2, 3], [1, 2, 2, 3, 4], np.array([1, 2, 3, 10, 0.0])
    graph = gm.Graph.from_edges(source, target, weight=weight, directed=True)
    trainer = gm.LINE(negative_power=power)
    edges = EdgeSource(WalkedGraph(graph, Walker(graph, trainer)), trainer, CPU, 40_000)
    drawn = [edges.examples(KEY, chunk) for chunk in range(edges.chunks)]
    pairs = np.concatenate([each.tokens for each in drawn]).reshape(-1, 2)
    found, counts = np.unique(pairs, axis=0, return_counts=True)
    assert found.T.tolist() == [source[:4], target[:4]]
    assert stats.chisquare(counts, 40_000 * weight[:4] / 16).pvalue > 1e-4
    negatives = np.bincount(np.concatenate([each.targets[::8, 1:].ravel() for each in drawn]))
    wanted = np.array([3, 4, 15, 10]) ** power
    assert stats.chisquare(negatives, 25_000 * wanted / wanted.sum()).pvalue > 1e-4
