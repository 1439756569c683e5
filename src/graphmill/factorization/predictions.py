"""Predictions for a file of pairs, and a warning where a model knows none of their ids."""

from typing import Any

import numpy as np

from graphmill.base import arrow
from graphmill.base.arrays import Array
from graphmill.base.errors import quote
from graphmill.base.messages import warn
from graphmill.factorization.factors import Factors
from graphmill.factorization.ratings import Ratings
from graphmill.factorization.read import read_rows
from graphmill.factorization.scoring import rmse_scores
from graphmill.io.options import ReadOptions
from graphmill.io.output import without_escapes

# Of the files that `recommend` and `predict` write.
_UNRATED_HEADERS = (["user", "rank", "item", "score"], ["user", "item", "prediction", "cold"])
_WRITTEN_HEADERS = (*_UNRATED_HEADERS, ["user", "item", "rating", "prediction", "cold"])
# So many ids, none of them known, are more likely written in another form than all new.
_SUSPICIOUS = 10


def warn_if_none_known(seen: Ratings, rows: Array, columns: Array) -> None:
    for name, ids, found in (("user", seen.user_map, rows), ("item", seen.item_map, columns)):
        if len(found) >= _SUSPICIOUS and found.max() < 0:
            warn(
                f"The model has seen none of these {name}s, so every pair gets the fallback. "
                f"Check the form of the ids: its {name}s look like {quote(ids.take([0])[0])}."
            )


def predict_rows(
    source: Any, reading: ReadOptions, factors: Factors, seen: Ratings, clicks: bool
) -> tuple[Any, dict[str, float]]:
    given = read_rows(source, reading, None, unrated=_UNRATED_HEADERS).columns
    given.table.say(f"{len(given):,} pairs")
    is_text = given.table.facts.is_text
    is_ours = is_text and given.table.names in _WRITTEN_HEADERS
    for name, known in (("user", seen.user_map), ("item", seen.item_map)) if is_text else ():
        given[name] = without_escapes(given[name], known, is_ours)
    rows, columns = seen.user_map.find(given["user"]), seen.item_map.find(given["item"])
    warn_if_none_known(seen, rows, columns)
    if "value" in given:
        given["rating"] = given.pop("value")
    found, cold = factors.predict(rows, columns, None), (rows < 0) | (columns < 0)
    scores: dict[str, float] = {"pairs": len(rows), "cold_pairs": int(cold.sum())}
    table = {name: given[name] for name in ("user", "item", "rating") if name in given}
    if "rating" in given and not clicks:
        squares = np.square(found - given["rating"], dtype=np.float64)
        scores = rmse_scores(squares[~cold].sum(), squares[cold].sum(), cold.sum(), len(rows))
    return arrow.table(table | {"prediction": found, "cold": cold}), scores
