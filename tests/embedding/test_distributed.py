"""Training with column-sharded matrices, on real processes."""

import dataclasses

import numpy as np
import pytest
from scipy import special

import graphmill as gm
from graphmill.distributed.group import Group
from graphmill.embedding.cpu import CpuEmbedding
from graphmill.embedding.negatives import ExampleBuilder
from graphmill.embedding.weights import EmbeddingWeights, Subvector
from tests.embedding.planted import METHODS, planted, purity


def fitted(group, name, changes=None, **arguments):
    trainer = dataclasses.replace(
        METHODS[name], group=group, **{"threads": 1, "deterministic": True} | (changes or {})
    )
    return trainer.fit(planted(trainer), **arguments)


def vectors_of(group, name, changes=None):
    model = fitted(group, name, changes)
    return model.vectors, model.extras.context, model.history[-1], group.bytes_sent


@pytest.mark.kernels
@pytest.mark.parametrize("cbow", [False, True])
def test_the_three_passes_step_as_numpy_does(cbow):
    random = np.random.default_rng(0)
    tokens = random.integers(-1, 30, size=60, dtype=np.int32)
    examples = ExampleBuilder(np.ones(30), 1, 7, CpuEmbedding(1)).for_windows(
        np.uint64(1), tokens, 4, cbow
    )
    matrices = EmbeddingWeights(30, [Subvector(32)], 0, 1, Group.of(None))
    values = matrices.vectors.values, matrices.context.values
    for matrix in values:
        matrix[:] = random.normal(0, 0.3, matrix.shape)
    inputs, outputs = (matrix.astype(float) for matrix in values)

    def inputs_of(rows):
        return inputs[rows].mean(axis=0, keepdims=True) if cbow else inputs[rows]

    batch, input_curvature, output_curvature = [], np.zeros(30), np.zeros(30)
    for (first, centre, stop), targets in zip(examples.spans, examples.targets[:, :8], strict=True):
        rows, right = np.delete(tokens[first:stop], centre - first), np.arange(8) == 0
        coefficients = 0.1 * (right - special.expit(inputs_of(rows) @ outputs[targets].T))
        coefficients *= right | (targets != targets[0])
        batch.append((rows, targets, coefficients))
        curvature = np.abs(coefficients) * np.maximum(1 - np.abs(coefficients) / 0.1, 0.25)
        np.add.at(input_curvature, rows, curvature.sum(axis=1))
        np.add.at(output_curvature, targets, curvature.sum(axis=0))
    input_scale, output_scale = (
        1 / np.maximum(load, 1)[:, None] for load in (input_curvature, output_curvature)
    )
    assert input_scale.min() < 1 == input_scale.max()
    for rows, targets, coefficients in batch:
        x, y = inputs_of(rows), outputs[targets]
        np.add.at(inputs, rows, coefficients @ y * input_scale[rows])
        np.add.at(
            outputs,
            targets,
            coefficients.T @ x * output_scale[targets].clip(max=output_scale[targets[0]]),
        )

    passes = CpuEmbedding(1).shard_passes(matrices.for_kernels(*values)[0], examples)
    everything = slice(0, len(batch))
    passes.find_coefficients(everything, passes.find_dots(everything), 0.1)
    passes.apply(everything, 1.0)
    np.testing.assert_allclose(values[0], inputs, atol=1e-5)
    np.testing.assert_allclose(values[1], outputs, atol=1e-5)


@pytest.mark.parametrize(
    ("name", "size"), [*zip(METHODS, [2, 3, 4, 2, 3, 4, 3], strict=True), ("line-both", 4)]
)
def test_any_number_of_ranks_gives_the_vectors_of_one(ranks, name, size):
    alone = fitted(gm.Group(), name)
    assert purity(alone) > 0.97
    for vectors, context, epoch, _ in ranks(size, vectors_of, name):
        np.testing.assert_allclose(vectors, alone.vectors, atol=1e-3)
        if context is not None:
            np.testing.assert_allclose(context, alone.extras.context, atol=1e-3)
        assert epoch["samples"] == alone.history[-1]["samples"]
        assert epoch["loss"] == pytest.approx(alone.history[-1]["loss"], rel=1e-4)
        assert {"dot", "wait", "gradient", "adjust"} < set(epoch["phases"])


