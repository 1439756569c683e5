import io

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import graphmill as gm
from graphmill.io import libsvm
from graphmill.io.options import ReadStats
from graphmill.io.sources import TextBlock

pytestmark = pytest.mark.kernels


VW = "Vowpal Wabbit"


def parsed(text, dialect="libSVM"):
    rows = libsvm.parse(TextBlock(text.encode(), "log", 11), dialect)
    pairs = list(zip(rows.keys.tolist(), rows.values.tolist(), strict=True))
    features = [pairs[a:b] for a, b in zip(rows.offsets[:-1], rows.offsets[1:], strict=True)]
    return rows, features


def test_the_forms_that_tools_write():
    rows, features = parsed(
        "# a comment\n+1 qid:3 1:0.5\t7:-2e1 # 9:9\n\n"
        "-1.0\n 0 0:.25 4:0 18446744073709551615:3.\n5:1"
    )
    np.testing.assert_equal(rows.labels, [1, -1, 0, np.nan])
    assert features == [[(1, 0.5), (7, -20)], [], [(0, 0.25), (2**64 - 1, 3)], [(5, 1)]]
    assert [rows.where(row) for row in (0, 3)] == ["log, line 12", "log, line 16"]
    rows.report_faults(ReadStats(False))


@pytest.mark.parametrize(
    "word",
    [
        "3",
        "3:",
        ":1",
        "a:1",
        "-3:1",
        "3:x",
        "3:1e",
        "3:1.2.3",
        "3:nan",
        "3:1e39",
        "1:2:3",
        f"{2**64}:1",
    ],
)
def test_a_bad_word_is_named_or_its_line_skipped(word):
    rows, features = parsed(f"1 1:1\n0 2:1 {word} 4:1\n1 5:1\n")
    with pytest.raises(gm.InputError, match=f'log, line 12: "{word}" is not'):
        rows.report_faults(ReadStats(False))
    rows.report_faults(tally := ReadStats(True))
    assert (features, tally.skipped) == ([[(1, 1)], [(5, 1)]], 1)


@given(st.floats(-1e38, 1e38).filter(np.float32), st.sampled_from(["{!r}", "{:.30e}", "{:.60f}"]))
def test_values_equal_pythons(value, form):
    (((_, found),),) = parsed(f"1 1:{form.format(value)}\n")[1]
    assert found == pytest.approx(float(np.float32(value)), rel=2e-7, abs=2e-45)


@given(st.lists(st.sampled_from([*"01:.-e #\n\tq", "qid", "9" * 25, "é"]), max_size=60))
def test_any_text_gives_rows_or_faults(pieces):
    rows, features = parsed(text := "".join(pieces))
    rows.report_faults(tally := ReadStats(True))
    filled = [line for line in text.split("\n") if line.split("#")[0].strip()]
    assert len(features) + tally.skipped == len(filled)
    assert np.isfinite(rows.values).all()


@pytest.mark.parametrize("dialect", ["libffm", VW])
@given(st.lists(st.sampled_from([*"01:.-e #\n\t|'a", "qid", "9" * 25]), max_size=60))
def test_any_text_gives_rows_or_faults_in_the_other_dialects(dialect, pieces):
    rows, features = parsed(text := "".join(pieces), dialect)
    filled = [line for line in text.split("\n") if line.split("#")[0].strip()]
    assert len(features) + len(rows.gaps) == len(filled)
    assert np.isfinite(rows.values).all()


def test_fields_keep_features_apart():
    rows, features = parsed("1 0:7:1 1:7:.5\n0 7:0:1 1:7:2\n1 7:1\n", "libffm")
    assert len({*rows.keys.tolist()}) == 3 and features[0][1][0] == features[1][1][0]
    assert (rows.values.tolist(), rows.gaps.tolist()) == ([1, 0.5, 1, 2], [2])


def test_vowpal_wabbits_forms():
    rows, features = parsed(
        "1 |a x bx:2|ab x |c:3 x:2 y:0\n-1 1.0 'id7 | x  #y \ntag|a x\n0 9|\n1 a x\n1 |a x:y\n", VW
    )
    np.testing.assert_equal(rows.labels, [1, -1, np.nan, 0])
    assert [[value for _, value in row] for row in features] == [[1, 2, 1, 6], [1, 1], [1], []]
    assert len({*rows.keys.tolist()}) == 6 and features[2][0] == features[0][0]
    assert rows.gaps.tolist() == [4, 4]


def test_an_importance_is_a_weight_and_a_base_is_refused_and_never_skipped():
    assert parsed("1 |a x\n1 2.5 |a x\n0 0 'tag |a x\n", VW)[0].weights.tolist() == [1, 2.5, 0]
    with pytest.raises(gm.InputError, match="line 12 has a base"):
        parsed("1 |a x\n1 1 0.3 |a x\n", VW)[0].report_faults(ReadStats(True))


@pytest.mark.parametrize("form", ["{}:1 9:1", "0:{}:1 1:9:1", "|site s{} |ad a", "| s{} a"])
def test_each_dialect_trains_and_predicts_without_labels(form):
    lines = [form.format(row % 2) + "\n" for row in range(200)]
    labelled = "".join(f"{row % 2} {line}" for row, line in enumerate(lines))
    model = gm.ClickTrainer(epochs=3).fit(io.StringIO(labelled))
    predicted = model.predict(io.StringIO("".join(lines)))
    np.testing.assert_array_equal(predicted, model.predict(io.StringIO(labelled)))
    assert predicted[1::2].min() > predicted[::2].max()


# The second has 524 indices, of which 15 were hashed alike in two fields.
@pytest.mark.parametrize(
    ("name", "rows", "features"), [("train.vw", 100, 2176), ("criteo.libffm", 200, 524 + 15)]
)
def test_public_logs(data, name, rows, features):
    model = gm.ClickTrainer(epochs=1).fit(path := data / "formats" / name)
    assert (len(model.predict(path)), len(model.table)) == (rows, features)
