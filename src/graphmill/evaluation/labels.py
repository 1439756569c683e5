"""Reads nodes' labels, in the forms that data sets come in, and matches them to a model's rows."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from graphmill.base.arrays import Array
from graphmill.base.errors import InputError, option
from graphmill.base.messages import counted
from graphmill.base.settings import setting
from graphmill.ids.id_map import IdMap, is_one_id
from graphmill.ids.matching import are_trained, check_matched, rows_of
from graphmill.io import headers, reader, roles
from graphmill.io.options import Field, ReadOptions, Role
from graphmill.io.vector_files import as_text

_ID = Role("id", "id", "node vertex paper user item movie word name")
_LABEL = Role("label", "text", "labels class category group community genres genre topic subject")
_USUAL_NAMES = ("labels", "label", "node_labels", "node-label", "group-edges", "group", "y", "gnd")
_NUMERIC = ("integer", "number", "empty")


@dataclass(frozen=True, kw_only=True, eq=False)
class LabelReadOptions(ReadOptions):
    label_lists: bool | None = setting(
        None, "Whether each line of the label file is an id and then all of its labels."
    )
    node_type: str | None = setting(None, "The type of the labelled nodes, if there are several.")


@dataclass(frozen=True, eq=False)
class Labels:
    # The model's rows that have a label, in order.
    rows: Array
    # Sparse booleans, with a row for each of `rows` and a column for each of `names`.
    membership: Any
    names: list[str]


def read_labels(
    source: Any, id_map: IdMap, reading: LabelReadOptions, trained: Array | None = None
) -> Labels:
    from scipy import sparse

    with reader.open_source(
        _as_table(source),
        reading,
        (_ID, _LABEL),
        lists=reading.label_lists,
        lists_option="label_lists",
        prefer=_USUAL_NAMES,
    ) as table:
        ids, labels, count = _read_pairs(table, reading)
    if count is not None:
        ids = ids + _first_id(table, count, id_map, reading.node_type)
    ids, labels = _one_label_each(ids, labels)
    (nodes, (node_of,)), (classes, (class_of,)) = IdMap.of(ids), IdMap.of(labels)
    table.say(f"{counted(len(nodes), 'labelled node')}, {counted(len(classes), 'label')}")
    row_of = rows_of(id_map, nodes.to_arrow(), reading.node_type)
    unknown = nodes.to_arrow().take(np.flatnonzero(row_of < 0)[:1])
    if count is None:
        _refuse_shifted(nodes, id_map, table.name)
    check_matched(row_of >= 0, unknown, id_map, table.name, "labelled nodes")
    found = np.flatnonzero(row_of >= 0)
    row_of[found[~are_trained(row_of[found], trained, id_map, table.name, "labelled nodes")]] = -1
    is_known = row_of[node_of] >= 0
    rows, at_row = np.unique(row_of[node_of][is_known], return_inverse=True)
    used, at_class = np.unique(class_of[is_known], return_inverse=True)
    membership = sparse.csr_array((np.ones(len(at_row), bool), (at_row, at_class)))
    return Labels(rows, membership, [str(name) for name in classes.take(used)])


def _as_table(source: Any) -> Any:
    """Python's ways to hold labels, in forms that the reader takes."""
    if hasattr(source, "to_dict") and getattr(source, "ndim", None) == 1:
        return {"id": source.index.to_numpy(), "label": source.array}
    if isinstance(source, Mapping) and not _has_columns(source):
        lists = {id: [own] if _is_one_label(own) else own for id, own in source.items()}
        pairs = [(id, label) for id, own in lists.items() for label in own]
        return {"id": [id for id, _ in pairs], "label": [label for _, label in pairs]}
    if isinstance(source, list | tuple) and all(map(_is_one_label, source)):
        return {"label": list(source)}
    return source


def _is_one_label(value: Any) -> bool:
    return value is None or is_one_id(value)


def _has_columns(source: Mapping[Any, Any]) -> bool:
    """Whether its keys name columns, not nodes. A node or a word may be called "group" too."""
    names_a_label = any(headers.rank(str(key), _LABEL) for key in source)
    return names_a_label and not any(map(_is_one_label, source.values()))


def _read_pairs(table: reader.Source, reading: LabelReadOptions) -> tuple[Any, Any, int | None]:
    """Ids and labels. Where rows have no ids, their positions instead, and the number of rows."""
    if table.facts.shape:
        found = table.read(
            {"id": Field(0, "id"), "label": Field(1, "id"), "value": Field(2, "float32")}
        )
        is_set = found["value"] > 0
        positions = found["id"][is_set] - table.facts.first_index
        return positions, found["label"][is_set], table.facts.shape[0]
    if table.width == 1:
        found = table.read({"label": Field(0, "text", missing=True)})
        return np.arange(len(found)), found["label"], len(found)
    if reading.columns is None and (first := _first_indicator(table)) is not None:
        return _read_indicators(table, first)
    fields = table.choose((_ID, _LABEL), {} if reading.columns else _evident_columns(table))
    found = table.read(fields | {"label": Field(fields["label"].position, "text", missing=True)})
    return found["id"], found["label"], None


