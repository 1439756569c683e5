"""Which row is a header and which column plays which role, and that a question's options work."""

import ast
import io
import re

import numpy as np
import pandas as pd
import pytest

import graphmill as gm
from graphmill.evaluation.pairs import read_pairs
from graphmill.io.options import ReadOptions


def graph(text, **settings):
    return gm.read_graph(io.StringIO(text), **settings)


def ratings(text, **settings):
    return gm.read_ratings(io.StringIO(text), **settings)


def values(found):
    return None if found.values is None else found.values.tolist()


def arcs(found):
    rows, ids = found.outgoing(), found.ids.tolist()
    return [(ids[a], ids[b]) for a, b in zip(rows.rows(), rows.indices, strict=True)]


def answers(read, source):
    """What each option that the question suggests gives."""
    with pytest.raises(gm.InputError) as asked:
        read(source)
    options = re.findall(r"(\w+)=('[^']*'|True|False)", str(asked.value))
    return [read(source, **{name: ast.literal_eval(value)}) for name, value in options]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("user_id,item_id,helpful,user_rating\n1,2,9,4\n", [4]),
        ("user,item,price\n1,2,9.5\n", None),
        ("user,item,session\n1,2,9\n", None),
        ("user,item,day\n1,2,9\n", None),
        ("user,item,position\n1,2,9\n", None),
        ("wer,was,price\n1,2,9\n", None),
        ("1,2,20240101\n", None),
        ("user,item,price,plays\n1,2,9.5,7\n", [7]),
        ("user,item,count\n1,2,7\n", [7]),
        ("wer,was,note\n1,2,3\n", [3]),
        ("timestamp,visitorid,event,itemid,transactionid\n1433221332117,1,buy,2,4\n", None),
        ("day,who,what\n9,1,2\n", None),
    ],
)
def test_names_outrank_position(text, expected):
    found = ratings(text)
    assert (found.user_ids.tolist(), found.item_ids.tolist(), values(found)) == ([1], [2], expected)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("user,item,dwell\n1,2,3\n", [[3], None]),
        ("user,item,food_rating,room_rating\n1,2,3,4\n", [[3], [4]]),
        ("user,item,plays,view count\n1,2,3,4\n", [[3], [4], None]),
        ("2024-01-31,1,2,3\n", [[3], None]),
        ("user,user,item,stars\n1,2,3,4\n", [[4], [4]]),
    ],
)
def test_a_rating_that_is_unclear_is_asked_for(text, expected):
    assert [values(each) for each in answers(ratings, text)] == expected


@pytest.mark.parametrize("date", ["2024-01-31", "20240131", "1706659200"])
def test_a_date_is_never_an_id(date):
    with pytest.raises(gm.InputError, match="none is left that can be the user"):
        ratings(f"item,rating,date\n1,4,{date}\n")


def test_a_date_without_a_header_is_a_time():
    assert graph("1 2 20240131\n").outgoing().time.tolist() == [20240131]


@pytest.mark.parametrize(
    "header", ["to_station,from_station,trips", "End Station,Start Station,n", "ip_dst,ip_src,n"]
)
def test_names_that_differ_in_the_role_give_the_direction(header):
    for columns in (None, "weight=3"):
        assert arcs(graph(f"{header}\na,b,3\n", directed=True, columns=columns)) == [("b", "a")]


def test_several_such_pairs_are_a_question():
    text = "to_city,from_city,to_gate,from_gate\na,b,c,d\ne,f,g,h\n"
    assert [each.ids.tolist() for each in answers(graph, text)] == [list("abef"), list("cdgh")]


@pytest.mark.parametrize(
    "text",
    [
        "Owner,Pet\nAnn,Rex\nBob,Tom\n",
        "Keeper,Beast\nann,rex\nbob,tom\n",
        "airport,hub\n" + "jfk,lax\nsfo,ord\n" * 6,
        "u,v\na,b\nc,d\n",
    ],
)
def test_words_above_words_are_a_question(text):
    assert [each.num_nodes for each in answers(graph, text)] == [4, 6]


def test_a_first_column_that_counts_up_may_be_an_index():
    text = "".join(f"{row},{100 + row % 7},{200 + row % 6}\n" for row in range(40))
    assert [each.num_nodes for each in answers(graph, text)] == [47, 13]


