"""Embeddings split by dimension over ranks: `python -m benchmarks.scaling_embedding`."""

import tempfile
from pathlib import Path

from benchmarks.embedding import blogcatalog, generated, graph_of
from benchmarks.harness import Side, compare, main, peak_memory, verify
from benchmarks.ranks import on_ranks


def train(group, graph, folder, split=True, **settings):
    import graphmill as gm

    group = gm.Group.of(group)
    fixed = {"threads": 1, "group": group if split else None}
    gm.DeepWalk(walks_per_node=1, walk_length=5, **fixed).fit(gm.generate_graph(100, 500))
    interpreter = peak_memory()
    data = graph_of(graph) if isinstance(graph, str) else gm.load(generated(*graph))
    sent = group.bytes_sent
    (epoch,) = gm.DeepWalk(**settings, **fixed).fit(data, save_to=folder)
    verify(epoch["loss"] < 4.16, "the loss fell from 6 log 2")
    saving = 8 * data.num_nodes * settings["dim"] * (group.size - 1) / group.size**2
    rows = data.outgoing()
    return {
        "work": epoch["samples"],
        "seconds": epoch["seconds"],
        "wait_share": epoch["phases"].get("wait", 0) / epoch["seconds"],
        "bytes_per_pair": (group.bytes_sent - sent - saving) / epoch["samples"],
        "share_of_matrices": (
            peak_memory() - interpreter - rows.indptr.nbytes - rows.indices.nbytes
        )
        / (8 * data.num_nodes * settings["dim"]),
    }


def ranks(count, **arguments):
    with tempfile.TemporaryDirectory() as folder:
        everyone = on_ranks(count, train, folder=folder, **arguments)
    return {name: max(each[name] for each in everyone) for name in everyone[0]}


def speed(rounds):
    generated(*(size := (100_000, 1_000_000)))
    work = {"graph": size, "dim": 512, "walks_per_node": 1, "walk_length": 20}
    sides = [
        Side("2 ranks", ranks, {"count": 2, **work}),
        Side("1 rank", ranks, {"count": 1, **work}),
        Side("1 thread, no group", ranks, {"count": 1, "split": False, **work}),
    ]
    compare("DeepWalk at dim 512, 100,000 nodes, a thread a rank", "pairs", sides, rounds)


def memory(rounds):
    generated(*(size := (100_000, 1_000_000)))
    work = {"count": 4, "graph": size, "walks_per_node": 1, "walk_length": 3}
    sides = [Side(f"4 ranks, dim {dim}", ranks, {"dim": dim, **work}) for dim in (2048, 512)]
    compare("Memory and traffic of a rank", "pairs", sides, rounds)


def quality(rounds):
    import graphmill as gm
    from graphmill.evaluation.classification import classify_nodes

    with tempfile.TemporaryDirectory() as folder:
        for name, count in (("2 ranks", 2), ("one process", 1)):
            out = Path(folder) / str(count)
            on_ranks(count, train, graph="blogcatalog", folder=out, split=count > 1, dim=128)
            scores = classify_nodes(gm.load(out).vectors, blogcatalog()[1])
            print(f"BlogCatalog, {name}: Micro-F1 {100 * scores['micro_f1']:.2f}", flush=True)


if __name__ == "__main__":
    main(speed, memory, quality)
