"""Reads arrays and matrices, in memory or from .npy, .npz and .mat files, and NetworkX graphs."""

import contextlib
import math
import zipfile
from collections.abc import Callable, Iterator, Mapping, MappingView, Sequence, Set
from typing import IO, Any

import numpy as np

from graphmill.base.arrays import Array, as_array, check_fits
from graphmill.base.errors import InputError, printable, quote
from graphmill.io import headers
from graphmill.io.columnar import ColumnSheet, library_faults, written
from graphmill.io.options import MAX_COLUMNS, MAX_DECLARED_SIZE, Role, SourceInfo
from graphmill.io.parts import Opened, listed
from graphmill.io.tables import of_columns

# Rows of pairs have at most a weight and a time beside them.
_WIDEST_PAIRS = 4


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
    facts = SourceInfo(f"{rows:,} x {width:,} array")
    if sum(role.required and role.kind == "id" for role in roles) >= 2:
        if rows == width > 2 and array.dtype.kind in "biuf":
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
    if array.shape[1] > MAX_COLUMNS:
        raise InputError(f"{name} has {width:,} columns, and the limit is {MAX_COLUMNS:,}.")
    return of_columns(name, None, list(array.T), facts)


def of_object(source: Any, roles: Sequence[Role]) -> ColumnSheet | None:
    if hasattr(source, "tocoo"):
        return of_sparse("the matrix", source)
    if all(hasattr(source, name) for name in ("is_directed", "adj", "edges")):
        return _of_networkx(source)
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


def _of_networkx(graph: Any) -> ColumnSheet:
    edges = list(graph.edges(data=True))
    nodes = {node: written(node) for node in graph}
    if len(set(nodes.values())) < len(nodes):
        raise InputError(
            'The graph has nodes that are written alike, like 1 and "1". Relabel them.'
        )
    columns: dict[str, list[Any]] = {
        end: [nodes[edge[at]] for edge in edges] for at, end in enumerate(("source", "target"))
    }
    for key in ("weight", "time", "timestamp", "type"):
        if any(key in data for _, _, data in edges):
            columns[key] = [data.get(key, 1 if key == "weight" else None) for _, _, data in edges]
    facts = SourceInfo(
        "NetworkX", graph.is_directed(), nodes=list(nodes.values()), fixed_columns=True
    )
    return of_columns("the graph", list(columns), list(columns.values()), facts)


def read_npy(name: str, file: IO[bytes], size: int, mapped: bool = False) -> Array:
    """Checks the header against the file's size first. It never unpickles."""
    with library_faults(name, "a NumPy array"):
        formats = np.lib.format
        short = formats.read_magic(file) == (1, 0)
        read_header = formats.read_array_header_1_0 if short else formats.read_array_header_2_0
        shape, fortran, dtype = read_header(file)
        if dtype.hasobject:
            raise InputError(
                f"{name} holds pickled Python objects, which are not safe to load. "
                "Save it with a numeric or a string dtype."
            )
        declared, start = math.prod(shape) * dtype.itemsize, file.tell()
        if min(shape, default=0) < 0 or not dtype.itemsize or declared > size - start:
            raise InputError(
                f"{name} is cut short: it declares {declared:,} bytes of shape {shape}, but holds "
                f"{size - start:,}. Fetch or make it again."
            )
        order: Any = "F" if fortran else "C"
        if mapped and declared:
            with contextlib.suppress(OSError):  # a file in memory cannot be mapped
                return np.asarray(np.memmap(file, dtype, "r", start, shape, order))
            file.seek(start)
        check_fits(declared, name, "Save it as a .npy or Parquet file, which is read in pieces.")
        return np.frombuffer(file.read(declared), dtype).reshape(shape, order=order)


def of_npy(opened: Opened, roles: Sequence[Role]) -> ColumnSheet:
    file = opened.seekable()
    size = file.seek(0, 2)
    file.seek(0)
    return of_array(opened.name, read_npy(opened.name, file, size, mapped=True), roles)


def of_npz(opened: Opened, roles: Sequence[Role], prefer: Sequence[str]) -> ColumnSheet:
    archive = opened.stack.enter_context(zipfile.ZipFile(opened.seekable()))
    members = {each.filename.removesuffix(".npy"): each for each in archive.infolist()}

    def load(key: str) -> Array:
        name = f"{opened.name}/{printable(key)}"
        with library_faults(name, "a NumPy array"), archive.open(members[key]) as file:
            return read_npy(name, file, members[key].file_size)

    for prefix in [f"{opened.inner}_"] if opened.inner else ["", "adj_", "adj_matrix."]:
        if {f"{prefix}data", f"{prefix}shape"} <= members.keys():
            with library_faults(opened.name, "a sparse matrix"):
                return of_sparse(opened.name, _sparse(load, prefix, members))
    required = [role for role in roles if role.required]
    by_name = all(any(headers.rank(key, role) for key in members) for role in required)
    if not opened.inner and len(required) > 1 and by_name:
        arrays = {key: load(key) for key in members}
        rows = next(arrays[key].shape for key in members if headers.rank(key, required[0]))
        columns = {key: array for key, array in arrays.items() if array.shape == rows}
        return of_columns(opened.name, list(columns), list(columns.values()), SourceInfo("arrays"))
    key = pick(opened, list(members), prefer)
    return of_array(f"{opened.name}/{printable(key)}", load(key), roles)


def _sparse(load: Callable[[str], Array], prefix: str, members: dict[str, Any]) -> Any:
    from scipy import sparse

    def part(key: str) -> Array:
        return load(prefix + key)

    format = written(part("format").item()) if f"{prefix}format" in members else "csr"
    shape = tuple(part("shape").tolist())
    if format == "coo":
        where = part("coords") if f"{prefix}coords" in members else (part("row"), part("col"))
        return sparse.coo_array((part("data"), tuple(where)), shape=shape)
    if format not in ("csr", "csc"):
        raise ValueError(f"it is in the {format} layout, and not CSR, CSC or COO")
    build = sparse.csr_array if format == "csr" else sparse.csc_array
    return build((part("data"), part("indices"), part("indptr")), shape=shape)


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
