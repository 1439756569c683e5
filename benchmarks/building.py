"""Shuffled arcs of the products-sized graph to sorted, merged compressed rows, beside SciPy.

python -m benchmarks.building
"""

import time

import numpy as np

from benchmarks.harness import THREADS, Side, compare, main, peak_memory, verify
from benchmarks.workloads import GRAPHS, graph_folder, load_rows

NODES = GRAPHS["products"][0]


def shuffled_arcs():
    path = graph_folder("products") / "arcs.npy"
    if not path.exists():
        indptr, indices = load_rows("products")
        arcs = np.stack([np.repeat(np.arange(NODES, dtype=np.int32), np.diff(indptr)), indices], 1)
        np.random.default_rng(0).shuffle(arcs.view(np.int64)[:, 0])
        np.save(path, np.ascontiguousarray(arcs.T))
    return path


def timed(build):
    source, target = np.load(shuffled_arcs())
    build(source[:100_000], target[:100_000])
    started = time.perf_counter()
    rows = build(source, target)
    figures = {"work": len(source), "seconds": time.perf_counter() - started}
    figures["peak_bytes"] = peak_memory()
    indptr, indices = load_rows("products")
    same = np.array_equal(rows.indptr, indptr) and np.array_equal(rows.indices, indices)
    verify(same, "the rows are the graph's")
    return figures


def graphmill():
    import graphmill as gm

    options = {"directed": True, "num_nodes": NODES, "threads": THREADS}
    return timed(lambda *arcs: gm.Graph.from_edges(*arcs, **options).outgoing())


def scipy():
    from scipy.sparse import coo_array

    # One byte a value is the least that SciPy can be given.
    return timed(
        lambda *arcs: coo_array((np.ones(len(arcs[0]), bool), arcs), (NODES, NODES)).tocsr()
    )


def csr(rounds):
    shuffled_arcs()
    compare("Edges to CSR", "arcs", [Side("graphmill", graphmill), Side("SciPy", scipy)], rounds)


if __name__ == "__main__":
    main(csr)
