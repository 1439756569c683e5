import numpy as np
import pytest

import graphmill as gm


@pytest.fixture
def edges(tmp_path):
    """Two cliques with text ids, joined by one edge."""
    pairs = [f"{side}{i},{side}{j}\n" for side in "ab" for i in range(8) for j in range(i)]
    (path := tmp_path / "edges.csv").write_text("source,target\n" + "".join(pairs) + "a0,b0\n")
    return path


@pytest.mark.parametrize(
    ("method", "options"),
    [("deepwalk", []), ("node2vec", ["--p", 2, "--q", 0.5]), ("line", ["--order", "both"])],
)
def test_embed_saves_vectors_that_similar_reads(cli, edges, tmp_path, method, options):
    out = tmp_path / "out"
    result = cli(
        "embed", edges, "-o", out, "--method", method, "--dim", 16, *options, "--json"
    ).json
    assert (result["method"], result["vectors"], result["dim"]) == (method, 16, 16)
    assert result["loss"] == gm.load(out).history[-1]["loss"]
    assert result["seconds"] > result["training_seconds"] > 0
    assert {node[0] for node, _ in gm.load(out).most_similar("a3", 6)} == {"a"}


def test_embed_goes_on_from_its_own_output(cli, edges, tmp_path):
    out = tmp_path / "out"
    cli("embed", edges, "-o", out)
    before = np.array(gm.load(out)["a1"])
    edges.write_text(edges.read_text() + "A,a1\n")
    ran = cli("embed", edges, "-o", out, "--init", out, "--learning-rate", 1e-20)
    assert "16 vectors start from the older model, and 1 anew" in ran.err
    assert np.array_equal(gm.load(out)["a1"], before)


def test_embed_over_its_own_output_keeps_the_nodes_that_new_edges_lack(cli, edges, tmp_path):
    out = tmp_path / "out"
    cli("embed", edges, "-o", out)
    before = np.array(gm.load(out)["b3"])
    edges.write_text("source,target\nA,a1\n")
    assert cli("embed", edges, "-o", out, "--init", out, "--json").json["vectors"] == 17
    assert "same --init" in cli("embed", edges, "-o", out, "--resume", status=2).err
    assert np.array_equal(gm.load(out)["b3"], before)


def test_going_against_direction_is_reported(cli, tmp_path):
    (path := tmp_path / "fan.txt").write_text("0 1\n0 2\n0 3\n")
    assert "--direction out" in cli("embed", path, "--directed", "-o", tmp_path / "a").err
    assert "both ways" not in cli("embed", path, "--undirected", "-o", tmp_path / "b").err


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--method", "grarep"], "deepwalk, node2vec, line"),
        (["--p", 2], "--p does not apply to DeepWalk. Leave it out, or pass --method node2vec"),
        (["--method", "line", "--order", 3], "--order is"),
        (["--dim", 0], "--dim is"),
        (["--learning-rate", 50], "Lower --learning-rate"),
    ],
)
def test_bad_options_leave_no_output(cli, edges, tmp_path, options, message):
    assert message in cli("embed", edges, "-o", tmp_path / "out", *options, status=2).err
    assert not (tmp_path / "out").exists()


def test_word2vec_reads_a_file_or_a_pipe(cli, tmp_path):
    text = "red green blue\ncat dog bird\n" * 200
    (path := tmp_path / "text.txt").write_text(text)
    options = ["--dim", 8, "--subsample", 0, "--deterministic", "--json"]
    result = cli("word2vec", path, "-o", tmp_path / "a", *options).json
    assert (
        cli("word2vec", "-", "-o", tmp_path / "b", *options, stdin=text).json["loss"]
        == result["loss"]
    )
    assert {word for word, _ in gm.load(tmp_path / "a").most_similar("cat", 2)} == {"dog", "bird"}
    assert (
        "--min-count"
        in cli("word2vec", path, "-o", tmp_path / "c", "--min-count", 999, status=2).err
    )
