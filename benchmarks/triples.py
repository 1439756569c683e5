"""Knowledge graphs as arrays, and filtered ranking in plain NumPy, for graphmill and its peer."""

import tarfile
from collections import defaultdict

import numpy as np

from benchmarks.harness import DATA, WORKLOADS

ARCHIVES = {"fb15k-237": "FB15k-237.tar.gz", "wn18rr": "WN18RR.tar.gz"}


def files_of(name):
    """The paths of train, valid and test."""
    folder = WORKLOADS / name
    if not folder.exists():
        with tarfile.open(DATA / name / ARCHIVES[name]) as archive:
            archive.extractall(folder, filter="data")
    return [folder / f"{part}.txt" for part in ("train", "valid", "test")]


def numbered(name):
    """Train, valid and test as rows of (head, relation, tail). Names are numbered in sorted order,
    and those that train lacks are -1."""
    parts = [[line.split() for line in path.read_text().splitlines()] for path in files_of(name)]
    nodes = {x: i for i, x in enumerate(sorted({x for h, _, t in parts[0] for x in (h, t)}))}
    relations = {x: i for i, x in enumerate(sorted({r for _, r, _ in parts[0]}))}
    return [
        np.array([(nodes.get(h, -1), relations[r], nodes.get(t, -1)) for h, r, t in part])
        for part in parts
    ]


def generated_triples(nodes, edges, relations=100):
    """Power-law ends, and relations at random."""
    random = np.random.default_rng(0)
    ends = random.permutation(nodes)[(nodes * random.random((edges, 2)) ** 2).astype(np.int64)]
    return np.column_stack([ends[:, 0], random.integers(relations, size=edges), ends[:, 1]])


def filtered_mrr(parts, entities, to_tails, to_heads):
    """ComplEx, from complex arrays. Ties count half, and an unknown entity as a miss."""
    test, total = parts[2][(parts[2] >= 0).all(axis=1)], 0.0
    for ends, relations in ((slice(None), to_tails), (slice(None, None, -1), to_heads)):
        answers = defaultdict(list)
        for anchor, relation, answer in np.vstack(parts)[:, ends].tolist():
            answers[anchor, relation] += [answer] * (answer >= 0)
        for block in np.array_split(test[:, ends], len(test) // 1000 + 1):
            queries = entities[block[:, 0]] * relations[block[:, 1]]
            scores = queries.view(np.float32) @ entities.view(np.float32).T
            for row, (anchor, relation, answer) in zip(scores, block.tolist(), strict=True):
                own = row[answer]
                row[answers[anchor, relation]] = -np.inf
                total += 1 / (1 + np.count_nonzero(row > own) + np.count_nonzero(row == own) / 2)
    return total / (2 * len(parts[2]))


def mrr_of_model(name, model):
    entities, relations = (
        np.array(x).view(np.complex64) for x in (model.vectors, model.relation_vectors)
    )
    return filtered_mrr(numbered(name), entities, relations, relations.conj())
