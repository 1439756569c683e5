import gc
import multiprocessing
import pickle
from pathlib import Path

import numpy as np
import pytest
import torch

from graphmill import EmbeddingTable, InputError
from graphmill.base.rng import rng_key
from graphmill.kernels import cpu
from graphmill.kernels.cuda import pinning
from graphmill.kernels.cuda.device import get_device
from tests.shim import plugin

PROBES = Path(__file__).with_name("probes.cu")


@pytest.fixture(autouse=True)
def a_megabyte_is_large(monkeypatch):
    monkeypatch.setattr(pinning, "_IN_PLACE_FROM", 1 << 20)


def probes(gpu, value=np.float32):
    return gpu.kernels(PROBES, VALUE=value, FACTOR=3)


@pytest.mark.parametrize("dtype", [np.float32, np.int64])
@pytest.mark.parametrize("threads", [1, 1000, 5000])
def test_a_kernel_is_compiled_per_constant_and_runs_on_any_grid(gpu, dtype, threads):
    values, out = np.arange(1000, dtype=dtype), gpu.empty(1000, dtype)
    probes(gpu, dtype).scale(gpu.upload(values), 1000, out, threads=threads)
    np.testing.assert_array_equal(gpu.download(out), 3 * values)


def test_numbers_arrive_at_their_declared_width(gpu):
    out = gpu.zeros(6, torch.float64)
    probes(gpu).scalars(True, -7, -(2**31), np.uint64(2**64 - 1), 0.5, 0.1, out, threads=1)
    assert out.tolist() == [1, -7, -(2**31), 2**24 - 1, 0.5, 0.1]


def test_draws_equal_the_cpus_bit_for_bit(gpu):
    counts = np.random.default_rng(0).integers(1, 2**63, 500) >> np.arange(500) % 63
    picks, shares = gpu.empty(500, np.int64), gpu.empty(500, np.float32)
    probes(gpu).draws(rng_key(5, "x"), gpu.upload(counts), 500, picks, shares, threads=500)
    expected, row = np.empty(500, np.int64), np.empty((1, 500), np.float32)
    cpu.random.fill_below(rng_key(5, "x"), counts, expected)
    cpu.random.fill_uniform(rng_key(5, "x"), row, (0, 1), (0, 0, 500), 0.0, 1.0)
    np.testing.assert_array_equal(gpu.download(picks), expected)
    np.testing.assert_array_equal(gpu.download(shares), row[0])


@pytest.mark.parametrize("block", [32, 96, 1024])
def test_warps_and_blocks_share_values(gpu, block):
    values = np.random.default_rng(1).integers(-(2**40), 2**40, 3 * block)
    out = gpu.empty((3, len(values)), np.int64)
    probes(gpu).together(gpu.upload(values), out, threads=len(values), block=block)
    warps, blocks = values.reshape(-1, 32), values.reshape(-1, block)
    expected = [warps.sum(1).repeat(32), warps[:, ::-1], blocks[:, ::-1]]
    np.testing.assert_array_equal(gpu.download(out), [row.ravel() for row in expected])


def test_halves_round_as_numpys_do(gpu):
    values = np.float32([0, -0.0, 1 + 2**-11, 1 + 3 * 2**-11, 65504, 6e-8, 1e-9, -np.inf, 0.1])
    narrowed, again = gpu.empty(9, np.float16), gpu.empty(9, np.float32)
    probes(gpu).halves(gpu.upload(values), 9, narrowed, again, threads=9)
    assert gpu.download(narrowed).tobytes() == values.astype(np.float16).tobytes()
    np.testing.assert_array_equal(gpu.download(again), values.astype(np.float16))


def test_atomics_count_every_thread_though_they_collide(gpu):
    counts = gpu.zeros(3, np.int64)
    probes(gpu).count_up(counts[:1], counts[1:2], counts[2:], threads=128, block=64)
    assert counts.tolist()[:2] == [-128, 128]
    assert counts.tolist()[2] >= 127


def test_every_wrong_argument_is_refused_before_the_launch(gpu):
    kernels, good = probes(gpu), gpu.zeros(8, np.float32)
    pinned = gpu.pin(np.zeros(8, np.float32), "a test", "")
    kernels.scale(good, 8, good, threads=8)  # what passed before lets nothing wrong through
    kernels.scale(pinned, np.uint64(8), good, threads=8)
    for arguments, fault in [
        ((good, 8), r"takes \(values, count, out\)"),
        ((good.double(), 8, good), "`values` must hold f32, not float64"),
        ((good[::2], 4, good), "`values` is not contiguous"),
        ((torch.zeros(8), 8, good), "`values` is not on this GPU"),
        ((np.zeros(8, np.float32), 8, good), "`values` must be a tensor"),
        ((good, 8, pinned), "`out` is written"),
        ((good, 8.0, good), "`count` must be i64, not float"),
        ((good, good.sum().long(), good), "`count` must be i64"),
        ((good, np.uint64(2**63), good), "which i64 cannot hold"),
    ]:
        with pytest.raises(TypeError, match=fault):
            kernels.scale(*arguments, threads=8)
    with pytest.raises(ValueError, match="blocks of 48"):
        kernels.scale(good, 8, good, threads=8, block=48)
    with pytest.raises(TypeError, match="is compiled per"):
        gpu.kernels(PROBES, VALUE=np.float32)
    with pytest.raises(AttributeError, match="no kernel called absent"):
        kernels.absent(threads=1)


