import numpy as np
import pyarrow as pa
import pytest

from graphmill.ids.id_map import IdMap
from graphmill.ids.remap import Locator

RANGES = {
    "dense": (0, 1000, np.int32),
    "gaps": (5, 200_000, np.int32),
    "negative": (-(2**31), 1000 - 2**31, np.int32),
    "far": (2**62, 2**62 + 500, np.int64),
    "hashed": (-(2**63), 2**63, np.int64),
    "unsigned": (0, 2**64, np.uint64),
}


@pytest.mark.kernels
@pytest.mark.parametrize("rows", [50, 300_000])
@pytest.mark.parametrize("spread", RANGES)
def test_integers_are_numbered_as_numpy_would(spread, rows):
    low, high, dtype = RANGES[spread]
    random = np.random.default_rng(0)
    columns = random.choice(random.integers(low, high, rows // 3, dtype), (2, rows))
    known, expected = np.unique(columns, return_inverse=True)
    before = columns.copy()
    ids, indices = IdMap.of(*columns, threads=3)
    assert np.array_equal(columns, before)
    assert np.array_equal(ids.array, known)
    assert np.array_equal(indices, expected)
    assert np.array_equal(ids.find(columns[0]), expected[0])
    assert np.array_equal(IdMap.of(*columns, in_place=True)[1], expected)


@pytest.mark.kernels
@pytest.mark.parametrize("known", [[7], [-(2**63), 0, 2**63 - 1], [*range(100), 2**50]])
def test_the_locator_misses_what_is_absent(known):
    wanted = [*known, -(2**63), -1, 6, 8, 100, 2**50 + 1, 2**63 - 1] * 10
    expected = [known.index(each) if each in known else -1 for each in wanted]
    assert Locator(np.array(known)).find(np.array(wanted)).tolist() == expected


@pytest.mark.parametrize(
    ("written", "ids"),
    [
        (["10", "9"], [9, 10]),
        (["10", "9", "007"], ["007", "10", "9"]),
        (["-0", "0"], ["-0", "0"]),
        (["0x10", "16"], ["0x10", "16"]),
        (["1", str(2**64 - 1)], [1, 2**64 - 1]),
        (["-1", str(2**63)], ["-1", str(2**63)]),
        (["1", str(2**64)], ["1", str(2**64)]),
        (["é", "z", "Z"], ["Z", "z", "é"]),
    ],
)
def test_ids_are_integers_only_if_all_read_back(written, ids):
    found, (indices,) = IdMap.of(pa.chunked_array([written[:1], [], written[1:]], pa.string()))
    assert found.array.tolist() == ids
    assert list(map(str, found.take(indices))) == written


def test_text_is_numbered_alike_on_any_number_of_threads(monkeypatch):
    monkeypatch.setattr("graphmill.ids.remap._STRETCH_ROWS", 10)
    words = np.array([f"n{each}" for each in np.random.default_rng(0).integers(40, size=100)])
    known, expected = np.unique(words, return_inverse=True)
    for threads in (1, 2, 7):
        ids, indices = IdMap.of(words[:50], words[50:], threads=threads)
        assert ids.array.tolist() == known.tolist()
        assert np.array_equal(np.concatenate(indices), expected)


def test_id_spaces_share_one_type():
    (users, user), (items, item) = IdMap.of_each(np.array([10, 9, 10]), ["b", "a", "a"])
    assert (users.array.tolist(), user.tolist()) == (["10", "9"], [0, 1, 0])
    assert (items.array.tolist(), item.tolist()) == (["a", "b"], [1, 0, 0])
    assert IdMap.joined({"user": users, "item": items}).index_of("a", "item") == 2
    small, huge = (ids for ids, _ in IdMap.of_each([0, 1], [2**63]))
    assert IdMap.joined({"a": small, "b": huge}).array.tolist() == [0, 1, 2**63]
    assert IdMap.of_each([-1], [2**63])[1][0].array.tolist() == [str(2**63)]
