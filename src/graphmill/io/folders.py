"""Picks the files to read from a folder or an archive: the parts of one table, and nothing else."""

import contextlib
import re
from collections.abc import Sequence
from pathlib import PurePosixPath

from graphmill.base.errors import InputError, printable
from graphmill.io import headers
from graphmill.io.options import MAX_DECLARED_SIZE, SourceInfo
from graphmill.io.parts import FilePart, listed, unpacked
from graphmill.store import MANIFEST

_HELD_OUT = {"test", "valid", "validation", "val", "dev", "holdout", "te", "probe", "qualifying"}
_BESIDE = re.compile(r"node|label|feat|meta|vert|group|test|valid|holdout|\.te\.")
_TRAINING = {"train", "training", "base", "tr"}


def _stem(path: str) -> str:
    return PurePosixPath(path).name.split(".")[0]


def _family(path: str) -> str:
    """What the names of one table's parts share: all but a number, a UUID or split's letters."""
    name = re.sub(r"(?i)\.(gz|bz2|xz|zst|lz4)$", "", PurePosixPath(path).name)
    name = re.sub(r"[0-9a-f]{8}[0-9a-f-]*|\d+", "", name)
    return re.sub(r"^x[a-z]{2}$|(?<![a-z])[a-z]{1,2}(?![a-z])", "", name.lower())


def _without_saves(name: str, parts: dict[str, FilePart]) -> dict[str, FilePart]:
    saves = [path.removesuffix(MANIFEST) for path in parts if path.endswith(f"/{MANIFEST}")]
    others = {path: part for path, part in parts.items() if not path.startswith(tuple(saves))}
    if not others:
        raise InputError(
            f"{name} holds only folders that graphmill saved. "
            f"Name one, as in {name}/{printable(saves[0][:-1])}."
        )
    return others


class Picker:
    def __init__(self, prefer: Sequence[str]) -> None:
        self.prefer = prefer
        self._remarks: list[str] = []
        self._nodes: int | None = None

    def choose(self, name: str, parts: dict[str, FilePart]) -> list[FilePart]:
        if MANIFEST in parts:
            raise InputError(
                f"{name} was saved by graphmill, and is not a table. Name a data file."
            )
        parts = _without_saves(name, parts)
        paths = self._of_ogb(name, parts) or self._of_one_table(list(parts))
        if len(paths) < len(parts) and self._nodes is None:
            self._remarks.append(f"left out: {listed(sorted(parts.keys() - paths), 3)}")
        if len({_family(path) for path in paths}) > 1:
            kinds = {PurePosixPath(_family(path)).suffix for path in paths}
            sides = any(_BESIDE.search(PurePosixPath(path).name.lower()) for path in paths)
            if sides or len(kinds) > 1:
                raise InputError(
                    f"{name} holds {listed(paths)}, which do not look like parts of one table. "
                    f"Name one, as in {name}/{printable(paths[0])}, or several with a pattern."
                )
        return [parts[path] for path in paths]

    def add_to(self, facts: SourceInfo) -> None:
        facts.remarks += self._remarks
        if self._nodes is not None:
            facts.format, facts.nodes = "OGB", self._nodes

    def _of_one_table(self, paths: list[str]) -> list[str]:
        kinds = [PurePosixPath(path).name.partition(".")[0] for path in paths]
        if {"out", "meta"} <= {*kinds} <= {"out", "meta", "ent", "rel"}:  # KONECT
            return [path for path, kind in zip(paths, kinds, strict=True) if kind == "out"]
        for usual in map(headers.key, self.prefer):
            if named := [path for path in paths if headers.key(_stem(path)) == usual]:
                families = {_family(path) for path in named}
                paths = [path for path in paths if _family(path) in families]
                break
        words = {path: set(re.findall("[a-z]+", path.lower())) for path in paths}
        training = [path for path in paths if words[path] & _TRAINING]
        held_out = any(words[path] & _HELD_OUT for path in paths if path not in training)
        return training if held_out and len({*map(_family, training)}) == 1 else paths

    def _of_ogb(self, name: str, parts: dict[str, FilePart]) -> list[str]:
        counts = [path for path in parts if _stem(path) == "num-node-list"]
        edges = [path for path in parts if _stem(path) == "edge" and "raw" in (name + path)]
        if not (counts and "edge" in self.prefer):
            if any(_stem(path) == "num-node-dict" for path in parts):
                raise InputError(
                    f"{name} holds a graph with several relations. Name one relation's edge.csv.gz."
                )
            return []
        with contextlib.ExitStack() as stack:
            sizes = unpacked(parts[counts[0]], stack)[0].read(1 << 10).split()
        if len(edges) != 1 or len(sizes) != 1 or not re.fullmatch(rb"\d{1,18}", sizes[0]):
            raise InputError(f"{name} does not hold exactly one graph. Name a file of edges.")
        if int(sizes[0]) > MAX_DECLARED_SIZE:
            raise InputError(
                f"{parts[counts[0]].name} declares {int(sizes[0]):,} nodes, and the limit is "
                f"{MAX_DECLARED_SIZE:,}. Fix that file."
            )
        self._nodes = int(sizes[0])
        if others := [path for path in parts if re.match("edge[_-]", _stem(path))]:
            self._remarks.append(f"left out: {listed(others, 3)}")
        return edges
