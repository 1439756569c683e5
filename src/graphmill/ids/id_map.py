"""The user's ids, and the map between them and the indices 0..n-1 that kernels work on.

Indices follow sorted ids: numerically if every id is an integer as written, else bytewise. With
several id spaces (users and items, say), each space is sorted and they follow one another.
Lookups match by written form: 7 finds "7", but not "007". Failing that, 7 finds "7.0",
and "7.0" finds 7: the reader takes them for one id, but older models may hold "7.0".
"""

import bisect
import functools
import numbers
import re
from collections.abc import Iterable, Sequence, Set, ValuesView
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from graphmill.base import arrow, shared_memory
from graphmill.base.arrays import Array, as_array, read_only
from graphmill.base.errors import InputError, UnknownIdError, quote
from graphmill.base.threads import spans
from graphmill.ids import remap

if TYPE_CHECKING:
    from graphmill.store import Stored, Writer

_INTEGER = r"^(0|-?[1-9][0-9]{0,19})$"
# Up to this many text ids, binary search beats hashing the whole map.
_FEW = 64


class IdMap:
    """`values` is an int64 or uint64 array, an Arrow array of large strings, or a count n for the
    ids 0..n-1. `spaces` gives each id space's name and size, where there are several."""

    def __init__(self, values: Any, spaces: dict[str, int] | None = None) -> None:
        self._values = values
        self.spaces = dict(spaces or {})
        self._locators: dict[tuple[int, int], remap.Locator] = {}

    @classmethod
    def of(
        cls, *columns: Any, threads: int | None = None, in_place: bool = False
    ) -> tuple[Self, list[Array]]:
        """The map of every id in the columns, and each column as indices.

        With `in_place`, a column that already has the indices' type is overwritten.
        """
        parts = [_as_ids(column) for column in columns]
        kinds = {
            part.dtype.kind if isinstance(part, np.ndarray) else "" for part in parts if len(part)
        }
        if kinds in ({"i"}, {"u"}):
            parts = [part if len(part) else np.empty(0, np.int32) for part in parts]
            known, indices = remap.of_integers(parts, threads, in_place)
        else:
            known, indices = remap.of_text([arrow.as_text(part) for part in parts], threads)
        return cls(known), indices

    @classmethod
    def of_each(
        cls, *columns: Any, threads: int | None = None, in_place: bool = False
    ) -> list[tuple[Self, Array]]:
        """A map and indices for each column, such as users and items, under one id type."""
        found = [cls.of(column, threads=threads, in_place=in_place) for column in columns]
        alike = cls.of_one_type([id_map for id_map, _ in found])
        return [
            (id_map, indices if moved is None else moved[indices])
            for (id_map, moved), (_, (indices,)) in zip(alike, found, strict=True)
        ]

    @classmethod
    def of_one_type(cls, maps: Sequence[Self]) -> list[tuple[Self, Array | None]]:
        """Each map in the one type that holds all their ids, and where its indices moved, if so."""
        kinds = {
            "" if each.is_text else getattr(each._values, "dtype", np.dtype(int)).kind
            for each in maps
        }
        if len(kinds) == 1:
            return [(each, None) for each in maps]
        if "" not in kinds and all(each.values.min(initial=0) >= 0 for each in maps):
            return [(cls(each.values.astype(np.uint64)), None) for each in maps]
        found: list[tuple[Self, Array | None]] = []
        for each in maps:
            if each.is_text:
                found.append((each, None))
            else:
                text, moved = remap.ranked(arrow.as_text(each.values), keep_text=True)
                found.append((cls(text), moved))
        return found

    @classmethod
    def joined(cls, spaces: dict[str, "IdMap"]) -> Self:
        """Several id spaces, one after another, under one id type."""
        parts = [space.values for space in spaces.values()]
        sizes = {name: len(space) for name, space in spaces.items()}
        if len({getattr(part, "dtype", None) for part in parts}) > 1:
            raise ValueError("Id spaces must share one id type.")
        if not all(space.is_text for space in spaces.values()):
            return cls(np.concatenate(parts), sizes)
        import pyarrow as pa

        return cls(pa.concat_arrays(parts), sizes)

    def __len__(self) -> int:
        return self._values if isinstance(self._values, int) else len(self._values)

    def __reduce__(self) -> tuple[Any, ...]:
        return IdMap, (self._values, self.spaces)

    @property
    def is_text(self) -> bool:
        return not isinstance(self._values, int | np.ndarray)

    @property
    def is_range(self) -> bool:
        """Whether the ids are 0..n-1, so that each is its own index."""
        return isinstance(self._values, int)

    @property
    def nbytes(self) -> int:
        return 0 if isinstance(self._values, int) else self._values.nbytes

    @property
    def values(self) -> Any:
        """Every id, by index: an integer array, or Arrow text."""
        return np.arange(self._values) if isinstance(self._values, int) else self._values

    @functools.cached_property
    def array(self) -> Array:
        """Every id, by index. Text is in NumPy's variable-width string type."""
        if not self.is_text:
            return read_only(self.values)
        out = np.empty(len(self), np.dtypes.StringDType())
        for start, stop in spans(len(self), 1 << 16):
            out[start:stop] = self._values[start:stop].to_pylist()
        return read_only(out)

    def to_arrow(self) -> Any:
        return self._values if self.is_text else arrow.from_numbers(self.values)

    def take(self, indices: Any) -> list[Any]:
        """The ids at a few indices, as Python values."""
        indices = np.asarray(indices, np.int64)
        if isinstance(self._values, int):
            return indices.tolist()
        return (
            arrow.take(self._values, indices) if self.is_text else self._values[indices]
        ).tolist()

    def bounds(self, space: str | None) -> tuple[int, int]:
        """Where an id space starts and stops."""
        if space is None and len(self.spaces) <= 1:
            return 0, len(self)
        if space not in self.spaces:
            raise unknown_space(space, self.spaces)
        names = list(self.spaces)
        start = sum(self.spaces[name] for name in names[: names.index(space)])
        return start, start + self.spaces[space]

    def find(self, ids: Any, space: str | None = None, trim: bool = True) -> Array:
        """The index of each id, or -1 where it is unknown. With `trim`, an unknown id is looked
        for again without the blanks around it, as a file's ids are read."""
        found = self._find(wanted := _as_ids(ids), space)
        if (self.is_text or not isinstance(wanted, np.ndarray)) and found.min(initial=0) < 0:
            import pyarrow.compute as pc

            rows = np.flatnonzero(found < 0)
            text = arrow.take(_as_text(wanted), rows)
            if trim and not (trimmed := pc.utf8_trim(text, arrow.BLANKS)).equals(text):
                found[rows] = self.find(trimmed, space)
                return found
            whole = pc.match_substring_regex(text, r"^-?[0-9]+(\.0)?$")
            if len(rows := rows[arrow.to_numbers(whole)]):
                longer = arrow.joined(text.filter(whole), ".0")
                found[rows] = self._find(pc.replace_substring(longer, ".0.0", ""), space)
        return found

    def find_one(self, id: Any) -> int:
        """`find` for one id, in a few microseconds if it is known and of the map's own type."""
        known = self._values
        if type(id) is str and self.is_text:
            if (index := _place_among(known, id)) < len(known) and known[index].as_py() == id:
                return index
        elif type(id) in (int, np.int32, np.int64):
            if isinstance(known, int) and 0 <= id < known:
                return int(id)
            fits = isinstance(known, np.ndarray) and known.dtype == np.int64 and abs(id) < 2**63
            if fits and (index := int(known.searchsorted(id))) < len(known) and known[index] == id:
                return index
        return int(self.find([id])[0])

    def _find(self, wanted: Any, space: str | None) -> Array:
        start, stop = self.bounds(space)
        if self.is_text:
            found = _find_text(self._values[start:stop], _as_text(wanted))
        elif isinstance(self._values, int):
            values, valid = _as_integers_of(wanted, np.dtype(np.int64))
            found = np.where(valid & (values >= 0) & (values < stop - start), values, -1)
        elif start == stop:
            found = np.full(len(wanted), -1)
        else:
            values, valid = _as_integers_of(wanted, self._values.dtype)
            found = np.where(valid, self._locate(values, start, stop), -1)
        return np.where(found < 0, -1, found + start)

    def _locate(self, ids: Array, start: int, stop: int) -> Array:
        known = self._values[start:stop]
        if len(ids) > max(1 << 17, len(known) // 16) or (start, stop) in self._locators:
            if (start, stop) not in self._locators:
                self._locators[start, stop] = remap.Locator(known)
            return self._locators[start, stop].find(ids)
        found = np.minimum(np.searchsorted(known, ids), len(known) - 1)
        return np.where(known[found] == ids, found, -1)

    def index_of(self, ids: Any, space: str | None = None, thing: str = "id") -> Any:
        """`find` for one id or many, where an unknown one is an error."""
        many = [ids] if is_one_id(ids) else ids
        found = self.find(many, space)
        if len(found) and found.min() < 0:
            missing = _as_text(_as_ids(many))[int(found.argmin())].as_py()
            start, stop = self.bounds(space)
            if self.is_text:  # those that sort next to it may show the slip
                near = _place_among(self._values[start:stop], missing)
                start += max(0, min(near - 1, stop - start - 3))
            examples = ", ".join(map(quote, self.take(range(start, min(start + 3, stop)))))
            raise UnknownIdError(
                f"There is no {thing} {quote(missing)}. Write it as the input did, like {examples}."
            )
        return int(found[0]) if is_one_id(ids) else found

    def write(self, writer: "Writer", name: str) -> None:
        if not isinstance(self._values, int):
            writer.arrow(name, self.to_arrow())
        writer.meta[name] = {"count": len(self), "spaces": list(self.spaces.items())}

    @classmethod
    def read(cls, stored: "Stored", name: str) -> Self:
        with stored.understood():
            count, spaces = int(stored.meta[name]["count"]), dict(stored.meta[name]["spaces"])
            if count < 0 or (
                spaces and (sum(spaces.values()) != count or min(spaces.values()) < 0)
            ):
                raise stored.damaged(f"the sizes of {name} do not add up")
        if name not in stored:
            return cls(count, spaces)
        values = stored.arrow(name)
        if len(values) != count or str(values.type) not in ("large_string", "int64", "uint64"):
            raise stored.damaged(f"{name} is not a list of {count:,} ids")
        return cls(
            values if str(values.type) == "large_string" else arrow.to_numbers(values), spaces
        )


def unknown_space(space: str | None, spaces: Iterable[str]) -> InputError:
    known = ", ".join(map(quote, spaces)) or "none"
    asked = "No node type was given" if space is None else f"{quote(space)} is not a type"
    return InputError(f"{asked}. The node types here are: {known}.")


def is_one_id(value: Any) -> bool:
    return isinstance(value, str | bytes | numbers.Number) or getattr(value, "ndim", None) == 0


def _as_ids(column: Any) -> Any:
    """Any column of ids as an int32, int64 or uint64 array, or as Arrow text."""
    if type(column).__module__.startswith("pyarrow"):
        import pyarrow as pa

        if column.null_count:
            raise InputError("An id is missing. Give every row an id, or drop those rows.")
        if pa.types.is_dictionary(column.type):
            column = column.cast(column.type.value_type)
        if not (pa.types.is_integer(column.type) or pa.types.is_floating(column.type)):
            return arrow.as_text(column)
        column = arrow.to_numbers(column)
    elif type(column) is list and set(map(type, column)) == {int} and max(map(abs, column)) < 2**63:
        return np.array(column, np.int64)
    elif isinstance(column, Sequence | Set | ValuesView) and not isinstance(column, range):
        column = np.fromiter(column, object, len(column))  # else NumPy would round large integers
    array = as_array(column, "ids")
    if array.ndim != 1:
        raise InputError(f"ids has shape {array.shape}, but must have one dimension.")
    if array.dtype.kind in "iu":
        if array.dtype == np.int32:
            return array
        huge = array.dtype == np.uint64 and len(array) and array.max() >= 2**63
        return array.astype(np.uint64 if huge else np.int64, copy=False)
    if array.dtype.kind == "f" and np.all((array == np.rint(array)) & (np.abs(array) < 2**53)):
        return array.astype(np.int64)
    values = [int(value) if _is_whole_float(value) else value for value in array.tolist()]
    if all(type(value) is int and abs(value) < 2**63 for value in values):
        return np.array(values, np.int64)
    return arrow.from_strings([_written(value) for value in values])


def _is_whole_float(value: Any) -> Any:
    """As the ids of a DataFrame's row are, when another of its columns has fractions."""
    return (
        isinstance(value, float | np.floating) and value.is_integer() and -(2**53) < value < 2**53
    )


def _written(value: Any) -> str:
    if value is None or value != value:
        raise InputError("An id is missing. Give every row an id, or drop those rows.")
    if isinstance(value, bytes):
        return value.decode(errors="backslashreplace")
    return str(value.item() if getattr(value, "ndim", None) == 0 else value)


def _as_text(ids: Any) -> Any:
    return arrow.whole(arrow.as_text(ids))


def _as_integers_of(ids: Any, dtype: np.dtype[Any]) -> tuple[Array, Array]:
    """The ids in an integer type, and which of them that type holds as written."""
    limits = np.iinfo(dtype)
    if isinstance(ids, np.ndarray):
        return ids.astype(dtype, copy=False), (ids >= limits.min) & (ids <= limits.max)
    if len(ids) <= _FEW:  # without Arrow's functions, which are slow to import
        parsed = [int(text) if re.fullmatch(_INTEGER, text) else None for text in ids.to_pylist()]
        fits = [each is not None and limits.min <= each <= limits.max for each in parsed]
        held = [each if fit else 0 for each, fit in zip(parsed, fits, strict=True)]
        return np.array(held, dtype), np.array(fits, bool)
    import pyarrow as pa
    import pyarrow.compute as pc

    ids = arrow.whole(ids)
    valid, wide = pc.match_substring_regex(ids, _INTEGER), pa.decimal128(21, 0)
    values = pc.if_else(valid, ids, "0").cast(wide)
    for compare, limit in ((pc.less_equal, limits.max), (pc.greater_equal, limits.min)):
        valid = pc.and_(valid, compare(values, pa.scalar(limit, wide)))
    values = pc.if_else(valid, values, pa.scalar(0, wide)).cast(pa.from_numpy_dtype(dtype))
    return arrow.to_numbers(values), arrow.to_numbers(valid)


def _place_among(known: Any, text: str) -> int:
    """UTF-8's byte order is the order of code points, which is how Python compares."""
    return bisect.bisect_left(known, text, key=lambda scalar: scalar.as_py())


def _find_text(known: Any, ids: Any) -> Array:
    if len(ids) > _FEW:
        import pyarrow.compute as pc

        places = pc.index_in(ids, value_set=known)
        return np.where(arrow.to_numbers(places.is_valid()), arrow.to_numbers(places), np.int64(-1))
    found = np.full(len(ids), -1)
    for position, text in enumerate(ids.tolist()):
        index = _place_among(known, text)
        if index < len(known) and known[index].as_py() == text:
            found[position] = index
    return found


class SharedIdMap(IdMap, shared_memory.Shareable):
    """An id map kept as plain arrays, which is what can be shared. Text is its Arrow buffers."""

    _plain: Any

    @classmethod
    def of_map(cls, ids: IdMap) -> "SharedIdMap":
        return cls(ids._values, ids.spaces)

    @property
    def _values(self) -> Any:
        return arrow.from_packed(*self._plain) if isinstance(self._plain, tuple) else self._plain

    @_values.setter
    def _values(self, values: Any) -> None:
        self._plain = arrow.to_packed(values) if hasattr(values, "buffers") else values

    def __getstate__(self) -> tuple[Any, dict[str, int]]:
        return self._plain, self.spaces

    def __setstate__(self, state: tuple[Any, dict[str, int]]) -> None:
        IdMap.__init__(self, *state)
