"""Bytes to lines, lines to columns, the named text formats, and what a value means."""

import io
import subprocess
import sys
from datetime import UTC, datetime

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.sparse import csr_array

import graphmill as gm
from graphmill import InputError
from graphmill.base.errors import GraphmillWarning
from graphmill.ids.id_map import IdMap
from graphmill.io import delimited, reader, sources
from graphmill.io.options import Field, ReadOptions, Role

PAIR = (Role("user", "id"), Role("item", "id"))
TIMED = (*PAIR, Role("time", "time"))


def rows_of(source, roles=PAIR, lists=False, **settings):
    source = source.encode() if isinstance(source, str) else source
    source = io.BytesIO(source) if isinstance(source, bytes) else source
    columns = reader.read(source, roles, ReadOptions(**settings), lists=lists)
    lists = [
        each.tolist() if isinstance(each, np.ndarray) else each.to_pylist()
        for each in columns.values()
    ]
    return list(zip(*lists, strict=True))


def graph_of(text, **settings):
    return gm.read_graph(io.StringIO(text), **settings)


def matrix_of(graph):
    arcs = graph.outgoing()
    weights = np.ones(len(arcs.indices)) if arcs.weight is None else arcs.weight
    return csr_array((weights, arcs.indices, arcs.indptr), (graph.num_nodes,) * 2).toarray()


@pytest.fixture(params=[16, 1 << 21])
def blocks(request, monkeypatch):
    monkeypatch.setattr(sources, "BLOCK_BYTES", request.param)
    monkeypatch.setattr(delimited, "WORTH_CUTTING", 0)
    monkeypatch.setattr("graphmill.io.layout.SAMPLE_ROWS", 4 if request.param < 100 else 1000)


@pytest.mark.parametrize(
    ("name", "encoding"),
    [("Иван", "cp1251"), ("東京", "shift_jis"), ("zoé", "latin_1"), ("é", "cp437")],
)
def test_another_encoding_stops_at_its_line_until_it_is_named(name, encoding, blocks):
    data = ("a,b\n" * 9 + f"{name},b\n").encode(encoding)
    with pytest.raises(InputError, match=r"line 10: .*encoding="):
        rows_of(data)
    assert rows_of(data, encoding=encoding)[-1] == (name, "b")


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be", "utf-32"])
def test_wide_text_without_the_mark_of_utf16_is_read_once_named(encoding):
    with pytest.raises(InputError, match="encoding"):
        rows_of("1,2\n".encode(encoding))
    assert rows_of("1,2\n".encode(encoding), encoding=encoding) == [(1, 2)]


def test_a_share_names_the_line_that_is_not_utf8(tmp_path, blocks):
    (path := tmp_path / "data").write_bytes(b"\xef\xbb\xbf" + b"1,2\n" * 50 + b"\xe9,2\n")
    with pytest.raises(InputError, match="line 51:"):
        [reader.read(path, PAIR, part=(rank, 2)) for rank in range(2)]


def tables(**columns):
    frame, table = pd.DataFrame(columns), pa.table(columns)
    yield from (frame.to_csv(index=False), frame, frame.astype("category"), table)
    yield frame.to_json(orient="records", lines=True)
    if pa.types.is_string(table["user"].type):
        views = table["user"].combine_chunks().cast(pa.string_view())
        indices = pa.array(range(len(views)), pa.uint32())
        for column in (views, pa.DictionaryArray.from_arrays(indices, views)):
            yield table.set_column(0, "user", column)


@pytest.mark.parametrize(
    ("given", "ids"),
    [
        (["ann\u00a0", " ann", "\u202fbo b"], ["ann", "ann", "bo b"]),
        (["7\u00a0", "8"], [7, 8]),
        ([7.0, -8.0], [7, -8]),
        (["7.0", "7", "7.00", "07.0", "x.0"], ["7", "7", "7.00", "07.0", "x.0"]),
        (["-0", "1"], ["-0", "1"]),
        (["2024-01-31", "x"], ["2024-01-31", "x"]),
        ([2**63 - 1, 1], [2**63 - 1, 1]),
    ],
)
def test_an_id_means_the_same_in_every_source(given, ids):
    for source in tables(user=given, item=[1] * len(given)):
        assert [user for user, _ in rows_of(source, columns="1,2")] == ids


def test_a_date_means_the_same_as_text_and_as_a_timestamp():
    moment = datetime(2024, 1, 31, 13, 30, tzinfo=UTC)
    expected = [("a", 1, int(moment.timestamp()) * 10**9)]
    for source in tables(user=["a"], item=[1], time=["2024-01-31 13:30"]):
        assert rows_of(source, TIMED) == expected
    assert rows_of(pa.table({"user": ["a"], "item": [1], "time": [moment]}), TIMED) == expected


