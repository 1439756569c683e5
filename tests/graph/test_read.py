import gzip
import io
import logging
import subprocess
import sys

import networkx as nx
import numpy as np
import pandas as pd
import pytest
import scipy.io
from hypothesis import given
from hypothesis import strategies as st
from scipy import sparse

import graphmill as gm


def read(text, **settings):
    return gm.read_graph(io.StringIO(text), **settings)


def arcs(graph):
    """{(source id, target id): weight}"""
    rows, ids = graph.outgoing(), graph.ids.tolist()
    weights = [None] * len(rows.indices) if rows.weight is None else rows.weight.tolist()
    return {(ids[a], ids[b]): w for a, b, w in zip(rows.rows(), rows.indices, weights, strict=True)}


@pytest.mark.parametrize(
    ("path", "nodes", "edges", "traits"),
    [
        ("cora/cora.cites", 2708, 5278, ""),
        ("blogcatalog/edges.csv.gz", 10_312, 333_983, ""),
        ("blogcatalog/blogcatalog.mat", 10_312, 333_983, ""),
        ("tolokers/tolokers.npz", 11_758, 519_000, ""),
        ("web-notredame/web-NotreDame.txt.gz", 325_729, 1_497_134, "directed"),
        ("wiki-vote/Wiki-Vote.txt.gz", 7115, 103_689, "directed"),
        ("ogbl-ddi", 4267, 1_067_911, ""),
        ("string-yeast/*.gz", 5925, 176_303, "weighted"),
        ("collegemsg/CollegeMsg.txt.gz", 1899, 59_835, "directed timed"),
        ("wn18rr/WN18RR.tar.gz", 40_559, 86_835, "directed edge_types"),
        ("formats/power-US-Grid.mtx", 4941, 6594, ""),
        ("formats/testcorpus.mm", 9 + 12, 28, "weighted node_types"),
        ("formats/ca-netscience.mtx", 379, 914, ""),
        ("formats/cora.edges", 2708, 5278, "weighted"),
        ("formats/out.opsahl-ucsocial.gz", 1899, 59_835, "directed weighted timed"),
        ("formats/karate.edges", 34, 78, ""),
        ("formats/karate.adjlist", 34, 78, ""),
        ("formats/p2p-Gnutella08.edgelist", 6301, 20_777, ""),
        ("formats/lesmis.nx.edgelist", 77, 254, "weighted"),
        ("formats/lesmis.parquet", 77, 254, "weighted"),
    ],
)
def test_public_graphs_read_with_their_true_counts(data, path, nodes, edges, traits):
    described = gm.read_graph(data / path).describe()
    assert (described.pop("nodes"), described.pop("edges")) == (nodes, edges)
    assert {name for name in described if described[name]} - {"ids"} == set(traits.split())


NODE = st.integers(-3, 12) | st.sampled_from([2**40, 2**63 - 1])


@given(st.lists(st.tuples(NODE, NODE, st.integers(1, 9)), min_size=1, max_size=19), st.booleans())
def test_a_file_gives_the_graph_that_a_dict_would(edges, odd):
    edges = [("007" if odd and a == 0 else a, b, weight) for a, b, weight in edges]
    as_id = str if any(a == "007" for a, _, _ in edges) else int
    expected = {}
    for a, b, weight in edges:
        expected[as_id(a), as_id(b)] = expected.get((as_id(a), as_id(b)), 0) + weight
    graph = read("".join(f"{a} {b} {weight}\n" for a, b, weight in edges), directed=True)
    assert arcs(graph) == expected
    assert graph.ids.tolist() == sorted({node for pair in expected for node in pair})


MARKET = "%%MatrixMarket matrix coordinate real {}\n%note\n3 3 2\n"


