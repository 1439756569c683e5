import io

import numpy as np
import pyarrow as pa
import pytest

from graphmill.io.vector_files import write_vector_lines

pytestmark = pytest.mark.kernels


def written(ids, vectors, **options):
    file = io.BytesIO()
    write_vector_lines(file, ids, np.asarray(vectors, np.float32), **options)
    return file.getvalue().decode()


def test_every_kind_of_float_reads_back_exactly():
    bits = np.random.default_rng(0).integers(0, 2**32, 300_000, dtype=np.uint32)
    round_values = np.float32([*10.0 ** np.arange(-45, 39), *2.0 ** np.arange(-149, 128)])
    near = [round_values.view(np.uint32) + step for step in (0, 1, 2**32 - 1)]
    values = np.concatenate([bits, *near]).view(np.float32)
    values = values[np.isfinite(values)]
    back = np.array(written(None, values[:, None], threads=3).split(), np.float64)
    np.testing.assert_array_equal(back.astype(np.float32), values)


def test_numbers_are_short():
    row = [0, 1, -0.1, 100, 0.001, 1e-7, 2.5e20, 1234.5, 1e8, np.inf, -np.inf, np.nan]
    assert (
        written(None, [row]) == "0 1 -0.1 100 0.001 1e-07 2.5e+20 1234.5 100000000 inf -inf nan\n"
    )


def test_the_longest_numbers_fit_their_buffer():
    row = np.float32([-0.000100000165, -1.00000075e-36])
    assert written(None, [row]) == "-0.000100000165 -1.00000075e-36\n"


def test_ids_separators_and_row_order():
    vectors = [[1, 2], [3, 4], [5, 6]]
    assert written(pa.array([7, -8, 9]), vectors, separator=" : ").startswith("7 : 1 2\n-8 : 3 4\n")
    ids = pa.array(["skipped", "é", "b", "東京"])[1:]
    assert written(ids, vectors, delimiter="\t", rows=np.array([2, 0])) == "東京 5\t6\né 1\t2\n"
