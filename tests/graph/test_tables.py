"""Graphs from node tables and from several edge tables, and their features, labels and splits."""

import csv
import gzip
import pickle

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

import graphmill as gm

WRITES, CITES = ("author", "writes", "paper"), ("paper", "cites", "paper")
PEOPLE = """id,age,city,topic,split,tags,emb,joined,zip,member
30,41,rome,math,train,a|b,"[1, 2]",2020-01-01,007,true
4,,oslo,art,test,b,"[3, 4]",,010,false
100,20,,NA,train,,,2021-01-01,007,true
7,29,rome,art,val,b|c,"[5, 9]",2022-01-01,,
"""
EDGES = [(30, 4), (4, 100)]
NAMES = ["ann", "bo", "cy", "dee", "eve"]


def written(folder, **files):
    for name, text in files.items():
        (folder / f"{name}.csv").write_text(text)
    return [folder / f"{name}.csv" for name in files]


def edges_by_id(graph):
    """Each arc as (type, source id, target id)."""
    rows = graph.outgoing()
    kinds = [None] * len(rows.indices)
    if rows.edge_type is not None:
        kinds = [graph.edge_types[number] for number in rows.edge_type]
    ends = graph.ids[rows.rows()].tolist(), graph.ids[rows.indices].tolist()
    return set(zip(kinds, *ends, strict=True))


@pytest.fixture
def people(tmp_path):
    return gm.read_graph(EDGES, nodes=written(tmp_path, people=PEOPLE)[0])


def test_rows_are_joined_by_id_and_lone_nodes_stay(people):
    nodes = people.nodes()
    assert nodes.ids.tolist() == [4, 7, 30, 100] and people.num_edges == 2
    assert list(nodes.columns.values()) == [
        *("number", "text", "text", "text", "tags", "vector", "date", "text", "number")
    ]
    np.testing.assert_array_equal(nodes["age"], [np.nan, 29, 41, 20])
    assert nodes["city"].tolist() == ["oslo", "rome", "rome", ""]
    assert nodes["zip"].tolist() == ["010", "", "007", "007"]
    assert nodes["joined"].astype("datetime64[D]").astype(str).tolist()[:2] == ["NaT", "2022-01-01"]


def test_gaps_categories_tags_and_vectors_become_features(people):
    x = people.nodes().features(["age", "city", "tags", "emb"])
    assert x.dtype == np.float32 and x.tolist() == [
        [30, 1, 0, 0, 1, 0, 3, 4],
        [29, 0, 1, 0, 1, 1, 5, 9],
        [41, 0, 1, 1, 1, 0, 1, 2],
        [20, 0, 0, 0, 0, 0, 3, 5],
    ]
    scaled = people.nodes().features(["age", "joined"], standardize=True)
    np.testing.assert_allclose(scaled[1:, 0], np.array([-1, 11, -10]) / np.std([29, 41, 20]), 1e-6)
    np.testing.assert_allclose(scaled[1:, 1].std(), 1, 1e-6)


def test_classes_map_back_and_masks_hold_only_labelled_nodes(people):
    data = people.to_pyg(x="age", y="topic")
    assert data.y.tolist() == [0, 0, 1, -1]
    assert people.nodes().classes("topic").tolist() == ["art", "math"]
    masks = [data[f"{part}_mask"].nonzero().flatten().tolist() for part in ("train", "val", "test")]
    assert masks == [[2], [1], [0]]


@pytest.mark.parametrize(
    ("values", "labels", "classes"),
    [
        ([2, 0, None, 2], [2, 0, -1, 2], [0, 1, 2]),
        ([1, 0, -1, 1], [1, 0, -1, 1], [0, 1]),
        ([1, -1, -1, 1], [1, 0, 0, 1], [-1, 1]),
        ([10**10 + 1, 10**10, 10**10, 10**10], [1, 0, 0, 0], [10**10, 10**10 + 1]),
        ([100, 300, 100, 100], [0, 1, 0, 0], [100, 300]),
        ([0.5, 2, None, 1], [0.5, 2, np.nan, 1], None),
        ([["b"], ["a", "b"], None, ["a"]], [[0, 1], [1, 1], [np.nan] * 2, [1, 0]], ["a", "b"]),
    ],
)
def test_labels(values, labels, classes):
    nodes = gm.read_graph([(0, 1)], nodes={"id": [0, 1, 2, 3], "t": values}).nodes()
    np.testing.assert_array_equal(nodes.labels("t"), labels)
    if classes is None:
        with pytest.raises(gm.InputError, match="amounts"):
            nodes.classes("t")
    else:
        assert nodes.classes("t").tolist() == classes


