"""The trained recommender: predictions, recommendations and similar items, by the user's ids."""

import functools
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Self

import numpy as np

from graphmill import store
from graphmill.base import arrow
from graphmill.base.arrays import Array
from graphmill.base.errors import InputError, option, quote
from graphmill.base.messages import warn
from graphmill.base.paths import as_path
from graphmill.base.settings import takes
from graphmill.base.threads import checked_threads, spans
from graphmill.factorization import storage
from graphmill.factorization.factors import USERS_AT_ONCE, Factors, MatchedRatings
from graphmill.factorization.fold_in import as_columns, with_new_users
from graphmill.factorization.objective import Objective
from graphmill.factorization.ratings import Ratings, read_ratings, read_rows
from graphmill.factorization.scoring import ItemSubset, make_scorer, rmse_scores
from graphmill.ids.id_map import IdMap, is_one_id
from graphmill.io import output
from graphmill.io.options import ReadOptions
from graphmill.io.output import File, unescaped
from graphmill.io.vector_files import (
    FORMATS,
    ExportOptions,
    refuse_ids,
    write_vector_lines,
    write_vectors,
)
from graphmill.scoring.top_k import checked_count, inverse_norms, top_k
from graphmill.training.model import Model, Record, ranked_lists

# Of the files that `recommend` and `predict` write.
_WRITTEN_HEADERS = (
    ["user", "rank", "item", "score"],
    ["user", "item", "prediction", "cold"],
    ["user", "item", "rating", "prediction", "cold"],
)
_VALUES_AT_ONCE = 1 << 24