@pytest.mark.parametrize("third", [lambda n: n % 5, lambda n: n * 31 + 1])
def test_numbered_triples_are_a_question(third):
    text = "".join(f"{100 + n // 7},{n % 7},{third(n)}\n" for n in range(200))
    weighted, between, last = answers(graph, text)
    assert weighted.weighted and between.edge_types == tuple(range(7))
    assert set(last.edge_types) == set(map(third, range(200)))


def test_users_and_movies_are_two_node_types():
    text = "userId,movieId,rating\n1,1,4\n2,1,5\n"
    for settings in ({}, {"columns": "userId,movieId"}):
        assert graph(text, **settings).node_types == {"user": range(2), "movie": range(2, 3)}
    assert list(graph(text, bipartite=True).node_types) == ["source", "target"]
    assert graph(text, bipartite=False).num_nodes == 2
    assert graph("user,movie\nann,up\n").index_of("up") == 1
    assert graph("user_id,friend_id\n1,1\n").num_nodes == 1
    assert [each.num_nodes for each in answers(graph, "user_id,anime_id\n1,1\n")] == [2, 1]


TYPED = (
    "src_type,src,relation,dst_type,dst\n"
    "user,1,buys,item,1\nitem,1,of,brand,1\nuser,10,buys,item,1\nuser,9,knows,user,1\n"
)


@pytest.mark.parametrize("memory", [None, "400M"])
def test_columns_of_node_types_give_id_spaces(tmp_path, memory):
    gm.convert_graph(io.StringIO(TYPED), tmp_path / "graph", memory=memory)
    found = gm.load(tmp_path / "graph")
    assert found.node_types == {"brand": range(1), "item": range(1, 2), "user": range(2, 5)}
    assert found.ids.tolist() == [1, 1, 1, 9, 10]
    pairs = [[1, 2, 3, 4], [0, 1, 2, 1]]
    assert [found.outgoing().rows().tolist(), found.outgoing().indices.tolist()] == pairs
    test, _ = read_pairs(found.id_map, ReadOptions(), None, io.StringIO(TYPED), "edges")
    assert set(map(frozenset, test.T.tolist())) == set(map(frozenset, zip(*pairs, strict=True)))


@pytest.mark.filterwarnings("ignore:.*took the larger")
@pytest.mark.parametrize("memory", [None, "400M"])
def test_two_directions_with_different_weights_are_a_question(tmp_path, memory):
    def convert(text, **settings):
        gm.convert_graph(io.StringIO(text), tmp_path / "graph", memory=memory, **settings)
        return gm.load(tmp_path / "graph").outgoing().weight.tolist()

    assert answers(convert, "1 2 5\n2 1 7\n") == [[5, 7], [7, 7]]
    assert convert("1 2 5\n2 1 5\n") == [5, 5]


def test_a_total_is_no_user():
    text = "user,item,rating\nann,a,4\nbob,b,5\n"
    with pytest.raises(gm.InputError, match="line 4"):
        ratings(text + "Total,,9\n")
    (kept,) = answers(ratings, text + "Total,all,9\n")
    assert kept.num_users == 3


def test_users_and_items_each_keep_their_type_of_id(tmp_path):
    text = "user,item,rating\nann,11,4\nbob,2,5\nbob,11,3\n"
    assert ratings(text).item_ids.tolist() == [2, 11]
    gm.MatrixFactorization(rank=2, epochs=1).fit(io.StringIO(text)).save(tmp_path / "model")
    assert [item for item, _ in gm.load(tmp_path / "model").recommend("ann")] == [2]


@pytest.mark.parametrize("y", [np.array([4, 5]), pd.Series([4.0, 5.0]), [4, 5]])
def test_fit_names_the_mistake_of_x_and_y(y):
    with pytest.raises(gm.InputError, match=r"fit\(X, y\)"):
        gm.MatrixFactorization().fit(np.array([[1, 2], [3, 4]]), y)


@pytest.mark.filterwarnings("ignore::graphmill.GraphmillWarning")
def test_public_ratings(data):
    clicks = gm.read_ratings(data / "gowalla" / "train.txt.gz")
    assert repr(clicks) == "<Ratings: 29,858 users, 40,981 items, 810,128 clicks>"
    steam = gm.read_ratings(data / "steam")
    assert (steam.num_users, len(steam) + steam.repeats) == (9418, 70_489)
    (retail,) = answers(gm.read_ratings, data / "online-retail")
    assert (retail.num_users, len(retail) + retail.repeats) == (4372, 541_909 - 135_080)
    assert "85123A" in retail.item_ids and retail.values.min() < 0


