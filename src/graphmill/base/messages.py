"""What graphmill says while it works, all on stderr.

A warning means that the result may not be what was meant. It always goes through `warn`, so Python
shows it by default and `--quiet` keeps it. Notes and progress follow the "graphmill" logger.
"""

import functools
import logging
import os
import sys
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from graphmill.base.errors import GraphmillWarning
from graphmill.base.threads import in_background

log = logging.getLogger("graphmill")

_PACKAGE = f"{Path(__file__).parents[1]}{os.sep}"
_SECONDS_BEFORE_A_BAR = 0.2


def warn(message: str) -> None:
    """Warns, pointing at the first line outside graphmill."""
    level, frame = 1, sys._getframe()
    while frame.f_back and frame.f_code.co_filename.startswith(_PACKAGE):
        level, frame = level + 1, frame.f_back
    warnings.warn(message, GraphmillWarning, stacklevel=level)


@functools.cache
def announce_wait(message: str) -> None:
    """A note, given once, that explains a pause. It also shows wherever a progress bar would."""
    if log.isEnabledFor(logging.INFO):
        log.info(message)
    elif _shows_progress():
        print(message, file=sys.stderr)


def _shows_progress() -> bool:
    return bool(sys.stderr and sys.stderr.isatty() and log.isEnabledFor(logging.WARNING))


def in_bytes(count: float) -> str:
    """A size for a message, such as "1.5 GB"."""
    for unit in ("bytes", "kB", "MB", "GB"):
        if count < 999.5:
            return f"{count:.3g} {unit}"
        count /= 1000
    return f"{count:,.1f} TB"


@contextmanager
def progress_bar(title: str, total: float | None) -> Iterator[Callable[[float, str], None]]:
    """Yields `show(done, detail)`. It draws only on a terminal, and not when notes are off.
    Short work gets no bar, since importing Rich would take longer than the work."""
    latest: tuple[float, str] = 0, ""
    update: Callable[[float, str], None] | None = None
    ended = threading.Event()

    def begin() -> None:
        nonlocal update
        if not ended.wait(_SECONDS_BEFORE_A_BAR):
            update = drawing.enter_context(_drawn_bar(title, total))
            update(*latest)

    def show(done: float, detail: str) -> None:
        nonlocal latest
        latest = done, detail
        if update is not None:
            update(done, detail)

    with ExitStack() as drawing, ExitStack() as waiting:
        if _shows_progress():
            with suppress(RuntimeError, MemoryError):  # no thread for it: the work matters more
                waiting.callback(in_background(begin).exception)
                waiting.callback(ended.set)
        yield show


@contextmanager
def _drawn_bar(title: str, total: float | None) -> Iterator[Callable[[float, str], None]]:
    from rich import progress
    from rich.console import Console
    from rich.table import Column

    # In a narrow window, the bar and the detail give way to the figures.
    bar = progress.Progress(
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.TaskProgressColumn(),
        progress.TimeRemainingColumn(table_column=Column(no_wrap=True)),
        progress.TextColumn("{task.fields[detail]}", markup=False, table_column=Column()),
        console=Console(stderr=True),
        redirect_stdout=False,
        transient=True,
    )
    try:
        with suppress(RuntimeError):  # no thread to redraw it: the work matters more
            bar.start()
        task = bar.add_task(title, total=total, detail="")
        yield lambda done, detail: bar.update(task, completed=done, detail=detail)
    finally:
        bar.stop()


def counted(count: int, thing: str) -> str:
    return f"{count:,} {thing}{'' if count == 1 else 's'}"