def test_no_label_slips_into_the_default_features():
    random = np.random.default_rng(0)
    topic, size = random.integers(3, size=60), random.random(60).astype(np.float32)
    table = {"id": range(60), "size": size, "topic": topic, "code": 7 - 2 * topic}
    table |= {"field": np.array(["x", "y", "z"])[topic], "topic_is_2": topic == 2}
    table |= {"label": topic > 0, "is_test": size > 0.5, "title": [f"t{i}" for i in range(60)]}
    graph = gm.read_graph([(0, 1)], nodes=table)
    with pytest.warns(gm.GraphmillWarning, match='not "code", "field" .gives the label away'):
        data = graph.to_pyg(y="topic")
    assert data.x.flatten().tolist() == size.tolist()
    assert (data.test_mask.numpy() == (size > 0.5)).all() and (
        data.train_mask ^ data.test_mask
    ).all()
    with pytest.raises(gm.InputError, match="is the label"):
        graph.to_pyg(x=["size", "topic"], y="topic")
    del table["label"]
    with pytest.warns(gm.GraphmillWarning, match="may hold a label"):
        assert gm.read_graph([(0, 1)], nodes=table).to_pyg().x is None


ROWS = 6000
_random = np.random.default_rng(0)
TOPIC, AMOUNT, NOISE = _random.integers(4, size=ROWS), *_random.random((2, ROWS))
IS_RARE = np.arange(ROWS) % 500 == 7


def features_beside(label, column):
    table = {"id": range(ROWS), "own": np.sin(np.arange(ROWS)), "other": column, "t": label}
    return gm.read_graph([(0, 1)], nodes=table).nodes().features(y="t")


@pytest.mark.parametrize(
    ("label", "column"),
    [
        pytest.param(TOPIC, np.where(NOISE < 0.3, np.nan, TOPIC * 3), id="code with gaps"),
        pytest.param(TOPIC, np.where(NOISE < 0.004, 0, TOPIC), id="nearly a copy"),
        pytest.param(TOPIC, [f"s{t}{i % 5}" for i, t in enumerate(TOPIC)], id="subtopic"),
        pytest.param(TOPIC, TOPIC == 2, id="indicator"),
        pytest.param(TOPIC, np.eye(4)[TOPIC], id="one-hot"),
        pytest.param(TOPIC, [f"k{i % 2999 % 900}|t{t}" for i, t in enumerate(TOPIC)], id="tag"),
        pytest.param(TOPIC, np.where(TOPIC == 1, NOISE, np.nan), id="gaps"),
        pytest.param(AMOUNT > 0.8, AMOUNT, id="threshold"),
        pytest.param(AMOUNT, -np.log(AMOUNT), id="another scale"),
        pytest.param(IS_RARE, IS_RARE * NOISE, id="rare class"),
        pytest.param([f"a{t % 2}|b{t // 2}" for t in TOPIC], TOPIC % 2, id="one of several"),
    ],
)
def test_a_column_that_gives_the_label_away_is_left_out(label, column):
    with pytest.warns(gm.GraphmillWarning, match='not "other" .gives the label away'):
        assert features_beside(label, column).shape == (ROWS, 1)


@pytest.mark.parametrize(
    ("label", "column"),
    [
        pytest.param(TOPIC, np.where(NOISE < 0.1, 0, TOPIC), id="right 93% of the time"),
        pytest.param(TOPIC, TOPIC + 1.2 * NOISE, id="overlapping"),
        pytest.param(TOPIC, (TOPIC == 1) & (NOISE < 0.2), id="a word of one topic"),
        pytest.param(AMOUNT, AMOUNT + 0.2 * NOISE, id="correlated"),
        pytest.param(IS_RARE, NOISE < 0.001, id="rare beside rare"),
        pytest.param(TOPIC, np.ones(ROWS), id="constant"),
    ],
)
def test_a_feature_that_is_merely_good_stays(label, column):
    assert features_beside(label, column).shape == (ROWS, 2)


@pytest.mark.parametrize("column", [NOISE.argsort(), 4 * 10**9 + 99 * NOISE.argsort()])
def test_row_numbers_and_phone_numbers_are_no_features(column):
    assert features_beside(TOPIC, column).shape == (ROWS, 1)


