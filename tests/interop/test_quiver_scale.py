"""What Quiver's scripts for large graphs use: sorted and cut features, partitions, many hosts."""

import pickle
from multiprocessing.reduction import ForkingPickler

import numpy as np
import pytest
import torch

import graphmill as gm
from graphmill.interop import quiver
from graphmill.interop.quiver.feature import DeviceConfig, DistFeature, PartitionInfo
from graphmill.interop.quiver.partition import partition_without_replication, select_nodes

RNG = np.random.default_rng(0)
EDGES = torch.tensor(RNG.integers(200, size=(2, 1500)))
ROWS = torch.arange(1400.0).view(200, 7)
ORDER, WANTED = torch.tensor(RNG.permutation(200)), torch.tensor(RNG.integers(200, size=300))
POOLED = "p2p_clique_replicate"


@pytest.fixture(params=["cpu", "shim", pytest.param("gpu", marks=pytest.mark.gpu)])
def devices(request):
    if request.param == "shim":
        request.getfixturevalue("shim")
    devices = [0, int(request.param != "gpu")]
    if request.param == "cpu" and torch.cuda.is_available():
        pytest.skip("this case is of a machine without a GPU")
    quiver.init_p2p(devices)
    return devices


def check_rows(feature):
    for each in (feature, pickle.loads(ForkingPickler.dumps(feature))):
        each.lazy_init_from_ipc_handle()
        assert each.shape == ROWS.shape
        for index in (WANTED, WANTED.view(3, 100), slice(5, 90), ORDER < 50, WANTED[:0]):
            assert torch.equal(each[index].cpu(), ROWS[index])
        with pytest.raises(gm.InputError, match="200"):
            each[torch.tensor([200])]


def test_features_that_the_caller_sorted_are_read_through_feature_order(devices):
    topo = quiver.CSRTopo(EDGES)
    topo.feature_order = ORDER.argsort()
    feature = quiver.Feature(0, devices, "1K", POOLED, topo)
    feature.from_cpu_tensor(ROWS[ORDER])
    check_rows(feature)


@pytest.mark.parametrize("policy", ["device_replicate", POOLED])
def test_parts_are_joined_and_a_local_order_names_their_rows(devices, policy):
    first, second, rest = ROWS[ORDER].split([30, 20, 150])
    config = DeviceConfig([first, second], rest)
    if policy != POOLED:
        config = DeviceConfig([first, first], torch.cat([second, rest]))
    feature = quiver.Feature(0, devices, 0, policy)
    feature.from_mmap(None, config)
    feature.set_local_order(ORDER)
    check_rows(feature)


def test_rows_outside_the_parts_come_from_the_file(devices, tmp_path):
    np.save(path := tmp_path / "all.npy", ROWS.half().numpy())
    torch.save(ROWS[ORDER[:10]], tmp_path / "first.pt")
    config = DeviceConfig([str(tmp_path / "first.pt"), ORDER[10:25]], ORDER[25:80])
    feature = quiver.Feature(0, devices, 0, POOLED)
    feature.from_mmap(np.load(path, mmap_mode="r"), config)
    disk_map = torch.full((200,), -1)
    disk_map[ORDER[:80]] = torch.arange(80)
    feature.set_mmap_file(path, disk_map)
    check_rows(feature)
    assert feature[WANTED].dtype == torch.float32


def test_eight_pooled_gpus_are_two_cliques_with_the_same_rows():
    feature = quiver.Feature(0, range(8), 0, POOLED)
    feature.from_mmap(None, DeviceConfig(ROWS[:40].split(10) * 2, ROWS[40:]))
    assert torch.equal(feature[WANTED].cpu(), ROWS[WANTED])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda f: f.from_mmap(None, DeviceConfig([ROWS, ROWS + 1], ROWS)), "differs from"),
        (lambda f: f.from_mmap(None, DeviceConfig([ROWS], ROWS)), "a part for each"),
        (lambda f: f.from_mmap(None, DeviceConfig([ROWS] * 2, ROWS.T)), "one shape"),
        (lambda f: f.from_mmap(None, DeviceConfig([ROWS] * 2, "absent.pt")), "cannot be opened"),
        (lambda f: f.from_mmap(None, DeviceConfig([ROWS] * 2, __file__)), "holds no tensor"),
        (lambda f: f.from_mmap(ROWS, DeviceConfig([ORDER] * 2, ORDER + 1)), "200 rows"),
        (lambda f: f.set_local_order(ORDER // 2), "each row once"),
        (lambda f: f.set_mmap_file(ROWS, ORDER + 1), "200 stored rows"),
        (lambda f: f.set_mmap_file(ROWS[:9], ORDER), "needs 200 rows"),
        (lambda f: quiver.init_p2p(0), "must be a list"),
        (lambda f: setattr(quiver.CSRTopo(EDGES), "feature_order", [0]), "200 nodes"),
        (lambda f: PartitionInfo(0, 0, 2, ORDER), "from 0 to 1"),
        (lambda f: quiver.NcclComm(1, 4, quiver.getNcclId()), "init_process_group"),
        (lambda f: select_nodes(0, [ROWS[0], ROWS[:, 0]], None), "for every node"),
    ],
)
def test_bad_input_is_refused(change, message):
    feature = quiver.Feature(0, [0, 1])
    feature.from_cpu_tensor(ROWS)
    with pytest.raises(gm.InputError, match=message):
        change(feature)


