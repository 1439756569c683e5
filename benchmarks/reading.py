"""Text to columns, and text to a graph, beside pyarrow.csv on the same files.

python -m benchmarks.reading [edges] [ratings] [hashed] [names] [graph]
"""

import time
from pathlib import Path

import numpy as np

from benchmarks.harness import THREADS, WORKLOADS, Side, compare, main, peak_memory, verify

ROWS = 10_000_000


def columns_of(name: str) -> dict[str, np.ndarray]:
    """Skewed ids among a million; "hashed" spreads them over 63 bits."""
    random = np.random.default_rng(0)
    shuffled = random.permutation(1_000_000)
    source, target = shuffled[(len(shuffled) * random.random((2, ROWS)) ** 2).astype(np.int64)]
    if name == "hashed":
        wide = random.integers(2**63, size=len(shuffled))
        source, target = wide[source], wide[target]
    if name == "ratings":
        return {"source": source, "target": target % 17_770, "weight": (1 + source % 10) / 2}
    return {"source": source, "target": target}


def file_of(name: str) -> Path:
    path = WORKLOADS / f"reading-{name}.tsv"
    if not path.exists():
        import pyarrow as pa
        import pyarrow.compute as pc
        from pyarrow import csv

        columns = columns_of(name)
        if name == "names":
            text = {key: pa.array(each).cast(pa.string()) for key, each in columns.items()}
            columns = {
                key: pc.binary_join_element_wise("n", each, "") for key, each in text.items()
            }
        plain = csv.WriteOptions(include_header=False, delimiter="\t", quoting_style="none")
        csv.write_csv(pa.table(columns), draft := path.with_suffix(".draft"), plain)
        draft.replace(path)
    return path


def timed(read, path: Path):
    """The second run: the first loads code and brings the file into memory, for both sides."""
    read(path)
    start = time.perf_counter()
    result = read(path)
    seconds = time.perf_counter() - start
    return result, {"work": ROWS, "seconds": seconds, "peak_bytes": peak_memory()}


def check(name: str, found: list) -> None:
    for column, expected in zip(found, columns_of(name).values(), strict=True):
        if name == "names":
            import pyarrow.compute as pc

            column = pc.utf8_slice_codeunits(column, 1).cast("int64")
        verify(np.array_equal(np.asarray(column), expected), "every value reads back")


def ours(name: str):
    from graphmill.graph.edge_columns import ROLES
    from graphmill.io import reader

    rows, figures = timed(lambda path: reader.read(path, ROLES, threads=THREADS), file_of(name))
    check(name, list(rows.values()))
    return figures


def _read_csv(path: Path):
    import pyarrow as pa
    from pyarrow import csv

    pa.set_cpu_count(THREADS)
    options = csv.ReadOptions(autogenerate_column_names=True)
    return csv.read_csv(path, options, csv.ParseOptions(delimiter="\t"))


def arrow(name: str):
    table, figures = timed(_read_csv, file_of(name))
    check(name, table.columns)
    return figures


def check_graph(name: str, ids: np.ndarray, indptr: np.ndarray, indices: np.ndarray) -> None:
    source, target = (np.searchsorted(ids, each) for each in columns_of(name).values())
    pairs = np.sort(source * len(ids) + target)
    found = np.repeat(np.arange(len(ids)), np.diff(indptr)) * len(ids) + indices
    distinct = pairs[np.diff(pairs, prepend=-1) > 0]
    verify(np.array_equal(found, distinct), "the graph has exactly the file's edges")


def our_graph(name: str):
    import graphmill as gm

    def read(path):
        return gm.read_graph(path, directed=True, edge_ids=False, threads=THREADS)

    graph, figures = timed(read, file_of(name))
    check_graph(name, graph.ids, graph.outgoing().indptr, graph.outgoing().indices)
    return figures


def scipy_graph(name: str):
    import pandas as pd
    from scipy import sparse

    def read(path):
        ends = np.concatenate([column.to_numpy() for column in _read_csv(path).columns])
        indices, ids = pd.factorize(ends, sort=True)
        pairs = tuple(indices.astype(np.int32).reshape(2, -1))
        return ids, sparse.coo_array((np.ones(ROWS, bool), pairs), (len(ids),) * 2).tocsr()

    (ids, matrix), figures = timed(read, file_of(name))
    check_graph(name, ids, matrix.indptr, matrix.indices)
    return figures


def _columns(name: str, rounds: int) -> None:
    size = file_of(name).stat().st_size / 1e6
    sides = [Side("graphmill", ours, {"name": name}), Side("pyarrow.csv", arrow, {"name": name})]
    compare(f"Reading {name}, {size:.0f} MB", "rows", sides, rounds)


def edges(rounds: int) -> None:
    _columns("edges", rounds)


def ratings(rounds: int) -> None:
    _columns("ratings", rounds)


def hashed(rounds: int) -> None:
    _columns("hashed", rounds)


def names(rounds: int) -> None:
    _columns("names", rounds)


def graph(rounds: int) -> None:
    for name in ("edges", "hashed"):
        sides = [
            Side("graphmill", our_graph, {"name": name}),
            Side("pyarrow, pandas, SciPy", scipy_graph, {"name": name}),
        ]
        compare(f"From text to a graph, {file_of(name).stem}", "rows", sides, rounds)


if __name__ == "__main__":
    main(edges, ratings, hashed, names, graph)
