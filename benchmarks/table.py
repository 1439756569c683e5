"""The embedding table beside FBGEMM and torch.nn.Embedding, and its memory.

python -m benchmarks.table [train] [pull] [memory]
"""

import time
from collections.abc import Callable

import numpy as np

from benchmarks.harness import (
    THREADS,
    Figures,
    Side,
    compare,
    limit,
    main,
    peak_memory,
    verify,
)
from benchmarks.workloads import BATCH, ROWS, gradients_of, zipf_batches

RATE = 0.05


def keys_of(rows: np.ndarray) -> np.ndarray:
    """Spreads row numbers over all 64 bits, one to one. The peers are given the row numbers."""
    return rows.astype(np.uint64) * np.uint64(0xD1342543DE82EF95)


def verify_step(rows: np.ndarray, gradients: np.ndarray, before: np.ndarray, after: np.ndarray):
    """The first step of row-wise Adagrad."""
    distinct, inverse = np.unique(rows, return_inverse=True)
    sums = np.zeros((len(distinct), gradients.shape[1]))
    np.add.at(sums, inverse, gradients)
    step = RATE * sums / (np.sqrt((sums**2).mean(axis=1, keepdims=True)) + 1e-8)
    verify(np.allclose(after, before - step[inverse], atol=1e-4), "a step is row-wise Adagrad's")


def timed(step: Callable[..., object], batches: list, seconds: float = 1.5) -> Figures:
    """Goes through the batches, again if need be, for a time."""
    for batch in batches[-5:]:
        step(batch)
    started, done = time.perf_counter(), 0
    while (passed := time.perf_counter() - started) < seconds:
        step(batches[done % len(batches)])
        done += 1
    return {"work": done * BATCH, "seconds": passed}


def ours(dim: int, push: bool) -> Figures:
    import graphmill as gm

    table = gm.EmbeddingTable(dim, gm.Adagrad(RATE), threads=THREADS)
    for start in range(0, ROWS, 250_000):
        table.pull(keys_of(np.arange(start, start + 250_000)))
    rows, gradients = zipf_batches(), gradients_of(dim)
    batches = list(keys_of(rows))
    before = table.pull(batches[0])
    table.push(batches[0], gradients)
    verify_step(rows[0], gradients, before, table.pull(batches[0]))

    def step(keys: np.ndarray) -> None:
        table.pull(keys)
        table.push(keys, gradients)

    figures = timed(step if push else table.pull, batches)
    verify(len(table) == ROWS and not table.statistics()["skipped"], "every key had its row")
    return figures


def fbgemm(dim: int) -> Figures:
    import torch
    from fbgemm_gpu.split_embedding_configs import EmbOptimType
    from fbgemm_gpu.split_table_batched_embeddings_ops_common import EmbeddingLocation
    from fbgemm_gpu.split_table_batched_embeddings_ops_training import (
        ComputeDevice,
        SplitTableBatchedEmbeddingBagsCodegen,
    )

    torch.set_num_threads(THREADS)
    table = SplitTableBatchedEmbeddingBagsCodegen(
        [(ROWS, dim, EmbeddingLocation.HOST, ComputeDevice.CPU)],
        optimizer=EmbOptimType.EXACT_ROWWISE_ADAGRAD,
        learning_rate=RATE,
        eps=1e-8,
    )
    rows, gradients = zipf_batches(), torch.from_numpy(gradients_of(dim))
    batches, offsets = list(torch.from_numpy(rows)), torch.arange(BATCH + 1)

    def step(batch: torch.Tensor) -> torch.Tensor:
        pulled = table(batch, offsets)
        pulled.backward(gradients)
        return pulled.detach()

    before, after = step(batches[0]), step(batches[0])
    verify_step(rows[0], gradients.numpy(), before.numpy(), after.numpy())
    return timed(step, batches)


def torch_embedding(dim: int) -> Figures:
    import torch

    torch.set_num_threads(THREADS)
    # Filled by hand only because drawing normal values takes longer than the benchmark.
    weights = torch.arange(ROWS, dtype=torch.float32)[:, None].repeat(1, dim)
    table, batches = torch.nn.Embedding.from_pretrained(weights), torch.from_numpy(zipf_batches())
    with torch.no_grad():
        verify((table(batches[0])[:, -1] == batches[0]).all(), "the rows are those asked for")
        return timed(table, list(batches))


def beside_fbgemm(dim: int, rounds: int) -> dict[str, Figures]:
    zipf_batches()
    sides = [
        Side("graphmill", ours, {"dim": dim, "push": True}),
        Side("FBGEMM", fbgemm, {"dim": dim}, peer="fbgemm"),
        limit("row_traffic", dim=dim),
    ]
    return compare(f"Pull and push, {ROWS:,} rows of {dim}", "keys", sides, rounds)


def train(rounds: int) -> None:
    beside_fbgemm(16, rounds)
    beside_fbgemm(64, rounds)


def pull(rounds: int) -> None:
    zipf_batches()
    for dim in (16, 64):
        sides = [
            Side("graphmill", ours, {"dim": dim, "push": False}),
            Side("torch.nn.Embedding", torch_embedding, {"dim": dim}),
        ]
        compare(f"Pull, {ROWS:,} rows of {dim}", "keys", sides, rounds)


def grow(keys: int, dim: int) -> Figures:
    """Grows a table from nothing. A copy of the rows would show in the process's peak."""
    import graphmill as gm

    size, gradients = 250_000, np.ones((250_000, dim), np.float32)

    def add(table: gm.EmbeddingTable, start: int) -> None:
        table.pull(batch := keys_of(np.arange(start, start + size)))
        table.push(batch, gradients)

    add(first := gm.EmbeddingTable(dim, threads=THREADS), 0)
    table, idle, worst = gm.EmbeddingTable(dim, threads=THREADS), peak_memory(), 0.0
    started = time.perf_counter()
    for start in range(0, keys, size):
        add(table, start)
        beyond = (peak_memory() - idle) / len(table) - 4 * (dim + 1)
        worst = max(worst, beyond) if len(table) >= keys // 10 else 0.0
    seconds, oldest = time.perf_counter() - started, keys_of(np.arange(size))
    verify(len(table) == keys, "no two keys collided")
    verify((table.pull(oldest) == first.pull(oldest)).all(), "the first rows survived the growth")
    return {"work": keys, "seconds": seconds, "bytes_a_key": beyond, "worst_bytes_a_key": worst}


def memory(rounds: int) -> None:
    side = Side("graphmill", grow, {"keys": 100_000_000, "dim": 4})
    compare("Growth to 100M rows of 4; peak bytes beyond rows and state", "keys", [side], 1)


if __name__ == "__main__":
    main(train, pull, memory)
