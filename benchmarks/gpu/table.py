"""The table on a GPU: pulls, and pulls with pushes, of Zipf keys among 10M rows."""

import numpy as np

import graphmill as gm
from benchmarks.gpu import baselines
from benchmarks.gpu.figures import Figure, bandwidth, timed
from benchmarks.harness import verify
from benchmarks.table import RATE, keys_of, verify_step

_CHECKED = slice(0, 65_536)


def results(gpu, small):
    size, batch = (500, 200) if small else (10_000_000, 1 << 22)
    generator, shares = np.random.default_rng(0), np.cumsum(np.arange(1, size + 1) ** -1.05)
    rows = generator.permutation(size)[
        np.searchsorted(shares, generator.random(batch) * shares[-1])
    ]
    for dim in (16,) if small else (16, 64):
        given = np.random.default_rng(1).standard_normal((batch, dim), np.float32)
        yield from _ours(gpu, small, size, rows, given)
        yield from _in_torch(gpu, size, rows, given)


def _ours(gpu, small, size, rows, given):
    dim, some = given.shape[1], _CHECKED
    keys, gradients = gpu.upload(keys_of(rows).view(np.int64)), gpu.upload(given)
    table = gm.EmbeddingTable(dim, gm.Adagrad(RATE), device=gpu.name)
    table.pull(keys_of(np.arange(size)))
    before = gpu.download(table.pull(keys[some]))
    verify(
        np.allclose(before, gm.EmbeddingTable(dim).pull(keys_of(rows[some])), atol=1e-7),
        "rows are the CPU's",
    )
    table.push(keys[some], gradients[some])
    verify_step(rows[some], given[some], before, gpu.download(table.pull(keys[some])))

    def train(part):
        table.pull(keys[part])
        table.push(keys[part], gradients[part])

    # A pull reads its key and writes its row. The popular rows come from the cache.
    limit, aim = bandwidth(gpu, small) / (8 + 4 * dim), 2.5e9 if dim == 16 else None
    seconds = timed(gpu, lambda: table.pull(keys))
    yield Figure(f"Table pull, dim {dim}", "keys", len(rows), seconds, aim, limit)
    for part in (slice(None), some):
        count, seconds = len(rows[part]), timed(gpu, lambda part=part: train(part))
        yield Figure(f"Table pull and push, dim {dim}, {count:,} keys", "keys", count, seconds)


def _in_torch(gpu, size, rows, given):
    dim, some = given.shape[1], _CHECKED
    values, squares = gpu.empty((size, dim), np.float32).uniform_(), gpu.zeros(size, np.float32)
    places, gradients = gpu.upload(rows), gpu.upload(given)
    before = gpu.download(values[places[some]])
    baselines.adagrad_push(values, squares, places[some], gradients[some], RATE)
    verify_step(rows[some], given[some], before, gpu.download(values[places[some]]))

    def train():
        values.index_select(0, places)
        baselines.adagrad_push(values, squares, places, gradients, RATE)

    seconds = timed(gpu, lambda: values.index_select(0, places))
    yield Figure(f"Dense pull, dim {dim}, in torch", "keys", len(rows), seconds)
    yield Figure(f"Dense pull and push, dim {dim}, in torch", "keys", len(rows), timed(gpu, train))
