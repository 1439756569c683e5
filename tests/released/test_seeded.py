"""A seed gives the results that it gave in the last release."""

import json

import pytest

from tests.released import seeded


@pytest.mark.parametrize("kind", seeded.KINDS, ids=lambda kind: kind.__name__)
def test_a_seed_gives_the_listed_result(kind):
    listed = json.loads(seeded.LISTED.read_text())
    for name, arrays in kind():
        expected = listed[name]
        exact = isinstance(expected, str)
        assert seeded.digest(arrays) == (expected if exact else pytest.approx(expected, abs=2e-3))
