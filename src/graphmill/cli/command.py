"""What every command shares: --json and --quiet, notes on stderr, and one message for an error."""

import contextlib
import inspect
import json
import logging
import math
import os
import sys
import typing
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Annotated, Any

import typer

from graphmill.base.errors import (
    GraphmillWarning,
    GroupError,
    InputError,
    MissingExtraError,
    printable,
    spell_options_as_flags,
)
from graphmill.base.messages import log
from graphmill.cli import ranks
from graphmill.cli.options import From


@dataclass(frozen=True)
class Result:
    """`fields` is what --json prints. People get `lines`, or else the fields one per line.

    Pass a user's text through `printable` before it goes into `lines`.
    """

    fields: dict[str, Any]
    lines: list[str] | None = None


_SHARED = {
    "as_json": typer.Option("--json", help="Print the result as JSON."),
    "quiet": typer.Option("--quiet", "-q", help="Print no notes and no progress."),
}
_SPREADING = [
    inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=declared)
    for name, default, declared in (
        (
            "workers",
            1,
            Annotated[
                int, typer.Option(min=1, max=1024, help="Processes to start on this machine.")
            ],
        ),
        (
            "timeout",
            600.0,
            Annotated[float, typer.Option(help="Seconds that one process waits for the others.")],
        ),
    )
]


def as_command(run: Callable[..., Result], words: list[str]) -> Callable[..., None]:
    """`words` are the command line, which `--workers` gives to each rank."""
    parameters, groups = [], {}
    for parameter in inspect.signature(run).parameters.values():
        marker = typing.get_args(parameter.annotation)[-1:]
        if marker and isinstance(marker[0], From):
            groups[parameter.name] = marker[0]
            parameters += marker[0].parameters()
        else:
            parameters.append(parameter.replace(kind=inspect.Parameter.KEYWORD_ONLY))
    parameters += [
        inspect.Parameter(
            name,
            inspect.Parameter.KEYWORD_ONLY,
            default=False,
            annotation=Annotated[bool, declared],
        )
        for name, declared in _SHARED.items()
    ]

    spread = next((name for name, group in groups.items() if group.distributed), None)
    parameters += _SPREADING if spread else []

    def command(
        as_json: bool, quiet: bool, workers: int = 1, timeout: float = 0, **arguments: Any
    ) -> None:
        speaks = not ranks.started_as_rank() or os.environ["RANK"] == "0"
        with _talking_on_stderr(quiet or not speaks, speaks), _errors_as_messages():
            given = {name: group.take(arguments) for name, group in groups.items()}
            if spread and ranks.started_as_rank():
                given[spread]["group"] = ranks.join(workers, timeout)
            elif workers > 1:
                return _exit_with(*ranks.launch(words, workers))
            if speaks:
                _print(run(**arguments, **given), as_json)
            elif spread:
                run(**arguments, **given)
            if spread and ranks.started_as_rank():
                ranks.leave(given[spread]["group"])
        return None

    command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return command


def _print(result: Result, as_json: bool) -> None:
    if as_json:
        lines = [json.dumps(_plain(result.fields))]
    elif result.lines is None:
        width = max(map(len, result.fields), default=0)
        lines = [
            f"{name:<{width}}  {_shown(value)}" for name, value in _plain(result.fields).items()
        ]
    else:
        lines = result.lines
    encoding = sys.stdout.encoding or "utf-8"
    for line in lines:
        print(line.encode(encoding, "backslashreplace").decode(encoding))
    sys.stdout.flush()


def _plain(value: Any) -> Any:
    """The value in JSON's own types, which have no NaN."""
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, dict):
        return {str(key): _plain(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(each) for each in value]
    if isinstance(value, float) and not math.isfinite(value):
        return None
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _shown(value: Any) -> str:
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, int | float):
        return (
            f"{value:,.0f}"
            if isinstance(value, float) and abs(value) >= 1e4
            else (f"{value:,}" if isinstance(value, int) else f"{value:.4g}")
        )
    if isinstance(value, dict):
        return ", ".join(f"{printable(key)}={_shown(each)}" for key, each in value.items())
    if isinstance(value, list):
        return ", ".join(map(_shown, value))
    return "none" if value is None else printable(value)


class _Stderr(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        _say(record.getMessage())


def _say(line: str) -> None:
    """A note that cannot be delivered must not end the work."""
    with contextlib.suppress(OSError):
        # Looked up each time: a progress bar puts its own stream there.
        print(line, file=sys.stderr)


@contextlib.contextmanager
def _talking_on_stderr(quiet: bool, warns: bool) -> Iterator[None]:
    handler, level = _Stderr(), log.level
    log.addHandler(handler)
    log.setLevel(logging.ERROR if quiet else logging.INFO)
    spell_options_as_flags(True)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("default" if warns else "ignore", GraphmillWarning)
            warnings.showwarning = lambda message, *where: _say(f"Warning: {message}")
            yield
    finally:
        spell_options_as_flags(False)
        log.setLevel(level)
        log.removeHandler(handler)


@contextlib.contextmanager
def _errors_as_messages() -> Iterator[None]:
    try:
        yield
    except BrokenPipeError:  # `| head` has read enough
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return
    except KeyboardInterrupt:
        raise typer.Exit(130) from None
    except (InputError, MissingExtraError) as error:
        _exit_with(2, str(error), error)
    except GroupError as error:
        _exit_with(1, str(error), error)
    except OSError as error:
        where = f"{printable(error.filename)}: " if error.filename else ""
        _exit_with(1, f"{where}{error.strerror or error}.", error)
    except MemoryError as error:
        _exit_with(1, f"Out of memory. {error}", error)


def _exit_with(status: int, message: str | None, error: Exception | None = None) -> None:
    if message and error and ranks.started_as_rank():
        ranks.fail(status, message, error)
    if message:
        _say(f"Error: {message}")
    raise typer.Exit(status)
