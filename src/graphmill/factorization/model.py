"""The trained recommender: predictions, recommendations and similar items, by the user's ids."""

import functools
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, Self

import numpy as np

from graphmill import store
from graphmill.base import arrow
from graphmill.base.arrays import Array
from graphmill.base.errors import InputError, option, quote
from graphmill.base.messages import warn
from graphmill.base.paths import as_path
from graphmill.base.threads import checked_threads, spans
from graphmill.factorization import storage
from graphmill.factorization.export import export
from graphmill.factorization.factors import USERS_AT_ONCE, Factors, Matched
from graphmill.factorization.fold_in import UserSolver
from graphmill.factorization.ratings import ROLES, Ratings, as_ratings, merged_clicks
from graphmill.factorization.rule import Rule
from graphmill.factorization.scoring import Errors, Piece, Rankings, scored
from graphmill.factorization.storage import KIND
from graphmill.ids.id_map import IdMap, is_one_id
from graphmill.io import headers, reader
from graphmill.io.options import ReadOptions
from graphmill.io.output import File, unescaped
from graphmill.io.vector_files import ExportOptions
from graphmill.scoring.top_k import checked_count, inverse_norms, top_k
from graphmill.training.model import Model, Record, ranked_lists

__all__ = ["KIND", "Recommender"]

# Of the files that `recommend` and `predict` write.
_WRITTEN_HEADERS = (
    ["user", "rank", "item", "score"],
    ["user", "item", "prediction", "cold"],
    ["user", "item", "rating", "prediction", "cold"],
)


