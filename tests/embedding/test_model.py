import re

import numpy as np
import pytest

import graphmill as gm
from graphmill import store
from graphmill.ids.id_map import IdMap
from graphmill.training.model import Record
from graphmill.vectors.storage import EmbeddingExtras


@pytest.fixture
def shop():
    """Users 1 and 2, and items 2, 3 and 4."""
    ids = IdMap.joined({"user": IdMap(np.array([1, 2])), "item": IdMap(np.array([2, 3, 4]))})
    return gm.Embedding(ids, np.float32([[1, 0], [0, 1], [1, 1], [5, 1], [-1, 0]]))


def test_rows_follow_sorted_ids_and_lookups_match_the_written_form():
    emb = gm.Embedding(["7", "b", "007"], [[1, 0], [2, 0], [3, 0]])
    assert list(emb) == emb.ids.tolist() == ["007", "7", "b"]
    assert emb[7].tolist() == [1, 0]
    assert emb[["b", "007"]][:, 0].tolist() == [2, 3]
    assert (len(emb), emb.dim, "b" in emb, "07" in emb, None in emb) == (3, 2, True, False, False)
    with pytest.raises(KeyError, match='no id "c"'):
        emb["c"]


def test_padded_rows_are_neither_copied_nor_searched(tmp_path):
    padded = np.random.default_rng(0).normal(size=(50, 16)).astype(np.float32)
    emb = gm.Embedding(IdMap(50), padded[:, :5])
    assert np.shares_memory(emb.vectors, padded)
    assert not emb.vectors.flags.writeable
    emb.save(tmp_path)
    assert gm.load(tmp_path).most_similar([3, 4]) == emb.most_similar([3, 4])


def test_most_similar_equals_gensims():
    from gensim.models import KeyedVectors

    words, vectors = [f"w{i}" for i in range(400)], np.random.default_rng(1).normal(size=(400, 20))
    theirs, ours = KeyedVectors(20), gm.Embedding(words, vectors)
    theirs.add_vectors(words, vectors)
    batched = ours.most_similar(words[:40], k=7, threads=3)
    for word, answer in zip(words[:40], batched, strict=True):
        ids, cosines = zip(*theirs.most_similar(word, topn=7), strict=True)
        for found in (answer, ours.most_similar(word, k=7)):
            assert [id for id, _ in found] == list(ids)
            np.testing.assert_allclose([cosine for _, cosine in found], cosines, atol=1e-5)


def test_an_id_is_not_its_own_neighbour_even_beside_twins_and_zeros():
    emb = gm.Embedding([1, 2, 3], [[2, 0], [2, 0], [0, 0]])
    assert emb.most_similar([2, 3, 2], k=9) == [
        [(1, 1.0), (3, 0.0)],
        [(1, 0.0), (2, 0.0)],
        [(1, 1.0), (3, 0.0)],
    ]
    assert emb.most_similar([]) == []
    assert gm.Embedding(["only"], [[1]]).most_similar("only") == []


def test_nearest_takes_any_vector():
    emb = gm.Embedding(["east", "north", "west"], [[1, 0], [0, 1], [-1, 0]])
    rows, cosines = emb.nearest([30, 40], k=2)
    assert emb.ids[rows].tolist() == ["north", "east"]
    np.testing.assert_allclose(cosines, [0.8, 0.6], rtol=1e-6)
    assert emb.nearest([[1, 0], [-1, 0]], k=1)[0].tolist() == [[0], [2]]
    with pytest.raises(gm.InputError, match="NaN"):
        emb.nearest([np.nan, 1])


def test_node_types_keep_their_ids_apart(shop):
    assert shop.node_types == {"user": range(2), "item": range(2, 5)}
    assert shop.index_of(2, "item") == 2
    assert shop[3].tolist() == [5, 1]
    assert [[id for id, _ in each] for each in shop.most_similar([3, 1])] == [[2, 4], [2]]
    assert [id for id, _ in shop.most_similar(1, among="item")] == [3, 2, 4]
    with pytest.raises(gm.InputError, match="node_type='user' or node_type='item'"):
        shop[2]
    with pytest.raises(KeyError, match='no id "9"'):
        shop[[1, 9]]


def test_a_save_keeps_everything(tmp_path, shop):
    about = {"history": [{"epoch": 1}], "settings": {"method": "line"}, "scores": {"auc": 0.5}}
    context, order = np.ones((5, 7), np.float32), np.arange(5)[::-1]
    gm.Embedding.from_sorted(
        shop.id_map, shop.vectors, EmbeddingExtras(context, order), Record(**about)
    ).save(tmp_path)
    back = gm.load(tmp_path, verify=True)
    assert {name: getattr(back, name) for name in about} == about
    assert (back.node_types, back.ids.tolist()) == (shop.node_types, [1, 2, 2, 3, 4])
    for found, expected in [
        (back.vectors, shop.vectors),
        (back.extras.context, context),
        (back.extras.order, order),
    ]:
        np.testing.assert_array_equal(found, expected)


