import pickle
import random
import threading
from collections import Counter
from multiprocessing.reduction import ForkingPickler

import numpy as np
import pytest
import torch

import graphmill as gm
from graphmill.interop import quiver

EDGES = torch.tensor(np.random.default_rng(0).integers(200, size=(2, 1500)))
NEIGHBORS = [set(EDGES[1, EDGES[0] == node].tolist()) for node in range(200)]
ROWS = torch.arange(200.0)[:, None].repeat(1, 7)


@pytest.fixture(autouse=True)
def no_gpu(monkeypatch):
    """These tests are of a machine without one; test_quiver_on_gpu.py has the others."""
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)


class Job(quiver.SampleJob):
    """Seeds repeat within batches and across them, and the last batch is short."""

    def __init__(self):
        self.batches = list(torch.tensor([5, 5, 9, *range(200), 5, 5, 9]).split(7))
        self.batches.append(self.batches[0])
        self.shuffles = 0

    def __len__(self):
        return len(self.batches)

    def __getitem__(self, index):
        return self.batches[index]

    def shuffle(self):
        self.shuffles += 1
        random.Random(self.shuffles).shuffle(self.batches)


def check(sample, seeds, sizes):
    """Every layer draws anew, for every node so far, from that node's outgoing edges."""
    n_id, batch_size, adjs = sample
    assert n_id[:batch_size].tolist() == list(seeds)
    targets = batch_size
    for size, (edge_index, _, shape) in zip(sizes, reversed(adjs), strict=True):
        assert shape.dtype == edge_index.dtype == torch.int64
        assert shape[1] == targets
        assert (edge_index < shape[:, None]).all()
        for target in range(targets):
            drawn = n_id[edge_index[0, edge_index[1] == target]].tolist()
            every = NEIGHBORS[n_id[target]]
            assert len(drawn) == len(every & set(drawn)) == min(size % 1000, len(every))
        targets = int(shape[0])
    assert targets == len(n_id)


@pytest.mark.parametrize("directed", [False, True])
def test_a_topology_from_a_mapped_graph_with_edge_types(directed, tmp_path):
    source, target, types = [0, 0, 0, 1], [3, 1, 2, 2], [0, 1, 1, 0]
    made = gm.Graph.from_edges(source, target, edge_type=types, directed=directed, num_nodes=5)
    made.save(tmp_path / "g")
    topo = quiver.CSRTopo(gm.load(tmp_path / "g"))
    assert topo.degree.tolist() == ([3, 1, 0, 0, 0] if directed else [3, 2, 2, 1, 0])
    n_id = quiver.GraphSageSampler(topo, [-1], mode="CPU").sample([1, 4])[0]
    assert n_id.tolist() == ([1, 4, 2] if directed else [1, 4, 0, 2])
    assert len(quiver.GraphSageSampler(topo, [2], mode="CPU").sample([0])[0]) == 3


def test_a_seed_beyond_the_edges_suggests_num_nodes():
    sampler = quiver.GraphSageSampler(quiver.CSRTopo([[0], [1]]), [2], mode="CPU")
    with pytest.raises(gm.InputError, match=r"2 nodes.*CSRTopo\(..., num_nodes="):
        sampler.sample([3])


def test_sample_prob_takes_a_mask_of_all_nodes_only():
    sampler = quiver.GraphSageSampler(quiver.CSRTopo([[0], [1]]), [2], mode="CPU")
    assert sampler.sample_prob([True, False, False], 3).tolist() == [1, 1, 0]
    with pytest.raises(gm.InputError, match="mask of shape"):
        sampler.sample_prob([True, False], 3)


def test_topology():
    topo = quiver.CSRTopo(EDGES)
    assert topo.share_memory_() is topo
    assert (topo.node_count, topo.edge_count) == (200, sum(map(len, NEIGHBORS)))
    assert topo.degree.tolist() == topo.indptr.diff().tolist() == list(map(len, NEIGHBORS))
    assert topo.indices.tolist() == [node for row in NEIGHBORS for node in sorted(row)]
    again = quiver.CSRTopo(indptr=topo.indptr.numpy(), indices=topo.indices.numpy())
    assert torch.equal(again.indices, topo.indices)
    assert again.indices.dtype == again.indptr.dtype == torch.int64


