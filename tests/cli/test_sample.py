import pytest
from pyarrow import parquet

import graphmill as gm


@pytest.fixture
def edges(tmp_path):
    (path := tmp_path / "edges.csv").write_text("ann,bob\nbob,cy\ncy,dee\n")
    return path


def test_saved_batches_lead_back_to_the_ids(cli, edges, tmp_path):
    (tmp_path / "seeds.txt").write_text("dee\nann\n")
    words = ("--fanout", "-1", "--batch-size", 1, "--no-shuffle", "--seeds", tmp_path / "seeds.txt")
    result = cli("sample", edges, *words, "-o", tmp_path / "out", "--json").json
    assert (result["batches"], result["edges"]) == (2, 2) and result["seps"] > 0
    ids = parquet.read_table(tmp_path / "out" / "ids")["id"]
    found = [ids.take(batch.nodes).to_pylist() for batch in gm.read_batches(tmp_path / "out")]
    assert found == [["dee", "cy"], ["ann", "bob"]]


def test_a_generated_graph_can_be_described_converted_and_sampled(cli, tmp_path):
    made = cli(
        "generate", "--nodes", 500, "--edges", 900, "--directed", "-o", tmp_path / "g", "--json"
    )
    converted = cli("convert", tmp_path / "g", "-o", tmp_path / "h", "--json").json
    assert converted == made.json | {"output": str(tmp_path / "h")}
    del converted["output"]
    assert converted.items() <= cli("info", tmp_path / "h", "--json").json.items()
    result = cli("sample", tmp_path / "h", "--fanout", "-1", "--edge-ids", "--json", "--quiet")
    assert (result.json["edges"], result.err) == (converted["edges"], "")


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        (None, (), "does not exist"),
        ("", (), "empty"),
        ("1,2\n3,4\n5\n", (), "line 3"),
        ("1,2\n", ("--fanout", "ten,5"), '--fanout is "ten,5"'),
        ("1,2\n", ("--fanout", "-3"), "--fanout 15,10,5"),
        ("1,2\n", ("--batch-size", "0"), "--batch-size"),
        ("1,2\n", ("--seed", "-1"), "--seed"),
        ("1,2\n", ("--weighted",), "needs edge weights"),
        ("1,2\n", ("--grid", "2,2"), "--grid 1,1"),
        ("1,2\n", ("--seeds", "-"), 'no node "9"'),
    ],
)
def test_bad_input_is_one_message_and_leaves_no_output(cli, tmp_path, text, options, message):
    if text is not None:
        (tmp_path / "edges.csv").write_text(text)
    words = ("sample", tmp_path / "edges.csv", *options, "-q", "-o", tmp_path / "out")
    result = cli(*words, status=2, stdin="1\n9\n")
    assert message in result.err and result.err.count("\n") == 1
    assert [path.name for path in tmp_path.iterdir()] == ["edges.csv"] * (text is not None)


@pytest.mark.parametrize(
    ("name", "nodes", "arcs"),
    [
        ("web-notredame/web-NotreDame.txt.gz", 325_729, 1_497_134),
        ("blogcatalog/edges.csv.gz", 10_312, 2 * 333_983),
    ],
)
def test_one_full_hop_over_a_real_graph_draws_every_arc_once(cli, data, name, nodes, arcs):
    result = cli("sample", data / name, "--fanout", "-1", "--json").json
    assert (result["batches"], result["edges"]) == (-(-nodes // 1024), arcs)
