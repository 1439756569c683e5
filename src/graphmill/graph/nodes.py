"""`NodeTable`: what users see of one node type, and their way back to their own ids."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from graphmill.base import arrow
from graphmill.base.arrays import Array, as_array
from graphmill.base.errors import InputError, quote
from graphmill.base.messages import counted
from graphmill.graph import node_labels
from graphmill.graph.node_attributes import as_list, feature_columns, label_columns
from graphmill.graph.node_columns import NodeColumns
from graphmill.graph.node_features import NodeFeatures
from graphmill.ids.id_map import IdMap
from graphmill.io import output


class NodeTable:
    """The nodes of one type, from `graph.nodes()`: a row for each, in the graph's index order.

    >>> people = {"id": ["bob", "ann"], "age": [41, 29], "team": ["red", "blue"]}
    >>> nodes = gm.read_graph([("ann", "bob")], nodes=people).nodes()
    >>> nodes.ids.tolist(), nodes["age"].tolist()
    (['ann', 'bob'], [29.0, 41.0])
    >>> nodes.classes("team")[nodes.labels("team")].tolist()
    ['blue', 'red']
    """

    def __init__(self, ids: IdMap, table: NodeColumns) -> None:
        self._ids, self._table = ids, table

    def __len__(self) -> int:
        return len(self._ids)

    @property
    def ids(self) -> Array:
        """Each node's id as the input wrote it."""
        return self._ids.array

    def index_of(self, ids: Any) -> Any:
        """The row of one id, or of many. Rows count within this type, as PyG's indices do."""
        return self._ids.index_of(ids, None, "node")

    @property
    def columns(self) -> dict[str, str]:
        """Each column's kind, by its name: number, date, vector, text or tags."""
        return {name: column.kind for name, column in self._table.columns.items()}

    def __getitem__(self, name: str | int) -> Array:
        """A column's values. A gap is NaN, NaT or empty text."""
        column = self._table.column(name)
        values = self._table.values(column)
        if column.kind == "date":
            return values.astype("timedelta64[ns]") + np.datetime64(0, "ns")
        return values if column.names is None else np.append(IdMap(column.names).array, "")[values]

    def features(self, x: Any = None, *, y: Any = None, standardize: bool = False) -> Array:
        """The float32 matrix that `graph.to_pyg` would give as `x`."""
        for name in as_list(y):
            self._table.column(name)
        labels = label_columns(self._table, y)
        (columns,) = feature_columns({None: self._table}, x, {None: labels}).values()
        if not columns:
            raise InputError("These nodes have no features. Name some of their columns with x=.")
        return NodeFeatures(self._table, columns, standardize).whole()

    def labels(self, y: Any) -> Array:
        """What `graph.to_pyg` would give as `y`: class numbers, with -1 for a gap, or amounts."""
        return self._encoded(y)[0]

    def classes(self, y: Any) -> Array:
        """The name of each class number of a label."""
        if (names := self._encoded(y)[1]) is None:
            raise InputError(f"{quote(y)} holds amounts, not classes. Use its values as they are.")
        return names

    def _encoded(self, y: Any) -> tuple[Array, Array | None]:
        columns = [self._table.column(name) for name in as_list(y) or [y]]
        return node_labels.encoded(self._table, columns)

    def to_arrow(self, results: Mapping[str, Any]) -> Any:
        """An Arrow table of the ids, then of `results`: arrays or tensors with a row per node.
        A matrix gives the columns name_0, name_1 and so on."""
        import pyarrow as pa

        if not isinstance(results, Mapping) or "id" in results:
            raise InputError('Give each result a name other than "id", as in {"score": scores}.')
        columns = {"id": self._ids.to_arrow()}
        for name, given in results.items():
            values = as_array(given, name)
            if values.ndim not in (1, 2) or len(values) != len(self):
                raise InputError(
                    f"{quote(name)} has shape {values.shape}, but must have a value or a row for "
                    f"each of the {len(self):,} nodes."
                )
            if values.ndim == 1:
                columns[name] = _as_column(values)
            else:
                columns |= {f"{name}_{at}": _as_column(each) for at, each in enumerate(values.T)}
        return pa.table(columns)

    def write(self, path: output.File, results: Mapping[str, Any]) -> None:
        """Writes `to_arrow(results)` as CSV, TSV or Parquet, by the path's ending."""
        output.write_table(path, self.to_arrow(results))

    def __repr__(self) -> str:
        return f"<NodeTable: {counted(len(self), 'node')}, {counted(len(self.columns), 'column')}>"


def _as_column(values: Array) -> Any:
    import pyarrow as pa

    if values.dtype.kind in "biuf":
        return arrow.from_numbers(values)
    return pa.array(values if values.dtype.kind == "M" else values.tolist())
