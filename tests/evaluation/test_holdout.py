"""Splits by pair, triple and time, and the edge files that the command writes."""

from collections import Counter

import numpy as np
import pytest

import graphmill as gm
from graphmill.graph import edge_files

RANDOM = np.random.default_rng(0)
ENDS = RANDOM.integers(40, size=(2, 600))
WEIGHT, KIND = RANDOM.integers(1001, 9999, 600) / 1000, RANDOM.choice(["is", "has", "near"], 600)
TIME = 1_700_000_000_123_456_789 + RANDOM.permutation(600)
ODD = ["007", "7", "@ann", "=1+1", "#tag", "a,b", 'say "hi"', "New York", "é", "-x", "NA", "a\tb"]


def edges(graph):
    """Each arc as the user would name it."""
    rows, kinds = graph.outgoing(), [""] * graph.num_nodes
    for name, members in graph.node_types.items():
        kinds[members.start : members.stop] = [name] * len(members)
    nodes = [(kind, str(id)) for kind, id in zip(kinds, graph.ids, strict=True)]
    columns = [[nodes[node] for node in ends] for ends in (rows.rows(), rows.indices)]
    if rows.edge_type is not None:
        types = [graph.edge_types[each] for each in rows.edge_type]
        columns.append([each[1] if isinstance(each, tuple) else each for each in types])
    columns += [each.tolist() for each in (rows.weight, rows.time) if each is not None]
    return Counter(zip(*columns, strict=True))


def of_ends(directed, **columns):
    return gm.Graph.from_edges(*ENDS, directed=directed, **columns)


def tables(**options):
    buys, knows = ("user", "buys", "item"), ("user", "knows", "user")
    return gm.read_graph({buys: tuple(ENDS[:, :300]), knows: tuple(ENDS[:, 300:])}, **options)


GRAPHS = {
    "plain": (lambda: of_ends(False), []),
    "directed": (lambda: of_ends(True, weight=WEIGHT), []),
    "weighted": (lambda: gm.Graph.from_edges(*np.sort(ENDS, 0), directed=False, weight=WEIGHT), []),
    "timed": (lambda: of_ends(True, time=TIME, weight=WEIGHT), []),
    "timed, undirected": (lambda: of_ends(False, time=WEIGHT), []),
    "typed": (lambda: of_ends(True, edge_type=KIND, weight=WEIGHT, time=TIME), []),
    "numbered types": (lambda: of_ends(True, edge_type=TIME % 3), []),
    "typed, undirected": (lambda: of_ends(False, edge_type=KIND), ["--undirected"]),
    "repeats": (lambda: of_ends(True, keep_repeats=True), ["--keep-repeats"]),
    "bipartite": (lambda: gm.read_graph(tuple(ENDS), bipartite=True), []),
    "bipartite, directed": (lambda: gm.read_graph(tuple(ENDS), True, bipartite=True), []),
    "tables": (lambda: tables(reverse=True), []),
    "odd ids": (lambda: gm.Graph.from_edges(*np.array(ODD)[ENDS % 12], directed=True), []),
}


@pytest.mark.parametrize("format", ["csv", "tsv", "parquet"])
@pytest.mark.parametrize("name", GRAPHS)
def test_the_files_read_back_as_the_parts(name, format, cli, tmp_path, monkeypatch):
    monkeypatch.setattr(edge_files, "_ARCS_PER_BLOCK", 100)
    make, flags = GRAPHS[name]
    (graph := make()).save(tmp_path / "graph")
    words = "split", tmp_path / "graph", "--validation-share", 0.2, "--format", format
    written, union = cli(*words, "-o", tmp_path / "parts", "--json").json, Counter()
    assert written["read_with"] == flags
    for part, file in zip(("train", "validation", "test"), written["files"], strict=True):
        options = {"--undirected": {"directed": False}, "--keep-repeats": {"keep_repeats": True}}
        read = gm.read_graph(file, **(options[flags[0]] if flags else {}))
        assert (read.directed, read.num_edges) == (graph.directed, written[f"{part}_edges"])
        assert edges(read) == edges(gm.load(tmp_path / "parts" / part))
        union += edges(read)
    assert union == edges(graph)
    for flag in flags:
        assert f"Read these files with {flag}." in cli(*words, "-o", tmp_path / "parts").out


def test_a_validation_part_comes_out_of_the_training_part():
    graph = of_ends(False)
    (rest, tested), parts = gm.split_edges(graph), gm.split_edges(graph, validation_share=0.2)
    train, validation, test = map(edges, parts)
    assert test == edges(tested) and train + validation == edges(rest)
    assert parts[1].num_edges == pytest.approx(2 * parts[2].num_edges, abs=1)
    assert parts[0].outgoing().degrees().all()


def test_a_thin_graph_shares_what_it_can_spare():
    ring = gm.Graph.from_edges(np.arange(30), np.arange(1, 31) % 30, directed=False)
    with pytest.warns(gm.GraphmillWarning, match="validation_share asks for 24 pairs"):
        _, validation, test = gm.split_edges(ring, 0.4, validation_share=0.4)
    assert abs(validation.num_edges - test.num_edges) <= 1 <= test.num_edges


@pytest.mark.parametrize("directed", [False, True])
def test_parts_by_time_follow_one_another(directed):
    parts = gm.split_edges(of_ends(directed, time=TIME), 0.1, validation_share=0.2, by="time")
    for part, times in zip(parts, np.split(np.sort(TIME), [420, 540]), strict=True):
        assert np.array_equal(np.unique(part.outgoing().time), times)


