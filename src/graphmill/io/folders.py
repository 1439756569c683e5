"""Picks the parts of one table from a folder or an archive, and names whatever it leaves out.

Each rule narrows what the one before has left:

    Among the files                        Kept
    Folders that graphmill saved           The rest
    OGB's or KONECT's layout               The edges
    A usual name, such as edges            Those of that name, with any number: edges_2.csv
    Training files beside test files       The training files

What remains is read, unless `_are_one_table` doubts it. docs/files.md has the same table.
"""

import contextlib
import re
from collections.abc import Sequence
from pathlib import PurePosixPath

from graphmill.base.arrays import Array
from graphmill.base.errors import InputError, printable
from graphmill.io import headers
from graphmill.io.options import MAX_DECLARED_SIZE, SourceInfo
from graphmill.io.parts import FilePart, listed, open_part
from graphmill.store import MANIFEST

# The short words do not count as a Hive folder's value: country=TR.
_TRAINING = re.compile(r"(?i)(?<![a-z])(train(ing)?|(?<!=)(base|tr))(?![a-z])")
_HELD_OUT = re.compile(r"(?i)(?<![a-z])(test|valid|holdout|qualif|probe|(?<!=)(te|val|dev)\b)")
# Names of what describes a table, and of what may repeat its rows.
_BESIDE = re.compile(
    _HELD_OUT.pattern + r"|node|vert|label|feat|meta|group|genome|\b(user|item|movie|tag|link)s\b"
)
_COPY = re.compile(r"(?i)\(\d+\)|(?<![a-z])(copy|old|bak|backup|all|full|merged|sample)(?![a-z])")
_COUNTS = re.compile(r"num-(node|edge)-list")  # OGB's, which hold no rows


def _name(path: str) -> str:
    return re.sub(r"(?i)\.(gz|bz2|xz|zst|lz4)$", "", PurePosixPath(path).name)


def _stem(path: str) -> str:
    return _name(path).partition(".")[0]


def _family(name: str) -> str:
    """What the names of one table's parts share: all but a number, a UUID or split's letters."""
    name = re.sub(r"[0-9a-f]{8}[0-9a-f-]*|\d+", "", name.lower())
    return re.sub(r"(?<![a-z])(part|[a-z]{1,2})(?![a-z])|[-_ ]", "", name)


def _extension(path: str) -> str:
    return "".join(re.findall(r"\.[a-z]{3,}$", _name(path).lower()))


def _with_usual_name(paths: list[str], prefer: Sequence[str]) -> list[str]:
    keys = {path: re.sub("[-_ ]", "", _stem(path).lower()) for path in paths}
    for usual in (headers.key(name) for name in prefer if len(name) > 1):  # a.csv may be a part
        numbered = re.compile(rf"{usual}(part)?\d*(of\d+)?")
        if named := [path for path in paths if numbered.fullmatch(keys[path])]:
            return named
    return paths


def _for_training(paths: list[str]) -> list[str]:
    training = [path for path in paths if _TRAINING.search(path)]
    held_out = any(_HELD_OUT.search(path) for path in {*paths} - {*training})
    return training if training and held_out else paths


def _are_one_table(paths: list[str]) -> bool:
    """Not folds such as u1.base and u2.base, nor of several formats, nor named as other things."""
    folds = {path[: found.start()] for path in paths if (found := _TRAINING.search(path))}
    if len(folds) > 1 or len(set(map(_extension, paths))) > 1:
        return False
    names = list(map(_name, paths))
    is_odd = any(_BESIDE.search(name) or _COPY.search(name) for name in names)
    return not is_odd or len(set(map(_family, names))) == 1


def declared_nodes(name: str, counts: Sequence[str] | Array) -> int:
    """From OGB's list, which has a count for each graph."""
    if len(counts) != 1:
        raise InputError(f"{name} does not declare exactly one graph. Name a file of one's edges.")
    if not re.fullmatch("[0-9]{1,18}", count := str(counts[0])) or int(count) > MAX_DECLARED_SIZE:
        raise InputError(
            f"{name} declares {printable(count)} nodes, but that must be a whole number, and the "
            f"limit is {MAX_DECLARED_SIZE:,}. Fix that file."
        )
    return int(count)


class Picker:
    """`prefer` are the usual names of the file that the caller wants, best first."""

    def __init__(self, prefer: Sequence[str]) -> None:
        self.prefer = prefer
        # What the files' names tell.
        self._found = SourceInfo("folder")

    def choose(self, name: str, parts: dict[str, FilePart]) -> list[FilePart]:
        if MANIFEST in parts:
            raise InputError(f"{name} was saved by graphmill, and is no table. Name a data file.")
        saves = tuple(path.removesuffix(MANIFEST) for path in parts if _name(path) == MANIFEST)
        if not (data := [path for path in parts if not path.startswith(saves)]):
            raise InputError(
                f"{name} holds only folders that graphmill saved. "
                f"Name one, as in {name}/{printable(saves[0][:-1])}."
            )
        known = self._of_known_layout(name, parts)
        paths = known or _for_training(_with_usual_name(data, self.prefer))
        if not _are_one_table(paths):
            raise InputError(
                f"{name} holds {listed(paths)}, which do not look like parts of one table. "
                f"Name one, as in {name}/{printable(paths[0])}, or several with a pattern."
            )
        if left_out := sorted(path for path in {*data} - {*paths} if not _COUNTS.search(path)):
            alike = [path for path in left_out if _extension(path) == _extension(paths[0])]
            likely = [path for path in alike if not _BESIDE.search(path)]
            notes = self._found.doubts if likely and not known else self._found.remarks
            notes.append(f"left out: {listed(dict.fromkeys(likely + left_out))}")
        return [parts[path] for path in paths]

    def add_to(self, facts: SourceInfo) -> None:
        facts.remarks += self._found.remarks
        facts.doubts += self._found.doubts
        if self._found.nodes is not None:
            facts.format, facts.nodes = "OGB", self._found.nodes

    def _of_known_layout(self, name: str, parts: dict[str, FilePart]) -> list[str]:
        stems = {path: _stem(path) for path in parts}
        if {"out", "meta"} <= {*stems.values()} <= {"out", "meta", "ent", "rel"}:  # KONECT
            return [path for path in parts if stems[path] == "out"]
        if {"num-node-dict", "num_nodes_dict"} & {*stems.values()}:
            raise InputError(f"{name} holds several relations. Name the file of one's edges.")
        if "edge" not in self.prefer:
            return []
        counts = [path for path in parts if stems[path] == "num-node-list"]
        edges = [path for path in parts if _name(path) == "edge.csv"]
        if not (counts and edges):  # the binary layout declares its nodes itself
            return [path for path in parts if parts[path].path.match("raw/data.npz")]
        sizes: list[str] = []
        for path in counts:
            with contextlib.closing(open_part(parts[path])) as files:
                sizes += next(files).stream.read(1 << 10).decode(errors="replace").split()
        self._found.nodes = declared_nodes(f"{name}/{printable(counts[0])}", sizes)
        return edges