@pytest.mark.parametrize("name", ["deepwalk", "line-both"])
def test_more_ranks_than_dimensions(ranks, name):
    changes = {"dim": 3} | ({"samples": 5000} if "line" in name else {"walks_per_node": 1})
    alone = fitted(gm.Group(), name, changes)
    np.testing.assert_allclose(ranks(4, vectors_of, name, changes)[0][0], alone.vectors, atol=1e-3)


def test_threads_do_not_change_a_groups_vectors(monkeypatch):
    monkeypatch.setattr("graphmill.embedding.cpu._PRODUCTS_PER_TASK", 1)
    one, three = (fitted(gm.Group(), "deepwalk", {"dim": 48, "threads": n}).vectors for n in (1, 3))
    assert np.array_equal(one, three)


@pytest.mark.kernels
@pytest.mark.parametrize(
    "edges", [([0], [1]), ([0] * 3000, range(1, 3001)), (range(0, 3000, 2), range(1, 3000, 2))]
)
def test_rows_that_fill_a_batch_stay_stable(edges):
    graph = gm.Graph.from_edges(*edges, directed=False)
    model = gm.DeepWalk(dim=16, walks_per_node=2, group=gm.Group(), deterministic=True).fit(graph)
    assert np.linalg.norm(model.vectors, axis=1).max() < 10
    assert model.history[0]["loss"] < 3.5


def bytes_per_pair(group, dim, folder):
    sent = []
    for epochs in (1, 2):  # the difference leaves out the save
        before = group.bytes_sent
        history = fitted(group, "deepwalk", {"dim": dim, "epochs": epochs}, save_to=folder)
        sent.append(group.bytes_sent - before)
    return (sent[1] - sent[0]) / history[1]["samples"]


def test_bytes_sent_do_not_grow_with_the_dimension(ranks, tmp_path):
    for dim in (8, 256):
        assert ranks(2, bytes_per_pair, dim, tmp_path)[0] == pytest.approx(24, rel=0.02)


def keeping(group, folder):
    trainer = gm.LINE(dim=5, order="both", samples=500, group=group, deterministic=True)
    graph = gm.Graph.from_edges([0, 1], [1, 2], directed=False, num_nodes=4)
    trainer.fit(graph, init=folder / "old", save_to=folder / "new")
    return trainer.fit(graph, init=folder / "old").vectors


def test_a_group_keeps_the_ids_that_the_new_data_lacks(ranks, tmp_path):
    older = gm.LINE(dim=5, order="both").fit(gm.read_graph(([-5, 1, 7], [1, 7, 9])))
    older.save(tmp_path / "old")
    returned, saved = ranks(3, keeping, tmp_path)[2], gm.load(tmp_path / "new", verify=True)
    assert saved.ids.tolist() == [-5, 0, 1, 2, 3, 7, 9]
    assert saved.ids[~saved.trained].tolist() == [3]
    assert np.array_equal(saved.vectors, returned)
    assert np.array_equal(saved[[-5, 7, 9]], older[[-5, 7, 9]])
    assert np.array_equal(saved.extras.context[[0, 5, 6]], older.extras.context[[0, 2, 3]])


def failure(group, fault):
    trainer = dataclasses.replace(
        METHODS["deepwalk"], group=group, learning_rate=50 if fault == "step" else 0.03
    )
    graph = planted(trainer, seed=group.rank * (fault == "data"))
    with pytest.raises(gm.InputError) as raised:
        trainer.fit(None if fault == "one rank" and group.rank else graph)
    return str(raised.value)


@pytest.mark.parametrize(
    ("fault", "message"), [("data", "the data"), ("one rank", "read_graph"), ("step", "diverged")]
)
def test_every_rank_raises_the_same_error(ranks, fault, message):
    assert all(message in each for each in ranks(2, failure, fault))


def test_the_command_with_two_workers(cli, tmp_path):
    pytest.importorskip("torch")
    rows = planted(None).outgoing()
    np.savetxt(tmp_path / "edges.txt", np.column_stack([rows.rows(), rows.indices]), "%d")
    options = ["--dim", 21, "--walk-length", 10, "--workers", 2, "--deterministic"]
    cli("embed", tmp_path / "edges.txt", "-o", tmp_path / "out", *options)
    alone = gm.DeepWalk(dim=21, walk_length=10, group=gm.Group(), deterministic=True)
    alone = alone.fit(planted(None))
    np.testing.assert_allclose(gm.load(tmp_path / "out").vectors, alone.vectors, atol=1e-3)
