"""The generated graphs and keys that several benchmarks share, made once and kept as .npy files."""

from pathlib import Path

import numpy as np

from benchmarks.harness import WORKLOADS

# Nodes, undirected edges and the degree exponent. "products" has the size of ogbn-products.
GRAPHS = {"products": (2_449_029, 61_859_140, 2.8), "million": (1_000_000, 10_000_000, 2.5)}
# The size of Flickr, on which PyG's examples of GraphSAINT and ShaDow train.
GRAPHS["flickr"] = (89_250, 449_878, 2.5)
# A table's rows, the keys in a batch, and the batches.
ROWS, BATCH, BATCHES = 10_000_000, 65_536, 200


def graph_folder(name: str) -> Path:
    """A folder with indptr.npy and indices.npy: an undirected Chung-Lu graph, ids shuffled."""
    folder = WORKLOADS / name
    if not (folder / "indices.npy").exists():
        import graphmill as gm

        nodes, edges, exponent = GRAPHS[name]
        rows = gm.generate_graph(nodes, edges, exponent=exponent).outgoing()
        folder.mkdir(parents=True, exist_ok=True)
        np.save(folder / "indptr.npy", rows.indptr)
        np.save(folder / "draft.npy", rows.indices)
        (folder / "draft.npy").replace(folder / "indices.npy")
    return folder


def load_rows(name: str) -> tuple[np.ndarray, np.ndarray]:
    """In a peer's environment this works once `graph_folder` has run in ours."""
    folder = graph_folder(name)
    return np.load(folder / "indptr.npy"), np.load(folder / "indices.npy")


def zipf_batches() -> np.ndarray:
    """Row numbers drawn by Zipf's law with exponent 1.05, the popular ones scattered."""
    path = WORKLOADS / "zipf-batches.npy"
    if not path.exists():
        generator = np.random.default_rng(0)
        shares = np.cumsum(np.arange(1, ROWS + 1) ** -1.05)
        ranks = np.searchsorted(shares, generator.random((BATCHES, BATCH)) * shares[-1])
        np.save(path, generator.permutation(ROWS)[ranks])
    return np.load(path)


def gradients_of(dim: int) -> np.ndarray:
    return np.random.default_rng(1).standard_normal((BATCH, dim), np.float32)
