"""Sampling and feature gathering on a GPU, on a generated graph of ogbn-products' size."""

import dataclasses
import functools

import numpy as np

from benchmarks.figures import Figure, timed
from benchmarks.harness import verify
from benchmarks.workloads import GRAPHS

FANOUT = [15, 10, 5]


def benchmarks(gpu, small):
    import graphmill as gm

    nodes, edges, exponent = (2000, 10_000, 2.8) if small else GRAPHS["products"]
    batch_size, batches = (8, 2) if small else (1024, 192)
    graph = gm.generate_graph(nodes, edges, exponent=exponent)
    rng = np.random.default_rng(0)
    seeds = rng.choice(nodes, batch_size * batches, replace=False)

    def epoch(sampler):
        return sum(sum(b.edges_per_hop) for b in sampler.batches(seeds, batch_size, epoch=0))

    def sampling(title, on_cpu, aim=None, **settings):
        sampler = dataclasses.replace(on_cpu, device=gpu.name, **settings)
        ours, plain = (next(s.batches(seeds, batch_size, epoch=0)) for s in (sampler, on_cpu))
        for name in ("nodes", "edge_index"):
            same = np.array_equal(gpu.download(getattr(ours, name)), getattr(plain, name))
            verify(same, f"the GPU's {name} equal the CPU's")
        return Figure(title, "edges", epoch(sampler), timed(gpu, lambda: epoch(sampler)), aim)

    uniform = gm.NeighborSampler(graph, FANOUT, expand="all")
    for bulk in (1, 8, 64):
        yield sampling(f"graph on the GPU, bulk {bulk}", uniform, 2e9, bulk=bulk)
    yield sampling("graph in pinned memory (UVA), bulk 8", uniform, 2e8, uva=True)
    rows = graph.outgoing()
    some = rng.integers(0, len(rows.indices), len(rows.indices) // 4)
    ends, weight = (rows.rows()[some], rows.indices[some]), rng.random(len(some), np.float32)
    weighted = gm.Graph.from_edges(*ends, directed=True, num_nodes=nodes, weight=weight)
    by_weight = gm.NeighborSampler(weighted, FANOUT, expand="all", weighted=True)
    yield sampling("weighted, a quarter of the arcs, bulk 64", by_weight, bulk=64)

    features = rng.random((nodes, 100), np.float32)
    wanted = [batch.nodes for batch in uniform.batches(seeds[: 16 * batch_size], batch_size)]
    on_gpu = [gpu.upload(each) for each in wanted]

    def gather_all(store):
        for each in on_gpu:
            store.gather(each)

    for share in (0, 0.2, 1):
        size = int(share * features.nbytes)
        store = gm.FeatureStore(features, cache_size=size, cache_by=graph, device=gpu.name)
        same = np.array_equal(gpu.download(store[on_gpu[0]]), features[wanted[0]])
        verify(same, "the gathered rows equal plain indexing")
        seconds = timed(gpu, functools.partial(gather_all, store))
        work = sum(map(len, wanted)) * features[0].nbytes
        yield Figure(f"features, {share:.0%} on the GPU", "bytes", work, seconds)
