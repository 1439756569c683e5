"""Walks and embeddings with device="cuda", against the CPU."""

import dataclasses
from unittest import mock

import numpy as np
import pytest

import graphmill as gm
from graphmill.distributed.group import Group
from graphmill.embedding.cpu import CpuEmbedding, step
from graphmill.embedding.cuda import CudaEmbedding
from graphmill.embedding.negatives import ExampleBuilder
from graphmill.embedding.weights import EmbeddingWeights, Subvector
from graphmill.kernels.cuda.device import CudaDevice, get_device
from tests.embedding.planted import METHODS, planted, purity
from tests.shim import plugin

KEY = np.uint64(3)


def small(name, **changes):
    """A method and two planted groups for it: the shim is a thousand times slower than a GPU."""
    trainer = dataclasses.replace(METHODS[name], **{"device": "cuda", "negative": 1} | changes)
    if isinstance(trainer, gm.LINE):
        trainer = dataclasses.replace(trainer, samples=15_000, learning_rate=0.1)
    elif isinstance(trainer, gm.DeepWalk):
        trainer = dataclasses.replace(trainer, walks_per_node=3, window=3)
    data = planted(trainer, groups=range(2))
    return trainer, data[:700] if isinstance(trainer, gm.Word2Vec) else data


@pytest.mark.parametrize("directed", [False, True])
@pytest.mark.parametrize("weighted", [False, True])
def test_walks_are_the_cpus(gpu, directed, weighted):
    random = np.random.default_rng(0)
    source, target = np.sort(random.zipf(1.3, (900, 2)) % 150).T[:: 1 - 2 * directed]
    weight = random.choice([0, 0.1, 1, 30], 900) if weighted else None
    graph = gm.Graph.from_edges(source, target, directed=directed, weight=weight, num_nodes=160)
    for p, q, starts in ((1, 1, None), (0.25, 4, None), (4, 0.25, [5, 159, 5]), (300, 200, None)):
        settings = {"walks_per_node": 3, "walk_length": 15, "p": p, "q": q, "seed": 7}
        batches = list(gm.random_walks(graph, starts, device="cuda", batch_size=200, **settings))
        assert gpu.holds(batches[0])
        wanted = np.concatenate(list(gm.random_walks(graph, starts, **settings)))
        assert np.array_equal(np.concatenate([gpu.download(each) for each in batches]), wanted)


def examples_on(gpu, negative, window=3):
    tokens = np.random.default_rng(0).permutation(600).astype(np.int32)[:300]
    tokens[[7, 20, 21]] = -1
    backend = CudaEmbedding(gpu) if gpu else CpuEmbedding(1)
    builder = ExampleBuilder(np.arange(600.0), 0.75, negative, backend)
    return builder.for_windows(KEY, backend.upload(tokens), window)


def test_examples_are_the_cpus(gpu):
    ours, theirs = examples_on(gpu, 7), examples_on(None, 7)
    spans, targets = gpu.download(ours.spans), gpu.download(ours.targets)
    kept = spans[:, 2] - spans[:, 0] > 1
    assert np.array_equal(spans[kept], theirs.spans)
    assert np.array_equal(targets[kept, 0], theirs.targets[:, 0])
    assert np.array_equal(targets[: kept.sum(), 1:8], theirs.targets[:, 1:8])


def both_sides(gpu, dim, negative, count, cbow):
    """The same matrices and examples in host memory and on the GPU."""
    matrices = EmbeddingWeights(600, [Subvector(dim)], 0, 1, Group.of(None))
    values = matrices.vectors.values, matrices.context.values
    for seed, matrix in enumerate(values):
        matrix[:] = np.random.default_rng(seed).normal(0, dim**-0.25, matrix.shape)
    examples = examples_on(None, negative)
    examples = dataclasses.replace(
        examples, spans=examples.spans[:count], targets=examples.targets[:count], cbow=cbow
    )
    uploaded = {
        name: gpu.upload(getattr(examples, name)) for name in ("tokens", "spans", "targets")
    }
    on_gpu = matrices.for_kernels(*(gpu.upload(matrix.copy()) for matrix in values))[0]
    return (matrices.for_kernels(*values)[0], examples), (
        on_gpu,
        dataclasses.replace(examples, **uploaded),
    )


def assert_same_steps(gpu, start, host, on_gpu):
    """Steps are small, so that the order in which they are taken hardly matters."""
    for name, before in start.items():
        wanted, found = getattr(host, name) - before, gpu.download(getattr(on_gpu, name)) - before
        assert np.abs(wanted).max() > 1e-4
        assert np.abs(found - wanted).max() < 0.02 * np.abs(wanted).max()


@pytest.mark.parametrize("cbow", [False, True])
@pytest.mark.parametrize(("dim", "negative"), [(32, 1), (320, 8)])
def test_a_warps_steps_are_the_cpus(gpu, monkeypatch, cbow, dim, negative):
    monkeypatch.setattr("graphmill.embedding.cuda._ROWS_PER_WARP", 600)
    host, on_gpu = both_sides(gpu, dim, negative, count=8, cbow=cbow)
    start = {"inputs": host[0].inputs.copy(), "outputs": host[0].outputs.copy()}
    sums = gpu.zeros(3, np.float64)
    CudaEmbedding(gpu).step(*on_gpu, 3e-4, sums)
    assert gpu.download(sums)[0] == step(*host, (3e-4, 3e-4))[0]
    assert_same_steps(gpu, start, host[0], on_gpu[0])