@pytest.mark.parametrize(
    ("counts", "sizes"),
    [([90, 5, 5], [90, 5, 5]), ([2, 3, 95], [2, 3, 95]), ([50, 29, 9, 8, 4], [79, 9, 12])],
)
def test_edges_of_one_time_stay_together(counts, sizes):
    times = np.arange(len(counts)).repeat(counts)
    graph = gm.Graph.from_edges(*ENDS[:, :100], time=times, directed=True)
    parts = gm.split_edges(graph, validation_share=0.1, by="time")
    assert [part.num_edges for part in parts] == sizes


def test_a_split_by_time_counts_what_training_has_and_lacks(cli, tmp_path):
    (path := tmp_path / "log.csv").write_text("from,to,time\na,b,1\nb,c,2\nb,a,3\nd,a,3\nd,e,3\n")
    note = cli("split", path, "--by", "time", "--test-share", 0.6, "-o", tmp_path / "parts").err
    assert "Of the 3 test edges, 2 have a node without training edges, and 1 join" in note


def test_triples_of_one_pair_are_drawn_apart_and_every_type_stays():
    kinds = [*KIND[:590], *(f"rare{number}" for number in range(10))]
    graph = gm.Graph.from_edges(*ENDS % 15, edge_type=kinds, directed=True)
    train, test = map(edges, gm.split_edges(graph, 0.5, by="triple"))
    assert train + test == edges(graph) and not train & test
    assert len(test) == round(0.5 * sum(a != b for a, b, _ in edges(graph)))
    assert {each[:2] for each in train} & {each[:2] for each in test}
    assert any((b, a, kind) in train for a, b, kind in test)
    assert {kind for _, _, kind in train} == set(kinds)


def test_a_reversed_edge_goes_with_its_triple():
    test = edges(gm.split_edges(tables(reverse=True), 0.3, by="triple")[1])
    mirrors = {(b, a, f"rev_{kind}") for a, b, kind in test if not kind.startswith("rev_")}
    assert mirrors == {each for each in test if each[2].startswith("rev_")} != set()


@pytest.mark.parametrize(
    ("columns", "settings", "message"),
    [
        ({}, {"by": "time"}, "needs times"),
        ({}, {"by": "triple"}, "needs edge types"),
        ({}, {"by": "last"}, "one of random, triple, time"),
        ({}, {"validation_share": 0.9}, "nothing to train on"),
        ({"time": TIME % 2}, {"by": "time", "validation_share": 0.1}, "3 different times"),
    ],
)
def test_a_split_that_cannot_be_made_is_refused(columns, settings, message):
    with pytest.raises(gm.InputError, match=message):
        gm.split_edges(of_ends(True, **columns), **settings)


def test_the_command_neither_mixes_splits_nor_replaces_other_files(cli, tmp_path):
    of_ends(False).save(graph := tmp_path / "graph")
    parts = "split", graph, "-o", tmp_path / "parts"
    cli(*parts, "--validation-share", 0.1)
    assert "validation is left from another" in cli(*parts, status=2).err
    assert "train.csv is left" in cli(*parts, "--format", "tsv", status=2).err
    (tmp_path / "test.csv").write_text("mine")
    assert "test.csv exists already" in cli("split", graph, "-o", tmp_path, status=2).err
    again = "split", tmp_path / "parts" / "train.csv", "-o", tmp_path / "parts"
    assert "input too" in cli(*again, status=2).err
    assert "Add --ratings" in cli(*parts, "--by", "last", status=2).err
    for words in (("--by", "triple"), ("--validation-share", 0.1), ("--format", "csv")):
        assert "not for ratings" in cli(*parts, "--ratings", *words, status=2).err


def test_a_file_beside_the_graph_converted_from_it_is_not_replaced(cli, tmp_path):
    of_ends(False).save(graph := tmp_path / "graph")
    (mine := tmp_path / "train.csv").write_text("1,2\n")
    gm.read_graph(mine).save(tmp_path / "train")
    assert "train.csv exists already" in cli("split", graph, "-o", tmp_path, status=2).err
    assert mine.read_text() == "1,2\n"


def test_a_split_that_fails_midway_leaves_no_part_of_the_one_before(cli, tmp_path, monkeypatch):
    def write_and_fail(*given):
        edge_files.write_edges(*given)
        raise gm.InputError("The disk is full.")

    of_ends(False).save(graph := tmp_path / "graph")
    cli(*(words := ("split", graph, "-o", tmp_path / "parts")))
    with monkeypatch.context() as patched:
        patched.setattr("graphmill.cli.split.write_edges", write_and_fail)
        cli(*words, "--seed", 1, status=2)
    assert not [*(tmp_path / "parts").glob("test*")]
    cli(*words, "--seed", 1)


def test_types_that_share_a_name_each_keep_a_triple():
    ends, rare = tuple(ENDS % 9), (np.arange(6) % 2, np.arange(6) // 2)
    given = {("user", "knows", "user"): ends, ("item", "knows", "item"): ends}
    graph = gm.read_graph(given | {("user", "knows", "item"): rare})
    with pytest.warns(gm.GraphmillWarning):
        train = gm.split_edges(graph, 1, by="triple")[0]
    assert set(train.outgoing().edge_type) == {0, 1, 2}


def test_the_command_makes_no_edges_of_pairs_marked_as_none(cli, tmp_path):
    rows = [f"{a},{b},{int(at < 300)}\n" for at, (a, b) in enumerate(ENDS.T)]
    (path := tmp_path / "pairs.csv").write_text("".join(["source,target,label\n", *rows]))
    assert '"label" marks some rows' in cli("split", path, "-o", tmp_path / "parts", status=2).err
    cli("split", path, "-o", tmp_path / "parts", "--columns", "source,target")
    assert (tmp_path / "parts" / "test.csv").exists()
