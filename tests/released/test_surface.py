"""The public names, arguments and options. A line of surface.txt may be added, never removed.

`python -m tests.released.test_surface` adds the new ones.
"""

import dataclasses
import importlib
import inspect
import pkgutil
from pathlib import Path

import pytest
from typer.main import get_command

import graphmill as gm
from graphmill.cli.app import COMMANDS, make_app

LISTED = Path(__file__).with_name("surface.txt")
MODULES = ["graphmill", *(f"graphmill.interop.{name}" for name in ("pyg", "quiver", "torch"))]


def arguments(name, function):
    """A line per argument; one that may be passed by position has that position."""
    try:
        parameters = [
            p for p in inspect.signature(function).parameters.values() if p.name != "self"
        ]
    except ValueError:
        return
    for position, each in enumerate(parameters):
        place = f" at {position}" if each.kind <= each.POSITIONAL_OR_KEYWORD else ""
        if each.kind == each.VAR_KEYWORD:
            further = keywords(name) - {known.name for known in parameters}
            yield from (f"{name}({keyword})" for keyword in further)
        elif each.kind != each.VAR_POSITIONAL:
            yield f"{name}({each.name}{place})"


def keywords(name):
    """What a `**` takes. One that FURTHER_KEYWORDS lacks fails the test."""
    found = FURTHER_KEYWORDS[name.removeprefix("graphmill.")]
    if not isinstance(found, str):
        return set(found)
    return {each.name for each in dataclasses.fields(pkgutil.resolve_name(f"graphmill.{found}"))}


def members(name, cls):
    ours = [base for base in cls.__mro__ if base.__module__.startswith("graphmill")]
    fields = [f.name for f in dataclasses.fields(cls)] if dataclasses.is_dataclass(cls) else []
    for member in {*fields, *(each for base in ours for each in vars(base))}:
        if not member.startswith("_"):
            yield f"{name}.{member}"
            value = None if member in fields else getattr(cls, member)
            if inspect.isfunction(value) or inspect.ismethod(value):
                yield from arguments(f"{name}.{member}", value)


def surface():
    for module in map(importlib.import_module, MODULES):
        for short in module.__all__:
            name, value = f"{module.__name__}.{short}", getattr(module, short)
            yield name
            if callable(value) and short not in MADE_BY_GRAPHMILL:
                yield from arguments(name, value)
            if inspect.isclass(value):
                yield from members(name, value)
    for folder in ("graph", "embedding", "recommender", "table", "click-model"):
        opened = gm.load(LISTED.with_name("format-1") / folder)
        attributes = [each for each in vars(opened) if not each.startswith("_")]
        yield from (f"graphmill.{type(opened).__name__}.{each}" for each in attributes)
    for name in COMMANDS:
        yield f"$ {name}"
        for position, parameter in enumerate(get_command(make_app([name])).commands[name].params):
            for flag in [*parameter.opts, *parameter.secondary_opts]:
                yield f"$ {name} {flag if flag.startswith('-') else f'argument {position}'}"


# Users get these from graphmill, and do not call their constructors.
MADE_BY_GRAPHMILL = {
    "Batch",
    "ClickModel",
    "Graph",
    "LinkBatch",
    "PartitionedGraph",
    "Ratings",
    "Recommender",
}


FURTHER_KEYWORDS = {
    "interop.pyg.LinkNeighborLoader": ["*those of PyG"],
    "interop.pyg.NeighborLoader": ["*those of PyG"],
    "load": ["*those of EmbeddingTable"],
}


def test_the_public_surface_is_the_one_listed():
    pytest.importorskip("torch_geometric")
    listed, found = set(LISTED.read_text().splitlines()), set(surface())
    assert not listed - found, "programs written against a release would break"
    assert not found - listed, "if these are meant to be public for good, list them"


def test_every_export_resolves():
    assert all(getattr(gm, name) is not None for name in gm.__all__)


if __name__ == "__main__":
    before = LISTED.read_text().splitlines() if LISTED.exists() else []
    LISTED.write_text("\n".join(sorted({*before, *surface()})) + "\n")
