"""Reads arrays, matrices and lists of rows, in memory or from .npy, .npz and .mat files."""

import copy
import re
from collections.abc import Callable, Iterator, Mapping, MappingView, Sequence, Set
from typing import Any

import numpy as np

from graphmill.base.arrays import Array, as_array, check_fits, type_name
from graphmill.base.errors import InputError, option, printable, quote
from graphmill.io import headers, networks
from graphmill.io.columnar import ColumnSheet, library_faults
from graphmill.io.folders import declared_nodes
from graphmill.io.options import MAX_COLUMNS, MAX_DECLARED_SIZE, Role, SourceInfo
from graphmill.io.parts import Opened, listed
from graphmill.io.tables import of_columns

# Rows of pairs have at most a weight and a time beside them.
_WIDEST_PAIRS = 4
_TOP_RATING = 10
_OGB_ARRAYS = ["edge_index", "num_nodes_list"]


def of_sparse(name: str, matrix: Any) -> ColumnSheet:
    if matrix.ndim != 2 or matrix.dtype.kind not in "biuf" or max(matrix.shape) > MAX_DECLARED_SIZE:
        raise InputError(
            f"{name} has shape {matrix.shape} and type {type_name(matrix.dtype)}, but must be a "
            f"matrix of real numbers with sides of at most {MAX_DECLARED_SIZE:,}."
        )
    with library_faults(name, "a sparse matrix"):
        if hasattr(matrix, "check_format"):  # SciPy's own loops trust the indices too
            (matrix := copy.copy(matrix)).check_format(full_check=True)
        entries = matrix.tocoo(copy=matrix.format == "coo")  # a new one checks its indices
        if not getattr(matrix, "has_canonical_format", False):
            entries.sum_duplicates()
    return _of_entries(name, entries.row, entries.col, entries.data, entries.shape)


def _of_entries(name: str, row: Array, column: Array, value: Array, shape: Any) -> ColumnSheet:
    rows, columns = map(int, shape)
    facts = SourceInfo(f"{rows:,} x {columns:,} matrix", shape=(rows, columns), fixed_columns=True)
    facts.bipartite, facts.pattern = rows != columns, bool((value == 1).all())
    return of_columns(name, ["row", "column", "value"], [row, column, value], facts)


def of_array(name: str, array: Array, roles: Sequence[Role]) -> ColumnSheet:
    """Rows of values. Where pairs are wanted, also PyG's 2 x n, or a square matrix."""
    if array.dtype.names and array.ndim == 1:
        columns = [array[each] for each in array.dtype.names]
        return of_columns(name, array.dtype.names, columns, SourceInfo("array"))
    array = array[:, None] if array.ndim == 1 else array
    if array.ndim != 2 or array.dtype.kind in "cV":
        raise InputError(
            f"{name} has shape {array.shape} and type {type_name(array.dtype)}, but must be rows "
            "of ids or real numbers."
        )
    rows, width = array.shape
    facts, is_numeric = SourceInfo(f"{rows:,} x {width:,} array"), array.dtype.kind in "biuf"
    if sum(role.required and role.kind == "id" for role in roles) >= 2:
        if rows == width > 2 and is_numeric:
            mirrored = np.array_equal(array, array.T) and not array.diagonal().any()
            if rows > _WIDEST_PAIRS or mirrored or np.isin(array, (0, 1)).all():
                row, column = np.nonzero(array)
                return _of_entries(name, row, column, array[row, column], array.shape)
        if rows == width == 2 and array[0, 1] != array[1, 0]:
            raise InputError(
                f"{name} is 2 x 2, so its pairs may be its rows or its columns. "
                "Pass a tuple of the two columns instead."
            )
        if (rows == 2 and width > 2) or (rows == 3 and width > _WIDEST_PAIRS):
            array, facts.format = array.T, f"{facts.format}, by columns"
        if is_numeric and _may_be_dense(array):
            facts.question = (
                f"{name} is {rows:,} x {width:,}, so it may be a matrix or a list of pairs. For a "
                "matrix with 0 where there is no entry, give scipy.sparse.coo_array(array), which "
                f"scipy.sparse.save_npz can save; for pairs, pass {option('columns', '1,2,3')}."
            )
    if array.shape[1] > MAX_COLUMNS:
        raise InputError(f"{name} has {width:,} columns, and the limit is {MAX_COLUMNS:,}.")
    return of_columns(name, None, list(array.T), facts)


