"""Which files of a source are read, and the formats that a library parses."""

import gzip
import io
import logging
import re
import sys
import zipfile

import networkx as nx
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.dataset as ds
import pytest
from scipy import sparse

import graphmill as gm
from graphmill.io import reader
from graphmill.io.options import Role


def folder(root, names):
    """The file numbered n holds the one row n,100+n,5."""
    for at, name in enumerate(names.split(",")):
        (path := root / name).parent.mkdir(parents=True, exist_ok=True)
        data = f"{at},{100 + at},5\n".encode()
        path.write_bytes(gzip.compress(data) if name.endswith(".gz") else data)
    return root


def files_read(source):
    return [node for node in gm.read_graph(source, columns="1,2").ids.tolist() if node < 100]


def edges(graph):
    rows, ids = graph.outgoing(), graph.ids.tolist()
    weights = [None] * len(rows.indices) if rows.weight is None else rows.weight.tolist()
    return {(ids[a], ids[b]): w for a, b, w in zip(rows.rows(), rows.indices, weights, strict=True)}


def ratings(source, **settings):
    found = gm.read_ratings(source, **settings)
    matrix = found.to_scipy().tocoo()
    users, items = found.user_ids[matrix.row].tolist(), found.item_ids[matrix.col].tolist()
    return sorted(zip(users, items, matrix.data.tolist(), strict=True))


def test_movielens_1m_gives_its_ratings(tmp_path, caplog):
    (tmp_path / "ratings.dat").write_text("1::10::5::978300760\n2::10::3::978302109\n")
    (tmp_path / "users.dat").write_text("1::F::1::10::48067\n2::M::56::16::70072\n")
    (tmp_path / "movies.dat").write_text("10::GoldenEye (1995)::Action\n")
    with caplog.at_level(logging.INFO, "graphmill"):
        assert ratings(tmp_path) == [(1, 10, 5), (2, 10, 3)]
    assert 'left out: "movies.dat", "users.dat"' in caplog.text


@pytest.mark.parametrize(
    ("names", "read"),
    [
        ("edges.csv,edges_2.csv,edges-part3.csv.gz,nodes.csv", [0, 1, 2]),
        ("a.csv,jan.csv,feb.csv", [0, 1, 2]),
        ("xaa,xab", [0, 1]),
        ("_first.csv,license.csv,_SUCCESS,LICENSE.txt", [0, 1]),
        ("train-0.csv,train-1.csv,test-0.csv,test-1.csv", [0, 1]),
        ("test/edges.csv,train/edges.csv,train/nodes.csv", [1]),
        ("m.te.txt,m.tr.txt", [1]),
        ("meta.club,out.club,README.club", [1]),
    ],
)
def test_the_files_that_a_folder_gives(tmp_path, names, read):
    assert files_read(folder(tmp_path, names)) == read


@pytest.mark.parametrize(
    "names",
    [
        "u1.base,u2.base,u1.test",
        "x.csv,x (1).csv",
        "jan.csv,all.csv",
        "a.csv,b.json",
        "x,nodes",
    ],
)
def test_files_that_may_not_be_one_table_get_a_question(tmp_path, names):
    with pytest.raises(gm.InputError, match="do not look like parts") as asked:
        files_read(folder(tmp_path, names))
    assert len(files_read(str(asked.value).split("as in ")[1].split(", or")[0])) == 1
    assert len(files_read(tmp_path / "*")) == len(names.split(","))


@pytest.mark.parametrize("name", ["more_edges.csv", "edges_v2.csv", "edges (1).csv"])
def test_leaving_out_what_may_be_a_part_is_a_warning(tmp_path, name):
    with pytest.warns(gm.GraphmillWarning, match=re.escape(f'left out: "{name}", "a_nodes.csv"')):
        assert files_read(folder(tmp_path, f"edges.csv,{name},a_nodes.csv")) == [0]


def test_no_file_is_read_twice(tmp_path):
    logs = folder(tmp_path / "logs", "clicks.csv,clicks.csv.gz")
    with zipfile.ZipFile(tmp_path / "logs.zip", "w") as archive:
        for path in logs.iterdir():
            archive.write(path, path.name)
    (tmp_path / "latest").symlink_to(plain := logs / "clicks.csv")
    for source in (logs, logs / "*", tmp_path / "logs.zip", [plain, tmp_path / "latest"]):
        with pytest.raises(gm.InputError, match="would be read twice"):
            gm.ClickTrainer().fit(source)
    plain.rename(logs / "clicks_2.csv")
    assert files_read(logs) == [0, 1]


