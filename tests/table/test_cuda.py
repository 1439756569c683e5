"""The table on one GPU and on two, beside the table on the CPU."""

import copy
import itertools

import numpy as np
import pytest

import graphmill as gm

RULES = [
    gm.SGD(0.1, 0.01),
    gm.Adagrad(0.1, 0.01),
    gm.Adam(0.01, 0.01),
    gm.FTRL(0.1, l1=0.5, l2=0.1),
    gm.ClickRule(threshold=1.05),
]


def host(values):
    return values if isinstance(values, np.ndarray) else values.cpu().numpy()


def exercise(table, seed=0):
    random, seen = np.random.default_rng(seed), []
    for turn in range(4):
        keys = random.integers(-5, 40 * (turn + 1), 120)
        events = (
            {"click": keys % 2, "slot": keys % 7}
            if isinstance(table.optimizer, gm.ClickRule)
            else {}
        )
        seen.append(host(table.pull(keys[:110])))
        table.push(keys, random.standard_normal((120, table.dim)), **events)
        bags = {"offsets": [0, 0, 7, 20], "mode": "mean", "weights": random.random(20)}
        seen.append(host(table.pull_pooled(keys[:20], **bags)))
        table.push_pooled(keys[:20], random.standard_normal((3, table.dim)), **bags)
        table.remove(keys[:4])
        table.assign(keys[2:6], random.standard_normal((4, table.dim)))
    assert table.pull([]).shape == (0, table.dim)
    table.push([], np.empty((0, table.dim)))
    return np.concatenate(seen)


def assert_close(table, other, tolerance=1e-4):
    found, expected = table.local.to_arrays(), other.local.to_arrays()
    assert found.keys() == expected.keys()
    for name, values in expected.items():
        if values.dtype.kind == "f":
            np.testing.assert_allclose(found[name], values, tolerance, tolerance, err_msg=name)
        else:
            np.testing.assert_array_equal(found[name], values, err_msg=name)


@pytest.mark.parametrize(("dim", "dtype"), [(37, "float32"), (16, "float16")])
@pytest.mark.parametrize("rule", RULES, ids=lambda rule: type(rule).__name__)
def test_every_rule_agrees_with_the_cpu(gpu, rule, dim, dtype):
    tables = [gm.EmbeddingTable(dim, rule, dtype=dtype, device=each) for each in ("cuda", "cpu")]
    tolerance = 1e-4 if dtype == "float32" else 1e-2
    np.testing.assert_allclose(*map(exercise, tables), tolerance, tolerance)
    assert_close(*tables, tolerance)


@pytest.mark.parametrize(
    "settings",
    [
        {"shard_by": "modulo"},
        {"shards": 5, "min_count": 2, "max_rows": 70, "evict_by": "frequency"},
    ],
)
def test_shards_on_two_gpus_with_eviction_and_deltas(two_gpus, settings, tmp_path):
    tables = [gm.EmbeddingTable(37, device=each, **settings) for each in (two_gpus, "cpu")]
    np.testing.assert_allclose(*map(exercise, tables), 1e-4, 1e-4)
    tables[0].save(tmp_path)
    np.testing.assert_allclose(*(exercise(table, 1) for table in tables), 1e-4, 1e-4)
    tables[0].save(tmp_path, delta=True)
    for table in (
        tables[0],
        copy.deepcopy(tables[0]),
        gm.load(tmp_path),
        gm.load(tmp_path, device="cuda"),
    ):
        assert_close(table, tables[1])
    sizes = tables[0].statistics()["rows_per_shard"]
    on_gpus = [len(shard.allocator) for shard in tables[0].local.partition.gpus.shards]
    assert on_gpus == [sum(sizes[0::2]), sum(sizes[1::2])]


def test_a_steady_pull_does_not_wait(gpu, waits_of):
    table, keys = gm.EmbeddingTable(16, device="cuda"), np.arange(60).reshape(20, 3)
    on_gpu, gradients = gpu.upload(keys), np.ones((20, 3, 16))

    def pulls():
        table.pull(on_gpu, create=False)
        for given in (on_gpu, keys):
            table.pull(given)
            table.pull_pooled(given, mode="mean")

    table.pull(keys)
    for _ in range(2):
        table.push(keys, gradients)
        assert waits_of(pulls) == []


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_rows_that_a_pull_only_drew_are_there_for_whatever_comes_next(gpu, dtype, tmp_path):
    table, on_cpu = (gm.EmbeddingTable(16, dtype=dtype, device=each) for each in ("cuda", "cpu"))
    looks = [
        len,
        repr,
        lambda table: table.keys(),
        lambda table: table.contains(np.arange(99)),
        lambda table: host(table.pull(np.arange(99), create=False)).any(axis=1),
        lambda table: table.remove(np.arange(99)),
        lambda table: table.save(tmp_path) or gm.load(tmp_path).keys(),
        lambda table: copy.deepcopy(table).keys(),
    ]
    for turn, look in enumerate(looks):
        keys = gpu.upload(10 * turn + np.array([1, 2, 1, 3]))
        drawn = [host(table.pull(each)) for each in (keys, keys[1:])]
        wanted = on_cpu.pull(gpu.download(keys))
        keys.zero_()  # a loader may use its buffer again
        np.testing.assert_allclose(drawn[0], wanted, atol=1e-7 if dtype == "float32" else 1e-4)
        np.testing.assert_array_equal(look(table), look(on_cpu))
    np.testing.assert_array_equal(host(table.pull([72, 71, 73], create=False)), drawn[1])


