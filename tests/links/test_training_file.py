"""What a file of training edges settles by itself. The files span many of the reader's blocks."""

import numpy as np
import pytest
from scipy import sparse

import graphmill as gm
from graphmill.io import sources

QUICK = {"dim": 8, "epochs": 1, "regularization": 0.02}
ENDS = np.random.default_rng(0).integers([[500], [300]], size=(2, 6000)).T
PURCHASES = [f"u{user},i{item}" for user, item in ENDS]


@pytest.fixture
def file_of(tmp_path, monkeypatch):
    monkeypatch.setattr(sources, "BLOCK_BYTES", 4096)

    def write(rows, header="source,target"):
        (tmp_path / "edges.csv").write_text("\n".join([header, *rows, ""]))
        return tmp_path / "edges.csv"

    return write


def test_columns_that_share_no_id_are_two_kinds_of_node(file_of):
    model = gm.LinkPredictor(**QUICK).fit(file_of(PURCHASES))
    assert {id[0] for id, _ in model.recommend("u3", 999)} == {"i"}
    assert (
        gm.LinkPredictor(memory="1G", **QUICK).fit(file_of(PURCHASES)).node_types
        == model.node_types
    )

    grown = gm.LinkPredictor(**QUICK).fit({"source": ["u500"], "target": ["i7"]}, init=model)
    assert {id[0] for id, _ in grown.recommend("u500", 999)} == {"i"}
    with pytest.raises(gm.InputError, match=r'"i7" is a source.*on the other side'):
        gm.LinkPredictor(**QUICK).fit(file_of([*PURCHASES, "i7,u3"]), init=model)


def test_one_shared_id_in_the_last_row_makes_one_kind(file_of):
    model = gm.LinkPredictor(**QUICK).fit(file_of([*PURCHASES, "u1,u2"]))
    assert {id[0] for id, _ in model.recommend("u3", 999)} == {"i", "u"}


@pytest.mark.parametrize("marks", ["1,1,0", "True,NA,False", "1.0,,-1", "+1,NA,0.00", "Yes,,No"])
def test_pairs_marked_as_no_edges_are_refused_wherever_they_are(marks, file_of):
    edge, second, last = marks.split(",")
    rows = [f"u0,i0,{second}", *(f"{row},{edge}" for row in PURCHASES), f"u1,i299,{last}"]
    file, nodes = file_of(rows, "source,target,label"), {"id": ["u0"], "age": [7]}
    joining = {"nodes": nodes, "unlisted": "keep"}
    for source, options in ((file, {}), (file.parent, {}), ([file], {}), (file, joining)):
        with pytest.raises(gm.InputError, match='"label" marks some rows as no edges'):
            gm.LinkPredictor(**QUICK).fit(source, **options)


@pytest.mark.parametrize("marks", [(1, 0), (True, False)])
def test_a_nameless_column_of_marks_is_refused(marks, file_of):
    rows = [(*row.split(","), marks[at >= 5000]) for at, row in enumerate(PURCHASES)]
    lines = [",".join(map(str, row)) for row in rows]
    for source in (rows, tuple(map(np.array, zip(*rows, strict=True))), file_of(lines, lines[0])):
        with pytest.raises(gm.InputError, match=r"column 3 marks .* others in columns"):
            gm.LinkPredictor(**QUICK).fit(source)
    assert len(gm.LinkPredictor(**QUICK).fit(source, columns="source,target")) == 800


def test_weights_are_marks_only_if_all_are_one_or_zero(file_of, tmp_path):
    rows = [f"{row},{at // 2000}" for at, row in enumerate(PURCHASES)]
    assert len(gm.LinkPredictor(**QUICK).fit(file_of(rows, "source,target,weight"))) == 800
    with pytest.raises(gm.InputError, match='"weight" marks'):
        gm.LinkPredictor(**QUICK).fit(file_of([f"{x},7" for x in rows[:4000]], "u,v,weight,class"))

    matrix = sparse.csr_array(np.random.default_rng(0).random((60, 60)) < 0.3, dtype=float)
    matrix.setdiag(0)
    sparse.save_npz(tmp_path / "matrix.npz", matrix)
    assert len(gm.LinkPredictor(**QUICK).fit(tmp_path / "matrix.npz")) == 60


@pytest.mark.parametrize("classes", [("yes", "yes"), ("Y", "F")])
def test_words_that_mark_no_row_off_are_passed_over(classes, file_of):
    rows = [f"{row},{classes[at % 2]}" for at, row in enumerate(PURCHASES)]
    assert len(gm.LinkPredictor(**QUICK).fit(file_of(rows, "source,target,class"))) == 800