def steps_on_one_pair(gpu, count, rate, cbow=False):
    """How far `count` equal examples, a warp each, move their two rows from (1, 0) and (0, 1)."""
    rows = 32 * count
    matrices = EmbeddingWeights(rows, [Subvector(16)], 0, 1, Group.of(None))
    start = [np.tile(np.eye(16, dtype=np.float32)[axis], (rows, 1)) for axis in (0, 1)]
    inputs, outputs = map(gpu.upload, start)
    backend = CudaEmbedding(gpu)
    pairs = backend.upload(np.full((count, 2), 5, np.int32))
    examples = ExampleBuilder(np.ones(rows), 1, 0, backend).for_pairs(KEY, pairs)
    weights, sums = matrices.for_kernels(inputs, outputs)[0], gpu.zeros(3, np.float64)
    backend.step(weights, dataclasses.replace(examples, cbow=cbow), rate, sums)
    return inputs[5, 1].item(), outputs[5, 0].item()


@pytest.mark.parametrize("cbow", [False, True])
def test_warps_that_meet_on_a_row_lose_no_step(gpu, cbow):
    # At a dot product of 0, a step is half the rate.
    assert steps_on_one_pair(gpu, 64, 1e-4, cbow) == pytest.approx((32e-4, 32e-4), rel=0.01)


def test_a_crowd_on_one_row_does_not_overshoot(shim, monkeypatch):
    monkeypatch.setattr("graphmill.embedding.cuda._BLOCK", 1024)  # all warps run side by side
    # 32 whole steps from the same values would move each row by 8.
    assert all(0.5 < moved < 3 for moved in steps_on_one_pair(get_device(), 32, 0.5))


@pytest.mark.parametrize("cbow", [False, True])
def test_the_passes_of_a_group_are_the_cpus(gpu, cbow):
    host, on_gpu = both_sides(gpu, 48, 7, count=40, cbow=cbow)
    start = {"inputs": host[0].inputs.copy(), "outputs": host[0].outputs.copy()}
    batch = slice(5, 40)
    for passes in (CpuEmbedding(1).shard_passes(*host), CudaEmbedding(gpu).shard_passes(*on_gpu)):
        passes.find_coefficients(batch, passes.find_dots(batch), 3e-4)
        passes.apply(batch, 2e-3)
    assert_same_steps(gpu, start, host[0], on_gpu[0])


def test_a_warm_start_keeps_old_ids_and_knows_the_untrained(gpu):
    older = gm.Embedding([-1, 0, 9], np.eye(3, 4))
    graph = gm.Graph.from_edges([0, 1], [1, 2], directed=False, num_nodes=4)
    model = gm.DeepWalk(dim=4, walk_length=5, device="cuda").fit(graph, init=older)
    assert np.array_equal(model[[-1, 9]], older[[-1, 9]])
    assert not np.array_equal(model[0], older[0])
    assert model.ids[~model.trained].tolist() == [3]


def vectors_on_gpus(group, on_shim, changes):
    with plugin.installed_if(on_shim):
        trainer = gm.LINE(order="both", samples=700, device="cuda", group=group, **changes)
        return trainer.fit(planted(None)).vectors


def test_gpus_that_split_the_columns_give_the_cpus_vectors(gpu, on_shim, ranks):
    """`update_weight=0` is one of the settings that ask for that split."""
    trainer = gm.LINE(dim=9, order="both", samples=700, group=gm.Group(), deterministic=True)
    found = ranks(2, vectors_on_gpus, on_shim, {"dim": 9, "update_weight": 0})[1]
    np.testing.assert_allclose(found, trainer.fit(planted(None)).vectors, atol=0.02)


def larger_than_the_gpu(group, on_shim, folder):
    with (
        plugin.installed_if(on_shim),
        mock.patch.object(CudaDevice, "free_memory", lambda _: 200_000),
    ):
        trainer = gm.LINE(dim=128, samples=60_000, device="cuda", group=group, learning_rate=0.05)
        model = trainer.fit(planted(None), checkpoint=folder)
    return model.settings.get("partitions"), purity(model)


@pytest.mark.parametrize("size", [1, 2])
def test_a_model_larger_than_the_gpu_trains_in_partitions(gpu, on_shim, ranks, size, tmp_path):
    given = on_shim, tmp_path
    found = (
        ranks(size, larger_than_the_gpu, *given)
        if size > 1
        else [larger_than_the_gpu(None, *given)]
    )
    assert all(partitions > 4 and quality > 0.95 for partitions, quality in found)


def test_divergence_is_noticed(gpu):
    with pytest.raises(gm.DivergedError, match="learning_rate"):
        gm.LINE(dim=20, negative=1, samples=3000, learning_rate=1e4, device="cuda").fit(
            planted(None)
        )


def test_too_little_memory_names_the_remedy(shim):
    shim.memory = 100_000
    with pytest.raises(gm.InputError, match=r"too little memory for the vectors.*device='cpu'"):
        gm.Word2Vec(device="cuda").fit(planted(gm.Word2Vec()))
    shim.memory = 1000
    with pytest.raises(gm.InputError, match=r"too little memory for the graph.*device='cpu'"):
        gm.random_walks(planted(None), device="cuda")
    with pytest.raises(gm.InputError, match="are left to train it in"):
        gm.LINE(device="cuda").fit(planted(None))


def test_settings_that_a_gpu_cannot_serve_are_refused():
    for settings in ({"deterministic": True}, {"dim": 2000}):
        with pytest.raises(gm.InputError, match="device='cpu'"):
            gm.DeepWalk(device="cuda", **settings)
