"""Turns declared settings into command-line options.

A parameter `settings: Annotated[Given, From(DeepWalk, LINE)]` stands for every setting of those
classes. It receives the ones that were typed, so each class keeps its own defaults.
"""

import inspect
import typing
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar

import typer

from graphmill.base.errors import InputError, option, quote
from graphmill.base.settings import MAX_THREADS, Setting, Settings, settings_of

Given = dict[str, Any]
Built = TypeVar("Built", bound=Settings)

GraphSource = Annotated[
    str, typer.Argument(help="An edge file, a folder or glob of them, or a saved graph.")
]
Threads = Annotated[
    int | None, typer.Option(min=1, max=MAX_THREADS, help="Threads to use.", show_default=False)
]
Output = Annotated[Path, typer.Option("--output", "-o", help="Folder to save to.")]
Resume = Annotated[bool, typer.Option("--resume", help="Go on from the output's last checkpoint.")]
Init = Annotated[Path | None, typer.Option(help="A saved model to start from; ids are matched.")]


class From:
    def __init__(self, *classes: type[Settings], without: tuple[str, ...] = ()) -> None:
        self.settings: dict[str, dict[str, Setting]] = {}
        for cls in classes:
            for name, each in settings_of(cls).items():
                if each.declared.on_command_line and name not in without:
                    self.settings.setdefault(name, {})[cls.__name__] = each
        self._classes = len(classes)
        self.distributed = any(getattr(cls, "_distributed", False) for cls in classes)

    def parameters(self) -> list[inspect.Parameter]:
        return [self._parameter(name, owners) for name, owners in self.settings.items()]

    def _parameter(self, name: str, owners: dict[str, Setting]) -> inspect.Parameter:
        first, flag = next(iter(owners.values())), name.replace("_", "-")
        kind = first.type if first.type in (int, float, bool) else str
        opposite = "--undirected" if name == "directed" else f"--no-{flag}"
        choices = typing.get_args(first.type) if typing.get_origin(first.type) is Literal else ()
        declared = typer.Option(
            f"--{flag}/{opposite}" if kind is bool else f"--{flag}",
            help=first.declared.help + self._defaults(owners),
            metavar="|".join(map(str, choices)) or None,
            show_default=False,
        )
        return inspect.Parameter(
            name,
            inspect.Parameter.KEYWORD_ONLY,
            default=None,
            annotation=Annotated[kind | None, declared],
        )

    def _defaults(self, owners: dict[str, Setting]) -> str:
        shown = {owner: _written(each.default) for owner, each in owners.items()}
        if len(set(shown.values())) > 1:
            return (
                "  ["
                + "; ".join(f"{owner}: {text or 'none'}" for owner, text in shown.items())
                + "]"
            )
        parts = [", ".join(owners) + " only"] if len(owners) < self._classes else []
        parts += [f"default: {text}" for text in set(shown.values()) if text]
        return f"  [{'; '.join(parts)}]" if parts else ""

    def take(self, arguments: dict[str, Any]) -> Given:
        """Removes these settings from a command's arguments, and returns those that were typed."""
        taken = {name: arguments.pop(name) for name in self.settings}
        return {
            name: self._parsed(name, value) for name, value in taken.items() if value is not None
        }

    def _parsed(self, name: str, value: Any) -> Any:
        kind = next(iter(self.settings[name].values())).type
        if not (isinstance(value, str) and Sequence[int] in (kind, *typing.get_args(kind))):
            return value
        try:
            return tuple(int(part) for part in value.split(","))
        except ValueError:
            raise InputError(
                f"{option(name)} is {quote(value)}, but must be whole numbers with commas between, "
                "such as 15,10,5."
            ) from None


def _written(default: Any) -> str:
    if isinstance(default, bool):
        return "on" if default else "off"
    if isinstance(default, tuple):
        return ",".join(map(str, default))
    return "" if default is None else str(default)


def build(cls: type[Built], given: Given) -> Built:
    """The settings object. An option that belongs to another method is refused, not ignored."""
    for name in given.keys() - settings_of(cls).keys():
        raise InputError(f"{option(name)} does not apply to {cls.__name__}. Leave it out.")
    return cls(**given)
