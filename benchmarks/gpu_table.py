"""The table on a GPU: pulls, and pulls with pushes, of Zipf keys among 10M rows."""

import numpy as np

import graphmill as gm
from benchmarks.figures import Figure, timed
from benchmarks.harness import verify
from benchmarks.table import RATE, keys_of, verify_step


def benchmarks(gpu, small):
    size, batch = (2000, 1000) if small else (10_000_000, 1 << 22)
    generator, shares = np.random.default_rng(0), np.cumsum(np.arange(1, size + 1) ** -1.05)
    rows = generator.permutation(size)[
        np.searchsorted(shares, generator.random(batch) * shares[-1])
    ]
    keys = gpu.upload(keys_of(rows).view(np.int64))
    for dim in (16,) if small else (16, 64):
        yield from _figures(gpu, dim, size, rows, keys)


def _figures(gpu, dim, size, rows, keys):
    table = gm.EmbeddingTable(dim, gm.Adagrad(RATE), device=gpu.name)
    table.pull(keys_of(np.arange(size)))
    given = np.random.default_rng(1).standard_normal((len(rows), dim), np.float32)
    gradients, some = gpu.upload(given), slice(0, 65_536)
    before = gpu.download(table.pull(keys[some]))
    verify(
        np.allclose(before, gm.EmbeddingTable(dim).pull(keys_of(rows[some])), atol=1e-7),
        "rows are the CPU's",
    )
    table.push(keys[some], gradients[some])
    verify_step(rows[some], given[some], before, gpu.download(table.pull(keys[some])))

    def train():
        table.pull(keys)
        table.push(keys, gradients)

    seconds = timed(gpu, lambda: table.pull(keys))
    yield Figure(f"Table pull, dim {dim}", "keys", len(rows), seconds, 2.5e9 if dim == 16 else None)
    yield Figure(f"Table pull and push, dim {dim}", "keys", len(rows), timed(gpu, train))
