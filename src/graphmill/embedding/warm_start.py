"""Starts training from an older model, whose rows are matched by id.

Ids that only the older model has take no part in training, and join the result as they were.

SGD on a few new edges forgets the old ones (catastrophic forgetting). So the result interpolates
between the older vectors and the newly trained ones, by the new data's share of all the data. Data
that repeats the old has all the weight, and then the older model is only a starting point. With a
weight of 0 the older rows are frozen, and the new ones are trained against them (folding in).
"""

import functools
import math
from collections.abc import Callable

import numpy as np

from graphmill.base.arrays import Array, aranges, fingerprint
from graphmill.base.errors import InputError, option, printable, quote
from graphmill.base.mapped import take_rows
from graphmill.base.messages import log
from graphmill.base.threads import parallel_map, spans
from graphmill.embedding.examples import EmbeddingData
from graphmill.embedding.settings import EmbeddingSettings
from graphmill.embedding.weights import EmbeddingWeights
from graphmill.graph.csr import CSR, row_spans
from graphmill.graph.pair_keys import distinct_keys, pair_keys, pairs_of, sample_positions
from graphmill.ids.matching import rows_in, union
from graphmill.scoring.top_k import inverse_norms
from graphmill.store import Stored
from graphmill.vectors.model import Embedding

# Most ids are rare, so a share of the data covers a far larger share of the ids: 2% of the edges
# touch about half of the nodes. This power turns the second share into a low guess at the first.
_COVERAGE_POWER = 8
_SAMPLED_ROWS = 256
_NEIGHBOURS_AT_ONCE = 1 << 13


def _check_dim(older: Embedding, dim: int) -> None:
    if older.dim != dim:
        raise InputError(
            f"The model given as {option('init')} has vectors of length {older.dim}, not {dim}. "
            f"Pass {option('dim', older.dim)}."
        )


class WarmStart:
    """`id_map` has the older model's ids and the data's; the data lacks `kept` of them.

    Its methods take the weights of some of the data's `nodes`, so a model need not be whole.
    """

    def __init__(
        self,
        older: Embedding,
        source: EmbeddingData,
        settings: EmbeddingSettings,
        layout: EmbeddingWeights,
    ) -> None:
        self._older, self._threads, newer = older, settings.threads, source.id_map
        _check_dim(older, settings.dim)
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
        # Two ids may find one row: 7 and 7.0.
        old_rows = _inverse(self._found, len(older))
        self.kept = int((old_rows < 0).sum())
        self.id_map = union(older.id_map, newer) if self.kept else newer
        # Where the data's rows and the older model's lie in the result.
        self._new_rows = rows_in(self.id_map, newer) if self.kept else np.arange(len(newer))
        self._old_rows = rows_in(self.id_map, older.id_map) if self.kept else old_rows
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
        self._is_known = (self._found >= 0) & older.trained[self._found]
        # The rows that training must not move. Contexts that the older model lacks have to learn.
        self.frozen = self._is_known if self.weight == 0 else None
        self.has_context = layout.takes_context(older.extras.context)
        # Beside older vectors that stay as they are, new ones must be on the same scale.
        sample = take_rows(older.vectors, np.flatnonzero(older.trained)[:_SAMPLED_ROWS])
        self._scales = not (self.kept or self.weight == 0) or layout.are_normalized(sample)

    def _in_blocks(
        self, weights: EmbeddingWeights, wanted: Array, work: Callable[[Array], None]
    ) -> None:
        """Gives `work` the wanted rows of the weights, on threads."""
        blocks = weights.vectors.blocks
        parallel_map(lambda at: work(at.start + np.flatnonzero(wanted[at])), blocks, self._threads)

    def start(self, weights: EmbeddingWeights, nodes: Array) -> None:
        found = self._found[nodes]

        def copy(rows: Array) -> None:
            older = self._older_rows(found[rows])
            if not all(each is None or np.isfinite(each).all() for each in older):
                raise InputError(f"The model given as {option('init')} holds NaN or infinity.")
            weights.start_from(rows, *older)

        self._in_blocks(weights, found >= 0, copy)
        if self.frozen is not None:
            self._pull_new_nodes(weights, nodes, 1)

    def finish(self, weights: EmbeddingWeights, nodes: Array, newly_trained: Array) -> None:
        """Turns trained weights into the result's."""
        found, is_known = self._found[nodes], self._is_known[nodes]
        both = [matrix.values for matrix in weights.by_name().values()]

        def move_back(rows: Array) -> None:
            """To `weight` of the way from the start to where training took them."""
            trained = [matrix[rows] for matrix in both]
            weights.start_from(rows, *self._older_rows(found[rows]))
            for matrix, values in zip(both, trained, strict=True):
                matrix[rows] += np.float32(self.weight) * (values - matrix[rows])

        def keep_frozen(rows: Array) -> None:
            vectors, context = self._older_rows(found[rows])
            if self.has_context:
                weights.keep(rows, vectors, context)
            else:
                weights.vectors.put(rows, vectors)

        if 0 < self.weight < 1:
            self._in_blocks(weights, is_known, move_back)
            # New nodes were trained beside rows that have now moved back.
            self._pull_new_nodes(weights, nodes, 1 - self.weight)
        elif self.frozen is not None:  # a node with few edges overfits them
            self._pull_new_nodes(weights, nodes, 0.5)
        weights.normalize((newly_trained | is_known) & self._scales)
        if self.frozen is not None:  # undoing a norm and applying it again would round them
            self._in_blocks(weights, is_known, keep_frozen)

    def _pull_new_nodes(self, weights: EmbeddingWeights, nodes: Array, strength: float) -> None:
        """Towards the mean of their known neighbours' older rows, by those edges' share."""
        from scipy import sparse

        if (graph := self._graph) is None:
            return

        def pull(rows: Array) -> None:
            starts, stops = (take_rows(graph.indptr, nodes[rows] + each) for each in (0, 1))
            arcs, owners = (
                aranges(starts, stops - starts),
                np.arange(len(rows)).repeat(stops - starts),
            )
            others = take_rows(graph.indices, arcs)
            shares = np.ones(len(arcs)) if graph.weight is None else take_rows(graph.weight, arcs)
            shares = strength * shares / np.bincount(owners, shares)[owners].clip(1e-30)
            known = np.flatnonzero(self._is_known[others])
            names = ["vectors", *["context"] * self.has_context]
            matrices = [weights.by_name()[name].values for name in names]
            for matrix in matrices:
                matrix[rows] *= 1 - np.bincount(owners[known], shares[known], len(rows))[:, None]
            for start, stop in spans(len(known), _NEIGHBOURS_AT_ONCE):
                some, older = known[start:stop], weights.empty_like(stop - start)
                older.start_from(np.arange(len(some)), *self._older_rows(self._found[others[some]]))
                mix = sparse.csr_array(
                    (shares[some], (owners[some], np.arange(len(some)))), (len(rows), len(some))
                )
                for name, matrix in zip(names, matrices, strict=True):
                    matrix[rows] += mix @ older.by_name()[name].values

        self._in_blocks(weights, ~self._is_known[nodes], pull)

    def rows_of_newer(self) -> Array:
        """For each row of the result, the data's, or -1."""
        return _inverse(self._new_rows, len(self.id_map))

    @functools.cached_property
    def _kept_rows(self) -> Array:
        """For each row of the result, the older model's if it is kept, or -1."""
        return np.where(self.rows_of_newer() < 0, _inverse(self._old_rows, len(self.id_map)), -1)

    def put_kept_rows(self, weights: EmbeddingWeights, start: int) -> None:
        """Into the weights of the result's rows from `start` on."""
        sources = self._kept_rows[start:][: weights.vectors.rows]
        self._in_blocks(
            weights, sources >= 0, lambda rows: weights.keep(rows, *self._older_rows(sources[rows]))
        )

    def add_kept_rows(self, weights: EmbeddingWeights) -> None:
        """Turns the weights of all the data's nodes into the result's."""
        for matrix in (weights.vectors, weights.context) if self.kept else ():
            matrix.grow(len(self.id_map), self._new_rows)
        if self.kept:
            self.put_kept_rows(weights, 0)

    def _older_rows(self, rows: Array) -> tuple[Array, Array | None]:
        context = self._older.extras.context
        return take_rows(self._older.vectors, rows), None if context is None else take_rows(
            context, rows
        )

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


