import csv
import subprocess
import sys

import numpy as np
import pytest
from gensim.models import KeyedVectors
from pyarrow import parquet

import graphmill as gm
from graphmill.ids.id_map import IdMap
from graphmill.io import vector_files
from graphmill.vectors.storage import EmbeddingExtras

WORDS = ["the", "007", "7", "NA", "東京", 'say,"hi"', "=1+1", *(f"w{i}" for i in range(93))]
VECTORS = np.random.default_rng(0).normal(size=(100, 6)).astype(np.float32)


@pytest.fixture
def emb(monkeypatch):
    monkeypatch.setattr(vector_files, "_BLOCK_VALUES", 100)
    monkeypatch.setattr(vector_files, "_VALUES_PER_ROW_GROUP", 100)
    return gm.Embedding(WORDS, VECTORS)


def lines(path):
    return path.read_text("utf-8").splitlines()


@pytest.mark.parametrize(
    ("name", "format", "options"),
    [
        ("v.txt", None, {}),
        ("v.txt.gz", None, {}),
        ("v.bin", None, {"binary": True}),
        ("v.bin.gz", None, {"binary": True}),
        ("v.txt", "glove", {"no_header": True}),
    ],
)
@pytest.mark.filterwarnings("ignore::ResourceWarning")
def test_gensim_and_we_load_the_export_exactly_and_in_order(emb, tmp_path, name, format, options):
    (path,) = emb.export(tmp_path / name, format)
    theirs = KeyedVectors.load_word2vec_format(str(path), **options)
    assert theirs.index_to_key == WORDS
    np.testing.assert_array_equal(theirs.vectors, VECTORS)
    np.testing.assert_array_equal(gm.read_vectors(path)[WORDS], VECTORS)


def test_parquet(emb, tmp_path):
    table = parquet.read_table(emb.export(tmp_path / "v.parquet")[0])
    assert table.to_pydict() == {"id": WORDS, "vector": VECTORS.tolist()}


def test_npy_comes_with_its_ids(emb, tmp_path):
    matrix, ids = emb.export(tmp_path / "v.npy")
    assert (ids.name, lines(ids)) == ("v.ids.txt", WORDS)
    np.testing.assert_array_equal(np.load(matrix), VECTORS)


def test_csv_holds_no_formula(emb, tmp_path):
    header, *rows = csv.reader(lines(emb.export(tmp_path / "v.csv")[0]))
    assert header == ["id", "v0", "v1", "v2", "v3", "v4", "v5"]
    assert [row[0] for row in rows] == [word.replace("=", "'=") for word in WORDS]
    np.testing.assert_array_equal(np.float32([row[1:] for row in rows]), VECTORS)


def test_angels_slices(emb, tmp_path):
    files = emb.export(tmp_path / "out", "angel", slices=3)
    assert [file.name for file in files] == ["part-00000", "part-00001", "part-00002"]
    assert sorted((tmp_path / "out").iterdir()) == files
    ids, values = zip(*(line.split(":") for file in files for line in lines(file)), strict=True)
    assert list(ids) == WORDS
    np.testing.assert_array_equal(np.float32([row.split(" ") for row in values]), VECTORS)


def test_the_projectors_files(emb, tmp_path):
    vectors, metadata, config = emb.export(tmp_path, "tensorboard")
    assert lines(metadata) == WORDS
    np.testing.assert_array_equal(np.loadtxt(vectors, np.float32, delimiter="\t"), VECTORS)
    assert f'tensor_path: "{vectors.name}"' in config.read_text()
    assert f'metadata_path: "{metadata.name}"' in config.read_text()


@pytest.mark.parametrize(
    ("format", "id"),
    [
        *(("word2vec", id) for id in ["New York", "a\tb", "a\nb", "", "\ufeffa"]),
        *((format, "New York") for format in ["word2vec-binary", "glove", "angel"]),
        ("angel", "a:b"),
        ("npy", "a\nb"),
        ("tensorboard", "a\tb"),
    ],
)
def test_an_id_that_would_read_back_wrong_is_refused_with_a_remedy(tmp_path, format, id):
    emb = gm.Embedding(["fine", id], VECTORS[:2])
    with pytest.raises(gm.InputError, match=r"cannot hold\. Pass format='parquet'"):
        emb.export(tmp_path / "out", format)
    assert not list(tmp_path.iterdir())
    (path,) = emb.export(tmp_path / "out", "parquet")
    assert parquet.read_table(path)["id"].to_pylist() == ["fine", id]


def test_blanks_can_be_replaced_unless_ids_would_merge(tmp_path):
    emb = gm.Embedding(["New York", "New_York"], VECTORS[:2])
    (path,) = emb.export(tmp_path / "v.txt", replace_spaces="\\")
    np.testing.assert_array_equal(gm.read_vectors(path)["New\\York"], VECTORS[0])
    with pytest.raises(gm.InputError, match='several ids would be "New_York"'):
        emb.export(path, replace_spaces="_")