@pytest.mark.parametrize("shape", [(30, 8), (8, 30), (30, 4), (30, 3), (3, 30)])
def test_a_dense_array_gets_a_question_whose_answers_work(shape, tmp_path):
    dense = np.random.default_rng(0).integers(0, 6, shape)
    np.save(tmp_path / "dense.npy", dense)
    for source in (dense, tmp_path / "dense.npy"):
        with pytest.raises(gm.InputError, match=r"coo_array.*columns='1,2,3'"):
            gm.read_ratings(source)
    sparse.save_npz(tmp_path / "sparse.npz", sparse.coo_array(dense))
    expected = [(*at, dense[*at]) for at in np.argwhere(dense).tolist()]
    assert ratings(sparse.coo_array(dense)) == ratings(tmp_path / "sparse.npz") == expected
    pairs = (dense.T if shape[0] == 3 else dense)[:, :2].tolist()
    assert {*edges(gm.read_graph(dense, True, "1,2,3"))} == {*map(tuple, pairs)}


FRAME = pd.DataFrame({"user": ["007", "a/b c", "7"], "item": [1, 2, 2], "rating": [4.5, 3, 4.5]})
RATINGS = sorted(FRAME.itertuples(index=False, name=None))


def as_text(rows):
    return [(user, str(item), rating) for user, item, rating in rows]


@pytest.mark.parametrize("keys", [["rating"], ["user", "rating"], ["user", "item"]])
@pytest.mark.parametrize("format", ["parquet", "ipc"])
def test_hive_folders_give_their_columns(tmp_path, keys, format):
    root, table = tmp_path / "run=1", pa.table(FRAME)
    ds.write_dataset(table, root, format=format, partitioning=keys, partitioning_flavor="hive")
    for source in (root, root / "**" / "part*", list(root.rglob("part*"))):
        assert as_text(ratings(source)) == as_text(RATINGS)
    with reader.open_source(root) as opened:
        assert sorted(opened.names) == sorted(FRAME)


def test_a_missing_hive_value_is_a_bad_row(tmp_path):
    FRAME.assign(rating=[1, None, 2]).to_parquet(tmp_path, partition_cols=["rating"])
    with pytest.raises(gm.InputError, match=r"HIVE_DEFAULT.*row 1: the rating"):
        ratings(tmp_path)


@pytest.mark.parametrize("pattern", ["", "*/*.csv", "day=*", "**/*.csv"])
def test_text_in_hive_folders_warns_of_the_lost_column(tmp_path, pattern):
    with pytest.warns(gm.GraphmillWarning, match='not read from the folders\' names: "day"'):
        assert files_read(folder(tmp_path, "day=1/part.csv,day=2/part.csv") / pattern) == [0, 1]


@pytest.mark.parametrize("shape", [(10**12, 2), (10**18, 10**18)])
def test_an_array_that_declares_a_huge_shape_is_damaged(tmp_path, shape):
    with (tmp_path / "a.npy").open("wb") as file:
        header = {"descr": "<i8", "fortran_order": False, "shape": shape}
        np.lib.format.write_array_header_1_0(file, header)
    np.savez(tmp_path / "b.npz")
    np.savez(tmp_path / "c.npz", format="csr", shape=(3, 3))
    for name, keys in (("b.npz", ["edges"]), ("c.npz", ["data", "indices", "indptr"])):
        with zipfile.ZipFile(tmp_path / name, "a") as archive:
            for key in keys:
                archive.write(tmp_path / "a.npy", f"{key}.npy")
    for path in tmp_path.iterdir():
        with pytest.raises(gm.InputError, match="cannot be read as a NumPy array"):
            gm.read_graph(path)


def test_a_later_part_does_not_ask_for_a_header_that_was_given(tmp_path):
    (tmp_path / "part-1.csv").write_text("Left,Right\nann,bob\n")
    (tmp_path / "part-2.csv").write_text("Foo,Bar\nann,bob\nbob,ann\n")
    with pytest.raises(gm.InputError, match="not parts of one table"):
        gm.read_graph(tmp_path, header=True)


@pytest.mark.parametrize(
    "text", ["name: A b\ncode: A\nurl: c d\n", "rate: 0.1\nepochs: 5\nloss: l2\nk: 3\nseed: 0\n"]
)
def test_lines_of_a_key_and_a_value_are_no_clicks(text):
    with pytest.raises(gm.InputError, match=r"a key and a value.*separator"):
        gm.read_ratings(io.StringIO(text))
    assert len(gm.read_ratings(io.StringIO(text), separator="space")) == 5


def test_polars_frames():
    frame = pl.DataFrame(FRAME.to_dict("list")).with_columns(pl.col("user").cast(pl.Categorical))
    assert as_text(ratings(frame)) == as_text(ratings(frame.lazy())) == as_text(RATINGS)


def test_any_networkx_attribute_can_be_named():
    source = nx.DiGraph([(1, 2, {"calls": 7, "source": "phone"}), (2, 3, {"calls": 2})])
    assert edges(gm.read_graph(source, columns={"weight": "calls"})) == {(1, 2): 7, (2, 3): 2}
    assert not gm.read_graph(source).weighted