@pytest.mark.parametrize("last", ["", "A", "2"])
def test_a_class_that_marks_nothing_is_passed_over(last, file_of):
    rows = [*(f"{row},1" for row in PURCHASES), f"u500,i299,{last}"]
    assert len(gm.LinkPredictor(**QUICK).fit(file_of(rows, "source,target,class"))) == 801


def test_parts_and_pairs_give_the_graph_of_one_file(file_of, tmp_path):
    (folder := tmp_path / "parts").mkdir()
    for part in (0, 1):
        file_of(PURCHASES[part::2]).rename(folder / f"part-{part}.csv")
    for source in (folder, f"{folder}/*.csv", [row.split(",") for row in PURCHASES]):
        model = gm.LinkPredictor(**QUICK).fit(source)
        assert {id[0] for id, _ in model.recommend("u3", 999)} == {"i"}


@pytest.mark.parametrize("directed", [False, True])
def test_a_graph_that_has_lost_its_sides_is_served_and_scored_across_them(directed, tmp_path):
    pairs = [row.split(",")[:: 1 if at % 2 else -1] for at, row in enumerate(PURCHASES)]
    train, test = gm.split_edges(gm.read_graph(pairs, directed))
    model = gm.LinkPredictor(**QUICK).fit(train, test)
    table = model.recommendation_table(k=5).to_pydict()
    assert all(a[0] != b[0] for a, b in zip(table["source"], table["target"], strict=True))
    assert model.scores["test_auc"] == pytest.approx(0.5, abs=0.07)  # the purchases are random

    assert {id[0] for id, _ in model.recommend("u3", 999)} == {"i"}

    gm.LinkPredictor(**QUICK).fit(train, bipartite=False, save_to=tmp_path / "model")
    assert gm.load(tmp_path / "model").predict("u3", "u4") > -50
    with_a_triangle = gm.read_graph([*pairs, ["u1", "u2"]], directed)
    assert gm.LinkPredictor(**QUICK).fit(with_a_triangle).predict("u3", "u4") > -50


def test_the_unlinked_pairs_of_a_lopsided_graph_are_as_hard_as_its_edges():
    ends = np.random.default_rng(0).integers([[3000], [20]], size=(2, 9000)).T
    pairs = [(f"u{u}", f"i{i}")[:: 1 if at % 2 else -1] for at, (u, i) in enumerate(ends)]
    train, test = gm.split_edges(gm.read_graph(pairs + [(f"x{k}", f"y{k}") for k in range(50)]))
    scores = gm.LinkPredictor(**QUICK).fit(train, test).scores
    assert scores["test_auc"] < 0.62 and scores["test_degree_product_auc"] < 0.62  # all is random


def test_true_and_false_mark_pairs_with_a_header_or_without(file_of):
    model = gm.LinkPredictor(**QUICK).fit(file_of(PURCHASES[:5000]))
    found = []
    for header, marks in (("source,target,label", "10"), ("who,what,label", ("True", "False"))):
        rows = [f"{row},{marks[at % 2]}" for at, row in enumerate(PURCHASES[5000:])]
        found.append(model.evaluate(file_of(rows, header)))
    assert found[0] == found[1] == model.evaluate(file_of(rows[1:], rows[0]))
    assert found[0]["edges"] <= 500
    with_more = [f"{row},{at % 3 == 0}" for at, row in enumerate(rows)]
    assert model.evaluate(file_of(with_more, "source,target,label,type")) == found[0]
    weighed = [f"{row},{'' if at % 2 else 2.5}" for at, row in enumerate(rows)]
    assert model.evaluate(file_of(weighed, "source,target,label,weight")) == found[0]
    timed = ["{},2024-01-31,{}".format(*row.rsplit(",", 1)) for row in rows]
    assert model.evaluate(file_of(timed[1:], timed[0])) == found[0]
    for gap in ("", "NA"):
        with pytest.raises(gm.InputError, match="line 3: the label"):
            model.evaluate(file_of([rows[0], f"u1,i1,{gap}", *rows], "source,target,label"))
    worded = [row.replace("True", "Yes").replace("False", "No") for row in rows]
    assert model.evaluate(file_of(worded, "source,target,label")) == found[0]
    assert model.evaluate(file_of(rows, "source,target,type")) == found[0]
    with pytest.raises(gm.InputError, match="no value in data row 1"):
        model.evaluate(file_of([f"{x}," for x in PURCHASES] + rows, "source,target,label"))
    unmarked = model.evaluate(file_of([f"{x}," for x in PURCHASES[5000:]], "source,target,label"))
    assert unmarked == model.evaluate(file_of(PURCHASES[5000:]))


def test_an_id_is_found_with_the_blanks_that_its_file_had(file_of):
    model = gm.LinkPredictor(**QUICK).fit(file_of([f" {row} " for row in PURCHASES]))
    assert (
        model.predict([" u3", "u4"], "i5 ").tolist() == model.predict(["u3", "u4"], "i5").tolist()
    )
