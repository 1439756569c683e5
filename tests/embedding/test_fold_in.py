"""With update_weight=0, new ids are trained against older rows that never move."""

import dataclasses

import numpy as np
import pytest
from scipy import special

import graphmill as gm
from graphmill import store
from graphmill.embedding.cpu import step
from graphmill.embedding.negatives import ExampleBuilder
from graphmill.embedding.weights import Subvector
from tests.embedding.planted import METHODS, NODES, SIZE, planted
from tests.embedding.test_cpu import CPU, KEY, random_matrices
from tests.embedding.test_incremental import NEW, older_model, one_night


def folding(name, **changes):
    return dataclasses.replace(METHODS[name], update_weight=0, **changes)


@pytest.mark.kernels
@pytest.mark.parametrize("with_context", [False, True])
@pytest.mark.parametrize("cbow", [False, True])
def test_the_steps_are_the_gradients_of_the_free_rows(cbow, with_context):
    tokens, rate = np.random.default_rng(1).integers(30, size=40, dtype=np.int32), 1e-4
    examples = ExampleBuilder(np.ones(30), 1, 7, CPU).for_windows(KEY, tokens, 3, cbow)
    (matrices, values), frozen = random_matrices([Subvector(32)]), np.arange(30) % 3 > 0
    inputs, outputs = before = [each.astype(float) for each in values]
    wanted = np.zeros((2, 30, 32))
    for (first, centre, stop), targets in zip(examples.spans, examples.targets, strict=True):
        rows = np.delete(tokens[first:stop], centre - first)
        x = inputs[rows].mean(axis=0, keepdims=True) if cbow else inputs[rows]
        sign = np.array([1, *np.where(targets[1:] == targets[0], 0, -1)])
        coefficients = rate * sign * special.expit(-sign * (x @ outputs[targets].T))
        np.add.at(wanted[0], rows, coefficients @ outputs[targets])
        np.add.at(wanted[1], targets, coefficients.T @ x)
    wanted[: 1 + with_context, frozen] = 0
    step(matrices.for_kernels(*values, frozen, with_context)[0], examples, (rate, rate))
    moved = np.subtract(values, before)
    np.testing.assert_allclose(moved, wanted, atol=0.02 * np.abs(wanted).max())
    assert not moved[wanted == 0].any()


@pytest.mark.parametrize("in_group", [False, True])
@pytest.mark.parametrize("name", METHODS)
def test_older_rows_stay_still_and_new_ids_join_their_groups(name, in_group, tmp_path):
    trainer = folding(name, group=gm.Group() if in_group else None, threads=1)
    older = older_model(name)
    newer = trainer.fit(one_night(trainer), tmp_path, init=older)
    assert np.array_equal(newer[older.ids], older.vectors)
    if older.extras.context is not None:
        assert np.array_equal(newer.extras.context[:NODES], older.extras.context)
    nearest = newer.most_similar(NODES + NEW, k=10)
    groups = [next(id for id, _ in each if id < NODES) // SIZE for each in nearest]
    assert np.mean(groups == NEW) > 0.8
    if name in ("deepwalk", "line1"):  # a checkpoint has the rows as training left them
        trained = store.open_store(max(tmp_path.glob("checkpoint-*"))).parts("vectors")[0]
        assert np.array_equal(trained[:NODES], older.vectors)


def test_a_new_item_lands_among_the_older_items_of_its_users():
    """No neighbour's vector can place it: those are of another type."""
    random = np.random.default_rng(0)
    users = random.integers(200, size=3000)
    items = users // 50 * 30 + random.integers(30, size=3000)
    is_new = items % 30 < 2

    def graph(rows):
        return gm.read_graph((users[rows], items[rows]), bipartite=True)

    older = METHODS["deepwalk"].fit(graph(~is_new))
    newer = folding("deepwalk").fit(graph(is_new), init=older)
    new = np.unique(items[is_new])
    for item, nearest in zip(new, newer.most_similar(new, k=5, node_type="target"), strict=True):
        assert {other // 30 for other, _ in nearest} == {item // 30}


def folded(group, folder):
    trainer = folding("line-both", samples=5000, group=group, deterministic=True)
    return trainer.fit(one_night(trainer), init=folder).vectors


def test_any_number_of_ranks_folds_in_alike(ranks, tmp_path):
    older_model("line-both").save(tmp_path)
    alone = folded(gm.Group(), tmp_path)
    np.testing.assert_allclose(ranks(3, folded, tmp_path)[1], alone, atol=1e-3)


def test_a_gpu_folds_in_as_a_group_does(gpu):
    older = gm.DeepWalk(dim=4).fit(gm.read_graph(([0, 1, 2, 3], [1, 2, 3, 0])))
    graph, settings = gm.read_graph(([4, 4], [0, 1])), {"dim": 4, "walk_length": 6}
    on_gpu, on_cpu = (
        gm.DeepWalk(update_weight=0, **settings, **where).fit(graph, init=older).vectors
        for where in ({"device": "cuda"}, {"group": gm.Group(), "deterministic": True})
    )
    assert np.array_equal(on_gpu[:4], older.vectors)
    np.testing.assert_allclose(on_gpu[4], on_cpu[4], atol=0.02)


def unscaled(model):
    """As second-order LINE was saved when it left its vectors as trained."""
    context, norms = np.hsplit(model.extras.context, [model.dim])
    extras = dataclasses.replace(model.extras, context=context)
    return gm.Embedding.from_sorted(model.id_map, model.vectors * norms, extras, model.record())


def test_second_order_vectors_have_unit_length_and_start_a_run_as_unscaled_ones_do():
    older, trainer = older_model("line2"), dataclasses.replace(METHODS["line2"], threads=1)
    scaled, raw = (trainer.fit(planted(trainer), init=each) for each in (older, unscaled(older)))
    np.testing.assert_allclose(np.linalg.norm(raw.vectors, axis=1), 1, atol=1e-5)
    assert np.array_equal(scaled.vectors, raw.vectors)


def test_new_vectors_stay_unscaled_beside_unscaled_older_ones():
    older = unscaled(older_model("line2"))
    newer = folding("line2").fit(one_night(None), init=older)
    lengths = np.linalg.norm(newer.vectors, axis=1)
    assert np.array_equal(newer.vectors[:NODES], older.vectors)
    assert lengths[NODES:].min() > 1.1


def test_a_checkpoint_without_norms_resumes(tmp_path):
    trainer, graph = gm.LINE(dim=4, samples=9000, threads=1), planted(None)

    class LINE(gm.LINE):
        def _subvectors(self):
            return [Subvector(self.dim, context_norm=0.1)]

    raw = LINE(dim=4, samples=9000, threads=1).fit(graph, tmp_path).vectors
    resumed = trainer.fit(graph, tmp_path, resume=True).vectors
    np.testing.assert_allclose(resumed, raw / np.linalg.norm(raw, axis=1)[:, None], atol=1e-6)
