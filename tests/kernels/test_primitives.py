import numba
import numpy as np
import pytest
from scipy.stats import chisquare

from graphmill.base.streams import stream
from graphmill.base.threads import parallel_map
from graphmill.kernels import cpu
from graphmill.kernels.cpu import primitives as p
from graphmill.kernels.cpu.compiler import kernel
from graphmill.kernels.cpu.random import draw

pytestmark = pytest.mark.kernels


@kernel
def arithmetic(values, offset, out, halves):
    a, b = p.load(values, offset), p.load(values, 16)
    p.prefetch(values, 1 << 40)
    a += 2 * b - p.splat(1) / p.square_root(b)
    p.store(out, 0, p.minimum(p.maximum(a, 0.5), 2))
    p.store(halves, 0, b)
    return p.total(p.load(halves, 0))


def test_vectors_compute_like_numpy():
    values, out = np.random.default_rng(0).random(32, np.float32), np.zeros(16, np.float32)
    halves = np.zeros(16, np.uint16)
    total = arithmetic(values, 3, out, halves)
    a, b = values[3:19], values[16:]
    np.testing.assert_allclose(out, np.clip(a + 2 * b - 1 / np.sqrt(b), 0.5, 2), rtol=1e-5)
    np.testing.assert_array_equal(halves.view(np.float16), b.astype(np.float16))
    assert total == pytest.approx(b.astype(np.float16).sum(dtype=np.float32))


@pytest.mark.skipif(not numba.config.BOUNDSCHECK, reason="needs NUMBA_BOUNDSCHECK=1")
def test_bounds_checks_cover_vector_loads():
    with pytest.raises(IndexError):
        arithmetic(np.ones(32, np.float32), 17, np.zeros(16, np.float32), np.zeros(16, np.uint16))


@kernel
def count(counters, times):
    for _ in range(times):
        p.atomic_add(counters, 0, 1)
        expected, seen = -1, counters[1]
        while seen != expected:
            expected = seen
            seen = p.compare_and_swap(counters, 1, expected, expected + 1)


def test_atomics_lose_no_update():
    counters = np.zeros(2, np.int64)
    parallel_map(lambda _: count(counters, 200_000), range(8), 4)
    assert counters.tolist() == [1_600_000] * 2


@kernel
def child(parent, number):
    return draw(parent, number)


def test_streams_are_splitmix64_in_python_and_in_kernels():
    assert stream(0) == 0xE220A8397B1DCDAF  # SplitMix64's first output from the state 0
    assert child(stream(2**64 - 1, "walks"), 5) == stream(2**64 - 1, "walks", 5)


def test_every_permutation_is_equally_likely():
    orders = np.zeros((6000, 4), np.int64)
    for number, order in enumerate(orders):
        cpu.random.fill_permutation(stream(1, number), order)
    distinct, counts = np.unique(orders, axis=0, return_counts=True)
    assert len(distinct) == 24 and (np.sort(distinct) == np.arange(4)).all()
    assert chisquare(counts).pvalue > 1e-4
