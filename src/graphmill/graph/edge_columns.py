"""Decides which columns hold an edge's ends, weight, time and type, or asks.

It adds the rules for graphs to those of io/roles.py.
"""

import re
from collections import defaultdict
from collections.abc import Container, Sequence
from dataclasses import replace

from graphmill.base.errors import InputError, option, quote
from graphmill.io import headers, reader, roles
from graphmill.io.options import Field, Role

_SOURCE = "src from node1 sender citing follower"
_TARGET = "dst dest destination to node2 tgt trg receiver recipient cited followee"
_WEIGHT = "score count strength weights edge_weight w wt value rating similarity"
_TIME = "timestamp date datetime ts t unix_ts unix_time epoch created_at year"
ROLES = (
    Role("source", "id", f"{_SOURCE} start head subject u origin user visitor customer"),
    Role("target", "id", f"{_TARGET} end tail object v item movie product"),
    Role("weight", "float32", _WEIGHT, required=False),
    Role("time", "time", _TIME, required=False),
    Role("type", "id", "relation edge_type predicate rel relation_type etype", required=False),
    Role("source_type", "text", "src_type from_type head_type", required=False),
    Role("target_type", "text", "dst_type dest_type to_type tail_type", required=False),
)
# The ends' other names count only in pairs: a product beside a related one is no target.
_SURE_ROLES = (Role("source", "id", _SOURCE), Role("target", "id", _TARGET), *ROLES[2:])
_PERSON = re.compile("(user|customer|visitor|reviewer|member|author|actor)(id|idx|no)?")
_THING = re.compile("(item|movie|product|book|song|track|artist|game|paper)(id|idx|no)?")
_WEIGHTED = {"source": 0, "target": 1, "weight": 2}
_TYPE_LAST = {"source": 0, "target": 1, "type": 2}
_TYPE_BETWEEN = {"source": 0, "type": 1, "target": 2}


def choose_fields(
    table: reader.Source, guessing: bool, ends: roles.Places, edge_types: Container[str] = ()
) -> dict[str, Field]:
    """`guessing` is whether the caller has left the columns to us. `ends` are known already, and
    so are `edge_types`, from a model."""
    guessing = guessing and table.facts.shape_of_rows != "features"
    wanted: Sequence[Role] = ROLES
    found, names = {}, table.names or []
    if guessing and not table.facts.fixed_columns:
        _refuse_matrix_as_text(table)
        found = ends if names else _by_known_types(table, edge_types) or _triples(table)
    undated = [name for at, name in enumerate(names) if table.kinds[at] != "date"]
    if headers.role_names(undated, ROLES[:2]) < 2:
        wanted = _SURE_ROLES if guessing or headers.role_names(undated, ROLES[:2]) else ROLES
        if names and not headers.role_names(undated, _SURE_ROLES[:2]):
            wanted = _with_paired_names(table, wanted, guessing)
    fields = table.choose(wanted, found)
    if table.facts.shape:
        if [fields[end].position for end in ("source", "target")] != [0, 1]:
            raise InputError(f"{table.name} is a matrix. Leave out {option('columns')}.")
        if table.facts.pattern:
            fields.pop("weight", None)
    if guessing and not names:
        _refuse_more_numbers(table, {role: field.position for role, field in fields.items()})
    if len(lone := fields.keys() & {"source_type", "target_type"}) == 1:
        if not guessing:
            raise InputError(f"{option('columns')} must give both source_type and target_type.")
        del fields[lone.pop()]
    return fields


def stem_of(node_type: str) -> str:
    """How a header would name one node of the type."""
    return headers.key(node_type).removesuffix("s")


def roles_with(node_types: Sequence[str]) -> Sequence[Role]:
    """The roles by which to tell a header, where the node types may be names in it."""
    names = " ".join(map(stem_of, node_types))
    return [*(replace(end, names=f"{end.names} {names}") for end in ROLES[:2]), *ROLES[2:]]


def columns_of_types(table: reader.Source, node_types: Sequence[str]) -> dict[str, int]:
    """For each node type that one column is named after, such as `paper_id`, that column."""
    found = {}
    for kind in node_types:
        role = Role(stem_of(kind), "id", headers.key(kind))
        places = [at for at, name in enumerate(table.names or ()) if headers.rank(name, role)]
        if len(places) == 1 and role.name:
            found[kind] = places[0]
    return found