@pytest.mark.parametrize(
    "arrays",
    [
        {"vectors": np.ones((3, 2), np.float32)},
        {"vectors": np.ones((2, 2), np.float64)},
        {"vectors": np.ones((2, 2), np.float32), "order": np.array([0, 5])},
        {"vectors": np.ones((2, 2), np.float32), "context": np.ones((1, 2), np.float32)},
        {"vectors": np.ones((2, 2), np.float32), "trained": np.ones(3, bool)},
        {"vectors": np.ones((2, 2), np.float32), "edges": np.uint64([4])},
    ],
)
def test_a_save_that_does_not_add_up_is_called_damaged(tmp_path, arrays):
    with store.saving(tmp_path, "embedding") as writer:
        writer.meta.update(settings={}, history=[], scores={})
        IdMap(2).write(writer, "ids")
        for name, array in arrays.items():
            writer.array(name, array)
    with pytest.raises(gm.InputError, match="is damaged"):
        gm.load(tmp_path)


@pytest.mark.parametrize(
    ("ids", "vectors", "message"),
    [
        (["a", "a"], [[1], [2]], '"a" has several vectors'),
        (["a"], [[1], [2]], "1 ids, but 2 vectors"),
        (["b", "a"], [[np.nan], [2]], '"b" holds NaN'),
        (["a", "b"], [1, 2], "numbers in rows"),
        (["a"], [["x"]], "numbers in rows"),
    ],
)
def test_bad_vectors_are_refused(ids, vectors, message):
    with pytest.raises(gm.InputError, match=message):
        gm.Embedding(ids, vectors)


def test_a_dict_of_vectors_can_be_wrapped():
    vectors = {"b": [1, 0], "a": [0, 1]}
    assert gm.Embedding(vectors.keys(), list(vectors.values()))["b"].tolist() == [1, 0]


@pytest.fixture
def half_trained(tmp_path):
    """Only the even ones of 60 nodes have edges."""
    ring = np.arange(0, 60, 2)
    graph = gm.Graph.from_edges(ring, np.roll(ring, 1), directed=False, num_nodes=60)
    gm.DeepWalk(dim=4).fit(graph).save(tmp_path)
    return gm.load(tmp_path)


def test_nodes_without_edges_are_nobodys_neighbours(half_trained):
    model, even = half_trained, list(range(0, 60, 2))
    plain = gm.Embedding(even, model[even])
    for k in (3, 100):
        assert model.most_similar(0, k) == plain.most_similar(0, k)
        assert model.most_similar(even, k) == plain.most_similar(even, k)
        for queries in (model[1], model[[1, 2]]):
            found, wanted = model.nearest(queries, k), plain.nearest(queries, k)
            assert np.array_equal(model.ids[found[0]], plain.ids[wanted[0]])


def test_a_node_without_edges_does_not_fail_a_batch(half_trained):
    with pytest.warns(gm.GraphmillWarning, match='1 of the 2 ids, such as "1", were never trained'):
        assert [len(each) for each in half_trained.most_similar([1, 2])] == [0, 10]


def test_the_report_shows_no_node_without_edges(half_trained, tmp_path):
    gm.write_report(half_trained, tmp_path / "page.html", layout="pca")
    page = (tmp_path / "page.html").read_text("utf-8")
    assert "30 of 60 vectors" in page
    shown = re.findall(r">(\d+)<", page.partition("<h2>Neighbours")[2].partition("</section>")[0])
    assert len(shown) == 8 * 6
    assert all(int(id) % 2 == 0 for id in shown)


def test_labelled_nodes_without_edges_are_left_out_and_counted(half_trained):
    labels = np.arange(60) // 30
    with pytest.warns(gm.GraphmillWarning, match=r"30 of the 60 labelled nodes .* never trained"):
        scores = gm.evaluate(half_trained, labels=labels)
    assert scores == gm.evaluate(
        gm.Embedding(range(30), half_trained.vectors[::2]), labels=labels[::2]
    )
    with pytest.raises(gm.InputError, match=r"none of the labelled nodes .* never trained"):
        gm.evaluate(half_trained, labels={1: "a", 3: "b"})


def test_word_pairs_that_were_never_trained_are_left_out(half_trained):
    pairs = {"word1": [0, 0, 0, 1], "word2": [2, 10, 30, 0], "similarity": [3, 2, 1, 0]}
    with pytest.warns(gm.GraphmillWarning, match="1 of the 4 word pairs"):
        assert gm.evaluate(half_trained, word_pairs=pairs)["word_pairs"] == 3