class Recommender(Model):
    """What `MatrixFactorization.fit` returns, and `load` opens.

    With biases, a prediction is mean + user bias + item bias + the product of their factors.
    Without, it is the product alone.
    """

    kind = KIND

    def __init__(
        self, factors: Factors, seen: Ratings, rule: Rule, noise: float, record: Record
    ) -> None:
        super().__init__(record)
        self._factors, self._seen, self._rule, self._noise = factors, seen, rule, noise
        self._users, self._items = seen._users, seen._items

    def __repr__(self) -> str:
        sizes = f"{len(self._users):,} users, {len(self._items):,} items"
        return f"<Recommender: {sizes}, rank {self._factors.rank}, {self.settings['loss']} loss>"

    @property
    def user_ids(self) -> Array:
        """The users, sorted."""
        return self._users.array

    @property
    def item_ids(self) -> Array:
        """The items, sorted."""
        return self._items.array

    @property
    def user_factors(self) -> Array:
        """A read-only row for each of `user_ids`."""
        return self._factors.users[:, : self._factors.rank]

    @property
    def item_factors(self) -> Array:
        """A read-only row for each of `item_ids`."""
        return self._factors.items[:, : self._factors.rank]

    @property
    def user_biases(self) -> Array:
        """A value for each of `user_ids`; zeros without biases."""
        return self._factors.user_biases

    @property
    def item_biases(self) -> Array:
        """A value for each of `item_ids`; zeros without biases."""
        return self._factors.item_biases

    @property
    def mean(self) -> float:
        """The mean training rating; 0 for clicks."""
        return self._factors.mean

    def predict(self, users: Any, items: Any, *, threads: int | None = None) -> Any:
        """The rating of each pair; for clicks, a score to rank by. Either side may be one id.

        An unseen user or item gets the mean, plus the other one's bias.
        """
        rows = self._users.find([users] if is_one_id(users) else users)
        columns = self._items.find([items] if is_one_id(items) else items)
        if len(rows) != len(columns) and not (is_one_id(users) or is_one_id(items)):
            raise InputError(
                f"There are {len(rows):,} users but {len(columns):,} items. "
                "Give an item for each user, or one id on either side."
            )
        rows, columns = np.broadcast_arrays(rows, columns)
        found = self._factors.predict(rows, columns, checked_threads(threads))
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
            for ranked in ranked_lists(self._items, found, scores)
        ]
        return lists[0] if is_one_id(user) else lists

    def _rows_to_serve(self, users: Any) -> Array:
        if not self._rule.biases:  # nothing could rank the items for a stranger
            return self._users.index_of(users, thing="user")
        rows = self._users.find(users)
        if len(cold := np.flatnonzero(rows < 0)):
            others = f" and {len(cold) - 1:,} more" if len(cold) > 1 else ""
            warn(
                f"The model has not seen the user {quote(list(users)[cold[0]])}{others}, so items "
                f"are ranked by bias alone. Its users look like {quote(self._users.take([0])[0])}."
            )
        return rows

    def _best(
        self, rows: Array, k: int, include_seen: bool, threads: int | None
    ) -> Iterator[tuple[int, Array, Array]]:
        """Batch by batch: its first position in `rows`, the best items and their predictions."""
        k, seen = min(checked_count(k, "k"), len(self._items)), None if include_seen else self._seen
        for start, stop in spans(len(rows), min(USERS_AT_ONCE, 1 + (1 << 22) // k)):
            yield start, *self._factors.best_items(rows[start:stop], k, seen, threads)

    def recommendation_table(
        self, users: list[str] | None, k: int, include_seen: bool, threads: int | None
    ) -> Any:
        """An Arrow table with a row per recommendation; without `users`, for all of them."""
        import pyarrow as pa

        rows = np.arange(len(self._users)) if users is None else self._rows_to_serve(users)
        known = self._users.to_arrow()
        names = pa.array(users, pa.large_string()) if rows.min() < 0 else known.take(rows)
        items, tables = self._items.to_arrow(), []
        for start, found, scores in self._best(rows, k, include_seen, threads):
            user, place = valid = np.nonzero(found >= 0)
            columns = names.take(start + user), place + 1, items.take(found[valid]), scores[valid]
            tables.append(pa.table(list(columns), ["user", "rank", "item", "score"]))
        return pa.concat_tables(tables)

    def most_similar(self, item: Any, k: int = 10, *, threads: int | None = None) -> Any:
        """The nearest other items as (item, cosine). Given many items, a list for each."""
        self._factors.verify_items()
        columns = np.atleast_1d(self._items.index_of(item, thing="item"))
        found, cosines = top_k(
            self.item_factors[columns] * self._inverse_norms[columns, None],
            self.item_factors,
            k,
            scale=self._inverse_norms,
            excluded=(np.arange(len(columns) + 1), columns),
            threads=threads,
        )
        lists = ranked_lists(self._items, found, cosines.clip(-1, 1))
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
        matched = Matched.of(self._fitting(test, threads), self._users, self._items)
        scorer = (
            Rankings(matched, self._seen, checked_count(k, "k"), threads)
            if self._rule.clicks
            else Errors(matched, len(self._items), threads)
        )
        return scored([scorer], [Piece(self._factors)])[0]

    def _fitting(self, source: Any, threads: int | None) -> Ratings:
        ratings = as_ratings(source, threads)
        if ratings._values is None and not self._rule.clicks:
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
        self._factors.verify_items()
        if keep_others:  # they are copied
            self.verify()
        new = self._on_known_items(self._fitting(_as_columns(ratings), None))
        users, seen, old = new._users, new, self._factors
        if keep_others:
            users, _ = IdMap.of(self._users.to_arrow(), new._users.to_arrow())
        vectors = np.zeros((len(users), old.users.shape[1]), np.float32)
        biases, rows = np.zeros(len(users), np.float32), users.find(new._users.to_arrow())
        if keep_others:
            at = users.find(self._users.to_arrow())
            vectors[at], biases[at] = old.users, old.user_biases
            stays = np.repeat(~np.isin(at, rows), np.diff(self._seen._indptr))
            seen = merged_clicks(users, self._items, self._seen._only(stays), new)
        solver = UserSolver(old, self._rule, self._noise, len(self._seen) / len(self._users))
        clicks = new._positive() if self._rule.clicks else new
        for user, row in enumerate(rows):
            part = slice(*clicks._indptr[user : user + 2])
            values = None if clicks._values is None else clicks._values[part]
            vectors[row, : old.rank], biases[row] = solver.solve(clicks._columns[part], values)
        factors = Factors(
            vectors, old.items, biases, old.item_biases, old.rank, old.mean, old.offset
        )
        return Recommender(factors, seen._without_values(), self._rule, self._noise, self.record())

    def _on_known_items(self, ratings: Ratings) -> Ratings:
        columns = self._items.find(ratings._items.to_arrow())
        known = ratings._only(columns[ratings._columns] >= 0)
        if not len(known):
            self._items.index_of(ratings._items.to_arrow(), thing="item")
        if len(known) < len(ratings):
            example = quote(ratings._items.take([columns.argmin()])[0])
            warn(
                f"{len(ratings) - len(known):,} of the rows are left out: the model has not seen "
                f"their items, such as {example}. Training with {option('init')} adds items."
            )
        known = known._without_unused_ids()
        return known._under(known._users, self._items, None)

    def predict_file(self, source: Any, reading: ReadOptions) -> tuple[Any, dict[str, float]]:
        """A row of prediction for each row of the file, and scores if it has ratings."""
        import pyarrow as pa

        self.verify()
        given = reader.read(source, ROLES, reading)
        given.table.say(f"{len(given):,} pairs")
        is_text = given.table.facts.format not in ("Parquet", "Arrow")
        is_ours = is_text and given.table.names in _WRITTEN_HEADERS
        for name, known in (("user", self._users), ("item", self._items)) if is_text else ():
            given[name] = _without_escapes(given[name], known, is_ours)
        rows, columns = self._users.find(given["user"]), self._items.find(given["item"])
        found, cold = self._factors.predict(rows, columns, None), (rows < 0) | (columns < 0)
        scores: dict[str, float] = {"pairs": len(rows), "cold_pairs": int(cold.sum())}
        table = {name: given[name] for name in ("user", "item", "rating") if name in given}
        if "rating" in given and not self._rule.clicks:
            squares = np.square(found - given["rating"], dtype=np.float64)
            scores = Errors.scores(squares[~cold].sum(), squares[cold].sum(), cold.sum(), len(rows))
        return pa.table(table | {"prediction": found, "cold": cold}), scores

    def export(
        self,
        path: File,
        format: str | None = None,
        *,
        node_type: str | None = None,
        replace_spaces: str | None = None,
        slices: int | None = None,
        trained_only: bool = False,
        threads: int | None = None,
    ) -> list[Path]:
        """Writes the factors for another tool, and returns the files written.

        `format` is harp, which a path with no ending means too, or one of `Embedding.export`'s.
        Those hold the items' factors, or with `node_type="user"` the users'. Every row is trained,
        so `trained_only` changes nothing.
        """
        settings = ExportOptions(
            node_type=node_type, replace_spaces=replace_spaces, slices=slices, threads=threads
        )
        self.verify()
        return export(self, as_path(path), format, settings)

    def save(self, folder: store.Folder) -> None:
        """Saves to a folder that `graphmill.load` opens without reading it into memory."""
        with store.saving(folder, KIND) as writer:
            storage.write(writer, self._factors, self._seen)
            writer.meta.update(self._meta())

    def verify(self) -> None:
        self._factors.verify()
        store.verify_mapped(self._seen._indptr, self._seen._columns)

    def _meta(self) -> dict[str, Any]:
        return self.record().meta() | {"spread": self._rule.spread, "noise": self._noise}

    @classmethod
    def from_store(cls, stored: store.Stored) -> Self:
        (factors, seen), record = storage.read(stored), Record.read(stored)
        with stored.understood():
            rule = Rule.of(record.settings, factors.mean, float(stored.meta["spread"]))
            if record.settings["rank"] != factors.rank:
                raise stored.damaged("its factors do not have the rank in its settings")
            return cls(factors, seen, rule, float(stored.meta["noise"]), record)

    def describe(self) -> dict[str, Any]:
        sizes = {"users": len(self._users), "items": len(self._items), "ratings": len(self._seen)}
        return {**sizes, "settings": self.settings, "scores": self.scores}

    def vectors_by_id(self) -> tuple[IdMap, Array]:
        return self._items, self.item_factors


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


def _as_columns(source: Any) -> Any:
    """{user: {item: rating}} and {user: [item, ...]} as columns; any other source as it is."""
    if not isinstance(source, Mapping):
        return source
    if any(map(is_one_id, source.values())):
        raise InputError("Give each user's items, as in {user: {item: rating}} or {user: [item]}.")
    if headers.role_names([str(key) for key in source], ROLES[:2]) == 2:
        return source
    if any(items is None or hasattr(items, "iloc") for items in source.values()):
        raise InputError(
            "Give each user a dict or a list. For a Series, use to_dict() or tolist()."
        )
    columns = {
        "user": [user for user, items in source.items() for _ in items],
        "item": [item for items in source.values() for item in items],
    }
    if all(isinstance(items, Mapping) for items in source.values()):
        columns["rating"] = [value for items in source.values() for value in items.values()]
    return columns
