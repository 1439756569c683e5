"""Decides which columns hold an edge's ends, weight, time and type, or says why it cannot."""

import re

from graphmill.base.errors import InputError, option
from graphmill.io import headers, reader, roles
from graphmill.io.options import Field, Role

# The later names of the ends count only in pairs: a product beside a related one is no target.
_SOURCE = "src from node1 sender citing follower", "start head subject u origin user"
_TARGET = (
    "dst dest destination to node2 tgt trg receiver recipient cited followee",
    "end tail object v item movie product",
)
ROLES = (
    Role("source", "id", " ".join(_SOURCE)),
    Role("target", "id", " ".join(_TARGET)),
    Role(
        "weight",
        "float32",
        "score count strength weights edge_weight w wt value rating similarity",
        required=False,
    ),
    Role(
        "time",
        "time",
        "timestamp date datetime ts t unix_ts unix_time epoch created_at year",
        required=False,
    ),
    Role("type", "id", "relation edge_type predicate rel relation_type etype", required=False),
)
_COMPACT_DATE = re.compile(r"(19|20)\d\d(0[1-9]|1[0-2])(0[1-9]|[12]\d|3[01])")


def choose_fields(table: reader.Source, guessing: bool) -> dict[str, Field]:
    """`guessing` is whether the caller has left the columns to us."""
    guessing = guessing and table.facts.format != "libSVM"
    found: dict[str, int] = {}
    if guessing and not table.facts.fixed_columns:
        _refuse_matrix_as_text(table)
        found = {} if table.names else _triples(table)
    wanted = ROLES
    names = [name for at, name in enumerate(table.names or ()) if table.kinds[at] != "date"]
    if guessing and headers.role_names(names, ROLES[:2]) < 2:
        wanted = (Role("source", "id", _SOURCE[0]), Role("target", "id", _TARGET[0]), *ROLES[2:])
    fields = table.choose(wanted, found)
    if table.facts.shape:
        if [fields[end].position for end in ("source", "target")] != [0, 1]:
            raise InputError(f"{table.name} is a matrix. Leave out {option('columns')}.")
        if table.facts.pattern:
            fields.pop("weight", None)
    if guessing and not table.names:
        _refuse_more_numbers(table, fields)
        if table.width == 3 and "weight" in fields and table.kinds[2] == "integer":
            _remark_on_whole_weights(table)
    return fields


def _remark_on_whole_weights(table: reader.Source) -> None:
    """Numbered triples, and dates such as 20240131, look just like weighted edges."""
    second, third = ({row[at] for row in table.sample} for at in (1, 2))
    if all(map(_COMPACT_DATE.fullmatch, third)):
        other, meaning, likely = "source,target,time", "a date", True
    elif table.kinds[:2] != ["integer", "integer"]:
        return
    elif len(table.sample) >= 50 and len(third) > 2 * len(second):
        other, meaning, likely = "source,type,target", "the target of a triple", True
    else:  # types are numbered from 0, which is a rare weight
        other, meaning, likely = "source,target,type", "a type", "0" in third and len(third) > 2
    remark = f"column 3 is read as a weight (if it is {meaning}, pass {option('columns', other)}"
    if likely:
        table.facts.doubts.append(f"{remark}; if not, {option('columns', 'source,target,weight')})")
    else:
        table.facts.remarks.append(f"{remark})")


def _refuse_matrix_as_text(table: reader.Source) -> None:
    keys = [row[0] for row in table.sample]
    if table.names and table.width > 3 and len(keys) > 1 and table.names[1 : len(keys) + 1] == keys:
        raise InputError(
            f"{table.name} looks like an adjacency matrix with named rows and columns. "
            "Save it as one edge to a row, or as .npy, .npz or Matrix Market."
        )


def _unclear(table: reader.Source, question: str, example: str, other: str = "") -> InputError:
    return InputError(
        f"{table.name} has no header and {roles.shown(table)}, so it is not clear {question}. "
        f"Say which column is which, as in {option('columns', example)}{other}."
    )


def _refuse_more_numbers(table: reader.Source, fields: dict[str, Field]) -> None:
    used = {field.position for field in fields.values()}
    spare = [kind for at, kind in enumerate(table.kinds) if at not in used and at > min(used)]
    if {"integer", "number"} & set(spare):
        lists = f"; or, if each row lists a node's neighbours, pass {option('adjacency', True)}"
        raise _unclear(table, "what the numbers mean", "source,target,weight,time", lists)


def _triples(table: reader.Source) -> dict[str, int]:
    """Finds the relation among three unnamed columns. It repeats, and is never a node."""
    if table.width < 3 or not table.sample:
        return {}
    kinds, rows = table.kinds, len(table.sample)
    first, second, third = ({row[at] for row in table.sample} for at in range(3))
    middle, last = {"source": 0, "type": 1, "target": 2}, {"source": 0, "target": 1, "type": 2}
    question = "whether the second or the third is the target", "source,type,target"
    if kinds[2] == "text":
        if kinds[0] != "text" and kinds[1] == "text" and second & third:
            return {}  # pairs of names, after a row number
        if 2 * len(third) > max(rows, 8):
            last = {}  # too varied for a type
        if kinds[1] != "text":
            return last
        ranks = [(len(first & each), len(each)) for each in (second, third)]
        if ranks[0] == ranks[1]:
            raise _unclear(table, *question)
        return middle if ranks[1] > ranks[0] else last
    if kinds[0] != kinds[2] or kinds[2] != "integer":
        return {}
    if kinds[1] == "text":
        return middle if len(second) <= len(third) and (first & third or rows < 50) else {}
    if kinds[1] == "integer" and rows >= 50 and 5 * len(second) <= min(len(first), len(third)):
        digits = [max(map(len, each)) for each in (first, second, third)]
        if digits[0] == digits[2] > digits[1]:
            raise _unclear(table, *question)
    return {}
