import gzip
import io

import numpy as np
import pyarrow as pa
import pytest
from gensim.models import KeyedVectors
from hypothesis import given
from hypothesis import strategies as st
from pyarrow import parquet

import graphmill as gm
from graphmill.io import sources


def read(content, tmp_path, name="vectors", **options):
    (tmp_path / name).write_bytes(content)
    return gm.read_vectors(tmp_path / name, **options)


def floats(*values):
    return np.array(values, "<f4").tobytes()


@pytest.mark.parametrize("options", [{}, {"binary": True}, {"write_header": False}])
def test_gensims_files_are_read_exactly_across_blocks(tmp_path, monkeypatch, options):
    monkeypatch.setattr(sources, "BLOCK_BYTES", 1000)
    words = ["the", "007", "7", "NA", "#", '"', "東京", "a\xa0b", *(f"w{i}" for i in range(200))]
    theirs = KeyedVectors(9)
    theirs.add_vectors(words, np.random.default_rng(0).normal(size=(len(words), 9)))
    theirs.save_word2vec_format(str(tmp_path / "unnamed"), **options)
    ours = gm.read_vectors(tmp_path / "unnamed", threads=3)
    np.testing.assert_array_equal(ours[words], theirs.vectors)
    assert ours.ids[ours.extras.order].tolist() == words
    assert set(gm.read_vectors(tmp_path / "unnamed", limit=50)) == set(words[:50])


@pytest.mark.parametrize(
    ("name", "shape", "options"),
    [
        ("euclidean_vectors.bin", (2747, 10), {"binary": True}),
        ("karate_embedding.txt", (34, 2), {}),
        ("test_glove.txt", (76, 50), {"no_header": True}),
    ],
)
@pytest.mark.filterwarnings("ignore::ResourceWarning")
def test_published_files(data, name, shape, options):
    ours = gm.read_vectors(data / "formats" / name)
    theirs = KeyedVectors.load_word2vec_format(str(data / "formats" / name), **options)
    assert ours.vectors.shape == shape
    np.testing.assert_array_equal(ours[theirs.index_to_key], theirs.vectors)


@pytest.mark.parametrize(
    "content",
    [
        b"2 2\na 1 2 \nb 3 4 \n",
        b"\xef\xbb\xbf2 2\r\na 1 2\r\n\r\nb  3.0  +4e0",
        b"\n\n2 2\na 1 2\nb 3 4\n\n",
        b"a\t1\t2\nb\t3\t4\n",
        "2 2\na 1 2\nb 3 4\n".encode("utf-16"),
        gzip.compress(b"a 1 2\nb 3 4\n"),
        b"2 2\na " + floats(1, 2) + b"b " + floats(3, 4),
        gzip.compress(b"2 2\na " + floats(1, 2) + b"\nb " + floats(3, 4) + b"\n"),
    ],
)
def test_the_same_vectors_saved_in_other_ways(tmp_path, content):
    for emb in (read(content, tmp_path, "misnamed.bin"), gm.read_vectors(io.BytesIO(content))):
        assert (list(emb), emb.vectors.tolist()) == (["a", "b"], [[1, 2], [3, 4]])


def test_gloves_ids_with_blanks_are_kept(tmp_path):
    emb = read(b"the 1 2\n. . . 3 4\nat name@example.com 5 6\n", tmp_path)
    assert emb[[". . .", "at name@example.com"]].tolist() == [[3, 4], [5, 6]]


def test_a_repeated_id_keeps_its_first_vector(tmp_path):
    with pytest.warns(gm.GraphmillWarning, match='repeats 1 id, such as "b"'):
        emb = read(b"3 2\nb 1 2\na 3 4\nb 5 6\n", tmp_path)
    assert emb.vectors.tolist() == [[3, 4], [1, 2]]