def _may_be_dense(array: Array) -> bool:
    """Too wide for pairs; or all like ratings, with zeros or with more rows than pairs."""
    if not 2 < array.shape[1] <= _WIDEST_PAIRS:
        return array.shape[1] > _WIDEST_PAIRS
    is_odd = len(array) > (_TOP_RATING + 1) ** 2 or not array[:, 2:].all()
    return is_odd and array.max() <= _TOP_RATING


def of_object(source: Any, roles: Sequence[Role]) -> ColumnSheet | None:
    if hasattr(source, "tocoo"):
        return of_sparse("the matrix", source)
    if all(hasattr(source, name) for name in ("is_directed", "adj", "edges")):
        return networks.of_graph("the graph", source, "NetworkX")
    if isinstance(source, tuple) and all(_is_collection(each, tuple) for each in source):
        return of_columns("the columns", None, source, SourceInfo("columns"))
    if hasattr(source, "shape"):
        return of_array("the array", as_array(source, "the array"), roles)
    is_view = type(source).__module__ == "networkx.classes.reportviews"
    holds_rows = is_view or isinstance(source, Iterator) or _is_collection(source)
    return _of_rows(list(source)) if holds_rows else None


def _is_collection(values: Any, but: type = str) -> bool:
    """Not whatever can be iterated: many objects yield their attributes, which look like rows."""
    known = hasattr(values, "__array__") or isinstance(values, Sequence | Set | MappingView)
    return known and hasattr(values, "__len__") and not isinstance(values, (str, bytes, but))


def _of_rows(rows: list[Any]) -> ColumnSheet:
    """Tuples, named tuples or dicts, all of one form."""
    first = rows[0] if rows else ()
    if is_dict := isinstance(first, Mapping):
        fits = [isinstance(row, Mapping) and row.keys() == first.keys() for row in rows]
    else:
        plain = (tuple, list)  # by far the commonest, and the quickest to tell
        fits = [(type(x) in plain or _is_collection(x)) and len(x) == len(first) for x in rows]
    if not all(fits):
        raise InputError(
            f"the list, row {fits.index(False) + 1}: {quote(rows[fits.index(False)])} is not a row "
            "like the others. Give tuples of one length, or dicts with the same keys."
        )
    if not is_dict and any(isinstance(x, Mapping) or getattr(x, "ndim", 0) > 1 for x in first):
        raise InputError(
            f"the list, row 1: {quote(first)} holds a dict or a matrix. Give each value a place in "
            "the row, or pass the graph itself."
        )
    names = list(first) if is_dict else getattr(first, "_fields", None)
    columns = [[row[key] for row in rows] for key in first] if is_dict else zip(*rows, strict=True)
    return of_columns("the list", names, list(columns), SourceInfo("rows"))


def _loaded(name: str, load: Callable[[], Any]) -> Any:
    with library_faults(name, "a NumPy array"), np.errstate(over="ignore"):
        try:
            return load()
        except (ValueError, MemoryError) as error:  # NumPy allocates whatever a header declares
            if not re.search("allow_pickle|Python objects", str(error)):
                raise ValueError(error) from None
    raise InputError(f"{name} holds pickled objects, which are not safe. Save numbers or strings.")


def of_npy(opened: Opened, roles: Sequence[Role]) -> ColumnSheet:
    path = opened.seekable(named=True).name
    array = _loaded(opened.name, lambda: np.load(path, mmap_mode="r", allow_pickle=False))
    return of_array(opened.name, np.asarray(array), roles)


