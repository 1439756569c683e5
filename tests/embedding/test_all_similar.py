"""Neighbours for every id, against NumPy, and vectors as a DataFrame."""

import numpy as np
import pytest

import graphmill as gm
from graphmill.ids.id_map import IdMap
from graphmill.vectors.storage import EmbeddingExtras

pd = pytest.importorskip("pandas")
VECTORS = np.random.default_rng(0).normal(size=(50, 6)).astype(np.float32)
TRAINED = np.arange(50) % 7 > 0
KINDS, IDS = np.repeat(["user", "item"], [20, 30]), np.r_[:20, :30]


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    monkeypatch.setattr("graphmill.vectors.model._ANSWERS_PER_BLOCK", 20)


def typed():
    ids = IdMap.joined({"user": IdMap(20), "item": IdMap(30)})
    return gm.Embedding.from_sorted(ids, VECTORS, EmbeddingExtras(trained=TRAINED))


@pytest.mark.parametrize("similarity", ["cosine", "dot"])
@pytest.mark.parametrize(
    ("k", "node_type", "among"), [(3, None, None), (99, None, "item"), (4, "user", "item")]
)
def test_every_trained_id_gets_numpys_neighbours(k, node_type, among, similarity):
    rows = VECTORS / np.linalg.norm(VECTORS, axis=1)[:, None] ** (similarity == "cosine")
    wanted, scores, emb = [], rows @ rows.T, typed()
    for row in np.flatnonzero(TRAINED & np.isin(KINDS, node_type or KINDS)):
        others = np.flatnonzero(TRAINED & np.isin(KINDS, among or KINDS[row]))
        best = [each for each in others[np.argsort(-scores[row, others])] if each != row][:k]
        for rank, other in enumerate(best, 1):
            score = pytest.approx(scores[row, other], abs=1e-5)
            wanted.append((IDS[row], rank, IDS[other], score, KINDS[row], KINDS[other]))
    asked = {"among": among, "similarity": similarity}
    found = emb.all_similar(k, node_type=node_type, **asked).read_pandas()
    assert list(found.itertuples(index=False, name=None)) == wanted
    first = [(each[2], each[3]) for each in wanted if (each[0], each[4]) == (1, "user")]
    assert emb.most_similar(1, k, node_type="user", **asked) == first


def test_the_nearest_by_inner_product_may_be_the_longest():
    emb = gm.Embedding(["long", "near"], [[9, 9], [1, 0]])
    rows, scores = emb.nearest([2, 0], k=2, similarity="dot")
    assert (rows.tolist(), scores.tolist()) == ([0, 1], [18, 2])


@pytest.mark.parametrize("name", ["out.csv", "out.tsv.gz", "out.parquet", "-"])
def test_the_command_writes_the_same_rows(name, cli, tmp_path):
    emb, path = gm.Embedding([f"n,{row}" for row in range(50)], VECTORS), tmp_path / name
    emb.save(tmp_path / "model")
    words = "similar", tmp_path / "model", "--all", "-k", 3, "--similarity", "dot", "-o"
    if name == "-":
        path.write_text(cli(*words, "-").out)
    else:
        assert cli(*words, path, "--json").json["rows"] == 150
    separator = "\t" if "tsv" in name else ","
    found = pd.read_parquet(path) if "parquet" in name else pd.read_csv(path, sep=separator)
    wanted = emb.all_similar(3, similarity="dot").read_pandas()
    pd.testing.assert_frame_equal(found, wanted, check_dtype=False)


def test_one_vector_gives_only_a_header_and_formulas_stay_text(cli, tmp_path):
    header = '"id","rank","neighbor","score"\n'
    assert cli("similar", "-", "--all", "-o", "-", stdin="1 2\na 1 0\n").out == header
    lines = cli("similar", "-", "--all", "-o", "-", stdin="2 2\na 1 0\n=b 1 0\n").out
    assert lines == header + '"\'=b",1,"a",1\n"a",1,"\'=b",1\n'


def test_a_recommenders_items_get_their_neighbours(cli, tmp_path):
    users, items = np.nonzero(np.ones((8, 5)))
    ratings = gm.read_ratings({"user": users, "item": items, "rating": (users + items) % 3 + 1.0})
    model = gm.MatrixFactorization(rank=4, epochs=2).fit(ratings)
    model.save(tmp_path / "model")
    cli("similar", tmp_path / "model", "--all", "-k", 1, "-o", tmp_path / "out.csv")
    wanted = [each[0][0] for each in model.most_similar(range(5), k=1)]
    assert pd.read_csv(tmp_path / "out.csv")["neighbor"].tolist() == wanted


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("", "Name an id, or pass --all."),
        ("1 --all -o -", "not both"),
        ("--all", "go together"),
        ("1 -o -", "go together"),
        ("--all -o - -k 0", "--k is"),
        ("--all -o - --similarity l2", "cosine or dot"),
        ("--all -o - --among shop", '"shop"'),
        ("--all -o out.xlsx", "does not write"),
    ],
)
def test_bad_options_are_refused_before_anything_is_written(words, message, cli, tmp_path):
    typed().save(tmp_path)
    ran = cli("similar", tmp_path, *words.split(), status=2)
    assert message in ran.err and not ran.out


def test_a_frame_is_indexed_by_id():
    frame = typed().to_pandas()
    assert frame.index.names == ["node_type", "id"] and frame.columns[-1] == "v5"
    assert np.array_equal(frame.loc[("item", 3)], VECTORS[23])
    items = typed().to_pandas("item", trained_only=True)
    assert np.array_equal(items.index, IDS[20:][TRAINED[20:]])
    assert np.array_equal(items, VECTORS[20:][TRAINED[20:]])
    words = gm.Embedding(["b", "007"], [[1], [2]]).to_pandas()
    words.loc["b"] += 4
    assert words["v0"].to_dict() == {"007": 2, "b": 5}
