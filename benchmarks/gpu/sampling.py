"""Sampling and feature gathering on a GPU, on a generated graph of ogbn-products' size."""

import dataclasses
import functools

import numpy as np

import graphmill as gm
from benchmarks.gpu import baselines
from benchmarks.gpu.figures import Figure, bandwidth, timed
from benchmarks.harness import verify
from benchmarks.workloads import GRAPHS

FANOUT = [15, 10, 5]


def results(gpu, small):
    nodes, edges, exponent = (300, 2000, 2.8) if small else GRAPHS["products"]
    batch_size, batches = (2, 2) if small else (1024, 192)
    graph = gm.generate_graph(nodes, edges, exponent=exponent)
    rng, rows = np.random.default_rng(0), graph.outgoing()
    seeds = rng.choice(nodes, batch_size * batches, replace=False)
    # An edge reads a sector of 32 bytes, and writes two int64.
    limit = bandwidth(gpu, small) / 48

    def epoch(sampler):
        return sum(sum(b.edges_per_hop) for b in sampler.batches(seeds, batch_size, epoch=0))

    def sampling(title, on_cpu, aim=None, **settings):
        sampler = dataclasses.replace(on_cpu, device=gpu.name, **settings)
        ours, plain = (next(s.batches(seeds, batch_size, epoch=0)) for s in (sampler, on_cpu))
        for name in ("nodes", "edge_index"):
            same = np.array_equal(gpu.download(getattr(ours, name)), getattr(plain, name))
            verify(same, f"the GPU's {name} equal the CPU's")
        work, seconds = epoch(sampler), timed(gpu, lambda: epoch(sampler))
        return Figure(
            f"Sampling, {title}", "edges", work, seconds, aim, None if sampler.uva else limit
        )

    uniform = gm.NeighborSampler(graph, FANOUT, expand="all")
    for bulk in (8, 1, 64):
        yield sampling(f"bulk {bulk}", uniform, 2e9, bulk=bulk)
    yield sampling("from pinned memory (UVA)", uniform, 2e8, uva=True)
    yield _in_torch(gpu, rows, np.split(seeds, batches)[:32])
    yield from _features(gpu, small, graph, uniform, seeds, batch_size)
    some = rng.integers(0, len(rows.indices), len(rows.indices) // 4)
    ends, weight = (rows.rows()[some], rows.indices[some]), rng.random(len(some), np.float32)
    weighted = gm.Graph.from_edges(*ends, directed=True, num_nodes=nodes, weight=weight)
    by_weight = gm.NeighborSampler(weighted, FANOUT, expand="all", weighted=True)
    yield sampling("by weight, a quarter of the arcs", by_weight)


def _in_torch(gpu, rows, batches):
    csr, batches = [*map(gpu.upload, (rows.indptr, rows.indices))], [*map(gpu.upload, batches)]

    def epoch():
        samples = (baselines.sample(gpu, *csr, seeds, FANOUT) for seeds in batches)
        return sum(edges.shape[1] for _, hops in samples for edges in hops)

    nodes, hops = baselines.sample(gpu, *csr, batches[0], FANOUT)
    for source, target in gpu.download(nodes[hops[-1][:, :99]]).T:
        verify(source in rows.indices[slice(*rows.indptr[target:][:2])], "torch drew edges")
    return Figure("Sampling, in torch", "edges", epoch(), timed(gpu, epoch))


def _features(gpu, small, graph, sampler, seeds, batch_size):
    features = np.random.default_rng(1).random((graph.num_nodes, 100), np.float32)
    wanted = [batch.nodes for batch in sampler.batches(seeds[: 16 * batch_size], batch_size)]
    on_gpu, work = [*map(gpu.upload, wanted)], sum(map(len, wanted)) * features[0].nbytes

    def gathering(title, gather, limit=None):
        same = np.array_equal(gpu.download(gather(on_gpu[0])), features[wanted[0]])
        verify(same, "the gathered rows equal plain indexing")
        seconds = timed(gpu, lambda: sum(len(gather(each)) for each in on_gpu))
        return Figure(f"Features, {title}", "bytes", work, seconds, limit=limit)

    limit = bandwidth(gpu, small) / 2
    for share in (0, 0.2, 1):
        size = int(share * features.nbytes)
        store = gm.FeatureStore(features, cache_size=size, cache_by=graph, device=gpu.name)
        yield gathering(f"{share:.0%} on the GPU", store.gather, limit if share == 1 else None)
    yield gathering("in torch", functools.partial(gpu.upload(features).index_select, 0), limit)

    from graphmill.interop.pyg import NeighborLoader

    loader = NeighborLoader(
        graph, FANOUT, seeds, x=features, batch_size=batch_size, device=gpu.name
    )
    batch = next(iter(loader))
    same = np.array_equal(gpu.download(batch.x), features[gpu.download(batch.n_id)])
    verify(same, "a loader's batch has its nodes' features")

    def epoch():
        return sum(each.edge_index.shape[1] for each in loader)

    yield Figure("NeighborLoader, with features", "edges", epoch(), timed(gpu, epoch))
