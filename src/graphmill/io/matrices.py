"""Reads arrays, matrices and lists of rows, in memory or from .npy, .npz and .mat files."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, MappingView, Sequence, Set
from typing import Any

import numpy as np

from graphmill.base.arrays import Array, as_array, check_fits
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


def of_sparse(name: str, matrix: Any) -> ColumnSheet:
    if matrix.ndim != 2 or matrix.dtype.kind not in "biuf" or max(matrix.shape) > MAX_DECLARED_SIZE:
        raise InputError(
            f"{name} has shape {matrix.shape} and type {matrix.dtype}, but must be a matrix of "
            f"real numbers with sides of at most {MAX_DECLARED_SIZE:,}."
        )
    with library_faults(name, "a sparse matrix"):
        if hasattr(matrix, "check_format"):  # SciPy's own loops trust the indices too
            matrix = matrix.copy()
            matrix.check_format(full_check=True)
        entries = matrix.tocoo(copy=matrix.format == "coo")
        if not getattr(matrix, "has_canonical_format", False):
            entries.sum_duplicates()
    return _of_entries(name, entries.row, entries.col, entries.data, entries.shape)


def _of_entries(name: str, row: Array, column: Array, value: Array, shape: Any) -> ColumnSheet:
    rows, columns = map(int, shape)
    for indices, size in ((row, rows), (column, columns)):
        if len(indices) and not 0 <= indices.min() <= indices.max() < size:
            raise InputError(f"{name} has an entry outside its shape, {shape}. Make it again.")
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
            f"{name} has shape {array.shape} and type {array.dtype}, but must be rows of ids or "
            "real numbers."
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
    return is_odd and not (array[:1000] > _TOP_RATING).any() and array.max() <= _TOP_RATING


def of_object(source: Any, roles: Sequence[Role]) -> ColumnSheet | None:
    if hasattr(source, "tocoo"):
        return of_sparse("the matrix", source)
    if all(hasattr(source, name) for name in ("is_directed", "adj", "edges")):
        return networks.of_graph("the graph", source, "NetworkX")
    if isinstance(source, tuple) and all(map(_is_column, source)):
        return of_columns("the columns", None, source, SourceInfo("columns"))
    if hasattr(source, "shape"):
        return of_array("the array", as_array(source, "the array"), roles)
    return _of_rows(list(source)) if _holds_rows(source) else None


def _holds_rows(source: Any) -> bool:
    """Not whatever can be iterated: many objects yield their attributes, which look like rows."""
    if isinstance(source, Sequence | Set | MappingView | Iterator):
        return not isinstance(source, bytes)
    return type(source).__module__ == "networkx.classes.reportviews"


def _of_rows(rows: list[Any]) -> ColumnSheet:
    """Tuples, named tuples or dicts, all of one form."""
    first = rows[0] if rows else ()
    names = list(first) if isinstance(first, Mapping) else getattr(first, "_fields", None)
    if isinstance(first, Mapping):
        fits = (isinstance(row, Mapping) and row.keys() == first.keys() for row in rows)
    else:
        fits = (_is_row(row) and len(row) == len(first) for row in rows)
    for at, fit in enumerate(fits):
        if not fit:
            raise InputError(
                f"the list, row {at + 1}: {quote(rows[at])} is not a row like the others. "
                "Give every row as a tuple of one length, or as a dict with the same keys."
            )
    if isinstance(first, Mapping):
        columns: list[Any] = [[row[name] for row in rows] for name in first]
    elif any(isinstance(cell, Mapping) for cell in first):  # as from NetworkX's edges(data=True)
        raise InputError(
            f"the list, row 1: {quote(first)} holds a dict. Give each of its values a place in "
            "the row, or pass the NetworkX graph itself."
        )
    elif any(getattr(cell, "ndim", 0) > 1 for cell in first):
        raise InputError("the list, row 1 holds a whole matrix. Give each cell a single value.")
    else:
        columns = list(zip(*rows, strict=True))
    return of_columns("the list", names, columns, SourceInfo("rows"))


def _is_row(row: Any) -> bool:
    if isinstance(row, tuple | list):  # by far the commonest, and the quickest to tell
        return True
    if isinstance(row, Sequence | Set | MappingView | np.void):
        return not isinstance(row, str | bytes)
    return getattr(row, "ndim", 0) == 1


def _is_column(values: Any) -> bool:
    is_known = hasattr(values, "__array__") or _holds_rows(values)
    return is_known and hasattr(values, "__len__") and not isinstance(values, tuple | str)


@contextlib.contextmanager
def _numpy_faults(name: str) -> Iterator[None]:
    with library_faults(name, "a NumPy array"):
        try:
            yield
        except MemoryError as error:  # NumPy allocates whatever a header declares
            raise ValueError(error) from None
        except ValueError as error:
            if "allow_pickle" not in str(error) and "Python objects" not in str(error):
                raise
            raise InputError(
                f"{name} holds pickled Python objects, which are not safe to load. "
                "Save it with a numeric or a string dtype."
            ) from None


def of_npy(opened: Opened, roles: Sequence[Role]) -> ColumnSheet:
    path = opened.seekable(named=True).name
    with _numpy_faults(opened.name):
        array = np.asarray(np.load(path, mmap_mode="r", allow_pickle=False))
    return of_array(opened.name, array, roles)


def of_npz(opened: Opened, roles: Sequence[Role], prefer: Sequence[str]) -> ColumnSheet:
    """A sparse matrix, OGB's graph, a column in each array, or else one array."""
    name, archive = opened.name, np.load(opened.seekable(), allow_pickle=False)
    keys, unused = archive.files, dict.fromkeys(archive.files)

    def load(key: str) -> Any:
        size = archive.zip.getinfo(f"{key}.npy").file_size
        check_fits(size, name, "Save it as a .npy or Parquet file, which is read in pieces.")
        unused.pop(key, None)
        with _numpy_faults(f"{name}/{printable(key)}"):
            return np.asarray(archive[key])

    prefixes = [f"{opened.inner}_"] if opened.inner else ["", "adj_", "adj_matrix."]
    prefixes = [each for each in prefixes if {f"{each}data", f"{each}shape"} <= {*keys}]
    required = [role for role in roles if role.required]
    by_name = [[key for key in keys if headers.rank(key, role)] for role in required]
    is_graph = "edge" in prefer and opened.inner in (None, "edge_index")
    if prefixes:
        with library_faults(name, "a sparse matrix"):
            sheet = of_sparse(name, _sparse(lambda key: load(prefixes[0] + key), prefixes[0], keys))
    elif is_graph and {"edge_index", "num_nodes_list"} <= {*keys}:
        nodes = declared_nodes(name, load("num_nodes_list").ravel()[:2].tolist())
        if (ends := load("edge_index")).ndim != 2 or len(ends) != 2:
            raise InputError(f"{name}/edge_index has shape {ends.shape}, but must have two rows.")
        facts = SourceInfo("OGB", nodes=nodes, fixed_columns=True)
        sheet = of_columns(name, ["source", "target"], list(ends), facts)
    elif not opened.inner and len(required) > 1 and all(by_name):
        arrays = {key: load(key) for key in keys}
        unused = {key: None for key in keys if arrays[key].shape != arrays[by_name[0][0]].shape}
        names = [key for key in keys if key not in unused]
        sheet = of_columns(name, names, [arrays[key] for key in names], SourceInfo("arrays"))
    else:
        key = pick(opened, keys, prefer)
        sheet = of_array(f"{name}/{printable(key)}", load(key), roles)
    unused.pop("_is_array", None)  # SciPy's own mark
    if unused and not opened.inner:
        sheet.facts.remarks.append(f"left out: {listed(unused)}")
    return sheet


def _sparse(load: Callable[[str], Array], prefix: str, keys: list[str]) -> Any:
    """SciPy's own loader knows no prefix, such as the adj_ of the citation graphs."""
    from scipy import sparse

    layout = load("format").astype(str).item() if f"{prefix}format" in keys else "csr"
    data, shape = load("data"), tuple(load("shape").tolist())
    if layout == "coo":
        where = load("coords") if f"{prefix}coords" in keys else (load("row"), load("col"))
        return sparse.coo_array((data, tuple(where)), shape=shape)
    if layout not in ("csr", "csc"):
        raise ValueError(f"it is in the {layout} layout, and not CSR, CSC or COO")
    build = sparse.csr_array if layout == "csr" else sparse.csc_array
    return build((data, load("indices"), load("indptr")), shape=shape)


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
    for usual in map(headers.key, prefer):
        for key in keys:
            if headers.key(key) == usual:
                return key
    if len(keys) == 1:
        return keys[0]
    if not keys:
        raise InputError(f"{opened.name} is empty. Check that it was written in full.")
    raise InputError(
        f"{opened.name} holds {listed(keys)}. Name one, as in {opened.name}/{printable(keys[0])}."
    )
