"""Sampling on several ranks of one thread each: speed, bytes sent, and memory per rank.

python -m benchmarks.scaling_sampling
"""

import time

import numpy as np

from benchmarks import building, sampling
from benchmarks.harness import Side, compare, main, peak_memory, resident_memory, verify
from benchmarks.ranks import on_ranks
from benchmarks.workloads import GRAPHS, graph_folder, load_rows

NODES = GRAPHS["products"][0]


def saved_graph():
    import graphmill as gm

    folder = graph_folder("products") / "saved"
    if not folder.exists():
        gm.Graph.from_csr(*load_rows("products"), directed=False).save(folder)
    return folder


def edge_file():
    from pyarrow import csv, table

    path = graph_folder("products") / "edges.csv"
    if not path.exists():
        arcs = np.load(building.shuffled_arcs(), mmap_mode="r")
        source, target = arcs[:, arcs[0] <= arcs[1]]
        csv.write_csv(table({"source": source, "target": target}), path)
    return path


def sample_on_rank(group, replicate, batches):
    import graphmill as gm

    if replicate:
        graph = gm.Graph.from_csr(*load_rows("products"), directed=False, threads=1)
    else:
        graph = gm.partition_graph(saved_graph(), group, threads=1)
    sampler = gm.NeighborSampler(graph, sampling.FANOUT, expand="all", threads=1, group=group)
    seeds = sampling.seeds_and_times(NODES, batches)[0][: batches * sampling.BATCH_SIZE]
    for _ in sampler.batches(seeds[: 16 * sampling.BATCH_SIZE]):
        pass
    started, sent, edges = time.perf_counter(), group.bytes_sent, 0
    for batch in sampler.batches(seeds):
        edges += batch.edge_index.shape[1]
    figures = {"work": edges, "seconds": time.perf_counter() - started}
    figures |= {"sent": group.bytes_sent - sent, "peak_bytes": peak_memory()}
    neighbors, targets = batch.edge_index[:, -batch.edges_per_hop[-1] :]
    drew = batch.nodes[: sum(batch.nodes_per_hop[:3])]
    sampling.verify_last_hop(*load_rows("products"), batch.nodes[neighbors], targets, drew)
    return figures


def graphmill(ranks, replicate, batches):
    found = on_ranks(ranks, sample_on_rank, replicate=replicate, batches=batches)
    edges = sum(each["work"] for each in found)
    figures = {name: max(each[name] for each in found) for name in ("seconds", "peak_bytes")}
    return figures | {"work": edges, "bytes_per_edge": sum(each["sent"] for each in found) / edges}


def replicated(rounds):
    sides = [
        Side(f"{n} ranks", graphmill, {"ranks": n, "replicate": True, "batches": 160 * n})
        for n in (2, 1)
    ]
    compare("Replicated sampling", "edges", sides, rounds)


def partitioned(rounds):
    saved_graph()
    ours = Side("2 ranks, partitioned", graphmill, {"ranks": 2, "replicate": False, "batches": 128})
    compare(
        "Partitioned sampling",
        "edges",
        [ours, Side("DGL, local", sampling.dgl, {"batches": 30}, "dgl")],
        rounds,
    )


def load_on_rank(group, grid):
    import graphmill as gm

    def load(source):
        if group.size == 1:
            return gm.read_graph(source, edge_ids=False, threads=1)
        return gm.partition_graph(source, group, grid=grid, threads=1)

    small = edge_file().with_name(f"head-{group.size}.csv")
    with edge_file().open("rb") as file:
        head = b"".join(file.readlines(1 << 23))
    if group.rank == 0:
        small.write_bytes(head)
    group.all_reduce(0)
    load(small)
    before = resident_memory(reset_peak=True)
    graph = load(edge_file())
    verify(graph.num_edges > 0.99 * GRAPHS["products"][1], "every edge was read")
    return {"loading": peak_memory() - before, "held": resident_memory() - before, "idle": before}


def memory(rounds):
    """Beyond a process that has already loaded a small file."""
    edge_file()
    (whole,) = on_ranks(1, load_on_rank, grid=None)
    print(f"\nOne process: peak {whole['loading'] / 1e6:.0f} MB, then {whole['held'] / 1e6:.0f} MB")
    for grid in ((4, 1), (2, 2)):
        found = on_ranks(4, load_on_rank, grid=grid)
        peak, held, idle = (
            max(each[name] for each in found) for name in ("loading", "held", "idle")
        )
        print(
            f"Grid {grid}, the largest rank: peak {peak / 1e6:.0f} MB "
            f"({4 * peak / whole['loading']:.2f}/N), then {held / 1e6:.0f} MB "
            f"({4 * held / whole['held']:.2f}/N); {idle / 1e6:.0f} MB before"
        )


if __name__ == "__main__":
    main(replicated, partitioned, memory)
