import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from scipy import io, sparse

import graphmill as gm
from graphmill.evaluation.labels import LabelReadOptions, read_labels
from graphmill.ids.id_map import IdMap

FROM_ONE = IdMap(np.arange(1, 5))
SINGLE = {1: {"a"}, 2: {"b"}, 3: {"a"}, 4: {"c"}}
SEVERAL = {1: {"0", "2"}, 2: {"1"}, 4: {"0", "1", "2"}}
MATRIX = np.array([[1, 0, 1], [0, 1, 0], [0, 0, 0], [1, 1, 1]])


def read(source, id_map=FROM_ONE, **options):
    labels = read_labels(source, id_map, LabelReadOptions(**options))
    rows = zip(id_map.take(labels.rows), labels.membership.toarray(), strict=True)
    return {id: {labels.names[i] for i in np.flatnonzero(row)} for id, row in rows}


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("1,a\n2,b\n3,a\n4,c\n", SINGLE),
        ("Class;Node\r\nc;4\r\na;1\r\nb;2\r\na;3\r\n", SINGLE),
        ("id,age,category\n1,30,a\n2,31,b\n3,32,a\n4,33,c\n", SINGLE),
        ("Id,Label,Group\n1,Ann,a\n2,Bo,b\n3,Cy,a\n4,Di,c\n", SINGLE),
        ("1\t0\t1\ta\n2\t1\t1\tb\n3\t0\t0\ta\n4\t1\t0\tc\n", SINGLE),
        ("id,label\n1,a\n2,\n3,b\n", {1: {"a"}, 3: {"b"}}),
        ("1 0\n1 2\n2 1\n4 0\n4 1\n4 2\n4 2\n", SEVERAL),
        ("1: 0 2\n2: 1\n4: 0 1 2\n", SEVERAL),
        ("movieId,title,genres\n1,A,0|2\n2,B,1\n4,C,0|1|2\n", SEVERAL),
        ("id,x,y\n1,1,1\n2,0,1\n3,0,0\n", {1: {"x", "y"}, 2: {"y"}}),
        ("5\n6\n5\n7\n", {1: {"5"}, 2: {"6"}, 3: {"5"}, 4: {"7"}}),
    ],
)
def test_label_files_as_people_have_them(tmp_path, text, expected):
    (tmp_path / "labels").write_text(text)
    assert read(tmp_path / "labels") == expected


def test_lines_of_many_lengths_are_lists_of_labels(tmp_path):
    expected = {id: set("abc"[: 1 + id % 3]) for id in range(30)}
    lines = [" ".join([str(id), *sorted(names)]) for id, names in expected.items()]
    (tmp_path / "labels").write_text("\n".join(lines))
    assert read(tmp_path / "labels", IdMap(30)) == expected


def test_labels_in_memory():
    assert read({1: "a", 2: "b", 3: "a", 4: "c"}) == SINGLE
    assert read({1: [0, 2], 2: 1, 3: [], 4: {0, 1, 2}}) == SEVERAL
    assert read({"id": [1, 2, 3, 4], "label": list("abac")}) == SINGLE
    assert read(pd.DataFrame({"label": list("abac"), "id": [1, 2, 3, 4]})) == SINGLE
    assert read(pd.Series(list("caba"), index=[4, 3, 2, 1])) == SINGLE
    assert read(np.array(list("abac"))) == read(list("abac")) == SINGLE
    assert read(MATRIX) == read(sparse.csr_array(MATRIX)) == SEVERAL


@pytest.mark.parametrize("first", [0, 1])
def test_a_matrix_counts_nodes_as_the_model_does(tmp_path, first):
    network = sparse.csc_array(np.ones((4, 4)))
    io.savemat(tmp_path / "d.mat", {"network": network, "group": sparse.csc_array(MATRIX * 1.0)})
    np.savez(tmp_path / "d.npz", edges=np.ones((9, 2), int), node_labels=MATRIX)
    np.save(tmp_path / "d.npy", MATRIX)
    expected = {id - 1 + first: names for id, names in SEVERAL.items()}
    for name in ("d.mat", "d.mat/group", "d.npz", "d.npy"):
        assert read(tmp_path / name, IdMap(np.arange(4) + first)) == expected


def test_ids_that_look_shifted_by_one_are_refused():
    with pytest.raises(gm.InputError, match=r"from 1, and the model's ids from 0.*remove the id 4"):
        read({1: "a", 2: "b", 3: "a", 4: "c"}, IdMap(4))
    assert len(read({1: "a", 2: "b", 3: "a"}, IdMap(4))) == 3


def test_ids_without_a_vector_are_counted():
    with pytest.warns(gm.GraphmillWarning, match='1 of the 3 labelled nodes .* "01"'):
        assert read({"1": "a", "2": "b", "01": "c"}) == {1: {"a"}, 2: {"b"}}
    with pytest.raises(gm.InputError, match=r'none of the labelled nodes .* like "1", "2"'):
        read({"x": "a"})


def test_a_table_of_numbers_needs_its_columns_named(tmp_path):
    (tmp_path / "labels").write_text("1 7 5\n2 8 6\n")
    with pytest.raises(gm.InputError, match=r"3 columns.*columns="):
        read(tmp_path / "labels")
    assert read(tmp_path / "labels", columns="1,3") == {1: {"5"}, 2: {"6"}}
    assert read(tmp_path / "labels", label_lists=True) == {1: {"5", "7"}, 2: {"6", "8"}}


def test_labels_without_ids_must_fit_the_model():
    with pytest.raises(gm.InputError, match="no ids"):
        read(np.arange(4), IdMap.of(["a", "b", "c", "d"])[0])
    with pytest.raises(gm.InputError, match="3 rows for 4 nodes"):
        read(np.arange(3))


def test_blogcatalogs_two_label_files_agree(data):
    ids = IdMap(np.arange(1, 10_313))
    listed, matrix = (
        read(data / "blogcatalog" / name, ids) for name in ("group-edges.csv", "blogcatalog.mat")
    )
    assert (len(listed), len(set().union(*listed.values()))) == (10_312, 39)
    assert {id: {str(int(name) + 1) for name in names} for id, names in matrix.items()} == listed


def test_cora_and_tolokers(data):
    cora = read(
        data / "cora" / "cora.content.gz", gm.read_graph(data / "cora" / "cora.cites").id_map
    )
    assert (len(cora), len(set().union(*cora.values())), cora[31336]) == (
        2708,
        7,
        {"Neural_Networks"},
    )
    (path,) = (data / "tolokers").glob("*.npz")
    expected = {id: {str(label)} for id, label in enumerate(np.load(path)["node_labels"])}
    assert read(path, IdMap(11_758)) == expected


def test_a_node_may_have_the_name_of_a_column():
    words = IdMap.of(pa.array(["class", "run"], pa.large_string()))[0]
    assert read({"class": "noun", "run": ["noun", "verb"]}, words) == {
        "class": {"noun"},
        "run": {"noun", "verb"},
    }


def test_a_label_per_node_may_be_missing():
    assert read(("a", None, "a", "c")) == {1: {"a"}, 3: {"a"}, 4: {"c"}}