def of_npz(opened: Opened, roles: Sequence[Role], prefer: Sequence[str]) -> ColumnSheet:
    """A sparse matrix, OGB's graph, a column in each array, or else one array."""
    name = opened.name
    with library_faults(name, "NumPy arrays"):
        archive = np.load(opened.seekable(), allow_pickle=False)
    keys, sizes = archive.files, [each.file_size for each in archive.zip.infolist()]
    remedy = "Save it as a .npy or Parquet file, which is read in pieces."

    def load(key: str) -> Array:
        check_fits(sizes[keys.index(key)], name, remedy)
        return _loaded(f"{name}/{printable(key)}", lambda: np.asarray(archive[key]))

    prefixes = [f"{opened.inner}_"] if opened.inner else ["", "adj_", "adj_matrix."]
    for prefix in (each for each in prefixes if {f"{each}data", f"{each}shape"} <= {*keys}):
        from scipy import sparse

        with library_faults(name, "a sparse matrix"):
            if not prefix and "format" in keys:
                check_fits(sum(sizes), name, remedy)
                return of_sparse(name, _loaded(name, lambda: sparse.load_npz(opened.seekable())))
            if f"{prefix}format" not in keys:  # bare CSR, as the citation graphs are published
                *csr, shape = (load(prefix + key) for key in ("data", "indices", "indptr", "shape"))
                return of_sparse(name, sparse.csr_array(tuple(csr), tuple(shape)))
    by_name = [[key for key in keys if headers.rank(key, role)] for role in roles if role.required]
    if "edge" in prefer and not opened.inner and {*_OGB_ARRAYS} <= {*keys}:
        used, (ends, counts) = _OGB_ARRAYS, map(load, _OGB_ARRAYS)
        facts = SourceInfo("OGB", nodes=declared_nodes(name, counts.ravel()))
        if ends.shape[:-1] != (2,):
            raise InputError(f"{name}/edge_index has shape {ends.shape}, but must have two rows.")
        sheet = of_columns(name, ["source", "target"], list(ends), facts)
    elif not opened.inner and len(by_name) > 1 and all(by_name):
        arrays = {key: load(key) for key in keys}
        used = [key for key in keys if arrays[key].shape == arrays[by_name[0][0]].shape]
        sheet = of_columns(name, used, [arrays[key] for key in used], SourceInfo("arrays"))
    else:
        used = [pick(opened, keys, prefer)]
        sheet = of_array(f"{name}/{printable(used[0])}", load(used[0]), roles)
    if len(used) < len(keys) and not opened.inner:
        sheet.facts.remarks.append(f"left out: {listed(key for key in keys if key not in used)}")
    return sheet


def of_mat(opened: Opened, roles: Sequence[Role], prefer: Sequence[str]) -> ColumnSheet:
    import scipy.io

    if opened.stream.peek(10) == b"MATLAB 7.3":
        raise InputError(f"{opened.name} is in MATLAB's HDF5 format. Save it with -v7 instead.")
    file = opened.seekable()
    with library_faults(opened.name, "a MATLAB file"):
        key = pick(opened, [each[0] for each in scipy.io.whosmat(file)], [*prefer, "problem"])
        value = scipy.io.loadmat(file, variable_names=[key])[key]
        if "A" in (value.dtype.names or ()):  # SuiteSparse keeps the matrix in a struct
            value = value["A"][0, 0]
    name = f"{opened.name}/{printable(key)}"
    return of_sparse(name, value) if hasattr(value, "tocoo") else of_array(name, value, roles)


def pick(opened: Opened, keys: list[str], prefer: Sequence[str]) -> str:
    """The array or sheet that was named, or that has a usual name, or that is the only one."""
    if opened.inner is not None:
        if (key := opened.inner.removesuffix(".npy")) in keys:
            return key
        raise InputError(f"{opened.name} holds no {quote(key)}. Name one of: {listed(keys)}.")
    usual = [key for name in prefer for key in keys if headers.key(key) == headers.key(name)]
    if usual or len(keys) == 1:
        return (usual or keys)[0]
    if not keys:
        raise InputError(f"{opened.name} is empty. Check that it was written in full.")
    example = f"{opened.name}/{printable(keys[0])}"
    raise InputError(f"{opened.name} holds {listed(keys)}. Name one, as in {example}.")
