"""What a look at a file of training edges settles, before it is read as a graph."""

from typing import Any

from graphmill.base import arrow
from graphmill.base.errors import InputError, option, quote
from graphmill.base.messages import log
from graphmill.graph.join import JoinOptions
from graphmill.graph.marks import refuse_marked_rows
from graphmill.graph.read import can_be_read_twice
from graphmill.graph.stream import EdgeStream, open_edges
from graphmill.ids.id_map import IdMap
from graphmill.links.model import LinkModel

_ENDS = ("source", "target")


def options_for_links(
    source: Any, options: dict[str, Any], older: LinkModel | None, threads: int | None
) -> dict[str, Any]:
    """Further options for `read_graph`. Only a source that can be read twice is looked at."""
    if not can_be_read_twice(source):
        return {}
    reading, known = JoinOptions(**options), older.index.numbers if older else {}
    # A stream can be read once, and each of the two checks may read it through.
    with open_edges(
        source, reading, threads, node_types=reading.node_types(), edge_types=known
    ) as stream:
        refuse_marked_rows(stream, by_name=reading.columns is None, by_weight=True)
    if reading.joins(source):
        return {}
    with open_edges(source, reading, threads, edge_types=known) as stream:
        found: dict[str, Any] = {}
        if known and "type" in stream.fields and not (stream.table.names or reading.columns):
            # The older model's types have told which column is which.
            found["columns"] = ",".join(f"{x}={at.position + 1}" for x, at in stream.fields.items())
        if reading.bipartite is None and not (stream.sides or stream.has_node_types):
            if older and tuple(older.node_types) == _ENDS:
                _refuse_crossed_sides(stream, older.id_map)
                found["bipartite"] = True
            elif not older and "type" not in stream.fields and _share_no_id(stream):
                log.info(
                    "The two columns share no id, so the graph is taken as bipartite. "
                    f"{option('bipartite', False)} says otherwise."
                )
                found["bipartite"] = True
    return found


def _distinct_ids(stream: EdgeStream) -> list[Any]:
    """Of the sources and of the targets, as text. Memory follows the ids, not the rows."""
    import pyarrow as pa

    def merged(parts: list[Any]) -> Any:
        return pa.chunked_array(parts, pa.large_string()).unique()

    found: tuple[list[Any], list[Any]] = ([], [])
    for batch in stream.batches():
        for end, parts in zip(_ENDS, found, strict=True):
            parts.append(arrow.whole(arrow.as_text(batch[end])).unique())
            if sum(map(len, parts)) > 2 * len(parts[0]):
                parts[:] = [merged(parts)]
    return list(map(merged, found))


def _common(one: Any, other: Any) -> Any:
    import pyarrow.compute as pc

    return one.filter(pc.is_in(one, value_set=other))


def _share_no_id(stream: EdgeStream) -> bool:
    table, fields = stream.table, stream.fields
    if table.facts.fixed_columns or table.facts.shape or table.facts.shape_of_rows != "table":
        return False
    left, right = ({row[fields[end].position] for row in table.sample} for end in _ENDS)
    return not left & right and not len(_common(*_distinct_ids(stream)))


def _refuse_crossed_sides(stream: EdgeStream, older: IdMap) -> None:
    """Where the older sides share no id, one in the other column would become a second node."""
    known = arrow.whole(arrow.as_text(older.to_arrow()))
    sides = [known[slice(*older.bounds(end))] for end in _ENDS]
    if len(_common(*sides)):
        return
    for end, ids, others in zip(_ENDS, _distinct_ids(stream), sides[::-1], strict=True):
        if len(crossed := _common(ids, others)):
            raise InputError(
                f"{stream.table.name}: {quote(crossed[0].as_py())} is a {end}, but the model given "
                f"as {option('init')} is bipartite, and has it on the other side. Swap the ids of "
                f"such rows; or, if it is another node, pass {option('bipartite', True)}."
            )
