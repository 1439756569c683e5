"""Tables on real processes, beside one process that is given every rank's keys."""

import numpy as np
import pytest

import graphmill as gm

CASES = {
    "adam": (gm.Adam(0.1), {"shard_by": "modulo"}),
    "evicting": (
        gm.Adagrad(),
        {"max_rows": 90, "evict_by": "frequency", "min_count": 2, "shards": 7},
    ),
    "click": (gm.ClickRule(threshold=0.55), {"expire_after": 2}),
}


def train(table, rank, size, turns):
    """Each turn's batch is cut among the ranks. On odd turns the last rank has no keys."""
    pulled = []
    for turn in turns:
        random = np.random.default_rng(turn)
        keys, gradients = (
            random.integers(-9, 100 + 30 * turn, 100),
            random.standard_normal((100, 5)),
        )
        pieces = [*np.array_split(np.arange(100), max(size - turn % 2, 1)), np.arange(0)]
        keys, gradients = keys[pieces[rank]], gradients[pieces[rank]]
        events = (
            {"click": keys % 2, "slot": keys % 5}
            if isinstance(table.optimizer, gm.ClickRule)
            else {}
        )
        pulled.append(table.pull(keys))
        table.push(keys + keys % 9 // 8, gradients, **events)
        pulled.append(table.pull_pooled(np.stack([keys, keys + 1], 1), mode="mean", create=False))
        table.remove(keys[keys % 11 == 0])
        table.assign(keys[keys % 13 == 0], gradients[keys % 13 == 0])
    return pulled


def sharded_training(group, case, folder, turns, device="cpu", on_shim=False):
    from tests.shim import plugin

    rule, settings = CASES[case]
    with plugin.installed_if(on_shim):
        if turns[0]:
            table = gm.load(folder, group=group, device=device)
        else:
            table = gm.EmbeddingTable(5, rule, group=group, device=device, **settings)
        pulled = train(table, group.rank, group.size, turns)
        table.save(folder, delta=bool(turns[0]))
        pulled = [each if device == "cpu" else each.cpu().numpy() for each in pulled]
        return pulled, len(table), table.keys(), table.state([1, 2]), table.statistics()


def assert_matches(results, alone, pulled, folder):
    for turn, expected in enumerate(pulled):
        np.testing.assert_allclose(
            np.concatenate([each[0][turn] for each in results]), expected, atol=1e-5
        )
    assert [each[1] for each in results] == [len(alone)] * len(results)
    assert sorted(np.concatenate([each[2] for each in results]).tolist()) == list(alone)
    assert max(len(each[2]) for each in results) < 1.7 * len(alone) / len(results)
    for name, values in alone.state([1, 2]).items():
        np.testing.assert_allclose(results[-1][3][name], values, atol=1e-5)
    for name in ("rows", "waiting", "skipped", "evicted", "expired"):
        assert results[-1][4][name] == alone.statistics()[name]
    saved = gm.load(folder, verify=True).local.to_arrays()
    assert (saved["keys"] == alone.keys()).all()
    for name, values in alone.local.to_arrays().items():
        np.testing.assert_allclose(saved[name], values, atol=1e-5, err_msg=name)


@pytest.mark.parametrize(
    ("case", "sizes"), [("adam", (4, 1)), ("evicting", (3, 2)), ("click", (2, 4))]
)
def test_ranks_equal_one_process_and_go_on_as_another_number(ranks, case, sizes, tmp_path):
    alone = gm.EmbeddingTable(5, CASES[case][0], **CASES[case][1])
    for size, turns in zip(sizes, (range(4), range(4, 8)), strict=True):
        results = ranks(size, sharded_training, case, tmp_path, turns)
        assert_matches(results, alone, train(alone, 0, 1, turns), tmp_path)
    assert alone.statistics()[{"adam": "skipped", "evicting": "evicted", "click": "expired"}[case]]


@pytest.mark.parametrize("case", CASES)
def test_ranks_with_gpus(ranks, on_shim, case, tmp_path):
    alone = gm.EmbeddingTable(5, CASES[case][0], **CASES[case][1])
    results = ranks(2, sharded_training, case, tmp_path, range(4), "cuda", on_shim)
    assert_matches(results, alone, train(alone, 0, 1, range(4)), tmp_path)


def faults_on_gpus(group, on_shim):
    from tests.shim import plugin

    with plugin.installed_if(on_shim) as shim:
        table = gm.EmbeddingTable(5, group=group, device="cuda")
        table.pull(range(20))
        before, fit = table.local.to_arrays(), np.ones((20, 5))
        for wrong in (np.ones((20, 9)), fit * np.nan, fit * 5e18):
            with pytest.raises(gm.InputError, match="radient"):
                table.push(range(20), wrong if group.rank else fit)
        if on_shim:
            keys = table.local.as_keys(range(10, 50))
            shim.allocations_left = 0 if group.rank else np.inf
            with pytest.raises(gm.InputError, match="too little memory"):
                table.pull(keys)
            shim.allocations_left = np.inf
        np.testing.assert_equal(table.local.to_arrays(), before)
        table.push(range(20), fit)
        assert (table.local.to_arrays()["rows"] < before["rows"]).all()


def test_one_ranks_fault_on_a_gpu_stops_all_and_changes_nothing(ranks, on_shim):
    ranks(2, faults_on_gpus, on_shim)


def every_exchange(table, keys, weights):
    """Pulls and pushes, plain, pooled and by the modules. Gives the weights' gradient."""
    import torch

    from graphmill.interop.torch import Embedding, EmbeddingBag

    table.push(keys, table.pull(keys))
    table.push_pooled(keys, table.pull_pooled(keys, mode="mean"), mode="mean")
    pooled = EmbeddingBag(table)(keys, per_sample_weights=weights.requires_grad_())
    loss = (Embedding(table)(keys).sum(1) * pooled).sum() * table.group.size
    # As a plain tensor: a subclass's own backward() would switch off the shim's checks.
    loss.as_subclass(torch.Tensor).backward()
    return weights.grad.cpu().numpy() / table.group.size


def exchanges_on_gpus(group, keys, weights, on_shim):
    from graphmill.kernels.cuda.device import get_device
    from tests.shim import plugin

    with plugin.installed_if(on_shim):
        gpu, start, sent = get_device("cuda"), group.start_all_to_all, []
        table = gm.EmbeddingTable(5, gm.SGD(0.01), initial_scale=1.0, group=group, device="cuda")

        def recorded(rows, *others):
            sent.append((gpu.holds(rows), tuple(rows.shape)))
            return start(rows, *others)

        group.start_all_to_all = recorded
        mine = (gpu.upload(np.split(each, group.size)[group.rank]) for each in (keys, weights))
        gradient = every_exchange(table, *mine)
        return sent, gradient, gpu.download(table.pull(keys))


def test_keys_rows_and_gradients_travel_as_gpu_tensors(ranks, on_shim):
    torch, random = pytest.importorskip("torch"), np.random.default_rng(0)
    keys, weights = random.integers(-9, 9, (40, 3)), random.random((40, 3), np.float32)
    alone = gm.EmbeddingTable(5, gm.SGD(0.01), initial_scale=1.0)
    sent, gradients, rows = zip(*ranks(2, exchanges_on_gpus, keys, weights, on_shim), strict=True)
    expected = every_exchange(alone, torch.from_numpy(keys), torch.from_numpy(weights))
    np.testing.assert_allclose(np.concatenate(gradients), expected, atol=1e-5, equal_nan=False)
    for own, pulled, asked in zip(sent, rows, np.split(keys, 2), strict=True):
        np.testing.assert_allclose(pulled, alone.pull(keys), atol=1e-5, equal_nan=False)
        assert {shape for on_gpu, shape in own if not on_gpu} == {(2,)}  # a count for each rank
        assert own.count((True, (len(np.unique(asked)), 5))) >= 3  # each push, with repeats merged


def faults_and_traffic(group):
    with pytest.raises(gm.InputError, match="disagree"):
        gm.EmbeddingTable(4 + group.rank, group=group)
    table = gm.EmbeddingTable(4, group=group)
    rows = table.pull([1, 2, 3])
    for wrong in (np.ones((3, 9)), np.full((3, 4), np.nan), np.full((3, 4), 5e18)):
        with pytest.raises(gm.InputError, match="radient"):
            table.push([1, 2, 3], wrong if group.rank else np.ones((3, 4)))
    assert (table.pull([1, 2, 3]) == rows).all()
    assert table.pull([] if group.rank else [1]).shape == (1 - group.rank, 4)
    sent = []
    for repeats in (1, 1000):
        before, keys = group.bytes_sent, np.tile(np.arange(50), repeats)
        table.push(keys, table.pull(keys))
        sent.append(group.bytes_sent - before)
    return sent


def test_one_ranks_fault_stops_all_and_repeats_cost_no_traffic(ranks):
    assert all(once == often for once, often in ranks(2, faults_and_traffic))


def beside_ddp(group):
    import torch

    from graphmill.interop.torch import Embedding, EmbeddingBag

    torch.manual_seed(0)
    tables = [
        gm.EmbeddingTable(3, gm.SGD(0.5), initial_scale=1.0, group=group, seed=s) for s in (0, 1)
    ]

    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.one, self.bag, self.out = (
                Embedding(tables[0]),
                EmbeddingBag(tables[1]),
                torch.nn.Linear(3, 1),
            )

        def forward(self, keys):
            return self.out(self.one(keys[:, 0]) * self.bag(keys) + self.one(keys[:, 1]))

    model = torch.nn.parallel.DistributedDataParallel(Model(), process_group=group.process_group)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for keys in torch.randint(20, (3, 12, 4)):
        optimizer.zero_grad()
        model(keys.chunk(group.size)[group.rank]).square().mean().backward()
        optimizer.step()
    return [table.pull(range(20)) for table in tables]


def test_modules_beside_ddp_equal_one_rank(ranks):
    np.testing.assert_allclose(ranks(3, beside_ddp)[2], ranks(1, beside_ddp)[0], atol=1e-5)


class CountingTable(gm.EmbeddingTable):
    def __init__(self, group, device):
        super().__init__(2, gm.SGD(1.0), initial_scale=0, group=group, device=device)
        self.pulls = 0

    def pull(self, keys, create=True):
        self.pulls += 1
        return super().pull(keys, create)


def with_a_subclass(group, device, on_shim):
    from tests.shim import plugin

    with plugin.installed_if(on_shim):
        table = CountingTable(group, device)
        table.push([1, 2], table.pull([1, 2]) + 1)
        return table.pull([1, 2]).tolist(), len(table), table.pulls, type(table) is CountingTable


def test_a_subclass_works_with_a_group(ranks):
    assert ranks(2, with_a_subclass, "cpu", False) == [([[-2, -2]] * 2, 2, 2, True)] * 2


def test_a_subclass_works_with_a_group_on_gpus(ranks, on_shim):
    assert ranks(2, with_a_subclass, "cuda", on_shim) == [([[-2, -2]] * 2, 2, 2, True)] * 2
