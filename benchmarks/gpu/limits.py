"""What the GPU and its host can do at best: bandwidths, and the cost of a launch and of a wait."""

import importlib.metadata

import numpy as np

from benchmarks.gpu.figures import Figure, Finding, bandwidth, timed
from benchmarks.harness import verify
from graphmill.kernels.cuda import compiler


def results(gpu, small):
    versions = {name: importlib.metadata.version(name) for name in ("torch", "cuda-core", "numba")}
    yield Finding("Machine", vars(gpu.description) | versions | {"NVRTC": compiler.nvrtc()[0]})
    yield Figure("Copy within the GPU, read and written", "bytes", bandwidth(gpu, small), 1)

    count, gather = 1 << (8 if small else 24), gpu.kernels("gather", WORD="uint4").gather
    rows = np.random.default_rng(0).random((count, 16), np.float32)
    out, bad_index = gpu.empty(rows.shape, np.float32), gpu.host_word()
    orders = {
        "in order": np.arange(count),
        "at random": np.random.default_rng(1).permutation(count),
    }
    places = {"the GPU": gpu.upload(rows), "pinned memory": gpu.pin(rows, "the rows", "")}
    for place, source in places.items():
        for name, order in orders.items():
            given = (source, count, None, None, 4, gpu.upload(order), count, out, bad_index)
            seconds = timed(gpu, lambda given=given: gather(*given, threads=4 * count))
            verify(np.array_equal(gpu.download(out[-99:]), rows[order[-99:]]), "the rows arrived")
            yield Figure(f"64-byte rows from {place}, {name}", "bytes", rows.nbytes, seconds)

    turns, one = 10 if small else 2000, (places["the GPU"], 1, None, None, 4, gpu.arange(1), 1)
    word, seeds = gpu.zeros(1, np.int64), np.arange(1024)
    for title, call in {
        "A launch of ours": lambda: gather(*one, out, bad_index, threads=4),
        "A launch of torch's": word.zero_,
        "An upload of 8 KB": lambda: gpu.upload(seeds),
        "A download of 8 bytes": lambda: gpu.download(word),
    }.items():
        seconds = timed(gpu, lambda call=call: sum(call() is None for _ in range(turns)))
        yield Finding(title, {"microseconds": 1e6 * seconds / turns})
