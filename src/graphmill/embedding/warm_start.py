"""Starts training from an older model, whose rows are matched by id.

Ids that only the older model has take no part in training, and join the result as they were.

SGD on a few new edges forgets the old ones (catastrophic forgetting). So the result interpolates
between the older vectors and the newly trained ones, by the new data's share of all the data. Data
that repeats the old has all the weight, and then the older model is only a starting point. With a
weight of 0 the older rows are frozen, and the new ones are trained against them (folding in).
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from graphmill.base.arrays import Array, aranges, fingerprint
from graphmill.base.errors import InputError, option, quote
from graphmill.base.messages import log
from graphmill.base.threads import parallel_map
from graphmill.embedding.examples import ExampleSource
from graphmill.embedding.model import Embedding
from graphmill.embedding.settings import EmbeddingSettings
from graphmill.embedding.weights import EmbeddingWeights
from graphmill.graph.csr import CSR, row_spans
from graphmill.graph.pair_keys import distinct_keys, pair_keys, pairs_of, sample_positions
from graphmill.ids.id_map import IdMap
from graphmill.scoring.top_k import inverse_norms

# Most ids are rare, so a share of the data covers a far larger share of the ids: 2% of the edges
# touch about half of the nodes. This power turns the second share into a low guess at the first.
_COVERAGE_POWER = 8
_SAMPLED_ROWS = 256


def check_dim(older: Embedding, dim: int) -> None:
    if older.dim != dim:
        raise InputError(
            f"The model given as {option('init')} has vectors of length {older.dim}, not {dim}. "
            f"Pass {option('dim', older.dim)}."
        )


class WarmStart:
    """`id_map` has the older model's ids and the data's; the data lacks `kept` of them.

    Making one copies the older rows into `weights`.
    """

    def __init__(
        self,
        older: Embedding,
        source: ExampleSource,
        settings: EmbeddingSettings,
        weights: EmbeddingWeights,
    ) -> None:
        self._older, self._threads, newer = older, settings.threads, source.id_map
        if not len(older):
            raise InputError(f"The model given as {option('init')} has no vectors. Name another.")
        self._found = rows_in(older.id_map, newer)
        matched = int((self._found >= 0).sum())
        if not matched:
            old, new = (quote(ids.take([0])[0]) for ids in (older.id_map, newer))
            raise InputError(
                f"The model given as {option('init')} has none of these ids: its own are like "
                f"{old}, and these like {new}. Check that both are written in the same form."
            )
        self.kept = len(older) - matched
        self.id_map = union(older.id_map, newer) if self.kept else newer
        # Where the data's rows and the older model's lie in the result.
        self._new_rows = rows_in(self.id_map, newer) if self.kept else np.arange(len(newer))
        self._old_rows = rows_in(self.id_map, older.id_map)
        log.info(
            f"{matched:,} vectors start from the older model, and {len(newer) - matched:,} anew."
            + (f" {self.kept:,} more are kept as they are." if self.kept else "")
        )
        # Across node types, a node's neighbours are not the nodes that it resembles.
        self._graph = source.graph if len(newer.spaces) < 2 else None
        self._unit, self._size = source.unit, source.size
        self.weight, self.data_size = _weigh(older, source, self._found)
        if settings.update_weight is not None:
            self.weight = settings.update_weight
        elif self.weight < 1:
            log.info(
                f"This is about {self.weight:.1%} of the old and new data together, so the older "
                f"vectors move that share of the way. {option('update_weight')} sets another."
            )
        self._weights = weights
        if self.kept:
            weights.check_room(len(newer) + len(self.id_map))
        self._in_blocks(self._found >= 0, self._start)
        self._is_known = (self._found >= 0) & older.trained[self._found]
        # The rows that training must not move. Contexts that the older model lacks have to learn.
        self.frozen = self._is_known if self.weight == 0 else None
        self.has_context = weights.takes_context(older.extras.context)
        if self.frozen is not None:
            self._pull_new_nodes(1)

    def _in_blocks(self, wanted: Array, work: Callable[[Array], None]) -> None:
        """Gives `work` the wanted rows of the weights, on threads."""
        blocks = self._weights.vectors.blocks
        parallel_map(lambda at: work(at.start + np.flatnonzero(wanted[at])), blocks, self._threads)

    def _start(self, rows: Array) -> None:
        older = self._older_rows(self._found[rows])
        if not all(each is None or np.isfinite(each).all() for each in older):
            raise InputError(f"The model given as {option('init')} holds NaN or infinity.")
        self._weights.start_from(rows, *older)

    def finish(self, newly_trained: Array) -> None:
        """Turns the trained weights into the result's."""
        if 0 < self.weight < 1:
            self._interpolate()
        elif self.frozen is not None:  # a node with few edges overfits them
            self._pull_new_nodes(0.5)
        # Beside older vectors that stay as they are, new ones must be on the same scale.
        sample = self._older.vectors[np.flatnonzero(self._older.trained)[:_SAMPLED_ROWS]]
        scales = not (self.kept or self.weight == 0) or self._weights.are_normalized(sample)
        self._weights.normalize((newly_trained | self._is_known) & scales)
        if self.frozen is not None:  # undoing a norm and applying it again would round them
            self._in_blocks(self.frozen, self._keep_frozen)
        if self.kept:
            self._add_kept_rows()

    def _keep_frozen(self, rows: Array) -> None:
        vectors, context = self._older_rows(self._found[rows])
        if self.has_context:
            self._weights.keep(rows, vectors, context)
        else:
            self._weights.vectors.put(rows, vectors)

    def _interpolate(self) -> None:
        """Leaves each older row at `weight` of the way from its start to where training took it."""
        both = [matrix.values for matrix in self._weights.by_name().values()]

        def move_back(rows: Array) -> None:
            trained = [matrix[rows] for matrix in both]
            self._weights.start_from(rows, *self._older_rows(self._found[rows]))
            for matrix, values in zip(both, trained, strict=True):
                matrix[rows] += np.float32(self.weight) * (values - matrix[rows])

        self._in_blocks(self._is_known, move_back)
        # New nodes were trained beside rows that have now moved back.
        self._pull_new_nodes(1 - self.weight)

    def _pull_new_nodes(self, strength: float) -> None:
        if self._graph is not None:
            for matrix in self._weights.by_name().values():
                _pull_to_neighbours(matrix.values, self._graph, self._is_known, strength)

    def _add_kept_rows(self) -> None:
        for matrix in (self._weights.vectors, self._weights.context):
            matrix.grow(len(self.id_map), self._new_rows)
        sources = np.full(len(self.id_map), -1)
        sources[self._old_rows] = np.arange(len(self._older))
        sources[self._new_rows] = -1
        self._in_blocks(
            sources >= 0, lambda rows: self._weights.keep(rows, *self._older_rows(sources[rows]))
        )

    def _older_rows(self, rows: Array) -> tuple[Array, Array | None]:
        context = self._older.extras.context
        return self._older.vectors[rows], None if context is None else context[rows]

    def needs(self) -> str | None:
        """A digest of the older vectors, if some of them will be part of the result."""
        return fingerprint(self._older.vectors) if self.kept or self.weight < 1 else None

    def trained(self, newly: Array) -> Array:
        """The rows of the result that either run has trained."""
        trained = np.zeros(len(self.id_map), bool)
        trained[self._new_rows] = newly
        trained[self._old_rows] |= self._older.trained
        return trained

    def edges(self, newly: Array | None) -> Array | None:
        """A sample of the edges that either run has seen."""
        old = self._older.extras
        runs = [
            (keys, rows, size)
            for keys, rows, size in (
                (old.edges, self._old_rows, old.data_size.get(self._unit)),
                (newly, self._new_rows, self._size),
            )
            if keys is not None
        ]
        if not runs:
            return None
        # Both are thinned to one rate, or the union would overstate the smaller run's share.
        rate = min((len(keys) / size for keys, _, size in runs if size), default=1.0)
        pairs = []
        for keys, rows, size in runs:
            count = min(len(keys), math.ceil(rate * size)) if size else len(keys)
            kept = np.linspace(0, len(keys) - 1, count).round().astype(np.int64)
            pairs.append(rows[pairs_of(keys[kept], len(rows))])
        keys = distinct_keys(np.hstack(pairs), len(self.id_map))
        return keys[sample_positions(len(keys), len(self.id_map))]