@pytest.mark.parametrize("kind", ["empty", "small", "large", "view", "strided", "file", "tensor"])
def test_kernels_read_pinned_host_memory(gpu, kind, tmp_path):
    large = np.arange(300_000, dtype=np.float32)
    np.save(tmp_path / "values.npy", large)
    values = {
        "empty": large[:0],
        "small": large[:10].copy(),
        "large": large,
        "view": large[1001:],
        "strided": large[::-1],
        "file": np.load(tmp_path / "values.npy", mmap_mode="r"),
        "tensor": torch.from_numpy(large)[7:].numpy(),
    }[kind]
    first, second = (gpu.pin(values, "a test", "") for _ in range(2))
    del first
    out = gpu.empty(len(values), np.float32)
    probes(gpu).scale(second, len(values), out, threads=512)
    np.testing.assert_array_equal(gpu.download(out), 3 * values)
    np.testing.assert_array_equal(gpu.download(gpu.upload(values)), values)


def test_a_large_array_is_pinned_in_place_once_and_released_with_its_last_user(shim):
    gc.collect()
    before, values = set(shim.pinned), np.zeros(1 << 18)
    users = [get_device(f"cuda:{n}").pin(values[n:], "a test", "") for n in range(2)]
    assert set(shim.pinned) - before == {values.ctypes.data}
    users.pop()
    assert values.ctypes.data in shim.pinned
    users.pop()
    assert values.ctypes.data not in shim.pinned


@pytest.mark.parametrize("size", [1 << 19, 1 << 20], ids=["copied", "in place"])
def test_all_that_is_pinned_must_fit_memory_though_it_is_mapped(shim, monkeypatch, tmp_path, size):
    gc.collect()
    limit = sum(shim.pinned.values()) + 2.5 * size
    monkeypatch.setattr("graphmill.base.arrays.memory_limit", lambda: limit)
    np.save(tmp_path / "rows.npy", np.zeros(size, np.uint8))
    files = [np.load(tmp_path / "rows.npy", mmap_mode="r") for _ in range(3)]
    held = [get_device().pin(each, "the rows", "Do this.") for each in files[:2]]
    with pytest.raises(InputError, match=r"Pinning the rows, with .* pinned already.*Do this\."):
        get_device().pin(files[2], "the rows", "Do this.")
    held.pop()
    assert len(get_device().pin(files[2], "the rows", "Do this.")) == size


def test_an_upload_holds_what_its_source_held_at_the_call(gpu, on_shim):
    values = torch.arange(1000)
    if not on_shim:
        values = values.pin_memory()
        torch.cuda._sleep(100_000_000)
    uploaded = gpu.upload(values)
    values.zero_()
    assert uploaded.tolist() == list(range(1000))


def test_a_failure_to_pin_names_pinning_and_the_remedy(shim):
    shim.pinning_fails = True
    with pytest.raises(InputError, match=r"Pinning 8 MB of host memory for the rows .* Do this\."):
        get_device().pin(np.zeros(10**6), "the rows", "Do this.")


def test_too_little_memory_is_a_clear_error(gpu):
    with (
        pytest.raises(InputError, match=r"cuda:0 has too little memory for the rows.* Do this\."),
        gpu.memory_for("the rows", "Do this."),
    ):
        gpu.empty(2 * gpu.description.memory, np.uint8)
    assert gpu.zeros(3, np.uint32).tolist() == [0, 0, 0]


def test_a_table_that_grew_in_inference_mode_can_still_change(gpu):
    table = EmbeddingTable(4, device="cuda")
    with torch.inference_mode():
        table.pull(np.arange(10))
        table.pull([10])  # which leaves room to spare
    table.pull([11])
    assert len(table) == 12


def test_an_absent_gpu_is_named(gpu):
    with pytest.raises(InputError, match="cuda:99, but the last GPU is"):
        get_device("cuda:99")


def test_without_a_gpu_the_error_gives_the_remedy():
    if torch.cuda.is_available():
        pytest.skip("there is a GPU")
    with pytest.raises(InputError, match=r"No GPU.*device='cpu'"):
        get_device()


def _scale_in_child(pickled, results):
    plugin.inherit()
    gpu = pickle.loads(pickled)
    out = gpu.empty(4, np.float32)
    probes(gpu).scale(gpu.arange(4, np.float32), 4, out, threads=4)
    results.put(out.tolist())


def test_a_spawned_process_opens_the_same_gpu(gpu):
    context = multiprocessing.get_context("spawn")
    results = context.Queue()
    child = context.Process(target=_scale_in_child, args=(pickle.dumps(gpu), results))
    child.start()
    child.join()
    assert child.exitcode == 0
    assert results.get() == [0, 3, 6, 9]


@pytest.mark.gpu
def test_kernels_are_ordered_on_torchs_current_stream():
    gpu, side = get_device(), torch.cuda.Stream()
    kernels, values = probes(gpu), gpu.zeros(1 << 20, np.float32)
    gpu.synchronize()
    with torch.cuda.stream(side):
        torch.cuda._sleep(100_000_000)
        values.fill_(2)
        out = gpu.empty(1 << 20, np.float32)
        kernels.scale(values, 1 << 20, out, threads=1 << 20)
        assert bool((out == 6).all())