@pytest.mark.parametrize("write", [nx.write_gml, nx.write_graphml, nx.write_pajek])
@pytest.mark.parametrize("kind", [nx.Graph, nx.DiGraph])
def test_graph_files_keep_direction_weights_and_isolated_nodes(tmp_path, write, kind):
    source = kind([("zoé", "al", {"weight": 2.5}), ("al", "b c", {"weight": 1.0})])
    source.add_node("alone")
    write(source, tmp_path / "g.gz")
    graph = gm.read_graph(tmp_path / "g.gz")
    assert (graph.directed, graph.ids.tolist()) == (source.is_directed(), sorted(source))
    assert edges(graph) == edges(gm.read_graph(source))


@pytest.mark.parametrize(
    ("name", "counts"),
    [
        ("dolphins.net", (62, 159, False)),
        ("football.gml", (115, 613, False)),
        ("air-routes-small.graphml.gz", (47, 1390, True)),
    ],
)
def test_public_graph_files(data, name, counts):
    graph = gm.read_graph(data / "formats" / name)
    assert (graph.num_nodes, graph.num_edges, graph.directed) == counts


GRAPH = '<graph edgedefault="directed"><edge source="a" target="b"/></graph>'
GRAPHML = '<graphml xmlns="http://graphml.graphdrawing.org/xmlns">{}</graphml>'
DEFAULT = '<key id="w" for="edge" attr.name="weight" attr.type="int"><default>3</default></key>'
GML = 'Creator "x"\ngraph\n[ directed 1 node [ id 1 ] node [ id 2 ] {0} {0} ]'


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("% a note\n*Vertices 3\n*Edges\n*Arcs\n1 2 4\n", {(1, 2): 4}),
        ("*Vertices 2 1\r\n1 a\r\n2 b\r\n*Arcs\r\n2 1\r\n*Edges\r\n", {("b", "a"): None}),
        (GML.format("edge [ source 1 target 2 value 3 ]"), {(1, 2): 6}),
        (GRAPHML.format(DEFAULT + GRAPH), {("a", "b"): 3}),
        ('<!DOCTYPE graphml SYSTEM "absent.dtd">' + GRAPHML.format(GRAPH), {("a", "b"): None}),
    ],
)
def test_graph_files_as_other_tools_write_them(text, expected):
    assert edges(gm.read_graph(io.StringIO(text))) == expected


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("*Vertices 3\n*Arcs\n1 2\n*Edges\n2 3\n", "one list"),
        ("*Vertices 3\n*Arcslist\n1 2 3\n", "one list"),
        ("*Vertices 2\n1 a\n2 a\n*Arcs\n1 2\n", "a label of its own"),
        (f"*Vertices {10**15}\n", "would take"),
        (GRAPHML.format(GRAPH * 2), "several graphs"),
        (GRAPHML.format(GRAPH)[:-5], "cut short"),
        ('<!DOCTYPE graphml [<!ENTITY a "b">]>' + GRAPHML.format("&a;"), "may expand"),
        ('<!DOCTYPE graphml [<!ENTITY a SYSTEM "absent">]>' + GRAPHML.format("&a;"), "may expand"),
    ],
)
def test_graph_files_that_would_be_misread_are_refused(text, message):
    with pytest.raises(gm.InputError, match=message):
        gm.read_graph(io.StringIO(text))


def test_without_networkx_the_error_says_how_to_install_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "networkx", None)
    with pytest.raises(ImportError, match=r"pip install .*\[networkx\]"):
        gm.read_graph(io.StringIO(GRAPHML.format(GRAPH)))


def test_ogbs_binary_layout(tmp_path):
    (raw := tmp_path / "raw").mkdir()
    arrays = {"edge_index": [[0, 1], [3, 2]], "num_edges_list": [2], "node_feat": np.ones((6, 2))}
    np.savez(raw / "data.npz", num_nodes_list=[6], **arrays)
    np.savez(raw / "node-label.npz", node_label=np.ones(6))
    for source in (folder(tmp_path, "split/time/train.csv.gz"), raw, raw / "data.npz"):
        graph = gm.read_graph(source, directed=True)
        assert (graph.num_nodes, [*edges(graph)]) == (6, [(0, 3), (1, 2)])
    np.savez(raw / "data.npz", num_nodes_list=[4, 2], **arrays)
    with pytest.raises(gm.InputError, match="exactly one graph"):
        gm.read_graph(tmp_path)


def test_arrays_are_read_from_streams_and_beside_others():
    np.save(file := io.BytesIO(), np.array([[11, 12], [12, 13], [13, 14]]))
    for data in (file.getvalue(), gzip.compress(file.getvalue())):
        assert gm.read_graph(io.BytesIO(data)).num_edges == 3
    bare = {"adj_data": [2], "adj_indices": [1], "adj_indptr": [0, 1, 1], "adj_shape": [2, 2]}
    np.savez(file := io.BytesIO(), **bare)
    file.seek(0)
    assert edges(gm.read_graph(file)) == {(0, 1): 2}
    np.savez(file := io.BytesIO(), a=[1], b=[2], c=[3, 4])
    file.seek(0)
    rows = reader.read(file, [Role("a", "id"), Role("b", "id")])
    assert rows.table.facts.remarks == ['left out: "c"']