def test_customers_and_stock_codes_may_be_two_kinds():
    text = "CustomerID,StockCode\n15036,22000\n17850,15036\n17850,22000\n"
    with pytest.raises(gm.InputError, match="bipartite=True"):
        graph(text)
    assert graph(text, bipartite=True).num_nodes == 4


def test_a_display_name_is_not_taken_for_the_class():
    rows = "".join(f"{node},name{node},{node % 2}\n" for node in range(20))
    model = gm.Embedding(range(20), [[1, 0], [0, 1]] * 10)
    with pytest.raises(gm.InputError, match="which is the label"):
        gm.evaluate(model, labels=io.StringIO("Id,Label,modularity_class\n" + rows))


def test_ids_that_look_like_dates_stay_ids_under_a_name():
    found = ratings("student,course,rating\n20190101,11,4\n20190102,12,5\n")
    assert found.user_ids.tolist() == [20190101, 20190102] and values(found) == [4, 5]


def test_a_space_for_a_tab_does_not_make_ratings_into_lists():
    assert values(ratings("1\t10\t5\n1\t11\t4\n2\t10 3\n2\t12\t1\n")) == [5, 4, 3, 1]


def test_naming_the_weight_leaves_the_direction():
    assert arcs(graph("product,related,n\n1,2,5\n", directed=True, columns="weight=n")) == [(1, 2)]


def test_formats_with_odd_first_lines_are_not_read_as_tables():
    pajek = 'My net\n*Vertices 3\n1 "a"\n2 "b"\n3 "c"\n*Edges\n1 2\n2 3\n'
    assert graph(pajek).ids.tolist() == ["a", "b", "c"]
    with pytest.raises(gm.InputError, match="DIMACS without its p line"):
        graph("e 1 2\ne 2 3\ne 3 1\ne 3 4\n")


def test_a_block_may_end_on_a_netflix_item_line(monkeypatch):
    text = "".join(f"{item}:\n1,3,2005-01-02\n22,4,2005-01-03\n" for item in range(1, 2000))
    for size in (101, 102, 103):
        monkeypatch.setattr("graphmill.io.sources.BLOCK_BYTES", size)
        assert len(ratings(text)) == 2 * 1999


def test_the_row_names_of_r_are_not_offered_as_ids(tmp_path):
    (tmp_path / "r.csv").write_text("rownames,s,d,age,y,z\n1,1,1002,2,5,1\n2,1,1050,2,2,3\n")
    with pytest.raises(gm.InputError, match="user=s,item=d,rating=y") as caught:
        gm.read_ratings(tmp_path / "r.csv")
    assert "=rownames" not in str(caught.value)


@pytest.mark.parametrize("header", ["rowname,colname,n", "row,col,n", "rowname,name,Freq"])
def test_the_rows_of_a_matrix_in_long_form_are_ids(header, tmp_path):
    rows = [f"g{i % 30},h{i // 10},{1 + i % 5}" for i in range(300)]
    (tmp_path / "long.csv").write_text("\n".join([header, *rows, ""]))
    graph = gm.read_graph(tmp_path / "long.csv")
    assert (graph.num_nodes, graph.num_edges) == (60, 300)


def test_true_and_false_count_as_one_and_zero():
    rows = "a,x,True\nb,y,FALSE\n"
    assert values(ratings(rows)) == values(ratings(f"who,what,liked\n{rows}")) == [1, 0]
    assert list(map(values, answers(ratings, f"user,item,seen\n{rows}"))) == [[1, 0], None]
    assert graph(f"source,target,verified\n{rows}").outgoing().weight is None


def test_true_and_false_beside_a_number_or_between_ids_are_no_values():
    for header in ("", "user,item,has_rating,plays\n", "kunde,artikel,geprueft,note\n"):
        assert values(ratings(f"{header}a,x,True,4\nb,y,False,2\n")) == [4, 2]
    triples = graph("".join(f"n{at},{at % 3 == 0},n{at + 1}\n" for at in range(60)))
    assert (triples.num_nodes, triples.edge_types) == (61, ("False", "True"))
    given = graph("a,b,amount,mutual\nx,y,2,True\ny,z,3,False\n", columns="a,b,amount,mutual")
    assert given.edge_types == ("False", "True")
