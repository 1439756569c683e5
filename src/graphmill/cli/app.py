"""Finds the command that was asked for, and imports that one alone, so that help is instant."""

import gc
import importlib
import inspect
import os
import sys
from typing import Annotated

import typer

from graphmill.base.version import VERSION
from graphmill.cli.help import Command

# Each is a module of this package with a function `run`, whose docstring ends in an example.
COMMANDS = {
    "info": "Describe a graph file, or anything that graphmill saved.",
    "convert": "Save a graph in a form that opens at once.",
    "generate": "Make a power-law graph.",
    "sample": "Draw minibatches of neighbours.",
    "embed": "Learn a vector for each node.",
    "word2vec": "Learn a vector for each word.",
    "similar": "Show the nodes, words or items nearest to one.",
    "factorize": "Learn a recommender from ratings or clicks.",
    "recommend": "Show the best unseen items for a user.",
    "ctr": "Learn a click model from a log.",
    "predict": "Predict ratings or clicks for the rows of a file.",
    "evaluate": "Score vectors on labels, links or word pairs.",
    "split": "Hold out some edges, to score link prediction.",
    "export": "Write a model in another tool's format.",
    "report": "Write an HTML page about a model.",
    "doctor": "Check this machine and installation.",
}


def _show_version(asked: bool) -> None:
    if asked:
        print(f"graphmill {VERSION}")
        raise typer.Exit


def _root(
    version: Annotated[
        bool,
        typer.Option("--version", help="Show the version.", callback=_show_version, is_eager=True),
    ] = False,
) -> None:
    """Fast learning on large sparse data."""


def make_app(words: list[str]) -> typer.Typer:
    """The application, with the first command named in `words` loaded and the rest only listed."""
    app = typer.Typer(
        name="graphmill",
        callback=_root,
        epilog="graphmill COMMAND -h shows a command's options, and an example.",
        no_args_is_help=True,
        rich_markup_mode=None,
        pretty_exceptions_enable=False,
        context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
    )
    chosen = next((word for word in words if word in COMMANDS), None)
    for name, summary in COMMANDS.items():
        if name == chosen:
            from graphmill.cli.command import as_command

            run = importlib.import_module(f"graphmill.cli.{name}").run
            details, _, example = inspect.cleandoc(run.__doc__ or "").partition("Example: ")
            app.command(
                name,
                cls=Command,
                help=f"{summary}\n\n{details}",
                short_help=summary,
                epilog=example,
            )(as_command(run, words))
        else:
            app.command(name, short_help=summary)(lambda: None)
    return app


def main() -> None:
    completing = os.environ.get("COMP_WORDS") or os.environ.get("_TYPER_COMPLETE_ARGS") or ""
    # Searching the imported modules for cycles, as they load and again at exit, takes 0.3 s.
    gc.set_threshold(100_000)
    try:
        make_app(sys.argv[1:] or completing.split())(prog_name="graphmill")
    except KeyboardInterrupt:  # while the command was being imported
        sys.exit(130)
    finally:
        gc.freeze()
