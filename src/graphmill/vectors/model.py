"""`Embedding`: a vector per id, which is what training gives and what a vector file holds."""

import functools
from collections.abc import Iterator, KeysView
from pathlib import Path
from typing import Any, Self

import numpy as np

from graphmill import store
from graphmill.base import arrow
from graphmill.base.arrays import Array, as_array, read_only, type_name
from graphmill.base.errors import InputError, MissingExtraError, UnknownIdError, option, quote
from graphmill.base.mapped import take_rows
from graphmill.base.messages import log, warn
from graphmill.base.paths import as_path
from graphmill.base.settings import MAX_DIM, takes
from graphmill.base.threads import checked_threads, parallel_map, spans
from graphmill.ids.id_map import IdMap, is_one_id
from graphmill.ids.matching import rows_of
from graphmill.io.output import File
from graphmill.io.vector_files import ExportOptions, write_vectors
from graphmill.scoring.top_k import checked_count, inverse_norms, only, top_k
from graphmill.training.model import Model, Record, ranked_lists
from graphmill.vectors import storage
from graphmill.vectors.read import VectorReadOptions, holds_vectors, read_vector_file
from graphmill.vectors.storage import KIND, EmbeddingExtras

SIMILARITIES = ("cosine", "dot")
# The answers, and the floats of the queries, that `all_similar` holds at once.
_ANSWERS_PER_BLOCK, _FLOATS_PER_BLOCK = 1 << 20, 1 << 24


