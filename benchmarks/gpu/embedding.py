"""Walks, DeepWalk and LINE on a GPU, on a generated graph of YouTube's size."""

import numpy as np

import graphmill as gm
from benchmarks.gpu import baselines
from benchmarks.gpu.figures import Figure, bandwidth, timed
from benchmarks.harness import verify


def results(gpu, small):
    graph = gm.generate_graph(*((100, 500) if small else (1_100_000, 5_000_000)))
    on_gpu, length = {"device": gpu.name}, 4 if small else 80
    movers = int((graph.outgoing().degrees() > 0).sum())
    for p, q in ((1, 1), (0.25, 4)):
        walks = {"p": p, "q": q, "walk_length": length, "walks_per_node": 1 if small else 10}
        ours = gpu.download(next(gm.random_walks(graph, batch_size=1000, **walks, **on_gpu)))
        theirs = next(gm.random_walks(graph, batch_size=1000, **walks))
        verify(np.array_equal(ours, theirs), "the walks are the CPU's")

        def walk(walks=walks):
            for _ in gm.random_walks(graph, **walks, **on_gpu):
                pass

        steps = movers * walks["walks_per_node"] * (length - 1)
        yield Figure(f"Walks, p={p}, q={q}, upload included", "steps", steps, timed(gpu, walk, 1))

    def seconds(method, brief, **settings):
        method(**settings | brief, **on_gpu).fit(gm.generate_graph(100, 500))  # compiles
        (epoch,) = method(**settings, **on_gpu).fit(graph).history
        untrained = (1 + settings["negative"]) * np.log(2)
        verify(epoch["loss"] < (1.01 if small else 0.9) * untrained, "the loss fell")
        return epoch["seconds"]

    samples = 500 if small else 1_000_000_000
    taken = seconds(gm.LINE, {"samples": 10}, samples=samples, negative=1)
    # A sample reads and writes two rows, and shares its negative's with seven others.
    limit = bandwidth(gpu, small) / (2 * 512 * (2 + 1 / 8))
    yield Figure("LINE, 1 negative, dim 128", "samples", samples, taken, 500e6, limit)
    rows, random, count = graph.outgoing(), np.random.default_rng(0), 200 if small else 1 << 20
    arcs, negatives = (
        random.integers(0, size, count) for size in (len(rows.indices), graph.num_nodes)
    )
    pairs = np.tile(rows.rows()[arcs], 2), np.append(rows.indices[arcs], negatives)
    labels = np.arange(2 * count) < count
    yield baselines.sgd(gpu, "LINE", "samples", pairs, labels, gpu.torch.sigmoid, per_unit=2)
    walks = {"walk_length": length, "walks_per_node": 1 if small else 4}
    taken = seconds(gm.DeepWalk, {"walk_length": 2, "walks_per_node": 1}, negative=5, **walks)
    yield Figure("DeepWalk, dim 128", "tokens", movers * length * walks["walks_per_node"], taken)