class Recommender(Model):
    """What `MatrixFactorization.fit` returns, and `load` opens.

    With biases, a prediction is mean + user bias + item bias + the product of their factors.
    Without, it is the product alone.
    """

    kind = storage.KIND

    def __init__(
        self, factors: Factors, seen: Ratings, objective: Objective, noise: float, record: Record
    ) -> None:
        super().__init__(record)
        self.factors, self.seen, self.objective, self.noise = factors, seen, objective, noise
        self.user_map, self.item_map = seen.user_map, seen.item_map

    def __repr__(self) -> str:
        sizes = f"{len(self.user_map):,} users, {len(self.item_map):,} items"
        return f"<Recommender: {sizes}, rank {self.factors.dim}, {self.settings['loss']} loss>"

    @property
    def user_ids(self) -> Array:
        """The users, sorted."""
        return self.user_map.array

    @property
    def item_ids(self) -> Array:
        """The items, sorted."""
        return self.item_map.array

    @property
    def user_factors(self) -> Array:
        """A read-only row for each of `user_ids`."""
        return self.factors.users[:, : self.factors.dim]

    @property
    def item_factors(self) -> Array:
        """A read-only row for each of `item_ids`."""
        return self.factors.items[:, : self.factors.dim]

    @property
    def user_biases(self) -> Array:
        """A value for each of `user_ids`; zeros without biases."""
        return self.factors.user_biases

    @property
    def item_biases(self) -> Array:
        """A value for each of `item_ids`; zeros without biases."""
        return self.factors.item_biases

    @property
    def mean(self) -> float:
        """The mean training rating; 0 for clicks."""
        return self.factors.mean

    def predict(self, users: Any, items: Any, *, threads: int | None = None) -> Any:
        """The rating of each pair; for clicks, a score to rank by. Either side may be one id.

        An unseen user or item gets the mean, plus the other one's bias.
        """
        rows = self.user_map.find([users] if is_one_id(users) else users)
        columns = self.item_map.find([items] if is_one_id(items) else items)
        if len(rows) != len(columns) and not (is_one_id(users) or is_one_id(items)):
            raise InputError(
                f"There are {len(rows):,} users but {len(columns):,} items. "
                "Give an item for each user, or one id on either side."
            )
        rows, columns = np.broadcast_arrays(rows, columns)
        found = self.factors.predict(rows, columns, checked_threads(threads))
        return float(found[0]) if is_one_id(users) and is_one_id(items) else found

    def recommend(
        self, user: Any, k: int = 10, *, include_seen: bool = False, threads: int | None = None
    ) -> Any:
        """The user's best items as (item, prediction), leaving out those already rated.

        Given many users, it returns a list for each. An unseen user gets the items of highest
        bias, with a warning.
        """
        rows = self._rows_to_serve([user] if is_one_id(user) else user)
        lists = [
            ranked
            for _, found, scores in self._best(rows, k, include_seen, threads)
            for ranked in ranked_lists(self.item_map, found, scores)
        ]
        return lists[0] if is_one_id(user) else lists

    def _rows_to_serve(self, users: Any) -> Array:
        if not self.objective.biases:  # nothing could rank the items for a stranger
            return self.user_map.index_of(users, thing="user")
        rows = self.user_map.find(users)
        if len(cold := np.flatnonzero(rows < 0)):
            example = quote(self.user_map.take([0])[0])
            others = f" and {len(cold) - 1:,} more" if len(cold) > 1 else ""
            warn(
                f"The model has not seen the user {quote(list(users)[cold[0]])}{others}, so items "
                f"are ranked by bias alone. Its users look like {example}."
            )
        return rows

    def _best(
        self, rows: Array, k: int, include_seen: bool, threads: int | None
    ) -> Iterator[tuple[int, Array, Array]]:
        """Batch by batch: its first position in `rows`, the best items and their predictions."""
        k = min(checked_count(k, "k"), len(self.item_map))
        seen = None if include_seen else self.seen
        for start, stop in spans(len(rows), min(USERS_AT_ONCE, 1 + (1 << 22) // k)):
            yield start, *self.factors.best_items(rows[start:stop], k, seen, threads)

    def recommendation_table(
        self, users: list[str] | None, k: int, include_seen: bool, threads: int | None
    ) -> Any:
        """An Arrow table with a row per recommendation; without `users`, for all of them."""
        import pyarrow as pa

        rows = np.arange(len(self.user_map)) if users is None else self._rows_to_serve(users)
        known = self.user_map.to_arrow()
        names = pa.array(users, pa.large_string()) if rows.min() < 0 else known.take(rows)
        items, tables = self.item_map.to_arrow(), []
        for start, found, scores in self._best(rows, k, include_seen, threads):
            user, place = valid = np.nonzero(found >= 0)
            columns = names.take(start + user), place + 1, items.take(found[valid]), scores[valid]
            tables.append(pa.table(list(columns), ["user", "rank", "item", "score"]))
        return pa.concat_tables(tables)

    def most_similar(self, item: Any, k: int = 10, *, threads: int | None = None) -> Any:
        """The nearest other items as (item, cosine). Given many items, a list for each."""
        self.factors.verify_items()
        columns = np.atleast_1d(self.item_map.index_of(item, thing="item"))
        found, cosines = top_k(
            self.item_factors[columns] * self._inverse_norms[columns, None],
            self.item_factors,
            k,
            scale=self._inverse_norms,
            excluded=(np.arange(len(columns) + 1), columns),
            threads=threads,
        )
        lists = ranked_lists(self.item_map, found, cosines.clip(-1, 1))
        return lists[0] if is_one_id(item) else lists

    @functools.cached_property
    def _inverse_norms(self) -> Array:
        return inverse_norms(self.item_factors)

    def evaluate(self, test: Any, k: int = 10, *, threads: int | None = None) -> dict[str, float]:
        """Scores held-out data: `rmse` and `rmse_warm`, or for clicks `recall` and `ndcg` at k.

        Of its `pairs`, `cold_pairs` have an unseen user or item; `rmse_warm` leaves those out.
        """
        threads = checked_threads(threads)
        self.verify()
        matched = MatchedRatings.of(self._as_ratings(test, threads), self.user_map, self.item_map)
        scorer = make_scorer(self.objective.clicks, matched, self.seen, k, threads)
        scorer.add(ItemSubset(self.factors))
        return scorer.scores(*scorer.sums.tolist())

    def _as_ratings(self, source: Any, threads: int | None) -> Ratings:
        ratings = source if isinstance(source, Ratings) else read_ratings(source, threads=threads)
        if ratings.values is None and not self.objective.clicks:
            raise InputError(
                "This model predicts ratings, but the data has only users and items. "
                f"Name the ratings' column with {option('columns')}."
            )
        return ratings

    def fold_in(self, ratings: Any, *, keep_others: bool = True) -> "Recommender":
        """A model that also knows these users, without training again. Items do not change.

        `ratings` is {user: {item: rating}}, {user: [item, ...]} for clicks, or what `read_ratings`
        takes. A known user's ratings replace the old ones. `keep_others=False` gives a model of
        these users alone, which saves copying the rest.
        """
        self.factors.verify_items()
        if keep_others:  # they are copied
            self.verify()
        new = self._as_ratings(as_columns(ratings), None)
        objective, noise = self.objective, self.noise
        factors, seen = with_new_users(self.factors, self.seen, objective, noise, new, keep_others)
        return Recommender(factors, seen, objective, noise, self.record())

    def predict_file(self, source: Any, reading: ReadOptions) -> tuple[Any, dict[str, float]]:
        """A row of prediction for each row of the file, and scores if it has ratings."""
        import pyarrow as pa

        self.verify()
        given = read_rows(source, reading, None)
        given.table.say(f"{len(given):,} pairs")
        is_text = given.table.facts.is_text
        is_ours = is_text and given.table.names in _WRITTEN_HEADERS
        for name, known in (("user", self.user_map), ("item", self.item_map)) if is_text else ():
            given[name] = _without_escapes(given[name], known, is_ours)
        rows, columns = self.user_map.find(given["user"]), self.item_map.find(given["item"])
        found, cold = self.factors.predict(rows, columns, None), (rows < 0) | (columns < 0)
        scores: dict[str, float] = {"pairs": len(rows), "cold_pairs": int(cold.sum())}
        table = {name: given[name] for name in ("user", "item", "rating") if name in given}
        if "rating" in given and not self.objective.clicks:
            squares = np.square(found - given["rating"], dtype=np.float64)
            scores = rmse_scores(squares[~cold].sum(), squares[cold].sum(), cold.sum(), len(rows))
        return pa.table(table | {"prediction": found, "cold": cold}), scores

    @takes(ExportOptions)
    def export(self, path: File, format: str | None = None, **keywords: Any) -> list[Path]:
        """Writes the factors for another tool, and returns the files written.

        `format` is harp, which a path with no ending means too, or one of `Embedding.export`'s.
        Those hold the items' factors, or with `node_type="user"` the users'. Every row is trained,
        so `trained_only` changes nothing.
        """
        options = ExportOptions(**keywords)
        node_type = options.node_type
        if format not in (None, "harp", *FORMATS):
            choices = ", ".join(["harp", *FORMATS])
            raise InputError(
                f"{option('format')} is {quote(format)}, but must be one of {choices}."
            )
        if node_type not in (None, "user", "item"):
            raise InputError(
                f"{option('node_type')} is {quote(node_type)}, but must be user or item."
            )
        self.verify()
        path, users = as_path(path), self.user_map
        if format == "harp" or (format is None and not path.suffix and path.name != "-"):
            # As in Harp, pairs with an unseen user or item do not count.
            rmse, biases = self.scores.get("test_rmse_warm", math.nan), self.objective.biases
            return _write_harp(path, self.factors, self.seen, biases, rmse, options)
        ids, vectors = (users, self.user_factors) if node_type == "user" else self.vectors_by_id()
        return write_vectors(path, format, ids.to_arrow(), vectors, options)

    def save(self, folder: store.Folder) -> None:
        """Saves to a folder that `graphmill.load` opens without reading it into memory."""
        with store.saving(folder, self.kind) as writer:
            storage.write(writer, self.factors, self.seen)
            writer.meta.update(self.meta())

    def verify(self) -> None:
        self.factors.verify()
        store.verify_mapped(self.seen.indptr, self.seen.indices)

    def meta(self) -> dict[str, Any]:
        """The manifest's entries, where "spread" is the ratings' standard deviation."""
        return self.record().meta() | {"spread": self.objective.std, "noise": self.noise}

    @classmethod
    def from_store(cls, stored: store.Stored) -> Self:
        (factors, seen), record = storage.read(stored), Record.read(stored)
        with stored.understood():
            objective = Objective.of(record.settings, factors.mean, float(stored.meta["spread"]))
            if record.settings["rank"] != factors.dim:
                raise stored.damaged("its factors do not have the rank in its settings")
            return cls(factors, seen, objective, float(stored.meta["noise"]), record)

    def describe(self) -> dict[str, Any]:
        seen = self.seen
        sizes = {"users": seen.num_users, "items": seen.num_items, "ratings": len(seen)}
        return {**sizes, "settings": self.settings, "scores": self.scores}

    def vectors_by_id(self) -> tuple[IdMap, Array]:
        return self.item_map, self.item_factors


def _without_escapes(ids: Any, known: IdMap, is_ours: bool) -> Any:
    """Undoes the apostrophes that keep our CSV safe in a spreadsheet. In any other file one may be
    part of the id, so it goes only where that makes an unknown id a known one."""
    import pyarrow.compute as pc

    if isinstance(ids, np.ndarray) or not pc.any(pc.starts_with(ids, "'")).as_py():
        return ids
    bare = unescaped(ids)
    if is_ours:
        return bare
    better = (known.find(ids) < 0) & (known.find(bare) >= 0)
    return pc.if_else(arrow.from_numbers(better), bare, ids)


def _write_harp(
    path: Path, factors: Factors, seen: Ratings, biases: bool, rmse: float, options: ExportOptions
) -> list[Path]:
    """Writes the users in W-n, the items in H-n, and `evaluation`, as Harp's SGD does. Harp has no
    biases, so they become two more columns, and a product is still a prediction."""
    for name in ("node_type", "replace_spaces"):
        if getattr(options, name) is not None:
            raise InputError(f"{option(name)} does not apply to Harp's files. Leave it out.")
    w, h = [factors.users[:, : factors.dim]], [factors.items[:, : factors.dim]]
    if biases:
        w += [factors.user_biases + np.float32(factors.offset), np.ones_like(factors.user_biases)]
        h += [np.ones_like(factors.item_biases), factors.item_biases]
    sides = {"W": (seen.user_map.to_arrow(), w), "H": (seen.item_map.to_arrow(), h)}
    refusal = "has a blank or a colon, which Harp's files cannot hold."
    for ids, _ in sides.values():
        refuse_ids(ids, r"^$|[\x00-\x20:]", f"{refusal} Pass {option('format', 'parquet')}.")
    names, threads = [], options.threads
    with output.writing_folder(path) as folder:
        for side, (ids, columns) in sides.items():
            for number, rows in enumerate(np.array_split(np.arange(len(ids)), options.slices or 1)):
                names.append(f"{side}-{number}")
                with output.writing(folder / names[-1]) as file:
                    for start, stop in spans(len(rows), _VALUES_AT_ONCE // factors.dim):
                        some = rows[start:stop]
                        lines = ids.take(some), np.column_stack([each[some] for each in columns])
                        write_vector_lines(file, *lines, separator=" : ", threads=threads)
        if not math.isnan(rmse):
            names.append("evaluation")
            with output.writing(folder / names[-1]) as file:
                file.write(f"{rmse!r}\n".encode())
    return [path / name for name in names]
