"""PyTorch-BigGraph's side: ComplEx with a softmax over 256 shared negatives, as ours."""

import logging
import re
import tempfile
from pathlib import Path

import numpy as np

from benchmarks.harness import THREADS, WORKLOADS, peak_memory, verify
from benchmarks.triples import filtered_mrr, generated_triples, numbered


def _write(folder, triples, nodes, partitions):
    """Its own importer is very slow. Node i is row i // partitions of partition i % partitions."""
    import h5py

    (folder / "dynamic_rel_count.txt").write_text(str(triples[:, 1].max() + 1))
    buckets = triples[:, 0] % partitions * partitions + triples[:, 2] % partitions
    order = np.argsort(buckets, kind="stable")
    for bucket, own in enumerate(
        np.split(order, np.searchsorted(buckets[order], range(1, partitions**2)))
    ):
        left, right = divmod(bucket, partitions)
        (folder / f"entity_count_all_{left}.txt").write_text(
            str(len(range(left, nodes, partitions)))
        )
        with h5py.File(folder / f"edges_{left}_{right}.h5", "w") as file:
            file.attrs["format_version"] = 1
            file["lhs"], file["rhs"] = triples[own, 0] // partitions, triples[own, 2] // partitions
            file["rel"] = triples[own, 1]


def _as_complex(halves):
    real, imaginary = np.hsplit(halves, 2)
    return (real + 1j * imaginary).astype(np.complex64)


def _mrr(folder, parts, nodes, partitions, epochs):
    import h5py

    rows = [
        h5py.File(folder / f"embeddings_all_{p}.v{epochs}.h5")["embeddings"][...]
        for p in range(partitions)
    ]
    entities = np.empty((nodes, rows[0].shape[1]), np.float32)
    for partition, own in enumerate(rows):
        entities[partition::partitions] = own
    operators = h5py.File(folder / f"model.v{epochs}.h5")["model/relations/0/operator"]
    sides = [
        operators[f"{side}/real"][...] + 1j * operators[f"{side}/imag"][...]
        for side in ("lhs", "rhs")
    ]
    return filtered_mrr(parts, _as_complex(entities), *(x.astype(np.complex64) for x in sides))


class _Timings(logging.Handler):
    """Its own times for each bucket, which leave out its start and its checkpoints."""

    edges = seconds = 0

    def emit(self, record):
        if found := re.search(
            r"Processed (\d+) edges in ([\d.]+) s.*io: ([\d.]+) s", record.getMessage()
        ):
            self.edges += int(found[1])
            self.seconds += float(found[2]) + float(found[3])


def training(data, dim, epochs, partitions=1):
    """`data` names a knowledge graph, or is (nodes, edges) of a generated one."""
    from torchbiggraph.config import parse_config
    from torchbiggraph.train import train

    parts = numbered(data) if isinstance(data, str) else [generated_triples(*data)]
    nodes, edges = int(parts[0][:, ::2].max()) + 1, len(parts[0])
    logging.getLogger("torchbiggraph").addHandler(timings := _Timings())
    logging.getLogger("torchbiggraph").setLevel(logging.INFO)
    with tempfile.TemporaryDirectory(dir=WORKLOADS) as name:
        folder = Path(name)
        _write(folder, parts[0], nodes, partitions)
        if not isinstance(data, str):
            del parts
            Path("/proc/self/clear_refs").write_text("5")
        relation = {"name": "all", "lhs": "all", "rhs": "all", "operator": "complex_diagonal"}
        settings = {
            "entity_path": name,
            "edge_paths": [name],
            "checkpoint_path": str(folder / "model"),
            "entities": {"all": {"num_partitions": partitions}},
            "relations": [relation],
            "dynamic_relations": True,
            "dimension": dim,
            "global_emb": False,
            "comparator": "dot",
            "loss_fn": "softmax",
            "lr": 0.1,
            "num_epochs": epochs,
            "num_uniform_negs": 256,
            "num_batch_negs": 0,
            "batch_size": 1024,
            "eval_fraction": 0,
            "workers": THREADS,
        }
        train(parse_config(settings))
        verify(timings.edges == epochs * edges, "PyTorch-BigGraph trained every edge")
        figures = {"work": timings.edges, "seconds": timings.seconds, "peak_bytes": peak_memory()}
        if isinstance(data, str):
            figures["mrr"] = _mrr(folder / "model", parts, nodes, partitions, epochs)
    return figures