def test_node_types_stay_apart(tmp_path):
    ids = IdMap.joined({"user": IdMap(2), "item": IdMap(3)})
    emb = gm.Embedding.from_sorted(
        ids, VECTORS[:5], EmbeddingExtras(order=np.array([4, 0, 2, 1, 3]))
    )
    both = gm.read_vectors(emb.export(tmp_path / "v.bin")[0])
    np.testing.assert_array_equal(both[["user/1", "item/1"]], VECTORS[[1, 3]])
    items = gm.read_vectors(emb.export(tmp_path / "v.txt", node_type="item")[0])
    np.testing.assert_array_equal(items.vectors, VECTORS[2:5])
    table = parquet.read_table(emb.export(tmp_path / "v.parquet")[0]).to_pydict()
    assert table["id"] == [2, 0, 0, 1, 1]
    assert table["node_type"] == ["item", "user", "item", "user", "item"]


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("v.xyz", {}, "does not say which format"),
        ("v.txt", {"format": "pickle"}, "must be one of word2vec"),
        ("v.txt", {"slices": 2}, "applies only to format='angel'"),
        ("v.npy.gz", {}, "cannot be piped or gzipped"),
        ("", {"format": "angel"}, "exists already"),
        ("", {"format": "csv"}, "is a folder"),
    ],
)
def test_a_bad_request_touches_nothing(emb, tmp_path, name, options, message):
    (tmp_path / "part-00000").write_text("someone else's")
    with pytest.raises(gm.InputError, match=message):
        emb.export(tmp_path / name, **options)
    assert [file.read_text() for file in tmp_path.iterdir()] == ["someone else's"]


def test_exports_do_not_import_pandas(tmp_path):
    script = (
        "import sys, graphmill as gm; vectors = gm.Embedding(['a', 'b'], [[1, 2], [3, 4]])\n"
        "for ending in ('txt', 'bin', 'csv', 'npy', 'parquet'): vectors.export('v.' + ending)\n"
        "print('pandas' in sys.modules)"
    )
    ran = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True)
    assert ran.stdout.split() == [b"False"], ran.stderr


@pytest.mark.parametrize("format", vector_files.FORMATS)
@pytest.mark.parametrize(
    "ids", [[*WORDS[2:], "@ann", "-x9"], [*range(94, -5, -1), 2**62], range(100)]
)
def test_every_export_reads_back(emb, tmp_path, format, ids):
    ids, options = list(ids), {"slices": 120} if format == "angel" else {}
    gm.Embedding(ids, VECTORS).export(tmp_path / "out", format, **options)
    back = gm.read_vectors(tmp_path / "out")
    assert back.ids[back.extras.order].tolist() == ids
    np.testing.assert_array_equal(back[ids], VECTORS)
    assert set(gm.read_vectors(tmp_path / "out", limit=30)) == set(ids[:30])


@pytest.mark.parametrize("name", ["v.csv", "v.csv.gz", "v.parquet"])
def test_tables_give_back_any_id(tmp_path, name):
    ids = ["", " a ", "a\r\nb", "'tis", "'-5", "-5", "\t=x", "null", "1.0", "#c", "New York"]
    (path,) = gm.Embedding(ids, VECTORS[: len(ids), :1]).export(tmp_path / name)
    np.testing.assert_array_equal(gm.read_vectors(path)[ids], VECTORS[: len(ids), :1])


def test_parquet_gives_back_node_types(tmp_path):
    graph = gm.read_graph(([2, 10], ["y", "x"]), bipartite=True)
    model = gm.DeepWalk(dim=4).fit(graph)
    back = gm.read_vectors(model.export(tmp_path / "v.parquet")[0])
    assert (back.node_types, list(back)) == (model.node_types, list(model))
    np.testing.assert_array_equal(back.vectors, model.vectors)


def test_one_file_of_a_folder_is_not_taken_for_gloves(emb, tmp_path):
    for format, options in (("tensorboard", {}), ("angel", {"slices": 1})):
        path = emb.export(tmp_path / format, format, **options)[0]
        np.testing.assert_array_equal(gm.read_vectors(path)[WORDS], VECTORS)
        model = gm.DeepWalk(dim=6).fit(gm.read_graph((["the"], ["new"])), init=path.parent)
        assert len(model) == 101
    (tmp_path / "part-00000").write_text("user:1 1 2\nuser:2 3 4\n")
    assert list(gm.read_vectors(tmp_path / "part-00000")) == ["user:1", "user:2"]


def test_harps_factors_read_back(tmp_path):
    ratings = {"user": [1, 1, 2], "item": [7, 8, 9], "rating": [1.0, 3, 5]}
    model = gm.MatrixFactorization(rank=3, epochs=1, biases=False).fit(ratings)
    model.export(tmp_path, "harp", slices=2)
    np.testing.assert_array_equal(gm.read_vectors(tmp_path / "H-*")[[7, 8, 9]], model.item_factors)


@pytest.mark.parametrize("format", vector_files.FORMATS)
def test_untrained_vectors_are_marked_or_counted_or_left_out(tmp_path, format):
    model = gm.DeepWalk(dim=4).fit(gm.Graph.from_edges([0, 2], [2, 3], directed=False))
    if format == "parquet":
        back = gm.read_vectors(model.export(tmp_path / "all", format)[0])
        assert back.trained.tolist() == [True, False, True, True]
    else:
        with pytest.warns(gm.GraphmillWarning, match="1 of the 4 .* never trained.*trained_only"):
            model.export(tmp_path / "all", format)
    np.testing.assert_array_equal(gm.read_vectors(tmp_path / "all").vectors, model.vectors)
    model.export(tmp_path / "some", format, trained_only=True)
    np.testing.assert_array_equal(gm.read_vectors(tmp_path / "some").vectors, model[[0, 2, 3]])