def _label_columns(table: reader.Source) -> list[int]:
    """The columns whose names suit a label, best first."""
    ranks = [(headers.rank(name, _LABEL), at) for at, name in enumerate(table.names or ())]
    return [at for _, at in sorted((rank, at) for rank, at in ranks if rank)]


def _first_indicator(table: reader.Source) -> int | None:
    """Where the columns begin, if there is one of 0 and 1 for each class."""
    has_ids = table.facts.is_text or bool(table.names)
    if has_ids and (not table.names or table.width < 3 or _label_columns(table)):
        return None
    values = {cell for row in table.sample for cell in row[has_ids:]}
    return int(has_ids) if values <= {"0", "1", "0.0", "1.0", "True", "False"} else None


def _read_indicators(table: reader.Source, first: int) -> tuple[Any, Any, int | None]:
    columns = range(first, table.width)
    fields = {str(at): Field(at, "float32") for at in columns}
    found = table.read(fields | ({"id": Field(0, "id")} if first else {}))
    members = [np.flatnonzero(found[name] > 0) for name in fields]
    names = as_text(np.array([table.names[at] if table.names else str(at) for at in columns]))
    labels = names.take(np.repeat(np.arange(len(members)), list(map(len, members))))
    positions = np.concatenate(members)
    return (found["id"].take(positions), labels, None) if first else (positions, labels, len(found))


def _evident_columns(table: reader.Source) -> dict[str, int]:
    """In a table of more than two columns, a guess by position would too often be wrong."""
    if named := _label_columns(table):
        # Gephi's "Label" is a display name: one that never repeats is no class.
        repeating = [
            at for at in named if len({row[at] for row in table.sample}) < len(table.sample)
        ]
        if repeating or table.width == 2 or len(table.sample) < 4:
            return {"label": (repeating or named)[0]}
    filled = [at for at, kind in enumerate(table.kinds) if kind != "empty"]
    if len(filled) <= 2:
        return {}
    *between, last = (table.kinds[at] for at in filled[1:])
    if last in ("text", "boolean") and all(kind in _NUMERIC for kind in between):
        return {"id": filled[0], "label": filled[-1]}
    readings = ({"id": filled[0], "label": at} for at in reversed(filled[1:]))
    lists = f"; or, if all after the id are labels, pass {option('label_lists', True)}"
    raise roles.unclear(table, "which is the label", *readings, other=lists)


def _first_id(table: reader.Source, count: int, id_map: IdMap, node_type: str | None) -> int:
    """The id of the first row of labels that come without ids."""
    has_zero, has_one, has_last = (rows_of(id_map, [0, 1, count], node_type) >= 0).tolist()
    if id_map.is_text or not (has_zero or has_one):
        raise InputError(
            f"{table.name} has no ids, and the model's are not numbers from 0 or 1, so the two "
            f"cannot be matched. Give an id with each label."
        )
    start, stop = (0, len(id_map)) if node_type is None else id_map.bounds(node_type)
    if count < stop - start:
        raise InputError(
            f"{table.name} has no ids, so it needs a row for each node, but it has {count:,} rows "
            f"for {stop - start:,} nodes. Give an id with each label."
        )
    return int(not has_zero and (has_last or table.facts.first_index == 1))


def _one_label_each(ids: Any, labels: Any) -> tuple[Any, Any]:
    """Parts `Action|Comedy`, and drops the rows whose label is empty."""
    import pyarrow.compute as pc

    lists = pc.split_pattern(as_text(labels), "|")
    labels = pc.utf8_trim_whitespace(lists.flatten())
    is_filled = pc.not_equal(labels, "")
    owners = pc.list_parent_indices(lists).filter(is_filled).to_numpy()
    return ids.take(owners), labels.filter(is_filled)


def _refuse_shifted(nodes: IdMap, id_map: IdMap, name: str) -> None:
    """All but one id would match, and every label would go to the wrong node."""
    if nodes.is_text or id_map.is_text or id_map.spaces or len(nodes) < 2:
        return
    (first, last), ours = nodes.take([0, len(nodes) - 1]), id_map.take([0, len(id_map) - 1])
    if {first, ours[0]} == {0, 1} and last - first == ours[1] - ours[0]:
        raise InputError(
            f"The ids in {name} count from {first}, and the model's ids from {ours[0]}, so every "
            "label would go to the wrong node. Number the labels as the graph was; or if they are "
            f"right, remove the id {last if first else first}, which has no vector."
        )
