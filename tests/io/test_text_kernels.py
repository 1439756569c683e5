"""The kernels against Python's own csv, int and float."""

import csv
import io
import re

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from graphmill.base import arrow
from graphmill.io import rows
from graphmill.io.cells import Cells, Style, convert, number
from graphmill.io.options import Field
from graphmill.io.rows import Dialect, SplitRows

pytestmark = pytest.mark.kernels


def cells_of(values):
    return Cells.of_text(arrow.from_strings(values))


@given(
    st.lists(st.lists(st.text('ab,;\t"\n é', max_size=5), min_size=3, max_size=3), max_size=8),
    st.sampled_from(",;\t|"),
)
def test_what_csv_writes_reads_back(table, separator):
    text = io.StringIO()
    csv.writer(text, delimiter=separator, lineterminator="\n", quoting=csv.QUOTE_ALL).writerows(
        table
    )
    found = SplitRows(text.getvalue().encode() + b"\n", Dialect(separator, 3)).strings()
    assert found == [row for row in table if any(row)]


@settings(max_examples=300)
@given(
    st.lists(
        st.sampled_from(
            [
                "1,2",
                "33,a",
                "é,x",
                ",5",
                ",",
                "",
                "7",
                "1,2,3",
                " 1,2",
                "h,i",
                "#a,b",
                '"a",b',
                "1,,",
            ]
        ),
        max_size=3,
    ),
    st.integers(0, 30),
    st.sampled_from(", \t"),
)
def test_the_plain_kernel_agrees_with_the_general_one(odd, at, separator):
    lines = [f"{row},{row * 37}" for row in range(30)]
    lines[at:at] = odd
    data = ("\n".join(lines) + "\n").replace(",", separator).encode()
    dialect = Dialect(separator, 2, header=f"h{separator}i\n".encode())
    general = SplitRows(data, dialect)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(rows, "_PLAIN_FROM", 64)
        plain = SplitRows(data, dialect)
    assert plain.strings() == general.strings()
    assert (plain.line.tolist(), plain.lines) == (general.line.tolist(), general.lines)


@settings(max_examples=300)
@given(
    st.text('1a,: \t"#%\n', max_size=30),
    st.sampled_from([",", " ", "\t", "::"]),
    st.integers(0, 3),
    st.booleans(),
)
def test_any_text_gives_cells_within_the_block(text, separator, width, flag):
    data = text.encode() + b"\n"
    split = SplitRows(data, Dialect(separator, width, flag, flag, b"a,a\n"), final=flag)
    spans = split.spans[rows.cell_numbers(split.first, split.count)]
    assert np.all((spans[:, 0] >= 0) & (spans[:, 0] <= spans[:, 1]) & (spans[:, 1] < len(data)))
    assert split.lines == data[: split.done].count(b"\n")
    assert len(split.strings()) == len(split.count)


@settings(max_examples=300)
@given(
    st.integers(-(2**64), 2**64).map(str)
    | st.sampled_from([2**31, 2**63, 10**8, 10**16])
    .flatmap(lambda n: st.integers(n - 2, n + 1))
    .map(str)
    | st.text("0123456789-+ /:é", max_size=20),
    st.sampled_from([[], ["12345678"]]),
)
def test_integers_are_those_that_read_back_as_written(text, after):
    found = cells_of([text, *after]).integers()
    if re.fullmatch("0|-?[1-9][0-9]*", text) and abs(int(text)) < 2**63:
        assert int(found[0]) == int(text)
    else:
        assert found is None


def test_decimals_are_exact():
    random = np.random.default_rng(0)
    values = random.normal(size=3000) * 10.0 ** random.integers(-25, 25, 3000)
    written = [f"{x:{form}}" for x in values.tolist() for form in ("", ".3f", ".6e", ".2g")]
    written += [f"{x:.{at % 7}f}" for at, x in enumerate(random.normal(size=3000) * 100)]
    written += ["5.", ".5", "-.5", "+2", "1E5", "0" * 30, "9007199254740993"]
    found, fault = convert(cells_of(written), Field(0, "float64"), "weight", Style())
    assert fault is None
    assert found.tolist() == list(map(float, written))


@settings(max_examples=300)
@given(st.text("019.,-e+x", min_size=1, max_size=9), st.sampled_from([None, "point", "comma"]))
def test_a_cell_means_the_same_to_the_kernel_and_to_python(text, decimal):
    found, fault = convert(cells_of([text, "12345678"]), Field(0, "float64"), "x", Style(decimal))
    try:
        expected = number(text, decimal)
    except ValueError:
        expected = np.inf
    assert fault.rows[0] if np.isinf(expected) else (fault is None and found[0] == expected)