def named_node_types(table: reader.Source, source: int, target: int) -> tuple[str, ...]:
    """("user", "movie") for `userId,movieId`, where one id may be both a user and a movie."""
    if not table.names:
        return ()
    left, right = ({row[at] for row in table.sample} for at in (source, target))
    if not (table.kinds[source] == table.kinds[target] != "text" or left & right):
        return ()
    names = table.names[source], table.names[target]
    for step in (1, -1):
        one, other = names[::step]
        if not (person := _PERSON.fullmatch(headers.key(one))):
            continue
        if thing := _THING.fullmatch(headers.key(other)):
            return (person[1], thing[1])[::step]
        *stem, ending = headers.words(other) or [""]
        if (
            stem
            and ending in ("id", "code", "no", "number")
            and not any(map(headers.is_usual, stem))
        ):
            raise InputError(
                f"{table.name}: it is not clear whether {quote(one)} and {quote(other)} hold one "
                f"kind of node or two. For two, pass {option('bipartite', True)}; for one, "
                f"{option('bipartite', False)}."
            )
    return ()


def _with_paired_names(table: reader.Source, wanted: Sequence[Role], ask: bool) -> Sequence[Role]:
    """Two names that differ only in the role name the ends: `from_station` and `to_station`."""
    columns = roles.free_columns(table, {})
    by_stem: dict[str, roles.Places] = defaultdict(dict)
    for at, name in columns.items():
        if " " in name and roles.can_be_id(table, at, name):
            for word, stem in (name.split(" ", 1), name.rsplit(" ", 1)[::-1]):
                by_stem[stem] |= {end.name: at for end in ROLES[:2] if headers.rank(word, end)}
    pairs = [pair for stem, pair in by_stem.items() if len(pair) == 2 and stem != "type"]
    if len(pairs) > 1 and ask:
        readings = (roles.detect(table, wanted, pair) for pair in pairs)
        raise roles.unclear(table, "which are the source and the target", *readings)
    if not pairs:
        return wanted
    names = {end: columns[at].replace(" ", "") for end, at in pairs[0].items()}
    ends = [replace(end, names=f"{names[end.name]} {end.names}") for end in wanted[:2]]
    return [*ends, *wanted[2:]]


def _refuse_matrix_as_text(table: reader.Source) -> None:
    keys = [row[0] for row in table.sample]
    if table.names and table.width > 3 and len(keys) > 1 and table.names[1 : len(keys) + 1] == keys:
        raise InputError(
            f"{table.name} looks like an adjacency matrix with named rows and columns. "
            "Save it as one edge to a row, or as .npy, .npz or Matrix Market."
        )


def _refuse_more_numbers(table: reader.Source, found: roles.Places) -> None:
    spare = set(range(min(found.values()), table.width)) - {*found.values()}
    if numbers := sorted(at for at in spare if table.kinds[at] in ("integer", "number", "boolean")):
        timed = [] if "time" in found else [found | {"time": numbers[0]}]
        lists = f"; or, if each row lists a node's neighbours, pass {option('adjacency', True)}"
        raise roles.unclear(table, "what the numbers mean", *timed, found, other=lists)


def _by_known_types(table: reader.Source, edge_types: Container[str]) -> roles.Places:
    """The one of the second and third columns that mostly holds them."""
    fitting = [
        places
        for places in ((_TYPE_BETWEEN, _TYPE_LAST) if table.width >= 3 else ())
        if 2 * sum(row[places["type"]] in edge_types for row in table.sample) > len(table.sample)
    ]
    return fitting[0] if len(fitting) == 1 else {}


def _triples(table: reader.Source) -> roles.Places:
    """Finds the relation among three unnamed columns. It repeats, and is never a node."""
    if table.width < 3 or not table.sample:
        return {}
    kinds, rows = table.kinds[:3], len(table.sample)
    if kinds[1] == "boolean":  # between two ids, it can only be their relation
        kinds[1] = "text"
    first, second, third = ({row[at] for row in table.sample} for at in range(3))
    if kinds[2] == "text":
        if kinds[0] != "text" and kinds[1] == "text" and second & third:
            return {}  # pairs of names, after a row number
        last = _TYPE_LAST if 2 * len(third) <= max(rows, 8) else {}
        as_node = [(len(first & each), len(each)) for each in (second, third)]
        if kinds[1] == "text" and as_node[0] == as_node[1]:
            question = "whether the second or the third is the target"
            raise roles.unclear(table, question, _TYPE_BETWEEN, _TYPE_LAST)
        return _TYPE_BETWEEN if kinds[1] == "text" and as_node[1] > as_node[0] else last
    if kinds == ["integer", "text", "integer"]:
        return _TYPE_BETWEEN if len(second) <= len(third) and (first & third or rows < 50) else {}
    # Numbered types are few, and start at 0, which is a rare weight.
    has_types = len(third) > 2 * len(second) or ("0" in third and len(third) > 2)
    if kinds == ["integer"] * 3 and table.width == 3 and rows >= 50 and has_types:
        question = "whether these are weighted edges or numbered triples"
        raise roles.unclear(table, question, _WEIGHTED, _TYPE_BETWEEN, _TYPE_LAST)
    return {}
