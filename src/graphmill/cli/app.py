"""Finds the command that was asked for, and imports that one alone, so that help is instant."""

import atexit
import contextlib
import gc
import importlib
import inspect
import os
import sys
from typing import Annotated, Any

import typer
from typer.core import TyperCommand, TyperGroup

from graphmill.base.version import VERSION
from graphmill.cli.plain_values import convert_plain_values

# Each is a module of this package with a function `run`, whose docstring ends in an example.
COMMANDS = {
    "info": "Describe a graph file, or anything that graphmill saved.",
    "convert": "Save a graph in a form that opens at once.",
    "generate": "Make a power-law graph.",
    "sample": "Draw minibatches of neighbours.",
    "embed": "Learn a vector for each node.",
    "word2vec": "Learn a vector for each word.",
    "similar": "Show the nodes, words or items nearest to one.",
    "links": "Learn which edges are missing from a graph.",
    "factorize": "Learn a recommender from ratings, counts or clicks.",
    "recommend": "Show a user's best unseen items, or a node's best new links.",
    "ctr": "Learn a click model from a log.",
    "predict": "Predict ratings, clicks or links for the rows of a file.",
    "evaluate": "Score a model on held-out rows, or vectors on labels or links.",
    "split": "Hold out some edges, ratings or events, to test on.",
    "export": "Write a model in another tool's format.",
    "report": "Write an HTML page about a model.",
    "doctor": "Check this machine and installation.",
}
_SECTIONS = {
    "Reading files": "columns skip_bad_rows separator header decimal dates encoding adjacency "
    "label_lists",
    "Checkpoints": "resume init checkpoint_epochs checkpoint_seconds keep_checkpoints",
    "Running": "seed deterministic threads memory device workers timeout replicate grid bulk uva",
    "Printing": "as_json quiet help",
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
        cls=_Commands,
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
    """The `graphmill` program. It must be the last thing that its process does."""
    try:
        run_command_line()
    except SystemExit as ended:
        if isinstance(ended.code, int):
            atexit.register(_exit_without_teardown, ended.code)
        raise


def run_command_line() -> None:
    completing = os.environ.get("COMP_WORDS") or os.environ.get("_TYPER_COMPLETE_ARGS") or ""
    # Searching the imported modules for cycles would take a tenth of a short command's time.
    gc.set_threshold(200_000)
    try:
        app = make_app(sys.argv[1:] or completing.split())
        gc.freeze()
        app(prog_name="graphmill")
    except KeyboardInterrupt:  # while the command was being imported
        sys.exit(130)


def _exit_without_teardown(status: int) -> None:
    """Runs the other exit handlers, and leaves it to the system to free the modules and LLVM."""
    atexit.unregister(_exit_without_teardown)
    atexit._run_exitfuncs()
    with contextlib.suppress(OSError, ValueError):  # the ordinary exit reports a failed write
        for stream in filter(None, (sys.stdout, sys.stderr)):
            stream.flush()
        os._exit(status)


class _TakesPlainValues:
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        convert_plain_values(self, ctx)
        return super().parse_args(ctx, args)  # type: ignore[misc]


class _Commands(_TakesPlainValues, TyperGroup):
    pass


class Command(_TakesPlainValues, TyperCommand):
    """Lays out a command's help: its own options, the shared ones in sections, and an example.
    Click's context and formatter are `Any`: newer Typers have a private copy of Click."""

    def collect_usage_pieces(self, ctx: Any) -> list[str]:
        pieces = []
        for each in self.params:
            if each.param_type_name == "argument":
                pieces.append(_argument(each))
            elif each.required:
                pieces.append(f"{min(each.opts, key=len)} {each.metavar}")
        return [*pieces, "[OPTIONS]"]

    def format_options(self, ctx: Any, formatter: Any) -> None:
        parameters: list[Any] = self.get_params(ctx)
        arguments = [each for each in parameters if each.param_type_name == "argument"]
        options = {p.name: p.get_help_record(ctx) for p in parameters if p not in arguments}
        shared = {
            title: [options.pop(name) for name in names.split() if name in options]
            for title, names in _SECTIONS.items()
        }
        own = {
            "Arguments": [(_argument(each), each.help or "") for each in arguments],
            "Options": list(options.values()),
        }
        for title, rows in (own | shared).items():
            if rows:
                with formatter.section(title):
                    formatter.write_dl(rows, col_max=min(26, formatter.width // 4))

    def format_epilog(self, ctx: Any, formatter: Any) -> None:
        # Not wrapped, so that it can be pasted.
        formatter.write(f"\nExample:\n  {self.epilog}\n")


def _argument(parameter: Any) -> str:
    name = parameter.name.upper() + "..." * (parameter.nargs != 1)
    return name if parameter.required else f"[{name}]"