def test_sample_prob_is_how_often_a_node_is_drawn():
    """In a tree, the one node that can draw another leaves nothing to be taken as independent."""
    torch.manual_seed(0)
    tree = torch.tensor([[0, 0, 0, 0, 1, 1, 1, 2, 9, 11], [1, 2, 3, 4, 5, 6, 7, 8, 10, 0]])
    sampler = quiver.GraphSageSampler(quiver.CSRTopo(tree, num_nodes=13), [1, 2], mode="CPU")
    seeds = torch.tensor([0, 9, 12])
    seen = torch.cat([sampler.sample(seeds)[0] for _ in range(2000)]).bincount(minlength=14) / 2000
    chances = sampler.sample_prob(seeds, 14)
    assert torch.allclose(chances, seen, atol=0.04)
    assert torch.equal(chances == 0, seen == 0)
    total, reached = select_nodes("cpu", [chances, chances], torch.arange(9, 14))
    assert (total[8:].tolist(), reached.tolist()) == ([0, 2, 2, 0, 2, 0], [[9], [10], [12]])


def test_a_partition_is_even_and_follows_the_chances():
    homes = torch.tensor(RNG.integers(3, size=301))
    probs = [torch.tensor(RNG.random(301)) / 10 + (homes == part) for part in range(3)]
    ids = torch.arange(301).flip(0)[:200]
    parts = partition_without_replication("cpu", probs, ids)
    assert [len(part) for part in parts] == [67, 67, 66]
    assert sorted(torch.cat(parts).tolist()) == sorted(ids.tolist())
    for number, part in enumerate(parts):
        assert (homes[part] == number).sum() == min(len(part), (homes[ids] == number).sum())


def fetch_from_hosts(group, per_host):
    hosts = group.size // per_host
    host, global2host = group.rank // per_host, torch.where(ORDER == 0, -1, ORDER % hosts)
    copies = torch.where((global2host >= 0) & (global2host != host))[0][:20]
    feature = quiver.Feature(0, [])
    feature.from_cpu_tensor(torch.cat([ROWS[global2host == host], ROWS[copies]]).bfloat16())
    name = group.all_gather_json(quiver.comm.getNcclId().decode())[0]
    comm = quiver.comm.NcclComm(group.rank, group.size, name, hosts, per_host)
    features = DistFeature(feature, PartitionInfo(0, host, hosts, global2host, copies), comm)
    wanted = WANTED[ORDER[WANTED] != 0][: 90 * group.rank]
    assert torch.equal(features[wanted], ROWS[wanted].bfloat16())
    with pytest.raises(gm.InputError, match="has the host -1"):
        features[torch.where(group.rank == ORDER)[0]]
    return len(features[copies])


@pytest.mark.parametrize("per_host", [1, 2])
def test_rows_are_fetched_from_the_host_that_has_them(ranks, per_host):
    assert ranks(4, fetch_from_hosts, per_host) == [20] * 4


def test_one_host_needs_no_process_group(devices):
    feature = quiver.Feature(0, devices, "1K")
    feature.from_cpu_tensor(ROWS)
    info = PartitionInfo(0, 0, 1, torch.zeros(200, dtype=torch.int32))
    features = DistFeature(feature, info, quiver.NcclComm(0, 1, quiver.getNcclId(), 1, 1))
    assert torch.equal(features[WANTED].cpu(), ROWS[WANTED])