@pytest.mark.parametrize("count", [1, 31, 32, 33, 64, 1025, 20_000])
def test_sums_over_runs_of_any_length_equal_numpys_and_repeat(gpu, count):
    random = np.random.default_rng(count)
    keys, rows = random.zipf(1.2, count) % 1000, []
    # Whole numbers, so that a sum is exact in any order.
    gradients = random.integers(-8, 9, (count, 3)).astype(np.float32)
    wanted = np.zeros((1000, 3))
    np.subtract.at(wanted, keys, gradients)
    for given in (gradients, *[random.standard_normal((count, 3))] * 2):
        table = gm.EmbeddingTable(3, gm.SGD(1.0), initial_scale=0, device="cuda")
        table.pull(np.arange(1000))
        table.push(keys, given)
        rows.append(host(table.pull(np.arange(1000))))
    np.testing.assert_array_equal(rows[0], wanted)
    np.testing.assert_array_equal(rows[1], rows[2])


def test_no_threads_work_in_a_push_grows_with_a_keys_repeats(shim):
    table, longest = gm.EmbeddingTable(16, gm.ClickRule(), device="cuda"), []
    table.pull([7])
    assert len(table) == 1
    for repeats in (1_000, 100_000):
        shim.longest_thread = {}
        table.push(np.full(repeats, 7), np.ones((repeats, 16)))
        longest.append(shim.longest_thread)
    assert table.state([7])["show"] == 101_000
    assert longest[0]["sum_pieces"] > 32
    for kernel, steps in longest[1].items():
        assert steps < 1.2 * longest[0][kernel], kernel


def test_bad_input_changes_nothing(gpu):
    table, keys = gm.EmbeddingTable(37, device="cuda"), gpu.upload(np.array([1, -1]))
    rows = table.pull(keys)
    assert gpu.holds(rows)
    for wrong, message in ((rows[:, 1:], "shape"), (rows / 0, "NaN")):
        with pytest.raises(gm.InputError, match=message):
            table.push(keys, wrong)
    with pytest.raises(gm.InputError, match="keys"):
        table.pull(rows[0])
    assert (host(table.pull(keys)) == host(rows)).all()


@pytest.mark.parametrize("device", ["cuda", ["cuda:0", "cuda:1"]])
def test_running_out_of_memory_anywhere_leaves_the_table_as_it_was(shim, device):
    table = gm.EmbeddingTable(37, device=device)
    table.pull(range(5))
    for call in (
        lambda: (table.pull(range(40)), len(table)),
        lambda: table.push(range(50), np.ones((50, 37))),
        lambda: table.remove(range(9)),
    ):
        before = table.local.to_arrays()
        for allowed in itertools.count():
            shim.allocations_left = allowed
            try:
                call()
                break
            except gm.InputError as error:
                assert "too little memory" in str(error)
            finally:
                shim.allocations_left = 10**9
            np.testing.assert_equal(table.local.to_arrays(), before)
        assert allowed > 0
    assert list(table) == list(range(9, 40))


def test_torch_modules_on_a_gpu(gpu):
    from graphmill.interop.torch import Embedding, EmbeddingBag

    tables, found = [gm.EmbeddingTable(37, device=each) for each in ("cuda", "cpu")], []
    for table, tensor in zip(tables, (gpu.upload, gpu.torch.from_numpy), strict=True):
        keys, weights = tensor(np.array([[1, 2, 2], [-7, 1, 3]])), tensor(np.ones((2, 3), "f4"))
        pooled = EmbeddingBag(table)(keys, per_sample_weights=weights.requires_grad_())
        loss = (Embedding(table)(keys).sum(1) * pooled + pooled).sum()
        # As a plain tensor: a subclass's own backward() would switch off the shim's checks.
        loss.as_subclass(gpu.torch.Tensor).backward()
        found.append(host(weights.grad))
    np.testing.assert_allclose(*found, atol=1e-6)
    assert_close(*tables)