@pytest.mark.parametrize(
    ("given", "ids"),
    [
        ({"edge_index": np.array([[0, 0, 1], [4, 2, 0]])}, [11, 10]),
        ({"indptr": torch.tensor([0, 2, 3]), "indices": torch.tensor([4, 2, 0])}, [11, 10]),
        ({"indptr": [0, 2, 3], "indices": [2, 4, 0]}, [10, 11]),
    ],
)
def test_trailing_sinks_and_edge_ids(given, ids):
    topo = quiver.CSRTopo(**given, eid=[10, 11, 12])
    assert topo.indptr.tolist() == [0, 2, 3, 3, 3, 3]
    assert topo.indices.tolist() == list(given.get("indices", [2, 4, 0]))
    n_id, _, (adj,) = quiver.GraphSageSampler(topo, [-1], mode="CPU").sample([4, 0])
    assert n_id[adj.edge_index].tolist() == [[2, 4], [0, 0]]
    assert adj.e_id.tolist() == ids


@pytest.mark.parametrize("sizes", [[3, 2], [-1], [2, -1, 1]])
def test_sampler(sizes):
    sampler = quiver.pyg.GraphSageSampler(quiver.CSRTopo(EDGES), sizes, device=-1, mode="CPU")
    torch.manual_seed(0)
    sample = sampler.sample(torch.tensor([7, 199, 7]))
    check(sample, [7, 199, 7], sizes)
    assert torch.equal(sample[2][0].to("cpu").edge_index, sample[2][0].edge_index)
    assert torch.equal(sampler.sample([7, 199, 7])[0], sample[0]) == (sizes == [-1])
    torch.manual_seed(0)
    assert torch.equal(sampler.sample([7, 199, 7])[0], sample[0])


def three_epochs(rank, mixed, sampler, feature):
    expected = Counter(tuple(batch.tolist()) for batch in Job().batches)
    for epoch in range(3):
        samples = list(mixed)
        assert mixed.sample_job.shuffles == epoch + 1
        assert Counter(tuple(n_id[:size].tolist()) for n_id, size, _ in samples) == expected
        for sample, seeds in zip(samples, mixed.sample_job.batches, strict=True):
            check(sample, seeds.tolist(), [3, 2])
            assert torch.equal(feature[sample[0]], ROWS[sample[0]])
    check(sampler.sample([rank]), [rank], [4])


@pytest.mark.parametrize(("mode", "spawn"), [("GPU_CPU_MIXED", False), ("UVA_CPU_MIXED", True)])
def test_the_mixed_sampler_gives_every_batch_once(mode, spawn):
    topo = quiver.CSRTopo(EDGES)
    with pytest.warns(gm.GraphmillWarning, match="goes on without"):
        mixed = quiver.MixedGraphSageSampler(Job(), 3, topo, [3, 2], device=0, mode=mode)
    feature = quiver.Feature(rank=0, device_list=[0], device_cache_size="200M", csr_topo=topo)
    feature.from_cpu_tensor(ROWS)
    arguments = mixed, quiver.GraphSageSampler(topo, [4], mode="CPU"), feature
    if spawn:
        torch.multiprocessing.spawn(three_epochs, arguments, nprocs=1)
    else:
        three_epochs(0, *arguments)


def test_a_faster_worker_takes_more_and_changes_no_batch():
    mixed = quiver.MixedGraphSageSampler(Job(), 2, quiver.CSRTopo(EDGES), [3], mode="CPU")
    sample, sixth_begun = mixed._sampler._sample, threading.Event()

    def first_waits_for_the_sixth(task):
        _, (_, number) = task
        if number == 5:
            sixth_begun.set()
        assert number > 0 or sixth_begun.wait(60)
        return sample(task)

    def epoch():
        mixed.sample_job = Job()
        torch.manual_seed(0)
        return [n_id.tolist() for n_id, _, _ in mixed]

    expected = epoch()
    mixed._sampler._sample = first_waits_for_the_sixth
    assert epoch() == expected
    assert sixth_begun.is_set()


