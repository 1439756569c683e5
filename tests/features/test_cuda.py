import functools
import pickle
from multiprocessing.reduction import ForkingPickler

import numpy as np
import pytest
import torch

import graphmill as gm
from graphmill.kernels.cuda import pinning

pytestmark = pytest.mark.kernels

RNG = np.random.default_rng(0)
WANTED = np.append(RNG.integers(0, 100, 300), [0, 31, 32, 99])
USES = RNG.random(100)


def rows_of(shape, dtype):
    return np.random.default_rng(1).integers(0, 120, (100, *shape)).astype(dtype)


@pytest.mark.parametrize("cache_size", [0, 1, 1000, 100 * 48, "1G"])
@pytest.mark.parametrize(
    ("shape", "dtype"),
    [((12,), "f4"), ((7,), "f4"), ((3, 5), "f2"), ((), "i8"), ((33,), "u1"), ((0,), "f4")],
)
def test_a_gather_equals_plain_indexing(gpu, shape, dtype, cache_size):
    rows = rows_of(shape, dtype)
    store = gm.FeatureStore(rows, cache_size=cache_size, cache_by=USES, device="cuda")
    for wanted in (WANTED, gpu.upload(WANTED), gpu.upload(WANTED, np.int32)):
        found = store.gather(wanted)
        assert gpu.holds(found)
        np.testing.assert_array_equal(gpu.download(found), rows[WANTED], strict=True)
    assert store.gather([]).shape == (0, *shape)


def test_hot_rows_come_from_the_gpu_and_the_others_from_the_host(gpu, monkeypatch):
    monkeypatch.setattr(pinning, "_IN_PLACE_FROM", 1 << 20)
    rows = np.zeros((100, 4096), np.float32)
    store = gm.FeatureStore(rows, cache_size=30 * 4 * 4096, cache_by=USES, device="cuda")
    np.testing.assert_array_equal(store.cached, np.sort(np.argsort(-USES)[:30]))
    rows[:] = 1
    np.testing.assert_array_equal(np.flatnonzero(gpu.download(store[:])[:, -1] == 0), store.cached)


def test_every_kind_of_index_and_source(gpu, tmp_path):
    rows = torch.from_numpy(rows_of((6,), "f4"))
    np.save(tmp_path / "rows.npy", rows.numpy())
    grid, mask = torch.from_numpy(WANTED).view(4, -1), torch.from_numpy(USES > 0.5)
    for source, plain in [(tmp_path / "rows.npy", rows), (rows.bfloat16(), rows.bfloat16())]:
        store = gm.FeatureStore(source, cache_size=500, device="cuda")
        for copy in (store, pickle.loads(ForkingPickler.dumps(store))):
            for index in (5, slice(3, 50, 2), grid, mask):
                assert torch.equal(copy[index].cpu(), plain[index])
            for index in (grid, mask, grid[0, 0]):
                assert torch.equal(copy[gpu.upload(index)].cpu(), plain[index])


@pytest.mark.parametrize("cache_size", [0, 400, "1M"])
def test_a_gather_does_not_wait(gpu, waits_of, cache_size):
    store = gm.FeatureStore(rows_of((4,), "f4"), cache_size=cache_size, device="cuda")
    for wanted in (WANTED, gpu.upload(WANTED), gpu.upload(WANTED, np.int32).view(4, -1)):
        assert waits_of(functools.partial(store.__getitem__, wanted)) == []


@pytest.mark.parametrize("bad", [100, -1, 2**62])
def test_a_bad_index_on_the_gpu_gives_nan_and_the_next_gather_names_it(gpu, bad):
    rows = rows_of((2,), "f4")
    store = gm.FeatureStore(rows, cache_size=400, device="cuda")
    found = gpu.download(store[gpu.upload([1, bad, 99])])
    np.testing.assert_array_equal(found, [rows[1], [np.nan] * 2, rows[99]])
    with pytest.raises(gm.InputError, match=f"had the index {bad}, but there are 100 rows"):
        store[[1]]
    assert store[1].tolist() == rows[1].tolist()


def test_other_bad_input_is_refused_at_once(gpu):
    store = gm.FeatureStore(rows_of((2,), "f4"), device="cuda")
    for wanted, fault in [([1, 100], r"\[1\] is 100"), (gpu.upload([0.5]), "hold integers")]:
        with pytest.raises(gm.InputError, match=fault):
            store[wanted]
    with pytest.raises(gm.InputError, match="there are 0 rows"):
        gm.FeatureStore(np.ones((0, 2)), device="cuda")[gpu.upload([0])]
    with pytest.raises(gm.InputError, match="cannot hold >f4"):
        gm.FeatureStore(rows_of((2,), ">f4"), device="cuda")


@pytest.mark.parametrize("sampling_on", ["cpu", "cuda"])
@pytest.mark.parametrize("rows_on", ["cpu", "cuda"])
def test_batches_bring_their_rows(gpu, sampling_on, rows_on):
    graph, rows = gm.generate_graph(100, 500), rows_of((5,), "f4")
    store = gm.FeatureStore(rows, cache_size=400, cache_by=graph, device=rows_on)
    batches = list(
        gm.NeighborSampler(graph, [3], device=sampling_on).batches(None, 30, features=store)
    )
    assert len(batches) == 4
    for batch in batches:
        assert gpu.holds(batch.features) == (rows_on == "cuda")
        nodes, found = (gpu.download(gpu.upload(each)) for each in (batch.nodes, batch.features))
        np.testing.assert_array_equal(found, rows[nodes])


def test_each_lack_of_memory_has_its_remedy(shim):
    rows, shim.memory = rows_of((10,), "f4"), 3000
    with pytest.raises(gm.InputError, match=r"too little memory for the cache.*Lower cache_size"):
        gm.FeatureStore(rows, cache_size="1M", device="cuda")
    store = gm.FeatureStore(rows, cache_size=2000, device="cuda")
    with pytest.raises(gm.InputError, match="too little memory for the rows of a batch"):
        store[:]
    shim.memory, shim.pinning_fails = 1 << 20, True
    with pytest.raises(gm.InputError, match=r"Pinning .* for the features failed"):
        gm.FeatureStore(rows, cache_size=2000, device="cuda")
    assert gm.FeatureStore(rows, cache_size="1M", device="cuda")[7].tolist() == rows[7].tolist()


def test_pygs_loader_gathers_from_a_store_on_the_gpu(gpu):
    data = pytest.importorskip("torch_geometric.data")
    from graphmill.interop.pyg import NeighborLoader

    rows, edges = rows_of((4,), "f4"), torch.from_numpy(WANTED).view(2, -1)
    graph = data.Data(x=gm.FeatureStore(rows, device="cuda"), edge_index=edges, num_nodes=100)
    batches = list(NeighborLoader(graph, [3], batch_size=50))
    assert len(batches) == 2
    for batch in batches:
        np.testing.assert_array_equal(gpu.download(batch.x), rows[batch.n_id])


@pytest.mark.parametrize("shape", [(5,), (5, 0), (0, 3)])
def test_rows_of_one_number_or_none(gpu, shape):
    store = gm.FeatureStore(rows := np.ones(shape, np.float32), device="cuda")
    for indices in ([], [*range(len(rows))]):
        np.testing.assert_array_equal(
            gpu.download(store.gather(indices)), rows[indices], strict=True
        )