@pytest.mark.parametrize(
    ("text", "directed", "edges"),
    [
        ("1 2\n2 1\n", False, 1),
        ("# Directed graph: x\n1 2\n2 1\n", True, 2),
        ("# Undirected graph: x\n1 2 1082040961\n", False, 1),
        ("% asym unweighted\n1 2\n2 1\n", True, 2),
        ("1 2 1082040961\n1 2 1082040999\n", True, 2),
        ("a likes b\nb likes c\na hates b\n", True, 3),
        ("Source,Target,Type,Id,Label,timeset,Weight\n1,2,Directed,0,,,1\n", True, 1),
        ("Source,Target,Type\n1,2,Undirected\n2,1,Undirected\n", False, 1),
        (":START_ID,:END_ID\n1,2\n2,1\n", True, 2),
        (MARKET.format("general") + "1 2 5\n2 1 5\n", False, 1),
        (MARKET.format("general") + "1 2 5\n2 1 6\n", True, 2),
        (MARKET.format("symmetric") + "2 1 5\n3 3 6\n", False, 2),
    ],
)
def test_direction_is_the_files_unless_the_caller_says(text, directed, edges):
    graph = read(text)
    assert (graph.directed, graph.num_edges) == (directed, edges)
    if "2 1 6" not in text:
        assert read(text, directed=not directed).directed is not directed


def test_a_symmetric_matrix_read_as_directed_has_both_arcs():
    text = MARKET.format("symmetric") + "2 1 5\n3 3 6\n"
    assert arcs(read(text, directed=True)) == {(1, 2): 5, (2, 1): 5, (3, 3): 6}


def test_unix_times_are_not_weights_unless_asked():
    assert read("1 2 1082040961\n").outgoing().time.tolist() == [1082040961]
    assert not read("1 2 1082040961000\n").weighted
    assert read("1 2 1082040961\n", columns="source,target,weight").weighted
    assert not read("1 2 0.5\n", columns="1,2").weighted


@pytest.mark.parametrize("separator", ", \t")
def test_a_date_keeps_its_time_of_day(separator):
    text = "1,2,1970-01-01 00:00:07\n1,3,1970-01-01 00:01:00\n".replace(",", separator)
    assert read(text).outgoing().time.tolist() == [7 * 10**9, 60 * 10**9]


def test_a_weak_name_does_not_turn_edges_round():
    assert list(arcs(read("product_id,related_id\n1,2\n", directed=True))) == [(1, 2)]
    assert list(arcs(read("to,from\n1,2\n", directed=True))) == [(2, 1)]


def test_triples_are_found_in_either_order():
    for text in ("a likes b\nb likes c\nc hates a\n", "a b likes\nb c likes\nc a hates\n"):
        graph = read(text)
        assert (graph.ids.tolist(), graph.edge_types) == (["a", "b", "c"], ("hates", "likes"))
        assert graph.outgoing().edge_type.tolist() == [1, 1, 0]


@pytest.mark.parametrize(
    ("text", "settings"),
    [
        ("1,1\n2,1\n", {"bipartite": True}),
        ("% bip unweighted\n1 1\n2 1\n", {}),
        (":START_ID(A),:END_ID(B)\n1,1\n2,1\n", {}),
    ],
)
def test_two_id_spaces_stay_apart(text, settings):
    graph = read(text, **settings)
    assert graph.node_types == {"source": range(2), "target": range(2, 3)}
    assert graph.neighbors(graph.index_of(1, "source")).tolist() == [graph.index_of(1, "target")]


def test_repeats_can_be_kept_and_edge_ids_are_rows():
    assert read("1 2\n1 2\n", keep_repeats=True).num_edges == 2
    assert read("9 5\n\n5 7\n9 5\n", directed=True).outgoing(edge_ids=True).edge_id.tolist() == [
        1,
        0,
    ]


@pytest.mark.parametrize(
    ("text", "settings"),
    [
        ("1 2 3\n2 1\n3 1\n4\n", {}),
        ("1: 2 3\n4:\n", {}),
        ("1\t2,3\n4\t\n", {}),
        ("1 2 3\n4\n", {"adjacency": True}),
    ],
)
def test_adjacency_lists_keep_nodes_without_edges(text, settings):
    graph = read(text, **settings)
    assert graph.ids.tolist() == [1, 2, 3, 4]
    assert set(arcs(graph)) == {(1, 2), (2, 1), (1, 3), (3, 1)}


class Record:
    """Yields its attributes, as PyG's and pydantic's objects do."""

    def __iter__(self):
        return iter([("left", "a"), ("right", "b")])

    def __len__(self):
        return 2