@pytest.mark.parametrize("date", ["31.02.2024", "2024-13-01", "0/31/2024", "1 Jan 1500"])
def test_a_day_that_does_not_exist_is_a_bad_row(date):
    with pytest.raises(InputError, match=r"line 3: .* is not a date"):
        rows_of(f"a,b,1/31/2024\na,b,2024-01-31\na,b,{date}\n", TIMED)


def test_a_model_of_a_file_with_float_ids_knows_the_frame_of_that_file(tmp_path):
    frame = pd.DataFrame(
        {"user": np.arange(42.0) % 6, "item": np.arange(42) % 7, "rating": np.arange(42) % 5}
    )
    frame.to_csv(path := tmp_path / "ratings.csv", index=False)
    model, frame = gm.MatrixFactorization(rank=2, epochs=1).fit(path), pd.read_csv(path)
    assert model.evaluate(frame)["cold_pairs"] == 0
    assert model.user_map.array.tolist() == list(range(6))
    assert graph_of("1,2.0\n2,3.0\n").ids.tolist() == [1, 2, 3]


def test_ids_of_older_models_are_found_in_either_spelling():
    assert IdMap.of(["1.0", "2", "2.0"])[0].find([1, 2, 3]).tolist() == [0, 1, -1]
    assert IdMap.of([1, 2])[0].find(["2.0", "2.00", "x"]).tolist() == [1, -1, -1]


CELLS = st.text("0123456789.-", min_size=1, max_size=21) | st.integers(-(2**64), 2**64).map(str)


@given(
    st.lists(st.tuples(CELLS, CELLS), min_size=1, max_size=3), st.sampled_from(["id", "float64"])
)
def test_the_path_for_plain_numbers_agrees_with_arrow(rows, kind):
    def read():
        text = io.StringIO("1,1\n" + "".join(f"{a},{b}\n" for a, b in rows))
        reading = ReadOptions(header=False, separator=",", skip_bad_rows=True)
        with reader.open_source(text, reading) as table:
            return [
                each.tolist() if isinstance(each, np.ndarray) else each.to_pylist()
                for each in table.read({"a": Field(0, kind), "b": Field(1, "float32")}).values()
            ]

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(delimited, "_plain_numbers", lambda *_: None)
        expected = read()
        patch.setattr(delimited, "WORTH_CUTTING", 0)
        by_cells = read()
    assert read() == by_cells == expected


WORDS = st.text('07-a ,"#\u00a0\n', max_size=3) | st.sampled_from(["", '""', '"7"', "abcdefghi"])


@given(st.lists(st.tuples(WORDS, WORDS, WORDS), min_size=1, max_size=3))
def test_the_path_for_plain_cells_agrees_with_arrow(rows):
    fields = {"a": Field(0, "text", True), "b": Field(1, "float32", True), "c": Field(2, "id")}

    def read():
        text = io.StringIO("a,1,1\n" + "".join(",".join(row) + "\n" for row in rows))
        reading = ReadOptions(header=False, separator=",", skip_bad_rows=True)
        try:
            with reader.open_source(text, reading) as table:
                columns = [np.asarray(each).tolist() for each in table.read(fields).values()]
                return repr(columns), table.tally.first_skipped, table.tally.comments
        except (InputError, ValueError) as error:
            return str(error)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(delimited, "WORTH_CUTTING", 0)
        by_cells = read()
    assert by_cells == read()


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak from /proc")
def test_an_unclosed_quote_is_named_in_bounded_memory(tmp_path):
    (path := tmp_path / "data").write_bytes(b"1,2\n" * 2000 + b'3,"4\n' + b"5,6\n" * 18_000_000)
    program = f"""
import graphmill as gm
try:
    gm.read_graph({str(path)!r}, threads=2)
except gm.InputError as error:
    print(error, open("/proc/self/status").read().split("VmHWM:")[1].split()[0])
"""
    said = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True).stdout
    assert "line 2001: a quote opens here and never closes" in said
    assert int(said.split()[-1]) < 600_000


@pytest.mark.parametrize(
    ("text", "weights"),
    [
        ("5 3\n2 4\n1 4\n\n1 2\n\n", None),
        ("% a note\n5 3 0\n2 4 \n% another\n1 4\n\n1 2\n", None),
        ("5 3 1\n2 7 4 8\n1 7 4 9\n\n1 8 2 9\n\n", [7, 8, 9]),
        ("5 3 010 2\n6 6 2 4\n6 6 1 4\n6 6\n6 6 1 2\n6 6\n", None),
        ("5 3 111\n1 6 2 7 4 8\n1 6 1 7 4 9\n1 6\n1 6 1 8 2 9\n1 6\n", [7, 8, 9]),
        ("c a note\np edge 5 3\ne 1 2\nc another\ne 1 4\ne 2 4\n", None),
        ("% sym unweighted\n% 3 5 5\n1 2\n1 4\n2 4\n", None),
    ],
)
def test_metis_dimacs_and_konect_keep_every_declared_node(text, weights, monkeypatch):
    monkeypatch.setattr(sources, "BLOCK_BYTES", 8)
    graph = graph_of(text)
    assert (graph.ids.tolist(), graph.num_edges, graph.directed) == ([1, 2, 3, 4, 5], 3, False)
    matrix = matrix_of(graph)
    assert matrix[[0, 0, 1], [1, 3, 3]].tolist() == (weights or [1, 1, 1])


