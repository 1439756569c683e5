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
        lambda: table.pull(range(40)),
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
