import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import graphmill as gm
from graphmill.io import libsvm
from graphmill.io.options import ReadStats
from graphmill.io.sources import TextBlock

pytestmark = pytest.mark.kernels


def parsed(text):
    rows = libsvm.parse(TextBlock(text if isinstance(text, bytes) else text.encode(), "log", 11))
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
