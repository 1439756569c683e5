import os
import platform
import subprocess
import sys

import numba
import numpy as np
import pytest
from scipy.stats import chisquare

from graphmill.base.rng import rng_key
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
    assert rng_key(0) == 0xE220A8397B1DCDAF  # SplitMix64's first output from the state 0
    assert child(rng_key(2**64 - 1, "walks"), 5) == rng_key(2**64 - 1, "walks", 5)


def test_every_permutation_is_equally_likely():
    orders = np.zeros((6000, 4), np.int64)
    for number, order in enumerate(orders):
        cpu.random.fill_permutation(rng_key(1, number), order)
    distinct, counts = np.unique(orders, axis=0, return_counts=True)
    assert len(distinct) == 24 and (np.sort(distinct) == np.arange(4)).all()
    assert chisquare(counts).pvalue > 1e-4


HALVES = """
import numpy as np
import graphmill as gm
from graphmill.kernels.cpu.compiler import kernel
from graphmill.kernels.cpu.lanes import load_some, store_some
from graphmill.kernels.cpu.primitives import load, store

@kernel
def whole(source, target):
    for at in range(0, len(source), 16):
        store(target, at, load(source, at))

@kernel
def pieces(source, target):
    for at in range(0, len(source), 5):
        count = min(5, len(source) - at)
        store_some(target, at, count, load_some(source, at, count))

def check(source, kind, quiet):
    with np.errstate(all="ignore"):
        expected = source.astype(kind)
    bits = expected.view(f"u{expected.itemsize}")
    nan = np.isnan(expected)
    for copy in (whole, pieces):
        found = np.zeros_like(expected)
        copy(*(a.view(np.uint16) if a.itemsize == 2 else a for a in (source, found)))
        found = found.view(bits.dtype)
        np.testing.assert_array_equal(found[~nan], bits[~nan])
        # Processors make every NaN quiet. NumPy may instead set its last bit.
        np.testing.assert_array_equal(found[nan] | 1, bits[nan] | quiet | 1)

halves = np.arange(1 << 16, dtype=np.uint16).view(np.float16)
check(halves, np.float32, 1 << 22)

# Every sign, exponent and 13 leading bits: exactly, which holds all ties, and one unit either side.
edges = np.arange(1 << 22, dtype=np.uint32) << 10
for floats in (edges, edges + 1, edges - 1):
    check(floats.view(np.float32), np.float16, 1 << 9)

rows = halves[np.isfinite(halves)].astype(np.float32).reshape(-1, 31)
table, keys = gm.EmbeddingTable(31, gm.SGD(0.5), dtype="float16"), np.arange(len(rows))
table.assign(keys, rows)
np.testing.assert_array_equal(table.pull(keys), rows)
table.push(keys, 4 * rows)
np.testing.assert_array_equal(table.pull(keys), -rows)
print("vcvtph2ps" in whole.inspect_asm(whole.signatures[0]))
"""


@pytest.mark.skipif(platform.machine() != "x86_64", reason="names x86 processors")
@pytest.mark.parametrize("processor", ["x86-64-v2", "generic", "x86-64-v3"])
def test_float16_is_exact_with_f16c_and_without(processor, tmp_path):
    has_f16c = processor == "x86-64-v3"
    if has_f16c and "+avx2" not in numba.core.codegen.get_host_cpu_features():
        pytest.skip("this processor is older")
    target = {"NUMBA_CPU_NAME": processor, "NUMBA_CPU_FEATURES": ""}
    environment = os.environ | target | {"GRAPHMILL_CACHE_DIR": str(tmp_path)}
    printed = subprocess.check_output([sys.executable, "-c", HALVES], env=environment, text=True)
    assert printed == f"{has_f16c}\n"
