import pickle
import threading
from multiprocessing.reduction import ForkingPickler

import numpy as np
import pytest
import torch

import graphmill as gm
from graphmill.interop import quiver
from graphmill.interop.quiver.mixing import mixed_map
from graphmill.kernels.cuda.device import get_device

EDGES = torch.tensor(np.random.default_rng(0).integers(200, size=(2, 1500)))
IDS = torch.arange(1500).flip(0) * 7


class Job(quiver.SampleJob):
    def __init__(self):
        self.batches = list(torch.tensor([5, 5, 9, *range(200), 5, 5, 9]).split(7))

    def __len__(self):
        return len(self.batches)

    def __getitem__(self, index):
        return self.batches[index]

    def shuffle(self):
        self.batches = [self.batches[i] for i in torch.randperm(len(self))]


def listed(sample, gpu=None):
    nodes, seeds, adjs = sample
    tensors = [nodes, *(each for adj in adjs for each in adj[:2])]
    assert gpu is None or all(map(gpu.holds, tensors))
    return seeds, [each.tolist() for each in tensors], [adj.size.tolist() for adj in adjs]


@pytest.mark.parametrize("mode", ["GPU", "UVA"])
@pytest.mark.parametrize("eid", [None, IDS])
def test_each_mode_draws_what_the_cpu_draws(two_gpus, mode, eid):
    def draw(sampler, gpu=None):
        torch.manual_seed(0)
        return listed(sampler.sample(torch.tensor([7, 199, 7])), gpu)

    topo = quiver.CSRTopo(EDGES, eid=eid)
    expected = draw(quiver.GraphSageSampler(topo, [3, 2], mode="CPU"))
    sampler = quiver.GraphSageSampler(topo, [3, 2], int(two_gpus[1][-1]), mode)
    assert draw(sampler, get_device(two_gpus[1])) == expected
    assert draw(pickle.loads(ForkingPickler.dumps(sampler)), get_device("cuda")) == expected


@pytest.mark.parametrize("mode", ["GPU_ONLY", "UVA_ONLY", "GPU_CPU_MIXED", "UVA_CPU_MIXED"])
def test_each_mixed_mode_gives_the_cpus_epochs(gpu, mode):
    def epochs(mode, gpu=None):
        torch.manual_seed(0)
        mixed = quiver.MixedGraphSageSampler(
            Job(), 2, quiver.CSRTopo(EDGES, eid=IDS), [3, 2], 0, mode
        )
        return [[listed(sample, gpu) for sample in mixed] for _ in range(2)]

    assert epochs(mode, gpu) == epochs("CPU")


def test_a_bad_batch_is_reported_and_the_next_epoch_is_whole(gpu):
    job = Job()
    mixed = quiver.MixedGraphSageSampler(job, 2, quiver.CSRTopo(EDGES), [3], mode="GPU_CPU_MIXED")
    job.batches.append(torch.tensor([-1]))
    with pytest.raises(gm.InputError, match="is -1"):
        list(mixed)
    job.batches = Job().batches
    next(iter(mixed))
    assert len(list(mixed)) == len(job)


@pytest.mark.parametrize("count", [3, 50])
def test_the_gpu_works_while_a_thread_is_busy(count):
    began, gpu_ran, by = threading.Event(), threading.Event(), {}

    def tasks():
        yield 0
        assert began.wait(60)
        yield from range(1, count)

    def on_thread(task):
        began.set()
        assert gpu_ran.wait(60)
        assert by.setdefault(task, "thread") == "thread"
        return -task

    def on_gpu(some):
        assert len(some) <= 4
        assert not by.keys() & set(some)
        by.update(dict.fromkeys(some, "gpu"))
        gpu_ran.set()
        return [-task for task in some]

    assert list(mixed_map(on_thread, on_gpu, tasks(), 1, 4)) == [-task for task in range(count)]
    assert (by[0], by[1], by[2]) == ("thread", "gpu", "gpu")
    assert list(mixed_map(on_thread, on_gpu, iter([]), 1, 4)) == []


@pytest.mark.parametrize("size", [0, 27, 1000, "1G"])
def test_a_feature_gives_rows_on_its_gpu(two_gpus, size):
    rows, gpu = torch.arange(1400.0).view(200, 7), get_device(two_gpus[1])
    feature = quiver.Feature(gpu.index, [0, 1], size, csr_topo=quiver.CSRTopo(EDGES))
    feature.from_cpu_tensor(rows)
    for each, where in [
        (feature, gpu),
        (pickle.loads(ForkingPickler.dumps(feature)), get_device()),
    ]:
        assert where.holds(found := each[gpu.upload(EDGES[0])])
        assert torch.equal(found.cpu(), rows[EDGES[0]])
