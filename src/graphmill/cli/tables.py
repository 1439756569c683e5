"""How a command line names the tables of a graph with several types."""

import re
from pathlib import Path
from typing import Annotated, Any

import typer

from graphmill.base.errors import InputError, quote

EdgeTables = Annotated[
    list[str],
    typer.Argument(
        help="An edge file, a folder or glob of them, or a saved graph. For several types of edge, "
        "SOURCE:NAME:TARGET=FILE for each."
    ),
]
NodeTables = Annotated[
    list[str] | None,
    typer.Option(
        metavar="[TYPE=]FILE", help="A table of nodes, joined by id. Repeat it for each node type."
    ),
]


def edge_source(words: list[str]) -> Any:
    return _by_type(words, r"([^:=/]+):([^:=/]+):([^:=/]+)=(.+)", "author:writes:paper=writes.csv")


def node_source(words: list[str] | None) -> Any:
    return _by_type(words, r"([^=/]+)=(.+)", "paper=papers.csv") if words else None


def _by_type(words: list[str], form: str, example: str) -> Any:
    """One file, or a dict of them. A path such as Hive's year=2024 is no type."""
    matches = [None if Path(word).exists() else re.fullmatch(form, word) for word in words]
    if len(words) == 1 and not matches[0]:
        return words[0]
    found = {}
    for word, match in zip(words, matches, strict=True):
        if match is None:
            raise InputError(
                f"{quote(word)} is one of several tables, but has no type. Write each like "
                f"{example}; or for the parts of one table, give a pattern in quotes."
            )
        *names, file = match.groups()
        if (kind := tuple(names) if len(names) > 1 else names[0]) in found:
            raise InputError(f"{quote(word)} repeats a type. Give its parts as one pattern.")
        found[kind] = file
    return found