def _ids_by_type(id_map: IdMap) -> dict[str | None, Any]:
    ids = id_map.to_arrow()
    spaces: list[str | None] = [*id_map.spaces] if len(id_map.spaces) > 1 else [None]
    return {space: ids[slice(*id_map.bounds(space))] for space in spaces}


def rows_in(id_map: IdMap, other: IdMap) -> Array:
    """For each of the other ids, its row among those of the same node type in `id_map`, or -1."""
    if set(id_map.spaces) != set(other.spaces) and max(len(id_map.spaces), len(other.spaces)) > 1:
        raise InputError(
            f"The model given as {option('init')} has other node types than this data, so their "
            f"ids cannot be matched. Read both graphs with the same {option('bipartite')}."
        )
    return np.concatenate([id_map.find(ids, space) for space, ids in _ids_by_type(other).items()])


def union(older: IdMap, newer: IdMap) -> IdMap:
    old = _ids_by_type(older)
    maps = [IdMap.of(old[space], ids)[0] for space, ids in _ids_by_type(newer).items()]
    if not newer.spaces:
        return maps[0]
    alike = (id_map for id_map, _ in IdMap.of_one_type(maps))
    return IdMap.joined(dict(zip(newer.spaces, alike, strict=True)))


def _weigh(older: Embedding, source: ExampleSource, found: Array) -> tuple[float, dict[str, int]]:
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


def _pull_to_neighbours(matrix: Array, graph: CSR, is_known: Array, strength: float) -> None:
    """Moves each new node towards the mean of its known neighbours, by their share of its edges."""
    from scipy import sparse

    new = np.flatnonzero(~is_known)
    starts, degrees = graph.indptr[new], graph.indptr[new + 1] - graph.indptr[new]
    indptr = np.append(0, np.cumsum(degrees))
    arcs = aranges(starts, degrees)
    neighbours = graph.indices[arcs]
    weights = np.ones(len(arcs), np.float32) if graph.weight is None else graph.weight[arcs]
    shape = (len(new), len(matrix))
    total = sparse.csr_array((weights, neighbours, indptr), shape).sum(axis=1)
    shares = strength * weights * is_known[neighbours] / np.repeat(total.clip(1e-30), degrees)
    pull = sparse.csr_array((shares.astype(np.float32), neighbours, indptr), shape)
    matrix[new] += pull @ matrix - pull.sum(axis=1)[:, None] * matrix[new]
