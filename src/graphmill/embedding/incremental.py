"""Weighs the data of a warm start against the data that the older model was trained on.

SGD on a few new edges forgets the old ones (catastrophic forgetting). So the result interpolates
between the older vectors and the newly trained ones, by the new data's share of all the data. Data
that repeats the old has all the weight, and then the older model is only a starting point.
"""

import numpy as np

from graphmill.base.arrays import Array
from graphmill.embedding.examples import ExampleSource
from graphmill.embedding.model import Embedding
from graphmill.graph.csr import CSR, row_spans
from graphmill.graph.pair_keys import distinct_keys, pair_keys, pairs_of
from graphmill.scoring.top_k import inverse_norms

# Most ids are rare, so a share of the data covers a far larger share of the ids: 2% of the edges
# touch about half of the nodes. This power turns the second share into a low guess at the first.
_COVERAGE_POWER = 8


def weigh(older: Embedding, source: ExampleSource, found: Array) -> tuple[float, dict[str, int]]:
    """The new data's share of old and new together, and the size of that whole if it is known.

    `found` has the older model's row for each of the source's, or -1.
    """
    unit, size, sample = source.unit, source.size, older.extras.edges
    old_size = older.extras.data_size.get(unit)
    if old_size is None:
        # Word vectors from elsewhere are given for fine-tuning, and cover other words by design.
        is_pretrained = source.graph is None and not older.history
        weight = 1.0 if is_pretrained else _repeated_by_coverage(older, source, found)
        return weight, {unit: size} if weight == 1 else {}
    if source.graph is not None and sample is not None and len(sample):
        repeated = _repeated_edges(sample, len(older), source.graph, found)
    else:
        repeated = min(_repeated_by_coverage(older, source, found), size / old_size)
    whole = size + round((1 - repeated) * old_size)
    return size / whole, {unit: whole}


def _repeated_edges(sample: Array, old_nodes: int, graph: CSR, found: Array) -> float:
    """The share of the older model's sample of edges that is in the graph."""
    new_row = np.full(old_nodes, -1)
    new_row[found[found >= 0]] = np.flatnonzero(found >= 0)
    ends = new_row[pairs_of(sample, old_nodes)]
    wanted = distinct_keys(ends[:, (ends >= 0).all(axis=0)], len(found))
    is_met = np.zeros(len(wanted), bool)
    for start, stop in row_spans(graph.indptr) if len(wanted) else ():
        indptr = graph.indptr[start : stop + 1]
        sources = np.repeat(np.arange(start, stop), np.diff(indptr))
        keys = pair_keys(sources, graph.indices[indptr[0] : indptr[-1]], len(found))
        places = np.searchsorted(wanted, keys).clip(max=len(wanted) - 1)
        is_met[places[wanted[places] == keys]] = True
    return int(is_met.sum()) / len(sample)


def _repeated_by_coverage(older: Embedding, source: ExampleSource, found: Array) -> float:
    """A guess at the share of the old data that is repeated, from the old ids that occur again."""
    # Not every model marks its untrained rows, but those are still as short as they began.
    was_trained = older.trained & (inverse_norms(older.vectors) < 2 * older.dim**0.5)
    again = was_trained[found[(found >= 0) & source.occurs]]
    return float(again.sum() / was_trained.sum()) ** _COVERAGE_POWER if was_trained.any() else 1.0


def fold_in(matrix: Array, graph: CSR, is_known: Array, strength: float) -> None:
    """Moves each new node towards the mean of its known neighbours, by their share of its edges.

    It was trained beside vectors that have since been moved back to where the older model had them.
    """
    from scipy import sparse

    new = np.flatnonzero(~is_known)
    starts, degrees = graph.indptr[new], graph.indptr[new + 1] - graph.indptr[new]
    indptr = np.append(0, np.cumsum(degrees))
    arcs = np.arange(indptr[-1]) + np.repeat(starts - indptr[:-1], degrees)
    neighbours = graph.indices[arcs]
    weights = np.ones(len(arcs), np.float32) if graph.weight is None else graph.weight[arcs]
    shape = (len(new), len(matrix))
    total = sparse.csr_array((weights, neighbours, indptr), shape).sum(axis=1)
    shares = strength * weights * is_known[neighbours] / np.repeat(total.clip(1e-30), degrees)
    pull = sparse.csr_array((shares.astype(np.float32), neighbours, indptr), shape)
    matrix[new] += pull @ matrix - pull.sum(axis=1)[:, None] * matrix[new]