def test_shares_split_the_labelled_nodes_by_their_ids():
    def parts(ids):
        graph = gm.read_graph([(50, 51)], nodes={"id": ids, "label": [0, 1, None] * 1000})
        data = graph.to_pyg(x=False, split=(0.6, 0.1, 0.3))
        masks = np.array([data.train_mask, data.val_mask, data.test_mask])
        assert (masks.sum(axis=0) == (data.y.numpy() >= 0)).all()
        np.testing.assert_allclose(masks.sum(axis=1) / 2000, [0.6, 0.1, 0.3], atol=0.03)
        return {str(id): mask.argmax() for id, mask in zip(graph.ids, masks.T, strict=True)}

    before, after = parts(range(3000)), parts([*map(str, range(3, 3000)), "a", "b", "c"])
    assert all(before[str(id)] == after[str(id)] for id in range(3, 3000))


def test_a_feature_that_only_sounds_like_a_split_is_none():
    table = {"id": range(6), "mode": ["bus", "train"] * 3, "test": [1, 7, 3, 4, 1, 9]}
    data = gm.read_graph([(0, 1)], nodes=table | {"label": [0, 0, 1, 1, 0, 1]}).to_pyg()
    assert data.train_mask.all() and "test_mask" not in data and data.x.shape == (6, 3)


def test_a_split_in_numbers_is_a_question():
    graph = gm.read_graph([(0, 1)], nodes={"id": [0, 1], "label": [1, 0], "split": [0, 2]})
    with pytest.raises(gm.InputError, match="split=False"):
        graph.to_pyg()
    with pytest.warns(gm.GraphmillWarning, match="there is no x.*DeepWalk"):
        assert graph.to_pyg(split=False).x is None


def test_every_source_gives_the_same_table(tmp_path):
    emb = np.arange(6, dtype=np.float32).reshape(3, 2)
    frame = pd.DataFrame({"id": [5, 3, 9], "n": [1.5, None, 2], "c": ["u", None, "v"]})
    frame["emb"], frame["tags"] = list(emb), [["a"], ["a", "b"], ["b"]]
    frame.to_parquet(tmp_path / "nodes.parquet")
    frame.to_csv(tmp_path / "nodes.csv")
    arrow = pa.Table.from_pandas(frame)
    columns = {name: frame[name] for name in frame} | {"emb": emb}
    sources = [frame, frame.set_index("id"), arrow, pl.from_arrow(arrow), columns]
    for source in [*sources, tmp_path / "nodes.parquet", tmp_path / "nodes.csv"]:
        nodes = gm.read_graph([(3, 9)], nodes=source).nodes()
        assert nodes.features(["n", "c", "emb", "tags"]).tolist() == [
            [1.75, 0, 0, 2, 3, 1, 1],
            [1.5, 1, 0, 0, 1, 1, 0],
            [2, 0, 1, 4, 5, 0, 1],
        ]


def test_a_column_is_judged_whole(tmp_path):
    rows = "".join(f"{i},{i if i > 1500 else ''},{'x' if i else 1}\n" for i in range(2000))
    (path,) = written(tmp_path, nodes="id,late,word\n" + rows)
    nodes = gm.read_graph([(0, 1)], nodes=path).nodes()
    assert nodes.columns == {"late": "number", "word": "text"} and nodes["late"][1999] == 1999