def test_a_workers_error_arrives_and_the_next_epoch_is_whole():
    job = Job()
    mixed = quiver.MixedGraphSageSampler(job, 0, quiver.CSRTopo(EDGES), [3], mode="CPU")
    job.batches.append(torch.tensor([-1]))
    with pytest.raises(gm.InputError, match="is -1"):
        list(mixed)
    job.batches = Job().batches
    next(iter(mixed))
    assert len(list(mixed)) == len(job)


@pytest.mark.parametrize("size", [0, 27, 200 * 28, "1G"])
def test_feature(size, tmp_path):
    np.save(tmp_path / "rows.npy", ROWS.numpy())
    for source in (ROWS, tmp_path / "rows.npy"):
        feature = quiver.Feature(
            0, [0, 1], size, "p2p_clique_replicate", quiver.CSRTopo([[0], [1]])
        )
        feature.from_cpu_tensor(source)
        assert (feature.shape, feature.size(0), feature.size(1)) == ((200, 7), 200, 7)
        assert torch.equal(feature[EDGES[0]], ROWS[EDGES[0]])


def test_large_objects_are_sent_without_their_arrays():
    topo = quiver.CSRTopo(torch.randint(50_000, (2, 200_000)), num_nodes=50_000)
    feature = quiver.Feature(0, [0], csr_topo=topo)
    feature.from_cpu_tensor(torch.rand(50_000, 4))
    given = topo.indices, quiver.GraphSageSampler(topo, [-1], mode="CPU"), feature
    message = ForkingPickler.dumps(given[1:])
    sampler, received = pickle.loads(message)
    assert len(message) < 8000
    assert torch.equal(sampler.csr_topo.indices, given[0])
    assert torch.equal(received[given[0]], feature[given[0]])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda topo: quiver.GraphSageSampler(topo, [2]), 'mode="CPU"'),
        (lambda topo: quiver.GraphSageSampler(topo, [2], mode="GPU"), 'mode="CPU"'),
        (
            lambda topo: quiver.MixedGraphSageSampler(Job(), 1, topo, [2], 0, "GPU_ONLY"),
            'mode="CPU"',
        ),
        (
            lambda topo: quiver.MixedGraphSageSampler(Job(), 1, topo, [2], 0, "UVA_ONLY"),
            'mode="CPU"',
        ),
        (lambda topo: quiver.MixedGraphSageSampler([], 1, topo, [2]), "no shuffle"),
        (lambda topo: quiver.MixedGraphSageSampler(Job(), -1, topo, [2]), "num_workers"),
        (lambda topo: quiver.GraphSageSampler(topo, [2], mode="cpu"), "one of"),
        (lambda topo: quiver.GraphSageSampler(EDGES, [2], mode="CPU"), "CSRTopo"),
        (lambda topo: quiver.CSRTopo(), "either"),
        (lambda topo: quiver.CSRTopo(EDGES.T), "shape"),
        (lambda topo: quiver.CSRTopo(EDGES, eid=[1]), "eid has 1"),
        (lambda topo: quiver.CSRTopo(indptr=[0, 2], indices=[0]), "not a CSR"),
        (lambda topo: quiver.Feature(0, 0), "device_list"),
        (lambda topo: quiver.Feature(0, [0], "lots"), "must be a size"),
        (lambda topo: quiver.Feature(0, [0], 0, "lru"), "cache_policy"),
        (lambda topo: quiver.Feature(0, [0])[0], "from_cpu_tensor"),
        (lambda topo: quiver.Feature(0, [0], csr_topo=topo).from_cpu_tensor(ROWS[:9]), "200 nodes"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(gm.InputError, match=message):
        call(quiver.CSRTopo(EDGES))