def check_same_older(stored: Stored, needs: str | None) -> None:
    """A checkpoint lacks the older vectors that will be part of the result."""
    if stored.meta.get("older", needs) != needs:
        raise InputError(
            f"{printable(stored.folder)} is of a run with another older model, or none. "
            f"Resume with the same {option('init')} and {option('update_weight')}."
        )


def _inverse(places: Array, count: int) -> Array:
    """For each of `count` places, which entry names it, or -1. Negative entries name none."""
    found = np.full(count, -1)
    found[places[places >= 0]] = np.flatnonzero(places >= 0)
    return found


def _weigh(older: Embedding, source: EmbeddingData, found: Array) -> tuple[float, dict[str, int]]:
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
    ends = _inverse(found, old_nodes)[pairs_of(sample, old_nodes)]
    wanted = distinct_keys(ends[:, (ends >= 0).all(axis=0)], len(found))
    is_met = np.zeros(len(wanted), bool)
    for start, stop in row_spans(graph.indptr, 1 << 20) if len(wanted) else ():
        indptr = graph.indptr[start : stop + 1]
        sources = np.repeat(np.arange(start, stop), np.diff(indptr))
        keys = pair_keys(sources, graph.indices[indptr[0] : indptr[-1]], len(found))
        places = np.searchsorted(wanted, keys).clip(max=len(wanted) - 1)
        is_met[places[wanted[places] == keys]] = True
        graph.release()
    return int(is_met.sum()) / len(sample)


def _repeated_by_coverage(older: Embedding, source: EmbeddingData, found: Array) -> float:
    """A guess at the share of the old data that is repeated, from the old ids that occur again."""
    # Not every model marks its untrained rows, but those are still as short as they began.
    was_trained = older.trained & (inverse_norms(older.vectors) < 2 * older.dim**0.5)
    again = was_trained[found[(found >= 0) & source.occurs]]
    return float(again.sum() / was_trained.sum()) ** _COVERAGE_POWER if was_trained.any() else 1.0