@pytest.mark.parametrize("source", [Record(), [Record()] * 3, (Record(), Record())])
@pytest.mark.parametrize("reader", [gm.read_graph, gm.read_ratings, gm.ClickTrainer().fit])
def test_an_unknown_object_is_not_read_as_rows(reader, source):
    with pytest.raises(gm.InputError, match=r"Record cannot be read|is not a row"):
        reader(source)


def test_collections_and_iterators_of_rows():
    pairs = [(0, 1), (1, 2), (2, 3)]
    view = nx.path_graph(4).edges(data="weight", default=1)
    for source in (iter(pairs), set(pairs), dict(pairs).items(), list(np.array(pairs)), view):
        assert arcs(gm.read_graph(source, directed=True)).keys() == set(pairs)


def test_networkx_graphs_and_files(tmp_path):
    source = nx.gnm_random_graph(30, 80, seed=0, directed=True)
    for at, (_, _, attributes) in enumerate(source.edges(data=True)):
        attributes.update({"weight": np.float64(at / 4), "note": "a, b"} if at % 3 else {})
    expected = {(a, b): weight for a, b, weight in source.edges(data="weight", default=1)}
    nx.write_edgelist(source, tmp_path / "edges")
    nx.write_adjlist(source, tmp_path / "lists")
    assert arcs(gm.read_graph(tmp_path / "edges", directed=True)) == expected
    assert arcs(gm.read_graph(tmp_path / "lists", directed=True)).keys() == expected.keys()
    source.add_node(99)
    graph = gm.read_graph(source)
    assert (arcs(graph), graph.num_nodes) == (expected, 31)
    assert gm.read_graph(nx.empty_graph(3)).num_nodes == 3


def test_matrices_and_arrays(tmp_path):
    matrix = sparse.csr_array(([2.0, 3.0, 4.0], ([0, 1, 1], [1, 0, 3])), shape=(6, 6))
    sparse.save_npz(tmp_path / "csr.npz", matrix)
    sparse.save_npz(tmp_path / "coo.npz", matrix.tocoo())
    scipy.io.savemat(tmp_path / "a.mat", {"A": matrix, "labels": np.ones(6)})
    np.save(tmp_path / "dense.npy", matrix.toarray())
    for source in (matrix, matrix.tolil(), matrix.toarray(), *tmp_path.iterdir()):
        graph = gm.read_graph(source)
        assert (graph.num_nodes, arcs(graph)) == (6, {(0, 1): 2, (1, 0): 3, (1, 3): 4})
    assert gm.read_graph(matrix[:2]).node_types == {"source": range(2), "target": range(2, 8)}
    pairs = np.array([[5, 6], [6, 7], [7, 9]])
    for source in (pairs, pairs.T, pairs.astype(float), tuple(pairs.T), pd.DataFrame(pairs)):
        assert list(arcs(gm.read_graph(source, directed=True))) == [(5, 6), (6, 7), (7, 9)]
    assert pairs[0].tolist() == [5, 6]
    assert (6, 5) in arcs(gm.read_graph(pd.DataFrame(pairs), directed=True, columns=[1, 0]))


def test_an_ogb_folder_declares_its_nodes(tmp_path):
    (raw := tmp_path / "raw").mkdir()
    (raw / "edge.csv.gz").write_bytes(gzip.compress(b"0,1\n1,3\n"))
    (raw / "num-node-list.csv").write_text("6\n")
    assert gm.read_graph(tmp_path).ids.tolist() == list(range(6))
    (raw / "num-node-list.csv").write_text("3\n")
    with pytest.raises(gm.InputError, match="line 2: a node is not an index from 0 to 2"):
        gm.read_graph(tmp_path)


