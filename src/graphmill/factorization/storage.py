"""A recommender's layout in the store, and the checks between a saved one and a kernel."""

import numpy as np

from graphmill.base.arrays import Array
from graphmill.base.threads import spans
from graphmill.factorization.factors import Factors
from graphmill.factorization.ratings import Ratings
from graphmill.ids.id_map import IdMap
from graphmill.store import Stored, Writer

KIND = "recommender"


def write(writer: Writer, factors: Factors, seen: Ratings, with_item_ids: bool = True) -> None:
    writer.meta.update(mean=factors.mean, offset=factors.offset)
    seen.user_map.write(writer, "user_ids")
    if with_item_ids:
        seen.item_map.write(writer, "item_ids")
    writer.array("user_factors", factors.users[:, : factors.dim])
    writer.array("item_factors", factors.items[:, : factors.dim])
    writer.array("user_biases", factors.user_biases)
    writer.array("item_biases", factors.item_biases)
    writer.array("seen.indptr", seen.indptr)
    writer.array("seen.items", seen.indices)


def size(seen: Ratings, items: int, dim: int, with_item_ids: bool) -> int:
    """About how many bytes `write` takes, with the factors of so many items."""
    ids = seen.user_map.nbytes + (seen.item_map.nbytes if with_item_ids else 0)
    return 4 * (seen.num_users + items) * (dim + 1) + seen.indptr.nbytes + seen.indices.nbytes + ids


def read(stored: Stored) -> tuple[Factors, Ratings]:
    users, items = IdMap.read(stored, "user_ids"), IdMap.read(stored, "item_ids")
    user_factors = stored.array("user_factors", np.float32, (len(users), None))
    dim = user_factors.shape[1]
    if not (len(users) and len(items) and dim):
        raise stored.damaged("it has no factors")
    with stored.understood():
        factors = Factors(
            user_factors,
            stored.array("item_factors", np.float32, (len(items), dim)),
            stored.array("user_biases", np.float32, (len(users),)),
            stored.array("item_biases", np.float32, (len(items),)),
            dim,
            float(stored.meta["mean"]),
            float(stored.meta["offset"]),
        )
    indptr = stored.array("seen.indptr", np.int64, (len(users) + 1,))
    columns = stored.array("seen.items", (np.int32, np.int64), (None,))
    if indptr[0] != 0 or indptr[-1] != len(columns) or np.any(indptr[1:] < indptr[:-1]):
        raise stored.damaged("seen.indptr does not rise from 0 to the length of seen.items")
    for start, stop in spans(len(columns), 1 << 18):
        if columns[start:stop].min() < 0 or columns[start:stop].max() >= len(items):
            raise stored.damaged(f"seen.items points beyond its {len(items):,} items")
    return factors, Ratings(users, items, indptr, columns, None)


def read_rows(stored: Stored, name: str, out: Array, first: int, count: int) -> None:
    """Fills `out` from row `first` on, of a checkpoint's `count` rows in any number of parts."""
    parts, kind = stored.parts(name), (out.dtype, out.ndim, out.shape[1:])
    if not all(isinstance(p, np.ndarray) and (p.dtype, p.ndim, p.shape[1:]) == kind for p in parts):
        raise stored.damaged(f"{name} has another type or shape")
    if sum(map(len, parts)) != count:
        raise stored.damaged(f"{name} does not have {count:,} rows")
    at = -first
    for part in parts:
        start, stop = np.clip([at, at + len(part)], 0, len(out))
        if start < stop:
            out[start:stop] = part[start - at : stop - at]
        at += len(part)