class Embedding(Model):
    """Row i of `vectors` belongs to `ids[i]`. Ids are sorted, as a graph's are.

    Trainers return one, and `Embedding(ids, vectors)` wraps vectors from elsewhere.

    >>> emb = gm.Embedding(["cat", "dog", "car"], [[3, 4], [4, 3], [-4, 3]])
    >>> emb["dog"].tolist()
    [4.0, 3.0]
    >>> [word for word, cosine in emb.most_similar("cat", k=2)]
    ['dog', 'car']
    """

    kind = KIND
    extras = EmbeddingExtras()

    def __init__(self, ids: Any, vectors: Any) -> None:
        super().__init__(Record())
        vectors = _as_vectors(vectors)
        ids = list(ids) if isinstance(ids, Iterator | KeysView) else ids
        if len(ids) != len(vectors):
            raise InputError(f"There are {len(ids):,} ids, but {len(vectors):,} vectors.")
        if not isinstance(ids, IdMap):
            ids, positions = _sorted_ids(ids)
            _check_finite(vectors, ids, positions)
            if (positions != np.arange(len(positions))).any():
                vectors = vectors[np.argsort(positions)]
                self.extras = EmbeddingExtras(order=positions)
        self.id_map: IdMap = ids
        self._vectors = read_only(vectors)

    @classmethod
    def from_sorted(
        cls, id_map: IdMap, vectors: Array, extras: EmbeddingExtras, record: Record | None = None
    ) -> Self:
        """From rows that are in the map's order already. Nothing is copied."""
        made = cls(id_map, vectors)
        Model.__init__(made, record or Record())
        made.extras = extras
        return made

    @property
    def ids(self) -> Array:
        """Each row's id, as the input wrote it."""
        return self.id_map.array

    @property
    def vectors(self) -> Array:
        """A read-only float32 array of shape (len(ids), dim)."""
        return self._vectors

    @property
    def trained(self) -> Array:
        """A boolean for each row: False where the vector is still its random start, as for a node
        without edges."""
        trained = self.extras.trained
        return read_only(np.ones(len(self), bool) if trained is None else trained)

    @property
    def dim(self) -> int:
        """The length of each vector."""
        return self._vectors.shape[1]

    @property
    def node_types(self) -> dict[str, range]:
        """The rows of each node type; empty if the ids are all of one kind."""
        return {name: range(*self.id_map.bounds(name)) for name in self.id_map.spaces}

    def __len__(self) -> int:
        return len(self._vectors)

    def __iter__(self) -> Iterator[Any]:
        for start, stop in spans(len(self), 1 << 16):
            yield from self.id_map.take(np.arange(start, stop))

    def __contains__(self, id: object) -> bool:
        spaces: list[str | None] = [*self.id_map.spaces] or [None]
        is_id = is_one_id(id) and id == id
        return is_id and any(self.id_map.find([id], space)[0] >= 0 for space in spaces)

    def __getitem__(self, ids: Any) -> Array:
        """The vector of one id, or a row for each of many."""
        return take_rows(self._vectors, self.index_of(ids))

    def index_of(self, ids: Any, node_type: str | None = None) -> Any:
        """The row of one id, or an array of rows for many.

        `node_type` is needed only for an id that several types have.
        """
        if node_type is not None or len(self.id_map.spaces) <= 1:
            return self.id_map.index_of(ids, node_type)
        many = [ids] if is_one_id(ids) else ids
        found = rows_of(self.id_map, many)
        if len(found) and found.min() < 0:
            missing = list(many)[int(found.argmin())]
            raise UnknownIdError(f"There is no id {quote(missing)}. Write it as the input did.")
        return int(found[0]) if is_one_id(ids) else found

    @functools.cached_property
    def _inverse_norms(self) -> Array:
        return inverse_norms(self._vectors)

    @functools.cached_property
    def _bias(self) -> Array | None:
        return only(self.extras.trained)

    def most_similar(
        self,
        ids: Any,
        k: int = 10,
        *,
        node_type: str | None = None,
        among: str | None = None,
        similarity: str = "cosine",
        threads: int | None = None,
    ) -> list[Any]:
        """The k other ids that are nearest, as (id, score) pairs; for many ids, a list each.

        `similarity` is "cosine", or "dot" for the inner product. With several node types, answers
        are of the query's own type, or of the type `among`. An id that was never trained is
        nobody's neighbour. Asked for alone it is an error, and among many its list is empty.
        """
        by_cosine = _is_cosine(similarity)
        rows = np.atleast_1d(self.index_of(ids, node_type))
        is_trained = self._check_trained(rows, is_one_id(ids))
        answers: list[Any] = [[] for _ in rows]
        spaces: list[tuple[str | None, range]] = [*self.node_types.items()]
        for space, members in spaces or [(None, range(len(self)))]:
            asked = np.flatnonzero(is_trained & (rows >= members.start) & (rows < members.stop))
            if not len(asked):
                continue
            own = rows[asked]
            best = self._search(
                take_rows(self._vectors, own), own, k, among or space, by_cosine, threads
            )
            lists = ranked_lists(self.id_map, *best)
            for position, ranked in zip(asked, lists, strict=True):
                answers[position] = ranked
        return answers[0] if is_one_id(ids) else answers

    def all_similar(
        self,
        k: int = 10,
        *,
        node_type: str | None = None,
        among: str | None = None,
        similarity: str = "cosine",
        threads: int | None = None,
    ) -> Any:
        """`most_similar` for every trained id, or those of `node_type`, as a stream of Arrow record
        batches that are computed as they are read. `read_pandas()` gives them as one DataFrame.

        The columns are id, rank, neighbor and score, and with node types node_type and
        neighbor_type.

        >>> emb = gm.Embedding(["cat", "dog", "car"], [[3, 4], [4, 3], [-4, 3]])
        >>> emb.all_similar(k=1).read_all()["neighbor"].to_pylist()
        ['cat', 'dog', 'cat']
        """
        import pyarrow as pa

        k, by_cosine, ids = checked_count(k, "k"), _is_cosine(similarity), self.id_map.to_arrow()
        checked_threads(threads)
        for name in filter(None, (node_type, among)):
            self.id_map.bounds(name)  # which refuses a type that there is not
        spaces: list[Any] = [node_type] if node_type else [*self.id_map.spaces] or [None]
        step = min(_ANSWERS_PER_BLOCK // min(k, len(self) or 1), _FLOATS_PER_BLOCK // self.dim) + 1

        def batch(space: str | None, own: Array, found: Array, scores: Array) -> Any:
            query, place = answered = np.nonzero(found >= 0)
            columns = {
                "id": arrow.take(ids, own[query]),
                "rank": arrow.from_numbers(place + 1),
                "neighbor": arrow.take(ids, found[answered]),
                "score": arrow.from_numbers(scores[answered]),
            }
            if space is not None:
                for name, kind in (("node_type", space), ("neighbor_type", among or space)):
                    columns[name] = arrow.take(arrow.from_strings([kind]), np.zeros_like(query))
            return pa.record_batch(columns)

        def batches() -> Iterator[Any]:
            trained = self.trained
            for space in spaces:
                start, stop = self.id_map.bounds(space)
                asked = start + np.flatnonzero(trained[start:stop])
                if skipped := stop - start - len(asked):
                    log.info(f"{skipped:,} ids were never trained, so they have no neighbours.")
                for span in spans(len(asked), step):
                    own, within = asked[slice(*span)], among or space
                    best = self._search(
                        take_rows(self._vectors, own), own, k, within, by_cosine, threads
                    )
                    yield batch(space, own, *best)

        none = np.empty((0, 0), np.int64)
        schema = batch(spaces[0], none.ravel(), none, none.astype(np.float32)).schema
        return pa.RecordBatchReader.from_batches(schema, batches())

    def _check_trained(self, rows: Array, alone: bool) -> Array:
        trained = self.extras.trained
        is_trained = np.ones(len(rows), bool) if trained is None else trained[rows]
        if len(untrained := rows[~is_trained]):
            example = quote(self.id_map.take(untrained[:1])[0])
            if alone:
                remedy = (
                    f"Train with {option('subsample', 0)}, since subsampling can drop every use of "
                    "a word from a small text, and check that it has a sentence with other words"
                    if self.settings.get("subsample")
                    else "Train on data that gives it an edge to follow, or a sentence with others"
                )
                raise InputError(
                    f"The id {example} was never trained, so it has no neighbours: its vector is "
                    f"still random. {remedy}."
                )
            warn(
                f"{len(untrained):,} of the {len(rows):,} ids, such as {example}, were never "
                "trained, so their lists are empty."
            )
        return is_trained

    def nearest(
        self,
        vectors: Any,
        k: int = 10,
        *,
        among: str | None = None,
        similarity: str = "cosine",
        threads: int | None = None,
    ) -> tuple[Array, Array]:
        """The trained rows nearest to any vector, or to each of many, and their scores."""
        given = as_array(vectors, "vectors")
        queries = _as_vectors(np.atleast_2d(given))
        if not np.isfinite(queries).all():
            raise InputError("vectors holds NaN or infinity, which nothing is near to.")
        found, scores = self._search(queries, None, k, among, _is_cosine(similarity), threads)
        return (found[0], scores[0]) if given.ndim == 1 else (found, scores)

    def _search(
        self,
        queries: Array,
        own: Array | None,
        k: int,
        among: str | None,
        by_cosine: bool,
        threads: int | None,
    ) -> tuple[Array, Array]:
        start, stop = (0, len(self)) if among is None else self.id_map.bounds(among)
        excluded = None
        if own is not None and start <= own[0] < stop:
            excluded = (np.arange(len(own) + 1), own - start)
        found, scores = top_k(
            queries * inverse_norms(queries, 1)[:, None] if by_cosine else queries,
            self._vectors[start:stop],
            k,
            scale=self._inverse_norms[start:stop] if by_cosine else None,
            bias=None if self._bias is None else self._bias[start:stop],
            excluded=excluded,
            threads=threads,
        )
        if self.extras.trained is not None:  # else `nearest` could end in -1, a valid index
            most = np.count_nonzero(self.extras.trained[start:stop])
            found, scores = found[:, :most], scores[:, :most]
        return np.where(found < 0, -1, found + start), scores.clip(-1, 1) if by_cosine else scores

    def to_pandas(self, node_type: str | None = None, *, trained_only: bool = False) -> Any:
        """A copy of the vectors as a DataFrame with the columns v0, v1 and so on, indexed by id.
        With several node types the index is (node_type, id), unless `node_type` picks one.

        >>> gm.Embedding(["cat", "dog"], [[3, 4], [4, 3]]).to_pandas().loc["dog"].to_dict()
        {'v0': 4.0, 'v1': 3.0}
        """
        try:
            import pandas as pd
        except ModuleNotFoundError as error:
            raise MissingExtraError("This needs pandas. Run: pip install pandas") from error

        rows = np.arange(*((0, len(self)) if node_type is None else self.id_map.bounds(node_type)))
        rows = rows[self.trained[rows]] if trained_only else rows
        index = pd.Index(arrow.take(self.id_map.to_arrow(), rows).to_pandas(), name="id")
        if node_type is None and len(sizes := self.id_map.spaces) > 1:
            codes = np.searchsorted(np.cumsum(list(sizes.values())), rows, "right")
            kinds = pd.Categorical.from_codes(codes, list(sizes))
            index = pd.MultiIndex.from_arrays([kinds, index], names=["node_type", "id"])
        columns = [f"v{column}" for column in range(self.dim)]
        return pd.DataFrame(self._vectors[rows], index, columns, copy=False)

    @takes(ExportOptions)
    def export(self, path: File, format: str | None = None, **options: Any) -> list[Path]:
        """Writes the vectors for another tool, and returns the files written.

        `format` is word2vec, word2vec-binary, glove, parquet, csv, npy, angel or tensorboard; by
        default the path's ending decides. Several node types are told apart as `type/id`, or by a
        column in Parquet; `node_type` writes one of them with its plain ids. `trained_only` leaves
        out the vectors that were never trained.
        """
        settings, rows = ExportOptions(**options), self.extras.order
        node_type = settings.node_type
        start, stop = (0, len(self)) if node_type is None else self.id_map.bounds(node_type)
        return write_vectors(
            path,
            format,
            self.id_map.to_arrow()[start:stop],
            self._vectors[start:stop],
            settings,
            types=self.id_map.spaces if node_type is None else None,
            rows=None if rows is None else rows[(rows >= start) & (rows < stop)] - start,
            trained=None if self.extras.trained is None else self.extras.trained[start:stop],
        )

    def vectors_by_id(self) -> tuple[IdMap, Array]:
        return self.id_map, self._vectors

    def save(self, folder: store.Folder) -> None:
        """Saves to a folder that `graphmill.load` opens without reading it into memory."""
        with store.saving(folder, self.kind) as writer:
            self.write(writer, writer.array)

    def write(self, writer: store.Writer, write_array: storage.WriteArray) -> None:
        writer.meta.update(self.record().meta())
        self.id_map.write(writer, "ids")
        write_array("vectors", self._vectors)
        self.extras.write(writer, write_array)

    @classmethod
    def from_store(cls, stored: store.Stored) -> Self:
        return cls.from_sorted(*storage.read(stored), Record.read(stored))

    @classmethod
    def open(cls, path: store.Folder) -> Any:
        """Whatever `read_vectors` reads will do too."""
        return read_vectors(path) if holds_vectors(as_path(path)) else super().open(path)

    def verify(self) -> None:
        store.verify_mapped(self._vectors, *self.extras.arrays().values())

    def describe(self) -> dict[str, Any]:
        described = {
            "vectors": len(self),
            "dim": self.dim,
            "ids": "text" if self.id_map.is_text else "integers",
            "settings": self.settings,
        }
        untrained = len(self) - int(np.count_nonzero(self.trained))
        optional = {
            "untrained": untrained,
            "node_types": self.id_map.spaces,
            "scores": self.scores,
        }
        return described | {name: value for name, value in optional.items() if value}

    def __repr__(self) -> str:
        method = f", by {self.settings['method']}" if "method" in self.settings else ""
        return f"<Embedding: {len(self):,} vectors of {self.dim}{method}>"


def read_vectors(
    path: Any, *, limit: int | None = None, encoding: str | None = None, threads: int | None = None
) -> Embedding:
    """Reads vectors in any format of `Embedding.export`. `limit` keeps the first so many.

    Rows are sorted by id, as in every `Embedding`; `export` writes them in the file's order again.

    >>> files = gm.Embedding(["b", "a"], np.eye(2)).export("vectors.txt")
    >>> gm.read_vectors("vectors.txt", limit=1).ids.tolist()
    ['b']
    """
    settings = VectorReadOptions(limit=limit, encoding=encoding, threads=threads)
    return Embedding.from_sorted(*read_vector_file(path, settings))


def _is_cosine(similarity: Any) -> bool:
    if similarity not in SIMILARITIES:
        raise InputError(
            f"{option('similarity')} is {quote(similarity)}, but must be cosine or dot."
        )
    return bool(similarity == "cosine")


def _as_vectors(values: Any) -> Array:
    array = as_array(values, "vectors")
    if array.ndim != 2 or array.dtype.kind not in "fiu" or not 0 < array.shape[1] <= MAX_DIM:
        raise InputError(
            f"vectors holds {type_name(array.dtype)} values in the shape {array.shape}, but must "
            f"be numbers in rows, from 1 to {MAX_DIM:,} wide."
        )
    with np.errstate(over="ignore"):
        return array.astype(np.float32, copy=False)


def _sorted_ids(ids: Any) -> tuple[IdMap, Array]:
    id_map, (positions,) = IdMap.of(ids)
    if len(id_map) < len(positions):
        (repeated,) = id_map.take([np.bincount(positions).argmax()])
        raise InputError(f"The id {quote(repeated)} has several vectors. Keep one of them.")
    return id_map, positions


def _check_finite(vectors: Array, id_map: IdMap, positions: Array) -> None:
    def faulty_rows(span: tuple[int, int]) -> Array:
        return span[0] + np.flatnonzero(~np.isfinite(vectors[slice(*span)]).all(axis=1))

    for rows in parallel_map(faulty_rows, spans(len(vectors), 1 << 13), None):
        if len(rows):
            (faulty,) = id_map.take([positions[rows[0]]])
            raise InputError(f"The vector of {quote(faulty)} holds NaN or infinity. Leave it out.")
