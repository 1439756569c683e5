"""A warm start on new data alone must not forget the old."""

import dataclasses
import functools

import numpy as np
import pytest

import graphmill as gm
from tests.embedding.planted import METHODS, NODES, SIZE, planted, purity

NEW = np.arange(8)


@functools.cache
def older_model(name):
    return dataclasses.replace(METHODS[name], deterministic=True).fit(planted(METHODS[name]))


def one_night(trainer):
    """A little noise among the old ids, and new id NODES + g, which belongs with group g."""
    random = np.random.default_rng(1)
    groups = NEW.repeat(40 if isinstance(trainer, gm.Word2Vec) else 3)
    links = np.column_stack(
        [NODES + groups, groups * SIZE + random.integers(SIZE, size=len(groups))]
    )
    rows = np.vstack([random.integers(NODES, size=(150, 2)), links])
    return rows if isinstance(trainer, gm.Word2Vec) else gm.read_graph(tuple(rows.T))


def cosines(model, older):
    a, b = model[older.ids], older.vectors
    return (a * b).sum(axis=1) / np.linalg.norm(a, axis=1) / np.linalg.norm(b, axis=1)


@pytest.mark.parametrize("recorded", [True, False], ids=["saved", "without a record"])
@pytest.mark.parametrize("name", METHODS)
def test_new_data_alone_keeps_the_old_groups_and_places_new_ids(name, recorded, tmp_path):
    trainer, older = dataclasses.replace(METHODS[name], deterministic=True), older_model(name)
    older.save(tmp_path)
    init = gm.load(tmp_path)
    if not recorded:
        init.extras = dataclasses.replace(init.extras, edges=None, data_size={})
    newer = trainer.fit(one_night(trainer), init=init)
    assert purity(gm.Embedding(older.ids, newer[older.ids])) >= purity(older) - 0.01
    assert cosines(newer, older).min() > 0.9
    nearest = newer.most_similar(NODES + NEW, k=10)
    groups = [next(id for id, _ in each if id < NODES) // SIZE for each in nearest]
    assert np.mean(groups == NEW) > 0.8


@pytest.mark.parametrize("name", ["deepwalk", "line-both", "skip-gram"])
def test_data_that_repeats_the_old_has_all_the_weight(name):
    trainer = dataclasses.replace(METHODS[name], deterministic=True)
    by_default, in_full = (
        dataclasses.replace(trainer, update_weight=weight).fit(
            planted(trainer), init=older_model(name)
        )
        for weight in (None, 1)
    )
    assert np.array_equal(by_default.vectors, in_full.vectors)


def test_the_weight_is_the_new_edges_share_night_after_night():
    trainer = gm.DeepWalk(dim=4, walk_length=5, deterministic=True)
    model = trainer.fit(gm.read_graph(([0, 1, 2], [1, 2, 3])))
    for edges, weight in ((([0], [2]), 1 / 4), (([0, 1], [1, 3]), 2 / 5)):
        graph = gm.read_graph(edges)
        trained = dataclasses.replace(trainer, update_weight=1).fit(graph, init=model).vectors
        wanted = model.vectors + weight * (trained - model.vectors)
        model = trainer.fit(graph, init=model)
        np.testing.assert_allclose(model.vectors, wanted, atol=1e-6)


def test_pretrained_words_are_fine_tuned_in_full():
    older = gm.Embedding(["a", "b", "z"], np.eye(3))
    trainer = gm.Word2Vec(dim=3, subsample=0, deterministic=True)
    in_full = dataclasses.replace(trainer, update_weight=1).fit(["a b"] * 9, init=older)
    assert np.array_equal(trainer.fit(["a b"] * 9, init=older).vectors, in_full.vectors)


def test_a_resume_cannot_lose_the_older_vectors_share(tmp_path):
    trainer, graph = gm.DeepWalk(dim=4), gm.read_graph(([0, 1], [2, 3]))
    older = trainer.fit(gm.read_graph(([0, 1, 2], [1, 2, 3])))
    whole = trainer.fit(graph, tmp_path, init=older)
    with pytest.raises(gm.InputError, match="Resume with the same init"):
        trainer.fit(graph, tmp_path, resume=True)
    assert np.array_equal(trainer.fit(graph, tmp_path, True, older).vectors, whole.vectors)


def updated(group, folder):
    trainer = dataclasses.replace(
        METHODS["line-both"], samples=5000, group=group, deterministic=True
    )
    return trainer.fit(one_night(trainer), init=folder).vectors


def test_any_number_of_ranks_gives_the_same_update(ranks, tmp_path):
    older_model("line-both").save(tmp_path)
    alone = updated(gm.Group(), tmp_path)
    np.testing.assert_allclose(ranks(3, updated, tmp_path)[1], alone, atol=1e-3)


def test_the_weight_of_a_text_is_its_share_of_the_words():
    trainer = gm.Word2Vec(dim=4, subsample=0, deterministic=True)
    older, text = trainer.fit(["a b c d"] * 100), ["a c", "b d"] * 10
    trained = dataclasses.replace(trainer, update_weight=1).fit(text, init=older).vectors
    wanted = older.vectors + 0.1 * (trained - older.vectors)
    np.testing.assert_allclose(trainer.fit(text, init=older).vectors, wanted, atol=1e-6)


@pytest.mark.parametrize("twin", [" 7", "7.0"])
def test_an_id_that_resembles_another_costs_no_older_id_its_vector(twin):
    def graph(source, target):
        return gm.Graph.from_edges(np.array(source), np.array(target), directed=False)

    older = gm.DeepWalk(dim=8).fit(graph(["7", "b"], ["b", "c"]))
    newer = gm.DeepWalk(dim=8).fit(graph(["7", twin], ["b", "b"]), init=older)
    assert set(newer.ids) == {"7", twin, "b", "c"}
    np.testing.assert_array_equal(newer["c"], older["c"])
