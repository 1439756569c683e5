"""Layer-wise inference with GraphSAGE over a whole graph, beside PyG's with pyg-lib.

`million` runs PyG's `BasicGNN.inference` to its end. On the products-sized graph that takes many
minutes, so `products` times one in 32 of its batches in each layer.
"""

import time

import numpy as np

from benchmarks.harness import Side, compare, main, peak_memory, verify
from benchmarks.workloads import graph_folder, load_rows

FEATURES, CLASSES = 100, 47
CHECKED_NODES = 5
# PyG is fastest while a batch's messages stay in cache: see `pyg_settings`.
BATCH_FLOATS = 64 * 256


def _inputs(graph, hidden, layers):
    import torch
    from torch_geometric.nn import GraphSAGE

    indptr, indices = load_rows(graph)
    edge_index = np.empty((2, len(indices)), np.int64)
    edge_index[0] = indices
    edge_index[1] = np.repeat(np.arange(len(indptr) - 1, dtype=np.int32), np.diff(indptr))
    torch.manual_seed(0)
    model = GraphSAGE(FEATURES, hidden, layers, CLASSES).eval()
    return model, torch.randn(len(indptr) - 1, FEATURES), torch.from_numpy(edge_index)


def _verify(out, model, x, graph):
    """A few nodes of least degree, from the layers' definition, with SciPy's sparse product."""
    import torch
    from scipy import sparse

    indptr, indices = load_rows(graph)
    degrees = np.diff(indptr)
    matrix = sparse.csr_array((np.ones(len(indices), np.float32), indices, indptr))
    needed = [np.flatnonzero(degrees == degrees[degrees > 0].min())[:CHECKED_NODES]]
    for _ in model.convs:
        needed.append(np.union1d(needed[-1], matrix[needed[-1]].indices))
    h = x[needed[-1]]
    for layer, sources, targets in zip(model.convs, needed[::-1], needed[-2::-1], strict=False):
        means = matrix[targets][:, sources] @ h.numpy() / degrees[targets, None].clip(1)
        with torch.no_grad():
            own = layer.lin_r(h[np.searchsorted(sources, targets)])
            h = layer.lin_l(torch.from_numpy(means).float()) + own
        h = h if layer is model.convs[-1] else h.relu()
    verify(torch.allclose(out[needed[0]], h, atol=1e-4), "the result is that of the full pass")


def ours(graph, hidden, layers):
    """From the same `edge_index` as PyG, which is sorted by target."""
    from graphmill.interop.pyg import infer

    model, x, edge_index = _inputs(graph, hidden, layers)
    infer(model, x[:9], edge_index[:, :9] % 9)  # compiling is not inference
    started = time.perf_counter()
    out = infer(model, x, edge_index)
    seconds, peak = time.perf_counter() - started, peak_memory()
    _verify(out, model, x, graph)
    return {"work": layers * edge_index.shape[1], "seconds": seconds, "peak_bytes": peak}


def pyg(graph, hidden, layers, batch_size, workers=0, every=1, with_peak=True):
    """Making the loader is not timed. With `every`, the time is that of `BasicGNN.inference`'s
    loop on that share of the batches. The peak is then of a whole pass that samples no edges,
    which a real one can only exceed."""
    import torch
    from torch_geometric.data import Data
    from torch_geometric.loader import NeighborLoader

    model, x, edge_index = _inputs(graph, hidden, layers)
    # On a CPU, PyG keeps a view of each batch's last output, and so its neighbours' rows too.
    per_layer = model.inference_per_layer
    model.inference_per_layer = lambda *given: per_layer(*given).clone()
    data = Data(x=x, edge_index=edge_index)
    how = {"batch_size": batch_size, "num_workers": workers, "is_sorted": True}
    loader = NeighborLoader(data, [-1], torch.arange(len(x) // every), **how)
    if every == 1:
        started = time.perf_counter()
        out = model.inference(loader)
        seconds, peak = time.perf_counter() - started, peak_memory()
        _verify(out, model, x, graph)
        return {"work": layers * edge_index.shape[1], "seconds": seconds, "peak_bytes": peak}
    seconds = work = 0
    for layer in range(layers):
        x = torch.rand(len(x), hidden) if layer == 1 else x
        started = time.perf_counter()
        for batch in loader:
            model.inference_per_layer(layer, x[batch.n_id], batch.edge_index, batch.batch_size)
            work += batch.num_edges
        seconds += time.perf_counter() - started
    if with_peak:
        del x, loader
        model.inference(NeighborLoader(data, [0], **how | {"batch_size": 4096}))
    return {"work": work, "seconds": seconds}


def _compare(rounds, graph, hidden, layers, every=1):
    graph_folder(graph)
    work = {"graph": graph, "hidden": hidden, "layers": layers}
    name = "PyG, pyg-lib" + (f", 1/{every} of it" if every > 1 else "")
    sides = [
        Side("graphmill", ours, work),
        Side(name, pyg, work | {"batch_size": BATCH_FLOATS // hidden, "every": every}, peer="pyg"),
    ]
    compare(f"GraphSAGE, {layers} layers of {hidden}, on {graph}", "edges", sides, rounds)


def million(rounds):
    _compare(rounds, "million", 64, 2)


def products(rounds):
    _compare(rounds, "products", 256, 3, every=32)


def pyg_settings(rounds):
    graph_folder("products")
    work = {"graph": "products", "hidden": 256, "layers": 3, "every": 128, "with_peak": False}
    sides = [
        Side(f"{size}, {n} workers", pyg, work | {"batch_size": size, "workers": n}, peer="pyg")
        for size, n in ((64, 0), (256, 0), (1024, 0), (256, 2))
    ]
    compare("PyG's inference by batch size", "edges", sides, rounds)


if __name__ == "__main__":
    main(million, products, pyg_settings)