def test_words_cut_in_mid_character_ask_for_an_encoding(tmp_path):
    content = b"2 3\na\xc3 " + floats(1, 2, 3) + b"a\xc4 " + floats(4, 5, 6)
    with pytest.raises(gm.InputError, match="encoding='latin-1'"):
        read(content, tmp_path)
    assert list(read(content, tmp_path, encoding="latin-1")) == ["aÃ", "aÄ"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "holds no vectors"),
        (b"0 5\n", "holds no vectors"),
        (b"3 2\na 1 2\nb 3 4\n", "declares 3 vectors, but holds 2"),
        (b"1 2\na 1 2\nb 3 4\n", "declares 1 vector, but holds more"),
        (b"2 2\na 1 2\nb 3\n", "line 3: there are 1 numbers after the id, not 2"),
        (b"2 2\na 1 2 3\nb 3 4 5\n", "line 2: there are 3 numbers"),
        (b"a 1 2\nb 1,5 3 4\n", 'line 2: "1,5" is not a number'),
        (b"2 2\na 1,5 2,25\nb 3,5 4,25\n", 'line 2: "1,5" is not a number'),
        (b"a 1 2\nb nan 4\n", '"b" holds NaN'),
        (b"a 1 2\nb 1e99 4\n", '"b" holds NaN or infinity'),
        (b"source,target\n1,2\n", "line 1: .* is not an id and numbers"),
        (b"999999999999999 300\na " + floats(1, 2), "would take .* TB"),
        (b"1 99999999999999999999999\na 1 2\n", "must have from 1 to 16,384"),
        (b"1 0\na\n", "must have from 1 to 16,384"),
        (b"2 2\na " + floats(1, 2) + b"b " + floats(3), "cut short in vector 2"),
        (b"2 2\na " + floats(1, 2, 3) + b"b " + floats(4, 5, 6), "does not hold vectors of 2"),
        (b"1 2\na " + floats(1, np.inf), '"a" holds NaN or infinity'),
        (b"5 2\n" + bytes(1 << 17), "does not hold vectors of 2"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_is_named_for_what_it_is(tmp_path, content, message):
    with pytest.raises(gm.InputError, match=message):
        read(content, tmp_path)


@given(
    whole=st.sampled_from(
        [b"2 3\nab 1 2 3\nc 4 5 6\n", b"2 3\nab " + floats(1, 2, 3) + b"\nc " + floats(4, 5, 6)]
    ),
    at=st.integers(0, 34),
    cut=st.integers(0, 6),
    noise=st.binary(max_size=4),
)
def test_damage_gives_sound_vectors_or_a_message(whole, at, cut, noise):
    try:
        emb = gm.read_vectors(io.BytesIO(whole[:at] + noise + whole[at + cut :]))
    except gm.InputError as error:
        assert "the stream" in str(error)
    else:
        assert len(emb.ids) == len(emb.vectors) > 0
        assert np.isfinite(emb.vectors).all()


def as_parquet(**columns):
    parquet.write_table(pa.table(columns), file := io.BytesIO())
    return file.getvalue()


def as_npy(array):
    np.save(file := io.BytesIO(), array)
    return file.getvalue()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"id,v0,v1\n", "holds no vectors"),
        (b"id,v0,v1\na,1\n", "Expected 3 columns"),
        (b"id,v0,v1\na,1,\n", "cannot be read as vectors"),
        (b"id,v0\na,nan\n", '"a" holds NaN'),
        (as_parquet(source=[1], target=[2]), 'has the columns "source", "target"'),
        (as_parquet(id=[1, 2], vector=[[1.0], [1.0, 2.0]]), "several lengths"),
        (as_parquet(id=[1, None], vector=[[1.0], [2.0]]), "missing values"),
        (as_parquet(id=[1], vector=[[1.0, None]]), "missing values"),
        (as_parquet(id=[1], vector=["text"]), "cannot be read as vectors"),
        (as_parquet(id=[1], vector=[[1.0]])[:-9], "cannot be read as vectors"),
        (as_npy(np.eye(3)), "holds 3 vectors, but .*vectors.ids.txt has 2 lines"),
        (as_npy(np.eye(2))[:-3], "cut short"),
        (as_npy(np.ones(2)), "Name a matrix"),
        (as_npy(np.eye(2) * 1e300), '"a" holds NaN or infinity'),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_table_is_named_for_what_it_is(tmp_path, content, message):
    (tmp_path / "vectors.ids.txt").write_text("a\nb\n")
    with pytest.raises(gm.InputError, match=message):
        read(content, tmp_path)


def test_a_matrix_needs_its_ids(tmp_path):
    with pytest.raises(gm.InputError, match=r"v\.ids\.txt beside it"):
        read(as_npy(np.eye(2)), tmp_path, "v.npy")


@pytest.mark.parametrize(("missing", "name"), [(2, ""), (0, ""), (2, "part-*")])
def test_an_angel_export_with_a_part_missing_is_refused(tmp_path, missing, name):
    files = gm.Embedding(range(8), np.eye(8)).export(tmp_path, "angel", slices=4)
    files[missing].unlink()
    with pytest.raises(gm.InputError, match=f"lacks part-0000{missing}"):
        gm.read_vectors(tmp_path / name)
    assert list(gm.read_vectors(files[3])) == [6, 7]