def test_metis_numbers_its_nodes_across_blocks(blocks):
    lines = ["2", *(f"{node - 1} {node + 1}" for node in range(2, 40)), "39"]
    lines.insert(20, "% a note")
    graph = graph_of("\n".join(["40 39", *lines, ""]))
    assert np.array_equal(matrix_of(graph), np.eye(40, k=1) + np.eye(40, k=-1))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("5 4\n2 4\n1 4\n\n1 2\n\n", "cut short"),
        ("p sp 3 2\na 1 2 5\n", "cut short"),
        ("p sp 3 2\na 1 2 5\na 1 4 5\n", 'line 3: the target "4" is not from 1 to 3'),
        ("% bip unweighted\n% 2 3 2\n3 2\n1 3\n", 'line 4: the target "3" is not from 1 to 2'),
        ('{"source": 1, "target": 2}\n{"source": 1,\n', "line 2: it is not a JSON object"),
        ('{"source": 1, "target": 2}\n\n{"source": 1}\n', "line 3: the target is empty"),
    ],
)
def test_a_format_is_held_to_what_it_declares(text, message):
    with pytest.raises(InputError, match=message):
        graph_of(text)


@pytest.mark.parametrize("words", range(1, 7))
def test_networkxs_command_line_above_lists_is_no_header(words):
    lists = "1 2 3 4\n2 1\n3 1 4\n4 1 3\n5\n6 7\n7 6 8 9\n8 7\n9 7\n10\n"
    assert graph_of("#/bin/run" + " word" * words + "\n# GMT\n" + lists).num_nodes == 10


def test_a_list_that_cannot_be_read_is_named():
    with pytest.raises(InputError, match="line 3: a quote opens"):
        rows_of('a,b,c\n# a note\nb,"c\nc,a\n', lists=True, header=False)


def test_konect_counts_each_side_of_a_bipartite_graph():
    text = "% bip positive\n% 2 3 4\n1 1 9\n2 4 9\n"
    for columns, sizes in (("1,2", [3, 4]), ("2,1", [4, 3]), ("1,3", [2, 1])):
        assert [*map(len, graph_of(text, columns=columns).node_types.values())] == sizes


def test_a_removal_in_konect_is_no_weight():
    text = "% sym dynamic\n1 2 1 1082008561\n2 3 +1 1082008562\n1 2 -1 1082008563\n"
    with pytest.raises(InputError, match=r"line 4: .* removes an edge.*skip_bad_rows"):
        graph_of(text)
    with pytest.warns(GraphmillWarning, match="1 bad row"):
        assert graph_of(text, skip_bad_rows=True).num_edges == 2
    assert graph_of(text.replace("dynamic", "signed")).num_edges == 3


def test_json_lines_may_mix_types_and_order(blocks):
    text = '{"user": 1, "item": "a", "more": [1]}\n' * 9 + '{"item": 2, "user": "b"}\n'
    assert [(str(user), item) for user, item in rows_of(text)][-2:] == [("1", "a"), ("b", "2")]


@pytest.mark.parametrize(
    ("text", "shape"),
    [
        ("1 3:1 7:.5\n", "features"),
        ("3:1 7:1\n2:1 5:1 9:1\n", "features"),
        ("1 0:3:1 1:7:.5\n", "features"),
        ("-1 |user a |item b:2\n", "features"),
        ("1 | height:2 width:3\n", "features"),
        ("1 | 2 | 3\n", "table"),
        ("1|New York|3\n", "table"),
        ("chr1:500 chr2:70\n", "table"),
        ("12:30 7:15\n", "table"),
    ],
)
def test_lines_of_features_are_told_from_tables(text, shape):
    with reader.open_source(io.StringIO(text * 3)) as source:
        assert source.facts.shape_of_rows == shape


@pytest.mark.parametrize(
    ("name", "nodes", "edges"),
    [("power.graph", 4941, 6594), ("karate.graph", 34, 78), ("rome99.gr", 3353, 4444)],
)
def test_public_graphs_have_their_counts(name, nodes, edges, data):
    graph = gm.read_graph(data / "formats" / name)
    assert (graph.num_nodes, graph.num_edges) == (nodes, edges)


def test_lists_of_items_are_found(data):
    assert len(reader.read(data / "gowalla" / "train.txt.gz", PAIR, lists=None)) == 810_128