@pytest.mark.parametrize(("separator", "mark"), [(",", "."), (";", ",")])
def test_a_word_far_down_counts_as_one_at_the_top(separator, mark, tmp_path):
    count, padding = 40_000, "p" * 150  # several blocks of text
    rows = [(i, f"{i % 3}{mark}25", i % 2, padding) for i in range(count)]
    lines = [("id", "size", "grade", "note"), *rows, (count, "unknown", "B", "")]
    (path,) = written(tmp_path, n="".join(separator.join(map(str, x)) + "\n" for x in lines))
    nodes = gm.read_graph([(0, 1)], nodes=path).nodes()
    np.testing.assert_array_equal(nodes["size"], [*(np.arange(count) % 3 + 0.25), np.nan])
    assert nodes["grade"].tolist() == [*"01" * (count // 2), "B"]


@pytest.mark.parametrize(
    ("texts", "values"),
    [
        (["$1,200.50", "-$3.00", "($7.25)"], [1200.5, -3, -7.25]),
        (["12%", "-", "7.5 %"], [12, np.nan, 7.5]),
        (["inf", "#DIV/0!", "3.5-"], [np.nan, np.nan, -3.5]),
        (["$5", "€5", "$6"], ["$5", "€5", "$6"]),
        (["EU", "NA", ""], ["EU", "NA", ""]),
        (["Europe", "NA", "none"], ["Europe", "", "none"]),
        (["Z\u00fcrich", "Zu\u0308rich", "Bern"], ["Zürich", "Zürich", "Bern"]),
        (["a; b", "b", "a;c"], ["a| b", "b", "a|c"]),
    ],
)
def test_values_as_spreadsheets_write_them(texts, values):
    nodes = gm.read_graph([(0, 1)], nodes={"id": [0, 1, 2], "v": texts}).nodes()
    np.testing.assert_equal(nodes["v"].tolist(), values)


def test_an_unclear_comma_is_a_question():
    table = {"id": [0, 1], "v": ["1,036", "2,500"]}
    with pytest.raises(gm.InputError, match='"1,036" may have a decimal comma'):
        gm.read_graph([(0, 1)], nodes=table)
    assert gm.read_graph([(0, 1)], nodes=table, decimal="point").nodes()["v"][0] == 1036


def test_two_spellings_of_a_class_are_pointed_out():
    nodes = gm.read_graph([(0, 1)], nodes={"id": [0, 1], "t": ["Law", "law"]}).nodes()
    with pytest.warns(gm.GraphmillWarning, match='"Law" and "law" are two classes'):
        assert nodes.labels("t").tolist() == [0, 1]


@pytest.mark.parametrize("given", ["category=region", {"category": ["region"]}])
def test_numbers_may_be_categories(given, tmp_path):
    frame = pd.DataFrame({"id": [0, 1, 2], "region": [30, None, 12], "v": [5, 6, 7]})
    frame.to_csv(tmp_path / "n.csv", index=False)
    for source in (frame, tmp_path / "n.csv"):
        nodes = gm.read_graph([(0, 1)], nodes=source, node_columns=given).nodes()
        assert nodes.features("*").tolist() == [[0, 1, 5], [0, 0, 6], [1, 0, 7]]
        assert nodes.classes("region").tolist() == ["12", "30"]


def test_a_row_of_sums_is_no_node():
    ids = ["a", "b", "Total"]
    with pytest.raises(gm.InputError, match='holds the sum of "v"'):
        gm.read_graph([("a", "b")], nodes={"id": ids, "v": [1, 2, 3]})
    assert gm.read_graph([("a", "b")], nodes={"id": ids, "v": [1, 2, 9]}).num_nodes == 3


def test_an_index_of_text_holds_the_ids():
    frame = pd.DataFrame({"v": [1, 2]}, index=["b", "a"])
    assert gm.read_graph([("a", "b")], nodes=frame).nodes()["v"].tolist() == [2, 1]


def test_native_batches_take_labels_by_name(people, tables):
    (batch,) = gm.NeighborSampler(people, [1]).batches([2, 3, 0], shuffle=False, labels="topic")
    assert batch.labels.tolist() == [1, -1, 0]
    graph = gm.read_graph(tables[0], nodes=tables[1], reverse=True)
    seeds = [graph.index_of(2, "paper"), graph.index_of(2, "author"), graph.index_of(9, "paper")]
    (batch,) = gm.NeighborSampler(graph, [1]).batches(seeds, shuffle=False, labels="topic")
    assert batch.labels.tolist() == [1, -1, 0]
    with pytest.raises(gm.InputError, match='no column "topik"'):
        gm.NeighborSampler(graph, [1]).batches(labels="topik")


def test_the_ids_need_not_come_first():
    table = {"year": [1, 1, 2], "venue_id": [0, 2, 0], "paper_id": [2, 0, 1]}
    assert gm.read_graph([(0, 1)], nodes=table).nodes()["year"].tolist() == [1, 2, 1]
    with pytest.raises(gm.InputError, match="not clear which holds"):
        gm.read_graph([(0, 1)], nodes={"key": [0, 1, 2], "paper_id": [2, 0, 1]})


@pytest.mark.parametrize("ages", [["forty", *map(str, range(1, 40))], ["1.5", "forty", "2.5"]])
def test_a_word_among_numbers_is_not_made_categories(ages):
    nodes = gm.read_graph([(0, 1)], nodes={"id": range(len(ages)), "age": ages}).nodes()
    with pytest.raises(gm.InputError, match='also "forty"'):
        nodes.features("age")


@pytest.mark.parametrize("ids", [["1", "2", "03"], [1.0, 2.0, 3.0], ["1.0", "2.0", "3.0"]])
def test_ids_may_be_typed_differently(ids):
    graph = gm.read_graph([(2, 1)], nodes={"id": ids, "v": [10, 20, 30]}, directed=True)
    source, target = graph.to_pyg(x="v").edge_index
    assert graph.nodes()["v"][[source.item(), target.item()]].tolist() == [20, 10]


def test_a_header_of_unusual_words(tmp_path):
    (path,) = written(
        tmp_path, n="who,side\n" + "".join(f"{w},{'lr'[len(w) % 2]}\n" for w in NAMES)
    )
    assert gm.read_graph([("ann", "bo")], nodes=path).nodes().ids.tolist() == sorted(NAMES)


def test_repeated_and_unlisted_nodes():
    with pytest.raises(gm.InputError, match='the id "4" is in both row 1 and row 3'):
        gm.read_graph(EDGES, nodes=(twice := {"id": [4, 30, 4, 100], "v": [1, 2, 3, 4]}))
    with pytest.warns(gm.GraphmillWarning, match="The first is kept"):
        assert gm.read_graph(EDGES, nodes=twice, skip_bad_rows=True).nodes()["v"][0] == 1
    assert gm.read_graph(EDGES, nodes=twice | {"v": [None, 2, None, 4]}).num_nodes == 3
    table = {"id": [30, 4, 5], "v": [1, 2, 3]}
    with pytest.raises(gm.InputError, match=r'1 node, such as "100".*unlisted=.keep'):
        gm.read_graph(EDGES, nodes=table)
    kept = gm.read_graph(EDGES, nodes=table, unlisted="keep")
    np.testing.assert_array_equal(kept.nodes()["v"], [2, 3, 1, np.nan])
    dropped = gm.read_graph(EDGES, nodes=table, unlisted="drop", directed=True)
    assert edges_by_id(dropped) == {(None, 30, 4)} and dropped.num_nodes == 3
    with pytest.raises(gm.InputError, match="No id is in both"):
        gm.read_graph(EDGES, nodes={"id": ["004", "030"]}, unlisted="keep")


@pytest.fixture
def tables(tmp_path):
    writes, cites, papers, authors = written(
        tmp_path,
        writes="paper_id,author_id\n1,2\n2,2\n9,1\n",
        cites="citing,cited,weight\n1,2,0.5\n9,1,2\n",
        papers="words,paper_id,year,topic\n5,9,2001,a\n6,2,2002,b\n7,1,2003,a\n8,4,2004,\n",
        authors="id,h\n2,20\n1,10\n",
    )
    return {WRITES: writes, CITES: cites}, {"paper": papers, "author": authors}


def test_typed_tables(tables):
    graph = gm.read_graph(tables[0], nodes=tables[1], reverse=True)
    back = ("paper", "rev_writes", "author")
    assert graph.edge_types == (WRITES, CITES, back, ("paper", "rev_cites", "paper"))
    assert {each[1:] for each in edges_by_id(graph) if each[0] == WRITES} == {
        (2, 1),
        (2, 2),
        (1, 9),
    }
    data = graph.to_pyg(y="topic")
    data.validate()
    assert data["paper"].x.tolist() == [[7, 2003], [6, 2002], [8, 2004], [5, 2001]]
    assert data["author"].x.tolist() == [[10], [20]] and "y" not in data["author"]
    assert data[WRITES].edge_index.tolist() == [[0, 1, 1], [3, 0, 1]]
    assert data[back].edge_index.tolist() == [[0, 1, 3], [1, 1, 0]]
    assert data[CITES].edge_weight.tolist() == [0.5, 2] and data[WRITES].edge_weight.eq(1).all()
    data = graph.to_pyg(x={"paper": "words", "author": []}, attributes="year")
    assert data["paper"].year.tolist() == [2003, 2002, 2004, 2001] and data["author"].x.eq(1).all()
    with pytest.raises(gm.InputError, match='has the type "papers"'):
        gm.read_graph(tables[0], nodes={"papers": tables[1]["paper"]})
    with pytest.raises(gm.InputError, match='no column "yaer"'):
        graph.to_pyg(x=["yaer"])


def test_types_from_columns(tmp_path):
    typed, plain, nodes, named = written(
        tmp_path,
        typed="src_type,src,relation,dst_type,dst\nuser,u,buys,item,i\nuser,v,buys,shop,s\n",
        plain="source,relation,target\nu,buys,i\nv,buys,s\n",
        nodes="id,type,age,price\nv,user,3,\nu,user,4,\ni,item,,9\ns,shop,,\n",
        named="item,user\n1,1\n2,1\n",
    )
    for edges in (typed, plain):
        data = gm.read_graph(edges, nodes=nodes, reverse=True).to_pyg(x="*")
        assert data["user"].x.tolist() == [[4], [3]] and data["item"].x.tolist() == [[9]]
        assert data["user", "buys", "shop"].edge_index.tolist() == [[1], [0]]
        assert data["item", "rev_buys", "user"].edge_index.tolist() == [[0], [0]]
        assert len(data.edge_types) == 4
    both = {"user": {"id": [1]}, "item": {"id": [1, 2, 3]}}
    data = gm.read_graph(named, nodes=both).to_pyg()
    assert data["item"].num_nodes == 3
    assert data["user", "to", "item"].edge_index.tolist() == [[0, 0], [0, 1]]
    assert data["item", "rev_to", "user"].edge_index.tolist() == [[0, 1], [0, 0]]
    with pytest.raises(gm.InputError, match='"1" is both'):
        gm.read_graph([(1, 2)], nodes=both)


@pytest.mark.parametrize("memory", [[], ["--memory", "1G"]])
def test_convert_saves_and_maps_the_tables(tables, tmp_path, cli, memory):
    edges = [f"{':'.join(kind)}={path}" for kind, path in tables[0].items()]
    nodes = [f"--nodes={kind}={path}" for kind, path in tables[1].items()]
    said = cli("convert", *edges, *nodes, "--reverse", "-o", tmp_path / "g", "--json", *memory).json
    assert said["node_columns"] == {"paper": 3, "author": 1} and said["weighted"]
    assert cli("info", tmp_path / "g", "--verify", "--json").json["edges"] == 10
    read, opened = gm.read_graph(tables[0], nodes=tables[1], reverse=True), gm.load(tmp_path / "g")
    assert not opened.nodes("paper")["year"].flags.owndata
    for graph in (opened, pickle.loads(pickle.dumps(opened))):
        np.testing.assert_equal(vars(graph.incoming(True)), vars(read.incoming(True)))
        for ours, theirs in zip(*(g.to_pyg(y="topic").stores for g in (graph, read)), strict=True):
            np.testing.assert_equal(*({k: np.asarray(s[k]) for k in s} for s in (ours, theirs)))


def test_from_edges_takes_ids():
    graph = gm.Graph.from_edges(["b", "a"], ["c", "b"], directed=True, time=[5, 6])
    assert edges_by_id(graph) == {(None, "b", "c"), (None, "a", "b")}
    assert graph.outgoing(True).edge_id.tolist() == [1, 0]
    graph = gm.Graph.from_edges([70], [9], directed=True, nodes={"id": [70, 5, 9], "v": [1, 2, 3]})
    assert edges_by_id(graph) == {(None, 70, 9)} and graph.nodes()["v"].tolist() == [2, 3, 1]


def test_the_way_back_from_pyg_keeps_the_node_attributes(people, tmp_path):
    data = people.to_pyg(x=["age", "emb"], y="topic")
    gm.read_graph(data).save(tmp_path / "g")
    again = gm.load(tmp_path / "g").to_pyg()
    assert sorted(again.keys()) == sorted(data.keys())
    for name in {*data.keys()} - {"num_nodes", "edge_id"}:
        assert again[name].equal(data[name]) and again[name].dtype == data[name].dtype


def test_results_are_written_under_the_ids(tmp_path):
    nodes = gm.read_graph([("=b", "a")]).nodes()
    nodes.write(tmp_path / "out.csv", {"topic": ["x", "y"], "p": np.array([[1, 2], [3, 4]])})
    assert list(csv.reader((tmp_path / "out.csv").read_text().splitlines())) == [
        ["id", "topic", "p_0", "p_1"],
        ["'=b", "x", "1", "2"],
        ["a", "y", "3", "4"],
    ]
    with pytest.raises(gm.InputError, match="each of the 2 nodes"):
        nodes.to_arrow({"p": [1]})


def test_pandas_rows_go_by_their_index():
    graph = gm.read_graph([(10, 20), (20, 30)])
    frame = pd.DataFrame({"id": [30, 10, 20, 99], "a": [3.0, 1, 2, 9], "t": [2, 0, 1, 5]})
    by_id = frame.set_index("id")
    data = graph.to_pyg(x=by_id[["a", "t"]], y=by_id["t"].iloc[:2])
    assert data.x.tolist() == [[1, 0], [2, 1], [3, 2]] and data.x.numpy().dtype == np.float32
    assert data.y.tolist() == [0, -1, 2] and data.train_mask.tolist() == [True, False, True]
    table = graph.nodes().to_arrow({"t": by_id["t"].iloc[:2], "m": by_id[["a"]]})
    assert table.to_pydict() == {"id": [10, 20, 30], "t": [0, None, 2], "m_a": [1, 2, 3]}
    how = {"features": by_id[["a"]], "labels": by_id["t"], "shuffle": False}
    (batch,) = gm.NeighborSampler(graph, [1]).batches(by_id["t"] > 0, **how)
    assert batch.labels.tolist() == [1, 2] and batch.features[:2].tolist() == [[2], [3]]
    for x, fault in [
        (frame[["a"]][:3], "no name"),
        (by_id[:2], 'lacks a value for the node "20"'),
        (pd.concat([by_id, by_id]), "more than once"),
        (frame.set_index("a"), "no node's id"),
        (by_id.astype(str), "more than numbers"),
    ]:
        with pytest.raises(gm.InputError, match=fault):
            graph.to_pyg(x=x)
    sorted_by_id = pd.DataFrame({"id": [2, 0, 1], "t": [7, 8, 9]}).sort_values("id")
    with pytest.raises(gm.InputError, match="ids or row numbers"):
        gm.read_graph([(0, 1), (1, 2)]).to_pyg(y=sorted_by_id["t"])


def test_new_tables_are_encoded_like_the_training_ones(tmp_path):
    old = {"id": [0, 1, 2, 3], "a": [0, 4, 0, 4], "b": [1, 1, 3, 3], "city": [*"pqrq"]}
    old |= {"tags": ["u|v", "v", "w", "u|w"], "e": np.eye(4)[:, :2], "t": [*"xyzz"]}
    gm.read_graph([(0, 1)], nodes=old).save(tmp_path)
    new = {"id": [5, 6], "b": [5, None], "t": ["z", "y"], "a": [2, 8], "tags": ["w", "v"]}
    new |= {"city": ["r", None], "e": [None, None], "more": [1, 2]}
    trained, how = gm.load(tmp_path), {"y": "t", "standardize": True}

    def encoded(table):
        return gm.read_graph([(5, 6)], nodes=table).to_pyg(like=trained, **how)

    names = ["a", "b", "city=p", "city=q", "city=r", "tags=u", "tags=v", "tags=w", "e_0", "e_1"]
    assert trained.nodes().feature_names(y="t") == names
    expected = [[0, 3, 0, 0, 1, 0, 0, 1, 0, 0], [3, 0, 0, 0, 0, 0, 1, 0, 0, 0]]
    assert encoded(new).x.tolist() == expected and encoded(new).y.tolist() == [2, 1]
    nodes = gm.read_graph([(5, 6)], nodes=new).nodes()
    assert nodes.features(like=trained.nodes(), **how).tolist() == expected
    assert nodes.labels("t", like=trained.nodes()).tolist() == [2, 1]
    with pytest.warns(gm.GraphmillWarning, match='1 value that like lacks: "a"'):
        data = encoded(new | {"city": ["r", "a"], "t": ["z", "a"]})
    assert data.x.tolist() == expected and data.y.tolist() == [2, -1]
    assert not encoded(new | {"city": [None, None]}).x[:, 2:5].any()
    del new["t"]
    assert encoded(new).x.tolist() == expected and encoded(new).y is None
    with pytest.raises(gm.InputError, match="category=city"):
        encoded(new | {"city": [1, 2]})
    del new["a"]
    with pytest.raises(gm.InputError, match='column "a", but these lack it'):
        encoded(new)


def test_whole_numbers_as_classes_or_amounts(caplog):
    table = {"id": range(400), "minutes": [None, *(60 + np.arange(399) % 90)]}
    table |= {
        "stars": [None, *(1 + np.arange(399) % 5)],
        "paid": [None, *[True, False, True] * 133],
    }
    graph = gm.read_graph([(0, 1)], nodes=table)
    with caplog.at_level("INFO", "graphmill"):
        np.testing.assert_array_equal(graph.nodes().labels("minutes")[:3], [np.nan, 60, 61])
        assert graph.nodes().labels("stars")[:3].tolist() == [-1, 1, 2]
    assert '"minutes" holds amounts' in caplog.text and '"stars" holds 6 classes' in caplog.text
    y = graph.to_pyg(x=False, y="stars", amounts=True).y
    np.testing.assert_array_equal(y[:3], [np.nan, 1, 2])
    named = graph.nodes().classes("paid")[graph.to_pyg(x=False, y="paid").y[:3]]
    assert list(map(repr, named)) == ["None", "True", "False"]


def test_large_features_are_pointed_out():
    graph = gm.read_graph([(0, 1)], nodes={"id": [0, 1], "views": [3, 10**8]})
    with pytest.warns(gm.GraphmillWarning, match='"views" go beyond'):
        graph.to_pyg(x="views")
    assert graph.to_pyg(x="views", standardize=True).x.tolist() == [[-1], [1]]


def test_a_type_may_have_a_list_of_files(tmp_path):
    files = written(tmp_path, a="id,h\n2,20\n", b="id,h\n1,10\n")
    graph = gm.read_graph({WRITES: [(1, 5), (2, 5)]}, nodes={"author": list(map(str, files))})
    assert graph.nodes("author")["h"].tolist() == [10, 20]
    assert gm.read_graph([("a.csv", "b.csv")], nodes={"id": ["a.csv", "b.csv"]}).num_nodes == 2


@pytest.mark.parametrize("memory", [None, "1G"])
@pytest.mark.parametrize("typed", [False, True])
def test_edge_ids_count_the_rows_that_were_left_out(typed, memory, tmp_path):
    text = "from,to\n9,1\n1,\\N\n2,3\n,1\n3,9\n1,2\n3,1\n"
    (path,), rows = written(tmp_path, e=text), [line.split(",") for line in text.split()[1:]]
    source, how = path, {"directed": True}
    if typed:
        source, rows = {("a", "p", "a"): path, ("a", "q", "a"): path}, 2 * rows
        how = {"nodes": {"a": {"id": [1, 2, 3]}}, "unlisted": "drop", "reverse": True}
        rows += [row[::-1] for row in rows]
    with pytest.warns(gm.GraphmillWarning, match=r"2 bad rows.*missing \(\\N\)"):
        gm.convert_graph(source, tmp_path / "g", memory=memory, skip_bad_rows=True, **how)
        graphs = gm.load(tmp_path / "g"), gm.read_graph(source, skip_bad_rows=True, **how)
    for graph in graphs:
        stores = graph.to_pyg().edge_stores
        assert len({id for each in stores for id in each.edge_id.tolist()}) == (12 if typed else 5)
        for each in stores:
            ends = graph.ids[each.edge_index.T.numpy()].astype(str).tolist()
            assert [rows[id] for id in each.edge_id] == ends


def test_errors_name_the_table_and_the_column_that_fits():
    edges = pd.DataFrame({"author": [0, 1, 2], "paper": [5, 5, 5]})
    authors = pd.DataFrame({"id": [70, 80, 90], "new_id": [2, 0, 1]})
    said = """of the "writes" edges has.*of the "author" nodes.*node_columns='id=new_id'"""
    with pytest.raises(gm.InputError, match=said):
        gm.read_graph({WRITES: edges}, nodes={"author": authors})


def test_notes_name_each_column_once(tmp_path, caplog):
    bare, named = written(tmp_path, bare="0,5.5\n1,6.5\n", named="id,key\n7,0\n8,1\n")
    with caplog.at_level("INFO", "graphmill"):
        gm.read_graph([(0, 1)], nodes=bare)
        gm.read_graph([(0, 1)], nodes=named, node_columns="id=key")
    assert "columns id=1, 2)" in caplog.text and 'columns id="key", "id")' in caplog.text


def test_native_batches_take_features_by_name_and_are_one_epoch(people):
    batches = gm.NeighborSampler(people, [1]).batches(features=["age", "cit*"], labels="topic")
    (batch,) = batches
    assert (batch.features == people.nodes().features(["age", "city"])[batch.nodes]).all()
    with pytest.raises(gm.InputError, match="anew for each epoch"):
        list(batches)
    with pytest.raises(gm.InputError, match="is the label"):
        gm.NeighborSampler(people, [1]).batches(features="topic", labels="topic")


def test_damage_is_found_before_it_reaches_a_kernel(people, tmp_path):
    from graphmill.interop.pyg import NeighborLoader

    def damaged(graph, name, value):
        graph.save(folder := tmp_path / name)
        for file in folder.glob(f"*{name}*.npy"):
            if (array := np.load(file, "r+")).dtype == np.int32:
                array[:] = value
                array.flush()
        return gm.load(folder)

    with pytest.raises(gm.GraphmillError, match="does not fit its array"):
        damaged(people, "block", -9)
    graph = gm.read_graph({WRITES: [(1, 5), (2, 6)]}, directed=False)
    with pytest.raises(gm.InputError, match="graph is damaged"):
        list(NeighborLoader(damaged(graph, "indices", 3), [1], "paper"))


def test_cora(data):
    content = data / "cora" / "cora.content.gz"
    graph = gm.read_graph(data / "cora" / "cora.cites", nodes=content)
    rows = sorted(map(str.split, gzip.open(content, "rt")), key=lambda row: int(row[0]))  # noqa: SIM115
    made = graph.to_pyg(y=-1)
    assert made.edge_index.shape == (2, 2 * 5278)
    np.testing.assert_array_equal(made.x, np.array([row[1:-1] for row in rows]) == "1")
    assert graph.nodes().classes(1435)[made.y].tolist() == [row[-1] for row in rows]