def test_unsafe_arrays_are_refused(tmp_path):
    np.save(path := tmp_path / "a.npy", np.array([{}, {}]))
    with pytest.raises(gm.InputError, match="pickled"):
        gm.read_graph(path)
    np.save(path, np.ones((100, 2)))
    path.write_bytes(path.read_bytes()[:-8])
    with pytest.raises(gm.InputError, match="cut short"):
        gm.read_graph(path)
    np.savez(tmp_path / "b", format="csr", shape=[2, 2], data=[1], indices=[9], indptr=[0, 1, 1])
    with pytest.raises(gm.InputError, match="sparse matrix"):
        gm.read_graph(tmp_path / "b.npz")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (MARKET.format("general") + "1 2 5\n", "cut short: it declares 2 entries, but holds 1"),
        (MARKET.format("general") + "1 2 5\n4 1 5\n", 'line 5: the row "4" is not from 1 to 3'),
        (MARKET.format("hermitian"), "scipy.io.mmread"),
        (MARKET.format("general").replace("3 3", f"{10**15} 3"), "the limit is"),
        (MARKET.format("general").replace("3 3 2", f"{10**12} 3 1") + "1 1 1\n", "would take"),
        ("Source,Target,Type\n1,2,Directed\n2,3,Undirected\n", "line 3.*directed=True"),
        ("0 1 1 0\n1 0 0 1\n1 0 0 0\n0 1 0 0\n", "not clear what the numbers mean"),
        (",a,b,c\na,0,1,1\nb,1,0,0\nc,1,0,0\n", "adjacency matrix"),
        ("(1, 2)\n(2, 3)\n", "printed tuples"),
        ("a b c\n", "second or the third is the target"),
        ("1 2\n2 3\n3\n4 5 6\n", "line 3"),
        ("4 12\n" + "1 2\n3 4\n" * 6, "numbers of nodes and edges.*header=True"),
    ],
)
def test_what_is_wrong_or_unclear_is_refused(text, message):
    with pytest.raises(gm.InputError, match=message):
        read(text)


def test_the_note_is_one_line(caplog):
    with caplog.at_level(logging.INFO, "graphmill"):
        read("from,to,colour\x1b[0m\n1,2,red\n2,1,red\n2,3,red\n")
    assert caplog.messages[-1] == (
        'Read the stream (comma-separated; columns source="from", target="to"; not used: '
        '"colour\\x1b[0m"): 3 nodes, 2 undirected edges (by default) from 3 rows; '
        "1 repeated or reversed and merged."
    )


def test_ids_that_look_like_slips_are_pointed_out():
    with pytest.warns(gm.GraphmillWarning, match=r'because of "rows" \(the stream, line 4'):
        read("1 2\n2 3\n3 4\n3 rows\n")


def test_unknown_words_are_a_header_above_codes():
    codes = "".join(f"DB{n:04},ill{'x' * n}\n" for n in range(12))
    assert read("drug,disease\n" + codes).num_edges == read(codes).num_edges == 12
    assert read("EGFR,KRAS\n" + codes).num_edges == 13


def test_a_named_column_that_starts_empty_is_listed_as_unused(caplog):
    with caplog.at_level(logging.INFO, "graphmill"):
        read("source,target,weight\n" + "1,2,\n" * 1200 + "2,3,7\n")
    assert 'not used: "weight"' in caplog.text


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ({1: [2, 3], 2: [3, 4]}, "one pair to a row"),
        (nx.path_graph(3).edges(data=True), "holds a dict"),
        (nx.to_pandas_adjacency(nx.path_graph("abcde")), "adjacency matrix"),
        ([{"source": 1, "target": 2}, {"source": 2, "to": 3}], "row 2"),
        ([(1, 2), {"source": 2, "target": 3}], "row 2"),
    ],
)
def test_objects_that_are_not_rows_of_edges_are_refused(source, message):
    with pytest.raises(gm.InputError, match=message):
        gm.read_graph(source)


def test_a_mistyped_id_is_shown_its_neighbours():
    with pytest.raises(KeyError, match='like "king", "lord", "maid"'):
        read("ant bee\ncat king\nlord maid\nyak zoo\n").index_of("kingg")


def test_a_saved_graph_opens_as_it_is(tmp_path):
    graph = read("a b\nb c\n")
    graph.save(tmp_path)
    assert arcs(gm.read_graph(tmp_path, directed=False)) == arcs(graph)
    with pytest.raises(gm.InputError, match="already built"):
        gm.read_graph(tmp_path, directed=True)


def test_a_pipe_is_read_without_importing_what_is_slow():
    script = (
        "import sys, graphmill as gm; print(gm.read_graph('-').num_edges, "
        "*{'pandas', 'pyarrow', 'scipy.sparse'} & set(sys.modules))"
    )
    ran = subprocess.run(
        [sys.executable, "-c", script], input=gzip.compress(b"1 2\n2 30\n"), capture_output=True
    )
    assert ran.stdout.split() == [b"2"], ran.stderr
